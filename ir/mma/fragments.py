"""The shapes of NVIDIA's `mma.sync`, and which element of a fragment each lane of a warp holds.

One instruction multiplies 16 rows by 8 columns, over `depth` terms. A warp is 8 quads of 4 lanes. Quad g holds rows g
and g + 8 of the left operand and of the result, and column g of the right operand. Within a quad, lane t holds the
result's columns 2t and 2t + 1, and the terms that `term_held` gives.
"""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from loopwright.backends.device import Device
from loopwright.backends.program import WIDEST_ACCESS
from loopwright.common.dtypes import is_half
from loopwright.ir.linear import Linear

QUAD, QUADS, PAIR = 4, 8, 2

_BANKS_BYTES = 128


class Instruction(NamedTuple):
    operands: str
    """As PTX names their type."""
    depths: tuple[int, ...]
    """The usual one first."""
    least_arch: int


INSTRUCTIONS = {
    "float64": Instruction("f64", (8, 4, 16), 80),
    "float32": Instruction("tf32", (8, 4), 80),
    "float16": Instruction("f16", (16, 8), 75),
    "bfloat16": Instruction("bf16", (16, 8), 80),
}
"""By the name of the operands' dtype."""


def has_instruction(device: Device, dtype: np.dtype) -> bool:
    """Whether a device multiplies operands of `dtype` on tensor cores."""
    if device.target != "cuda" or dtype.name not in INSTRUCTIONS:
        return False
    return not device.arch or int(device.arch.removeprefix("sm_").rstrip("af")) >= INSTRUCTIONS[dtype.name].least_arch


def per_register(dtype: np.dtype) -> int:
    return 2 if is_half(dtype) else 1


def term_held(dtype: np.dtype, lane: str, register: int, element: int) -> Linear:
    """The term of the sum in one element of one register, for either operand. `lane` counts within the quad."""
    return (Linear.of(lane) + QUAD * register) * per_register(dtype) + element


def _bank_conflicts(dtype: np.dtype, along_lines: int, along_terms: int) -> int:
    """The most lanes that meet in a bank as a fragment is loaded, given its strides in local memory, in elements."""
    if is_half(dtype):  # ldmatrix reads eight rows of 16 bytes at once.
        unit, addresses = 8, {max(along_lines, along_terms, key=abs) * row for row in range(QUADS)}
    else:
        lanes = range(_BANKS_BYTES // dtype.itemsize)
        unit, addresses = 1, {along_lines * (lane // QUAD) + along_terms * (lane % QUAD) for lane in lanes}
    return max(Counter(address % (_BANKS_BYTES // dtype.itemsize) // unit for address in addresses).values())


def without_bank_conflicts(
    shape: Sequence[int], dtype: np.dtype, lines: Sequence[int], terms: Sequence[int]
) -> list[int]:
    """The smallest block that holds `shape`, has rows of whole vectors, and gives fragments the fewest conflicts.

    `lines` and `terms` are how far its subscript moves along each axis from one line, or one term, to the next.
    """
    unit = WIDEST_ACCESS // dtype.itemsize
    rows = range(shape[-1] + -shape[-1] % unit, shape[-1] + _BANKS_BYTES // dtype.itemsize, unit)
    planes = [[*shape[:-2], shape[-2] + more] for more in (0, 1)] if len(shape) > 2 else [shape[:-1]]

    def cost(padded: list[int]) -> tuple[int, int]:
        strides = [math.prod(padded[axis + 1 :]) for axis in range(len(padded))]
        return _bank_conflicts(dtype, int(np.dot(strides, lines)), int(np.dot(strides, terms))), math.prod(padded)

    return min(([*plane, row] for plane in planes for row in rows), key=cost)
