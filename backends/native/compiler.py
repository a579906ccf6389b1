"""The host's C compiler: finding one, what it targets, and building shared libraries with it."""

import contextlib
import functools
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from loopwright.backends import cpu
from loopwright.backends.c_flags import for_this_cpu, library_flags, without_unsafe
from loopwright.backends.probe import install_compiler_advice
from loopwright.common.errors import BuildError, DeviceError, as_shortage
from loopwright.common.files import cache_dir

_COMPILERS = ("clang", "gcc", "cc")
_OLDEST_GCC = 9

_INSTRUCTION_SETS = [
    ("__AVX512F__", "avx512", 64, 32),
    ("__AVX2__", "avx2", 32, 16),
    ("__AVX__", "avx", 32, 16),
    ("__aarch64__", "neon", 16, 32),
    ("__x86_64__", "sse2", 16, 16),
    ("__GNUC__", "generic", 16, 16),
]
"""The macro that shows each, its name, the bytes in a vector register, and how many of those there are."""

_X86_FEATURES = ("avx", "avx2", "fma", "f16c", "bmi2", "avx512f", "avx512dq", "avx512bw", "avx512vl")

PROBE = "#include <math.h>\nint omp_get_thread_num(void);\nint probe(void) { return omp_get_thread_num(); }\n"


@dataclass(frozen=True, kw_only=True)
class Compiler:
    command: tuple[str, ...]
    """With the flags that choose the instruction set."""
    flags: tuple[str, ...]
    title: str
    """Its name, version and target. It differs wherever the instructions that it may use do."""
    arch: str
    vector_bytes: int
    vector_registers: int

    def build(self, source: str, options: tuple[str, ...] = ()) -> bytes:
        """A shared library. Raises `BuildError` where the source is at fault."""
        return _compile([*self.command, "-x", "c", "-", *self.flags, *options, "-lm"], source)

    def build_once(self, source: str, options: tuple[str, ...] = ()) -> bytes:
        """`build`, by way of the cache folder, which other machines may share."""
        if any(option.startswith("-I") for option in options):  # The headers may have changed.
            return self.build(source, options)
        path = self._cached(source, options)
        with contextlib.suppress(OSError):
            stored = path.read_bytes()
            if stored[:32] == hashlib.sha256(stored[32:]).digest():
                return stored[32:]
        binary = self.build(source, options)
        with contextlib.suppress(OSError):  # A reader that comes too early finds the hash wrong.
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(hashlib.sha256(binary).digest() + binary)
        return binary

    def _cached(self, source: str, options: tuple[str, ...] = ()) -> Path:
        identity = (self, cpu.cpu_name(), sorted(cpu.cpu_features()), platform.libc_ver(), source, *options)
        return cache_dir() / "native-v1" / hashlib.sha256(repr(identity).encode()).hexdigest()


def find() -> Compiler:
    """The one that `CC` names, or else the system's. Raises `DeviceError` with the cure."""
    return _find(os.environ.get("CC", "").strip(), os.environ.get("PATH"))


@functools.cache
def _find(chosen: str, path: str | None) -> Compiler:
    try:
        commands = [shlex.split(chosen)] if chosen else [[name] for name in _COMPILERS if shutil.which(name)]
    except ValueError as error:
        raise DeviceError(f"CC={chosen!r} is not a command: {error}. Correct it, or unset it.") from None
    faults = []
    for command in commands:
        try:
            return _described(without_unsafe(command))
        except (BuildError, DeviceError) as error:
            faults.append(f"{'CC=' * bool(chosen)}{shlex.join(command)} cannot be used: {str(error).rstrip('.')}.")
    cure = f"{'Set CC to GCC or Clang, or unset it. ' * bool(chosen)}{install_compiler_advice()}"
    raise DeviceError(" ".join(["the native device needs a C compiler.", *(faults or ["None was found."]), cure]))


def _described(command: list[str]) -> Compiler:
    try:
        command, macros = for_this_cpu(command), _macros(for_this_cpu(command))
    except BuildError:  # It does not know that flag.
        macros = _macros(command)
    family = "clang" if "__clang__" in macros else "gcc"
    parts = ("clang_major", "clang_minor", "clang_patchlevel") if family == "clang" else ("GNUC", "GNUC_MINOR")
    version = ".".join(macros.get(f"__{part}__", "0") for part in parts)
    if family == "gcc" and int(macros.get("__GNUC__", 0)) < _OLDEST_GCC:
        raise DeviceError(f"it is neither Clang nor GCC {_OLDEST_GCC} or later")
    here = cpu.cpu_features()
    if lacking := [name for name in _X86_FEATURES if here and f"__{name.upper()}__" in macros and name not in here]:
        raise DeviceError(f"it writes {lacking[0]} instructions, which this CPU lacks")
    _, arch, width, count = next(entry for entry in _INSTRUCTION_SETS if entry[0] in macros)
    target = hashlib.sha256(repr(sorted(macros.items())).encode()).hexdigest()[:8]
    title = " ".join([family, version, *(word for word in command if word.startswith("-")), f"({arch} {target})"])
    for flags in library_flags(macros):
        found = Compiler(
            command=tuple(command), flags=flags, title=title, arch=arch, vector_bytes=width, vector_registers=count
        )
        try:
            found.build_once(PROBE)
        except BuildError as error:
            fault = error
        else:
            return found
    raise DeviceError(f"it cannot build with OpenMP ({fault})")


def _macros(command: list[str]) -> dict[str, str]:
    lines = _run([*command, "-dM", "-E", "-x", "c", "-"], "").splitlines()
    return {name: value for name, _, value in (line.removeprefix("#define ").partition(" ") for line in lines)}


def _compile(command: list[str], source: str) -> bytes:
    try:
        with tempfile.TemporaryDirectory(prefix="loopwright-") as folder:
            _run([*command, "-o", f"{folder}/kernel.so"], source)
            return Path(folder, "kernel.so").read_bytes()
    except OSError as error:
        fault = f"the C compiler left no library ({error}). Check that TMPDIR can be written to."
        raise as_shortage(error) or DeviceError(fault) from None


def _run(command: list[str], source: str) -> str:
    try:
        done = subprocess.run(command, input=source, capture_output=True, encoding="utf-8", errors="replace")
    except OSError as error:
        raise as_shortage(error) or DeviceError(f"{command[0]} cannot be run ({error.strerror})") from None
    if done.returncode != 0:
        lines = done.stderr.strip().splitlines()
        faults = [line for line in lines if "error" in line or "cannot" in line] or lines
        said = "\n".join(line.replace("<stdin>:", "line ")[:300] for line in faults[:5])
        raise BuildError(f"the C compiler refused the code: {said or f'exit status {done.returncode}'}")
    return done.stdout
