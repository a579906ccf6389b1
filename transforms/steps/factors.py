"""The step that takes factors out of sums."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import loopy as lp
import numpy as np
import pymbolic.primitives as p
from loopy.symbolic import Reduction

from loopwright.common.errors import StepError
from loopwright.ir.linear import Arithmetic, Expr, arithmetic, is_integer, names_in
from loopwright.ir.polyhedra import domain_parameters
from loopwright.ir.statements import array_name, children, subexpressions, value_of
from loopwright.ir.variables import declared_dtype
from loopwright.transforms.kernel import Names, loops_of, rewritten, summed_loops

if TYPE_CHECKING:
    from loopwright.transforms.schedule import Schedule

_LONG = 1000
"""Stands in for the length of a loop that depends on the sizes."""


def hoist(s: Schedule, inames: Names | None = None) -> lp.LoopKernel:
    """Take the factors that do not depend on a sum's loop out of that sum, and nest sums so that there are some.

        y[i] = sum((r, j), c[r] * a[r,i,j] * x[j])    ->    y[i] = sum(r, c[r] * sum(j, a[r,i,j] * x[j]))

    The loops `inames` become the inner sums, the innermost first. By default the sum that takes the least work goes
    innermost. A factor stays where the sum would be left with a narrower type.
    """
    knl = s._flat
    named = None if inames is None else loops_of(knl, inames)
    if plain := [iname for iname in named or () if iname not in summed_loops(knl)]:
        raise StepError(f"{plain[0]} is not the loop of a reduction")
    hoister = _Hoister(s, named)
    insns = [
        i.copy(expression=hoister(i.expression, i.within_inames)) if i.reduction_inames() else i
        for i in knl.instructions
    ]
    return knl.copy(instructions=insns)


class _Factor(NamedTuple):
    expr: Arithmetic
    divides: bool = False


def _factors(expr: Expr) -> Iterator[_Factor]:
    if isinstance(expr, p.Product):
        for child in expr.children:
            yield from _factors(child)
    elif isinstance(expr, p.Quotient):
        yield from _factors(expr.numerator)
        yield _Factor(expr.denominator, True)
    else:
        yield _Factor(arithmetic(expr)[0])


def _product(factors: Sequence[_Factor]) -> Arithmetic:
    """Divisors are not multiplied together, which could overflow."""
    above = tuple(factor.expr for factor in factors if not factor.divides) or (1,)
    result = above[0] if len(above) == 1 else p.Product(above)
    for factor in factors:
        result = p.Quotient(result, factor.expr) if factor.divides else result
    return result


class _Hoister:
    def __init__(self, s: Schedule, named: Sequence[str] | None) -> None:
        self.knl, self.domains, self.named = s._flat, s._domains, named

    def __call__(self, expr: Expr, around: frozenset[str]) -> Expr:
        return rewritten(expr, lambda part: self._reduction(part, around) if isinstance(part, Reduction) else None)

    def _reduction(self, expr: Reduction, around: frozenset[str]) -> Expr:
        body, loops = self(expr.expr, around.union(expr.inames)), list(expr.inames)
        while str(expr.operation) == "sum" and (choice := self._innermost(loops, list(_factors(body)))):
            inner, inside, outside = choice
            loops = [iname for iname in loops if iname not in inner]
            outside = self._guarded(outside, around.union(loops), inner)
            body = _product([*outside, _Factor(Reduction(expr.operation, inner, _product(inside), True))])
        return Reduction(expr.operation, tuple(loops), body, expr.allow_simultaneous) if loops else body

    def _loops(self, expr: Expr) -> frozenset[str]:
        """The loops along which a value may change."""
        names, writers = names_in(expr), self.knl.writer_map()
        sums = [iname for part in subexpressions(expr) if isinstance(part, Reduction) for iname in part.inames]
        filled = (self.knl.id_to_insn[id_].within_inames for name in names for id_ in writers.get(name, ()))
        return (names & self.domains.inames).union(self.domains.coupled(sums).difference(sums), *filled)

    def _innermost(
        self, loops: list[str], factors: list[_Factor]
    ) -> tuple[tuple[str, ...], list[_Factor], list[_Factor]] | None:
        """The loops to sum over first, the factors that stay inside them, and the others."""
        varies = [self._loops(factor.expr) for factor in factors]
        choices = []
        for iname in loops if self.named is None else [name for name in self.named if name in loops]:
            stays = [iname in along for along in varies]
            inner = tuple(other for other in loops if [other in along for along in varies] == stays)
            inner = tuple(other for other in inner if self.named is None or other in self.named)
            inside, outside = (
                [f for f, it in zip(factors, stays, strict=True) if it is side] for side in (True, False)
            )
            homes = (self.knl.domains[self.knl.get_home_domain_index(other)] for other in loops if other not in inner)
            holds_others = any(set(inner).intersection(domain_parameters(home)) for home in homes)
            if inside and outside and not holds_others and self._keeps_type(inside, outside, inner):
                work = frozenset().union(*(along for along in varies if iname in along))
                choices.append((math.prod(self.domains.length(i) or _LONG for i in work), (inner, inside, outside)))
        if not choices:
            return None
        return (choices[0] if self.named else min(choices, key=lambda choice: choice[0]))[1]

    def _keeps_type(self, inside: list[_Factor], outside: list[_Factor], inner: Sequence[str]) -> bool:
        if self.domains.region(inner).names & self.knl.temporary_variables.keys() and not self._is_safe(outside):
            return False
        kept, taken = ([t for factor in side for t in self._types(factor.expr)] for side in (inside, outside))
        if floats := [np.finfo(t).bits for t in kept if t.kind in "fc"]:
            # Two integer factors that came to stand side by side could overflow.
            kinds = [[{t.kind for t in self._types(factor.expr)} for factor in side] for side in (inside, outside)]
            if any(sum(bool(found) and found <= set("biu") for found in side) > 1 for side in kinds):
                return False
            return max(*floats, 32) >= max((np.finfo(t).bits for t in taken if t.kind in "fc"), default=0)
        parts = [part for factor in inside + outside for part in subexpressions(factor.expr)]
        is_whole = not any(isinstance(part, p.Call | p.Quotient | p.If | p.Comparison) for part in parts)
        is_whole &= not any(f.divides or (np.isscalar(f.expr) and not is_integer(f.expr)) for f in inside + outside)
        return is_whole and len(set(kept + taken)) == 1 and bool(kept) and kept[0].itemsize >= 4

    def _is_safe(self, factors: list[_Factor]) -> bool:
        """Whether they can be left unguarded where the bounds are data: `_guarded` would need those bounds."""
        return all(np.isscalar(factor.expr) and not factor.divides for factor in factors)

    def _types(self, expr: Expr) -> Iterator[np.dtype]:
        """The types of the values in an expression. What has no type yet is taken for single precision."""
        if isinstance(expr, p.Subscript | p.Variable):
            name = array_name(expr) if isinstance(expr, p.Subscript) else expr.name
            if name in self.knl.inames:
                yield self.knl.index_dtype.numpy_dtype
            elif name in self.knl.arg_dict or name in self.knl.temporary_variables:
                dtype = declared_dtype(self.knl.get_var_descriptor(name))
                yield from self._written_types(name) if dtype is None else [dtype]
        elif isinstance(expr, p.If):
            yield from self._types((expr.then, expr.else_))
        elif not isinstance(expr, p.Comparison):
            for child in children(expr):
                yield from self._types(child)

    def _written_types(self, name: str) -> list[np.dtype]:
        sources = [value_of(self.knl.id_to_insn[id_]) for id_ in self.knl.writer_map().get(name, ())]
        untyped = {n for n, v in self.knl.temporary_variables.items() if v.dtype in (None, lp.auto)} | {name}
        found = [dtype for source in sources if not names_in(source) & untyped for dtype in self._types(source)]
        return found or [np.dtype(np.float32)]

    def _guarded(self, factors: list[_Factor], around: frozenset[str], inner: Sequence[str]) -> list[_Factor]:
        """An empty sum is zero and reads nothing, whatever its factors are."""
        runs = self.domains.region(around.union(inner)).without(inner)
        tests = tuple(c.expr for c in runs.conditions(self.domains.region(around) & self.domains.assumptions))
        if not tests or self._is_safe(factors):
            return factors
        return [_Factor(p.If(p.LogicalAnd(tests), factor.expr, 1), factor.divides) for factor in factors]
