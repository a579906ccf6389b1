"""The step that counts a loop from zero."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import pymbolic.primitives as p
from loopy.symbolic import Reduction

from loopwright.common.errors import IllegalStep, StepError
from loopwright.ir.domains import limit, sides
from loopwright.ir.linear import Expr, Linear
from loopwright.ir.loops import Kind, bound_writers, kind_of
from loopwright.ir.polyhedra import Region, domain_inames, domain_parameters
from loopwright.transforms.kernel import loop_of, new_name, rewritten
from loopwright.transforms.step import moved

if TYPE_CHECKING:
    from loopwright.transforms.schedule import Schedule


def from_zero(s: Schedule, iname: str) -> Schedule:
    """Replace a loop by `NAME_offset`, which counts from zero, so that a split starts with a whole block.

        for j in first..stop-1:         for j_offset in 0..stop-first-1:
            f(j)                ->          f(first + j_offset)

    The loop needs one lower bound, and a domain of its own on which no other depends.
    """
    knl = s._flat
    iname = loop_of(knl, iname)
    if kind_of(knl, iname) is not Kind.PLAIN:
        raise StepError(f"loop {iname} is tagged already")
    home = knl.get_home_domain_index(iname)
    if domain_inames(knl.domains[home]) != [iname] or any(iname in domain_parameters(d) for d in knl.domains):
        raise IllegalStep(f"loop {iname} shares its domain, or bounds another loop. Decouple it first.")
    region, name = Region.of_domain(knl.domains[home]), new_name(knl, None, f"{iname}_offset")
    lower, _ = sides(region, iname)
    if len(lower) != 1 or not (value := Linear.of(limit(lower, iname)) + Linear.of(name)).is_affine:
        raise IllegalStep(f"loop {iname} has no single, linear lower bound")
    tie = Region.where(p.Comparison(p.Variable(iname), "==", value.expr))
    assert tie is not None
    writers = bound_writers(knl)[iname]

    def renamed(loops: Any) -> tuple[str, ...]:
        return tuple(name if loop == iname else loop for loop in loops)

    def change(expr: Expr) -> Expr | None:
        if isinstance(expr, Reduction):
            body = rewritten(expr.expr, change)
            return Reduction(expr.operation, renamed(expr.inames), body, expr.allow_simultaneous)
        return value.expr if isinstance(expr, p.Variable) and expr.name == iname else None

    def shifted(insn: Any) -> Any:
        if iname not in insn.within_inames | insn.reduction_inames():
            return insn
        insn = insn.with_transformed_expressions(lambda expr: rewritten(expr, change))
        return insn.copy(within_inames=frozenset(renamed(insn.within_inames)), depends_on=insn.depends_on | writers)

    knl = knl.copy(
        domains=[*knl.domains[:home], (region & tie).without([iname]).to_domain([name]), *knl.domains[home + 1 :]],
        instructions=list(map(shifted, knl.instructions)),
        loop_priority=frozenset(map(renamed, knl.loop_priority)),
        inames={key: loop for key, loop in knl.inames.items() if key != iname},
    )
    return moved(s._with(knl), {iname: value.expr})
