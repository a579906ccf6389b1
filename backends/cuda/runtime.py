"""The CUDA Runtime."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from loopwright.backends import resources
from loopwright.backends.arguments import sizes_among
from loopwright.backends.cuda import driver, nvrtc
from loopwright.backends.cuda.driver import LEGACY_STREAM, call, entered
from loopwright.backends.cuda.launches import Launches, options_to_bind
from loopwright.backends.device import Device
from loopwright.backends.program import Launch, Program, Scalar
from loopwright.backends.runtime import Buffer, buffers_for
from loopwright.common.errors import DeviceError, DeviceLost

# On an idle GPU the first event would be stamped at once, and the time that the host takes to launch would count
# as the kernel's. So the GPU is kept busy until all is enqueued.
_DELAY = Program(
    name="delay",
    target="cuda",
    source='extern "C" __global__ void delay(int cycles)\n{\n'
    "  for (long long start = clock64(); clock64() - start < cycles;) {}\n}\n",
    arguments=(Scalar(name="cycles", dtype="int32"),),
    launches=(Launch(name="delay", arguments=("cycles",), groups=("1",), items=(1,)),),
)
_CYCLES_TO_ENQUEUE = 50_000  # For one launch or event: about 25 microseconds.
_MOST_ENQUEUED = 500

_module = functools.lru_cache(maxsize=64)(driver.Module)


@dataclass(eq=False)
class Memory:
    address: int
    parent: "Memory | None" = None


class CudaRuntime:
    """See `Runtime`. It works in the device's primary context, which building alone does not open."""

    def __init__(self, device: Device) -> None:
        self.device = device

    @functools.cached_property
    def _context(self) -> Any:
        return driver.primary_context(driver.ordinal_of(self.device))

    def allocate(self, nbytes: int) -> Buffer:
        with entered(self._context):
            try:
                memory = Memory(int(call("cuMemAlloc", max(1, nbytes))))
            except DeviceLost:
                raise
            except DeviceError as error:
                raise type(error)(f"{self.device.name} could not allocate {nbytes} bytes: {error}") from None
        driver.release_with(memory, self._context, "cuMemFree", memory.address)
        return memory

    def borrow(self, host: np.ndarray, is_written: bool) -> None:
        return None

    def view(self, buffer: Buffer, offset: int, nbytes: int) -> Buffer:
        return Memory(buffer.address + offset, buffer)

    def _transfer(self, function: str, destination: int, source: int, nbytes: int) -> None:
        with entered(self._context):
            driver.transfer(function, destination, source, nbytes, LEGACY_STREAM)

    def write(self, buffer: Buffer, host: np.ndarray, offset: int = 0) -> None:
        self._transfer("cuMemcpyHtoDAsync", buffer.address + offset, host.ctypes.data, host.nbytes)

    def read(self, buffer: Buffer, host: np.ndarray, offset: int = 0) -> None:
        self._transfer("cuMemcpyDtoHAsync", host.ctypes.data, buffer.address + offset, host.nbytes)

    def copy(self, destination: Buffer, source: Buffer, nbytes: int) -> None:
        self._transfer("cuMemcpyDtoDAsync", destination.address, source.address, nbytes)

    def build(self, program: Program, sizes: Mapping[str, int]) -> bytes:
        built = nvrtc.build(program, self.device, sizes)
        resources.check_launchable(built.resources)
        return resources.pack(built.cubin, built.options, built.resources)

    def _kernels(
        self, program: Program, values: Mapping[str, Any], addresses: Mapping[str, int], binary: bytes | None
    ) -> tuple[driver.Kernels, int]:
        """The launches, ready to enqueue, and their number."""
        sizes = sizes_among(program, values)
        cubin, options, _ = resources.unpack(binary) if binary else (b"", None, ())
        if (wanted := options_to_bind(program, self.device, sizes, addresses, options)) != options:
            cubin, _, _ = nvrtc.compile_source(program.source, self.device.arch, wanted)
        launches = Launches(program, sizes)
        launches.set_arguments([addresses[name] for name in launches.arrays], values)
        return driver.Kernels(_module(self._context, cubin), launches), len(launches.steps)

    def bind(self, program: Program, values: Mapping[str, Any], binary: bytes | None = None) -> Callable[[], float]:
        sizes = sizes_among(program, values)
        held = buffers_for(self, program, values, sizes)
        kernels, count = self._kernels(program, values, {name: memory.address for name, memory in held.items()}, binary)
        delay, _ = self._kernels(_DELAY, {"cycles": _CYCLES_TO_ENQUEUE * min(count + 2, _MOST_ENQUEUED)}, {}, None)
        return _TimedRun(self._context, delay, kernels, held)


class _TimedRun:
    def __init__(self, context: Any, delay: driver.Kernels, kernels: driver.Kernels, held: object) -> None:
        self._context, self._delay, self._kernels, self._held = context, delay, kernels, held
        self._start, self._end = self._event(), self._event()

    def _event(self) -> Any:
        with entered(self._context):
            event = call("cuEventCreate", 0)
        driver.release_with(self, self._context, "cuEventDestroy", event)
        return event

    def __call__(self) -> float:
        with entered(self._context):
            self._delay.enqueue(LEGACY_STREAM)
            call("cuEventRecord", self._start, LEGACY_STREAM)
            self._kernels.enqueue(LEGACY_STREAM)
            call("cuEventRecord", self._end, LEGACY_STREAM)
            call("cuEventSynchronize", self._end)
            return 1e-3 * float(call("cuEventElapsedTime", self._start, self._end))
