"""What OpenCL's drivers for GPUs ask, shown with descriptions of GPUs and on the CPU's driver."""

import importlib.metadata
import os
import re
import shutil
import subprocess
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import loopy as lp
import numpy as np
import pytest
from handmade import AXPY
from stepping import numbers, schedule

import loopwright as lw
from loopwright.backends import devices
from loopwright.backends.limits import bytes_to_evict, check_limits
from loopwright.backends.profiles import PROFILES
from loopwright.common.errors import DeviceError, Rejected
from loopwright.search import placement
from loopwright.search.failures import as_failure
from loopwright.search.workers import build_pool

cl = pytest.importorskip("pyopencl")
from loopwright.backends.opencl import build, runtime  # noqa: E402
from loopwright.backends.opencl import devices as opencl_devices  # noqa: E402

AMD = replace(PROFILES["gfx90a"], id="opencl:0:0")
NVIDIA = replace(AMD, vendor="NVIDIA Corporation", compute_units=20, warp_size=32)


def test_the_pyopencl_that_is_required_takes_a_null_buffer(queue):
    assert "pyopencl>=2026.1.3" in importlib.metadata.requires("loopwright")
    cl.Kernel(build.build(queue.context, queue.device, "__kernel void f(__global int *a) {}", ()), "f").set_arg(0, None)


def test_a_half_scalar_needs_no_extension(opencl):
    s = schedule("{[i]: 0 <= i < n}", "out[i] = alpha*a[i]", {"a": "n", "out": "n"}, np.float16)
    found = s.with_dtypes({"alpha": np.float16}).compile(opencl)(a=np.float16([1, 3]), alpha=np.float16(1.5))
    assert found["out"].tolist() == [1.5, 4.5]


def test_a_discrete_gpu_comes_before_an_integrated_one_and_cuda_before_opencl(monkeypatch):
    integrated = replace(AMD, vendor="Intel", compute_units=96, warp_size=32, is_integrated=True)
    discrete, cuda = replace(integrated, compute_units=512, is_integrated=False), PROFILES["sm_80"]
    monkeypatch.setattr(devices, "diagnose", lambda device: None)
    monkeypatch.setattr(devices, "probed", lambda device: device)
    for found in ([integrated, NVIDIA], [discrete, cuda]):
        monkeypatch.setattr(devices, "_driven_devices", found.copy)
        assert devices.resolve() == found[1]


def test_a_gpu_is_known_by_its_pci_address(monkeypatch):
    def address(**handle):
        monkeypatch.setattr(opencl_devices, "_handle", lambda device: SimpleNamespace(**handle))
        return devices.hardware_id(AMD)

    place = SimpleNamespace(bus=-63, device=0, function=0)
    assert address(extensions="cl_amd_device_attribute_query", topology_amd=place) == "c1:00.0"
    place = {"pci_domain_id_nv": 1, "pci_bus_id_nv": 59, "pci_slot_id_nv": 0}
    assert address(extensions="cl_nv_device_attribute_query", **place) == "0001:3b:00"
    assert address(extensions="") is None


@pytest.mark.parametrize(
    ("code", "is_external"),
    [("MEM_OBJECT_ALLOCATION_FAILURE", True), ("DEVICE_NOT_AVAILABLE", True), ("INVALID_WORK_GROUP_SIZE", False)],
)
def test_the_error_code_says_whose_fault_it_is(code, is_external):
    with pytest.raises(DeviceError) as caught, runtime.OpenCLRuntime(AMD, None)._trying_to("run"):
        raise cl.RuntimeError(cl._cl._ErrorRecord(msg="failed", code=getattr(cl.status_code, code), routine="f"))
    found = as_failure(caught.value, "the kernel", 1)
    assert (found.is_external, found.is_lasting) == (is_external, False)


