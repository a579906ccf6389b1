"""Challenging the best known variant at one size, and searching on if it is beaten."""

import dataclasses
import math
import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from loopwright.backends.portfolio import Variant
from loopwright.search.dispatch.shared_workers import SizeContext
from loopwright.search.evaluator import Outcome
from loopwright.search.plan import Plan
from loopwright.search.strategies import Point, make_strategy
from loopwright.search.strategies.base import TOLERANCE
from loopwright.search.task import Task
from loopwright.search.trial import Trial, plain
from loopwright.search.warm_start import nearest_point
from loopwright.transforms.schedule import Schedule

_STARTS = 2
_CHALLENGERS = 8
_MORE_UNITS = 4


@dataclass(frozen=True)
class Options:
    budget: float
    strategy: Any
    seed: int | None
    is_space_given: bool
    report: Callable[[Trial, Trial | None], None]


def first_points(task: Task, plan: Plan, is_space_given: bool) -> list[Point]:
    """The recipes' first starts, after the first as planned for a larger device, whose finer work-groups still
    divide evenly at other sizes."""
    if not plan.starts:
        return []
    first = plan.starts[0].space
    larger = dataclasses.replace(task.device, compute_units=_MORE_UNITS * task.device.compute_units)
    own = [point for point in plan.starts if point.params in plan.spaces[point.space]]
    recipe, schedule = plan.recipes[first], Schedule(task.schedule.kernel, task.sizes, larger)
    finer = [Point(first, params) for params in recipe.starts(schedule)[:1]]
    allowed = [point for point in finer if not is_space_given or point.params in plan.spaces[first]]
    return list(dict.fromkeys([*own[:1], *allowed, *own[1:]]))[:_STARTS]


class Search:
    """New candidates at one size."""

    def __init__(
        self, context: SizeContext, width: int, options: Options, on_outcome: Callable[[Outcome], None]
    ) -> None:
        self._context, self._width, self._options, self._on_outcome = context, width, options, on_outcome
        self._pending: set[Point] = set()
        self._times: dict[Point, float] = {}
        self._finished = 0

    def submit(self, points: Iterable[Point]) -> None:
        for point in points:
            if point not in self._pending and point not in self._times and self._has_budget():
                self._pending.add(point)
                self._context.evaluator.submit(point)

    def confirms(self, leader: Variant, seconds: float, deadline: float) -> bool:
        """The local-optimum check: none of the recipes' starts, nor of the leader's neighbours, is over 3% faster."""
        plan = self._context.plan
        waiting = deque(plan.starts[: 2 * len(plan.recipes)])
        for number, (recipe, space) in enumerate(zip(plan.recipes, plan.spaces, strict=True)):
            if recipe.name == leader.recipe and (own := nearest_point(space, leader.params)) is not None:
                if plain(own) == leader.params and seconds < math.inf:
                    self._times.setdefault(Point(number, own), seconds)
                waiting += (Point(number, params) for params in (own, *space.neighbours(own)))
        waiting = deque([point for point in waiting if point.params in plan.spaces[point.space]][:_CHALLENGERS])

        def is_beaten() -> bool:
            return min(self._times.values(), default=0.0) * (1 + TOLERANCE) < seconds

        def challenger() -> list[Point]:
            is_open = waiting and time.monotonic() < deadline and not (self._times and is_beaten())
            return [waiting.popleft()] if is_open else []

        self._work(challenger, lambda point, seconds: None)
        return seconds < math.inf and not is_beaten()

    def run_strategy(self, deadline: float, has_no_result: Callable[[], bool]) -> None:
        plan, options = self._context.plan, self._options
        if not plan.recipes:
            return
        budget = None if options.budget == math.inf else int(options.budget)
        strategy = make_strategy(options.strategy, plan.spaces, starts=plan.starts, budget=budget, seed=options.seed)
        for point, seconds in self._times.items():
            if point.params in plan.spaces[point.space]:
                strategy.tell(point, seconds)

        def proposal() -> list[Point]:
            has_time = time.monotonic() < deadline or has_no_result() or not (self._times or self._pending)
            is_done = options.strategy != "exhaustive" and strategy.at_local_optimum()
            return strategy.ask(1) if has_time and not is_done else []

        self._work(proposal, strategy.tell)

    def _has_budget(self) -> bool:
        return len(self._pending) + self._finished < self._options.budget

    def _work(self, propose: Callable[[], list[Point]], tell: Callable[[Point, float], None]) -> None:
        while True:
            while len(self._pending) < self._width and self._has_budget() and (points := propose()):
                self.submit(points)
            if not self._pending or self._context.is_out_of_time:
                return
            if (outcome := self._context.evaluator.collect(0.25)) is None:
                continue
            self._on_outcome(outcome)
            assert outcome.measurement is not None
            self._pending.remove(outcome.point)
            self._finished += 1
            self._times[outcome.point] = outcome.measurement.seconds
            tell(outcome.point, outcome.measurement.seconds)
