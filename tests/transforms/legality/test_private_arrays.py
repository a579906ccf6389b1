"""Private arrays under bounds and conditions that come from data."""

import loopy as lp
import numpy as np
import pytest
from stepping import agrees, numbers

import loopwright as lw

COUNTS = np.array([2, 0, 4, 1, 3, 4, 0], np.int32)
X = numbers(7, 4)
FILLED = np.arange(4) < COUNTS[:, None]


def rows(body, *domains):
    args = [
        lp.GlobalArg("count", np.int32, "n"),
        lp.GlobalArg("x", np.float32, "n,4"),
        lp.GlobalArg("y", np.float32, "n"),
    ]
    args.append(lp.TemporaryVariable("t", np.float32, (4,), address_space=lp.AddressSpace.PRIVATE))
    text = f"for i\n<> stop = count[i] {{id=stop}}\n{body}\nend"
    return lw.Schedule(lp.make_kernel(["{[i]: 0<=i<n}", *domains], text, [*args, ...], lang_version=(2018, 2)))


def in_items(s):
    return s.split("i", 4, outer="g.0", inner="l.0")


def test_array_that_each_iteration_of_a_ragged_loop_fills(device):
    body = """
    <float32> total = 0 {id=start}
    for j
        t[c] = x[i,j] + c {id=fill}
        total = total + t[0]*t[3] {id=add, dep=start:fill}
    end
    y[i] = total {dep=add}
    """
    s = in_items(rows(body, "{[j]: 0<=j<stop}", "{[c]: 0<=c<4}"))
    agrees(s, device, ({"count": COUNTS, "x": X}, {"y": (X * (X + 3) * FILLED).sum(1)}))


def test_array_that_is_filled_and_read_up_to_the_same_bound(device):
    body = "t[j] = 2*x[i,j] {id=fill}\ny[i] = sum(k, t[k]) {dep=fill}"
    s = in_items(rows(body, "{[j,k]: 0<=j,k<stop}"))
    agrees(s, device, ({"count": COUNTS, "x": X}, {"y": (2 * X * FILLED).sum(1)}))


def test_array_that_is_filled_and_read_under_the_same_condition(device):
    body = "y[i] = 0 {id=none}\nif stop > 1\nt[c] = x[i,c] {id=fill}\ny[i] = t[1] + t[2] {dep=fill:none}\nend"
    s = in_items(rows(body, "{[c]: 0<=c<4}"))
    agrees(s, device, ({"count": COUNTS, "x": X}, {"y": (X[:, 1] + X[:, 2]) * (COUNTS > 1)}))


@pytest.mark.parametrize(
    ("body", "domain"),
    [
        ("t[j] = x[i,j] {id=fill}\ny[i] = t[0] {dep=fill}", "{[j]: 0<=j<stop}"),
        ("t[j] = x[i,j] {id=fill}\ny[i] = sum(k, t[k]) {dep=fill}", "{[j,k]: 0<=j<stop and 0<=k<=stop}"),
        ("t[c] = x[i,c] {id=fill, if=stop>1}\ny[i] = t[0] {dep=fill}", "{[c]: 0<=c<4}"),
        ("if x[i,c] > 0\nt[c] = x[i,c] {id=fill}\ny[i] = t[3-c] {dep=fill}\nend", "{[c]: 0<=c<4}"),
        (
            "t[c] = x[i,c] {id=fill, if=stop>1, dep=*stop}\nstop = 2 {id=again, dep=fill}\n"
            "y[i] = t[0] {dep=again, if=stop>1}",
            "{[c]: 0<=c<4}",
        ),
    ],
)
def test_array_that_may_keep_an_earlier_rows_values_ties_the_rows(body, domain):
    with pytest.raises(lw.IllegalStep, match=r"writes t\["):
        in_items(rows(body, domain))
