"""Integer expressions as weighted sums of terms, which is how indices and bounds are analysed and printed."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeGuard, cast

import numpy as np
import pymbolic.primitives as p
from loopy.symbolic import UncachedIdentityMapper, get_dependencies
from pymbolic.typing import ArithmeticExpression, Expression, Integer

from loopwright.common.memo import by_identity

Expr = Expression
"""A pymbolic expression, a plain number, or a tuple of those."""

Arithmetic = ArithmeticExpression
"""An `Expr` that can be a term or a factor, which a tuple cannot."""

Interval = tuple[int, int]
"""The least and the greatest value."""


@by_identity
def names_in(expr: Expr) -> frozenset[str]:
    return get_dependencies(expr)


def is_integer(value: object) -> TypeGuard[Integer]:
    return isinstance(value, int | np.integer)


def arithmetic(*operands: Expr) -> tuple[Arithmetic, ...]:
    """As the children of a sum or a product. pymbolic's types allow a tuple in many places that never hold one."""
    return cast("tuple[Arithmetic, ...]", operands)


class _Rewriter(UncachedIdentityMapper):
    """loopy's other mappers remember what they have seen, and take ``i + 1.0`` for ``i + 1``."""

    def __init__(self, change: Callable[[Expr], Expr | None]) -> None:
        self._change = change

    def __call__(self, expr: Expr) -> Expr:
        changed = self._change(expr)
        return super().__call__(expr) if changed is None else changed

    rec = __call__


def rewritten(expr: Expr, change: Callable[[Expr], Expr | None]) -> Expr:
    """Replace, from the top down, each subexpression for which `change` returns something."""
    return _Rewriter(change)(expr)


def substituted(expr: Expr, values: Mapping[str, Expr]) -> Expr:
    return rewritten(expr, lambda e: values.get(e.name) if isinstance(e, p.Variable) else None)


def in_bounds(index: Sequence[Expr], shape: Sequence[Expr]) -> tuple[p.Comparison, ...]:
    """The comparisons that put a subscript inside an array."""
    pairs = zip(index, shape, strict=True)
    return tuple(p.Comparison(i, operator, end) for i, n in pairs for operator, end in ((">=", 0), ("<", n)))


@dataclass(frozen=True)
class Linear:
    """``constant + sum(weight * term)``. A term is a variable, or whatever else is not linear, such as ``i // 2``."""

    terms: tuple[tuple[Arithmetic, int], ...] = ()
    constant: int = 0

    @staticmethod
    def of(expr: Linear | Expr | str) -> Linear:
        if isinstance(expr, Linear):
            return expr
        if is_integer(expr):
            return Linear((), int(expr))
        if isinstance(expr, str):
            return Linear(((p.Variable(expr), 1),))
        if isinstance(expr, p.Sum | p.Product):
            return Linear._of_compound(expr)
        return Linear(((cast("Arithmetic", expr), 1),))

    @staticmethod
    @by_identity
    def _of_compound(expr: p.Sum | p.Product) -> Linear:
        if isinstance(expr, p.Sum):
            return sum((Linear.of(child) for child in expr.children), Linear())
        weight, varying = 1, []
        for factor in map(Linear.of, expr.children):
            if factor.terms:
                varying.append(factor)
            else:
                weight *= factor.constant
        if len(varying) < 2:
            return (varying[0] if varying else Linear((), 1)) * weight
        return Linear(((p.Product(tuple(factor.expr for factor in varying)), 1),)) * weight

    def __add__(self, other: Linear | Expr) -> Linear:
        other = Linear.of(other)
        weights = dict(self.terms)
        for term, weight in other.terms:
            weights[term] = weights.get(term, 0) + weight
        terms = sorted(((t, w) for t, w in weights.items() if w), key=lambda pair: (-pair[1], _order(pair[0])))
        return Linear(tuple(terms), self.constant + other.constant)

    def __mul__(self, factor: int) -> Linear:
        return Linear(tuple((term, weight * factor) for term, weight in self.terms), self.constant * factor) + 0

    def __sub__(self, other: Linear | Expr) -> Linear:
        return self + Linear.of(other) * -1

    def __floordiv__(self, divisor: int) -> Linear:
        """For a `divisor` of every weight and of the constant."""
        return Linear(tuple((term, weight // divisor) for term, weight in self.terms), self.constant // divisor)

    def weight(self, name: str) -> int:
        return next((w for term, w in self.terms if isinstance(term, p.Variable) and term.name == name), 0)

    def without(self, name: str) -> Linear:
        return self - Linear.of(name) * self.weight(name)

    def substituted(self, values: Mapping[str, Linear | int]) -> Linear:
        """Replace variables that stand as terms of their own."""
        result = self
        for name, value in values.items():
            result += (Linear.of(value) - Linear.of(name)) * self.weight(name)
        return result

    @property
    def is_affine(self) -> bool:
        return all(isinstance(term, p.Variable) for term, _ in self.terms)

    @cached_property
    def names(self) -> frozenset[str]:
        return frozenset().union(*({t.name} if isinstance(t, p.Variable) else names_in(t) for t, _ in self.terms))

    @cached_property
    def expr(self) -> Arithmetic:
        parts = [term if weight == 1 else p.Product((weight, term)) for term, weight in self.terms]
        if self.constant or not parts:
            parts.append(self.constant)
        return parts[0] if len(parts) == 1 else p.Sum(tuple(parts))

    def interval(self, bounds: Callable[[str], Interval | None]) -> Interval | None:
        """Its range, if it is quasi-affine in variables that all have `bounds`."""
        low = high = self.constant
        for term, weight in self.terms:
            ends = bounds(term.name) if isinstance(term, p.Variable) else None
            if isinstance(term, p.FloorDiv | p.Remainder) and is_integer(term.denominator) and term.denominator > 0:
                top, by = Linear.of(term.numerator).interval(bounds), int(term.denominator)
                ends = top and ((top[0] // by, top[1] // by) if isinstance(term, p.FloorDiv) else (0, by - 1))
            if ends is None:
                return None
            low += min(weight * end for end in ends)
            high += max(weight * end for end in ends)
        return low, high

    def text(self, show: Callable[[Expr], str]) -> str:
        """Print it, given a way to print one term as an operand."""
        return signed_sum([(show(term), weight) for term, weight in self.terms], self.constant)


def signed_sum(terms: Sequence[tuple[str, int]], constant: int, times: str = " * ") -> str:
    """Such as ``2 * i - j - 1``, from terms and their weights. What is subtracted comes last."""
    parts = [(weight, term if abs(weight) == 1 else f"{abs(weight)}{times}{term}") for term, weight in terms]
    if constant or not parts:
        parts.append((constant, str(abs(constant))))
    (sign, first), *rest = sorted(parts, key=lambda part: part[0] < 0)
    return "-" * (sign < 0) + first + "".join(f" {'-' if weight < 0 else '+'} {part}" for weight, part in rest)


def _order(term: Expr) -> str:
    return term.name if isinstance(term, p.Variable) else _text(term)


@by_identity
def _text(term: Expr) -> str:
    return f"~{term}"
