import numpy as np
import pytest
from stepping import agrees, numbers, quickest, schedule

import loopwright as lw

pytestmark = pytest.mark.devices("native", "opencl")


def product(statement="c[i,j] = sum(l, a[i,l] * b[l,j])", **shapes):
    shapes = {"a": "m,k", "b": "k,n", "c": "m,n"} | shapes
    return schedule("{[i,j,l]: 0<=i<m and 0<=j<n and 0<=l<k}", statement, shapes)


def products(*sizes):
    for m, n, k in sizes:
        a, b = numbers(m, k), numbers(k, n)
        yield {"a": a, "b": b, "c": np.full((m, n), 99, np.float32)}, {"c": a @ b}


def test_a_blocked_product_is_right_at_every_depth(device):
    s = product().split("l", 4).accumulate("l_outer").vectorize("j", width=4).register_tile(i=2)
    s = s.reorder("l_outer", "i_outer", "j_outer").pack("b", "l_inner,j_inner")
    agrees(s, device, *products((5, 7, 0), (5, 7, 1), (1, 1, 4), (3, 9, 8), (4, 8, 13)))


def test_what_is_added_to_the_sum_is_added_once(device):
    s = product("c[i,j] = 2*c[i,j] + sum(l, a[i,l] * b[l,j])").accumulate("l").reorder("l", "i", "j")
    cases = [(inputs, {"c": 198 + out["c"]}) for inputs, out in products((3, 2, 5), (3, 2, 0))]
    agrees(s, device, *cases)


def test_reorder_moves_a_loop_of_any_length_inside_a_sum(device):
    agrees(product().reorder("i", "l", "j"), device, *products((3, 5, 7), (2, 2, 0)))


def test_rows_whose_sums_start_late_or_are_empty(device):
    s = schedule("{[i,l]: 0<=i<n and i<l<n}", "y[i] = sum(l, x[l])", {"x": "n", "y": "n"}).accumulate("l")
    x = numbers(6)
    agrees(s, device, ({"x": x, "y": np.full_like(x, 99)}, {"y": x.sum() - x.cumsum()}))


@pytest.mark.parametrize("start", [False, True])
def test_a_result_that_is_set_again_keeps_its_last_sum(native, start):
    s = schedule("{[i,l]: 0<=i<n and i<l<n}", "y[0] = sum(l, x[l]) {inames=i}", {"x": "n", "y": "1"})
    x = numbers(4) + 10
    agrees(s.accumulate("l", start=start), native, ({"x": x}, {"y": np.zeros(1, x.dtype)}))


def test_plain_updates_may_run_backwards(native):
    s = product().accumulate("l", start=True).reverse("l")
    agrees(s, native, *products((3, 2, 5), (2, 2, 0)))


@pytest.mark.parametrize(
    ("s", "message"),
    [
        (product("c[i,j] = 2 * sum(l, a[i,l] * b[l,j])"), "not of the form"),
        (product("c[i,j] = max(l, a[i,l] * b[l,j])"), "not of the form"),
        (product("c[i,j] = sum(l, a[i,l] * b[l,j] * c[i,j])"), "reads c while it sums"),
        (product(c=("m,n", np.float16)), "rounded to float16"),
        (product(c=("m,n", np.int32)), "rounded to int32"),
    ],
)
def test_sums_that_the_result_cannot_hold_are_refused(s, message):
    with pytest.raises(lw.IllegalStep, match=message):
        s.accumulate("l")


def test_an_integer_sum_of_calls(device):
    s = schedule("{[i,k]: 0<=i<2 and 0<=k<m}", "y[i] = sum(k, pow(z[k], 2))", {"y": "2", "z": "m"}, np.int32)
    agrees(s.accumulate("k"), quickest(device), ({"z": np.array([1, 2, 3], np.int32)}, {"y": [14, 14]}))
