"""What compiled code takes of a GPU's multiprocessor, as CUDA's compiler reports it."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass

from loopwright.backends.device import Device
from loopwright.common.errors import Rejected

MAX_SPILL_BYTES = 512
"""For one thread. A search does not run a candidate that spills more."""

_MAGIC = b"loopwright binary 1\n"
_REGISTER_UNIT, _SHARED_UNIT, _SCHEDULERS = 256, 128, 4


@dataclass(frozen=True, kw_only=True)
class Resources:
    """Of one device function. Registers, spills and stack are for each thread, and shared memory for each block."""

    function: str
    threads: int
    registers: int
    spill_bytes: int
    stack_bytes: int
    """Spills, and private arrays that could not be kept in registers."""
    shared_bytes: int
    resident_groups: int
    """How many blocks fit on one multiprocessor."""
    occupancy: float
    """Their warps, as a fraction of the most that it can hold."""


def occupancy(device: Device, threads: int, registers: int, shared_bytes: int) -> tuple[int, float]:
    """The blocks that fit on one multiprocessor, and the fraction of its warps that they make up."""
    warps, most_warps = -(-threads // device.warp_size), device.unit_items // device.warp_size
    # A warp's registers come from the file of one of the schedulers.
    by_registers = device.unit_registers // _SCHEDULERS // _rounded(registers * device.warp_size, _REGISTER_UNIT)
    reserved = device.unit_local_bytes - device.local_bytes
    groups = min(
        device.unit_groups,
        most_warps // warps,
        by_registers * _SCHEDULERS // warps,
        device.unit_local_bytes // _rounded(shared_bytes + reserved, _SHARED_UNIT),
    )
    return groups, groups * warps / most_warps


def _rounded(count: int, unit: int) -> int:
    return max(1, -(-count // unit)) * unit


def check_launchable(resources: Iterable[Resources]) -> None:
    for used in resources:
        if not used.resident_groups:
            raise Rejected(
                f"a work-group of {used.threads} items with {used.registers} registers each and {used.shared_bytes} "
                "bytes of local memory does not fit on a multiprocessor"
            )


def check_spills(resources: Iterable[Resources]) -> None:
    for used in resources:
        if used.spill_bytes > MAX_SPILL_BYTES:
            raise Rejected(f"register spills need {used.spill_bytes} bytes, the limit is {MAX_SPILL_BYTES}")


def pack(code: bytes, options: Sequence[str], resources: Sequence[Resources]) -> bytes:
    """Machine code with the options that built it and its resources, as `Runtime.build` returns it."""
    header = {"options": options, "resources": [asdict(used) for used in resources]}
    return _MAGIC + json.dumps(header).encode() + b"\n" + code


def unpack(binary: bytes) -> tuple[bytes, tuple[str, ...], tuple[Resources, ...]]:
    line, _, code = binary.removeprefix(_MAGIC).partition(b"\n")
    header = json.loads(line)
    return code, tuple(header["options"]), tuple(Resources(**used) for used in header["resources"])


def resources_of(binary: bytes | None) -> tuple[Resources, ...]:
    """The report in what `Runtime.build` returned. OpenCL gives none."""
    return unpack(binary)[2] if binary and binary.startswith(_MAGIC) else ()
