"""Arithmetic on numbers that may be complex. The real and imaginary parts are separate values, so they vectorise."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from loopwright.codegen.lower.values import Arithmetic, Value
from loopwright.common.errors import BuildError

MAX_UNROLLED_POWER = 64


class Complex(NamedTuple):
    real: Value
    imag: Value


Number = Value | Complex

ZERO, ONE = Value.plain(0), Value.plain(1)


def parts(number: Number, count: int = 1) -> tuple[Value, ...]:
    """The parts of a number. With a `count` of 2, a real number gets an imaginary zero."""
    return tuple(number) if isinstance(number, Complex) else (number, ZERO)[:count]


def whole(values: Sequence[Value]) -> Number:
    return values[0] if len(values) == 1 else Complex(*values)


def real_only(number: Number, use: str) -> Value:
    if isinstance(number, Complex):
        raise BuildError(f"a complex number cannot be used in {use}")
    return number


class Numbers:
    def __init__(self, reals: Arithmetic) -> None:
        self.reals = reals

    def each(self, function: Callable[..., Value], *numbers: Number) -> Number:
        count = max(len(parts(number)) for number in numbers)
        return whole([function(*group) for group in zip(*(parts(n, count) for n in numbers), strict=True)])

    def bind(self, number: Number) -> Number:
        return self.each(self.reals.bind, number)

    def _bound(self, number: Number) -> Complex:
        return Complex(*map(self.reals.bind, parts(number, 2)))

    def negate(self, number: Number) -> Number:
        return self.each(lambda part: self.reals.unary("-", part), number)

    def add(self, left: Number, right: Number, symbol: str = "+") -> Number:
        if isinstance(left, Complex) and isinstance(right, Value):
            return Complex(self.reals.binary(symbol, left.real, right), left.imag)
        return self.each(lambda a, b: self.reals.binary(symbol, a, b), left, right)

    def multiply(self, left: Number, right: Number) -> Number:
        op = self.reals.binary
        if isinstance(left, Value) and isinstance(right, Value):
            return op("*", left, right)
        if isinstance(left, Value) or isinstance(right, Value):
            scale, number = (left, right) if isinstance(left, Value) else (right, left)
            factor = self.reals.bind(real_only(scale, "scaling"))
            return self.each(lambda part: op("*", part, factor), number)
        (a, b), (c, d) = self._bound(left), self._bound(right)
        return Complex(op("-", op("*", a, c), op("*", b, d)), op("+", op("*", a, d), op("*", b, c)))

    def divide(self, left: Number, right: Number) -> Number:
        r = self.reals
        if isinstance(right, Value):
            divisor = r.bind(right) if isinstance(left, Complex) else right
            return self.each(lambda part: r.divide(part, divisor), left)
        # Scaling by the larger part keeps the squares from overflowing or vanishing.
        dtype = r.common([*parts(left), *right])
        c, d = self._bound(self.each(lambda part: part if part.number is not None else r.cast(part, dtype), right))
        scale = r.bind(r.divide(ONE, r.call("max", [r.call("abs", [c]), r.call("abs", [d])])))
        u, v = self._bound(self.multiply(scale, Complex(c, d)))
        norm = r.divide(scale, r.binary("+", r.binary("*", u, u), r.binary("*", v, v)))
        return self.multiply(self.multiply(left, Complex(u, r.unary("-", v))), norm)

    def power(self, base: Number, exponent: Number) -> Number:
        count = exponent.number if isinstance(exponent, Value) else None
        if isinstance(count, float) and (isinstance(base, Complex) or base.dtype.kind == "f") and count.is_integer():
            count = int(count)
        if isinstance(count, int) and abs(count) <= MAX_UNROLLED_POWER:
            return self._by_squaring(base, count) if count >= 0 else self.divide(ONE, self._by_squaring(base, -count))
        if isinstance(base, Value) and isinstance(exponent, Value):
            return self.reals.power(base, exponent)
        if isinstance(base, Value) and (base.number or 0) > 0:
            return self.call("exp", [self.multiply(exponent, Value.plain(math.log(base.number or 1)))])
        base, exponent = self._bound(base), self.bind(exponent)
        at_zero = ZERO if count else self.reals.cast(self.equal(exponent, ZERO), base.real.dtype)
        is_zero = self.reals.bind(self.equal(base, ZERO))
        result = self.call("exp", [self.multiply(exponent, self.call("log", [base]))])
        return self.each(lambda a, b: self.reals.select(is_zero, a, b), at_zero, result)

    def _by_squaring(self, base: Number, count: int) -> Number:
        if count < 2:
            return base if count else ONE
        base = self.bind(base)
        root = self.bind(self._by_squaring(base, count // 2))
        square = self.multiply(root, root)
        return self.multiply(square, base) if count % 2 else square

    def equal(self, left: Number, right: Number) -> Value:
        same = parts(self.each(lambda a, b: self.reals.compare("==", a, b), left, right))
        return same[0] if len(same) == 1 else self.reals.logical("&&", *same)

    def call(self, name: str, arguments: Sequence[Number]) -> Number:
        first = arguments[0]
        if name == "pow":
            return self.power(*arguments)
        if name in ("real", "imag"):
            return parts(first, 2)[name == "imag"]
        if name == "conj":
            return Complex(first.real, self.reals.unary("-", first.imag)) if isinstance(first, Complex) else first
        if isinstance(first, Complex) and len(arguments) == 1:
            return self._complex_call(name, self._bound(first))
        return self.reals.call(name, [real_only(argument, name) for argument in arguments])

    def _complex_call(self, name: str, z: Complex) -> Number:
        r, (x, y) = self.reals, z

        def f(function: str, *arguments: Value) -> Value:
            return r.call(function, arguments)

        def times(one: Value, other: Value) -> Value:
            return r.binary("*", one, other)

        match name:
            case "abs":
                return f("hypot", x, y)
            case "exp":
                return self.multiply(f("exp", x), Complex(f("cos", y), f("sin", y)))
            case "log":
                return Complex(f("log", f("hypot", x, y)), f("atan2", y, x))
            case "sqrt":
                large = r.bind(f("sqrt", times(Value.plain(0.5), r.binary("+", f("hypot", x, y), f("abs", x)))))
                small = r.bind(
                    r.select(r.compare("==", large, ZERO), ZERO, r.divide(f("abs", y), r.binary("+", large, large)))
                )
                right = r.bind(r.compare(">=", x, ZERO))
                return Complex(r.select(right, large, small), f("copysign", r.select(right, small, large), y))
            case "sin":
                return Complex(times(f("sin", x), f("cosh", y)), times(f("cos", x), f("sinh", y)))
            case "cos":
                return Complex(times(f("cos", x), f("cosh", y)), r.unary("-", times(f("sin", x), f("sinh", y))))
            case "sinh":
                return Complex(times(f("sinh", x), f("cos", y)), times(f("cosh", x), f("sin", y)))
            case "cosh":
                return Complex(times(f("cosh", x), f("cos", y)), times(f("sinh", x), f("sin", y)))
            case "tanh":
                a, b = r.bind(f("tanh", x)), r.bind(f("tan", y))
                return self.divide(Complex(a, b), Complex(ONE, times(a, b)))
            case "tan":
                a, b = r.bind(f("tan", x)), r.bind(f("tanh", y))
                return self.divide(Complex(a, b), Complex(ONE, r.unary("-", times(a, b))))
        raise BuildError(f"{name} is not defined for complex numbers")
