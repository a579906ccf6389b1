import dataclasses
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyopencl as cl
import pyopencl.array as cla
import pyopencl.tools
import pytest
from handmade import AXPY, FLIPS, ROWS, TYPES, on, size, vector
from numpy.testing import assert_allclose, assert_array_equal

from loopwright.backends.call import Compiled
from loopwright.backends.devices import resolve
from loopwright.backends.opencl import call as opencl_call
from loopwright.backends.program import Array, Launch, Program
from loopwright.common.errors import InputError, Rejected

X = np.arange(11, dtype=np.float32)
Y = X**2
A = np.arange(12, dtype=np.float32).reshape(3, 4)

with_numpy_arrays = pytest.mark.parametrize("route", ["native", "opencl-numpy"])
with_opencl_arrays = pytest.mark.parametrize("route", ["opencl-arrays"])


@pytest.fixture(params=["native", "opencl-numpy", "opencl-arrays"])
def route(request):
    return request.param


@pytest.fixture
def where(route, request):
    return request.getfixturevalue("native" if route == "native" else "queue")


@pytest.fixture
def compiled(where):
    return lambda program, **options: Compiled(on(resolve(where), program), where, **options)


@pytest.fixture
def axpy(compiled):
    return compiled(AXPY)


@pytest.fixture
def put(route, where):
    return (lambda array: cla.to_device(where, array)) if route == "opencl-arrays" else np.copy


def get(array):
    return array if isinstance(array, np.ndarray) else array.get()


def misaligned(array):
    moved = np.zeros(array.nbytes + 1, np.uint8)[1:].view(array.dtype)
    moved[:] = array
    return moved


def flipped(u, steps):
    for t in range(steps):
        u = u[::-1] + t
    return u


@pytest.mark.parametrize("n", [0, 1, 11])
def test_outputs_are_the_kind_of_array_that_went_in(axpy, put, n):
    x = put(X[:n])
    outputs = axpy(alpha=2, x=x, y=put(Y[:n]), out=None)
    assert list(outputs) == ["out"]
    assert type(outputs["out"]) is type(x)
    assert_array_equal(get(outputs["out"]), 2 * X[:n] + Y[:n])


@pytest.mark.parametrize(
    "store", [misaligned, lambda a: a.astype(">f4"), lambda a: a[::-1].copy()[::-1], lambda a: a.repeat(3)[::3]]
)
@with_numpy_arrays
def test_numpy_arrays_may_lie_in_any_way(axpy, store):
    out = store(np.zeros_like(X))
    assert axpy(alpha=2, x=store(X), y=np.broadcast_to(np.float32(5), X.shape), out=out)["out"] is out
    assert_array_equal(out, 2 * X + 5)


@with_numpy_arrays
def test_lists_take_the_kernels_dtype(axpy):
    assert_array_equal(axpy(alpha=np.float64(0.5), x=[2, 4], y=[0.5, 1])["out"], [1.5, 3])


@pytest.mark.parametrize("order", "CF")
def test_in_place_arguments_are_updated_and_skipped_elements_kept(compiled, put, order):
    sums, upper = put(np.ones(3, np.float32)), put(np.full((3, 4), -1, np.float32, order=order))
    outputs = compiled(ROWS)(a=put(A.copy(order)), sums=sums, upper=upper)
    assert outputs["sums"] is sums
    assert outputs["upper"] is upper
    assert_array_equal(get(sums), 1 + A.sum(axis=1))
    assert_array_equal(get(upper), np.where(np.triu(np.ones_like(A)), A, -1))


@pytest.mark.parametrize("padding", [{}, {"lda": 9}])
@with_numpy_arrays
def test_new_numpy_outputs_start_at_zero(compiled, padding):
    assert_array_equal(compiled(ROWS)(a=A, sums=np.zeros(3, np.float32), **padding)["upper"], np.triu(A))


