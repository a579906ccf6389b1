"""`tune`: ask a strategy for candidates, have them built, checked and timed, and hold the finals."""

import contextlib
import dataclasses
import math
import time
import warnings
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

from loopwright.common.errors import InputError
from loopwright.common.views import live_progress
from loopwright.kernels.planning.derived import Derived
from loopwright.search.checks.own_tolerance import as_tolerance
from loopwright.search.clock import Clock
from loopwright.search.cluster.client import Cluster
from loopwright.search.cluster.members import ClusterLost
from loopwright.search.evaluator import Evaluator
from loopwright.search.failures import FailureWarning, OutOfTime, count_reasons, failure_notes
from loopwright.search.finals import hold_finals, is_local_optimum, ties
from loopwright.search.measurer import Measurer
from loopwright.search.placement import LocalPlacement, Placement, Pool
from loopwright.search.plan import Plan, at_most, check_limits, check_search, check_workers, make_plan
from loopwright.search.result import ProgressCallback, Result, home_of, progress_at
from loopwright.search.store.database import Store
from loopwright.search.strategies import Point, Strategy, make_strategy
from loopwright.search.strategies.base import total_size
from loopwright.search.task import Task, Tunable, make_task
from loopwright.search.trial import PROVISIONAL, Trial, as_finalist, may_not_last
from loopwright.search.trial_log import BASELINE_NUMBER, TrialLog
from loopwright.search.warm_start import warm_starts
from loopwright.search.workers.pickling import ship

_STARVED_SECONDS = 1.0


def tune(
    knl: Tunable,
    recipe: Any = None,
    space: Any = None,
    *,
    sizes: Mapping[str, int] | None = None,
    inputs: Mapping[str, Any] | None = None,
    reference: Callable[..., Any] | None = None,
    budget: int | None = None,
    time_limit: float | None = None,
    timeout: float | None = None,
    strategy: Any = "auto",
    device: Any = None,
    store: Any = None,
    seed: int | None = 0,
    progress: ProgressCallback | None = None,
    cold_cache: bool = False,
    client: Any = None,
    tolerance: Any = None,
    workers: int | None = None,
) -> Result:
    """Find the fastest right version of a loopy kernel, or of a library Problem.

    :param recipe: a recipe, a plain loopy function ``f(knl, **params) -> knl``, or a list of them to search together.
    :param space: their parameters' values, or a list with a space for each. By default each recipe's own.
    :param sizes: values for symbolic sizes. Sizes and dtypes that are missing are read from `inputs`.
    :param inputs: arrays and scalars by name. They are never changed. The rest are generated.
    :param reference: ``reference(**inputs)`` gives the right outputs. By default the untransformed kernel does.
    :param budget: the most candidates to try, failures included and the baseline not.
    :param time_limit: seconds for the whole run. It is 60 with no `budget` either, unless the search is exhaustive.
    :param timeout: seconds for one candidate to build, and as many again to run. By default 30.
    :param store: the path of the store, or False for none. A repeated run resumes from it.
    :param progress: called with a `Progress` after each trial. By default a notebook shows a bar.
    :param cold_cache: whether to empty the device's cache before each timed run.
    :param client: a Dask client, or the address of a scheduler, whose workers build and time the candidates.
    :param tolerance: how close outputs must be: ``(rtol, atol)``, or ``function(got, expected)``.
    :param workers: the most build processes, on each machine. By default one for each core, up to 16.

    Ctrl-C ends the search and returns the best so far. If every candidate fails, the untransformed kernel wins, and
    a warning says why they did.
    """
    budget, time_limit, timeout = check_limits(budget, time_limit, timeout, strategy)
    tolerance, workers = as_tolerance(tolerance), check_workers(workers)
    if not isinstance(cold_cache, bool):
        raise InputError(f"cold_cache must be True or False, not {cold_cache!r}")
    with contextlib.ExitStack() as stack:
        progress = stack.enter_context(live_progress(progress))
        placement: Placement | None = None
        if client is not None:  # The wait for a batch system's first worker is no part of the time limit.
            placement = stack.enter_context(contextlib.closing(Cluster(client, device)))
        clock = Clock(time_limit, timeout)
        with clock.phase("setup"):
            if placement is None:
                local = LocalPlacement(device, timeout, at_most(budget, workers))
                placement = stack.enter_context(contextlib.closing(local))
            records = stack.enter_context(contextlib.closing(Store(store)))
            task = make_task(knl, sizes, inputs, reference, placement.device, cold_cache)
            task = dataclasses.replace(task, tolerance=tolerance)
            plan = make_plan(task, recipe, space)
            check_search(strategy, plan, seed)
            most = at_most(budget, total_size(plan.spaces))
            shipped = ship((task.schedule, plan.recipes), plan.functions)
            pool, measurer = placement.open(task, shipped, at_most(most, workers), records, clock)
            proposer = None
            if plan.recipes:
                is_blind = strategy in ("exhaustive", "random")
                starts = [*([] if is_blind else warm_starts(task, plan, records, measurer.key, budget)), *plan.starts]
                # A space that fits the budget may not fit the time, so its order matters.
                chosen = "model" if strategy == "auto" and time_limit else strategy
                expected = budget or (None if time_limit else most)
                proposer = make_strategy(chosen, plan.spaces, starts=starts, budget=expected, seed=seed)
            log = TrialLog(task, plan.recipes, shipped, records, measurer.key, home_of(device, placement.device))
            evaluator = Evaluator(task, plan, pool, measurer, records, clock)
        run = _Run(task, plan, measurer, log, clock, most, progress)
        interrupted = False
        try:
            run.search(proposer, evaluator, pool)
            pool.drop_jobs()
            run.conclude()
        except (KeyboardInterrupt, ClusterLost) as error:
            if run.best is None:
                raise
            if isinstance(error, ClusterLost):
                warnings.warn(f"{error} This is the best so far.", stacklevel=2)
            interrupted = True
        return run.result(records, interrupted)


