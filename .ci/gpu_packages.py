"""Install into a folder what `make gpu-check` needs and this Python lacks. OpenCL's packages are left out.

What is there already stays in use, so that PyTorch keeps the CUDA libraries that it was built for. Only one of
Loopwright's own dependencies that is too old counts as missing.
"""

import importlib.metadata
import re
import subprocess
import sys
import tomllib
from pathlib import Path

LEFT_OUT = {"pyopencl", "pocl-binary-distribution", "distributed", "mypy", "nbclient", "ruff"}
ALSO_KNOWN_AS = {
    "nvidia-cuda-nvrtc": ["nvidia-cuda-nvrtc-cu12"],
    "nvidia-cuda-runtime": ["nvidia-cuda-runtime-cu12"],  # From the `dev` extra: the export tests need its cuda.h.
    "cupy-cuda13x": ["cupy", "cupy-cuda12x"],
}


def is_too_old(name: str, requirement: str) -> bool:
    least = re.split(r"[,;]", requirement)[0].removeprefix(name)
    found, wanted = ([*map(int, re.findall(r"\d+", text))] for text in (importlib.metadata.version(name), least))
    return found < wanted


folder = Path(sys.argv[1])
present = {re.sub(r"[_.]", "-", found.name.lower()) for found in importlib.metadata.distributions()}
project = tomllib.loads(Path("pyproject.toml").read_text(encoding="utf-8"))["project"]
extras = project["optional-dependencies"]
missing = []
for requirement in [*project["dependencies"], *extras["cuda"], *extras["dev"], "torch", "cupy-cuda13x"]:
    name = re.split(r"[^\w-]", requirement)[0]
    if name in LEFT_OUT:
        continue
    is_absent = present.isdisjoint([name, *ALSO_KNOWN_AS.get(name, [])])
    if is_absent or (requirement in project["dependencies"] and is_too_old(name, requirement)):
        missing.append(requirement)
folder.mkdir(exist_ok=True)
if missing:
    print(f"Installing {', '.join(missing)} into {folder}", flush=True)
    sys.exit(subprocess.call([sys.executable, "-m", "pip", "install", "-q", "--upgrade", "--target", folder, *missing]))
