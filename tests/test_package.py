"""The package as it is shipped: what the wheel holds, and who imports whom."""

import ast
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
LAYERS = ["backends", "transforms", "kernels", "search", "api"]
SOURCES = [
    path.relative_to(ROOT)
    for layer in LAYERS
    for path in sorted((ROOT / layer).rglob("*"))
    if path.is_file() and path.suffix != ".pyc" and not path.name.startswith(".")
]


def installed_parts(source):
    return ("loopwright", *source.parts[source.parts[0] == "api" :])


def imports(source):
    """The full name of everything that a file imports, anywhere in it."""
    for node in ast.walk(ast.parse((ROOT / source).read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = installed_parts(source)[: -node.level] if node.level else ()
            yield from (".".join(filter(None, (*package, node.module, alias.name))) for alias in node.names)


def test_the_wheel_holds_every_source_file(tmp_path):
    for source in (*SOURCES, "pyproject.toml", "README.md", "LICENSE"):
        (tmp_path / source).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / source, tmp_path / source)
    build = "from setuptools.build_meta import build_wheel; build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=tmp_path, check=True)
    (wheel,) = (tmp_path / "dist").iterdir()
    with zipfile.ZipFile(wheel) as archive:
        shipped = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert shipped == {"/".join(installed_parts(source)) for source in SOURCES}


@pytest.mark.parametrize(
    ("modules", "unwanted"),
    [
        ("loopwright", {"loopy", "pyopencl"}),
        ("loopwright.backends.call", {"loopy", "pyopencl"}),
        ("loopwright.backends.opencl.runtime, loopwright.backends.opencl.call", {"loopy", "islpy"}),
    ],
)
def test_heavy_libraries_load_only_when_needed(modules, unwanted):
    code = f"import sys, {modules}; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "loopwright" in loaded
    assert not unwanted.intersection(loaded)


def test_imports_run_one_way():
    def layer(name):
        second = [*name.split("."), "api"][1]
        return LAYERS.index(second if second in LAYERS else "api")

    upward = [
        f"{source} imports {name}"
        for source in SOURCES
        if source.suffix == ".py"
        for name in imports(source)
        if name.split(".")[0] == "loopwright" and layer(name) > LAYERS.index(source.parts[0])
    ]
    assert upward == []


def test_every_public_name_loads():
    import loopwright

    assert [name for name in loopwright.__all__ if not hasattr(loopwright, name)] == []
