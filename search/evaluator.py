"""From a recipe and parameters to a measurement."""

import hashlib
import math
import time
import warnings
from collections import deque
from dataclasses import dataclass, replace
from typing import NoReturn

from loopwright.backends.program import Program
from loopwright.common.errors import BuildError, Error, InputError, InternalError, Rejected
from loopwright.search.clock import Clock
from loopwright.search.failures import CandidateFault, OutOfTime, as_failure
from loopwright.search.measurement import Cause, Measurement
from loopwright.search.measurer import Measurer
from loopwright.search.placement import Pool
from loopwright.search.plan import Plan
from loopwright.search.store.database import Store
from loopwright.search.strategies import Point
from loopwright.search.task import Task
from loopwright.search.workers.build_pool import Job
from loopwright.search.workers.build_service import RecipeBug, generator_version
from loopwright.search.workers.device_service import Code
from loopwright.search.workers.pickling import fingerprint, ship
from loopwright.search.workers.process import WorkerLost


@dataclass
class Outcome:
    """Filled in as a candidate goes along."""

    point: Point
    has_schedule: bool = False
    steps: str | None = None
    program: Program | None = None
    is_generated: bool = False
    """Whether `program` is new to the store."""
    key: str | None = None
    """Of the schedule that it was generated from."""
    binary: bytes | None = None
    measurement: Measurement | None = None
    is_reused: bool = False
    bug: RecipeBug | None = None
    failed_under: str | None = None
    """Where its build has just failed, the key to remember that by: its program's digest, if it has one."""
    promised: tuple[str, ...] = ()
    """The arrays that it or the task's Schedule gave to `assume_independent`."""


class Evaluator:
    """Keeps the pool building ahead of the Measurer, and sends it nothing whose outcome is known.

    Where searches share the pool, `reload` is what a worker must load before each of this one's jobs.
    """

    def __init__(
        self, task: Task, plan: Plan, pool: Pool, measurer: Measurer, store: Store, clock: Clock, reload: bytes = b""
    ) -> None:
        self._task, self._pool, self._measurer, self._store, self._clock = task, pool, measurer, store, clock
        self._plan, self._reload = plan, reload
        self._prints = [fingerprint(recipe, plan.functions) for recipe in plan.recipes]
        self._has_warned = False
        self._built: deque[Outcome] = deque()
        self._twins: dict[str, list[Outcome]] = {}
        """For each program on its way to the device, the other candidates that gave the same code."""

    @property
    def is_starved(self) -> bool:
        return self._pool.is_starved and not self._built

    def submit(self, point: Point) -> None:
        self._pool.submit(self._build(Outcome(point)))

    def collect(self, seconds: float) -> Outcome | None:
        """Some finished candidate, or None if there is none within about `seconds`. Raises a bug in its recipe."""
        deadline = time.monotonic() + seconds
        with self._clock.phase("building"):
            self._pool.work(0)
            while not self._built and (left := deadline - time.monotonic()) > 0:
                self._pool.work(left)
        if not self._built:
            return None
        try:
            return self._finish(self._built.popleft())
        except OutOfTime:
            return None

    def _finish(self, outcome: Outcome) -> Outcome:
        if outcome.bug:
            self._raise_bug(outcome)
        if outcome.measurement and outcome.measurement.cause is Cause.INTERNAL and not self._has_warned:
            self._has_warned = True
            label = self._plan.recipes[outcome.point.space].describe(outcome.point.params)
            warnings.warn(f"the search goes on without {label}: {outcome.measurement.reason}", stacklevel=1)
        program = outcome.program
        if program and outcome.is_generated:  # Only now, since a builder would have to wait for the disk.
            self._store.add_program(program, outcome.key)
        self._remember_failure(outcome)
        if program is None:
            return outcome
        if outcome.measurement is None:
            known = self._measurer.recall(program)  # More may be known than when its build began.
            outcome.measurement = known or self._measurer.measure(Code(program, outcome.binary))
            outcome.is_reused = known is not None
        for twin in self._twins.pop(program.digest(), ()):
            twin.measurement, twin.is_reused = outcome.measurement, True
            self._built.append(twin)
        outcome.measurement = self._measurer.confirm(program, outcome.measurement, outcome.is_reused)
        return outcome

    def _remember_failure(self, outcome: Outcome) -> None:
        """Not within the job, which may run while the device is in use: this may need the device for the control."""
        if outcome.failed_under is None or (failure := outcome.measurement) is None:
            return
        if outcome.program:
            outcome.measurement = self._measurer.remember(outcome.program, failure)
            return
        outcome.measurement = failure = self._measurer.attributed(failure)
        if failure.is_lasting:
            self._store.add_failed_build(outcome.failed_under, failure)

    def _raise_bug(self, outcome: Outcome) -> NoReturn:
        """Run the recipe again here, so that the user gets their own exception, and frames to debug."""
        recipe, params = self._plan.recipes[outcome.point.space], outcome.point.params
        try:
            recipe.schedule(self._task.schedule, **params)
        except Exception as error:
            if not isinstance(error, Error):
                error.add_note(f"in the recipe {recipe.describe(params)}, at the sizes {self._task.sizes}")
            raise
        raise InputError(f"{recipe.describe(params)} failed in a worker, though not in this process:\n{outcome.bug}")

    def _build(self, outcome: Outcome) -> Job:
        if self._reload:
            yield ("load", self._reload)
        doing, key, limit = "the recipe", None, self._clock.timeout
        params = ship(outcome.point.params, self._plan.functions)
        parts = (self._prints[outcome.point.space], params, self._measurer.key, generator_version())
        attempt = hashlib.sha256(repr(parts).encode()).hexdigest()
        try:
            if self._has_failed(outcome, self._store.build(attempt)):
                return
            key, outcome.steps, outcome.promised = yield ("transform", outcome.point.space, params)
            outcome.has_schedule = True
            known = self._store.build(key) if key else None
            if self._has_failed(outcome, known):
                return
            if isinstance(known, Program):
                program = known
            else:
                doing = "code generation"
                program = yield ("generate",)
                outcome.is_generated, outcome.key = True, key
            outcome.program = program
            if program.digest() in self._twins:
                self._twins[program.digest()].append(outcome)
                return
            self._task.admit(program)
            outcome.measurement = self._measurer.recall(program)
            outcome.is_reused = outcome.measurement is not None
            if not outcome.is_reused:
                self._twins[program.digest()] = []
                doing = "the compiler"
                outcome.binary = yield ("compile", program)
        except RecipeBug as bug:
            outcome.bug = bug
        except (InternalError, *CandidateFault) as error:
            outcome.measurement = as_failure(error, doing, limit)
            if outcome.program is not None:
                outcome.failed_under = None if isinstance(error, Rejected) else outcome.program.digest()
            else:  # Recipes run again, unless they hung.
                outcome.failed_under = key or (attempt if isinstance(error, WorkerLost) else None)
                if isinstance(error, BuildError):  # loopy and the generator need nothing of the machine but memory.
                    outcome.measurement = replace(outcome.measurement, cause=None)
        self._built.append(outcome)

    def _has_failed(self, outcome: Outcome, known: Program | Measurement | None) -> bool:
        """Finish `outcome` if it is `known` to fail in the time that it has."""
        if isinstance(known, Measurement) and (known.limit or math.inf) >= self._clock.timeout:
            outcome.measurement, outcome.is_reused = known, True
            self._built.append(outcome)
        return outcome.is_reused
