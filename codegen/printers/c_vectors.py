"""C's vector types, and the moves that need an instruction of their own: masked, uncached and of half precision."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from loopwright.codegen.printers import c_prelude
from loopwright.codegen.printers.base import short_name
from loopwright.common.dtypes import is_bfloat16, is_half

if TYPE_CHECKING:
    from loopwright.codegen.printers.c import C

_INT32, _INT64, _UINT16, _UINT32, _HALF, _FLOAT = map(np.dtype, ("i4", "i8", "u2", "u4", "f2", "f4"))

_MASKED = {
    16: (
        "__AVX__",
        "__builtin_ia32_maskloadps((const {words} *) at, {mask})",
        "__builtin_ia32_maskstoreps(({words} *) at, {mask}, ({words}) a)",
    ),
    32: (
        "__AVX__",
        "__builtin_ia32_maskloadps256((const {words} *) at, {mask})",
        "__builtin_ia32_maskstoreps256(({words} *) at, {mask}, ({words}) a)",
    ),
    64: (
        "__AVX512DQ__",
        "__builtin_ia32_loadups512_mask((const float *) at, ({words}){{0}}, __builtin_ia32_cvtd2mask512({mask}))",
        "__builtin_ia32_storeups512_mask((float *) at, ({words}) a, __builtin_ia32_cvtd2mask512({mask}))",
    ),
}
"""By the bytes in a vector. GCC and Clang both have these."""


def either(*branches: tuple[str, Sequence[str]], otherwise: Sequence[str]) -> list[str]:
    """The lines of the first branch whose condition holds for the preprocessor."""
    lines = []
    for number, (condition, body) in enumerate(branches):
        lines += [f"#{'el' * bool(number)}if {condition}", *body]
    return [*lines, "#else", *otherwise, "#endif"] if branches else list(otherwise)


def in_halves(c: C, name: str, dtype: np.dtype, width: int) -> str:
    """Declares `NAME_`, whose `half[0]` and `half[1]` are the two halves of the vector `name`."""
    return f"union {{ {c.type(dtype, width)} whole; {c.type(dtype, width // 2)} half[2]; }} {name}_ = {{{name}}};"


def _computed(stored: np.dtype) -> np.dtype:
    return _FLOAT if is_half(stored) else stored


def read(c: C, stored: np.dtype, pointer: str, width: int) -> str:
    if is_bfloat16(stored):
        c.type(stored)
        if width == 1:
            return f"lw_from_bfloat16(*({pointer}))"
        return f"(({c.type(_FLOAT, width)}) ({c.convert(read(c, _UINT16, pointer, width), _UINT32, width)} << 16))"
    if stored != _HALF:
        if width == 1:
            return f"*({pointer})"
        return f"(({c.type(stored, width)}) *(const {c.unaligned(stored, width)} *) ({pointer}))"
    c.type(stored)
    if width == 1:
        return f"lw_from_half(*({pointer}))"
    vector = c.type(_FLOAT, width)
    if width == 16:
        body = [f"{vector} a = {{0}};", in_halves(c, "a", _FLOAT, width)]
        body += [f"a_.half[{n}] = {read(c, stored, f'at + {8 * n}', 8)};" for n in range(2)] + ["return a_.whole;"]
    else:
        lanes = ", ".join(read(c, stored, f"at + {n}", 1) for n in range(width))
        source = f"*(const lw_half (*)[{width}]) at"
        native = [f"{vector} a;", f'__asm__("vcvtph2ps %1, %0" : "=x"(a) : "m"({source}));', "return a;"]
        body = either(*[("defined(__F16C__)", native)] * (width > 2), otherwise=[f"return ({vector}){{{lanes}}};"])
    return f"{c.function(f'lw_load_half{width}', vector, 'const lw_half *at', *body)}({pointer})"


def _write_bfloat16(c: C, stored: np.dtype, pointer: str, text: str, width: int) -> str:
    kind = c.type(stored)
    if width == 1:
        return f"*({pointer}) = lw_to_bfloat16({text});"
    bits = c.type(_UINT32, width)
    rounded = c.convert("((wide + 0x7fff + (wide >> 16 & 1)) >> 16 & ~is_nan) | (0x7fff & is_nan)", _UINT16, width)
    body = f"const {bits} wide = ({bits}) a, is_nan = ({bits}) (a != a);", write(c, _UINT16, "at", rounded, width)
    name = c.function(f"lw_store_bfloat{width}", "void", f"{kind} *at, {c.type(_FLOAT, width)} a", *body)
    return f"{name}({pointer}, {text});"


def write(c: C, stored: np.dtype, pointer: str, text: str, width: int) -> str:
    if is_bfloat16(stored):
        return _write_bfloat16(c, stored, pointer, text, width)
    if stored != _HALF:
        return f"*({c.unaligned(stored, width)} *) ({pointer}) = {text};" if width > 1 else f"*({pointer}) = {text};"
    c.type(stored)
    if width == 1:
        return f"*({pointer}) = lw_to_half({text});"
    if width == 16:
        body = [in_halves(c, "a", _FLOAT, width)]
        body += [write(c, stored, f"at + {8 * n}", f"a_.half[{n}]", 8) for n in range(2)]
    else:
        native = [f'__asm__("vcvtps2ph $0, %1, %0" : "=m"(*(lw_half (*)[{width}]) at) : "x"(a));']
        lanes = [write(c, stored, f"at + {n}", f"a[{n}]", 1) for n in range(width)]
        body = either(*[("defined(__F16C__)", native)] * (width > 2), otherwise=lanes)
    name = c.function(f"lw_store_half{width}", "void", f"lw_half *at, {c.type(_FLOAT, width)} a", *body)
    return f"{name}({pointer}, {text});"


def masked(c: C, stored: np.dtype, width: int, is_store: bool) -> str:
    """A function that reads or writes some lanes: one instruction on x86, and elsewhere a loop."""
    kind, vector, nbytes = c.type(stored), c.type(_computed(stored), width), width * stored.itemsize
    loop = f"for (int l = 0; l < {width}; ++l) if (mask[l])"
    if is_store:
        signature = "void", f"{kind} *at, {vector} a, {c.type(_INT32, width)} mask"
        body = [f"{loop} {write(c, stored, 'at + l', 'a[l]', 1)}"]
    else:
        signature = vector, f"const {kind} *at, {c.type(_INT32, width)} mask"
        body = [f"{vector} a = {{0}};", f"{loop} a[l] = {read(c, stored, 'at + l', 1)};", "return a;"]

    branches = []
    if stored.itemsize >= 4 and nbytes in _MASKED:
        feature, load, store = _MASKED[nbytes]
        mask = "mask" if stored.itemsize == 4 else f"({c.type(_INT32, 2 * width)}) {c.convert('mask', _INT64, width)}"
        native = f"{store};" if is_store else f"return ({vector}) {load};"
        branches.append((f"defined({feature})", [native.format(words=c.type(_FLOAT, nbytes // 4), mask=mask)]))
    if stored.itemsize >= 4 and nbytes > 32:
        half = masked(c, stored, width // 2, is_store)
        lines = [f"{vector} a = {{0}};"] * (not is_store)
        lines += [in_halves(c, "a", stored, width), in_halves(c, "mask", _INT32, width)]
        for n in range(2):
            at, part, some = f"at + {n * width // 2}", f"a_.half[{n}]", f"mask_.half[{n}]"
            lines.append(f"{half}({at}, {part}, {some});" if is_store else f"{part} = {half}({at}, {some});")
        branches.append(("defined(__AVX__)", lines + ["return a_.whole;"] * (not is_store)))
    name = f"lw_{'store' if is_store else 'load'}_some_{short_name(stored, width)}"
    return c.function(name, *signature, *either(*branches, otherwise=body))


def uncached(c: C, stored: np.dtype, width: int) -> str:
    """A function that writes a vector of 16 bytes or more past the caches.

    x86 does so for a word anywhere, and for a vector at a multiple of its size.
    """
    c.helper("LW_FINISH_STORES", c_prelude.FINISH_STORES)
    nbytes, vector = width * stored.itemsize, c.type(stored, width)

    def streamed(mnemonic: str) -> str:
        return f'__asm__("{mnemonic} %1, %0" : "=m"(*({c.unaligned(stored, width)} *) at) : "v"(a));'

    def unless_astride(whole: str, parts: Callable[[], list[str]]) -> list[str]:
        return [f"if ((unsigned long) at % {nbytes} == 0) {{", f"  {whole}", "  return;", "}", *parts()]

    def words() -> list[str]:
        store = f'__asm__("movnti %1, %0" : "=m"(((char (*)[4]) at)[n]) : "r"((({c.type(_INT32, 4)}) a)[n]));'
        return [f"for (int n = 0; n < 4; ++n) {store}"]

    def halves() -> list[str]:
        half = uncached(c, stored, width // 2)
        return [in_halves(c, "a", stored, width), *(f"{half}(at + {n * width // 2}, a_.half[{n}]);" for n in range(2))]

    if nbytes == 16:
        ways = [("__AVX__", "vmovntps"), ("__x86_64__", "movntps")]
        branches = [(f"defined({feature})", unless_astride(streamed(mnemonic), words)) for feature, mnemonic in ways]
    else:
        feature = {32: "__AVX__", 64: "__AVX512F__"}.get(nbytes)
        branches = [(f"defined({feature})", unless_astride(streamed("vmovntps"), halves))] if feature else []
        branches.append(("defined(__x86_64__)", halves()))
    body = either(*branches, otherwise=[write(c, stored, "at", "a", width)])
    return c.function(
        f"lw_store_uncached_{short_name(stored, width)}", "void", f"{c.type(stored)} *at, {vector} a", *body
    )
