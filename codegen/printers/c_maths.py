"""Maths functions in C, on scalars and on vectors."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from loopwright.codegen.printers import c_prelude
from loopwright.codegen.printers.base import short_name
from loopwright.codegen.printers.c_vectors import either, in_halves

if TYPE_CHECKING:
    from loopwright.codegen.printers.c import C

_DOUBLE = np.dtype("f8")

_PICKS = {
    "min": "a < b",
    "max": "a > b",
    "fmin": "(a < b) | (b != b)",
    "fmax": "(a > b) | (b != b)",
}
"""Where each gives its first argument."""

_INSTRUCTIONS = frozenset(["fabs", "copysign", "sqrt", "fma", "floor", "ceil", "trunc", "rint"])
"""Compilers join the lanes of these again."""

_LATER = (
    "acos acosh asin asinh atan atan2 atanh cbrt cosh erf erfc exp10 exp2 expm1 hypot log10 log1p log2 sinh tan tanh"
)
_GLIBC = {
    **dict.fromkeys(["cos", "exp", "log", "sin"], (22, 38)),
    "pow": (22, 40),
    **dict.fromkeys(_LATER.split(), (35, 40)),
}
"""The version 2.N from which glibc is sure to have a vector form, on x86-64 and on Arm."""

_X86_FORMS = {16: ("b", "__x86_64__"), 32: ("d", "__AVX2__"), 64: ("e", "__AVX512F__")}


def function(c: C, name: str, arity: int, dtype: np.dtype, width: int) -> str:
    """Defines the function `name` of OpenCL's library for one type, and gives what it is called here."""
    kind, names = c.type(dtype, width), "abc"[:arity]
    body = _composed(c, name, dtype, width) or (_scalar if width == 1 else _vector)(c, name, names, dtype, width)
    parameters = ", ".join(f"{kind} {each}" for each in names)
    return c.function(f"lw_{name}_{short_name(dtype, width)}", kind, parameters, *body)


def _composed(c: C, name: str, dtype: np.dtype, width: int) -> list[str]:
    kind, bits = c.type(dtype, width), c.type(np.dtype(f"i{dtype.itemsize}"), width)
    if name in _PICKS and width == 1:
        return [f"return {_PICKS[name]} ? a : b;"]
    if name in _PICKS:
        return [
            f"const {bits} first = {_PICKS[name]};",
            f"return ({kind}) ((({bits}) a & first) | (({bits}) b & ~first));",
        ]
    if name == "clamp":
        least, most = ("f" * (dtype.kind == "f") + each for each in ("max", "min"))
        return [f"return {c.call(most, [c.call(least, 'ab', dtype, width), 'c'], dtype, width)};"]
    if name == "rsqrt":
        return _reciprocal_root(c, dtype, width)
    if name == "sqrt" and width * dtype.itemsize >= 16:
        return _root(c, dtype, width)
    if name in ("fabs", "copysign") and width > 1:
        size = f"{(1 << 8 * dtype.itemsize - 1) - 1:#x}"
        return [f"return ({kind}) ((({bits}) a & {size}){f' | (({bits}) b & ~{size})' * (name == 'copysign')});"]
    return []


def _root(c: C, dtype: np.dtype, width: int) -> list[str]:
    """Compilers do not always join the lanes of a square root again, least of all beyond one register."""
    feature = {16: "__AVX__", 32: "__AVX__", 64: "__AVX512F__"}.get(width * dtype.itemsize)
    native = [f'__asm__("vsqrtp{"d" if dtype.itemsize == 8 else "s"} %0, %0" : "+v"(a));', "return a;"]
    otherwise = _in_parts(c, "sqrt", "a", dtype, width, width * dtype.itemsize > 16)
    return either(*[(f"defined({feature})", native)] * bool(feature), otherwise=otherwise)


