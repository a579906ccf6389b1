"""How far kernels go in arrays with no shape, against a count of the elements that plain Python touches."""

import dataclasses
import itertools

import loopy as lp
import numpy as np
import pytest

import loopwright as lw
from loopwright.backends.call import Compiled
from loopwright.backends.open_arrays import check_reach

BOX, TRIANGLE = "0<=i<n and 0<=j<m", "0<=i<n and 0<=j<=i"


def kernel(domain, statements, dtype=np.float32):
    args = [
        lp.GlobalArg("x", dtype, shape=None),
        lp.GlobalArg("at", np.int32, shape=99),
        lp.ValueArg("n,m,k", np.int32),
    ]
    args.append(lp.GlobalArg("y", np.float32, shape=(99, 99)))
    return lp.make_kernel(f"{{[i,j]: {domain}}}", statements, args, lang_version=(2018, 2))


def is_refused(program, count, numbers):
    try:
        check_reach(program, program.arrays[0], 0, count, numbers)
    except lw.Error:
        return True
    return False


@pytest.mark.parametrize(
    ("domain", "index", "guard"),
    [
        (BOX, "2*i + j//3 + k", "0 == 0"),
        (BOX, "i - 1", "i > k"),
        (BOX, "i*m + j", "0 == 0"),
        (BOX, "(n - 1 - i)*k + j*m", "j != 1"),
        (BOX, "i*n + j", "i + j < n"),
        (TRIANGLE, "i*(i + 1)//2 + j", "0 == 0"),
        (TRIANGLE, "j*k + i - j", "0 == 0"),
    ],
)
def test_exactly_the_arrays_that_are_too_short_are_refused(domain, index, guard):
    s = lw.Schedule(kernel(domain, f"<> place = {index}\ny[i,j] = x[place] if {guard} else 0"))
    programs = [s.program("c"), s.split("i", 4).program("c")]
    for n, m, k in itertools.product((0, 1, 6), (0, 2, 5), (-1, 0, 3)):
        points = ({"i": i, "j": j, "n": n, "m": m, "k": k} for i in range(n) for j in range(6))
        places = [eval(index, point) for point in points if eval(f"{domain} and {guard}", point)]
        needed, numbers = max(places, default=-1) + 1, {"n": n, "m": m, "k": k}
        for program in programs:
            assert is_refused(program, max(needed, 0), numbers) == (min(places, default=0) < 0), numbers
            assert needed < 1 or is_refused(program, needed - 1, numbers), numbers


def test_what_data_decides():
    numbers = {"n": 5, "m": 2, "k": 0}
    assert is_refused(lw.Schedule(kernel(BOX, "y[i,j] = x[i] if at[i] else 0")).program("c"), 4, numbers)
    for value, untold in [("x[at[i]]", ()), ("x[at[i]*m + k]", ("k", "m")), ("x[i] if i < at[0] else 0", ("m", "n"))]:
        program = lw.Schedule(kernel(BOX, f"y[i,j] = {value}")).program("c")
        assert not is_refused(program, 1, numbers)
        assert program.arrays[0].reach.untold == untold


def test_a_program_that_was_stored_without_its_reach_assumes_no_size(native):
    args = [lp.GlobalArg("x,y", np.float32, shape=None), lp.ValueArg("n", np.int32)]
    program = lw.Schedule(lp.make_kernel("{[i]: 0<=i<n}", "y[i] = 2*x[i]", args, lang_version=(2018, 2))).program("c")
    bare = (dataclasses.replace(array, reach=None) for array in program.arrays)
    stored = dataclasses.replace(program, arguments=(*bare, program.arguments[-1]))
    assert stored.digest() == program.digest()
    call, x = Compiled(stored, native, {"n": 1000}), np.ones(10, np.float32)
    with pytest.raises(lw.Error, match=r"n=1000 cannot be assumed\. Pass n="):
        call(x=x, y=x.copy())
    assert call(x=x, y=x.copy(), n=10)["y"].tolist() == [2] * 10
    with pytest.raises(lw.Error, match="needs 11 elements"):
        Compiled(stored, native, _reaches={a.name: a.reach for a in program.arrays})(x=x, y=x.copy(), n=11)


def test_a_fixed_size_covers_only_arrays_of_the_tuned_length(native):
    args = [lp.GlobalArg("x,y", np.float32, shape=None), lp.ValueArg("n", np.int32)]
    s = lw.Schedule(lp.make_kernel("{[i]: 0<=i<n}", "y[i] = 2*x[i]", args, lang_version=(2018, 2)))
    reaches = {array.name: dataclasses.replace(array.reach, tuned_count=10) for array in s.program("c").arrays}
    call, x = Compiled(s.fix(n=10).program("c"), native, {"n": 10}, _reaches=reaches), np.ones(20, np.float32)
    assert call(x=x[:10], y=x[10:])["y"].tolist() == [2] * 10
    with pytest.raises(lw.Error, match="has n fixed, for 10 elements of 'x', and this array has 20"):
        call(x=x, y=x.copy())
