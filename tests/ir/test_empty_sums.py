"""Rows whose sums are empty, and the bounds that isl drops."""

import contextlib
import pickle
import subprocess
import sys

import loopy as lp
import numpy as np
import pytest
from stepping import agrees, quickest, schedule

import loopwright as lw

pytestmark = [pytest.mark.devices("native", "opencl"), pytest.mark.filterwarnings("error:the domain of")]

LOST = "{[i,k,j]: 1<=i<n and 0<=k<i and 0<=j<2}"
ROWS = {"x": "n", "y": "n,2"}


@pytest.mark.parametrize(
    ("bounds", "expected", "is_guessed"),
    [
        ("0<=i<n and 0<=k<i", [0, 1, 2, 3, 4], False),
        ("0<=k<i<n", [0, 1, 2, 3, 4], True),
        ("1<=i<n and 0<=k<i", [9, 1, 2, 3, 4], False),
        ("1<=i<n and 1<=k<=i", [9, 1, 2, 3, 4], False),
        ("0<=i<n and i<k<n", [4, 3, 2, 1, 0], False),
        ("0<=k<=i<n", [1, 2, 3, 4, 5], False),
    ],
)
def test_an_empty_sum_is_zero(device, bounds, expected, is_guessed):
    with pytest.warns(UserWarning, match="lost a bound") if is_guessed else contextlib.nullcontext():
        s = schedule(f"{{[i,k]: {bounds}}}", "y[i] = sum(k, x[k])", {"x": "n", "y": "n"})
    case = {"x": np.ones(5, "f4"), "y": np.full(5, 9, "f4")}, {"y": expected}
    agrees(s, quickest(device), case)
    agrees(s.split("i", 2).split("k", 2).tag(i_outer="g.0"), quickest(device), case)


def test_two_sums_share_their_rows(device):
    statements = "y[i] = sum(j, x[j]) + 1\nz[i] = sum(k, x[k]) + 2"
    s = schedule("{[i,j,k]: 0<=i<n and 0<=j,k<i}", statements, dict.fromkeys("xyz", "n"))
    agrees(s, quickest(device), ({"x": np.ones(3, "f4")}, {"y": [1, 2, 3], "z": [2, 3, 4]}))


@pytest.mark.parametrize(
    ("bounds", "expected"),
    [
        ("0<=i<n and 0<=k<i and 0<=j<2", [0, 1, 2, 3]),
        ("1<=i<n and 0<=k<i and 0<=j<2", [9, 1, 2, 3]),
        ("(1<=i<n and 0<=j<2) and (0<=k<i)", [9, 1, 2, 3]),
        ("0<=i<n and 2<=k<i and 0<=j<2", [0, 0, 0, 1]),
        ("0<=i,j<2 and 0<=k<i", [0, 1, 9, 9]),
        ("0<=i<n and 0<=k<i-j and 0<=j<2", [[0, 0], [1, 0], [2, 1], [3, 2]]),
    ],
)
def test_rows_keep_the_bounds_that_isl_drops(device, bounds, expected):
    s = schedule(f"{{[i,k,j]: {bounds}}}", "y[i,j] = sum(k, x[k])", ROWS)
    inputs = {"x": np.ones(4, "f4"), "y": np.full((4, 2), 9, "f4")}
    expected = np.broadcast_to(np.reshape(expected, (4, -1)), (4, 2))
    agrees(s, quickest(device), (inputs, {"y": expected}))
    assert pickle.loads(pickle.dumps(s)).code() == s.code()


@pytest.mark.devices("native")
def test_a_store_tells_apart_kernels_that_differ_only_in_their_text(device, tmp_path):
    x = np.ones(3, "f4")
    for first, expected in [(0, 0), (1, 9)]:
        args = [lp.GlobalArg("x", "f4", shape="n"), lp.GlobalArg("y", "f4", shape="n,2", is_input=True), ...]
        knl = lp.make_kernel(LOST.replace("1<=", f"{first}<="), "y[i,j] = sum(k, x[k])", args, lang_version=(2018, 2))
        result = lw.tune(knl, sizes={"n": 3}, device=device, budget=1, store=tmp_path / "store.sqlite")
        assert result.best(x=x, y=np.full((3, 2), 9, "f4"))["y"][:, 0].tolist() == [expected, 1, 2]


@pytest.mark.devices("native")
def test_texts_are_kept_whichever_is_imported_first(device):
    code = f"""import loopwright, loopy
from loopwright.common.domain_texts import text_of
knl = loopy.make_kernel("{LOST}", "y[i,j] = sum(k, x[k])", lang_version=(2018, 2))
print(text_of(knl.default_entrypoint.domains[0]))"""
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout.strip() == LOST


@pytest.mark.parametrize("domain", [LOST, "{[i,k,j]: 1<=i<n and 0<=k<i and 0<=j<=i and j<2}"])
def test_rows_that_are_only_guessed_come_with_a_warning(domain):
    knl = lp.make_kernel(domain, "y[i,j] = sum(k, x[k])", lang_version=(2018, 2))
    with pytest.warns(UserWarning, match=r"lost a bound on i: .* y is written .* a domain of its own"):
        s = lw.Schedule(pickle.loads(pickle.dumps(knl)))  # Which leaves the text behind.
    for again in (s.kernel, s.split("i", 2).kernel):  # It is said once.
        lw.Schedule(again)


@pytest.mark.parametrize(
    ("domains", "statement", "expected"),
    [
        (["{[i,j]: 1<=i<n and 0<=j<2}", "{[k]: 0<=k<i}"], "y[i,j] = sum(k, x[k])", [9, 1, 2]),
        (["{[i,j]: 0<=i<n and 0<=j<2}", "{[k]: 0<=k<i}"], "y[i,j] = sum(k, x[k])", [0, 1, 2]),
        (LOST, "y[i,j] = y[i,j] - sum(k, x[k])", [9, 8, 7]),
    ],
)
def test_no_warning_where_there_is_one_reading(device, domains, statement, expected):
    inputs = {"x": np.ones(3, "f4"), "y": np.full((3, 2), 9, "f4")}
    agrees(schedule(domains, statement, ROWS), quickest(device), (inputs, {"y": np.transpose([expected] * 2)}))


@pytest.mark.parametrize("band", ["", "and k<=i"])
def test_a_sum_over_a_size_of_zero(device, band):
    domain = f"{{[i,k]: 0<=i<n and 0<=k<m {band}}}"
    s = schedule(domain, "y[i] = x[i] + sum(k, w[k])", {"x": "n", "y": "n", "w": "m"})
    case = {"x": np.ones(3, "f4"), "w": np.ones(0, "f4"), "y": np.full(3, 9, "f4")}, {"y": [1, 1, 1]}
    agrees(s, quickest(device), case)
    agrees(s.fix(m=0), quickest(device), case)
