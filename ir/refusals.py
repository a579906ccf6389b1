"""Tell what loopy refuses from a mistake in the code that calls it."""

import inspect
import itertools
import sys
import traceback
from types import FrameType

import loopy as lp

STACK = ("loopy", "islpy", "pymbolic", "pytools")

_LIBRARIES = {*STACK, *sys.stdlib_module_names, "", "cgen", "constantdict", "numpy", "pyopencl"}


def raised_by_loopy(error: BaseException) -> bool:
    """Whether an error comes from inside loopy or the rest of `STACK`, which raise every type on unusual kernels.

    A kernel that exhausts the memory or the stack counts too, wherever that happens.
    """
    if isinstance(error, lp.LoopyError | MemoryError | RecursionError) or type(error).__module__.startswith(STACK):
        return True
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    inside = list(itertools.takewhile(lambda frame: _package(frame) in _LIBRARIES, reversed(frames)))
    is_misuse = isinstance(error, TypeError | AttributeError) and all(map(_acts_for_its_caller, inside))
    return not is_misuse and any(_package(frame) in STACK for frame in inside)


def reason_of(error: BaseException) -> str:
    """An error's text. One that has none, such as a failed assertion, is told by where it was raised."""
    if str(error).strip() or not (frames := traceback.extract_tb(error.__traceback__)):
        return str(error).strip() or type(error).__name__
    return f"{type(error).__name__} in {frames[-1].name}, at `{frames[-1].line}`"


def _package(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "").partition(".")[0]


def _acts_for_its_caller(frame: FrameType) -> bool:
    """A misspelt attribute fails in a `__getattr__`, and a wrong argument in a wrapper that passes it on."""
    return frame.f_code.co_name == "__getattr__" or bool(frame.f_code.co_flags & inspect.CO_VARKEYWORDS)
