"""Lower a sum on tensor cores: load the fragments of its operands, and multiply them.

    for step:                                       # `depth` terms at a time
        for i_tile: left[i_tile] = a[row, terms of this lane]
        for j_tile: right[j_tile] = b[terms of this lane, column]
        for i_tile in pairs, j_tile: mma(acc, left, right)

No test may enclose an `mma`, so the edges are dealt with in the operands. Past the end of the sum both are zero. Past
the last row or column they are anything that is safe to read, since those totals are never used.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import NamedTuple

import numpy as np
import pymbolic.primitives as p
from loopy.symbolic import TypeCast

from loopwright.codegen import tree as t
from loopwright.codegen.lower.expressions import Translator
from loopwright.codegen.lower.guards import divides_integers
from loopwright.codegen.lower.symbols import Symbols
from loopwright.codegen.lower.values import Arithmetic, Value, literal
from loopwright.codegen.passes.pipelines import throughout
from loopwright.common.dtypes import is_half
from loopwright.ir.domains import Domains
from loopwright.ir.linear import Expr, Interval, Linear, names_in, substituted
from loopwright.ir.mma.fragments import PAIR, QUAD, QUADS, per_register, term_held
from loopwright.ir.mma.products import MatrixSum, Operand, Product
from loopwright.ir.polyhedra import Condition, Region
from loopwright.ir.statements import Instruction, accesses, array_name, assignment, index_of, subexpressions
from loopwright.ir.value_types import FLOAT32, FLOAT64

_UINT32 = np.dtype(np.uint32)

_SCALES = {"float16": (2.0**6, 2.0**17), "bfloat16": (1.0, 2.0**8, 2.0**16)}
"""A float32 is split into halves that stand for its leading bits, its next bits and so on, each times its scale."""

_LEAST_SPLIT = {"float16": 2.0**-20}
"""Smaller numbers would lose bits. They go in as NaN, and so are left to ordinary arithmetic."""

_MATRICES = 4
"""Of 8 by 8 halves, in one `ldmatrix`."""

_Values = Mapping[str, Linear | int]


class _Matrices(NamedTuple):
    name: str
    address: Linear
    pointed: str
    """The loop of which each lane points at one iteration. The other of terms and lines runs along the rows."""
    last: int | None
    """Set if the variable ends before the matrices do. Lanes past this iteration then point at it instead."""


class Fragments:
    def __init__(
        self, symbols: Symbols, domains: Domains, found: MatrixSum, insn: Instruction, context: Region
    ) -> None:
        self._sum, self._make, self._total = found, symbols.make, insn.assignee
        fresh = symbols.types.knl.get_var_name_generator()
        self._step, self._twos = fresh(f"{found.iname}_step"), fresh("row_pair")
        self._symbols = replace(symbols, indices=symbols.indices | {found.column, self._step, self._twos})
        self._tiles = {iname: domains.interval(iname) or (0, 0) for iname in found.tiles}
        self._context = context & Region.box({**self._tiles, found.column: (0, QUADS - 1)})
        self._index = Translator(self._symbols, self._context).index
        self._scales = sorted({scale for product in found.products for scale in _scales(product)})

    def products(self) -> t.Block:
        """The whole loop of the sum."""
        column = self._index(p.Remainder(p.Variable(self._sum.rows), QUADS))
        body: list[t.Statement] = [self._symbols.let_index(self._symbols.name(self._sum.column), column)]
        for product in self._sum.products:
            first, last = product.terms
            whole, steps = (last - first + 1) // product.depth, math.ceil((last - first + 1) / product.depth)
            tests = self._inside(product)
            inside = Region.all_of([self._context, *(test.region for test in tests)])
            fast = [self._steps(product, ends, inside) for ends in ((0, whole), (whole, steps)) if ends[0] < ends[1]]
            if tests:
                slow = replace(self._steps(product, (0, steps), self._context), unroll=[2])
                test = Translator(self._symbols, self._context).condition(p.LogicalAnd(tuple(c.expr for c in tests)))
                body.append(slow if inside.is_empty else t.If(test.node, fast, [slow]))
            else:
                body += fast
        return t.Block(body)

    def _inside(self, product: Product) -> list[Condition]:
        """Tests, which all lanes make alike, under which the operands need few or none of their own."""
        found = self._sum
        own = {**self._tiles, **found.lanes(), found.column: (0, QUADS - 1), found.iname: product.terms}
        context = self._context & Region.box(own)
        tests = (test for operand in (product.left, product.right) for test in self._tests(operand, context))
        worst = (Condition.at_least_zero(slack) for test in tests if (slack := throughout(test.expr, own)))
        return [test for test in dict.fromkeys(worst) if not (context & test.region).is_empty]

    def _tests(self, operand: Operand, context: Region) -> list[Condition]:
        tests = self._zeroing(operand, context)
        is_harmless = self._is_harmless(operand.value, Region.all_of([context, *(test.region for test in tests)]))
        return tests if is_harmless else operand.region.conditions(context)

    def _zeroing(self, operand: Operand, context: Region) -> list[Condition]:
        """The conditions without which a wrong value would reach a total that is used."""
        used = context & self._sum.stored
        return [c for c in operand.region.conditions(context) if operand.is_zeroed and not used <= c.region]

    def _steps(self, product: Product, ends: tuple[int, int], context: Region) -> t.For:
        first = Linear.of(self._step) * product.depth + product.terms[0]
        terms = product.terms[0] + ends[0] * product.depth, product.terms[0] + ends[1] * product.depth - 1
        context &= Region.box({self._step: (ends[0], ends[1] - 1)})
        spanned = context & Region.box({self._sum.iname: terms})
        body: list[t.Statement] = []
        for operand in (product.left, product.right):
            kind = self._make(t.Type, FLOAT64 if product.dtype == FLOAT64 else _UINT32, 1)
            count = self._count(operand.tiles) * _registers(product) * _parts(product, operand)
            body.append(self._make(t.Registers, kind, self._array(operand), count))
            if source := self._matrices(product, operand, spanned):
                body += self._as_matrices(product, operand, first, source)
            else:
                body += self._as_elements(product, operand, first, self._tests(operand, spanned), context)
        return self._loop(self._step, (ends[0], ends[1] - 1), [*body, *self._multiplied(product)])

    def _array(self, operand: Operand) -> str:
        return "lw_left" if operand.line == self._sum.rows else "lw_right"

    def _count(self, tiles: Sequence[str]) -> int:
        return math.prod(self._tiles[iname][1] - self._tiles[iname][0] + 1 for iname in tiles)

    def _register(self, array: str, tiles: Sequence[str], values: _Values, each: int, number: int) -> t.Register:
        """In an array with `each` registers for every iteration of `tiles`."""
        at = Linear()
        for iname in tiles:
            at = at * self._count([iname]) + Linear.of(iname) - self._tiles[iname][0]
        return self._make(t.Register, array, self._index((at * each + number).substituted(values)))

    def _held(self, product: Product, operand: Operand, values: _Values, number: int, part: int = 0) -> t.Register:
        each = _registers(product)
        array, parts = self._array(operand), _parts(product, operand)
        return self._register(array, operand.tiles, values, each * parts, part * each + number)

    def _loop(self, iname: str, ends: Interval, body: Sequence[t.Statement]) -> t.For:
        return t.For(self._symbols.name(iname), self._index(ends[0]), self._index(ends[1] + 1), body, [None])

    def _within(self, tiles: Sequence[str], body: list[t.Statement]) -> list[t.Statement]:
        for iname in reversed(tiles):
            body = [self._loop(iname, self._tiles[iname], body)]
        return body

    def _is_harmless(self, value: Expr, region: Region) -> bool:
        reads = (access for access in accesses(assignment(p.Variable(self._step), value, ())) if access.index)
        is_inside = all(a.is_exact and self._symbols.storage[a.name].holds(a.index, region) for a in reads)
        return is_inside and not any(map(divides_integers, subexpressions(value)))

    def _as_elements(
        self, product: Product, operand: Operand, first: Linear, tests: Sequence[Condition], context: Region
    ) -> list[t.Statement]:
        """Each lane works out the elements that it holds."""
        found, make = self._sum, self._make
        # Minus zero times zero leaves even a total of minus zero as it is.
        zero = found.dtype.type(-0.0 if operand.line == found.rows else 0.0)
        value = p.If(p.LogicalAnd(tuple(c.expr for c in tests)), operand.value, zero) if tests else operand.value
        code = Translator(self._symbols, context, None, found.dtype)
        for number in range(_registers(product)):
            held = (first + term_held(product.dtype, found.lane, number, e) for e in range(per_register(product.dtype)))
            values = [code.reals.cast(code.real(substituted(value, {found.iname: k.expr})), found.dtype) for k in held]
            pieces = [_split(code.reals, each, product.dtype) if operand.is_split else [each] for each in values]
            for part, together in enumerate(zip(*pieces, strict=True)):
                nodes = tuple(each.node for each in together)
                packed = nodes[0] if product.dtype == FLOAT64 else make(t.Packed, product.dtype, nodes)
                code.reals.body.append(make(t.Assign, self._held(product, operand, {}, number, part), packed))
        return self._within(operand.tiles, code.reals.body) if operand.tiles else [t.Block(code.reals.body)]

    def _matrices(self, product: Product, operand: Operand, spanned: Region) -> _Matrices | None:
        """Where an operand lies, if it is halves in local memory that have whole, aligned rows of 8."""
        element, k = operand.value, self._sum.iname
        while isinstance(element, TypeCast) and element.type.numpy_dtype == FLOAT32:
            element = element.child
        if not isinstance(element, p.Subscript) or not is_half(product.dtype):
            return None
        storage = self._symbols.storage[array_name(element)]
        if storage.space != "local" or storage.dtype != product.dtype or self._zeroing(operand, spanned):
            return None
        address = storage.address(element.index_tuple)
        adjacent, pointed = (k, operand.line) if address.weight(k) == 1 else (operand.line, k)
        rest = address.without(adjacent) + product.terms[0] * (adjacent == k)
        tangled = names_in(tuple(term for term, _ in rest.terms if not isinstance(term, p.Variable)))
        is_aligned = math.gcd(rest.constant, *(weight for _, weight in rest.terms)) % QUADS == 0
        if address.weight(adjacent) != 1 or not is_aligned or tangled & {k, operand.line, *operand.tiles}:
            return None
        if storage.holds(element.index_tuple, spanned):
            return _Matrices(storage.name, address, pointed, None)
        if (last := operand.region.bounds(pointed)[1]) is None:
            return None
        inside = spanned & Condition.at_least_zero(Linear.of(last) - Linear.of(pointed)).region
        return _Matrices(storage.name, address, pointed, last) if storage.holds(element.index_tuple, inside) else None

    def _as_matrices(self, product: Product, operand: Operand, first: Linear, source: _Matrices) -> list[t.Statement]:
        """The warp loads up to four matrices of 8 by 8 at once, in the order in which an instruction takes them.

        In any other order the compiler would have to move the registers next to each other.
        """
        found, each, down = self._sum, _registers(product), self._down(product)
        lane = Linear.of(found.column) * QUAD + Linear.of(found.lane)
        inner = down if down in operand.tiles else next(iter(operand.tiles), None)
        tile, end = self._tiles[inner] if inner else (0, 0)
        body: list[t.Statement] = []
        while tile <= end:
            tiles = min(_MATRICES // each, 1 << (end - tile + 1).bit_length() - 1)
            places = [(tile + at, number) for at in range(tiles) for number in range(each)]
            matrix = p.Remainder(p.FloorDiv(lane.expr, QUADS), len(places))
            along: Expr = p.FloorDiv(matrix, each)
            deeper: Expr = p.Remainder(matrix, each)
            if inner == down:
                places.sort(key=lambda place: place[1])
                along, deeper = p.Remainder(matrix, tiles), p.FloorDiv(matrix, tiles)
            values = {
                found.iname: first + Linear.of(deeper) * QUADS,
                operand.line: Linear.of(operand.line) - Linear.of(found.column),
            }
            values |= {inner: Linear.of(along) + tile} if inner else {}
            own = values[source.pointed] + p.Remainder(lane.expr, QUADS)
            values[source.pointed] = own if source.last is None else Linear.of(p.Min((own.expr, source.last)))
            at = sum(
                ((value - Linear.of(name)) * source.address.weight(name) for name, value in values.items()),
                source.address,
            )
            into = tuple(self._held(product, operand, {inner: at} if inner else {}, number) for at, number in places)
            body.append(self._make(t.LoadMatrices, source.name, self._index(at), into, source.pointed == found.iname))
            tile += tiles
        return self._within([iname for iname in operand.tiles if iname != inner], body)

    def _down(self, product: Product) -> str | None:
        """An instruction has two rows for each lane, so it takes two iterations of this tile loop, or one and zeros."""
        own = self._symbols.storage[self._total_name].offset.names
        shared = (iname for iname in self._tiles if iname not in product.right.tiles and iname in own)
        return max(shared, key=lambda iname: (self._count([iname]) % 2 == 0, self._count([iname])), default=None)

    def _multiplied(self, product: Product) -> list[t.Statement]:
        make, down = self._make, self._down(product)
        first, last = self._tiles[down] if down else (0, 0)
        spare = [make(t.Register, "lw_spare", self._index(number)) for number in range(PAIR)]
        zero = literal(0, FLOAT64 if product.dtype == FLOAT64 else _UINT32)

        def instructions(*rows: Linear | int) -> list[t.Statement]:
            places, numbers = [{down: row} if down else {} for row in rows], range(_registers(product))
            body: list[t.Statement] = []
            for part, scale in enumerate(_scales(product)):
                totals = [self._running(place, number, scale) for place in places for number in range(PAIR)]
                lefts, rights = (part * operand.is_split for operand in (product.left, product.right))
                left = (
                    [*(self._held(product, product.left, at, n, lefts) for at in places), zero][:2] for n in numbers
                )
                right = tuple(self._held(product, product.right, {}, n, rights) for n in numbers)
                lined_up = tuple(register for both in left for register in both)
                body.append(make(t.Mma, product.dtype, product.depth, (*totals, *spare)[:4], lined_up, right))
            return self._within([iname for iname in self._tiles if iname != down], body)

        pairs, is_odd = divmod(last - first + 1, 2)
        upper = Linear.of(self._twos) * 2 + first
        body = [self._loop(self._twos, (0, pairs - 1), instructions(upper, upper + 1))] if pairs else []
        unused = make(t.Registers, make(t.Type, self._sum.dtype, 1), "lw_spare", PAIR)
        return [*body, unused, *instructions(last)] if is_odd else list(body)

    @property
    def _total_name(self) -> str:
        return array_name(self._total) if isinstance(self._total, p.Subscript) else self._total.name

    def _accumulator(self, values: _Values, number: int) -> t.Lane:
        storage = self._symbols.storage[self._total_name]
        at = self._index(storage.address(index_of(self._total)).substituted(values))
        vector = self._make(t.Load, storage.name, at, 1, None) if storage.is_array else self._symbols.name(storage.name)
        return self._make(t.Lane, vector, number)

    def _running(self, values: _Values, number: int, scale: float) -> t.Expression:
        """What an instruction adds to. Products that are not exact have totals of their own, one for each scale."""
        if self._sum.is_exact:
            return self._accumulator(values, number)
        each = PAIR * len(self._scales)
        return self._register("lw_totals", [*self._tiles], values, each, PAIR * self._scales.index(scale) + number)

    def checked(self, products: Sequence[t.Statement], plain: Sequence[t.Statement]) -> t.Block:
        """Add what `products` come to if that is sure to be right, and else run `plain`. Each lane decides alone."""
        make, dtype, tiles, zero = self._make, self._sum.dtype, list(self._tiles), Value.plain(0)
        reals, witness = Arithmetic(make, self._symbols.features, 1, dtype), Value(make(t.Name, "lw_witness"), dtype)
        watched: list[t.Statement] = []
        kept: list[t.Statement] = []
        for number in range(PAIR):
            old = Value(self._accumulator({}, number), dtype)
            parts = [(Value(self._running({}, number, each), dtype), Value.plain(1 / each)) for each in self._scales]
            total = reduce(partial(reals.binary, "+"), (reals.binary("*", *part) for part in parts))
            # Only the sum's own terms can tell whether a minus zero stays one.
            is_negative = reals.compare("<", reals.call("copysign", [Value.plain(1), old]), zero)
            tests = is_negative, reals.compare("==", old, zero), reals.compare("==", total, zero)
            seen = reals.select(reduce(partial(reals.logical, "&&"), tests), Value.plain(math.nan), total)
            watched.append(make(t.Assign, witness.node, reals.binary("+", witness, seen).node))
            kept.append(make(t.Assign, old.node, reals.binary("+", old, total).node))
        is_finite = reals.compare("==", reals.binary("-", witness, witness), zero)
        return t.Block(
            [
                make(t.Registers, reals.type_of(witness), "lw_totals", self._count(tiles) * PAIR * len(self._scales)),
                *products,
                make(t.Let, reals.type_of(witness), witness.node, literal(0, dtype), is_constant=False),
                *self._within(tiles, watched),
                t.If(is_finite.node, self._within(tiles, kept), plain),
            ]
        )


def _registers(product: Product) -> int:
    """That a lane has for one row of the left operand, or one column of the right."""
    return product.depth // (QUAD * per_register(product.dtype))


def _scales(product: Product) -> tuple[float, ...]:
    return _SCALES[product.dtype.name] if product.left.is_split or product.right.is_split else (1.0,)


def _parts(product: Product, operand: Operand) -> int:
    return len(_scales(product)) if operand.is_split else 1


def _split(reals: Arithmetic, value: Value, dtype: np.dtype) -> list[Value]:
    """Numbers that, rounded to `dtype` and divided by their scales, add up to a float32."""
    rest, parts, before = reals.bind(value), [], 1.0
    if least := _LEAST_SPLIT.get(dtype.name):
        is_tiny = reals.logical(
            "&&", reals.compare("<", reals.call("abs", [rest]), Value.plain(least)), reals.truth(rest)
        )
        rest = reals.select(is_tiny, Value.plain(math.nan), rest)
    for scale in _SCALES[dtype.name]:
        parts.append(part := reals.bind(reals.binary("*", rest, Value.plain(scale / before))))
        rest, before = reals.binary("-", part, reals.cast(reals.cast(part, dtype), FLOAT32)), scale
    return parts
