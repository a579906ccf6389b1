"""Tune the plain loops of `lu` and `cholesky` with no recipe, and time the winners beside SciPy's LAPACK."""

import argparse

import numpy as np
from loop_nests_peers import fastest
from polybench import TABLE
from scipy.linalg import lapack

import loopwright as lw

# The matrices are symmetric, so LAPACK takes the transpose where it lies. Their diagonals leave it no rows to swap.
ROUTINES = {
    "lu": lambda a: lapack.dgetrf(a.T, overwrite_a=True),
    "cholesky": lambda a: lapack.dpotrf(a.T, overwrite_a=True, clean=False),
}


def row(name: str, time_limit: float) -> str:
    loops = TABLE[name]
    fresh = loops.arrays()["a"]
    options = {"sizes": loops.sizes, "inputs": {"a": fresh}, "time_limit": time_limit}
    best, a = lw.tune(loops.kernel(), device="native", store=False, **options).best, fresh.copy()
    seconds = fastest({"ours": lambda: best(a=a), "LAPACK": lambda: ROUTINES[name](a)}, lambda: np.copyto(a, fresh))
    ours, theirs = seconds.values()
    return f"| {name} | {len(a)} | {ours * 1e3:.2f} | {theirs * 1e3:.2f} | {theirs / ours:.2f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--time-limit", type=float, default=60, help="seconds for each search")
    options = parser.parse_args()
    print("| Loops | n | Loopwright (ms) | LAPACK (ms) | Share of LAPACK's speed |\n|---|---|---|---|---|")
    for name in ROUTINES:
        print(row(name, options.time_limit), flush=True)


if __name__ == "__main__":
    main()
