"""Cache blocks for a matrix product on a CPU. The library's gemm and derived recipes plan alike.

A work-group takes a block of the result, and goes through the sum in slabs of `depth`. `a` is the operand that has the
result's rows, and `b` the one that has its columns. With a `stack` of 1, a slab of `b` stays in the second-level cache
while tiles of `a` pass by. With more, that many tiles of `a` stay there, and each strip of a wider `b` passes once.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from loopwright.backends.device import Device
from loopwright.kernels.common import up_to
from loopwright.kernels.planning.blocks import blocks_of, near_bytes
from loopwright.kernels.planning.tiles import best_tiles, fits

WHOLE_LINES = 8
"""Tiles of a transposed `a` to pack together at the least, so that whole cache lines are read."""

_PACKING_COST = 24
"""Multiply-adds that take as long as bringing one element of an operand from memory."""

_WIDEST_BYTES = 2 << 20


@dataclass(frozen=True, kw_only=True)
class Blocking:
    m: int
    n: int
    k: int
    itemsize: int
    width: int
    device: Device
    cores: int
    """How many to keep busy."""
    plain_a: bool
    plain_b: bool
    """Whether an operand can be read where it lies: `a` along the sum, and `b` along the columns."""
    terms: int = 1
    """Values that an operand has for each step of the sum."""
    passes: int = 1
    """Iterations of further sums, which run outside the slabs."""
    is_ragged: bool = False
    """Whether blocks differ in their work, as in a triangle."""
    in_place: bool = True
    """Whether the slabs add to the result itself. If not, a block's sums have to fit in the cache."""
    can_split: bool = True

    def wishes(self) -> list[dict[str, Any]]:
        """Good points, the most promising first."""
        m, n, k, width, panel = self.m, self.n, self.k, self.width, self._panel
        tiles = best_tiles(self.device, m, blocks_of(n, width))
        tile, depth, is_narrow = tiles[0], 256 // self.terms, n <= 4 * width
        flat, wishes = max(tiles[:4], key=lambda each: each[1]), []
        if self.can_split and max(m, n) <= 256 and k * self.passes >= 8 * max(m, n, 256):
            whole = {"block_rows": m, "block_columns": n, "split_k": True, "pack_b": not (self.plain_b and is_narrow)}
            wishes += [self._wish(tile, panel // max(n, 64) // 2, ahead=each, unroll=1, **whole) for each in ("", "a")]
        if is_narrow and m > 256:
            wishes += [self._wish(tile, panel // max(n, 32), turns=8, ahead="", pack_b=not self.plain_b)]
        if m <= 128 and not is_narrow and self.plain_b:
            wishes += [self._wish(tile, 32, widest=48 * width, turns=4, ahead="b", unroll=1), self._wish(tile, depth)]
            wishes += [self._wish(flat, 64, widest=128 * width, turns=4, ahead="")]
        if k * self.passes <= 64 and not is_narrow:  # Writing the result takes the time, so touch few rows of it.
            wishes += [self._wish(flat, depth, ahead="")]
        usual = [self._wish(tile, depth), self._wish(tile, depth * 2 // 3), self._wish(tile, depth, turns=4)]
        usual += [self._wish(tile, 2 * depth), *(self._wish(each, depth) for each in tiles[1:3])]
        if m > 128 and n * min(k, depth) > panel * self.cores // 2 and k >= 64 and self.in_place and not self.is_ragged:
            usual[:0] = [self._stacked(tile, 3 * depth // 2, 48) | {"ahead": "ac"}, self._stacked(tile, depth, 96)]
            usual[3:3] = [self._stacked(tiles[:2][-1], depth, 96, turns=2)]
        return wishes + usual

    def axes(self) -> dict[str, list[Any]]:
        """The values for each parameter, with those of the wishes among them."""
        usual: dict[str, list[Any]] = {
            "rows": up_to([4, 6, 8, 12], self.m),
            "vectors": up_to([1, 2, 3, 4], blocks_of(self.n, self.width)),
            "depth": up_to([32, 128, 512], self.k),
            "block_rows": up_to([192], self.m),
            "block_columns": up_to([256], self.n),
            "pack_a": [False, True],
            "pack_b": [False, True],
            "ahead": ["", "a", "b", "c", "ac", "bc"],
            "unroll": [1, 2, 4],
        }
        wishes = self.wishes()
        return {name: sorted({*usual.get(name, ()), *(wish[name] for wish in wishes)}) for name in wishes[0]}

    def allows(
        self, rows: int, vectors: int, depth: int, block_columns: int, pack_b: bool, split_k: bool, ahead: str
    ) -> bool:
        is_roomy = not pack_b or depth * block_columns <= 5 * self._widest // 4
        return fits(self.device, rows, vectors) and is_roomy and not (split_k and "b" in ahead)

    @property
    def _panel(self) -> int:
        return near_bytes(self.device) // (self.itemsize * self.terms)

    @property
    def _widest(self) -> int:
        return min(self.device.private_bytes // 2, _WIDEST_BYTES) // (self.itemsize * self.terms)

    def _wish(
        self, tile: tuple[int, int], depth: int, *, widest: int = 0, turns: int = 1, **rest: Any
    ) -> dict[str, Any]:
        (rows, vectors), depth = tile, _even(self.k, depth, 16)
        height, across = self._block(rows, vectors * self.width, widest or self._panel * 9 // 8 // depth, turns)
        block = {"rows": rows, "vectors": vectors, "depth": depth, "block_rows": height, "block_columns": across}
        usual = {"stack": 1, "pack_a": not self.plain_a, "pack_b": True, "ahead": "c", "unroll": 4, "split_k": False}
        return block | usual | rest

    def _stacked(self, tile: tuple[int, int], depth: int, height: int, turns: int = 1) -> dict[str, Any]:
        stack, widest = max(height // tile[0], WHOLE_LINES), self._widest // max(depth, 16)
        return self._wish(tile, depth, widest=widest, turns=turns, stack=stack, pack_a=True)

    def _block(self, rows: int, columns: int, widest: int, turns: int) -> tuple[int, int]:
        """The block that gives every core `turns` of them, or more, with the least packing."""
        m, n, cores = self.m, self.n, turns * self.cores
        if self.is_ragged:
            widest, cores = min(widest, max(n // 4, columns)), 8 * self.cores
        fewest = blocks_of(n, _even(n, widest, columns))
        least = 1 if self.in_place else blocks_of(m, max(self._panel * self.terms // blocks_of(n, fewest), rows))

        def cost(block: tuple[int, int]) -> int:
            height, width = block
            waves = blocks_of(blocks_of(m, height) * blocks_of(n, width), cores)
            return waves * (height * width + _PACKING_COST * (height + width))

        heights = {blocks_of(blocks_of(m, rows), parts) * rows for parts in _some(least, 2 * cores)}
        widths = {blocks_of(blocks_of(n, columns), parts) * columns for parts in _some(fewest, 2 * cores)}
        return min(((height, width) for height in sorted(heights) for width in sorted(widths)), key=cost)


def _even(total: int, most: int, multiple: int) -> int:
    """The length, in whole `multiple`s, of the fewest equal blocks of about `most` at most."""
    units = blocks_of(total, multiple)
    return blocks_of(units, blocks_of(units, max(most // multiple, 1))) * multiple


def _some(first: int, count: int) -> range:
    """At most 64 of `count` numbers from `first`, so that planning for hundreds of cores stays quick."""
    return range(first, first + count, blocks_of(count, 64))
