"""Steps that users define themselves."""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

from loopwright.common.errors import InputError, StepError
from loopwright.transforms.schedule import Schedule
from loopwright.transforms.step import STEPS, USER_STEPS, as_method


class UserStep:
    """A function and a method of Schedule at once. Unpickling it, as a worker does, registers it there."""

    def __init__(self, function: Callable[..., Any]) -> None:
        @functools.wraps(function)
        def checked(s: Schedule, /, *args: Any, **kwargs: Any) -> Schedule:
            result = function(s, *args, **kwargs)
            if not isinstance(result, type(s)):
                raise StepError(
                    f"it returned {type(result).__name__}, not a Schedule. Use `apply` for loopy's functions."
                )
            return result

        functools.update_wrapper(self, function, updated=())
        self._function, self._method = function, as_method(checked)

    def __call__(self, s: Schedule, /, *args: Any, **kwargs: Any) -> Schedule:
        return self._method(s, *args, **kwargs)

    def __reduce__(self) -> tuple[object, ...]:
        return step, (self._function,)


def step(function: Callable[..., Any]) -> Callable[..., Schedule]:
    """Register `function(s, ...) -> s` as a step: `s.NAME(...)` and `NAME(s, ...)` both run it.

    It is recorded, saved and loaded as one step, under the function's name. A later definition replaces an earlier one.
    """
    name = getattr(function, "__name__", "")
    if not inspect.isfunction(function) or not name.isidentifier() or name.startswith("_"):
        raise InputError(f"a step is a function with a public name, such as `def my_step(s, ...)`, not {function!r}")
    if hasattr(Schedule, name) and name not in USER_STEPS:
        raise InputError(f"Schedule has its own {name!r}. Give the step another name.")
    USER_STEPS[name] = UserStep(function)
    setattr(Schedule, name, STEPS[name])
    return USER_STEPS[name]


def steps_called_by(function: Callable[..., object]) -> list[Callable[..., Schedule]]:
    """The users' steps that a function names, itself or through other functions of its module."""
    names: set[str] = set()
    pending, seen = [function], set()
    while pending and USER_STEPS:
        item = inspect.unwrap(pending.pop())
        if id(item) in seen or not isinstance(item, types.FunctionType | types.CodeType):
            continue
        seen.add(id(item))
        code = item.__code__ if isinstance(item, types.FunctionType) else item
        names.update(code.co_names)
        scope = getattr(inspect.unwrap(function), "__globals__", {})
        called = [USER_STEPS.get(name, scope.get(name)) for name in code.co_names]
        pending += [*code.co_consts, *(other for other in called if callable(other))]
    return [USER_STEPS[name] for name in sorted(names & USER_STEPS.keys())]
