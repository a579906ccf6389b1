"""The step that drops arithmetic which changes no value."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import loopy as lp
import numpy as np
import pymbolic.primitives as p
from loopy.symbolic import Reduction

from loopwright.ir.linear import Expr, Linear, arithmetic, is_integer, names_in, rewritten
from loopwright.ir.polyhedra import Region
from loopwright.ir.statements import Instruction
from loopwright.ir.updates import SumOfUpdates
from loopwright.ir.value_types import Types, is_whole, working
from loopwright.transforms.moved_values import is_address, is_plain, sealed, settled

if TYPE_CHECKING:
    from loopwright.transforms.schedule import Schedule


def simplify(s: Schedule) -> lp.LoopKernel:
    """Drop what generators leave behind: zeros, ones, and the divisions and tests that the loops' bounds decide.

        for f in 0..3, e in 0..9:                                           for f, e:
            y[f,e] = 0.0 + 1.0*x[((0 + 10*f + e*1) % 40) // 1] + 0.0   ->       y[f,e] = 0.0 + x[10*f + e]

    Every result keeps its bits. So ``0*x`` stays, which may be NaN, and so does one ``0.0 +`` where a -0 could show.
    """
    s, types = settled(s)
    simplifier = _Simplifier(s, types)
    return s._flat.copy(instructions=list(map(simplifier.statement, s._flat.instructions)))


def _is_number(expr: Expr, value: int) -> bool:
    return (is_plain(expr) or isinstance(expr, np.floating | np.integer)) and expr == value


class _Simplifier:
    def __init__(self, s: Schedule, types: Types | None) -> None:
        self.knl, self.domains, self.types = s._flat, s._domains, types

    def statement(self, insn: Instruction) -> Instruction:
        if not isinstance(insn, lp.Assignment):
            return insn
        done = insn.with_transformed_expressions(lambda expr: rewritten(expr, self._element))
        if self.types:
            value = self._value(done.expression, self.types(insn.assignee), insn.within_inames, is_signless=False)
            done = done.copy(expression=value)
        return insn if done == insn else done

    def _element(self, expr: Expr) -> Expr | None:
        if not isinstance(expr, p.Subscript):
            return None
        index = tuple(map(self._address, expr.index_tuple))
        return expr if index == expr.index_tuple else p.Subscript(expr.aggregate, index)

    def _address(self, index: Expr) -> Expr:
        """Only its outermost sum has no width, so the terms that read data keep their own arithmetic."""
        form = Linear.of(index)
        total = sum((self._term(term) * weight for term, weight in form.terms), Linear((), form.constant))
        return index if total == form else total.expr

    def _term(self, term: Expr) -> Linear:
        if isinstance(term, p.FloorDiv | p.Remainder) and is_integer(by := term.denominator) and by > 0:
            is_division = isinstance(term, p.FloorDiv)
            if by == 1 and not is_division:
                return Linear()
            top = Linear.of(self._address(term.numerator)) if names_in(term) <= self.domains.inames else None
            if top and (ends := top.interval(self.domains.interval)) and max(map(abs, ends)) < 2**31:
                for whole in (Linear(), Linear(tuple(pair for pair in top.terms if pair[1] % by == 0))):
                    low, high = (top - whole).interval(self.domains.interval) or (0, by)
                    if low // by == high // by:
                        whole += int(low // by * by)
                        return whole // int(by) if is_division else top - whole
                return Linear.of(type(term)(top.expr, by))
        return Linear.of(rewritten(term, self._element))

    def _value(self, expr: Expr, place: np.dtype, loops: frozenset[str], *, is_signless: bool) -> Expr:
        """`is_signless` says that the sign of a zero is lost further out."""
        assert self.types
        if isinstance(expr, Reduction) and not expr.is_tuple_typed:
            starts_at_zero = str(expr.operation) == "sum" and not isinstance(expr.operation, SumOfUpdates)
            term = self._value(
                expr.expr, working(self.types(expr)), loops.union(expr.inames), is_signless=starts_at_zero
            )
            return Reduction(expr.operation, tuple(expr.inames), term, expr.allow_simultaneous)
        if isinstance(expr, p.If):
            sides = [self._value(side, place, loops, is_signless=is_signless) for side in (expr.then, expr.else_)]
            taken = self._side_taken(expr.condition, loops)
            if taken is not None and self._are_alike(sides, place) and isinstance(sides[taken], p.ExpressionNode):
                return sealed(self.types, sides[taken])
            return p.If(expr.condition, *sides)
        if isinstance(expr, p.Quotient):
            top = self._value(expr.numerator, place, loops, is_signless=is_signless)
            return p.Quotient(*arithmetic(top, self._value(expr.denominator, place, loops, is_signless=False)))
        if not isinstance(expr, p.Sum | p.Product):
            return expr
        parts, is_sum = list(expr.children), isinstance(expr, p.Sum)
        idle = [at for at, part in enumerate(parts) if _is_number(part, 0 if is_sum else 1)]
        if idle and self._are_alike(parts, place):
            positive = [at for at in idle if is_sum and math.copysign(1, parts[at]) > 0]  # type: ignore[arg-type]
            kept = positive[:1] if not is_signless and not is_whole(place) else []
            parts = [part for at, part in enumerate(parts) if at not in idle or at in kept]
            is_signless |= bool(kept)
        done = arithmetic(*(self._value(part, place, loops, is_signless=is_signless) for part in parts))
        return sealed(self.types, done[0]) if len(done) == 1 else type(expr)(done)

    def _are_alike(self, parts: Sequence[Expr], place: np.dtype) -> bool:
        """Whether no number among them lends its type to the others. Complex arithmetic has no exact identities."""
        assert self.types
        is_fraction = any(isinstance(part, float) and not part.is_integer() for part in parts)
        if place.kind not in "iuf" or place.itemsize < 4 or (is_fraction and place.itemsize < 8):
            return False
        typed = (part for part in parts if not is_plain(part) or (is_whole(place) and isinstance(part, float)))
        has_value = any(names_in(part) - self.domains.inames - self.domains.parameters for part in parts)
        return has_value and all(self.types(part) == place for part in typed)

    def _side_taken(self, condition: Expr, loops: frozenset[str]) -> int | None:
        if not isinstance(condition, p.Comparison) or not is_address(self.knl, condition):
            return None
        runs, holds = self.domains.region(loops) & self.domains.assumptions, Region.exactly(condition)
        return 0 if runs <= holds else 1 if (runs & holds).is_empty else None
