"""Choose, by cost, the values that are better stored than computed again."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from typing import TYPE_CHECKING, NamedTuple

import loopy as lp
import numpy as np
import pymbolic.primitives as p
from loopy.symbolic import Reduction
from pymbolic import evaluate

from loopwright.ir.domains import Domains, limit, sides
from loopwright.ir.interface import size_names
from loopwright.ir.linear import Arithmetic, Expr, Linear, is_integer, names_in
from loopwright.ir.loops import Kind, in_order, kind_of
from loopwright.ir.polyhedra import Region
from loopwright.ir.statements import all_loops, children, subexpressions
from loopwright.ir.value_types import Types
from loopwright.ir.variables import shape_of
from loopwright.transforms.expressions.repeats import (
    Occurrence,
    in_memory_order,
    mentioned,
    occurrences,
    spelling,
    sums_in,
)
from loopwright.transforms.legality.ordered_reductions import ordered_reductions

if TYPE_CHECKING:
    from loopwright.transforms.schedule import Schedule

_CYCLES = {p.Sum: 0.5, p.Product: 0.25, p.Subscript: 0.5, p.If: 0.5, p.Quotient: 4.0, p.Power: 2.0, p.Call: 10.0}
"""For each further operand, in scalar code."""

_GATHER, _STORE, _NEST = 2.5, 6.0, 2000.0
"""Cycles for a read through an index array, for an element that goes to memory and back, and for one more nest."""

_LEAST_FOR_ARRAY, _LEAST_FOR_SCALAR = 3.0, 1.5
"""A value of fewer cycles is left to the compiler, and to tiles of registers."""

_LONG, _DATA = 1000, 16
"""Stand in for a size with no value, and for the length of a loop that the sizes do not bound."""

_MOST_GROWTH, _MOST_PRIVATE = 8, 4096
"""An array may be so many times the largest that its statement uses, and have so many elements if it is private."""

Span = tuple[int, Arithmetic]
"""A loop's first value, and its length."""


class Table(NamedTuple):
    """A temporary for some value."""

    key: Hashable
    """The same for all the values that it can hold."""
    dtype: np.dtype
    earlier: frozenset[str]
    """The statements that it waits for."""
    axes: dict[str, Span]
    region: Region
    """The values of those loops for which it is computed."""


@dataclass(frozen=True, eq=False)
class Use:
    """An occurrence that might be worth storing."""

    at: Occurrence
    scales: Scales
    outer: tuple[str, ...]
    """The loops around its temporary: those that the statement shares with others."""
    around: tuple[str, ...]
    moving: tuple[str, ...]
    """The other loops around it, and those of them that it depends on, in the order of the temporary's axes."""
    spent: float
    """The cycles that reading it would save."""
    price: float
    """The cycles that filling the temporary takes."""

    @cached_property
    def table(self) -> Table | None:
        """None if it cannot be computed ahead."""
        at, around, domains, sizes = self.at, set(self.around), self.scales.domains, self.scales.sizes.keys()
        axes = {iname: span for iname in self.moving if (span := self.scales.span(iname))}
        if len(axes) < len(self.moving) or (self.outer and not all(is_integer(n) for _, n in axes.values())):
            return None
        if domains.coupled(around) != around or domains.coupled(at.inner) != set(at.inner):
            return None
        region = domains.region(around).without(around - axes.keys())
        whole = region & domains.region(at.inner)
        if not whole.names <= {*sizes, *axes, *at.inner} or (dtype := at.dtype(self.scales.types)) is None:
            return None
        ordered = ordered_reductions(self.scales.types.knl, at.insn.id)
        if (earlier := self._earlier()) is None or any(set(at.inner).intersection(each.inames) for each in ordered):
            return None
        numbered = {iname: f"lw_{number}" for number, iname in enumerate((*axes, *at.inner))}
        bounds = frozenset(condition.expr for condition in whole.renamed(numbered).conditions())
        key = spelling(at.guarded, numbered), bounds, dtype, earlier, *axes.values()
        return Table(key, dtype, earlier, axes, region)

    def _earlier(self) -> frozenset[str] | None:
        """The writers of what it reads, and the barriers before it. None if it may be written at any other time."""
        knl = self.scales.types.knl
        writers = frozenset(id_ for name in mentioned(self.at.guarded) for id_ in knl.writer_map().get(name, ()))
        before = knl.recursive_insn_dep_map()[self.at.insn.id]
        barriers = (id_ for id_ in before if isinstance(knl.id_to_insn[id_], lp.BarrierInstruction))
        return writers.union(barriers) if writers <= before else None


def _saving(uses: list[Use]) -> float:
    """The generator shares what one statement holds twice."""
    return sum({(use.at.insn.id, use.at.summed): use.spent for use in uses}.values()) - uses[0].price


