"""The step that computes once what statements or loops compute again and again."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING

import loopy as lp
import numpy as np
import pymbolic.primitives as p
from loopy.symbolic import Reduction
from pymbolic import evaluate

from loopwright.common.errors import StepError
from loopwright.ir.domains import limit, sides
from loopwright.ir.interface import size_names
from loopwright.ir.linear import Expr, Linear, is_integer, names_in
from loopwright.ir.loops import Kind, in_order, kind_of, loop_order
from loopwright.ir.polyhedra import Region, domain_inames, domain_parameters
from loopwright.ir.statements import all_loops, children, subexpressions
from loopwright.ir.tags import Staged
from loopwright.ir.value_types import Types
from loopwright.ir.variables import shape_of
from loopwright.transforms.expressions.repeats import Occurrence, in_memory_order, occurrences, spelling, with_part
from loopwright.transforms.fusion.selection import statements_named
from loopwright.transforms.kernel import Names, loops_of, pinned
from loopwright.transforms.moved_values import settled
from loopwright.transforms.step import Chosen
from loopwright.transforms.twins import renamed

if TYPE_CHECKING:
    from loopwright.transforms.schedule import Schedule

_CYCLES = {p.Sum: 0.5, p.Product: 0.25, p.Subscript: 0.5, p.If: 0.5, p.Quotient: 4.0, p.Power: 2.0, p.Call: 10.0}
"""For each further operand, in scalar code."""

_GATHER, _STORE, _NEST = 2.5, 6.0, 2000.0
"""Cycles for a read through an index array, for an element that goes to memory and back, and for one more nest."""

_CHEAP = 3.0
"""A value of fewer cycles gets no array: a tile of registers shares it as well."""

_LONG = 1000
"""Stands in for a size with no value."""

_MOST_GROWTH, _MOST_PRIVATE = 8, 4096
"""An array may be so many times the largest that its statements use, and have so many elements if it is private."""


def share(
    s: Schedule, statements: Names | None = None, *, tiled: Names = (), sizes: Mapping[str, int] | None = None
) -> Chosen:
    """Compute once, into a temporary, each value that several statements hold or that a loop repeats, if that pays.

        for e, i:                                           for e, k: y_part[e,k] = sum(j, b[k,j] * x[e,j])
            y[e,i] = sum(k, a[i,k] *                 ->     for e, i: y[e,i] = sum(k, a[i,k] * y_part[e,k])
                            sum(j, b[k,j] * x[e,j]))

    The costs of storing and of recomputing are weighed at `sizes`, by default the planned ones. Repeats by the loops
    `tiled` do not count, since a tile of registers will share those.
    """
    sizes = s.sizes if sizes is None else sizes
    if not isinstance(sizes, Mapping) or not all(map(is_integer, sizes.values())):
        raise StepError(f"sizes gives each size an integer, as in {{'n': 1000}}, which {sizes!r} does not")
    s, types = settled(s)
    knl = s._flat
    insns = [insn for insn in knl.instructions if isinstance(insn, lp.Assignment)]
    named = insns if statements is None else statements_named(knl, statements, [*insns])
    loops = loops_of(knl, tiled)
    for_sizes = dict.fromkeys(size_names(knl), _LONG) | dict(sizes)
    pending, known = {insn.id for insn in named}, dict[int, tuple[lp.Assignment, list["_Use"]]]()
    while types and (uses := _Round(s, types, for_sizes, loops).best(pending, known)):
        knl, id_ = _stored(s, uses)
        s = s._with(knl)._noting(_flat=knl)
        types, pending = Types(knl, types.callables), pending | {id_}
    return Chosen(s._with(knl), {"sizes": dict(sizes)} if sizes else {})


@dataclass(frozen=True, eq=False)
class _Use:
    """An occurrence that a temporary could stand for."""

    at: Occurrence
    key: Hashable
    """The same for all that one temporary can serve."""
    dtype: np.dtype
    outer: tuple[str, ...]
    """The loops around the temporary: those that the statement shares with others."""
    earlier: frozenset[str]
    """The statements that it waits for."""
    axes: dict[str, tuple[int, Expr]]
    """The first value and the length of each other loop that moves it."""
    region: Region
    """The values of those loops for which it is computed."""
    spent: float
    """The cycles that reading it would save."""
    price: float
    """The cycles that filling the temporary takes."""


class _Round:
    """The choice of one value."""

    def __init__(self, s: Schedule, types: Types, sizes: Mapping[str, int], tiled: Sequence[str]) -> None:
        self.s, self.knl, self.domains, self.types, self.sizes, self.tiled = s, s._flat, s._domains, types, sizes, tiled
        self.users = Counter(iname for insn in self.knl.instructions for iname in all_loops(insn))
        self.places = {iname: at for at, iname in enumerate(s._order)}
        self.barriers = frozenset(i.id for i in self.knl.instructions if isinstance(i, lp.BarrierInstruction))
        self.span, self.cycles = cache(self._span), cache(self._cycles)

    def best(self, ids: set[str], known: dict[int, tuple[lp.Assignment, list[_Use]]]) -> list[_Use]:
        """The uses of the value that saves the most. `known` keeps those of statements that have not changed."""
        alike = defaultdict(list)
        for insn in self.knl.instructions:
            if insn.id in ids and isinstance(insn, lp.Assignment):
                if id(insn) not in known:
                    known[id(insn)] = insn, list(self._uses(insn))
                for use in known[id(insn)][1]:
                    alike[use.key].append(use)

        def saving(uses: list[_Use]) -> float:  # The generator shares what one statement holds twice.
            return sum({(use.at.insn.id, use.at.summed): use.spent for use in uses}.values()) - uses[0].price

        return max((uses for uses in alike.values() if saving(uses) > 0), key=saving, default=[])

    def _span(self, iname: str) -> tuple[int, Expr] | None:
        """A loop's first value and its length, if the sizes alone bound it."""
        if ends := self.domains.interval(iname):
            return ends[0], ends[1] - ends[0] + 1
        region = self.domains.region([iname])
        lower, upper = sides(region, iname)
        if len(lower) != 1 or len(upper) != 1 or not region.names - {iname} <= size_names(self.knl):
            return None
        first, end = Linear.of(limit(lower, iname)), Linear.of(limit(upper, iname))
        return None if first.terms or not end.is_affine else (first.constant, (end - first).expr)

    def _count(self, loops: Iterable[str]) -> int:
        return math.prod(self._length(span[1]) if (span := self.span(iname)) else 16 for iname in loops)

    def _length(self, length: Expr | None) -> int:
        return _LONG if length is None or names_in(length) - self.sizes.keys() else max(evaluate(length, self.sizes), 0)

    def _cycles(self, expr: Expr) -> float:
        if isinstance(expr, Reduction):
            return self._count(expr.inames) * (self.cycles(expr.expr) + _CYCLES[p.Sum])
        if isinstance(expr, p.Subscript):
            return _GATHER * any(isinstance(e, p.Subscript) for e in subexpressions(expr.index)) + _CYCLES[p.Subscript]
        own = _CYCLES.get(type(expr), 0) * max(len(getattr(expr, "children", ())) - 1, 1)
        return own + sum(map(self.cycles, children(expr)))

    def _uses(self, insn: lp.Assignment) -> Iterator[_Use]:
        if insn.predicates or any(kind_of(self.knl, iname) is not Kind.PLAIN for iname in all_loops(insn)):
            return
        sums = [i for part in subexpressions(insn.expression) if isinstance(part, Reduction) for i in part.inames]
        if any(self.users[iname] > 1 for iname in sums) or len(set(sums)) < len(sums):
            return
        within = in_order(insn.within_inames, self.places)
        depth = max((at + 1 for at, iname in enumerate(within) if self.users[iname] > 1), default=0)
        outer, own = within[:depth], in_memory_order(insn, within[depth:])
        shapes = (shape_of(self.knl, name) for name in insn.dependency_names() if self._is_array(name))
        largest = max((math.prod(map(self._length, shape or ())) for shape in shapes), default=1)
        for at in occurrences(self.types, insn):
            if use := self._use(at, outer, own, _MOST_PRIVATE if outer else _MOST_GROWTH * largest):
                yield use

    def _is_array(self, name: str) -> bool:
        return hasattr(self.knl.arg_dict.get(name) or self.knl.temporary_variables.get(name), "shape")

    def _use(self, at: Occurrence, outer: tuple[str, ...], own: tuple[str, ...], room: int) -> _Use | None:
        around, names, cycles = (*own, *at.summed), names_in(at.guarded), self.cycles(at.expr)
        moving = [iname for iname in around if iname in names]
        if cycles < (_CHEAP if moving or not outer else 1.5) or not names:
            return None
        # A compiler takes a value out of the loops inside its own, unless it holds a loop itself.
        last = around.index(moving[-1]) + 1 if moving else 0
        repeats = self._count(i for i in around[: None if at.inner else last] if i not in (*moving, *self.tiled))
        entries, each = self._count(moving), _CYCLES[p.Subscript] * bool(moving)
        spent = entries * repeats * (cycles - each)
        price = entries * (cycles + (each if outer else _STORE)) + (0 if outer else _NEST)
        if entries > room or spent * 8 < price or (repeats == 1 and moving and cycles < 2 * _STORE):
            return None
        if own and own[-1] in moving:  # The result's fastest axis stays the fastest.
            moving.sort(key=lambda iname: iname == own[-1])
        axes = {iname: span for iname in moving if (span := self.span(iname))}
        if len(axes) < len(moving) or (outer and not all(is_integer(length) for _, length in axes.values())):
            return None
        tied = self.domains.coupled(around) - set(around), self.domains.coupled(at.inner) - set(at.inner)
        region = self.domains.region(around).without(set(around) - set(moving))
        if any(tied) or not region.names <= size_names(self.knl).union(moving):
            return None
        if not self.domains.region(at.inner).names <= size_names(self.knl).union(at.inner):
            return None
        if (dtype := at.dtype(self.types)) is None or (earlier := self._writers_before(at)) is None:
            return None
        numbered = {iname: f"lw_{number}" for number, iname in enumerate((*moving, *at.inner))}
        bounds = (region & self.domains.region(at.inner)).renamed(numbered).conditions()
        key = spelling(at.guarded, numbered), frozenset(c.expr for c in bounds), dtype, outer, earlier, *axes.values()
        return _Use(at, key, dtype, outer, earlier, axes, region, spent, price)

    def _writers_before(self, at: Occurrence) -> frozenset[str] | None:
        """The statements that its value waits for. None if the kernel may write what it reads at any other time."""
        before = self.knl.recursive_insn_dep_map()[at.insn.id] if self.barriers or self._writers(at) else frozenset()
        return self._writers(at) | (self.barriers & before) if self._writers(at) <= before else None

    def _writers(self, at: Occurrence) -> frozenset[str]:
        return frozenset(id_ for name in names_in(at.guarded) for id_ in self.knl.writer_map().get(name, ()))


