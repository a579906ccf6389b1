"""A forked child gets a copy of a driver's state but none of its threads, so a launch there would wait for ever."""

import contextlib
import os
import re
import sys
from pathlib import Path

from loopwright.common.errors import DeviceError

_OPENCL_DRIVERS = re.compile(rb"libpocl|oclgrind|nvidia-opencl|amdocl|intelocl|igdrcl|(Mesa|Rusticl)OpenCL")
_FORKED_WITHOUT_EXEC = 0x40  # Among the flags of a Linux process.

_started: set[str] = set()
_inherited: set[str] = set()


def is_forked() -> bool:
    """False where the system does not say."""
    with contextlib.suppress(OSError):
        return bool(int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6]) & _FORKED_WITHOUT_EXEC)
    return False


def _note_fork() -> None:
    """The user's own code may have started OpenCL, which then has a driver loaded."""
    _inherited.update(_started)
    with contextlib.suppress(OSError):
        if "pyopencl" in sys.modules and _OPENCL_DRIVERS.search(Path("/proc/self/maps").read_bytes()):
            _inherited.add("OpenCL")


os.register_at_fork(after_in_child=_note_fork)
# The fork may have come before this module was imported. A driver that was started since then has its threads.
if is_forked() and len(os.listdir("/proc/self/task")) == 1:
    _note_fork()


def is_inherited(driver: str) -> bool:
    return driver in _inherited


def use_driver(driver: str) -> None:
    """Call this before "OpenCL" or "CUDA" is given work. Raises `DeviceError` if a parent process started it."""
    if driver in _inherited:
        raise DeviceError(
            f"{driver} cannot run in this process, which was forked from one that had started it. "
            "Start processes with multiprocessing.get_context('spawn'), or use device='native'."
        )
    _started.add(driver)
