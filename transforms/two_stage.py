"""Turn a reduction whose loop is on work-groups into two launches.

A Schedule keeps such a reduction whole, so that later steps shape both launches at once, and comes here when it is
asked for its kernel or its code.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass

import loopy as lp
import numpy as np
import pymbolic.primitives as p
from loopy.library.reduction import ReductionOperation
from loopy.symbolic import Reduction

from loopwright.common.errors import IllegalStep, InputError
from loopwright.ir.domains import Domains, limit, sides
from loopwright.ir.linear import Arithmetic, Expr, Linear, arithmetic, names_in, rewritten
from loopwright.ir.loops import Kind, axis_of, kind_of, loop_order
from loopwright.ir.polyhedra import Region
from loopwright.ir.prepare import with_working_types
from loopwright.ir.statements import Instruction, accesses, all_loops, assignment, global_barriers, subexpressions
from loopwright.transforms.kernel import (
    barrier_after,
    has_narrow_values,
    pinned,
    retagged,
    summed_loops,
    with_partial_results,
)
from loopwright.transforms.moved_values import with_whole_terms
from loopwright.transforms.twins import in_loops, with_twins

MAX_SERIAL_PARTS = 32
"""More partial results than this are combined by the items of a group, if the first launch reduced across items."""


def loops_across_groups(knl: lp.LoopKernel) -> frozenset[str]:
    return frozenset(iname for iname in summed_loops(knl) if kind_of(knl, iname) is Kind.GROUP)


def in_two_stages(unit: lp.TranslationUnit) -> lp.TranslationUnit:
    """`unit` is flat: it has no calls or substitution rules."""
    knl = original = with_whole_terms(unit).default_entrypoint
    while loops_across_groups(knl):
        knl = _Stages(knl).kernel()
    unit = unit.with_kernel(pinned(knl))
    if not has_narrow_values(original):
        return unit
    try:
        return with_working_types(unit, knl.temporary_variables.keys() - original.temporary_variables.keys())
    except InputError:  # The types are yet to be given, and a Schedule comes here again once they are.
        return unit


def _loops_in(expr: Expr) -> frozenset[str]:
    return frozenset(iname for part in subexpressions(expr) if isinstance(part, Reduction) for iname in part.inames)


def _within_one_group(expr: Expr, operation: ReductionOperation, across: frozenset[str]) -> Expr:
    """What one group contributes to a reduction: the same expression, less the loops `across`."""
    if not _loops_in(expr) & across:
        return expr
    if isinstance(expr, Reduction) and expr.operation == operation and not expr.is_tuple_typed:
        body, rest = _within_one_group(expr.expr, operation, across), tuple(i for i in expr.inames if i not in across)
        return Reduction(operation, rest, body, expr.allow_simultaneous) if rest else body
    factors = expr.children if isinstance(expr, p.Product) and str(operation) == "sum" else ()
    if sum(bool(_loops_in(factor) & across) for factor in factors) == 1:
        return p.Product(arithmetic(*(_within_one_group(factor, operation, across) for factor in factors)))
    raise IllegalStep(
        f"the reduction over {min(_loops_in(expr) & across)} has several results or lies inside another, "
        "so the groups' parts cannot be combined"
    )


def _replaced(expr: Expr, guards: tuple[Expr, ...], change: Callable[[Reduction, tuple[Expr, ...]], Expr]) -> Expr:
    """Change each outermost reduction, given the conditions under which it is computed."""

    def visit(part: Expr) -> Expr | None:
        if isinstance(part, p.If) and _loops_in((part.then, part.else_)):
            if _loops_in(part.condition):
                raise IllegalStep("one reduction decides whether another is computed. Give each its own statement.")
            then = _replaced(part.then, (*guards, part.condition), change)
            return p.If(part.condition, then, _replaced(part.else_, (*guards, p.LogicalNot(part.condition)), change))
        return change(part, guards) if isinstance(part, Reduction) else None

    return rewritten(expr, visit)


@dataclass(frozen=True)
class _Part:
    """A statement of the first launch, which stores one group's partial result."""

    insn: Instruction
    temporary: lp.TemporaryVariable
    loops: tuple[str, ...]
    item_loop: str | None


