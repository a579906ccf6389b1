"""Finding, choosing and opening devices. A target's own modules load only when they are needed."""

import os
from typing import Any

from loopwright.backends.device import Device
from loopwright.backends.errors import DeviceError, InputError
from loopwright.backends.probe import diagnose, install_driver_advice
from loopwright.backends.runtime import Runtime


def list_devices() -> list[Device]:
    """Every device that a driver reports. `diagnose` says whether one works."""
    from loopwright.backends import opencl_devices

    return list(opencl_devices.discover())


def resolve(spec: Any = None) -> Device:
    """The device that `spec` names: a Device, a pyopencl queue, context or device, an id, or part of a name.

    With None it is the choice of ``PYOPENCL_CTX`` if that is set, and else the best device that works.
    """
    if isinstance(spec, Device):
        return spec
    if isinstance(spec, str):
        return _best(_matches(spec))
    from loopwright.backends import opencl_devices

    if spec is None:
        if os.environ.get("PYOPENCL_CTX") and (devices := list_devices()):
            chosen = opencl_devices.chosen_by_environment()
            if chosen is None:
                raise DeviceError(f"PYOPENCL_CTX={os.environ['PYOPENCL_CTX']!r} names no device. {_choices(devices)}")
            return _best([chosen])
        return _best([device for device in list_devices() if device.kind != "simulator"])
    device = opencl_devices.describe_handle(spec)
    if device is None:
        raise InputError(
            f"a {type(spec).__name__} does not name a device. Give an id such as 'opencl:0:0', part of a name, "
            "or a pyopencl queue, context or device."
        )
    return _best([device])


def open_runtime(device: Any) -> Runtime:
    """Open anything that `resolve` takes. A pyopencl queue or context is used as it is."""
    from loopwright.backends.opencl import OpenCLRuntime
    from loopwright.backends.opencl_devices import open_queue

    described = resolve(device)
    return OpenCLRuntime(described, open_queue(described, device))


def _matches(text: str) -> list[Device]:
    devices = list_devices()
    if not devices:
        return []
    wanted = text.strip().lower()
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


def _best(devices: list[Device]) -> Device:
    if not devices:
        raise DeviceError(f"no OpenCL device was found. {install_driver_advice()}")
    faults = []
    for device in sorted(devices, key=_rank, reverse=True):
        fault = diagnose(device)
        if fault is None:
            return device
        faults.append(f"{device.id} ({device.name}) does not work: {fault}")
    raise DeviceError("\n".join(faults))


def _rank(device: Device) -> tuple[bool, int]:
    # Vendors count compute units differently, but lanes in all are comparable.
    return device.kind == "gpu", device.compute_units * device.warp_size