def test_complex_half_and_bool(compiled, put):
    z, h, keep = (X + 1j * Y).astype(np.complex64), (X / 4).astype(np.float16), X % 3 == 0
    call = compiled(TYPES)
    for keep_all in (False, True):
        out = call(w=2 - 1j, keep_all=keep_all, z=put(z)[1:], h=put(h)[1:], keep=put(keep)[1:])["out"]
        assert_allclose(get(out), ((2 - 1j) * z * h * (keep | keep_all))[1:])


def test_host_loops_temporaries_and_default_sizes(compiled, put):
    call = compiled(FLIPS, sizes={"n": 999, "steps": 3})
    for n, given, steps in [(5, {}, 3), (50, {"steps": 4}, 4), (5, {"steps": 0}, 0)]:
        u = np.arange(n, dtype=np.int32)
        assert_array_equal(get(call(u=put(u), **given)["u"]), flipped(u, steps))
    with pytest.raises(InputError, match="flips assumes steps <= 100, which fails at steps=101"):
        call(u=put(u), steps=101)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": X.astype(float)}, r"'x' has dtype float64, but axpy needs float32\. Convert it with x.astype"),
        ({"y": Y[:5]}, r"'y' has shape \(5,\), but axpy needs \(n,\), with n=11 from 'x'"),
        ({"y": A}, r"'y' has shape \(3, 4\), but axpy needs \(n,\)"),
        ({"n": 4}, "with n=4 from the call"),
        ({"n": 11.5}, "'n' must be a whole number"),
        ({"n": 1 << 40}, "'n' must be a whole number from -2147483648 to 2147483647"),
        ({"alpah": 1}, "no argument 'alpah'.*Did you mean 'alpha'"),
        ({"alpha": 1j}, r"'alpha' must be a real number \(float32\), not 1j"),
        ({"alpha": "2"}, "'alpha' must be a real number"),
        ({"y": "text"}, "'y' must be an array of float32, not a str"),
        ({"y": [[1], [1, 2]]}, "'y' must be an array"),
        ({"out": [0] * 11}, "'out' is written to, so it must be an array, not a list"),
    ],
)
def test_bad_arguments(axpy, put, change, message):
    good = {"alpha": 2, "x": put(X), "y": put(Y)}
    axpy(**good)  # What is kept from a good call must not let a bad one through.
    with pytest.raises(InputError, match=message):
        axpy(**good | {name: put(v) if isinstance(v, np.ndarray) else v for name, v in change.items()})


def test_missing_arguments_and_unusable_arrays(axpy, compiled, put):
    with pytest.raises(InputError, match="axpy needs 'alpha', 'y'"):
        axpy(x=put(X))
    with pytest.raises(InputError, match="read-only"):
        axpy(alpha=1, x=put(X), y=Y, out=np.broadcast_to(X, X.shape))
    with pytest.raises(InputError, match="masked values"):
        axpy(alpha=1, x=put(X), y=np.ma.masked_less(Y, 3))
    with pytest.raises(InputError, match="size 'steps' cannot be inferred"):
        compiled(FLIPS)(u=put(np.zeros(3, np.int32)))
    with pytest.raises(InputError, match=r"strides \(2, 1\), which cannot hold shape \(3, 4\)"):
        compiled(ROWS)(a=put(A), sums=put(X[:3]), lda=2)


def test_limits_are_checked_at_the_call(compiled, put):
    huge = dataclasses.replace(AXPY, launches=(dataclasses.replace(AXPY.launches[0], local_bytes=1 << 40),))
    with pytest.raises(Rejected, match="local memory needs"):
        compiled(huge)(alpha=1, x=put(X), y=Y)


def test_an_output_may_overlap_an_input(axpy, put):
    values = np.arange(4000, dtype=np.float32)
    both = put(values)
    axpy(alpha=2, x=both[:-1], y=both[1:], out=both[1:])
    assert_array_equal(get(both)[1:], 2 * values[:-1] + values[1:])


def test_outputs_may_interleave_but_not_overlap(compiled, put):
    call, memory = compiled(ROWS), put(np.zeros((3, 5), np.float32))
    with pytest.raises(InputError, match="outputs 'sums' and 'upper' overlap"):
        call(a=A, sums=memory[:, 3], upper=memory[:, :4])
    call(a=A, sums=memory[:, 4], upper=memory[:, :4])
    assert_array_equal(get(memory), np.column_stack([np.triu(A), A.sum(axis=1)]))


