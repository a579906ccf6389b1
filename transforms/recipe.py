"""Recipes: functions from a Schedule and parameters to a Schedule."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, overload

import loopy as lp

from loopwright.common.errors import InputError, Rejected, StepError
from loopwright.ir.prepare import Kernel
from loopwright.transforms.idle import silently
from loopwright.transforms.schedule import Schedule
from loopwright.transforms.user_steps import steps_called_by

if TYPE_CHECKING:
    from loopwright.transforms.space import Space

Params = Mapping[str, Any]


def require(condition: object, reason: str = "a requirement of the recipe does not hold") -> None:
    """Inside a recipe, reject this candidate unless `condition` holds. The search goes on."""
    if not condition:
        raise Rejected(reason)


class Recipe:
    """A recipe with loopy's own shape: `recipe(knl, **params)` returns a kernel."""

    def __init__(
        self,
        function: Callable[..., Schedule],
        *,
        name: str | None = None,
        space: Space | Callable[[Schedule], Space] | None = None,
        starts: Iterable[Params] | Callable[[Schedule], Iterable[Params]] = (),
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self.name = name or _name_of(function)
        self._function = function
        self._space = space
        self._starts = starts if callable(starts) else tuple(starts)

    def __call__(self, knl: Kernel | Schedule, /, **params: Any) -> lp.TranslationUnit | Schedule:
        """Transform a loopy kernel. Given a Schedule it returns one, so that recipes can call each other."""
        schedule = self.schedule(knl, **params)
        return schedule if isinstance(knl, Schedule) else schedule.kernel

    def schedule(self, knl: Kernel | Schedule, /, **params: Any) -> Schedule:
        """Run the recipe on a kernel, or on a Schedule that carries a device and sizes."""
        try:
            with silently():
                result = self._function(knl if isinstance(knl, Schedule) else Schedule(knl), **params)
        except StepError as error:
            error.args = (f"{self.describe(params)}, {error}",)
            raise
        if not isinstance(result, Schedule):
            raise InputError(
                f"{self.describe(params)} returned {type(result).__name__}, not a Schedule. "
                "Each step returns a new Schedule: end the recipe with `return s`."
            )
        return result

    def space(self, schedule: Schedule) -> Space | None:
        """The recipe's own space for the kernel, sizes and device of `schedule`, if it has one."""
        return self._space(schedule) if callable(self._space) else self._space

    def starts(self, schedule: Schedule) -> list[dict[str, Any]]:
        """Points that a search should try first, the most promising first."""
        return [dict(point) for point in (self._starts(schedule) if callable(self._starts) else self._starts)]

    def describe(self, params: Params) -> str:
        return f"{self.name}({', '.join(f'{key}={value!r}' for key, value in params.items())})"

    def __getstate__(self) -> dict[str, Any]:
        """A worker needs the user's steps too, which the recipe may name only as methods."""
        return self.__dict__ | {"_steps": steps_called_by(self._function)}

    def __repr__(self) -> str:
        return f"<recipe {self.name}>"


@overload
def recipe(function: Callable[..., Schedule], /) -> Recipe: ...
@overload
def recipe(**options: Any) -> Callable[[Callable[..., Schedule]], Recipe]: ...
def recipe(function: Callable[..., Schedule] | None = None, /, **options: Any) -> Any:
    """Mark `function(s, **params) -> s` as a recipe.

    `@recipe(space=..., starts=..., name=...)` also gives it a space to search by default and points to try first.
    Either may be a function of the untransformed Schedule, and so follow the sizes and the device.
    """
    return functools.partial(Recipe, **options) if function is None else Recipe(function, **options)


def as_recipe(function: Callable[..., Any]) -> Recipe:
    """Take a recipe as it is, and wrap a plain loopy function `f(knl, **params) -> knl` as one."""
    if isinstance(function, Recipe):
        return function
    if not callable(function):
        raise InputError(f"a recipe is a function of a kernel and parameters, not {type(function).__name__}")

    @functools.wraps(function)
    def applied(s: Schedule, /, **params: Any) -> Schedule:
        return s.apply(function, **params)

    return Recipe(applied, name=_name_of(function))


def _name_of(function: Callable[..., Any]) -> str:
    return getattr(getattr(function, "func", function), "__name__", "recipe")
