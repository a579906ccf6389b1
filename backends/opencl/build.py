"""Compiling a Program with OpenCL, and enqueueing its launches."""

import functools
import re
import threading
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pyopencl as cl

from loopwright.backends.arguments import fits_narrow_index, to_scalar, zero_of
from loopwright.backends.c_flags import opencl_options
from loopwright.backends.device import Device
from loopwright.backends.limits import check_target
from loopwright.backends.opencl import pocl
from loopwright.backends.opencl.width_probe import made_safe
from loopwright.backends.program import NARROW_INDEX_MACRO, Launch, Program, Scalar
from loopwright.backends.sizes import Sizes, Step, walk
from loopwright.backends.source_text import alignment_options, has_opencl_barrier, with_additions
from loopwright.common.dtypes import is_half
from loopwright.common.errors import BuildError

OPTIONS = opencl_options()

_BUILD_LOCK = threading.Lock()  # Warning filters belong to the whole process.

# set_arg finds that a value is a number by trying every other type first, which costs more than a launch.
_set_number = getattr(cl.Kernel, "_set_arg_buf", cl.Kernel.set_arg)


def build_options(program: Program, device: Device, sizes: Sizes, with_offsets: bool = False) -> tuple[str, ...]:
    """Without offsets each array starts its buffer, which is aligned, unless it is the host's memory on a CPU."""
    check_target(program, device.id, "opencl")
    is_narrow = device.kind == "gpu" and fits_narrow_index(program, sizes)
    aligned = () if with_offsets or device.kind == "cpu" else alignment_options(program, sizes, {})
    return (*opencl_options(program.build_options), *[f"-D{NARROW_INDEX_MACRO}"] * is_narrow, *aligned)


def exact_options(handle: cl.Device) -> list[str]:
    """Unless asked, OpenCL lets float32 division err by 2.5 units in the last place, and square roots by 3."""
    is_able = handle.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
    return ["-cl-fp32-correctly-rounded-divide-sqrt"] if is_able else []


def build(context: cl.Context, handle: cl.Device, code: str | bytes, options: tuple[str, ...]) -> cl.Program:
    """Build source text, or load a binary."""
    with _BUILD_LOCK, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            program = cl.Program(context, code) if isinstance(code, str) else cl.Program(context, [handle], [code])
            # Drivers keep a cache of their own, and pyopencl's can block on a stale lock.
            return program.build([*options, *exact_options(handle)], devices=[handle], cache_dir=False)
        except cl.Error as error:
            lines = [line for line in str(error).splitlines() if "error" in line.lower()] or str(error).splitlines()
            faults = [re.sub(r"\S*[/\\]\S*\.cl:", "line ", line).strip() for line in lines[:5]]
            raise BuildError("the OpenCL compiler refused the code: " + "\n".join(faults)) from None


build_once = functools.lru_cache(maxsize=64)(build)


def build_ahead(queue: cl.CommandQueue, program: Program, device: Device, sizes: Sizes) -> bytes:
    """Compile all that can be without running `program`. The binary is empty if the driver's cache takes its place."""
    handle = queue.device
    built = build(queue.context, handle, source_for(program, device), build_options(program, device, sizes))
    if _is_pocl(device):  # Its binaries hold only a generic version, which is not the one that a launch makes.
        if _can_idle(program, device):
            _launch_idly(queue, built, program, walk(program, sizes))
        return b""
    try:
        return bytes(built.binaries[built.devices.index(handle)])
    except cl.Error as error:
        raise BuildError(f"the OpenCL compiler gave no binary: {error}") from None


def compiled_at_launch(program: Program, device: Device, sizes: Sizes) -> set[int]:
    """The numbers of the launches before which the driver may stop to compile, even after `build_ahead`."""
    if not _is_pocl(device) or (_can_idle(program, device) and pocl.keeps_builds()):
        return set()
    return {number for number, _ in _versions(walk(program, sizes))}


def _versions(steps: Iterable[Step]) -> list[tuple[int, Step]]:
    """The first step that needs each piece of PoCL's machine code, with its number."""
    firsts: dict[tuple[Launch, bool], tuple[int, Step]] = {}
    for number, step in enumerate(steps):
        firsts.setdefault((step.launch, pocl.is_large(step)), (number, step))
    return list(firsts.values())


