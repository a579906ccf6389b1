"""An exported module for the native device."""

import functools
import os
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from loopwright.backends.c_flags import for_this_cpu, library_flags, without_unsafe
from loopwright.backends.cpu import thread_count
from loopwright.backends.native.call import NativeCaller
from loopwright.backends.native.library import Library
from loopwright.backends.program import Program
from loopwright.backends.standalone import ExportedKernel
from loopwright.common.errors import BuildError, DeviceError


@functools.cache
def _built(program: Program) -> Library:
    """By CC, or else by the system's compiler."""
    command = without_unsafe(shlex.split(os.environ.get("CC", "")))
    command = for_this_cpu(command or [next(filter(shutil.which, ("clang", "gcc")), "cc")])
    cure = "Install GCC or Clang, or set CC to one."

    def compiled(source: str, *options: str) -> subprocess.CompletedProcess[str]:
        try:
            words = [*command, "-x", "c", "-", *options]
            return subprocess.run(words, input=source, capture_output=True, encoding="utf-8", errors="replace")
        except OSError as error:
            raise BuildError(f"the C compiler {command[0]} cannot be run ({error.strerror}). {cure}") from None

    with tempfile.TemporaryDirectory() as folder:
        for flags in library_flags(compiled("", "-dM", "-E").stdout.split()):
            done = compiled(program.source, *flags, *program.build_options, "-lm", "-o", f"{folder}/kernel.so")
            if done.returncode == 0:
                return Library(Path(folder, "kernel.so").read_bytes())
    raise BuildError(f"{command[0]} cannot build with OpenMP. {cure}\n{done.stderr[:2000]}")


class Kernel(ExportedKernel):
    def __init__(self, threads: int = 0) -> None:
        if not isinstance(threads, int) or not 0 <= threads < 1 << 31:
            raise ValueError(f"threads must be a count, or 0 for the default, not {threads!r}")
        super().__init__(threads or thread_count())
        self._caller = NativeCaller(self._interface, self._defaults, self._choose, _built, self._units)

    def __call__(self, /, **args: Any) -> dict[str, Any]:
        """Arrays are used where they lie, if the kernel can. The others are copied."""
        try:
            return super().__call__(**args)
        except DeviceError as error:  # All that this device can lack is memory.
            raise MemoryError(*error.args) from None


_default_kernel = functools.cache(Kernel)


def run(**args: Any) -> dict[str, Any]:
    """Run on as many threads as OMP_NUM_THREADS says, or else one for each CPU that this process may use."""
    return _default_kernel()(**args)
