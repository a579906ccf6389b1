"""The tests that a register tile may leave out."""

import numpy as np
from stepping import agrees, schedule


def test_a_bound_that_comes_from_the_sum_stays(device):
    """Without k the sum's bounds say j <= 0, which looks like the edge of the tile but is not."""
    loops = ["{[j]: 0 <= j < n}", "{[k]: 0 <= k < 1 and k >= j}"]
    s = schedule(loops, "c[j] = sum(k, a[k] * f[j])", {"a": "1,", "f": "n", "c": "n"})
    inputs = {"a": np.ones(1, np.float32), "f": np.ones(7, np.float32)}
    agrees(s.split("j", 4, inner="ilp").prefetch("f", "j_inner"), device, (inputs, {"c": np.eye(7)[0]}))
