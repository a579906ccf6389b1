"""Typed arithmetic on real scalars and vectors, as source text.

Types follow NumPy: a plain number takes the type of what it meets. As in C, an integer that meets a float takes the
float's type, and integers of under 32 bits are computed in 32.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np

from loopwright.codegen.printers.base import Dialect

BOOL, INT32, INT64, FLOAT32, FLOAT64 = map(np.dtype, ("?", "i4", "i8", "f4", "f8"))

_ATOM, _UNARY, _PRODUCT, _SUM, _OTHER = range(5)
_BINDS = {"*": _PRODUCT, "/": _PRODUCT, "%": _PRODUCT, "+": _SUM, "-": _SUM}
_FOLDS = {"+": operator.add, "-": operator.sub, "*": operator.mul}


@dataclass(frozen=True)
class Value:
    text: str
    dtype: np.dtype
    is_vector: bool = False
    binds: int = _ATOM
    number: int | float | None = None
    """Set for a plain number, which has no type of its own yet."""

    @staticmethod
    def plain(number: int | float) -> Value:
        dtype = FLOAT64 if isinstance(number, float) else INT32 if abs(number) < 2**31 else INT64
        return Value(literal(number, dtype), dtype, number=number)

    @staticmethod
    def compound(text: str, dtype: np.dtype, is_vector: bool = False) -> Value:
        return Value(text, dtype, is_vector, _OTHER)

    def operand(self, binds: int = _ATOM) -> str:
        return self.text if self.binds <= binds else f"({self.text})"


def literal(number: int | float, dtype: np.dtype) -> str:
    if dtype.kind != "f":
        number = int(number)
        suffix = "u" * (dtype.kind == "u") + "l" * (dtype.itemsize == 8)
        if number < 0 and number == -(2 ** (8 * dtype.itemsize - 1)):
            return f"({number + 1}{suffix} - 1)"
        text = f"{number}{suffix}"
    else:
        with np.errstate(over="ignore"):
            rounded = dtype.type(number)
        if not math.isfinite(rounded):
            text = "NAN" if math.isnan(rounded) else "-INFINITY" if rounded < 0 else "INFINITY"
            return f"({text})" if dtype == FLOAT32 else f"((double) {text})"
        text = f"{rounded!s}f" if dtype == FLOAT32 else repr(float(number))
    return f"({text})" if text.startswith("-") else text


class Arithmetic:
    """Builds the expressions of one statement. Values used more than once are bound to names in `lines`."""

    def __init__(self, dialect: Dialect, width: int, precision: np.dtype | None) -> None:
        self.dialect = dialect
        self.width = width
        self.precision = precision
        """The float type of the statement's result: the least precision for its plain numbers."""
        self.lines: list[str] = []
        self._bound = 0
        self._names: dict[str, str] = {}

    def width_of(self, value: Value) -> int:
        return self.width if value.is_vector else 1

    def type_of(self, value: Value) -> str:
        return self.dialect.type(INT32 if value.dtype == BOOL else value.dtype, self.width_of(value))

    def fresh(self) -> str:
        self._bound += 1
        return f"lw_{self._bound}"

    def bind(self, value: Value) -> Value:
        """Give it a name, or the name that the same text already has in this block."""
        if value.number is not None or value.text.isidentifier():
            return value
        if value.text not in self._names:
            self._names[value.text] = name = self.fresh()
            self.lines.append(f"const {self.type_of(value)} {name} = {value.text};")
        return Value(self._names[value.text], value.dtype, value.is_vector)

    @contextmanager
    def aside(self) -> Iterator[list[str]]:
        """Collect the lines of a branch apart from the rest."""
        outer = self.lines, self._names
        self.lines, self._names = [], dict(self._names)
        try:
            yield self.lines
        finally:
            self.lines, self._names = outer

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
        limits = np.iinfo(dtype)
        fits = all(limits.min <= value.number <= limits.max for value in values if value.number is not None)
        return dtype if fits or dtype.itemsize == 8 else INT64

    def cast(self, value: Value, dtype: np.dtype) -> Value:
        if dtype == BOOL:
            return self.truth(value)
        if value.number is not None and (dtype.kind == "f" or (dtype.itemsize >= 4 and math.isfinite(value.number))):
            return Value(literal(value.number, dtype), dtype)
        if value.dtype == BOOL:
            value = Value(f"-{value.operand()}", INT32, True, _UNARY) if value.is_vector else value
        if value.dtype == dtype:
            return value
        if value.is_vector:
            return Value(self.dialect.convert(value.text, dtype, self.width), dtype, True)
        return Value(f"({self.dialect.type(dtype)}) {value.operand()}", dtype, binds=_UNARY)

    def spread(self, value: Value) -> Value:
        """As a vector."""
        if value.is_vector:
            return value
        if value.dtype == BOOL:
            return Value(self.dialect.vector([f"-({value.text})"], INT32, self.width), BOOL, True)
        return Value(self.dialect.vector([value.text], value.dtype, self.width), value.dtype, True)

    def gather(self, lanes: Sequence[Value]) -> Value:
        dtype = lanes[0].dtype
        return Value(self.dialect.vector([lane.text for lane in lanes], dtype, self.width), dtype, True)

    def lane(self, value: Value, number: int) -> Value:
        if not value.is_vector:
            return value
        text = self.dialect.lane(value.operand(), number)
        return Value.compound(f"{text} != 0", BOOL) if value.dtype == BOOL else Value(text, value.dtype)

    def alike(self, values: Sequence[Value], dtype: np.dtype, *, spread: bool = False) -> list[Value]:
        cast = [self.cast(value, dtype) for value in values]
        return [self.spread(v) for v in cast] if spread and any(v.is_vector for v in cast) else cast

    def binary(self, symbol: str, left: Value, right: Value) -> Value:
        """One of C's operators, with ``/`` and ``%`` truncating on integers."""
        if left.number is not None and right.number is not None and symbol in _FOLDS:
            return Value.plain(_FOLDS[symbol](left.number, right.number))
        if symbol == "<<" and isinstance(left.number, int) and isinstance(right.number, int) and right.number >= 0:
            return Value.plain(left.number << right.number)
        left, right = self.alike([left, right], self.common([left, right]), spread=symbol in ("<<", ">>"))
        binds = _BINDS.get(symbol, _OTHER)
        first, second = (binds, binds - 1) if symbol in _BINDS else (_UNARY, _UNARY)
        text = f"{left.operand(first)} {symbol} {right.operand(second)}"
        return Value(text, left.dtype, left.is_vector or right.is_vector, binds)

    def unary(self, symbol: str, value: Value) -> Value:
        if symbol == "-" and value.number is not None:
            return Value.plain(-value.number)
        value = self.cast(value, self.common([value]))
        return replace(value, text=f"{symbol}{value.operand()}", binds=_UNARY)

    def divide(self, left: Value, right: Value) -> Value:
        if left.number is not None and right.number:
            return Value.plain(left.number / right.number)
        return self.binary("/", *self.alike([left, right], self.common([left, right], floating=True)))

    def floor_divide(self, left: Value, right: Value, *, remainder: bool = False) -> Value:
        """Python's ``//`` or ``%``."""
        may_trap = self.dialect.division_traps and (right.number or 0) <= 0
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

    def _without_traps(self, symbol: str, left: Value, right: Value) -> Value:
        """C's ``/`` or ``%`` on integers, with NumPy's results where the processor would stop."""
        kind, result = self.dialect.type(left.dtype), f"a {symbol} b"
        if left.dtype.kind == "i":
            result = f"b == -1 ? {f'({kind}) -(unsigned {kind}) a' if symbol == '/' else 0} : {result}"
        name = f"lw_{'quotient' if symbol == '/' else 'remainder'}_{kind.replace(' ', '_')}"
        self.dialect.function(name, kind, f"{kind} a, {kind} b", f"return b == 0 ? 0 : {result};")
        return self.by_lane(lambda a, b: Value(f"{name}({a.text}, {b.text})", left.dtype), [left, right])

    def compare(self, symbol: str, left: Value, right: Value) -> Value:
        left, right = self.alike([left, right], self.common([left, right], exact=True))
        text = f"{left.operand(_SUM)} {symbol} {right.operand(_SUM)}"
        if left.is_vector or right.is_vector:
            return Value(self.dialect.mask(text, left.dtype, self.width), BOOL, True)
        return Value.compound(text, BOOL)

    def truth(self, value: Value) -> Value:
        return value if value.dtype == BOOL else self.compare("!=", value, Value.plain(0))

    def logical(self, symbol: str, left: Value, right: Value) -> Value:
        if left.is_vector or right.is_vector:
            return Value.compound(
                f"{self.spread(left).operand()} {symbol[0]} {self.spread(right).operand()}", BOOL, True
            )
        return Value.compound(f"{left.operand()} {symbol} {right.operand()}", BOOL)

    def negation(self, value: Value) -> Value:
        return Value(f"{'~' if value.is_vector else '!'}{value.operand()}", BOOL, value.is_vector, _UNARY)

    def any(self, mask: Value) -> Value:
        return Value(self.dialect.any(mask.text, self.width), BOOL) if mask.is_vector else mask

    def select(self, condition: Value, then: Value, otherwise: Value) -> Value:
        """Only a scalar condition leaves the other side unevaluated."""
        dtype = then.dtype if then.dtype == otherwise.dtype and then.number is None else self.common([then, otherwise])
        then, otherwise = self.alike([then, otherwise], dtype, spread=True)
        if not condition.is_vector:
            text = f"{condition.operand()} ? {then.operand(_SUM)} : {otherwise.operand(_SUM)}"
            return Value.compound(text, dtype, then.is_vector)
        sides = self.spread(then).operand(), self.spread(otherwise).operand()
        return Value(
            self.dialect.select(condition.operand(), *sides, INT32 if dtype == BOOL else dtype, self.width), dtype, True
        )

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
        text = self.dialect.call(name, [value.text for value in alike], dtype, self.width_of(alike[0]))
        return Value(text, dtype, alike[0].is_vector)

    def power(self, base: Value, exponent: Value) -> Value:
        dtype = self.common([base, exponent])
        if dtype.kind == "f":
            return self.call("pow", [base, exponent])
        kind = self.dialect.type(dtype)
        name = self.dialect.function(
            f"lw_pow_{kind.replace(' ', '_')}",
            kind,
            f"{kind} base, {kind} n",
            f"{kind} result = n < 0 && base != 1 && base != -1 ? 0 : 1;",
            "for (; n != 0; n /= 2, base *= base)",
            "  if (n % 2 != 0) result *= base;",
            "return result;",
        )
        return self.by_lane(
            lambda a, b: Value(f"{name}({a.text}, {b.text})", dtype), self.alike([base, exponent], dtype)
        )

    def by_lane(self, function: Callable[..., Value], arguments: Sequence[Value]) -> Value:
        if not any(value.is_vector for value in arguments):
            return function(*arguments)
        bound = [self.bind(value) for value in arguments]
        return self.gather([function(*(self.lane(value, n) for value in bound)) for n in range(self.width)])
