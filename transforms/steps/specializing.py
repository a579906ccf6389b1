"""The step that gives some nests a second form, for one value of a size."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import TYPE_CHECKING

import loopy as lp
import pymbolic.primitives as p

from loopwright.common.errors import IllegalStep, StepError, unknown
from loopwright.ir.domains import Domains
from loopwright.ir.interface import size_names
from loopwright.ir.linear import Expr, Linear, is_integer, names_in, rewritten, substituted
from loopwright.ir.polyhedra import Domain, Region, domain_inames
from loopwright.ir.statements import Instruction, all_loops, array_name
from loopwright.ir.tags import Skipping, Staged
from loopwright.ir.variables import known_shape
from loopwright.transforms.fusion.selection import statements_named
from loopwright.transforms.fusion.stages import Level
from loopwright.transforms.kernel import Names, count_of, pinned
from loopwright.transforms.legality.timeline import Timeline
from loopwright.transforms.moved_values import settled
from loopwright.transforms.steps.domains import check_still_run, decouple, has_empty_domain
from loopwright.transforms.twins import in_loops, with_twins

if TYPE_CHECKING:
    from loopwright.transforms.schedule import Schedule


def specialize(s: Schedule, statements: Names | None = None, /, **sizes: int) -> lp.LoopKernel:
    """Give nests a copy in which some sizes are constants, and which runs in their place at those values.

        for i in 0..p-1: f(i)    ->    if p == 4: for i_fixed in 0..3: f(i_fixed)
                                       if p != 4: for i in 0..p-1: f(i)

    The copy's loops, statements and temporaries end in `_fixed`. By default all statements are copied.
    """
    if not sizes:
        raise StepError("give a size and its value, as in p=4")
    for size, value in sizes.items():
        if size not in size_names(s._flat):
            raise StepError(unknown("size", size, size_names(s._flat)))
        count_of(size, value, least=0)
    s, _ = settled(s)
    s = s._with(decouple(s)) if (has_empty := has_empty_domain(s._flat, sizes)) else s
    knl, line = s._flat, Timeline(s._flat, s._domains, s._order)
    level, insns = _span(line, statements, sizes)
    ids, new_name = frozenset(insn.id for insn in insns), knl.get_var_name_generator()
    stages = set(level.holding(ids))
    written = sorted({name for insn in insns for name in insn.assignee_var_names()})
    names = {
        name: new_name(f"{name}_fixed") for name in written if level.users(name) and {*level.users(name)} <= stages
    }
    copies = {name: _fixed_temporary(level, name, new, sizes) for name, new in names.items()}
    knl = knl.copy(temporary_variables={**knl.temporary_variables, **{t.name: t for t, _ in copies.values()}})
    knl, twins = with_twins(knl, all_loops(*insns).difference(level.outer), "fixed", kept=level.outer)
    new_ids = {insn.id: knl.get_instruction_id_generator()(f"{insn.id}_fixed") for insn in insns}
    tests = [p.Comparison(p.Variable(size), "==", value) for size, value in sizes.items()]
    otherwise = p.LogicalOr(tuple(p.Comparison(test.left, "!=", test.right) for test in tests))

    def in_subscripts(expr: Expr) -> Expr | None:
        if not isinstance(expr, p.Subscript):
            return None
        first = copies[name][1] if (name := array_name(expr)) in copies else 0
        return p.Subscript(expr.aggregate, tuple(map(with_values, expr.index_tuple[first:])))

    def with_values(index: Expr) -> Expr:
        """Beside data a size lends its width to the arithmetic, which a plain number would not."""
        is_plain = names_in(index) <= line.domains.inames | line.sizes
        return substituted(index, sizes) if is_plain else rewritten(index, in_subscripts)

    def copied(insn: Instruction) -> Instruction:
        insn = in_loops(insn.with_transformed_expressions(lambda expr: rewritten(expr, in_subscripts)), twins | names)
        waits = frozenset(new_ids.get(id_, id_) for id_ in knl.recursive_insn_dep_map()[insn.id] & line.places.keys())
        own = tests if insn.within_inames == set(level.outer) else ()  # The others have it from their loops.
        return insn.copy(id=new_ids[insn.id], depends_on=waits, predicates=insn.predicates.union(own))

    def kept(insn: Instruction) -> Instruction:
        if insn.id not in ids:
            return insn
        return insn.copy(depends_on=insn.depends_on.union(new_ids.values()), predicates=insn.predicates | {otherwise})

    def fixed(domain: Domain) -> Domain:
        loops = domain_inames(domain)
        region = Region.of_domain(domain).at(sizes) & Region.exactly(p.LogicalAnd(tuple(tests)))
        return region.to_domain(loops) if {*loops} & {*twins.values()} else domain

    ordered = [*map(knl.id_to_insn.__getitem__, line.places), *(i for i in knl.instructions if i.id not in line.places)]
    at = line.places[insns[0].id].position
    knl = knl.copy(
        domains=list(map(fixed, knl.domains)),
        instructions=[*ordered[:at], *map(copied, insns), *map(kept, ordered[at:])],
    )
    if has_empty:
        check_still_run(insns, line.domains, sizes, Domains(knl), twins)
    return pinned(knl.tagged(Skipping()), [name for iname in s._order for name in (iname, twins.get(iname)) if name])


def _span(line: Timeline, statements: Names | None, sizes: Mapping[str, int]) -> tuple[Level, list[Instruction]]:
    """The nests from the first to the last that is named, inside the shared loops that the sizes do not bound."""
    placed = [line.knl.id_to_insn[id_] for id_ in line.places]
    named = placed if statements is None else statements_named(line.knl, statements, placed)
    if not named:
        raise StepError("name the statements whose nests are to be copied")
    common = (iname for iname in line.order if all(iname in insn.within_inames for insn in named))
    level = Level(line, [*itertools.takewhile(lambda i: line.domains.region([i]).names.isdisjoint(sizes), common)])
    ids = named + [insn for stage in level.holding(insn.id for insn in named) for insn in stage.insns]
    positions = [line.places[insn.id].position for insn in ids]
    insns = placed[min(positions) : max(positions) + 1]
    if tagged := sorted(iname for iname in all_loops(*insns) if not line.kinds[iname].is_ordered):
        raise IllegalStep(f"loop {tagged[0]} is tagged already. Specialize first, and then tag the loops.")
    if odd := [insn.id for insn in insns if not isinstance(insn, lp.MultiAssignmentBase)]:
        raise IllegalStep(f"statement {odd[0]} is a barrier or inline C, which cannot be copied")
    if computed := sorted(line.domains.region(all_loops(*insns).difference(level.outer)).names & line.written):
        raise IllegalStep(f"a loop is bounded by {computed[0]}, which the kernel computes, and cannot be copied")
    return level, insns


def _fixed_temporary(level: Level, name: str, new: str, sizes: Mapping[str, int]) -> tuple[lp.TemporaryVariable, int]:
    """The copy's own, and how many leading axes it has lost. Tiles in global memory can now be private."""
    old = level.line.knl.temporary_variables[name]
    shape = tuple(Linear.of(substituted(length, sizes)).expr for length in known_shape(old) or ())
    firsts = {touch.access.index[:1] for touch in level.line.touches[name]}
    is_ring = Staged() in old.tags and len(firsts) == 1 < len(shape) and names_in(*firsts) <= set(level.outer)
    if is_ring and all(map(is_integer, shape)):
        return lp.TemporaryVariable(new, old.dtype, shape[1:], tags=old.tags), 1
    return lp.TemporaryVariable(new, old.dtype, shape, level.line.space(name), tags=old.tags), 0
