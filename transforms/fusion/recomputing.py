"""Compute the elements of a temporary array wherever they are read, which is what `inline` does to an array."""

from __future__ import annotations

from typing import TYPE_CHECKING

import loopy as lp
import numpy as np
import pymbolic.primitives as p
from loopy.symbolic import TypeCast

from loopwright.common.errors import IllegalStep
from loopwright.ir.linear import Expr, Linear, in_bounds, names_in, rewritten, substituted
from loopwright.ir.polyhedra import Region, is_quasi_affine
from loopwright.ir.statements import Instruction, all_loops, array_name, index_of
from loopwright.ir.variables import known_shape
from loopwright.transforms.fusion.stages import Level, is_replaceable
from loopwright.transforms.legality.events import Event, compared, where
from loopwright.transforms.legality.timeline import GLOBAL, Timeline, Touch
from loopwright.transforms.moved_values import anchored, converted, settled, with_accumulators_of

if TYPE_CHECKING:
    from loopwright.transforms.schedule import Schedule


def recomputed(s: Schedule, name: str) -> lp.LoopKernel:
    """The kernel without the array `name`.

    for i: t[i] = f(x[i])
    for j: y[j] = t[j-1] + t[j+1]    ->    for j: y[j] = f(x[j-1]) + f(x[j+1])
    """
    s, types = settled(s)
    knl, line = s._flat, Timeline(s._flat, s._domains, s._order)
    definition = definition_of(line, name)
    value, loops = definition.expression, _loops_of_axes(line, definition)
    if types:
        value = converted(anchored(types, value, dtype := types(definition.assignee)), dtype)

    def position(index: Expr) -> Linear:
        is_plain = is_quasi_affine(index) and names_in(index) <= knl.all_inames() | line.sizes
        return Linear.of(index if is_plain else TypeCast(np.int64, rewritten(index, change)))

    def tidied(expr: Expr) -> Expr | None:
        """So that the subscripts which are equal look alike."""
        if isinstance(expr, p.Subscript) and names_in(expr.index) <= knl.all_inames() | line.sizes:
            return p.Subscript(expr.aggregate, tuple((Linear.of(part) + 0).expr for part in expr.index_tuple))
        return None

    def change(expr: Expr) -> Expr | None:
        if not isinstance(expr, p.Subscript) or array_name(expr) != name:
            return None
        axes = zip(loops, index_of(definition.assignee), expr.index_tuple, strict=True)
        values = {iname: (position(index) - Linear.of(own).without(iname)).expr for iname, own, index in axes}
        return rewritten(substituted(value, values), tidied)

    readers = {touch.insn.id for touch in line.touches[name]} - {definition.id}
    later = list(line.places)[max(line.places[touch.insn.id].position for touch in line.touches[name]) + 1 :]

    def edited(insn: Instruction) -> Instruction:
        if name in insn.read_dependency_names():
            insn = insn.with_transformed_expressions(lambda expr: rewritten(expr, change))
        waits = insn.depends_on | definition.depends_on if definition.id in insn.depends_on else insn.depends_on
        if insn.id in later and names_in(definition.expression).intersection(insn.assignee_var_names()):
            waits |= readers
        exempt = frozenset(pair for pair in insn.no_sync_with if pair[0] != definition.id)
        return insn.copy(depends_on=waits - {definition.id}, depends_on_is_final=True, no_sync_with=exempt)

    insns = [edited(insn) for insn in knl.instructions if insn.id != definition.id]
    temporaries = {key: each for key, each in knl.temporary_variables.items() if key != name}
    idle = set(loops) - all_loops(*insns) - knl.all_params()
    knl = knl.copy(instructions=insns, temporary_variables=temporaries)
    knl = lp.remove_unused_inames(knl, {iname for iname in idle if line.domains.coupled([iname]) <= idle})
    knl = knl.copy(loop_priority=frozenset(tuple(i for i in chain if i not in idle) for chain in knl.loop_priority))
    return with_accumulators_of(types, knl) if types else knl


