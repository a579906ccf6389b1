import numpy as np
import pytest
from stepping import quickest

import loopwright as lw
from loopwright.backends.arguments import temporary_bytes
from loopwright.backends.device import Device

SMALL = {"batch": 2, "n": 3, "length": 5, "dtype": "complex128"}


def test_the_references_follow_the_definitions():
    plain, symmetric = lw.kernels.get("cauchy", **SMALL), lw.kernels.get("cauchy-sym", **SMALL)
    inputs = plain.inputs()
    v, z, w = inputs["v"][..., None], inputs["z"], inputs["w"][..., None]
    np.testing.assert_allclose(plain.reference(**inputs)["out"], (v / (z - w)).sum(1), rtol=1e-13)
    both = v / (z - w) + v.conj() / (z - w.conj())
    np.testing.assert_allclose(symmetric.reference(**inputs)["out"], both.sum(1), rtol=1e-13)


@pytest.mark.parametrize("name", ["cauchy", "cauchy-sym"])
def test_gradients_match_finite_differences(name, device):
    forward, backward = lw.kernels.get(name, **SMALL), lw.kernels.get(f"{name}-backward", **SMALL)
    inputs = backward.inputs()
    gradients = backward.schedule().compile(quickest(device))(**inputs)
    g = inputs.pop("g")

    def loss(key, change):
        return np.vdot(g, forward.reference(**inputs | {key: inputs[key] + change})["out"]).real

    for key in "vw":
        for index in np.ndindex(2, 3):
            step = np.zeros((2, 3))
            step[index] = 1e-6
            slope = sum(way * (loss(key, way * step) - loss(key, -way * step)) / 2e-6 for way in (1, 1j))
            assert gradients[f"d{key}"][index] == pytest.approx(slope, rel=1e-6)


def test_the_symmetric_form_keeps_its_accuracy_near_the_poles(device):
    problem = lw.kernels.get("cauchy-sym", batch=1, n=1, length=3)
    w = np.array([[-0.001 + 300j]], np.complex64)
    inputs = {"v": np.ones_like(w), "w": w, "z": np.array([300j, 0.001 - 300j, 1e15j], np.complex64)}
    out = problem.schedule().compile(quickest(device))(**inputs)["out"]
    np.testing.assert_allclose(out, problem.reference(**inputs)["out"], rtol=1e-6)


@pytest.mark.parametrize("kind", ["cpu", "gpu"])
@pytest.mark.parametrize("name", ["cauchy", "cauchy-backward"])
def test_no_temporary_holds_every_term(name, kind):
    problem, device = lw.kernels.get(name, length=163_840), Device(kind=kind)
    plain, recipe = problem.schedule(device), problem.recipes(device)[0]
    program = recipe.schedule(plain, **recipe.starts(plain)[0]).program()
    assert sum(temporary_bytes(program, problem.sizes).values()) < problem.bytes / 100
