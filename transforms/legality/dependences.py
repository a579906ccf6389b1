"""Compare a kernel before and after a step, one variable at a time.

Two accesses depend on each other if they touch the same element and one writes it. The step must keep them in order,
and on one copy of the variable. Updates that commute may swap, and a temporary that starts afresh in each iteration
ties no iterations together, as long as their lifetimes do not come to overlap.
"""

import itertools
from collections.abc import Hashable, Iterator
from functools import cached_property

from pytools import memoize_on_first_arg

from loopwright.ir.linear import Expr, Linear
from loopwright.ir.loops import Kind
from loopwright.ir.polyhedra import Region
from loopwright.ir.tags import Independent, Staged
from loopwright.transforms.legality.events import (
    JAMMED,
    Event,
    Stage,
    compared,
    event,
    every,
    precedes,
    same_copy,
    same_element,
    same_position,
    some,
    stages,
    where,
)
from loopwright.transforms.legality.hazards import Hazard
from loopwright.transforms.legality.lifetimes import lifetime
from loopwright.transforms.legality.pairs import conflicting, description
from loopwright.transforms.legality.races import has_races, lanes_in_conflict, races, stay_together
from loopwright.transforms.legality.timeline import GLOBAL, PRIVATE, Timeline, Touch
from loopwright.transforms.legality.tracing import Trace


def hazards(trace: Trace) -> Iterator[Hazard]:
    trusted = {tag.name for tag in trace.new.knl.tags if isinstance(tag, Independent)}
    for name in sorted((trace.old.touches.keys() | trace.new.touches.keys()) - trusted):
        yield from _Variable(trace, name).hazards()


