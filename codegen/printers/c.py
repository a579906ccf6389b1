"""The C dialect: GNU vector types, which GCC and Clang share, and OpenMP.

One text serves every CPU, and the preprocessor picks the instructions. A device function runs a range of work-groups,
one after another. `c_items` has the loops over their work-items, and `c_entry` the function that the host calls.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from loopwright.backends.program import C_TYPES
from loopwright.codegen.printers import c_maths, c_prelude, c_vectors
from loopwright.codegen.printers.base import INDEX, Dialect
from loopwright.common.errors import BuildError
from loopwright.ir.loops import Kind
from loopwright.ir.storage import Storage

_INTEGERS = {1: "char", 2: "short", 4: "int", 8: "long"}
_FLOATS = {2: "half", 4: "float", 8: "double"}
_MASK = np.dtype(np.int32)
_MOST_UNROLLED = 65534


class C(Dialect):
    target = "c"
    inline = "LW_INLINE"
    division_traps = True
    size_prefix = "lw_given_"  # A size may be called `groups` or `g0`.

    def __init__(self) -> None:
        super().__init__()
        self._types: dict[str, str] = {}
        self._writes_uncached = False

    def begin(self, variables: Mapping[str, Storage], resident_groups: int, ahead: frozenset[str]) -> None:
        self._tables: list[str] = []
        self._writes_uncached = False

    def preamble(self, tag: str, text: str) -> None:
        super().preamble(tag, c_prelude.LOOK_AHEAD if tag == "lw_look_ahead" else text)

    def source(self, functions: Sequence[str]) -> str:
        """Each definition has a guard, so that the sources of several kernels can be joined."""
        helpers = {"basics": c_prelude.BASICS.strip(), **self._helpers}
        guarded = []
        for name, text in helpers.items():
            guard = "LW_HAS_" + re.sub(r"\W", "_", name.removeprefix("lw_"), flags=re.ASCII)
            guarded.append(f"#ifndef {guard}\n#define {guard}\n{text}\n#endif")
        return (
            "\n\n".join(filter(None, [c_prelude.OPENING, "\n".join(self._types.values()), *guarded, *functions])) + "\n"
        )

    def function(self, name: str, result: str, parameters: str, *body: str) -> str:
        lines = "".join(f"{'  ' * (not line.startswith('#'))}{line}\n" for line in body)
        return self.helper(name, f"{self.inline} {result} {name}({parameters})\n{{\n{lines}}}")

    def index_function(self, name: str) -> str:
        if name in ("min", "max"):
            return super().index_function(name)
        self.helper("lw_launch", c_prelude.LAUNCH)
        return "lw_size_div" if name == "floor_div" else "lw_size_mod"

    def unroll(self, count: int | None, length: int | None) -> list[str]:
        count = count or length
        return [f"#pragma GCC unroll {min(count, _MOST_UNROLLED)}"] if count else []

    def short_name(self, dtype: np.dtype, width: int = 1) -> str:
        name = _FLOATS[dtype.itemsize] if dtype.kind == "f" else "u" * (dtype.kind == "u") + _INTEGERS[dtype.itemsize]
        return name if width == 1 else f"{name}{width}"

    def type(self, dtype: np.dtype, width: int = 1) -> str:
        if dtype == np.float16:
            return self.helper("lw_half", c_prelude.HALF)
        return C_TYPES[dtype.name] if width == 1 else self._vector_type("lw_", dtype, width, "")

    def unaligned(self, dtype: np.dtype, width: int) -> str:
        return self._vector_type("lw_unaligned_", dtype, width, f", aligned({dtype.itemsize}), may_alias")

    def _vector_type(self, prefix: str, dtype: np.dtype, width: int, attributes: str) -> str:
        name, size = prefix + self.short_name(dtype, width), width * dtype.itemsize
        self._types[name] = f"typedef {self.type(dtype)} {name} __attribute__((vector_size({size}){attributes}));"
        return name

    def convert(self, text: str, dtype: np.dtype, width: int) -> str:
        return f"__builtin_convertvector({text}, {self.type(dtype, width)})"

    def vector(self, lanes: Sequence[str], dtype: np.dtype, width: int) -> str:
        kind = self.type(dtype, width)
        if len(lanes) > 1:
            return f"(({kind}){{{', '.join(lanes)}}})"
        body = f"return {self.vector('a' * width, dtype, width)};"
        name = self.function(f"lw_all_{self.short_name(dtype, width)}", kind, f"{self.type(dtype)} a", body)
        return f"{name}({lanes[0]})"

    def lane(self, text: str, number: int) -> str:
        return f"{text}[{number}]"

    def mask(self, comparison: str, dtype: np.dtype, width: int) -> str:
        return f"({comparison})" if dtype.itemsize == 4 else self.convert(comparison, _MASK, width)

    def any(self, mask: str, width: int) -> str:
        kind = self.type(_MASK, width)
        pairs = " | ".join(f"mask.pair[{n}]" for n in range(width // 2))
        body = f"union {{ {kind} whole; long pair[{width // 2}]; }} mask = {{a}};", f"return ({pairs}) != 0;"
        return f"{self.function(f'lw_any{width}', 'int', f'{kind} a', *body)}({mask})"

    def select(self, mask: str, then: str, otherwise: str, dtype: np.dtype, width: int) -> str:
        whole = np.dtype(f"i{dtype.itemsize}")
        kind, bits = self.type(dtype, width), self.type(whole, width)
        name = self.function(
            f"lw_select_{self.short_name(dtype, width)}",
            kind,
            f"{self.type(_MASK, width)} mask, {kind} a, {kind} b",
            f"const {bits} first = {'mask' if whole == _MASK else self.convert('mask', whole, width)};",
            f"return ({kind}) ((({bits}) a & first) | (({bits}) b & ~first));",
        )
        return f"{name}({mask}, {then}, {otherwise})"

    def call(self, name: str, arguments: Sequence[str], dtype: np.dtype, width: int) -> str:
        return f"{c_maths.function(self, name, len(arguments), dtype, width)}({', '.join(arguments)})"

    def load(self, storage: Storage, at: str, width: int, mask: str | None = None, alignment: int = 1) -> str:
        if mask:
            return f"{c_vectors.masked(self, storage.real, width, False)}({storage.name} + ({at}), {mask})"
        if width == 1 and storage.real != np.float16:
            return f"{storage.name}[{at}]"
        return c_vectors.read(self, storage.real, f"&{storage.name}[{at}]", width)

    def store(
        self, storage: Storage, at: str, text: str, width: int, mask: str | None = None, alignment: int = 1
    ) -> str:
        if mask:
            return f"{c_vectors.masked(self, storage.real, width, True)}({storage.name} + ({at}), {text}, {mask});"
        if width == 1 and storage.real != np.float16:
            return f"{storage.name}[{at}] = {text};"
        if storage.is_uncached and storage.real != np.float16 and width * storage.real.itemsize >= 16:
            self._writes_uncached = True
            return f"{c_vectors.uncached(self, storage.real, width)}(&{storage.name}[{at}], {text});"
        return c_vectors.write(self, storage.real, f"&{storage.name}[{at}]", text, width)

    def _atomic(self, storage: Storage, at: str) -> str:
        if storage.real.itemsize not in (4, 8) or storage.space not in ("global", "local"):
            raise BuildError(f"atomics need 32 or 64 bits of global or local memory, which {storage.name} is not")
        return f"&{storage.name}[{at}]"

    def atomic_add(self, storage: Storage, at: str, text: str) -> str | None:
        if storage.real.kind == "f":
            return None
        return f"__atomic_fetch_add({self._atomic(storage, at)}, {text}, __ATOMIC_RELAXED);"

    def atomic_update(self, storage: Storage, at: str, update: Callable[[str], tuple[list[str], str]]) -> list[str]:
        lines, new = update("lw_old")
        return [
            f"{self.type(storage.real)} lw_old, lw_new, *const lw_target = {self._atomic(storage, at)};",
            "__atomic_load(lw_target, &lw_old, __ATOMIC_RELAXED);",
            "do {",
            *(f"  {line}" for line in lines),
            f"  lw_new = {new};",
            "} while (!__atomic_compare_exchange(lw_target, &lw_old, &lw_new, 1, __ATOMIC_RELAXED, __ATOMIC_RELAXED));",
        ]

    def position(self, kind: Kind, axis: int) -> str:
        return f"lw_{'g' if kind is Kind.GROUP else 'l'}{axis}"

    def barrier(self, fences_global: bool) -> str:
        return "// Barrier: every work-item has come this far."

    def value_type(self, storage: Storage) -> str:
        """A scalar argument of half precision is passed as a float."""
        kind = "float" if storage.real == np.float16 else self.type(storage.real)
        return f"lw_complex_{kind}" if storage.parts == 2 else kind

    def parameter(self, storage: Storage, name: str, is_written: bool) -> str:
        if storage.space == "value":
            return f"const {self.value_type(storage)} {name}"
        return f"{'' if is_written else 'const '}{self.type(storage.real)} *restrict {name}"

    def table(self, storage: Storage, name: str, initial: str | None) -> None:
        self._tables.append(f"  static const {self.declare(storage, name, initial)}")

    def declare(self, storage: Storage, name: str, initial: str | None) -> str:
        length = f"[{storage.count * storage.parts}]" if storage.is_array else ""
        aligned = " __attribute__((aligned(64)))" if storage.nbytes >= 256 and storage.width == 1 else ""
        # A masked store passes the other lanes through, and Clang takes reading what was never written for unreachable.
        initial = initial or "{0}" * (storage.width > 1)
        return f"{self.type(storage.real, storage.width)} {name}{length}{aligned}{f' = {initial}' if initial else ''};"

    def kernel(self, name: str, parameters: Sequence[str], items: Sequence[int], body: Sequence[str]) -> str:
        listed = ",".join(f"\n    {parameter}" for parameter in [*parameters, "const lw_groups lw_range"])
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
                *self._tables,
                *loops,
                *(f"  {line}" for line in body),
                *step * (len(items) > 1),
                "  }",
                *["  LW_FINISH_STORES();"] * self._writes_uncached,
                "}",
            ]
        )
