"""What a loopy instruction reads and writes."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, fields, is_dataclass
from functools import cache
from typing import Any

import loopy as lp
import pymbolic.primitives as p
from loopy.symbolic import LinearSubscript, Reduction, SubArrayRef

from loopwright.backends.linear import Expr, names_in
from loopwright.backends.memo import by_identity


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
    """The conditions under which it happens: predicates and the branches of conditional expressions."""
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


@cache
def _field_names(kind: type) -> tuple[str, ...]:
    return tuple(field.name for field in fields(kind)) if is_dataclass(kind) else ()


def subexpressions(expr: Expr) -> Iterator[Expr]:
    yield expr
    for child in children(expr):
        yield from subexpressions(child)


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
        else:
            for child in children(expr):
                visit(child, False, summed, guards)

    predicates = tuple(sorted(insn.predicates, key=str))
    visit(predicates, False, (), ())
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
        name = str(getattr(expr.function, "name", "")).rstrip("_0123456789").removeprefix("f")
        operation, join, operands = name, {"min": p.Min, "max": p.Max}.get(name), list(expr.parameters)
    else:
        join = type(expr)
        operation = {p.Sum: "sum", p.Product: "product", p.Min: "min", p.Max: "max"}.get(join, "")
        operands = list(_flattened(expr, join))
    if not join or not operation or insn.assignee not in operands or len(operands) < 2:
        return None
    operands.remove(insn.assignee)
    if insn.assignee_name in names_in(tuple(operands)):
        return None
    return operation, operands[0] if len(operands) == 1 else join(tuple(operands))


def _flattened(expr: Expr, kind: type) -> Iterator[Expr]:
    if type(expr) is kind and hasattr(expr, "children"):
        for child in expr.children:
            yield from _flattened(child, kind)
    else:
        yield expr
