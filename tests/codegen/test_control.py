"""The generator's loops, barriers and launches, and the faults of loopy and PoCL that it must keep clear of."""

import os
import re
import subprocess
import sys

import loopy as lp
import numpy as np
import pytest
from stepping import agrees, numbers, quickest, schedule

import loopwright as lw
from loopwright.backends.program import HostLoop

pytestmark = [
    pytest.mark.devices("native", "opencl"),
    pytest.mark.filterwarnings("ignore::loopy.diagnostic.LoopyWarning"),
]


def product(m="m", n="n", k="l"):
    shapes = {"a": f"{m},{k}", "b": f"{k},{n}", "c": f"{m},{n}"}
    return schedule(f"{{[i,j,k]: 0<=i<{m} and 0<=j<{n} and 0<=k<{k}}}", "c[i,j] = sum(k, a[i,k]*b[k,j])", shapes)


def products(*sizes):
    return [({"a": numbers(m, k), "b": numbers(k, n)}, {"c": numbers(m, k) @ numbers(k, n)}) for m, n, k in sizes]


@pytest.mark.parametrize(
    ("tile", "group_slabs", "k_slabs"),
    [(2, (0, 0), (0, 0)), (4, (0, 0), (0, 0)), (1, (0, 1), (0, 0)), (1, (0, 0), (1, 1))],
)
def test_barriers_are_never_under_a_condition(device, tile, group_slabs, k_slabs):
    """PoCL miscompiles those, so these run on the real device."""
    s = product().split("k", 4, slabs=k_slabs)
    for axis, iname in enumerate("ji"):
        s = s.split(iname, 4 * tile, outer=f"g.{axis}", slabs=group_slabs)
        s = s.split(f"{iname}_inner", 4, outer="ilp", inner=f"l.{axis}", names=f"{iname}_tile,{iname}_item")
    s = s.prefetch("a", "i_tile,i_item,k_inner").prefetch("b", "k_inner,j_tile,j_item")
    agrees(s, device, *products((19, 37, 21), (7, 9, 1), (3, 2, 0), (0, 2, 3)))


def test_a_work_group_reduces_inside_a_sequential_loop(device):
    s = schedule("{[i,j]: 0<=i<n and 0<=j<m}", "y[i] = sum(j, a[i,j])", {"a": "n,m", "y": "n"})
    cases = [({"a": numbers(n, m)}, {"y": numbers(n, m).sum(1)}) for n, m in [(5, 37), (1, 1), (0, 3), (3, 0)]]
    agrees(s.split("j", 8, inner="l.0"), device, *cases)


def test_memory_is_counted_from_the_kernel(device):
    s = product(k=2048).split("i", 1024, outer="g.0", inner="l.0").pack("a", "k").prefetch("b", "k")
    (launch,) = s.program(device.target).launches
    assert launch.has_barrier
    assert (launch.local_bytes, launch.private_bytes) == (8192, 8196)
    huge = product(k=1 << 24).split("j", 4, inner="l.0").prefetch("a", "k")
    with pytest.raises(lw.Error, match="local memory needs 67108864 bytes"):
        huge.compile(device)(a=np.zeros((0, 1 << 24), "f4"), b=np.zeros((1 << 24, 0), "f4"))


@pytest.mark.devices("native", "opencl", "emulator")
def test_items_reduce_over_loops_that_do_not_start_at_zero(device):
    s = schedule("{[i,k]: 1<=i<3 and -2<=k<2}", "y[i] = sum(k, i*x[k + 2])", {"x": "4", "y": "3"}).tag(k="l.0", i="l.1")
    agrees(s, quickest(device), ({"x": np.arange(1, 5, dtype="f4")}, {"y": [0, 10, 20]}))


def test_items_reduce_in_a_triangle_that_is_split_many_times(device):
    """Left to itself, loopy takes minutes to find the length of the items' loop."""
    s = schedule("{[i,j,k]: 0<=i<n and 0<=j<=i and 0<=k<j}", "a[i,j] = sum(k, b[i,k]*b[j,k])", {"a": "n,n", "b": "n,n"})
    s = s.split("i", 3).split("j", 4, inner="vec").split("k", 2, inner="l.0").split("k_outer", 4, inner="unr")
    b = numbers(7, 7)
    agrees(
        s.grid_stride("i_outer", 3, 3, block=2, axis=1),
        quickest(device),
        ({"b": b}, {"a": np.tril(b @ np.tril(b, -1).T)}),
    )


