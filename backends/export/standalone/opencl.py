"""The launcher of exported OpenCL modules."""

import contextlib
import functools
import os
from typing import Any

import pyopencl as cl
import pyopencl.array as cla

from loopwright.backends.export.standalone.calls import Launcher, Layout, Limits, Plan

# An exported module sets these at its end.
PORTFOLIO: dict[str, Any] = {}
SELECTOR: dict[str, Any] = {}
SOURCES: list[str] = []


def _default_queue() -> Any:
    """On the choice of PYOPENCL_CTX, else the device that the kernel was tuned on, else a GPU, else a CPU."""
    if os.environ.get("PYOPENCL_CTX"):
        return cl.CommandQueue(cl.create_some_context(interactive=False))
    devices: list[Any] = []
    for platform in cl.get_platforms():
        with contextlib.suppress(cl.Error):
            devices += platform.get_devices() if platform.name != "Oclgrind" else []
    if not devices:
        raise RuntimeError("no OpenCL device was found")
    best = max(devices, key=lambda d: (d.name.strip() == PORTFOLIO["device"], bool(d.type & cl.device_type.GPU)))
    return cl.CommandQueue(cl.Context([best]))


class Kernel(Launcher):
    def __init__(self, queue: Any = None) -> None:
        self.queue = _default_queue() if queue is None else queue
        device = self.queue.device
        limits = Limits(
            is_gpu=not device.type & cl.device_type.CPU,
            units=device.max_compute_units,
            items=device.max_work_group_size,
            shape=device.max_work_item_sizes,
            local_bytes=device.local_mem_size,
            constant_bytes=device.max_constant_buffer_size,
            has_double="cl_khr_fp64" in device.extensions,
        )
        super().__init__(PORTFOLIO, SELECTOR, limits)
        self._built: dict[tuple[int, bool], dict[str, Any]] = {}
        self._scratch: dict[str, Any] = {}
        self._latest: list[Any] = []

    def _layout_of(self, value: Any) -> Layout | None:
        if not isinstance(value, cla.Array):
            return None
        if value.context != self.queue.context or value.offset:
            raise ValueError("a device array must start its buffer, in the context of the kernel's queue. Copy it.")
        return Layout(value.shape, value.strides, value.dtype)

    def _entered(self) -> Any:
        return contextlib.nullcontext()

    def _allocate(self, nbytes: int) -> Any:
        return cl.Buffer(self.queue.context, cl.mem_flags.READ_WRITE, max(1, nbytes))

    def _new_array(self, name: str, layout: Layout) -> Any:
        return cla.Array(
            self.queue, layout.shape, layout.dtype, data=self._allocate(layout.nbytes), strides=layout.strides
        )

    def _functions(self, plan: Plan) -> dict[str, Any]:
        key = plan.variant, plan.is_narrow and self._limits.is_gpu
        if key not in self._built:
            options = ["-w", "-cl-std=CL1.2", *["-DLW_NARROW_INDEX"] * key[1]]
            built = cl.Program(self.queue.context, SOURCES[plan.variant]).build(options, [self.queue.device], False)
            self._built[key] = {function.function_name: function for function in built.all_kernels()}
        return self._built[key]

    def _run(
        self, plan: Plan, values: dict[str, Any], resident: dict[str, Any], memories: Any, downloads: list[str]
    ) -> None:
        queue, functions = self.queue, self._functions(plan)
        values |= {name: array.base_data for name, array in resident.items()}
        used = {name: values[name] for name, array in resident.items() if array.size}
        for name in used.keys() & self._outputs:
            if any(other != name and buffer == used[name] for other, buffer in used.items()):
                raise ValueError(f"the output {name!r} shares its memory with another argument")
        for name, memory in memories.items():
            values[name] = self._allocate(memory.nbytes)
            if memory.nbytes:
                cl.enqueue_copy(queue, values[name], memory)
        for name, nbytes in plan.temporaries.items():
            if name not in self._scratch or self._scratch[name].size < nbytes:
                self._scratch[name] = self._allocate(nbytes)
            values[name] = self._scratch[name]

        earlier = self._latest + [event for array in resident.values() for event in array.events]
        for launch, groups, counters in plan.launches:
            function = functions[launch["function"]]
            function.set_args(*[counters[name] if name in counters else values[name] for name in launch["arguments"]])
            grid = [count * length for count, length in zip(groups, launch["items"], strict=True)]
            self._latest = earlier = [cl.enqueue_nd_range_kernel(queue, function, grid, launch["items"], None, earlier)]
        for name in resident.keys() & self._outputs if plan.launches else ():
            resident[name].add_event(earlier[0])
        for name in downloads:
            if memories[name].nbytes:
                cl.enqueue_copy(queue, memories[name], values[name], wait_for=earlier)


_kernel_on = functools.lru_cache(maxsize=8)(Kernel)


def run(**args: Any) -> dict[str, Any]:
    """Run on the queue of the first pyopencl array, or else on the default device."""
    queue = next((value.queue for value in args.values() if isinstance(value, cla.Array)), None)
    return _kernel_on(queue)(**args)
