import os
import subprocess
import sys
from dataclasses import replace

import pytest
from stepping import make_default

from loopwright.backends import devices, probe
from loopwright.backends.device import Device
from loopwright.backends.devices import open_runtime, resolve
from loopwright.backends.opencl import pocl
from loopwright.common.errors import DeviceError, InputError

pytestmark = pytest.mark.devices("opencl")

SIMULATOR = Device(id="opencl:0:0", name="Oclgrind Simulator", kind="simulator", compute_units=99)
CPU = Device(id="opencl:1:0", name="Xeon", driver="PoCL 3.0", compute_units=64)
GPU = Device(id="opencl:2:0", name="Radeon", kind="gpu")


def pretend(monkeypatch, found, broken=()):
    monkeypatch.setattr(devices, "_driven_devices", lambda: found)
    monkeypatch.setattr(devices, "diagnose", lambda device: "it is broken" if device in broken else None)


def python(code, **environment):
    done = subprocess.run([sys.executable, "-c", code], env=os.environ | environment, capture_output=True, text=True)
    return done.stdout.strip() + done.stderr


def test_every_way_to_name_a_device(device, queue, monkeypatch):
    for spec in (device, device.id, device.name.upper(), queue, queue.context, queue.device):
        assert resolve(spec) == device
    assert open_runtime(queue).queue is queue
    monkeypatch.setenv("PYOPENCL_CTX", device.id.removeprefix("opencl:"))
    assert resolve(None) == device


def test_bad_names(device, monkeypatch):
    with pytest.raises(DeviceError, match=f"no device 'opencl:9:9'. The devices are .*{device.id}"):
        resolve("opencl:9:9")
    with pytest.raises(InputError, match="float does not name a device"):
        resolve(1.5)
    with pytest.raises(DeviceError, match=r"no device opencl:2:0 \(Radeon\) on this machine"):
        open_runtime(GPU)
    monkeypatch.setenv("PYOPENCL_CTX", "nonesuch")
    with pytest.raises(DeviceError, match=r"PYOPENCL_CTX='nonesuch' names no device\. The devices are"):
        resolve(None)


def test_the_default_is_the_best_that_works_and_never_a_simulator(monkeypatch):
    pretend(monkeypatch, [SIMULATOR, CPU, GPU])
    assert [resolve(spec) for spec in (None, "opencl", "cpu", "pocl", "oclgrind")] == [GPU, GPU, CPU, CPU, SIMULATOR]
    pretend(monkeypatch, [SIMULATOR, CPU, GPU], broken=[GPU])
    with pytest.warns(UserWarning, match=r"default device is opencl:1:0 \(Xeon\), since opencl:2:0 .* it is broken"):
        assert resolve(None) == CPU
    with pytest.raises(DeviceError, match=r"opencl:2:0 \(Radeon\) does not work: it is broken"):
        resolve("radeon")
    pretend(monkeypatch, [SIMULATOR])
    monkeypatch.setenv("CC", "false")
    with pytest.raises(DeviceError, match=r"no OpenCL device was found\. Install .* with: .*pocl"):
        resolve(None)


def test_a_missing_linker_gets_its_cure(device, tmp_path):
    if not device.driver.startswith("PoCL 3.0"):
        pytest.skip("only the PoCL wheel looks for the linker on the PATH")
    (tmp_path / "ld").write_text("#!/bin/sh\necho 'ld: cannot find crti.o' >&2\nexit 1\n")
    (tmp_path / "ld").chmod(0o755)
    code = f"from loopwright.backends.devices import resolve; resolve({device.id!r})"
    said = python(code, PATH=f"{tmp_path}:{os.environ['PATH']}", COMPILER_PATH=str(tmp_path))
    assert "DeviceError" in said
    assert "PoCL needs a linker" in said
    assert "binutils gcc" in said


def test_other_faults_are_explained():
    assert "older than the CPU. Install" in probe.explain(CPU, "error: unknown target CPU 'generic'")
    assert "failed (out of luck). Check its driver" in probe.explain(GPU, "Traceback\nout of luck")


def test_only_success_is_remembered(device, monkeypatch, tmp_path):
    statuses = [-6, 0, 0]
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: subprocess.CompletedProcess([], statuses.pop(0), "", ""))
    monkeypatch.setenv("LOOPWRIGHT_CACHE_DIR", str(tmp_path))
    diagnose = probe.diagnose.__wrapped__  # As each new process sees it.
    assert "exit status -6" in diagnose(device)
    assert (diagnose(device), diagnose(device), statuses) == (None, None, [0])
    assert (diagnose(replace(device, driver="newer")), statuses) == (None, [])


@pytest.mark.devices("native", "opencl")
def test_unwritable_caches_break_nothing(device, tmp_path, monkeypatch):
    if device.id == "native":
        make_default(device, monkeypatch)
    (tmp_path / "file").touch()
    blocked = str(tmp_path / "file" / "folder")
    monkeypatch.delenv("POCL_CACHE_DIR", raising=False)
    code = "from loopwright.backends.devices import resolve; print(resolve().id)"
    assert python(code, LOOPWRIGHT_CACHE_DIR=blocked, XDG_CACHE_HOME=blocked) == device.id


@pytest.mark.parametrize(
    ("cpus", "preset", "expected"),
    [
        ({0, 1, 2, 3}, {}, "1"),
        ({2, 3}, {}, None),
        ({0, 1, 2, 3}, {"POCL_AFFINITY": "0"}, "0"),
        ({0, 1, 2, 3}, {"POCL_MAX_PTHREAD_COUNT": "1"}, None),
    ],
)
def test_threads_are_pinned_only_when_every_cpu_is_ours(monkeypatch, cpus, preset, expected):
    monkeypatch.setattr(os, "environ", {"POCL_CACHE_DIR": "unused", **preset})
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: cpus, raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: 4)
    pocl.prepare_environment()
    assert os.environ.get("POCL_AFFINITY") == expected
