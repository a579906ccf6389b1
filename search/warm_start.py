"""Warm starts: the points that did best for the same kernel at the nearest sizes, or on other devices."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from loopwright.search.plan import Plan
from loopwright.search.store.database import Store
from loopwright.search.strategies import Point
from loopwright.search.task import Task
from loopwright.search.trial import plain
from loopwright.search.workers.build_service import kernel_key
from loopwright.transforms.space import Space

_QUOTAS = (2, 1, 1)  # Points from the nearest task, the next, and so on.
_CONSIDERED = 20


def warm_starts(task: Task, plan: Plan, store: Store, key: str, budget: int | None) -> list[Point]:
    """Only points are borrowed, never times. They take at most half of the budget, and of a large one very little."""
    kernel = kernel_key(task.schedule.kernel)
    numbers = {recipe.name: number for number, recipe in reversed(list(enumerate(plan.recipes)))}
    points: list[Point] = []
    quotas = list(_QUOTAS)
    others = [other for other in store.tasks(name=task.name) if other["key"] != key]
    for other in sorted(others, key=lambda other: _distance(task, kernel, other)):
        found = []
        for recipe, params in store.leaders(other["key"], as_of=key, most=_CONSIDERED):
            if recipe in numbers and (point := nearest_point(plan.spaces[numbers[recipe]], params)) is not None:
                found.append(Point(numbers[recipe], point))
        if found:
            points += [point for point in list(dict.fromkeys(found))[: quotas.pop(0)] if point not in points]
        if not quotas:
            break
    return points if budget is None else points[: (budget + 1) // 2]


def nearest_point(space: Space, stored: Mapping[str, Any]) -> dict[str, Any] | None:
    """The point of `space` for parameters read from JSON. Spaces follow the sizes, so numbers may have to move."""
    axes = space.axes
    point = {name: _nearest_value(axes[name], value) for name, value in stored.items() if name in axes}
    if point in space:
        return point
    point = {name: values[0] for name, values in axes.items() if values} | point  # The recipe has gained parameters.
    return point if stored.keys() & axes.keys() and point in space else None


def _nearest_value(values: Sequence[Any], stored: Any) -> Any:
    if isinstance(values, range):
        if not _is_number(stored):
            return stored
        return values[min(max(round((stored - values.start) / values.step), 0), len(values) - 1)]
    for value in values:
        if type(plain(value)) is type(stored) and plain(value) == stored:
            return value
    if _is_number(stored):
        return min(filter(_is_number, values), key=lambda value: _gap(value, stored), default=stored)
    return stored


def _distance(task: Task, kernel: str | None, other: Mapping[str, Any]) -> tuple[float, str]:
    """A size that is e times larger counts as 1, as does another option or another device of the same kind."""
    ours = plain({**task.sizes, **(task.problem.settings if task.problem else {})})
    theirs, device = {**other["sizes"], **other["settings"]}, other["device"]
    distance = sum(_gap(ours.get(name), theirs.get(name)) for name in sorted(ours.keys() | theirs.keys()))
    distance += (device.get("name") != task.device.name) + 3 * (device.get("kind") != task.device.kind)
    return distance + 2 * (task.problem is None and other["kernel"] != kernel), other["key"]


def _gap(first: Any, second: Any) -> float:
    if _is_number(first) and _is_number(second):
        return abs(math.asinh(first) - math.asinh(second))  # Like a logarithm, but defined at zero and below.
    return float(first != second)


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)
