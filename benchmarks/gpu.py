"""Tune the library's kernels on an NVIDIA GPU, and time them beside cuBLAS, cuDNN, PyTorch and torch.compile.

    python benchmarks/gpu.py                      # every row
    python benchmarks/gpu.py gemm --time-limit 60

Each contender is checked against the double-precision reference, captured in a CUDA graph and replayed, so the times
hold no Python. Arrays that fit in the L2 cache stay there. TF32 is off for all, but in the rows that name it. The
roofline is set by the bandwidth of a copy and by the rate of cuBLAS on a large product. It needs PyTorch for CUDA.
"""

from __future__ import annotations

import argparse
import functools
import json
import math
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from gpu_rows import COPY, LEADING, PLAIN, ROOFLINE, ROWS, Row, cells, search_seconds

import loopwright as lw
from loopwright.backends.devices import resolve
from loopwright.backends.numpy_arrays import as_tensor
from loopwright.backends.source_text import has_warp_instructions

try:
    import gpu_peers
    import torch
    from library_peers import Peer
except ModuleNotFoundError:
    sys.exit("error: this benchmark needs PyTorch. Install it with: pip install torch")

RECORD_VERSION = 1
OURS = "Loopwright"
_GRAPH_SECONDS = 0.005
_COPY_BYTES = 256 << 20


def _timer(call: Callable[[], Any], repeats: int) -> Callable[[], float]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(repeats):
            call()

    def seconds() -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        graph.replay()  # Keeps the GPU busy while the timed one is enqueued.
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return 1e-3 * start.elapsed_time(end) / repeats

    return seconds


def alternate(contenders: Mapping[str, Callable[[], Any]], rounds: int = 7) -> dict[str, float]:
    """The median seconds for one call of each, timed in turn."""
    timers = {}
    for name, call in contenders.items():
        timers[name] = _timer(call, max(1, min(100, int(_GRAPH_SECONDS / _timer(call, 1)()))))
    samples = [{name: timer() for name, timer in timers.items()} for _ in range(rounds)]
    return {name: statistics.median(sample[name] for sample in samples) for name in timers}


