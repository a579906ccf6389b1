"""Derived recipes are planned at real sizes, and run at small ones."""

import subprocess
import sys
from pathlib import Path

import loopy as lp
import numpy as np
import pytest
from hard_kernels import HARD, inputs_of, kernel, sizes_of
from stepping import quickest

import loopwright as lw
from loopwright.backends.call import Compiled
from loopwright.backends.device import Device
from loopwright.kernels.planning.derived import derive
from loopwright.kernels.planning.derived.attempt import Attempt

sys.path.insert(0, str(Path(__file__).parents[3] / "benchmarks"))
from derived_kernels import CASES

CPU = Device(compute_units=2)


def first(s, number=0):
    """A recipe's first candidate, in which no step may have been refused."""
    recipe = derive(s)[number]
    params = recipe.starts(s)[0]
    assert params in recipe.space(s)
    assert not [note for note in recipe.notes(params) if "could not" in note]
    return recipe.schedule(s, **params)


def steps(s):
    return [step.name for step in s.steps]


def agrees(s, device, inputs, expected, sizes):
    program = s.program(device.target)
    blank = {a.name: np.zeros(expected[a.name].shape, a.dtype) for a in program.arrays if a.name not in inputs}
    found = Compiled(program, quickest(device))(
        **{name: values.copy() for name, values in inputs.items()}, **blank, **sizes
    )
    for name, values in expected.items():
        np.testing.assert_allclose(found[name], values, rtol=1e-4, atol=1e-4, err_msg=name)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.devices("native", "opencl")
def test_plain_kernels_get_groups_and_stay_right_on_a_cpu(name, device):
    case = CASES[name]
    s = first(lw.Schedule(case.kernel(name), case.sizes, CPU))
    assert "get_group_id" in s.code()
    assert name in ("histogram", "prefix_sum", "csr_matvec") or "float8" in s.code()
    inputs = case.inputs(case.small)
    agrees(s, device, inputs, case.expected(inputs), case.small)


@pytest.mark.parametrize("name", HARD)
@pytest.mark.devices("native", "opencl")
def test_hard_kernels_stay_right(name, device):
    knl, reference = HARD[name]
    inputs = inputs_of(knl, reference)
    expected = reference(**{key: values.copy() for key, values in inputs.items()})
    s = first(lw.Schedule(knl, sizes_of(knl, 1501, 2003 if len(sizes_of(knl)) > 1 else 40_003), CPU))
    agrees(s, device, inputs, expected, sizes_of(knl))


def planned(name, device=CPU):
    knl, _ = HARD[name]
    return lw.Schedule(knl, sizes_of(knl, 1501, 2003), device)


@pytest.mark.parametrize(
    ("name", "needed"),
    [
        ("atax in one loop", {"fission", "as_reduction", "new_launch"}),
        ("imperfect product", {"fission", "accumulate", "pack"}),
        ("min-plus in Fortran order", {"partial_sums", "pack"}),
        ("weighted bins", {"private_copies"}),
    ],
)
def test_the_form_is_changed_where_that_frees_loops(name, needed):
    assert needed <= set(steps(first(planned(name))))


@pytest.mark.parametrize("layout", ["nn", "tt"])
@pytest.mark.devices("native", "opencl")
def test_a_large_product_has_vectors_along_its_result(layout, device):
    problem, small = (lw.kernels.get("gemm", m=m, n=n, k=k, layout=layout) for m, n, k in [(1001,) * 3, (19, 37, 21)])
    s = first(lw.Schedule(problem.kernel, problem.sizes, CPU))
    assert {"j_lane", "i_stack"} <= s.kernel.default_entrypoint.all_inames()
    agrees(s, device, small.inputs(), small.reference(**small.inputs()), {})


def test_lanes_follow_strides_and_not_names():
    def lanes(order):
        knl = kernel("{[j,i]: 0<=j<m and 0<=i<n}", "y[j,i] = 2*x[j,i]", {"x": "m,n", "y": "m,n"}, order=order)
        return derive(lw.Schedule(knl, {"m": 1001, "n": 1001}, CPU))[0].name

    assert (lanes("C"), lanes("F")) == ("lanes_i", "lanes_j")


