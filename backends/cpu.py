"""What the system says of this CPU, and of the share of it that this process may use."""

import contextlib
import ctypes
import functools
import os
import platform
from pathlib import Path

from loopwright.backends.forks import is_forked

_CACHES = Path("/sys/devices/system/cpu")
_RUNTIMES = ("libgomp.so.1", "libomp.so.5", "libomp.so", "libiomp5.so")
_FIRST_PROCESS = os.getpid()


@functools.cache
def cpu_facts() -> dict[str, str]:
    """The first processor's entry in /proc/cpuinfo. Empty where there is none."""
    with contextlib.suppress(OSError):
        first = Path("/proc/cpuinfo").read_text(errors="replace").partition("\n\n")[0]
        return {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in first.splitlines())}
    return {}


def cpu_name() -> str:
    facts = cpu_facts()
    return facts.get("model name") or f"{platform.machine()} CPU {facts.get('CPU part', '')}".strip()


def cpu_vendor() -> str:
    return cpu_facts().get("vendor_id") or cpu_facts().get("CPU implementer", "")


def cpu_features() -> frozenset[str]:
    return frozenset((cpu_facts().get("flags") or cpu_facts().get("Features", "")).split())


def usable_cpus() -> frozenset[int]:
    return frozenset(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1))


@functools.cache
def cache_sizes() -> tuple[int, int]:
    """Bytes of second-level cache for one core, and of the last level. 0 for what the system does not say."""
    cpu, sizes = _CACHES / f"cpu{min(usable_cpus())}", {}
    second = 0
    for folder in cpu.glob("cache/index*"):
        with contextlib.suppress(OSError, ValueError):
            if (folder / "type").read_text().strip() != "Instruction":
                level = int((folder / "level").read_text())
                sizes[level] = int((folder / "size").read_text().strip().removesuffix("K")) << 10
                if level == 2:
                    cores = _count(folder / "shared_cpu_map") // _count(cpu / "topology/thread_siblings")
                    second = sizes[level] // max(cores, 1)
    return second, sizes[max(sizes)] if sizes else 0


def _count(mask: Path) -> int:
    return max(int(mask.read_text().replace(",", ""), 16).bit_count(), 1)


def memory_bytes() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def thread_count(wanted: int = 0) -> int:
    """As in OpenMP: `wanted`, or else `OMP_NUM_THREADS`, or else one for each CPU of the affinity mask."""
    if _inherits_threads(os.getpid()):
        return 1
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return wanted or (int(asked) if asked.isdecimal() else 0) or len(usable_cpus())


@functools.cache
def _inherits_threads(process: int) -> bool:
    """Whether this is a forked child that came with an OpenMP runtime. That would wait for its parent's threads.

    The first answer in each process stands, since it is given before this package loads such a runtime there.
    """
    is_child = process != _FIRST_PROCESS or is_forked()  # The fork may have come before this module was imported.
    # Wheels rename the runtime that they bring, but PyTorch makes its symbols global.
    return is_child and (any(map(_is_loaded, _RUNTIMES)) or hasattr(ctypes.CDLL(None), "GOMP_parallel"))


def _is_loaded(library: str) -> bool:
    try:
        ctypes.CDLL(library, mode=os.RTLD_NOLOAD)
    except OSError:
        return False
    return True
