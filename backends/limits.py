"""A device's limits, checked from the Program: drivers misreport them, and crash when they are passed."""

import math
from collections.abc import Callable

from loopwright.backends.device import Device, Target
from loopwright.backends.program import Launch, Program, Typed
from loopwright.backends.resources import occupancy
from loopwright.backends.sizes import Sizes, bytes_of, check_assumptions, evaluate, names
from loopwright.backends.source_text import computes_in_double, opencl_table_bytes
from loopwright.common.errors import DeviceError, InputError, Rejected


def needs_double(value: Typed) -> bool:
    return value.dtype in ("float64", "complex128") or any(map(needs_double, value.members))


def check_runnable(program: Program, device: Device, sizes: Sizes) -> None:
    """Raise the reason why `program` cannot run on `device` at `sizes`, if there is one."""
    check_assumptions(program, sizes)
    check_limits(program, device, sizes)
    check_memory(program, device, sizes)


def only(program: Program, device: Device) -> Callable[[Sizes], Program]:
    """The choice of a `Caller` that has one Program."""

    def choose(sizes: Sizes) -> Program:
        check_runnable(program, device, sizes)
        return program

    return choose


def check_target(program: Program, device_id: str, target: Target) -> None:
    if program.target != target:
        raise InputError(f"{program.name} was generated for {program.target}, and {device_id} runs {target}.")


def check_limits(program: Program, device: Device, sizes: Sizes) -> None:
    """Raise `Rejected` if `program` asks more of `device` than it has."""
    if not device.has_double:
        for argument in (*program.arguments, *program.temporaries):
            if needs_double(argument):
                raise Rejected(f"{argument.name!r} is {argument.type_name}, and {device.name} has no double precision")
        if computes_in_double(program):
            raise Rejected(f"{program.name} computes in float64, and {device.name} has no double precision")
    for launch in program.functions:
        _check_launch(launch, device)
        _check_constants(program, launch, device, sizes)
        for axis, (count, limit) in enumerate(zip(launch.groups, device.max_groups, strict=False)):
            if names(count) <= sizes.keys():
                _require(f"axis {axis} of a launch", evaluate(count, sizes), limit, "work-groups")


def _check_constants(program: Program, launch: Launch, device: Device, sizes: Sizes) -> None:
    constants = [array for array in program.arrays if array.is_constant and array.name in launch.arguments]
    needed = sum(bytes_of(array, sizes) for array in constants if array.shape is not None)
    if device.is_opencl_gpu:  # Elsewhere tables are ordinary memory, and any number of arguments works.
        needed += opencl_table_bytes(program)
        _require("constant memory", len(constants), device.max_constant_arguments, "arguments")
    _require("constant memory", needed, device.constant_bytes, "bytes")


def _check_launch(launch: Launch, device: Device) -> None:
    items = math.prod(launch.items)
    _require("a work-group", items, device.max_group_size, "items")
    for axis, (length, limit) in enumerate(zip(launch.items, device.max_group_shape, strict=False)):
        _require(f"axis {axis} of a work-group", length, limit, "items")
    _require("local memory", launch.local_bytes, device.local_bytes, "bytes")
    if device.item_private_bytes is not None:
        _require("private memory of a work-item", launch.private_bytes, device.item_private_bytes, "bytes")
    # Barrier or not: PoCL puts implicit barriers in loops, and then keeps every item's copy on one thread's stack.
    _require("private memory of a work-group", launch.private_bytes * items, device.private_bytes, "bytes")
    if launch.resident_groups and device.unit_groups:  # NVRTC takes launch bounds that cannot be met without a word.
        fitting, _ = occupancy(device, items, 0, launch.local_bytes)
        _require("the launch bound", launch.resident_groups, fitting, "resident work-groups")


def _require(what: str, needed: int, limit: int, unit: str) -> None:
    if needed > limit:
        raise Rejected(f"{what} needs {needed} {unit}, the limit is {limit}")


def bytes_to_evict(device: Device) -> int:
    """How much to copy to push all else out of the caches. AMD's OpenCL reports only the first level's size."""
    least = min(256 << 20, device.global_bytes // 8) if device.is_opencl_gpu else 0
    return min(max(device.cache_bytes, least), device.max_array_bytes)


def check_memory(program: Program, device: Device, sizes: Sizes) -> None:
    """Raise `DeviceError` if the arrays do not fit on `device`."""
    arrays = (*program.arrays, *program.temporaries)
    needed = {array.name: bytes_of(array, sizes) for array in arrays if array.shape is not None}
    for name, nbytes in needed.items():
        if nbytes > device.max_array_bytes:
            raise DeviceError(
                f"array {name!r} needs {nbytes} bytes, the limit for one array on {device.name} is "
                f"{device.max_array_bytes}. Use smaller sizes or another device."
            )
    if sum(needed.values()) > device.global_bytes:
        raise DeviceError(
            f"the arrays need {sum(needed.values())} bytes in all, the limit on {device.name} is "
            f"{device.global_bytes}. Use smaller sizes or another device."
        )
