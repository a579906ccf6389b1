"""The search of a large program: plan each shape of region, assemble the whole, search where the time goes, and
assemble it again."""

import contextlib
import dataclasses
import functools
import itertools
import math
import time
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from loopwright.backends.limits import check_limits
from loopwright.common.errors import BuildError, InputError, InternalError
from loopwright.ir.tags import allows_tf32
from loopwright.search.checks.inputs import DRAWS, make_case
from loopwright.search.checks.oracle import MAIN
from loopwright.search.clock import Clock
from loopwright.search.evaluator import Evaluator, Outcome
from loopwright.search.failures import CandidateFault, OutOfTime
from loopwright.search.measurement import Measurement
from loopwright.search.measurer import Measurer
from loopwright.search.placement import LocalPlacement
from loopwright.search.plan import Plan, derived_plan
from loopwright.search.regions.baselines import statement_count
from loopwright.search.regions.families import Family, assembled, families_of, first_plan, form_to_cut, members_of
from loopwright.search.regions.profiling import Sample, profile
from loopwright.search.run import Run, Wishes
from loopwright.search.store.database import Store
from loopwright.search.strategies import Point
from loopwright.search.task import Task, make_task
from loopwright.search.trial_log import TrialLog
from loopwright.search.workers.build_pool import BuildPool, Job
from loopwright.search.workers.build_service import RecipeBug
from loopwright.search.workers.device_service import Code
from loopwright.search.workers.pickling import ship
from loopwright.transforms.recipe import Recipe
from loopwright.transforms.saving import steps_in
from loopwright.transforms.space import Space
from loopwright.transforms.step import Steps

_FAULTS = ("wrong", "crashed")
_LEAST_GAIN = 0.97
"""A region keeps its first plan unless another takes less than this share of its time."""


@dataclass(frozen=True)
class _Planned:
    steps: Steps
    code: Code
    seconds: float
    """That it took to plan and build."""


