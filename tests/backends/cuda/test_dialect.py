"""What loopy's own CUDA target drops, gets wrong or cannot compile."""

import re
import shutil
import subprocess

import loopy as lp
import numpy as np
import pytest
from stepping import agrees, numbers, schedule

import loopwright as lw
from loopwright.backends.cuda import nvrtc
from loopwright.backends.devices import resolve
from loopwright.backends.limits import check_limits

SM_90 = resolve("sm_90")
LINE = "{[i]: 0 <= i < n}"


def kernel(domains, statements, data, **options):
    return lw.Schedule(lp.make_kernel(domains, statements, [*data, ...], lang_version=(2018, 2), **options))


def built(s, **sizes):
    return nvrtc.build(s.program("cuda"), SM_90, sizes)


def right(s, device, *cases):
    """NVRTC takes the source, in its default form too, and it gives these values."""
    if device.id == "cuda-cpu":
        nvrtc.compile_source(s.code("cuda"), "sm_80", ())
    agrees(s, device, *cases)


def spread(s):
    return s.split("i", 32, outer="g.0", inner="l.0")


def in_lanes(s, width=4):
    return s.split("i", width, names="vector,lane").vectorize("lane").split("vector", 8, outer="g.0", inner="l.0")


def test_every_launch_after_a_global_barrier_runs_and_sees_global_temporaries(cuda):
    s = kernel(
        ["{[t]: 0 <= t < 3}", LINE, "{[j]: 0 <= j < n}"],
        """
        for t
            saved[i] = u[i] + t {id=save, dep=*}
            ... gbarrier {id=wait, dep=save}
            u[j] = saved[n - 1 - j] {id=flip, dep=wait}
            ... gbarrier {id=again, dep=flip}
        end
        """,
        [
            lp.GlobalArg("u", np.float32, "n"),
            lp.TemporaryVariable("saved", np.float32, "n", address_space=lp.AddressSpace.GLOBAL),
        ],
    )
    u = numbers(45)
    right(spread(s).split("j", 16, outer="g.0", inner="l.0"), cuda, ({"u": u}, {"u": u[::-1] + 3}))


def test_atomics_of_every_width_keep_their_meaning(cuda):
    kinds = {"twice": "f4", "total": "f8", "count": "i8", "bits": "i4", "z": "c8"}
    s = kernel(
        LINE,
        """
        twice[0] = 2*twice[0] + 1 {atomic}
        total[0] = total[0] + a[i] {atomic}
        count[0] = count[0] - 5000000000 {atomic}
        bits[0] = bits[0] ^ (i - 101) {atomic}
        z[0] = z[0] + 1j*a[i] {atomic}
        """.replace("{atomic}", "{atomic, inames=i}"),
        [lp.GlobalArg("a", "f4", "n"), *(lp.GlobalArg(k, v, (1,), for_atomic=True) for k, v in kinds.items())],
    )
    a = numbers(20)
    start = {name: np.zeros(1, kind) for name, kind in kinds.items()}
    ends = {
        "twice": 2**20 - 1,
        "total": a.sum(),
        "count": -(10**11),
        "bits": np.bitwise_xor.reduce(np.arange(20) - 101),
        "z": 1j * a.sum(),
    }
    right(s.assume_independent(list(kinds)).split("i", 8, outer="g.0", inner="l.0"), cuda, ({"a": a, **start}, ends))


def test_constant_arguments_tables_scalars_and_awkward_names(cuda):
    table = {"address_space": lp.AddressSpace.GLOBAL, "read_only": True, "shape": lp.auto}
    s = kernel(
        LINE,
        "this[i] = weights[i % 3] * gamma[i % 2] * scale + fmin(float2, limits[i % 2]) + threadIdx",
        [
            lp.ConstantArg("weights", np.float32, shape=(3,)),
            lp.GlobalArg("this", np.complex128, "n"),
            *(lp.ValueArg(*pair) for pair in (("threadIdx", "i1"), ("scale", "c16"), ("float2", "f4"))),
            lp.TemporaryVariable("gamma", initializer=np.float32([2, 3]), **table),
            lp.TemporaryVariable("limits", initializer=np.float32([np.inf, 1]), **table),
        ],
    )
    i, weights = np.arange(40), numbers(3)
    inputs = {"weights": weights, "scale": 1 + 2j, "float2": 7.0, "threadIdx": -3, "n": 40}
    right(spread(s), cuda, (inputs, {"this": weights[i % 3] * (2 + i % 2) * (1 + 2j) + np.where(i % 2, 1, 7) - 3}))


