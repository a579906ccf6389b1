"""Accesses to one element that nothing orders. This looks at one kernel alone."""

from collections.abc import Collection, Iterator

from loopwright.ir.linear import Expr
from loopwright.ir.loops import Kind
from loopwright.ir.polyhedra import NEVER
from loopwright.transforms.legality.events import (
    Event,
    compared,
    every,
    same_copy,
    same_element,
    same_launch,
    same_position,
    some,
    where,
)
from loopwright.transforms.legality.hazards import Cause, Hazard
from loopwright.transforms.legality.pairs import conflicting
from loopwright.transforms.legality.timeline import Timeline, Touch


def stay_together(line: Timeline, one: Touch, other: Touch, pinned: Collection[str]) -> bool:
    """Whether they plainly meet only in one work-item, or where the generator's own barriers order them."""
    owners = line.owners(one.access.name)
    kinds = [Kind.GROUP] if owners == (Kind.GROUP,) and one.insn.id != other.insn.id else [Kind.GROUP, Kind.ITEM]
    ours, theirs = (line.of_kind(touch.access.inames, *kinds) for touch in (one, other))
    repeats = [{axis for axis in line.repeats(touch) if axis[0] in kinds} for touch in (one, other)]
    return (
        ours == theirs
        and all(iname in pinned for iname in ours)
        and repeats[0] == repeats[1]
        and all(kind in owners for kind, _ in repeats[0])
    )


def lanes_in_conflict(line: Timeline, one: Touch, other: Touch, pinned: Collection[str]) -> list[str]:
    """The vector loops across which one statement may meet itself. Updates are folded first, or made lane by lane."""
    if one.insn.id != other.insn.id or (one.is_atomic and other.is_atomic) or one.commutes_with(other):
        return []
    lanes = [i for i in line.of_kind(one.insn.within_inames, Kind.LANES) if i not in pinned]
    return [iname for iname in lanes if iname not in line.copies(one.access.name)]


def races(line: Timeline, one: Touch, other: Touch, with_own_barriers: bool = False) -> Iterator[Hazard]:
    """The races between a write `one` and any access `other`.

    `with_own_barriers` counts only on the kernel's own barriers, and not on those that our generator would add.
    """
    if (one.is_atomic and other.is_atomic) or line.places[one.insn.id].launch != line.places[other.insn.id].launch:
        return
    name, is_one_statement = one.access.name, one.insn.id == other.insn.id
    owners = line.owners(name)
    if owners and not is_one_statement:
        return
    pinned = line.pinned(one, other)
    pinned |= {*line.of_kind(one.insn.within_inames & other.insn.within_inames, *owners)}
    lanes = lanes_in_conflict(line, one, other, pinned)
    is_apart = Kind.ITEM in owners or stay_together(line, one, other, pinned)
    if is_apart and not lanes:
        return

    x, y = Event(line, one, "1"), Event(line, other, "2")
    meeting = x.region & y.region & where(same_element(x, y), same_launch(x, y), same_copy(x, y))
    group, item = same_position(x, y, Kind.GROUP), same_position(x, y, Kind.ITEM)
    ordered = [iname for iname in x.place.path if line.kinds[iname].is_ordered]
    at_once = every(compared(x, "==", y, ordered)) if is_one_statement else NEVER
    tiles = line.of_kind(one.insn.within_inames, Kind.JAMMED, Kind.TILE)
    cases: list[tuple[Cause, Expr, Expr]] = []
    if not is_apart:
        cases += [] if owners else [("groups", every([]), group)]
        cases.append(("items", every([group, _unbarred(x, y) if with_own_barriers else at_once]), item))
    if lanes:
        # A vector reads all its lanes before it writes any, which is right where the read is in the earlier lane.
        later = some(compared(x, "<", y, lanes))
        cases.append(("lanes", every([at_once, later, *compared(x, "==", y, tiles)]), NEVER))
    for cause, condition, excuse in cases:
        points = (meeting & where(condition)) - where(excuse)
        if not points.is_empty:
            yield Hazard(cause, x, y, points)


def _unbarred(x: Event, y: Event) -> Expr:
    """None of the kernel's own barriers stands between them."""
    loops = [iname for iname in x.line.common_path(x.touch, y.touch) if iname in x.line.loops_with_barriers]
    return every(compared(x, "==", y, loops)) if x.place.barriers == y.place.barriers else NEVER


def races_on(line: Timeline, name: str, with_own_barriers: bool = False) -> Iterator[Hazard]:
    for one, other in conflicting(line, line.touches.get(name, ())):
        if one.access.is_write:
            yield from races(line, one, other, with_own_barriers)


def has_races(line: Timeline, name: str, with_own_barriers: bool = False) -> bool:
    return any(races_on(line, name, with_own_barriers))
