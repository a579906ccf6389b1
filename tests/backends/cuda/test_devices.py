"""Profiles, occupancy, and what is said when a part of CUDA is missing."""

import os
import subprocess
import sys
from dataclasses import replace

import pytest
from stepping import numbers, schedule

import loopwright as lw
from loopwright.backends import resources
from loopwright.backends.cuda import nvrtc
from loopwright.backends.devices import resolve


def doubling():
    return schedule("{[i]: 0 <= i < n}", "out[i] = 2*a[i]", {"a": "n", "out": "n"})


@pytest.mark.parametrize(
    ("arch", "threads", "registers", "shared", "expected"),
    [
        ("sm_90", 32, 16, 0, (32, 0.5)),
        ("sm_90", 256, 32, 0, (8, 1.0)),
        ("sm_90", 256, 33, 0, (6, 0.75)),
        ("sm_90", 96, 168, 0, (4, 0.1875)),
        ("sm_90", 1024, 65, 0, (0, 0.0)),
        ("sm_90", 128, 32, 76800, (3, 0.1875)),
        ("sm_90", 128, 32, 76801, (2, 0.125)),
        ("sm_80", 128, 32, 76800, (2, 0.125)),
    ],
)
def test_occupancy(arch, threads, registers, shared, expected):
    assert resources.occupancy(resolve(arch), threads, registers, shared) == expected


def test_code_that_cannot_launch_or_spills_badly_is_rejected():
    (used,) = nvrtc.build(doubling().program("cuda"), resolve("sm_90"), {"n": 5}).resources
    assert resources.resources_of(resources.pack(b"\n\0code", ["-DX"], [used])) == (used,)
    resources.check_launchable([used])
    resources.check_spills([replace(used, spill_bytes=512)])
    with pytest.raises(lw.Error, match="register spills need 516 bytes, the limit is 512"):
        resources.check_spills([replace(used, spill_bytes=516)])
    with pytest.raises(lw.Error, match="does not fit on a multiprocessor"):
        resources.check_launchable([replace(used, resident_groups=0)])


def test_profiles_plan_but_do_not_run_and_the_emulator_does_not_time():
    assert [(d.target, d.warp_size) for d in map(resolve, ("sm_80", "gfx90a"))] == [("cuda", 32), ("opencl", 64)]
    with pytest.raises(lw.Error, match=r"sm_90 only describes a device.*'cuda-cpu'"):
        doubling().compile("sm_90")(a=numbers(3))
    with pytest.raises(lw.Error, match="cuda-cpu only checks CUDA code"):
        lw.tune(doubling().kernel, sizes={"n": 5}, device="cuda-cpu", store=False)


def test_nvrtc_names_what_it_refuses():
    with pytest.raises(lw.Error, match=r"NVRTC refused the code: kernel.cu\(1\): error.*nonsense"):
        nvrtc.compile_source("__global__ void f() { nonsense; }", "sm_90", ())
    with pytest.raises(lw.Error, match=r"cannot compile for sm_60.*nvidia-cuda-nvrtc-cu12"):
        nvrtc.compile_source("", "sm_60", ())


def complaint(setup, statement, **environment):
    script = f"""
import sys
{setup}
import loopwright as lw
from loopwright.backends.devices import open_runtime, resolve
from loopwright.backends.cuda import emulator, nvrtc
try:
    {statement}
except lw.Error as error:
    print(error)
"""
    command, environment = [sys.executable, "-c", script], os.environ | environment
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout


def without_library(name):
    """Makes the bindings' search for one of NVIDIA's libraries fail, as it does where that is not installed."""
    return f"""
import cuda.pathfinder as finder
def load(name, found=finder.load_nvidia_dynamic_lib):
    if name == {name!r}:
        raise finder.DynamicLibNotFoundError(name)
    return found(name)
finder.load_nvidia_dynamic_lib = load
"""


@pytest.mark.parametrize(
    ("setup", "statement", "message"),
    [
        (
            "sys.modules['cuda'] = None",
            "resolve('cuda:0')",
            "cuda-bindings. Install it with: pip install 'cuda-bindings==13.*'",
        ),
        (without_library("nvrtc"), "nvrtc.version()", "'nvidia-cuda-nvrtc==13.*'"),
        (without_library("cuda"), "resolve('cuda:0')", "libcuda.so.1 was not found. Install it from"),
        (
            "import os; os.environ['CC'] = 'false'; sys.modules['cuda'] = sys.modules['pyopencl'] = None",
            "resolve()",
            "Install it with: pip install pyopencl",
        ),
        ("import os; os.environ['PATH'] = ''", "emulator.Module('', (), 0)", "cuda-cpu needs g++. Install it with: "),
    ],
    ids=["extra", "nvrtc", "driver", "everything", "g++"],
)
def test_what_is_missing_is_named_with_its_cure(setup, statement, message):
    assert message in complaint(setup, statement)
