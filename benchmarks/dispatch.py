"""A gemm dispatcher at sizes that it has not seen, beside tuning each alone, its best single variant and OpenBLAS.

python benchmarks/dispatch.py [--time-limit SECONDS] [--alone-limit SECONDS] [--dispatcher FILE]
"""

from __future__ import annotations

import argparse
import math
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from placement import Place
from timing import alternate

import loopwright as lw
from loopwright.backends.call import Compiled

TRAINING = [
    *((896, 896, 896), (256, 256, 256), (1760, 1760, 1760), (896, 896, 32), (2048, 2048, 128)),
    *((1760, 16, 1760), (2048, 32, 2048), (1760, 128, 1760), (35, 8457, 1760)),
    *((32, 32, 32_000), (64, 64, 16_000), (128, 128, 32_000)),
]
UNSEEN = [
    *((1013, 1013, 1013), (400, 400, 400), (1500, 1200, 700), (1760, 1760, 64)),
    *((2560, 16, 2560), (2048, 64, 2048), (48, 5000, 2048), (96, 96, 48_000)),
]


def named(shape: tuple[int, ...], shrink: int) -> dict[str, int]:
    return {name: max(1, length // shrink) for name, length in zip("mnk", shape, strict=True)}


def time_all(place: Place, problem: Any, functions: dict[str, Callable[..., Any]]) -> dict[str, float]:
    """Seconds for each function and for OpenBLAS, once each has given the right product."""
    inputs = problem.inputs()
    expected = problem.reference(**inputs)["c"]
    out = np.empty(expected.shape, np.float32)
    contenders: dict[str, Callable[[], object]] = {}
    for name, function in functions.items():
        contenders[name], found = place.checked(function, inputs, {"c": expected}, np.float32)
        if not np.abs(found["c"] - expected).max() <= 1e-4 * np.abs(expected).max():
            sys.exit(f"{name} is wrong at {problem.sizes}")
    contenders["OpenBLAS"] = lambda: np.matmul(inputs["a"], inputs["b"], out=out)
    contenders["OpenBLAS"]()
    return alternate(contenders, rounds=4, seconds=0.03, patience=0.3)


def overhead(place: Place, dispatcher: Any) -> tuple[float, float]:
    """Median microseconds of a repeated call and a wait, through the dispatcher and straight to its variant."""
    arrays = place.put({name: np.ones((4, 4), np.float32) for name in "abc"})
    direct = Compiled(dispatcher.select(m=4, n=4, k=4).program, place.spec)
    calls = [place.call(function, arrays) for function in (dispatcher, direct)]
    samples: list[list[float]] = [[], []]
    for _ in range(3000):
        for call, times in zip(calls, samples, strict=True):
            start = time.perf_counter()
            call()
            times.append(1e6 * (time.perf_counter() - start))
    return statistics.median(samples[0]), statistics.median(samples[1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--time-limit", type=float, default=300, help="seconds of training")
    parser.add_argument("--alone-limit", type=float, default=60, help="seconds to tune each unseen size alone")
    parser.add_argument("--dispatcher", type=Path, help="a file to save it in, or to load it from if that exists")
    parser.add_argument("--shrink", type=int, default=1, help="divide every size by this, for a trial run")
    parser.add_argument("--device", default="native")
    options = parser.parse_args()
    place = Place(options.device)
    print(place)

    def show(news: Any) -> None:
        print(f"{news.elapsed:5.1f} s {news.trial}", file=sys.stderr)

    if options.dispatcher and options.dispatcher.exists():
        dispatcher = lw.Dispatcher.load(options.dispatcher, place.spec)
    else:
        began, sizes = time.monotonic(), [named(shape, options.shrink) for shape in TRAINING]
        limit = options.time_limit
        dispatcher = lw.tune_sizes("gemm", sizes=sizes, time_limit=limit, device=place.spec, store=False, progress=show)
        print(f"Trained in {time.monotonic() - began:.0f} s.")
        if options.dispatcher:
            dispatcher.save(options.dispatcher)
    print(f"{dispatcher}. Held out, it reaches {dispatcher.held_out or 0:.2f} of the best known.")
    through, direct = overhead(place, dispatcher)
    print(f"A repeated call takes {through:.1f} us, and {direct:.1f} us straight to the variant.\n")

    singles = {
        f"variant {n}": Compiled(variant.program, place.spec) for n, variant in enumerate(dispatcher.variants[:-1])
    }
    print("| m, n, k | variant | GFLOP/s | of alone | of OpenBLAS | candidates alone |\n|---|---|---|---|---|---|")
    rows = []
    for shape in UNSEEN:
        problem = lw.kernels.get("gemm", **named(shape, options.shrink))
        alone = lw.tune(problem, time_limit=options.alone_limit, device=place.spec, store=False)
        rows.append(seconds := time_all(place, problem, {"dispatcher": dispatcher, "alone": alone.best, **singles}))
        if alone.best is alone.baseline:
            print(f"Nothing was found alone at {problem.sizes}, so it is left out of that mean.", file=sys.stderr)
            seconds["alone"] = math.nan
        print(problem.sizes, {name: round(1e3 * value, 2) for name, value in seconds.items()}, file=sys.stderr)
        cells = [
            ", ".join(map(str, problem.sizes.values())),
            dispatcher.variants.index(dispatcher.select(**problem.sizes)),
            f"{problem.flops / seconds['dispatcher'] / 1e9:.0f}",
            *(f"{seconds[peer] / seconds['dispatcher']:.2f}" for peer in ("alone", "OpenBLAS")),
            len(alone.trials),
        ]
        print(f"| {' | '.join(map(str, cells))} |", flush=True)

    def mean(name: str, peer: str) -> float:
        ratios = [ratio for row in rows if not math.isnan(ratio := row[peer] / row[name])]
        return statistics.geometric_mean(ratios) if ratios else math.nan

    print("\n| Geometric mean | of alone | of OpenBLAS |\n|---|---|---|")
    best_single = sorted(singles, key=lambda name: -mean(name, "OpenBLAS"))[:1]
    for name in ("dispatcher", *best_single, "alone"):
        print(f"| {name} | {mean(name, 'alone'):.2f} | {mean(name, 'OpenBLAS'):.2f} |")


if __name__ == "__main__":
    main()
