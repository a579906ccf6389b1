"""What `tune` makes of loopy's less common kinds of argument."""

import pickle

import islpy
import loopy as lp
import numpy as np
import portfolios
import pytest
from call_routes import BODY, KERNELS, OPTIONS
from numpy.testing import assert_array_equal

import loopwright as lw
from loopwright.backends.device import Device
from loopwright.search.checks.inputs import DRAWS, kept_assumptions, make_case, varied
from loopwright.search.task import make_task

X = np.arange(12, dtype=np.float32)
A = X.reshape(4, 3)


def kernel(*parts, **options):
    return lp.make_kernel(*parts, lang_version=(2018, 2), **options)


def named(name):
    return kernel(*KERNELS[name], seq_dependencies=True, **OPTIONS.get(name, {}))


def task_and_case(knl, sizes=None, inputs=None, reference=None):
    task = make_task(knl, sizes, inputs, reference, Device())
    return task, make_case(task.program, task.sizes, task.given, DRAWS[0], zeros=False)


def test_automatic_strides_come_from_the_inputs_or_leave_no_gaps():
    knl = kernel("{[i,j]: 0<=i<m and 0<=j<n}", "out[i,j] = 2*a[i,j]", default_order=lp.auto, default_offset=lp.auto)
    typed = lp.add_dtypes(knl, {"a": np.float32})
    for each, sizes, inputs, strides in [
        (knl, None, {"a": A.T.copy().T}, (1, 4)),
        (knl, None, {"a": A[::-1]}, (3, 1)),
        (lp.preprocess_kernel(typed), {"m": 4, "n": 3}, None, (3, 1)),
    ]:
        _, case = task_and_case(each, sizes, inputs)
        assert (case.layouts["a"].strides, case.layouts["out"].strides) == (strides, (3, 1))


def test_inputs_with_no_shape_keep_their_order_and_must_be_long_enough():
    inputs = {"a": np.asfortranarray(A), "b": A, "out": X, "inc": 1}
    assert_array_equal(task_and_case(named("open"), None, inputs)[1].values["a"], A.ravel("F"))
    with pytest.raises(lw.Error, match="needs 23 elements of 'out', which has 12"):
        task_and_case(named("open"), None, inputs | {"inc": 2})


def test_a_winner_takes_its_tuned_size_only_for_arrays_of_the_tuned_length(native, tmp_path):
    knl = kernel("{[i]: 0<=i<n}", "y[i] = 2*x[i]", [lp.GlobalArg("x,y", np.float32, shape=None), ...])
    where = {"sizes": {"n": 10}, "inputs": {"x": X, "y": X}, "device": native, "store": tmp_path / "store"}
    result = lw.tune(knl, lw.recipe(lambda s: s.split("i", 4, outer="g.0")), **where)
    lw.export(result, tmp_path / "tuned.py")
    exec((tmp_path / "tuned.py").read_text(), module := {"__name__": __name__})
    long = np.ones(20, np.float32)
    for call in (result.best, lw.lookup(knl, **where), pickle.loads(pickle.dumps(result.best)), module["run"]):
        assert_array_equal(call(x=X, y=0 * X)["y"], 2 * X * (X < 10))
        assert_array_equal(call(x=long, y=0 * long, n=20)["y"], 2 * long)
        for x in (X[:5], long):
            with pytest.raises(ValueError, match=r"where it was tuned on 12, so n=10 cannot be assumed\. Pass n="):
                call(x=x, y=0 * x)
        with pytest.raises(ValueError, match="needs 13 elements"):
            call(x=X, y=0 * X, n=13)


@pytest.mark.parametrize("assumed", ["a > 0", "a <= -300", "a > n and b > a", "2 <= a <= 3 and count >= 200"])
def test_generated_numbers_keep_the_assumptions(assumed):
    args = [lp.ValueArg("a,b", np.float32), lp.GlobalArg("count", np.int32, shape=()), ...]
    assumptions = islpy.BasicSet(f"[a, b, count, n] -> {{: {assumed}}}")
    knl = kernel("{[i]: 0<=i<n}", "y[i] = a*i + b + count", args, assumptions=assumptions)
    task, case = task_and_case(knl, {"n": 50})
    assert eval(assumed, case.sizes | case.values)
    assert not kept_assumptions(task.program, varied(case, np.negative, "f", ()))
    with pytest.raises(lw.Error, match=r"assumes .*, which fails at a=-7\.0|Pass inputs="):
        task_and_case(knl, {"n": 50}, {"a": -7.0})


