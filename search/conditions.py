"""Which conditions a candidate rests on, and whether the caller of `lookup` has accepted those of a stored winner."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from loopwright.backends.portfolio import Variant
from loopwright.backends.program import Program
from loopwright.common.conditions import TF32, Conditions, spell_promise, spell_tolerance
from loopwright.common.dtypes import finfo
from loopwright.common.errors import Error
from loopwright.search.checks.own_tolerance import OwnTolerance
from loopwright.search.task import Task
from loopwright.search.trial import BASELINE, as_params, plain
from loopwright.search.workers.build_service import promised_by
from loopwright.transforms.legality.events import Event, compared, same_element, some, where
from loopwright.transforms.legality.lifetimes import lifetime
from loopwright.transforms.legality.timeline import Timeline
from loopwright.transforms.recipe import Recipe
from loopwright.transforms.schedule import Schedule


def conditions_of(task: Task, program: Program, promised: Iterable[str] = ()) -> Conditions:
    """For a candidate of `task`, whose recipe has `promised` some arrays."""
    lost = {each.name for each in task.program.arguments} - {each.name for each in program.arguments}
    values = {**task.sizes, **task.given}
    return Conditions(
        independent=tuple(sorted({*promised, *promised_by(task.schedule)})),
        fixed={name: plain(values[name]) for name in sorted(lost & values.keys()) if not np.ndim(values[name])},
        tolerance=task.tolerance.to_dict() if task.tolerance else None,
    )


@dataclasses.dataclass(frozen=True)
class Terms:
    """What the caller of `lookup` has accepted."""

    schedule: Schedule
    """Untransformed, with the caller's promises."""
    inputs: Mapping[str, Any]
    tolerance: OwnTolerance | None = None
    recipes: Sequence[Recipe] = ()
    """Those that it would tune with. Their promises are its own."""

    def objection(self, variant: Variant) -> str:
        """Why this winner may not be served, to follow the words "the winner". Empty if it may."""
        needs = variant.conditions
        if missing := self._not_promised(variant, needs.independent):
            return f"rests on the promise {spell_promise(missing)}. If that holds for your data, make the same promise"
        allowed = self.tolerance.to_dict() if self.tolerance else None
        if not _is_within(needs.tolerance, allowed, variant.program):
            if needs.tolerance is None:
                return f"was checked with the built-in tolerance, which may not meet {spell_tolerance(allowed or {})}"
            return f"was checked only to {spell_tolerance(needs.tolerance)}. If that is good enough, allow it too"
        for name, value in needs.fixed.items():
            if name in self.inputs and plain(np.asarray(self.inputs[name])[()]) != value:
                return f"has {name}={value} built in"
        return ""

    def objection_to_unrecorded(self, variant: Variant) -> str:
        """For a winner stored with no conditions. Its steps may be lost, and never show a promise made before them."""
        if variant.recipe == BASELINE or not self._in_doubt:
            return ""
        if variant.steps:
            with contextlib.suppress(Error):
                replayed = Schedule.from_json(self.schedule, variant.steps)
                if not self._not_promised(variant, promised_by(replayed)):
                    return ""
        return f"was stored by a release that did not record promises, and may rest on {spell_promise(self._in_doubt)}"

    def _not_promised(self, variant: Variant, arrays: Sequence[str]) -> list[str]:
        made = {*promised_by(self.schedule)}
        for recipe in self.recipes:
            if recipe.name == variant.recipe and not made >= {*arrays}:
                with contextlib.suppress(Error, TypeError):  # It may take other parameters by now.
                    made.update(promised_by(recipe.schedule(self.schedule, **as_params(variant.params))))
        return [name for name in arrays if name not in made]

    @functools.cached_property
    def _in_doubt(self) -> list[str]:
        """The arrays, not yet promised, through which iterations depend on each other in some calls and not others."""
        s = self.schedule
        line = Timeline(s._flat, s._domains, s._order)
        names = sorted(line.touches.keys() - {*promised_by(s)})
        return [name for name in names if _may_or_may_not_meet(line, name, s.sizes)]


def _may_or_may_not_meet(line: Timeline, name: str, sizes: Mapping[str, int]) -> bool:
    fresh = sorted(lifetime(line, name))
    for one, other in itertools.combinations_with_replacement(line.touches[name], 2):
        if (one.access.is_write or other.access.is_write) and not (one.is_atomic and other.is_atomic):
            x, y = Event(line, one, "1"), Event(line, other, "2")
            common = sorted(one.insn.within_inames & other.insn.within_inames)
            apart = [some(compared(x, "!=", y, common))] if one.insn is other.insn or common else []
            points = x.region & y.region & where(same_element(x, y), *compared(x, "==", y, fresh), *apart)
            if not points.is_empty and (not (x.is_certain and y.is_certain) or points.at(sizes).is_empty):
                return True
    return False


def _is_within(checked: Mapping[str, Any] | None, allowed: Mapping[str, Any] | None, program: Program) -> bool:
    """None is the built-in tolerance, a few roundings. It counts as within figures that ask for half the digits."""
    if TF32 in (checked, allowed):
        return checked == allowed or (checked != TF32 and _is_within(checked, None, program))
    if any(digests := [each and each.get("digest") for each in (checked, allowed)]):
        return digests[0] == digests[1]
    if checked is None:
        inexact = [array.dtype for array in program.arrays if array.dtype.startswith(("float", "bfloat", "complex"))]
        half_the_digits = max((float(finfo(dtype).eps) ** 0.5 for dtype in inexact), default=0.0)
        return allowed is None or max(allowed.values()) >= half_the_digits
    return all(figure <= (allowed or {}).get(name, 0) for name, figure in checked.items())
