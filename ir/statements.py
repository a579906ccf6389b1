"""What a loopy instruction reads and writes."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, fields, is_dataclass
from functools import cache
from typing import TypeGuard, cast

import loopy as lp
import pymbolic.primitives as p
from loopy.kernel.creation import apply_single_writer_dependency_heuristic
from loopy.symbolic import LinearSubscript, Reduction, SubArrayRef
from pytools import memoize_on_first_arg

from loopwright.common.memo import by_identity
from loopwright.ir.linear import Expr, arithmetic, names_in

Instruction = lp.InstructionBase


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
        kind: type = type(expr)
        for name in _field_names(kind):
            if isinstance(part := getattr(expr, name), _NODES):
                yield part


_NODES = (p.ExpressionNode, tuple)
_Join = type[p.Sum | p.Product | p.Min | p.Max]
_OPERATIONS: dict[_Join, str] = {p.Sum: "sum", p.Product: "product", p.Min: "min", p.Max: "max"}


@cache
def _field_names(kind: type) -> tuple[str, ...]:
    return tuple(field.name for field in fields(kind)) if is_dataclass(kind) else ()


def subexpressions(expr: Expr) -> Iterator[Expr]:
    yield expr
    for child in children(expr):
        yield from subexpressions(child)


def operands(expr: Expr, kind: _Join | type[p.LogicalAnd]) -> Iterator[Expr]:
    """The terms of a sum, say, however it is bracketed. Any other expression is its own one operand."""
    if isinstance(expr, kind):
        for child in expr.children:
            yield from operands(child, kind)
    else:
        yield expr


def global_barriers(knl: lp.LoopKernel) -> list[Instruction]:
    return [insn for insn in knl.instructions if getattr(insn, "synchronization_kind", None) == "global"]


def is_negation(expr: Expr) -> TypeGuard[p.Product]:
    first = expr.children[0] if isinstance(expr, p.Product) and len(expr.children) > 1 else None
    return type(first) is int and first == -1


def array_name(expr: p.Subscript | LinearSubscript) -> str:
    """In a kernel, only a variable is ever subscripted."""
    return cast("p.Variable", expr.aggregate).name


def index_of(expr: Expr) -> tuple[Expr, ...]:
    """The subscript of an assignee, say. A scalar's is empty."""
    return expr.index_tuple if isinstance(expr, p.Subscript) else ()


def value_of(insn: Instruction) -> Expr:
    """The right-hand side, or 0 for an instruction that has none."""
    return getattr(insn, "expression", 0)


def with_explicit_dependencies(knl: lp.LoopKernel) -> lp.LoopKernel:
    """With its rules expanded, and each statement waiting for the one writer of what it reads, as loopy has it."""
    return apply_single_writer_dependency_heuristic(
        lp.expand_subst(knl) if knl.substitutions else knl, warn_if_used=False
    )


def waits_for(knl: lp.LoopKernel, later: Instruction, earlier: Instruction) -> bool:
    """Directly or through others. loopy's table of the latter grows as the square of the statements."""
    return earlier.id in later.depends_on or earlier.id in knl.recursive_insn_dep_map()[later.id]


def all_loops(*insns: Instruction) -> frozenset[str]:
    """The loops around some instructions, and those of their reductions."""
    return frozenset().union(*[insn.within_inames | insn.reduction_inames() for insn in insns])


def assignment(target: Expr, value: Expr, tests: Iterable[Expr], id_: str | None = None) -> lp.Assignment:
    """``target = value`` where `tests` hold. loopy's annotations take those for text."""
    return lp.Assignment(target, value, id_, predicates=frozenset(tests))  # type: ignore[arg-type]


def is_atomic(insn: Instruction, name: str) -> bool:
    return any(kind.var_name == name for kind in getattr(insn, "atomicity", ()))


def may_divide_by_zero(expr: Expr) -> TypeGuard[p.QuotientBase]:
    return isinstance(expr, p.FloorDiv | p.Remainder) and bool(names_in(expr.denominator))


