"""Tell the user when a step changes nothing."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

IS_SILENT = ContextVar("is_silent", default=False)


class IdleStepWarning(UserWarning):
    """A step left the kernel as it was. Recipes and the steps inside other steps give no such warning."""


@contextlib.contextmanager
def silently() -> Iterator[None]:
    token = IS_SILENT.set(True)
    try:
        yield
    finally:
        IS_SILENT.reset(token)
