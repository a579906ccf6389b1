"""Find the values in a statement that could be computed ahead, and what computing them costs."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import cached_property
from typing import Any

import loopy as lp
import numpy as np
import pymbolic.primitives as p
from loopy.symbolic import Reduction

from loopwright.common.memo import by_identity
from loopwright.ir.arithmetic import explicit
from loopwright.ir.functions import built_in_name
from loopwright.ir.linear import Expr, arithmetic, names_in
from loopwright.ir.statements import children, index_of, operands, subexpressions
from loopwright.ir.value_types import Types, is_whole, precision_of, working
from loopwright.transforms.moved_values import is_plain

Path = tuple[tuple[str, int | None], ...]
"""The way down to a node: each field, and the place in it if it holds a tuple."""


@dataclass(frozen=True, eq=False)
class Occurrence:
    """A part of a statement's value: a node, or some of the operands of a sum or a product."""

    insn: lp.Assignment
    node: Expr
    place: np.dtype
    """The type of the result that it goes into."""
    path: Path = ()
    taken: tuple[int, ...] = ()
    """The numbers of those operands. Empty for the whole node."""
    summed: tuple[str, ...] = ()
    """The loops of the reductions around it, outermost first."""
    guards: tuple[Expr, ...] = ()

    @cached_property
    def operands(self) -> list[Expr]:
        return list(operands(self.node, p.Sum if isinstance(self.node, p.Sum) else p.Product))

    @cached_property
    def expr(self) -> Expr:
        return self._joined([self.operands[at] for at in self.taken]) if self.taken else self.node

    @cached_property
    def guarded(self) -> Expr:
        """Its value where the statement computes it, and zero elsewhere."""
        value = self.expr
        for guard in reversed(self.guards):
            value = p.If(guard, value, 0)
        return value

    @cached_property
    def inner(self) -> tuple[str, ...]:
        """The loops of its own reductions."""
        return sums_in(self.guarded)

    def _joined(self, parts: list[Expr]) -> Expr:
        return (p.Sum if isinstance(self.node, p.Sum) else p.Product)(arithmetic(*parts))

    def node_with(self, element: Expr) -> Expr:
        """What takes the place of the node, once `element` holds the value."""
        if not self.taken:
            return element
        return self._joined([*(part for at, part in enumerate(self.operands) if at not in self.taken), element])

    def dtype(self, types: Types) -> np.dtype | None:
        """The type of a variable that can stand for it with no change to the statement's arithmetic, if one can."""
        dtype = types(self.expr)
        if dtype.kind not in "iufc" or dtype.itemsize < 4 or not _is_pure(types, self.guarded):
            return None
        if isinstance(self.expr, Reduction) and not self.guards:
            return dtype
        if is_whole(dtype) or precision_of(dtype) != precision_of(self.place):
            return None
        if self.taken and (dtype.kind != "f" or any(types(e) != dtype for e in self.operands if not is_plain(e))):
            return None
        return dtype if explicit(types, self.expr, self.place).dtype == dtype else None


def sums_in(expr: Expr) -> tuple[str, ...]:
    """The loops of its reductions, in the order in which they are written."""
    return tuple(iname for part in subexpressions(expr) if isinstance(part, Reduction) for iname in part.inames)


def _is_pure(types: Types, expr: Expr) -> bool:
    parts = list(subexpressions(expr))
    calls = (part for part in parts if isinstance(part, p.Call))
    has_tuples = any(isinstance(part, Reduction) and part.is_tuple_typed for part in parts)
    return not has_tuples and all(built_in_name(call.function, types.callables) for call in calls)


def occurrences(types: Types, insn: lp.Assignment) -> Iterator[Occurrence]:
    """Operands that a loop does not move count as one value, where the kernel lets them be regrouped."""

    def visit(at: Occurrence, is_link: bool = False) -> Iterator[Occurrence]:
        expr = at.node
        if not isinstance(expr, p.ExpressionNode) or isinstance(expr, p.Variable):
            return
        yield from [] if is_link else [at]

        def inside(field: str, number: int | None = None, **changes: Any) -> Occurrence:
            part = getattr(expr, field) if number is None else getattr(expr, field)[number]
            return replace(at, node=part, path=(*at.path, (field, number)), **changes)

        if isinstance(expr, p.Sum | p.Product):
            if not is_link and types.knl.options.allow_fp_reordering:
                yield from _steady_groups(at)
            for number, child in enumerate(expr.children):
                yield from visit(inside("children", number), type(child) is type(expr))
        elif isinstance(expr, p.If):
            yield from visit(inside("then", guards=(*at.guards, expr.condition)))
            yield from visit(inside("else_", guards=(*at.guards, p.LogicalNot(expr.condition))))
        elif isinstance(expr, Reduction):
            if not expr.is_tuple_typed and ((own := working(types(expr))) == at.place or not at.guards):
                yield from visit(inside("expr", summed=(*at.summed, *expr.inames), place=own))
        elif isinstance(expr, p.Call) and types(expr) == at.place:
            for number in range(len(expr.parameters)):
                yield from visit(inside("parameters", number))
        elif isinstance(expr, p.Quotient):
            yield from visit(inside("numerator"))
            yield from visit(inside("denominator"))

    return visit(Occurrence(insn, insn.expression, types(insn.assignee)))


def _steady_groups(at: Occurrence) -> Iterator[Occurrence]:
    names = list(map(mentioned, at.operands))
    loops = [*sorted(at.insn.within_inames), *at.summed]
    for group in dict.fromkeys(tuple(n for n, used in enumerate(names) if iname not in used) for iname in loops):
        if sum(bool(names[n]) for n in group) > 1 and len(group) < len(names):
            yield replace(at, taken=group)


@by_identity
def mentioned(expr: Expr) -> frozenset[str]:
    """The names in it, those of its sums' loops included. Asking for every part of an expression takes linear time."""
    return (
        frozenset([expr.name]) if isinstance(expr, p.Variable) else frozenset().union(*map(mentioned, children(expr)))
    )


def spelling(expr: Any, names: Mapping[str, str]) -> Hashable:
    """With other `names` for some variables. Unlike an expression it tells 1 from 1.0, and 0.0 from -0.0."""
    if isinstance(expr, tuple):
        return tuple(spelling(part, names) for part in expr)
    if isinstance(expr, p.ExpressionNode) and is_dataclass(expr):
        return type(expr), *(spelling(getattr(expr, field.name), names) for field in fields(expr))
    return names.get(expr, expr) if isinstance(expr, str) else (type(expr).__name__, str(expr))


def with_part(expr: Any, path: Path, new: Expr) -> Expr:
    """`expr`, with `new` at the end of `path`."""
    if not path:
        return new
    (field, number), old = path[0], getattr(expr, path[0][0])
    if number is None:
        return replace(expr, **{field: with_part(old, path[1:], new)})
    return replace(expr, **{field: (*old[:number], with_part(old[number], path[1:], new), *old[number + 1 :])})


def in_memory_order(insn: lp.InstructionBase, loops: tuple[str, ...]) -> tuple[str, ...]:
    """Some of a statement's loops, in the order of the axes of its result that they run along."""
    axes = {name: at for at, index in enumerate(index_of(insn.assignees[0])) for name in names_in(index)}
    return tuple(sorted(loops, key=lambda iname: axes.get(iname, -1)))
