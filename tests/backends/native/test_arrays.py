"""NumPy's arrays and PyTorch's tensors in calls on the native device."""

import ctypes
import functools
import tracemalloc

import loopy as lp
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from stepping import numbers, schedule

import loopwright as lw

pytestmark = pytest.mark.slow

X, Y = numbers(4001)[1:], numbers(4000)


@functools.cache
def scaled_sum():
    s = schedule("{[i]: 0<=i<n}", "out[i] = alpha*x[i] + y[i]", dict.fromkeys(["x", "y", "out"], "n"))
    return s.with_dtypes({"alpha": np.float32}).split("i", 64, outer="g.0").vectorize("i_inner", width=8)


@pytest.fixture
def axpy():
    return scaled_sum().compile("native")


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def addresses():
    """A function whose output `seen` holds the addresses at which it found the matrix `a` and `seen` itself."""
    a = lp.GlobalArg("a", np.float32, shape="m,n", strides="rows,columns", is_input=True)
    arguments = [a, lp.GlobalArg("seen", np.int64, shape=2), lp.ValueArg("m,n,rows,columns", np.int32)]
    note = lp.CInstruction([], "seen[0] = (long) a; seen[1] = (long) seen;", assignees="seen[0]")
    return lw.Schedule(lp.make_kernel("{:}", [note], arguments, lang_version=(2018, 2))).compile("native")


def read_only(array):
    array.flags.writeable = False
    return array


def unaligned(array):
    moved = np.zeros(array.nbytes + 1, np.uint8)[1:].view(array.dtype)
    moved[:] = array
    return moved


def test_numpy_arrays_are_used_where_they_lie(addresses):
    whole, seen = numbers(6, 8), np.zeros(2, np.int64)
    for a in [whole, whole.T, whole[1:, 3:], whole[::2, ::3], read_only(whole.view())] * 2:
        assert addresses(a=a, seen=seen)["seen"] is seen
        assert seen.tolist() == [a.ctypes.data, seen.ctypes.data]


def test_tensors_are_used_where_they_lie(addresses, torch):
    whole, seen = torch.ones(6, 8, requires_grad=True), torch.zeros(2, dtype=torch.int64)
    for a in [whole, whole.T, whole[1:, 3:]] * 2:
        assert addresses(a=a, seen=seen)["seen"] is seen
        assert seen.tolist() == [a.data_ptr(), seen.data_ptr()]
    new = addresses(a=whole)["seen"]
    assert new.tolist() == [whole.data_ptr(), new.data_ptr()]


def test_a_call_allocates_nothing_like_its_arrays(axpy):
    x, out = np.ones(1 << 20, "f4"), np.zeros(1 << 20, "f4")
    axpy(alpha=1, x=X, y=Y)
    tracemalloc.start()
    try:
        axpy(alpha=2, x=x, y=x, out=out)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < x.nbytes / 10
    assert_array_equal(out, 3)


def test_tensors_give_tensors_and_autograd_sees_each_write(axpy, torch):
    x, y = torch.tensor(X), torch.tensor(Y).repeat_interleave(2)[::2]
    assert torch.equal(axpy(alpha=2, x=x, y=y)["out"], 2 * x + y)
    assert torch.equal(axpy(alpha=2, x=x, y=Y)["out"], 2 * x + y)
    assert type(axpy(alpha=2, x=X, y=Y)["out"]) is np.ndarray
    loss = (torch.ones_like(x, requires_grad=True) * x).sum()
    axpy(alpha=2, x=y, y=y, out=x)
    assert torch.equal(x, 3 * y)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with torch.inference_mode():
        assert torch.equal(axpy(alpha=1, x=y, y=y, out=torch.empty_like(x))["out"], 2 * y)


def test_tensors_that_cannot_be_used(axpy, torch):
    x = torch.tensor(X)
    for change, message in [
        ({"out": torch.zeros_like(x, requires_grad=True)}, r"autograd cannot follow\. Pass out\.detach\(\)"),
        ({"out": torch.zeros(1).expand(len(x))}, "several elements in one place"),
        ({"y": x.double()}, "'y' has dtype float64"),
        ({"y": x.bfloat16()}, "'y' has dtype bfloat16"),
        ({"y": x.to_sparse()}, "'y' must be a dense tensor"),
        ({"y": x.to("meta")}, "'y' must be a dense tensor"),
    ]:
        with pytest.raises(lw.Error, match=message):
            axpy(**{"alpha": 2, "x": x, "y": x} | change)


def test_a_lazily_conjugated_tensor_is_read_as_it_seems(torch):
    s = schedule("{[i]: 0<=i<n}", "y[i] = 2*x[i]", {"x": "n", "y": "n"}, np.complex64)
    x = torch.tensor(numbers(5, dtype="c8")).conj()
    assert torch.equal(s.compile("native")(x=x)["y"], 2 * x)


def test_empty_arrays(axpy):
    for empty in [X[:0], unaligned(X)[:0], read_only(X[:0]), X[:0:2]] * 2:
        assert axpy(alpha=2, x=empty, y=empty)["out"].shape == (0,)


def test_each_call_gets_new_outputs_and_large_ones_start_on_a_cache_line(axpy):
    for n in (5, 4000):
        outputs = [axpy(alpha=alpha, x=X[:n], y=Y[:n])["out"] for alpha in range(3)]
        assert_array_equal(outputs, [alpha * X[:n] + Y[:n] for alpha in range(3)])
    assert [out.ctypes.data % 64 for out in outputs] == [0, 0, 0]


def test_other_buffers_serve_as_inputs(axpy):
    assert axpy(alpha=2, x=(ctypes.c_float * 2)(1, 2), y=memoryview(np.ones(2, "f4")))["out"].tolist() == [3, 5]


def test_an_index_modulo_zero_is_zero_as_in_numpy():
    s = schedule("{[i]: 0<=i<n}", "y[i] = x[i % m]", {"x": "m + 1", "y": "n"})
    assert_array_equal(s.compile("native")(x=np.float32([7]), n=5)["y"], [7] * 5)