def _stored(s: Schedule, uses: Sequence[_Use]) -> tuple[lp.LoopKernel, str]:
    """With a statement that fills a temporary for `uses`, and that statement's id."""
    knl, first = s._flat, uses[0]
    fresh = knl.get_var_name_generator()
    name = fresh(f"{first.at.insn.assignee_name.partition('_part')[0]}_part")
    twins = {iname: fresh(f"{name}_dim_{axis}") for axis, iname in enumerate(first.axes)}

    def element(use: _Use, names: Mapping[str, str]) -> Expr:
        index = tuple((Linear.of(names.get(iname, iname)) - start).expr for iname, (start, _) in use.axes.items())
        return p.Subscript(p.Variable(name), index) if index else p.Variable(name)

    value = renamed(first.at.guarded, {}, {iname: p.Variable(twin) for iname, twin in twins.items()})
    fill = lp.Assignment(
        element(first, twins),
        value,
        id=knl.get_instruction_id_generator()(name),
        within_inames=frozenset([*first.outer, *twins.values()]),
        depends_on=first.earlier,
        depends_on_is_final=True,
    )
    edited: dict[str, lp.Assignment] = {}
    for use in sorted(uses, key=lambda use: -len(use.at.path)):
        insn = edited.get(use.at.insn.id, use.at.insn)
        expression = with_part(insn.expression, use.at.path, use.at.node_with(element(use, {})))
        edited[insn.id] = insn.copy(expression=expression, depends_on=insn.depends_on | {fill.id})
    insns = [edited.get(insn.id, insn) for insn in knl.instructions]
    insns.insert(next(at for at, insn in enumerate(insns) if insn.id in edited), fill)
    temporary = lp.TemporaryVariable(
        name,
        first.dtype,
        shape=tuple(length for _, length in first.axes.values()),
        address_space=lp.AddressSpace.GLOBAL if twins and not first.outer else lp.auto,
        tags=frozenset({Staged()} if first.outer and twins else ()),
    )
    gone = {iname for use in uses for iname in use.at.inner} - all_loops(*insns)
    gone -= {iname for domain in knl.domains for iname in domain_parameters(domain)}
    domains = [domain for domain in knl.domains if not gone >= set(domain_inames(domain) or [None])]
    domains += [first.region.renamed(twins).to_domain([*twins.values()])] if twins else []
    left = {iname for domain in domains for iname in domain_inames(domain)}
    knl = knl.copy(
        domains=domains,
        inames={iname: each for iname, each in knl.inames.items() if iname in left},
        instructions=insns,
        temporary_variables={**knl.temporary_variables, name: temporary},
    )
    return pinned(knl, loop_order(knl, [(*first.outer, *twins.values())])), fill.id
