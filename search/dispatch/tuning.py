"""`tune_sizes`: from a kernel and a list of sizes to a Dispatcher."""

import contextlib
import dataclasses
import itertools
import math
import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from loopwright.backends.device import Device
from loopwright.backends.devices import check_can_time, resolve
from loopwright.backends.open_arrays import with_reaches
from loopwright.backends.portfolio import Portfolio
from loopwright.common.errors import InputError, check_count
from loopwright.common.views import live_progress
from loopwright.kernels.problem import Problem
from loopwright.search.checks.own_tolerance import as_tolerance
from loopwright.search.clock import Clock
from loopwright.search.dispatch.dispatcher import Dispatcher, Timed
from loopwright.search.dispatch.families import Family, check_apart, families_of, naming, read_rows
from loopwright.search.dispatch.learning import Learner
from loopwright.search.dispatch.one_size import Options
from loopwright.search.dispatch.shared_workers import SharedWorkers
from loopwright.search.dispatch.trainer import Trainer
from loopwright.search.failures import FailureWarning, count_reasons, failure_notes
from loopwright.search.placement import LocalPlacement
from loopwright.search.plan import Plan, check_limits, check_search, check_workers, make_plan
from loopwright.search.result import ProgressCallback, home_of, progress_at
from loopwright.search.store.database import Store
from loopwright.search.task import Task, make_task
from loopwright.search.trial import PROVISIONAL, Trial, as_finalist, may_not_last, plain

SECONDS_PER_SIZE = 25.0


def tune_sizes(
    knl: Any,
    recipe: Any = None,
    space: Any = None,
    *,
    sizes: Iterable[Mapping[str, Any]] | str | os.PathLike[str],
    inputs: Mapping[str, Any] | Callable[..., Mapping[str, Any]] | None = None,
    reference: Callable[..., Any] | None = None,
    budget: int | None = None,
    time_limit: float | None = None,
    timeout: float | None = None,
    strategy: Any = "auto",
    device: Any = None,
    store: Any = None,
    seed: int | None = 0,
    progress: ProgressCallback | None = None,
    variants: int = 10,
    tolerance: Any = None,
    workers: int | None = None,
) -> Dispatcher:
    """Tune a kernel over many sizes, and return a Dispatcher, which is called like a winner at any size.

    :param knl: a library kernel's name or Problem, a loopy kernel, or a function of the sizes that gives either.
    :param sizes: a list of dicts, the path of a table with a column for each size, or the name of a size set.
    :param inputs: as for `tune`, or a function of the sizes that gives them.
    :param budget: the most new candidates to try at each size.
    :param time_limit: seconds for the whole run. With no `budget` either, it is 25 for each size.
    :param variants: the most variants to keep, apart from the untransformed kernel.

    The rest are as for `tune`. Ctrl-C ends the search, and the Dispatcher is made from the sizes done so far.
    """
    is_unlimited = budget is None and time_limit is None and strategy != "exhaustive"
    budget, time_limit, timeout = check_limits(budget, time_limit, timeout, strategy)
    variants, workers = check_count("variants", variants), check_workers(workers)
    tolerance = as_tolerance(tolerance)
    families = families_of(knl, read_rows(knl, sizes))
    count = sum(len(family.rows) for family in families)
    clock = Clock(SECONDS_PER_SIZE * count if is_unlimited else time_limit, timeout)
    described = resolve(device)
    check_can_time(described)

    def task_of(family: Family, number: int) -> Task:
        with naming(family.rows[number]):
            given = inputs(**family.rows[number]) if callable(inputs) else inputs
            task = make_task(*family.subjects[number], given, reference, described)
            return dataclasses.replace(task, tolerance=tolerance)

    def prepare(family: Family, number: int) -> tuple[Task, Plan]:
        plan = make_plan(task := task_of(family, number), recipe, space)
        check_search(strategy, plan, seed)
        return task, plan

    def report(trial: Trial, best: Trial | None) -> None:
        if progress:
            progress(progress_at(clock, trial, best, next(done)))

    if len(families) > 1:
        check_apart(families, [task_of(family, 0).program for family in families])
    for family in families:  # Sizes that leave nothing to time are refused before any search.
        for number, values in enumerate(family.sizes):
            if min(values.values(), default=1) < 1:
                task_of(family, number)
    done, options = itertools.count(), Options(budget or math.inf, strategy, seed, space is not None, report)
    trainers: list[Trainer] = []
    interrupted = False
    with live_progress(progress) as progress, contextlib.closing(Store(store)) as records:
        try:
            with contextlib.closing(LocalPlacement(described, timeout, workers)) as placement:
                shared = SharedWorkers(placement, records)
                for at, family in enumerate(families):
                    listed, rest = family.sizes, sum(len(later.rows) for later in families[at:])
                    varying = sorted(name for name in listed[0] if len({row.get(name) for row in listed}) > 1)
                    trainers.append(Trainer(partial(prepare, family), len(listed), varying, shared, clock, options))
                    trainers[-1].run(clock.left_to_search * len(listed) / rest)
        except KeyboardInterrupt:
            if not any(trainer.contenders for trainer in trainers):
                raise
            interrupted = True
        portfolios, timed = _conclude(zip(families, trainers, strict=False), described, records, variants)
    if len(timed) < count:
        warnings.warn(f"the search ended with only {len(timed)} of the {count} sizes timed", stacklevel=2)
    notes = [note for each in trainers for note in failure_notes(each.failures, are_all=not each.has_candidate)]
    for note in notes:
        warnings.warn(note, FailureWarning, stacklevel=2)
    notes += [note for trainer in trainers for note in trainer.notes]
    return Dispatcher(portfolios, timed, home_of(device, described), interrupted, notes)


