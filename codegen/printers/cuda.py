"""CUDA C++. The source includes no header, and compiles under both nvcc and NVRTC."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from loopwright.backends.program import C_TYPES, SIZE_MACRO, STATIC_SHARED_BYTES, WIDEST_ACCESS
from loopwright.codegen import tree as t
from loopwright.codegen.printers import cuda_prelude, cuda_warps, dialects
from loopwright.codegen.printers.alignment import AligningPrinter
from loopwright.codegen.printers.base import declarator, short_name
from loopwright.common.dtypes import is_half
from loopwright.ir.loops import Kind
from loopwright.ir.names import identifier
from loopwright.ir.storage import WARP, Fold, Folded, Storage

_TYPES = C_TYPES | {"uint32": "unsigned", "int64": "long long", "uint64": "unsigned long long"}
_COMPOSED = {
    "min": "b < a ? b : a",
    "max": "a < b ? b : a",
    "clamp": "a < b ? b : c < a ? c : a",
}
_BITS = {
    "float": ("__float_as_uint", "__uint_as_float"),
    "double": ("__double_as_longlong", "__longlong_as_double"),
}


class Cuda(AligningPrinter):
    features = t.Features(
        has_shuffles=True,
        has_vector_registers=False,
        has_float_atomics=True,
        takes_launch_bounds=True,
        has_warp_operations=True,
        local_alignment=WIDEST_ACCESS,
    )
    inline = "__device__ inline"
    borrowed = dialects.IN_CUDA

    def __init__(self, module: t.Module) -> None:
        super().__init__(module)
        self._vectors: dict[str, str] = {}
        self._has_integer_vectors = self._has_masks = False
        self._sizes: dict[str, str] = {}
        self._shared_offset = 0

    def size(self, name: str, parameter: str) -> str:
        macro = f"{SIZE_MACRO}{name}"
        self._sizes[macro] = f"#ifndef {macro}\n#define {macro} {parameter}\n#endif"
        return macro

    def sections(self, functions: Sequence[str]) -> list[str]:
        top = []
        if self._sizes:
            note = f"// Define {SIZE_MACRO}n as a number for faster code that is right at that size n only."
            top.append("\n".join([note, *self._sizes.values()]))
        top += self._alignment_defaults()
        if self.has_non_finite or self.module.user_code.words & {"INFINITY", "NAN"}:
            top.append(cuda_prelude.NON_FINITE.strip())
        if self._vectors:
            more = (
                cuda_prelude.INTEGER_OPERATORS * self._has_integer_vectors + cuda_prelude.COMPARISONS * self._has_masks
            )
            top += [(cuda_prelude.VECTOR % more).strip(), "\n".join(self._vectors.values())]
        return top + super().sections(functions)

    def preamble(self, tag: str, text: str) -> None:
        is_ready = self.module.user_code.language == "cuda"
        super().preamble(tag, text if is_ready else dialects.for_cuda(dialects.without_standard_headers(text)))

    def knows_vector(self, name: str) -> bool:
        return self.module.user_code.language == "cuda"

    def _use(self, *names: str) -> str:
        return [self.helper(name, cuda_prelude.NAMED[name]) for name in names][-1]

    def number_type(self, dtype: np.dtype, width: int) -> str:
        scalar = self._use(cuda_prelude.HALF_TYPES[dtype.name]) if is_half(dtype) else _TYPES[dtype.name]
        if width == 1:
            return scalar
        self._has_integer_vectors |= dtype.kind != "f"
        name = f"lw_{short_name(dtype, width)}"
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

    def any_lane(self, mask: str, width: int) -> str:
        return f"{self._use('lw_any')}({mask})"

    def select(self, mask: str, then: str, otherwise: str, dtype: np.dtype, width: int) -> str:
        return f"{self._use('lw_select')}<{self.type(dtype, width)}>({mask}, {then}, {otherwise})"

    def call(self, name: str, arguments: Sequence[str], dtype: np.dtype, width: int) -> str:
        kind, names = self.type(dtype, width), "abc"[: len(arguments)]
        own = f"lw_{name}_{short_name(dtype, width)}"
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
            f"lw_{fold.operation}_of_{fold.items}_{short_name(dtype)}",
            kind,
            f"{kind} value",
            f"const unsigned mask = {mask};",
            "#pragma unroll",
            f"for (int distance = {fold.items // 2}; distance > 0; distance /= 2)",
            f"  value = {combined};",
            "return value;",
        )

    def _loaded(self, storage: Storage, width: int) -> str:
        return self.type(np.dtype(np.float32) if is_half(storage.real) else storage.real, width)

    def load(self, storage: Storage, at: t.Index, width: int, mask: str | None) -> str:
        kind, element = self._loaded(storage, width), f"{storage.name}[{self.text(at)}]"
        if isinstance(storage, Folded):
            return f"{self._fold(storage.fold, storage.real)}({element})"
        if mask:
            return f"{self._use('lw_load_some')}<{kind}>({storage.name} + ({self.text(at)}), {mask})"
        if width == 1:
            return f"float({element})" if is_half(storage.real) else element
        return f"{self._use('lw_piece', 'lw_load')}<{kind}, {self._alignment(storage, at, width)}>(&{element})"

    def store(self, storage: Storage, at: t.Index, text: str, width: int, mask: str | None) -> str:
        kind, element = self._loaded(storage, width), f"{storage.name}[{self.text(at)}]"
        if mask:
            return f"{self._use('lw_store_some')}<{kind}>({storage.name} + ({self.text(at)}), {text}, {mask});"
        if width == 1:
            return f"{element} = {text};"
        function = self._use("lw_piece", "lw_store")
        return f"{function}<{kind}, {self._alignment(storage, at, width)}>(&{element}, {text});"

    def warp_operation(self, node: t.WarpOperation, variables: Mapping[str, Storage]) -> str:
        def listed(*nodes: t.Expression) -> str:
            return ", ".join(map(self.text, nodes))

        def address(variable: str, at: t.Index) -> str:
            return f"{variables[variable].name} + ({self.text(at)})"

        match node:
            case t.Packed(dtype, (value,)):
                return f"{self.helper('lw_round_to_tf32', cuda_warps.TF32)}({listed(value)})"
            case t.Packed(dtype, values):
                return f"{self.helper('lw_pack_halves', cuda_warps.HALVES)}<{self.type(dtype)}>({listed(*values)})"
            case t.Mma(dtype, depth, totals, left, right):
                return f"{self.helper(*cuda_warps.mma(dtype, depth))}({listed(*totals, *left, *right)});"
            case t.LoadMatrices(variable, at, registers, is_transposed):
                function = self.helper(*cuda_warps.load_matrices(len(registers), is_transposed))
                return f"{function}({address(variable, at)}, {listed(*registers)});"
            case t.CopyAsync(block, at, array, source, width, mask):
                to, of = self._alignment(variables[block], at, width), self._alignment(variables[array], source, width)
                function = self.helper("lw_start_copy", cuda_warps.COPY)
                function = self.helper("lw_start_copy_of_some", cuda_warps.COPY_SOME) if mask else function
                arguments = ", ".join([address(block, at), address(array, source), *([listed(mask)] if mask else [])])
                return f"{function}<{width}, ({of} < {to} ? {of} : {to})>({arguments});"
        pending = node.pending if isinstance(node, t.AwaitCopies) else None
        return f"{self.helper(*cuda_warps.copy_group(pending))}();"

    def _bits(self, storage: Storage) -> tuple[str, str, str]:
        """The integer type in which a value is swapped, and the functions that convert to it and from it."""
        kind, bits = self.type(storage.real), self.type(np.dtype(f"u{storage.real.itemsize}"))
        return bits, *_BITS.get(kind, (f"static_cast<{bits}>", f"static_cast<{kind}>"))

    def old(self, storage: Storage) -> str:
        return f"{self._bits(storage)[2]}(lw_old)"

    def atomic_add(self, storage: Storage, at: str, text: str) -> str:
        cast = f"({self._bits(storage)[0]} *) " if storage.real == np.int64 else ""
        return f"atomicAdd({cast}&{storage.name}[{at}], {text});"

    def atomic_update(self, storage: Storage, at: str, body: Sequence[str], new: str) -> list[str]:
        bits, to_bits, _ = self._bits(storage)
        swap = f"atomicCAS(({bits} *) &{storage.name}[{at}]"
        return self.swap_loop(bits, lambda a, b: f"{swap}, {a}, {b})", body, f"{to_bits}({new})")

    def position(self, kind: Kind, axis: int) -> str:
        return f"{'blockIdx' if kind is Kind.GROUP else 'threadIdx'}.{'xyz'[axis]}"

    def barrier(self, fences_global: bool) -> str:
        return "__syncthreads();"

    def parameter(self, storage: Storage, name: str, is_written: bool) -> str:
        kind = self.type(storage.real)
        if storage.space == "value":
            return f"const {kind}{'2' * (storage.parts == 2)} {name}"
        # The compiler may move a load from read-only memory past a barrier, and down to its use.
        restrict = "" if storage.name in self.current.loaded_ahead else "__restrict__ "
        return f"{'' if is_written else 'const '}{kind} *{restrict}{name}"

    @property
    def _is_dynamic(self) -> bool:
        return self.current.launch.local_bytes > STATIC_SHARED_BYTES

    def declare(self, storage: Storage, initial: str | None) -> str:
        kind = self.type(storage.real, storage.width)
        text = f"{kind} {declarator(storage, initial, aligns=False)}"
        if storage.space != "local":  # Here INFINITY and NAN are no constant expressions.
            is_static = storage.space == "constant" and np.isfinite(np.asarray(storage.initial, storage.dtype)).all()
            return f"static {text}" if is_static else text
        if not self._is_dynamic:
            return f"__shared__ __align__({WIDEST_ACCESS}) {text}"
        self.helper("lw_shared", f"extern __shared__ __align__({WIDEST_ACCESS}) unsigned char lw_shared[];")
        offset, length = self._shared_offset, f"[{storage.count * storage.parts}]"
        self._shared_offset += -(-storage.nbytes // WIDEST_ACCESS) * WIDEST_ACCESS
        return f"{kind} (&{storage.name}){length} = *({kind} (*){length}) &lw_shared[{offset}];"

    def kernel(self, function: t.Function, parameters: Sequence[str], body: Sequence[str]) -> str:
        launch, self._shared_offset = function.launch, 0
        bounds = ", ".join(str(bound) for bound in (math.prod(launch.items), launch.resident_groups) if bound)
        shared = f" and {launch.local_bytes} bytes of dynamic shared memory" if self._is_dynamic else ""
        listed = ",".join(f"\n    {parameter}" for parameter in parameters)
        lines = [
            f"// Launch with blocks of {' x '.join(map(str, launch.items))} threads{shared}.",
            f'extern "C" __global__ __launch_bounds__({bounds})\nvoid {launch.name}({listed})\n{{',
        ]
        for storage, is_written, _ in function.parameters:
            if storage.parts == 2 and storage.space != "value":  # The compiler can then move both parts at once.
                name, kind = identifier(storage.name), "const " * (not is_written) + self.type(storage.real)
                lines.append(f"  {name} = ({kind} *) __builtin_assume_aligned({name}, {self._alignment_macro(name)});")
        # At file scope a table's name could clash with one of the maths library's.
        return "\n".join([*lines, *(f"  const {self.text(table)}" for table in function.tables), *body, "}"])
