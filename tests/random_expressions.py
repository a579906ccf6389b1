"""Random expressions over mixed dtypes, each with bounds that keep it free of overflow and say how far it may round.

Real inputs are small multiples of 1/4, so most arithmetic on them is exact. Only exact values are compared or
turned into integers. Nothing is drawn that docs/loopy.md lists as a difference that we mean.
"""

import dataclasses
import math

import numpy as np

INTEGERS = ("i1", "i2", "i4", "i4", "i4", "i8", "u1", "u2", "u4", "u8")
REALS = ("f4", "f4", "f8")
COMPLEX = ("c8", "c16")
SINGLE, DOUBLE = 2.0**-23, 2.0**-52
_ON_INTEGERS = "+ + - * * / // % ** & | ^ << >> ~ min max if test cast round".split()  # noqa: SIM905
_ON_REALS = "+ + - * * / / // ** smooth root step min if cast".split()  # noqa: SIM905


class Unfit(Exception):
    """What was drawn might overflow, or hang on a last bit."""


@dataclasses.dataclass(frozen=True)
class Value:
    text: str
    dtype: np.dtype
    """The type in which C computes it. For a real number, the narrowest that it may have."""
    low: float
    high: float
    bits: int = 0
    """After the point."""
    error: float = 0.0
    is_number: bool = False

    @property
    def size(self):
        return max(-self.low, self.high)

    @property
    def is_whole(self):
        return self.dtype.kind in "iu"


def promoted(dtype):
    return np.dtype("i4") if np.dtype(dtype).itemsize < 4 else np.dtype(dtype)


def _usual(first, second):
    """C's conversions, for integers."""
    return max(first.dtype, second.dtype, key=lambda dtype: (dtype.itemsize, dtype.kind == "u"))


def _whole(text, dtype, ends):
    low, high, limits = min(ends), max(ends), np.iinfo(dtype)
    if low <= limits.min - (dtype.kind == "u") or high > limits.max:
        if dtype.kind == "i":
            raise Unfit
        low, high = 0, limits.max
    return Value(text, dtype, low, high)


def _real(text, parts, ends, bits, error):
    dtypes = [part.dtype for part in parts if not part.is_whole] or ["f4"]
    dtype, size = np.result_type(*dtypes), max(map(abs, ends))
    if size > 1e12:
        raise Unfit
    widest = max(size * 2**bits, *(part.size * 2**part.bits for part in parts))
    if error or widest >= 2**23:
        error += 4 * (DOUBLE if np.finfo(dtype).bits == 64 else SINGLE) * max(size, *(part.size for part in parts))
    return Value(text, dtype, min(ends), max(ends), bits, error)


def _products(a, b):
    return [x * y for x in (a.low, a.high) for y in (b.low, b.high)]


