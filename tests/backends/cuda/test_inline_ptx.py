"""cuda-cpu's model of warp-wide and asynchronous instructions, on kernels written from the PTX manual's formulas."""

import functools

import numpy as np
import pytest

import loopwright as lw
from loopwright.backends.call import Compiled
from loopwright.backends.cuda import inline_ptx
from loopwright.backends.program import Array, Launch, Program

pytestmark = pytest.mark.slow

PRODUCTS = [
    *[("f64", 8, 4), ("f64", 16, 4), ("f64", 16, 8), ("f64", 16, 16), ("tf32", 16, 4), ("tf32", 16, 8)],
    *[("f16", 16, 8), ("f16", 16, 16), ("bf16", 16, 8), ("bf16", 16, 16)],
]
HELPERS = r"""
__device__ unsigned tf32(float x) { unsigned r; asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(r) : "f"(x)); return r; }
__device__ unsigned f16(float a, float b)
{ unsigned r; asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(r) : "f"(a), "f"(b)); return r; }
__device__ unsigned bf16(float a, float b)
{ unsigned r; asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(r) : "f"(a), "f"(b)); return r; }
__device__ unsigned shared(const void *at) { return __cvta_generic_to_shared(at); }
template <int N> __device__ void copy(void *to, const void *from, int bytes)
{ asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" :: "r"(shared(to)), "l"(from), "n"(N), "r"(bytes)); }
__device__ void commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int N> __device__ void wait() { asm volatile("cp.async.wait_group %0;" :: "n"(N) : "memory"); }
__device__ unsigned load(const void *row)
{
  unsigned r;
  asm volatile("ldmatrix.sync.aligned.m8n8.x1.shared.b16 "
               "{%0}, [%1];" : "=r"(r) : "r"(shared(row)) : "memory");
  return r;
}
"""


@functools.cache
def kernel(bodies, device, dtype, threads):
    """One kernel that runs the body numbered by `x[1023]`, so that many share a build."""
    kind = {"float64": "double", "uint32": "unsigned"}[dtype]
    cases = "\n".join(f"if (x[1023] == {number}) {{ {body} }}" for number, body in enumerate(bodies))
    source = f"""{HELPERS}
    extern "C" __global__ void planted(const {kind} *x, {kind} *out)
    {{
      __shared__ __align__(16) unsigned tile[256];
      const int lane = threadIdx.x, g = lane / 4, t = lane % 4;
      {cases}
    }}"""
    arrays = [Array(name=n, dtype=dtype, shape=("1024",), strides=("1",), is_output=n == "out") for n in ("x", "out")]
    launch = Launch(name="planted", arguments=("x", "out"), groups=("1",), items=(threads,))
    program = Program(name="planted", target="cuda", source=source, arguments=tuple(arrays), launches=(launch,))
    return Compiled(program, device)


def run(bodies, number, device, x, threads=32):
    x = np.concatenate([x.ravel(), np.full(1024 - x.size, number, x.dtype)])
    return kernel(tuple(bodies), device, x.dtype.name, threads)(x=x)["out"]