def test_a_condition_on_a_float_hides_no_barrier():
    statements = "if p > 0 and p < 1\n<>t[i] = x[i]\nend\ny[j] = t[3 - j]"
    s = schedule("{[i,j]: 0<=i,j<4}", statements, {"x": "4", "y": "4"}).with_dtypes({"p": np.float32})
    agrees(s.tag(i="l.0", j="l.0"), "cuda-cpu", ({"x": numbers(4), "p": 0.5}, {"y": numbers(4)[::-1]}))


def test_an_outer_condition_guards_an_inner_one():
    statements = "if z[i] > 0\nif x[z[i]] > 1 and 10 // z[i] > 3\ny[i] = 1\nend\nend"
    s = schedule("{[i]: 0<=i<n}", statements, {"x": "n", "y": "n", "z": ("n", "i4")})
    inputs = {"x": np.arange(5, dtype="f4"), "z": np.array([-1, 2, 0, -9, 3], "i4")}
    agrees(s, "cuda-cpu", (inputs, {"y": [0, 1, 0, 0, 0]}))  # The emulator stops at a stray read, and at 10 // 0.


def test_a_buffer_keeps_old_values(device):
    a, c = numbers(6, 4), numbers(6) + 9
    shapes = {"a": "6,4", "c": "6"}
    added = schedule("{[i,k]: 0<=i<6 and 0<=k<4}", "c[i] = c[i] + a[i,k]", shapes)
    agrees(added.buffer("c", "k"), quickest(device), ({"a": a, "c": c}, {"c": c + a.sum(1)}))
    chosen = schedule("{[i]: 0<=i<6}", "if a[i,0] > 0\nc[i] = 1\nend", shapes).split("i", 4)
    agrees(chosen.buffer("c", "i_inner"), quickest(device), ({"a": a, "c": c}, {"c": np.where(a[:, 0] > 0, 1, c)}))


@pytest.mark.parametrize(
    "statement", ["out[0] = i*n + j", "<>k = i*n + j\nout[0] = k", "<int32>k = i*n\nout[0] = k + j"]
)
def test_a_flat_index_does_not_overflow(device, statement):
    s = schedule("{[i,j]: i = n-1 and j = n-2}", statement, {"out": ("1", np.int64)})
    assert s.compile(quickest(device))(n=50_000)["out"][0] == 2_499_999_998


def test_an_address_does_not_overflow(device):
    # Both terms pass 2**31, and cancel only in 64 bits. No large array is needed.
    s = schedule("{[i,j]: i = n-1 and j = n-2}", "<>k = i*n + j\nout[0] = x[k // n - i]", {"x": "1", "out": "1"})
    assert s.compile(quickest(device))(n=50_000, x=np.full(1, 7, "f4"))["out"][0] == 7


def sparse():
    statements = "for i\n<>start = rows[i]\n<>stop = rows[i+1]\ny[i] = sum(j, x[j])\nend"
    shapes = {"rows": ("n+1", np.int32), "x": "m", "y": "n"}
    return schedule(["{[i]: 0<=i<n}", "{[j]: start<=j<stop}"], statements, shapes)


@pytest.mark.parametrize(
    "step",
    [
        lambda s: s,
        lambda s: s.split("i", 2, inner="ilp"),
        lambda s: s.split("i", 3, outer="g.0", inner="l.0"),
        lambda s: s.vectorize("j", width=2),
    ],
)
def test_loop_bounds_can_be_read_from_an_array(device, step):
    inputs = {"rows": np.array([0, 1, 3, 6, 10, 10], np.int32), "x": np.ones(10, "f4")}
    agrees(step(sparse()), quickest(device), (inputs, {"y": [1, 2, 3, 4, 0]}))


def test_sparse_rows_cannot_be_lanes():
    with pytest.raises(lw.IllegalStep, match="bounds of loop j are computed anew"):
        sparse().vectorize("i")


def test_vectors_run_down_rows_and_over_misaligned_arrays(device):
    s = schedule("{[i,j]: 0<=i,j<8}", "y[i] = sum(j, a[i,j]*x[j]) + x[i]", {"a": "8,8", "x": "8", "y": "8"})
    a, x = numbers(65)[1:].reshape(8, 8), numbers(9)[1:]
    np.testing.assert_array_equal(s.tag(i="vec").compile(device)(a=a, x=x)["y"], a @ x + x)


