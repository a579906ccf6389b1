"""The step that sums products of constant tables before the kernel runs."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import loopy as lp
import numpy as np
import pymbolic.primitives as p
from loopy.symbolic import Reduction
from pymbolic import evaluate

from loopwright.common.errors import IllegalStep, StepError
from loopwright.ir.linear import Expr, Interval, Linear, arithmetic, names_in, substituted
from loopwright.ir.statements import Instruction, all_loops
from loopwright.ir.updates import reduction_of
from loopwright.transforms.expressions.terms import Expansion, Term
from loopwright.transforms.kernel import loop_of, new_name, summed_loops, with_loop
from loopwright.transforms.moved_values import settled
from loopwright.transforms.steps.updates import needed_types

if TYPE_CHECKING:
    from loopwright.transforms.schedule import Schedule

MOST_ENTRIES = 1 << 16
_MOST_PRODUCTS = 1 << 23


def fold_tables(s: Schedule, iname: str) -> lp.LoopKernel:
    """Sum a loop's products of constant tables now, so that the loop goes. Nothing else may change along it.

        for q:                                  for j:
            t = sum(i, a[q,i] * u[i])     ->        y[j] += g * sum(i, table[j,i] * u[i])
            for j: y[j] += a[q,j] * g * t

    Here ``table[j,i]`` holds ``sum(q, a[q,j] * a[q,i])``. The loop must be linear in each sum that it holds.
    """
    s = settled(s)[0]
    found = expansion(s, iname)
    knl, ids, new_id = s._flat, {insn.id for insn in found.body}, s._flat.get_instruction_id_generator()
    if sum(each.entries for _, each in contractions(s, found)) > MOST_ENTRIES:
        raise IllegalStep(f"the new tables would have over {MOST_ENTRIES:,} entries")
    fills: list[Instruction] = []
    terms = defaultdict[str, list[Expr]](list)
    for id_, each in contractions(s, found):
        knl, name, term = _with_sum(knl, found, each, knl.id_to_insn[id_].assignee_name)
        terms[id_].append(term)
        targets = (p.Subscript(p.Variable(name), (at,)) for at in range(len(each.weights)))
        pairs = zip(targets, each.weights.values(), strict=True)
        fills += [lp.Assignment(at, _weight(parts), new_id(name), within_inames=found.outer) for at, parts in pairs]
    updates = [
        insn.copy(
            id=new_id(f"{insn.id}_folded"),
            expression=p.Sum(arithmetic(insn.assignee, *terms[insn.id])),
            within_inames=insn.within_inames - {iname},
        )
        for insn in found.body
        if insn.id in terms
    ]
    return _without_idle(_replaced(knl, ids, [*fills, *updates]), found)


def expansion(s: Schedule, iname: str) -> Expansion:
    s, types = settled(s)
    if loop_of(s._flat, iname) in summed_loops(s._flat) or iname not in s._order:
        raise StepError(f"{iname} must be a loop around statements, and not that of a reduction")
    if not s._flat.options.allow_fp_reordering:
        raise IllegalStep("the kernel's option allow_fp_reordering is off, and folding changes how sums round")
    return Expansion(s, types or needed_types(s), iname)


_Constant = frozenset[tuple[Term, int]]
"""A sum of terms with no data, each with how often it occurs."""


class Contraction(NamedTuple):
    """The terms of an update that share their `moving` factors, as a sum of weights times constants times those."""

    moving: tuple[Expr, ...]
    """The data that inner loops go through."""
    sums: dict[str, Interval]
    """The counters that they use, whose sums are left for the kernel."""
    loops: dict[str, Interval]
    """The loops around the update on which the constants depend."""
    weights: dict[_Constant, list[tuple[Expr, ...]]]
    """For each constant, the products of other data that it multiplies."""

    @property
    def entries(self) -> int:
        return len(self.weights) * math.prod(_lengths([*self.loops.values(), *self.sums.values()]))


def contractions(s: Schedule, found: Expansion) -> Iterable[tuple[str, Contraction]]:
    """Each with the id of its update."""
    for id_, terms in found.updates.items():
        sorts: dict[
            tuple[tuple[Expr, ...], tuple[tuple[str, Interval], ...]], dict[tuple[Expr, ...], Counter[Term]]
        ] = {}
        for term in terms:
            data, sums = sorted(term.data, key=str), _counters(term)
            moving = tuple(factor for factor in data if names_in(factor) & {*found.inner, *sums})
            left = tuple(pair for pair in sums.items() if pair[0] in names_in(moving))
            constants = sorts.setdefault((moving, left), defaultdict(Counter))
            constant = Term(known=tuple(sorted(term.known, key=str)), sums=term.sums)
            constants[tuple(factor for factor in data if factor not in moving)][constant] += 1
        for (moving, left), constants in sorts.items():
            weights = defaultdict(list)
            for product, counts in constants.items():
                weights[frozenset(counts.items())].append(product)
            used = names_in(tuple(term.known for counts in constants.values() for term in counts))
            loops = {
                loop: s._domains.interval(loop) or (0, 0) for loop in (*s._order, *sorted(found.outer)) if loop in used
            }
            yield id_, Contraction(moving, dict(left), loops, weights)


def _counters(term: Term) -> dict[str, Interval]:
    return {f"<{at}>": ends for at, ends in enumerate(term.sums)}


def _lengths(ranges: Iterable[Interval]) -> list[int]:
    return [last - first + 1 for first, last in ranges]


def _weight(products: Sequence[tuple[Expr, ...]]) -> Expr:
    terms = [p.Product(arithmetic(*each)) if len(each) > 1 else (*each, 1)[0] for each in products]
    return p.Sum(arithmetic(*terms)) if len(terms) > 1 else terms[0]


def _values(found: Expansion, constant: _Constant, kept: Mapping[str, Interval]) -> np.ndarray:
    """A constant at every value of the counters `kept`."""
    total = np.zeros(_lengths(kept.values()))
    for term, count in sorted(constant, key=str):
        ranges = {**kept, **_counters(term)}
        if math.prod(shape := _lengths(ranges.values())) > _MOST_PRODUCTS:
            raise IllegalStep(f"one sum of the tables takes over {_MOST_PRODUCTS:,} products")
        grids = np.ix_(*(np.arange(first, last + 1) for first, last in ranges.values()))
        context, product = found.tables | dict(zip(ranges, grids, strict=True)), np.full(shape, float(count))
        for factor in term.known:
            product *= evaluate(factor, context)
        total += product.sum(axis=tuple(range(len(kept), len(ranges))))
    return total


def _with_sum(knl: lp.LoopKernel, found: Expansion, each: Contraction, total: str) -> tuple[lp.LoopKernel, str, Expr]:
    """Declare the table, the weights and the loops of a contraction. Also returns the weights' name, and the sum."""
    with np.errstate(all="ignore"):
        slices = [_values(found, constant, each.loops | each.sums) for constant in each.weights]
        values = np.stack(slices, axis=len(each.loops)).astype(found.dtype)
    if not np.isfinite(values).all():
        raise IllegalStep("a sum of the tables is not finite")
    table, weights, which = (new_name(knl, None, f"{total}_{part}") for part in ("table", "weights", "term"))
    declared = {
        table: lp.TemporaryVariable(
            table, found.dtype, values.shape, lp.AddressSpace.GLOBAL, initializer=values, read_only=True
        ),
        weights: lp.TemporaryVariable(weights, found.dtype, (len(slices),), lp.AddressSpace.PRIVATE),
    }
    knl = with_loop(knl.copy(temporary_variables={**knl.temporary_variables, **declared}), which, (0, len(slices) - 1))
    counters: dict[str, Expr] = {}
    for counter, ends in each.sums.items():
        counters[counter] = p.Variable(loop := new_name(knl, None, f"{total}_source"))
        knl = with_loop(knl, loop, ends)
    axes = {**each.loops, which: (0, 0), **each.sums}
    entry = p.Subscript(p.Variable(table), tuple((Linear.of(loop) - first).expr for loop, (first, _) in axes.items()))
    term = substituted(_weight([(entry, *each.moving)]), counters)
    adding = reduction_of("sum", found.dtype)
    term = Reduction(adding, tuple(map(str, counters.values())), term) if counters else term
    weight = p.Subscript(p.Variable(weights), (p.Variable(which),))
    return knl, weights, Reduction(adding, (which,), p.Product(arithmetic(weight, term)))


