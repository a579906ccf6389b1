"""Stage a block of an array that is read past its edges, as a convolution reads its image."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import pymbolic.primitives as p

from loopwright.common.errors import IllegalStep
from loopwright.ir.linear import Expr, in_bounds
from loopwright.ir.polyhedra import Region
from loopwright.ir.statements import accesses, subexpressions
from loopwright.transforms.kernel import Names, array_of, rewritten

if TYPE_CHECKING:
    from loopwright.transforms.schedule import Schedule


def prefetch_halo(s: Schedule, array: str, sweep: Names, *, pad: int = 0, loader: int | None = None) -> Any:
    """`prefetch` an array that is read as ``a[i] if <i is inside a> else 0``, and put the zeros in the block.

        for i_outer:                                    for i_outer:
            for i_inner, r:                       ->        for a: block[a] = x[..] if <inside> else 0
                f(x[i+r-1] if <inside> else 0)              for i_inner, r: f(block[i_inner + r])

    The edges are tested once for each element, and no longer for each use. Any number can stand for the zero.
    """
    variable = array_of(s._flat, array)
    fill = _fill_of(s, variable)
    knl = s.prefetch(array, sweep, pad=pad, loader=loader)._flat
    blocks = knl.temporary_variables.keys() - s._flat.temporary_variables.keys()

    def unconditional(expr: Expr) -> Expr | None:
        return expr.then if any(_is_choice(expr, block) for block in blocks) else None

    def edited(insn: Any) -> Any:
        if not blocks.intersection(insn.assignee_var_names()):
            return insn.with_transformed_expressions(lambda expr: rewritten(expr, unconditional))
        edges = in_bounds(insn.expression.index_tuple, variable.shape)
        block = knl.temporary_variables[insn.assignee_name]
        return insn.copy(
            expression=p.If(p.LogicalAnd(edges), insn.expression, fill),
            predicates=insn.predicates.difference(edges).union(in_bounds(insn.assignee.index_tuple, block.shape)),
        )

    temporaries = dict(knl.temporary_variables)
    if dtype := getattr(variable.dtype, "numpy_dtype", None):
        temporaries |= {name: temporaries[name].copy(dtype=np.result_type(dtype, fill)) for name in blocks}
    return knl.copy(instructions=[edited(insn) for insn in knl.instructions], temporary_variables=temporaries)


def _is_choice(expr: Expr, array: str) -> bool:
    return isinstance(expr, p.If) and isinstance(expr.then, p.Subscript) and expr.then.aggregate.name == array


def _fill_of(s: Schedule, variable: Any) -> Any:
    """The one number that stands for the elements outside the array, wherever it is read."""
    name, fills = variable.name, set()
    form = f"{name}[...] if <the subscript is inside {name}> else NUMBER"
    if not isinstance(variable.shape, tuple) or None in variable.shape:
        raise IllegalStep(f"{name} needs a known shape")
    for insn in s._flat.instructions:
        parts = subexpressions((getattr(insn, "expression", 0), *insn.predicates))
        choices = [part for part in parts if _is_choice(part, name)]
        for choice in choices:
            chosen = Region.where(choice.condition)
            inside = Region.where(p.LogicalAnd(in_bounds(choice.then.index_tuple, variable.shape)))
            if chosen is None or inside is None or not isinstance(choice.else_, int | float | np.number):
                raise IllegalStep(f"{choice} is not of the form {form}. Use prefetch.")
            for access in accesses(insn):
                if access.name == name and access.index == choice.then.index_tuple:
                    runs = s._domains.region(access.inames) & s._domains.assumptions
                    if not (runs & chosen <= inside and runs & inside <= chosen):
                        raise IllegalStep(f"{choice.condition} tests something other than the edges of {name}")
            fills.add(choice.else_)
    if len(fills) != 1:
        raise IllegalStep(f"{name} must be read as {form}, with one and the same number. Use prefetch.")
    return fills.pop()
