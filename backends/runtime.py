"""What the search asks of an open device. The native device, OpenCL and CUDA each implement it."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

import numpy as np

from loopwright.backends.arguments import temporary_bytes
from loopwright.backends.device import Device
from loopwright.backends.numpy_arrays import memory_of
from loopwright.backends.program import Program

Buffer = Any
"""Device memory, freed when the last reference to it goes."""

NUMPY_OFFSET = 16
"""Bytes into a cache line at which NumPy's large arrays start. The native device is called on those, so it is timed
there: some candidates that win on aligned arrays take twice as long."""

VIEW_ALIGNMENT = 4096


class Runtime(Protocol):
    """An open device. Every method has finished its work when it returns."""

    device: Device

    def allocate(self, nbytes: int) -> Buffer: ...

    def borrow(self, host: np.ndarray, is_written: bool) -> Buffer | None:
        """A buffer that is the memory of a contiguous array itself, if the device can work there."""

    def view(self, buffer: Buffer, offset: int, nbytes: int) -> Buffer:
        """Part of `buffer`, from a byte `offset` that is a multiple of `VIEW_ALIGNMENT`, or on the host any."""

    def write(self, buffer: Buffer, host: np.ndarray, offset: int = 0) -> None:
        """Copy the bytes of a contiguous array to the device."""

    def read(self, buffer: Buffer, host: np.ndarray, offset: int = 0) -> None:
        """Fill a contiguous array with bytes from the device."""

    def copy(self, destination: Buffer, source: Buffer, nbytes: int) -> None: ...

    def build(self, program: Program, sizes: Mapping[str, int]) -> bytes:
        """Do all the compiling that `program` needs at `sizes`, and run none of it. Raises `BuildError`.

        Handing the result to `bind`, in any process of this user on the same device, leaves nothing to compile there.
        The exception is code with barriers on PoCL, whose first run finishes the build without timing that.
        """

    def bind(self, program: Program, values: Mapping[str, Any], binary: bytes | None = None) -> Callable[[], float]:
        """Tie `program` to a buffer or number for each of its arguments. Temporaries that get none are allocated.

        The result runs all the launches once, and returns the seconds from the start of the first to the end of
        the last, by the device's own events.
        """


class HostBuffers:
    """Part of a `Runtime` whose buffers are NumPy arrays of bytes."""

    def view(self, buffer: Buffer, offset: int, nbytes: int) -> Buffer:
        return buffer[offset : offset + nbytes]

    def write(self, buffer: Buffer, host: np.ndarray, offset: int = 0) -> None:
        buffer[offset : offset + host.nbytes] = memory_of(host)

    def read(self, buffer: Buffer, host: np.ndarray, offset: int = 0) -> None:
        memory_of(host)[:] = buffer[offset : offset + host.nbytes]

    def copy(self, destination: Buffer, source: Buffer, nbytes: int) -> None:
        destination[:nbytes] = source[:nbytes]


def buffers_for(
    runtime: Runtime, program: Program, values: Mapping[str, Any], sizes: Mapping[str, int]
) -> dict[str, Buffer]:
    """The buffer of every array and temporary, for `Runtime.bind`."""
    scratch = temporary_bytes(program, sizes)
    buffers = {name: runtime.allocate(nbytes) for name, nbytes in scratch.items() if name not in values}
    return buffers | {a.name: values[a.name] for a in (*program.arrays, *program.temporaries) if a.name not in buffers}
