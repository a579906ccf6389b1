"""Register tiles for the kernels that multiply matrices."""

from __future__ import annotations

import itertools

from loopwright.backends.device import Device
from loopwright.ir.linear import names_in
from loopwright.ir.statements import uses_of
from loopwright.kernels.planning.blocks import blocks_of, registers
from loopwright.transforms.schedule import Schedule
from loopwright.transforms.steps.caches import LINE_BYTES


def runs_along(s: Schedule, array: str, iname: str) -> bool:
    """Whether a loop of the untransformed kernel walks through the adjacent elements of a row-major array."""
    return any(iname in names_in(access.index[-1]) for _, access in uses_of(s._knl, array))


def fits(device: Device, rows: int, vectors: int) -> bool:
    """Whether a CPU has the registers for a tile's accumulators, its shorter side's operands, and one more."""
    return rows * vectors + min(rows, vectors) + 1 <= registers(device)


def best_tiles(
    device: Device, height: int, width: int, *, copies: int = 1, tallest: int = 8, widest: int = 4
) -> list[tuple[int, int]]:
    """Tiles of rows by vectors for a result of `height` rows by `width` vectors, the most promising first.

    Each row has `copies` accumulators. A step of a tile costs its multiply-adds, but no less than their latency, and
    a little for each load, more for a vector. Tiles that hang over the edge cost as much as whole ones, and those that
    share cache lines with their neighbours a little more.
    """

    def cost(tile: tuple[int, int]) -> float:
        rows, vectors = tile
        step = max(copies * rows * vectors, 8) + 0.4 * copies * rows + 0.7 * vectors + 1
        is_straddling = vectors < width and vectors * device.vector_bytes % LINE_BYTES
        return blocks_of(height, rows) * blocks_of(width, vectors) * step * (1.1 if is_straddling else 1)

    tiles = itertools.product(range(1, min(height, tallest) + 1), range(1, min(width, widest) + 1))
    return sorted((tile for tile in tiles if fits(device, copies * tile[0], tile[1])), key=cost)
