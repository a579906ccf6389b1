"""Derived recipes beside the plain mapping, beside Numba, and beside the library's written recipes.

python benchmarks/derived.py [ROW ...] [--time-limit SECONDS] [--budget N]
"""

from __future__ import annotations

import statistics
from collections.abc import Callable, Mapping
from typing import Any

import derived_numba
import numpy as np
from command_line import parser_for
from derived_kernels import CASES, Case
from placement import Place
from timing import alternate

import loopwright as lw

LIBRARY = {
    "gemm": {"m": 1001, "n": 1003, "k": 999},
    "gemv": {"m": 2501, "n": 2503},
    "dg-diff": {"elements": 100_003},
    "dg-grad": {"elements": 100_003},
}
Arrays = Mapping[str, np.ndarray]


def verify(label: str, found: Arrays, expected: Arrays) -> None:
    for name, values in expected.items():
        tolerance = 1e-4 * np.abs(values).max() if values.dtype.kind == "f" else 0
        np.testing.assert_allclose(found[name], values, rtol=0, atol=tolerance, err_msg=f"{label}: {name}")


def on_device(place: Place, label: str, function: Any, arrays: Arrays, expected: Arrays) -> Callable[[], Any]:
    """A call on device arrays that waits for its work, and whose first result has been checked."""
    resident = place.put(arrays)
    call = place.call(function, resident)
    call()
    verify(label, {name: place.get(resident[name]) for name in expected}, expected)
    return call


def plainly(kernel: Any, case: Case) -> lw.Schedule:
    """One parallel loop of each nest, split over work-groups of 64."""
    s = lw.Schedule(kernel, case.sizes)
    for iname in case.parallel.split(","):
        s = s.split(iname, 64, outer="g.0", inner="l.0")
    return s


def summary(result: Any) -> str:
    return f"{len(result.trials)} | {result.best.label}"


def plain_row(name: str, place: Place, search: dict[str, Any]) -> tuple[str, dict[str, float]]:
    case = CASES[name]
    kernel, inputs = case.kernel(name), case.inputs(case.sizes)
    expected = case.expected(inputs)
    indices = {key: values for key, values in inputs.items() if key in case.integers}
    result = lw.tune(kernel, sizes=case.sizes, inputs=indices, **search)
    dtypes = {key: np.int32 if key in case.integers else np.float32 for key in case.shapes}
    arrays = {key: inputs.get(key, np.zeros(case.shape(key, case.sizes), dtypes[key])) for key in case.shapes}

    own, peer = {key: values.copy() for key, values in arrays.items()}, getattr(derived_numba, name)
    peer(**own)
    verify("Numba", own, expected)
    seconds = alternate(
        {
            "derived": on_device(place, "derived", result.best, arrays, expected),
            "plain": on_device(place, "plain", plainly(kernel, case).compile(place.spec), arrays, expected),
            "Numba": lambda: peer(**own),
        },
        rounds=9,
        seconds=0.05,
        patience=0.6,
    )
    ratios = {other: seconds[other] / seconds["derived"] for other in ("plain", "Numba")}
    cells = [f"{seconds[other] * 1e3:.2f} ms ({ratio:.2f})" for other, ratio in ratios.items()]
    return f"| {name} | {seconds['derived'] * 1e3:.2f} ms | {' | '.join(cells)} | {summary(result)} |", ratios


def library_row(name: str, place: Place, search: dict[str, Any]) -> str:
    problem = lw.kernels.get(name, **LIBRARY[name])
    inputs = problem.inputs()
    expected = problem.reference(**inputs)
    derived = lw.tune(problem.kernel, sizes=problem.sizes, reference=problem.reference, **search)
    written = lw.tune(problem, **search)
    arrays = inputs | {key: np.zeros(values.shape, np.float32) for key, values in expected.items()}
    winners = {"derived": derived.best, "written": written.best}
    seconds = alternate({key: on_device(place, key, best, arrays, expected) for key, best in winners.items()}, rounds=5)
    cells = [f"{seconds[key] * 1e3:.2f} ms" for key in winners]
    return f"| {name} | {' | '.join(cells)} | {seconds['written'] / seconds['derived']:.2f} | {summary(derived)} |"


def main() -> None:
    parser = parser_for(__doc__, [*CASES, *LIBRARY])
    parser.add_argument("--device", default="native")
    options = parser.parse_args()
    place = Place(options.device)
    search = {"time_limit": options.time_limit, "budget": options.budget, "device": place.spec, "store": False}
    print(f"{place}, Numba {derived_numba.numba.__version__}")

    if names := [name for name in CASES if name in options.rows or not options.rows]:
        print("\n| Kernel | Derived | Plain (speed-up) | Numba (speed-up) | Trials | Winner |\n" + "|---" * 6 + "|")
        rows = []
        for name in names:
            line, ratios = plain_row(name, place, search)
            rows.append(ratios)
            print(line, flush=True)
        print()
        for other in rows[0]:
            each = [ratios[other] for ratios in rows]
            print(f"Over {other}: geometric mean {statistics.geometric_mean(each):.2f}, least {min(each):.2f}")
    if names := [name for name in LIBRARY if name in options.rows or not options.rows]:
        print("\n| Kernel | Derived | Written | Speed over written | Trials | Winner |\n" + "|---" * 6 + "|")
        for name in names:
            print(library_row(name, place, search), flush=True)


if __name__ == "__main__":
    main()
