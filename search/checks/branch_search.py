"""Look for inputs that reach a side of a branch which no drawn ones have.

Every element of an input holds the same value, so a trial is a handful of numbers, and the instrumented kernel says
how far apart the branch's operands then are. One input at a time moves along a ladder of sizes. Where the operands
change places between two rungs, bisection finds the crossing. Where they do not, it closes in on the least distance.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from loopwright.common.dtypes import finfo, number_kind
from loopwright.search.checks.branches import GREATER, LESS, UNORDERED, Side

Point = Mapping[str, float]
Gaps = Mapping[tuple[int, int], float]

_EXPONENTS = (0, 1, -1, 2, -2, 3, 4, -4, 6, 8, -8, 11, 14, -14, 20, -20, 30, -30, 45, -45, 62, 100, -100, 300, -300)
_STARTS = 3


class Exhausted(Exception):
    """Ends a search that has used up its runs or its time."""


class _Found(Exception):
    pass


class BranchSearch:
    """`gaps` runs the instrumented kernel. `firm` gives the orders that come up however its operations round."""

    def __init__(
        self,
        dtypes: Mapping[str, np.dtype],
        start: Point,
        gaps: Callable[[Point], Gaps],
        firm: Callable[[Point], frozenset[tuple[int, int]]],
    ) -> None:
        self._dtypes, self._usual = dtypes, start
        self._starts: list[Point] = [{}]
        """Inputs that a point leaves out keep their random values."""
        self._gaps = functools.cache(lambda items: gaps(dict(items)))
        self._firm = functools.cache(lambda items: firm(dict(items)))

    def reach(self, number: int, side: Side, names: list[str]) -> Point | None:
        """A point that reaches `side` of the branch `number`, by moving the inputs `names`. Raises `Exhausted`."""
        wanted = {(number, order) for order in side.orders}

        def measure(point: Point) -> tuple[float, int | None]:
            """The distance between the operands, and their order. None where the branch is not evaluated."""
            items = tuple(sorted(point.items()))
            gaps = {key: gap for key, gap in self._gaps(items).items() if key[0] == number}
            if not wanted.isdisjoint(gaps) and not wanted.isdisjoint(self._firm(items)):
                raise _Found(point)
            ordered = [(abs(gap), order) for (_, order), gap in gaps.items() if order != UNORDERED and gap == gap]
            return min(ordered, default=(math.inf, None))

        try:
            # What reached earlier branches may be what gets to this one at all.
            points = [{name: self._usual[name] for name in names} | dict(point) for point in self._starts]
            starts = [point for point in points if measure(point)[1] is not None] or points[:1]
            point: Point
            for point in starts[:_STARTS]:
                for name in names * min(len(names), 2):
                    point = self._along(point, name, measure)
        except _Found as found:
            self._starts += [found.args[0]] * (found.args[0] not in self._starts)
            return found.args[0]
        return None

    def _along(self, point: Point, name: str, measure: Callable[[Point], tuple[float, int | None]]) -> Point:
        """The best that moving one input can do."""
        scale = _Scale(self._dtypes[name])
        seen: dict[int, tuple[float, int | None]] = {}

        def at(rank: int) -> tuple[float, int | None]:
            rank = min(max(rank, scale.first), scale.last)
            seen[rank] = measure({**point, name: scale.value(rank)})
            return seen[rank]

        here = scale.rank(point[name])
        for rank in (here, *scale.ladder(), *map(scale.rank, point.values())):
            at(rank)
        if not any(_crossings(seen)):
            ranks = sorted(seen)
            best = ranks.index(min(ranks, key=lambda rank: (seen[rank][0], abs(rank - here))))
            low, high = ranks[max(best - 1, 0)], ranks[min(best + 1, len(ranks) - 1)]
            middle = ranks[best]
            is_flat = seen[low][0] == seen[middle][0] == seen[high][0]
            while high - low > 2 and not is_flat and not any(_crossings(seen)):
                probe = (low + middle) // 2 if middle - low > high - middle else (middle + high + 1) // 2
                if at(probe)[0] < seen[middle][0]:
                    low, middle, high = (low, probe, middle) if probe < middle else (middle, probe, high)
                else:
                    low, high = (probe, high) if probe < middle else (low, probe)
        for low, high in itertools.islice(list(_crossings(seen)), 2):
            while high - low > 1:
                middle = (low + high) // 2
                low, high = (middle, high) if at(middle)[1] == seen[low][1] else (low, middle)
            for rank in scale.around(high):
                at(rank)
        return {**point, name: scale.value(min(seen, key=lambda rank: (seen[rank][0], abs(rank - here))))}


def _crossings(seen: Mapping[int, tuple[float, int | None]]) -> Iterator[tuple[int, int]]:
    """Neighbours between which the operands meet, or the branch stops being evaluated."""
    for low, high in itertools.pairwise(sorted(seen)):
        if seen[low][1] != seen[high][1] and {seen[low][1], seen[high][1]} & {LESS, GREATER}:
            yield low, high


class _Scale:
    """The finite values of a type, numbered in order."""

    def __init__(self, dtype: np.dtype) -> None:
        self._dtype, self._bits = dtype, np.dtype(f"i{dtype.itemsize}")
        if number_kind(dtype) == "f":
            self.last = int(finfo(dtype).max.view(self._bits))
            self.first = -self.last
        else:
            self.first, self.last = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)

    def value(self, rank: int) -> float:
        if number_kind(self._dtype) != "f":
            return rank
        size = float(np.array(abs(rank), self._bits).view(self._dtype))
        return math.copysign(size, rank) if size >= finfo(self._dtype).tiny else 0.0  # Devices may flush to zero.

    def rank(self, value: float) -> int:
        if number_kind(self._dtype) == "f":
            with np.errstate(over="ignore"):
                value = int(np.array(abs(value), self._dtype).view(self._bits)) * (-1 if value < 0 else 1)
        return min(max(int(value), self.first), self.last)

    def ladder(self) -> Iterator[int]:
        """Moderate values first: at those, one term does not hide the others."""
        values = (sign * 1.5 * 2.0**exponent for exponent in _EXPONENTS for sign in (1, -1))
        ranks = (*map(self.rank, values), 0)
        return iter(dict.fromkeys(r for r in ranks if number_kind(self._dtype) != "f" or self.first < r < self.last))

    def around(self, rank: int) -> Iterator[int]:
        """Values near a crossing: round ones, which may tie exactly, and those just clear of its rounding."""
        if number_kind(self._dtype) == "f":
            digits = finfo(self._dtype).nmant
            for dropped in range(digits - 2, 0, -4):
                yield (rank + (1 << (dropped - 1))) >> dropped << dropped
            yield from (
                rank + sign * (1 << bits) for bits in range(10, digits, max(2, digits // 8)) for sign in (1, -1)
            )
