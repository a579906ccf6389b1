"""Loops whose bounds come from data, under steps that move what reads those bounds."""

import itertools

import numpy as np
import pytest
from stepping import agrees, numbers, schedule

import loopwright as lw

STEPS = {
    "values of its own": lambda s: s.split("k", 4, slabs=(0, 1)).split("k_inner", 3).partial_sums("k_inner_outer"),
    "a copy for each row of a tile": lambda s: s.grid_stride("k", 1, 4).register_tile(i=4),
    "a table in the loop that sets the bounds": lambda s: s.precompute("k"),
    "slabs in a tile": lambda s: s.split("k", 4, slabs=(1, 1)).register_tile(i=2),
}


def ragged_rows():
    statements = "for i\n<> first = start[i]\n<> stop = 3*start[i+1]\ny[i] = sum(k, x[k])\nend"
    shapes = {"start": ("n+1", np.int32), "x": "40", "y": "n"}
    return schedule(["{[i]: 0<=i<n}", "{[k]: first<=k<stop}"], statements, shapes, seq_dependencies=True)


@pytest.mark.parametrize("needs", STEPS)
def test_code_stands_where_all_that_it_needs_is_known(native, needs):
    start, x = np.array([0, 0, 1, 5, 1, 2, 9, 3, 13], np.int32), numbers(40)
    sums = [x[first : 3 * stop].sum() for first, stop in itertools.pairwise(start)]
    agrees(STEPS[needs](ragged_rows()), native, ({"start": start, "x": x}, {"y": sums}))


def test_a_table_cannot_sweep_the_loop_that_sets_the_bounds_of_its_sum():
    with pytest.raises(lw.IllegalStep, match="first changes inside loop i_inner"):
        ragged_rows().register_tile(i=2).precompute("k", "i_inner")
