"""32-bit indices are used only where the tests that isl has restated still fit them."""

import numpy as np
from stepping import schedule

from loopwright.backends.arguments import fits_narrow_index
from loopwright.backends.export.outline import _is_narrow
from loopwright.backends.sizes import evaluate


def test_a_size_counts_as_many_times_as_a_test_multiplies_it():
    """The work-items load rows of 18 end to end, and compare their place with 18 * m."""
    loops, shapes = "{[i, j, l]: 0 <= i < m and 0 <= j < n and 0 <= l < 3}", {"a": "m + 2, n + 2", "out": "m, n"}
    s = schedule(loops, "out[i, j] = sum(l, a[i + l, j + l])", shapes, np.int8)
    s = s.split("i", 4, outer="g.0", inner="l.1").split("j", 16, outer="g.1", inner="l.0")
    program = s.prefetch("a", "i_inner,j_inner,l").program("cuda")
    assert "< 18 * m" in program.source
    for m, is_narrow in ((2**23, True), (2**26 - 4, False)):
        sizes = {"m": m, "n": 1}
        assert fits_narrow_index(program, sizes) == bool(evaluate(_is_narrow(program), sizes)) == is_narrow
