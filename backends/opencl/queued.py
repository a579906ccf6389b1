"""Calls on a queue that the caller names, as under loopy's executor: of OpenCL code, or of the native device's."""

import threading
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pyopencl as cl
import pyopencl.array as cla

from loopwright.backends.arguments import ArrayLayout
from loopwright.backends.call import Compiled
from loopwright.backends.caller import Allocator, Caller, Launcher, Values
from loopwright.backends.device import NATIVE, Device
from loopwright.backends.devices import resolve
from loopwright.backends.opencl.arrays import allocator_for, rearrange
from loopwright.backends.opencl.host_access import HostAccess
from loopwright.backends.opencl.runtime import QueueCaller, queue_at
from loopwright.backends.program import Program
from loopwright.backends.sizes import Sizes
from loopwright.common.errors import InputError


class _Request(threading.local):
    """What this thread's call asks for, beyond the kernel's arguments."""

    allocator: Callable[[int], Any] | None = None


class NativeOnQueues(Compiled):
    """The native device's code, which also takes pyopencl's arrays and works in their buffers."""

    def _caller_at(self, place: Any) -> Caller:
        if not isinstance(place, cl.CommandQueue | cl.Context):
            return super()._caller_at(place)
        return _MappedCaller(self.program, self._sizes, queue_at(place, self._device), None, super()._caller_at(None))


class OnQueue(Compiled):
    """Calls on one pyopencl queue, wherever their arrays are."""

    def __init__(self, program: Program, queue: cl.CommandQueue, sizes: Mapping[str, int]) -> None:
        if program.target == "cuda":
            raise InputError(f"{program.name} was generated for CUDA, and cannot take pyopencl's arrays.")
        super().__init__(program, queue, sizes)
        self._request = _Request()

    def enqueue(self, allocator: Any, out_host: bool, args: Mapping[str, Any]) -> tuple[cl.Event, Values]:
        """The event of its end, and the outputs. New ones come from `allocator`. With `out_host` all are NumPy's."""
        queue, self._request.allocator = self._device, allocator
        outputs = self(**args)
        on_device = {name: array for name, array in outputs.items() if isinstance(array, cla.Array)}
        # Where it can be, the event is the launch's own, which can be profiled.
        events = [array.events[-1] for array in on_device.values() if array.events]
        event = events[0] if len(set(map(id, events))) == 1 else cl.enqueue_marker(queue)
        if out_host:
            outputs |= {name: fetched(queue, array) for name, array in on_device.items()}
        return event, outputs

    def _place_of(self, args: Values) -> Any:
        return self._device

    def _caller_at(self, place: Any) -> Caller:
        if self.program.target == "c":
            return _MappedCaller(self.program, self._sizes, place, self._request, super()._caller_at(None))
        return _AllocatingCaller(self.program, self._sizes, place, resolve(place), self._request)


class _AllocatingCaller(QueueCaller):
    """New outputs are on the device, and come from the allocator in `request`, if there is one."""

    fetches = False

    def __init__(
        self, program: Program, defaults: Sizes, queue: cl.CommandQueue, device: Device, request: _Request | None
    ) -> None:
        super().__init__(program, defaults, queue, device)
        self._request = request

    def allocator(self, layout: ArrayLayout) -> Allocator:
        allocate, request = allocator_for(self._queue, layout), self._request
        return lambda like: allocate(request or like)


class _MappedCaller(_AllocatingCaller):
    """The `host` caller's code, run on mapped buffers."""

    def __init__(
        self, program: Program, defaults: Sizes, queue: cl.CommandQueue, request: _Request | None, host: Caller
    ) -> None:
        super().__init__(program, defaults, queue, resolve(NATIVE), request)
        self._host, self._access = host, HostAccess(queue)

    def launcher(self, program: Program, sizes: Sizes) -> Launcher:
        run, access = self._host.launcher(program, sizes), self._access
        outputs, from_base = self._outputs, self._from_base

        def launch(values: Values, addresses: dict[str, int]) -> None:
            def run_at(starts: dict[str, int]) -> None:
                for name in addresses:
                    starts[name] = starts.get(name, 0) + (0 if name in from_base else values[name].offset)
                run(values, starts)

            done = access.run({name: values[name] for name in addresses}, outputs, run_at)
            for name in outputs:
                values[name].events[:] = [done]

        return launch


def fetched(queue: cl.CommandQueue, array: cla.Array) -> np.ndarray:
    """A copy on the host, of an array that may have gaps, or no queue."""
    if array.size and not array.flags.forc:
        rearrange(queue, dense := cla.empty(queue, array.shape, array.dtype), array)
        array = dense
    return array.get(queue) if array.size else np.empty(array.shape, array.dtype)
