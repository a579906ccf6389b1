"""The search over many sizes of one kernel: reuse what is known, and build only where that falls short."""

import contextlib
import functools
import math
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from loopwright.backends.call import Compiled
from loopwright.backends.portfolio import Variant, same_interface
from loopwright.backends.program import Reach
from loopwright.backends.sizes import Sizes
from loopwright.common.errors import InputError
from loopwright.search.clock import Clock
from loopwright.search.conditions import conditions_of
from loopwright.search.dispatch.learning import Learner, Timings, distance, shares
from loopwright.search.dispatch.one_size import Options, Search, first_points
from loopwright.search.dispatch.shared_workers import SharedWorkers, SizeClock, SizeContext
from loopwright.search.evaluator import Outcome
from loopwright.search.failures import OutOfTime
from loopwright.search.measurement import Measurement
from loopwright.search.plan import Plan
from loopwright.search.strategies.base import TOLERANCE
from loopwright.search.task import Task
from loopwright.search.trial import BASELINE, Trial, measured, pack_program, plain

_PREDICTED = 3
_FAR_BEHIND = 10
_MOST_RESERVED = 0.45
_MOST_KEPT_BYTES = 400 << 20
"""Of the arrays at all sizes. Their references and tolerances take several times as much."""


@dataclass
class Row:
    """All that is known at one size."""

    number: int
    sizes: Sizes
    key: str
    context: SizeContext | None
    reaches: dict[str, Reach]
    found: dict[str, Measurement] = field(default_factory=dict)
    best: Trial | None = None

    def seconds(self, digest: str) -> float:
        return self.found[digest].seconds if digest in self.found else math.inf