def test_a_reduction_is_split_only_where_results_are_too_few():
    knl = kernel("{[i,j]: 0<=i<m and 0<=j<n}", "y[i] = sum(j, a[i,j])", {"a": "m,n", "y": "m"})
    for device in (CPU, "sm_90"):
        assert "reduce_across_groups" in steps(first(lw.Schedule(knl, {"m": 2, "n": 4_000_001}, device)))
        assert "reduce_across_groups" not in steps(first(lw.Schedule(knl, {"m": 40_001, "n": 201}, device)))


def test_a_sequential_loop_is_explained():
    scan = lw.Schedule(kernel("{[i]: 1<=i<n}", "a[i] = a[i-1] / 2 + a[i]", {"a": "n"}), {"n": 100_003}, CPU)
    (recipe,) = derive(scan)
    assert recipe.schedule(scan).steps == ()
    assert "loop i stays sequential" in recipe.notes()[0]
    assert "writes a[1] at i=1, and reads it at i=2" in recipe.notes()[0]
    assert 'assume_independent("y")' in derive(planned("scatter"))[0].notes()[0]


def test_a_promise_of_independence_is_used():
    knl, _ = HARD["scatter"]
    s = lw.Schedule(knl, {"n": 1_000_003}, CPU).assume_independent("y")
    assert "get_group_id" in first(s).code()


def test_the_plain_mapping_is_always_there():
    s = planned("triangular product")
    assert derive(s)[-1].schedule(s).to_python().count('s.split("i", 64, outer="g.0", inner="l.0")') == 1


def test_a_refused_step_is_left_out_with_its_reason():
    attempt = Attempt(planned("Gauss-Seidel"))
    assert attempt.shared_out("i", "i", 4, 0) == (0, "i")
    assert attempt.s.steps == ()
    assert "could not share loop i_group among groups" in attempt.refusals[0]
    assert "race in different work-groups" in attempt.refusals[0]


def test_a_step_that_loopy_refuses_is_left_out():
    attempt = Attempt(planned("triangular product"))
    assert not attempt.tried("split", lambda s: lw.Schedule(lp.split_iname(s.kernel, "absent", 4)))
    assert "absent" in attempt.refusals[0]


@pytest.mark.parametrize("place", ["forms.prepared", "recipes.Structure", "attempt.on_groups"])
def test_a_bug_is_not_taken_for_a_refusal(place, monkeypatch):
    monkeypatch.setattr(f"loopwright.kernels.planning.derived.{place}", lambda *args: {}["planted"])
    with pytest.raises(KeyError, match="planted"):
        first(planned("triangular product"))


@pytest.mark.parametrize("name", ["softmax", "covariance", "transpose"])
@pytest.mark.devices("native", "opencl")
def test_points_drawn_from_a_space_are_right(name, device):
    case = CASES[name]
    s, inputs = lw.Schedule(case.kernel(name), case.sizes, CPU), case.inputs(case.small)
    recipe = derive(s)[0]
    (params,) = recipe.space(s).sample(1, seed=1)
    agrees(recipe.schedule(s, **params), device, inputs, case.expected(inputs), case.small)


def test_tune_needs_no_recipe_and_its_python_gives_the_same_source(device, tmp_path):
    knl, reference = HARD["sums down columns"]
    result = lw.tune(knl, sizes={"m": 301, "n": 403}, budget=1, device=device, store=False)
    (trial,) = result.trials
    assert (trial.status, trial.recipe) == ("ok", "lanes_j")
    assert "loop i stays sequential" in result.notes[0]
    inputs = inputs_of(knl, reference)
    np.testing.assert_allclose(trial(a=inputs["a"].copy())["a"], inputs["a"].cumsum(0), atol=1e-5)

    case = CASES["atax"]
    s = first(lw.Schedule(case.kernel("atax"), case.sizes, CPU))
    script = tmp_path / "again.py"
    script.write_text(
        s.to_python() + "from derived_kernels import CASES\nprint(tuned.schedule(CASES['atax'].kernel('atax')).code())"
    )
    run = f"import runpy, sys; sys.path[:] = {sys.path!r}; runpy.run_path({str(script)!r})"
    assert subprocess.check_output([sys.executable, "-c", run], text=True) == s.code() + "\n"
