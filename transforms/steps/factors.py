"""The step that takes factors out of sums."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import loopy as lp
import numpy as np
import pymbolic.primitives as p
from loopy.symbolic import Reduction, TypeCast

from loopwright.common.errors import IllegalStep, StepError
from loopwright.ir.linear import Arithmetic, Expr, arithmetic, names_in, rewritten
from loopwright.ir.polyhedra import domain_parameters
from loopwright.ir.statements import Instruction, subexpressions
from loopwright.ir.updates import SumOfUpdates, keeps_its_rounding
from loopwright.ir.value_types import FLOAT32, Types, combined, is_whole, precision_of, working
from loopwright.transforms.kernel import Names, loops_of, summed_loops
from loopwright.transforms.moved_values import is_plain, places, sealed, settled

if TYPE_CHECKING:
    from loopwright.transforms.schedule import Schedule

_Places = Mapping[Expr, np.dtype]

_LONG = 1000
"""Stands in for the length of a loop that depends on the sizes."""


def hoist(s: Schedule, inames: Names | None = None) -> lp.LoopKernel:
    """Take the factors that do not depend on a sum's loop out of that sum, and nest sums so that there are some.

        y[i] = sum((r, j), c[r] * a[r,i,j] * x[j])    ->    y[i] = sum(r, c[r] * sum(j, a[r,i,j] * x[j]))

    The loops `inames` become the inner sums, the innermost first. By default the sum that takes the least work goes
    innermost. A factor stays where the sum would be left with a narrower type.
    """
    s, types = settled(s)
    knl = s._flat
    named = None if inames is None else loops_of(knl, inames)
    if plain := [iname for iname in named or () if iname not in summed_loops(knl)]:
        raise StepError(f"{plain[0]} is not the loop of a reduction")
    hoister = _Hoister(s, named, types)
    return knl.copy(instructions=[hoister.statement(i) if i.reduction_inames() else i for i in knl.instructions])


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
    def __init__(self, s: Schedule, named: Sequence[str] | None, types: Types | None) -> None:
        self.knl, self.domains, self.named, self.types = s._flat, s._domains, named, types

    def statement(self, insn: Instruction) -> Instruction:
        found = dict(places(self.types, insn)) if self.types else {}
        return insn.copy(expression=self._within(insn.expression, insn.within_inames, found, ()))

    def _within(self, expr: Expr, around: frozenset[str], found: _Places, terms: Collection[Expr]) -> Expr:
        """`terms` are the factors of a sum's term, in which the sign of a zero is lost."""

        def change(part: Expr) -> Expr | None:
            if not isinstance(part, Reduction):
                return None
            result = self._reduction(part, around, found)
            if isinstance(result, Reduction):
                return result
            dtype = working(self.types(part)) if self.types else FLOAT32
            if is_whole(dtype):
                return TypeCast(dtype, result) if found[part] != dtype or part not in (expr, *terms) else result
            is_signless = part in terms or isinstance(part.operation, SumOfUpdates)
            return result if is_signless else p.Sum(arithmetic(result, 0))  # Such a sum is never -0.

        return rewritten(expr, change)

    def _reduction(self, expr: Reduction, around: frozenset[str], found: _Places) -> Expr:
        is_sum, loops = str(expr.operation) == "sum", list(expr.inames)
        terms = [factor.expr for factor in _factors(expr.expr) if not factor.divides] if is_sum else []
        body, place = self._within(expr.expr, around.union(loops), found, terms), found.get(expr, FLOAT32)
        while is_sum and (choice := self._innermost(loops, list(_factors(body)), place)):
            inner, inside, outside = choice
            loops = [iname for iname in loops if iname not in inner]
            outside = self._guarded(outside, around.union(loops), inner)
            term = sealed(self.types, _product(inside))
            body = _product([*outside, _Factor(Reduction(expr.operation, inner, term, True))])
        return Reduction(expr.operation, tuple(loops), body, expr.allow_simultaneous) if loops else body

    def _loops(self, expr: Expr) -> frozenset[str]:
        """The loops along which a value may change."""
        names, writers = names_in(expr), self.knl.writer_map()
        sums = [iname for part in subexpressions(expr) if isinstance(part, Reduction) for iname in part.inames]
        filled = (self.knl.id_to_insn[id_].within_inames for name in names for id_ in writers.get(name, ()))
        return (names & self.domains.inames).union(self.domains.coupled(sums).difference(sums), *filled)

    def _innermost(
        self, loops: list[str], factors: list[_Factor], place: np.dtype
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
            if inside and outside and not holds_others and self._keeps_type(inside, outside, inner, place):
                work = frozenset().union(*(along for along in varies if iname in along))
                choices.append((math.prod(self.domains.length(i) or _LONG for i in work), (inner, inside, outside)))
        if not choices:
            return None
        return (choices[0] if self.named else min(choices, key=lambda choice: choice[0]))[1]

    def _keeps_type(self, inside: list[_Factor], outside: list[_Factor], inner: Sequence[str], place: np.dtype) -> bool:
        if self.domains.region(inner).names & self.knl.temporary_variables.keys() and not self._is_safe(outside):
            return False
        if keeps_its_rounding(self.knl, "sum", _product(inside + outside)):
            raise IllegalStep("the kernel's option allow_fp_reordering is off, and hoisting changes how a sum rounds")
        if self.types is None:
            return True
        kept, taken = (
            [working(self.types(f.expr)) for f in side if not is_plain(f.expr)] for side in (inside, outside)
        )
        if floats := [dtype for dtype in kept if not is_whole(dtype)]:
            # Integers that came to stand side by side, or apart, would wrap around differently.
            is_wider = precision_of(combined(kept + taken)) != precision_of(combined(floats))
            is_cut = is_whole(place) and not all(isinstance(f.expr, p.Subscript | p.Variable) for f in outside)
            return sum(map(is_whole, kept + taken)) < 2 and not is_wider and not is_cut
        whole = working(self.types(_product(inside + outside)))
        # Beside the sum, plain numbers and counters would take the type of its result.
        are_loads = all(isinstance(f.expr, p.Subscript) for f in outside)
        return {whole} == set(kept + taken) and bool(kept) and (place == whole or (are_loads and is_whole(place)))

    def _is_safe(self, factors: list[_Factor]) -> bool:
        """Whether they can be left unguarded where the bounds are data: `_guarded` would need those bounds."""
        return all(np.isscalar(factor.expr) and not factor.divides for factor in factors)

    def _guarded(self, factors: list[_Factor], around: frozenset[str], inner: Sequence[str]) -> list[_Factor]:
        """An empty sum is zero and reads nothing, whatever its factors are."""
        runs = self.domains.region(around.union(inner)).without(inner)
        tests = tuple(c.expr for c in runs.conditions(self.domains.region(around) & self.domains.assumptions))
        if not tests or self._is_safe(factors):
            return factors
        return [_Factor(p.If(p.LogicalAnd(tests), factor.expr, 1), factor.divides) for factor in factors]
