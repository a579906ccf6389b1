"""The CUDA C++ dialect. Its source includes no header, and compiles under both nvcc and NVRTC."""

from __future__ import annotations

import ast
import math
import re
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import pymbolic.primitives as p

from loopwright.backends.program import ALIGN_MACRO, SIZE_MACRO, STATIC_SHARED_BYTES, WIDEST_ACCESS
from loopwright.codegen.printers import cuda_prelude
from loopwright.codegen.printers.base import Dialect
from loopwright.common.errors import BuildError
from loopwright.ir.loops import Kind
from loopwright.ir.names import identifier
from loopwright.ir.storage import WARP, Fold, Folded, Storage

_TYPES = {
    "i1": ("char", "signed char"), "u1": ("uchar", "unsigned char"),
    "i2": ("short", "short"), "u2": ("ushort", "unsigned short"),
    "i4": ("int", "int"), "u4": ("uint", "unsigned"),
    "i8": ("long", "long long"), "u8": ("ulong", "unsigned long long"),
    "f2": ("half", "lw_half"), "f4": ("float", "float"), "f8": ("double", "double"),
}  # fmt: skip
_COMPOSED = {
    "min": "b < a ? b : a",
    "max": "a < b ? b : a",
    "clamp": "a < b ? b : c < a ? c : a",
}
_BITS = {
    "float": ("__float_as_uint", "__uint_as_float"),
    "double": ("__double_as_longlong", "__longlong_as_double"),
}


