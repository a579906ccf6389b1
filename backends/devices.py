"""Finding, choosing and opening devices. A target's own modules load only when they are needed."""

import contextlib
import os
import subprocess
import warnings
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

from loopwright.backends.device import NATIVE, Device
from loopwright.backends.opencl.width_probe import probed
from loopwright.backends.probe import diagnose, install_driver_advice
from loopwright.backends.profiles import EMULATOR, PROFILES
from loopwright.backends.program import Program
from loopwright.backends.runtime import Runtime
from loopwright.common.errors import DeviceError, InputError

_NO_PYOPENCL = "OpenCL needs the package pyopencl. Install it with: pip install pyopencl"


class GpuPassedOver(UserWarning):
    """The machine has a GPU that cannot be used, so the default device is another."""


def _opencl() -> ModuleType | None:
    """None without pyopencl, which CUDA does not need."""
    try:
        from loopwright.backends.opencl import devices as opencl_devices
    except ModuleNotFoundError as error:
        if error.name != "pyopencl":
            raise
        return None
    return opencl_devices


def _cuda_devices() -> list[Device]:
    from loopwright.backends.cuda import driver

    return list(driver.discover())


def cuda_trouble() -> str | None:
    """Why CUDA cannot be used, on a machine that shows an NVIDIA GPU."""
    from loopwright.backends.cuda.driver import NoGpu

    try:
        _cuda_devices()
    except DeviceError as error:
        return None if isinstance(error, NoGpu) else str(error)
    return None


def native_device() -> Device:
    """Raises `DeviceError` where no C compiler works."""
    from loopwright.backends.native.runtime import describe

    return describe()


def list_devices() -> list[Device]:
    """Every device that a driver reports, and the native one. See `diagnose` and `probed` for what each really does."""
    devices = _driven_devices()
    with contextlib.suppress(DeviceError):  # Asking for it by name says what it lacks.
        devices.append(native_device())
    return devices


def _driven_devices() -> list[Device]:
    devices = []
    with contextlib.suppress(DeviceError):  # Asking for CUDA by name says what it lacks.
        devices += _cuda_devices()
    opencl = _opencl()
    return devices + list(opencl.discover() if opencl else ())


def resolve(spec: Any = None) -> Device:
    """The device that `spec` names: a Device, a pyopencl queue, context or device, an id, a profile, or part of a name.

    With None it is the choice of ``PYOPENCL_CTX`` if that is set, and else the best device that works. The native
    device is the default, and the ``"cpu"``, only where no other works.
    """
    if isinstance(spec, Device):
        return probed(spec)
    if isinstance(spec, str):
        if (wanted := spec.strip().lower()) == NATIVE:
            return native_device()
        if wanted == "cpu":
            return _or_native([device for device in _driven_devices() if device.kind == "cpu"])
        return {**PROFILES, EMULATOR.id: EMULATOR}.get(wanted) or _best(_matches(spec))
    opencl = _opencl()
    if spec is None:
        if opencl and os.environ.get("PYOPENCL_CTX") and (devices := _driven_devices()):
            chosen = opencl.chosen_by_environment()
            if chosen is None:
                raise DeviceError(f"PYOPENCL_CTX={os.environ['PYOPENCL_CTX']!r} names no device. {_choices(devices)}")
            return _best([chosen])
        return _default()
    device = opencl.describe_handle(spec) if opencl else None
    if device is None:
        raise InputError(
            f"a {type(spec).__name__} does not name a device. Give an id such as 'native', 'opencl:0:0' or 'cuda:0', "
            "part of a name, or a pyopencl queue, context or device."
        )
    return _best([device])


def _default() -> Device:
    devices = [device for device in _driven_devices() if device.kind != "simulator"]
    chosen = _or_native(devices)
    better = [device for device in devices if device.kind == "gpu" and _rank(device) > _rank(chosen)]
    reasons = [
        f"{device.id} ({device.name}) does not work: {fault}" for device in better if (fault := diagnose(device))
    ]
    if "NVIDIA" not in chosen.vendor and (trouble := cuda_trouble()):
        reasons.append(f"CUDA cannot be used: {trouble}")
    if reasons:
        warnings.warn(f"The default device is {chosen.id} ({chosen.name}), since {reasons[0]}", GpuPassedOver, 3)
    return chosen


def check_can_time(device: Device) -> None:
    """Raise `InputError` for a device that a search cannot use."""
    _check_is_real(device)
    if device.id == EMULATOR.id:
        raise InputError("cuda-cpu only checks CUDA code, and says nothing of its speed. Tune on a GPU, as 'cuda:0'.")


