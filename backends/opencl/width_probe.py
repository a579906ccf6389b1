"""What an OpenCL device really does with vectors. Another process finds out, once, since a wrong call may crash."""

import contextlib
import dataclasses
import hashlib
import json
import os
import platform
import re
import signal
import subprocess
import sys
import tempfile
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from loopwright.backends.cpu import cpu_features
from loopwright.backends.device import MAX_LANES, Device
from loopwright.backends.opencl.halves import prelude, widest_vector
from loopwright.backends.probe import call_in_child, install_driver_advice, machine_errors
from loopwright.common.errors import DeviceError, InputError, Rejected
from loopwright.common.files import cache_dir, write_text

_FOLDER = "vector-probes-v1"
_SAMPLES = "loopwright.backends.opencl.samples"
_WIDTHS = (16, 32, 64, 128)
_AVX2_BYTES = 32
_TIMEOUT_SECONDS = 120
_KILLS = (2, 9, 15)  # SIGINT, SIGKILL and SIGTERM.
_DRIVER_SETTINGS = (
    "OCL_ICD_FILENAMES",
    "OCL_ICD_VENDORS",
    "POCL_EXTRA_BUILD_FLAGS",
    "POCL_KERNELLIB_NAME",
    "POCL_LLVM_CPU_NAME",
    "PYOPENCL_BUILD_OPTIONS",
)


@dataclass(frozen=True)
class Findings:
    reported_bytes: int
    planned_bytes: int
    sound_bytes: int = 0
    """The widest vector on which the built-in functions are right, or 0 if they are on all."""
    fault: str = ""
    """What wider ones did."""
    fault_in_halves: str = ""
    """What they did when called on halves. Empty if that cures them."""

    def __str__(self) -> str:
        plan = f"It reports vectors of {self.reported_bytes} bytes, and is planned for {self.planned_bytes}"
        if not self.fault:
            why = ", since its compiler does not use AVX-512" * (self.planned_bytes < self.reported_bytes)
            return f"vectors of every width were right. {plan}{why}."
        cure = "Wider vectors are right, since built-in functions are called on their halves."
        if self.fault_in_halves:
            cure = f"Code with wider vectors is refused, since in halves too {self.fault_in_halves}."
        return f"vectors of up to {self.sound_bytes} bytes were right, but {self.fault}. {plan}. {cure}"


known: dict[tuple[str, str, str], Findings | str] = {}
"""By id, name and driver. Text says why a device is of no use. Workers, whose caches are private, are handed these."""
_lock = threading.Lock()


def findings(device: Device) -> Findings | None:
    """For this machine's device of that description, if it has one. Raises `DeviceError` if no width is right."""
    if not device.id.startswith("opencl:") or device.kind == "simulator" or (here := _as_reported(device)) is None:
        return None
    key = here.id, here.name, here.driver
    if key not in known:
        with _lock:
            known[key] = known.get(key) or _recalled(here) or _probe(here)
    if isinstance(found := known[key], str):
        raise DeviceError(found)
    return found


def probed(device: Device) -> Device:
    """`device` as it is found to be on this machine. A sound one stays as it was."""
    if (found := findings(device)) is None:
        return device
    is_narrowed = found.planned_bytes < found.reported_bytes
    planned = min(device.vector_bytes, found.planned_bytes) if is_narrowed else device.vector_bytes
    return dataclasses.replace(device, vector_bytes=planned, sound_vector_bytes=found.sound_bytes)


def present(device: Device) -> Device | None:
    """This machine's device of the same name and driver, as probed. None if it has none that works."""
    with contextlib.suppress(DeviceError):
        return probed(here) if findings(device) and (here := _as_reported(device)) else None
    return None


def made_safe(source: str, device: Device) -> str:
    """`source` as `device` runs it right. Raises `Rejected` if it cannot.

    The description may be from a pickle or another machine, so only this machine's findings count.
    """
    widest = widest_vector(source)
    if widest <= _WIDTHS[0] or (found := findings(device)) is None or not 0 < found.sound_bytes < widest:
        return source
    if found.fault_in_halves:
        raise Rejected(
            f"the code has vectors of {widest} bytes, and {device.driver} is right on {device.name} only up to "
            f"{found.sound_bytes}: {found.fault}, and in halves {found.fault_in_halves}. "
            "Use narrower vectors, or another driver."
        )
    cure = prelude(source, found.sound_bytes)
    return f"{cure}#line 1\n{source}" if cure else source


