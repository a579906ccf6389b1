"""Translate loopy's expressions into scalar or vector expressions of the tree."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce

import numpy as np
import pymbolic.primitives as p
from loopy.symbolic import LinearSubscript, TypeAnnotation, TypeCast

from loopwright.backends.program import NARROW_LIMIT
from loopwright.codegen import tree as t
from loopwright.codegen.lower import structs, user_code
from loopwright.codegen.lower.complex_numbers import ONE, ZERO, Complex, Number, Numbers, parts, real_only, whole
from loopwright.codegen.lower.memory import Memory, Place
from loopwright.codegen.lower.symbols import LaneLoop, Symbols
from loopwright.codegen.lower.values import Arithmetic, Value, literal
from loopwright.common.errors import BuildError
from loopwright.ir.functions import CONSTANTS, built_in_name, library_name
from loopwright.ir.linear import Expr, Linear, is_integer, names_in
from loopwright.ir.polyhedra import Region
from loopwright.ir.statements import array_name, children, is_negation
from loopwright.ir.storage import Storage, flat_index
from loopwright.ir.value_types import BOOL, FLOAT32, FLOAT64, INT32, INT64, offset_in, precision_of

_BITWISE = {p.BitwiseAnd: "&", p.BitwiseOr: "|", p.BitwiseXor: "^"}


class Translator:
    """Translates the expressions of one statement, at a point in the code where `context` holds."""

    def __init__(
        self, symbols: Symbols, context: Region, lanes: LaneLoop | None = None, result: np.dtype | None = None
    ) -> None:
        self.symbols, self.context, self.lanes, self.make = symbols, context, lanes, symbols.make
        self.reals = Arithmetic(symbols.make, symbols.features, lanes.width if lanes else 1, None)
        self.numbers = Numbers(self.reals)
        self.memory = Memory(self.reals)
        self.mask: Value | None = None
        """The lanes that are in use. The others must not touch memory."""
        self.busy: Value | None = None
        """A mask that is sure to have a lane in use."""
        self.known: dict[Expr, Number] = {}
        self.lane: int | None = None
        self._repeated: set[Expr] = set()
        self._is_statement = result is not None
        self.counter_dtype = INT64 if symbols.has_wide_sizes else symbols.index_dtype
        self._index_dtype = self.counter_dtype
        if result is not None:
            self._compute(result)
        self._varying = symbols.vectors
        if lanes:
            self._varying = symbols.varying_along(lanes.iname)

    def _compute(self, result: np.dtype) -> None:
        self.reals.precision = precision_of(result)
        is_wide = result in (FLOAT64, np.complex128, INT64, np.uint64)
        self._index_dtype = INT64 if is_wide else self.counter_dtype

    @contextmanager
    def computing(self, result: np.dtype) -> Iterator[None]:
        """Translate as for an assignee of this type."""
        saved = self.reals.precision, self._index_dtype
        self._compute(result)
        try:
            yield
        finally:
            self.reals.precision, self._index_dtype = saved

    @contextmanager
    def in_lane(self, number: int | None) -> Iterator[None]:
        """Translate to scalar code for one lane."""
        saved = self.lane, self.mask
        self.lane, self.mask = number, None
        try:
            yield
        finally:
            self.lane, self.mask = saved

    def by_lane(self, expr: Expr, compute: Callable[[], Number]) -> Number:
        """The value of `expr`, from scalar code for each lane that is in use."""
        reals = self.reals
        if not self.lanes or self.lane is not None:
            return compute()
        if not self.mask and not self.varies(expr):
            with self.in_lane(0):
                return compute()
        mask, lanes = self.mask and reals.bind(self.mask), []
        for number in range(reals.width):
            with reals.aside() as body, self.in_lane(number):
                values = parts(compute())
            lanes.append(held := [Value(reals.fresh(), INT32 if v.dtype == BOOL else v.dtype) for v in values])
            reals.body += [self.make(t.Let, reals.type_of(v), v.node, ZERO.node, is_constant=False) for v in held]
            body += [self.make(t.Assign, name.node, value.node) for name, value in zip(held, values, strict=True)]
            reals.body.append(t.If(reals.lane(mask, number).node, body) if mask else t.Block(body))
        return whole([reals.gather(part) for part in zip(*lanes, strict=True)])

    def varies(self, expr: Expr) -> bool:
        return self.lane is None and not self._varying.isdisjoint(names_in(expr))

    def index(self, expr: Expr | Linear) -> t.Index:
        """An integer that is the same in every lane, computed in the index type."""
        form = Linear.of(expr)
        if self.lanes and self.lane is not None:
            form = form.substituted({self.lanes.iname: self.lanes.first + self.lane})
        return self.make(t.Index, tuple((self._index_term(term), weight) for term, weight in form.terms), form.constant)

    def _index_term(self, term: Expr) -> t.Expression:
        make = self.make

        def binary(symbol: str, left: Expr, right: Expr) -> t.Expression:
            return make(t.Group, make(t.Binary, symbol, self.index(left), self.index(right)))

        def operands(exprs: Sequence[Expr]) -> Iterator[t.Expression]:
            return map(self.index, exprs)

        if isinstance(term, p.Variable) and term.name in self.symbols.indices:
            return self.symbols.name(term.name)
        if isinstance(term, p.Product):
            return reduce(lambda a, b: make(t.Binary, "*", a, b), operands(term.children))
        if isinstance(term, p.Min | p.Max):
            function = make(t.IntegerFunction, "min" if isinstance(term, p.Min) else "max", None)
            return reduce(lambda a, b: make(t.Apply, function, a, b), operands(term.children))
        if isinstance(term, p.FloorDiv | p.Remainder):
            top, bottom, is_division = term.numerator, term.denominator, isinstance(term, p.FloorDiv)
            by = int(bottom) if is_integer(bottom) else 0
            is_power_of_two = by > 0 and by & (by - 1) == 0
            if self._is_statement and (is_division or not is_power_of_two) and self._outgrows_an_index(top):
                with self._counting_in(INT64):
                    return self._as_index(term)
            if is_power_of_two:
                return binary(">>", top, by.bit_length() - 1) if is_division else binary("&", top, by - 1)
            if by > 0 and self._decide(p.Comparison(top, ">=", 0)):
                return binary("/" if is_division else "%", top, bottom)
            function = make(t.IntegerFunction, "floor_div" if is_division else "floor_mod", None)
            return make(t.Apply, function, self.index(top), self.index(bottom))
        return self._as_index(term)

    def _outgrows_an_index(self, expr: Expr) -> bool:
        """Whether an index's type may not hold it, though it holds every size and address: a hash, say, or ``i*j``."""
        form, storage = Linear.of(expr), self.symbols.storage
        if data := form.names - self.symbols.indices:
            return any(name in storage and not np.can_cast(storage[name].dtype, INT32) for name in data)
        if any(isinstance(term, p.Product) for term, _ in form.terms):
            return True
        if all(abs(weight) == 1 for _, weight in form.terms):
            return False
        fits = Region.where(p.LogicalAnd((p.Comparison(expr, ">=", -(2**31)), p.Comparison(expr, "<", 2**31))))
        sizes = dict.fromkeys(sorted(self.symbols.indices & storage.keys()), (1 - NARROW_LIMIT, NARROW_LIMIT - 1))
        return fits is not None and not self.context & Region.box(sizes) <= fits

    @contextmanager
    def _counting_in(self, dtype: np.dtype) -> Iterator[None]:
        """Give loop counters and sizes this type where they serve as values."""
        saved, self._index_dtype = self._index_dtype, dtype
        try:
            yield
        finally:
            self._index_dtype = saved

    def _as_index(self, term: Expr) -> t.Expression:
        value = real_only(self(term), "an index")
        if value.dtype.kind == "f":
            raise BuildError(f"the index {term} is not an integer")
        return self.symbols.as_index(value.node)

    def place(self, expr: Expr) -> Place:
        """Where a variable, an element or a member is, for each lane."""
        types, dtype, skipped = self.symbols.types, None, 0
        while isinstance(expr, p.Lookup):
            dtype = types(expr) if dtype is None else dtype
            skipped, expr = skipped + offset_in(types(expr.aggregate), expr.name), expr.aggregate
        if not isinstance(expr, p.Variable | p.Subscript | LinearSubscript):
            raise BuildError(f"{expr} is no variable, element or member")
        variable, inside = (expr.name, ()) if isinstance(expr, p.Variable) else (array_name(expr), expr.index)
        storage, index = self.symbols.storage[variable], inside if isinstance(inside, tuple) else (inside,)
        address = storage.offset + index[0] if isinstance(expr, LinearSubscript) else storage.address(index)
        is_safe = self.mask is None or (not isinstance(expr, LinearSubscript) and storage.holds(index, self.context))
        if dtype is None:
            address *= storage.parts
        else:
            size, variable = storage.dtype.itemsize, structs.view_name(variable, dtype)
            storage = self.symbols.storage[variable]
            if size % storage.real.itemsize or skipped % storage.real.itemsize:
                raise BuildError(
                    f"{storage.name} holds a struct at an offset that its size does not divide: use its members"
                )
            address = (address * size + skipped) // storage.real.itemsize
        is_safe |= self.mask is self.busy and not self.varies(address.expr)
        stride: int | None = 0
        if self.lanes and self.varies(address.expr):
            iname = self.lanes.iname
            stride = None if self.varies(address.without(iname).expr) else address.weight(iname)

        def at(lane: int, shift: int) -> t.Index:
            with self.in_lane(lane if self.lane is None else self.lane):
                return self.index(address + shift)

        return Place(variable, storage, at, stride, is_safe, self.lane)

    def share_repeats(self, expr: Expr) -> None:
        """Have the parts that `expr` holds more than once written once."""
        counts: Counter[Expr] = Counter()
        pending = [expr]
        while pending:
            counts[part := pending.pop()] += 1
            if counts[part] == 1 and not isinstance(part, p.Subscript | LinearSubscript):
                pending += children(part)
        self._repeated = {part for part, count in counts.items() if count > 1 and not isinstance(part, p.Variable)}

    def __call__(self, expr: Expr) -> Number:
        if not isinstance(expr, p.ExpressionNode):
            return self._translated(expr)
        if expr in self.known:
            return self.known[expr]
        return self.numbers.bind(self._translated(expr)) if expr in self._repeated else self._translated(expr)

    def _translated(self, expr: Expr) -> Number:
        numbers, reals = self.numbers, self.reals
        match expr:
            case bool() | int() | float() | complex() | np.generic():
                return self._constant(expr)
            case p.NaN():
                return self._constant(self.symbols.types(expr).type(math.nan) if expr.data_type else math.nan)
            case p.Variable():
                return self._variable(expr)
            case p.Subscript() | LinearSubscript():
                return self.memory.load(self.place(expr), self.mask)
            case p.Lookup():
                is_stored = structs.is_stored(expr)
                return self.memory.load(self.place(expr), self.mask) if is_stored else structs.member(self, expr)
            case p.Sum():
                return reduce(self._add, expr.children[1:], self(expr.children[0]))
            case p.Product() if is_negation(expr):
                return numbers.negate(self(negated(expr)))
            case p.Product():
                return reduce(numbers.multiply, map(self, expr.children))
            case p.Quotient():
                return numbers.divide(self(expr.numerator), self(expr.denominator))
            case p.FloorDiv() | p.Remainder():
                return reals.floor_divide(*self._sides(expr), remainder=isinstance(expr, p.Remainder))
            case p.Power():
                return numbers.power(self(expr.base), self(expr.exponent))
            case p.Min() | p.Max():
                name = "min" if isinstance(expr, p.Min) else "max"
                return reduce(lambda a, b: reals.call(name, [a, b]), map(self.real, expr.children))
            case p.Call():
                return self._call(expr)
            case p.Comparison() | p.LogicalAnd() | p.LogicalOr() | p.LogicalNot():
                return self.condition(expr)
            case p.If():
                return self._choose(expr.condition, lambda: self(expr.then), lambda: self(expr.else_))
            case p.BitwiseAnd() | p.BitwiseOr() | p.BitwiseXor():
                return reduce(lambda a, b: reals.binary(_BITWISE[type(expr)], a, b), map(self.real, expr.children))
            case p.BitwiseNot():
                return reals.unary("~", self.real(expr.child))
            case p.LeftShift() | p.RightShift():
                symbol = "<<" if isinstance(expr, p.LeftShift) else ">>"
                return reals.shift(symbol, self.real(expr.shiftee), self.real(expr.shift))
            case p.CommonSubexpression() | TypeAnnotation():
                return self(expr.child)
            case TypeCast():
                target = Storage(name="", dtype=expr.type.numpy_dtype, space="value")
                if target.dtype.kind in "iu" and isinstance(expr.child, p.Quotient):
                    return whole(self.memory.converted(self._cut(expr.child), target))
                return whole(self.memory.converted(self(expr.child), target))
        raise BuildError(f"the expression {expr} is of a kind ({type(expr).__name__}) that is not supported")

    def _sides(self, expr: p.QuotientBase) -> tuple[Value, Value]:
        """A lane that is masked off divides by one."""
        top, bottom = self.real(expr.numerator), self.real(expr.denominator)
        return top, self.reals.select(self.mask, bottom, ONE) if self.mask and bottom.number is None else bottom

    def _cut(self, expr: p.Quotient) -> Value:
        """A quotient that is about to lose its fraction. Of integers, it is exact."""
        top, bottom = self._sides(expr)
        is_real = "f" in (top.dtype.kind, bottom.dtype.kind)
        return self.reals.divide(top, bottom) if is_real else self.reals.truncated("/", top, bottom)

    def _call(self, call: p.Call) -> Number:
        name = library_name(call.function, self.symbols.types.callables)
        if name is None:
            return self.by_lane(call, lambda: user_code.call(self, call))
        if name == "dot":
            return structs.dot(self, call)
        if name.startswith("indexof"):
            return self(flat_index(self.symbols.types.knl, call.parameters, in_vectors=name == "indexof"))
        if built_in_name(call.function, self.symbols.types.callables) is None:
            raise BuildError(f"{call} gives no single number, so it cannot be part of an expression")
        return self.numbers.call(name, [self(argument) for argument in call.parameters])

    def real(self, expr: Expr) -> Value:
        return real_only(self(expr), str(type(expr).__name__))

    def _add(self, total: Number, term: Expr) -> Number:
        if is_negation(term):
            return self.numbers.add(total, self(negated(term)), "-")
        return self.numbers.add(total, self(term))

    def _constant(self, number: complex | np.generic) -> Number:
        if isinstance(number, bool | np.bool_):
            return _truth(bool(number))
        if isinstance(number, complex | np.complexfloating):
            # loopy reads 1j as complex128. It is taken as a plain number, so that single precision stays single.
            kind = np.float32 if isinstance(number, np.complex64) else float
            return Complex(*(self.real(kind(part)) for part in (number.real, number.imag)))
        if isinstance(number, np.generic):
            dtype = number.dtype if number.itemsize >= 4 else FLOAT32 if number.dtype.kind == "f" else INT32
            if dtype == FLOAT64:
                self.make(t.Type, dtype, 1)  # OpenCL enables doubles only for code that has the type.
            return Value(literal(number.item(), dtype), dtype)
        return Value.plain(number)

    def _variable(self, variable: p.Variable) -> Number:
        name, reals, dtype = variable.name, self.reals, self._index_dtype
        if self.lanes and name == self.lanes.iname:
            values = [Value(literal(self.lanes.first + n, dtype), dtype) for n in range(self.lanes.width)]
            return reals.gather(values) if self.lane is None else values[self.lane]
        if name in self.symbols.indices:
            dtype = np.result_type(dtype, self.symbols.storage[name].dtype) if name in self.symbols.storage else dtype
            dtype = dtype if dtype.kind == "i" else INT64
            return self._as_value(self.symbols.name(name), dtype)
        if name in self.symbols.storage:
            return self.memory.load(self.place(variable), self.mask)
        knl = self.symbols.types.knl
        if name in CONSTANTS and not any(mangler(knl, name) for mangler in knl.symbol_manglers):
            return self._constant(CONSTANTS[name])
        if value := user_code.symbol(self, name):
            return value
        raise BuildError(f"the name {name} is neither a loop, an argument nor a temporary")

    def _as_value(self, index: t.Expression, dtype: np.dtype) -> Value:
        return Value(self.make(t.Group, self.make(t.Cast, self.make(t.Type, dtype, 1), index)), dtype)

    def _decide(self, condition: Expr) -> bool | None:
        """Its value, if the context settles it."""
        region = Region.where(condition) if names_in(condition) <= self.symbols.indices else None
        if region is None:
            return None
        return True if self.context <= region else False if (self.context & region).is_empty else None

    def condition(self, expr: Expr) -> Value:
        reals = self.reals
        if isinstance(expr, p.LogicalNot):
            return reals.negation(self.condition(expr.child))
        if isinstance(expr, p.LogicalAnd | p.LogicalOr):
            return self._junction(isinstance(expr, p.LogicalAnd), expr.children)
        if not isinstance(expr, p.Comparison):
            truths = map(reals.truth, parts(self(expr)))
            return reduce(lambda a, b: reals.logical("||", a, b), truths)
        if names_in(expr) <= self.symbols.indices and Region.where(expr) is not None:
            return self._index_comparison(expr)
        left, right = self(expr.left), self(expr.right)
        if isinstance(left, Value) and isinstance(right, Value):
            return reals.compare(expr.operator, left, right)
        if expr.operator not in ("==", "!="):
            raise BuildError(f"complex numbers have no order, so {expr} has no meaning")
        same = self.numbers.equal(left, right)
        return same if expr.operator == "==" else reals.negation(same)

    def _index_comparison(self, expr: p.Comparison) -> Value:
        symbol, difference = expr.operator, Linear.of(expr.left) - expr.right
        if symbol == ">=" and any(weight < 0 for _, weight in difference.terms):
            symbol, difference = "<", difference * -1 - 1
        if not self.varies(expr):
            left = Linear(tuple(pair for pair in difference.terms if pair[1] > 0))
            return Value(self.make(t.Compare, symbol, self.index(left), self.index(left - difference)), BOOL)
        left = Linear(tuple(pair for pair in difference.terms if self.varies(pair[0])))
        with self._counting_in(self.counter_dtype):
            varying = self.real(left.expr)
        bound = self._as_value(self.make(t.Group, self.index(left - difference)), varying.dtype)
        return self.reals.compare(symbol, varying, bound)

    def _junction(self, is_and: bool, terms: Sequence[Expr]) -> Value:
        terms = [term for term in terms if self._decide(term) is not is_and]
        if len(terms) < 2:
            return self.condition(terms[0]) if terms else _truth(is_and)
        if all(names_in(term) <= self.symbols.indices and Region.where(term) for term in terms):
            return reduce(lambda a, b: self.reals.logical("&&" if is_and else "||", a, b), map(self.condition, terms))
        sides: list[Callable[[], Number]] = [
            lambda: self._junction(is_and, terms[1:]),
            lambda: _truth(not is_and),
        ]
        return real_only(self._choose(terms[0], *(sides if is_and else reversed(sides))), "a condition")

    def _choose(self, test: Expr, then: Callable[[], Number], otherwise: Callable[[], Number]) -> Number:
        """A conditional that touches memory only on the side that is taken."""
        if (settled := self._decide(test)) is not None:
            return then() if settled else otherwise()
        reals, condition = self.reals, self.condition(test)
        if condition.is_vector:
            condition, outer = reals.bind(condition), self.mask
            results = []
            for mask, side in ((condition, then), (reals.negation(condition), otherwise)):
                self.mask = reals.bind(reals.logical("&&", outer, mask)) if outer else mask
                results.append(side())
            self.mask = outer
            return self.numbers.each(lambda a, b: reals.select(condition, a, b), *results)
        with reals.aside() as then_body:
            first = then()
        with reals.aside() as other_body:
            second = otherwise()
        if not then_body and not other_body:
            return self.numbers.each(lambda a, b: reals.select(condition, a, b), first, second)
        count = max(len(parts(first)), len(parts(second)))
        chosen = []
        for a, b in zip(parts(first, count), parts(second, count), strict=True):
            a, b = reals.alike([a, b], reals.select(condition, a, b).dtype, spread=True)
            chosen.append(Value(reals.fresh(), a.dtype, a.is_vector))
            reals.body.append(self.make(t.Let, reals.type_of(a), chosen[-1].node, None, is_constant=False))
            then_body.append(self.make(t.Assign, chosen[-1].node, a.node))
            other_body.append(self.make(t.Assign, chosen[-1].node, b.node))
        reals.body.append(t.If(condition.node, then_body, other_body))
        return whole(chosen)


def _truth(holds: bool) -> Value:
    return Value(t.Integer(int(holds)), BOOL)


def negated(product: p.Product) -> Expr:
    return product.children[1] if len(product.children) == 2 else p.Product(product.children[1:])
