"""What the dependence checks and `decouple` cost, in CPU time of this process.

python benchmarks/steps.py legality
python benchmarks/steps.py decouple
"""

import argparse
import itertools
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import loopy as lp
import numpy as np

import loopwright as lw
from loopwright.ir.prepare import without_cache
from loopwright.kernels.common import maths
from loopwright.transforms import step

STATEMENTS = 12


def seconds(action: Callable[[], Any]) -> float:
    start = time.process_time()
    action()
    return time.process_time() - start


def gemm_candidates(checked: bool) -> float:
    """The mean time from a kernel to the source of a register-tiled, packed GEMM. The first is left out."""
    if not checked:
        step.reviewed = lambda start, result: result
    shapes = {"a": ("m", "l"), "b": ("l", "n"), "c": ("m", "n")}
    knl = maths("gemm", {"i": "m", "j": "n", "k": "l"}, "c[i,j] = sum(k, a[i,k] * b[k,j])", shapes, "float32")

    def build(rows: int, vectors: int, depth: int) -> str:
        s = lw.Schedule(knl).split("j", 8, names="vector,lane").vectorize("lane")
        s = s.split("vector", vectors, names="strip,column", inner="ilp").split("strip", 8, outer="g.0")
        s = s.register_tile(i=rows).split("k", depth).accumulate("k_outer")
        return s.reorder("k_outer", "strip_inner", "i_outer").pack("b", "k_inner,column,lane").code()

    build(2, 4, 64)
    points = itertools.product((4, 6), (2, 3), (128, 256))
    return statistics.mean(seconds(lambda point=point: build(*point)) for point in points)


def legality(rounds: int) -> None:
    times: dict[str, list[float]] = {"unchecked": [], "checked": []}
    for mode in [*times] * rounds:  # A fresh process each, so that neither finds the other's caches warm.
        done = subprocess.run([sys.executable, __file__, mode], capture_output=True, text=True, check=True)
        times[mode].append(float(done.stdout))
    without, with_checks = (min(values) for values in times.values())
    print(f"one candidate: {without:.3f} s without checks, {with_checks:.3f} s with: {with_checks / without - 1:+.0%}")


def dg_batch(wg: int) -> Any:
    """Twelve fields differentiated by one matrix, each staged in local memory by loopy's own `add_prefetch`."""
    fields = range(STATEMENTS)
    sums = ", ".join(f"j{f}" for f in fields)
    rows = ", ".join(f"i{f}" for f in fields)
    arguments = [lp.GlobalArg(f"{name}{f}", np.float32, shape="35, n") for name in ("u", "du") for f in fields]
    knl = lp.make_kernel(
        f"{{[k, {rows}, {sums}]: 0 <= k < n and 0 <= {rows}, {sums} < 35}}",
        [f"du{f}[i{f}, k] = sum(j{f}, mat[i{f}, j{f}] * u{f}[j{f}, k])" for f in fields],
        [lp.GlobalArg("mat", np.float32, shape=(35, 35)), *arguments, lp.ValueArg("n", np.int32)],
        lang_version=(2018, 2),
    )
    knl = lp.split_iname(knl, "k", wg, outer_tag="g.0", inner_tag="l.0")
    for f in fields:
        knl = lp.add_prefetch(knl, f"u{f}", f"j{f},k_inner", fetch_outer_inames="k_outer", default_tag=None)
        knl = lp.tag_inames(knl, {f"u{f}_dim_1": "l.0"})
    return knl


class OutOfTime(BaseException):
    pass


def within(limit: float, action: Callable[[], Any]) -> str:
    def stop(*_: Any) -> None:
        raise OutOfTime

    signal.signal(signal.SIGPROF, stop)
    signal.setitimer(signal.ITIMER_PROF, limit)
    try:
        return f"{seconds(action):.2f} s"
    except OutOfTime:
        return f"stopped after {limit:g} s"
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def decouple(limit: float) -> None:
    with without_cache():
        lw.Schedule(lw.kernels.get("dg-diff").kernel).code()
        whole, parts = dg_batch(16), []
        cost = seconds(lambda: parts.append(lw.decouple_domain(whole)))
        print(f"decouple_domain takes {cost:.2f} s", flush=True)
        for name, knl in (("decoupled", parts[0]), ("one domain", whole)):
            entry = knl.default_entrypoint
            print(f"{name}: {len(entry.all_inames())} loops in {len(entry.domains)} domains", flush=True)
            print(f"  our generator: {within(limit, lw.Schedule(knl).code)}", flush=True)
            print(f"  loopy's: {within(limit, lambda knl=knl: lp.generate_code_v2(knl))}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("what", choices=["legality", "decouple", "checked", "unchecked"])
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--limit", type=float, default=20, help="seconds for one generator")
    args = parser.parse_args()
    if args.what == "legality":
        legality(args.rounds)
    elif args.what == "decouple":
        decouple(args.limit)
    else:
        print(gemm_candidates(args.what == "checked"))


if __name__ == "__main__":
    main()
