import dataclasses
import functools
import pickle

import numpy as np
import pytest
from checking import kernel, vector

import loopwright as lw
from loopwright.backends.device import Device
from loopwright.search.checks.oracle import Oracle
from loopwright.search.checks.own_tolerance import as_tolerance
from loopwright.search.task import make_task

PLAIN, NEAR, OFF = (vector(f"out[i] = {factor}*x[i]") for factor in (3, 3.0003, 3.03))


@pytest.mark.parametrize(
    "tolerance",
    [
        (1e-3, 0),
        functools.partial(np.allclose, rtol=1e-3),
        lambda got, expected, name: name == "out" and abs(got - expected) <= 1e-3 * abs(expected),
    ],
)
def test_a_looser_tolerance_admits_what_lies_within_it_and_no_more(checker, tolerance):
    verdict = checker(PLAIN, {"n": 300}, tolerance=tolerance)
    assert verdict(NEAR) == verdict(NEAR, takes_the_lead=True) == "ok"
    assert "out" in verdict(OFF)
    assert "never written" in verdict(vector("out[i] = 3*x[i]", domain="{[i]: 1<=i<n}"))


def test_the_figures_have_several_spellings():
    assert as_tolerance(1e-3) == as_tolerance([1e-3, 0]) == as_tolerance({"rtol": 1e-3}) != as_tolerance({"atol": 1e-3})


@pytest.mark.parametrize("tolerance", [(0, 0.01), lambda got, want: abs(got - want).max() < 0.01])
def test_a_tolerance_that_admits_a_narrower_type_does_so_on_large_inputs_too_but_hides_no_branch(checker, tolerance):
    def capped(dtype, cap):
        return vector(f"<{dtype}> t = 3*x[i]\nout[i] = fmin(t, {cap}) - x[i]", np.float64)

    verdict = checker(capped("float64", 50), {"n": 300}, tolerance=tolerance)
    assert verdict(capped("float16", 50)) == "ok"
    assert " on " in verdict(capped("float64", 60))


def test_an_absolute_tolerance_admits_an_offset(checker):
    shifted = vector("out[i] = 3*x[i] + 0.001f")
    assert checker(PLAIN, {"n": 300}, tolerance=(0, 0.002))(shifted) == "ok"
    assert "within 0.0005" in checker(PLAIN, {"n": 300}, tolerance=(0, 0.0005))(shifted)


@pytest.mark.parametrize("tolerance", [(0, 0), np.array_equal])
def test_a_tighter_tolerance_refuses_another_order_of_a_sum(checker, tolerance):
    def rows(index):
        return kernel("{[i,j]: 0<=i<n and 0<=j<400}", f"out[i] = sum(j, x[i,{index}])", x=("n", 400), out=("n",))

    verdict = checker(rows("j"), {"n": 50}, tolerance=tolerance)
    assert "out" in verdict(rows("399-j"))
    assert verdict(rows("j % 400")) == "ok"


def test_the_tolerance_also_stands_between_the_kernel_and_the_reference(checker):
    assert checker(PLAIN, {"n": 64}, reference=lambda x: 3.001 * x, tolerance=(1e-3, 0))(NEAR) == "ok"
    with pytest.raises(lw.Error, match="kernel itself misses the tolerance, rtol=0, atol=0: out"):
        checker(vector("out[i] = x[i]/3"), {"n": 64}, reference=lambda x: x * np.float32(1 / 3), tolerance=(0, 0))


def test_figures_leave_integers_exact_and_a_function_need_not(checker):
    plain, rounded = (vector(f"out[i] = (x[i]{more}) // 2", np.uint8) for more in ("", " + 1"))
    assert "wrong" in checker(plain, {"n": 64}, tolerance=(1, 1))(rounded)
    assert checker(plain, {"n": 64}, tolerance=lambda got, want: abs(got.astype(int) - want) <= 1)(rounded) == "ok"


@pytest.mark.parametrize(
    ("function", "message"),
    [(lambda got: True, "raised TypeError"), (lambda got, want: None, "not None"), (np.subtract, "not float32")],
)
def test_a_faulty_function_is_an_error_and_no_verdict(checker, function, message):
    with pytest.raises(lw.Error, match=f"tolerance function.*{message}"):
        checker(PLAIN, {"n": 300}, tolerance=function)


@pytest.mark.parametrize(
    "value", ["1e-3", (1, 2, 3), (-1, 0), (0, np.nan), (np.inf, 0), True, {"tol": 1}, {}, (1, None)]
)
def test_what_is_no_tolerance_is_refused(value):
    with pytest.raises(lw.Error, match="tolerance"):
        as_tolerance(value)


def test_each_tolerance_is_stored_apart():
    task, tolerances = make_task(PLAIN, {"n": 30}, None, None, Device()), [None, (1, 0), (0, 1), np.allclose, np.equal]
    tasks = [dataclasses.replace(task, tolerance=as_tolerance(each)) for each in tolerances]
    assert len({Oracle(each, None).identity() for each in tasks}) == len(tasks)


def test_a_function_is_known_by_what_it_does_and_not_by_where_it_stands():
    def digest(padding, limit):
        scope = {}
        source = f"def near(a): return a < LIMIT\nLIMIT = {limit}\ndef f(a, b): return near(abs(a - b))"
        exec(compile(padding + source, f"file{len(padding)}.py", "exec"), scope)
        return pickle.loads(pickle.dumps(as_tolerance(scope["f"]))).digest

    assert digest("", 0.1) == digest("other = 1\n\n", 0.1) != digest("", 0.2)
