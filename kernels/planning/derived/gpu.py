"""Nests on GPUs: neighbouring work-items take neighbouring elements."""

import math
from collections.abc import Sequence
from typing import Any

import pymbolic.primitives as p

from loopwright.ir.statements import Instruction
from loopwright.kernels.planning.blocks import blocks_of, group_sizes
from loopwright.kernels.planning.derived import estimate
from loopwright.kernels.planning.derived.attempt import Attempt
from loopwright.kernels.planning.derived.operands import Components
from loopwright.kernels.planning.derived.scheme import Scheme
from loopwright.kernels.planning.derived.structure import Nest
from loopwright.transforms.recipe import Params
from loopwright.transforms.schedule import Schedule

_ITEMS = 256
_RESIDENT = 1024
"""Work-items that keep one multiprocessor busy."""


class GridScheme(Scheme):
    limited: tuple[str, ...] = ("items", "down")

    def allows(self, **params: Any) -> bool:
        return bool(params["items"] * params["down"] <= min(self.device.max_group_size, 512))

    def _parts(self, items: int, depth: int, least: int) -> int:
        """Into how many parts to cut a reduction of `depth`, if its results alone give only `items` work-items."""
        wanted = min(self.device.compute_units * _RESIDENT // max(items, 1), depth // least, 1024)
        return 1 << max(wanted, 1).bit_length() - 1

    def on_groups(self, attempt: Attempt, loops: Sequence[str | None], part: str | None) -> None:
        """A grid has three axes, of which only the first is long."""
        named = [iname for iname in loops if iname][: 2 if part else 3] + ([part] if part else [])
        named.sort(key=lambda iname: attempt.extent(iname) < 1 << 14)
        axis = 0
        for iname in named:
            axis += attempt.grouped(iname, axis)


class Items(GridScheme):
    """An item for each result, or for a tile of `rows` by `columns`. `stage` copies shared blocks to local memory."""

    def __init__(self, s: Schedule, nest: Nest, lane: str, cost: float) -> None:
        super().__init__(nest, s.device, cost)
        self.lane, self.label = lane, f"items_{lane}"
        self.row = row = estimate.row_loop(nest, [lane])
        inner = nest.inner(nest.hot)
        long = [i for i in inner if i in nest.summed & nest.free - nest.computed and nest.extents[i] > 16]
        self.sum = max(long, key=nest.extents.__getitem__, default=None)
        self.short = [i for i in inner if i in nest.constant and i != self.sum and nest.extents[i] <= 16]
        self.components = Components(s, nest, lane)
        band = reversed(estimate.by_traffic(nest, nest.band, s.device))
        self.others = [iname for iname in band if iname not in (lane, row, *self.components.loops)]

        written, swept = s._flat.get_written_variables(), {lane, row, self.sum, *self.short}
        reads = [
            u for u in nest.hot.uses if u.array not in written and all(n % estimate.FAR for n in u.strides.values())
        ]
        crossed = {
            u.array for u in reads if u.strides.get(lane, 0) > 1 and any(u.strides.get(i) == 1 for i in swept if i)
        }
        shared = {u.array for u in reads if self.sum in u.strides and not {lane, row or lane} <= u.strides.keys()}
        self.crossed, self.staged = crossed, sorted(crossed | shared) if not nest.computed else []
        is_product = estimate.is_product(nest, lane, row)

        sizes = group_sizes(s, [8, 16, 32, 64, 128, _ITEMS], nest.extents[lane])
        items = min(sizes[-1], 16 if is_product and self.sum else 32 if crossed and row else 128 if row else _ITEMS)
        down = self.within([1, 2, 4, 8, 16, 32], row)
        down = [count for count in down if self.allows(items=items * 2, down=count)] or [1]
        results, units = nest.count(nest.band), self.device.compute_units
        tile = 4 if is_product and results >= 16 * _ITEMS * units // 4 else 1
        rows = min(4 if crossed and not inner else tile, nest.extents[row]) if row and not nest.computed else 1
        columns = min(tile, blocks_of(nest.extents[lane], items))
        parts = self._parts(results // (rows * columns), nest.extents[self.sum], 64) if self.sum else 1
        usual = {"items": items, "down": down[-1], "rows": rows, "columns": columns, "parts": parts}
        usual |= {"stage": bool(self.staged) and (bool(crossed) or is_product), "depth": 16 if row else 128}
        can_tile = not nest.computed
        self.offer(
            usual,
            [{"stage": not usual["stage"]}] * bool(self.staged)
            + [{"columns": 2 * columns}] * can_tile
            + [{"parts": 1}],
            items=[size for size in sizes if size >= min(16, sizes[-1])],
            down=self.within([1, 2, 4, 8, 16], row),
            rows=self.within([1, 2, 4, 8], row) * can_tile,
            columns=self.within([1, 2, 4, 8], lane, items) * can_tile,
            parts=[1, 4, 16] if parts > 1 else [],
            depth=[8, 16, 32] if self.sum and self.staged else [],
        )

    def build(self, attempt: Attempt, params: Params) -> None:
        lane, row, k = self.lane, self.row or "", self.sum or ""
        across, x = attempt.cut(lane, params["items"], (f"{lane}_span", f"{lane}_item"), "l.0")
        across, column = attempt.cut(across, params["columns"], (f"{lane}_group", f"{lane}_column"), "ilp")
        down, y = attempt.cut(self.row, params["down"], (f"{row}_span", f"{row}_item"), f"l.{int(x is not None)}")
        down, line = attempt.cut(down, params["rows"], (f"{row}_group", f"{row}_row"), "ilp")
        slab, step = attempt.cut(self.sum, params["depth"] if params["stage"] else 1, (f"{k}_slab", f"{k}_step"))
        part = None
        if params["parts"] > 1:
            part, _ = attempt.cut(slab, blocks_of(attempt.extent(slab), params["parts"]), (f"{k}_part", f"{k}_turn"))
        self.on_groups(attempt, [across, down, *self.others], part)
        sweep = ",".join(filter(None, (x, column, y, line, step, *self.short, *self.components.loops)))
        for array in self.staged if params["stage"] else ():
            options: dict[str, Any] = {"pad": 1} if array in self.crossed else {}
            attempt.tried(f"stage {array}", Schedule.prefetch, array, sweep, **options)
        self.components.build(attempt)


def _reduced(insn: Instruction) -> list[str]:
    return [result.name for result in insn.assignees if isinstance(result, p.Variable) and insn.reduction_inames()]


class Across(GridScheme):
    """The items of a group share the inner loops of `down` results, and `parts` groups share one reduction."""

    def __init__(self, s: Schedule, nest: Nest, lanes: tuple[str, ...], cost: float) -> None:
        super().__init__(nest, s.device, cost)
        self.lanes, self.lane = lanes, estimate.lane_of(nest.hot, lanes) or lanes[0]
        self.label = f"across_{self.lane}"
        self.band = estimate.by_traffic(nest, nest.band, s.device)[::-1]
        extent, row = nest.extents[self.lane], next(iter(self.band), None)
        sizes = group_sizes(s, [4, 8, 16, 32, 64, 128, _ITEMS], extent)
        items = group_sizes(s, sizes, max(extent // 8, 32))[-1]
        # A scalar that the items compute together lives in local memory, once for the whole group.
        results = (name for id_ in nest.statements for name in _reduced(s._flat.id_to_insn[id_]))
        row = None if any(name in s._flat.temporary_variables for name in results) else row
        down = [count for count in self.within([1, 2, 4, 8, 16, 32], row) if self.allows(items=2 * items, down=count)]
        sums = [i for i in nest.inner(nest.hot) if i in nest.summed - nest.computed]
        self.sum = max(sums, key=lambda i: nest.extents[i] / (items if i in lanes else 1), default=None)
        depth = nest.extents[self.sum] // (items if self.sum in lanes else 1) if self.sum else 1
        parts = self._parts(items * nest.count(nest.band), depth, 4) if len(lanes) == 1 else 1
        self.offer(
            {"items": items, "down": (down or [1])[-1], "parts": parts, "unroll": 1 if nest.computed else 4},
            [{"items": min(32, items)}, {"items": sizes[-1], "down": 1}],
            items=sizes[-5:],
            down=self.within([1, 2, 4, 8], row),
            parts=[1, math.isqrt(parts), 4 * parts] if parts > 1 else [],
            unroll=[1, 4],
        )

    def build(self, attempt: Attempt, params: Params) -> None:
        rest: dict[str, str | None] = {iname: iname for iname in self.nest.loops}
        has_items = False
        for iname in self.lanes:
            rest[iname], item = attempt.cut(iname, params["items"], (f"{iname}_pass", f"{iname}_item"), "l.0")
            has_items |= item is not None
        for row in self.band[:1]:
            rest[row], _ = attempt.cut(row, params["down"], (f"{row}_group", f"{row}_item"), f"l.{int(has_items)}")
        part = None
        if k := self.sum:
            rest[k], part = attempt.cut(rest[k], params["parts"], (f"{k}_turn", f"{k}_part"))
        self.on_groups(attempt, [rest[iname] for iname in self.band], part)
        if params["unroll"] > 1 and (loop := rest[self.lane]):
            attempt.tried("", lambda s: s.tag(**{loop: f"unr_hint.{params['unroll']}"}))
