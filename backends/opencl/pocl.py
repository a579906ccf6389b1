"""What PoCL, the OpenCL driver for CPUs, needs beyond the standard."""

import atexit
import contextlib
import ctypes
import functools
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from loopwright.backends.sizes import Step

_SPECIALIZE = "POCL_BINARY_SPECIALIZE_WG"
_SPECIALIZE_LENGTH = 2048
_SMALL_GRID = 65535


def prepare_environment() -> None:
    """Settings that PoCL reads once, as it starts. The user's own are kept."""
    # PoCL pins thread i to CPU i, even outside the CPUs that taskset or a batch system gave this process.
    # With fewer threads than CPUs, several processes would all pile onto the first few.
    has_every_cpu = hasattr(os, "sched_getaffinity") and os.sched_getaffinity(0) == set(range(os.cpu_count() or 0))
    if has_every_cpu and not {"POCL_MAX_PTHREAD_COUNT", "POCL_CPU_MAX_CU_COUNT"} & os.environ.keys():
        os.environ.setdefault("POCL_AFFINITY", "1")

    # PoCL cannot build without a cache to write to.
    if "POCL_CACHE_DIR" not in os.environ and not has_writable_cache("pocl/kcache"):
        os.environ["POCL_CACHE_DIR"] = folder = tempfile.mkdtemp(prefix="loopwright-pocl-")
        atexit.register(shutil.rmtree, folder, ignore_errors=True)


def has_writable_cache(name: str) -> bool:
    """Whether another program can write to its folder in the user's cache."""
    folder = os.path.join(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), name)
    try:
        os.makedirs(folder, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        return False
    return True


def thread_stack_bytes() -> int:
    """The stack of a new thread. It follows ``ulimit -s``, except that "unlimited" gives only 2 MB on x86-64."""
    size = ctypes.c_size_t(512 << 10)
    if os.name == "posix":
        libc = ctypes.CDLL(None)
        attributes = (ctypes.c_uint64 * 32)()  # Room for any platform's pthread_attr_t.
        if libc.pthread_attr_init(attributes) == 0:
            libc.pthread_attr_getstacksize(attributes, ctypes.byref(size))
            libc.pthread_attr_destroy(attributes)
    return size.value


def keeps_builds() -> bool:
    return os.environ.get("POCL_KERNEL_CACHE") != "0"


def is_large(step: Step) -> bool:
    """PoCL has other code for a large grid than for a small one."""
    return max(step.grid) >= _SMALL_GRID


def distinguishing_options(steps: Iterable[Step]) -> tuple[str, ...]:
    """PoCL skips the code for large grids if this process has made that for small ones from the same build."""
    large = {step.launch.name for step in steps if is_large(step)}
    return tuple(f"-DLW_LARGE_GRID_{name}" for name in sorted(large))


@contextlib.contextmanager
def specialized_for(steps: Iterable[Step]) -> Iterator[None]:
    """Have binaries taken in this block hold finished code for `steps`. One thread at a time may use it.

    PoCL makes machine code at the first launch, specialised on the work-group's shape and on whether the grid is
    small. An environment variable has it put those versions into the binary instead, with no launch.
    """
    versions = set()
    for step in steps:
        shape = "-".join(map(str, (*step.launch.items, 1, 1)[:3]))
        versions.add(f"{shape}-goffs0{'' if is_large(step) else '-smallgrid'}")
    previous = os.environ.get(_SPECIALIZE)
    os.environ[_SPECIALIZE] = value = ",".join(sorted(versions)).ljust(_SPECIALIZE_LENGTH, ",")
    # PoCL 3 keeps a copy of the first value that it sees. Padded to one length, each value fits over that copy.
    for get_option in _option_getters():
        copy = get_option(_SPECIALIZE.encode(), b"")
        kept = ctypes.string_at(copy)
        if len(kept) == len(value) and kept != value.encode():
            ctypes.memmove(copy, value.encode(), len(value))
    try:
        yield
    finally:
        if previous is None:
            del os.environ[_SPECIALIZE]
        else:
            os.environ[_SPECIALIZE] = previous


@functools.cache
def _option_getters() -> list[Any]:
    """``pocl_get_string_option`` of each PoCL in this process. Without it, the first launch finishes the build."""
    try:
        mapped = Path("/proc/self/maps").read_text(errors="replace")
    except OSError:
        return []
    getters = []
    for path in set(re.findall(r"/.*/libpocl[^/\n]*$", mapped, re.MULTILINE)):
        with contextlib.suppress(OSError, AttributeError):
            getter = ctypes.CDLL(path).pocl_get_string_option
            getter.restype = ctypes.c_void_p
            getters.append(getter)
    return getters
