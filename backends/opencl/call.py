"""The user's call on pyopencl arrays. All that depends only on shapes is worked out once, and kept."""

import functools
import threading
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pyopencl as cl
import pyopencl.array as cla

from loopwright.backends import numpy_arrays
from loopwright.backends.arguments import layout_of, shape_call, share_elements, temporary_bytes, to_scalar
from loopwright.backends.devices import resolve
from loopwright.backends.opencl import arrays as opencl_arrays
from loopwright.backends.opencl.build import Launches, build_once, build_options, pointee_bytes, source_for
from loopwright.backends.program import Program, Scalar
from loopwright.backends.sizes import Sizes, walk
from loopwright.common.errors import DeviceError, InputError

MAX_QUEUES = 8
MAX_PLANS = 64
"""For each queue."""
MAX_REPEATS = 4

Repeat = Callable[[dict[str, Any]], dict[str, Any] | None]


class DeviceCall:
    """`Compiled`'s work when an argument is a pyopencl array."""

    def __init__(self, program: Program, device: Any, defaults: Sizes) -> None:
        self._program = program
        self._own_queue = device if isinstance(device, cl.CommandQueue) else None
        self._arrays = {array.name: array for array in program.arrays}
        self._sizes = {arg.name: arg for arg in program.arguments if isinstance(arg, Scalar) and arg.is_size}
        self._stream = functools.lru_cache(MAX_QUEUES)(lambda queue: _Stream(program, queue, defaults))
        self._new_queue = functools.lru_cache(MAX_QUEUES)(cl.CommandQueue)
        self.repeats: tuple[Repeat, ...] = ()
        """Short cuts for the latest calls. Each gives None, and does nothing, unless the arguments are like its own."""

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
                hosts[name] = value = numpy_arrays.as_host_array(self._arrays[name], value)
                key += name, value.shape, value.dtype
        if hosts:
            numpy_arrays.check_outputs_apart(self._program, hosts)
        stream = self._stream(queue)
        try:
            with stream.lock:
                prepared = stream.prepare(tuple(key), args, hosts)
                outputs = prepared.run(stream, args, hosts, first.allocator)
                if (repeat := prepared.repeat(stream, args)) and repeat not in self.repeats:
                    self.repeats = (repeat, *self.repeats)[:MAX_REPEATS]
                return outputs
        except cl.Error as error:
            raise stream.failure(error) from None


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

    def enqueue(
        self, launches: Launches, values: dict[str, Any], offsets: dict[str, int], earlier: list[cl.Event]
    ) -> cl.Event:
        """Run `launches` after the `earlier` events, and give the event of their end. The lock must be held."""
        if self.is_in_order:
            earlier = [] if earlier == self.latest else earlier  # Drivers are slower with a wait list.
        elif self.temporaries:
            earlier = earlier + self.latest
        values.update(self.temporaries)
        launches.set_arguments(values, offsets)
        self.latest = launches.enqueue(self.queue, earlier)[-1:] or [cl.enqueue_marker(self.queue, earlier)]
        return self.latest[0]

    def failure(self, error: cl.Error) -> DeviceError:
        return DeviceError(f"{self.device.name} could not run {self.program.name}: {error}")