class _Stages:
    """Cuts the earliest reductions across groups, with the statements around them, at a new global barrier."""

    def __init__(self, knl: lp.LoopKernel) -> None:
        self.knl, self.domains, self.across = knl, Domains(knl), loops_across_groups(knl)
        self.needs = needs = knl.recursive_insn_dep_map()
        self.new_name, self.new_id = knl.get_var_name_generator(), knl.get_instruction_id_generator()
        reducers = [insn for insn in knl.instructions if insn.reduction_inames() & self.across]
        first = min(reducers, key=lambda insn: len(needs[insn.id]))
        barriers = global_barriers(knl)
        past = {barrier.id for barrier in barriers if barrier.id in needs[first.id]}
        ahead = {barrier.id for barrier in barriers} - past
        hosts = frozenset(i for barrier in barriers for i in barrier.within_inames if not kind_of(knl, i).is_hardware)
        self.on_host = first.within_inames & hosts
        # Another loop of the host stays whole, with all its statements.
        apart = {insn.id for insn in knl.instructions if insn.within_inames & hosts - self.on_host}
        past |= apart & needs[first.id]
        ahead |= apart - past
        self.earlier = past.union(*(needs[id_] for id_ in past))
        later = (ahead | {insn.id for insn in knl.instructions if ahead & needs[insn.id]}) - self.earlier
        self.phase = [insn for insn in knl.instructions if insn.id not in self.earlier | later]
        ids = {insn.id for insn in reducers}
        self.reducers = [
            insn
            for insn in self.phase
            if insn is first or (insn.id in ids and not ids & self._sources([insn]) & needs[insn.id])
        ]

    def _sources(self, insns: Iterable[Instruction], among: Collection[str] | None = None) -> set[str]:
        """The statements of this launch whose results `insns` use, directly or not."""
        found: set[str] = set()
        pending = list(insns)
        while pending:
            insn = pending.pop()
            reads = insn.read_dependency_names() | self.domains.region(all_loops(insn)).names
            for other in self.phase:
                is_new = other.id not in found and (among is None or other.id in among)
                if is_new and not reads.isdisjoint(other.assignee_var_names()):
                    found.add(other.id)
                    pending.append(other)
        return found

    def _axis(self, iname: str) -> tuple[Arithmetic, Arithmetic]:
        """The first value of a loop, and a length that covers it."""
        if ends := self.domains.interval(iname):
            return ends[0], max(ends[1] - ends[0] + 1, 1)
        region = self.domains.region([iname]) & self.domains.assumptions
        if computed := sorted(region.names & self.knl.temporary_variables.keys()):
            raise IllegalStep(f"the bounds of loop {iname} are computed ({computed[0]}), so its parts cannot be stored")
        lower, upper = sides(region, iname)
        least = region.bounds(iname)[0]
        start = limit(lower[:1], iname) if least is None else least
        length = Linear.of(limit(upper[-1:], iname)) - start
        facts = [p.Comparison(p.Variable(name), ">=", 0) for name in sorted(length.names)]
        lengths = Region.where(p.LogicalAnd((*facts, p.Comparison(p.Variable(iname), "==", length.expr))))
        shortest = lengths.bounds(iname)[0] if lengths else None
        return start, p.Max((length.expr, 0)) if shortest is None else (length - min(shortest, 0)).expr

    def _layout(self, insn: Instruction) -> list[str]:
        """The statement's loops, slowest first, so that lanes and then items touch adjacent partial results."""
        knl, order = self.knl, loop_order(self.knl)
        indices = [a.index for other in (insn, *self.phase) for a in accesses(other) if a.is_write and a.index]

        def speed(iname: str) -> tuple[int, int, int]:
            kind = kind_of(knl, iname)
            if kind is Kind.ITEM:
                return 1, -axis_of(knl, iname), 0
            axes = (at - len(index) for index in indices for at, i in enumerate(index) if iname in names_in(i))
            return 2 * (kind is Kind.LANES), next(axes, 0), order.index(iname) if iname in order else -1

        return sorted(sorted(insn.within_inames - self.on_host), key=speed)

    def _cut(self, insn: Instruction, parts: list[_Part]) -> Instruction:
        """The statement with its reductions reading partial results, which `parts` are to store."""

        def change(reduction: Reduction, guards: tuple[Expr, ...]) -> Expr:
            inner = _loops_in(reduction)
            if not (loops := tuple(sorted(inner & self.across))):
                return reduction
            axes = {iname: self._axis(iname) for iname in (*loops, *self._layout(insn))}
            name = self.new_name(f"{insn.assignee_var_names()[0]}_parts")
            element = p.Subscript(p.Variable(name), tuple((Linear.of(i) - axis[0]).expr for i, axis in axes.items()))
            value = _within_one_group(reduction, reduction.operation, self.across)
            store = assignment(element, value, insn.predicates.union(guards), self.new_id(name))
            inames, needs = insn.within_inames.union(loops), frozenset(self.needs[insn.id])
            store = store.copy(within_inames=inames, depends_on=needs, depends_on_is_final=True)
            shape = tuple(length for _, length in axes.values())
            temporary = lp.TemporaryVariable(name, shape=shape, address_space=lp.AddressSpace.GLOBAL)
            item_loop = min((iname for iname in inner if kind_of(self.knl, iname) is Kind.ITEM), default=None)
            parts.append(_Part(store, temporary, loops, item_loop))
            return Reduction(reduction.operation, loops, element, True)

        return insn.copy(expression=_replaced(insn.expression, (), change))

    def _helpers(self, parts: Sequence[_Part]) -> set[str]:
        """The statements that the first launch needs. They may fill only private and local temporaries."""
        awaited = frozenset().union(*(part.insn.depends_on for part in parts))
        hints = [insn for insn in self.phase if insn.id in awaited and isinstance(insn, lp.CInstruction)]
        hints = [insn for insn in hints if not insn.assignees]
        helpers = self._sources([*hints, *(part.insn for part in parts)]).union(insn.id for insn in hints)
        loops = frozenset(iname for part in parts for iname in part.loops)
        for insn in self.phase:
            if insn.id not in helpers and insn.within_inames & loops:
                raise IllegalStep(f"statement {insn.id} is inside the loop of the reduction, and is no part of it")
            is_late = any(r.id in self.needs[insn.id] and insn.id in self._sources([r]) for r in self.reducers)
            for name in insn.assignee_var_names() if insn.id in helpers else ():
                is_global = self.knl.get_var_descriptor(name).address_space == lp.AddressSpace.GLOBAL
                if is_global or is_late or insn.reduction_inames() & self.across:
                    raise IllegalStep(
                        f"the reduction over {min(loops)} reads {name}, which statement {insn.id} writes in the same "
                        "launch. Work-groups cannot wait for each other."
                    )
        return helpers

    def kernel(self) -> lp.LoopKernel:
        parts: list[_Part] = []
        cut = {insn.id: self._cut(insn, parts) for insn in self.reducers}
        helpers = self._helpers(parts)
        loops = frozenset(iname for part in parts for iname in part.loops)
        second = [cut.get(insn.id, insn) for insn in self.phase if insn.id not in helpers]
        # Private values do not outlive a launch, so the second computes its own.
        again = [insn for insn in self.phase if insn.id in self._sources(second, helpers)]
        if inside := [insn.id for insn in again if insn.within_inames & loops]:
            raise IllegalStep(f"statement {inside[0]} is inside the loop of the reduction, but is used after it")
        copies = {name: self.new_name(f"{name}_again") for insn in again for name in insn.assignee_var_names()}
        ids = {insn.id: insn.id for insn in second} | {insn.id: self.new_id(f"{insn.id}_again") for insn in again}

        shared = loops.intersection(*(part.loops for part in parts))
        first = [
            insn.copy(depends_on=frozenset(self.needs[insn.id]), within_inames=insn.within_inames | shared)
            for insn in self.phase
            if insn.id in helpers
        ] + [part.insn for part in parts]
        first = [insn.copy(depends_on=insn.depends_on & (helpers | self.earlier)) for insn in first]
        barrier = barrier_after(self.new_id("combine"), (insn.id for insn in first), self.on_host)
        temporaries = dict(self.knl.temporary_variables) | {part.temporary.name: part.temporary for part in parts}
        temporaries |= {new: temporaries[old].copy(name=new) for old, new in copies.items()}
        knl = self.knl.copy(temporary_variables=temporaries)
        knl, twins = with_twins(knl, all_loops(*again, *second), "final", kept=self.on_host, also=copies)
        last = [
            in_loops(insn, twins | copies).copy(
                id=ids[insn.id],
                depends_on=frozenset(ids[id_] for id_ in self.needs[insn.id] if id_ in ids) | {barrier.id},
                depends_on_is_final=True,
            )
            for insn in again + second
        ]
        phase = {insn.id for insn in self.phase}
        before = [insn for insn in knl.instructions if insn.id in self.earlier]
        after = [insn for insn in knl.instructions if insn.id not in self.earlier | phase]
        after = [insn.copy(depends_on=insn.depends_on | set(ids.values())) for insn in after]
        knl = knl.copy(instructions=[*before, *first, barrier, *last, *after])
        for iname in loops:
            knl = retagged(knl, twins[iname])
        return self._spread(knl, parts[0], twins, {insn.id for insn in last})

    def _spread(self, knl: lp.LoopKernel, part: _Part, twins: dict[str, str], ids: set[str]) -> lp.LoopKernel:
        """Let the items share a long final sum, and close the gaps among the second launch's hardware axes."""
        longest = max(part.loops, key=lambda iname: self.domains.length(iname) or np.inf)
        items = part.item_loop and self.domains.length(part.item_loop)
        if part.item_loop and items and (self.domains.length(longest) or np.inf) > MAX_SERIAL_PARTS:
            item = knl.get_var_name_generator()(f"{twins[longest]}_item")
            knl = lp.split_iname(knl, twins[longest], items, inner_iname=item)
            knl = retagged(with_partial_results(knl, [item]), item, f"l.{axis_of(knl, part.item_loop)}")
        used = all_loops(*(knl.id_to_insn[id_] for id_ in ids))
        for kind in (Kind.GROUP, Kind.ITEM):
            axes = {iname: axis_of(knl, iname) for iname in used if kind_of(knl, iname) is kind}
            for iname, axis in axes.items():
                knl = retagged(knl, iname, f"{kind.value}.{sorted(set(axes.values())).index(axis)}")
        return knl
