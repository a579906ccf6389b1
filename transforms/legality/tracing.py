"""Follow a kernel's statements and accesses through a step."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property

import pymbolic.primitives as p
from pytools import memoize_method

from loopwright.ir.linear import Expr, Linear, is_integer, names_in, substituted
from loopwright.ir.loops import Kind
from loopwright.ir.polyhedra import Region, is_quasi_affine
from loopwright.ir.statements import Access, Instruction, accesses, all_loops
from loopwright.ir.variables import shape_of
from loopwright.transforms.legality.events import Event, same_element, where
from loopwright.transforms.legality.timeline import LOCAL, Timeline, Touch

Moves = Mapping[str | tuple[str, str], Expr]
"""Replaced loops in terms of new ones. A key is a loop, or a statement's id and a loop where statements differ."""


class Trace:
    """Statements are known by id, and loops by name. `moves` gives replaced loops in terms of new ones."""

    def __init__(self, old: Timeline, new: Timeline, moves: Moves, is_foreign: bool) -> None:
        """A statement whose loops cannot be told may have been put in any order. If `is_foreign` it is left out."""
        self.old, self.new, self.is_foreign = old, new, is_foreign
        self.loops: dict[str, dict[str, Expr]] = {}
        """For each statement that can be followed, its replaced loops."""
        for id_ in old.places.keys() & new.places.keys():
            before, after = old.knl.id_to_insn[id_], new.knl.id_to_insn[id_]
            found = {i: value for i, value in self._replaced(before, after, moves).items() if is_quasi_affine(value)}
            if not is_foreign or before.within_inames <= after.within_inames | found.keys():
                self.loops[id_] = found

    def _replaced(self, before: Instruction, after: Instruction, moves: Moves) -> dict[str, Expr]:
        had, has = all_loops(before), all_loops(after)
        found = {
            iname: value
            for iname in sorted(had)
            if (value := moves.get((before.id, iname), moves.get(iname))) is not None
            and names_in(value) & self.new.domains.inames <= has
        }
        lost = set(had - has - found.keys())
        pairs = self._subscripts(before, after) if lost else []
        for index, twin in pairs * 2:
            unknown = index.names & lost
            if len(unknown) == 1 and (weight := index.weight(iname := min(unknown))):
                form = twin - Linear.of(substituted(index.without(iname).expr, found))
                if all(w % weight == 0 for _, w in (*form.terms, (None, form.constant))):
                    found[iname] = (form // weight).expr
                    lost.remove(iname)
        gained = set(after.within_inames - had - names_in(tuple(found.values())))
        lost &= before.within_inames
        for iname in sorted(lost):
            outer, inner = f"{iname}_outer", f"{iname}_inner"
            if {outer, inner} <= gained and (length := self.new.domains.length(inner)):
                found[iname] = (Linear.of(outer) * length + Linear.of(inner)).expr
                lost, gained = lost - {iname}, gained - {outer, inner}
        twins = _twins(lost, gained)
        known = {**found, **twins}
        if all(
            Linear.of(substituted(index.expr, known)) == twin for index, twin in pairs if index.names & twins.keys()
        ):
            found, lost = known, lost - twins.keys()
        for iname in sorted(lost):
            if self.old.domains.length(iname) == 1 and (ends := self.old.domains.interval(iname)):
                found[iname] = ends[0]
        return found

    def _subscripts(self, before: Instruction, after: Instruction) -> list[tuple[Linear, Linear]]:
        """Each affine subscript of a statement, with what it has become."""
        pairs: list[tuple[Linear, Linear]] = []
        for name, is_write in dict.fromkeys((a.name, a.is_write) for a in accesses(before) if a.index):
            ours, theirs = (
                [a for a in accesses(i) if (a.name, a.is_write) == (name, is_write)] for i in (before, after)
            )
            if len(ours) != len(theirs):
                continue
            shapes = [shape_of(line.knl, name) for line in (self.old, self.new)]
            for access, twin in zip(ours, theirs, strict=True):
                if len(access.index) == len(twin.index) and (len(access.index) == 1 or _alike(*shapes)):
                    pairs += zip(map(Linear.of, access.index), map(Linear.of, twin.index), strict=True)
        return [(index, twin) for index, twin in pairs if index.is_affine]

    @memoize_method
    def parts(self, id_: str, iname: str) -> frozenset[str]:
        """The loops that now stand for `iname` in a statement."""
        return names_in(self.loops[id_].get(iname, p.Variable(iname))) & self.new.domains.inames

    def is_repeated(self, id_: str) -> bool:
        """Whether a statement has gained a loop that stands for none of its old ones."""
        known = (self.parts(id_, iname) for iname in self.old.knl.id_to_insn[id_].within_inames)
        return not self.new.knl.id_to_insn[id_].within_inames <= frozenset().union(*known)

    @cached_property
    def stayed(self) -> dict[Touch, Touch]:
        """The accesses that their statements still make."""
        found: dict[Touch, Touch] = {}
        for name, touches in self.old.touches.items():
            after = _by_statement(self.new.touches.get(name, ()))
            for (id_, is_write), ours in _by_statement(t for t in touches if t.insn.id in self.loops).items():
                theirs = after[id_, is_write]
                if len(ours) == len(theirs):
                    found.update(zip(ours, theirs, strict=True))
                    continue
                for touch in ours:
                    if twin := next((t for t in theirs if self._is_same(id_, touch.access, t.access)), None):
                        found[touch] = twin
                        theirs.remove(twin)
        return found

    def _is_same(self, id_: str, access: Access, twin: Access) -> bool:
        moved = [Linear.of(substituted(index, self.loops[id_])) for index in access.index]
        return moved == list(map(Linear.of, twin.index)) and bool(access.summed) == bool(twin.summed)

    def heirs(self, touch: Touch) -> list[tuple[Touch, str | None]]:
        """What now makes an access: its own statement, or new ones that carry the value in the temporary named."""
        if touch in self.stayed:
            return [(self.stayed[touch], None)]
        if touch.insn.id not in self.loops:
            return []
        fresh = self.new.knl.temporary_variables.keys() - self.old.knl.temporary_variables.keys()
        used = fresh & self.new.knl.id_to_insn[touch.insn.id].dependency_names()
        return [
            (heir, min(shared))
            for heir in self.new.touches.get(touch.access.name, ())
            if heir.insn.id not in self.old.places and heir.access.is_write == touch.access.is_write
            if (shared := used & heir.insn.dependency_names())
        ]

    @memoize_method
    def follow(self, event: Event, heir: Touch, carrier: str | None) -> tuple[Event, Event, Region]:
        """The heir's event, that of the statement itself, and the ties between them and `event`."""
        replaced, insn = self.loops[event.insn.id], self.new.knl.id_to_insn[event.insn.id]
        kept = dict.fromkeys(event.access.inames - replaced.keys(), event.mark)
        mark, own = f"{event.mark}'", heir
        if carrier is not None:
            uses = self.new.touches[carrier]
            own = next(t for t in uses if t.insn.id == insn.id and t.access.is_write <= event.access.is_write)
            own = Touch(insn, Access(carrier, (), event.access.is_write, own.access.inames, own.access.summed))
        user = Event(self.new, own, mark, kept)
        ties = [
            p.Comparison(event[iname], "==", user.marked(value))
            for iname, value in replaced.items()
            if iname in event.access.inames
        ]
        if carrier is None:
            return user, user, user.region & where(*ties)
        # Any item of a group may have loaded what another reads.
        apart = self.new.of_kind(heir.access.inames, Kind.ITEM) if self.new.space(carrier) == LOCAL else []
        carried = Event(self.new, heir, mark, kept | dict.fromkeys(apart, f"{mark}'"))
        return carried, user, user.region & carried.region & where(*ties, same_element(event, carried))


def _by_statement(touches: Iterable[Touch]) -> defaultdict[tuple[str, bool], list[Touch]]:
    """The reads and the writes of each statement."""
    found = defaultdict(list)
    for touch in touches:
        found[touch.insn.id, touch.access.is_write].append(touch)
    return found


def _twins(lost: set[str], gained: set[str]) -> dict[str, Expr]:
    """Loops that seem only to have been renamed: the one that is left, or those that have taken a suffix."""
    if len(lost) == len(gained) == 1:
        return {min(lost): p.Variable(min(gained))}
    stems = {new: max((old for old in lost if new.startswith(f"{old}_")), key=len, default="") for new in gained}
    return {old: p.Variable(new) for new, old in stems.items() if old and list(stems.values()).count(old) == 1}


def _alike(shape: Sequence[Expr | None] | None, other: Sequence[Expr | None] | None) -> bool:
    """Whether an array has kept its axes. Fixing a size changes their lengths, but not their order."""
    if shape is None or other is None:
        return False
    return all(a == b or (is_integer(b) and not is_integer(a)) for a, b in zip(shape, other, strict=False))
