"""A built Program in this process, and the block of arguments that it is called with."""

import ctypes
import mmap
import os
import struct
import tempfile
import threading
from collections.abc import Mapping
from typing import Any

import numpy as np

from loopwright.backends.cpu import thread_count, usable_cpus
from loopwright.backends.program import C_ENTRY, C_SCRATCH_BYTES, WIDEST_ACCESS, Array, Program
from loopwright.common.dtypes import HALVES
from loopwright.common.errors import OutOfMemory

_HUGE_PAGE = 2 << 20
_MOST_KEPT_BYTES = 256 << 20


def open_library(binary: bytes) -> ctypes.CDLL:
    """It is never unloaded, since OpenMP's threads may still be on their way out of it. Raises `OSError`."""
    cpus = usable_cpus()
    thread_count()  # Settles whether OpenMP was in this process before we brought it.
    with tempfile.TemporaryDirectory(prefix="loopwright-") as folder:
        # The loader knows libraries by their paths, so no two may ever have the same.
        with open(path := f"{folder}/{os.urandom(8).hex()}.so", "wb") as file:
            file.write(binary)
        handle = ctypes.CDLL(path)
    if usable_cpus() != cpus:  # Under OMP_PROC_BIND, OpenMP pins the thread that loads it, and its children.
        os.sched_setaffinity(0, cpus)
    return handle


class Library:
    def __init__(self, binary: bytes) -> None:
        handle = open_library(binary)
        self.run = handle[C_ENTRY]
        """Takes the packed arguments. ctypes releases the GIL meanwhile."""
        self.run.restype = None
        self.scratch_bytes = ctypes.c_long.in_dll(handle, C_SCRATCH_BYTES).value


def packer(program: Program) -> struct.Struct:
    """Packs the fields of the program's struct: see `C_ARGUMENTS`."""
    codes = ""
    for each in (*program.arguments, *program.temporaries):
        if isinstance(each, Array):
            codes += "P"
        elif each.members:
            codes += f"{-struct.calcsize(codes) % min(each.alignment, WIDEST_ACCESS)}x{each.numpy_dtype.itemsize}s"
        else:
            codes += {**dict.fromkeys(HALVES, "f"), "complex64": "ff", "complex128": "dd"}.get(
                each.dtype
            ) or each.numpy_dtype.char
    return struct.Struct(codes + "Pl")


def fields_of(value: np.generic) -> tuple[Any, ...]:
    """A scalar argument, as `packer` takes it."""
    number: Any = value.tobytes() if isinstance(value, np.void) else value.item()
    return (number.real, number.imag) if isinstance(number, complex) else (number,)


class Memory:
    """Bytes that start on a page. Large ones get huge pages, so that a packed block lies evenly in the caches."""

    def __init__(self, nbytes: int) -> None:
        unit = _HUGE_PAGE if nbytes >= _HUGE_PAGE // 16 else mmap.PAGESIZE
        try:
            pages = mmap.mmap(-1, (-(-nbytes // unit) + 1) * unit, mmap.MAP_PRIVATE)
        except (OSError, OverflowError):
            raise OutOfMemory(f"the machine is out of memory: {nbytes} bytes cannot be allocated.") from None
        whole = np.frombuffer(pages, np.uint8)
        if unit == _HUGE_PAGE and os.path.exists("/sys/kernel/mm/transparent_hugepage"):
            pages.madvise(mmap.MADV_HUGEPAGE)
        self.bytes = whole[-whole.ctypes.data % unit :][:nbytes]
        self.address, self.nbytes = self.bytes.ctypes.data, nbytes


class _Scratch(threading.local):
    memory: Memory | None = None


_scratch = _Scratch()


def scratch(nbytes: int) -> Memory:
    """Memory for one call. Each of the user's threads keeps its own, which all kernels share."""
    memory = _scratch.memory
    if memory is None or memory.nbytes < nbytes:
        memory = Memory(nbytes)
        if nbytes <= _MOST_KEPT_BYTES:
            _scratch.memory = memory
    return memory


def offsets(nbytes: Mapping[str, int], start: int) -> tuple[list[int], int]:
    """Where each of some arrays lies, a page or more apart from `start` on, and where the last ends."""
    found = []
    for size in nbytes.values():
        found.append(start)
        start += -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    return found, start