def definition_of(line: Timeline, name: str) -> lp.Assignment:
    """The statement that fills an array. Raises `IllegalStep` unless its value can stand for every read."""
    touches = line.touches.get(name, [])
    writes, reads = ([touch for touch in touches if touch.access.is_write is side] for side in (True, False))
    definition = writes[0].insn if len(writes) == 1 and is_replaceable(line, name) else None
    if not isinstance(definition, lp.Assignment) or not isinstance(definition.assignee, p.Subscript):
        raise IllegalStep(f"{name} must be filled by one plain statement, and be read by its elements")
    if definition.reduction_inames():
        raise IllegalStep(f"{name} holds the results of a reduction. Use fuse_nests.")
    if tagged := sorted(i for i in all_loops(*(touch.insn for touch in touches)) if not line.kinds[i].is_ordered):
        raise IllegalStep(f"loop {tagged[0]} is tagged already. Inline {name} first, and then tag the loops.")
    outer = sorted(definition.within_inames.difference(_loops_of_axes(line, definition)), key=line.order.index)
    level = Level(line, outer)
    (first,), readers = level.holding([definition.id]), level.holding(read.insn.id for read in reads)
    for read in reads:
        is_later = any(read.insn.id in stage.ids for stage in level.stages[level.stages.index(first) + 1 :])
        if not is_later or not _is_served(line, writes[0], read, outer):
            raise IllegalStep(f"statement {read.insn.id} may read an element of {name} that no earlier nest has set")
    for stage in level.stages[level.stages.index(first) : level.stages.index((readers or [first])[-1]) + 1]:
        for source in sorted(names_in(definition.expression) & stage.written):
            if stage is not first or not _is_finished(line, definition, source):
                raise IllegalStep(f"{source} may change between where {name} is set and where it is used")
    launches = {line.places[touch.insn.id].launch for touch in touches}
    for source in sorted(names_in(definition.expression) & line.written) if len(launches) > 1 else ():
        if line.space(source) != GLOBAL:
            raise IllegalStep(f"{name} is read in another launch, which {source} does not last until")
    return definition


def _loops_of_axes(line: Timeline, definition: lp.Assignment) -> list[str]:
    loops = []
    for form in map(Linear.of, index_of(definition.assignee)):
        own = [iname for iname in form.names - line.sizes if form.is_affine and form.weight(iname) == 1]
        if len(form.names - line.sizes) != 1 or not own or own[0] in loops or own[0] not in definition.within_inames:
            raise IllegalStep(f"each subscript of {definition.assignee} must be a loop of its own, plus a constant")
        loops += own
    return loops


def _is_finished(line: Timeline, definition: lp.Assignment, source: str) -> bool:
    """Whether an array that the definition's own nest writes has its final values where the definition reads it."""
    touches = [touch for touch in line.touches[source] if touch.insn.within_inames & definition.within_inames]
    own = [touch for touch in touches if touch.insn.id == definition.id]
    return all(
        line.rank(write) < line.rank(read) and line.pinned(write, read) >= set(_loops_of_axes(line, definition))
        for write in touches
        if write.access.is_write
        for read in own
    )


def _is_served(line: Timeline, write: Touch, read: Touch, outer: list[str]) -> bool:
    """Elsewhere the value would be computed from elements that may not exist."""
    x, y = Event(line, write, "w"), Event(line, read, "r")
    shape = known_shape(line.knl.temporary_variables[write.access.name]) or ()
    element = [p.Variable(f"<axis {at}>") for at in range(len(shape))]

    def at(event: Event) -> list[Expr]:
        return [p.Comparison(e, "==", event.element[n,]) for n, e in enumerate(element) if (n,) in event.element]

    inside = filter(None, map(Region.where, in_bounds(element, shape)))
    served = x.region & where(*at(x), *compared(x, "==", y, outer))
    served = served.without([name for name in served.all_names if name.endswith("#w")])
    return x.is_certain and Region.all_of([y.region, where(*at(y)), *inside]) <= served
