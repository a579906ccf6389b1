"""One run of a search: its candidates in turn, its finals and its result."""

import contextlib
import math
import time
import warnings
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

from loopwright.backends.program import Program
from loopwright.common.errors import InputError
from loopwright.kernels.planning.derived import Derived
from loopwright.search.call_log import log_winner
from loopwright.search.clock import Clock
from loopwright.search.evaluator import Evaluator, Outcome
from loopwright.search.failures import FailureWarning, OutOfTime, count_reasons, failure_notes
from loopwright.search.finals import hold_finals, is_local_optimum, ties
from loopwright.search.measurement import Measurement
from loopwright.search.measurer import Measurer
from loopwright.search.placement import Pool
from loopwright.search.plan import Plan, at_most
from loopwright.search.regions.baselines import statement_count
from loopwright.search.regions.families import in_parts
from loopwright.search.result import ProgressCallback, Result, progress_at
from loopwright.search.store.database import Store
from loopwright.search.strategies import Point, Strategy, make_strategy
from loopwright.search.strategies.base import total_size
from loopwright.search.task import Task
from loopwright.search.trial import PROVISIONAL, Trial, as_finalist, may_not_last
from loopwright.search.trial_log import BASELINE_NUMBER, TrialLog

_STARVED_SECONDS = 1.0
_MOST_EXPLAINED = 200
"""Statements. To tell which of the winner's steps were refused, they are all made again, after the time is up."""
_MOST_REPEATS = 4
"""For each candidate of the budget, so many may repeat known code for free. A space may hold little else."""


class Wishes(NamedTuple):
    """How the user wants a space searched."""

    strategy: Any
    budget: int | None
    seed: int | None

    def most(self, plan: Plan) -> int | None:
        """How many candidates there can be."""
        return at_most(self.budget, total_size(plan.spaces))

    def proposer(self, plan: Plan, starts: Sequence[Point], clock: Clock) -> Strategy | None:
        if not plan.recipes:
            return None
        # A space that fits the budget may not fit the time, so its order matters.
        chosen = "model" if self.strategy == "auto" and clock.time_limit else self.strategy
        expected = self.budget or (None if clock.time_limit else self.most(plan))
        return make_strategy(chosen, plan.spaces, starts=starts, budget=expected, seed=self.seed)