@pytest.mark.parametrize("arrange", [spread, in_lanes, lambda s: in_lanes(s, 8)], ids=["scalar", "4", "8"])
def test_arithmetic_on_every_type(cuda, arrange):
    outputs = {"f": "f4", "d": "f8", "k": "i8", "w": "c8", "half": "f2"}
    inputs = {"x": "f4", "p": "i4", "z": "c8", "h": "f2"}
    s = schedule(
        LINE,
        """
        f[i] = fma(x[i], x[i], x[i]) - x[i] + rsqrt(abs(x[i]) + 1) + (x[i] if x[i] > 0 else -2*x[i])
        d[i] = exp(x[i] / 4.0)
        k[i] = abs(p[i]) + p[i]**3 + p[i] // 3 + p[i] % 3 + 5000000000
        w[i] = z[i]**2 / (z[i] + 9) + conj(z[i])
        half[i] = h[i] * 0.5 + 1
        """,
        {name: ("n", kind) for name, kind in (inputs | outputs).items()},
    )
    given = {name: numbers(77, dtype=kind) for name, kind in inputs.items()}
    x, p, z, h = given.values()
    expected = {
        "f": x * x + 1 / np.sqrt(abs(x) + 1) + np.where(x > 0, x, -2 * x),
        "d": np.exp(x / 4),
        "w": z**2 / (z + 9) + z.conj(),
        "half": h * 0.5 + 1,
    }
    right(arrange(s), cuda, (given, expected))
    whole = abs(p) + p**3 + p // 3 + p % 3 + np.int64(5000000000)
    np.testing.assert_array_equal(arrange(s).compile(cuda)(**given)["k"], whole)


def test_half_converts_as_numpy_does(cuda):
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    with np.errstate(all="ignore"):
        ties = halves.astype(np.float32) + np.spacing(halves).astype(np.float32) / 2
        singles = np.where(np.arange(1 << 16) % 3, ties, ties * np.float32(1.0001))
        rounded = singles.astype(np.float16)
    shapes = {"h": ("n", "f2"), "x": "n", "wide": "n", "narrow": ("n", "f2")}
    found = spread(schedule(LINE, "wide[i] = h[i]\nnarrow[i] = x[i]", shapes)).compile(cuda)(h=halves, x=singles)
    np.testing.assert_array_equal(found["wide"], halves.astype(np.float32))
    np.testing.assert_array_equal(found["narrow"], rounded)


def test_least_and_greatest_over_a_work_group(cuda):
    s = schedule(
        "{[i, j, l]: 0 <= i < n and 0 <= j, l < 64}",
        "low[i] = reduce(min, j, a[i, j])\nhigh[i] = reduce(max, l, a[i, l])",
        {"a": "n, 64", "low": "n", "high": "n"},
    )
    a = np.random.default_rng(0).standard_normal((3, 64), np.float32)
    right(s.tag(i="g.0", j="l.0", l="l.0"), cuda, ({"a": a}, {"low": a.min(1), "high": a.max(1)}))


def test_shared_memory_above_48_kb_is_dynamic(cuda):
    s = schedule(
        "{[i, j]: 0 <= i < 64 and 0 <= j < 101}",
        "out[i] = sum(j, a[63 - i, j] * b[i, j])",
        {"a": "64, 101", "b": ("64, 101", "f8"), "out": ("64", "f8")},
    )
    s = s.tag(i="l.0").prefetch("a", "i,j").prefetch("b", "i,j")
    assert built(s).resources[0].shared_bytes >= 64 * 101 * 12 > 48 << 10
    a, b = numbers(64, 101), numbers(64, 101, dtype="f8")
    right(s, cuda, ({"a": a, "b": b}, {"out": (a[::-1] * b).sum(1)}))


