"""Results that lose more digits to rounding than their inputs account for.

A projection may cancel a vector exactly, and an unstable recurrence amplifies its own errors. Changed inputs show
neither, so the tolerances come out too tight. Runs in which each operation rounds differently show both.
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

_PLAINLY = 8
"""An element keeps its tolerance unless the runs move it this many times as far."""


def with_lost_digits(case: Case, runs: Sequence[Outputs], roundoff: float, may_be_singular: bool) -> Case:
    """`case` with room for the elements that `runs` move too far, if they keep a digit or lie next to zero.

    If it `may_be_singular` and some other element keeps no digit, the kernel has divided by what is all rounding.
    Then no element without a digit is compared.
    """
    floats = {name: each for name, each in case.expected.items() if each.tolerance is not None}
    moves, small, is_singular = {}, {}, False
    for name, each in floats.items():
        moves[name] = by_parts(_moved, each.values, *(run[name] for run in runs))
        lost, kept = by_parts(_by_digits, each.values, moves[name])
        small[name] = math.sqrt(roundoff) * (_greatest(kept) or _largest_input(case))
        is_singular |= may_be_singular and _greatest(lost) > small[name]
    changed = {
        name: each.by_parts(functools.partial(_with_room, small[name], is_singular), moves[name])
        for name, each in floats.items()
    }
    return dataclasses.replace(case, expected=case.expected | changed)


def _moved(own: np.ndarray, *others: np.ndarray) -> np.ndarray:
    """Infinite where some run gives no number."""
    with np.errstate(all="ignore"):
        moved = np.max([np.abs(other - own) for other in others], axis=0)
    return np.where(is_poison(own), 0, np.where(np.isfinite(moved), moved, np.inf))


def _has_no_digit(values: np.ndarray, moved: np.ndarray) -> np.ndarray:
    return np.isinf(moved) | (moved > np.abs(values) / 8)


def _by_digits(values: np.ndarray, moved: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The moves of the elements with no digit, and the values of the others."""
    is_lost = _has_no_digit(values, moved)
    return np.where(is_lost, moved, 0), np.where(is_lost, 0, values)


def _greatest(flat: np.ndarray) -> float:
    return float(largest(flat).max(initial=0))


def _largest_input(case: Case) -> float:
    floats = (each for each in case.members.values.values() if number_kind(each.dtype) in "fc")
    return max((_greatest(np.atleast_1d(each)) for each in floats), default=0.0)


def _with_room(small: float, is_singular: bool, expected: Expected, moved: np.ndarray) -> Expected:
    is_lost, undefined = _has_no_digit(expected.values, moved), expected.undefined
    assert expected.tolerance is not None
    tolerance = np.where(~is_lost & (moved / _PLAINLY > expected.tolerance), moved, expected.tolerance)
    # Among many elements, all the runs happen to leave some nearly where they were.
    tolerance = np.where(is_lost & (moved <= small), np.maximum(8 * np.minimum(moved, small), tolerance), tolerance)
    if is_singular:
        undefined = is_lost if undefined is None else is_lost | undefined
    return dataclasses.replace(expected, tolerance=tolerance, undefined=undefined)