class PartsSearch:
    def __init__(self, task: Task, placement: LocalPlacement, store: Store, clock: Clock, wishes: Wishes) -> None:
        self._task, self._store, self._clock, self._wishes = task, store, clock, wishes
        self._pool, self._client = placement.pool, placement.client
        began = time.monotonic()
        self._form = form_to_cut(task.schedule)
        self._members = members_of(self._form)
        self._families = families_of(self._members)
        self._waiting = deque(sorted(self._families, key=lambda family: -family.work))
        self._cutting_seconds, self._whole_seconds = time.monotonic() - began, 0.0
        self._plans: dict[Family, _Planned] = {}
        self._planners, self._tried, self._searched = 0, 0, set[Family]()
        self._troubles: list[str] = []

    @property
    def notes(self) -> list[str]:
        left = [family for family in self._families if family not in self._plans]
        counts = f"{len(self._members)} regions of {len(self._families)} shapes"
        notes = [f"It was tuned in parts: {counts}. Shapes searched: {len(self._searched)}. Candidates: {self._tried}."]
        if self._waiting:
            notes.append(
                f"{sum(len(family.regions) for family in left)} regions are left as they were written. "
                "A longer time_limit and timeout would reach more of them."
            )
        return notes + list(dict.fromkeys(self._troubles))[:3]

    def search(self, run: Run) -> None:
        clock, budget = self._clock, self._wishes.budget or math.inf
        self._start_planners(self._pool.size - 1)  # The baseline needs a core too.
        run.measure_baseline()
        self._whole_seconds = clock.elapsed - self._cutting_seconds
        self._start_planners(self._pool.size)
        with clock.phase("building"):
            while self._planners and (clock.left_to_search > 0 or run.best is None):
                self._pool.work(0.25)
        if not self._plans:
            return
        began, steps = time.monotonic(), {family: plan.steps for family, plan in self._plans.items()}
        assembly = self._assembly(run, steps, 0)
        # A builder is at work on it meanwhile.
        samples = self._profile() if budget > 2 and not self._waiting else {}
        first = assembly()
        reserve = 1.2 * (time.monotonic() - began)
        shares = self._shares(samples, reserve, budget - 2)
        if first and first.measurement and first.measurement.status in _FAULTS:  # Find the regions that are to blame.
            checks = ((family, left, 1) for family in samples if (left := clock.left_to_search - reserve) > 0)
            shares, first = itertools.chain(checks, shares), None
        for family, seconds, most in shares:
            found, fault = self._search_family(family, samples[family], seconds, most)
            steps[family] = steps[family] if found is None else found
            if fault and first and first.program:
                run.withdraw(first.program, fault)
        if any(chosen is not self._plans[family].steps for family, chosen in steps.items()):
            self._assembly(run, steps, 1)()

    def _start_planners(self, count: int) -> None:
        while self._planners < max(count, 1) and self._waiting and self._has_time_for(self._waiting[0]):
            self._planners += 1
            self._pool.submit(self._plan(self._waiting.popleft(), first_plan, count))

    def _has_time_for(self, family: Family) -> bool:
        """Whether the whole can still be built with it. That costs about as much as planning did for the planned
        regions, and as the baseline did for the others."""
        if not self._plans:
            return True
        each = {planned: statement_count(planned.schedule) for planned in (*self._plans, family)}
        spent = sum(plan.seconds for plan in self._plans.values())
        cost = spent * each[family] / (sum(each.values()) - each[family])
        share = sum(count * len(planned.regions) for planned, count in each.items()) / statement_count(self._form)
        whole = self._whole_seconds or self._clock.elapsed
        build = 2 * self._cutting_seconds + 0.7 * (spent + cost * (1 + self._planners)) + (1 - share) * whole
        saving = whole * each[family] * len(family.regions) / statement_count(self._form)
        left = self._clock.left_to_search - cost - 0.15 * whole
        return build < min(left, 0.8 * self._clock.timeout) or 2 * cost < saving < left

    def _plan(self, family: Family, recipe: Recipe, planners: int) -> Job:
        s, began = family.schedule, time.monotonic()
        try:
            yield ("load", ship((s, [recipe]), ()))
            _, steps, *_ = yield ("transform", 0, ship({}, ()))
            program = yield ("generate",)
            check_limits(program, s.device, s.sizes)
            code = Code(program, (yield ("compile", program)))
        except (RecipeBug, InternalError, *CandidateFault) as error:
            self._note(family, "has no first plan", error)
            if recipe is first_plan:  # In a job of its own, since this one's worker may be lost.
                self._pool.submit(self._plan(family, Recipe(Steps(())), planners))
                return
        else:
            self._plans[family] = _Planned(Steps(steps_in(steps)), code, time.monotonic() - began)
        self._planners -= 1
        self._start_planners(self._pool.size if self._whole_seconds else planners)

    def _note(self, family: Family, fate: str, error: Exception) -> None:
        self._troubles.append(f"The region of {family.regions[0][0]} {fate}: {str(error).strip().splitlines()[-1]}")

    def _assembly(self, run: Run, steps: Mapping[Family, Steps], number: int) -> "functools.partial[Outcome | None]":
        """Has the whole built. The function that is returned waits for it, and checks and times it."""
        parts = [(steps[family], *family.regions) for family in self._families if family in steps]
        recipe = Recipe(functools.partial(assembled, parts), name="in_parts")
        plan, shipped = Plan([recipe], [Space(round=[number])], [], []), ship((self._form, [recipe]), ())
        evaluator = Evaluator(self._task, plan, self._pool, run.measurer, self._store, self._clock, shipped)
        evaluator.submit(Point(0, {"round": number}))
        self._pool.work(0)
        return functools.partial(run.await_one, evaluator, number, shipped)

    def _profile(self) -> dict[Family, Sample]:
        task, clock, codes = self._task, self._clock, {family: plan.code for family, plan in self._plans.items()}
        whole = self._client.cases.get(MAIN) or make_case(task.program, task.sizes, task.given, DRAWS[0], zeros=False)
        deadline = clock.left_to_search * 0.8 if clock.time_limit else 0.0
        with clock.phase("timing"):
            return profile(
                self._members, codes, whole, self._client, lambda: min(clock.left_to_search - deadline, clock.timeout)
            )

    def _shares(
        self, samples: Mapping[Family, Sample], reserve: float, budget: float
    ) -> Iterator[tuple[Family, float, float]]:
        """The families that take the most time, each with its share of the seconds and the candidates that are left.

        A share that would not pay for setting up a search goes to the others.
        """
        left = sorted(samples, key=lambda family: -samples[family].seconds)
        while left and self._tried < budget:
            seconds, chosen = self._clock.left_to_search - reserve, left[:1]
            least = {family: 2 + 4 * self._plans[family].seconds for family in left}
            for family in left[1:]:
                share = samples[family].seconds / sum(samples[each].seconds for each in (*chosen, family))
                chosen += [family] * (share * seconds >= least[family] and share * (budget - self._tried) >= 2)
            family = left.pop(0)
            share = samples[family].seconds / sum(samples[each].seconds for each in chosen)
            if seconds >= least[family]:
                yield family, max(share * seconds, least[family]), max(share * (budget - self._tried), 1)

    def _search_family(
        self, family: Family, sample: Sample, seconds: float, budget: float
    ) -> tuple[Steps | None, Measurement | None]:
        """Better steps than its first, if any are found, and what the checks of the region have against the first."""
        clock, whole, planned = _RegionClock(self._clock, seconds), self._task, self._plans[family]
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._device_for(clock))
            pool = stack.enter_context(contextlib.closing(_Jobs(self._pool)))
            try:
                with clock.phase("setup"):
                    task = make_task(family.schedule, None, sample.inputs, None, whole.device, whole.cold_cache)
                    task = (
                        dataclasses.replace(task, tolerance=whole.tolerance)
                        if allows_tf32(task.schedule._knl)
                        else task
                    )
                    plan = derived_plan(task)
                    shipped = ship((task.schedule, plan.recipes), ())
                    measurer = Measurer(task, self._client, self._store, clock)
                    log = TrialLog(task, plan.recipes, shipped, self._store, measurer.key, whole.device)
                wishes = self._wishes._replace(budget=None if budget == math.inf else int(budget))
                run = Run(task, plan, measurer, log, clock, wishes.most(plan), None)
                evaluator = Evaluator(task, plan, pool, measurer, self._store, clock, shipped)
                run.search(wishes.proposer(plan, plan.starts, clock), evaluator, pool)
                first = measurer.recall(planned.code.program) or measurer.measure(planned.code)
                first = measurer.confirm(planned.code.program, first, is_reused=True)
            except OutOfTime:
                return None, None
            except (InputError, BuildError) as error:
                self._note(family, "could not be searched", error)
                return None, None
        self._searched.add(family)
        self._tried += len(log.candidates)
        best = next((entry for entry in log.entries.values() if entry.trial is run.best), None)
        found = Steps(steps_in(best.steps) if best and best.steps else ())
        if first.status in _FAULTS:
            return found, dataclasses.replace(first, reason=f"in the region of {family.regions[0][0]}, {first.reason}")
        return found if best and best.trial.seconds < _LEAST_GAIN * first.seconds else None, None

    @contextlib.contextmanager
    def _device_for(self, clock: Clock) -> Iterator[None]:
        client, cases = self._client, self._client.cases
        client.cases, client.clock = {}, clock
        try:
            yield
        finally:
            client.cases, client.clock = cases, self._clock


class _RegionClock(Clock):
    """A region's share of the run. The whole has a result by then, and the time goes on the run's account."""

    def __init__(self, run: Clock, seconds: float) -> None:
        super().__init__(None if seconds == math.inf else seconds, run.timeout)
        self._run, self.finals_seconds, self.has_result = run, 0.0, True

    def phase(self, name: str) -> Any:
        return self._run.phase(name)


class _Jobs:
    """One region's use of the pool. Its jobs that have not begun by the end never do."""

    def __init__(self, pool: BuildPool) -> None:
        self._pool, self._is_open = pool, True
        self.work = pool.work

    @property
    def window(self) -> int:
        return self._pool.window

    @property
    def is_starved(self) -> bool:
        return self._pool.is_starved

    def submit(self, job: Job) -> None:
        def unless_over() -> Job:
            if self._is_open:
                yield from job

        self._pool.submit(unless_over())

    def close(self) -> None:
        self._is_open = False

    drop_jobs = close