def test_builders_leave_an_exclusive_gpu_to_the_worker_that_times(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(devices, "open_runtime", lambda device: SimpleNamespace(build=lambda *_: b"built"))
    for mode, binary in (("Default", b"built"), ("Exclusive_Process", b"")):
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho {mode}\n")
        (tmp_path / "nvidia-smi").chmod(0o755)
        assert [devices.open_builder(device)(AXPY, {"n": 1}) for device in (NVIDIA, AMD)] == [binary, b"built"]


def test_few_builders_open_an_opencl_gpu(monkeypatch):
    idle = SimpleNamespace(kill=lambda: None, close=lambda: None)
    monkeypatch.setattr(build_pool, "Worker", lambda *_: idle)
    fakes = {"usable_cpus": lambda: range(64), "resolve": lambda device: device, "DeviceClient": lambda *_: idle}
    for name, value in fakes.items():
        monkeypatch.setattr(placement, name, value)
    for device, builders in ((AMD, 4), (replace(AMD, target="cuda"), 16)):
        with closing(placement.LocalPlacement(device, 30)) as opened:
            assert opened.pool.size == builders


def test_a_cold_run_copies_more_than_a_gpus_first_level_cache():
    assert bytes_to_evict(replace(AMD, cache_bytes=16 << 10)) == 256 << 20
    assert bytes_to_evict(PROFILES["sm_90"]) == 50 << 20


@pytest.mark.parametrize("nanoseconds", [1, 125 / 3])
def test_events_are_held_to_the_hosts_clock(opencl, queue, monkeypatch, nanoseconds):
    assert runtime.OpenCLRuntime(replace(opencl, kind="gpu"), queue)._tick == 1e-9
    monkeypatch.setattr(runtime.OpenCLRuntime, "_stamp", lambda self: int(time.perf_counter_ns() / nanoseconds))
    assert runtime.OpenCLRuntime(AMD, queue)._tick == pytest.approx(1e-9 * nanoseconds, rel=0.01)


def test_division_is_rounded_exactly_where_the_device_can(queue):
    option = "-cl-fp32-correctly-rounded-divide-sqrt"
    assert build.exact_options(SimpleNamespace(single_fp_config=cl.device_fp_config.FMA)) == []
    built = build.build(queue.context, queue.device, "__kernel void f() {}", ())
    is_able = bool(queue.device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT)
    assert (option in built.get_build_info(queue.device, cl.program_build_info.OPTIONS)) == is_able


def in_vectors(dtype, width):
    s = schedule("{[r, i]: 0 <= r < m and 0 <= i < n}", "out[r, i] = 2*a[r, i]", {"a": "m, n", "out": "m, n"}, dtype)
    s = lw.Schedule(s.kernel, device=AMD).split("i", width, names="vector,lane").vectorize("lane")
    return s.split("vector", 2, outer="g.0", inner="l.0").prefetch("a", "vector_inner,lane", width=width)


@pytest.mark.parametrize(("dtype", "width"), [(np.float32, 8), (np.float64, 2)])
def test_wide_moves_are_made_only_at_addresses_that_allow_them(simulator, capfd, dtype, width):
    """Oclgrind prints each misaligned access."""
    s = in_vectors(dtype, width)
    for n in (16, 18, 19):
        alignment = np.gcd(16, n * np.dtype(dtype).itemsize)
        assert f"-DLW_ALIGN_a={alignment}" in build.build_options(s.program(), AMD, {"m": 3, "n": n})
        a = numbers(3, n, dtype=dtype)
        np.testing.assert_array_equal(s.compile(simulator)(a=a)["out"], 2 * a)
    assert not any(capfd.readouterr())
    assert "LW_ALIGN" not in str(build.build_options(s.program(), AMD, {"m": 3, "n": 16}, with_offsets=True))


@pytest.mark.skipif(not shutil.which("clang"), reason="needs Clang")
def test_an_aligned_vector_is_one_load_on_nvidias_gpus():
    source = in_vectors(np.float32, 4).code()
    command = ["clang", "-x", "cl", "-O2", "-S", "-target", "nvptx64-nvidia-nvcl", "-o-", "-"]
    for options, is_wide in (([], False), (["-DLW_ALIGN_a=16"], True)):
        ptx = subprocess.run(command + options, input=source, capture_output=True, text=True, check=True).stdout
        assert bool(re.search(r"ld\.global(\.nc)?\.v(4\..32|2\..64)", ptx)) == is_wide


def test_private_doubles_tables_and_constant_arguments_meet_their_limits():
    def check(statement, *variables, **device):
        knl = lp.make_kernel("{[i]: 0 <= i < 8}", statement, [*variables, ...], lang_version=(2018, 2))
        knl = lp.add_dtypes(knl, {"out": np.float32})
        check_limits(lw.Schedule(knl).program("opencl"), replace(AMD, **device), {})

    check("out[i] = 2*out[i]", has_double=False)
    with pytest.raises(Rejected, match=r"computes in float64, and .* has no double precision"):
        check("<float64> t = i\nout[i] = t*t", has_double=False)
    space = {"address_space": lp.AddressSpace.GLOBAL, "read_only": True}
    table = lp.TemporaryVariable("table", initializer=np.arange(2100, dtype=np.float32), shape=lp.auto, **space)
    check("out[i] = table[i]", table, constant_bytes=8400)
    with pytest.raises(Rejected, match="constant memory needs 8400 bytes, the limit is 8192"):
        check("out[i] = table[i]", table, constant_bytes=8192)
    constants = [lp.ConstantArg(f"c{n}", np.float32, shape=8) for n in range(10)]
    total = "out[i] = " + " + ".join(f"c{n}[i]" for n in range(10))
    check(total, *constants, kind="cpu")
    with pytest.raises(Rejected, match="constant memory needs 10 arguments, the limit is 9"):
        check(total, *constants, max_constant_arguments=9)


def test_the_manual_advises_a_store_for_each_machine():
    page = (Path(__file__).parents[3] / "docs" / "cluster.md").read_text()
    assert re.search(r"NFS.*LOOPWRIGHT_DATA_DIR.*loopwright results merge", page, re.DOTALL)