def test_constants_follow_the_precision_of_the_result(device):
    shapes = {"x": "4", "y": "4", **dict.fromkeys("zuv", ("4", np.complex64))}
    s = schedule("{[i]: 0<=i<4}", "y[i] = 0.1*x[i]\nu[i] = 1j*z[i]\nv[i] = z[i]**2", shapes)
    x, z = np.array([3, 9, 13, 18], "f4"), numbers(4, dtype=np.complex64)
    assert "double" not in s.code()
    outputs = s.compile(quickest(device))(x=x, z=z)
    assert (np.float32(0.1) * x != (0.1 * x.astype("f8")).astype("f4")).any()
    np.testing.assert_array_equal(outputs["y"], np.float32(0.1) * x)
    np.testing.assert_array_equal([outputs["u"], outputs["v"]], [1j * z, z * z])


def test_global_barriers_make_launches_and_host_loops(device):
    statements = "for t\nb[i] = a[n-1-i] + t\n... gbarrier\na[i] = 2*b[i]\n... gbarrier\nend\nlast[0] = steps"
    shapes = {"a": "n", "b": "n", "last": "1"}
    s = schedule("{[t,i]: 0<=t<steps and 0<=i<n}", statements, shapes, seq_dependencies=True)
    s = s.split("i", 4, outer="g.0", inner="l.0")
    loop, _ = s.program(device.target).launches
    assert isinstance(loop, HostLoop)
    assert len(loop.body) == 2
    expected = a = numbers(7)
    for steps in range(3):
        agrees(s, quickest(device), ({"a": a, "b": a, "steps": steps}, {"a": expected, "last": [steps]}))
        expected = 2 * (expected[::-1] + steps)


def test_a_kernel_that_needs_a_global_barrier_says_so():
    s = schedule("{[i]: 0<=i<n}", "b[i] = a[i]\nc[i] = b[n-1-i]", dict.fromkeys("abc", "n"))
    with pytest.raises(lw.Error, match="different work-groups use the same element of b"):
        lw.Schedule(lp.tag_inames(s.kernel, {"i": "g.0"})).code()


@pytest.mark.parametrize("space", [lp.AddressSpace.GLOBAL, lp.AddressSpace.PRIVATE])
def test_a_temporary_can_have_initial_values(device, space):
    weights = np.array([[1, -2, 3], [4, 5, -6]], "f4")
    table = lp.TemporaryVariable("w", initializer=weights, read_only=True, address_space=space)
    arrays = [lp.GlobalArg("x", "f4", shape="3"), lp.GlobalArg("y", "f4", shape="2"), table]
    knl = lp.make_kernel("{[i,j]: 0<=i<2 and 0<=j<3}", "y[i] = sum(j, w[i,j]*x[j])", arrays, lang_version=(2018, 2))
    agrees(lw.Schedule(knl).tag(i="l.0"), quickest(device), ({"x": numbers(3)}, {"y": weights @ numbers(3)}))


def test_a_kernel_may_have_the_name_of_a_function(device):
    s = schedule("{[i]: 0<=i<n}", "out[0] = sum(i, x[i]*x[i])", {"x": "n", "out": "1"}, name="dot")
    agrees(s.split("i", 4), quickest(device), ({"x": numbers(7)}, {"out": [numbers(7) @ numbers(7)]}))


def test_an_argmax_before_a_global_barrier(device):
    statements = "for i\nbest[i], at[i] = argmax(j, a[i,j], j)\nend\n... gbarrier\nout[0] = n"
    shapes = {"a": "n,5", "best": "n", "at": ("n", np.int32), "out": "1"}
    s = schedule("{[i,j]: 0<=i<n and 0<=j<5}", statements, shapes, seq_dependencies=True, assumptions="n >= 1")
    s = s.split("i", 2, outer="g.0", inner="l.0")
    a = np.random.default_rng(0).permutation(15).reshape(3, 5).astype("f4")
    assert len(s.program().launches) == 2
    agrees(s, device, ({"a": a}, {"best": a.max(1), "at": a.argmax(1), "out": [3]}))


