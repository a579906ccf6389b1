"""The step `mma` and the recipes that use it: under NVRTC, and on the emulator or a GPU."""

import io
from dataclasses import replace

import numpy as np
import pytest
import random_sequences
from ml_dtypes import bfloat16
from random_sequences import Runner, difference
from stepping import numbers, schedule

import loopwright as lw
from loopwright.backends.cuda import nvrtc
from loopwright.backends.devices import resolve
from loopwright.backends.limits import check_limits
from loopwright.backends.profiles import EMULATOR
from loopwright.codegen.lower import fragments
from loopwright.codegen.printers import cuda_warps
from loopwright.kernels.planning.derived import derive

LOOPS = "{[i, j, l]: 0 <= i < m and 0 <= j < n and 0 <= l < k}"
SHAPES = {"a": "m, k", "b": "k, n", "c": "m, n"}


def small_product(dtype, term="a[i,l] * b[l,j]", shapes=SHAPES, **options):
    """One warp, with three slabs of its operands in local memory."""
    s = schedule(LOOPS, f"c[i,j] = sum(l, {term})", shapes, dtype).split("i", 16).split("j", 16).split("l", 16)
    s = s.mma("i_inner", "j_inner", "l_inner", **options)
    return s.prefetch("a", "l_inner").prefetch("b", "l_inner").pipeline("l_outer", 3)


def multiplies(s, device, dtype):
    a, b = numbers(33, 56, dtype=dtype), numbers(56, 24, dtype=dtype)
    return np.array_equal(s.compile(device)(a=a, b=b)["c"], (a.astype("f8") @ b.astype("f8")).astype(dtype))


def first_plan(plain, recipe):
    s = recipe.schedule(plain, **recipe.starts(plain)[0])
    for arch in map(resolve, ("sm_90", "sm_80")):
        check_limits(s.program(), arch, plain.sizes)
        built = nvrtc.build(s.program(), arch, plain.sizes)
        assert "mma.sync" in built.ptx
        assert {(used.spill_bytes, used.stack_bytes) for used in built.resources} == {(0, 0)}
    return s, built.ptx


@pytest.mark.parametrize(("dtype", "layout"), [("float64", "nt"), ("float16", "nn")])
def test_the_first_gemm_is_on_tensor_cores(cuda, dtype, layout):
    problem, device = lw.kernels.get("gemm", m=4096, n=4096, k=4096, dtype=dtype, layout=layout), resolve("sm_90")
    s, ptx = first_plan(problem.schedule(device), problem.recipes(device)[0])
    assert "cp.async.cg" in ptx
    assert ("ldmatrix" in ptx) == (dtype == "float16")
    a, b = numbers(67, 37, dtype=dtype), numbers(37, 19, dtype=dtype)
    np.testing.assert_array_equal(s.compile(cuda)(a=a, b=b.T.copy() if layout == "nt" else b)["c"], a @ b)


def test_the_first_plan_for_a_batched_product_is_on_tensor_cores(cuda):
    loops = "{[e, i, j, l]: 0 <= e < count and 0 <= i < m and 0 <= j < n and 0 <= l < k}"
    shapes = {"a": "count, k, m", "w": "k", "b": "count, k, n", "c": "count, m, n"}
    kernel = schedule(loops, "c[e,i,j] = 1 + 2*sum(l, a[e,l,i] * w[l] * b[e,l,j])", shapes, np.float64).kernel
    plain = lw.Schedule(kernel, {"count": 512, "m": 64, "n": 64, "k": 64}, "sm_90")
    tensor, other, *_ = derive(plain)
    assert "mma" not in repr(other.schedule(plain, **other.starts(plain)[0]))
    a, w, b = (numbers(*shape, dtype=np.float64) for shape in ((2, 21, 35), (21,), (2, 21, 13)))
    found = first_plan(plain, tensor)[0].compile(cuda)(a=a, w=w, b=b)["c"]
    np.testing.assert_array_equal(found, 1 + 2 * np.einsum("eli,l,elj->eij", a, w, b))


@pytest.mark.parametrize("name", ["dg-grad", "dg-div"])
def test_dg_operators(cuda, name):
    problem = lw.kernels.get(name, elements=19, order=2, dtype="float64")
    plain, inputs = problem.schedule(resolve("sm_90")), problem.inputs()
    recipe = problem.recipes(plain.device)[0]
    s = recipe.schedule(plain, **recipe.starts(plain)[0])
    assert "mma.sync" in s.code("cuda")
    np.testing.assert_allclose(s.compile(cuda)(**inputs)["result"], problem.reference(**inputs)["result"], atol=1e-13)


