"""Multiply out what a short loop adds to its totals, and so part the constant tables from the data."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, NamedTuple

import loopy as lp
import numpy as np
import pymbolic.primitives as p
from loopy.symbolic import Reduction

from loopwright.common.errors import IllegalStep
from loopwright.ir.linear import Expr, Interval, Linear, names_in, rewritten, substituted
from loopwright.ir.loops import kind_of
from loopwright.ir.nest import instructions, nest
from loopwright.ir.polyhedra import Region
from loopwright.ir.statements import Instruction, all_loops, array_name, index_of, subexpressions, update_of
from loopwright.ir.value_types import FLOAT32, FLOAT64, Types
from loopwright.transforms.moved_values import is_plain

if TYPE_CHECKING:
    from loopwright.transforms.schedule import Schedule

MOST_TERMS = 1024


class Term(NamedTuple):
    """A product, summed over some ranges. The counter of the nth range is called ``<n>``."""

    known: tuple[Expr, ...] = ()
    """Numbers and elements of tables."""
    data: tuple[Expr, ...] = ()
    """Values that the loop does not write."""
    sums: tuple[Interval, ...] = ()

    def at(self, values: Mapping[str, Expr]) -> Term:
        known, data = (tuple(substituted(factor, values) for factor in side) for side in (self.known, self.data))
        return Term(known, data, self.sums)

    def summed(self, ranges: Mapping[str, Interval]) -> Term:
        counters = {loop: p.Variable(f"<{at}>") for at, loop in enumerate(ranges, len(self.sums))}
        return self.at(counters)._replace(sums=(*self.sums, *ranges.values()))


class Expansion:
    """The terms of each update in the loop `iname`, summed over that loop. Raises `IllegalStep` if there are none."""

    def __init__(self, s: Schedule, types: Types, iname: str) -> None:
        knl, self._types, self._domains, self._iname = s._flat, types, s._domains, iname
        self.body = [insn for insn in instructions(nest(knl)) if iname in insn.within_inames]
        self.inner = all_loops(*self.body).intersection(s._order[s._order.index(iname) :])
        self.outer = all_loops(*self.body) - self.inner
        self._check_loops(s)
        self.dtype = self._checked_type()
        self._written = {insn.assignee_name for insn in self.body}
        others = [insn.dependency_names() for insn in knl.instructions if iname not in insn.within_inames]
        self._scratch = (self._written & knl.temporary_variables.keys()).difference(s._domains.parameters, *others)
        self.tables = {
            name: temporary.initializer
            for name, temporary in knl.temporary_variables.items()
            if temporary.initializer is not None and name not in knl.get_written_variables()
        }
        self._terms: dict[str, list[Term]] = {}
        self.updates: dict[str, list[Term]] = {}
        """By the statement's id."""
        for insn in self.body:
            self._follow(insn)
        if not any(names_in(term.known) for terms in self.updates.values() for term in terms):
            raise IllegalStep(f"loop {iname} has no update such as `x = x + term` that depends on a constant table")

    def _ranges(self, loops: Iterable[str]) -> dict[str, Interval]:
        return {loop: self._domains.interval(loop) or (0, -1) for loop in sorted(loops)}

    def _check_loops(self, s: Schedule) -> None:
        ranges = self._ranges(self.inner)
        box = self._domains.region(self.outer) & self._domains.assumptions & Region.box(ranges)
        is_box = all(first <= last for first, last in ranges.values())
        if not is_box or not box <= self._domains.region(self.outer | self.inner):
            raise IllegalStep(f"loop {self._iname} and those inside it need constant bounds, and must not be empty")
        is_nested = all(self.outer <= insn.within_inames for insn in self.body)
        if not is_nested or not all(kind_of(s._flat, loop).is_ordered for loop in self.inner):
            raise IllegalStep(f"loop {self._iname} and those inside it must be sequential")

    def _checked_type(self) -> np.dtype:
        for insn in self.body:
            is_whole = isinstance(insn, lp.Assignment) and isinstance(insn.assignee, p.Variable | p.Subscript)
            if not is_whole or insn.predicates:
                raise IllegalStep(f"statement {insn.id} is no plain assignment, or has a condition")
        dtype, *others = {self._types(insn.assignee) for insn in self.body}
        if others or dtype not in (FLOAT32, FLOAT64):
            raise IllegalStep(f"loop {self._iname} must compute in float32 alone, or in float64 alone")
        return dtype

    def _follow(self, insn: Instruction) -> None:
        name, term = insn.assignee_name, _added_by(insn)
        if name not in self._scratch and (term is None or names_in(index_of(insn.assignee)) & self._written):
            raise IllegalStep(f"statement {insn.id} is no update such as `x = x + term`, and {name} outlives the loop")
        terms = self._terms[insn.id] = self._expanded(insn.expression if term is None else term, insn.within_inames)
        if name not in self._scratch:
            for part in (insn.assignee, *(factor for each in terms for factor in each.data)):
                if self._iname in names_in(part):
                    raise IllegalStep(f"{part} changes along loop {self._iname}, and is no constant table")
            self.updates[insn.id] = [each.summed(self._ranges([self._iname])) for each in terms]

    def _expanded(self, expr: Expr, loops: frozenset[str]) -> list[Term]:
        if is_plain(expr) or (isinstance(expr, np.floating) and expr.dtype == self.dtype):
            return [Term(known=(float(self.dtype.type(expr)),))]
        if isinstance(expr, p.Variable | p.Subscript) and _name(expr) in self._scratch:
            return self._read(expr, loops)
        if self._is_data(expr) or self._is_entry(expr):
            if self._types(expr) != self.dtype:
                raise IllegalStep(f"{expr} is no {self.dtype}, as the totals are")
            return [Term(data=(expr,)) if self._is_data(expr) else Term(known=(expr,))]
        if isinstance(expr, p.Sum):
            return _joined(term for child in expr.children for term in self._expanded(child, loops))
        if isinstance(expr, Reduction) and str(expr.operation) == "sum":
            terms = self._expanded(expr.expr, loops.union(expr.inames))
            return [term.summed(self._ranges(expr.inames)) for term in terms]
        if not isinstance(expr, p.Product):
            raise IllegalStep(f"{expr} is no sum or product of constant tables and of values that the loop only reads")
        factors = [self._expanded(child, loops) for child in expr.children]
        if sum(len(terms) > 1 or bool(terms[0].sums) for terms in factors) > 1:
            raise IllegalStep(f"{expr} multiplies two sums, whose terms might cancel if it were multiplied out")
        return [Term(*(sum(parts, ()) for parts in zip(*each, strict=True))) for each in itertools.product(*factors)]

    def _is_data(self, expr: Expr) -> bool:
        values = rewritten(expr, lambda part: 0 if isinstance(part, p.Subscript) else None)
        is_arithmetic = not any(isinstance(part, Reduction | p.Call) for part in subexpressions(expr))
        is_steady = names_in(expr).isdisjoint([*self._written, *self.tables])
        return is_arithmetic and is_steady and names_in(values).isdisjoint(self.inner)

    def _is_entry(self, expr: Expr) -> bool:
        if not isinstance(expr, p.Variable | p.Subscript) or (table := self.tables.get(_name(expr))) is None:
            return False
        index = index_of(expr)
        return len(index) == table.ndim and all(map(self._lies_in, index, ((0, n - 1) for n in table.shape)))

    def _lies_in(self, index: Expr, ends: Interval) -> bool:
        found = Linear.of(index).interval(self._domains.interval)
        return found is not None and ends[0] <= found[0] and found[1] <= ends[1]

    def _read(self, element: p.Variable | p.Subscript, loops: frozenset[str]) -> list[Term]:
        """The value of scratch, which one statement must have set and any number may have added to."""
        index, name = index_of(element), _name(element)
        refusal = IllegalStep(f"{element} must be set once and then only added to, before it is read")
        writers = [insn for insn in self.body if insn.assignee_name == name and not _is_apart(insn, index)]
        if not all(insn.id in self._terms for insn in writers):
            raise refusal
        if [at for at, insn in enumerate(writers) if _added_by(insn) is None] != [0]:
            raise refusal
        axes = [self._axes(insn, index) for insn in writers]
        around = [insn.within_inames & self.inner - {self._iname} for insn in writers]
        for loop in around[0].union(*(loops & each for each in around)):
            axis, *others = {own.get(loop) for own, each in zip(axes, around, strict=True) if loop in each}
            holds_all = all(loop in each for each in (loops, *around))
            is_own = axis is not None and (loop not in loops or Linear.of(index[axis]) == Linear.of(loop))
            if others or not (is_own or (holds_all and axis is None)):
                raise refusal
        return _joined(
            term.summed(self._ranges(each - loops - own.keys())).at({loop: index[axis] for loop, axis in own.items()})
            for insn, own, each in zip(writers, axes, around, strict=True)
            for term in self._terms[insn.id]
        )

    def _axes(self, writer: Instruction, index: tuple[Expr, ...]) -> dict[str, int]:
        """For each loop that picks which element a statement writes, its axis. One iteration must write `index`."""
        axes: dict[str, int] = {}
        for axis, (written, read) in enumerate(itertools.zip_longest(index_of(writer.assignee), index)):
            form = Linear.of(written) if written is not None and read is not None else None
            loop = next((i for i in self.inner - {self._iname, *axes} if form == Linear.of(i)), None)
            if loop and self._lies_in(read, self._ranges([loop])[loop]):
                axes[loop] = axis
            elif form is None or form.terms or form != Linear.of(read):
                raise IllegalStep(f"it is not plain which elements statement {writer.id} writes for its readers")
        return axes


def _name(element: p.Variable | p.Subscript) -> str:
    return element.name if isinstance(element, p.Variable) else array_name(element)


def _added_by(insn: Instruction) -> Expr | None:
    operation, term = update_of(insn) or ("", None)
    return term if operation == "sum" else None


def _is_apart(writer: Instruction, index: tuple[Expr, ...]) -> bool:
    forms = (map(Linear.of, each) for each in (index_of(writer.assignee), index))
    return any(not one.terms and not other.terms and one != other for one, other in zip(*forms, strict=False))


def _joined(terms: Iterable[Term]) -> list[Term]:
    """A bare zero goes. A product with zero stays, since it may be NaN."""
    found = list(terms)
    if len(found) > MOST_TERMS:
        raise IllegalStep(f"multiplying out gives over {MOST_TERMS} terms")
    return [term for term in found if term != Term(known=(0.0,))] or found[:1]
