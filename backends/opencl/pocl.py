"""What PoCL, the OpenCL driver for CPUs, needs beyond the standard."""

import ctypes
import os

from loopwright.backends.sizes import Step
from loopwright.common.caches import is_writable, stand_in_for

_SMALL_GRID = 65535


def prepare_environment() -> None:
    """Settings that PoCL reads once, as it starts. The user's own are kept."""
    # PoCL pins thread i to CPU i, even outside the CPUs that taskset or a batch system gave this process.
    # With fewer threads than CPUs, several processes would all pile onto the first few.
    has_every_cpu = hasattr(os, "sched_getaffinity") and os.sched_getaffinity(0) == set(range(os.cpu_count() or 0))
    if has_every_cpu and not {"POCL_MAX_PTHREAD_COUNT", "POCL_CPU_MAX_CU_COUNT"} & os.environ.keys():
        os.environ.setdefault("POCL_AFFINITY", "1")

    # PoCL shows no device without a cache to write to.
    if not is_writable(folder := os.environ.get("POCL_CACHE_DIR") or user_cache("pocl/kcache")):
        os.environ["POCL_CACHE_DIR"] = stand_in_for(folder)


def user_cache(name: str) -> str:
    """Another program's folder in the user's cache."""
    return os.path.join(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), name)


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
