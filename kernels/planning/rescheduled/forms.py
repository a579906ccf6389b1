"""Bring a triangular sum, however it was written, to the form that can be cut into blocks.

That is a loop of updates to an element of an array, which takes in the nest's results in the order in which they arise.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from loopwright.ir.domains import limit, sides
from loopwright.ir.linear import Linear, names_in
from loopwright.ir.statements import Instruction, all_loops
from loopwright.ir.variables import shape_of
from loopwright.kernels.planning.derived.attempt import Attempt
from loopwright.kernels.planning.derived.work import elements_of
from loopwright.kernels.planning.rescheduled.patterns import Outline, outlines, path_of
from loopwright.transforms.recipe import require
from loopwright.transforms.schedule import Schedule

_MOST_COPIED = 4
"""The copies of a scratch variable may take this many times the memory of the arguments."""


def room_for_copies(s: Schedule) -> int:
    """In elements."""
    return _MOST_COPIED * sum(elements_of(s, name) for name in s._flat.arg_dict if shape_of(s._flat, name))


def tileable(s: Schedule, found: list[Outline]) -> tuple[Schedule, list[Outline]]:
    """The form of `s`, whose outlines are `found`, and its own outlines."""
    for change in (_open_sums, _turn_sum, _expand_scalars):
        attempt = Attempt(s)
        for outline in found:
            change(attempt, outline)
        s, found = attempt.s, found if attempt.s is s else list(outlines(attempt.s))
    return s, found


def _open_sums(attempt: Attempt, outline: Outline) -> None:
    for insn in outline.statements:
        if len(summed := insn.reduction_inames()) == 1 and insn.within_inames & outline.s._domains.coupled(summed):
            fed = names_in(tuple(read.index for read in outline.feedback(insn)))
            if summed & fed and not outline.is_apart_along(outline.root):
                attempt.tried("", _as_updates, min(summed))


def _as_updates(s: Schedule, iname: str) -> Schedule:
    return s.precompute(iname, name=Attempt(s).name(f"{iname}_total")).accumulate(iname, start=True)


def _turn_sum(attempt: Attempt, outline: Outline) -> None:
    """A substitution that runs backwards sums from the newest result to the oldest."""

    def turned(s: Schedule, iname: str) -> Schedule:
        if outline.hot.assignee_name in s._flat.arg_dict or shape_of(s._flat, outline.hot.assignee_name):
            s = _as_updates(s.as_reduction(iname), iname)  # Only then are the updates known to commute.
        s = s.reverse(iname)
        first = Linear.of(limit(sides(s._domains.region([iname]), iname)[0][:1], iname))
        require(first.is_affine)
        return s.shift(iname, str((first * -1).expr)) if first.terms else s

    if (iname := outline.eliminated) and (ways := set(_ways(outline, iname))) and max(ways) < 0:
        attempt.tried("", turned, iname)


def _ways(outline: Outline, iname: str) -> Iterator[int]:
    """For each axis along which a loop reads results, a number that is positive if they arise in that direction."""
    for read in outline.feedback(outline.hot):
        for write in (write for write in outline.writes if write.name == read.name):
            for ours, theirs in zip(map(Linear.of, read.index), map(Linear.of, write.index), strict=False):
                if way := ours.weight(iname) * sum(map(theirs.weight, write.inames)):
                    yield way


def _expand_scalars(attempt: Attempt, outline: Outline) -> None:
    """A value in a scalar, such as a sum or a multiplier, cannot wait for the next block."""
    s = outline.s
    for insn in outline.statements if outline.eliminated else ():
        loops = path_of(s, insn.id)
        if _serves_inner_loops(outline, insn) and math.prod(map(s.extent, loops)) <= room_for_copies(s):
            attempt.tried("", Schedule.expand, insn.assignee_name, ",".join(loops))


def _serves_inner_loops(outline: Outline, insn: Instruction) -> bool:
    name = insn.assignee_name
    variable = outline.s._flat.temporary_variables.get(name)
    if variable is None or variable.shape != () or name in insn.read_dependency_names():
        return False
    inside = (other for other in outline.statements if other.within_inames > all_loops(insn))
    return any(name in other.read_dependency_names() for other in inside)