def copy_bandwidth() -> float:
    """Bytes read and written each second by a copy from device to device."""
    source, destination = torch.randn(2, _COPY_BYTES // 4, device="cuda")
    return 2 * _COPY_BYTES / alternate({COPY: lambda: destination.copy_(source)})[COPY]


@functools.cache
def product_rate(dtype: str, n: int = 4096) -> float:
    """Operations a second of cuBLAS, which uses tensor cores for float64."""
    a = torch.randn(n, n, dtype=getattr(torch, dtype), device="cuda")
    a @ a  # cuBLAS cannot start up while a graph is captured.
    return 2 * n**3 / alternate({"cuBLAS": lambda: a @ a})["cuBLAS"]


def call_seconds(calls: int = 1000) -> float:
    """From a call on a tiny problem to its return, with the output passed in."""
    problem = lw.kernels.get("matrix-add", m=4, n=4)
    add, (a, b, out) = problem.schedule().compile("cuda:0"), torch.zeros(3, 4, 4, device="cuda")
    times = []
    for _ in range(calls):
        start = time.perf_counter()
        add(a=a, b=b, out=out)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def verify(peer: Peer, reference: Mapping[str, np.ndarray], is_tf32: bool) -> None:
    for found, (key, values) in zip(peer.outputs(peer.call()), reference.items(), strict=True):
        exact = torch.as_tensor(values).cuda()
        error = float((found - exact).abs().max() / exact.abs().max())
        eps = 2.0**-10 if is_tf32 else torch.finfo(found.dtype).eps
        if found.shape != exact.shape or not error < eps * (4 if eps > 1e-4 else 1000):
            raise lw.Error(f"{peer.name} is wrong in {key}, by {error:.1e} of its largest value")


def measure(row: Row, bandwidth: float, time_limit: float) -> dict[str, Any]:
    problem, is_tf32 = lw.kernels.get(row.kernel, **row.settings), row.tolerance == "tf32"
    tune = functools.partial(lw.tune, problem, device="cuda:0", time_limit=time_limit, store=False)
    result = tune(tolerance=row.tolerance)
    inputs = problem.inputs(seed=1)
    reference = problem.reference(**inputs)
    tensors = {name: as_tensor(x).cuda() if np.ndim(x) else x for name, x in inputs.items()}
    winners = {OURS: result.best} | ({PLAIN: tune(problem.gpu_recipes).best} if PLAIN in row.targets else {})
    gpu_peers.allow_tf32(is_tf32)
    peers = list(gpu_peers.peers_of(problem, tensors))
    compiled = [gpu_peers.compiled(peers[-1])] if row in LEADING else []
    for name, winner in winners.items():
        peers.append(Peer(name, functools.partial(winner, **tensors), lambda found: [found[key] for key in reference]))
    for peer in peers:
        verify(peer, reference, is_tf32)
    for peer in compiled:
        try:
            verify(peer, reference, is_tf32)
            peers.append(peer)
        except (lw.Error, RuntimeError) as error:  # As without Triton. No target rests on it, so the row goes on.
            print(f"{row.label} has no {peer.name}: {error}", file=sys.stderr)
    times = alternate({peer.name: peer.call for peer in peers})
    if ROOFLINE in row.targets:
        times[ROOFLINE] = max(problem.bytes / bandwidth, problem.flops / product_rate(problem.settings["dtype"]))
    seconds = times.pop(OURS)
    return {
        "version": RECORD_VERSION,
        "device": f"{result.device.name}, {result.device.driver}, PyTorch {torch.__version__}",
        "row": row.label,
        "seconds": seconds,
        "rate": (problem.bytes if problem.metric == "GB/s" else problem.flops) / seconds / 1e9,
        "metric": problem.metric,
        "peers": times | {COPY: problem.bytes / bandwidth},
        "winner": result.best.label,
        "uses_tensor_cores": has_warp_instructions(result.best.program.source),
        "candidates": len(result.trials),
        "failures": result.failures,
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", help="run only the rows whose label holds one of these")
    parser.add_argument("--time-limit", type=float, metavar="S", help="seconds of search for each row (14 to 40)")
    parser.add_argument("--within", type=float, metavar="S", help="shorten searches and leave out rows to end in time")
    parser.add_argument("--out", type=Path, help="a file that gets one line of JSON as each row ends")
    args = parser.parse_args()
    rows = [row for row in ROWS if not args.rows or any(part in row.label for part in args.rows)]
    if not rows:
        raise lw.Error(f"no row matches. The kernels are {', '.join(dict.fromkeys(row.kernel for row in ROWS))}.")
    device, began, failed = resolve("cuda:0"), time.monotonic(), 0
    if not torch.cuda.is_available():
        raise lw.Error("this PyTorch is built without CUDA. Install one that has it: see https://pytorch.org.")
    bandwidth = copy_bandwidth()
    print(f"{device.name} ({device.driver}), PyTorch {torch.__version__}. A copy moves {bandwidth / 1e9:.0f} GB/s.\n")
    print("| Kernel | µs | Rate | Speed over | Target | Candidates |\n|---|---|---|---|---|---|", flush=True)
    deadline, left_out = began + (math.inf if args.within is None else args.within), []
    for number, row in enumerate(rows):
        if (seconds := search_seconds(rows[number:], deadline - time.monotonic())) is None:
            left_out.append(row.label)
            continue
        try:
            record = measure(row, bandwidth, args.time_limit or seconds)
        except (lw.Error, RuntimeError) as error:  # PyTorch's errors too.
            failed += 1
            print(f"{row.label} failed: {error}", file=sys.stderr)
            continue
        print(f"| {' | '.join(cells(row, record))} |", flush=True)
        if args.out:
            with args.out.open("a", encoding="utf-8") as out:
                print(json.dumps(record), file=out)
    if left_out:
        print(f"\nThere was no time for: {'; '.join(left_out)}.")
    print(f"\nA call on tensors takes {1e6 * call_seconds():.1f} µs of the host's time.")
    print(f"It took {time.monotonic() - began:.0f} s.")
    return int(failed > 0)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (lw.Error, OSError) as error:
        sys.exit(f"error: {error}")
