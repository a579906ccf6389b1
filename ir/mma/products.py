"""Take the term of a sum apart into the operands of matrix products.

The step `mma` leaves a plain sum whose rows lie on l.1, and whose columns lie on l.0 and in vectors of two. Here the
last two loops become one, `column`, so that an operand can be read for a column that another lane holds.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import loopy as lp
import numpy as np
import pymbolic.primitives as p
from loopy.symbolic import Reduction, TypeCast

from loopwright.common.dtypes import is_half
from loopwright.common.errors import BuildError
from loopwright.ir.domains import Domains
from loopwright.ir.interface import size_names
from loopwright.ir.linear import Expr, Interval, Linear, arithmetic, names_in, rewritten
from loopwright.ir.loops import Kind, axis_of, kind_of, private_along
from loopwright.ir.mma.fragments import INSTRUCTIONS, PAIR, QUAD, QUADS
from loopwright.ir.polyhedra import Region
from loopwright.ir.statements import operands, subexpressions
from loopwright.ir.tags import TensorCores
from loopwright.ir.value_types import FLOAT32, FLOAT64, Types, is_whole


@dataclass(frozen=True)
class Operand:
    value: Expr
    line: str
    """The loop that picks its row, or its column."""
    tiles: tuple[str, ...]
    """The tile loops along which it changes."""
    region: Region
    """Where the sum reads it."""
    is_zeroed: bool
    """Whether it has to be zero outside `region`. If not, the other operand is zero there."""
    is_split: bool
    """Whether it is float32, and goes in as several halves that add up to it."""


@dataclass(frozen=True)
class Product:
    left: Operand
    right: Operand
    dtype: np.dtype
    """Of the operands. float32 stands for TF32."""
    depth: int
    terms: Interval
    """The values of the sum's loop. In a banded product they count along the band."""
    is_exact: bool
    """Whether it gives what the sum gives even where an operand is not finite, or is out of the range of halves."""


def tag_of(knl: lp.LoopKernel, iname: str) -> TensorCores | None:
    """None also where a later step has given the loop another way to run."""
    tag = next(iter(knl.iname_tags_of_type(iname, TensorCores)), None)
    return tag if tag and kind_of(knl, iname) is Kind.UNROLLED else None


def warp_loops(knl: lp.LoopKernel, loops: frozenset[str], iname: str) -> tuple[str, str, str]:
    """Among the loops around the sum over `iname`, those of a quad's lanes, of the rows, and of a lane's columns."""
    items = {axis_of(knl, loop): loop for loop in loops if kind_of(knl, loop) is Kind.ITEM}
    pair = next((loop for loop in loops if kind_of(knl, loop) is Kind.LANES), None)
    if pair is None or not {0, 1} <= items.keys():
        raise BuildError(f"the sum over {iname} is on tensor cores, so its loops must keep the tags that mma gave them")
    return items[0], items[1], pair


