"""The first derived plan of a kernel that is too cheap to repay a search. It passes a search's checks."""

import contextlib
import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from loopwright.backends.portfolio import Variant
from loopwright.common.errors import BuildError, Error, InternalError, StepError
from loopwright.ir.statements import accesses
from loopwright.search import driver
from loopwright.search.plan import Plan, make_plan
from loopwright.search.rechecking import first_right
from loopwright.search.regions.families import in_parts
from loopwright.search.store.archive import Archive
from loopwright.search.task import Task
from loopwright.search.trial import BASELINE
from loopwright.transforms.idle import silently

_STATEMENTS_A_SECOND = 2e10


def may_run_within(task: Task, seconds: float) -> bool:
    """False if the kernel surely takes longer. A loop whose bounds come from data counts as one iteration."""
    extents: dict[str, int] = {}
    work = 0
    for insn in task.schedule._flat.instructions:
        nests = {access.inames for access in accesses(insn)}
        for iname in frozenset().union(*nests) - extents.keys():
            extents[iname] = 1
            with contextlib.suppress(StepError):
                extents[iname] = task.schedule.extent(iname)
        work += sum(math.prod(extents[iname] for iname in nest) for nest in nests)
        if work >= seconds * _STATEMENTS_A_SECOND:
            return False
    return True


def first_plan(task: Task, options: Mapping[str, Any], cheap: float) -> tuple[Variant, float]:
    """With its seconds. This is the untransformed kernel if the plan fails a check, or if only that takes less than
    `cheap` seconds, as where threads must wait for the cores of a busy machine."""
    task = dataclasses.replace(task, is_first_plan=True)
    if (plan := make_plan(task, None, None)).recipes == [in_parts]:  # Its regions are planned by workers.
        return searched(task, {**options, "budget": 1, "time_limit": None, "strategy": "auto"})
    variants = [*_planned(task, plan), Variant(program=task.program, recipe=BASELINE, params={}, sizes=task.sizes)]
    with contextlib.closing(Archive(options.get("store"))) as archive:
        if isinstance(outcome := first_right(task, variants, archive, cheap), str):
            raise BuildError(outcome)
    return outcome[1], outcome[0].seconds


def searched(task: Task, options: Mapping[str, Any]) -> tuple[Variant, float]:
    """The winner and its seconds. Ctrl-C is meant for the program that made the call, so it does not end here."""
    result = driver.tune(task, **{**options, "device": task.device.id if "client" in options else task.device})
    if result.interrupted and "client" not in options:
        raise KeyboardInterrupt
    best = result.best
    assert best.program is not None
    details: dict[str, Any] = {"recipe": best.recipe, "params": best.params, "conditions": best.conditions}
    return Variant(program=best.program, sizes=task.sizes, **details), best.seconds


def _planned(task: Task, plan: Plan) -> list[Variant]:
    if not plan.recipes:
        return []
    number, params = (plan.starts[0].space, dict(plan.starts[0].params)) if plan.starts else (0, {})
    try:
        with silently():
            schedule = plan.recipes[number].schedule(task.schedule, **params)
        details: dict[str, Any] = {"recipe": plan.recipes[number].name, "params": params, "steps": schedule.to_json()}
        return [Variant(program=schedule.program(), sizes=task.sizes, **details)]
    except InternalError:
        raise
    except Error:
        return []
