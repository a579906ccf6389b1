"""The library's GPU recipes under NVRTC, and on the emulator or a GPU."""

import json
import re
from collections import Counter

import numpy as np
import pytest

import loopwright as lw
from loopwright.backends.cuda import nvrtc
from loopwright.backends.devices import resolve
from loopwright.cli import main
from loopwright.common.errors import Rejected

IMAGES = {"channels": 2, "height": 3, "width": 4, "batch": 5, "filter": 2}
PROBLEMS = {
    "axpy": {"n": 1003},
    "dot": {"n": 1003},
    "matrix-add": {"m": 13, "n": 68},
    "ger": {"m": 13, "n": 67, "dtype": "float64"},
    "gemv": {"m": 37, "n": 132},
    "gemm": {"m": 19, "n": 36, "k": 21, "layout": "nt"},
    "dg-diff": {"elements": 132, "nodes_in": 7, "nodes_out": 5},
    **{name: {"elements": 67, "order": 1} for name in ("dg-grad", "dg-div", "dg-lift")},
    **{f"cauchy{kind}": {"batch": 2, "n": 5, "length": 67} for kind in ("", "-sym", "-backward", "-sym-backward")},
    "depthwise-fprop": IMAGES | {"dtype": "float16"},
    "depthwise-bprop": IMAGES | {"stride": 2},
    "depthwise-update": IMAGES,
}


def sampled(problem, count):
    """Each recipe at `count` points of its space that it accepts."""
    plain = problem.schedule(resolve("sm_90"))
    for recipe in problem.recipes(plain.device):
        found = 0
        for params in recipe.space(plain).sample(20, seed=len(problem.name)):
            try:
                yield recipe.describe(params), recipe.schedule(plain, **params)
            except (Rejected, lw.IllegalStep):
                continue
            if (found := found + 1) == count:
                break
        assert found


def test_every_kernel_is_covered():
    assert set(PROBLEMS) == set(lw.kernels.catalog())


@pytest.mark.parametrize("name", PROBLEMS)
def test_sampled_configurations_compile_and_are_right(cuda, name):
    problem = lw.kernels.get(name, **PROBLEMS[name])
    inputs = problem.inputs()
    for label, s in sampled(problem, 1 if cuda.id == "cuda-cpu" else 3):
        for arch in ("sm_80", "sm_90") if cuda.id == "cuda-cpu" else ():
            assert all(used.registers for used in nvrtc.build(s.program(), resolve(arch), problem.sizes).resources)
        found = s.compile(cuda)(**inputs)
        for key, exact in problem.reference(**inputs).items():
            bound = (2 if found[key].dtype == np.float16 else 100) * np.finfo(found[key].dtype).eps * abs(exact).max()
            np.testing.assert_allclose(found[key], exact, rtol=0, atol=bound, err_msg=label)


def test_the_first_gemm_on_sm_90_does_not_spill_and_loads_128_bits(tmp_path, capsys):
    assert main(["dump", "gemm", "--target", "cuda", "--arch", "sm_90", "--out", str(tmp_path)]) == 0
    report = json.loads((tmp_path / "gemm.resources.json").read_text())
    assert {(used["spill_bytes"], used["stack_bytes"]) for used in report["resources"]} == {(0, 0)}
    assert np.prod(report["launches"][0]["block"]) == report["resources"][0]["threads"]
    assert "0 bytes spilled" in capsys.readouterr().err
    loads = Counter(re.findall(r"ld\.(?:global|shared)\S*", (tmp_path / "gemm.ptx").read_text()))
    assert {name for name in loads if ".global" in name} == {"ld.global.v4.f32"}
    assert loads["ld.shared.v4.f32"] > 10 * (loads["ld.shared.f32"] + loads["ld.shared.v2.f32"])
