"""`tune`: ask a strategy for candidates, have them built, checked and timed, and hold the finals."""

import contextlib
import dataclasses
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from loopwright.common.errors import InputError
from loopwright.common.views import live_progress
from loopwright.search.checks.own_tolerance import as_tolerance
from loopwright.search.clock import Clock
from loopwright.search.cluster.client import Cluster
from loopwright.search.cluster.members import ClusterLost
from loopwright.search.evaluator import Evaluator
from loopwright.search.placement import LocalPlacement, Placement
from loopwright.search.plan import at_most, check_limits, check_search, check_workers, make_plan
from loopwright.search.regions.baselines import statement_count
from loopwright.search.regions.families import in_parts
from loopwright.search.regions.search import PartsSearch
from loopwright.search.result import ProgressCallback, Result, home_of
from loopwright.search.run import Run, Wishes
from loopwright.search.store.database import Store
from loopwright.search.task import Task, Tunable, make_task
from loopwright.search.trial_log import TrialLog
from loopwright.search.warm_start import warm_starts
from loopwright.search.workers.pickling import ship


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
    :param timeout: seconds for one candidate to build, and as many again to run. By default 30, and more for a
        kernel of over 500 statements.
    :param store: the path of the store, or False for none. A repeated run resumes from it.
    :param progress: called with a `Progress` after each trial. By default a notebook shows a bar.
    :param cold_cache: whether to empty the device's cache before each timed run.
    :param client: a Dask client, or the address of a scheduler, whose workers build and time the candidates.
    :param tolerance: how close outputs must be: ``(rtol, atol)``, or ``function(got, expected)``.
    :param workers: the most build processes, on each machine. By default one for each core, up to 16.

    Ctrl-C ends the search and returns the best so far. If every candidate fails, the untransformed kernel wins, and
    a warning says why they did.
    """
    statements = statement_count(knl.schedule if isinstance(knl, Task) else knl)
    budget, time_limit, timeout = check_limits(budget, time_limit, timeout, strategy, statements)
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
            wishes = Wishes(strategy, budget, seed)
            parts, most = None, wishes.most(plan)
            if plan.recipes == [in_parts] and isinstance(placement, LocalPlacement):
                parts, most = PartsSearch(task, placement, records, clock, wishes), None
            shipped = ship((task.schedule, plan.recipes), plan.functions)
            pool, measurer = placement.open(task, shipped, at_most(most, workers), records, clock)
            is_blind = strategy in ("exhaustive", "random") or not plan.recipes
            starts = [*([] if is_blind else warm_starts(task, plan, records, measurer.key, budget)), *plan.starts]
            proposer = wishes.proposer(plan, starts, clock)
            log = TrialLog(task, plan.recipes, shipped, records, measurer.key, home_of(device, placement.device))
            evaluator = Evaluator(task, plan, pool, measurer, records, clock)
        run = Run(task, plan, measurer, log, clock, most, progress)
        interrupted = False
        try:
            if parts:
                parts.search(run)
            else:
                run.search(proposer, evaluator, pool)
            pool.drop_jobs()
            run.conclude()
        except (KeyboardInterrupt, ClusterLost) as error:
            if run.best is None:
                raise
            if isinstance(error, ClusterLost):
                warnings.warn(f"{error} This is the best so far.", stacklevel=2)
            interrupted = True
        return run.result(records, interrupted, parts.notes if parts else ())
