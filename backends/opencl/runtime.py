"""The OpenCL Runtime, and the Caller that `Compiled` uses for pyopencl's arrays."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import pyopencl as cl

from loopwright.backends.arguments import sizes_among
from loopwright.backends.caller import CallPlan, Values
from loopwright.backends.device import Device
from loopwright.backends.limits import only
from loopwright.backends.opencl.build import (
    Launches,
    build_ahead,
    build_once,
    build_options,
    compiled_at_launch,
    source_for,
)
from loopwright.backends.opencl.call import OpenCLCaller
from loopwright.backends.program import Program
from loopwright.backends.runtime import Buffer, buffers_for
from loopwright.backends.sizes import Sizes
from loopwright.common.errors import DeviceError, OutOfMemory, OutOfResources

# Not OUT_OF_RESOURCES, which is also how NVIDIA's driver reports an illegal address.
_PASSING: dict[int, type[DeviceError]] = {
    cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE: OutOfMemory,
    cl.status_code.OUT_OF_HOST_MEMORY: OutOfMemory,
    cl.status_code.DEVICE_NOT_AVAILABLE: OutOfResources,
}


class OpenCLRuntime:
    """See `Runtime`. On a user's queue that has no profiling, runs are timed by the host's clock."""

    def __init__(self, device: Device, queue: cl.CommandQueue) -> None:
        self.device = device
        self.queue = queue

    @contextlib.contextmanager
    def _trying_to(self, action: str) -> Iterator[None]:
        try:
            yield
        except cl.Error as error:
            kind = _PASSING.get(getattr(error, "code", 0), DeviceError)
            raise kind(f"{self.device.name} could not {action}: {error}") from None

    @functools.cached_property
    def _tick(self) -> float:
        """Seconds in one unit of an event's times. That should be a nanosecond, but on Apple's GPUs it is 125/3."""
        return measured_tick(self._stamp) if self.device.kind == "gpu" else 1e-9

    def _stamp(self) -> int:
        (event := cl.enqueue_copy(self.queue, self.allocate(4), self.allocate(4), byte_count=4)).wait()
        return int(event.profile.end)

    def allocate(self, nbytes: int) -> Buffer:
        if nbytes > self.device.max_array_bytes:
            raise DeviceError(
                f"an array needs {nbytes} bytes, the limit on {self.device.name} is {self.device.max_array_bytes}."
            )
        with self._trying_to(f"allocate {nbytes} bytes"):
            return cl.Buffer(self.queue.context, cl.mem_flags.READ_WRITE, max(1, nbytes))

    def borrow(self, host: np.ndarray, is_written: bool) -> Buffer | None:
        if self.device.kind != "cpu" or not 0 < host.nbytes <= self.device.max_array_bytes:
            return None
        access = cl.mem_flags.READ_WRITE if is_written else cl.mem_flags.READ_ONLY
        with self._trying_to(f"use {host.nbytes} bytes in place"):
            return cl.Buffer(self.queue.context, access | cl.mem_flags.USE_HOST_PTR, hostbuf=host)

    def view(self, buffer: Buffer, offset: int, nbytes: int) -> Buffer:
        if nbytes == 0:  # OpenCL has no empty buffers.
            return self.allocate(0)
        with self._trying_to(f"take {nbytes} bytes of a buffer from {offset}"):
            return buffer.get_sub_region(offset, nbytes)

    def write(self, buffer: Buffer, host: np.ndarray, offset: int = 0) -> None:
        if host.nbytes:
            with self._trying_to(f"take in {host.nbytes} bytes"):
                cl.enqueue_copy(self.queue, buffer, host, dst_offset=offset).wait()

    def read(self, buffer: Buffer, host: np.ndarray, offset: int = 0) -> None:
        if host.nbytes:
            with self._trying_to(f"give back {host.nbytes} bytes"):
                cl.enqueue_copy(self.queue, host, buffer, src_offset=offset).wait()

    def copy(self, destination: Buffer, source: Buffer, nbytes: int) -> None:
        if nbytes:
            with self._trying_to(f"copy {nbytes} bytes"):
                cl.enqueue_copy(self.queue, destination, source, byte_count=nbytes).wait()

    def build(self, program: Program, sizes: Mapping[str, int]) -> bytes:
        return build_ahead(self.queue, program, self.device, sizes)

    def bind(self, program: Program, values: Mapping[str, Any], binary: bytes | None = None) -> Callable[[], float]:
        queue, sizes = self.queue, sizes_among(program, values)
        options = build_options(program, self.device, sizes)
        held = {**values, **buffers_for(self, program, values, sizes)}
        with self._trying_to(f"load {program.name}"):
            built = build_once(queue.context, queue.device, binary or source_for(program, self.device), options)
            launches = Launches(built, program, sizes)
        has_clock = queue.properties & cl.command_queue_properties.PROFILING_ENABLE
        pauses = compiled_at_launch(program, self.device, sizes)

        def run() -> float:
            with self._trying_to(f"run {program.name}"):
                launches.set_arguments(held, {})
                start = time.perf_counter()
                try:
                    events = launches.enqueue(queue, [])
                    if not events:
                        return 0.0
                    events[-1].wait()
                except BaseException:
                    queue.finish()  # The caller may go on to free borrowed memory.
                    raise
                if not has_clock:
                    return time.perf_counter() - start
                seconds = self._tick * _ticks(events, pauses)
                pauses.clear()
                return seconds

        return run


def measured_tick(stamp: Callable[[], int]) -> float:
    """A nanosecond, unless the host's clock rules that out. `stamp` reads the device's clock."""

    def reading() -> tuple[float, int, float]:
        tries = [(time.perf_counter(), stamp(), time.perf_counter()) for _ in range(5)]
        return min(tries, key=lambda each: each[2] - each[0])

    first = reading()
    time.sleep(0.05)
    last = reading()
    least, ticks, most = last[0] - first[2], last[1] - first[1], last[2] - first[0]
    return 1e-9 if ticks <= 0 or least / 2 < 1e-9 * ticks < 2 * most else (least + most) / 2 / ticks


def _ticks(events: list[cl.Event], pauses: set[int]) -> int:
    """From the first launch's start to the last one's end, less the wait before each launch that is in `pauses`."""
    waits = sum(events[number].profile.start - events[number - 1].profile.end for number in pauses if number)
    return events[-1].profile.end - events[0].profile.start - waits


def queue_at(place: cl.CommandQueue | cl.Context, own: Any) -> cl.CommandQueue:
    """Arrays that have only a context run on the queue that the kernel was compiled for, if that is in it."""
    if isinstance(place, cl.CommandQueue):
        return place
    return own if isinstance(own, cl.CommandQueue) and own.context == place else cl.CommandQueue(place)


class QueueCaller(OpenCLCaller):
    def __init__(self, program: Program, defaults: Sizes, queue: cl.CommandQueue, device: Device) -> None:
        super().__init__(program, defaults, only(program, device), queue, device)

    def build(self, program: Program, sizes: Sizes, with_offsets: bool) -> cl.Program:
        source = source_for(program, self._device, with_offsets=with_offsets)
        return build_once(
            self._queue.context, self._queue.device, source, build_options(program, self._device, sizes, with_offsets)
        )

    def run(self, plan: CallPlan, values: Values) -> Values:
        try:
            return super().run(plan, values)
        except cl.Error as error:
            raise DeviceError(f"{self._device.name} could not run {self._interface.name}: {error}") from None
