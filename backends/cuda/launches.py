"""What a GPU and the emulator share: the variant of the source to build, and launches with their arguments."""

import ctypes
import struct
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from loopwright.backends.arguments import fits_narrow_index, to_scalar
from loopwright.backends.device import Device
from loopwright.backends.limits import check_target
from loopwright.backends.program import (
    NARROW_INDEX_MACRO,
    SIZE_MACRO,
    STATIC_SHARED_BYTES,
    Launch,
    Program,
    Scalar,
)
from loopwright.backends.sizes import Sizes, walk
from loopwright.backends.source_text import alignment_options, takes_macro

_SLOT = 16  # Bytes for one argument: room for a complex128. A struct may take several.


def build_options(
    program: Program, device: Device, sizes: Sizes, addresses: Mapping[str, int], *, is_fixed: bool = False
) -> tuple[str, ...]:
    """The macros that hold at these sizes and addresses. An array with no address starts a fresh allocation.

    With `is_fixed` the sizes themselves are compiled in, so that the code serves no others.
    """
    check_target(program, device.id, "cuda")
    options = [*program.build_options, *[f"-D{NARROW_INDEX_MACRO}"] * fits_narrow_index(program, sizes)]
    if is_fixed:
        fixed = (name for name in program.size_names if takes_macro(program, SIZE_MACRO + name))
        options += (f"-D{SIZE_MACRO}{name}={sizes[name]}" for name in fixed)
    return (*options, *alignment_options(program, sizes, addresses))


def options_to_bind(
    program: Program, device: Device, sizes: Sizes, addresses: Mapping[str, int], built_with: Sequence[str] | None
) -> tuple[str, ...]:
    """The options of a binary if they hold here. If they do not, ones that will serve most other sizes as well."""
    if built_with is None:
        return build_options(program, device, sizes, addresses)
    options = build_options(program, device, sizes, addresses, is_fixed=True)
    general = (*program.build_options, f"-D{NARROW_INDEX_MACRO}")
    return options if options == built_with else tuple(option for option in options if option in general)


def dynamic_bytes(launch: Launch) -> int:
    return launch.local_bytes if launch.local_bytes > STATIC_SHARED_BYTES else 0


class GridLaunch(NamedTuple):
    launch: Launch
    grid: tuple[int, ...]
    block: tuple[int, ...]
    dynamic_bytes: int
    arguments: int
    """The address of an array of pointers to the arguments, as `cuLaunchKernel` takes it."""


class Launches:
    """A Program's launches at fixed sizes. One thread at a time may set their arguments and start them."""

    def __init__(self, program: Program, sizes: Sizes) -> None:
        self.arrays = [array.name for array in (*program.arrays, *program.temporaries)]
        scalars = [argument for argument in program.arguments if isinstance(argument, Scalar)]
        offsets, end = {name: _SLOT * slot for slot, name in enumerate(self.arrays)}, _SLOT * len(self.arrays)
        for scalar in scalars:
            offsets[scalar.name], end = end, end + -(-scalar.numpy_dtype.itemsize // _SLOT) * _SLOT
        self._values = np.zeros(end, np.uint8)
        self._pack = struct.Struct(f"Q{_SLOT - 8}x" * len(self.arrays)).pack_into
        self._numbers = []
        for scalar in scalars:
            cell = self._values[offsets[scalar.name] :][: scalar.numpy_dtype.itemsize].view(scalar.numpy_dtype)
            if scalar.is_size:
                cell[0] = to_scalar(scalar, sizes[scalar.name])
            else:
                self._numbers.append((scalar, cell))

        self.steps: list[GridLaunch] = []
        self._kept: list[Any] = []
        for launch, groups, counters in walk(program, sizes):
            counts = {name: ctypes.c_int32(value) for name, value in counters.items()}
            places = [
                ctypes.addressof(counts[name]) if name in counts else self._values.ctypes.data + offsets[name]
                for name in launch.arguments
            ]
            pointers = (ctypes.c_void_p * max(1, len(places)))(*places)
            self._kept += counts, pointers
            grid, block = (*groups, 1, 1)[:3], (*launch.items, 1, 1)[:3]
            self.steps.append(GridLaunch(launch, grid, block, dynamic_bytes(launch), ctypes.addressof(pointers)))

    def set_arguments(self, addresses: Sequence[int], numbers: Mapping[str, Any]) -> None:
        """`addresses` are in the order of `arrays`."""
        self._pack(self._values.data, 0, *addresses)
        for scalar, cell in self._numbers:
            cell[0] = to_scalar(scalar, numbers[scalar.name])
