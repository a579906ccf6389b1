"""Loops whose bounds come from data, under steps that leave divisions in their tests."""

import itertools

import numpy as np
import pytest
from stepping import agrees, numbers, schedule

STEPS = {
    "values of its own": lambda s: s.split("k", 4, slabs=(0, 1)).split("k_inner", 3).partial_sums("k_inner_outer"),
    "a copy for each row of a tile": lambda s: s.grid_stride("k", 1, 4).register_tile(i=4),
    "slabs in a tile": lambda s: s.split("k", 4, slabs=(1, 1)).register_tile(i=2),
}


@pytest.mark.parametrize("needs", STEPS)
def test_a_test_stands_where_all_that_it_needs_is_declared(native, needs):
    statements = "for i\n<> first = start[i]\n<> stop = 3*start[i+1]\ny[i] = sum(k, x[k])\nend"
    shapes = {"start": ("n+1", np.int32), "x": "40", "y": "n"}
    s = schedule(["{[i]: 0<=i<n}", "{[k]: first<=k<stop}"], statements, shapes, seq_dependencies=True)
    start, x = np.array([0, 0, 1, 5, 1, 2, 9, 3, 13], np.int32), numbers(40)
    sums = [x[first : 3 * stop].sum() for first, stop in itertools.pairwise(start)]
    agrees(STEPS[needs](s), native, ({"start": start, "x": x}, {"y": sums}))
