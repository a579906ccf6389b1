"""Calls on a queue that the caller names, as under loopy's executor: of OpenCL code, or of the native device's."""

import concurrent.futures
import os
import threading
import time
from collections.abc import Callable, Iterable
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
_SPIN = 1e-3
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
        queue, run = self._queue, self._host.launcher(program, sizes)

        def launch(values: Values, addresses: dict[str, int]) -> None:
            arrays = {name: values[name] for name in addresses if values[name].size}
            earlier = [event for array in arrays.values() for event in array.events]
            written = {_identity(arrays[name].base_data) for name in self._outputs if name in arrays}
            buffers = {_identity(array.base_data): array.base_data for array in arrays.values()}
            cl.enqueue_barrier(queue, earlier)
            maps = {key: _mapped(queue, buffer, key in written) for key, buffer in buffers.items()}
            at = dict.fromkeys(addresses, 0)
            for name, array in arrays.items():
                at[name] = maps[_identity(array.base_data)][0] + (0 if name in self._from_base else array.offset)
            try:
                _run_after(queue, cl.enqueue_marker(queue), lambda: run(values, at))
            finally:
                for _, mapping in maps.values():
                    mapping.release(queue)
            done = cl.enqueue_marker(queue)
            for name in self._outputs:
                values[name].events[:] = [done]

        return launch


def _identity(buffer: Any) -> int:
    return buffer.svm_ptr if isinstance(buffer, cl.SVMPointer) else buffer.int_ptr


def _mapped(queue: cl.CommandQueue, buffer: Any, is_written: bool) -> tuple[int, Any]:
    """Where the buffer will be once the queue gets there, and the mapping to release."""
    flags = cl.map_flags.READ | (cl.map_flags.WRITE if is_written else 0)
    if isinstance(buffer, cl.SVMPointer):
        return buffer.svm_ptr, buffer.map(queue, flags=flags, is_blocking=False)
    host, _ = cl.enqueue_map_buffer(queue, buffer, flags, 0, (buffer.size,), np.uint8, is_blocking=False)
    return host.ctypes.data, host.base


def _run_after(queue: cl.CommandQueue, ready: cl.Event, run: Callable[[], None]) -> None:
    """Hold the queue while `run` runs: in this thread if `ready` comes soon, and else in another."""
    queue.flush()
    began = time.monotonic()
    while ready.command_execution_status > _STATUS.COMPLETE and (waited := time.monotonic() - began) < _PATIENCE:
        time.sleep(waited / 16) if waited > _SPIN else os.sched_yield()
    if ready.command_execution_status <= _STATUS.COMPLETE:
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
