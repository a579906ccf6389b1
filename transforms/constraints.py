"""Finding the points that satisfy constraints, without visiting all those that do not.

A point is a tuple of positions, one on each axis. Effort is counted in values tried and never in seconds, so that a
seed gives the same points on any machine.
"""

import functools
import inspect
import itertools
import math
import os
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from loopwright.common.errors import InputError, unknown
from loopwright.transforms.axis import ABSENT, Axis

Index = tuple[int, ...]

_NARROW = 20_000  # The most combinations of one constraint's own axes to try in advance.
_LIST = 100_000  # Effort to list every solution of a group.
_LAST_RESORT = 1_200_000  # The same, where they are too rare to sample.
_DIVE = 400  # Effort of one random descent.
_DIVES = 300
_CHUNK = 4096
_SEEDS = 48


class Stalled(InputError):
    """A search for points that gave up. There may be more."""


class Constraint:
    """A user's predicate, and the axes that its parameters name."""

    def __init__(self, function: Callable[..., object], axes: Sequence[str]) -> None:
        try:
            parameters = inspect.signature(function).parameters.values()
        except (TypeError, ValueError):
            raise InputError(
                f"where() takes a function of the axes it names, such as `lambda wg: wg <= 512`, not {function!r}"
            ) from None
        code = getattr(function, "__code__", None)
        name = getattr(function, "__name__", type(function).__name__).strip("<>")
        named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        for parameter in named:
            if parameter.name not in axes and parameter.default is parameter.empty:
                raise InputError(f"where(): {unknown('parameter', parameter.name, axes)}")
        if any(p.kind is p.VAR_POSITIONAL for p in parameters) and not named:
            raise InputError("where() passes axes by name: list them as parameters, or take **params")
        takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters)
        self.names = tuple(axes) if takes_all else tuple(p.name for p in named if p.name in axes)
        self.label = f"{name}({', '.join(self.names)})"
        if code:
            self.label += f" at {os.path.basename(code.co_filename)}:{code.co_firstlineno}"
        self._required = {p.name for p in named if p.default is p.empty}
        leading = [p.name for p in named if p.kind is p.POSITIONAL_ONLY and p.name in axes]
        self.function: Callable[..., object] = function
        by_position = tuple(p.name for p in named if p.kind is not p.KEYWORD_ONLY)
        is_plain = by_position[: len(self.names)] == self.names and not hasattr(function, "__wrapped__")
        self._positional = function if is_plain else None
        if leading:
            self.function = lambda **values: function(*[values.pop(name) for name in leading], **values)

    def sweep(self, given: dict[str, Any], name: str, values: Iterable[Any]) -> Iterable[object]:
        """Its verdict on each of the `values` of one axis, with the others as `given`."""
        if self._positional:  # Ten times as fast as calls by keyword.
            columns = [values if other == name else itertools.repeat(given[other]) for other in self.names]
            return map(self._positional, *columns)
        arguments = {other: given.get(other) for other in self.names}
        return (self.function(**arguments) for arguments[name] in values)

    def holds(self, values: dict[str, Any]) -> bool:
        """It says nothing against a listed point that lacks an axis it needs."""
        given = {name: values[name] for name in self.names if values[name] is not ABSENT}
        if not self._required <= given.keys():
            return True
        try:
            return bool(self.function(**given))
        except Exception as error:
            where = ", ".join(f"{name}={value!r}" for name, value in given.items())
            raise InputError(f"constraint {self.label} raised {type(error).__name__} at {where}: {error}") from error


class Table:
    """A group of axes whose solutions are all known."""

    def __init__(self, rows: Iterable[Index], blame: Sequence[Constraint] = ()) -> None:
        self._rows = list(rows)
        self.size: int | None = len(self._rows)
        self.trouble = None if self._rows else f"the space is empty: no point satisfies {_labels(blame)}"

    @functools.cached_property
    def _members(self) -> frozenset[Index]:
        return frozenset(self._rows)

    def __contains__(self, index: Index) -> bool:
        return index in self._members

    def __iter__(self) -> Iterator[Index]:
        return iter(self._rows)

    def draw(self, rng: random.Random) -> Index:
        return rng.choice(self._rows)