@with_opencl_arrays
def test_overlap_is_seen_through_sub_buffers(axpy, queue):
    values = np.arange(4096, dtype=np.float32)
    whole = cla.to_device(queue, values)
    tail = cla.Array(queue, 3072, np.float32, data=whole.data.get_sub_region(4096, 3072 * 4))
    axpy(alpha=1, x=whole[:3072], y=whole[:3072], out=tail)
    assert_array_equal(tail.get(), 2 * values[:3072])


@with_opencl_arrays
def test_offsets_and_padded_rows_need_no_copy(axpy, compiled, queue, monkeypatch):
    monkeypatch.delattr(opencl_call.opencl_arrays, "copy")
    x, out = cla.to_device(queue, X), cla.to_device(queue, np.zeros_like(X))
    axpy(alpha=3, x=x[1:-2], y=x[3:], out=out[2:-1])
    assert_array_equal(out.get(), [0, 0, *(3 * X[1:-2] + X[3:]), 0])
    sums = compiled(ROWS)(a=cla.to_device(queue, A)[1:, 1:3], sums=cla.to_device(queue, X[:2]))["sums"]
    assert_array_equal(sums.get(), X[:2] + A[1:, 1:3].sum(axis=1))


@with_opencl_arrays
def test_device_arrays_with_other_strides(axpy, queue):
    x = cla.to_device(queue, X)
    odd = cla.to_device(queue, np.insert(Y[:6].view(np.uint8), 0, 0))
    y = cla.Array(queue, 6, np.float32, data=odd.data, offset=1)
    assert_array_equal(axpy(alpha=1, x=x[::-2], y=y)["out"].get(), X[::-2] + Y[:6])


@with_opencl_arrays
def test_numpy_and_device_arrays_mix(axpy, queue):
    x, out = cla.to_device(queue, X), np.zeros(22, np.float32)
    assert_array_equal(axpy(alpha=1, x=x, y=Y[::-1])["out"].get(), X + Y[::-1])
    axpy(alpha=1, x=x, y=Y, out=out[::2])
    assert_array_equal(out.reshape(11, 2).T, [X + Y, 0 * X])


@with_opencl_arrays
def test_the_call_is_asynchronous_and_follows_events(axpy, queue):
    mine, other = cl.CommandQueue(queue.context), cl.CommandQueue(queue.context)
    x, y, source = cla.to_device(mine, 0 * X), cla.to_device(mine, Y), cla.to_device(mine, X)
    gate = cl.UserEvent(queue.context)
    try:
        x.add_event(cl.enqueue_copy(other, x.data, source.data, wait_for=[gate]))
        out = axpy(alpha=1, x=x, y=y)["out"]
        for _ in range(30):
            axpy(alpha=1, x=x, y=y, out=out)
        (event,) = out.events
        assert out.queue == event.command_queue == mine
        assert event.command_execution_status != cl.command_execution_status.COMPLETE
    finally:
        gate.set_status(cl.command_execution_status.COMPLETE)
    assert_array_equal(out.get(), X + Y)


@with_opencl_arrays
def test_other_contexts_pools_and_arrays_without_a_queue(axpy, queue):
    foreign = cl.CommandQueue(cl.Context([queue.device]))
    pool = cl.tools.MemoryPool(cl.tools.ImmediateAllocator(foreign))
    x = cla.to_device(foreign, X, allocator=pool).with_queue(None)
    first, second = (axpy(alpha=alpha, x=x, y=x)["out"] for alpha in (1, 2))
    assert pool.active_blocks == 3
    assert_array_equal(axpy(alpha=1, x=first, y=second, out=second)["out"].get(), 5 * X)
    with pytest.raises(InputError, match="'x' is in another OpenCL context"):
        axpy(alpha=1, x=x, y=cla.to_device(queue, Y))


