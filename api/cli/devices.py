"""`loopwright devices`."""

import argparse
import warnings
from dataclasses import asdict

from loopwright.cli.report import Report, table
from loopwright.common.errors import DeviceError
from loopwright.wording import printable


def configure(parser: argparse.ArgumentParser) -> None:
    """It has no options of its own."""


def run(args: argparse.Namespace) -> Report:
    from loopwright.backends.devices import GpuPassedOver, cuda_trouble, list_devices, native_device, resolve
    from loopwright.backends.opencl.width_probe import findings, probed
    from loopwright.backends.probe import diagnose

    devices, faults = list_devices(), {}
    for device in devices:
        try:
            fault = diagnose(device)
            faults[device if fault else probed(device)] = fault
        except DeviceError as error:
            faults[device] = str(error)
    vectors = {device: found for device, fault in faults.items() if not fault and (found := findings(device))}
    remarks = [f"{device.id} does not work: {fault}" for device, fault in faults.items() if fault]
    if trouble := cuda_trouble():
        remarks.append(f"CUDA cannot be used: {trouble}")
    try:
        native_device()
    except DeviceError as error:
        remarks.append(f"native is missing: {error}")
    try:
        with warnings.catch_warnings(action="ignore", category=GpuPassedOver):  # The remarks say it.
            default = resolve(None)
    except DeviceError as error:
        if not devices:
            raise
        default, remarks = None, remarks or [str(error)]

    rows, listed = [], []
    for device, fault in faults.items():
        usable = "for checking only" if device.kind == "simulator" else "default" if device == default else "works"
        memory = f"{device.global_bytes / 2**30:.1f} GiB"
        state = "broken" if fault else usable
        rows.append([device.id, device.name, device.kind, str(device.compute_units), memory, device.driver, state])
        facts = {"is_default": device == default, "works": not fault, "fault": fault}
        listed.append(asdict(device) | facts | {"vector_probe": asdict(vectors[device]) if device in vectors else None})
    remarks += [f"{device.id}: {found}" for device, found in vectors.items()]
    return Report(
        {"devices": listed, "cuda_fault": trouble},
        table(["device", "name", "kind", "units", "memory", "driver", "state"], rows, right=["units", "memory"]),
        printable("".join(f"{remark}\n" for remark in remarks)),
        status=0 if default else 1,
    )
