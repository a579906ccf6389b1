"""One axis of a Space: its values, and the way from a value to its position."""

import itertools
import sys
from collections.abc import Hashable, Iterable, Mapping, Sequence
from enum import Enum
from typing import Any

import numpy as np

from loopwright.common.errors import InputError

MAX_LISTED = 1_000_000
_SHORT = 20


class Absent(Enum):
    """The value of an axis at a listed point that does not mention it."""

    ABSENT = 0


ABSENT = Absent.ABSENT


def plain(value: Any) -> Any:
    """`value` with NumPy scalars turned into Python's own, which loopy and JSON both take."""
    if isinstance(value, np.generic | np.ndarray):
        return value.item() if value.ndim == 0 else tuple(plain(part) for part in np.asarray(value))
    if type(value) in (tuple, list):
        return type(value)(plain(part) for part in value)
    return value


def identity(value: Any) -> Hashable:
    """A key that is equal for the same value of the same type, so that 1, 1.0 and True stay apart."""
    value = plain(value)
    if isinstance(value, tuple | list):
        return type(value), tuple(identity(part) for part in value)
    if isinstance(value, Mapping):
        return dict, frozenset((key, identity(part)) for key, part in value.items())
    if isinstance(value, float) or not isinstance(value, Hashable):
        return type(value).__name__, repr(value)
    return type(value), value


class Axis:
    def __init__(self, name: str, values: Iterable[Any]) -> None:
        self.name = name
        self.values: Sequence[Any] = values if isinstance(values, range) else _listed(name, values)
        if not self.values:
            raise InputError(f"the space is empty: axis {name!r} has no values")
        if isinstance(values, range) and values[sys.maxsize :]:
            raise InputError(f"axis {name!r} has more than {sys.maxsize} values")
        self._positions = {} if isinstance(values, range) else {identity(v): i for i, v in enumerate(self.values)}

    def __len__(self) -> int:
        return len(self.values)

    def position(self, value: Any) -> int | None:
        if isinstance(self.values, range):
            value = plain(value)
            return self.values.index(value) if type(value) is int and value in self.values else None
        return self._positions.get(identity(value))

    def moves(self, position: int) -> list[int]:
        """Positions one change away: all the others on a short axis, and doubling steps on a long one."""
        length = len(self)
        if length <= _SHORT:
            return [other for other in range(length) if other != position]
        steps = [3, *(1 << shift for shift in range(length.bit_length()))]
        reached = {position + sign * step for step in steps for sign in (-1, 1)} | {0, length - 1}
        return sorted(other for other in reached if 0 <= other < length and other != position)


def _listed(name: str, values: Any) -> tuple[Any, ...]:
    if isinstance(values, str | bytes | Mapping) or not np.iterable(values):
        raise InputError(f"axis {name!r} needs a list of values. For just one, write {name}=[{values!r}].")
    listed = [plain(value) for value in itertools.islice(values, MAX_LISTED + 1)]
    if len(listed) > MAX_LISTED:
        raise InputError(f"axis {name!r} lists more than {MAX_LISTED} values. Give a range, which is never expanded.")
    if isinstance(values, set | frozenset):  # A set's order changes from one process to the next.
        listed.sort(key=lambda value: (0, value) if isinstance(value, int | float) else (1, repr(value)))
    return tuple({identity(value): value for value in listed}.values())
