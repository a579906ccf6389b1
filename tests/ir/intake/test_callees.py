"""Calls of one kernel from another."""

import loopy as lp
import numpy as np
import pytest
from stepping import agrees, numbers

import loopwright as lw

pytestmark = pytest.mark.filterwarnings("ignore::loopy.diagnostic.LoopyWarning")


def function(name, domains, statements, *args):
    return lp.make_function(domains, statements, [*args] or ..., name=name, lang_version=(2018, 2))


def program(domains, statements, shapes, *callees, scalars=(), **options):
    args = [*(lp.GlobalArg(name, np.float32, shape=shape) for name, shape in shapes.items()), *scalars, ...]
    return lw.Schedule(
        lp.merge([lp.make_kernel(domains, statements, args, lang_version=(2018, 2), **options), *callees])
    )


TWICE = function("twice", "{[k]: 0<=k<4}", "y[k] = 2*x[k]", lp.GlobalArg("x,y", shape=4))


def test_slices_start_where_they_say_and_keep_their_steps(device):
    domains = ["{[r]: 0<=r<n}", "{[i]: 5<=i<9}", "{[j]: 1<=j<5}"]
    statements = ["[j]: out[r, 2*j - 1] = twice([i]: a[i, r])", "back[r, :] = twice(a[8:0:-2, r])"]
    s = program(domains, statements, {"a": "9,n", "out": "n,8", "back": "n,4"}, TWICE)
    a, out = numbers(9, 6), np.zeros((6, 8), "f4")
    expected = out.copy()
    expected[:, 1::2] = 2 * a[5:].T
    for each in (s, s.vectorize("twic_k", width=4).split("r", 2, outer="g.0")):
        agrees(each, device, ({"a": a, "out": out}, {"out": expected, "back": 2 * a[8:0:-2].T}))


def test_scalars_are_passed_by_position_and_worked_out_once(device):
    args = lp.ValueArg("n,m", np.int32), lp.ValueArg("by"), lp.GlobalArg("y", shape=6, is_input=True, is_output=True)
    scale = function("scale", "{[k]: m<=k<n and 0<=k<6}", "y[k] = by*y[k]", *args)
    statements = "a[r, :] = scale(m, n + r, a[r, 2], a[r, :])"
    s = program("{[r]: 0<=r<2}", statements, {"a": "2,6"}, scale, scalars=[lp.ValueArg("n,m", np.int32)])
    a = np.arange(12, dtype="f4").reshape(2, 6)
    agrees(s, device, ({"a": a, "n": 1, "m": 5}, {"a": [[0, 2, 4, 6, 8, 5], [6, 7, 64, 72, 80, 11]]}))


def test_a_length_may_come_from_data(device):
    args = lp.ValueArg("count", np.int32), lp.GlobalArg("x", shape=4), lp.GlobalArg("total", shape=())
    head = function("head", "{[k]: 0<=k<count and k<4}", "total = sum(k, x[k])", *args)
    counts = lp.GlobalArg("counts", np.int32, shape=3)
    s = program("{[r]: 0<=r<3}", "out[r] = head(counts[r], a[r, :])", {"a": "3,4", "out": "3"}, head, scalars=[counts])
    a = numbers(3, 4)
    agrees(s, device, ({"a": a, "counts": np.array([2, 0, 9], "i4")}, {"out": [a[0, :2].sum(), 0, a[2].sum()]}))


def test_several_results_and_a_call_within_a_call(device):
    args = lp.GlobalArg("x", shape=4), lp.GlobalArg("doubled", shape=4, is_input=False), lp.GlobalArg("top", shape=())
    both = function("both", "{[k]: 0<=k<4}", ["doubled[:] = twice(x[:])", "top = max(k, doubled[k])"], *args)
    statements = ["if r != 1", "out[r, :], most[r] = both(a[r, :])", "end"]
    s = program("{[r]: 0<=r<3}", "\n".join(statements), {"a": "3,4", "out": "3,4", "most": "3"}, both, TWICE)
    a, taken = numbers(3, 4), np.array([1, 0, 1])
    zeros = {"out": np.zeros((3, 4), "f4"), "most": np.zeros(3, "f4")}
    agrees(s, device, ({"a": a, **zeros}, {"out": 2 * a * taken[:, None], "most": 2 * a.max(1) * taken}))


def test_types_pass_in_both_directions():
    narrow = function(
        "narrow", "{[k]: 0<=k<4}", "y[k] = x[k]", lp.GlobalArg("x", shape=4), lp.GlobalArg("y", "i2", shape=4)
    )
    args = [lp.GlobalArg("a,b,c", shape=4)]
    caller = lp.make_kernel("{:}", ["b[:] = narrow(a[:])", "c[:] = twice(a[:])"], args, lang_version=(2018, 2))
    s = lw.Schedule(lp.merge([caller, narrow, TWICE])).with_dtypes({"a": np.float64})
    assert (s.dtype("b"), s.dtype("c")) == (np.int16, np.float64)


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("b[0, :] = twice(a[:, :])", "twice takes 1 axes for x"),
        ("b[0, :] = twice(a[0, :], a[1, :])", r"twice takes 1 argument\(s\) and gives 1 result"),
    ],
)
def test_a_call_that_does_not_fit_is_named(statement, message):
    with pytest.raises(lw.Error, match=message):
        program("{:}", statement, {"a": "4,4", "b": "4,4"}, TWICE).code()
