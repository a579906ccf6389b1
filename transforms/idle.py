"""Tell the user when a step changes nothing."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import TYPE_CHECKING, Concatenate, ParamSpec

if TYPE_CHECKING:
    from loopwright.transforms.schedule import Schedule

P = ParamSpec("P")

_IS_SILENT = ContextVar("is_silent", default=False)


class IdleStepWarning(UserWarning):
    """A step left the kernel as it was. Recipes and the steps inside other steps give no such warning."""


@contextlib.contextmanager
def silently() -> Iterator[None]:
    token = _IS_SILENT.set(True)
    try:
        yield
    finally:
        _IS_SILENT.reset(token)


def noticing(method: Callable[Concatenate[Schedule, P], Schedule]) -> Callable[Concatenate[Schedule, P], Schedule]:
    @functools.wraps(method)
    def watching(s: Schedule, /, *args: P.args, **kwargs: P.kwargs) -> Schedule:
        with silently():
            result = method(s, *args, **kwargs)
        if not _IS_SILENT.get() and result._flat == s._started()._flat:
            warnings.warn(f"step {len(result.steps)}, {result.steps[-1]}: changes nothing", IdleStepWarning, 2)
        return result

    return watching
