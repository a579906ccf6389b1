"""Add up a sum in the array that receives it, so that its loops can go outside the others."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import loopy as lp
import pymbolic.primitives as p
from loopy.library.reduction import SumReductionOperation
from loopy.symbolic import Reduction

from loopwright.common.errors import IllegalStep, InputError, StepError
from loopwright.ir.linear import Expr, names_in
from loopwright.ir.loops import kind_of, members
from loopwright.ir.polyhedra import Region
from loopwright.ir.prepare import quiet_loopy, typed
from loopwright.ir.statements import accesses
from loopwright.transforms.kernel import Names, loops_of, retagged

if TYPE_CHECKING:
    from loopwright.transforms.schedule import Schedule


def accumulate(s: Schedule, inames: Names) -> Any:
    """Make `inames`, which are loops of one sum, ordinary loops that add to the result in place.

        for i:                              for i, k_outer:
            y[i] = sum(k, f(i, k))    ->        y[i] = (y[i] if k_outer > 0 else 0) + sum(k_inner, f(i, k))

    `reorder` can then move them outwards, as cache blocking needs, with no temporary. An empty sum still gives zero.
    """
    knl, loops = s._flat, loops_of(s._knl, inames)
    users = [insn for insn in knl.instructions if insn.reduction_inames().intersection(loops)]
    if len(users) != 1 or not all(kind_of(knl, iname).is_ordered for iname in loops):
        raise StepError(f"{', '.join(loops) or 'it'} must be sequential loops of the sum in one statement")
    (insn,) = users
    total, rest = _terms(s, insn, loops)
    inner = tuple(iname for iname in total.inames if iname not in loops)
    part = Reduction(total.operation, inner, total.expr, total.allow_simultaneous) if inner else total.expr
    if s._domains.coupled(inner).intersection(loops):
        # The loops that leave the sum need bounds of their own.
        s = s.decouple(inner, parents=sorted(s._domains.coupled(inner) - set(inner)))
        knl, insn = s._flat, s._flat.id_to_insn[insn.id]

    points = s._domains.region(insn.within_inames.union(loops))
    firsts = {iname: (points & s._domains.assumptions).bounds(iname)[0] for iname in loops}
    known = {iname: first for iname, first in firsts.items() if first is not None}
    started = points.at(known) if known == firsts else Region.everywhere() - Region.everywhere()
    is_first = p.LogicalAnd(tuple(p.Comparison(p.Variable(iname), "<=", first) for iname, first in known.items()))
    before = p.If(is_first, rest, insn.assignee) if known == firsts else insn.assignee
    update = insn.copy(expression=p.Sum((before, part)), within_inames=insn.within_inames.union(loops))

    # Where the first iteration does not exist, a statement of its own gives the result its starting value.
    rows = s._domains.region(insn.within_inames) & s._domains.assumptions
    at = knl.instructions.index(insn)
    if rows <= started:
        return knl.copy(instructions=[*knl.instructions[:at], update, *knl.instructions[at + 1 :]])
    tests = {condition.expr for condition in (rows - started).conditions(rows)}
    start = insn.copy(
        id=knl.get_instruction_id_generator()(f"{insn.id}_start"), expression=rest, predicates=insn.predicates | tests
    )
    inside = members(knl)
    own = [
        iname
        for iname in sorted(insn.within_inames)
        if kind_of(knl, iname).is_jammed
        or (kind_of(knl, iname).is_ordered and {m for m in inside[iname] if isinstance(m, str)} == {insn.id})
    ]
    update = update.copy(depends_on=update.depends_on | {start.id})
    knl = knl.copy(instructions=[*knl.instructions[:at], start, update, *knl.instructions[at + 1 :]])
    writers = (knl.id_to_insn[id_] for name in start.read_dependency_names() for id_ in knl.writer_map().get(name, ()))
    if not own or any(w.id not in (start.id, insn.id) and w.within_inames.intersection(own) for w in writers):
        return knl
    fresh = knl.get_var_name_generator()
    twins = [fresh(f"{iname}_start") for iname in own]
    knl = lp.duplicate_inames(knl, own, within=f"id:{start.id}", new_inames=twins)
    for twin in twins:
        knl = retagged(knl, twin)
    return knl


def _terms(s: Schedule, insn: Any, loops: tuple[str, ...]) -> tuple[Any, Expr]:
    """The sum over `loops` in a statement, and what is added to it."""
    terms = list(insn.expression.children) if isinstance(insn.expression, p.Sum) else [insn.expression]
    total = next((t for t in terms if isinstance(t, Reduction) and set(loops) <= set(t.inames)), None)
    if total is None or not isinstance(total.operation, SumReductionOperation) or not isinstance(insn, lp.Assignment):
        raise IllegalStep(f"statement {insn.id} is not of the form `x = sum(...)` or `x = y + sum(...)`")
    name = insn.assignee_name
    if insn.atomicity or any(
        a.name == name and (a.summed or name in names_in(tuple(insn.predicates))) for a in accesses(insn)
    ):
        raise IllegalStep(f"statement {insn.id} reads {name} while it sums, so {name} cannot hold a partial result")
    if s._flat.get_var_descriptor(name).dtype not in (None, lp.auto):
        _check_precision(s, insn)
    terms.remove(total)
    return total, p.Sum(tuple(terms)) if len(terms) > 1 else terms[0] if terms else 0


def _check_precision(s: Schedule, insn: Any) -> None:
    result = s._flat.get_var_descriptor(insn.assignee_name).dtype.numpy_dtype
    if result.kind in "fc" and result.itemsize > 2:
        return
    with quiet_loopy(InputError):
        unit = typed(s._unit.with_kernel(s._flat))
        knl = unit.default_entrypoint
        summed = lp.type_inference.TypeReader(knl, unit.callables_table)(knl.id_to_insn[insn.id].expression)
    if result.kind not in "iu" or summed.numpy_dtype.kind not in "iu":
        raise IllegalStep(f"partial results would be rounded to {result}, the type of {insn.assignee_name}")