def rows(shift=0):
    s = schedule(
        ["{[r]: 0 <= r < m}", f"{{[i]: 0 <= i < n - {shift}}}"],
        f"out[r, i] = a[r, i + {shift}]",
        {"a": "m, n", "out": "m, n"},
    )
    return in_lanes(s).tag(r="g.1")


@pytest.mark.parametrize(
    ("n", "shift", "address", "widest"),
    [(64, 0, 0, 4), (66, 0, 0, 2), (65, 0, 0, 1), (64, 0, 4, 1), (64, 2, 0, 2), (64, 1, 0, 1)],
)
def test_loads_are_as_wide_as_rows_offsets_and_addresses_allow(n, shift, address, widest):
    ptx = nvrtc.build(rows(shift).program("cuda"), SM_90, {"m": 3, "n": n}, {"a": 256 + address}).ptx
    assert max(int(width or 1) for width in re.findall(r"ld\.global\.nc(?:\.v(\d))?", ptx)) == widest


def test_source_assumes_no_alignment_unless_told():
    assert not re.search(r"\.global\S*\.v\d", nvrtc.compile_source(rows().code("cuda"), "sm_90", ())[1])


def test_vectors_are_right_at_every_row_length(cuda):
    agrees(rows(), cuda, *(({"a": numbers(3, n)}, {"out": numbers(3, n)}) for n in (40, 41, 42)))


def test_only_the_helpers_in_use_are_emitted():
    source = spread(schedule(LINE, "out[i] = 2*a[i]", {"a": "n", "out": "n"})).code("cuda")
    assert set(re.findall(r"(?i)\blw_\w+", source)) == {"LW_NARROW_INDEX", "LW_SIZE_n", "lw_index", "lw_n"}


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_nvcc_compiles_the_source_alone(tmp_path):
    shapes = {"h": ("n", "f2"), "z": ("n", "c8"), "out": ("n", "f2")}
    s = schedule(LINE, "out[i] = fmin(h[i], abs(z[i])) if h[i] > 0 else 1e999", shapes)
    (tmp_path / "kernel.cu").write_text(in_lanes(s).resident_groups(2).code("cuda"))
    subprocess.run(["nvcc", "-arch=sm_90", "-cubin", "kernel.cu"], cwd=tmp_path, check=True)


def hungry(items=256):
    """Keeps 96 sums in registers."""
    s = schedule(
        ["{[i]: 0 <= i < n}", "{[r]: 0 <= r < 96}", "{[j]: 0 <= j < m}"],
        "out[r, i] = sum(j, a[j, i] * b[j, r])",
        {"a": "m, n", "b": "m, 96", "out": "96, n"},
    )
    return s.split("i", items, outer="g.0", inner="l.0").tag(r="ilp")


def test_resident_groups_trade_registers_for_spills():
    (free,), (bound,) = (built(s, m=9, n=9).resources for s in (hungry(), hungry().resident_groups(8)))
    assert free.registers > 96 and free.spill_bytes == 0 and free.resident_groups <= 2
    assert bound.registers <= 32 and bound.spill_bytes > 0 and (bound.resident_groups, bound.occupancy) == (8, 1.0)
    assert hungry().resident_groups(8).program("opencl") == hungry().program("opencl")
    assert hungry().resident_groups(8).resident_groups(0).code("cuda") == hungry().code("cuda")


def test_launches_that_cannot_happen_are_rejected():
    with pytest.raises(lw.Error, match="the launch bound needs 9 resident work-groups, the limit is 8"):
        check_limits(hungry().resident_groups(9).program("cuda"), SM_90, {"m": 9, "n": 9})
    with pytest.raises(lw.Error, match="axis 1 of a launch needs 65536 work-groups, the limit is 65535"):
        check_limits(rows().program("cuda"), SM_90, {"m": 65536, "n": 1})
