"""Results that are all rounding, as where a projection cancels a vector exactly.

Changed inputs do not move them, so their tolerances come out too tight. Runs that round differently do move them.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence

import numpy as np

from loopwright.common.dtypes import number_kind
from loopwright.search.checks.tolerance import Outputs, largest
from loopwright.search.workers.cases import Case, Expected, is_poison
from loopwright.search.workers.spilling import by_parts


def with_lost_digits(case: Case, runs: Sequence[Outputs], roundoff: float, may_be_singular: bool) -> Case:
    """`case` with room for the elements that are next to zero, and of which `runs` share no digit.

    If it `may_be_singular` and a larger element has no digit either, the kernel has divided by such a value.
    Then no element without a digit is compared.
    """
    floats = {name: each for name, each in case.expected.items() if each.tolerance is not None}
    spreads = {name: by_parts(_spread, each.values, *(run[name] for run in runs)) for name, each in floats.items()}
    small = {name: math.sqrt(roundoff) * _scale(case, each.values, spreads[name]) for name, each in floats.items()}
    is_singular = may_be_singular and any(largest(spreads[name]).max(initial=0) > small[name] for name in floats)
    changed = {
        name: each.by_parts(functools.partial(_with_room, small[name], is_singular), spreads[name])
        for name, each in floats.items()
    }
    return dataclasses.replace(case, expected=case.expected | changed)


def _spread(own: np.ndarray, *others: np.ndarray) -> np.ndarray:
    """How far the runs move each element that has no correct digit, and 0 for the rest. It may be infinite."""
    with np.errstate(all="ignore"):
        moved = np.max([np.abs(other - own) for other in others], axis=0)
        moved = np.where(np.isfinite(moved), np.where(moved > np.abs(own) / 8, moved, 0), np.inf)
    return np.where(is_poison(own), 0, moved)


def _scale(case: Case, values: np.ndarray, spread: np.ndarray) -> float:
    """The size of an output's largest element that has digits. Without one, that of the largest input."""
    inputs = (np.atleast_1d(each) for each in case.members.values.values() if number_kind(each.dtype) in "fc")
    with_digits = by_parts(lambda values, spread: np.where(spread > 0, 0, values), values, spread)
    return float(largest(with_digits).max(initial=0) or max((largest(x).max(initial=0) for x in inputs), default=0))


def _with_room(small: float, is_singular: bool, expected: Expected, spread: np.ndarray) -> Expected:
    if is_singular:
        undefined = spread > 0 if expected.undefined is None else (spread > 0) | expected.undefined
        return dataclasses.replace(expected, undefined=undefined)
    return dataclasses.replace(expected, tolerance=expected.tolerance + np.where(spread <= small, 2 * spread, 0))