class MatrixSum:
    """A sum over the loop `iname`. Raises `BuildError` if tensor cores cannot do it.

    `loops` are all those around its term, and `summed` those of them that add to the same total.
    """

    def __init__(
        self,
        types: Types,
        domains: Domains,
        iname: str,
        term: Expr,
        dtype: np.dtype,
        loops: frozenset[str],
        summed: frozenset[str],
        predicates: frozenset[Expr],
    ) -> None:
        knl = self._knl = types.knl
        self._types, self._domains, self.iname, self.dtype = types, domains, iname, dtype
        self._indices = domains.inames | size_names(knl)
        self.lane, self.rows, self.pair = warp_loops(knl, loops - summed, iname)
        self.column = knl.get_var_name_generator()("column")
        self.tiles = tuple(sorted(loop for loop in loops if kind_of(knl, loop) is Kind.TILE))
        if dtype not in (FLOAT32, FLOAT64):
            raise BuildError(f"the sum over {iname} is in {dtype}, and tensor cores add up float32 and float64")
        for loop, most in ((self.lane, QUAD), (self.pair, PAIR), (self.rows, None)):
            ends = domains.interval(loop)
            if ends is None or ends[0] != 0 or (most and ends[1] >= most):
                raise BuildError(f"loop {loop} does not count the lanes of a warp from 0. Use from_zero before mma.")
        tests = {test: Region.where(test) if names_in(test) <= self._indices else None for test in predicates}
        region = Region.all_of([domains.region(loops), *filter(None, tests.values())])
        if not all(tests.values()) or not region.names <= self._indices:
            raise BuildError(
                f"data decides where the sum over {iname} runs, and the lanes of a warp must stay together"
            )
        around = (part for test, part in tests.items() if part and not names_in(test) & summed)
        self._region = self._by_column(region & domains.assumptions)
        self.stored = self._by_column(Region.all_of([domains.region(loops - summed), domains.assumptions, *around]))
        """The totals that are used. Whatever the others come to is thrown away."""
        self.products = [self._product(each) for each in operands(self._uncast(term), p.Sum)]
        self.is_exact = all(product.is_exact for product in self.products)

    def _by_column(self, region: Region) -> Region:
        column = Linear.of(self.lane) * PAIR + Linear.of(self.pair)
        tie = Region.exactly(p.Comparison(p.Variable(self.column), "==", column.expr))
        return (region & tie).without([self.lane, self.pair])

    def _uncast(self, expr: Expr) -> Expr:
        while (
            isinstance(expr, TypeCast) and expr.type.numpy_dtype == self.dtype and not is_whole(self._types(expr.child))
        ):
            expr = expr.child
        return expr

    def _factors(self, expr: Expr) -> Iterator[tuple[Expr, bool]]:
        """Each with whether it divides."""
        for factor in operands(self._uncast(expr), p.Product):
            if isinstance(factor, p.Quotient) and not is_whole(self._types(factor.numerator)):
                yield from (*self._factors(factor.numerator), (factor.denominator, True))
            else:
                yield factor, False

    def _moved(self, expr: Expr, shift: int) -> Expr:
        """In terms of `column`, and with the sum's loop counted from `shift` times that."""
        column = p.Variable(self.column)
        along = Linear.of(self.iname) - Linear.of(column) * shift
        alone = {self.lane: p.FloorDiv(column, PAIR), self.pair: p.Remainder(column, PAIR), self.iname: along.expr}

        def change(part: Expr) -> Expr | None:
            form = Linear.of(part) if isinstance(part, p.Sum) and names_in(part) <= self._indices else None
            if form and form.is_affine and form.weight(self.lane) == PAIR * form.weight(self.pair):
                return form.substituted({self.lane: 0, self.pair: Linear.of(column), self.iname: along}).expr
            return alone.get(part.name) if isinstance(part, p.Variable) else None

        return rewritten(expr, change)

    def _loops(self, expr: Expr) -> frozenset[str]:
        """Those that it names, and those that have their own copy of a temporary that it reads."""
        knl, loops = self._knl, names_in(expr)
        for name in sorted(loops & knl.temporary_variables.keys()):
            space = knl.temporary_variables[name].address_space
            own = private_along(knl, name) if space != lp.AddressSpace.GLOBAL else frozenset()
            if space not in (lp.AddressSpace.LOCAL, lp.AddressSpace.GLOBAL):
                own = own.union(*(knl.id_to_insn[id_].within_inames for id_ in knl.writer_map().get(name, ())))
            if own & {self.lane, self.pair, self.iname}:
                raise BuildError(f"each lane computes its own {name}, and an operand is read for others. Inline it.")
            loops |= own
        return loops

    def _shift(self, factors: Sequence[Expr]) -> int:
        """How far a window such as ``x[n, 2*j + k]`` moves along the sum from one column to the next."""
        for part in subexpressions(tuple(f for f in factors if self.rows in self._loops(f))):
            for form in map(Linear.of, part.index_tuple if isinstance(part, p.Subscript) else ()):
                if form.weight(self.pair) and form.weight(self.iname):
                    return form.weight(self.pair) // form.weight(self.iname)
        return 0

    def _product(self, term: Expr) -> Product:
        factors, k = list(self._factors(term)), self.iname
        if any(isinstance(part, Reduction) for part in subexpressions(term)):
            raise BuildError(f"the term of the sum over {k} holds another long reduction. Precompute that first.")
        if sum(is_whole(self._types(f)) and bool(names_in(f)) for f, divides in factors if not divides) > 1:
            raise BuildError(f"the term of the sum over {k} multiplies integers, which may wrap around")
        shift = self._shift([factor for factor, _ in factors])
        sides: dict[str, list[tuple[Expr, bool]]] = {self.rows: [], self.column: [], "": []}
        for factor, divides in factors:
            lines = self._loops(moved := self._moved(factor, shift)) & sides.keys()
            if len(lines) > 1:
                raise BuildError(f"the factor {factor} changes along both the rows and the columns of the product")
            sides[next(iter(lines), "")].append((moved, divides))
        free, (left, right) = sides.pop(""), sides.values()
        # Factors that suit either side go where they cost no operand its 16 bits.
        (right if right and not self._half(self._joined(right)) and left else left).extend(free)
        values = {line: self._joined(side) for line, side in sides.items()}
        dtype, split = self._operand_type(values)

        along = p.Comparison(p.Variable("<term>"), "==", (Linear.of(k) + Linear.of(self.column) * shift).expr)
        region = (self._region & Region.exactly(along)).without([k]).renamed({"<term>": k}) if shift else self._region
        tiles = {line: tuple(loop for loop in self.tiles if loop in self._loops(v)) for line, v in values.items()}
        regions = {line: region.without({*values, *self.tiles} - {line, *tiles[line]}) for line in values}
        if not Region.all_of([self.stored, *regions.values()]) <= region:
            raise BuildError(f"the bounds of the sum over {k} depend on both the rows and the columns of the product")
        # An operand that is zero wherever the sum has no term can stand in for the other's zeros.
        covers = [line for line in values if self.stored & regions[line] <= region]
        zeroed = covers if len(covers) == 1 else list(values)
        found = [
            Operand(v, line, tiles[line], regions[line], line in zeroed, line == split) for line, v in values.items()
        ]
        terms = region.interval(k) or (0, 0)
        depth = self._depth(dtype, terms[1] - terms[0] + 1)
        return Product(found[0], found[1], dtype, depth, terms, len(covers) == 2 and split is None)

    def _joined(self, factors: Sequence[tuple[Expr, bool]]) -> Expr:
        above = [factor for factor, divides in factors if not divides]
        if len(factors) < 2 and len(above) == len(factors):
            return above[0] if above else 1
        if not above:
            raise BuildError(f"an operand of the sum over {self.iname} only divides, and its reciprocal may overflow")
        value: Expr = p.Product(arithmetic(TypeCast(self.dtype, above[0]), *above[1:]))
        for factor, divides in factors:
            value = p.Quotient(*arithmetic(value, factor)) if divides else value
        return value

    def _half(self, expr: Expr) -> np.dtype | None:
        """The type of 16 bits that holds every value of an expression."""
        expr, varying = self._uncast(expr), []
        if isinstance(expr, p.Subscript | p.Variable | TypeCast):
            return dtype if is_half(dtype := self._types(expr)) else None
        if isinstance(expr, p.If | p.Product):
            parts = (expr.then, expr.else_) if isinstance(expr, p.If) else expr.children
            varying = [e for e in parts if (e.child if isinstance(e, TypeCast) else e) not in (0, 1, -1)]
        return self._half(varying[0]) if len(varying) == 1 else None

    def _operand_type(self, values: Mapping[str, Expr]) -> tuple[np.dtype, str | None]:
        """And the line of the operand that is split, if one is."""
        tag, halves = tag_of(self._knl, self.iname), {line: self._half(value) for line, value in values.items()}
        half = next((dtype for dtype in halves.values() if dtype is not None), None)
        others = [line for line, dtype in halves.items() if dtype is None or dtype != half]
        if self.dtype == FLOAT64 or (others and tag and tag.tf32):
            return self.dtype, None
        if half is None:
            raise BuildError(
                f"both operands of the sum over {self.iname} are float32, which tensor cores would round to TF32. "
                "Allow that with tf32=True."
            )
        return half, next(iter(others), None)

    def _depth(self, dtype: np.dtype, length: int) -> int:
        tag, depths = tag_of(self._knl, self.iname), INSTRUCTIONS[dtype.name].depths
        if tag and tag.depth and tag.depth not in depths:
            listed = ", ".join(map(str, sorted(depths)))
            raise BuildError(f"the depths of the instruction for {dtype} are {listed}, not {tag.depth}")
        return tag.depth if tag and tag.depth else min(depths, key=lambda depth: -length % depth)

    def lanes(self) -> dict[str, Interval]:
        """The values that the loops of whole warps take, whatever the length of the loops that they came from."""
        rows = -(-(self._domains.length(self.rows) or 1) // QUADS) * QUADS
        return {self.lane: (0, QUAD - 1), self.rows: (0, rows - 1)}
