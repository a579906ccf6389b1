"""The parts of a reduction that several of its results share."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import pymbolic.primitives as p
from loopy.symbolic import Reduction

from loopwright.ir import statements
from loopwright.ir.linear import Expr, arithmetic, names_in
from loopwright.ir.statements import array_name, children, subexpressions, uses_of, value_of
from loopwright.kernels.planning.derived.attempt import Attempt
from loopwright.kernels.planning.derived.estimate import short_loops
from loopwright.kernels.planning.derived.structure import Nest
from loopwright.kernels.planning.derived.work import loops_moving
from loopwright.transforms.schedule import Schedule


@dataclass(frozen=True)
class Operand:
    what: str
    """As `pack` or `precompute` names it."""
    array: str
    """The first array that it reads."""
    loops: frozenset[str]
    is_array: bool = False
    is_computed: bool = False
    """Whether it takes arithmetic, and not only a load."""
    is_sum: bool = False
    scaled: str | None = None
    """With the constant factors of its product, which a table can take in at no cost."""

    def staged(self, attempt: Attempt, sweep: Sequence[str | None], suffix: str = "panel") -> str | None:
        """Compute it ahead for the loops `sweep`. Returns the table's name, which its own loops begin with."""
        name, loops = attempt.name(f"{self.array}_{suffix}"), ",".join(filter(None, sweep))
        if self.scaled and attempt.tried("", Schedule.precompute, self.scaled, loops, name=name):
            return name
        step = Schedule.pack if self.is_array else Schedule.precompute
        return name if attempt.tried(f"keep {self.what}", lambda s: step(s, self.what, loops, name=name)) else None


def operands(s: Schedule, nest: Nest, shared_along: str) -> list[Operand]:
    """The largest parts of the nest's reductions that their loops move, and that the loop `shared_along` does not."""
    knl = s._flat
    changing = {name for id_ in nest.statements for name in knl.id_to_insn[id_].assignee_var_names()}

    def is_steady(expr: Expr) -> bool:
        return shared_along not in loops_moving(s, expr) and not names_in(expr) & changing

    def search(expr: Expr, summed: frozenset[str]) -> Iterator[Expr]:
        if summed and is_steady(expr):
            has_loads = any(isinstance(part, p.Subscript) for part in subexpressions(expr))
            yield from [expr] if has_loads and loops_moving(s, expr) & summed else []
        elif isinstance(expr, p.Product) and summed:
            factors = arithmetic(*statements.operands(expr, p.Product))
            steady = [f for f in factors if is_steady(f) and loops_moving(s, f) & summed]
            groups = [p.Product(tuple(steady))] if len(steady) > 1 else steady
            for part in groups + [f for f in factors if not is_steady(f)]:
                yield from search(part, summed)
        elif isinstance(expr, Reduction):
            yield from search(expr.expr, summed.union(expr.inames))
        elif not isinstance(expr, p.Subscript):
            for child in [expr.condition] if isinstance(expr, p.If) else children(expr):
                yield from search(child, summed)

    insns = [knl.id_to_insn[id_] for id_ in nest.statements]
    found = (part for insn in insns for part in search(value_of(insn), frozenset()))
    return [_operand(s, part) for part in dict.fromkeys(found)]


def with_scales(s: Schedule, nest: Nest, found: Sequence[Operand]) -> list[Operand]:
    """Each that stands in just one product of a sum takes the constant factors of that product."""
    values = tuple(value_of(s._flat.id_to_insn[id_]) for id_ in nest.statements)
    sums = (part.expr for part in subexpressions(values) if isinstance(part, Reduction))
    terms = (term for body in sums for term in statements.operands(body, p.Sum))
    products, written = [list(statements.operands(term, p.Product)) for term in terms], s._flat.get_written_variables()

    def scaled(operand: Operand) -> Operand:
        def is_own(factor: Expr) -> bool:
            is_array = operand.is_array and isinstance(factor, p.Subscript) and array_name(factor) == operand.array
            return is_array or str(factor) == operand.what

        own = [factors for factors in products if any(map(is_own, factors))]
        scales = [f for f in own[0] if not loops_moving(s, f) and not names_in(f) & written] if len(own) == 1 else []
        if not (scales := [factor for factor in scales if factor not in (1, -1)]):
            return operand
        return replace(operand, scaled=str(p.Product(arithmetic(*scales, next(filter(is_own, own[0]))))))

    return list(map(scaled, found))


def is_bounded(nest: Nest, operand: Operand) -> bool:
    """Whether a small table of constant size holds it throughout the reductions."""
    swept = operand.loops & nest.summed
    return swept <= nest.constant and nest.count(swept) <= 1024


class Components:
    """The short loop that a tile holds whole, and the inner sums that its iterations share, as in a gradient."""

    def __init__(self, s: Schedule, nest: Nest, lane: str | None) -> None:
        self.loops, self._summed = short_loops(nest, lane), nest.summed
        shared = (operand for iname in self.loops for operand in operands(s, nest, iname) if operand.is_sum)
        self.sums = [o for o in shared if is_bounded(nest, o) and nest.count(o.loops & nest.summed) <= 8]
        self.copies = nest.count(self.sums[0].loops & nest.summed if self.sums else self.loops)
        """Accumulators for each place in the tile."""

    def build(self, attempt: Attempt) -> None:
        for iname in self.loops:
            attempt.tried(f"unroll loop {iname}", Schedule.tag, **{iname: "ilp"})
        for operand in self.sums:
            swept = sorted(operand.loops & self._summed)
            if (table := operand.staged(attempt, swept, "part")) and swept:
                tags = {**dict.fromkeys(swept, "unr"), **{f"{table}_{iname}": "ilp" for iname in swept}}
                attempt.tried(f"keep {table} in registers", Schedule.tag, **tags)


def _operand(s: Schedule, expr: Expr) -> Operand:
    array = next(array_name(part) for part in subexpressions(expr) if isinstance(part, p.Subscript))
    loops = loops_moving(s, expr)
    if isinstance(expr, Reduction):
        return Operand(expr.inames[0], array, loops.difference(expr.inames), is_computed=True, is_sum=True)
    if not isinstance(expr, p.Subscript):
        return Operand(str(expr), array, loops, is_computed=True)
    is_alone = len({access.index for _, access in uses_of(s._flat, array)}) == 1
    return Operand(array if is_alone else str(expr), array, loops, is_array=is_alone)


def stride_of(nest: Nest, operand: Operand, iname: str) -> int:
    """The widest stride of an operand's accesses along a loop."""
    uses = [use for body in nest.bodies for use in body.uses if use.strides.keys() == operand.loops]
    return max((use.strides.get(iname, 0) for use in uses), default=1)
