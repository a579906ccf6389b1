"""as_reduction, private_copies, new_launch and from_zero."""

import numpy as np
import pytest
from stepping import agrees, numbers, schedule

import loopwright as lw

pytestmark = pytest.mark.devices("native", "opencl")

LINE = "{[i]: 0<=i<n}"


def test_updates_become_reductions_that_keep_the_old_values_and_the_wider_type(device):
    s = schedule(
        LINE,
        """
        <> twice = 2*x[i]
        total[0] = total[0] + twice {inames=i}
        count[0] = count[0] + small[i]
        if x[i] > 0
            least[0] = fmin(least[0], x[i])
        end
        """,
        {"x": "n", "small": ("n", np.int8), "total": "1", "count": ("1", np.int32), "least": "1"},
    )
    s = s.as_reduction("i").vectorize("i", width=4)
    x, nine = numbers(41), np.full(1, 9, np.float32)
    inputs = {"x": x, "small": np.full(41, 100, np.int8), "total": nine, "count": np.ones(1, np.int32), "least": nine}
    agrees(s, device, (inputs, {"total": 9 + 2 * x.sum(), "count": 4101, "least": x[x > 0].min()}))


@pytest.mark.parametrize(
    ("statements", "message"),
    [
        ("y[i] = x[i]", "has no update"),
        ("y[i] = y[i] + x[i]", "depends on i"),
        ("y[0] = y[0] + x[i] {id=add} \n x[i] = y[0] {dep=add}", "is no update"),
        ("k[0] = k[0] + x[i]", "rounded to int32"),
    ],
)
def test_other_loops_are_no_reductions(statements, message):
    with pytest.raises(lw.IllegalStep, match=message):
        schedule(LINE, statements, {"x": "n", "y": "n", "k": ("n", np.int32)}).as_reduction("i")


def binned(statement):
    s = schedule(LINE, statement, {"at": ("n", np.int32), "x": "n", "h": "m"})
    return s.split("i", 4).split("i_outer", 3, names="turn,copy")


def test_copies_let_groups_scatter_updates(device):
    s = binned("h[at[i]] = fmax(h[at[i]], x[i])")
    with pytest.raises(lw.IllegalStep, match="race"):
        s.tag(copy="g.0")
    at, x, h = np.arange(29, dtype=np.int32) % 5, numbers(29) - 9, np.full(6, -6, np.float32)
    expected = h.copy()
    np.maximum.at(expected, at, x)
    agrees(s.private_copies("h", "copy").tag(copy="g.0"), device, ({"at": at, "x": x, "h": h}, {"h": expected}))


def test_only_updates_can_go_to_copies():
    with pytest.raises(lw.IllegalStep, match="does more with h"):
        binned("h[at[i]] = 2*h[at[i]] + x[i]").private_copies("h", "copy")


def test_a_temporary_outlives_its_launch(device):
    s = schedule(
        "{[i,j]: 0<=i,j<n}", "<> total = sum(i, x[i]) {id=add} \n y[j] = total + x[j] {id=use}", {"x": "n", "y": "n"}
    )
    with pytest.raises(lw.Error, match="add is the first statement"):
        s.new_launch("add")
    s = s.new_launch("use").split("j", 4, outer="g.0", inner="l.0")
    agrees(s, device, ({"x": numbers(9)}, {"y": numbers(9) + numbers(9).sum()}))


def test_a_loop_counted_from_zero_keeps_its_iterations(device):
    s = schedule([LINE, "{[j]: i<=j<n}"], "y[i] = sum(j, j * x[j])", {"x": "n", "y": "n"})
    s = s.from_zero("j").vectorize("j_offset", width=4)
    agrees(s, device, ({"x": numbers(9)}, {"y": (np.arange(9) * numbers(9))[::-1].cumsum()[::-1]}))
    with pytest.raises(lw.IllegalStep, match="bounds another loop"):
        s.from_zero("i")
