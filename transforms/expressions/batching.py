"""The step that runs several products in one nest."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING

import loopy as lp

from loopwright.common.errors import IllegalStep, StepError
from loopwright.ir.statements import value_of
from loopwright.transforms.expressions.repeats import in_memory_order, sums_in
from loopwright.transforms.fusion.selection import statements_named
from loopwright.transforms.kernel import Names

if TYPE_CHECKING:
    from loopwright.transforms.schedule import Schedule


def batch(s: Schedule, statements: Names) -> Schedule:
    """Run products of one shape in the loops of the first, so that one pass over a matrix serves them all.

        for i: y[i] = sum(j, a[i,j] * u[j])             for i, j:
        for k: z[k] = sum(l, a[k,l] * v[l])     ->          y[i] += a[i,j] * u[j];  z[i] += a[i,j] * v[j]

    Loops pair up by the axes of the results, and by the order of the sums.
    """
    knl = s._flat
    insns = statements_named(knl, statements, [insn for insn in knl.instructions if isinstance(insn, lp.Assignment)])
    if len(insns) < 2:
        raise StepError("name at least two statements")
    first, *others = (loops_of_product(insn) for insn in insns)
    for insn, loops in zip(insns, (first, *others), strict=True):
        if not loops[1]:
            raise IllegalStep(f"statement {insn.id} has no reduction, so it is no product")
        if list(map(len, loops)) != list(map(len, first)):
            raise IllegalStep(f"statements {insns[0].id} and {insn.id} differ in their numbers of loops")
    s = s._with(_side_by_side(knl, insns))._started()
    for other in others:
        pairs = dict(zip((*first[0], *first[1]), (*other[0], *other[1]), strict=True))
        for iname in sorted(pairs, key=lambda name: s._order.index(name) if name in s._order else -1):
            s = s if iname == pairs[iname] else s.fuse(iname, pairs[iname])
    return s


def _side_by_side(knl: lp.LoopKernel, insns: Sequence[lp.InstructionBase]) -> lp.LoopKernel:
    """None waits for another. Whatever waited for one of them waits for those that it waited for."""
    for one, other in itertools.permutations(insns, 2):
        if shared := sorted(other.dependency_names().intersection(one.assignee_var_names())):
            raise IllegalStep(f"statement {other.id} uses {shared[0]}, which {one.id} writes")
    ids, needs = {insn.id for insn in insns}, knl.recursive_insn_dep_map()

    def edited(insn: lp.InstructionBase) -> lp.InstructionBase:
        if ids.isdisjoint(insn.depends_on):
            return insn
        return insn.copy(depends_on=frozenset(needs[insn.id]) - (ids if insn.id in ids else set()))

    return knl.copy(instructions=list(map(edited, knl.instructions)))


def loops_of_product(insn: lp.InstructionBase) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Those of its result, and those of its sums."""
    return in_memory_order(insn, tuple(sorted(insn.within_inames))), sums_in(value_of(insn))
