"""Blocks for a matrix product on tensor cores. The library's gemm and derived recipes plan alike.

A work-group has `down` by `across` warps, each with `rows` by `columns` results in its registers. It goes through the
sum in slabs of `depth`, of which local memory holds `buffers`. One instruction takes `terms` of a slab.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from loopwright.backends.device import Device
from loopwright.ir.mma.fragments import INSTRUCTIONS, QUADS
from loopwright.ir.storage import WARP
from loopwright.ir.tags import allows_tf32
from loopwright.kernels.common import up_to
from loopwright.kernels.planning.blocks import blocks_of
from loopwright.transforms.kernel import new_name
from loopwright.transforms.schedule import Schedule
from loopwright.transforms.steps.tensor_cores import sum_over

MOST_TOTAL_BYTES = 512
"""Of one lane's accumulators: half of the 255 registers that it can have."""

_SHAPE = ("down", "across", "rows", "columns", "buffers")
_DOUBLE = [(2, 4, 64, 32, 3), (2, 2, 64, 32, 3), (2, 2, 32, 32, 3), (2, 2, 16, 16, 3)]
_SINGLE = [(2, 2, 64, 64, 4), (2, 4, 64, 64, 3), (2, 4, 64, 32, 4), (2, 2, 32, 32, 4), (2, 2, 16, 16, 4)]
_ROW_BYTES = {8: 128, 4: 64, 2: 64}
"""Of the usual slab, by the size of an element."""


