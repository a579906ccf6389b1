"""Remember what was worked out about the parts of a kernel, which one step mostly hands on to the next."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")

_MOST_ENTRIES = 4096


def by_identity(function: Callable[..., T]) -> Callable[..., T]:
    """Cache a function of immutable objects that are slow to hash, or equal when they should not be, as 1 and 1.0."""
    known: dict[tuple[int, ...], tuple[Any, T]] = {}

    @functools.wraps(function)
    def cached(*args: Any) -> T:
        key = tuple(map(id, args))
        entry = known.get(key)
        if entry is None:
            if len(known) >= _MOST_ENTRIES:
                known.clear()
            entry = known[key] = args, function(*args)  # Holding the arguments keeps their ids from being reused.
        return entry[1]

    return cached