def test_temporaries_are_safe_across_queues_and_threads(queue):
    call = Compiled(FLIPS)
    unordered = cl.CommandQueue(queue.context, properties=cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE)
    queues = [queue, unordered, cl.CommandQueue(queue.context)]

    def work(seed):
        u = np.arange(3000 + seed % 2, dtype=np.int32) * seed
        assert_array_equal(call(u=cla.to_device(queues[seed % 3], u), steps=9)["u"].get(), flipped(u, 9))

    with ThreadPoolExecutor(6) as threads:
        list(threads.map(work, range(48)))


@with_opencl_arrays
def test_plans_are_kept_but_not_without_limit(axpy, queue, monkeypatch):
    planned, shape_call = [], opencl_call.shape_call
    monkeypatch.setattr(opencl_call, "MAX_PLANS", 2)
    monkeypatch.setattr(opencl_call, "MAX_REPEATS", 1)
    monkeypatch.setattr(opencl_call, "shape_call", lambda *args: planned.append(args[2]["x"].size) or shape_call(*args))
    for alpha, n in enumerate([1, 1, 2, 1, 3, 1]):
        x = cla.to_device(queue, Y[-n:])
        assert_array_equal(axpy(alpha=alpha, x=x, y=x)["out"].get(), (alpha + 1) * Y[-n:])
    assert planned == [1, 2, 3, 1]


def test_it_pickles_after_use(axpy, put):
    axpy(alpha=1, x=put(X), y=Y)
    assert_array_equal(get(pickle.loads(pickle.dumps(axpy))(alpha=1, x=put(X), y=Y)["out"]), X + Y)


@pytest.mark.parametrize("n", [0, 11])
def test_an_output_with_no_axes(compiled, put, n):
    source = """
__kernel void total(__global float const *x, __global float *out, int const n)
{
  for (int i = 0; i < n; ++i) *out = x[i] + (i ? *out : 0);
}
"""
    out = Array(name="out", dtype="float32", shape=(), strides=(), is_output=True)
    launch = Launch(name="total", arguments=("x", "out", "n"), groups=("1",), items=(1,))
    arguments = (vector("x", is_input=True), out, size("n"))
    program = Program(name="total", target="opencl", source=source, arguments=arguments, launches=(launch,))
    call = compiled(program)
    total = get(call(x=put(X[:n]))["out"])
    assert (total.shape, total) == ((), X[:n].sum())
    assert get(call(x=put(Y), out=put(total))["out"]) == Y.sum()


@with_opencl_arrays
def test_a_repeated_call_notices_every_change(axpy, queue):
    values = np.arange(8000, dtype=np.float32)
    other = cl.CommandQueue(queue.context)
    rng = np.random.default_rng(0)
    slices = [np.s_[:4000], np.s_[:4000], np.s_[1:4001], np.s_[7:4007], np.s_[::2]]
    for alpha in range(80):
        on = other if rng.random() < 0.2 else queue
        memories = [cla.to_device(on, values + k) for k in range(3)]
        (i, j, k), (a, b, c) = rng.permutation(3), (slices[pick] for pick in rng.integers(len(slices), size=3))
        k = i if rng.random() < 0.3 else k
        extra = {"out": memories[k][c]} if alpha % 4 else {"n": 4000}
        out = axpy(alpha=alpha, x=memories[i][a], y=memories[j][b], **extra)["out"]
        assert out.events[-1].command_queue == on
        got = memories[k].get()[c] if alpha % 4 else out.get()
        assert_array_equal(got, alpha * (values[a] + int(i)) + values[b] + int(j))
    with pytest.raises(InputError, match="n=3999 from the call"):
        axpy(alpha=1, x=memories[i][a], y=memories[j][b], n=3999)


def test_code_for_the_native_device_refuses_pyopencls_arrays(native, queue):
    with pytest.raises(InputError, match="generated for the native device, and cannot take pyopencl's arrays"):
        Compiled(on(native, AXPY))(alpha=1, x=cla.to_device(queue, X), y=Y)


def test_the_native_device_refuses_other_code():
    with pytest.raises(InputError, match="axpy was generated for opencl, and native runs c"):
        Compiled(AXPY, "native")(alpha=1, x=X, y=Y)
