"""What a loopy instruction reads and writes."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, fields, is_dataclass
from functools import cache
from typing import Any

import loopy as lp
import numpy as np
import pymbolic.primitives as p
from loopy.symbolic import LinearSubscript, Reduction, SubArrayRef, TypeCast

from loopwright.common.memo import by_identity
from loopwright.ir.linear import Expr, names_in


@dataclass(frozen=True)
class Access:
    """One mention of a variable. Loop counters and sizes count too, with an empty `index`."""

    name: str
    index: tuple[Expr, ...]
    is_write: bool
    inames: frozenset[str]
    """The loops around it, those of `summed` included."""
    summed: tuple[str, ...] = ()
    """The loops of the reductions around it."""
    guards: tuple[Expr, ...] = ()
    """The conditions under which it happens: predicates, branches, and the earlier operands of `and` and `or`."""
    is_exact: bool = True
    """False where `index` does not tell the element: flat subscripts, slices passed to calls, and inline C."""


def children(expr: Expr) -> Iterator[Expr]:
    """The direct subexpressions of any expression."""
    if isinstance(expr, tuple):
        yield from expr
    elif isinstance(expr, p.Call):
        yield from expr.parameters
    else:
        for name in _field_names(expr.__class__):
            if isinstance(part := getattr(expr, name), _NODES):
                yield part


_NODES = (p.ExpressionNode, tuple)
_OPERATIONS = {p.Sum: "sum", p.Product: "product", p.Min: "min", p.Max: "max"}


@cache
def _field_names(kind: type) -> tuple[str, ...]:
    return tuple(field.name for field in fields(kind)) if is_dataclass(kind) else ()


def subexpressions(expr: Expr) -> Iterator[Expr]:
    yield expr
    for child in children(expr):
        yield from subexpressions(child)


def operands(expr: Expr, kind: type) -> Iterator[Expr]:
    """The terms of a sum, say, however it is bracketed. Any other expression is its own one operand."""
    if isinstance(expr, kind):
        for child in expr.children:  # type: ignore[attr-defined]
            yield from operands(child, kind)
    else:
        yield expr


def is_atomic(insn: Any, name: str) -> bool:
    return any(kind.var_name == name for kind in getattr(insn, "atomicity", ()))


def may_divide_by_zero(expr: Expr) -> bool:
    return isinstance(expr, p.FloorDiv | p.Remainder) and bool(names_in(expr.denominator))


def tests_in_order(predicates: Iterable[Expr]) -> tuple[Expr, ...]:
    """loopy forgets how `if`s nest. A test that may guard another goes first, as ``k[i] >= 0`` does ``x[k[i]]``."""
    return tuple(sorted(predicates, key=lambda test: (_risk(test), str(test))))


@by_identity
def _risk(expr: Expr) -> int:
    """How deep the reads and divisions in an expression nest."""
    is_risky = isinstance(expr, p.Subscript | LinearSubscript) or may_divide_by_zero(expr)
    return is_risky + max(map(_risk, children(expr)), default=0)


def accesses(insn: Any) -> list[Access]:
    """Every access of an instruction whose substitution rules have been expanded."""
    return list(_accesses(insn))


@by_identity
def _accesses(insn: Any) -> list[Access]:
    found: list[Access] = []

    def visit(expr: Expr, write: bool, summed: tuple[str, ...], guards: tuple[Expr, ...], exact: bool = True) -> None:
        inames = insn.within_inames | frozenset(summed)
        if isinstance(expr, p.Variable):
            found.append(Access(expr.name, (), write, inames, summed, guards, exact))
        elif isinstance(expr, p.Subscript | LinearSubscript):
            index = expr.index if isinstance(expr.index, tuple) else (expr.index,)
            exact = exact and isinstance(expr, p.Subscript)
            found.append(Access(expr.aggregate.name, index, write, inames, summed, guards, exact))
            visit(index, False, summed, guards)
        elif isinstance(expr, SubArrayRef):
            visit(expr.subscript, write, summed, guards, exact=False)
        elif isinstance(expr, p.Lookup):
            visit(expr.aggregate, write, summed, guards, exact)
        elif isinstance(expr, Reduction):
            visit(expr.expr, False, summed + tuple(expr.inames), guards)
        elif isinstance(expr, p.If):
            visit(expr.condition, False, summed, guards)
            visit(expr.then, False, summed, (*guards, expr.condition))
            visit(expr.else_, False, summed, (*guards, p.LogicalNot(expr.condition)))
        elif isinstance(expr, p.LogicalAnd | p.LogicalOr):
            for child in expr.children:
                visit(child, False, summed, guards)
                guards += (child if isinstance(expr, p.LogicalAnd) else p.LogicalNot(child),)
        else:
            for child in children(expr):
                visit(child, False, summed, guards)

    predicates = tests_in_order(insn.predicates)
    for test in predicates:
        visit(test, False, (), tuple(other for other in predicates if _risk(other) < _risk(test)))
    if isinstance(insn, lp.CInstruction):
        for name in sorted(insn.read_variables):
            visit(p.Variable(name), False, (), predicates, exact=False)
    elif isinstance(insn, lp.MultiAssignmentBase):
        visit(insn.expression, False, (), predicates)
    for assignee in insn.assignees:
        visit(assignee, True, (), predicates, exact=not isinstance(insn, lp.CInstruction))
    return found


def accumulation(insn: Any) -> tuple[str, Expr] | None:
    """For ``x = x + term`` and its kin, the operation (sum, product, min or max) and the term, which is free of x."""
    if not isinstance(insn, lp.Assignment):
        return None
    expr = insn.expression
    if isinstance(expr, p.Call):
        # Resolving a function for several types numbers its copies, as in max_0.
        found = re.fullmatch(r"f?(min|max)(_\d+)*", str(getattr(expr.function, "name", "")))
        join, terms = found and {"min": p.Min, "max": p.Max}[found[1]], list(expr.parameters)
    else:
        join = type(expr) if type(expr) in _OPERATIONS else None
        terms = list(operands(expr, join)) if join else []
    if not join or insn.assignee not in terms or len(terms) < 2:
        return None
    terms.remove(insn.assignee)
    if insn.assignee_name in names_in(tuple(terms)):
        return None
    return _OPERATIONS[join], terms[0] if len(terms) == 1 else join(tuple(terms))


def is_truncated(knl: Any, name: str, term: Expr) -> bool:
    """Whether adding `term` to the variable `name` plainly cuts off a fraction, so that such updates do not commute."""

    def kind(name: str) -> str:
        dtype = getattr(knl.arg_dict.get(name) or knl.temporary_variables.get(name), "dtype", None)
        return "?" if dtype in (None, lp.auto) else str(dtype.numpy_dtype.kind)

    def has_fraction(expr: Expr) -> bool:
        if isinstance(expr, p.Subscript | LinearSubscript):
            return has_fraction(expr.aggregate)
        if isinstance(expr, p.Variable):
            return kind(expr.name) == "f"
        if isinstance(expr, TypeCast):
            return bool(expr.type.numpy_dtype.kind == "f")
        if isinstance(expr, p.Comparison | p.LogicalAnd | p.LogicalOr | p.LogicalNot):
            return False
        parts = (expr.then, expr.else_) if isinstance(expr, p.If) else children(expr)
        return isinstance(expr, float | np.floating | p.Quotient) or any(map(has_fraction, parts))

    return kind(name) in "biu" and has_fraction(term)
