"""What `loopwright dump --out` adds for CUDA: the PTX, the launches and the compiler's report."""

import json
from dataclasses import asdict
from typing import Any

from loopwright.backends.cuda import nvrtc
from loopwright.backends.cuda.launches import Launches
from loopwright.common.errors import DeviceError, InputError
from loopwright.transforms.schedule import Schedule

REPORT_VERSION = 1


def compiled(schedule: Schedule) -> tuple[dict[str, str], list[dict[str, Any]], str]:
    """Files by suffix, the resources of each function, and a summary. The variant is that for the planned sizes."""
    program, device, sizes = schedule.program("cuda"), schedule.device, schedule.sizes
    if device.target != "cuda":
        raise InputError(f"{device.id} does not run CUDA, so there is no PTX for it. Use --arch sm_90.")
    is_sized = set(program.size_names) <= sizes.keys()
    try:
        built = nvrtc.build(program, device, sizes if is_sized else None)
    except DeviceError as error:
        return {}, [], f"no PTX and no report were written: {error}\n"
    resources = [asdict(used) for used in built.resources]
    steps = Launches(program, sizes).steps if is_sized else []
    launches = [
        {"function": step.launch.name, "grid": step.grid, "block": step.block, "dynamic_bytes": step.dynamic_bytes}
        for step in steps
    ]
    report = {
        "version": REPORT_VERSION,
        "arch": device.arch,
        "compiler": f"NVRTC {nvrtc.version()}",
        "options": built.options,
        "sizes": sizes,
        "launches": launches,
        "resources": resources,
    }
    summary = "".join(
        f"{used.function} on {device.arch}: {used.threads} threads, {used.registers} registers, {used.spill_bytes} "
        f"bytes spilled, {used.shared_bytes} bytes shared, occupancy {used.occupancy:.0%}\n"
        for used in built.resources
    )
    return {".ptx": built.ptx, ".resources.json": json.dumps(report, indent=2) + "\n"}, resources, summary
