"""What a search will try: recipes, a space for each, and the points to start from."""

import inspect
import math
import numbers
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

from loopwright.common.errors import InputError, check_count, unknown
from loopwright.kernels.planning.derived import derive
from loopwright.kernels.problem import recipes_for
from loopwright.search.regions.families import in_parts, is_searched_in_parts
from loopwright.search.strategies import NAMES, Point, make_strategy
from loopwright.search.task import Task
from loopwright.transforms.recipe import Recipe, as_recipe
from loopwright.transforms.space import Space, grid_of

DEFAULT_TIME_LIMIT = 60.0
DEFAULT_TIMEOUT = 30.0
_USUAL_STATEMENTS = 500
"""Beyond these, the default timeout grows with the kernel."""


class Plan(NamedTuple):
    recipes: list[Recipe]
    spaces: list[Space]
    starts: list[Point]
    functions: list[Any]
    """The recipes as the user gave them."""


def make_plan(task: Task, recipe: Any, space: Any) -> Plan:
    if recipe is not None:
        functions = list(recipe) if isinstance(recipe, list | tuple) else [recipe]
        if not functions:
            raise InputError("the list of recipes is empty")
    else:
        functions = list(recipes_for(task.problem, task.schedule)) if task.problem else []
        if space is not None and not functions:
            raise InputError("a space needs a recipe that takes its parameters: pass both")
        functions = functions or ([in_parts] if is_searched_in_parts(task.schedule) else list(derive(task.schedule)))
    return _plan_for(task, functions, space)


def derived_plan(task: Task) -> Plan:
    return _plan_for(task, list(derive(task.schedule)), None)


def _plan_for(task: Task, functions: list[Any], space: Any) -> Plan:
    recipes = [as_recipe(function) for function in functions]
    given = list(space) if _is_one_each(space) else [space] * len(recipes)
    if len(given) != len(recipes):
        raise InputError(f"there are {len(recipes)} recipes and {len(given)} spaces. Give one space, or one for each.")
    spaces = [_space_for(task, *pair) for pair in zip(recipes, given, strict=True)]

    # Every recipe's first start, then every recipe's second.
    starts = [
        (rank, Point(number, params))
        for number, each in enumerate(recipes)
        for rank, params in enumerate(each.starts(task.schedule))
    ]
    for _, point in starts:
        if given[point.space] is None and point.params not in spaces[point.space]:
            start = recipes[point.space].describe(point.params)
            warnings.warn(f"the start {start} lies outside the recipe's own space, and is not tried", stacklevel=4)
    return Plan(recipes, spaces, [point for _, point in sorted(starts, key=lambda pair: pair[0])], functions)


def _is_one_each(space: Any) -> bool:
    return isinstance(space, list | tuple) and bool(space) and all(s is None or isinstance(s, Space) for s in space)


def _space_for(task: Task, recipe: Recipe, space: Any) -> Space:
    if isinstance(space, Mapping):
        space = Space(**space)
    elif isinstance(space, list | tuple):
        space = Space.of(space)
    elif space is None:
        space = recipe.space(task.schedule) or Space.of([{}])
    grid_of(space)
    try:
        _, *parameters = inspect.signature(recipe).parameters.values()
    except (TypeError, ValueError):
        return space
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    if not any(p.kind is p.VAR_KEYWORD for p in parameters):
        for axis in space.axes:
            if axis not in [p.name for p in named]:
                raise InputError(f"{recipe.name} has {unknown('parameter', axis, [p.name for p in named])}")
    missing = [p.name for p in named if p.default is p.empty and p.name not in space.axes]
    if missing and not grid_of(space).trouble:
        example = ", ".join(f"{name}=[...]" for name in missing)
        raise InputError(
            f"{recipe.name} needs values for {', '.join(missing)}. Put them in a space: lw.Space({example})."
        )
    return space


def check_search(strategy: Any, plan: Plan, seed: Any) -> None:
    """Refuse an unknown strategy or an empty space before any time goes into the reference."""
    if isinstance(strategy, str) and strategy not in NAMES:
        raise InputError(unknown("strategy name", strategy, NAMES))
    if plan.recipes:
        make_strategy("random", plan.spaces, seed=seed)


def check_workers(workers: Any) -> int | None:
    return None if workers is None else check_count("workers", workers, unit=" of build processes")


def at_most(*limits: int | None) -> int | None:
    """The tightest of `limits`, where None is no limit."""
    return min((limit for limit in limits if limit is not None), default=None)


def check_limits(
    budget: Any, time_limit: Any, timeout: Any, strategy: Any, statements: int = 0
) -> tuple[int | None, float | None, float]:
    """`budget`, `time_limit` and `timeout`, with their defaults."""
    budget = None if budget is None else check_count("budget", budget, unit=" of candidates")
    for name, value in (("time_limit", time_limit), ("timeout", timeout)):
        if value is not None and (
            isinstance(value, bool) or not isinstance(value, numbers.Real) or not float(value) > 0
        ):
            raise InputError(f"{name} must be a number of seconds above 0, not {value!r}")
    if budget is None and time_limit is None and strategy != "exhaustive":
        time_limit = DEFAULT_TIME_LIMIT
    timeout = timeout or DEFAULT_TIMEOUT * max(1, statements / _USUAL_STATEMENTS)
    return budget, None if time_limit in (None, math.inf) else float(time_limit), float(timeout)
