"""Tune the library and the plainly written kernels at small sizes, and list every candidate that is judged wrong.

python benchmarks/right_candidates.py [KERNEL ...] [--budget 6] [--device native]

All their candidates are right, so the list should be empty.
"""

import argparse
import collections
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
from planted_kernels import subjects

import loopwright as lw
from loopwright.kernels import catalog

LENGTHS = (131, 37, 19, 11)


def searches() -> Iterator[tuple[str, Any, dict[str, Any]]]:
    for name, entry in catalog().items():
        sizes = dict(zip(lw.kernels.get(name).sizes, LENGTHS, strict=False))
        for dtype in entry.choices["dtype"]:
            yield f"{name}:{dtype}", lw.kernels.get(name, **sizes, dtype=dtype), {}
    for name, kernel, sizes, indices in subjects():
        inputs = indices(np.random.default_rng(0), **sizes) if indices else {}
        yield f"{name}:derived", kernel, {"sizes": sizes, "inputs": inputs}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kernels", nargs="*", metavar="KERNEL", help="a name, a dtype, or `derived`")
    parser.add_argument("--budget", type=int, default=6)
    parser.add_argument("--device", default="native")
    options = parser.parse_args()
    total: collections.Counter[str] = collections.Counter()
    for name, kernel, given in searches():
        if options.kernels and not {name, *name.split(":")} & {*options.kernels}:
            continue
        result = lw.tune(kernel, budget=options.budget, device=options.device, store=False, **given)
        total += (counts := collections.Counter(trial.status for trial in result.trials))
        print(f"{name}: {dict(counts)}, checking {result.time_spent['checking']:.1f} of {result.elapsed:.1f} s")
        for line in (
            f"{trial.label}: {trial.reason}" for trial in result.trials if trial.status in ("wrong", "crashed")
        ):
            print(f"  {line}")
        print("".join(f"  {note}\n" for note in result.notes if "reach" in note), end="", flush=True)
    print(dict(total))
    sys.exit(total["wrong"] + total["crashed"] > 0)


if __name__ == "__main__":
    main()