class Expressions:
    """`leaf(dtype, kind)` gives the Value of a new or known input. `kind` is "any", "positive" or "nonzero"."""

    def __init__(self, rng, leaf):
        self.rng, self.leaf = rng, leaf

    def fitting(self, make):
        while True:
            try:
                return make()
            except Unfit:
                continue

    def of_type(self, dtype, depth=2):
        """A value to store in a `dtype`."""
        dtype = np.dtype(dtype)
        make = {"f": self.real, "c": self.complex}.get(dtype.kind, self.integer)
        return self.fitting(lambda: make(depth, dtype) if dtype.kind in "fc" else make(depth))

    def literal(self):
        magnitude = self.rng.choice([1, 2, 3, 5, 7, 100, 255, 1023, 1024, 70000, 2**31 - 1, 2**31, 4 * 10**9, 2**40])
        number = self.rng.choice([magnitude, self.rng.randint(1, 9)]) * self.rng.choice([1, 1, -1])
        return Value(f"({number})", np.dtype("i4" if abs(number) < 2**31 else "i8"), number, number, is_number=True)

    def _divisor(self):
        return self.literal() if self.rng.random() < 0.5 else self.leaf(self.rng.choice(INTEGERS), "nonzero")

    def integer(self, depth):
        """For a statement whose result is an integer."""
        rng = self.rng
        if depth == 0:
            return self.leaf(rng.choice(INTEGERS), "any")
        a = self.integer(rng.randrange(depth))
        b = self.literal() if rng.random() < 0.4 else self.integer(rng.randrange(depth))
        match operator := rng.choice(_ON_INTEGERS):
            case "+" | "-" | "*":
                return self._ring(operator, *rng.sample([a, b], 2))
            case "/" | "//" | "%":
                return self._division(operator, a, self._divisor())
            case "**":
                power = rng.choice(
                    [Value(str(k), np.dtype("i4"), k, k) for k in (2, 3, 4)] + [self.leaf("i4", "count")]
                )
                if a.dtype.kind == "u" or a.size ** (2 * power.high) >= 2**31:  # loopy squares once too often.
                    raise Unfit
                return _whole(f"({a.text}**{power.text})", a.dtype, [-(a.size**power.high), max(1, a.size**power.high)])
            case "&" | "|" | "^":
                reach = 2 ** int(max(a.size, b.size)).bit_length()
                ends = [-reach * (min(a.low, b.low) < 0), reach - 1]
                return _whole(f"({a.text} {operator} {b.text})", _usual(a, b), ends)
            case "<<" | ">>":
                count = rng.randint(1, 9)
                if operator == "<<" and a.low < 0:
                    raise Unfit
                ends = [end << count if operator == "<<" else end >> count for end in (int(a.low), int(a.high))]
                return _whole(f"({a.text} {operator} {count})", a.dtype, ends)
            case "~":
                return _whole(f"(~{a.text})", a.dtype, [-a.low - 1, -a.high - 1])
            case "min" | "max":
                a = self.leaf(dtype := rng.choice(["i4", "i8", "u4"]), "any")
                b = self.leaf(rng.choice([dtype, "i4"]), "any")
                return _whole(f"two_{operator}({a.text}, {b.text})", self._numpys(a, b), [a.low, a.high, b.low, b.high])
            case "if":
                a, b = self.leaf(rng.choice(INTEGERS[:-1]), "any"), self.leaf(rng.choice(INTEGERS[:-1]), "any")
                text = f"({a.text} if {self.test(depth - 1)} else {b.text})"
                return _whole(text, self._numpys(a, b), [a.low, a.high, b.low, b.high])
            case "test":
                return Value(self.test(depth - 1), np.dtype("i4"), 0, 1)
            case "cast":
                limits = np.iinfo(dtype := np.dtype(rng.choice(INTEGERS)))
                fits = limits.min <= a.low and a.high <= limits.max
                ends = (a.low, a.high) if fits else (limits.min, limits.max)
                return Value(f"cast_{dtype}({a.text})", promoted(dtype), *ends)
        x, y = self.leaf(rng.choice(REALS), "any"), self.leaf(rng.choice(REALS), "any")
        text, size = rng.choice([f"{x.text}*{y.text}", f"floor({x.text})", f"3*{x.text}"]), int(x.size * y.size) + 1
        return Value(f"cast_int32({text})", np.dtype("i4"), -size, size)

    def _numpys(self, a, b):
        return promoted(np.result_type(a.dtype, b.dtype))

    def _ring(self, operator, a, b):
        dtype = _usual(a, b)
        if operator == "-" and b.dtype == np.uint32 and dtype != np.uint32:
            raise Unfit
        if operator == "-" and b.dtype.kind == "i":
            _whole("", b.dtype, [-b.low, -b.high])
        ends = {"+": [a.low + b.low, a.high + b.high], "-": [a.low - b.high, a.high - b.low], "*": _products(a, b)}
        # C gets no brackets round a sum in a sum, so its terms may meet in any order.
        if dtype.kind == "i" and operator != "*":
            _whole("", dtype, [-a.size - b.size, a.size + b.size])
        return _whole(f"({a.text} {operator} {b.text})", dtype, ends[operator])

    def _division(self, operator, a, b):
        dtype = _usual(a, b)
        # loopy takes a quotient for a real number, and so too a uint64 that has met a signed integer.
        is_real = " / " in a.text or (a.dtype == np.uint64 and "(" in a.text)
        if operator != "/" and (is_real or (dtype.kind == "u" and min(a.low, b.low) < 0)):
            raise Unfit
        _whole(
            "", a.dtype if a.dtype.kind == "i" else dtype, [-a.size - b.size] * (dtype.kind == "i") + [a.size + b.size]
        )
        size = b.size if operator == "%" else a.size
        text = f"({a.text} {operator} {b.text})"
        return _whole(text, dtype, [-size * (min(a.low, b.low) < 0), size])

    def test(self, depth):
        rng = self.rng
        if depth and rng.random() < 0.3:
            first, second = self.test(depth - 1), self.test(depth - 1)
            return rng.choice([f"({first} and {second})", f"({first} or {second})", f"(not {first})"])
        if rng.random() < 0.5:
            a, b = self.leaf(rng.choice(INTEGERS[:-1]), "any"), self.leaf(rng.choice(INTEGERS[:-1]), "any")
            a = self._ring(rng.choice("+*"), a, self.literal()) if rng.random() < 0.3 else a
            b = rng.choice([b, self.literal()])
            if _usual(a, b).kind == "u" and min(a.low, b.low) < 0:
                raise Unfit
            right = b.text
        else:
            a = self.real(min(depth, 1), np.dtype("f4"))
            if a.error or a.is_whole:
                raise Unfit
            right = rng.choice([self.leaf(rng.choice(REALS), "any").text, "0", "0.25", "0.1", "-1.5", "2"])
        return f"({a.text} {rng.choice(['<', '<=', '>', '>=', '==', '!='])} {right})"

    def _number(self, result):
        """In a statement whose result is real, every plain number has that type."""
        text = self.rng.choice(["2", "3", "-1", "0.5", "1.25", "0.1", "1e-3", "2.0", "3000000000", "16777217", "0.1f"])
        number, dtype = float(text.rstrip("f")), np.dtype("f4") if text.endswith("f") else np.finfo(result).dtype
        is_exact = (number * 4).is_integer() and abs(number) < 2**23
        error = 0.0 if is_exact else abs(number) * (DOUBLE if dtype == np.float64 else SINGLE)
        return Value(f"({text})", dtype, number, number, 2 * (not number.is_integer()), error, is_number=True)

    def real(self, depth, result):
        """For a statement whose result is real. There loopy divides integers as real numbers."""
        rng = self.rng
        if depth == 0:
            return self.leaf(rng.choice([*REALS, *REALS, *INTEGERS]), "any" if rng.random() < 0.7 else "positive")
        a = self.real(rng.randrange(depth), result)
        b = self._number(result) if rng.random() < 0.4 else self.real(rng.randrange(depth), result)
        match operator := rng.choice(_ON_REALS):
            case "+" | "-" | "*":
                return self._field(operator, *rng.sample([a, b], 2))
            case "/":
                b = rng.choice([self._number(result), self.leaf(rng.choice([*REALS, "i4", "i8", "u1"]), "nonzero")])
                least = b.size if b.is_number else 0.25
                size = a.size / least
                whole = Value("", np.finfo(result).dtype, 0, 0) if a.is_whole and b.is_whole else a
                error = a.error / least + size * b.error / least + 1e-300
                return _real(f"({a.text} / {b.text})", [a, b, whole], [-size, size], 0, error)
            case "//":
                return self._division(rng.choice(["//", "%"]), self.integer(0), self._divisor())
            case "**":
                a, power = self.leaf(rng.choice(REALS), "positive"), rng.choice(["2", "3", "-1", "-2", "0.5", "1.5"])
                return _real(f"({a.text}**({power}))", [a], [0, 64], 0, 64 * 8 * self._roundoff(a))
            case "smooth" | "root":
                a = self.leaf(rng.choice(REALS), "positive" if operator == "root" else "any")
                name = rng.choice(["sqrt", "log"] if operator == "root" else ["sin", "cos", "exp", "tanh", "atan"])
                size = math.exp(a.size) if name == "exp" else 2
                return _real(f"{name}({a.text})", [a], [-size, size], 0, 8 * size * self._roundoff(a))
            case "step":
                a = self.leaf(rng.choice(REALS), "any")
                return _real(f"{rng.choice(['floor', 'ceil', 'abs'])}({a.text})", [a], [-a.size, a.size], a.bits, 0)
            case "min":
                a, b = self.leaf(rng.choice(REALS), "any"), self.leaf(rng.choice(REALS), "any")
                text = f"{rng.choice(['two_min', 'two_max', 'fmin', 'fmax'])}({a.text}, {b.text})"
                return _real(text, [a, b], [a.low, a.high, b.low, b.high], 2, 0)
            case "if":
                if a.is_whole or b.is_whole:
                    raise Unfit
                text, narrower = f"({a.text} if {self.test(depth - 1)} else {b.text})", min(a.dtype, b.dtype)
                narrower = narrower if not b.is_number else np.dtype("f4")
                parts = [dataclasses.replace(part, dtype=narrower) for part in (a, b)]
                return _real(text, parts, [a.low, a.high, b.low, b.high], max(a.bits, b.bits), max(a.error, b.error))
        dtype = np.dtype(rng.choice(REALS))
        return _real(f"cast_{dtype}({a.text})", [dataclasses.replace(a, dtype=dtype)], [a.low, a.high], a.bits, a.error)

    def _roundoff(self, value):
        return DOUBLE if value.dtype in (np.float64, np.complex128) else SINGLE

    def _field(self, operator, a, b):
        if a.is_whole and b.is_whole:
            if operator == "-" and b.dtype.kind == "u":  # Its -1 is a real number here.
                return _real(f"({a.text} - {b.text})", [a, b], [a.low - b.high, a.high - b.low], 0, 0)
            if a.dtype.kind != b.dtype.kind:  # Whether it wraps hangs on brackets that loopy does not print.
                raise Unfit
            whole = self._ring(operator, a, b)
            if whole.size >= 2**23:
                raise Unfit
            return whole
        text = f"({a.text} {operator} {b.text})"
        if operator == "*":
            error = a.error * (b.size + b.error) + b.error * a.size
            return _real(text, [a, b], _products(a, b), a.bits + b.bits, error)
        ends = [-a.size - b.size, a.size + b.size]
        return _real(text, [a, b], ends, max(a.bits, b.bits), a.error + b.error)

    def complex(self, depth, result):
        rng = self.rng
        if depth == 0:
            return self.leaf(rng.choice(COMPLEX), "any")
        a = self.complex(rng.randrange(depth), result)
        real = self.leaf(rng.choice([*REALS, "i4"]), "any")
        imaginary = Value(rng.choice(["1j", "2.5j", "(2 + 1j)"]), np.dtype("c8"), -3, 3, 1)
        b = rng.choice([self.complex(rng.randrange(depth), result), real, imaginary])
        match operator := rng.choice(["+", "-", "*", "*", "/", "conj", "part", "exp", "**"]):
            case "+" | "-" | "*":
                value = self._field(operator, *rng.sample([a, b], 2))
                return dataclasses.replace(value, low=-value.size, high=value.size)
            case "/":
                b, size = self.leaf(rng.choice([*COMPLEX, *REALS]), "nonzero"), 4 * a.size
                return _real(f"({a.text} / {b.text})", [a, b], [-size, size], 0, 4 * a.error + 1e-300)
            case "conj":
                return dataclasses.replace(a, text=f"conj({a.text})")
            case "part":
                a, name = self.complex(0, result), rng.choice(["real", "imag", "abs"])
                part = Value(f"{name}({a.text})", np.finfo(a.dtype).dtype, -a.size, a.size, a.bits)
                error = 8 * a.size * self._roundoff(a) * (name == "abs")
                return self._field("*", dataclasses.replace(part, error=error), imaginary)
            case "exp":
                a = self.complex(0, result)
                return _real(f"exp({a.text})", [a], [-60, 60], 0, 60 * 16 * self._roundoff(a))
        a = self.complex(0, result)
        return dataclasses.replace(self._field("*", a, a), text=f"({a.text}**2)")
