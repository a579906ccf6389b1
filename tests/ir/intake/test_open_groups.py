"""Work-item loops whose length is a size."""

import loopy as lp
import pytest
from stepping import agrees, numbers, schedule

import loopwright as lw


def on_items(statements, shapes):
    s = schedule("{[i,j]: 0<=i<n and 0<=j<3}", statements, shapes)
    return lw.Schedule(lp.tag_inames(s.kernel, "i:l.0, j:g.0"))


def test_items_that_share_nothing_run(device):
    s = on_items("for i, j\n<> t = 2*x[i,j]\ny[i,j] = t*t\nend", {"x": "n,3", "y": "n,3"})
    agrees(s, device, *(({"x": x}, {"y": 4 * x * x}) for x in (numbers(0, 3), numbers(70, 3))))


def test_a_sum_across_them_is_refused():
    with pytest.raises(lw.Error, match="constant"):
        on_items("y[j] = sum(i, x[i,j])", {"x": "n,3", "y": "3"}).code()
