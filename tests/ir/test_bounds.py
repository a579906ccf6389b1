"""Subscripts that leave their arrays are refused, when the code is generated or at the call."""

import numpy as np
import pytest
from stepping import agrees, numbers, quickest, schedule

import loopwright as lw

LOOP = "{[i]: 0<=i<n}"


@pytest.mark.parametrize(
    ("domain", "statements", "message"),
    [
        (LOOP, "y[i] = x[i + 1]", r"outside x: the index i \+ 1 is not within the length n at i=0, n=1"),
        (LOOP, "y[i - 1] = x[i]", "outside y"),
        ("{[i,j]: 1<=i,j<=4}", "<>t[i] = i\ny[0] = sum(j, t[j])", "outside t: .* length 4 at i=4"),
    ],
)
def test_a_subscript_that_no_size_makes_safe(domain, statements, message):
    with pytest.raises(lw.Error, match=message):
        schedule(
            domain, statements, {"x": "4" if "<=4" in domain else "n", "y": "1" if "<=4" in domain else "n"}
        ).code()


def test_sizes_that_would_overrun_are_refused_at_the_call(device):
    s, x = schedule(LOOP, "y[i] = x[i]", {"x": "m", "y": "n"}), numbers(5)
    staged = s.split("i", 4).prefetch("x", "i_inner")
    agrees(staged, quickest(device), ({"x": x, "n": 3}, {"y": x[:3]}))
    for refusing, sizes in [(staged, {"n": 7}), (s.fix(n=7), {})]:
        with pytest.raises(lw.Error, match="fails at m=5"):
            refusing.compile(quickest(device))(x=x, **sizes)


@pytest.mark.parametrize(
    "statement", ["y[i] = 1 if i > 0 and x[i - 1] > 1 else 0", "if i > 0\nif x[i - 1] > 1\ny[i] = 1\nend\nend"]
)
def test_a_test_guards_the_reads_of_later_tests(statement):
    s = schedule(LOOP, statement, {"x": "n", "y": "n"}).split("i", 4).pack("x", "i_inner")
    agrees(s, "cuda-cpu", ({"x": np.arange(5, dtype="f4")}, {"y": [0, 0, 0, 1, 1]}))


def test_what_a_condition_guards_is_not_done_ahead():
    shapes = {"x": "n", "y": "n", "z": ("n", "i4")}
    s = schedule("{[i,j]: 0<=i<n and 0<=j<2}", "y[i] = sum(j, x[z[i + 1] + j] if i + 1 < n else 0)", shapes)
    with pytest.raises(lw.IllegalStep, match="read only under a condition"):
        s.prefetch("x", "j")
    with pytest.raises(lw.IllegalStep, match="divide by zero"):
        schedule(LOOP, "y[i] = 10 // z[i] if z[i] != 0 else 0", shapes).precompute("10 // z[i]")
