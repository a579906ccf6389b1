"""Masked and uncached loads and stores touch their own elements only, wherever those lie."""

import ctypes
import mmap

import numpy as np
import pytest
from native_kernels import KINDS, WIDTHS, moves
from numpy.testing import assert_array_equal
from stepping import numbers, schedule
from toolchains import COMPILERS, each

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::loopy.diagnostic.LoopyWarning")]


def before_a_hole(values):
    """A copy whose last byte is followed by a page that cannot be touched."""
    pages = np.frombuffer(mmap.mmap(-1, 2 * mmap.PAGESIZE), np.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(pages.ctypes.data + mmap.PAGESIZE), mmap.PAGESIZE, 0) == 0
    placed = pages[mmap.PAGESIZE - values.nbytes : mmap.PAGESIZE].view(values.dtype)
    placed[:] = values
    return placed


def check(function, is_uncached, m, first, n):
    at, keep = np.arange(m), np.random.default_rng([m, first]).integers(0, 2, m, np.int32)
    x = {kind: (at + 1 - 1j * at if kind[0] == "c" else at + 1).astype(kind) for kind in KINDS}
    arrays = {f"x{kind}": x[kind] for kind in KINDS} | ({} if is_uncached else {"keep": keep})
    inside = (first <= at) & (at < first + n)
    written = {"y": inside} | ({} if is_uncached else {"z": inside & (keep > 0)})
    arrays |= {name + kind: np.full(m, -1, kind) for name in written for kind in KINDS}
    found = function(**{name: before_a_hole(values) for name, values in arrays.items()}, first=first, n=n)
    for name, where in written.items():
        for kind in KINDS:
            assert_array_equal(found[name + kind], np.where(where, x[kind], -1), f"{name}{kind} {m=} {first=} {n=}")


@each(*COMPILERS)
@pytest.mark.parametrize("is_uncached", [False, True], ids=["masked", "uncached"])
@pytest.mark.parametrize("width", WIDTHS)
def test_at_every_alignment_and_length(build, width, is_uncached):
    function = build(moves(width, is_uncached))
    assert ("movnt" in moves(width, is_uncached).code("c")) == is_uncached
    for first in range(17):
        for n in {first, 32, 35}:
            check(function, is_uncached, 51, first, n)
        check(function, is_uncached, 35, first, 35 - first)


@each("gcc-sse2", "clang-sanitized", "neon")
@pytest.mark.parametrize(("width", "is_uncached"), [(4, False), (8, True)], ids=["masked", "uncached"])
def test_with_other_instructions(build, width, is_uncached):
    function = build(moves(width, is_uncached))
    for first in range(4):
        check(function, is_uncached, 19, first, 19 - first)


@each(*COMPILERS)
def test_stores_that_run_backwards_beside_loads_that_run_forwards(build):
    """GCC 12 takes this kernel for one with no effect, unless it is kept from looking."""
    statement = "b[n+m+2-j] = b[n+m+2-j] + 0.5*x[j+2] + x[j+j]*x[j]"
    s = schedule("{[j]: 1<=j<m}", statement, {"b": "2*n + 2*m + 8", "x": "2*m"}, np.float64)
    b, x, j = numbers(28, dtype="f8"), numbers(10, dtype="f8"), np.arange(1, 5)
    found = build(s.tile(j=2).reorder("j_inner", "j_outer"))(b=b.copy(), x=x, n=5)["b"]
    b[12 - j] += 0.5 * x[j + 2] + x[2 * j] * x[j]
    assert_array_equal(found, b)
