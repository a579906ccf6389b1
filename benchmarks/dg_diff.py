"""dg-diff beside `np.matmul` and the best classic work-group configuration, and the cost of a call.

python benchmarks/dg_diff.py [--time-limit SECONDS]
"""

from __future__ import annotations

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import pyopencl as cl
import pyopencl.array as cla
from timing import alternate, waited

import loopwright as lw
from loopwright.backends.devices import open_runtime
from loopwright.kernels.dg_gpu import classic

CASES = [(100_000, 35, 35), (100_003, 35, 35), (100_000, 56, 20)]


def compare(queue: Any, elements: int, nodes_in: int, nodes_out: int, options: argparse.Namespace) -> str:
    problem = lw.kernels.get("dg-diff", elements=elements, nodes_in=nodes_in, nodes_out=nodes_out)
    winner = lw.tune(problem, time_limit=options.time_limit, device=queue, store=False).best
    usual = lw.tune(problem, classic, time_limit=options.classic_limit, device=queue, store=False).best

    inputs = problem.inputs()
    expected = problem.reference(**inputs)["result"]
    out = np.empty(expected.shape, np.float32)
    arrays = {name: cla.to_device(queue, value) for name, value in (inputs | {"result": out}).items()}
    contenders: dict[str, Callable[[], object]] = {"numpy": lambda: np.matmul(inputs["mat"], inputs["vec"], out=out)}
    contenders["numpy"]()
    for name, trial in (("winner", winner), ("classic", usual)):
        contenders[name] = waited(queue, trial, arrays)
        arrays["result"].fill(np.nan)
        contenders[name]()
        np.testing.assert_allclose(arrays["result"].get(), expected, atol=1e-4)
    seconds = alternate(contenders, rounds=7)
    cells = [f"{seconds[name] * 1e3:.2f} ms ({seconds['numpy'] / seconds[name]:.2f})" for name in ("winner", "classic")]
    row = [elements, f"{nodes_in} to {nodes_out}", f"{seconds['numpy'] * 1e3:.2f} ms", *cells, winner.params]
    return f"| {' | '.join(map(str, row))} |"


def overhead(queue: Any) -> str:
    """Median microseconds of a call and a wait, on a problem so small that the kernel takes no time."""
    problem = lw.kernels.get("dg-diff", elements=16, nodes_in=2, nodes_out=2)
    schedule = problem.schedule()
    inputs = problem.inputs() | {"result": np.empty((2, 16), np.float32)}
    arrays = {name: cla.to_device(queue, value) for name, value in inputs.items()}
    kernel = cl.Program(queue.context, schedule.code()).build().all_kernels()[0]
    kernel.set_scalar_arg_dtypes([None, None, None, np.int32])
    buffers = [arrays[name].data for name in ("mat", "vec", "result")]
    calls = {
        "bare": waited(queue, lambda: kernel(queue, (1,), (1,), *buffers, 16), {}),
        "ours": waited(queue, schedule.compile(queue), arrays),
    }
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(3000):
        for name, call in calls.items():
            start = time.perf_counter()
            call()
            times[name].append(time.perf_counter() - start)
    bare, ours = (statistics.median(times[name]) * 1e6 for name in calls)
    return f"A bare launch takes {bare:.0f} us and a call {ours:.0f} us: {ours - bare:+.0f} us."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--time-limit", type=float, default=60, help="seconds of search for each size")
    parser.add_argument("--classic-limit", type=float, default=60, help="the same, for the classic recipe alone")
    parser.add_argument("--device")
    options = parser.parse_args()
    runtime: Any = open_runtime(options.device)
    print(f"{runtime.device.name}\n{overhead(runtime.queue)}\n")
    print("| Elements | Nodes | NumPy | Winner (speed over NumPy) | Best classic | Winner's parameters |")
    print("|---|---|---|---|---|---|")
    for case in CASES:
        print(compare(runtime.queue, *case, options), flush=True)


if __name__ == "__main__":
    main()
