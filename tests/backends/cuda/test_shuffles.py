"""Reductions over a work-group, which end in warp shuffles."""

import numpy as np
import pytest
from stepping import agrees, numbers, schedule


def rows(operation, dtype):
    shapes = {"a": "m, n", "out": "m"}
    return schedule("{[i, j]: 0 <= i < m and 0 <= j < n}", f"out[i] = reduce({operation}, j, a[i, j])", shapes, dtype)


@pytest.mark.parametrize(
    ("operation", "dtype", "items", "down", "barriers"),
    [
        ("sum", "f4", 32, 3, 1),
        ("sum", "c16", 96, 1, 3),
        ("max", "i8", 8, 5, 1),
        ("min", "f8", 64, 2, 2),
        ("product", "f4", 16, 1, 1),
        ("sum", "i4", 48, 2, None),
    ],
)
def test_rows_are_folded_within_warps(cuda, operation, dtype, items, down, barriers):
    s = rows(operation, dtype).split("i", down, outer="g.0", inner="l.1").split("j", items, inner="l.0")
    source = s.code("cuda")
    assert ("__shfl" in source) == (barriers is not None)
    assert barriers is None or source.count("__syncthreads") <= barriers
    fold = {"sum": np.sum, "max": np.max, "min": np.min, "product": np.prod}[operation]
    arrays = [numbers(7, n, dtype=dtype) + 5 for n in ((3, 20) if operation == "product" else (3, 150))]
    agrees(s, cuda, *(({"a": a}, {"out": fold(a, axis=1)}) for a in arrays))


def test_tiles_and_lanes_each_get_their_own_fold(cuda):
    s = (
        rows("sum", "f4")
        .split("i", 2, names="pairs,lane")
        .vectorize("lane")
        .split("pairs", 2, outer="g.0", inner="ilp")
    )
    s = s.split("j", 32, inner="l.0")
    assert "__shfl" in s.code("cuda")
    agrees(s, cuda, ({"a": numbers(7, 45)}, {"out": numbers(7, 45).sum(1)}))
