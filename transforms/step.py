"""The record of a step, and what turns a function into a method of Schedule."""

from __future__ import annotations

import functools
import inspect
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec

import numpy as np

from loopwright.common.errors import StepError
from loopwright.ir.prepare import Kernel
from loopwright.transforms.idle import IS_SILENT, IdleStepWarning, silently
from loopwright.transforms.legality.review import moved as moved
from loopwright.transforms.legality.review import reviewed, watched
from loopwright.transforms.moved_values import with_sealed_counters
from loopwright.transforms.spellings import canonical

if TYPE_CHECKING:
    from loopwright.transforms.schedule import Schedule

P = ParamSpec("P")

STEPS: dict[str, Callable[..., Schedule]] = {}
"""Every step by name, as a function of a Schedule and the step's arguments."""

USER_STEPS: dict[str, Callable[..., Schedule]] = {}
"""Those that users defined, as `lw.step` returned them."""


@dataclass(frozen=True)
class Step:
    name: str
    args: tuple[Any, ...] = ()
    kwargs: tuple[tuple[str, Any], ...] = ()

    def on(self, s: Schedule) -> Schedule:
        """Make the step again."""
        return STEPS[self.name](s, *self.args, **dict(self.kwargs))

    def __str__(self) -> str:
        listed = [*map(_shown, self.args), *(f"{key}={_shown(value)}" for key, value in self.kwargs)]
        return f"{self.name}({', '.join(listed)})"


@dataclass(frozen=True)
class Steps:
    """A recipe that repeats some steps. It is how the recipe of a part is recorded."""

    steps: tuple[Step, ...]

    def __call__(self, s: Schedule) -> Schedule:
        return functools.reduce(lambda done, step: step.on(done), self.steps, s)

    def __repr__(self) -> str:
        return "lambda s: s" + "".join(f".{step}" for step in self.steps)


@dataclass(frozen=True)
class Chosen:
    """A step's result, with the arguments that it chose from the device or the sizes. They are recorded too."""

    result: Schedule
    arguments: dict[str, int]
    args: tuple[Any, ...] | None = None
    """To record in place of the positional arguments that it was given."""


def as_method(
    function: Callable[Concatenate[Schedule, P], Schedule | Chosen | Kernel],
) -> Callable[Concatenate[Schedule, P], Schedule]:
    """Register a step. However many other steps it uses, it is recorded as one. Its result is checked for legality."""
    signature = inspect.signature(function)
    recorded = copied if function.__name__ == "apply" else _frozen  # loopy tells a list from a tuple.

    @functools.wraps(function)
    def method(s: Schedule, /, *args: P.args, **kwargs: P.kwargs) -> Schedule:
        values, named = recorded(args), {key: recorded(value) for key, value in kwargs.items()}
        try:
            values, named = canonical(function.__name__, signature, s._knl.inames, (values, named))
            try:
                signature.bind(s, *values, **named)
            except TypeError as error:
                raise StepError(str(error)) from None
            with silently():
                start = watched(s if s.steps or s._legal else with_sealed_counters(s))
                result = function(start, *values, **named)
                if isinstance(result, Chosen):
                    given = signature.bind(s, *values, **named).arguments
                    named |= {key: value for key, value in result.arguments.items() if given.get(key) is None}
                    values = values if result.args is None else result.args
                    result = result.result
                step = Step(function.__name__, values, tuple(named.items()))
                done = reviewed(start, result)._started()._noting(_steps=(*s.steps, step))
        except StepError as error:
            step = Step(function.__name__, values, tuple(named.items()))
            cause = vars(error).setdefault("cause", str(error))  # The innermost step's own words.
            error.args = (f"step {len(s.steps) + 1}, {step}: {cause}",)
            raise
        if not IS_SILENT.get() and done._flat == s._started()._flat:
            warnings.warn(f"step {len(done.steps)}, {done.steps[-1]}: changes nothing", IdleStepWarning, 2)
        return done

    STEPS[function.__name__] = method
    return method


def copied(value: Any) -> Any:
    """An argument with containers of its own, and Python's integers and text for NumPy's."""
    if isinstance(value, np.integer | np.bool_ | np.str_):
        return value.item()
    if type(value) is dict:
        return {key: copied(item) for key, item in value.items()}
    return type(value)(map(copied, value)) if type(value) in (list, tuple) else value


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if type(value) in (list, tuple) else copied(value)


def _shown(value: object) -> str:
    if isinstance(value, str) and value.isprintable() and '"' not in value and "\\" not in value:
        return f'"{value}"'
    if type(value) is tuple:
        return f"({', '.join(map(_shown, value))}{',' * (len(value) == 1)})"
    if type(value) is list:
        return f"[{', '.join(map(_shown, value))}]"
    if inspect.isfunction(value):
        return f"{'lp.' * value.__module__.startswith('loopy')}{value.__name__}"
    return repr(value)
