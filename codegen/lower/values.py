"""Typed arithmetic on real scalars and vectors.

Types follow NumPy: a plain number takes the type of what it meets. As in C, an integer that meets a float takes the
float's type, integers of under 32 bits are computed in 32, and a number of over 31 bits has 64. `ir.arithmetic` has
put a cast wherever loopy's rules differ from these.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np

from loopwright.codegen import tree as t
from loopwright.ir.value_types import BOOL, FLOAT64, INT32, INT64

_FOLDS = {"+": operator.add, "-": operator.sub, "*": operator.mul}


@dataclass(frozen=True)
class Value:
    node: t.Expression
    dtype: np.dtype
    is_vector: bool = False
    number: int | float | None = None
    """Set for a plain number, which has no type of its own yet."""

    @staticmethod
    def plain(number: int | float) -> Value:
        dtype = FLOAT64 if isinstance(number, float) else INT32 if abs(number) < 2**31 else INT64
        return Value(literal(number, dtype), dtype, number=number)


def literal(number: int | float, dtype: np.dtype) -> t.Integer | t.Real:
    if dtype.kind != "f":
        return t.Integer(int(number), dtype)
    with np.errstate(over="ignore"):
        return t.Real(float(dtype.type(number)).hex(), dtype)


class Arithmetic:
    """Builds the expressions of one statement. Values used more than once are bound to names in `body`."""

    def __init__(self, make: t.Nodes, features: t.Features, width: int, precision: np.dtype | None) -> None:
        self.make, self.features, self.width = make, features, width
        self.precision = precision
        """The float type of the statement's result: the least precision for its plain numbers."""
        self.body: list[t.Statement] = []
        self._bound = 0
        self._names: dict[t.Expression, t.Name] = {}

    def width_of(self, value: Value) -> int:
        return self.width if value.is_vector else 1

    def type_of(self, value: Value) -> t.Type:
        return self.make(t.Type, INT32 if value.dtype == BOOL else value.dtype, self.width_of(value))

    def fresh(self) -> t.Name:
        self._bound += 1
        return self.make(t.Name, f"lw_{self._bound}")

    def bind(self, value: Value) -> Value:
        """Give it a name, or the name that the same expression already has in this block."""
        if value.number is not None or isinstance(value.node, t.Name):
            return value
        if value.node not in self._names:
            self._names[value.node] = name = self.fresh()
            self.body.append(self.make(t.Let, self.type_of(value), name, value.node))
        return Value(self._names[value.node], value.dtype, value.is_vector)

    @contextmanager
    def aside(self) -> Iterator[list[t.Statement]]:
        """Collect the statements of a branch apart from the rest."""
        outer = self.body, self._names
        self.body, self._names = [], dict(self._names)
        try:
            yield self.body
        finally:
            self.body, self._names = outer

    def common(self, values: Sequence[Value], *, floating: bool = False, exact: bool = False) -> np.dtype:
        """The type in which `values` combine. Where `exact`, a plain number takes just the type of the others."""
        typed = [value.dtype for value in values if value.number is None]
        floats = [dtype for dtype in typed if dtype.kind == "f"]
        has_plain_float = any(isinstance(value.number, float) for value in values)
        if floats:
            least = [self.precision] if has_plain_float and self.precision is not None and not exact else []
            return np.result_type(*floats, *least)
        if floating or has_plain_float:
            return FLOAT64 if self.precision is None else self.precision
        widened = [INT32 if dtype.itemsize < 4 else dtype for dtype in typed]
        dtype = np.result_type(*widened) if widened else INT32
        dtype = dtype if dtype.kind in "iu" else np.dtype("u8")
        lowest = 0 if dtype.kind == "u" else 1 - 2**31  # C takes -2147483648 for a long.
        fits = all(lowest <= value.number < 2**31 for value in values if value.number is not None)
        return dtype if fits or dtype.itemsize == 8 else INT64

    def cast(self, value: Value, dtype: np.dtype) -> Value:
        if dtype == BOOL:
            return self.truth(value)
        if value.number is not None and (dtype.kind == "f" or (dtype.itemsize >= 4 and math.isfinite(value.number))):
            return Value(literal(value.number, dtype), dtype)
        if value.dtype == BOOL:
            value = Value(self.make(t.Unary, "-", value.node), INT32, True) if value.is_vector else value
        if value.dtype == dtype:
            return value
        if value.is_vector:
            return Value(self.make(t.Convert, (value.node,), dtype, self.width), dtype, True)
        return Value(self.make(t.Cast, self.make(t.Type, dtype, 1), value.node), dtype)

    def spread(self, value: Value) -> Value:
        """As a vector."""
        if value.is_vector:
            return value
        if value.dtype == BOOL:
            bits = Value(self.make(t.Unary, "-", self.make(t.Group, value.node)), INT32)
            return replace(self.gather([bits]), dtype=BOOL)
        return self.gather([value])

    def gather(self, lanes: Sequence[Value]) -> Value:
        dtype = lanes[0].dtype
        return Value(self.make(t.Vector, tuple(lane.node for lane in lanes), dtype, self.width), dtype, True)

    def lane(self, value: Value, number: int) -> Value:
        if not value.is_vector:
            return value
        lane = self.make(t.Lane, value.node, number)
        return Value(self.make(t.Compare, "!=", lane, t.Integer(0)) if value.dtype == BOOL else lane, value.dtype)

    def alike(self, values: Sequence[Value], dtype: np.dtype, *, spread: bool = False) -> list[Value]:
        cast = [self.cast(value, dtype) for value in values]
        return [self.spread(v) for v in cast] if spread and any(v.is_vector for v in cast) else cast

    def binary(self, symbol: str, left: Value, right: Value) -> Value:
        """One of C's operators, with ``/`` and ``%`` truncating on integers."""
        if left.number is not None and right.number is not None and symbol in _FOLDS:
            return Value.plain(_FOLDS[symbol](left.number, right.number))
        left, right = self.alike([left, right], self.common([left, right]))
        return Value(self.make(t.Binary, symbol, left.node, right.node), left.dtype, left.is_vector or right.is_vector)

    def shift(self, symbol: str, left: Value, right: Value) -> Value:
        """The count never changes the sign of the result, nor the width at which an unsigned one wraps around."""
        if symbol == "<<" and isinstance(left.number, int) and isinstance(right.number, int) and right.number >= 0:
            return Value.plain(left.number << right.number)
        own = self.common([left])
        dtype = own if own.kind == "u" else np.dtype(f"i{max(own.itemsize, right.dtype.itemsize)}")
        return self.binary(symbol, *self.alike([left, right], dtype, spread=True))

    def unary(self, symbol: str, value: Value) -> Value:
        if symbol == "-" and value.number is not None:
            return Value.plain(-value.number)
        value = self.cast(value, self.common([value]))
        return replace(value, node=self.make(t.Unary, symbol, value.node))

    def divide(self, left: Value, right: Value) -> Value:
        if left.number is not None and right.number:
            return Value.plain(left.number / right.number)
        return self.binary("/", *self.alike([left, right], self.common([left, right], floating=True)))

    def floor_divide(self, left: Value, right: Value, *, remainder: bool = False) -> Value:
        """Python's ``//`` or ``%``."""
        may_trap = self.features.division_traps and (right.number or 0) <= 0
        divided = self._without_traps if may_trap else self.binary
        left, right = map(self.bind, self.alike([left, right], self.common([left, right])))
        if left.dtype.kind == "u":
            return divided("%" if remainder else "/", left, right)
        zero, is_float = Value.plain(0), left.dtype.kind == "f"
        # Only fmod is exact: a - floor(a / b) * b can fall outside 0 to b.
        rest = self.bind(self.call("fmod", [left, right]) if is_float else divided("%", left, right))
        signs = self.call("copysign", [right, rest]) if is_float else self.binary("^", left, right)
        signs_differ = self.compare("!=", signs, right) if is_float else self.compare("<", signs, zero)
        short = self.logical("&&", self.compare("!=", rest, zero), signs_differ)
        if remainder:
            return self.binary("+", rest, self.select(short, right, zero))
        if is_float:
            quotient = self.call("rint", [self.binary("/", self.binary("-", left, rest), right)])
        else:
            quotient = divided("/", left, right)
        return self.binary("-", quotient, self.cast(short, left.dtype))

    def truncated(self, symbol: str, left: Value, right: Value) -> Value:
        """C's ``/`` or ``%`` on integers."""
        may_trap = self.features.division_traps and (right.number or 0) <= 0
        divided = self._without_traps if may_trap else self.binary
        return divided(symbol, *self.alike([left, right], self.common([left, right])))

    def _without_traps(self, symbol: str, left: Value, right: Value) -> Value:
        """C's ``/`` or ``%`` on integers, with NumPy's results where the processor would stop."""
        function = self.make(t.IntegerFunction, "quotient" if symbol == "/" else "remainder", left.dtype)
        return self._by_lane(function, left, right)

    def compare(self, symbol: str, left: Value, right: Value) -> Value:
        left, right = self.alike([left, right], self.common([left, right], exact=True))
        comparison = self.make(t.Compare, symbol, left.node, right.node)
        if left.is_vector or right.is_vector:
            return Value(self.make(t.Mask, (comparison,), left.dtype, self.width), BOOL, True)
        return Value(comparison, BOOL)

    def truth(self, value: Value) -> Value:
        return value if value.dtype == BOOL else self.compare("!=", value, Value.plain(0))

    def logical(self, symbol: str, left: Value, right: Value) -> Value:
        if left.is_vector or right.is_vector:
            return Value(self.make(t.Logical, symbol[0], self.spread(left).node, self.spread(right).node), BOOL, True)
        return Value(self.make(t.Logical, symbol, left.node, right.node), BOOL)

    def negation(self, value: Value) -> Value:
        return Value(self.make(t.Unary, "~" if value.is_vector else "!", value.node), BOOL, value.is_vector)

    def any(self, mask: Value) -> Value:
        return Value(self.make(t.AnyLane, (mask.node,), INT32, self.width), BOOL) if mask.is_vector else mask

    def select(self, condition: Value, then: Value, otherwise: Value) -> Value:
        """Only a scalar condition leaves the other side unevaluated."""
        dtype = then.dtype if then.dtype == otherwise.dtype and then.number is None else self.common([then, otherwise])
        then, otherwise = self.alike([then, otherwise], dtype, spread=True)
        if not condition.is_vector:
            return Value(self.make(t.Conditional, condition.node, then.node, otherwise.node), dtype, then.is_vector)
        first, second, kind = self.spread(then).node, self.spread(otherwise).node, INT32 if dtype == BOOL else dtype
        return Value(self.make(t.Select, (condition.node, first, second), kind, self.width), dtype, True)

    def call(self, name: str, arguments: Sequence[Value]) -> Value:
        dtype = self.common(arguments, floating=name not in ("abs", "min", "max", "clamp"))
        if name == "isnan":
            value = self.bind(arguments[0])
            return self.compare("!=", value, value)
        if dtype.kind == "f":
            name = {"abs": "fabs", "min": "fmin", "max": "fmax"}.get(name, name)
        elif name == "abs":
            value = self.bind(self.cast(arguments[0], dtype))
            return value if dtype.kind == "u" else self.call("max", [value, self.unary("-", value)])
        alike = self.alike(arguments, dtype, spread=True)
        node = self.make(t.Call, tuple(value.node for value in alike), dtype, self.width_of(alike[0]), name)
        return Value(node, dtype, alike[0].is_vector)

    def power(self, base: Value, exponent: Value) -> Value:
        dtype = self.common([base, exponent])
        if dtype.kind == "f":
            return self.call("pow", [base, exponent])
        return self._by_lane(self.make(t.IntegerFunction, "pow", dtype), *self.alike([base, exponent], dtype))

    def _by_lane(self, function: t.IntegerFunction, left: Value, right: Value) -> Value:
        if not left.is_vector and not right.is_vector:
            return Value(self.make(t.Apply, function, left.node, right.node), left.dtype)
        left, right = self.bind(left), self.bind(right)
        return self.gather(
            [self._by_lane(function, self.lane(left, n), self.lane(right, n)) for n in range(self.width)]
        )
