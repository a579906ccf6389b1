"""Maths functions in C, on scalars and on vectors."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from loopwright.codegen.printers import c_prelude
from loopwright.codegen.printers.base import short_name
from loopwright.codegen.printers.c_vectors import either, in_halves

if TYPE_CHECKING:
    from loopwright.codegen.printers.c import C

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
        return [f"return 1 / {c.call('sqrt', 'a', dtype, width)};"]
    if name in ("fabs", "copysign") and width > 1:
        size = f"{(1 << 8 * dtype.itemsize - 1) - 1:#x}"
        return [f"return ({kind}) ((({bits}) a & {size}){f' | (({bits}) b & ~{size})' * (name == 'copysign')});"]
    return []


def _scalar(c: C, name: str, names: str, dtype: np.dtype, width: int) -> list[str]:
    kind, symbol = c.type(dtype), name + "f" * (dtype.itemsize == 4)
    if name in _INSTRUCTIONS:
        return [f"return __builtin_{symbol}({', '.join(names)});"]
    return [f"extern {kind} {symbol}({', '.join([kind] * len(names))});", f"return {symbol}({', '.join(names)});"]


def _vector(c: C, name: str, names: str, dtype: np.dtype, width: int) -> list[str]:
    kind, nbytes = c.type(dtype, width), width * dtype.itemsize
    if name not in _GLIBC or nbytes <= 16:
        single = c.call(name, [f"{each}[l]" for each in names], dtype, 1)
        otherwise = [f"for (int l = 0; l < {width}; ++l) a[l] = {single};", "return a;"]
    else:
        otherwise = [in_halves(c, each, dtype, width) for each in names]
        for n in range(2):
            otherwise.append(f"a_.half[{n}] = {c.call(name, [f'{x}_.half[{n}]' for x in names], dtype, width // 2)};")
        otherwise.append("return a_.whole;")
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
