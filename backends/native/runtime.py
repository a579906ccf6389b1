"""The native device's description, and its Runtime."""

import functools
import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from loopwright.backends import cpu
from loopwright.backends.arguments import sizes_among, to_scalar
from loopwright.backends.device import NATIVE, Device
from loopwright.backends.limits import check_target, only
from loopwright.backends.native import compiler, library
from loopwright.backends.native.call import NativeCaller
from loopwright.backends.numpy_arrays import memory_of, zeros
from loopwright.backends.program import Program, Scalar
from loopwright.backends.runtime import Buffer, HostBuffers, buffers_for
from loopwright.backends.sizes import Sizes
from loopwright.common.errors import BuildError, DeviceError, OutOfMemory

_GROUP_ITEMS = 4096
_GROUP_BYTES = 16 << 20
"""Of local memory, and of private. Large arrays lie in scratch memory, so this only stops what can be of no use."""


def describe() -> Device:
    """Raises `DeviceError` where no compiler works."""
    found, (second_level, last_level), memory = compiler.find(), cpu.cache_sizes(), cpu.memory_bytes()
    return Device(
        id=NATIVE,
        name=cpu.cpu_name(),
        vendor=cpu.cpu_vendor(),
        driver=found.title,
        target="c",
        kind="cpu",
        arch=found.arch,
        compute_units=cpu.thread_count(),
        vector_bytes=found.vector_bytes,
        vector_registers=found.vector_registers,
        max_group_size=_GROUP_ITEMS,
        max_group_shape=(_GROUP_ITEMS,) * 3,
        local_bytes=_GROUP_BYTES,
        private_bytes=_GROUP_BYTES,
        constant_bytes=memory,
        core_cache_bytes=second_level or 512 << 10,
        cache_bytes=last_level or Device.cache_bytes,
        max_array_bytes=memory,
        global_bytes=memory,
    )


class NativeRuntime(HostBuffers):
    """See `Runtime`. Runs are timed by the host's clock."""

    def __init__(self, device: Device) -> None:
        self.device = device

    def allocate(self, nbytes: int) -> Buffer:
        """From NumPy, as the user's arrays are. On huge pages of their own, all would meet in the same cache sets."""
        try:
            return zeros(nbytes)
        except MemoryError:
            raise OutOfMemory(f"the machine is out of memory: {nbytes} bytes cannot be allocated.") from None

    def borrow(self, host: np.ndarray, is_written: bool) -> Buffer | None:
        return memory_of(host)

    def build(self, program: Program, sizes: Mapping[str, int]) -> bytes:
        check_target(program, NATIVE, "c")
        return compiler.find().build(program.source, program.build_options)

    def bind(self, program: Program, values: Mapping[str, Any], binary: bytes | None = None) -> Callable[[], float]:
        buffers = buffers_for(self, program, values, sizes_among(program, values))
        built, pack = _loaded(binary) if binary else _library_of(program), library.packer(program).pack
        fields: list[Any] = []
        for each in (*program.arguments, *program.temporaries):
            if isinstance(each, Scalar):
                fields += library.fields_of(to_scalar(each, values[each.name]))
            else:
                fields.append(buffers[each.name].ctypes.data)

        def run(held: Any = buffers) -> float:
            threads = min(self.device.compute_units, cpu.thread_count())  # Timings are stored under the first.
            memory = library.scratch(threads * built.scratch_bytes)
            arguments, start = pack(*fields, memory.address, threads), time.perf_counter()
            built.run(arguments)
            return time.perf_counter() - start

        return run


def native_caller(program: Program, defaults: Sizes) -> NativeCaller:
    """Each new plan finds the compiler and the count of threads anew."""
    return NativeCaller(program, defaults, lambda sizes: only(program, describe())(sizes), _library_of)


def _library_of(program: Program) -> library.Library:
    check_target(program, NATIVE, "c")
    return _built(compiler.find(), program.source, program.build_options)


@functools.cache
def _built(builder: compiler.Compiler, source: str, options: tuple[str, ...]) -> library.Library:
    return _loaded(builder.build_once(source, options))


@functools.cache
def _loaded(binary: bytes) -> library.Library:
    """The code is at fault only if a library that is known to be good does load."""
    try:
        return library.Library(binary)
    except OSError as error:
        try:
            library.open_library(compiler.find().build_once(compiler.PROBE))
        except OSError:
            raise DeviceError(
                f"built code cannot be loaded ({error}). Set TMPDIR to a folder from which programs may run."
            ) from None
        raise BuildError(f"the code calls what no library has ({str(error).partition(': ')[2]})") from None
