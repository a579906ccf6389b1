"""The picture of an iteration space."""

import pytest
from stepping import schedule

import loopwright as lw

pytest.importorskip("matplotlib")


def sweep(**sizes):
    return schedule("{[i,j]: 1<=i,j<n}", "a[i,j] = a[i-1,j] + a[i,j-1]", {"a": "n,n"}, sizes=sizes)


def test_dots_arrows_and_colours():
    (ax,) = lw.plot.iterations(sweep(n=4).tile_nest("i,j", 2), "j", "i", tiles="i_tile,j_tile").axes
    arrows, dots = ax.collections
    assert sorted(map(tuple, dots.get_offsets())) == [(j, i) for j in (1, 2, 3) for i in (1, 2, 3)]
    assert sorted(zip(arrows.U, arrows.V, strict=True)) == [(0, 1)] * 6 + [(1, 0)] * 6
    assert len(set(map(tuple, dots.get_facecolors()))) == 4


@pytest.mark.parametrize(
    ("sizes", "message"), [({}, "depend on n"), ({"n": 1}, "no statement"), ({"n": 10**6}, "over")]
)
def test_what_cannot_be_drawn(sizes, message):
    with pytest.raises(lw.Error, match=message):
        lw.plot.iterations(sweep(**sizes), "j", "i")
