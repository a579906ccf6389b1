"""Loops whose bounds come from data, under steps that leave divisions in their tests."""

import itertools

import numpy as np
from stepping import agrees, numbers, schedule


def test_a_test_that_needs_values_of_its_own(native):
    statements = "for i\n<> first = start[i]\n<> stop = 3*start[i+1]\ny[i] = sum(k, x[k])\nend"
    shapes = {"start": ("n+1", np.int32), "x": "40", "y": "n"}
    s = schedule(["{[i]: 0<=i<n}", "{[k]: first<=k<stop}"], statements, shapes, seq_dependencies=True)
    s = s.split("k", 4, slabs=(0, 1)).split("k_inner", 3).partial_sums("k_inner_outer")
    start, x = np.array([0, 0, 1, 5, 1, 2, 9, 3, 13], np.int32), numbers(40)
    sums = [x[first : 3 * stop].sum() for first, stop in itertools.pairwise(start)]
    agrees(s, native, ({"start": start, "x": x}, {"y": sums}))