def _replaced(knl: lp.LoopKernel, ids: set[str], new: list[Instruction]) -> lp.LoopKernel:
    """With `new`, one after another, in place of the statements `ids`."""
    waits = frozenset().union(*(knl.id_to_insn[id_].depends_on for id_ in ids)) - ids
    for at, insn in enumerate(new):
        new[at] = insn.copy(depends_on=waits, depends_on_is_final=True, no_sync_with=frozenset())
        waits = frozenset([insn.id])

    def kept(insn: Instruction) -> Instruction:
        exempt = frozenset(pair for pair in insn.no_sync_with if pair[0] not in ids)
        later = insn.depends_on - ids | waits if insn.depends_on & ids else insn.depends_on
        return insn.copy(depends_on=later, no_sync_with=exempt)

    first = min(at for at, insn in enumerate(knl.instructions) if insn.id in ids)
    others = [kept(insn) for insn in knl.instructions if insn.id not in ids]
    return knl.copy(instructions=[*others[:first], *new, *others[first:]])


def _without_idle(knl: lp.LoopKernel, found: Expansion) -> lp.LoopKernel:
    """Without the loops and temporaries that only the old statements used."""
    had, has = (frozenset().union(*(i.dependency_names() for i in each)) for each in (found.body, knl.instructions))
    idle = found.inner - all_loops(*knl.instructions)
    kept = {name: each for name, each in knl.temporary_variables.items() if name in has or name not in had}
    chains = (tuple(iname for iname in chain if iname not in idle) for chain in knl.loop_priority)
    return lp.remove_unused_inames(knl.copy(temporary_variables=kept, loop_priority=frozenset(chains)), idle)
