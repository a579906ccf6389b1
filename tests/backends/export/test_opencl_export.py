"""Exported OpenCL, run as its users will: with no Loopwright."""

import builtins
import dataclasses
import importlib.util
import random
import re
import symtable
import sys
from pathlib import Path

import c_programs
import numpy as np
import portfolios
import pyopencl as cl
import pyopencl.array as cla
import pytest
from handmade import AXPY, FLIPS, TYPES

import loopwright as lw
from loopwright.backends.c_formulas import in_c
from loopwright.backends.device import Device
from loopwright.backends.export.formats import render, write
from loopwright.backends.portfolio import Portfolio
from loopwright.backends.sizes import evaluate

pytestmark = [pytest.mark.slow, pytest.mark.devices("opencl")]

NAMES = ("gemm", "dot", "cauchy")

USER = """
import glob, importlib, sys
import numpy as np

for path in glob.glob("*-in.npz"):
    module = importlib.import_module(path.split("-")[0] + "_tuned")
    np.savez(path.replace("-in", "-out"), **module.run(**np.load(path)))
for name in ("loopy", "loopwright", "sklearn"):
    try:
        importlib.import_module(name)
    except ImportError:
        continue
    sys.exit(f"{name} can be imported")
"""


@pytest.fixture
def loader(device, monkeypatch, tmp_path):
    """How to link a program with OpenCL. A wheel's drivers lie beside its library."""
    path, *_ = options = portfolios.opencl_loader()
    if any(path.parent.glob("*.icd")):
        drivers = [*Path("/etc/OpenCL/vendors").glob("*.icd"), *path.parent.glob("pocl*.icd")]
        (vendors := tmp_path / "vendors").mkdir()
        for number, driver in enumerate(drivers):
            (vendors / f"{number}.icd").write_bytes(driver.read_bytes())
        monkeypatch.setenv("OCL_ICD_VENDORS", str(vendors))
        monkeypatch.setenv("LD_LIBRARY_PATH", str(path.parent), prepend=":")
    return options


