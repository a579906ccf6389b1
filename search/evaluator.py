"""From a recipe and parameters to a measurement. The driver knows only the `Evaluator` protocol."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from loopwright.backends.errors import Rejected
from loopwright.backends.program import Program
from loopwright.search.bench import Code
from loopwright.search.builder import RecipeBug
from loopwright.search.clock import Clock
from loopwright.search.failures import CandidateFault, OutOfTime, as_failure, is_lasting
from loopwright.search.judge import Judge
from loopwright.search.measurement import Measurement
from loopwright.search.pool import BuildPool, Job
from loopwright.search.store import Store
from loopwright.search.strategies import Point
from loopwright.search.task import Task


@dataclass
class Outcome:
    """Filled in as a candidate goes along."""

    point: Point
    has_schedule: bool = False
    steps: str | None = None
    program: Program | None = None
    binary: bytes | None = None
    measurement: Measurement | None = None
    is_reused: bool = False
    bug: RecipeBug | None = None


class Evaluator(Protocol):
    window: int
    """How many candidates to keep submitted, so that no worker waits."""

    @property
    def is_starved(self) -> bool:
        """Whether a worker has nothing to do."""

    def submit(self, point: Point) -> None: ...

    def collect(self, seconds: float) -> Outcome | None:
        """Some finished candidate, or None if there is none within about `seconds`."""


class LocalEvaluator:
    """Builds on this machine's cores, ahead of the one device that checks and times."""

    def __init__(
        self,
        task: Task,
        pool: BuildPool,
        judge: Judge,
        store: Store,
        clock: Clock,
        *,
        window: int,
        ship: Callable[[Any], bytes],
    ) -> None:
        self._task, self._pool, self._judge, self._store, self._clock = task, pool, judge, store, clock
        self._ship = ship
        self.window = window
        self._built: deque[Outcome] = deque()
        self._twins: dict[str, list[Outcome]] = {}
        """For each program on its way to the device, the other candidates that gave the same code."""

    @property
    def is_starved(self) -> bool:
        return self._pool.is_starved and not self._built

    def submit(self, point: Point) -> None:
        self._pool.submit(self._build(Outcome(point)))

    def collect(self, seconds: float) -> Outcome | None:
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
        if (program := outcome.program) is None:
            return outcome
        if outcome.measurement is None:
            known = self._judge.recall(program)  # More may be known than when its build began.
            outcome.measurement = known or self._judge.measure(Code(program, outcome.binary))
            outcome.is_reused = known is not None
        for twin in self._twins.pop(program.digest(), ()):
            twin.measurement, twin.is_reused = outcome.measurement, True
            self._built.append(twin)
        outcome.measurement = self._judge.confirm(program, outcome.measurement, outcome.is_reused)
        return outcome

    def _build(self, outcome: Outcome) -> Job:
        doing, key, limit = "the recipe", None, self._clock.timeout
        try:
            key, outcome.steps = yield ("transform", outcome.point.space, self._ship(outcome.point.params))
            outcome.has_schedule = True
            known = self._store.build(key) if key else None
            if isinstance(known, Measurement) and (known.limit or limit) >= limit:
                outcome.measurement, outcome.is_reused = known, True
                self._built.append(outcome)
                return
            if isinstance(known, Program):
                program = known
            else:
                doing = "code generation"
                program = yield ("generate",)
                self._store.add_program(program)
                if key:
                    self._store.add_build(key, program)
            outcome.program = program
            if program.digest() in self._twins:
                self._twins[program.digest()].append(outcome)
                return
            self._task.admit(program)
            outcome.measurement = self._judge.recall(program)
            outcome.is_reused = outcome.measurement is not None
            if not outcome.is_reused:
                self._twins[program.digest()] = []
                doing = "the compiler"
                outcome.binary = yield ("compile", program)
        except RecipeBug as bug:
            outcome.bug = bug
        except CandidateFault as error:
            outcome.measurement = failure = as_failure(error, doing, limit)
            if outcome.program is not None and not isinstance(error, Rejected):
                self._judge.remember(outcome.program, failure)
            elif outcome.program is None and key and is_lasting(failure):
                self._store.add_build(key, failure)
        self._built.append(outcome)
