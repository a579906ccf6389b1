"""Loading staged blocks an iteration ahead. The emulator reports any barrier that this leaves out wrongly."""

import pytest
from stepping import agrees, numbers, schedule

import loopwright as lw

pytestmark = pytest.mark.devices("native", "opencl")


def product(first=0, width=None):
    s = schedule(
        ["{[i, j]: 0 <= i < m and 0 <= j < n}", f"{{[l]: {first} <= l < k}}"],
        "c[i, j] = sum(l, a[i, l] * b[l, j])",
        {"a": "m, k", "b": "k, n", "c": "m, n"},
    )
    s = s.split("i", 4, inner="l.1").split("j", 8, outer="g.0", inner="l.0").split("l", 6, names="slab,step")
    return s.prefetch("a", "i_inner,step", transpose=True, width=width).prefetch("b", "step,j_inner", width=width)


def cases(first=0):
    for m, n, k in ((9, 11, 31), (4, 8, 12), (5, 3, 1), (2, 2, 0)):
        a, b = numbers(m, k), numbers(k, n)
        yield {"a": a, "b": b}, {"c": a[:, first:] @ b[first:]}


@pytest.mark.parametrize(("buffers", "first", "width"), [(1, 0, None), (2, 0, 2), (2, 7, None)])
def test_values_stay_and_a_second_buffer_saves_a_barrier(buffers, first, width):
    plain = product(first, width)
    s = plain.pipeline("slab", buffers)
    loop = s.code("cuda").partition("_next[")[2].rpartition("lw_index slab")[2]
    assert loop.count("__syncthreads") == 3 - buffers
    assert s.program("cuda").functions[0].local_bytes == buffers * plain.program("cuda").functions[0].local_bytes
    agrees(s, "cuda-cpu", *cases(first))


def test_it_is_right_on_a_cpu(device):
    agrees(product(width=2).pipeline("slab"), device, *cases())


def test_loops_with_nothing_to_load_ahead_are_refused():
    for iname in ("i_outer", "step", "j_outer"):
        with pytest.raises(lw.IllegalStep, match=f"nothing can be loaded ahead in loop {iname}"):
            product().pipeline(iname)
    with pytest.raises(lw.Error, match="buffers is from 1 to 8, not 9"):
        product().pipeline("slab", 9)


def test_an_array_that_the_loop_changes_is_not_loaded_ahead():
    s = schedule("{[h, i]: 1 <= h < m and 0 <= i < 8}", "u[h, i] = u[h - 1, 7 - i] + 1", {"u": "m, 8"})
    s = s.tag(i="l.0").prefetch("u", "i")
    with pytest.raises(lw.IllegalStep, match="an array that the kernel does not write"):
        s.pipeline("h")
