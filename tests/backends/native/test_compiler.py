"""Finding a compiler, what it targets, the cache of its work, and when the native device is the default."""

import os
import shutil
from dataclasses import replace

import pytest
from toolchains import COMPILERS, needs, needs_x86

from loopwright.backends import cpu as machine
from loopwright.backends import devices
from loopwright.backends.device import Device
from loopwright.backends.devices import list_devices, resolve
from loopwright.backends.native import compiler
from loopwright.common.errors import BuildError, DeviceError

pytestmark = pytest.mark.slow

SOURCE = "int answer(void) { return 42; }\n"
CURE = r"Install one with: .* gcc.*, or with no root: conda install"


def script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return str(path)


@pytest.mark.parametrize("family", COMPILERS)
@pytest.mark.parametrize(
    ("march", "expected"),
    [
        ("x86-64", ("sse2", 16, 16)),
        ("sandybridge", ("avx", 32, 16)),
        ("haswell", ("avx2", 32, 16)),
        ("skylake-avx512", ("avx512", 64, 32)),
    ],
)
def test_width_and_registers_follow_what_the_compiler_targets(monkeypatch, family, march, expected):
    needs(family)
    needs_x86()
    monkeypatch.setattr(compiler, "_find", compiler._find.__wrapped__)
    monkeypatch.setattr(machine, "cpu_features", lambda: frozenset(compiler._X86_FEATURES))
    monkeypatch.setenv("CC", f"{family} -march={march}")
    device = resolve("native")
    assert (device.arch, device.vector_bytes, device.vector_registers) == expected
    assert device.driver.startswith(family) and march in device.driver


def test_a_compiler_for_arm_gives_neon():
    needs("aarch64-linux-gnu-gcc")
    found = compiler._described(["aarch64-linux-gnu-gcc"])
    assert (found.arch, found.vector_bytes, found.vector_registers) == ("neon", 16, 32)


def test_instructions_that_this_cpu_lacks_are_refused(monkeypatch):
    needs("gcc")
    needs_x86()
    monkeypatch.setattr(machine, "cpu_features", lambda: frozenset(["avx", "avx2", "fma", "f16c", "bmi2"]))
    monkeypatch.setenv("CC", "gcc -march=skylake-avx512")
    with pytest.raises(DeviceError, match="writes avx512f instructions, which this CPU lacks"):
        resolve("native")


def test_cache_sizes_come_from_the_system(monkeypatch, tmp_path):
    cpu = tmp_path / f"cpu{min(machine.usable_cpus())}"
    monkeypatch.setattr(machine, "_CACHES", tmp_path)
    assert machine.cache_sizes.__wrapped__() == (0, 0)
    caches = [("Data", 1, "48K", "3"), ("Instruction", 1, "32K", "3"), ("Unified", 2, "2048K", "00000000,000000ff")]
    for number, values in enumerate([*caches, ("Unified", 3, "32768K", "ffff")]):
        (folder := cpu / f"cache/index{number}").mkdir(parents=True)
        for name, value in zip(["type", "level", "size", "shared_cpu_map"], values, strict=True):
            (folder / name).write_text(f"{value}\n")
    (cpu / "topology").mkdir()
    (cpu / "topology/thread_siblings").write_text("00000003\n")
    assert machine.cache_sizes.__wrapped__() == (512 << 10, 32 << 20)


@pytest.fixture
def builds(native, monkeypatch, tmp_path):
    """The sources that have been compiled, with an empty cache. The count of them stands in for each binary."""
    sources = []
    monkeypatch.setenv("LOOPWRIGHT_CACHE_DIR", str(tmp_path / "cache"))
    compiler.find()
    monkeypatch.setattr(compiler, "_compile", lambda _, source: sources.append(source) or b"%d" % len(sources))
    return sources


def test_a_shared_cache_never_serves_the_code_of_another_cpu_or_compiler(builds, monkeypatch):
    found = compiler.find()
    assert [found.build_once(SOURCE), found.build_once(SOURCE), found.build_once(SOURCE + "\n")] == [b"1", b"1", b"2"]
    for owner, name, value in [
        (machine, "cpu_name", "another CPU"),
        (machine, "cpu_features", machine.cpu_features() | {"more"}),
        (compiler.platform, "libc_ver", ("glibc", "2.999")),
    ]:
        with monkeypatch.context() as elsewhere:
            elsewhere.setattr(owner, name, lambda value=value: value)
            assert found.build_once(SOURCE) not in (b"1", b"2")
    assert replace(found, title="another version").build_once(SOURCE) == b"6"
    assert (found.build_once(SOURCE), len(builds)) == (b"1", 6)


