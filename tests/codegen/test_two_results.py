"""Reductions with two results: argmin, argmax and the segmented ones."""

import loopy as lp
import numpy as np
import pytest
from stepping import agrees, quickest, schedule

import loopwright as lw

pytestmark = pytest.mark.filterwarnings("ignore::loopy.diagnostic.LoopyWarning")

a = np.array(
    [[1, 5, 5, 0, 0, 2], [3, 3, 3, 3, 3, 3], [np.nan, 4, 1, 4, 1, np.nan], [-9, -8, -7, -9, -7, -8], [6] * 6], "f4"
)
flags = np.array([1, 0, 0, 1, 0, 0], "i4")


@pytest.mark.devices("native", "opencl", "emulator")
@pytest.mark.parametrize("width", [1, 4])
def test_the_last_of_equals_wins_and_a_segment_starts_anew(device, width):
    statements = [
        "top[i], last[i] = argmax(j, a[i,j], j)",
        "least[i], where[i] = argmin(k, a[i,k], 10*k)",
        "total[i], seen[i] = reduce(segmented(sum), l, a[i,l], flags[l])",
        "power[i], again[i] = reduce(segmented(product), m, a[i,m], flags[m])",
    ]
    shapes = {"a": "n,6", "flags": ("6", "i4"), **dict.fromkeys(["top", "least", "total", "power"], "n")}
    shapes |= dict.fromkeys(["last", "where", "seen", "again"], ("n", "i4"))
    s = schedule("{[i,j,k,l,m]: 0<=i<n and 0<=j,k,l,m<6}", statements, shapes)
    expected = {
        "top": np.nanmax(a, 1),
        "last": [2, 5, 3, 4, 5],
        "least": np.nanmin(a, 1),
        "where": [40, 50, 40, 30, 50],
    }
    expected |= {"total": a[:, 3:].sum(1), "seen": 1, "power": a[:, 3:].prod(1)}
    agrees(s.vectorize("i", width=width) if width > 1 else s, quickest(device), ({"a": a, "flags": flags}, expected))


@pytest.mark.devices("native", "opencl", "emulator")
@pytest.mark.parametrize("tag", ["l.0", "vec"])
def test_across_work_items_and_lanes(device, tag):
    s = schedule("{[j]: 0<=j<6}", "top, at = argmax(j, x[j], j)", {"x": ("6", "i1"), "top": "", "at": ("", "i4")})
    x = np.array([-5, -3, -9, -2, -7, -8], "i1")
    agrees(lw.Schedule(lp.tag_inames(s.kernel, {"j": tag})), quickest(device), ({"x": x}, {"top": -2, "at": 3}))


def test_an_empty_argmax_leaves_the_statement_beside_it_running(device):
    statements = ["top[i], at[i] = argmax(j, a[i,j], j)", "y[i] = i"]
    s = schedule("{[i,j]: 0<=i<n and 0<=j<m}", statements, {"a": "n,m", "top": "n", "y": "n", "at": ("n", "i4")})
    agrees(s, device, ({"a": np.zeros((2, 0), "f4")}, {"top": -np.inf, "at": -1, "y": [0, 1]}))


@pytest.mark.parametrize("tag", ["for", "l.0"])
def test_a_segmented_scan(device, tag):
    statement = "y[i], <> mark = reduce(segmented(sum), j, x[j], flags[j])"
    s = schedule("{[i,j]: 0<=i<6 and 0<=j<=i}", statement, {"x": "6", "y": "6", "flags": ("6", "i4")})
    knl = lp.realize_reduction(lp.infer_unknown_types(lp.tag_inames(s.kernel, {"i": tag})), force_scan=True)
    agrees(lw.Schedule(knl), device, ({"x": a[0], "flags": flags}, {"y": [1, 6, 11, 0, 0, 2]}))