def _launch_idly(queue: cl.CommandQueue, built: cl.Program, program: Program, steps: Iterable[Step]) -> None:
    """PoCL makes machine code at a launch, and keeps it in its cache."""
    scalars = {argument.name: argument for argument in program.arguments if isinstance(argument, Scalar)}
    pointers = _pointer_names(program)
    try:
        for _, step in _versions(steps):
            kernel = cl.Kernel(built, step.launch.name)
            for index, name in enumerate(step.launch.arguments):
                number = _as_passed(zero_of(scalars[name])) if name in scalars else np.int32(0)
                kernel.set_arg(index, None if name in pointers else number)
            cl.enqueue_nd_range_kernel(queue, kernel, step.grid, step.launch.items).wait()
    except cl.Error as error:
        raise BuildError(f"the OpenCL compiler could not finish the code: {error}") from None


def _as_passed(value: np.generic) -> np.generic:
    """Without an extension, OpenCL has halves only in memory."""
    return np.float32(value) if is_half(value.dtype) else value


def _pointer_names(program: Program) -> set[str]:
    return {array.name for array in (*program.arrays, *program.temporaries)}


def _is_pocl(device: Device) -> bool:
    return device.driver.startswith("PoCL") and device.kind == "cpu"


def _can_idle(program: Program, device: Device) -> bool:
    """Whether its functions may return at once when their pointers are null. PoCL miscompiles barriers after that."""
    every = _pointer_names(program)
    has_pointers = all(every.intersection(launch.arguments) for launch in program.functions)
    return _is_pocl(device) and has_pointers and not has_opencl_barrier(program)


def source_for(program: Program, device: Device, *, with_offsets: bool = False) -> str:
    """The source as it is built. Raises `Rejected` if the driver would get its vectors wrong."""
    return made_safe(with_additions(program, offsets=with_offsets, idles=_can_idle(program, device)), device)


class Launches:
    """A Program's launches at fixed sizes, ready to enqueue. One thread at a time may use it."""

    def __init__(self, built: cl.Program, program: Program, sizes: Sizes, with_offsets: bool = False) -> None:
        scalars = {argument.name: argument for argument in program.arguments if isinstance(argument, Scalar)}
        dtypes = {array.name: np.dtype(array.dtype) for array in program.arrays}
        temporaries = {temporary.name for temporary in program.temporaries}
        self._buffers: list[tuple[Any, int, str]] = []
        self._numbers: list[tuple[Any, int, Scalar]] = []
        self._offsets: list[tuple[Any, int, str, int]] = []
        self._steps = []
        kernels = {}
        for step in walk(program, sizes):
            launch, counters = step.launch, step.counters
            if launch not in kernels:
                try:
                    kernels[launch] = kernel = cl.Kernel(built, launch.name)
                except cl.Error:
                    raise BuildError(f"the source of {program.name} has no function {launch.name!r}.") from None
                next_offset = len(launch.arguments)
                for index, name in enumerate(launch.arguments):
                    if name in dtypes or name in temporaries:
                        self._buffers.append((kernel, index, name))
                    elif name in scalars and scalars[name].is_size:
                        kernel.set_arg(index, to_scalar(scalars[name], sizes[name]))
                    elif name in scalars:
                        self._numbers.append((kernel, index, scalars[name]))
                    if with_offsets and name in dtypes:
                        unit = dtypes[name].itemsize // (2 if dtypes[name].kind == "c" else 1)  # It points at reals.
                        self._offsets.append((kernel, next_offset, name, unit))
                        next_offset += 1
            counts = [
                (index, np.int32(counters[name])) for index, name in enumerate(launch.arguments) if name in counters
            ]
            self._steps.append((kernels[launch], step.grid, launch.items, counts))

    def set_arguments(self, values: Mapping[str, Any], offsets: Mapping[str, int]) -> None:
        """`values` holds a buffer for each array and temporary, and the numbers. `offsets` are in bytes."""
        for kernel, index, name in self._buffers:
            kernel.set_arg(index, values[name])
        for kernel, index, scalar in self._numbers:
            _set_number(kernel, index, _as_passed(to_scalar(scalar, values[scalar.name])))
        for kernel, index, name, unit in self._offsets:
            _set_number(kernel, index, np.int64(offsets.get(name, 0) // unit))

    def enqueue(self, queue: cl.CommandQueue, wait_for: list[cl.Event]) -> list[cl.Event]:
        """Each launch waits for the one before, since the queue may be out of order."""
        events = []
        for kernel, grid, items, counts in self._steps:
            for index, count in counts:
                _set_number(kernel, index, count)
            wait_for = [cl.enqueue_nd_range_kernel(queue, kernel, grid, items, None, wait_for)]
            events += wait_for
        return events