class Trainer:
    """`prepare(number)` gives the task and the plan for each of `count` sizes."""

    def __init__(
        self,
        prepare: Callable[[int], tuple[Task, Plan]],
        count: int,
        varying: Sequence[str],
        workers: SharedWorkers,
        clock: Clock,
        options: Options,
    ) -> None:
        self._prepare, self._count, self._varying = prepare, count, varying
        self._workers, self._clock, self._options = workers, clock, options
        self._device = workers.placement.device
        self.rows: list[Row] = []
        self.variants: dict[str, Variant] = {}
        """By digest."""
        self.contenders: list[str] = []
        """The variants that are worth timing at every size. Each has passed the checks at small sizes."""
        self.baseline = ""
        self.failures: list[Trial] = []
        self.notes: dict[str, None] = {}
        """What the checks missed, each once and in order."""
        self._faulty: set[str] = set()
        self._costs: list[float] = []
        self._setup_seconds: list[float] = []
        """Seconds that each size took before a variant could be timed: its reference and its tolerances."""

    def run(self, seconds: float) -> None:
        began = time.monotonic()
        for number in range(self._count):
            left = began + seconds - time.monotonic()
            if self.rows and left <= statistics.median(self._setup_seconds):
                break
            cells = self._count**2 * max(len(self.contenders), 1) / max(number, 1)
            reserved = min(_MOST_RESERVED * seconds, 1.2 * cells * statistics.fmean(self._costs or [1.0]))
            try:
                self._search_at(number, max(left - reserved, 0.0) / (self._count - number))
            except OutOfTime:
                return
        for done, row in enumerate(reversed(self.rows)):
            self._time_remaining(row, (began + seconds - time.monotonic()) / (len(self.rows) - done))

    @property
    def has_candidate(self) -> bool:
        """Whether anything but the untransformed kernel has passed, and not failed elsewhere."""
        passed = {digest for row in self.rows for digest in row.found if row.seconds(digest) < math.inf}
        return bool(passed - self._faulty - {self.baseline})

    def timings(self, rows: Sequence[Row], digests: Iterable[str]) -> Timings:
        columns = [*(digest for digest in digests if digest != self.baseline), self.baseline]
        first = self.rows[0].sizes
        moving = {name for row in self.rows for name in first if row.sizes[name] != first[name]}
        return Timings(
            sizes=[row.sizes for row in rows],
            variants=[self.variants[digest] for digest in columns],
            seconds=np.array([[row.seconds(digest) for digest in columns] for row in rows]),
            units=self._device.compute_units,
            varying=sorted(name for name in first if name in self._varying or name in moving),
        )

    def trial(self, row: Row, digest: str) -> Trial:
        variant = self.variants[digest]
        return Trial(
            recipe=variant.recipe,
            params=dict(variant.params),
            conditions=variant.conditions,
            _packed_program=pack_program(variant.program),
            _compile=functools.partial(Compiled, device=self._device, sizes=row.sizes, _reaches=row.reaches),
            **measured(row.found[digest]),
        )

    def _open(self, number: int, seconds: float) -> SizeContext:
        clock = SizeClock(self._clock, seconds, has_result=any(row.best for row in self.rows))
        context = SizeContext(self._workers, *self._prepare(number), clock)
        self._workers.switch_to(context)
        return context

    def _search_at(self, number: int, seconds: float) -> None:
        began = time.monotonic()
        deadline = began + seconds
        context = self._open(number, seconds)
        task = context.task
        self.baseline = self.baseline or task.program.digest()
        if task.program.digest() != self.baseline:
            raise InputError(f"the inputs give {task.name} other dtypes at {task.sizes} than at the first size")
        conditions = conditions_of(task, task.program)
        self.variants.setdefault(
            self.baseline,
            Variant(program=task.program, recipe=BASELINE, params={}, sizes=task.sizes, conditions=conditions),
        )
        row = Row(number, task.sizes, context.measurer.key, context, task.reaches)
        search = Search(
            context,
            self._workers.placement.pool.size,
            self._options,
            functools.partial(self._add_outcome, row, context),
        )
        # These build while the known variants are checked.
        search.submit(first_points(task, context.plan, self._options.is_space_given))

        self._record(row, self.baseline, context.baseline(any(map(self._is_baseline_far_behind, self.rows))))
        self.rows.append(row)
        self._setup_seconds.append(time.monotonic() - began)
        for digest in self._predicted(row)[:_PREDICTED]:
            self._time(row, context, digest)
        try:
            leader = min((*self.contenders, self.baseline), key=row.seconds)
            if not search.confirms(self.variants[leader], row.seconds(leader), deadline):
                search.run_strategy(deadline, lambda: row.best is None and context.clock.left > 0)
        finally:
            self._add_contenders(row, context)
            self.notes |= dict.fromkeys(context.measurer.notes)
        if sum(other.context.nbytes for other in self.rows if other.context) > _MOST_KEPT_BYTES:
            row.context = None

    def _time_remaining(self, row: Row, seconds: float) -> None:
        """Time the variants that other sizes have brought, the most promising first."""
        deadline = time.monotonic() + seconds
        has_faulty = bool(self._faulty & row.found.keys())  # Its leader may have failed at another size.
        setup = 0.0 if row.context else self._setup_seconds[row.number]
        if seconds > 0 and self._clock.left_to_search > setup and (has_faulty or self._predicted(row)):
            context, row.context = row.context or self._open(row.number, seconds), None
            self._workers.switch_to(context)
            context.baseline(is_far_behind=True)
            if has_faulty:
                self._add_contenders(row, context)
            for digest in self._predicted(row):
                if time.monotonic() < deadline:
                    self._time(row, context, digest)

    def _is_baseline_far_behind(self, row: Row) -> bool:
        return row.best is not None and row.seconds(self.baseline) > _FAR_BEHIND * row.best.seconds

    def _predicted(self, row: Row) -> list[str]:
        """The contenders not yet timed at this size: first those that led at near sizes, and keep the device busy."""
        untimed = [digest for digest in self.contenders if digest not in row.found]
        if not untimed:
            return []
        busy = shares([self.variants[digest] for digest in untimed], [row.sizes], self._device.compute_units)

        def promise(digest: str) -> float:
            return busy[0, untimed.index(digest)] * max(
                other.best.seconds / other.seconds(digest) / (1 + distance(row.sizes, other.sizes) / 2)
                for other in self.rows
                if other.best
            )

        return sorted(untimed, key=promise, reverse=True)

    def _time(self, row: Row, context: SizeContext, digest: str) -> None:
        if context.is_out_of_time:
            return
        began = time.monotonic()
        with contextlib.suppress(OutOfTime):
            self._record(row, digest, context.measure(self.variants[digest].program))
            self._costs.append(time.monotonic() - began)

    def _add_outcome(self, row: Row, context: SizeContext, outcome: Outcome) -> None:
        assert outcome.measurement is not None
        found, program, point = outcome.measurement, outcome.program, outcome.point
        recipe = context.plan.recipes[point.space].name
        if program and found.status == "ok" and not same_interface(program, context.task.program):
            found = outcome.measurement = Measurement("rejected", "it fixes a size, and so cannot serve at others")
            program = None
        if program is None:
            self.failures.append(Trial(recipe=recipe, params=point.params, **measured(found)))
            self._options.report(self.failures[-1], row.best)
            return
        details = {"recipe": recipe, "params": plain(point.params), "steps": outcome.steps}
        conditions = conditions_of(context.task, program, outcome.promised)
        variant = Variant(program=program, sizes=row.sizes, conditions=conditions, **details)
        self.variants.setdefault(program.digest(), variant)
        context.keep(program, outcome.binary)
        self._record(row, program.digest(), found)

    def _record(self, row: Row, digest: str, found: Measurement) -> None:
        row.found[digest] = found
        trial = self.trial(row, digest)
        self._workers.store.add_trial(row.key, trial, digest, self.variants[digest].steps)
        if found.status in ("wrong", "crashed"):  # At one size is enough.
            self._faulty.add(digest)
            self.contenders = [other for other in self.contenders if other != digest]
        if found.status != "ok" and digest != self.baseline:
            self.failures.append(trial)
        if trial.seconds < (row.best.seconds if row.best else math.inf):
            row.best = trial
        self._options.report(trial, row.best)

    def _add_contenders(self, row: Row, context: SizeContext) -> None:
        """Add the variants that are clearly the fastest at this size, or are expected to be near it."""
        while passed := [d for d in row.found if d not in self._faulty and row.seconds(d) < math.inf]:
            timings = self.timings([row], passed)
            kept = Learner(timings, most=2).portfolio([0], range(len(timings.variants)))
            chosen = [timings.variants[column].program.digest() for column in kept[:-1]]
            fastest, known = min(passed, key=row.seconds), min(map(row.seconds, (*self.contenders, self.baseline)))
            if row.seconds(fastest) * (1 + TOLERANCE) < known:
                chosen.append(fastest)
            for digest in [digest for digest in dict.fromkeys(chosen) if digest not in self.contenders]:
                try:
                    verdict = context.measurer.verify(self.variants[digest].program)
                except OutOfTime:
                    return
                if verdict.status != "ok":
                    self._record(row, digest, verdict)
                    break
                self.contenders.append(digest)
            else:
                return
