"""The launcher of exported native modules. Each source is a variant's C export, with the prefix `tuned`."""

import contextlib
import ctypes
import functools
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
import threading
import weakref
from typing import Any

import numpy as np

from loopwright.backends.c_flags import library_flags, without_unsafe
from loopwright.backends.cpu import _inherits_threads, thread_count, usable_cpus
from loopwright.backends.export.standalone.calls import Launcher, Layout, Limits, Plan

# An exported module sets these at its end.
PORTFOLIO: dict[str, Any] = {}
SELECTOR: dict[str, Any] = {}
SOURCES: list[str] = []

_UNLIMITED = 1 << 62


class _Complex64(ctypes.Structure):
    _fields_ = (("re", ctypes.c_float), ("im", ctypes.c_float))


class _Complex128(ctypes.Structure):
    _fields_ = (("re", ctypes.c_double), ("im", ctypes.c_double))


class _InPlace:
    """Marks an array as one that `Launcher` must not copy."""

    def __init__(self, array: np.ndarray) -> None:
        self.array = array


def _for_c(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return ctypes.c_void_p(value.ctypes.data)
    if value.dtype.kind == "c":
        return (_Complex64 if value.dtype == np.complex64 else _Complex128)(value.real, value.imag)
    kind: Any = ctypes.c_float if value.dtype == np.float16 else np.ctypeslib.as_ctypes_type(value.dtype)
    return kind(value.item())


@functools.cache
def _library(variant: int) -> ctypes.CDLL:
    """Built by CC, or else by the system's compiler."""
    command = without_unsafe(shlex.split(os.environ.get("CC", "")))
    command = command or [next(filter(shutil.which, ("clang", "gcc")), "cc")]
    if not any(word.startswith(("-march=", "-mcpu=")) for word in command):
        command.append("-march=native" if platform.machine() == "x86_64" else "-mcpu=native")
    cure, cpus = "Install GCC or Clang, or set CC to one.", usable_cpus()

    def compiled(source: str, *options: str) -> subprocess.CompletedProcess[str]:
        try:
            words = [*command, "-x", "c", "-", *options]
            return subprocess.run(words, input=source, capture_output=True, encoding="utf-8", errors="replace")
        except OSError as error:
            raise RuntimeError(f"the C compiler {command[0]} cannot be run ({error.strerror}). {cure}") from None

    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/{os.urandom(8).hex()}.so"  # The loader knows libraries by their paths.
        for flags in library_flags(compiled("", "-dM", "-E").stdout.split()):
            if (done := compiled(SOURCES[variant], *flags, "-lm", "-o", path)).returncode == 0:
                library = ctypes.CDLL(path)
                if usable_cpus() != cpus:  # Under OMP_PROC_BIND, OpenMP pins the thread that loads it.
                    os.sched_setaffinity(0, cpus)
                return library
    raise RuntimeError(f"{command[0]} cannot build with OpenMP. {cure}\n{done.stderr[:2000]}")


class Kernel(Launcher):
    def __init__(self, threads: int = 0) -> None:
        if not isinstance(threads, int) or not 0 <= threads < 1 << 31:
            raise ValueError(f"threads must be a count, or 0 for the default, not {threads!r}")
        limits = Limits(False, threads or thread_count(), _UNLIMITED, (), _UNLIMITED, _UNLIMITED, True)
        super().__init__(PORTFOLIO, SELECTOR, limits)
        self._states: dict[tuple[int, int], Any] = {}
        self._process = os.getpid()

    def __call__(self, /, **args: Any) -> dict[str, Any]:
        """Contiguous arrays are used where they lie. If one has the wrong order or overlaps an output, none is."""
        if self._process != os.getpid():  # Another thread may have held the lock at the fork.
            self._lock, self._process = threading.Lock(), os.getpid()
        marked = {name: _InPlace(value) for name, value in args.items() if self._can_stay(name, value)}
        with contextlib.suppress(ValueError):  # Nothing has run by then. A call that is at fault fails again.
            outputs = super().__call__(**args | marked)
            return {name: value.array if isinstance(value, _InPlace) else value for name, value in outputs.items()}
        return super().__call__(**args)

    def _can_stay(self, name: str, value: Any) -> bool:
        if name not in self._arrays or type(value) is not np.ndarray:
            return False
        flags = value.flags
        return flags.forc and flags.aligned and value.dtype.isnative and (flags.writeable or name not in self._outputs)

    def _layout_of(self, value: Any) -> Layout | None:
        if not isinstance(value, _InPlace):
            return None
        return Layout(value.array.shape, value.array.strides, value.array.dtype)

    def _entered(self) -> Any:
        return contextlib.nullcontext()

    def _new_array(self, name: str, layout: Layout) -> Any:
        return _InPlace(layout.view(np.zeros(layout.nbytes, np.uint8)))

    def _state(self, variant: int) -> Any:
        """A pointer to the C plan. A forked child has one thread if it came with OpenMP, which would hang there."""
        threads = 1 if _inherits_threads(os.getpid()) else self._limits.units
        if (variant, threads) not in self._states:
            library, state = _library(variant), ctypes.pointer(ctypes.c_void_p())
            if library.tuned_create(state, threads):
                raise MemoryError("the plan cannot be allocated")
            weakref.finalize(self, library.tuned_destroy, state).atexit = False
            self._states[variant, threads] = state
        return self._states[variant, threads]

    def _run(
        self, plan: Plan, values: dict[str, Any], resident: dict[str, Any], memories: Any, downloads: list[str]
    ) -> None:
        arrays = {name: marked.array for name, marked in resident.items()}
        for name in arrays.keys() & self._outputs:
            if any(other != name and np.may_share_memory(arrays[name], array) for other, array in arrays.items()):
                raise ValueError(f"the output {name!r} shares its memory with another argument")
        values, state = values | arrays | memories, self._state(plan.variant)
        passed = [_for_c(values[name]) for name in PORTFOLIO["variants"][plan.variant]["arguments"]]
        if _library(plan.variant).tuned_launch(state, *passed):  # Every other fault has been ruled out.
            raise MemoryError(f"the scratch memory of {PORTFOLIO['name']} cannot be allocated")


_default_kernel = functools.cache(Kernel)


def run(**args: Any) -> dict[str, Any]:
    """Run on as many threads as OMP_NUM_THREADS says, or else one for each CPU that this process may use."""
    return _default_kernel()(**args)
