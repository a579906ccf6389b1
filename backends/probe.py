"""Whether a device works, found by a tiny build in another process: a broken driver aborts the process it is in."""

import contextlib
import functools
import hashlib
import os
import platform
import shutil
import subprocess
import sys
from collections.abc import Iterator

from loopwright.backends.device import Device
from loopwright.common.errors import DeviceError, as_shortage
from loopwright.common.files import cache_dir

_TIMEOUT_SECONDS = 120
_LINKER_SIGNS = ("final linking", "linker", "cannot find -l", "crti.o", "crtbegin")

# For each package manager: its command, the OpenCL driver for CPUs, and what that driver links kernels with.
_PACKAGES = {
    "apt-get": ("sudo apt-get install -y", "pocl-opencl-icd", "binutils gcc libc6-dev"),
    "dnf": ("sudo dnf install -y", "pocl", "binutils gcc glibc-devel"),
    "zypper": ("sudo zypper install -y", "pocl", "binutils gcc glibc-devel"),
    "pacman": ("sudo pacman -S", "pocl", "binutils gcc"),
}


@contextlib.contextmanager
def machine_errors() -> Iterator[None]:
    """Raise as ours what the system refuses: a temporary folder, a file or a process."""
    try:
        yield
    except OSError as error:
        raise as_shortage(error) or DeviceError(f"a tool or a temporary folder cannot be used: {error}") from error


@machine_errors()
def call_in_child(
    module: str, function: str, argument: str, timeout: float, **environment: str
) -> subprocess.CompletedProcess[str]:
    """Call a function in a new Python, which finds the modules that this one does. Raises `TimeoutExpired`."""
    script = f"import sys; sys.path[:] = sys.argv[2:]; from {module} import {function}; {function}(sys.argv[1])"
    return subprocess.run(
        [sys.executable, "-c", script, argument, *map(str, sys.path)],
        env={**os.environ, **environment},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        timeout=timeout,
    )


@functools.cache
def diagnose(device: Device) -> str | None:
    """None if `device` builds and runs a kernel, else what is wrong and how to cure it. Success is remembered."""
    if device.target == "c":  # It is described only once its compiler has built something.
        return None
    # The host and the linker count too: a cluster's nodes share a home folder, but not their tools.
    identity = (device.name, device.vendor, device.driver, platform.node(), sys.prefix, shutil.which("ld"))
    marker = cache_dir() / "working-devices-v1" / hashlib.sha256(repr(identity).encode()).hexdigest()
    if os.path.exists(marker):
        return None
    try:
        done = call_in_child("loopwright.backends.tiny_kernel", "run", device.id, _TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        return f"a tiny kernel did not finish in {_TIMEOUT_SECONDS} s. Check the driver, or choose another device."
    if done.returncode != 0:
        return explain(device, done.stderr.strip() or f"exit status {done.returncode}")
    with contextlib.suppress(OSError):
        marker.parent.mkdir(parents=True, exist_ok=True)
        marker.touch()
    return None


def explain(device: Device, output: str) -> str:
    """Word a failed probe's `output`, with its cure."""
    is_pocl = device.driver.startswith("PoCL")
    if is_pocl and any(sign in output.lower() for sign in _LINKER_SIGNS):
        command, _, linker = _packages()
        cure = "xcode-select --install" if sys.platform == "darwin" else f"{command} {linker}"
        return f"PoCL needs a linker and the C library's development files. Install them with: {cure}"
    if is_pocl and "unknown target cpu" in output.lower():
        return f"this build of PoCL is older than the CPU. {install_driver_advice()}"
    advice = install_driver_advice() if device.kind == "cpu" else "Check its driver, or choose another device."
    return f"a tiny kernel failed ({output.splitlines()[-1][:300]}). {advice}"


def install_driver_advice() -> str:
    command, driver, linker = _packages()
    if sys.platform != "linux" or os.path.isdir(os.path.join(sys.prefix, "conda-meta")):
        return "Install a driver for the CPU with: conda install -c conda-forge pocl"
    return f"Install a driver for the CPU with: {command} {driver} {linker}"


def install_gxx_advice() -> str:
    package = {"apt-get": "g++", "pacman": "gcc"}.get(_manager(), "gcc-c++")
    return f"Install it with: {_packages()[0]} {package}"


def install_compiler_advice() -> str:
    packages = {"apt-get": "gcc libc6-dev", "pacman": "gcc"}.get(_manager(), "gcc glibc-devel")
    return f"Install one with: {_packages()[0]} {packages}, or with no root: conda install -c conda-forge c-compiler"


def _manager() -> str:
    return next((manager for manager in _PACKAGES if shutil.which(manager)), "apt-get")


def _packages() -> tuple[str, str, str]:
    return _PACKAGES[_manager()]
