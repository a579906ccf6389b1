import loopy as lp
import numpy as np
import pytest
from stepping import quickest

import loopwright as lw

pytestmark = pytest.mark.devices("native", "opencl")


def blur(read):
    arguments = [lp.GlobalArg("x, y", np.float32, shape="n"), ...]
    knl = lp.make_kernel("{[i, r]: 0<=i<n and 0<=r<3}", f"y[i] = sum(r, {read})", arguments, lang_version=(2018, 2))
    return lw.Schedule(knl)


@pytest.mark.parametrize("inner", [None, "l.0", "vec"])
def test_the_block_holds_the_fill_beyond_both_edges(inner, device):
    s = blur("x[i+r-1] if i+r >= 1 and i+r <= n else 7").split("i", 4, outer="g.0", inner=inner)
    function = s.prefetch_halo("x", "i_inner,r", pad=1).compile(quickest(device))
    for n in (1, 4, 11):
        x = np.arange(n, dtype=np.float32) ** 2
        expected = np.convolve(np.pad(x, 1, constant_values=7), np.ones(3), "valid")
        np.testing.assert_array_equal(function(x=x)["y"], expected)


@pytest.mark.parametrize(
    ("read", "message"),
    [
        ("x[i+r-1] if i+r >= 2 and i+r <= n else 0", "tests something other than the edges of x"),
        ("x[i] if x[i] > 0 else 0", "is not of the form"),
        ("x[i+r] if i+r < n else x[0]", "is not of the form"),
        ("(x[i+r] if i+r < n else 0) + (x[i-r] if i >= r else 1)", "one and the same number"),
        ("x[i] * r", "must be read as"),
    ],
)
def test_other_conditions_are_refused(read, message):
    with pytest.raises(lw.IllegalStep, match=message):
        blur(read).split("i", 4).prefetch_halo("x", "i_inner,r")
