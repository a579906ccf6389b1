"""Work that the host does in pyopencl's arrays, in its turn among the commands of a queue."""

import concurrent.futures
import os
import time
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
import pyopencl as cl
import pyopencl.array as cla
from pyopencl.tools import first_arg_dependent_memoize

_PATIENCE = 1.0
"""Seconds to wait for the queue. After that it may be waiting for an event that our caller has yet to set."""
_SPIN = 3e-4
"""Seconds to wait without sleeping. An idle queue answers sooner than the shortest sleep ends."""
_MOST_KEPT_BYTES = 16 << 20
"""A larger buffer is mapped at each call, which costs far less than to read it."""
_SWEEP_BYTES, _LEAST_BYTES = 8 << 20, 16 << 10

_STATUS, _COMPLETE = cl.event_info.COMMAND_EXECUTION_STATUS, cl.command_execution_status.COMPLETE

_later = concurrent.futures.ThreadPoolExecutor(thread_name_prefix="loopwright")


class HostAccess:
    def __init__(self, queue: cl.CommandQueue) -> None:
        self._queue, self._known = queue, _addresses_in(queue.context)
        self._is_in_order = not queue.properties & cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE

    def run(
        self, arrays: Mapping[str, cla.Array], written: Collection[str], work: Callable[[dict[str, int]], None]
    ) -> cl.Event:
        """`work` gets the address of the buffer of each array that has elements. The event is that of its end."""
        queue, known = self._queue, self._known
        if earlier := [event for array in arrays.values() for event in array.events if _is_pending(event)]:
            cl.enqueue_barrier(queue, earlier)
        if not self._is_in_order:
            cl.enqueue_barrier(queue)
        starts: dict[str, int] = {}
        mapped: dict[int, tuple[int, Any]] = {}
        try:
            for name in (*written, *arrays):  # A buffer is mapped once, so first for those that write to it.
                if name in starts or not arrays[name].size:
                    continue
                if isinstance(buffer := arrays[name].base_data, cl.SVMPointer):
                    handle = start = buffer.svm_ptr
                else:
                    handle = buffer.int_ptr
                    start = known and known.address(handle)
                if not (known and start):
                    if handle not in mapped:
                        mapped[handle] = self._map(buffer, name in written)
                    start = mapped[handle][0]
                starts[name] = start
            done = _run_in_turn(queue, lambda: work(starts))
        finally:
            for _, mapping in mapped.values():
                mapping.release(queue)
        return cl.enqueue_marker(queue) if mapped else done

    def _map(self, buffer: Any, is_written: bool) -> tuple[int, Any]:
        """The address holds once the queue has done what is now in it."""
        queue, flags = self._queue, cl.map_flags.READ | (cl.map_flags.WRITE if is_written else 0)
        if isinstance(buffer, cl.SVMPointer):
            return buffer.svm_ptr, buffer.map(queue, flags=flags, is_blocking=False)
        host, _ = cl.enqueue_map_buffer(queue, buffer, flags, 0, (buffer.size,), np.uint8, is_blocking=False)
        start = host.ctypes.data
        if self._known:
            self._known.add(buffer, start)
        return start, host.base


class _Addresses:
    """Of the buffers that have been mapped, in a context where they are the host's own memory and so stay put.

    To map one is a command, which takes longer than a small kernel does. Each buffer here is held, so that no other can
    get its handle. Those that nobody else holds are let go whenever some megabytes of new ones have come.
    """

    def __init__(self) -> None:
        self._by_handle: dict[int, tuple[int, cl.Buffer]] = {}
        self._new_bytes = 0

    def address(self, handle: int) -> int | None:
        entry = self._by_handle.get(handle)
        return entry[0] if entry else None

    def add(self, buffer: Any, address: int) -> None:
        if self._new_bytes > _SWEEP_BYTES:
            entries = self._by_handle.copy().items()  # Other threads may add to it.
            self._by_handle = {handle: entry for handle, entry in entries if entry[1].reference_count > 1}
            self._new_bytes = 0
        self._new_bytes += max(size := buffer.size, _LEAST_BYTES)
        if size <= _MOST_KEPT_BYTES and not buffer.flags & cl.mem_flags.USE_HOST_PTR:
            self._by_handle[buffer.int_ptr] = address, cl.Buffer.from_int_ptr(buffer.int_ptr)


@first_arg_dependent_memoize
def _addresses_in(context: cl.Context) -> _Addresses | None:
    """None unless a mapping is the buffer itself: it shows what the device writes, with no copy back."""
    if len(context.devices) > 1 or not context.devices[0].type & cl.device_type.CPU:
        return None
    queue, buffer = cl.CommandQueue(context), cl.Buffer(context, cl.mem_flags.READ_WRITE, 4096)
    host, _ = cl.enqueue_map_buffer(queue, buffer, cl.map_flags.READ, 0, (buffer.size,), np.uint8)
    with host.base:
        cl.enqueue_copy(queue, buffer, other := ~host)
        return _Addresses() if np.array_equal(host, other) else None


def _is_pending(event: cl.Event) -> bool:
    return event.get_info(_STATUS) > _COMPLETE


def _run_in_turn(queue: cl.CommandQueue, work: Callable[[], None]) -> cl.Event:
    """Hold the queue while `work` runs: in this thread if the queue soon catches up, and else in another."""
    ready = cl.enqueue_marker(queue)
    queue.flush()
    began = time.monotonic()
    while (is_held_up := _is_pending(ready)) and (waited := time.monotonic() - began) < _PATIENCE:
        os.sched_yield() if waited < _SPIN else time.sleep(waited / 16)

    def wait_and_work() -> None:
        ready.wait()  # Raises if an earlier command failed.
        work()

    if not is_held_up:
        wait_and_work()
        return ready
    gate = cl.UserEvent(queue.context)
    done = cl.enqueue_barrier(queue, [gate])
    failed = cl.status_code.EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST
    future = _later.submit(wait_and_work)
    future.add_done_callback(lambda ended: gate.set_status(failed if ended.exception() else _COMPLETE))
    return done
