"""The user's call on pyopencl arrays. All that depends only on shapes is worked out once, and kept."""

import functools
import threading
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyopencl as cl
import pyopencl.array as cla

from loopwright.backends import host, opencl_arrays
from loopwright.backends.devices import resolve
from loopwright.backends.errors import DeviceError, InputError
from loopwright.backends.opencl_build import Launches, build_once, build_options, pointee_bytes, source_with_offsets
from loopwright.backends.plan import layout_of, make_plan, temporary_bytes, to_scalar
from loopwright.backends.program import Program, Scalar
from loopwright.backends.sizes import Sizes, walk

MAX_QUEUES = 8
MAX_PLANS = 64
"""For each queue."""


class DeviceCall:
    """`Compiled`'s work when an argument is a pyopencl array."""

    def __init__(self, program: Program, device: Any, defaults: Sizes) -> None:
        self._program = program
        self._own_queue = device if isinstance(device, cl.CommandQueue) else None
        self._arrays = {array.name: array for array in program.arrays}
        self._sizes = {arg.name: arg for arg in program.arguments if isinstance(arg, Scalar) and arg.is_size}
        self._stream = functools.lru_cache(MAX_QUEUES)(lambda queue: _Stream(program, queue, defaults))
        self._new_queue = functools.lru_cache(MAX_QUEUES)(cl.CommandQueue)

    def __call__(self, args: dict[str, Any], first: cla.Array) -> dict[str, Any]:
        """Run on the queue of `first`, which is one of the arguments."""
        queue, context = first.queue, first.context
        if queue is None:
            own = self._own_queue
            queue = own if own is not None and own.context == context else self._new_queue(context)
        key: list[Any] = []
        hosts = {}
        for name, value in args.items():
            if name not in self._arrays:
                key += name, to_scalar(self._sizes[name], value) if name in self._sizes else None
            elif isinstance(value, cla.Array):
                if value.context is not context and value.context != context:
                    raise InputError(f"{name!r} is in another OpenCL context than the other arrays. Use one for all.")
                key += name, value.shape, value.strides, value.dtype
            else:
                hosts[name] = value = host.as_host_array(self._arrays[name], value)
                key += name, value.shape, value.dtype
        if hosts:
            host.check_outputs_apart(self._program, hosts)
        try:
            stream = self._stream(queue)
            with stream.lock:
                return stream.prepare(tuple(key), args, hosts).run(stream, args, hosts, first.allocator)
        except cl.Error as error:
            raise DeviceError(f"{queue.device.name} could not run {self._program.name}: {error}") from None


class _Stream:
    """What is kept for one queue. Calls on it take turns with its temporaries, and other queues have their own."""

    def __init__(self, program: Program, queue: cl.CommandQueue, defaults: Sizes) -> None:
        self.program = program
        self.queue = queue
        self.defaults = defaults
        self.device = resolve(queue)
        self.lock = threading.Lock()
        self.plans: dict[tuple[Any, ...], _Prepared] = {}
        self.temporaries: dict[str, cl.Buffer] = {}
        self.is_in_order = not queue.properties & cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE
        self.latest: list[cl.Event] = []

    def prepare(self, key: tuple[Any, ...], args: dict[str, Any], hosts: dict[str, np.ndarray]) -> "_Prepared":
        prepared = self.plans.get(key)
        if prepared is None:
            prepared = _Prepared(self, args | hosts)
            for name, nbytes in temporary_bytes(self.program, prepared.sizes).items():
                if name not in self.temporaries or self.temporaries[name].size < nbytes:
                    self.temporaries[name] = cl.Buffer(self.queue.context, cl.mem_flags.READ_WRITE, max(1, nbytes))
            if len(self.plans) >= MAX_PLANS:
                del self.plans[next(iter(self.plans))]
            self.plans[key] = prepared
        return prepared


