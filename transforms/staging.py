"""What the steps that copy data into a temporary have in common: where the copy goes, and how it is added."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import loopy as lp
import pymbolic.primitives as p
from loopy.symbolic import Reduction

from loopwright.common.errors import IllegalStep
from loopwright.ir.linear import Expr, Interval, Linear, names_in, rewritten
from loopwright.ir.loops import Kind, kind_of, loop_order, members
from loopwright.ir.statements import Instruction, all_loops, subexpressions
from loopwright.ir.tags import Staged
from loopwright.transforms.kernel import pinned, retagged, summed_loops

if TYPE_CHECKING:
    from loopwright.transforms.schedule import Schedule


Use = tuple[Instruction, frozenset[str]]
"""An instruction that uses some data, and the loops around that use."""


def read_by(insn: Instruction) -> tuple[Expr, ...]:
    """The expressions that an instruction evaluates: its value, its conditions, and the subscripts of its targets."""
    if not hasattr(insn, "expression"):
        raise IllegalStep(f"statement {insn.id} is inline C, whose reads cannot be redirected")
    return insn.expression, *insn.predicates, *(target.index for target in insn.assignees if hasattr(target, "index"))


def constant_bounds(s: Schedule, inames: Iterable[str]) -> dict[str, Interval]:
    bounds = {}
    for iname in inames:
        ends = s._domains.interval(iname)
        if ends is None:
            raise IllegalStep(
                f"a temporary needs a constant size, and loop {iname} has none. Split it, or fix its size."
            )
        bounds[iname] = ends[0], max(ends)
    return bounds


def table_of(name: str, bounds: Mapping[str, Interval]) -> tuple[p.Variable | p.Subscript, tuple[int, ...]]:
    """For a temporary with an axis for each of some loops: the element of the current iteration, and the shape."""
    index = tuple((Linear.of(iname) - first).expr for iname, (first, _) in bounds.items())
    element = p.Subscript(p.Variable(name), index) if index else p.Variable(name)
    return element, tuple(last - first + 1 for first, last in bounds.values())


@dataclass(frozen=True)
class Site:
    """Where a copy is made."""

    inames: frozenset[str]
    depends_on: frozenset[str]
    jam: frozenset[str]
    """Swept loops that have to move inside `inames`."""


def bounds_in(s: Schedule, source: Expr) -> frozenset[str]:
    """The sizes and variables that bound its reductions."""
    summed = [iname for part in subexpressions(source) if isinstance(part, Reduction) for iname in part.inames]
    return s._domains.region(summed).names - s._domains.inames


def site_of(s: Schedule, uses: Sequence[Use], source: Expr, sweep: Collection[str], *, shared: bool) -> Site:
    """The outermost place for a copy of `source` that serves `uses`.

    Data that the kernel itself writes is copied as late as possible instead: just outside the swept loops.
    """
    knl, order = s._flat, s._order
    around = frozenset.intersection(*(inames for _, inames in uses)) - set(sweep)
    written = (names_in(source) | bounds_in(s, source)) & knl.get_written_variables()
    writers = {id_ for name in written for id_ in knl.writer_map()[name]}
    needed = set(names_in(source) & knl.all_inames()) - set(sweep)
    if strays := sorted(needed - around):
        raise IllegalStep(f"the copy depends on loop {strays[0]}, which does not hold all its uses. Sweep it too.")
    needed |= {i for i in around if kind_of(knl, i) is Kind.GROUP or (kind_of(knl, i) is Kind.ITEM and not shared)}
    barriers = [insn for insn in knl.instructions if isinstance(insn, lp.BarrierInstruction)]
    # A temporary does not outlive its launch.
    needed |= {i for insn in barriers if insn.synchronization_kind == "global" for i in insn.within_inames & around}
    if written:
        first = min((order.index(iname) for iname in sweep if iname in order), default=len(order))
        changing = frozenset().union(*(knl.id_to_insn[id_].within_inames for id_ in writers))
        needed |= around.intersection(order[:first], changing)
    last = max(
        (order.index(i) for i in needed if i in order and kind_of(knl, i) not in (Kind.TILE, Kind.LANES)), default=0
    )
    needed |= {iname for iname in order[:last] if iname in around and kind_of(knl, iname).is_ordered}

    inside = members(knl)
    jam = {
        iname
        for iname in sweep
        for other in needed
        if kind_of(knl, iname).is_ordered and kind_of(knl, other).is_ordered and inside[other] < inside[iname]
    }
    if summed := sorted(jam & summed_loops(knl)):
        raise IllegalStep(f"the copy is made inside the reduction over {summed[0]}, and so cannot sweep that loop")
    if endless := sorted(iname for iname in jam if s._domains.length(iname) is None):
        raise IllegalStep(
            f"loop {endless[0]} has to move inside the copy, and needs a constant length. Split it first."
        )
    needs = knl.recursive_insn_dep_map()
    earlier = frozenset.intersection(*(frozenset(needs[insn.id]) for insn, _ in uses))
    return Site(frozenset(needed), earlier & (writers | {insn.id for insn in barriers}), frozenset(jam))


def with_copy(
    knl: lp.LoopKernel,
    site: Site,
    temporary: lp.TemporaryVariable,
    copy: lp.Assignment,
    loops: Sequence[str],
    uses: Sequence[Use],
    replacements: Mapping[Expr, Expr],
) -> lp.LoopKernel:
    """Add the instruction `copy`, inside its own `loops` in that order, and make `uses` read the temporary."""
    id_, users = knl.get_instruction_id_generator()(temporary.name), {insn.id for insn, _ in uses}
    inames = site.inames.union(loops)
    waits = site.depends_on
    for bound in sorted(copy.read_dependency_names() & knl.all_params()):
        writers = knl.writer_map().get(bound, frozenset())
        if strays := sorted(all_loops(*map(knl.id_to_insn.__getitem__, writers)) - site.inames):
            raise IllegalStep(f"the copy needs {bound}, which bounds a loop and is computed inside loop {strays[0]}")
        waits |= writers
    copy = copy.copy(id=id_, within_inames=inames, depends_on=waits, depends_on_is_final=True)

    def redirected(insn: Instruction) -> Instruction:
        def change(expr: Expr) -> Expr:
            return rewritten(expr, replacements.get)

        changed = insn.copy(expression=change(insn.expression), predicates=frozenset(map(change, insn.predicates)))
        if isinstance(target := getattr(insn, "assignee", None), p.Subscript):
            changed = changed.copy(assignee=p.Subscript(target.aggregate, change(target.index)))
        return changed.copy(depends_on=insn.depends_on | {id_})

    first = min(at for at, insn in enumerate(knl.instructions) if insn.id in users)
    insns = [redirected(insn) if insn.id in users else insn for insn in knl.instructions]
    knl = knl.copy(
        instructions=[*insns[:first], copy, *insns[first:]],
        temporary_variables={**knl.temporary_variables, temporary.name: temporary.tagged(Staged())},
    )
    for iname in site.jam:
        knl = retagged(knl, iname, "ilp.seq")
    hints = [(iname, loop) for iname in sorted(site.inames) for loop in loops]
    return pinned(knl, loop_order(knl, [*hints, tuple(loops)]))
