"""Recipes derived for a GPU profile, checked without a GPU."""

import sys
from pathlib import Path

import numpy as np
import pytest

import loopwright as lw
from loopwright.backends.cuda import nvrtc
from loopwright.backends.limits import check_limits
from loopwright.backends.opencl.oclgrind import simulator
from loopwright.kernels.planning.derived import derive

sys.path.insert(0, str(Path(__file__).parents[3] / "benchmarks"))
from derived_kernels import CASES


def needs(tool):
    try:
        tool()
    except lw.Error as error:
        pytest.skip(str(error))


@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow
def test_the_first_candidate_is_right_compiles_and_is_clean(name):
    case = CASES[name]
    plain = lw.Schedule(case.kernel(name), case.sizes, "sm_90")
    recipe = derive(plain)[0]
    params = recipe.starts(plain)[0]
    assert not [note for note in recipe.notes(params) if "could not" in note]
    s = recipe.schedule(plain, **params)
    assert "threadIdx" in s.code("cuda")
    check_limits(s.program("cuda"), plain.device, case.sizes)

    inputs = case.inputs(case.small)
    expected = case.expected(inputs)
    arrays = {key: np.zeros(values.shape, s.dtype(key)) for key, values in expected.items()} | inputs
    found = s.compile("cuda-cpu")(**{key: values.copy() for key, values in arrays.items()}, **case.small)
    for key, values in expected.items():
        np.testing.assert_allclose(found[key], values, rtol=1e-4, atol=1e-4, err_msg=key)

    needs(nvrtc.version)
    assert nvrtc.build(s.program("cuda"), plain.device, case.sizes).cubin
    needs(simulator)
    assert not lw.check(s, sizes=case.small, inputs=inputs).faults
