"""sumpy's particle kernels beside sumpy's own schedules, and TSFC's assembly beside plain C.

python benchmarks/particles_and_cells.py [ROW ...] [--time-limit SECONDS] [--budget N]

A row whose package is not installed is left out.
"""

from __future__ import annotations

import copy
import ctypes
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import loopy as lp
import numpy as np
import pyopencl as cl
import pyopencl.array
from command_line import parser_for
from particles_and_cells_cases import CASES, Case, parts
from placement import Place
from timing import alternate

import loopwright as lw

Peer = tuple[Callable[[], Any], np.ndarray]
"""A call that waits for its work, and the result of its first run."""

COMPILERS = ("gcc", "clang", "clang-19")
FLAGS = ("-O3", "-march=native", "-ffast-math", "-fPIC")


def own_schedule(case: Case, queue: cl.CommandQueue) -> Peer:
    """loopy's executor on arrays that are on the device already, as sumpy calls it."""

    def resident(value: Any) -> Any:
        if value.dtype != object:
            return cl.array.to_device(queue, value) if value.ndim else value
        held = parts(value)
        for at, part in enumerate(value):
            held[at] = resident(part)
        return held

    executor, arguments = case.kernel.executor(queue.context), {k: resident(v) for k, v in case.inputs.items()}

    def call() -> None:
        executor(queue, **arguments)
        queue.finish()

    call()
    return call, np.array([part.get() for part in arguments[case.output]])


def compiled(kernel: lp.TranslationUnit, compiler: str) -> Any:
    """Linked without -ffast-math, which would make the whole process flush denormals."""
    source = "#include <stdint.h>\n#include <math.h>\n" + lp.generate_code_v2(kernel).device_code()
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([compiler, *FLAGS, "-c", "-xc", "-", "-o", f"{folder}/a.o"], input=source.encode(), check=True)
        subprocess.run([compiler, "-shared", f"{folder}/a.o", "-o", f"{folder}/a.so", "-lm"], check=True)
        return ctypes.CDLL(f"{folder}/a.so")[kernel.default_entrypoint.name]


def plain_c(case: Case, function: Any, cores: int) -> Peer:
    """Each core assembles its share of the cells into a vector of its own, as an MPI rank does. Nobody adds them up."""
    inputs, pool = case.inputs, ThreadPoolExecutor(cores)
    shares = []
    for corners, nodes in zip(*(np.array_split(inputs[name], cores) for name in ("corners", "nodes")), strict=True):
        sizes = {"cells": len(nodes), "points": len(inputs["vertices"]), "unknowns": len(inputs["u"])}
        shares.append(inputs | sizes | {"corners": corners, "nodes": nodes, case.output: inputs[case.output].copy()})
    values = [[share[argument.name] for argument in case.kernel.default_entrypoint.args] for share in shares]
    calls = [[v if isinstance(v, int) else ctypes.c_void_p(v.ctypes.data) for v in each] for each in values]

    def call() -> object:
        others = [pool.submit(function, *each) for each in calls[1:]]
        function(*calls[0])
        return shares, [other.result() for other in others]

    call()
    return call, sum(share[case.output] for share in shares)


def peers(case: Case, queue: cl.CommandQueue, cores: int) -> dict[tuple[str, str], Peer]:
    """By column and by form. The fastest form of each column counts."""
    if "nodes" not in case.inputs:
        return {("all", "sumpy"): own_schedule(case, queue)}
    functions = {name: compiled(case.kernel, name) for name in COMPILERS if shutil.which(name)}
    columns = {"one": 1, "all": cores}
    return {(key, name): plain_c(case, f, n) for name, f in functions.items() for key, n in columns.items()}


def ours(case: Case, function: Any) -> Peer:
    arguments = copy.deepcopy(case.inputs)
    function(**arguments)
    return lambda: function(**arguments), np.array(list(arguments[case.output]))


def row(name: str, case: Case, queue: cl.CommandQueue, search: dict[str, Any]) -> str:
    result = lw.tune(case.kernel, inputs=case.inputs, device="native", store=False, **search)
    others = peers(case, queue, result.device.compute_units)
    call, found = ours(case, result.best)
    for (_, form), (_, expected) in others.items():
        np.testing.assert_allclose(found, expected, 1e-10, 1e-13 * np.abs(expected).max(), err_msg=f"{name}: {form}")
    calls = {"ours": call} | {f"{column} {form}": peer[0] for (column, form), peer in others.items()}
    seconds = alternate(calls, rounds=7, patience=2.0)
    cells = [f"{seconds['ours'] * 1e3:.2f} ms"]
    for column in ("all", "one"):
        forms = {form: seconds[f"{column} {form}"] for key, form in others if key == column}
        best = min(forms, key=forms.__getitem__, default=None)
        cells.append(f"{forms[best] * 1e3:.2f} ms, {best} ({forms[best] / seconds['ours']:.2f})" if best else "")
    return f"| {name} | {' | '.join(cells)} | {len(result.trials)} | {result.best.label} |"


def main() -> None:
    parser = parser_for(__doc__, CASES)
    options = parser.parse_args()
    place = Place("opencl")
    queue = place.queue
    print(f"{Place('native')}. sumpy runs on {place}.\n")
    print("| Kernel | Ours | Peer on every core (speed-up) | Peer on one core (speed-up) | Trials | Winner |")
    print("|---" * 6 + "|")
    for name in options.rows or CASES:
        try:
            case = CASES[name](queue.context)
        except ModuleNotFoundError as error:
            print(f"| {name} | needs {error.name} | | | | |")
            continue
        print(row(name, case, queue, {"time_limit": options.time_limit, "budget": options.budget}), flush=True)


if __name__ == "__main__":
    main()
