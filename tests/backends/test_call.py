"""What is particular to `Compiled`, and to pyopencl's arrays. The rules of every call are in test_contract.py."""

import dataclasses
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyopencl as cl
import pyopencl.array as cla
import pyopencl.tools
import pytest
from handmade import AXPY, FLIPS, ROWS, TYPES, on
from numpy.testing import assert_array_equal

from loopwright.backends.call import Compiled
from loopwright.backends.devices import resolve
from loopwright.backends.opencl import call as opencl_call
from loopwright.common.errors import InputError, Rejected

pytestmark = pytest.mark.slow

X = np.arange(11, dtype=np.float32)
Y = X**2
A = np.arange(12, dtype=np.float32).reshape(3, 4)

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


def flipped(u, steps):
    for t in range(steps):
        u = u[::-1] + t
    return u


def test_a_size_that_nothing_gives_is_asked_for(compiled, put):
    with pytest.raises(InputError, match="size 'steps' cannot be inferred"):
        compiled(FLIPS)(u=put(np.zeros(3, np.int32)))


@with_opencl_arrays
def test_constant_memory_may_be_part_of_a_buffer_too_large_for_it(compiled, put, opencl):
    types, z, h = compiled(TYPES), put(np.ones(4, np.complex64)), put(np.ones(4, np.float16))
    for length in (5, opencl.constant_bytes + 1):
        keep = put(np.arange(length) % 2 == 0)[1:5]
        assert_array_equal(get(types(w=3, keep_all=False, z=z, h=h, keep=keep)["out"]), [0, 3, 0, 3])


def test_limits_are_checked_at_the_call(compiled, put):
    huge = dataclasses.replace(AXPY, launches=(dataclasses.replace(AXPY.launches[0], local_bytes=1 << 40),))
    with pytest.raises(Rejected, match="local memory needs"):
        compiled(huge)(alpha=1, x=put(X), y=Y)


@with_opencl_arrays
def test_overlap_is_seen_through_sub_buffers(axpy, queue):
    values = np.arange(4096, dtype=np.float32)
    whole = cla.to_device(queue, values)
    tail = cla.Array(queue, 3072, np.float32, data=whole.data.get_sub_region(4096, 3072 * 4))
    axpy(alpha=1, x=whole[:3072], y=whole[:3072], out=tail)
    assert_array_equal(tail.get(), 2 * values[:3072])


@with_opencl_arrays
def test_offsets_and_padded_rows_need_no_copy(axpy, compiled, queue, monkeypatch):
    monkeypatch.delattr(opencl_call, "rearrange")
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


def test_it_pickles_after_use(axpy, put):
    axpy(alpha=1, x=put(X), y=Y)
    assert_array_equal(get(pickle.loads(pickle.dumps(axpy))(alpha=1, x=put(X), y=Y)["out"]), X + Y)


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
