"""Checks with no search: of first plans, and of stored winners whose driver is in doubt or whose code is made anew."""

import contextlib
import dataclasses
import math
from collections.abc import Sequence

from loopwright.backends.portfolio import Variant
from loopwright.common.errors import InputError, StoreError
from loopwright.search.call_log import log_winner
from loopwright.search.clock import Clock
from loopwright.search.conditions import conditions_of
from loopwright.search.failures import CandidateFault, as_failure
from loopwright.search.measurement import Measurement
from loopwright.search.measurer import Measurer
from loopwright.search.placement import LocalPlacement
from loopwright.search.plan import DEFAULT_TIMEOUT
from loopwright.search.store.archive import Archive, Tuned
from loopwright.search.task import Task
from loopwright.search.trial import PROVISIONAL, Trial, as_finalist, measured, plain


def first_right(
    task: Task, variants: Sequence[Variant], archive: Archive, within: float = math.inf
) -> tuple[Tuned, Variant] | str:
    """The first of these winners that passes a search's checks on the task's device, or else why the first failed.

    Where the untransformed kernel runs `within` so many seconds, it must do so too.
    The outcome is stored as a task of its own, if the store can be written. What was there stays.
    """
    with contextlib.closing(LocalPlacement(task.device, DEFAULT_TIMEOUT, 0)) as placement:
        try:
            return _first_right(task, variants, placement, archive, within)
        except StoreError:
            with contextlib.closing(Archive(False)) as scratch:
                return _first_right(task, variants, placement, scratch, within)


def _first_right(
    task: Task, variants: Sequence[Variant], placement: LocalPlacement, store: Archive, within: float
) -> tuple[Tuned, Variant] | str:
    placement.client.clock = clock = Clock(None, DEFAULT_TIMEOUT)
    measurer, reasons = Measurer(task, placement.client, store, clock), list[str]()
    for variant in variants:
        conditions = conditions_of(task, variant.program, variant.conditions.independent)
        found = measured(_checked(task, measurer, variant))
        trial = Trial(recipe=variant.recipe, params=dict(variant.params), conditions=conditions, **found)
        store.add_program(variant.program)
        store.add_trial(measurer.key, trial, variant.program.digest(), variant.steps)
        is_slow = measurer.baseline and measurer.baseline.seconds < within <= trial.seconds
        if trial.status == "ok" and not is_slow:
            log_winner(task, trial, measurer, reasons)
            entry = as_finalist(trial, variant.program.digest()) | (PROVISIONAL if task.is_provisional() else {})
            store.add_ranking(measurer.key, [entry], is_complete=True)
            tuned = next(tuned for tuned in store.tuned(task.name) if tuned.key == measurer.key)
            return dataclasses.replace(tuned, leaders=(plain(entry),)), dataclasses.replace(
                variant, conditions=conditions
            )
        reasons.append(f"{variant.label}: {trial.reason or 'it is slower than the untransformed kernel'}")
    return reasons[0]


def _checked(task: Task, measurer: Measurer, variant: Variant) -> Measurement:
    program = variant.program
    try:
        task.admit(program)
        measurer.measure_baseline()
        found = measurer.recall(program) or measurer.measure(measurer.build(program))
        return verdict if found.status == "ok" and (verdict := measurer.verify(program)).status != "ok" else found
    except CandidateFault as error:
        return as_failure(error, "the compiler", DEFAULT_TIMEOUT)
    except InputError as error:
        return Measurement("rejected", str(error))