def most_saving(uses: Iterable[Use]) -> list[Use]:
    """The uses of the value that saves the most cycles, if any does. Only the promising are looked at closely."""
    alike, best = defaultdict(list), list[Use]()
    for use in uses:
        alike[use.price, use.outer].append(use)
    for group in sorted(alike.values(), key=_saving, reverse=True):
        if _saving(group) <= (_saving(best) if best else 0):
            break
        same = defaultdict(list)
        for use in group:
            if use.table:
                same[use.table.key].append(use)
        best = max(
            filter(None, [best, *(each for each in same.values() if _saving(each) > 0)]), key=_saving, default=[]
        )
    return best


class Scales:
    """Weighs the values in a kernel's statements, at some sizes."""

    def __init__(self, s: Schedule, types: Types, sizes: Mapping[str, int], tiled: Collection[str]) -> None:
        self.types, self.domains, self._knl, self._tiled = types, Domains(s._flat), s._flat, tiled
        self.sizes = {name: sizes.get(name, _LONG) for name in size_names(self._knl)}
        self._users = Counter(iname for insn in self._knl.instructions for iname in all_loops(insn))
        self._places = {iname: at for at, iname in enumerate(s._order)}
        self.span, self._cycles = cache(self._span), cache(self._count_cycles)

    def _span(self, iname: str) -> Span | None:
        if ends := self.domains.interval(iname):
            return ends[0], ends[1] - ends[0] + 1
        region = self.domains.region([iname])
        lower, upper = sides(region, iname)
        if len(lower) != 1 or len(upper) != 1 or not region.names - {iname} <= self.sizes.keys():
            return None
        first, end = Linear.of(limit(lower, iname)), Linear.of(limit(upper, iname))
        return None if first.terms or not end.is_affine else (first.constant, (end - first).expr)

    def _count(self, loops: Iterable[str]) -> int:
        return math.prod(self._length(span[1]) if (span := self.span(iname)) else _DATA for iname in loops)

    def _length(self, length: Expr | None) -> int:
        if length is None or not names_in(length) <= self.sizes.keys():
            return _LONG
        return max(int(evaluate(length, self.sizes)), 0)

    def _count_cycles(self, expr: Expr) -> float:
        if isinstance(expr, Reduction):
            return self._count(expr.inames) * (self._cycles(expr.expr) + _CYCLES[p.Sum])
        if isinstance(expr, p.Subscript):
            return _GATHER * any(isinstance(e, p.Subscript) for e in subexpressions(expr.index)) + _CYCLES[p.Subscript]
        own = _CYCLES.get(type(expr), 0) * max(len(getattr(expr, "children", ())) - 1, 1)
        return own + sum(map(self._cycles, children(expr)))

    def uses(self, insn: lp.Assignment) -> Iterator[Use]:
        knl = self._knl
        if insn.predicates or any(kind_of(knl, iname) is not Kind.PLAIN for iname in all_loops(insn)):
            return
        sums = sums_in(insn.expression)
        if any(self._users[iname] > 1 for iname in sums) or len(set(sums)) < len(sums):
            return
        within = in_order(insn.within_inames, self._places)
        depth = max((at + 1 for at, iname in enumerate(within) if self._users[iname] > 1), default=0)
        outer, own = within[:depth], in_memory_order(insn, within[depth:])
        variables = (knl.arg_dict.get(name) or knl.temporary_variables.get(name) for name in insn.dependency_names())
        shapes = (shape_of(knl, variable.name) for variable in variables if variable and hasattr(variable, "shape"))
        largest = max((math.prod(map(self._length, shape or ())) for shape in shapes), default=1)
        for at in occurrences(self.types, insn):
            if use := self._use(at, outer, own, _MOST_PRIVATE if outer else _MOST_GROWTH * largest):
                yield use

    def _use(self, at: Occurrence, outer: tuple[str, ...], own: tuple[str, ...], room: int) -> Use | None:
        around, names, cycles = (*own, *at.summed), mentioned(at.guarded), self._cycles(at.expr)
        moving = [iname for iname in around if iname in names]
        if cycles < (_LEAST_FOR_SCALAR if outer and not moving else _LEAST_FOR_ARRAY) or not names:
            return None
        # A compiler takes a value out of the loops inside its own, unless it holds a loop itself.
        has_sums = not at.insn.reduction_inames().difference(at.summed).isdisjoint(names)
        last = None if has_sums else around.index(moving[-1]) + 1 if moving else 0
        repeats = self._count(iname for iname in around[:last] if iname not in (*moving, *self._tiled))
        entries, load = self._count(moving), _CYCLES[p.Subscript] * bool(moving)
        if entries > room or (repeats == 1 and moving and cycles < 2 * _STORE):
            return None
        moving.sort(key=lambda iname: (iname,) == own[-1:])  # The result's fastest axis stays the fastest.
        price = entries * (cycles + (load if outer else _STORE)) + (0 if outer else _NEST)
        return Use(at, self, outer, around, tuple(moving), entries * repeats * (cycles - load), price)
