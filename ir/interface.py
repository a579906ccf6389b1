"""A kernel's arguments and assumptions, as a Program describes them."""

from __future__ import annotations

import loopy as lp
import pymbolic.primitives as p

from loopwright.backends.program import Array, Formula, Scalar
from loopwright.common.errors import BuildError
from loopwright.ir.linear import Expr, Linear, names_in
from loopwright.ir.polyhedra import Region
from loopwright.ir.storage import describe
from loopwright.ir.variables import shape_of, variables_of


def size_names(knl: lp.LoopKernel) -> frozenset[str]:
    """The integer arguments on which loop bounds, shapes and strides depend."""
    names = set(knl.all_params()) | Region.of_domain(knl.assumptions).names
    for variable in variables_of(knl):
        strides = [getattr(tag, "stride", None) for tag in getattr(variable, "dim_tags", None) or ()]
        shape = shape_of(knl, variable.name) or ()
        names.update(*(names_in(part) for part in (*shape, *strides) if isinstance(part, p.ExpressionNode)))
    return frozenset(name for name in names if name in knl.arg_dict and not hasattr(knl.arg_dict[name], "shape"))


def argument(knl: lp.LoopKernel, name: str) -> Array | Scalar:
    storage = describe(knl, name)
    if storage.space == "value":
        return Scalar(name=name, dtype=storage.dtype.name, is_size=name in size_names(knl))
    return array(knl, name)


def array(knl: lp.LoopKernel, name: str) -> Array:
    storage, variable = describe(knl, name), knl.get_var_descriptor(name)
    is_known = storage.shape is not None and None not in storage.shape
    is_output = name in knl.arg_dict and bool(variable.is_output or name in knl.get_written_variables())
    return Array(
        name=name,
        dtype=storage.dtype.name,
        shape=tuple(map(formula, storage.shape or ())) if is_known else None,
        strides=tuple(map(formula, storage.strides)) if is_known and storage.strides is not None else None,
        is_input=name in knl.arg_dict and bool(variable.is_input or not is_output),
        is_output=is_output,
        is_constant=storage.space == "constant",
    )


def global_temporaries(knl: lp.LoopKernel) -> tuple[Array, ...]:
    used = knl.get_written_variables() | knl.get_read_variables()
    names = sorted(used & knl.temporary_variables.keys())
    return tuple(array(knl, name) for name in names if describe(knl, name).space == "global")


def assumptions(knl: lp.LoopKernel) -> tuple[Formula, ...]:
    return tuple(formula(condition.expr) for condition in Region.of_domain(knl.assumptions).conditions())


def formula(expr: Expr) -> str:
    """An integer expression or condition as a Program's formula."""
    if isinstance(expr, p.Comparison):
        return f"{formula(expr.left)} {expr.operator} {formula(expr.right)}"
    if isinstance(expr, p.LogicalAnd | p.LogicalOr):
        joint, empty = (" and ", "0 == 0") if isinstance(expr, p.LogicalAnd) else (" or ", "0 == 1")
        return joint.join(f"({formula(child)})" for child in expr.children) or empty

    def term_text(term: Expr) -> str:
        if isinstance(term, p.Variable):
            return term.name
        if isinstance(term, p.Min | p.Max):
            return f"{'min' if isinstance(term, p.Min) else 'max'}({', '.join(map(formula, term.children))})"
        if isinstance(term, p.Product):
            return " * ".join(f"({formula(child)})" for child in term.children)
        if isinstance(term, p.FloorDiv | p.Remainder):
            symbol = "//" if isinstance(term, p.FloorDiv) else "%"
            return f"(({formula(term.numerator)}) {symbol} ({formula(term.denominator)}))"
        if isinstance(term, p.If):
            return f"({formula(term.then)} if {formula(term.condition)} else {formula(term.else_)})"
        raise BuildError(f"{term} cannot be part of a shape or a launch size")

    return Linear.of(expr).text(term_text)
