"""What `mma` refuses, how it stages, and what it is on a device with no tensor cores."""

from collections import Counter
from dataclasses import replace

import loopy as lp
import numpy as np
import pytest
from stepping import numbers, quickest, schedule

import loopwright as lw
from loopwright.backends.profiles import PROFILES
from loopwright.kernels.planning.derived import derive
from loopwright.kernels.problem import recipes_for
from loopwright.search.checks.own_tolerance import Tf32

SHAPES = {"a": "m, k", "b": "k, n", "c": "m, n"}
SIZES = {"m": 512, "n": 512, "k": 512}


def product(value="sum(l, a[i,l] * b[l,j])", dtype=np.float64, shapes=SHAPES, bounds="", **options):
    loops = ["{[i, j]: 0 <= i < m and 0 <= j < n}", f"{{[l]: 0 <= l < k {bounds}}}"]
    return schedule(loops, f"c[i,j] = {value}", shapes, dtype, **options)


@pytest.mark.devices("native", "opencl")
def test_it_is_ordinary_arithmetic_elsewhere(device):
    s = product(dtype=np.float32).split("i", 16, outer="g.0").split("j", 16).split("l", 4)
    s = s.mma("i_inner", "j_inner", "l_inner", warps=(1, 2), tf32=True).prefetch("a", "l_inner").pipeline("l_outer", 3)
    a, b = numbers(17, 9) + 2.0**-14, numbers(9, 19)
    np.testing.assert_array_equal(s.compile(quickest(device))(a=a, b=b)["c"], a @ b)
    assert lw.Schedule.from_json(product(dtype=np.float32), s.to_json()).code("cuda") == s.code("cuda")


@pytest.mark.parametrize(
    ("kernel", "options", "cause"),
    [
        ({"dtype": np.float32}, {}, "would round to TF32. Allow that with tf32=True"),
        ({"dtype": np.int32}, {}, "is in int32, and tensor cores add up float32 and float64"),
        ({"dtype": np.complex128}, {}, "is in complex128"),
        ({"value": "max(l, a[i,l] * b[l,j])"}, {}, "has to be the loop of one sum"),
        ({"value": "sum(l, (a[i,l] - b[l,j])**2)"}, {}, "changes along both the rows and the columns"),
        ({"value": "sum(l, a[i,l] / b[l,j])"}, {}, "only divides"),
        ({"value": "sum(l, a[i,l] * b[l,j]) if a[i,0] > 0 else 0"}, {}, "data decides where the sum over l_inner runs"),
        ({"bounds": "and l < i + j"}, {}, "bounds of the sum over l_inner depend on both"),
        ({"options": lp.Options(allow_fp_reordering=False)}, {}, "allow_fp_reordering is off"),
        ({}, {"depth": 32}, "are 4, 8, 16, not 32"),
        ({}, {"warps": 4}, "warps is a pair"),
        ({}, {"warps": (8, 8)}, "at most 32 warps, not 64"),
        ({}, {"tf32": "yes"}, "tf32 is True or False"),
    ],
)
def test_refusals(kernel, options, cause):
    with pytest.raises(lw.Error, match=cause):
        product(**kernel).mma("i", "j", "l", **options)


def test_the_loops_have_their_parts():
    with pytest.raises(lw.Error, match="j is not the loop of a reduction"):
        product().mma("i", "l", "j")
    with pytest.raises(lw.Error, match="loop i is tagged already"):
        product().tag(i="g.0").mma("i", "j", "l")
    with pytest.raises(lw.Error, match="must keep the tags that mma gave them"):
        product().mma("i", "j", "l").tag(j_pair="ilp").code("cuda")


def test_an_architecture_without_the_instruction_is_refused():
    turing = replace(PROFILES["sm_80"], arch="sm_75")
    with pytest.raises(lw.IllegalStep, match="sm_75 has no tensor-core instruction for f64, which takes sm_80"):
        lw.Schedule(product().kernel, device=turing).mma("i", "j", "l")
    offered = {dtype: lw.kernels.get("gemm", dtype=dtype).recipes(turing)[0].name for dtype in ("float64", "float16")}
    assert offered == {"float64": "staged", "float16": "tensor"}


def test_recipes_offer_tf32_only_if_it_is_allowed():
    gemm, h100, kernel = lw.kernels.get("gemm"), PROFILES["sm_90"], product(dtype=np.float32).kernel
    assert [recipe.name for recipe in gemm.recipes(h100)] == ["staged"]
    assert [recipe.name for recipe in recipes_for(gemm, Tf32().granted(gemm.schedule(h100)))] == ["tensor", "staged"]
    assert gemm.tensor_recipes[0].space(gemm.schedule(h100)).axes["tf32"] == (False,)
    plain = lw.Schedule(kernel, SIZES, h100)
    assert [derive(each)[0].name for each in (plain, Tf32().granted(plain))] == ["items_j", "tensor_l"]


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.float16])
def test_staged_blocks_have_no_bank_conflicts(dtype):
    """32 banks of 4 bytes serve 128 bytes at once. The sum runs along the rows of a, and across those of b."""
    s = product(dtype=dtype).mma("i", "j", "l", tf32=True).prefetch("a", "l_inner").prefetch("b", "l_inner")
    size = np.dtype(dtype).itemsize
    for name in ("a_fetch", "b_fetch"):
        row = s.kernel.default_entrypoint.temporary_variables[name].shape[1] * size
        lanes = [divmod(lane, 4)[:: 1 if name == "a_fetch" else -1] for lane in range(128 // size)]
        reads = [(r * row, 16) for r in range(8)] if size == 2 else [(r * row + c * size, size) for r, c in lanes]
        banks = Counter((start + byte) // 4 % 32 for start, length in reads for byte in range(0, length, 4))
        assert (len(banks), row % 16) == (32, 0)