def imported(portfolio, folder):
    write(portfolio, folder / "tuned.py")
    spec = importlib.util.spec_from_file_location("tuned", folder / "tuned.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def test_python_modules_run_where_loopy_and_loopwright_cannot_be_imported(device, tmp_path):
    for name in NAMES:
        write(portfolios.library(name, device), tmp_path / f"{name}_tuned.py")
        for number, problem in enumerate(portfolios.cases(name)):
            np.savez(tmp_path / f"{name}-{number}-in.npz", **problem.inputs())
    environment = portfolios.without(tmp_path, "loopy", "loopwright", "sklearn", "islpy", "pymbolic", "scipy")
    c_programs.run(tmp_path, sys.executable, "-c", USER, env=environment)
    for name in NAMES:
        for number, problem in enumerate(portfolios.cases(name)):
            with np.load(tmp_path / f"{name}-{number}-out.npz") as outputs:
                portfolios.assert_right(problem, dict(outputs))
    assert len(portfolios.library("dot", device).interface.functions) == 2


@pytest.mark.parametrize("name", NAMES)
def test_a_c_program_runs_the_header(name, device, loader, tmp_path):
    portfolio, problems = portfolios.library(name, device), portfolios.cases(name)
    write(portfolio, tmp_path / "tuned.h", "tuned")
    too_large = [
        f"{argument.name}0" if hasattr(argument, "shape") else "20000" for argument in portfolio.interface.arguments
    ]
    refusal = f"MUST(tuned_launch(&plan, {', '.join(too_large)}) != CL_INVALID_BUFFER_SIZE);"
    c_programs.write_main(tmp_path, portfolio, problems, refusal)
    c_programs.run(tmp_path, "gcc", "-std=c99", *c_programs.STRICT, "main.c", *loader, "-o", "main")
    c_programs.run(tmp_path, "./main")
    for problem, outputs in zip(problems, c_programs.outputs(tmp_path, portfolio, problems), strict=True):
        portfolios.assert_right(problem, outputs)


def test_c_and_python_select_as_the_dispatcher_does(device, queue, loader, tmp_path):
    portfolio, rng = portfolios.library("gemm", device), random.Random(0)
    names = portfolio.interface.size_names
    sizes = [{name: round(2 ** rng.uniform(0, 12)) for name in names} for _ in range(200)]
    sizes += [known["sizes"] for known in portfolio.selector["known"]]
    expected = [portfolio.choose(at, device) for at in sizes]
    assert {0, 1} <= {*expected}
    assert {portfolio.choose(problem.sizes, device) for problem in portfolios.cases("gemm")} == {0, 1}
    kernel = imported(portfolio, tmp_path).Kernel(queue)
    assert [kernel.select(**at) for at in sizes] == expected

    write(portfolio, tmp_path / "gemm.h")
    write(portfolios.in_order(device, FLIPS), tmp_path / "flips.h")
    write(portfolios.in_order(device, TYPES), tmp_path / "types.h")
    calls = "".join(f'printf("%d ", gemm_select(&plan, {", ".join(str(at[n]) for n in names)}));\n' for at in sizes)
    formulas = ["-7 // a", "a % -4", "(a - 9) // -2", "a and 5", "0 or a", "1 < a <= 3", "not a", "max(a, 1, -9) or 2"]
    calls += "".join(f'printf("%lld ", (long long) {in_c(text, "gemm", lambda _: "3LL")});\n' for text in formulas)
    (tmp_path / "main.cpp").write_text(
        '#include <stdio.h>\n#include "gemm.h"\n#include "flips.h"\n#include "types.h"\nint main() {\n'
        "gemm_plan plan;\n"
        f"plan.limits = {{0, 1, {device.compute_units}, 64, {{64, 64, 64}}, 1024, 1024}};\n{calls}"
        'plan.limits.items = 0;\nprintf("%d", gemm_select(&plan, 1, 1, 1));\n}\n'
    )
    c_programs.run(tmp_path, "g++", "-std=c++11", *c_programs.STRICT, "main.cpp", *loader, "-o", "main")
    values = [evaluate(text, {"a": 3}) for text in formulas]
    assert list(map(int, c_programs.run(tmp_path, "./main").split())) == [*expected, *values, -1]


def test_a_module_keeps_within_the_limits_and_to_its_queue(device, queue, tmp_path):
    greedy = [portfolios.relaunched(AXPY, items=(1 << 20,)), portfolios.relaunched(AXPY, local_bytes=1 << 40)]
    axpy = imported(portfolios.in_order(device, *greedy, AXPY), tmp_path).Kernel(queue)
    assert axpy.select(n=9) == 2
    x = np.arange(9, dtype=np.float32)
    on_device = cla.to_device(queue, x)
    np.testing.assert_array_equal(axpy(alpha=2, x=on_device, y=x)["out"].get(), 3 * x)
    other = cl.CommandQueue(cl.Context([queue.device]))
    with pytest.raises(ValueError, match="'x' is in another OpenCL context"):
        axpy(alpha=2, x=cla.to_device(other, x), y=x)
    assert imported(portfolios.in_order(device, AXPY), tmp_path).run(alpha=2, x=on_device, y=x)["out"].queue == queue
    with pytest.raises(TypeError, match="the sizes are n"):
        axpy.select(m=9)


@pytest.mark.parametrize("target", ["c", "opencl", "cuda"])
def test_a_module_defines_every_name_that_it_uses(target):
    """Those on its rarest paths too, which no other test runs."""
    portfolio = portfolios.in_order(Device(target=target), dataclasses.replace(AXPY, target=target))
    text = render(portfolio, ".py")
    top = symtable.symtable(text, "tuned.py", "exec")
    tables, used = [top], set()
    for table in tables:
        tables += table.get_children()
        used |= {each.get_name() for each in table.get_symbols() if each.is_global() and each.is_referenced()}
    defined = {each.get_name() for each in top.get_symbols() if each.is_assigned() or each.is_imported()}
    assert {"Caller", "InputError"} <= used <= defined | {*dir(builtins)}
    assert not re.search(r"(from|import) loopwright", text)


def test_a_size_may_be_a_plain_number_to_one_variant(device, queue, tmp_path):
    arguments = (*AXPY.arguments[:-1], dataclasses.replace(AXPY.arguments[-1], is_size=False))
    shaped = (dataclasses.replace(each, shape=("4",)) if hasattr(each, "shape") else each for each in arguments)
    fixed = portfolios.relaunched(dataclasses.replace(AXPY, arguments=tuple(shaped)), groups=("1",))
    general = dataclasses.replace(fixed, arguments=(*fixed.arguments[:-1], AXPY.arguments[-1]))
    kernel = imported(portfolios.in_order(device, fixed, general, defaults={"n": 4}), tmp_path).Kernel(queue)
    assert kernel.select() == 0
    assert kernel(alpha=2, x=[1, 2, 3, 4], y=[1, 1, 1, 1])["out"].tolist() == [3, 5, 7, 9]


def test_source_says_how_to_launch_it_and_builds(device, queue):
    portfolio = portfolios.library("gemm", device)
    text = render(portfolio, ".cl")
    head = text[: text.index("*/")]
    for words in (
        "Recipe: split",
        "Parameters: width=4",
        device.name,
        "k=300, m=37, n=19",
        "work-groups: (",
        "Scratch",
    ):
        assert words in head
    built = cl.Program(queue.context, text).build(["-w", "-cl-std=CL1.2", "-DLW_VARIANT=1"], cache_dir=False)
    assert {*built.kernel_names.split(";")} == {launch.name for launch in portfolio.variants[1].program.functions}


def test_text_stays_text_and_equal_input_gives_equal_bytes(device, loader, tmp_path):
    nasty = 'a */ """ \\\n#error ??/ é\\'
    winner = portfolios.variant(
        dataclasses.replace(AXPY, source=AXPY.source + '// "??/" é \\ x\n'), nasty, note=nasty, a=1
    )
    portfolio = Portfolio.of_one("3 " + nasty, dataclasses.replace(device, name=nasty), winner)
    assert imported(portfolio, tmp_path).SOURCES[0] == winner.program.source
    write(portfolio, tmp_path / "tuned.h")
    c_programs.run(tmp_path, "gcc", "-std=c99", *c_programs.STRICT, "-fsyntax-only", "tuned.h")

    gemm = portfolios.library("gemm", device)
    elsewhere = dataclasses.replace(Portfolio.from_dict(gemm.to_dict()), device=dataclasses.replace(device, id="x"))
    for suffix in (".cl", ".py", ".h"):
        assert render(gemm, suffix) == render(elsewhere, suffix)
    with pytest.raises(lw.Error, match=r"must end in \.cl .* not '\.cu'"):
        render(gemm, ".cu")
    with pytest.raises(lw.Error, match="C identifier"):
        render(gemm, ".h", "a b")