def product(kind, m, k):
    """A, B and C are the corners of three matrices of 16 by 16."""
    if kind in ("f64", "tf32"):
        a = [f"x[(g + {8 * (i % 2)}) * 16 + t + {4 * (i // 2)}]" for i in range(m * k // 32)]
        b = [f"x[256 + (t + {4 * i}) * 16 + g]" for i in range(k // 4)]
        factors = [[f'"d"({each})' if kind == "f64" else f'"r"(tf32({each}))' for each in side] for side in (a, b)]
    else:
        a = [f"x[(g + {8 * (i // 2 % 2)}) * 16 + 2 * t + {i % 2 + 8 * (i // 4)}]" for i in range(m * k // 32)]
        b = [f"x[256 + (2 * t + {i % 2 + 8 * (i // 2)}) * 16 + g]" for i in range(k // 4)]
        factors = [[f'"r"({kind}({s[i]}, {s[i + 1]}))' for i in range(0, len(s), 2)] for s in (a, b)]
    places = [f"(g + {8 * (i // 2)}) * 16 + 2 * t + {i % 2}" for i in range(m // 4)]
    real, sum_kind, letter = ("double", "f64", "d") if kind == "f64" else ("float", "f32", "f")
    sums, numbers = [f'"+{letter}"(c[{i}])' for i in range(len(places))], iter(range(99))
    c, a, b = ("{" + ", ".join(f"%{next(numbers)}" for _ in side) + "}" for side in (sums, *factors))
    return (
        f"{real} c[] = {{{', '.join(f'({real}) x[512 + {place}]' for place in places)}}};"
        f'asm("mma.sync.aligned.m{m}n8k{k}.row.col.{sum_kind}.{kind}.{kind}.{sum_kind} {c}, {a}, {b}, {c};"'
        f" : {', '.join(sums)} : {', '.join(factors[0] + factors[1])});"
        + "".join(f"out[{place}] = c[{i}];" for i, place in enumerate(places))
    )


def test_every_shape_and_type_multiplies(cuda):
    known = [each for each in PRODUCTS if each[:2] != ("f64", 16) or int(cuda.arch[3:]) >= 90]
    a, b, c = x = np.random.default_rng(0).integers(-99, 99, (3, 16, 16)).astype(np.float64)
    for number, (kind, m, k) in enumerate(known):
        found = run([product(*each) for each in known], number, cuda, x)[:256].reshape(16, 16)
        np.testing.assert_array_equal(found[:m, :8], a[:m, :k] @ b[:k, :8] + c[:m, :8], err_msg=f"{kind} {m} {k}")


@pytest.mark.parametrize(
    ("layout", "rows", "lane", "expected"),
    [
        (inline_ptx._BY_ONES[8, 4], 8, 14, [(3, 2)]),
        (inline_ptx._BY_ONES[16, 8], 16, 5, [(1, 1), (9, 1), (1, 5), (9, 5)]),
        (inline_ptx._BY_PAIRS[16, 8], 16, 31, [(7, 6), (7, 7), (15, 6), (15, 7)]),
        (inline_ptx._BY_PAIRS[16, 16], 16, 1, [(0, 2), (0, 3), (8, 2), (8, 3), (0, 10), (0, 11), (8, 10), (8, 11)]),
    ],
)
def test_a_lane_holds_these_rows_and_columns(layout, rows, lane, expected):
    assert [(place % rows, place // rows) for place in layout.places[lane]] == expected


FILL = "for (int i = lane; i < 256; i += 32) tile[i] = x[i]; __syncthreads();"
MOVES = [
    *(
        FILL + f'asm("ldmatrix.sync.aligned.m8n8.x4{turn}.shared.b16 {{%0, %1, %2, %3}}, [%4+16];" : "=r"(out[lane]), '
        '"=r"(out[32 + lane]), "=r"(out[64 + lane]), "=r"(out[96 + lane]) : "r"(shared(&tile[8 * lane])) : "memory");'
        for turn in ("", ".trans")
    ),
    "copy<16>(&tile[4 * lane], &x[4 * lane], 4 * (lane % 5)); commit(); copy<4>(&tile[128 + lane], x, 4); commit();"
    "wait<1>(); __syncthreads(); for (int i = lane; i < 128; i += 32) out[i] = tile[i]; wait<0>();",
    "out[lane] = tf32(__uint_as_float(x[lane]));",
]


def test_ldmatrix_deals_out_rows_or_columns(cuda):
    halves = np.arange(512, dtype=np.uint16)
    matrices = halves.reshape(4, 8, 16)[..., 8:]
    for number, expected in enumerate((matrices, matrices.transpose(0, 2, 1))):
        found = run(MOVES, number, cuda, halves.view(np.uint32))
        np.testing.assert_array_equal(found[:128].view(np.uint16), expected.ravel())


def test_cp_async_fills_with_zeros_and_ends_group_by_group(cuda):
    x = np.arange(1, 129, dtype=np.uint32).reshape(32, 4)
    expected = x * (np.arange(4) < np.arange(32)[:, None] % 5)
    np.testing.assert_array_equal(run(MOVES, 2, cuda, x)[:128], expected.ravel())


def test_tf32_rounds_ties_away_from_zero(cuda):
    x = np.float32([1 + 2**-11, -1 - 2**-11, 1 + 2**-12, np.inf, -0.0, np.nan])
    found = (run(MOVES, 3, cuda, x.view(np.uint32))[:6] >> 13 << 13).view(np.float32)  # PTX leaves the low bits open.
    np.testing.assert_array_equal(found, [1 + 2**-10, -1 - 2**-10, 1, np.inf, 0, np.nan])


FAULTS = {
    "if (lane) load(tile);": r"divergent mma or ldmatrix: thread 1 waits at line \d+ for thread 0",
    "if (lane % 2) load(tile); else load(tile);": "divergent mma or ldmatrix: thread 0 .* for thread 1",
    "load(&tile[2]);": "misaligned address: thread 0 in ldmatrix",
    "load(x);": "gave ldmatrix no address in shared memory",
    "tile[lane] = 1; load(tile);": "a barrier is missing",
    "copy<4>(&tile[lane], x, 4); commit(); wait<1>(); out[lane] = tile[lane];": "a wait is missing: thread 0 read",
    "copy<4>(&tile[lane], x, 4); wait<0>(); __syncthreads(); load(tile);": "a wait is missing",
    "copy<4>(&tile[lane], x, 4); commit(); __syncthreads(); wait<0>(); out[lane] = tile[0];": "a barrier is missing",
    "out[lane] = tile[0]; if (lane == 5) copy<4>(tile, x, 4);": "a barrier is missing: thread 5 wrote",
    "copy<16>(&tile[4 * lane], &x[1], 16);": "misaligned address: thread 0 in cp.async",
    "copy<4>(&tile[lane], &x[1024], 4);": "read past the end of 'x'",
    "copy<4>(&tile[lane], x, 8);": "took 8 bytes for a cp.async of 4",
    product("tf32", 16, 4).replace("tf32(", "__float_as_uint(0.1f + "): "not converted to tf32",
}


@pytest.mark.parametrize("number", range(len(FAULTS)))
def test_a_fault_is_named(number):
    with pytest.raises(lw.Error, match=[*FAULTS.values()][number]):
        run(FAULTS, number, "cuda-cpu", np.zeros(1, np.uint32))


def test_a_block_must_be_whole_warps():
    with pytest.raises(lw.Error, match=r"thread 32 waits at line \d+ for thread 48"):
        run(["load(tile);"], 0, "cuda-cpu", np.zeros(1, np.uint32), threads=48)


@pytest.mark.parametrize(
    "body",
    [
        product("f64", 8, 4).replace("row.col", "col.row"),
        product("f64", 16, 8).replace("k8", "k4"),
        product("tf32", 16, 16),
        'asm("wgmma.fence.sync.aligned;");',
    ],
)
def test_what_has_no_model_is_refused_by_name(body):
    assert 'static_assert(false, "cuda-cpu has no model of: ' in inline_ptx.respelt(body)
