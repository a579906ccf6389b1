import pytest
from stepping import schedule

import loopwright as lw


def test_a_total_that_lanes_add_to_cannot_be_copied_ahead():
    s = schedule("{[j,t]: 0<=j<4 and 0<=t<2}", "for j,t\nq[j] = q[j] + w[j]\nend", {"q": "4", "w": "4"}).vectorize("t")
    with pytest.raises(lw.IllegalStep, match=r"writes q\[0\]"):
        s.prefetch("q", "j")