def test_a_plain_loopy_function_with_vector_axes_runs_unchanged(device):
    def vector_tile(knl):
        knl = lp.tag_array_axes(lp.split_array_axis(knl, "b,c", 1, 4), "b,c", "N1,N0,vec")
        knl = lp.split_iname(knl, "j", 4, outer_iname="vector", inner_iname="lane")
        knl = lp.split_iname(knl, "vector", 2, outer_iname="strip", inner_iname="col", outer_tag="g.0")
        knl = lp.split_iname(knl, "i", 3, inner_iname="row")
        private = {"temporary_address_space": lp.AddressSpace.PRIVATE, "default_tag": None}
        names = {"dim_arg_names": ["pk", "pcol", "plane"], "temporary_name": "panel", "fetch_outer_inames": "strip"}
        knl = lp.add_prefetch(knl, "b", "k,col,lane", **names, **private)
        knl = lp.tag_inames(lp.tag_array_axes(knl, "panel", "N1,N0,vec"), {"pcol": "unr", "plane": "vec"})
        tags = {"row": "unr", "col": "unr", "lane": "vec"}
        knl = lp.privatize_temporaries_with_inames(lp.realize_reduction(knl), set(tags), {"acc_k"})
        for suffix, within in (("_init", "id:*init*"), ("_store", "writes:c")):
            knl = lp.duplicate_inames(knl, list(tags), within=within, suffix=suffix)
            knl = lp.tag_inames(knl, {iname + suffix: tag for iname, tag in tags.items()})
        shape, axes = knl.default_entrypoint.temporary_variables["acc_k"].shape, iter(["N1", "N0"])
        knl = lp.tag_array_axes(knl, "acc_k", ",".join("vec" if n == 4 else next(axes) for n in shape))
        return lp.prioritize_loops(lp.tag_inames(knl, tags), ["i_outer", "k", *tags])

    s = product(6, 16, 5).apply(vector_tile)
    assert "float4" in s.code()
    agrees(s, device, *products((6, 16, 5)))


def test_source_does_not_depend_on_the_hash_seed():
    script = """
import loopwright as lw
s = lw.kernels.get("dg-diff", elements=100, nodes_in=6, nodes_out=6).schedule()
tile = s.register_tile(i=2).split("k", 32, outer="g.0").split("k_inner", 8, outer="ilp", inner="vec")
shared = s.split("k", 8, outer="g.0", inner="l.0").split("j", 2, inner="l.1").prefetch("vec", "j_outer")
print(tile.pack("vec", "j,k_inner_outer,k_inner_inner").code(), shared.decouple().code())
print(tile.code("c"), shared.code("c"))
"""
    runs = [
        subprocess.run([sys.executable, "-c", script], env=os.environ | {"PYTHONHASHSEED": seed}, capture_output=True)
        for seed in "12"
    ]
    assert b"__kernel" in runs[0].stdout, runs[0].stderr
    assert len({run.stdout for run in runs}) == 1


@pytest.mark.parametrize(("rows", "vectors", "outer"), [(4, 3, "i_inner"), (2, 4, "column")])
def test_the_shorter_side_of_a_tile_is_the_one_held_in_registers(device, rows, vectors, outer):
    s = product().vectorize("j", width=4).split("j_outer", vectors, names="strip,column", inner="ilp")
    s = s.register_tile(i=rows)
    loops = re.findall(r"for \(lw_index (\w+)", s.code())
    assert loops[loops.index("k") + 1] == outer
    agrees(s, quickest(device), *products((9, 37, 5)))


def test_masked_vectors_get_a_loop_of_their_own(device):
    s = schedule("{[i,j]: 0<=i<m and 0<=j<=i}", "y[i] = sum(j, a[i,j])", {"a": "m,m", "y": "m"}).vectorize("j", width=4)
    assert s.code().count("++j_outer") == 2
    cases = [({"a": numbers(m, m)}, {"y": np.tril(numbers(m, m)).sum(1)}) for m in (1, 4, 11)]
    agrees(s, quickest(device), *cases)


@pytest.mark.parametrize("width", [1, 4])
def test_tiles_that_reach_past_32_bits_leave_their_idle_items_idle(width):
    """The emulator narrows its indices where it may, as a GPU does."""
    s = schedule("{[i]: 0<=i<n}", "out = sum(i, x[i])", {"x": "n", "out": ""}).chunks("i", 1, 128, length=1 << 26)
    x = numbers(37)
    agrees(s.vectorize("i_inner", width=width) if width > 1 else s, "cuda-cpu", ({"x": x}, {"out": x.sum()}))


def test_a_coarse_loop_on_the_axis_of_a_long_one_stays_inside_its_array():
    s = schedule(["{[i]: 0<=i<n}", "{[j]: 0<=j<m}"], "y[i] = y[i] + 1\nz[j] = 2", {"y": "n", "z": "m"})
    s = s.split("i", 1 << 26, outer="g.0").tag(j="g.0")
    agrees(s, "cuda-cpu", ({"y": np.zeros(5, "f4"), "m": 70}, {"y": np.ones(5), "z": np.full(70, 2)}))