def _reciprocal_root(c: C, dtype: np.dtype, width: int) -> list[str]:
    """Eight doubles would wait for the divider. If they fill two registers, it takes one and the other is estimated."""
    if dtype != _DOUBLE or width < 8:
        return [f"return 1 / {c.call('sqrt', 'a', dtype, width)};"]
    if width > 8:
        return _in_parts(c, "rsqrt", "a", dtype, width, True)
    exact, estimated = c.call("rsqrt", ["a_.half[0]"], dtype, 4), f"{_estimated_root(c, 4)}(a_.half[1])"
    halves = [in_halves(c, "a", dtype, 8), f"a_.half[0] = {exact};", f"a_.half[1] = {estimated};", "return a_.whole;"]
    return either(("defined(__AVX512F__)", [f"return {_estimated_root(c, 8)}(a);"]), otherwise=halves)


def _estimated_root(c: C, width: int) -> str:
    """x86 gives a reciprocal root to 12 bits, and a series in the error brings it within one unit in the last place.

    The estimate is a float. Zeros, infinities, NaNs and numbers beyond a float's range go to the divider.
    """
    kind, single, bits = (c.type(np.dtype(each), width) for each in ("f8", "f4", "u4"))
    exact = f"return 1 / {c.call('sqrt', 'a', _DOUBLE, width)};"
    estimated = [
        f"{single} near = {c.convert('a', np.dtype('f4'), width)};",
        f"const {single} is_odd = ({single}) (({bits}) near - 0x01000000u >= 0x7d000000u);",
        f"if (__builtin_expect(__builtin_ia32_movmskps{'256' * (width == 8)}(is_odd), 0)) {exact}",
        '__asm__("vrsqrtps %0, %0" : "+x"(near));',
        f"const {kind} y = {c.convert('near', _DOUBLE, width)}, e = 1 - a * (y * y);",
        "return y + y * e * (0.5 + e * (0.375 + e * (0.3125 + e * 0.2734375)));",
    ]
    body = either(("defined(__AVX2__) && defined(__FMA__)", estimated), otherwise=[exact])
    return c.function(f"lw_estimated_rsqrt_double{width}", kind, f"{kind} a", *body)


def _in_parts(c: C, name: str, names: str, dtype: np.dtype, width: int, is_halved: bool) -> list[str]:
    """From the function on each half of the vectors, or else on each lane."""
    if not is_halved:
        single = c.call(name, [f"{each}[l]" for each in names], dtype, 1)
        return [f"for (int l = 0; l < {width}; ++l) a[l] = {single};", "return a;"]
    lines = [in_halves(c, each, dtype, width) for each in names]
    for n in range(2):
        lines.append(f"a_.half[{n}] = {c.call(name, [f'{x}_.half[{n}]' for x in names], dtype, width // 2)};")
    return [*lines, "return a_.whole;"]


def _scalar(c: C, name: str, names: str, dtype: np.dtype, width: int) -> list[str]:
    kind, symbol = c.type(dtype), name + "f" * (dtype.itemsize == 4)
    if name in _INSTRUCTIONS:
        return [f"return __builtin_{symbol}({', '.join(names)});"]
    return [f"extern {kind} {symbol}({', '.join([kind] * len(names))});", f"return {symbol}({', '.join(names)});"]


def _vector(c: C, name: str, names: str, dtype: np.dtype, width: int) -> list[str]:
    kind, nbytes = c.type(dtype, width), width * dtype.itemsize
    otherwise = _in_parts(c, name, names, dtype, width, name in _GLIBC and nbytes > 16)
    if name not in _GLIBC or nbytes not in _X86_FORMS:
        return otherwise

    def from_glibc(letter: str, feature: str, version: int) -> tuple[str, list[str]]:
        symbol = f"_ZGV{letter}N{width}{'v' * len(names)}_{name}{'f' * (dtype.itemsize == 4)}"
        attributes = "const, aarch64_vector_pcs" if letter == "n" else "const"
        return f"defined({feature}) && LW_GLIBC >= {version}", [
            f"extern __attribute__(({attributes})) {kind} {symbol}({', '.join([kind] * len(names))});",
            f"return {symbol}({', '.join(names)});",
        ]

    c.helper("LW_GLIBC", c_prelude.GLIBC)
    on_x86, on_arm = _GLIBC[name]
    forms = [from_glibc(*_X86_FORMS[nbytes], on_x86)] + [from_glibc("n", "__aarch64__", on_arm)] * (nbytes == 16)
    return either(*forms, otherwise=otherwise)