def test_a_reference_gets_and_gives_a_sep_argument_whole():
    untyped = named("parts").default_entrypoint
    untyped = untyped.copy(args=[arg.copy(dtype=None) for arg in untyped.args])
    for reference in (lambda x: [x[1], x[0] + 1], lambda x_s0, x_s1: {"out_s0": x_s1, "out_s1": x_s0 + 1}):
        task, case = task_and_case(untyped, None, {"x": [X[:6], X[6:]]}, reference)
        assert_array_equal([*task.call_reference(case).values()], [X[6:], X[:6] + 1])


def test_structs_are_generated_member_by_member():
    task, case = task_and_case(named("structs"), {"n": 50})
    bodies = case.values["bodies"]
    assert (bodies.dtype, case.values["unit"].dtype) == (BODY, BODY)
    assert np.all(abs(bodies["mass"]) <= 1) and len({*bodies["mass"]}) == 50
    assert np.all(abs(bodies["kind"]) <= 100) and bodies["spare"].all()
    negated = varied(case, np.negative, "f", ()).values["bodies"]
    assert_array_equal([negated["mass"], negated["kind"]], [-bodies["mass"], bodies["kind"]])
    spelt = {"bodies": [(1, 0, 2.5)], "unit": (2, 0, 1.5)}
    assert task_and_case(task.schedule.kernel, None, spelt)[1].values["unit"]["mass"] == 1.5


def test_structs_and_parts_go_through_a_search_the_store_and_a_dispatcher(native, tmp_path):
    args = [lp.GlobalArg("bodies,out", BODY, shape="2,n", dim_tags="sep,c"), lp.ValueArg("unit", BODY), ...]
    knl = kernel("{[d,i]: 0<=d<2 and 0<=i<n}", "out[d,i].mass = bodies[1-d,i].mass * unit.kind", args)

    def reference(bodies, unit):
        out = np.zeros((2, len(bodies[0])), BODY)
        out["mass"] = [part["mass"] * unit["kind"] for part in bodies[::-1]]
        return out

    where = {"sizes": {"n": 50}, "device": native, "store": tmp_path / "store"}
    (trial,) = lw.tune(knl, lw.recipe(lambda s: s.split("i", 4, outer="g.0")), reference=reference, **where).trials
    assert trial.status == "ok"
    lw.Dispatcher([portfolios.in_order(native, trial.program)], []).save(tmp_path / "tuned.json")
    bodies = np.zeros((2, 6), BODY)
    bodies["mass"] = X.reshape(2, 6)
    for call in (lw.Dispatcher.load(tmp_path / "tuned.json"), lw.lookup(knl, **where)):
        out = call(bodies=list(bodies), unit=(3, 0, 0))["out"]
        assert_array_equal([part["mass"] for part in out], 3 * bodies["mass"][::-1])


def test_the_checks_see_into_parts_and_callees():
    args = [lp.GlobalArg("at", np.int32, shape="2,n", dim_tags="sep,c"), lp.GlobalArg("x", np.float32, shape=9), ...]
    with pytest.raises(lw.Error, match="'at_s1' decides addresses"):
        task_and_case(kernel("{[i]: 0<=i<n}", "y[i] = x[at[1,i]] + at[0,i]", args), {"n": 5})
    inner = lp.make_function("{[k]: 0<=k<3}", "y[k] = 2*x[k]", name="twice", lang_version=(2018, 2))
    outer = kernel("{[i]: 0<=i<n}", "out[i,:] = twice(a[i,:])", [lp.GlobalArg("a,out", shape="n,3"), ...])
    task, case = task_and_case(lp.merge([outer, inner]), None, {"a": A.astype(np.int16)})
    assert task.analysis.indices == {"n"}
    assert case.layouts["out"].dtype.kind == "i"
