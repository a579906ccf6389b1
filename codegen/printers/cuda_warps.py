"""The PTX of tensor cores and asynchronous copies, as functions for CUDA source.

One source serves every architecture: where a shape is missing it is made of smaller ones, and where there are no
asynchronous copies they are plain ones.
"""

import itertools
from collections.abc import Iterable, Sequence

import numpy as np

from loopwright.common.dtypes import is_half
from loopwright.ir.mma.fragments import INSTRUCTIONS

_INLINE = "__device__ __forceinline__"

_SHARED_ADDRESS = "const unsigned address = __cvta_generic_to_shared(at);"

TF32 = f"""
{_INLINE} unsigned lw_round_to_tf32(float value)
{{
  unsigned bits;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
  return bits;
}}
"""

HALVES = f"""
template <typename T> {_INLINE} unsigned lw_pack_halves(T low, T high)
{{
  return low.bits | (unsigned) high.bits << 16;
}}
"""

COPY = f"""
// Start to copy N values to shared memory. ALIGN divides both addresses.
template <int N, int ALIGN, typename T> {_INLINE} void lw_start_copy(T *to, const T *source)
{{
  constexpr int bytes = N * sizeof(T) < ALIGN ? N * sizeof(T) : ALIGN;
  #pragma unroll
  for (int first = 0; first < N; first += bytes / sizeof(T)) {{
    T *at = to + first;
    const T *from = source + first;
#if __CUDA_ARCH__ >= 800
    {_SHARED_ADDRESS}
    if (bytes == 16) asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" : : "r"(address), "l"(from) : "memory");
    if (bytes == 8) asm volatile("cp.async.ca.shared.global [%0], [%1], 8;" : : "r"(address), "l"(from) : "memory");
    if (bytes == 4) asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" : : "r"(address), "l"(from) : "memory");
    if (bytes >= 4) continue;
#endif
    for (int l = 0; l < bytes / sizeof(T); ++l) at[l] = from[l];
  }}
}}
"""

COPY_SOME = f"""
template <int N, int ALIGN, typename T>
{_INLINE} void lw_start_copy_of_some(T *to, const T *from, lw_vector<int, N> mask)
{{
  int all = -1;
  LW_EACH_LANE(N) all &= mask.s[l];
  if (all) return lw_start_copy<N, ALIGN>(to, from);
  LW_EACH_LANE(N) if (mask.s[l]) lw_start_copy<1, sizeof(T)>(to + l, from + l);
}}
"""


def _function(name: str, parameters: Iterable[str], *body: str) -> tuple[str, str]:
    lines = "".join(f"{'' if line.startswith('#') else '  '}{line}\n" for line in body)
    return name, f"{_INLINE} void {name}({', '.join(parameters)})\n{{\n{lines}}}"


def _listed(first: int, count: int) -> str:
    return "{" + ", ".join(f"%{number}" for number in range(first, first + count)) + "}"


def _bound(constraint: str, names: Sequence[str]) -> str:
    return ", ".join(f'"{constraint}"({name})' for name in names)


def copy_group(pending: int | None) -> tuple[str, str]:
    """A function that closes a group of copies, or waits until only `pending` groups are under way. With its name."""
    name = "lw_close_copy_group" if pending is None else f"lw_await_copies_but_{pending}"
    text = "commit_group" if pending is None else f"wait_group {pending}"
    return _function(
        name, (), "#if __CUDA_ARCH__ >= 800", f'asm volatile("cp.async.{text};" : : : "memory");', "#endif"
    )


def load_matrices(count: int, is_transposed: bool) -> tuple[str, str]:
    names = [f"r{number}" for number in range(count)]
    text = f"ldmatrix.sync.aligned.m8n8.x{count}{'.trans' * is_transposed}.shared.b16 {_listed(0, count)}, [%{count}];"
    return _function(
        f"lw_load_matrices_x{count}{'_transposed' * is_transposed}",
        ["const void *at", *(f"unsigned &{name}" for name in names)],
        _SHARED_ADDRESS,
        f'asm volatile("{text}" : {_bound("=r", names)} : "r"(address) : "memory");',
    )


def mma(dtype: np.dtype, depth: int) -> tuple[str, str]:
    """A function of four totals, the left operand's registers, and the right one's. With its name."""
    kind, _, least = INSTRUCTIONS[dtype.name]
    is_double, each = kind == "f64", 8 if is_half(dtype) else 4
    d, a, b = (
        [f"{x}{n}" for n in range(count)] for x, count in zip("dab", (4, 2 * depth // each, depth // each), strict=True)
    )

    def instruction(d: Sequence[str], a: Sequence[str], b: Sequence[str]) -> str:
        total, totals = "f64" if is_double else "f32", _listed(0, len(d))
        name = f"mma.sync.aligned.m{4 * len(d)}n8k{each * len(b)}.row.col.{total}.{kind}.{kind}.{total}"
        text = f"{name} {totals}, {_listed(len(d), len(a))}, {_listed(len(d) + len(a), len(b))}, {totals};"
        outputs, inputs = _bound("+d" if is_double else "+f", d), _bound("d" if is_double else "r", [*a, *b])
        return f'asm volatile("{text}" : {outputs} : {inputs});'

    body = [f"#if __CUDA_ARCH__ >= {900 if is_double else 800}", instruction(d, a, b)]
    if is_double:
        quarters = itertools.product(range(len(b)), range(2))
        body += [f"#elif __CUDA_ARCH__ >= {least}0"]
        body += [instruction(d[2 * row : 2 * row + 2], [a[2 * n + row]], [b[n]]) for n, row in quarters]
    elif least < 80:
        body += [f"#elif __CUDA_ARCH__ >= {least}0"]
        body += [instruction(d, a[2 * n : 2 * n + 2], [b[n]]) for n in range(len(b))]
    total, operand = ("double", "double") if is_double else ("float", "unsigned")
    return _function(
        f"lw_mma_m16n8k{depth}_{kind}",
        [*(f"{total} &{name}" for name in d), *(f"{operand} {name}" for name in a + b)],
        *body,
        "#else",
        f'#error "this architecture has no tensor-core instruction for {kind}, which takes sm_{least}"',
        "#endif",
    )