class Cuda(Dialect):
    target = "cuda"
    has_shuffles = True
    has_vector_registers = False
    inline = "__device__ inline"

    def __init__(self) -> None:
        super().__init__()
        self._vectors: dict[str, str] = {}
        self._has_integer_vectors = self._has_masks = False
        self._alignments: dict[str, str] = {}
        self._sizes: dict[str, str] = {}

    def begin(self, variables: Mapping[str, Storage], resident_groups: int, ahead: frozenset[str]) -> None:
        self._declared = {identifier(name): variable for name, variable in variables.items()}
        self._resident_groups, self._ahead = resident_groups, ahead
        self._tables: list[str] = []
        self._pairs: list[str] = []
        self._shared_offset = 0
        self._is_dynamic = self.local_bytes(list(variables.values())) > STATIC_SHARED_BYTES

    def size(self, name: str, parameter: str) -> str:
        macro = f"{SIZE_MACRO}{name}"
        self._sizes[macro] = f"#ifndef {macro}\n#define {macro} {parameter}\n#endif"
        return macro

    def assumed(self, conditions: Sequence[str]) -> list[str]:
        return [f"__builtin_assume({condition});" for condition in conditions]

    def local_bytes(self, variables: Sequence[Storage]) -> int:
        return sum(-(-v.nbytes // WIDEST_ACCESS) * WIDEST_ACCESS for v in variables if v.space == "local")

    def source(self, functions: Sequence[str]) -> str:
        top = []
        if self._sizes:
            note = f"// Define {SIZE_MACRO}n as a number for faster code that is right at that size n only."
            top.append("\n".join([note, *self._sizes.values()]))
        if self._alignments:
            top.append(
                f"// Define {ALIGN_MACRO}x as {WIDEST_ACCESS} for wide loads and stores, where array x and each of its "
                f"rows start on {WIDEST_ACCESS} bytes.\n" + "\n".join(self._alignments.values())
            )
        if re.search(r"\b(INFINITY|NAN)\b", "\n".join([*self.helpers(), *functions])):
            top.append(cuda_prelude.NON_FINITE.strip())
        if self._vectors:
            more = (
                cuda_prelude.INTEGER_OPERATORS * self._has_integer_vectors + cuda_prelude.COMPARISONS * self._has_masks
            )
            top += [(cuda_prelude.VECTOR % more).strip(), "\n".join(self._vectors.values())]
        return "\n\n".join([*top, *self.helpers(), *functions]) + "\n"

    def _use(self, *names: str) -> str:
        return [self.helper(name, cuda_prelude.NAMED[name]) for name in names][-1]

    def type(self, dtype: np.dtype, width: int = 1) -> str:
        short, scalar = _TYPES[f"{dtype.kind}{dtype.itemsize}"]
        if width == 1:
            return self._use(scalar) if dtype == np.float16 else scalar
        self._has_integer_vectors |= dtype.kind != "f"
        name = f"lw_{short}{width}"
        self._vectors[name] = f"typedef lw_vector<{scalar}, {width}> {name};"
        return name

    def convert(self, text: str, dtype: np.dtype, width: int) -> str:
        return f"{self._use('lw_convert')}<{self.type(dtype, width)}>({text})"

    def vector(self, lanes: Sequence[str], dtype: np.dtype, width: int) -> str:
        return f"{self.type(dtype, width)}({', '.join(lanes)})"

    def lane(self, text: str, number: int) -> str:
        return f"{text}.s[{number}]"

    def mask(self, comparison: str, dtype: np.dtype, width: int) -> str:
        self._has_masks = self._has_integer_vectors = True
        return f"({comparison})"

    def any(self, mask: str, width: int) -> str:
        return f"{self._use('lw_any')}({mask})"

    def select(self, mask: str, then: str, otherwise: str, dtype: np.dtype, width: int) -> str:
        return f"{self._use('lw_select')}<{self.type(dtype, width)}>({mask}, {then}, {otherwise})"

    def call(self, name: str, arguments: Sequence[str], dtype: np.dtype, width: int) -> str:
        kind, names = self.type(dtype, width), "abc"[: len(arguments)]
        own = f"lw_{name}_{_short_name(dtype)}{width if width > 1 else ''}"
        parameters = ", ".join(f"{kind} {each}" for each in names)
        if width > 1:
            single = self.call(name, [f"{each}.s[l]" for each in names], dtype, 1)
            name = self.function(own, kind, parameters, f"LW_EACH_LANE({width}) a.s[l] = {single};", "return a;")
        elif name == "clamp" and dtype.kind == "f":
            return self.call("fmin", [self.call("fmax", arguments[:2], dtype, 1), arguments[2]], dtype, 1)
        elif name in _COMPOSED:
            name = self.function(own, kind, parameters, f"return {_COMPOSED[name]};")
        elif dtype == np.float32:
            name += "f"
        return f"{name}({', '.join(arguments)})"

    def _alignment_macro(self, name: str) -> str:
        variable = self._declared[name]
        macro = f"{ALIGN_MACRO}{variable.name}"
        self._alignments[macro] = f"#ifndef {macro}\n#define {macro} {variable.real.itemsize}\n#endif"
        return macro

    def _alignment(self, storage: Storage, at: str, width: int) -> str:
        """A constant expression for a number of bytes that divides the address."""
        size = storage.real.itemsize
        is_passed = storage.space == "global" or (storage.space == "constant" and storage.initial is None)
        if not is_passed and storage.space != "local":  # A cast would keep a private array out of registers.
            return str(size)
        has_rows = is_passed and storage.shape is not None and None not in storage.shape
        rows = [stride.name for stride in storage.strides or () if has_rows and isinstance(stride, p.Variable)]
        multiples = dict.fromkeys(map(identifier, rows), max(1, WIDEST_ACCESS // storage.dtype.itemsize))
        wanted = min(WIDEST_ACCESS, width * size)
        known = math.gcd(wanted, size * divisor(at, multiples))
        if not is_passed or known == size:
            return str(known)
        macro = self._alignment_macro(storage.name)
        return macro if known == wanted else f"({macro} < {known} ? {macro} : {known})"

    def _fold(self, fold: Fold, dtype: np.dtype) -> str:
        """A function that combines one value from each of some adjacent threads, and gives all of them the result."""
        kind, mask = self.type(dtype), f"{(1 << fold.items) - 1:#x}u"
        if fold.items < WARP:
            mask += f" << ((threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z)) & {WARP - fold.items})"
        other = "__shfl_xor_sync(mask, value, distance)"
        combined = {"sum": f"value + {other}", "product": f"value * {other}"}.get(fold.operation) or self.call(
            "f" * (dtype.kind == "f") + fold.operation, ["value", other], dtype, 1
        )
        return self.function(
            f"lw_{fold.operation}_of_{fold.items}_{_short_name(dtype)}",
            kind,
            f"{kind} value",
            f"const unsigned mask = {mask};",
            "#pragma unroll",
            f"for (int distance = {fold.items // 2}; distance > 0; distance /= 2)",
            f"  value = {combined};",
            "return value;",
        )

    def _loaded(self, storage: Storage, width: int) -> str:
        return self.type(np.dtype(np.float32) if storage.real == np.float16 else storage.real, width)

    def load(self, storage: Storage, at: str, width: int, mask: str | None = None, alignment: int = 1) -> str:
        kind, element = self._loaded(storage, width), f"{storage.name}[{at}]"
        if isinstance(storage, Folded):
            return f"{self._fold(storage.fold, storage.real)}({element})"
        if mask:
            return f"{self._use('lw_load_some')}<{kind}>({storage.name} + ({at}), {mask})"
        if width == 1:
            return f"float({element})" if storage.real == np.float16 else element
        return f"{self._use('lw_piece', 'lw_load')}<{kind}, {self._alignment(storage, at, width)}>(&{element})"

    def store(
        self, storage: Storage, at: str, text: str, width: int, mask: str | None = None, alignment: int = 1
    ) -> str:
        kind, element = self._loaded(storage, width), f"{storage.name}[{at}]"
        if mask:
            return f"{self._use('lw_store_some')}<{kind}>({storage.name} + ({at}), {text}, {mask});"
        if width == 1:
            return f"{element} = {text};"
        function = self._use("lw_piece", "lw_store")
        return f"{function}<{kind}, {self._alignment(storage, at, width)}>(&{element}, {text});"

    def _atomic_bits(self, storage: Storage) -> str:
        if storage.real.itemsize not in (4, 8) or storage.space not in ("global", "local"):
            raise BuildError(f"atomics need 32 or 64 bits of global or local memory, which {storage.name} is not")
        return self.type(np.dtype(f"u{storage.real.itemsize}"))

    def atomic_add(self, storage: Storage, at: str, text: str) -> str | None:
        bits = self._atomic_bits(storage)
        cast = f"({bits} *) " if storage.real == np.int64 else ""
        return f"atomicAdd({cast}&{storage.name}[{at}], {text});"

    def atomic_update(self, storage: Storage, at: str, update: Callable[[str], tuple[list[str], str]]) -> list[str]:
        kind, bits = self.type(storage.real), self._atomic_bits(storage)
        to_bits, from_bits = _BITS.get(kind, (f"static_cast<{bits}>", f"static_cast<{kind}>"))
        swap = f"atomicCAS(({bits} *) &{storage.name}[{at}]"
        lines, new = update(f"{from_bits}(lw_old)")
        return [
            f"{bits} lw_old, lw_seen = {swap}, 0, 0);",
            "do {",
            "  lw_old = lw_seen;",
            *(f"  {line}" for line in lines),
            f"  lw_seen = {swap}, lw_old, {to_bits}({new}));",
            "} while (lw_seen != lw_old);",
        ]

    def position(self, kind: Kind, axis: int) -> str:
        return f"{'blockIdx' if kind is Kind.GROUP else 'threadIdx'}.{'xyz'[axis]}"

    def barrier(self, fences_global: bool) -> str:
        return "__syncthreads();"

    def parameter(self, storage: Storage, name: str, is_written: bool) -> str:
        kind = self.type(storage.real)
        if storage.space == "value":
            return f"const {kind}{'2' * (storage.parts == 2)} {name}"
        kind = kind if is_written else f"const {kind}"
        if storage.parts == 2:  # This lets the compiler move both parts of a complex number at once.
            self._pairs.append(
                f"  {name} = ({kind} *) __builtin_assume_aligned({name}, {self._alignment_macro(name)});"
            )
        # The compiler may move a load from read-only memory past a barrier, and down to its use.
        return f"{kind} *{name}" if storage.name in self._ahead else f"{kind} *__restrict__ {name}"

    def table(self, storage: Storage, name: str, initial: str | None) -> None:
        # At file scope its name could clash with one of the maths library's.
        self._tables.append(f"  const {self.declare(storage, name, initial)}")

    def declare(self, storage: Storage, name: str, initial: str | None) -> str:
        kind = self.type(storage.real, storage.width)
        length = f"[{storage.count * storage.parts}]" if storage.is_array else ""
        if storage.space != "local":
            is_static = storage.space == "constant" and not re.search("INFINITY|NAN", initial or "")
            return f"{'static ' * is_static}{kind} {name}{length}{f' = {initial}' if initial else ''};"
        if not self._is_dynamic:
            return f"__shared__ __align__({WIDEST_ACCESS}) {kind} {name}{length};"
        self.helper("lw_shared", f"extern __shared__ __align__({WIDEST_ACCESS}) unsigned char lw_shared[];")
        offset = self._shared_offset
        self._shared_offset += self.local_bytes([storage])
        return f"{kind} (&{name}){length} = *({kind} (*){length}) &lw_shared[{offset}];"

    def kernel(self, name: str, parameters: Sequence[str], items: Sequence[int], body: Sequence[str]) -> str:
        bounds = ", ".join(str(bound) for bound in (math.prod(items), self._resident_groups) if bound)
        shared = f" and {self._shared_offset} bytes of dynamic shared memory" if self._is_dynamic else ""
        listed = ",".join(f"\n    {parameter}" for parameter in parameters)
        return "\n".join(
            [
                f"// Launch with blocks of {' x '.join(map(str, items))} threads{shared}.",
                f'extern "C" __global__ __launch_bounds__({bounds})\nvoid {name}({listed})\n{{',
                *self._pairs,
                *self._tables,
                *body,
                "}",
            ]
        )


def _short_name(dtype: np.dtype) -> str:
    return _TYPES[f"{dtype.kind}{dtype.itemsize}"][0]


def divisor(index: str, multiples: Mapping[str, int]) -> int:
    """A number that divides `index`, as it is written in the source, given `multiples` that divide some names."""

    def of(node: ast.expr) -> int:
        match node:
            case ast.Constant(value=int(value)):
                return value
            case ast.Name():
                return multiples.get(node.id, 1)
            case ast.UnaryOp(op=ast.USub()):
                return of(node.operand)
            case ast.BinOp(op=ast.Add() | ast.Sub()):
                return math.gcd(of(node.left), of(node.right))
            case ast.BinOp(op=ast.Mult()):
                return of(node.left) * of(node.right)
        return 1

    try:
        return of(ast.parse(index.replace("(lw_index) ", ""), mode="eval").body)
    except SyntaxError:
        return 1
