"""Ways to build and run a schedule's C. Each is a function from a Schedule to something like `s.compile()`."""

import functools
import os
import platform
import shutil
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

from loopwright.backends import cpu, numpy_arrays
from loopwright.backends.arguments import (
    call_sizes,
    layout_of,
    needed_layouts,
    serving_strides,
    temporary_bytes,
    to_scalar,
)
from loopwright.backends.c_flags import library_flags
from loopwright.backends.device import Device
from loopwright.backends.devices import resolve
from loopwright.backends.limits import check_runnable
from loopwright.backends.native import compiler, library
from loopwright.backends.program import Scalar

IS_X86 = platform.machine() == "x86_64"
COMPILERS = ("gcc", "clang")
NEON = Device(name="Arm CPU", target="c", arch="neon", vector_bytes=16, vector_registers=32, private_bytes=16 << 20)

_SANITIZE = ["-O1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
_CROSS = "aarch64-linux-gnu-gcc"


def each(*names):
    """Runs a test with each of these as its fixture `build`."""
    return pytest.mark.parametrize("build", names, indirect=True)


def needs(*programs):
    if missing := [name for name in programs if not shutil.which(name)]:
        pytest.skip(f"needs {' and '.join(missing)}")


def needs_x86(*features):
    if not IS_X86 or not cpu.cpu_features() >= set(features):
        pytest.skip(" with ".join(["needs an x86-64 CPU", *features]))


def in_python(script, **environment):
    """What a script prints in a new process, which can import the helpers of these tests."""
    path = os.pathsep.join([str(Path(__file__).parent), *filter(None, [os.environ.get("PYTHONPATH")])])
    plain = {name: value for name, value in os.environ.items() if not name.startswith("OMP_")}
    command, environment = [sys.executable, "-c", script], plain | {"PYTHONPATH": path} | environment
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


def choose(name, monkeypatch):
    """`name` is "gcc" or "clang", either of them followed by "-sse2" or "-sanitized", or "neon"."""
    family, _, variant = name.partition("-")
    needs(*([_CROSS, *["qemu-aarch64"] * IS_X86] if name == "neon" else [family]))
    if variant == "sse2":
        needs_x86()
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    if name != "neon":
        monkeypatch.setenv("CC", f"{family} -march=x86-64" if variant == "sse2" else family)
    if name == "neon" or variant == "sanitized":
        return _harness(name)
    return lambda s: s.compile("native")


@functools.cache
def _harness(name):
    if name == "neon":
        libc = subprocess.check_output([_CROSS, "-print-file-name=libc.so.6"], text=True).strip()
        launcher = ["qemu-aarch64", "-L", Path(libc).resolve().parents[1]] if IS_X86 else []
        return Harness([_CROSS], [*library_flags(())[0]], [], launcher)
    found = compiler.find()
    return Harness(found.command, found.flags, _SANITIZE, [])


class Harness:
    """Runs Programs in `harness.c`, and fails the test unless that ends well and says nothing."""

    def __init__(self, command, flags, checks, launcher):
        self._command, self._flags, self._checks, self._launcher = command, flags, checks, launcher
        self._folder = tempfile.TemporaryDirectory(prefix="loopwright-harness-")
        self._path = Path(self._folder.name)
        # Older sanitizers collide with a position-independent program where the kernel randomises addresses widely.
        linked = [*command, *checks, "-no-pie", "-o", self._path / "harness"]
        if subprocess.run([*linked, "-x", "c", "-"], input=b"int main() {}", capture_output=True).returncode:
            pytest.skip(f"needs the libraries with which {' '.join([*command, *checks])} links a program")
        subprocess.run([*linked, Path(__file__).with_name("harness.c"), "-ldl"], check=True)

    def __call__(self, s):
        return self.load(s.program("c"), s.sizes)

    def load(self, program, defaults=()):
        built = self._path / f"{program.digest()}.so"
        command = [*self._command, "-x", "c", "-", *self._flags, *self._checks, "-lm", "-o", built]
        subprocess.run(command, input=program.source.encode(), check=True)
        return lambda **args: self._call(program, built, args, dict(defaults))

    def _call(self, program, built, args, defaults):
        given = {a.name: layout_of(args[a.name]) for a in program.arrays if a.name in args}
        strides = {a.name: serving_strides(a, given[a.name]) for a in program.arrays if a.name in args}
        sizes = call_sizes(program, given, strides, {}, args, defaults)
        check_runnable(program, resolve("native"), sizes)
        layouts = needed_layouts(program, sizes, given)
        memories = {name: np.full(count, 0xFF, np.uint8) for name, count in temporary_bytes(program, sizes).items()}
        for name, layout in layouts.items():
            memories[name] = (
                numpy_arrays.pack(args[name], layout) if name in args else numpy_arrays.zeros(layout.nbytes)
            )
        codes, fields, places = library.packer(program).format, [], {}
        for each in (*program.arguments, *program.temporaries):
            if isinstance(each, Scalar):
                fields += library.fields_of(to_scalar(each, (args | sizes)[each.name]))
            else:
                fields.append(0)
                places[each.name] = struct.calcsize(codes[: len(fields)]) - struct.calcsize("P")
        block = struct.pack(codes, *fields, 0, cpu.thread_count())
        parts = [struct.pack("l", len(block)), block]
        for name, place in places.items():
            parts += [struct.pack("ll", place, memories[name].nbytes), memories[name].tobytes()]
        (self._path / "call").write_bytes(b"".join(parts))

        command = [*self._launcher, self._path / "harness", built, self._path / "call"]
        done = subprocess.run(command, capture_output=True, env=os.environ | {"ASAN_OPTIONS": "detect_leaks=0"})
        assert (done.returncode, done.stderr) == (0, b""), done.stderr.decode(errors="replace")[:3000]
        ends = np.cumsum([memories[name].nbytes for name in places])
        after = dict(zip(places, np.split(np.frombuffer(done.stdout, np.uint8), ends[:-1]), strict=True))
        return {
            a.name: numpy_arrays.view_as(after[a.name].copy(), layouts[a.name]) for a in program.arrays if a.is_output
        }
