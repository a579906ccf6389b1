"""For how long the values in a temporary are needed."""

import loopy as lp
import pymbolic.primitives as p

from loopwright.ir.domains import Domains
from loopwright.ir.linear import Expr, is_integer, names_in
from loopwright.ir.loops import is_fresh, loop_order
from loopwright.ir.polyhedra import Region, is_quasi_affine
from loopwright.ir.tags import PerLane, Refilled
from loopwright.ir.variables import shape_of
from loopwright.transforms.legality.events import Event, compared, precedes, same_copy, where
from loopwright.transforms.legality.timeline import PRIVATE, Timeline, Touch


def lifetime(line: Timeline, name: str) -> frozenset[str]:
    """The loops in whose every iteration a variable starts afresh, so that no value passes between iterations."""
    if name not in line.knl.temporary_variables:
        return frozenset()
    around = line.around(name)
    if not around or is_fresh(line.knl, name):
        return around
    path = [iname for iname in line.places[line.touches[name][0].insn.id].path if iname in around]
    for tag in line.knl.temporary_variables[name].tags_of_type(Refilled):
        if tuple(path[: len(tag.loops)]) == tag.loops:
            return frozenset(tag.loops)
    rest = around.difference(path)
    for loops in (*(rest.union(path[:depth]) for depth in range(len(path), 0, -1)), rest):
        if loops and is_filled_within(line, name, loops, line.touches[name]):
            return loops
    return frozenset()


def with_lane_marks(unit: lp.TranslationUnit) -> lp.TranslationUnit:
    """Tell the generator which temporaries live for one iteration of a marked vector loop, and of all around them.

    Only the steps for ragged loops mark one, since older steps must go on giving the source that they gave.
    """
    knl = unit.default_entrypoint
    lanes = {name for name, iname in knl.inames.items() if PerLane() in iname.tags}
    inside = (insn for insn in knl.instructions if lanes & insn.within_inames)
    written = {name for insn in inside for name in insn.assignee_var_names()} & knl.temporary_variables.keys()
    if not written or knl.substitutions:
        return unit
    line = Timeline(knl, Domains(knl), loop_order(knl))
    own = [name for name in written if lanes & line.copies(name) and lifetime(line, name) == line.around(name)]
    marked = {name: knl.temporary_variables[name].tagged(PerLane()) for name in own}
    return unit.with_kernel(knl.copy(temporary_variables={**knl.temporary_variables, **marked}))


def is_filled_within(line: Timeline, name: str, loops: frozenset[str], touches: list[Touch]) -> bool:
    """Whether `touches` are sure to write each element that they read earlier in the same iteration of `loops`."""
    shape = shape_of(line.knl, name) or ()
    writes = [Event(line, touch, "w") for touch in touches if touch.access.is_write]
    for read in (Event(line, touch, "r") for touch in touches if not touch.access.is_write):
        element = [p.Variable(f"<axis {at}>") for at in range(len(shape))]
        known = [p.Comparison(at, "==", read.element[n,]) for n, at in enumerate(element) if (n,) in read.element]
        for at, length in zip(element, shape, strict=True):
            known += [p.Comparison(at, ">=", 0), *([p.Comparison(at, "<", length)] if is_integer(length) else [])]
        unserved = read.region & where(*known)
        for write in writes:
            steady = _steady(line, write, read, loops)
            if _comes_with(line, write, read, loops, steady) and all((n,) in write.element for n in range(len(shape))):
                same = [p.Comparison(at, "==", write.element[n,]) for n, at in enumerate(element)]
                ties = (*same, *compared(write, "==", read, sorted(loops | steady)), same_copy(write, read))
                served = write.region & where(*ties, precedes(write, read))
                unserved -= served.without([n for n in served.all_names if n.endswith("#w")])
        if not unserved.is_empty:
            return False
    return True


def _data_of(line: Timeline, event: Event) -> frozenset[str]:
    """The written variables that decide whether an access happens, and to which element."""
    bounds = line.domains.region(event.access.inames).names
    return (bounds | names_in((*event.access.guards, *line.index(event.touch)))) & line.written


def _steady(line: Timeline, write: Event, read: Event, loops: frozenset[str]) -> frozenset[str]:
    """Those of a write's `_data_of` that are still the same at a read in the same iteration of `loops`."""

    def is_steady(name: str) -> bool:
        writers = [touch.insn for touch in line.touches.get(name, ()) if touch.access.is_write]
        start = min(write.place.position, read.place.position)
        return line.space(name) == PRIVATE and all(
            insn.within_inames <= loops and line.places[insn.id].position < start for insn in writers
        )

    return frozenset(filter(is_steady, _data_of(line, write)))


def _comes_with(line: Timeline, write: Event, read: Event, loops: frozenset[str], steady: frozenset[str]) -> bool:
    """Whether a write happens throughout its region, and where its subscript says, if the read happens at all."""
    if write.is_certain:
        return True
    indices = line.domains.inames | line.sizes

    def is_met(guard: Expr) -> bool:
        is_known = names_in(guard) <= indices and Region.where(guard) is not None
        return is_known or (guard in read.access.guards and names_in(guard) & line.domains.inames <= loops)

    is_exact = write.access.is_exact and all(map(is_quasi_affine, line.index(write.touch)))
    return is_exact and _data_of(line, write) <= steady and all(map(is_met, write.access.guards))