@dataclass(frozen=True, kw_only=True)
class WarpTiling:
    m: int
    n: int
    k: int
    dtype: np.dtype
    """Of the operands."""
    device: Device
    batch: int = 1
    """How many such products there are."""
    copies: int = 1
    """Accumulators for each result."""
    blocks: int = 1
    """How many times over the two operands' blocks are staged."""

    limited = ("down", "across", "rows", "columns", "depth", "buffers", "terms")
    """The parameters that `allows` takes."""

    def allows(self, down: int, across: int, rows: int, columns: int, depth: int, buffers: int, terms: int) -> bool:
        size, device, items = self.dtype.itemsize, self.device, WARP * down * across
        totals = self.copies * rows * columns // WARP * max(size, 4)
        # A target with no halves in local memory stages them as float32. Padding adds up to 16 elements to a row.
        staged = (
            (down * rows + across * columns + 2 * 16)
            * (depth + 8)
            * (size if device.target == "cuda" else max(size, 4))
        )
        has_registers = totals <= MOST_TOTAL_BYTES and items * (totals + 256) <= 4 * (device.unit_registers or 1 << 16)
        has_room = buffers * self.blocks * staged <= device.local_bytes and items <= device.max_group_size
        return has_registers and has_room and (terms <= depth or terms == min(self.terms))

    @property
    def terms(self) -> tuple[int, ...]:
        return INSTRUCTIONS[self.dtype.name].depths

    def wishes(self) -> list[dict[str, Any]]:
        """Good points, the most promising first: the largest blocks that keep every multiprocessor busy."""
        shapes = _DOUBLE if self.dtype.itemsize == 8 else _SINGLE
        found = [self._wish(**dict(zip(_SHAPE, shape, strict=True))) for shape in shapes]
        found = [wish for at, wish in enumerate(found) if wish not in found[:at]]

        def is_too_large(wish: dict[str, Any]) -> bool:
            return self._groups(wish) * wish["split_k"] < 0.7 * self.device.compute_units

        return [*(wish for wish in found if not is_too_large(wish)), *filter(is_too_large, reversed(found))][:4]

    def _groups(self, wish: dict[str, Any]) -> int:
        down, across = (
            blocks_of(self.m, wish["down"] * wish["rows"]),
            blocks_of(self.n, wish["across"] * wish["columns"]),
        )
        return self.batch * down * across

    def _wish(self, down: int, across: int, rows: int, columns: int, buffers: int) -> dict[str, Any]:
        (down, rows), (across, columns) = (
            _fitted(self.m, down, rows, 2 * QUADS),
            _fitted(self.n, across, columns, QUADS),
        )
        least = min(self.terms)
        depth = min(_ROW_BYTES[self.dtype.itemsize] // self.dtype.itemsize, blocks_of(max(self.k, 1), least) * least)
        wish = {"down": down, "across": across, "rows": rows, "columns": columns, "depth": depth}
        wish |= {
            "buffers": min(buffers, max(blocks_of(self.k, depth), 1)),
            "terms": min(self.terms, key=lambda n: depth % n),
        }
        for name, floor in (("buffers", 2), ("columns", 16), ("rows", 16), ("buffers", 1), ("across", 1), ("down", 1)):
            while wish[name] > floor and not self.allows(**wish):
                wish[name] = wish[name] - 1 if name == "buffers" else blocks_of(wish[name], 2 * floor) * floor
        # Parts of a sum go through memory, so they pay only where the result is small beside the operands.
        parts = min(
            self.device.compute_units // max(self._groups(wish), 1), self.k // max(256, 2 * min(self.m, self.n))
        )
        return wish | {"split_k": max(parts, 1)}

    def axes(self) -> dict[str, list[Any]]:
        """The values for each parameter, with those of the wishes among them."""
        slab, wishes = _ROW_BYTES[self.dtype.itemsize] // self.dtype.itemsize, self.wishes()
        usual = {
            "down": up_to([1, 2, 4], blocks_of(self.m, 16)),
            "across": up_to([1, 2, 4], blocks_of(self.n, 16)),
            "rows": up_to([16, 32, 64], self.m),
            "columns": up_to([16, 32, 64], self.n),
            "depth": up_to([slab // 2, slab, 2 * slab], self.k),
            "buffers": up_to([1, 2, 3, 4, 5], blocks_of(self.k, slab)),
            "terms": list(self.terms),
            "split_k": up_to([1, 2, 4, 16, 64], blocks_of(self.k, 256)),
        }
        return {name: sorted({*values, *(wish[name] for wish in wishes)}) for name, values in usual.items()}


def _fitted(length: int, warps: int, each: int, unit: int) -> tuple[int, int]:
    """No more warps, and no more results for each, than it takes to cover `length`."""
    units = max(blocks_of(length, unit), 1)
    warps = min(warps, blocks_of(units, 2 * QUADS // unit))
    return warps, min(each, blocks_of(units, warps) * unit)


def rounds_to_tf32(s: Schedule, *arrays: str) -> bool:
    """Whether some of the operands are float32, and the user lets them be rounded."""
    return allows_tf32(s._knl) and any(s.dtype(array) == np.float32 for array in arrays)


class Blocks(NamedTuple):
    """The loops that `on_warps` leaves outside a group's work, unless one block covers all, and that within a slab."""

    down: str | None
    across: str | None
    slab: str | None
    step: str


def on_warps(
    s: Schedule,
    loops: tuple[str, str, str],
    *,
    down: int,
    across: int,
    rows: int,
    columns: int,
    depth: int,
    terms: int,
    tf32: bool,
) -> tuple[Schedule, Blocks]:
    """Cut the loops of a product into blocks, and do one block on tensor cores."""

    def cut(s: Schedule, iname: str, length: int, part: str) -> tuple[Schedule, str | None, str]:
        if (s._domains.length(iname) or length + 1) <= length and not (s._domains.interval(iname) or (0,))[0]:
            return s, None, iname
        outer, inner = (new_name(s._knl, None, f"{iname}_{suffix}") for suffix in (part, "in"))
        return s.split(iname, length, names=f"{outer},{inner}"), outer, inner

    s, below, i = cut(s, loops[0], down * rows, "block")
    s, beside, j = cut(s, loops[1], across * columns, "block")
    s, slab, k = cut(s, loops[2], depth, "slab")
    if others := [iname for iname in sum_over(s._flat, k)[1].inames if iname not in (slab, k)]:
        others.sort(key=s._order.index)
        s, slab = s.reorder(*others, *filter(None, (slab, k))), slab or others[-1]
    return s.mma(i, j, k, warps=(down, across), depth=terms, tf32=tf32), Blocks(below, beside, slab, k)
