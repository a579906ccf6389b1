"""The device `cuda-cpu`: CUDA source built by g++ and run on the host, to check it. It says nothing of speed."""

import atexit
import contextlib
import ctypes
import functools
import hashlib
import os
import platform
import re
import shutil
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np

from loopwright.backends.arguments import sizes_among
from loopwright.backends.cuda.inline_ptx import respelt
from loopwright.backends.cuda.launches import Launches, build_options, options_to_bind
from loopwright.backends.device import Device
from loopwright.backends.probe import install_gxx_advice, machine_errors
from loopwright.backends.profiles import EMULATOR
from loopwright.backends.program import Program
from loopwright.backends.resources import pack, unpack
from loopwright.backends.runtime import Buffer, HostBuffers, buffers_for
from loopwright.backends.source_text import cuda_for_host, cuda_synchronises, has_warp_instructions
from loopwright.common.errors import BuildError, DeviceError
from loopwright.common.files import cache_dir

_ALLOCATION_ALIGNMENT = 256
_STACK_BYTES = 256 << 10
_KERNEL_FLAGS = (
    *("-std=c++17", "-O0", "-w", "-fPIC", "-shared", "-pipe", "-nostdlib", "-fno-exceptions", "-fwrapv"),
    *("-fno-stack-protector", "-fno-gnu-unique", "-Wl,-Bsymbolic", "-Wl,-z,defs"),
    *("-fsanitize=thread,alignment,bounds,integer-divide-by-zero", "--param=tsan-instrument-func-entry-exit=0"),
)
_LOCK = threading.RLock()
os.register_at_fork(before=_LOCK.acquire, after_in_parent=_LOCK.release, after_in_child=_LOCK.release)


class _Region(ctypes.Structure):
    _fields_ = (("start", ctypes.c_size_t), ("stop", ctypes.c_size_t), ("name", ctypes.c_char_p))


class _Launch(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("kernel", "arguments", "bounds", "regions")),
        *((name, ctypes.c_size_t) for name in ("region_count", "stack_bytes", "synchronises")),
        *((name, ctypes.c_uint * 3) for name in ("grid", "block")),
    )


def _gxx(source: str, output: Path, flags: Sequence[str], libraries: Sequence[str] = ()) -> None:
    if platform.system() != "Linux":
        raise DeviceError("cuda-cpu works on Linux only.")
    if not shutil.which("g++"):
        raise DeviceError(f"cuda-cpu needs g++. {install_gxx_advice()}")
    command = ["g++", *flags, "-o", str(output), "-x", "c++", "-", "-x", "none", *libraries]
    done = subprocess.run(command, input=source, capture_output=True, encoding="utf-8", errors="replace")
    if done.returncode:
        faults = [line for line in done.stderr.splitlines() if re.search("error|undefined", line)]
        raise BuildError("g++ refused the CUDA code: " + ("\n".join(faults[:5]) or done.stderr[-500:]))


def _text(name: str) -> str:
    return (resources.files(__package__) / name).read_text(encoding="utf-8")


@functools.cache
def _scratch() -> Path:
    folder, owner = tempfile.mkdtemp(prefix="loopwright-cuda-cpu-"), os.getpid()
    atexit.register(lambda: shutil.rmtree(folder, ignore_errors=True) if os.getpid() == owner else None)
    return Path(folder)


@functools.cache
def _scheduler() -> tuple[Path, ctypes.CDLL]:
    """emulator.cpp as a library, which is kept in the cache folder if that can be written."""
    source = _text("emulator.cpp") + _text("emulator_ptx.cpp")
    name = f"emulator-{hashlib.sha256(repr((source, platform.machine())).encode()).hexdigest()[:16]}.so"
    path = cache_dir().absolute() / "cuda-cpu" / name
    try:
        library = ctypes.CDLL(str(path))
    except OSError:
        kept, path = path, _scratch() / name
        _gxx(source, path, ("-std=c++17", "-O1", "-w", "-fPIC", "-shared", f"-Wl,-soname,{name}"))
        library = ctypes.CDLL(str(path))
        with contextlib.suppress(OSError):
            kept.parent.mkdir(parents=True, exist_ok=True)
            os.replace(shutil.copy(path, kept.with_suffix(f".{os.getpid()}")), kept)
    library.lw_launch.restype = ctypes.c_char_p
    return path, library


