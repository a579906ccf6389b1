"""`Schedule.kernel` runs under loopy's own executor, and `Schedule` takes it back."""

import pickle

import loopy as lp
import numpy as np
import pytest
from stepping import numbers, schedule

import loopwright as lw
from loopwright.backends.opencl.devices import open_queue

pytestmark = pytest.mark.filterwarnings("ignore::loopy.diagnostic.LoopyWarning", "ignore::pyopencl.CompilerWarning")

STEPS = {
    "hints in a vectorised sum": lambda s: s.vectorize("k", width=4).look_ahead("a,x", "k_outer"),
    "a hint at a bare counter": lambda s: s.look_ahead("x", "k", 0),
    "slabs that overlap": lambda s: s.as_reduction("i").split("i", 8, slabs=(1, 1)),
    "atomic copies": lambda s: s.split("i", 4).private_copies("y", "i_inner", atomic=True).tag(i_inner="l.0"),
}


def product():
    domains = ["{[i]: 0<=i<m}", "{[k]: 0<=k<n}"]
    return schedule(domains, "y[0] = y[0] + sum(k, a[i,k]*x[k])", {"a": "m,n", "x": "n", "y": "1"})


@pytest.mark.parametrize("name", STEPS)
def test_what_loopy_would_refuse_is_written_out(name, simulator):
    s, queue, (a, x) = STEPS[name](product()), open_queue(simulator), (numbers(5, 9), numbers(9))
    with lp.CacheMode(False):
        _, (y,) = s.kernel.executor(queue.context)(queue, a=a, x=x, y=np.ones(1, np.float32))
    assert y == 1 + (a @ x).sum()
    assert lw.Schedule(pickle.loads(pickle.dumps(s.kernel))).code() == s.code()


def test_an_unrolled_loop_on_the_host_is_written_out(simulator):
    statements = "for t\ny[i] = x[i] + t\nx[j] = y[3-j] {id=back}\nend"
    s = schedule(["{[t]: 0<=t<3}", "{[i,j]: 0<=i,j<4}"], statements, {"x,y": "4"}, seq_dependencies=True)
    s, queue, x = s.new_launch("back").unroll("t"), open_queue(simulator), numbers(4)
    with lp.CacheMode(False):
        _, (found, _) = s.kernel.executor(queue.context)(queue, x=x.copy(), y=x.copy())
    np.testing.assert_array_equal(found, x[::-1] + 3)


def test_each_row_of_a_tile_keeps_its_own_bounds(simulator):
    statements = "for i\n<> first = start[i]\n<> stop = start[i+1]\ny[i] = sum(k, x[k])\nend"
    shapes = {"start": ("6", np.int32), "x": "9", "y": "5"}
    s = schedule(["{[i]: 0<=i<5}", "{[k]: first<=k<stop}"], statements, shapes, seq_dependencies=True)
    queue, start = open_queue(simulator), np.array([0, 1, 1, 4, 6, 9], np.int32)
    with lp.CacheMode(False):
        _, (y,) = s.register_tile(i=2).kernel.executor(queue.context)(queue, start=start, x=np.ones(9, np.float32))
    np.testing.assert_array_equal(y, np.diff(start))


def test_a_written_out_kernel_may_be_changed():
    s = STEPS["hints in a vectorised sum"](product())
    assert lw.Schedule(lp.set_options(s.kernel, write_wrapper=True)).code() == s.code()
    assert "row" in lw.Schedule(lp.rename_iname(s.kernel, "i", "row")).code()


def test_a_kernel_that_loopy_takes_keeps_its_loops():
    s = product().vectorize("k", width=4).split("i", 2)
    assert s.kernel.default_entrypoint.all_inames() == {"i_outer", "i_inner", "k_outer", "k_inner"}
    assert s.kernel.default_entrypoint.instructions[0].reduction_inames()