def _conclude(
    trained: Iterable[tuple[Family, Trainer]], device: Device, store: Store, most: int
) -> tuple[list[Portfolio], list[Timed]]:
    portfolios: list[Portfolio] = []
    timed = []
    for family, trainer in trained:
        usable = [*trainer.contenders, trainer.baseline]
        rows = [row for row in trainer.rows if min(map(row.seconds, usable)) < math.inf]
        if not rows:
            if trainer.failures and not trainer.has_candidate:
                raise InputError(f"the untransformed kernel has no time, and {count_reasons(trainer.failures)}")
            continue
        mark = PROVISIONAL if not trainer.has_candidate and any(map(may_not_last, trainer.failures)) else {}
        timings = trainer.timings(rows, usable)
        learner = Learner(timings, most)
        kept, selector = learner.learn()
        reached: Sequence[float | None] = learner.held_out() or [None]
        for at, row in enumerate(rows):
            chosen, listed = selector["known"][at]["variant"], family.rows[row.number]
            seconds = float(timings.seconds[at, kept[chosen]])
            timed.append(
                Timed(
                    sizes=plain(listed),
                    variant=chosen + sum(len(portfolio.variants) for portfolio in portfolios),
                    seconds=seconds if seconds < math.inf else None,
                    best_seconds=float(timings.seconds[at].min()),
                    held_out=reached[at],
                )
            )
            winner = min(usable, key=row.seconds)
            store.add_ranking(row.key, [as_finalist(trainer.trial(row, winner), winner) | mark], is_complete=True)
        variants = [timings.variants[column] for column in kept]
        first_sizes, subject = rows[0].sizes, family.subjects[0][0]
        portfolios.append(
            Portfolio(
                name=subject.name if isinstance(subject, Problem) else timings.variants[-1].program.name,
                device=device,
                variants=tuple(
                    dataclasses.replace(v, program=with_reaches(v.program, rows[0].reaches)) for v in variants
                ),
                selector=selector,
                settings=family.settings,
                defaults={name: value for name, value in first_sizes.items() if name not in timings.varying},
            )
        )
    if not portfolios:
        raise InputError("nothing could be timed. Give it a longer time_limit or timeout, or smaller sizes.")
    return portfolios, timed
