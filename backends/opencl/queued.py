"""Calls on a queue that the caller names, as under loopy's executor: of OpenCL code, or of the native device's."""

import concurrent.futures
import contextlib
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import pyopencl as cl
import pyopencl.array as cla

from loopwright.backends.arguments import ArrayLayout
from loopwright.backends.caller import Allocator, Caller, Launcher, Values
from loopwright.backends.device import Device
from loopwright.backends.opencl.arrays import allocator_for, rearrange
from loopwright.backends.opencl.runtime import QueueCaller
from loopwright.backends.program import Program
from loopwright.backends.sizes import Sizes

_PATIENCE = 1.0
"""Seconds to wait for the queue. After that it may be waiting for an event that our caller has yet to set."""
_STATUS = cl.command_execution_status

_later = concurrent.futures.ThreadPoolExecutor(thread_name_prefix="loopwright")


class Request(threading.local):
    """What this thread's call asks for, beyond the kernel's arguments."""

    allocator: Callable[[int], Any] | None = None


class AllocatingCaller(QueueCaller):
    """New outputs are on the device, and come from the allocator in `request`."""

    fetches = False

    def __init__(
        self, program: Program, defaults: Sizes, queue: cl.CommandQueue, device: Device, request: Request
    ) -> None:
        super().__init__(program, defaults, queue, device)
        self._request = request

    def allocator(self, layout: ArrayLayout) -> Allocator:
        allocate = allocator_for(self._queue, layout)
        return lambda like: allocate(self._request)


class MappedCaller(AllocatingCaller):
    """The `host` caller's code, run on mapped buffers. A CPU's are mapped where they lie."""

    def __init__(
        self, program: Program, defaults: Sizes, queue: cl.CommandQueue, device: Device, request: Request, host: Caller
    ) -> None:
        super().__init__(program, defaults, queue, device, request)
        self._host = host

    def launcher(self, program: Program, sizes: Sizes) -> Launcher:
        queue, run, mapper = self._queue, self._host.launcher(program, sizes), _Mapper(self._queue)

        def launch(values: Values, addresses: dict[str, int]) -> None:
            arrays = {name: values[name] for name in addresses if values[name].size}
            if earlier := [event for array in arrays.values() for event in array.events if _is_pending(event)]:
                cl.enqueue_barrier(queue, earlier)
            elif not self._is_in_order:
                cl.enqueue_barrier(queue)
            with mapper.mapped({name: array.base_data for name, array in arrays.items()}, self._outputs) as starts:
                at = {name: starts[name] + (name not in self._from_base) * each.offset for name, each in arrays.items()}
                _run_after(queue, cl.enqueue_marker(queue), lambda: run(values, dict.fromkeys(addresses, 0) | at))
            done = cl.enqueue_marker(queue)
            for name in self._outputs:
                values[name].events[:] = [done]

        return launch


class _Mapper:
    """Gives the host's addresses of buffers.

    To map one is a command, which costs PoCL 20 to 100 us, and generated kernels have dozens of constant arrays. So
    where buffers are seen to be the host's own memory, one that comes in successive calls is mapped no more.
    """

    def __init__(self, queue: cl.CommandQueue) -> None:
        self._queue, self._is_shared = queue, _shares_memory(queue)
        self._seen: Collection[int] = ()
        self._kept: dict[int, tuple[int, cl.Buffer]] = {}
        """By handle. Each is held until a call goes without it, so that no other buffer can get its handle."""

    @contextlib.contextmanager
    def mapped(self, buffers: Mapping[str, Any], written: Collection[str]) -> Iterator[dict[str, int]]:
        """The addresses hold once the queue has done what is now in it."""
        handles = {name: each.svm_ptr if _is_svm(each) else each.int_ptr for name, each in buffers.items()}
        changed, before, kept, starts = {handles.get(name) for name in written}, self._kept, {}, {}
        with contextlib.ExitStack() as stack:
            for handle, buffer in {handles[name]: buffer for name, buffer in buffers.items()}.items():
                if handle in before:
                    starts[handle], _ = kept[handle] = before[handle]
                elif self._is_shared and _is_svm(buffer):
                    starts[handle] = handle
                else:
                    starts[handle] = self._map(buffer, handle in changed, stack)
                    if self._is_shared and handle in self._seen and not buffer.flags & cl.mem_flags.USE_HOST_PTR:
                        kept[handle] = starts[handle], cl.Buffer.from_int_ptr(handle)
            self._seen, self._kept = starts, kept
            yield {name: starts[handle] for name, handle in handles.items()}

    def _map(self, buffer: Any, is_written: bool, stack: contextlib.ExitStack) -> int:
        queue, flags = self._queue, cl.map_flags.READ | (cl.map_flags.WRITE if is_written else 0)
        if _is_svm(buffer):
            stack.callback(buffer.map(queue, flags=flags, is_blocking=False).release, queue)
            return buffer.svm_ptr
        host, _ = cl.enqueue_map_buffer(queue, buffer, flags, 0, (buffer.size,), np.uint8, is_blocking=False)
        stack.callback(host.base.release, queue)
        return host.ctypes.data


def _is_svm(buffer: Any) -> bool:
    return isinstance(buffer, cl.SVMPointer)


def _shares_memory(queue: cl.CommandQueue) -> bool:
    """Whether a mapping is the buffer itself: it shows what the device writes, with no copy back."""
    if not queue.device.type & cl.device_type.CPU or len(queue.context.devices) > 1:
        return False
    own, buffer = cl.CommandQueue(queue.context), cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, 4096)
    host, _ = cl.enqueue_map_buffer(own, buffer, cl.map_flags.READ, 0, (buffer.size,), np.uint8)
    with host.base:
        cl.enqueue_copy(own, buffer, other := ~host)
        return np.array_equal(host, other)


def _is_pending(event: cl.Event) -> bool:
    return event.command_execution_status > _STATUS.COMPLETE


def _run_after(queue: cl.CommandQueue, ready: cl.Event, run: Callable[[], None]) -> None:
    """Hold the queue while `run` runs: in this thread if `ready` comes soon, and else in another."""
    queue.flush()
    began = time.monotonic()
    while _is_pending(ready) and (waited := time.monotonic() - began) < _PATIENCE:
        time.sleep(waited / 16)
    if not _is_pending(ready):
        ready.wait()  # Raises if an earlier command failed.
        run()
        return
    gate = cl.UserEvent(queue.context)
    cl.enqueue_barrier(queue, [gate])

    def wait_and_run() -> None:
        ready.wait()
        run()

    failed = cl.status_code.EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST
    future = _later.submit(wait_and_run)
    future.add_done_callback(lambda done: gate.set_status(failed if done.exception() else _STATUS.COMPLETE))


def last_event(queue: cl.CommandQueue, outputs: Iterable[cla.Array]) -> cl.Event:
    """After which all of `outputs` are complete. Where it can be, that is the launch's own, which can be profiled."""
    events = [event for array in outputs for event in array.events[-1:]]
    return events[0] if events and all(event is events[0] for event in events) else cl.enqueue_marker(queue)


def fetched(queue: cl.CommandQueue, array: cla.Array) -> np.ndarray:
    """A copy on the host, of an array that may have gaps, or no queue."""
    if array.size and not array.flags.forc:
        rearrange(queue, dense := cla.empty(queue, array.shape, array.dtype), array)
        array = dense
    return array.get(queue) if array.size else np.empty(array.shape, array.dtype)