class Free:
    """An axis that no constraint names."""

    trouble = None

    def __init__(self, axis: Axis) -> None:
        self._length = len(axis)
        self.size: int | None = len(axis)

    def __contains__(self, index: Index) -> bool:
        return True

    def __iter__(self) -> Iterator[Index]:
        return ((position,) for position in range(self._length))

    def draw(self, rng: random.Random) -> Index:
        return (rng.randrange(self._length),)


class Tangle:
    """A group of axes tied by constraints, solved by backtracking."""

    size: int | None = None
    trouble: str | None = None

    def __init__(self, axes: Sequence[Axis], constraints: Sequence[Constraint]) -> None:
        self._axes = axes
        self._constraints = constraints
        self._domains: list[Sequence[int]] = [range(len(axis)) for axis in axes]
        slots = {axis.name: slot for slot, axis in enumerate(axes)}
        self._slots = {c: [slots[name] for name in c.names] for c in constraints}
        self._order: list[int] = []  # The axes of small constraints first, so that those prune early.
        while left := [rest for c in constraints if (rest := [s for s in self._slots[c] if s not in self._order])]:
            fewest = min(left, key=len)
            self._order += sorted(fewest, key=lambda slot: len(axes[slot]))
        self._due = {
            slot: [c for c in constraints if max(self._slots[c], key=self._order.index) == slot] for slot in self._order
        }
        # One constraint may guard a later one (`b > 0`, then `a % b`), but backtracking calls them in its own order.
        # So an exception counts only if it happens again on a whole point, with the constraints taken as written.
        self._raised = False
        self._seeds: list[Index] = []
        self._loose = False

    def solved(self) -> "Table | Tangle":
        """A table of the solutions if they are few enough to list, else this group, ready to be sampled."""
        if (culprit := self._narrow()) is not None:
            return Table([], [culprit])
        rows: list[Index] = []
        try:
            rows.extend(self._descend(_LIST))
            return Table(rows, self._constraints)
        except Stalled:
            pass
        rng = random.Random(0)
        hits = [index for _ in range(1000) if (index := self._guess(rng)) in self]
        self._loose = len(hits) >= 20
        if not self._loose and math.prod(map(len, self._domains)) <= _LAST_RESORT:
            return Table(self._descend(math.inf), self._constraints)
        dives = (self._dive(rng) for _ in range(0 if self._loose else _DIVES))
        self._seeds = hits + rows[:: max(1, len(rows) // 8)] + list(itertools.islice(filter(None, dives), _SEEDS))
        if not self._loose and len(set(self._seeds)) < _SEEDS and len(self._axes) <= 3:
            side = int(_LAST_RESORT ** (1 / len(self._axes)))  # Descents see little of long axes: list their low end.
            self._seeds += itertools.islice(self._descend(math.inf, arrange=lambda domain: domain[:side]), _NARROW)
        if not self._seeds:
            self.trouble = (
                f"the space seems empty: a search found no point that satisfies {_labels(self._constraints)}. "
                "If there are some, split the constraints so that each names fewer axes, or list them with Space.of."
            )
        return self

    def __contains__(self, index: Index) -> bool:
        values = {axis.name: axis.values[position] for axis, position in zip(self._axes, index, strict=True)}
        return all(constraint.holds(values) for constraint in self._constraints)

    def __iter__(self) -> Iterator[Index]:
        return self._descend(_LAST_RESORT, renew=True)

    def draw(self, rng: random.Random) -> Index:
        """Uniform if the constraints are loose. Otherwise a random descent, then a random walk to spread it."""
        for _ in range(500 if self._loose else 0):
            if (index := self._guess(rng)) in self:
                return index
        index = self._dive(rng) or rng.choice(self._seeds)
        for _ in range(8 * len(index)):
            moved = list(index)
            for slot in rng.choices(self._order, k=rng.choice((1, 2))):
                near = index[slot] + rng.choice((-1, 1))
                inside = 0 <= near < len(self._axes[slot])
                moved[slot] = near if inside and rng.random() < 0.6 else rng.choice(self._domains[slot])
            if tuple(moved) in self:
                index = tuple(moved)
        return index

    def _narrow(self) -> Constraint | None:
        """Drop the values that some small constraint never allows. Returns a constraint that allows nothing."""
        for constraint in sorted(self._constraints, key=lambda c: len(c.names)):
            slots = self._slots[constraint]
            if math.prod(len(self._domains[slot]) for slot in slots) > (_LIST if len(slots) == 1 else _NARROW):
                continue
            columns = ([self._axes[slot].values[p] for p in self._domains[slot]] for slot in slots)
            positions = itertools.product(*(self._domains[slot] for slot in slots))
            allowed = [
                index
                for index, values in zip(positions, itertools.product(*columns), strict=True)
                if self._may_hold(constraint, dict(zip(constraint.names, values, strict=True)))
            ]
            if not allowed:
                return constraint
            for slot, column in zip(slots, zip(*allowed, strict=True), strict=True):
                self._domains[slot] = sorted(set(column))
        return None

    def _may_hold(self, constraint: Constraint, values: dict[str, Any]) -> bool:
        try:
            return bool(constraint.function(**values))
        except Exception:
            self._raised = True
            return True

    def _guess(self, rng: random.Random) -> Index:
        return tuple(rng.choice(domain) for domain in self._domains)

    def _dive(self, rng: random.Random) -> Index | None:
        """One short random descent. Most lean to one end of the axes, where limits on sums and products leave room."""
        lean, sign = rng.choice((0, 0, 1, 2, 4, 10)), rng.choice((1, 1, -1))

        def shuffled(domain: Sequence[int]) -> Iterable[int]:
            if not lean:
                return rng.sample(domain, min(len(domain), 64))
            ranks = (int((len(domain) + 1) ** (rng.random() ** lean)) - 1 for _ in range(min(2 * len(domain), 64)))
            ranks = (min(rank, len(domain) - 1) for rank in ranks)
            return [domain[rank if sign > 0 else -1 - rank] for rank in dict.fromkeys(ranks)]

        try:
            return next(self._descend(_DIVE, arrange=shuffled), None)
        except Stalled:
            return None

    def _descend(
        self, effort: float, *, renew: bool = False, arrange: Callable[[Sequence[int]], Iterable[int]] = iter
    ) -> Iterator[Index]:
        """Solutions, depth first. Raises `Stalled` after `effort` tries in all or, with `renew`, since the last."""
        index = [0] * len(self._axes)
        values: dict[str, Any] = {}
        left = effort

        def extend(depth: int) -> Iterator[Index]:
            nonlocal left
            slot = self._order[depth]
            name, choices = self._axes[slot].name, self._axes[slot].values
            positions = iter(arrange(self._domains[slot]))
            while chunk := list(itertools.islice(positions, _CHUNK)):
                left -= len(chunk)
                if left < 0:
                    raise Stalled(f"too few points satisfy {_labels(self._constraints)} to list them: sample instead")
                for position in self._sift(slot, chunk, values):
                    index[slot], values[name] = position, choices[position]
                    if depth + 1 < len(index):
                        yield from extend(depth + 1)
                    elif not self._raised or tuple(index) in self:
                        left = effort if renew else left
                        yield tuple(index)

        return extend(0)

    def _sift(self, slot: int, positions: list[int], given: dict[str, Any]) -> list[int]:
        """Those `positions` on one axis that pass the constraints which it completes."""
        name, choices = self._axes[slot].name, self._axes[slot].values
        for constraint in self._due[slot]:
            values = [choices[position] for position in positions]
            try:
                positions = list(itertools.compress(positions, constraint.sweep(given, name, values)))
            except Exception:
                points = ({other: v if other == name else given[other] for other in constraint.names} for v in values)
                positions = list(itertools.compress(positions, (self._may_hold(constraint, p) for p in points)))
        return positions


def _labels(constraints: Sequence[Constraint]) -> str:
    shown = " and ".join(constraint.label for constraint in constraints[:3])
    return shown + (f" and {len(constraints) - 3} more" if len(constraints) > 3 else "")
