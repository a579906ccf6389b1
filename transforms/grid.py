"""A Space as strategies see it: points are tuples of positions, one on each axis."""

import math
import random
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from loopwright.transforms.axis import ABSENT, Axis
from loopwright.transforms.constraints import Constraint, Free, Index, Table, Tangle

_SORTED = 100_000
_MISSES = 300


class Grid:
    """Axes that no constraint ties together are solved apart, so the cost follows the largest group alone."""

    def __init__(self, axes: Sequence[Axis], constraints: Sequence[Constraint], rows: Sequence[Index] | None) -> None:
        self.axes = axes
        self._listed = rows is not None
        self._parts: list[tuple[list[int], Free | Table | Tangle]] = []
        if rows is not None:
            kept = (row for row in rows if not constraints or self._allowed(row, constraints))
            self._parts.append((list(range(len(axes))), Table(kept, constraints)))
        else:
            self._parts += [([], Table([], [c])) for c in constraints if not c.names and not c.holds({})]
            for slots in _groups(axes, constraints):
                own = [axes[slot] for slot in slots]
                ties = [c for c in constraints if any(axis.name in c.names for axis in own)]
                self._parts.append((slots, Tangle(own, ties).solved() if ties else Free(own[0])))
        self.trouble = next((part.trouble for _, part in self._parts if part.trouble), None)
        """Why there is no point to draw, if there is none."""
        sizes = [part.size for _, part in self._parts]
        self.size = 0 if 0 in sizes else None if None in sizes else math.prod(size or 0 for size in sizes)

    def params(self, index: Index) -> dict[str, Any]:
        values = ((axis.name, axis.values[position]) for axis, position in zip(self.axes, index, strict=True))
        return {name: value for name, value in values if value is not ABSENT}

    def index(self, params: Mapping[str, Any]) -> Index | None:
        """Where `params` lies on the axes, whether or not the constraints allow it."""
        positions = [axis.position(params.get(axis.name, ABSENT)) for axis in self.axes]
        if None in positions or not params.keys() <= {axis.name for axis in self.axes}:
            return None
        return tuple(position or 0 for position in positions)

    def __contains__(self, index: Index) -> bool:
        if len(self._parts) == 1:
            return index in self._parts[0][1]
        return all(tuple([index[slot] for slot in slots]) in part for slots, part in self._parts)

    def __iter__(self) -> Iterator[Index]:
        if self.size == 0:
            return iter(())
        points = self._product(0, [0] * len(self.axes))
        return iter(sorted(points)) if not self._listed and (self.size or math.inf) <= _SORTED else points

    def draw(self, rng: random.Random) -> Index:
        index = [0] * len(self.axes)
        for slots, part in self._parts:
            for slot, position in zip(slots, part.draw(rng), strict=True):
                index[slot] = position
        return tuple(index)

    def shuffled(self, rng: random.Random) -> Iterator[Index]:
        """Each point once, in random order. In a space too large to count, it ends when draws find nothing new."""
        seen: set[Index] = set()
        misses = 0
        while not self.trouble and misses < _MISSES and (self.size is None or 2 * len(seen) < self.size):
            index = self.draw(rng)
            misses = misses + 1 if index in seen else 0
            if not misses:
                seen.add(index)
                yield index
        if self.size:
            rest = [index for index in self if index not in seen]
            rng.shuffle(rest)
            yield from rest

    def neighbours(self, index: Index) -> list[Index]:
        found = []
        for slots, part in self._parts:
            own = tuple(index[slot] for slot in slots)
            for at, slot in enumerate(slots):
                for position in self.axes[slot].moves(index[slot]):
                    if (*own[:at], position, *own[at + 1 :]) in part:
                        found.append((*index[:slot], position, *index[slot + 1 :]))
        return found

    def _product(self, depth: int, index: list[int]) -> Iterator[Index]:
        if depth == len(self._parts):
            yield tuple(index)
            return
        slots, part = self._parts[depth]
        for positions in part:
            for slot, position in zip(slots, positions, strict=True):
                index[slot] = position
            yield from self._product(depth + 1, index)

    def _allowed(self, row: Index, constraints: Sequence[Constraint]) -> bool:
        values = {axis.name: axis.values[position] for axis, position in zip(self.axes, row, strict=True)}
        return all(constraint.holds(values) for constraint in constraints)


def _groups(axes: Sequence[Axis], constraints: Sequence[Constraint]) -> list[list[int]]:
    groups = [[slot] for slot in range(len(axes))]
    for constraint in constraints:
        tied = [group for group in groups if any(axes[slot].name in constraint.names for slot in group)]
        if tied:
            groups = [group for group in groups if group not in tied] + [sorted(s for group in tied for s in group)]
    return sorted(groups)
