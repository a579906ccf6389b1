"""Spaces: the parameter values that a search may try."""

from __future__ import annotations

import copy
import functools
import itertools
import numbers
import random
import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from loopwright.common.errors import InputError
from loopwright.transforms.axis import ABSENT, Axis
from loopwright.transforms.constraints import Constraint, Index
from loopwright.transforms.grid import Grid


class Space:
    """Every combination of the axes' values: ``Space(wg=[32, 64], stage=[False, True], depth=range(1, 1000))``.

    A point is a dict of parameters. A space never changes, and a large one is sampled, never enumerated.
    """

    def __init__(self, /, **axes: Iterable[Any]) -> None:
        self._axes = tuple(Axis(name, values) for name, values in axes.items())
        self._constraints: tuple[Constraint, ...] = ()
        self._rows: tuple[Index, ...] | None = None

    @classmethod
    def of(cls, points: Iterable[Mapping[str, Any]]) -> Space:
        """Just these points, in this order. They need not all name the same parameters."""
        listed = list(points) if isinstance(points, Iterable) else [points]
        if not all(isinstance(point, Mapping) and all(isinstance(key, str) for key in point) for point in listed):
            raise InputError("Space.of takes a list of dicts, such as [{'wg': 32}, {'wg': 64}]")
        if not listed:
            raise InputError("the space is empty: Space.of was given no points")
        names = dict.fromkeys(name for point in listed for name in point)
        space = cls(**{name: [point.get(name, ABSENT) for point in listed] for name in names})
        rows = (tuple(axis.position(point.get(axis.name, ABSENT)) or 0 for axis in space._axes) for point in listed)
        space._rows = tuple(dict.fromkeys(rows))
        return space

    def where(self, constraint: Callable[..., object]) -> Space:
        """The points at which `constraint` is true. It takes the axes that it names: ``lambda wg: wg <= 512``.

        Several constraints on a few axes each are solved far faster than one on all of them.
        """
        space = copy.copy(self)
        space._constraints += (Constraint(constraint, [axis.name for axis in self._axes]),)
        return space

    @property
    def axes(self) -> dict[str, Sequence[Any]]:
        """The values of each parameter, before any constraint."""
        return {
            axis.name: axis.values if self._rows is None else tuple(v for v in axis.values if v is not ABSENT)
            for axis in self._axes
        }

    @property
    def size(self) -> int | None:
        """The number of points, or None where constraints tie together too many combinations to count."""
        return self._grid.size

    def sample(self, n: int, *, seed: int | None = 0) -> list[dict[str, Any]]:
        """`n` different points at random, or all of them if there are fewer."""
        if not isinstance(n, numbers.Integral) or n < 0:
            raise InputError(f"the number of points to sample must be a whole number, 0 or more, not {n!r}")
        if self._grid.trouble:
            raise InputError(self._grid.trouble)
        return [self._grid.params(index) for index in itertools.islice(self._grid.shuffled(seeded(seed)), n)]

    def neighbours(self, point: Mapping[str, Any]) -> list[dict[str, Any]]:
        """The points that differ from `point` in one parameter. Along an axis of over 20 values, the steps double."""
        if point not in self:
            raise InputError(f"{point!r} is not a point of {self!r}")
        return [self._grid.params(index) for index in self._grid.neighbours(self._grid.index(point) or ())]

    def __contains__(self, point: object) -> bool:
        index = self._grid.index(point) if isinstance(point, Mapping) else None
        return index is not None and index in self._grid

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return map(self._grid.params, self._grid)

    def __len__(self) -> int:
        if self.size is None:
            raise _Uncounted("this space is too large to count: sample it")
        return self.size

    def __bool__(self) -> bool:
        return True  # So that `space or default` counts nothing.

    def __repr__(self) -> str:
        axes = ", ".join(f"{k}={reprlib.repr(v if isinstance(v, range) else list(v))}" for k, v in self.axes.items())
        base = f"Space({axes})" if self._rows is None else f"Space.of({len(self._rows)} points: {axes})"
        return base + "".join(f".where({constraint.label})" for constraint in self._constraints)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_grid"}

    @functools.cached_property
    def _grid(self) -> Grid:
        return Grid(self._axes, self._constraints, self._rows)


class _Uncounted(InputError, TypeError):
    """A TypeError, because `list(space)` asks for a length first and forgives only that."""


def grid_of(space: Space) -> Grid:
    """The space by positions, for the built-in strategies."""
    if not isinstance(space, Space):
        raise InputError(f"expected a Space, such as lw.Space(wg=[32, 64]), not {type(space).__name__}")
    return space._grid


def seeded(seed: int | None) -> random.Random:
    if seed is not None and not isinstance(seed, numbers.Integral):
        raise InputError(f"seed must be a whole number or None, not {seed!r}")
    return random.Random(None if seed is None else int(seed))
