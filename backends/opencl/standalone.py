"""An exported module for OpenCL."""

import contextlib
import dataclasses
import functools
import os
import sys
from typing import Any

import pyopencl as cl
import pyopencl.array as cla

from loopwright.backends.forks import use_driver
from loopwright.backends.limits import check_limits
from loopwright.backends.opencl.build import build_options, exact_options
from loopwright.backends.opencl.call import OpenCLCaller
from loopwright.backends.opencl.devices import describe_device
from loopwright.backends.program import Program
from loopwright.backends.sizes import Sizes
from loopwright.backends.source_text import with_additions
from loopwright.backends.standalone import PORTFOLIO, ExportedKernel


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
    return cl.CommandQueue(cl.Context([max(devices, key=_preference)]))


def _preference(handle: cl.Device) -> tuple[bool, bool, bool]:
    is_gpu = bool(handle.type & cl.device_type.GPU)
    return handle.name.strip() == PORTFOLIO["device"], is_gpu, is_gpu and not handle.host_unified_memory


@functools.lru_cache(maxsize=256)
def _built(context: cl.Context, handle: cl.Device, source: str, options: tuple[str, ...]) -> cl.Program:
    return cl.Program(context, source).build([*options, *exact_options(handle)], [handle], False)


class _ExportedCaller(OpenCLCaller):
    """The driver's errors reach the user as pyopencl raises them."""

    def build(self, program: Program, sizes: Sizes, with_offsets: bool) -> cl.Program:
        source = with_additions(program, offsets=with_offsets)
        return _built(
            self._queue.context, self._queue.device, source, build_options(program, self._device, sizes, with_offsets)
        )


class Kernel(ExportedKernel):
    def __init__(self, queue: Any = None) -> None:
        use_driver("OpenCL")
        self.queue = _default_queue() if queue is None else queue
        # How much private memory a whole work-group may have is an estimate, and no reason to refuse a winner.
        device = dataclasses.replace(describe_device(self.queue.device, "opencl"), private_bytes=sys.maxsize)
        super().__init__(device.compute_units, lambda program, sizes: check_limits(program, device, sizes))
        self._caller = _ExportedCaller(self._interface, self._defaults, self._choose, self.queue, device)


_kernel_on = functools.lru_cache(maxsize=8)(Kernel)


def run(**args: Any) -> dict[str, Any]:
    """Run on the queue of the first pyopencl array, or else on the default device."""
    queue = next((value.queue for value in args.values() if isinstance(value, cla.Array)), None)
    return _kernel_on(queue)(**args)
