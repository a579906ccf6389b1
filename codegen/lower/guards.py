"""Which iterations each statement runs, and which tests can be left out."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

import loopy as lp
import pymbolic.primitives as p
from loopy.symbolic import TypeCast

from loopwright.codegen.lower.symbols import Symbols
from loopwright.ir.domains import Domains
from loopwright.ir.grid import Grid
from loopwright.ir.linear import Expr, names_in
from loopwright.ir.loops import Kind, kind_of
from loopwright.ir.polyhedra import ALWAYS, Condition, Region
from loopwright.ir.statements import accesses, subexpressions, tests_in_order, value_of
from loopwright.ir.storage import lanes_of
from loopwright.ir.tags import Skipping


@dataclass(frozen=True)
class Guard:
    region: Region
    predicates: tuple[Expr, ...]
    """Those that depend on data, and so are not part of `region`."""
    branches: tuple[Region, ...]
    """Where each of its conditional expressions on loop counters takes its first side."""
    switches: tuple[Condition, ...] = ()
    """Alternatives on the sizes alone. As a part of `region` they could be tested only inside all its loops."""


def guard_of(
    knl: lp.LoopKernel,
    insn: lp.InstructionBase,
    domains: Domains,
    grid: Grid,
    symbols: Symbols,
    accumulators: Collection[str],
) -> Guard:
    def affine(condition: Expr) -> Region | None:
        return Region.where(condition) if names_in(condition) <= symbols.indices else None

    region = domains.region(insn.within_inames)
    tests, is_skipping = tests_in_order(insn.predicates), Skipping() in knl.tags
    if isinstance(insn, lp.Assignment) and insn.assignee_name in accumulators:
        region = _widened(knl, insn, region, domains, symbols)
        tests += tuple(t for t in _tests_of_readers(knl, insn) if t not in tests and affine(t)) if is_skipping else ()
    predicates, switches = [], []
    for predicate in tests:
        is_choice = isinstance(predicate, p.LogicalOr) and names_in(predicate) <= symbols.indices - domains.inames
        if is_skipping and is_choice:
            switches.append(Condition(predicate, None, names_in(predicate), Region.exactly(ALWAYS)))
        elif part := affine(predicate):
            region &= part
        else:
            predicates.append(predicate)
    choices = [e.condition for e in subexpressions(value_of(insn)) if isinstance(e, p.If)]
    branches = tuple(filter(None, map(affine, choices)))
    return Guard(region & grid.leaders(insn), tuple(predicates), branches, tuple(switches))


def _tests_of_readers(knl: lp.LoopKernel, insn: lp.Assignment) -> list[Expr]:
    """The conditions of all that read an accumulator, as far as they are known where it starts. loopy gives it none."""
    readers = [knl.id_to_insn[id_] for id_ in knl.reader_map().get(insn.assignee_name, ())]
    tests = frozenset.intersection(*(reader.predicates for reader in readers)) if readers else ()
    around = insn.within_inames.intersection(*(reader.within_inames for reader in readers))
    return [test for test in tests_in_order(tests) if names_in(test) & knl.all_inames() <= around]


def divides_integers(expr: Expr) -> bool:
    is_cut = isinstance(expr, TypeCast) and expr.type.is_integral() and isinstance(expr.child, p.Quotient)
    return is_cut or isinstance(expr, p.FloorDiv | p.Remainder)


def _widened(knl: lp.LoopKernel, insn: lp.Assignment, region: Region, domains: Domains, symbols: Symbols) -> Region:
    """Let a register tile run whole at the edge of its loops, where that reads nothing it should not.

    The extra iterations go to accumulators of their own, which are never stored. This keeps tests and masks out of
    the innermost loop when the operands are packed or staged.
    """
    storage = symbols.storage[insn.assignee_name]
    kinds = {iname: kind_of(knl, iname) for iname in insn.within_inames}
    if (
        storage.space != "private"
        or storage.dtype.kind not in "fc"
        or not {Kind.TILE, Kind.LANES} & set(kinds.values())
    ):
        return region
    if insn.predicates or any(map(divides_integers, subexpressions(insn.expression))):
        return region
    users = [other.within_inames for other in knl.instructions if storage.name in other.dependency_names()]
    lifetime = frozenset.intersection(*users)
    reads = [access for access in accesses(insn) if access.index and access.name in symbols.storage]
    changing = {
        name
        for name in knl.get_written_variables()
        if knl.get_var_descriptor(name).address_space == lp.AddressSpace.GLOBAL
    }
    if any(not access.is_exact or access.name in changing for access in reads):
        return region

    box = {iname: ends for iname in sorted(lifetime) if (ends := domains.interval(iname))}
    for iname in lifetime:
        if kinds[iname] is Kind.LANES:
            first, width = lanes_of(domains, iname)
            box[iname] = first, first + width - 1
    frame = Region.box(box) & domains.assumptions
    kept = region.conditions()
    for condition in list(kept):
        inames = condition.names & domains.inames
        if inames <= lifetime and any(kinds[iname] in (Kind.TILE, Kind.LANES) for iname in inames):
            wider = Region.all_of(c.region for c in kept if c is not condition) & frame
            # The sum's own bounds can come down to such a test, as 0 <= k < 1 and k >= j do. That one must stay.
            is_edge = wider & domains.region(lifetime) <= condition.region
            if is_edge and all(symbols.storage[access.name].holds(access.index, wider) for access in reads):
                kept.remove(condition)
    return Region.all_of(condition.region for condition in kept) & frame
