"""Tune the library's kernels on an NVIDIA GPU, and time them beside cuBLAS, cuDNN and PyTorch.

    python benchmarks/gpu.py                      # every row
    python benchmarks/gpu.py gemm --time-limit 60

Each contender is checked against the double-precision reference, captured in a CUDA graph and replayed, so the times
hold no Python. Arrays that fit in the L2 cache stay there. TF32 is off. It needs PyTorch built for CUDA.
"""

from __future__ import annotations

import argparse
import json
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import loopwright as lw
from loopwright.backends.devices import resolve

try:
    import gpu_peers
    import torch
except ModuleNotFoundError:
    sys.exit("error: this benchmark needs PyTorch. Install it with: pip install torch")

RECORD_VERSION = 1
OURS, COPY = "Loopwright", "copy"
_GRAPH_SECONDS = 0.005
_COPY_BYTES = 256 << 20


class Row(NamedTuple):
    kernel: str
    settings: Mapping[str, Any]
    target: tuple[str, float] | None = None
    """A peer, and the least fraction of its speed."""
    seconds: float = 16
    """Of search."""

    @property
    def label(self) -> str:
        return " ".join([self.kernel, *(f"{name}={value}" for name, value in self.settings.items())])


_VECTOR, _MATRIX = {"n": 1 << 25}, {"m": 4096, "n": 8192}
ROWS = [
    *(Row("gemm", dict.fromkeys("mnk", n), ("cuBLAS", 0.9), s) for n, s in ((1024, 25), (2048, 30), (4096, 40))),
    *(Row(name, _VECTOR, (COPY, 0.9), 22) for name in ("axpy", "dot")),
    *(Row(name, _MATRIX, (COPY, 0.9), 22) for name in ("matrix-add", "ger")),
    *(Row("gemv", {"m": 8192, "n": 8192, "layout": layout}, (COPY, 0.9), 22) for layout in "nt"),
    Row("dg-diff", {}, ("cuBLAS", 1.0)),
    *(Row(name, {}) for name in ("dg-grad", "dg-div", "dg-lift", "cauchy-sym", "cauchy-sym-backward")),
    *(Row(f"depthwise-{name}", {}) for name in ("fprop", "bprop", "update")),
]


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


def verify(name: str, outputs: list[Any], reference: Mapping[str, np.ndarray]) -> None:
    for found, (key, values) in zip(outputs, reference.items(), strict=True):
        exact = torch.as_tensor(values).cuda()
        error = float((found - exact).abs().max() / exact.abs().max())
        if found.shape != exact.shape or not error < 1000 * torch.finfo(found.dtype).eps:
            raise lw.Error(f"{name} is wrong in {key}, by {error:.1e} of its largest value")


def measure(row: Row, bandwidth: float, time_limit: float | None) -> dict[str, Any]:
    problem = lw.kernels.get(row.kernel, **row.settings)
    result = lw.tune(problem, device="cuda:0", time_limit=time_limit or row.seconds, store=False)
    inputs = problem.inputs(seed=1)
    reference = problem.reference(**inputs)
    tensors = {name: torch.from_numpy(x).cuda() if np.ndim(x) else x for name, x in inputs.items()}
    outputs = result.best(**tensors)
    verify(OURS, [outputs[name] for name in reference], reference)
    peers = list(gpu_peers.peers_of(problem, tensors))
    for peer in peers:
        verify(peer.name, peer.outputs(peer.call()), reference)
    times = alternate({OURS: lambda: result.best(**tensors)} | {peer.name: peer.call for peer in peers})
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
        "candidates": len(result.trials),
        "failures": result.failures,
    }


def cells(row: Row, record: Mapping[str, Any]) -> list[str]:
    ratios = {name: seconds / record["seconds"] for name, seconds in record["peers"].items()}
    verdict = ""
    if row.target:
        peer, least = row.target
        verdict = f"{least} of {peer}: {'met' if ratios[peer] >= least else 'MISSED'}"
    speeds = ", ".join(f"{ratio:.2f} {name}" for name, ratio in ratios.items() if ratio >= 0.1 or name != COPY)
    rate = f"{record['rate']:.0f} {record['metric']}"
    return [f"`{row.label}`", f"{1e6 * record['seconds']:.1f}", rate, speeds, verdict, str(record["candidates"])]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", help="run only the rows whose label holds one of these")
    parser.add_argument("--time-limit", type=float, metavar="S", help="seconds of search for each row (16 to 40)")
    parser.add_argument("--out", type=Path, help="a file that gets one line of JSON as each row ends")
    args = parser.parse_args()
    rows = [row for row in ROWS if not args.rows or any(part in row.label for part in args.rows)]
    if not rows:
        raise lw.Error(f"no row matches. The kernels are {', '.join(dict.fromkeys(row.kernel for row in ROWS))}.")
    device, began, failed = resolve("cuda:0"), time.monotonic(), 0
    if not torch.cuda.is_available():
        raise lw.Error("this PyTorch is built without CUDA. Install one that has it: see https://pytorch.org.")
    gpu_peers.use_full_precision()
    bandwidth = copy_bandwidth()
    print(f"{device.name} ({device.driver}), PyTorch {torch.__version__}. A copy moves {bandwidth / 1e9:.0f} GB/s.\n")
    print("| Kernel | µs | Rate | Speed over | Target | Candidates |\n|---|---|---|---|---|---|", flush=True)
    for row in rows:
        try:
            record = measure(row, bandwidth, args.time_limit)
        except lw.Error as error:
            failed += 1
            print(f"{row.label} failed: {error}", file=sys.stderr)
            continue
        print(f"| {' | '.join(cells(row, record))} |", flush=True)
        if args.out:
            with args.out.open("a", encoding="utf-8") as out:
                print(json.dumps(record), file=out)
    print(f"\nA call on tensors takes {1e6 * call_seconds():.1f} µs of the host's time.")
    print(f"It took {time.monotonic() - began:.0f} s.")
    return int(failed > 0)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (lw.Error, OSError) as error:
        sys.exit(f"error: {error}")