def test_one_command_that_targets_two_cpus_is_two_drivers(monkeypatch, tmp_path):
    needs("gcc")
    needs_x86()
    monkeypatch.setattr(compiler, "_find", compiler._find.__wrapped__)
    drivers = set()
    for extra in ("", "-mssse3"):
        monkeypatch.setenv("CC", script(tmp_path / "cc", f'exec gcc "$@" -march=x86-64 {extra}'))
        drivers.add(resolve("native").driver)
    assert len(drivers) == 2


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-1], lambda data: data + b"0"])
def test_a_damaged_cache_is_mended(builds, tmp_path, damage):
    found = compiler.find()
    found.build_once(SOURCE)
    for path in (tmp_path / "cache").glob("*/*"):
        path.write_bytes(damage(path.read_bytes()))
    assert [found.build_once(SOURCE), found.build_once(SOURCE)] == [b"2", b"2"]


def test_an_unwritable_cache_only_costs_time(builds, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("LOOPWRIGHT_CACHE_DIR", str(tmp_path / "file" / "folder"))
    assert [compiler.find().build_once(SOURCE) for _ in range(2)] == [b"1", b"2"]


def test_a_fault_in_the_source_is_quoted_with_its_line():
    with pytest.raises(BuildError, match=r"refused the code: line 2:.*beta"):
        compiler.find().build("\nint f(void) { return beta; }")


def test_without_a_compiler_the_cure_is_named_and_the_device_is_not_listed(monkeypatch, tmp_path, as_default):
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    for spec in ("native", "cpu", None):
        with pytest.raises(DeviceError, match=rf"needs a C compiler\. None was found\. {CURE}"):
            resolve(spec)
    assert list_devices() == []


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("no-such-compiler", r"CC=no-such-compiler cannot be used: no-such-compiler cannot be run \(No such file"),
        ("false", "CC=false cannot be used: .*exit status 1"),
        ("true", "CC=true cannot be used: it is neither Clang nor GCC 9 or later"),
        ("gcc -fnonsense", "cannot be used: .*-fnonsense"),
        ("gcc -nostdinc", r"cannot be used: .*math\.h"),
    ],
)
def test_a_failing_compiler_is_named_with_the_cure(monkeypatch, command, message):
    needs(*["gcc"] * command.startswith("gcc"))
    monkeypatch.setenv("CC", command)
    with pytest.raises(DeviceError, match=rf"(?s){message}.* Set CC to GCC or Clang, or unset it\. {CURE}"):
        resolve("native")


def test_a_cc_that_is_no_command(monkeypatch):
    monkeypatch.setenv("CC", "gcc '")
    with pytest.raises(DeviceError, match=r"is not a command: .* Correct it, or unset it"):
        resolve("native")


def test_clang_comes_first_and_a_broken_one_gives_way_to_gcc(monkeypatch, tmp_path):
    needs("gcc")
    monkeypatch.delenv("CC", raising=False)
    assert resolve("native").driver.startswith("clang" if shutil.which("clang") else "gcc")
    script(tmp_path / "clang", "exit 1")
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    assert resolve("native").driver.startswith("gcc")


SIMULATOR = Device(id="opencl:0:0", name="Oclgrind Simulator", kind="simulator")
POCL = Device(id="opencl:1:0", name="Xeon", driver="PoCL 3.0", compute_units=1)
GPU = Device(id="opencl:2:0", name="Radeon", kind="gpu")


@pytest.mark.parametrize(
    ("working", "broken", "default", "cpu"),
    [
        ([SIMULATOR, POCL], [], POCL, POCL),
        ([POCL, GPU], [], GPU, POCL),
        ([GPU], [POCL], GPU, None),
        ([SIMULATOR], [POCL, GPU], None, None),
        ([SIMULATOR], [], None, None),
        ([], [], None, None),
    ],
)
def test_it_is_the_default_and_the_cpu_only_where_no_other_works(monkeypatch, native, working, broken, default, cpu):
    monkeypatch.setattr(devices, "_driven_devices", lambda: working + broken)
    monkeypatch.setattr(devices, "diagnose", lambda device: "it is broken" if device in broken else None)
    assert (resolve(None), resolve("cpu"), resolve(" Native ")) == (default or native, cpu or native, native)
    assert list_devices() == [*working, *broken, native]
