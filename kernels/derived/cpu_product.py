"""Nests like a matrix product on CPUs: a register tile inside cache blocks, with packed operands."""

from __future__ import annotations

from typing import Any

from loopwright.backends.loops import Kind
from loopwright.kernels.blocks import blocks_of, registers
from loopwright.kernels.derived import estimate
from loopwright.kernels.derived.attempt import Attempt
from loopwright.kernels.derived.cpu import Strip, in_strips, spread, width_for, worthwhile_groups
from loopwright.kernels.derived.layout import Layout, Params
from loopwright.kernels.derived.operands import Operand, operands, stride_of
from loopwright.kernels.derived.structure import Nest
from loopwright.kernels.tiles import best_tiles
from loopwright.transforms.schedule import Schedule

_STACK = 8
"""Tiles of a transposed row operand that are packed together, so that whole cache lines are read."""

_PACKING_COST = 24
"""Multiply-adds that take as long as bringing one element of an operand from memory."""


def _even(total: int, most: int, multiple: int) -> int:
    """The length, in whole `multiple`s, of the fewest equal blocks of about `most` at most."""
    units = blocks_of(total, multiple)
    return blocks_of(units, blocks_of(units, max(most // multiple, 1))) * multiple


class Product(Layout):
    """Each group takes a block of results, and goes through the reduction in slabs of `depth`.

    The operands that all rows share stay in the second-level cache, and those that all columns share in the first.
    """

    limited = ("rows", "vectors")

    def __init__(self, s: Schedule, nest: Nest, lane: str, row: str, cost: float) -> None:
        super().__init__(nest, s.device, cost)
        self.lane, self.row, self.label, self.width = lane, row, f"product_{lane}", width_for(s, nest, [lane])
        sums = [iname for iname in nest.inner(nest.hot) if iname in nest.summed]
        self.sum = max(reversed(sums), key=nest.extents.__getitem__)
        short = [iname for iname in sums if iname != self.sum and iname in nest.constant]
        self.short = short if nest.count(short) <= 32 else []
        self.outer = [iname for iname in sums if iname not in (self.sum, *self.short)]
        self.others = [i for i in estimate.by_traffic(nest, nest.band, s.device) if i not in (lane, row)]
        self.columns = [o for o in operands(s, nest, row) if {lane, self.sum} <= o.loops]
        self.rows = [o for o in operands(s, nest, lane) if {row, self.sum} <= o.loops]
        (self.result, *more) = (s._flat.id_to_insn[id_].assignee_var_names() for id_ in nest.statements)
        is_alone = not more and not {row, lane} & s._domains.coupled(sums)
        is_alone = is_alone and Attempt(s).tried("", lambda s: s.accumulate(self.sum))
        self.in_place = is_alone and self.result[0] in s._flat.arg_dict
        self.is_ragged = row in s._domains.coupled([lane]) or bool({row, lane} & s._domains.coupled(sums))
        self.groups = worthwhile_groups(nest, s.device.compute_units, 1)
        self._offer(s)

    @staticmethod
    def row_for(nest: Nest, lane: str) -> str | None:
        row = estimate.row_loop(nest, [lane])
        is_shared = estimate.is_product(nest, lane, row)
        is_sum = bool(nest.hot.loops & nest.summed) and set(nest.inner(nest.hot)) <= nest.summed - nest.computed
        return row if is_shared and is_sum and not {Kind.GROUP, Kind.ITEM} & nest.tagged else None

    def _block(self, rows: int, columns: int, widest: int) -> tuple[int, int]:
        """The block for one group that keeps every core busy with the least packing."""
        nest, panel = self.nest, estimate.near_bytes(self.device) // self.nest.itemsize
        m, n = nest.extents[self.row], nest.extents[self.lane]
        cores = blocks_of(self.groups, nest.count(self.others))
        if self.is_ragged:  # Blocks differ in their work, so there have to be many.
            widest, cores = min(widest, max(n // 4, columns)), 8 * cores
        fewest = blocks_of(n, _even(n, widest, columns))
        tallest = m if self.in_place else max(panel // blocks_of(n, fewest), rows)
        least = blocks_of(m, tallest)

        def cost(block: tuple[int, int]) -> int:
            height, width = block
            waves = blocks_of(blocks_of(m, height) * blocks_of(n, width), cores)
            return waves * (height * width + _PACKING_COST * (height + width))

        heights = {blocks_of(blocks_of(m, rows), parts) * rows for parts in range(least, least + 2 * cores)}
        widths = {blocks_of(blocks_of(n, columns), parts) * columns for parts in range(fewest, fewest + 2 * cores)}
        return min(((height, width) for height in sorted(heights) for width in sorted(widths)), key=cost)

    def _offer(self, s: Schedule) -> None:
        nest, width = self.nest, self.width
        m, n, k = (nest.extents[iname] for iname in (self.row, self.lane, self.sum))
        panel = estimate.near_bytes(self.device) // (nest.itemsize * max(len(self.columns), 1) * nest.count(self.short))
        is_plain = all(stride_of(nest, o, self.sum) == 1 and not o.is_computed for o in self.rows)
        is_deep = max(m, n) <= 256 and k * nest.count(self.outer) >= 8 * max(m, n, 256) and not self.others

        def wish(tile: tuple[int, int], depth: int) -> dict[str, Any]:
            (rows, vectors), depth = tile, _even(k, max(depth // nest.count(self.short), 16), 16)
            height, across = self._block(rows, vectors * width, panel // depth)
            point = {"rows": rows, "vectors": vectors, "depth": depth, "block_rows": height, "block_columns": across}
            return point | {"pack_rows": not is_plain, "pack_columns": True, "unroll": 2, "split": False}

        tiles, depth = best_tiles(s, m, blocks_of(n, width)), 256 if nest.itemsize <= 4 else 192
        wishes = [wish(tiles[0], depth), wish(tiles[0], depth * 3 // 2), *(wish(tile, depth) for tile in tiles[1:3])]
        wishes.insert(2, wishes[0] | {"pack_rows": is_plain})
        if is_deep:
            wishes.insert(0, wishes[0] | {"block_rows": m, "block_columns": n, "split": True})
        if m <= 128 or n <= 4 * width:
            wishes.insert(1, wish(tiles[0], 32) | {"pack_columns": n > 4 * width} if m <= 128 else wish(tiles[0], 2048))
        self.offer(
            wishes[0],
            wishes[1:],
            rows=self.within([4, 6, 8, 12], self.row),
            vectors=self.within([1, 2, 3, 4], self.lane, width),
            depth=self.within([128, 512], self.sum),
            block_rows=self.within([192], self.row),
            block_columns=self.within([256], self.lane),
            pack_rows=[False, True],
            pack_columns=[False, True],
            unroll=[1, 2, 4],
        )

    def allows(self, **params: Any) -> bool:
        return bool((params["rows"] + 1) * params["vectors"] < registers(self.device))

    def spreads(self, params: Params) -> bool:
        return self.groups > 1

    def build(self, attempt: Attempt, params: Params) -> None:
        lane, row, k = self.lane, self.row, self.sum
        rest: dict[str, str | None] = {iname: iname for iname in self.others}
        slab, step = attempt.cut(k, params["depth"], (f"{k}_slab", f"{k}_step"))
        slabs = [*self.outer, *filter(None, [slab])]
        attempt.nested([*slabs, *self.short, step])
        axis = int(bool(params["split"] and self.groups > 1 and slabs and attempt.grouped(slabs[0], 0)))
        slabs = slabs[axis:]
        in_place = (
            self.in_place and not axis and (not slabs or attempt.tried("", lambda s: s.accumulate(",".join(slabs))))
        )
        if slabs and not in_place:
            attempt.tried("keep partial results", lambda s: s.partial_sums(",".join(slabs)))

        strip = in_strips(attempt, lane, self.width, params["vectors"])
        count = blocks_of(params["block_columns"], params["vectors"] * self.width)
        rest[lane], across = attempt.cut(strip.rest, count, (f"{lane}_block", f"{lane}_turn"))
        tiles, line = attempt.cut(row, params["rows"], (f"{row}_tile", f"{row}_row"), "ilp")
        count = blocks_of(params["block_rows"], params["rows"])
        rest[row], down = attempt.cut(tiles, count, (f"{row}_block", f"{row}_turn"))
        blocks = [*self.others, lane, row]
        spread(attempt, [lane, row, *self.others], rest, 1 << 16 if self.groups > 1 else 1, axis)
        stack = None
        is_crossed = any(stride_of(self.nest, operand, k) > 1 for operand in self.rows)
        if params["pack_rows"] and is_crossed and in_place and count > 1:
            stack, down = attempt.cut(down, min(_STACK, count), (f"{row}_stack", f"{row}_layer"))
        attempt.nested([*(rest[iname] for iname in blocks), *slabs, stack, down, across, *self.short, step])

        for operand in self.columns if params["pack_columns"] else ():
            self._pack_columns(attempt, operand, across, step, strip)
        for operand in self.rows if params["pack_rows"] else ():
            self._pack_rows(attempt, operand, down if stack else None, step, line)
        if params["unroll"] > 1 and step:
            attempt.tried("", lambda s: s.tag(**{step: f"unr_hint.{params['unroll']}"}))
        if in_place and across:
            attempt.tried("", lambda s: s.look_ahead(self.result[0], across))

    def _pack_columns(
        self, attempt: Attempt, part: Operand, across: str | None, step: str | None, strip: Strip
    ) -> None:
        short = [iname for iname in self.short if iname in part.loops]
        if not (name := part.staged(attempt, [across, *short, step, strip.column, strip.lane])):
            return
        if stride_of(self.nest, part, self.lane) == 1 or stride_of(self.nest, part, self.sum) > 1:
            attempt.nested([f"{name}_{iname}" for iname in (*short, step, across)])
            return
        column, lane = (f"{name}_{iname}" for iname in strip[1:])
        attempt.tried("", lambda s: s.tag(**dict.fromkeys({column, lane} & s._knl.all_inames())))
        vectors, _ = attempt.cut(f"{name}_{step}", self.width, (f"{name}_vector", f"{name}_lane"), "vec")
        attempt.nested([column, vectors, lane])

    def _pack_rows(
        self, attempt: Attempt, part: Operand, layer: str | None, step: str | None, line: str | None
    ) -> None:
        short = [iname for iname in self.short if iname in part.loops]
        if stride_of(self.nest, part, self.sum) > 1:
            if name := part.staged(attempt, [layer, *short, step, line]):
                attempt.nested([f"{name}_{iname}" for iname in (*short, step, layer)])
        elif name := part.staged(attempt, [line, *short, step]):
            attempt.tried("", lambda s: s.tag(**{f"{name}_{line}": None}))
            attempt.cut(f"{name}_{step}", self.width, (f"{name}_vector", f"{name}_lane"), "vec")