class Module:
    """CUDA source, built for the host. `options` are the preprocessor's."""

    @machine_errors()
    def __init__(self, source: str, options: Sequence[str], dynamic_bytes: int, arch: str = EMULATOR.arch) -> None:
        self._synchronises = cuda_synchronises(source)
        flags = [*options, f"-DLW_DYNAMIC_BYTES={dynamic_bytes or 1}", f"-D__CUDA_ARCH__={arch.removeprefix('sm_')}0"]
        flags += ["-finstrument-functions"] * has_warp_instructions(source)
        source = _text("emulator.h") + cuda_for_host(respelt(source))
        with _LOCK:
            scheduler, self._scheduler = _scheduler()
        # The loader tells libraries apart by name, so the name must follow the contents.
        digest = hashlib.sha256(repr((source, flags)).encode()).hexdigest()
        with tempfile.TemporaryDirectory(dir=_scratch()) as folder:
            path = Path(folder) / f"{digest}.so"
            _gxx(source, path, (*_KERNEL_FLAGS, *flags), (str(scheduler), "-lm", "-lc", "-lgcc"))
            self._library = ctypes.CDLL(str(path))

    def launch(
        self,
        name: str,
        grid: Sequence[int],
        block: Sequence[int],
        arguments: int,
        regions: Mapping[str, tuple[int, int]],
        private_bytes: int = 0,
    ) -> str:
        """Run a kernel, and say what it did wrong. It may touch only `regions`, each an address and a length."""
        allowed = (_Region * len(regions))(*(_Region(at, at + n, key.encode()) for key, (at, n) in regions.items()))
        launch = _Launch(
            ctypes.cast(self._library[f"lw_enter_{name}"], ctypes.c_void_p),
            arguments,
            ctypes.addressof(ctypes.c_char.in_dll(self._library, "lw_bounds")),
            ctypes.addressof(allowed),
            len(regions),
            _STACK_BYTES + 16 * private_bytes,
            self._synchronises,
            tuple(grid),
            tuple(block),
        )
        with _LOCK:
            return str(self._scheduler.lw_launch(ctypes.byref(launch)).decode(errors="replace"))


load = functools.lru_cache(maxsize=64)(Module)


class EmulatedRuntime(HostBuffers):
    """See `Runtime`."""

    def __init__(self, device: Device) -> None:
        self.device = device

    def allocate(self, nbytes: int) -> Buffer:
        try:
            memory = np.full(nbytes + 2 * _ALLOCATION_ALIGNMENT, 0xFF, np.uint8)
        except MemoryError:
            raise DeviceError(f"{self.device.name} could not allocate {nbytes} bytes.") from None
        return self.view(memory, -memory.ctypes.data % _ALLOCATION_ALIGNMENT, nbytes)

    def borrow(self, host: np.ndarray, is_written: bool) -> None:
        return None

    def build(self, program: Program, sizes: Mapping[str, int]) -> bytes:
        options = build_options(program, self.device, sizes, {}, is_fixed=True)
        self._load(program, options)
        return pack(b"", options, ())

    def _load(self, program: Program, options: tuple[str, ...]) -> Module:
        shared_bytes = max((launch.local_bytes for launch in program.functions), default=0)
        return load(program.source, options, shared_bytes, self.device.arch)

    def bind(self, program: Program, values: Mapping[str, Any], binary: bytes | None = None) -> Callable[[], float]:
        sizes = sizes_among(program, values)
        buffers = buffers_for(self, program, values, sizes)
        addresses = {name: buffer.ctypes.data for name, buffer in buffers.items()}
        options = options_to_bind(program, self.device, sizes, addresses, unpack(binary)[1] if binary else None)
        module, launches = self._load(program, options), Launches(program, sizes)
        launches.set_arguments([addresses[name] for name in launches.arrays], values)

        def run() -> float:
            regions = {repr(name): (addresses[name], buffer.nbytes) for name, buffer in buffers.items()}
            start = time.perf_counter()
            for launch, grid, block, _, arguments in launches.steps:
                if fault := module.launch(launch.name, grid, block, arguments, regions, launch.private_bytes):
                    raise DeviceError(f"{launch.name} is faulty: {fault}.")
            return time.perf_counter() - start

        return run