def test_a_band_spreads_no_infinity_and_loses_no_weight(cuda):
    problem = lw.kernels.get("depthwise-fprop", channels=3, height=2, width=11, batch=9, dtype="float16")
    plain, inputs = problem.schedule(resolve("sm_90")), problem.inputs()
    s = problem.recipes(plain.device)[0].schedule(plain, images=16, columns=8, rows=1, warps=1, tf32=False)
    assert "f32.f16.f16.f32" in s.code("cuda")
    inputs["image"][0, 0, 5, 3] = np.inf
    for channel, scale in ((1, 2.0**-27), (2, 2.0**17)):  # Weights that no half holds, and results that halves do.
        inputs["weights"][channel] *= scale
        inputs["image"][channel] *= np.float16(2.0**13 if scale < 1 else 2.0**-12)
    found, exact = s.compile(cuda)(**inputs)["out"], problem.reference(**inputs)["out"]
    np.testing.assert_allclose(found, exact, rtol=2.0**-10, atol=2.0**-21)
    assert np.isinf(found).sum() == 6


def test_a_factor_on_halves_keeps_single_precision(cuda):
    shapes = SHAPES | {"w": ("k", np.float32), "c": ("m, n", np.float32)}
    s = small_product(np.dtype(bfloat16), "a[i,l] * w[l] * b[l,j]", shapes)
    assert "tf32" not in s.code("cuda")
    a, b, w = (
        numbers(9, 21, dtype=np.dtype(bfloat16)),
        numbers(21, 9, dtype=np.dtype(bfloat16)),
        np.linspace(1, 2, 21, dtype=np.float32),
    )
    np.testing.assert_allclose(s.compile(cuda)(a=a, b=b, w=w)["c"], a.astype("f8") * w @ b.astype("f8"), atol=1e-4)


def test_tf32_rounds_the_operands(cuda):
    a, b = np.full((3, 1), 1 + 2.0**-11 + 2.0**-20, np.float32), numbers(1, 5)
    found = small_product(np.float32, tf32=True).compile(cuda)(a=a, b=b)["c"]
    np.testing.assert_array_equal(found, np.full((3, 1), 1 + 2.0**-10) @ b)


@pytest.mark.slow
@pytest.mark.parametrize(("arch", "dtype"), [("sm_80", np.float64), ("sm_75", np.float16)])
def test_older_architectures_make_a_shape_of_smaller_ones(arch, dtype):
    assert multiplies(small_product(dtype), replace(EMULATOR, arch=arch), dtype)


@pytest.mark.slow
def test_the_compiler_names_the_instruction_that_an_architecture_lacks():
    with pytest.raises(lw.Error, match="no tensor-core instruction for f64, which takes sm_80"):
        nvrtc.build(small_product(np.float64).program("cuda"), replace(resolve("sm_80"), arch="sm_75"), None)


@pytest.mark.slow
def test_two_registers_that_change_places_are_caught(monkeypatch):
    def swapped(dtype, depth, right=cuda_warps.mma):
        name, text = right(dtype, depth)
        return name, text.replace("double a1, double a2", "double a2, double a1")

    monkeypatch.setattr(cuda_warps, "mma", swapped)
    assert not multiplies(small_product(np.float64), "cuda-cpu", np.float64)


@pytest.mark.slow
def test_a_wrong_layout_of_terms_is_caught(monkeypatch):
    """`a` then comes by the formula, which has the layout of doubles, and `b` by ldmatrix."""
    right = fragments.term_held
    monkeypatch.setattr(fragments, "term_held", lambda _, lane, r, e: right(np.dtype("f8"), lane, 2 * r + e, 0))
    s = schedule(LOOPS, "c[i,j] = sum(l, a[i,l] * b[l,j])", SHAPES, np.float16).mma("i", "j", "l")
    assert not multiplies(s.prefetch("b", "l_inner"), "cuda-cpu", np.float16)


@pytest.mark.filterwarnings("ignore::loopy.diagnostic.LoopyWarning", "ignore::loopwright.IdleStepWarning")
@pytest.mark.parametrize(
    ("cuda", "first", "count"),
    [("cuda-cpu", 20, 3), *(pytest.param("cuda:0", first, 10, marks=pytest.mark.gpu) for first in (20, 30, 40))],
    indirect=["cuda"],
)
def test_random_products(cuda, first, count, monkeypatch):
    if cuda.id != EMULATOR.id:  # NVIDIA leaves the sign of a zero open.
        monkeypatch.setattr(random_sequences, "difference", lambda *args, **_: difference(*args, with_signs=False))
    runner = Runner(cuda, io.StringIO(), kernels="products")
    for seed in range(first, first + count):
        runner.run(seed, first="mma")
    assert runner.tally["applied steps"]["mma"] >= 2
