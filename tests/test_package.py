"""The package as it is shipped: what the wheel holds, and who imports whom."""

import ast
import collections
import graphlib
import importlib.metadata
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parent.parent
LAYERS = ["common", "backends", "ir", "codegen", "transforms", "kernels", "search", "api"]
SOURCES = [
    path.relative_to(ROOT)
    for layer in LAYERS
    for path in sorted((ROOT / layer).rglob("*"))
    if path.is_file() and path.suffix != ".pyc" and not path.name.startswith(".")
]


def installed_parts(source):
    return ("loopwright", *source.parts[source.parts[0] == "api" :])


def module_name(source):
    """Such as ``search.store.database``. The public layer keeps the name of its folder, ``api``."""
    return ".".join(source.with_suffix("").parts).removesuffix(".__init__")


MODULES = {module_name(source): source for source in SOURCES if source.suffix == ".py"}


def imported(node, is_run=True):
    """The full name of everything that is imported under `node`, and whether that is for more than annotations."""
    if isinstance(node, ast.Import):
        yield from ((alias.name, is_run) for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        assert node.level == 0, "imports are absolute"
        yield from ((f"{node.module}.{alias.name}", is_run) for alias in node.names)
    is_run &= not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING")
    for child in ast.iter_child_nodes(node):
        yield from imported(child, is_run)


def resolved(name):
    """Our module that holds `name`, or else the name of its package."""
    top, *parts = name.split(".")
    if top != "loopwright":
        return top
    parts = parts if parts[:1] and parts[0] in LAYERS else ["api", *parts]
    return next(found for end in range(len(parts), 0, -1) if (found := ".".join(parts[:end])) in MODULES)


IMPORTS = [
    (module, resolved(name), is_run)
    for module, source in MODULES.items()
    for name, is_run in imported(ast.parse((ROOT / source).read_bytes()))
]


def within(module, *packages):
    return any(f"{module}.".startswith(f"{package}.") for package in packages)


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
    def layer(module):
        return LAYERS.index(module.partition(".")[0])

    assert [(a, b) for a, b, _ in IMPORTS if b in MODULES and layer(b) > layer(a)] == []


RUNTIMES = ["backends.opencl", "backends.cuda", "backends.native"]
SEARCH = [
    f"search.{name}" for name in ("workers", "checks", "store", "strategies", "recordings", "cluster", "dispatch")
]


@pytest.mark.parametrize(
    ("package", "forbidden", "but"),
    [
        ("common", ["loopy", "islpy"], []),
        ("backends", ["loopy", "islpy", "pymbolic"], []),
        *((runtime, RUNTIMES, []) for runtime in RUNTIMES),
        ("backends.export", RUNTIMES, []),
        ("ir", ["backends"], ["backends.program", "backends.device"]),
        ("codegen.passes", ["codegen.lower", "codegen.printers"], []),
        ("codegen.lower", ["codegen.printers"], []),
        ("codegen.printers", ["codegen.passes", "codegen.lower", "loopy"], []),
        ("transforms", ["codegen"], ["codegen.generate"]),
        ("kernels.planning", ["kernels.builtin"], []),
        ("search.workers", SEARCH, []),
        ("search.checks", SEARCH, ["search.workers"]),
        ("search.store", SEARCH, []),
        ("search.strategies", SEARCH, []),
    ],
)
def test_a_package_keeps_to_its_limits(package, forbidden, but):
    made = [(a, b) for a, b, _ in IMPORTS if within(a, package)]
    assert made
    assert [(a, b) for a, b in made if within(b, *forbidden) and not within(b, package, *but)] == []


def test_one_module_imports_isl():
    assert {within(a, "ir.polyhedra") for a, b, _ in IMPORTS if b == "islpy"} == {True}


def test_no_imports_form_a_cycle():
    """Those inside functions count too. Those for annotations alone do not."""
    order = graphlib.TopologicalSorter()
    for a, b, is_run in IMPORTS:
        if is_run:
            order.add(a, b)
    assert set(MODULES) >= {module for module in order.static_order() if "." in module} != set()


def test_every_import_is_a_declared_dependency_with_a_lower_bound():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    extras = [line for name, lines in project["optional-dependencies"].items() if name != "dev" for line in lines]
    bounded = {
        canonicalize_name(requirement.name)
        for requirement in map(Requirement, [*project["dependencies"], *extras])
        if any(bound.operator in (">=", "==") for bound in requirement.specifier)
    }
    late = [
        re.findall(r'from_extra\("(\w+)', (ROOT / source).read_text(encoding="utf-8")) for source in MODULES.values()
    ]
    packages = {b for _, b, _ in IMPORTS}.union(*late) - MODULES.keys() - sys.stdlib_module_names
    homes = importlib.metadata.packages_distributions()
    assert {"loopy", "matplotlib"} <= packages
    assert [name for name in packages if bounded.isdisjoint(map(canonicalize_name, homes.get(name, [name])))] == []


def test_no_folder_is_crowded():
    counts = collections.Counter(source.parent for source in MODULES.values())
    assert {folder: count for folder, count in counts.items() if count > 25} == {}


def test_every_public_name_loads():
    import loopwright

    assert [name for name in loopwright.__all__ if not hasattr(loopwright, name)] == []