def _check_is_real(device: Device) -> None:
    if device.id in PROFILES:
        checker = "'cuda-cpu'" if device.target == "cuda" else "an OpenCL device"
        raise InputError(f"{device.id} only describes a device, and can run nothing. To check the code, use {checker}.")


def open_runtime(device: Any) -> Runtime:
    """Open anything that `resolve` takes. A pyopencl queue or context is used as it is."""
    described = device if isinstance(device, Device) else resolve(device)
    _check_is_real(described)
    if described.id == EMULATOR.id:
        from loopwright.backends.cuda.emulator import EmulatedRuntime

        return EmulatedRuntime(described)
    if described.target == "c":
        from loopwright.backends.native.runtime import NativeRuntime

        return NativeRuntime(described)
    if described.target == "cuda":
        from loopwright.backends.cuda.runtime import CudaRuntime

        return CudaRuntime(described)
    if (opencl := _opencl()) is None:
        raise DeviceError(_NO_PYOPENCL)
    from loopwright.backends.opencl.runtime import OpenCLRuntime

    return OpenCLRuntime(described, opencl.open_queue(described, device))


def open_builder(device: Device) -> Callable[[Program, Mapping[str, int]], bytes]:
    """`Runtime.build`, for a process that runs nothing. It leaves the work to `bind` if it would lock that out."""
    return (lambda program, sizes: b"") if is_exclusive(device) else open_runtime(device).build


def is_exclusive(device: Device) -> bool:
    """Whether it is an OpenCL GPU that admits one process at a time. OpenCL itself does not tell."""
    if not (device.is_opencl_gpu and "NVIDIA" in device.vendor):
        return False
    try:
        query = ["nvidia-smi", "--query-gpu=compute_mode", "--format=csv,noheader"]
        return b"Exclusive_Process" in subprocess.run(query, capture_output=True, timeout=30).stdout
    except (OSError, subprocess.TimeoutExpired):
        return False


def hardware_id(device: Device) -> str | None:
    """A GPU's UUID or PCI address, which every process on its machine sees alike. None if its driver tells neither."""
    if device.target == "cuda":
        from loopwright.backends.cuda.driver import uuid_of

        return uuid_of(device)
    return opencl.pci_address(device) if (opencl := _opencl()) else None


def _matches(text: str) -> list[Device]:
    wanted = text.strip().lower()
    devices = _cuda_devices() if wanted.partition(":")[0] == "cuda" else list_devices()
    if not devices or (wanted.partition(":")[0] == "opencl" and all(each.id == NATIVE for each in devices)):
        return []
    for found in (
        [device for device in devices if wanted == device.id],
        [device for device in devices if wanted == device.kind or device.id.startswith(f"{wanted}:")],
        [device for device in devices if wanted and wanted in f"{device.name} {device.vendor} {device.driver}".lower()],
    ):
        if found:
            return [device for device in found if device.kind != "simulator"] or found
    raise DeviceError(f"no device {text!r}. {_choices(devices)}")


def _choices(devices: list[Device]) -> str:
    return f"The devices are {', '.join(f'{device.id} ({device.name})' for device in devices)}."


def _or_native(devices: list[Device]) -> Device:
    try:
        return _best(devices)
    except DeviceError as others:
        try:
            return native_device()
        except DeviceError as error:
            raise DeviceError(f"{error}\n{others}") from None


def _best(devices: list[Device]) -> Device:
    if not devices and _opencl() is None:
        try:
            _cuda_devices()
        except DeviceError as error:
            raise DeviceError(f"no device was found. {_NO_PYOPENCL}\n{error}") from None
        raise DeviceError(f"no device was found. {_NO_PYOPENCL}")
    if not devices:
        raise DeviceError(f"no OpenCL device was found. {install_driver_advice()}")
    faults = []
    for device in sorted(devices, key=_rank, reverse=True):
        fault = diagnose(device)
        if fault is None:
            try:
                return probed(device)
            except DeviceError as error:
                fault = str(error)
        faults.append(f"{device.id} ({device.name}) does not work: {fault}")
    raise DeviceError("\n".join(faults))


def _rank(device: Device) -> tuple[int, ...]:
    # Vendors count compute units differently: Intel's are single execution units. So lanes in all only break ties.
    is_gpu, lanes = device.kind == "gpu", device.compute_units * device.warp_size
    return is_gpu, not device.is_integrated, device.target == "cuda", device.id != NATIVE, lanes