class _Run:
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
        self._task, self._plan, self._measurer, self._log, self._clock = task, plan, measurer, log, clock
        self._budget, self._progress = budget, progress
        self.best: Trial | None = None
        """The fastest so far. It has passed every check."""

    def search(self, strategy: Strategy | None, evaluator: Evaluator, pool: Pool) -> None:
        """The strategy hears of candidates in the order that it proposed them, and always the same number behind.

        So what it proposes does not depend on which build ends first, and a repeated run retraces the stored one.
        """
        numbers: dict[Point, int] = {}
        untold: deque[Point] = deque()
        times: dict[Point, float] = {}

        def propose() -> bool:
            has_room = strategy and len(numbers) < (self._budget or math.inf)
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
        self._report(self._log.add_baseline(*self._measurer.measure_baseline()))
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
                untold.popleft()
                heard = time.monotonic()
                while len(untold) < pool.window and propose():
                    pass

    def conclude(self) -> None:
        log, measurer, clock = self._log, self._measurer, self._clock
        with clock.phase("finals"), contextlib.suppress(OutOfTime):
            cut_at = measurer.baseline.limit if measurer.baseline else None
            if cut_at is not None and cut_at < min(measurer.best_seconds, clock.timeout):  # It may yet be the fastest.
                self._report(
                    log.add_baseline(*measurer.measure_baseline(min(clock.timeout, 1.5 * measurer.best_seconds)))
                )
            if self.best is None:
                raise self._nothing_ran()
            hold_finals(log, measurer, clock)

    def result(self, store: Store, interrupted: bool) -> Result:
        passed = self._log.passed()
        # Finalists were timed side by side, so they outrank any timing taken apart. Otherwise the leader stands.
        leaders = [entry for entry in passed if entry.trial.is_finalist]
        leaders = leaders or [entry for entry in passed if entry.digest in self._measurer.verified][:1]
        if not leaders:
            raise self._nothing_ran()
        baseline = self._log.entries[BASELINE_NUMBER]
        if baseline.trial.seconds < leaders[0].trial.seconds:
            leaders.insert(0, baseline)
        best, problem = leaders[0].trial, self._task.problem
        tied = ties(best, [entry.trial for entry in leaders])
        finalists = [as_finalist(entry.trial, entry.digest, entry.trial in tied) for entry in leaders]
        candidates = self._log.candidates
        failed = [trial for trial in candidates if trial.status != "ok"]
        if (are_all := len(failed) == len(candidates)) and any(map(may_not_last, failed)):
            finalists = [entry | PROVISIONAL for entry in finalists]
        store.add_ranking(self._measurer.key, finalists, is_complete=not interrupted)
        notes = failure_notes(failed if best is baseline.trial else [baseline.trial, *failed], are_all=are_all)
        for note in notes:
            warnings.warn(note, FailureWarning, stacklevel=3)
        notes += [*best.conditions.sentences(), *self._measurer.notes]
        notes += [
            note
            for recipe in self._plan.recipes
            if isinstance(recipe, Derived)
            for note in recipe.notes(best.params if recipe.name == best.recipe else None)
        ]
        spent = self._clock.account()
        return Result(
            name=self._task.name,
            sizes=self._task.sizes,
            device=self._task.device,
            best=best,
            baseline=baseline.trial,
            trials=tuple(candidates),
            ties=tied,
            is_local_optimum=is_local_optimum(best, self._log.by_point(), self._plan.spaces),
            checked_against=self._measurer.checked_against,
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
        if trial.seconds == self._measurer.best_seconds < (self.best.seconds if self.best else math.inf):
            self.best = trial
        if self._progress:
            self._progress(progress_at(self._clock, trial, self.best, len(self._log.entries) - 1, self._budget))