def is_in_doubt(tuned_on: Device, here: Device) -> bool:
    """Whether code was checked without knowledge of a fault that the probed device `here` has."""
    return here.sound_vector_bytes not in (0, tuned_on.sound_vector_bytes)


def _as_reported(device: Device) -> Device | None:
    try:
        from loopwright.backends.opencl.devices import counterpart
    except ModuleNotFoundError as error:
        if error.name != "pyopencl":
            raise
        return None
    return counterpart(device)


def probe_path(device: Device) -> Path:
    """Where the findings are kept. Virtual machines give unlike processors one name, so their features count too."""
    driver, features = (device.id, device.name, device.vendor, device.driver), sorted(cpu_features())
    identity = (driver, features, platform.node(), sys.prefix, [os.environ.get(name) for name in _DRIVER_SETTINGS])
    return cache_dir() / _FOLDER / f"{hashlib.sha256(repr(identity).encode()).hexdigest()}.json"


def _recalled(device: Device) -> Findings | None:
    try:
        stored = json.loads(probe_path(device).read_bytes())
    except (OSError, ValueError):
        return None
    types = {name: type(value) for name, value in stored.items()} if isinstance(stored, dict) else None
    return Findings(**stored) if types == {field.name: field.type for field in dataclasses.fields(Findings)} else None


class _Outcome(NamedTuple):
    passed: int
    """How many of the widths, from the narrowest."""
    fault: str
    lacks_avx512: bool
    is_lasting: bool
    """A kill from outside, or a busy machine, says nothing about the driver."""


def _probe(device: Device) -> Findings | str:
    widths = [width for width in _WIDTHS if width <= MAX_LANES * (8 if device.has_double else 4)]
    plain = halved = _try(device, widths, 0)
    if not plain.is_lasting:  # What is found decides the default device, and which stored winners count.
        plain = halved = _try(device, widths, 0)
    if not plain.passed:
        advice = install_driver_advice() if device.kind == "cpu" else "Check its driver, or choose another device."
        return f"{plain.fault}. {advice}"
    sound = widths[plain.passed - 1]
    planned = min(device.vector_bytes, sound, _AVX2_BYTES if plain.lacks_avx512 else sound)
    found = Findings(device.vector_bytes, planned)
    if plain.fault:
        halved = _try(device, widths[plain.passed :], sound)
        found = Findings(device.vector_bytes, planned, sound, plain.fault, halved.fault)
    if plain.is_lasting and halved.is_lasting:
        with contextlib.suppress(InputError):
            write_text(probe_path(device), json.dumps(dataclasses.asdict(found)))
    return found


@machine_errors()
def _try(device: Device, widths: list[int], sound_bytes: int) -> _Outcome:
    request = json.dumps([device.id, widths, sound_bytes])
    with tempfile.TemporaryDirectory(prefix="loopwright-probe-", ignore_cleanup_errors=True) as folder:
        try:
            # In a cache of its own, no other machine's build can answer.
            done = call_in_child(_SAMPLES, "serve", request, _TIMEOUT_SECONDS, POCL_CACHE_DIR=folder)
            output, ending, is_lasting = done.stdout, _ending(done), -done.returncode not in _KILLS
        except subprocess.TimeoutExpired as error:
            output = os.fsdecode(error.stdout or "")  # On POSIX it comes as bytes, whatever was asked for.
            ending, is_lasting = f"did not finish in {_TIMEOUT_SECONDS} s", False
    reports = [json.loads(line) for line in re.findall(r"^probed (\[.*\])\s*$", output, re.MULTILINE)]
    passed = sum(not fault for fault, _ in reports)
    lacks_avx512 = any(lacks for _, lacks in reports)
    if passed == len(widths):
        return _Outcome(passed, "", lacks_avx512, True)
    fault = reports[passed][0] if passed < len(reports) else ending
    return _Outcome(passed, f"a kernel on vectors of {widths[passed]} bytes {fault}", lacks_avx512, is_lasting)


def _ending(done: subprocess.CompletedProcess[str]) -> str:
    if -done.returncode == getattr(signal, "SIGPROF", None):
        return "ran on and on"
    if done.returncode < 0:
        return f"crashed ({signal.strsignal(-done.returncode)})"
    said = done.stderr.strip().splitlines() or [f"exit status {done.returncode}"]
    return f"failed ({said[-1][:200]})"
