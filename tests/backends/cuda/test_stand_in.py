"""Runs the tests that need a driver against the stand-in, in a Python that cannot import pyopencl."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

HERE = Path(__file__).parent
STAND_IN = HERE.parent.parent / "stand_in_gpu"
ON_ROUTES = ("test_contract.py", "test_argument_kinds.py", "test_forks.py")


def test_the_runtime_and_a_whole_search_work_on_the_stand_in(tmp_path):
    library = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(["gcc", *library, STAND_IN / "libcuda.c"], check=True)
    (tmp_path / "pyopencl.py").write_text("raise ModuleNotFoundError('No module named pyopencl', name='pyopencl')")
    paths = [STAND_IN, tmp_path, *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    environment |= {"STAND_IN_FOLDER": str(tmp_path), "PYTHONPATH": os.pathsep.join(map(str, paths))}
    tests = [
        HERE / "test_runtime.py",
        HERE / "test_arrays.py",
        HERE / "test_driver_rules.py",
        *(HERE.parent / name for name in ON_ROUTES),
    ]
    tests.append(f"{HERE.parent / 'export' / 'test_cuda_export.py'}::test_a_module_runs[dot]")
    tests.append(f"{HERE / 'test_dialect.py'}::test_shared_memory_above_48_kb_is_dynamic[cuda:0]")
    tests.append(f"{HERE / 'test_tensor_cores.py'}::test_tf32_rounds_the_operands[cuda:0]")
    tests.append(f"{HERE / 'test_inline_ptx.py'}::test_tf32_rounds_ties_away_from_zero[cuda:0]")
    command = [sys.executable, "-m", "pytest", "-q", "-rs", "-p", "no:cacheprovider", *tests]
    command += ["-k", f"gpu or not ({' or '.join(ON_ROUTES)})"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-2000:]
    assert set(re.findall(r"SKIPPED .*?: (.*)", done.stdout)) == {"needs PyTorch on a GPU"}