class _Variable:
    def __init__(self, trace: Trace, name: str) -> None:
        self.trace, self.name, self.old, self.new = trace, name, trace.old, trace.new
        self.touches = [touch for touch in self.old.touches.get(name, ()) if trace.heirs(touch)]

    @cached_property
    def lifetime(self) -> frozenset[str]:
        return lifetime(self.old, self.name)

    @cached_property
    def raced_before(self) -> bool:
        """A kernel that arrives with parallel loops is taken at its word."""
        return has_races(self.old, self.name)

    def hazards(self) -> Iterator[Hazard]:
        pairs = conflicting(self.old, self.touches, self._fate)
        changed = [(a, b) for a, b in pairs if not self._is_unchanged(a, b)]
        for a, b in changed:
            if not self._is_plainly_kept(a, b):
                yield from self._broken(a, b)
        if changed and self.name in self.old.knl.temporary_variables and not self._stay_apart():
            yield from itertools.islice(self._overlaps(), 1)
        yield from self._new_races()

    def _fate(self, touch: Touch) -> Hashable:
        """What the step has made of an access. Unless all have kept their turns, no two count as alike."""
        if not self._keep_turns:
            return touch
        return description(self.new, self.trace.stayed[touch]), frozenset(self.trace.loops[touch.insn.id].items())

    @cached_property
    def _keep_turns(self) -> bool:
        after = [self.trace.stayed.get(touch) for touch in sorted(self.touches, key=self.old.rank)]
        ranks = [self.new.rank(touch) for touch in after if touch]
        return len(ranks) == len(after) and ranks == sorted(ranks)

    def _is_unchanged(self, a: Touch, b: Touch) -> bool:
        stayed = self.trace.stayed
        return (
            a in stayed
            and b in stayed
            and not (self.trace.loops[a.insn.id] or self.trace.loops[b.insn.id])
            and _outline(self.old, a, b) == _outline(self.new, stayed[a], stayed[b])
        )

    def _is_plainly_kept(self, a: Touch, b: Touch) -> bool:
        """The usual cases, without isl: they meet in one work-item, under sequential loops that keep their order.

        Or they lie in different launches, which the same loops run in the same order.
        """
        trace, old, new = self.trace, self.old, self.new
        if a not in trace.stayed or b not in trace.stayed:
            return False
        c, d, id_ = trace.stayed[a], trace.stayed[b], a.insn.id
        had, has = a.insn.within_inames & b.insn.within_inames, c.insn.within_inames & d.insn.within_inames
        if any(trace.loops[id_].get(iname) != trace.loops[b.insn.id].get(iname) for iname in had):
            return False
        is_in_turn = (old.rank(a) < old.rank(b)) == (new.rank(c) < new.rank(d))
        if not new.owners(self.name) and new.places[id_].launch != new.places[b.insn.id].launch:
            is_hosted = had == has <= new.host_loops and had.isdisjoint(trace.loops[id_])
            if is_hosted and is_in_turn and old.common_path(a, b) == new.common_path(c, d):
                return True
        pinned = new.pinned(c, d).union(*(trace.parts(id_, iname) for iname in self.lifetime))
        if a.commutes_with(b) and c.commutes_with(d):
            is_serial = (c.is_atomic and d.is_atomic) or stay_together(new, c, d, pinned)
            return is_serial and not lanes_in_conflict(new, c, d, pinned)
        if not stay_together(new, c, d, pinned) or has != frozenset().union(*(trace.parts(id_, i) for i in had)):
            return False
        if new.owners(self.name) and new.places[id_].launch != new.places[b.insn.id].launch:
            return False
        expected = []
        for iname in old.common_path(a, b):
            if old.kinds[iname].is_ordered and not trace.parts(id_, iname) <= pinned:
                form = Linear.of(trace.loops[id_].get(iname, iname))
                digits = new.digits(form) if form.is_affine and all(w > 0 for _, w in form.terms) else None
                if digits is None:
                    return False
                expected += [digit for digit in digits if digit not in pinned]
        return (
            has - pinned == set(expected)
            and [i for i in new.common_path(c, d) if i not in pinned and new.kinds[i].is_ordered] == expected
            and not (new.owners(self.name) and new.host_loops.intersection(expected))
            and is_in_turn
        )

    def _together(self, x: Event, y: Event) -> Expr:
        return every([same_copy(x, y), *compared(x, "==", y, sorted(self.lifetime))])

    def _dependence(self, x: Event, y: Event) -> Region:
        return x.region & y.region & where(same_element(x, y), self._together(x, y), precedes(x, y))

    def _broken(self, a: Touch, b: Touch) -> Iterator[Hazard]:
        x, y = event(self.old, a, "1"), event(self.old, b, "2")
        dependence = either_way = self._dependence(x, y)
        if a.commutes_with(b):
            # Updates in lanes or atomics have no order. They need one as soon as they stop being updates.
            either_way = (x.region & y.region & where(same_element(x, y), self._together(x, y))) - where(precedes(y, x))
        if either_way.is_empty:
            return
        for (c, carrier), (d, other_carrier) in itertools.product(self.trace.heirs(a), self.trace.heirs(b)):
            u, user, ties = self.trace.follow(x, c, carrier)
            v, other_user, more = self.trace.follow(y, d, other_carrier)
            is_torn = carrier != other_carrier and a.access.is_write != b.access.is_write
            points = (either_way if is_torn else dependence) & ties & more
            if carrier is not None and carrier == other_carrier:
                # Within one filling of a buffer, they meet in the buffer.
                buffered = where(*compared(user, "==", other_user, sorted(self.new.around(carrier))))
                if not a.commutes_with(b):
                    yield from self._unordered(x, y, user, other_user, points & buffered)
                points -= buffered
            if carrier is None and other_carrier is None and a.commutes_with(b) and c.commutes_with(d):
                yield from self._concurrent(x, y, u, v, points)
            else:
                yield from self._unordered(x, y, u, v, points)

    def _unordered(self, x: Event, y: Event, u: Event, v: Event, points: Region) -> Iterator[Hazard]:
        """`u` and `v` stand for `x` and `y`, and have to run in that order throughout `points`."""
        shared = where(same_copy(u, v))
        if x.access.is_write and not y.access.is_write and not (lost := points - shared).is_empty:
            yield Hazard("copy", x, y, lost)
        points &= shared
        ways = stages(u, v)
        if not (swapped := points - where(some(stage.holds for stage in ways))).is_empty:
            common = u.insn.within_inames & v.insn.within_inames
            if self.new.axes(u.touch) and u.place.launch == v.place.launch:
                for kind in (Kind.GROUP, Kind.ITEM):
                    if not (racing := swapped - where(same_position(u, v, kind))).is_empty:
                        yield Hazard("groups" if kind is Kind.GROUP else "items", x, y, racing)
            lanes = self.new.of_kind(common, Kind.LANES)
            at_once = swapped - where(*compared(u, "==", v, lanes))
            yield Hazard("order", x, y, swapped) if at_once.is_empty else Hazard("lanes", x, y, at_once)
        yield from self._unsynchronised(x, y, u, v, points, ways)

    def _concurrent(self, x: Event, y: Event, u: Event, v: Event, points: Region) -> Iterator[Hazard]:
        """Updates that commute may run in any order, but not at once."""
        if u.touch.is_atomic and v.touch.is_atomic:
            return
        if u.access.is_write:
            for race in races(self.new, u.touch, v.touch):
                if race.cause == "lanes" and not self.raced_before:
                    yield race
        points &= where(same_copy(u, v))
        for one, other in ((u, v), (v, u)):
            yield from self._unsynchronised(x, y, one, other, points, stages(one, other))
        if self.new.space(self.name) != PRIVATE:
            rest = points - where(some(stage.holds for stage in stages(u, v) + stages(v, u)))
            if not rest.is_empty and u.place.launch == v.place.launch:
                unordered = Stage(None, every([]), False, False)
                yield from self._unsynchronised(x, y, u, v, rest, [unordered])

    def _unsynchronised(
        self, x: Event, y: Event, u: Event, v: Event, points: Region, ways: list[Stage]
    ) -> Iterator[Hazard]:
        space = self.new.space(u.access.name)
        for stage in ways if space != PRIVATE and self.new.axes(u.touch) else ():
            if stage.on_host or (here := points & where(stage.holds)).is_empty:
                continue
            gap = (u, v, stage) if stage.can_wait else None
            group = where(same_position(u, v, Kind.GROUP))
            if space == GLOBAL and not (apart := here - group).is_empty:
                yield Hazard("groups", x, y, apart, gap)
            # Our generator would put a barrier wherever one can stand. loopy's needs to be told of some.
            has_one = stage.loop in self.new.loops_with_barriers if stage.loop else u.place.barriers != v.place.barriers
            if stage.can_wait and (has_one or (space != GLOBAL and u.insn.id != v.insn.id)):
                continue
            if not (apart := (here & group) - where(same_position(u, v, Kind.ITEM))).is_empty:
                yield Hazard("items", x, y, apart, gap)

    def _stay_apart(self) -> bool:
        """Whether each lifetime plainly runs to its end before the next begins, or has a copy of its own."""
        new, trace = self.new, self.trace
        if self.name not in new.touches or not self.touches or not (self.lifetime or self.old.owners(self.name)):
            return True
        around = new.around(self.name)
        hardware = {*self.old.of_kind(self.old.domains.inames, Kind.GROUP, Kind.ITEM), *self.old.copies(self.name)}
        separate = {i for touch in self.touches for i in touch.access.inames & hardware} - self.lifetime
        if separate and any(self.old.kinds[i] in (*self.old.owners(self.name), *JAMMED) for i in separate):
            return False
        return not self.lifetime or (
            all(touch in trace.stayed for touch in self.touches)
            and all(len({trace.loops[t.insn.id].get(iname) for t in self.touches}) == 1 for iname in self.lifetime)
            and all(
                self._are_outermost(frozenset().union(*(trace.parts(touch.insn.id, i) for i in self.lifetime)))
                for touch in self.touches
            )
            and all(
                new.kinds[i].is_ordered or new.kinds[i] in new.owners(self.name) or i in new.copies(self.name)
                for i in around
            )
        )

    def _are_outermost(self, loops: frozenset[str]) -> bool:
        """Whether they hold every use of the variable, and any others that do run in order inside them."""
        new, around = self.new, self.new.around(self.name)
        path = [iname for iname in new.places[new.touches[self.name][0].insn.id].path if iname in around]
        is_plain = not new.of_kind(around, *JAMMED) and around - loops == set(path[len(loops.intersection(path)) :])
        return loops == around or (loops < around and is_plain)

    def _overlaps(self) -> Iterator[Hazard]:
        """Writes of one lifetime that could fall between a write and a read of another."""
        writes = [touch for touch in self.touches if touch.access.is_write]
        for a, b, c in itertools.product(writes, [t for t in self.touches if not t.access.is_write], writes):
            events = x, y, z = [event(self.old, touch, mark) for touch, mark in zip((a, b, c), "123", strict=True)]
            others = (self._dependence(x, y) & z.region & where(same_element(z, y))) - where(self._together(z, y))
            if others.is_empty:
                continue
            for heirs in itertools.product(*map(self.trace.heirs, (a, b, c))):
                followed = [self.trace.follow(each, *heir) for each, heir in zip(events, heirs, strict=True)]
                u, v, w = (each for each, _, _ in followed)
                points = Region.all_of([others, *(ties for _, _, ties in followed), where(same_copy(w, v))])
                points = points - where(precedes(w, u)) - where(precedes(v, w))
                if not points.is_empty:
                    yield Hazard("reuse", z, y, points)

    def _new_races(self) -> Iterator[Hazard]:
        """Races that involve accesses with no past to compare with."""
        if not self.new.of_kind(self.new.kinds, Kind.GROUP, Kind.ITEM, Kind.LANES):
            return
        touches = self.new.touches.get(self.name, [])
        stayed = (self.trace.stayed.get(touch) for touch in self.touches)
        known = {touch for touch in stayed if touch and not self.trace.is_repeated(touch.insn.id)}
        tags = getattr(self.new.knl.temporary_variables.get(self.name), "tags", ())
        is_ours = Staged() in tags and self.name not in self.old.touches
        for one, other in () if known.issuperset(touches) else conflicting(self.new, touches, known.__contains__):
            if one.access.is_write and not {one, other} <= known and not (is_ours and one is other):
                for race in races(self.new, one, other):
                    if not self.raced_before:
                        yield race


def _outline(line: Timeline, one: Touch, other: Touch) -> tuple[object, ...]:
    """All that decides how two accesses are ordered."""
    name, (path, jammed, own) = one.access.name, _setting(line, one)
    return (
        [loop for loop in path if loop[0] in other.insn.within_inames],
        [loop for loop in jammed if loop[0] in other.insn.within_inames],
        own,
        _setting(line, other)[2],
        line.rank(one) < line.rank(other),
        line.places[one.insn.id].launch == line.places[other.insn.id].launch,
        line.space(name),
        line.copies(name),
    )


@memoize_on_first_arg
def _setting(line: Timeline, touch: Touch) -> tuple[list[tuple[str, bool, bool]], list[tuple[str, Kind]], object]:
    """The part of an outline that one access decides: its loops, its jammed loops, and the rest."""
    loops, access = touch.insn.within_inames, touch.access
    return (
        [(i, line.kinds[i].is_ordered, i in line.host_loops) for i in line.places[touch.insn.id].path],
        [(iname, line.kinds[iname]) for iname in line.of_kind(loops, *JAMMED)],
        (loops, bool(access.summed), line.axes_of(access.inames), line.repeats(touch), touch.is_atomic),
    )