class _Prepared:
    """A call with given shapes and strides, checked and ready to repeat."""

    def __init__(self, stream: _Stream, args: Mapping[str, Any]) -> None:
        program = stream.program
        self.sizes, self._layouts = shape_call(program, stream.device, args, stream.defaults)
        self._launches: dict[bool, Launches] = {}
        self._repeats: dict[bool, Repeat] = {}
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
            memories[name] = numpy_arrays.pack(value, self._layouts[name])
            arrays[name] = opencl_arrays.empty(queue, self._layouts[name])
            if value.size:
                cl.enqueue_copy(queue, arrays[name].base_data, memories[name]).wait()

        self._enqueue(stream, args, arrays)

        for name in self._outputs:
            if name in to_copy:
                opencl_arrays.copy(queue, args[name], arrays[name])
            elif name in hosts and hosts[name].size:
                cl.enqueue_copy(queue, memories[name], arrays[name].base_data, wait_for=arrays[name].events)
                numpy_arrays.unpack(memories[name], self._layouts[name], hosts[name])
        return {name: args[name] if name in args else arrays[name] for name in self._outputs}

    def repeat(self, stream: _Stream, args: dict[str, Any]) -> Repeat | None:
        """A short cut for calls like the one just run, if it had only device arrays that lie as the kernel needs."""
        if self._clears or len(self._units) + len(self._new) < len(self._layouts):
            return None
        with_offsets = any(args[name].offset for name in self._units)
        if with_offsets not in self._repeats and with_offsets in self._launches:
            self._repeats[with_offsets] = self._make_repeat(stream, args, with_offsets)
        return self._repeats.get(with_offsets)

    def _make_repeat(self, stream: _Stream, model: dict[str, Any], with_offsets: bool) -> Repeat:
        """`run` without its rare cases, in one flat function, since every microsecond here is added to each launch."""
        queue, launches, new, outputs = stream.queue, self._launches[with_offsets], self._new, self._outputs
        names = frozenset(model)
        stated = [(name, size) for name, size in self.sizes.items() if name in names]
        slots = [
            (name, model[name].shape, model[name].strides, model[name].dtype, unit)
            for name, unit in self._units.items()
        ]
        constants, may_overlap, first = self._constants, bool(self._pairs), next(n for n in model if n in self._units)

        def repeat(args: dict[str, Any]) -> dict[str, Any] | None:
            if args.keys() != names:
                return None
            values, offsets, earlier, allocations = args.copy(), {}, [], set()
            for name, shape, strides, dtype, unit in slots:
                array = args[name]
                if type(array) is not cla.Array or array.shape != shape or array.strides != strides:
                    return None
                if array.dtype != dtype or array.queue is None or (array.queue is not queue and array.queue != queue):
                    return None
                if array.offset:
                    if not with_offsets or array.offset % unit:
                        return None
                    offsets[name] = array.offset
                values[name] = array.base_data
                earlier += array.events
                if may_overlap:
                    allocations.add(opencl_arrays.address(array)[0])
            if may_overlap and len(allocations) < len(slots):
                return None
            for name, size in stated:
                if not isinstance(args[name], (int, np.integer)) or args[name] != size:
                    return None
            for name in constants:
                if values[name].size > stream.device.constant_bytes:
                    return None
            try:
                for name, like, nbytes in new:
                    args[name] = opencl_arrays.empty_like(like, nbytes, args[first].allocator)
                    values[name] = args[name].base_data
                with stream.lock:
                    event = stream.enqueue(launches, values, offsets, earlier)
            except cl.Error as error:
                raise stream.failure(error) from None
            results = {}
            for name in outputs:
                results[name] = args[name]
                _supersede(args[name].events, earlier, event)
            return results

        return repeat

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
                if not share_elements(start, layout_of(args[output]), other_start, layout_of(args[other])):
                    continue
                if other in self._outputs:
                    raise InputError(f"outputs {output!r} and {other!r} overlap in memory. Give each its own array.")
                names.add(other)
        return names

    def _enqueue(self, stream: _Stream, args: dict[str, Any], arrays: dict[str, cla.Array]) -> None:
        values = args | {name: array.base_data for name, array in arrays.items()}
        offsets = {name: array.offset for name, array in arrays.items() if array.offset}
        earlier = [event for array in arrays.values() for event in array.events]
        launches = self._launches.get(bool(offsets)) or self._build(stream, bool(offsets))
        event = stream.enqueue(launches, values, offsets, earlier)
        for name in self._outputs:
            _supersede(arrays[name].events, earlier, event)

    def _build(self, stream: _Stream, with_offsets: bool) -> Launches:
        program, queue = stream.program, stream.queue
        source = source_for(program, stream.device, with_offsets=with_offsets)
        built = build_once(queue.context, queue.device, source, build_options(program, stream.device, self.sizes))
        self._launches[with_offsets] = launches = Launches(built, program, self.sizes, with_offsets)
        return launches


def _supersede(events: list[cl.Event], earlier: list[cl.Event], event: cl.Event) -> None:
    """Put `event` in place of those that it waits for. pyopencl's `add_event` blocks to keep the list short."""
    events.append(event)
    for old in events[:-1]:
        try:
            if old in earlier:
                events.remove(old)
        except ValueError:  # Another thread has removed it, through a view of the same array.
            pass
