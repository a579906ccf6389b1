"""C with GNU vector types, which GCC and Clang share, and OpenMP.

One text serves every CPU, and the preprocessor picks the instructions. A device function runs a range of work-groups,
one after another. `c_entry` writes the function that the host calls.
"""

import math
import re
from collections.abc import Sequence

import numpy as np

from loopwright.backends.program import C_TYPES
from loopwright.codegen import tree as t
from loopwright.codegen.printers import c_entry, c_maths, c_prelude, c_vectors, dialects
from loopwright.codegen.printers.base import INDEX, Printer, declarator, indented, short_name
from loopwright.common.dtypes import is_bfloat16, is_half
from loopwright.ir.loops import Kind
from loopwright.ir.names import identifier
from loopwright.ir.storage import Storage

_MASK = np.dtype(np.int32)
_MOST_UNROLLED = 65534


class C(Printer):
    features = t.Features(division_traps=True, loops_over_items=True)
    inline = "LW_INLINE"
    borrowed = dialects.IN_C

    def __init__(self, module: t.Module) -> None:
        super().__init__(module)
        self._types: dict[str, str] = {}
        self.helper("basics", c_prelude.BASICS)
        if module.user_code.has_statements:
            self.helper("math", "#include <math.h>")
        self.helper("lw_launch", c_prelude.LAUNCH)

    def preamble(self, tag: str, text: str) -> None:
        super().preamble(tag, c_prelude.LOOK_AHEAD if tag == "lw_look_ahead" else dialects.for_c(text))

    def sections(self, functions: Sequence[str]) -> list[str]:
        """Each definition has a guard, so that the sources of several kernels can be joined."""
        entry, guarded = c_entry.sections(self), []
        for name, text in self.helpers.items():
            guard = "LW_HAS_" + re.sub(r"\W", "_", name.removeprefix("lw_"), flags=re.ASCII)
            guarded.append(f"#ifndef {guard}\n#define {guard}\n{text}\n#endif")
        return [*filter(None, [c_prelude.OPENING, "\n".join(self._types.values())]), *guarded, *functions, *entry]

    def function(self, name: str, result: str, parameters: str, *body: str) -> str:
        lines = "".join(f"{'  ' * (not line.startswith('#'))}{line}\n" for line in body)
        return self.helper(name, f"{self.inline} {result} {name}({parameters})\n{{\n{lines}}}")

    def size_parameter(self, name: str) -> str:
        return f"lw_given_{identifier(name)}"  # A size may be called `groups` or `g0`.

    def index_function(self, name: str) -> str:
        return {"floor_div": "lw_size_div", "floor_mod": "lw_size_mod"}.get(name) or super().index_function(name)

    def unroll(self, count: int | None, length: int | None) -> list[str]:
        count = count or length
        return [f"#pragma GCC unroll {min(count, _MOST_UNROLLED)}"] if count else []

    def number_type(self, dtype: np.dtype, width: int) -> str:
        if is_bfloat16(dtype):
            return self.helper("lw_bfloat16", c_prelude.BFLOAT16)
        if is_half(dtype):
            return self.helper("lw_half", c_prelude.HALF)
        return C_TYPES[dtype.name] if width == 1 else self._vector_type("lw_", dtype, width, "")

    def unaligned(self, dtype: np.dtype, width: int) -> str:
        return self._vector_type("lw_unaligned_", dtype, width, f", aligned({dtype.itemsize}), may_alias")

    def _vector_type(self, prefix: str, dtype: np.dtype, width: int, attributes: str) -> str:
        name, size = prefix + short_name(dtype, width), width * dtype.itemsize
        self._types[name] = f"typedef {self.type(dtype)} {name} __attribute__((vector_size({size}){attributes}));"
        return name

    def convert(self, text: str, dtype: np.dtype, width: int) -> str:
        return f"__builtin_convertvector({text}, {self.type(dtype, width)})"

    def vector(self, lanes: Sequence[str], dtype: np.dtype, width: int) -> str:
        kind = self.type(dtype, width)
        if len(lanes) > 1:
            return f"(({kind}){{{', '.join(lanes)}}})"
        body = f"return {self.vector('a' * width, dtype, width)};"
        name = self.function(f"lw_all_{short_name(dtype, width)}", kind, f"{self.type(dtype)} a", body)
        return f"{name}({lanes[0]})"

    def lane(self, text: str, number: int) -> str:
        return f"{text}[{number}]"

    def any_lane(self, mask: str, width: int) -> str:
        kind = self.type(_MASK, width)
        pairs = " | ".join(f"mask.pair[{n}]" for n in range(width // 2))
        body = f"union {{ {kind} whole; long pair[{width // 2}]; }} mask = {{a}};", f"return ({pairs}) != 0;"
        return f"{self.function(f'lw_any{width}', 'int', f'{kind} a', *body)}({mask})"

    def select(self, mask: str, then: str, otherwise: str, dtype: np.dtype, width: int) -> str:
        whole = np.dtype(f"i{dtype.itemsize}")
        kind, bits = self.type(dtype, width), self.type(whole, width)
        name = self.function(
            f"lw_select_{short_name(dtype, width)}",
            kind,
            f"{self.type(_MASK, width)} mask, {kind} a, {kind} b",
            f"const {bits} first = {'mask' if whole == _MASK else self.convert('mask', whole, width)};",
            f"return ({kind}) ((({bits}) a & first) | (({bits}) b & ~first));",
        )
        return f"{name}({mask}, {then}, {otherwise})"

    def call(self, name: str, arguments: Sequence[str], dtype: np.dtype, width: int) -> str:
        return f"{c_maths.function(self, name, len(arguments), dtype, width)}({', '.join(arguments)})"

    def load(self, storage: Storage, at: t.Index, width: int, mask: str | None) -> str:
        element = f"{storage.name}[{self.text(at)}]"
        if mask:
            return f"{c_vectors.masked(self, storage.real, width, False)}({storage.name} + ({self.text(at)}), {mask})"
        if width == 1 and not is_half(storage.real):
            return element
        return c_vectors.read(self, storage.real, f"&{element}", width)

    def store(self, storage: Storage, at: t.Index, text: str, width: int, mask: str | None) -> str:
        real, element = storage.real, f"{storage.name}[{self.text(at)}]"
        if mask:
            return f"{c_vectors.masked(self, real, width, True)}({storage.name} + ({self.text(at)}), {text}, {mask});"
        if width == 1 and not is_half(real):
            return f"{element} = {text};"
        if storage.is_uncached and not is_half(real) and width * real.itemsize >= 16:
            self.writes_uncached = True
            return f"{c_vectors.uncached(self, real, width)}(&{element}, {text});"
        return c_vectors.write(self, real, f"&{element}", text, width)

    def old(self, storage: Storage) -> str:
        return "lw_old"

    def atomic_add(self, storage: Storage, at: str, text: str) -> str:
        return f"__atomic_fetch_add(&{storage.name}[{at}], {text}, __ATOMIC_RELAXED);"

    def atomic_update(self, storage: Storage, at: str, body: Sequence[str], new: str) -> list[str]:
        return [
            f"{self.type(storage.real)} lw_old, lw_new, *const lw_target = &{storage.name}[{at}];",
            "__atomic_load(lw_target, &lw_old, __ATOMIC_RELAXED);",
            "do {",
            *body,
            f"  lw_new = {new};",
            "} while (!__atomic_compare_exchange(lw_target, &lw_old, &lw_new, 1, __ATOMIC_RELAXED, __ATOMIC_RELAXED));",
        ]

    def item_copy(self, storage: Storage, slot: str, use: str) -> str:
        name, shape, length = storage.name, self.current.launch.items, storage.count * storage.parts
        steps = [f"{length * math.prod(shape[:axis])} * {self.position(Kind.ITEM, axis)}" for axis in range(len(shape))]
        copy = " + ".join([slot, *steps])
        if use == "point":
            return f"{self.type(storage.real, storage.width)} *const {name} = {copy};"
        return f"__builtin_memcpy({f'&{name}, {copy}' if use == 'load' else f'{copy}, &{name}'}, sizeof {name});"

    def position(self, kind: Kind, axis: int) -> str:
        return f"lw_{'g' if kind is Kind.GROUP else 'l'}{axis}"

    def barrier(self, fences_global: bool) -> str:
        return "// Barrier: every work-item has come this far."

    def value_type(self, storage: Storage) -> str:
        """A scalar argument of half precision is passed as a float."""
        kind = "float" if is_half(storage.real) else self.type(storage.real)
        return f"lw_complex_{kind}" if storage.parts == 2 else kind

    def parameter(self, storage: Storage, name: str, is_written: bool) -> str:
        if storage.space == "value":
            return f"const {self.value_type(storage)} {name}"
        return f"{'' if is_written else 'const '}{self.type(storage.real)} *restrict {name}"

    def declare(self, storage: Storage, initial: str | None) -> str:
        # A masked store passes the other lanes through, and Clang takes reading what was never written for unreachable.
        initial = initial or "{0}" * (storage.width > 1)
        return f"{self.type(storage.real, storage.width)} {declarator(storage, initial)}"

    def kernel(self, function: t.Function, parameters: Sequence[str], body: Sequence[str]) -> str:
        name, items = function.launch.name, function.launch.items
        slots = [f"{self.type(slot.dtype, slot.width)} *restrict {slot.name}" for slot in function.slots]
        listed = ",".join(f"\n    {parameter}" for parameter in [*parameters, *slots, "const lw_groups lw_range"])
        if len(items) == 1:
            loops = [f"  for ({INDEX} lw_g0 = lw_range.first; lw_g0 < lw_range.last; ++lw_g0) {{"]
        else:
            loops = [
                f"  {INDEX} lw_g0 = lw_range.first % lw_range.across, lw_g1 = lw_range.first / lw_range.across;",
                f"  {INDEX} lw_g2 = lw_g1 / lw_range.down;",
                "  lw_g1 %= lw_range.down;",
                f"  for ({INDEX} lw_left = lw_range.last - lw_range.first; lw_left > 0; --lw_left) {{",
            ]
        step = [
            "    if (++lw_g0 < lw_range.across) continue;",
            "    lw_g0 = 0;",
            "    if (++lw_g1 == lw_range.down) lw_g1 = 0, ++lw_g2;",
        ]
        return "\n".join(
            [
                f"LW_KERNEL void LW_NAME({name})({listed})\n{{",
                *(f"  static const {self.text(table)}" for table in function.tables),
                *loops,
                *indented(body),
                *step * (len(items) > 1),
                "  }",
                *["  LW_FINISH_STORES();"] * self.writes_uncached,
                "}",
            ]
        )