class Run:
    def __init__(
        self,
        task: Task,
        plan: Plan,
        measurer: Measurer,
        log: TrialLog,
        clock: Clock,
        budget: int | None,
        progress: ProgressCallback | None,
    ) -> None:
        self._task, self._plan, self.measurer, self._log, self._clock = task, plan, measurer, log, clock
        self._budget, self._progress = budget, progress
        self._repeats: list[int] = []
        """The numbers of the candidates that gave known code, and cost none of the budget."""
        self.best: Trial | None = None
        """The fastest so far. It has passed every check."""

    def search(self, strategy: Strategy | None, evaluator: Evaluator, pool: Pool) -> None:
        """The strategy hears of candidates in the order that it proposed them, and always the same number behind.

        So what it proposes does not depend on which build ends first, and a repeated run retraces the stored one.
        """
        numbers: dict[Point, int] = {}
        untold: deque[Point] = deque()
        times: dict[Point, float] = {}
        known, budget = {self._task.program.digest()}, self._budget or math.inf
        free = _MOST_REPEATS * budget if budget < (total_size(self._plan.spaces) or math.inf) else 0

        def propose() -> bool:
            has_room = strategy and len(numbers) - len(self._repeats) < budget
            points = (
                strategy.ask(1) if strategy and has_room and (self._clock.left_to_search > 0 or not numbers) else []
            )
            for point in points:
                numbers[point] = len(numbers)
                untold.append(point)
                evaluator.submit(point)
            return bool(points)

        while len(untold) < pool.window and propose():
            pass
        self.measure_baseline()
        heard = time.monotonic()
        while strategy and untold:
            left = self._clock.left_to_search
            if left <= 0 and self.best is not None:
                return
            outcome = evaluator.collect(min(left, 0.25) if left > 0 else 0.25)
            if outcome is None:
                if evaluator.is_starved and time.monotonic() - heard > _STARVED_SECONDS:
                    propose()  # One slow build must not leave the other workers idle.
                continue
            trial = self._log.add(numbers[outcome.point], outcome)
            times[outcome.point] = trial.seconds
            self._report(trial)
            while untold and untold[0] in times:
                strategy.tell(untold[0], times.pop(untold[0]))
                if digest := self._log.entries[number := numbers[untold.popleft()]].digest:
                    self._repeats += [number] * (digest in known and len(self._repeats) < free)
                    known.add(digest)
                heard = time.monotonic()
                while len(untold) < pool.window and propose():
                    pass

    def measure_baseline(self) -> None:
        self._report(self._log.add_baseline(*self.measurer.measure_baseline()))

    def await_one(self, evaluator: Evaluator, number: int, shipped: bytes) -> Outcome | None:
        """A candidate whose recipe was made during the run, and is in `shipped`. None if the time ends first."""
        while self._clock.left_to_search > -self._clock.finals_seconds / 2 or self.best is None:
            if outcome := evaluator.collect(0.25):
                self._report(self._log.add(number, outcome, shipped))
                return outcome
        return None

    def withdraw(self, program: Program, fault: Measurement) -> None:
        """Fail a candidate that had passed."""
        self._log.revise(program.digest(), self.measurer.remember(program, fault))

    def conclude(self) -> None:
        log, measurer, clock = self._log, self.measurer, self._clock
        with clock.phase("finals"), contextlib.suppress(OutOfTime):
            cut_at = measurer.baseline.limit if measurer.baseline else None
            if cut_at is not None and cut_at < min(measurer.best_seconds, clock.timeout):  # It may yet be the fastest.
                self._report(
                    log.add_baseline(*measurer.measure_baseline(min(clock.timeout, 1.5 * measurer.best_seconds)))
                )
            if self.best is None:
                raise self._nothing_ran()
            hold_finals(log, measurer, clock)

    def result(self, store: Store, interrupted: bool, more_notes: Sequence[str] = ()) -> Result:
        passed = self._log.passed()
        # Finalists were timed side by side, so they outrank any timing taken apart. Otherwise the leader stands.
        leaders = [entry for entry in passed if entry.trial.is_finalist]
        leaders = leaders or [entry for entry in passed if entry.digest in self.measurer.verified][:1]
        if not leaders:
            raise self._nothing_ran()
        baseline = self._log.entries[BASELINE_NUMBER]
        if baseline.trial.seconds < leaders[0].trial.seconds:
            leaders.insert(0, baseline)
        best, problem = leaders[0].trial, self._task.problem
        # Repeats are listed only in the places of the budget that nothing new was found for.
        surplus = max(0, len(self._log.candidates) - (self._budget or 0))
        unlisted = {self._log.entries[number].trial for number in self._repeats[::-1][:surplus]}
        tied = ties(best, [entry.trial for entry in leaders if entry.trial not in unlisted])
        finalists = [as_finalist(entry.trial, entry.digest, entry.trial in tied) for entry in leaders]
        candidates = [trial for trial in self._log.candidates if trial not in unlisted]
        failed = [trial for trial in candidates if trial.status != "ok"]
        are_all = len(failed) == len(candidates)
        if self._task.is_provisional(interrupted) or (are_all and any(map(may_not_last, failed))):
            finalists = [entry | PROVISIONAL for entry in finalists]
        store.add_ranking(self.measurer.key, finalists, is_complete=not interrupted)
        notes = failure_notes(failed if best is baseline.trial else [baseline.trial, *failed], are_all=are_all)
        for note in notes:
            warnings.warn(note, FailureWarning, stacklevel=3)
        notes += [*best.conditions.sentences(), *self.measurer.notes, *more_notes]
        is_short = statement_count(self._task.schedule) <= _MOST_EXPLAINED
        notes += [
            note
            for recipe in self._plan.recipes
            if isinstance(recipe, Derived)
            for note in recipe.notes(best.params if recipe.name == best.recipe and is_short else None)
        ]
        log_winner(self._task, best, self.measurer, notes)
        spent, is_in_parts = self._clock.account(), self._plan.recipes == [in_parts]
        return Result(
            name=self._task.name,
            sizes=self._task.sizes,
            device=self._task.device,
            best=best,
            baseline=baseline.trial,
            trials=tuple(candidates),
            ties=tied,
            is_local_optimum=not is_in_parts and is_local_optimum(best, self._log.by_point(), self._plan.spaces),
            checked_against=self.measurer.checked_against,
            flops=problem.flops if problem else None,
            bytes=problem.bytes if problem else None,
            dtype=problem.settings.get("dtype", "float32") if problem else "float32",
            metric=problem.metric if problem else None,
            notes=tuple(dict.fromkeys(notes)),
            interrupted=interrupted,
            elapsed=sum(spent.values()),
            time_spent=spent,
        )

    def _nothing_ran(self) -> InputError:
        baseline, trials = self._log.entries[BASELINE_NUMBER].trial, self._log.candidates
        return InputError(
            f"nothing could be run: {baseline.reason}" + (f"\nAnd {count_reasons(trials)}" if trials else "")
        )

    def _report(self, trial: Trial) -> None:
        if trial.seconds == self.measurer.best_seconds < (self.best.seconds if self.best else math.inf):
            self.best = trial
        if self._progress:
            done = len(self._log.entries) - 1 - len(self._repeats)
            self._progress(progress_at(self._clock, trial, self.best, done, self._budget))
