"""Stored winners, checked again on a driver that was found, after they were stored, to get wide vectors wrong."""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any

from loopwright.backends.portfolio import Variant
from loopwright.common.errors import InputError, StoreError
from loopwright.search.clock import Clock
from loopwright.search.failures import CandidateFault, as_failure
from loopwright.search.measurement import Measurement
from loopwright.search.measurer import Measurer
from loopwright.search.placement import LocalPlacement
from loopwright.search.store.archive import Archive, Tuned
from loopwright.search.task import Task
from loopwright.search.trial import Trial

_TIMEOUT_SECONDS = 30.0


def first_right(task: Task, doubted: Sequence[Tuned], archive: Archive) -> tuple[Tuned, Variant] | str:
    """The first of these winners that passes a search's checks on the task's device, or else why the first failed.

    The outcome is stored as a task of its own, if the store can be written. What was there stays.
    """
    variants = [archive.variant(tuned) for tuned in doubted]
    with contextlib.closing(LocalPlacement(task.device, _TIMEOUT_SECONDS, 1)) as placement:
        try:
            return _first_right(task, variants, placement, archive)
        except StoreError:
            with contextlib.closing(Archive(False)) as scratch:
                return _first_right(task, variants, placement, scratch)


def _first_right(
    task: Task, variants: Sequence[Variant], placement: LocalPlacement, store: Archive
) -> tuple[Tuned, Variant] | str:
    placement.client.clock = clock = Clock(None, _TIMEOUT_SECONDS)
    measurer, reasons = Measurer(task, placement.client, store, clock), []
    for variant in variants:
        program = variant.program
        found = _checked(task, measurer, variant)
        timing: dict[str, Any] = {"seconds": found.seconds, "spread": found.spread, "runs": len(found.samples)}
        trial = Trial(recipe=variant.recipe, params=dict(variant.params), status=found.status, reason=found.reason)
        store.add_program(program)
        if found.status != "ok":
            store.add_trial(measurer.key, trial, program.digest(), variant.steps)
            reasons.append(f"{variant.label}: {found.reason}")
            continue
        store.add_trial(measurer.key, dataclasses.replace(trial, **timing), program.digest(), variant.steps)
        entry = {"program": program.digest(), "is_tied": False, "recipe": variant.recipe, "params": variant.params}
        store.add_ranking(measurer.key, [entry | timing], is_complete=True)
        return next(tuned for tuned in store.tuned(task.name) if tuned.key == measurer.key), variant
    return reasons[0]


def _checked(task: Task, measurer: Measurer, variant: Variant) -> Measurement:
    program = variant.program
    try:
        task.admit(program)
        measurer.measure_baseline()
        found = measurer.recall(program) or measurer.measure(measurer.build(program))
        return verdict if found.status == "ok" and (verdict := measurer.verify(program)).status != "ok" else found
    except CandidateFault as error:
        return as_failure(error, "the compiler", _TIMEOUT_SECONDS)
    except InputError as error:
        return Measurement("rejected", str(error))