class _Prepared:
    """A call with given shapes and strides, checked and ready to repeat."""

    def __init__(self, stream: _Stream, args: Mapping[str, Any]) -> None:
        program = stream.program
        self.sizes, self._layouts = make_plan(program, stream.device, args, stream.defaults)
        self._launches: dict[bool, Launches] = {}
        self._outputs = [array.name for array in program.arrays if array.is_output]
        # Where a sum is empty or a launch is skipped, the kernel may leave outputs unwritten.
        has_empty = any(layout.nbytes == 0 for layout in self._layouts.values())
        self._clears = has_empty or next(walk(program, self.sizes), None) is None

        self._new: list[tuple[str, cla.Array, int]] = []
        self._misplaced: list[str] = []
        self._units: dict[str, int] = {}
        self._constants: list[str] = []
        reaches = {}
        for array in program.arrays:
            name, layout = array.name, self._layouts[array.name]
            if name not in args:
                model = opencl_arrays.empty(stream.queue, layout, allocator=lambda nbytes: ())
                model.base_data = None
                self._new.append((name, model, layout.nbytes))
            elif isinstance(args[name], cla.Array):
                given = layout_of(args[name])
                if array.is_output and given.folds:
                    raise InputError(f"{name!r} is written to, but its strides put several elements in one place.")
                if layout.matches(given):
                    self._units[name] = pointee_bytes(layout.dtype)
                    self._constants += [name] if array.is_constant and layout.nbytes else []
                else:
                    self._misplaced.append(name)
                reaches[name] = given.reach
        # Each output that was passed in, paired with every other array: the ranges in which they would collide.
        self._pairs = [
            (output, other, reaches[output][0] - reaches[other][1], reaches[output][1] - reaches[other][0])
            for output in reaches
            for other in reaches
            if output in self._outputs and other != output and args[output].size and args[other].size
        ]
        self._paired = {name for pair in self._pairs for name in pair[:2]}

    def run(
        self, stream: _Stream, args: dict[str, Any], hosts: dict[str, np.ndarray], allocator: Any
    ) -> dict[str, Any]:
        queue = stream.queue
        arrays = {name: args[name] for name in self._units}
        to_copy = self._to_copy(stream, args)
        for name in to_copy:
            arrays[name] = opencl_arrays.empty(queue, self._layouts[name])
            opencl_arrays.copy(queue, arrays[name], args[name])
        for name, model, nbytes in self._new:
            arrays[name] = array = opencl_arrays.empty_like(model, nbytes, allocator)
            if self._clears and nbytes:
                array.add_event(cl.enqueue_copy(queue, array.base_data, np.zeros(nbytes, np.uint8)))
        memories = {}
        for name, value in hosts.items():
            memories[name] = host.pack(value, self._layouts[name])
            arrays[name] = opencl_arrays.empty(queue, self._layouts[name])
            if value.size:
                cl.enqueue_copy(queue, arrays[name].base_data, memories[name]).wait()

        self._enqueue(stream, args, arrays)

        for name in self._outputs:
            if name in to_copy:
                opencl_arrays.copy(queue, args[name], arrays[name])
            elif name in hosts and hosts[name].size:
                cl.enqueue_copy(queue, memories[name], arrays[name].base_data, wait_for=arrays[name].events)
                host.unpack(memories[name], self._layouts[name], hosts[name])
        return {name: args[name] if name in args else arrays[name] for name in self._outputs}

    def _to_copy(self, stream: _Stream, args: dict[str, Any]) -> set[str]:
        """The device arrays that the kernel cannot use where they lie."""
        names = set(self._misplaced)
        for name, unit in self._units.items():
            if args[name].offset % unit:
                names.add(name)
        for name in self._constants:  # The limit applies to the whole buffer.
            if args[name].base_data.size > stream.device.constant_bytes:
                names.add(name)
        if self._pairs:
            addresses = {name: opencl_arrays.address(args[name]) for name in self._paired}
            for output, other, low, high in self._pairs:
                (allocation, start), (other_allocation, other_start) = addresses[output], addresses[other]
                if allocation != other_allocation or not low < other_start - start < high:
                    continue
                if not opencl_arrays.share_elements(args[output], args[other]):
                    continue
                if other in self._outputs:
                    raise InputError(f"outputs {output!r} and {other!r} overlap in memory. Give each its own array.")
                names.add(other)
        return names

    def _enqueue(self, stream: _Stream, args: dict[str, Any], arrays: dict[str, cla.Array]) -> None:
        values = args | stream.temporaries
        earlier = stream.latest.copy() if stream.temporaries else []
        offsets = {}
        for name, array in arrays.items():
            values[name] = array.base_data
            earlier += array.events
            if array.offset:
                offsets[name] = array.offset
        launches = self._launches.get(bool(offsets)) or self._build(stream, bool(offsets))
        launches.set_arguments(values, offsets)
        is_implied = stream.is_in_order and earlier == stream.latest  # Drivers are slower with a wait list.
        if events := launches.enqueue(stream.queue, [] if is_implied else earlier):
            stream.latest = events[-1:]
            for name in self._outputs:
                _supersede(arrays[name].events, earlier, events[-1])

    def _build(self, stream: _Stream, with_offsets: bool) -> Launches:
        program, queue = stream.program, stream.queue
        source = source_with_offsets(program) if with_offsets else program.source
        built = build_once(queue.context, queue.device, source, build_options(program, stream.device, self.sizes))
        self._launches[with_offsets] = launches = Launches(built, program, self.sizes, with_offsets)
        return launches


def _supersede(events: list[cl.Event], earlier: list[cl.Event], event: cl.Event) -> None:
    """Put `event` in place of those that it waits for. pyopencl's `add_event` blocks to keep the list short."""
    events.append(event)
    for old in events[:-1]:
        if old not in earlier:
            continue
        try:  # noqa: SIM105 (a context manager would cost as much as the rest of this function)
            events.remove(old)
        except ValueError:  # Another thread has removed it, through a view of the same array.
            pass