def tests_in_order(predicates: Iterable[Expr]) -> tuple[Expr, ...]:
    """loopy forgets how `if`s nest. A test that may guard another goes first, as ``k[i] >= 0`` does ``x[k[i]]``."""
    return tuple(sorted(predicates, key=lambda test: (_risk(test), str(test))))


@by_identity
def _risk(expr: Expr) -> int:
    """How deep the reads and divisions in an expression nest."""
    is_risky = isinstance(expr, p.Subscript | LinearSubscript) or may_divide_by_zero(expr)
    return is_risky + max(map(_risk, children(expr)), default=0)


@by_identity
def accesses(insn: Instruction) -> tuple[Access, ...]:
    """Every access of an instruction whose substitution rules have been expanded."""
    found: list[Access] = []

    def visit(expr: Expr, write: bool, summed: tuple[str, ...], guards: tuple[Expr, ...], exact: bool = True) -> None:
        inames = insn.within_inames | frozenset(summed)
        if isinstance(expr, p.Variable):
            found.append(Access(expr.name, (), write, inames, summed, guards, exact))
        elif isinstance(expr, p.Subscript | LinearSubscript):
            index = expr.index if isinstance(expr.index, tuple) else (expr.index,)
            exact = exact and isinstance(expr, p.Subscript)
            found.append(Access(array_name(expr), index, write, inames, summed, guards, exact))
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
        for name in sorted(insn.read_variables if insn.code.strip() else ()):  # TSFC ends each kernel with no code.
            visit(p.Variable(name), False, (), predicates, exact=False)
    elif isinstance(insn, lp.MultiAssignmentBase):
        visit(insn.expression, False, (), predicates)
    for assignee in insn.assignees:
        visit(assignee, True, (), predicates, exact=not isinstance(insn, lp.CInstruction))
    return tuple(found)


def uses_of(knl: lp.LoopKernel, name: str) -> list[tuple[Instruction, Access]]:
    return list(_uses(knl).get(name, ()))


@memoize_on_first_arg
def _uses(knl: lp.LoopKernel) -> dict[str, list[tuple[Instruction, Access]]]:
    found = defaultdict(list)
    for insn in knl.instructions:
        for access in accesses(insn):
            found[access.name].append((insn, access))
    return found


@memoize_on_first_arg
def loops_by_use(knl: lp.LoopKernel) -> tuple[frozenset[str], frozenset[str]]:
    """The loops that stand around statements, and those of reductions."""
    around = frozenset().union(*(insn.within_inames for insn in knl.instructions))
    return around, frozenset().union(*(insn.reduction_inames() for insn in knl.instructions))


def accumulation(insn: Instruction) -> tuple[str, Expr] | None:
    """For ``x = x + term`` and its kin, the operation (sum, product, min or max) and the term, which is free of x."""
    if not isinstance(insn, lp.Assignment):
        return None
    expr = insn.expression
    join: _Join | None
    if isinstance(expr, p.Call):
        # Resolving a function for several types numbers its copies, as in max_0.
        found = re.fullmatch(r"f?(min|max)(_\d+)*", str(getattr(expr.function, "name", "")))
        join, terms = (p.Min if found[1] == "min" else p.Max) if found else None, list(expr.parameters)
    else:
        join = next((kind for kind in _OPERATIONS if type(expr) is kind), None)
        terms = list(operands(expr, join)) if join else []
    if not join or insn.assignee not in terms or len(terms) < 2:
        return None
    terms.remove(insn.assignee)
    if insn.assignee_name in names_in(tuple(terms)):
        return None
    return _OPERATIONS[join], terms[0] if len(terms) == 1 else join(arithmetic(*terms))


def update_of(insn: Instruction) -> tuple[str, Expr] | None:
    """Its `accumulation`, unless a condition or a subscript reads x as well."""
    found = accumulation(insn)
    return found if found and sum(a.name == insn.assignee_name for a in accesses(insn)) == 2 else None
