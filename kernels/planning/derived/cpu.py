"""Nests on CPUs: one item a group, explicit vectors and a register tile."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from loopwright.backends.device import Device
from loopwright.kernels.common import up_to
from loopwright.kernels.planning.blocks import PAGE_BYTES, blocks_of, is_far, near_bytes
from loopwright.kernels.planning.derived import estimate
from loopwright.kernels.planning.derived.attempt import Attempt
from loopwright.kernels.planning.derived.operands import Components, is_bounded, operands, stride_of
from loopwright.kernels.planning.derived.scheme import Scheme
from loopwright.kernels.planning.derived.structure import Nest
from loopwright.kernels.planning.derived.work import FAR, Use
from loopwright.kernels.planning.tiles import best_tiles, fits
from loopwright.transforms.recipe import Params
from loopwright.transforms.schedule import Schedule
from loopwright.transforms.steps.caches import LINE_BYTES

_GROUP_CYCLES = 200_000
"""Less scalar work than this does not pay for waking another core."""

_MOST_UNROLLED = 49


class Strip(NamedTuple):
    """The parts of a vectorised loop. Any may be missing."""

    rest: str | None
    column: str | None
    lane: str | None


def in_strips(attempt: Attempt, iname: str, width: int, vectors: int) -> Strip:
    rest, lane = attempt.cut(iname, width, (f"{iname}_vector", f"{iname}_lane"), "vec")
    return Strip(*attempt.cut(rest, vectors, (f"{iname}_strip", f"{iname}_column"), "ilp"), lane)


def width_for(s: Schedule, nest: Nest, lanes: Sequence[str] = ()) -> int:
    widest = s.device.vector_width(f"i{min(nest.itemsize, 8)}")
    return up_to((2, 4, 8, 16), min(widest, max((nest.extents[iname] for iname in lanes), default=widest)))[-1]


def worthwhile_groups(nest: Nest, cores: int, each: int) -> int:
    """`each` groups for every core, or as many as the work pays for."""
    groups = min(each * cores, int(nest.work // _GROUP_CYCLES))
    return 1 if groups < 2 or nest.is_shared_out else max(groups // cores * cores, min(groups, cores))


def spread(attempt: Attempt, loops: Sequence[str], rest: dict[str, str | None], groups: int, axis: int = 0) -> int:
    """Share out what is left of `loops`, the outermost first, until there are `groups`. Returns the next free axis."""
    for iname in loops:
        if groups > 1 and axis < 3 and (left := rest[iname]) and attempt.extent(left) > 1:
            count, rest[iname] = attempt.shared_out(left, iname, groups, axis)
            if count:
                groups, axis = groups // count, axis + 1
    return axis


def reduction_to_share(nest: Nest, results: int, cores: int) -> list[str]:
    """The loop to reduce across groups, if the nest has too few results to keep the cores busy."""
    long = [i for i in nest.inner(nest.hot) if i in nest.summed - nest.computed and nest.extents[i] >= 16 * cores]
    return long[:1] if results < 2 * cores else []


def _has_whole_lines(use: Use, lanes: Sequence[str]) -> bool:
    """Whether vectors run along an access, and its rows all start at the same place in a cache line."""
    others = [stride for iname, stride in use.strides.items() if iname not in lanes]
    is_along = any(use.strides.get(iname) == 1 for iname in lanes)
    return is_along and all(stride != FAR and stride * use.itemsize % LINE_BYTES == 0 for stride in others)


class Streamed(Scheme):
    """A tile of `rows` by `vectors` walks through the nest in the order that moves the least data."""

    limited = ("rows", "vectors")

    def __init__(self, s: Schedule, nest: Nest, lanes: tuple[str, ...], cost: float) -> None:
        super().__init__(nest, s.device, cost)
        self.lanes, self.lane = lanes, estimate.lane_of(nest.hot, lanes)
        self.label = f"lanes_{self.lane or lanes[0]}" if lanes else "scalar"
        self.row = None if nest.computed else estimate.row_loop(nest, lanes)
        inner = nest.inner(nest.hot)
        is_outer = self.lane in nest.band
        self.short = Components(s, nest, self.lane)
        self.order = estimate.by_traffic(nest, [i for i in nest.common if i not in self.short.loops], s.device)
        self.unrolled = [iname for iname in inner if iname in nest.constant and iname not in (*lanes, *nest.common)]

        self.panels = []
        if is_outer and self.row and self.order.index(self.row) > self.order.index(lanes[0]):
            self.panels = [o for o in operands(s, nest, self.row) if self.lane in o.loops and is_bounded(nest, o)]
            self.panels = [o for o in self.panels if o.is_computed or nest.count(o.loops & nest.summed) > 4]
        near = near_bytes(s.device)
        every = [use for body in nest.bodies for use in body.uses]
        uses = [use for use in every if self.lane in use.strides] if self.lane and nest.extents[self.lane] > 64 else []
        far = [use for use in uses if nest.footprint(use) > near and max(use.strides.values()) % FAR]
        self.far = sorted({use.array for use in far if use.array in s._flat.arg_dict} if not nest.computed else ())
        lined = [use for use in every if use.is_write and _has_whole_lines(use, lanes)]
        unread = s._flat.arg_dict.keys() - s._flat.get_read_variables()
        self.outputs = sorted({use.array for use in lined if is_far(s.device, nest.footprint(use))} & unread)
        """The large arrays that vectors only write, in whole cache lines."""
        self._offer(s)

    def _tiles(self, s: Schedule, width: int) -> list[tuple[int, int]]:
        nest, lane, row = self.nest, self.lane, self.row
        has_inner, is_shared = bool(nest.inner(nest.hot)), estimate.is_shared_along(nest, row)
        across = blocks_of(nest.extents[lane], width) if lane else 1
        if nest.computed:
            tiles = [(1, 1)]
        elif lane is None:
            tiles = [(4, 1), (2, 1), (8, 1)] if has_inner else [(1, 1)]
        elif lane not in nest.band:
            is_shared &= len(self.lanes) == 1
            tiles = [(8, 1), (4, 1), (2, 2)] if is_shared else [(1, 2), (1, 4), (2, 1)]
        elif not has_inner:
            is_stencil = len(nest.hot.uses) > len({(use.array, use.is_write) for use in nest.hot.uses}) + 1
            # A CPU cannot follow several rows that lie in one page.
            is_long = nest.extents[lane] * nest.itemsize >= PAGE_BYTES
            tiles = [(4, 2), (4, 1), (2, 1), (1, 1)] if is_stencil and is_long else [(1, 1), (2, 1), (1, 2)]
            tiles = tiles if across > 2 else [(1, 2), (4, 2)]
        elif nest.hot.cycles > 6 or not nest.summed:
            tiles = [(1, 2), (1, 1), (1, 4)]
        elif row and estimate.is_product(nest, lane, row):
            tiles = best_tiles(s.device, nest.extents[row], across, copies=self.short.copies, tallest=12)[:3]
        else:
            tiles = [(2, 4), (1, 4), (4, 2)]
        tallest = nest.extents[row] if row else 1
        if lane not in nest.band and not nest.summed:  # Only the rows can keep the cores busy.
            tallest = min(tallest, max(nest.count(nest.band) // self.device.compute_units, 1))
        tiles = [(min(rows, tallest), min(vectors, across)) for rows, vectors in tiles]
        return [tile for tile in tiles if self.allows(rows=tile[0], vectors=tile[1])] or [(1, 1)]

    def _offer(self, s: Schedule) -> None:
        nest, cores = self.nest, self.device.compute_units
        width = width_for(s, nest, self.lanes) if self.lanes else 1
        widths = [width, max(width // 2, 2)] if self.lanes else [1]
        if self.lane in nest.computed:  # Each row ends with a partial vector.
            widths = up_to([2, 4, 8, 16], width)
            width = up_to(widths, max(nest.extents[self.lane] // 16, 4))[-1]
        (rows, vectors), *others = self._tiles(s, width)
        is_strided = any(stride_of(nest, o, self.lane or "") > 1 or o.is_computed for o in self.panels)
        depth = max((nest.count(o.loops & nest.summed) for o in self.panels), default=0)
        collide = any(
            stride_of(nest, o, i) * nest.itemsize % 512 == 0 for o in self.panels for i in o.loops & nest.summed
        )
        pack = bool(self.panels) and (is_strided or collide or depth > 64)
        has_streams = bool(self.far) and estimate.is_product(nest, self.lane, self.row)
        can_unroll = 1 < nest.count(self.unrolled) <= _MOST_UNROLLED and not has_streams and not self.short.sums
        is_inside = self.lane in nest.band and self.order[:1] != [i for i in self.order if i in nest.band][:1]
        # Where a row is read several times, the next one can arrive meanwhile.
        passes = len(self.lanes) > 1 and bool(self.far)
        ahead = min(blocks_of(rows * nest.count(self.lanes[:1]) * nest.itemsize, 256) * 256, 1 << 15) if passes else 0
        ahead = 1024 if self.far and not passes and self.lane in nest.summed else ahead
        usual = {
            "width": width,
            "rows": rows,
            "vectors": vectors,
            "groups": worthwhile_groups(nest, cores, 1 if is_inside else 64 if has_streams else 16),
            "ahead": 256 if has_streams else ahead,
            "pack": pack,
            "unroll": can_unroll and nest.count(self.unrolled) * rows * vectors <= 200,
            "across": 0,
            "bypass": False,
        }
        wishes: list[dict[str, Any]] = [{"rows": rows, "vectors": vectors} for rows, vectors in others]
        wishes[:0] = [{"pack": not pack}] if self.panels else [{"ahead": 0 if ahead else 1024}] * bool(self.far)
        wishes[1:1] = [{"bypass": True}] * bool(self.outputs)
        can_cross = has_streams and bool(self.panels)
        if can_cross:  # A CPU follows only a few rows at once, so the tile goes some way along them before it turns.
            across = {"across": min(max(near_bytes(s.device) // 2 // max(depth, 1), 1024), 4096), "pack": True}
            down = {"across": 0, "pack": pack}
            usual, wishes = usual | across, [{"ahead": 0}, down, *(down | wish for wish in wishes)]
        # Where rows start off a cache line, half of the narrower vectors stay within one.
        wishes[2:2] = [{"width": width // 2}] * (width > 4 and bool(self.far) and not has_streams)
        wishes += [{"groups": 1}] * (0 < nest.work < 20 * _GROUP_CYCLES)
        self.offer(
            usual,
            wishes,
            width=widths,
            rows=self.within([1, 2, 4, 8], self.row),
            vectors=[] if nest.computed else self.within([1, 2, 4], self.lane, width),
            groups={worthwhile_groups(nest, cores, each) for each in (1, 4, 16, 64, 256)},
            ahead=[0, 256, 1024, 4096] if self.far else [],
            pack=[False, True] * bool(self.panels),
            unroll=[False, True] * can_unroll,
            across=[1024, 2048] * can_cross,
        )

    def allows(self, **params: Any) -> bool:
        rows, vectors = params["rows"], params["vectors"]
        return rows * vectors == 1 or fits(self.device, self.short.copies * rows, vectors)

    def build(self, attempt: Attempt, params: Params) -> None:
        nest, row = self.nest, self.row
        rest: dict[str, str | None] = {iname: iname for iname in nest.loops}
        strips = {iname: in_strips(attempt, iname, params["width"], params["vectors"]) for iname in self.lanes}
        rest |= {iname: strip.rest for iname, strip in strips.items()}
        if row:
            rest[row], _ = attempt.cut(row, params["rows"], (f"{row}_tile", f"{row}_row"), "ilp")
        parallel = [iname for iname in self.order if iname in nest.band]
        results = math.prod(attempt.extent(rest[iname]) for iname in parallel)
        summed = reduction_to_share(nest, results, self.device.compute_units)
        spread(attempt, parallel + summed, rest, params["groups"])
        order, run = [rest[iname] for iname in self.order], None
        if params["across"] > 1 and row and (along := rest[self.lanes[0]]):
            count = blocks_of(params["across"], params["width"] * params["vectors"] * nest.itemsize)
            block, run = attempt.cut(along, count, (f"{self.lane}_block", f"{self.lane}_run"))
            order = [*(block if iname == along else iname for iname in order), run]
            rest[self.lanes[0]] = run or along
        attempt.nested(order)
        self.short.build(attempt)
        far = self.far
        for operand in self.panels if params["pack"] else ():
            swept = [iname for iname in nest.loops if iname in operand.loops & nest.summed]
            if (name := operand.staged(attempt, [run, *swept, *strips[self.lanes[0]][1:]])) and run:
                attempt.nested([f"{name}_{iname}" for iname in (*swept, run)])
                far = [array for array in far if array != operand.array]
        if params["unroll"]:
            attempt.tried("unroll the inner loops", lambda s: s.tag(**dict.fromkeys(self.unrolled, "unr")))
        if params["bypass"] and attempt.tried("", lambda s: s.bypass_cache(",".join(self.outputs))):
            far = [array for array in far if array not in self.outputs]
        if params["ahead"] and far and self.lane and (along := rest[self.lane]):
            distance = max(params["ahead"] // (params["width"] * params["vectors"] * nest.itemsize), 1)
            attempt.look_ahead(far, along, distance)


class Down(Scheme):
    """For sums down columns: `depth` rows at a time go to a panel of accumulators, so memory is read in order."""

    def __init__(self, s: Schedule, nest: Nest, lane: str, cost: float) -> None:
        super().__init__(nest, s.device, cost)
        self.lane, self.label, self.width = lane, f"down_{lane}", width_for(s, nest, [lane])
        cores = s.device.compute_units
        self.sums = [i for i in nest.loops if i in nest.free and i not in nest.band and nest.extents[i] >= 16]
        self.far = sorted({use.array for use in estimate.moving(nest) if use.strides.get(lane) == 1})
        ahead = 1024 if len(self.sums) == 1 else 0
        usual = {"depth": 8, "panel": 64 << 10, "groups": worthwhile_groups(nest, cores, 8), "ahead": ahead}
        self.offer(
            usual,
            [{"groups": worthwhile_groups(nest, cores, 2), "ahead": 0}, {"depth": 4}],
            depth=[2, 4, 8, 16],
            panel=up_to([4 << 10, 16 << 10], nest.extents[lane] * nest.itemsize)[:-1],
            groups={worthwhile_groups(nest, cores, each) for each in (1, 2, 8, 16)},
            ahead=[0, 512, 2048] if ahead else [],
        )

    @staticmethod
    def suits(nest: Nest, lane: str, device: Device) -> bool:
        streams = [use for use in estimate.moving(nest) if use.strides.get(lane) == 1]
        depth = nest.count(nest.free.intersection(nest.inner(nest.hot)))
        is_large = any(nest.footprint(use) > near_bytes(device) for use in streams)
        is_once = all(nest.footprint(use) * 4 > nest.count(nest.hot.loops) * use.itemsize for use in streams)
        return lane in nest.band and is_large and is_once and depth >= 16 and nest.extents[lane] > 64

    def build(self, attempt: Attempt, params: Params) -> None:
        nest, lane, groups = self.nest, self.lane, params["groups"]
        others = [iname for iname in estimate.by_traffic(nest, nest.band, self.device) if iname != lane]
        can_split = len(self.sums) == 1 and self.sums[0] in nest.summed
        vectors = in_strips(attempt, lane, self.width, 1).rest
        count = blocks_of(attempt.extent(vectors), max(params["panel"] // (self.width * nest.itemsize), 1))
        if not can_split:
            count = max(count, blocks_of(min(groups, self.device.compute_units), nest.count(others)))
        rest: dict[str, str | None] = {iname: iname for iname in others}
        length = blocks_of(attempt.extent(vectors), count)
        rest[lane], step = attempt.cut(vectors, length, (f"{lane}_panel", f"{lane}_step"))
        rows = {}
        for iname in self.sums:
            rest[iname], rows[iname] = attempt.cut(iname, params["depth"], (f"{iname}_slab", f"{iname}_row"), "unr")
        spread(attempt, [*others, lane, *self.sums[:can_split]], rest, groups)
        attempt.nested([*(rest[iname] for iname in (*others, lane)), step])
        for iname in self.sums:
            attempt.nested([rest[iname], step, rows[iname]])
        if params["ahead"] and step:
            distance = params["ahead"] // (self.width * nest.itemsize)
            attempt.look_ahead(self.far, step, distance)


class Crossed(Scheme):
    """For arrays that run along different loops, as in a transposition: square blocks that stay in the cache."""

    def __init__(self, s: Schedule, nest: Nest, lane: str, row: str, cost: float) -> None:
        super().__init__(nest, s.device, cost)
        self.lane, self.row, self.label, self.width = lane, row, f"blocks_{lane}", width_for(s, nest, [lane])
        self.far = sorted({use.array for use in nest.hot.uses if use.array in s._flat.arg_dict and lane in use.strides})
        self.groups = worthwhile_groups(nest, s.device.compute_units, 16)
        self.offer(
            {"height": 64, "vectors": 4, "ahead": True},
            [{"height": 128, "vectors": 8, "ahead": False}, {"height": 32, "vectors": 8}],
            height=self.within([16, 32, 64, 128, 256], row),
            vectors=self.within([1, 2, 4, 8, 16], lane, self.width),
            ahead=[False, True],
        )

    @staticmethod
    def row_for(nest: Nest, lane: str) -> str | None:
        across = (use for use in nest.hot.uses if 1 < use.strides.get(lane, 0) != FAR)
        rows = (i for use in across for i in nest.band if use.strides.get(i) == 1 and nest.extents[i] >= 16)
        return next(rows, None) if lane in nest.band and not estimate.moving(nest) else None

    def build(self, attempt: Attempt, params: Params) -> None:
        nest, lane, row = self.nest, self.lane, self.row
        others = [iname for iname in estimate.by_traffic(nest, nest.band, self.device) if iname not in (lane, row)]
        rest: dict[str, str | None] = {iname: iname for iname in others}
        vectors = in_strips(attempt, lane, self.width, 1).rest
        rest[lane], step = attempt.cut(vectors, params["vectors"], (f"{lane}_block", f"{lane}_step"))
        rest[row], line = attempt.cut(row, params["height"], (f"{row}_block", f"{row}_step"))
        spread(attempt, [*others, row, lane], rest, self.groups)
        attempt.nested([*(rest[iname] for iname in (*others, row, lane)), line, step])
        if params["ahead"] and (along := rest[lane]):
            attempt.look_ahead(self.far, along)
