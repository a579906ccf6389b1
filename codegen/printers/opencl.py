"""OpenCL C."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from loopwright.codegen import tree as t
from loopwright.codegen.printers import dialects
from loopwright.codegen.printers.base import Printer, declarator, short_name
from loopwright.codegen.printers.opencl_inline import any_lane, written_out
from loopwright.common.dtypes import is_bfloat16, is_half
from loopwright.ir.loops import Kind
from loopwright.ir.storage import Storage
from loopwright.ir.value_types import VECTOR_TYPES, is_vector_type

_BFLOAT16_BITS = np.dtype(np.uint16)

_ACCESS = """
// On CPUs a cast to an unaligned vector type is up to twice as fast as vloadn.
#if defined(__clang__) && (defined(__x86_64__) || defined(__aarch64__))
#define LW_UNALIGNED(type, n) typedef type##n __attribute__((aligned(sizeof(type)))) lw_unaligned_##type##n;
#define LW_LOAD(space, type, n, at) (*(const space lw_unaligned_##type##n *) (at))
#define LW_STORE(space, type, n, at, value) (*(space lw_unaligned_##type##n *) (at) = (value))
#else
#define LW_UNALIGNED(type, n)
#define LW_LOAD(space, type, n, at) vload##n(0, at)
#define LW_STORE(space, type, n, at, value) vstore##n(value, 0, at)
#endif
"""


_FENCE = """
#if defined(__clang__) && defined(__x86_64__)
#define LW_FINISH_STORES() __builtin_ia32_sfence()
#else
#define LW_FINISH_STORES()
#endif
"""

_MASKED_MOVES = {
    4: (
        "__AVX__",
        "__builtin_ia32_maskloadps((const float4 *) (size_t) at, {mask})",
        "__builtin_ia32_maskstoreps((float4 *) (size_t) at, {mask}, as_float4(whole))",
    ),
    8: (
        "__AVX__",
        "__builtin_ia32_maskloadps256((const float8 *) (size_t) at, {mask})",
        "__builtin_ia32_maskstoreps256((float8 *) (size_t) at, {mask}, as_float8(whole))",
    ),
    16: (
        "__AVX512DQ__",
        "__builtin_ia32_loadups512_mask((const float *) (size_t) at, (float16) 0, __builtin_ia32_cvtd2mask512({mask}))",
        "__builtin_ia32_storeups512_mask((float *) (size_t) at, as_float16(whole), "
        "__builtin_ia32_cvtd2mask512({mask}))",
    ),
}
"""By the number of 32-bit words in a vector. Besides being fast, these halve the time to compile a register tile."""


class OpenCL(Printer):
    has_tables_at_file_scope = True
    borrowed = dialects.IN_OPENCL

    def preamble(self, tag: str, text: str) -> None:
        super().preamble(tag, dialects.without_standard_headers(text))

    def knows_vector(self, name: str) -> bool:
        return True

    def pointer(self, storage: Storage, dtype: np.dtype) -> str:
        return f"__{'private' if storage.space == 'value' else storage.space} {super().pointer(storage, dtype)}"

    def struct(self, dtype: np.dtype) -> str:
        return self.type(*VECTOR_TYPES[dtype]) if is_vector_type(dtype) else super().struct(dtype)

    def number_type(self, dtype: np.dtype, width: int) -> str:
        if dtype == np.float64:
            self._enable("cl_khr_fp64")
        return short_name(_BFLOAT16_BITS if is_bfloat16(dtype) else dtype, width)

    def _enable(self, extension: str) -> None:
        self.helper(extension, f"#pragma OPENCL EXTENSION {extension} : enable")

    def convert(self, text: str, dtype: np.dtype, width: int) -> str:
        return f"convert_{self.type(dtype, width)}({text})"

    def vector(self, lanes: Sequence[str], dtype: np.dtype, width: int) -> str:
        return f"(({self.type(dtype, width)})({', '.join(lanes)}))"

    def lane(self, text: str, number: int) -> str:
        return f"{text}.s{number:x}"

    def any_lane(self, mask: str, width: int) -> str:
        return f"{self._either('any', 'int', f'int{width}', 'a', *any_lane(width))}({mask})"

    def select(self, mask: str, then: str, otherwise: str, dtype: np.dtype, width: int) -> str:
        mask = mask if dtype.itemsize == 4 else self.convert(mask, np.dtype(f"i{dtype.itemsize}"), width)
        return f"({mask} ? {then} : {otherwise})"

    def call(self, name: str, arguments: Sequence[str], dtype: np.dtype, width: int) -> str:
        kind = self.type(dtype, width)
        if inline := written_out(name, dtype, kind, width):
            name = self._either(name, kind, kind, "abc"[: len(arguments)], *inline)
        return f"{name}({', '.join(arguments)})"

    def _either(self, name: str, result: str, kind: str, parameters: str, inline: str, condition: str) -> str:
        """A function that is `inline` under Clang if `condition` holds, and elsewhere OpenCL's own."""
        return self.function(
            f"lw_{name}_{kind}",
            result,
            ", ".join(f"{kind} {parameter}" for parameter in parameters),
            f"#if defined(__clang__) && ({condition})",
            f"return {inline};",
            "#else",
            f"return {name}({', '.join(parameters)});",
            "#endif",
        )

    def _pointer(self, storage: Storage, at: t.Index) -> str:
        return f"&{storage.name}[{self.text(at)}]" if at.terms or at.constant else storage.name

    def _vector_access(self, storage: Storage, width: int) -> str:
        kind = self.type(storage.real)
        self.helper("LW_LOAD", _ACCESS)
        self.helper(f"lw_unaligned_{kind}{width}", f"LW_UNALIGNED({kind}, {width})")
        return f"__{storage.space}, {kind}, {width}"

    def _read(self, storage: Storage, pointer: str, width: int) -> str:
        if is_bfloat16(storage.real):
            lanes, bits = width if width > 1 else "", self._read(replace(storage, dtype=_BFLOAT16_BITS), pointer, width)
            return f"as_float{lanes}(convert_uint{lanes}({bits}) << 16)"
        if is_half(storage.real):
            return f"vload_half{width if width > 1 else ''}(0, {pointer})"
        return f"LW_LOAD({self._vector_access(storage, width)}, {pointer})" if width > 1 else f"*({pointer})"

    def _write(self, storage: Storage, pointer: str, text: str, width: int) -> str:
        if is_bfloat16(storage.real):
            return self._write(replace(storage, dtype=_BFLOAT16_BITS), pointer, self._rounded(text, width), width)
        if is_half(storage.real):
            return f"vstore_half{width if width > 1 else ''}({text}, 0, {pointer});"
        if width == 1:
            return f"*({pointer}) = {text};"
        return f"LW_STORE({self._vector_access(storage, width)}, {pointer}, {text});"

    def _rounded(self, text: str, width: int) -> str:
        """The bits of the nearest bfloat16, with ties to even."""
        lanes = width if width > 1 else ""
        name = self.function(
            f"lw_to_bfloat16_float{lanes}",
            f"ushort{lanes}",
            f"float{lanes} a",
            f"const uint{lanes} wide = as_uint{lanes}(a), near = (wide + 0x7fffu + (wide >> 16 & 1u)) >> 16;",
            f"return convert_ushort{lanes}((wide & 0x7fffffffu) > 0x7f800000u ? (uint{lanes}) 0x7fffu : near);",
        )
        return f"{name}({text})"

    def _uncached(self, storage: Storage, width: int) -> str:
        """A function that writes a vector past the caches.

        x86 does so for a word anywhere, and for 16 bytes at a multiple of 16. Clang takes the alignment of a whole
        vector for granted, whatever its pointer says, so the vector goes in pieces.
        """
        kind, words = self.type(storage.real), width * storage.real.itemsize // 4
        plain = self._write(storage, "at", "whole", width)
        store = "for (int n = 0; n < {}; ++n) __builtin_nontemporal_store(value.{}[n], (__global {} *) at + n);"
        return self.function(
            f"lw_store_uncached_{kind}{width}",
            "void",
            f"__global {kind} *at, {kind}{width} whole",
            "#if defined(__clang__) && defined(__x86_64__)",
            f"union {{ {kind}{width} whole; float4 piece[{words // 4}]; int word[{words}]; }} value = {{whole}};",
            "if ((size_t) at % 16) " + store.format(words, "word", "int"),
            "else " + store.format(words // 4, "piece", "float4"),
            "#else",
            plain,
            "#endif",
        )

    def _masked(self, storage: Storage, width: int, is_store: bool) -> str:
        """A function that reads or writes some lanes: one instruction on x86, and elsewhere a loop."""
        kind = self.type(storage.real)
        computed = "float" if is_half(storage.real) else kind
        vector, pointer = f"{computed}{width}", f"__{storage.space} {kind} *at"
        lanes = f"union {{ {vector} whole; {computed} lane[{width}]; }} value"
        loop = [
            f"union {{ int{width} whole; int lane[{width}]; }} on = {{mask}};",
            f"for (int l = 0; l < {width}; ++l)",
        ]
        if is_store:
            signature = "void", f"{pointer}, {vector} whole, int{width} mask"
            write = self._write(storage, "at + l", "value.lane[l]", 1)
            body = [f"{lanes} = {{whole}};", *loop, f"  if (on.lane[l]) {write}"]
        else:
            signature = vector, f"const {pointer}, int{width} mask"
            read = self._read(storage, "at + l", 1)
            body = [f"{lanes};", *loop, f"  value.lane[l] = on.lane[l] ? {read} : 0;", "return value.whole;"]

        words = width * storage.real.itemsize // 4
        if storage.real.itemsize >= 4 and words in _MASKED_MOVES:
            feature, load, store = _MASKED_MOVES[words]
            mask = "mask" if words == width else f"as_int{words}(convert_long{width}(mask))"
            native = f"{store};" if is_store else f"return as_{vector}({load});"
            body = [f"#if defined({feature}) && defined(__clang__)", native.format(mask=mask), "#else", *body, "#endif"]
        return self.function(
            f"lw_{'store' if is_store else 'load'}_some_{storage.space}_{short_name(storage.real, width)}",
            *signature,
            *body,
        )

    def load(self, storage: Storage, at: t.Index, width: int, mask: str | None) -> str:
        if mask:
            return f"{self._masked(storage, width, False)}({self._pointer(storage, at)}, {mask})"
        if width == 1 and not is_half(storage.real):
            return f"{storage.name}[{self.text(at)}]"
        return self._read(storage, self._pointer(storage, at), width)

    def store(self, storage: Storage, at: t.Index, text: str, width: int, mask: str | None) -> str:
        if mask:
            return f"{self._masked(storage, width, True)}({self._pointer(storage, at)}, {text}, {mask});"
        if width == 1 and not is_half(storage.real):
            return f"{storage.name}[{self.text(at)}] = {text};"
        if storage.is_uncached and not is_half(storage.real) and width * storage.real.itemsize >= 16:
            self.writes_uncached = True
            return f"{self._uncached(storage, width)}({self._pointer(storage, at)}, {text});"
        return self._write(storage, self._pointer(storage, at), text, width)

    def _atomic_prefix(self, storage: Storage) -> str:
        if storage.real.itemsize == 8:
            self._enable("cl_khr_int64_base_atomics")
        return "atomic" if storage.real.itemsize == 4 else "atom"

    def _atomic(self, storage: Storage, operation: str, kind: str, at: str) -> str:
        return f"{self._atomic_prefix(storage)}_{operation}((volatile __{storage.space} {kind} *) &{storage.name}[{at}]"

    def old(self, storage: Storage) -> str:
        kind = self.type(storage.real)
        self._atomic_prefix(storage)  # Its extension is enabled ahead of the helpers that the update needs.
        return f"as_{kind}(lw_old)"

    def atomic_add(self, storage: Storage, at: str, text: str) -> str:
        return f"{self._atomic(storage, 'add', self.type(storage.real), at)}, {text});"

    def atomic_update(self, storage: Storage, at: str, body: Sequence[str], new: str) -> list[str]:
        bits = short_name(np.dtype(f"i{storage.real.itemsize}"))
        swap = self._atomic(storage, "cmpxchg", bits, at)
        return self.swap_loop(bits, lambda a, b: f"{swap}, {a}, {b})", body, f"as_{bits}({new})")

    def position(self, kind: Kind, axis: int) -> str:
        return f"get_{'group' if kind is Kind.GROUP else 'local'}_id({axis})"

    def barrier(self, fences_global: bool) -> str:
        return f"barrier(CLK_LOCAL_MEM_FENCE{' | CLK_GLOBAL_MEM_FENCE' * fences_global});"

    def parameter(self, storage: Storage, name: str, is_written: bool) -> str:
        if storage.space == "value":
            return f"const {'float' if is_half(storage.real) else self.type(storage.real, storage.parts)} {name}"
        return f"__{storage.space} {'' if is_written else 'const '}{self.type(storage.real)} *restrict {name}"

    def declare(self, storage: Storage, initial: str | None) -> str:
        space = "" if storage.space == "private" else f"__{storage.space} "
        text = f"{space}{self.type(storage.real, storage.width)} {declarator(storage, initial)}"
        if storage.space == "constant":  # Tables stand at file scope.
            self.helper(f"table {storage.name}", text)
        return text

    def kernel(self, function: t.Function, parameters: Sequence[str], body: Sequence[str]) -> str:
        name, shape = function.launch.name, ", ".join(map(str, [*function.launch.items, 1, 1][:3]))
        if self.writes_uncached:
            body = [*body, f"  {self.helper('LW_FINISH_STORES', _FENCE)}();"]
        listed = ",".join(f"\n    {parameter}" for parameter in parameters)
        return "\n".join(
            [f"__kernel __attribute__((reqd_work_group_size({shape})))\nvoid {name}({listed})\n{{", *body, "}"]
        )
