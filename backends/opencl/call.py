"""Calls on pyopencl's arrays: no copy and no wait, on one queue. Exported modules carry a copy."""

import operator
import threading
from abc import abstractmethod
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyopencl as cl
import pyopencl.array as cla

from loopwright.backends.arguments import ArrayLayout, layout_of, temporary_bytes
from loopwright.backends.caller import Allocator, Caller, Choose, Launcher, Values
from loopwright.backends.device import Device
from loopwright.backends.forks import use_driver
from loopwright.backends.numpy_arrays import pack, unpack
from loopwright.backends.opencl.arrays import address, allocator_for, from_image, rearrange
from loopwright.backends.opencl.build import Launches
from loopwright.backends.program import Array, Program
from loopwright.backends.sizes import Sizes
from loopwright.common.errors import InputError

_signature = operator.attrgetter("shape", "strides", "dtype", "queue", "context")


class OpenCLCaller(Caller):
    """Calls take turns with its temporaries."""

    array_type = cla.Array
    driver = "OpenCL"
    keeps_gaps = True

    def __init__(
        self, interface: Program, defaults: Sizes, choose: Choose, queue: cl.CommandQueue, device: Device
    ) -> None:
        use_driver("OpenCL")
        super().__init__(interface, defaults, choose)
        self._queue, self._device = queue, device
        self._is_in_order = not queue.properties & cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE
        self._lock = threading.Lock()
        self._temporaries: dict[str, cl.Buffer] = {}
        self._last_launch: list[cl.Event] = []
        self._from_base = {array.name for array in interface.arrays if array.offset}
        self.signature = _signature
        if any(array.is_constant or array.offset or array.members for array in interface.arrays):
            self.signature = lambda value: (_signature(value), self._is_large(value), self._placement(value))

    def _placement(self, value: cla.Array) -> int:
        """As much of an array's offset as a plan depends on."""
        return value.offset if self._from_base else value.offset % value.dtype.itemsize

    @abstractmethod
    def build(self, program: Program, sizes: Sizes, with_offsets: bool) -> cl.Program:
        """See `source_text.with_additions` for the offsets."""

    def __call__(self, args: Values) -> Values:
        images = {name: value for name, value in args.items() if isinstance(value, cl.Image) and name in self._arrays}
        if images:
            use_driver("OpenCL")
        return super().__call__(args | {n: from_image(self._queue, self._arrays[n], images[n]) for n in images})

    def holds(self, value: Any) -> bool:
        return isinstance(value, cla.Array)

    def describe(self, array: Array, value: Any) -> tuple[ArrayLayout, bool]:
        if value.context != self._queue.context:
            raise InputError(f"{array.name!r} is in another OpenCL context than the call's queue. Use one for all.")
        is_split = array.members and value.offset % value.dtype.itemsize  # The kernel counts in whole structs.
        return layout_of(value), not (is_split or (array.is_constant and self._is_large(value)))

    def offset(self, array: Array, value: Any) -> int:
        if value.offset % value.dtype.itemsize:
            raise InputError(f"{array.name!r} starts in the middle of an element of its buffer. Pass a copy.")
        return value.offset // value.dtype.itemsize

    def copy_of(self, name: str, value: Any, layout: ArrayLayout) -> Any:
        if self.holds(value) and self._arrays[name].declared_lengths is None and layout.extent > value.size:
            raise InputError(f"{name!r} has gaps and no shape in the kernel, so it cannot be copied. Pass a copy.")
        if not (name in self._from_base and self.holds(value) and value.offset and value.size):
            return super().copy_of(name, value, layout)
        memory = cl.Buffer(self._queue.context, cl.mem_flags.READ_WRITE, value.offset + layout.nbytes)
        place = {"data": memory, "offset": value.offset, "strides": layout.strides}
        self.assign(copy := cla.Array(self._queue, layout.shape, layout.dtype, **place), value)
        return copy

    def _is_large(self, value: cla.Array) -> bool:
        """The limit on constant memory applies to the whole buffer."""
        return bool(value.size and value.base_data.size > self._device.constant_bytes)

    def locate(self, names: Iterable[str], values: Values) -> dict[str, int]:
        return {name: address(values[name]) for name in names}

    def allocator(self, layout: ArrayLayout) -> Allocator:
        return allocator_for(self._queue, layout)

    def assign(self, destination: Any, source: Any) -> None:
        """An array that comes from the host, or goes there, is one of our own, and so fills its buffer."""
        queue = self._queue
        if not destination.size:
            return
        if isinstance(source, int):
            zeros = np.zeros(layout_of(destination).nbytes, np.uint8)
            destination.add_event(cl.enqueue_copy(queue, destination.base_data, zeros))
        elif isinstance(source, np.ndarray):
            cl.enqueue_copy(queue, destination.base_data, pack(source, layout_of(destination))).wait()
        elif isinstance(destination, np.ndarray):
            with unpack(destination, layout_of(source)) as memory:
                cl.enqueue_copy(queue, memory, source.base_data, wait_for=source.events)
        else:
            rearrange(queue, destination, source)

    def launcher(self, program: Program, sizes: Sizes) -> Launcher:
        queue, temporaries, needed = self._queue, self._temporaries, temporary_bytes(program, sizes)
        variants: dict[bool, Launches] = {}

        def launch(values: Values, addresses: dict[str, int]) -> None:
            buffers, offsets, earlier = values.copy(), {}, []
            for name in addresses:
                array = values[name]
                buffers[name] = array.base_data
                earlier += array.events
                if array.offset and name not in self._from_base:
                    offsets[name] = array.offset
            with self._lock:
                if (launches := variants.get(with_offsets := bool(offsets))) is None:
                    built = self.build(program, sizes, with_offsets)
                    launches = variants[with_offsets] = Launches(built, program, sizes, with_offsets)
                for name, nbytes in needed.items():
                    if name not in temporaries or temporaries[name].size < nbytes:
                        temporaries[name] = cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, max(1, nbytes))
                    buffers[name] = temporaries[name]
                if self._is_in_order:
                    wait_for = [] if earlier == self._last_launch else earlier  # Drivers are slower with a wait list.
                else:
                    wait_for = earlier + self._last_launch if temporaries else earlier
                launches.set_arguments(buffers, offsets)
                (event,) = self._last_launch = launches.enqueue(queue, wait_for)[-1:] or [
                    cl.enqueue_marker(queue, wait_for)
                ]
            for name in self._outputs:
                _supersede(values[name].events, earlier, event)

        return launch


def _supersede(events: list[cl.Event], earlier: list[cl.Event], event: cl.Event) -> None:
    """Put `event` in place of those that it waits for. pyopencl's `add_event` blocks to keep the list short."""
    events.append(event)
    for old in events[:-1]:
        if old in earlier:
            try:  # noqa: SIM105  `suppress` would add a microsecond to each launch.
                events.remove(old)
            except ValueError:  # Another thread has removed it, through a view of the same array.
                pass
