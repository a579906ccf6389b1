"""Stencils: tiles that span time steps, and that run side by side as diamonds or along a wavefront."""

from __future__ import annotations

import math
from typing import Any

from loopwright.backends.runtime import NUMPY_OFFSET
from loopwright.ir.domains import sides
from loopwright.kernels.planning.blocks import PAGE_BYTES, is_far, near_bytes
from loopwright.kernels.planning.derived.attempt import Attempt
from loopwright.kernels.planning.derived.cpu import width_for
from loopwright.kernels.planning.derived.scheme import Scheme
from loopwright.kernels.planning.derived.structure import Nest
from loopwright.kernels.planning.rescheduled.blocked import as_sums, share_out
from loopwright.kernels.planning.rescheduled.patterns import path_of
from loopwright.transforms.kernel import summed_loops
from loopwright.transforms.recipe import Params
from loopwright.transforms.schedule import Schedule

_ALL_STEPS = 4096
"""Diamonds bound themselves in time."""
_ITEMS = 128
_SHORT_SWEEP = 8192
"""Points for each compute unit."""


def _power_near(value: float, least: int, most: int) -> int:
    return min(max(1 << round(math.log2(max(value, 1))), least), most)


class _Tiles(Scheme):
    """`path` is the sequential loop of a stencil, and then the loops of one sweep."""

    def __init__(self, s: Schedule, nest: Nest, path: list[str]) -> None:
        super().__init__(nest, s.device, nest.work)
        self.path, self.is_gpu = path, s.device.kind != "cpu"
        self.width = width_for(s, nest, path[-1:])
        self.batch = nest.loops[: nest.loops.index(path[0])]

    def _tiled(self, attempt: Attempt, lengths: dict[str, int], shape: str) -> list[str]:
        """Returns the loops to run in parallel: those of a long batch, or else some over the tiles."""
        tiles = [attempt.name(f"{iname}_tile") for iname in lengths]
        is_done = attempt.tried(
            "tile the nest", Schedule.tile_nest, ",".join(lengths), (*lengths.values(),), shape=shape
        )
        if not is_done or self.nest.count(self.batch) >= (8 if self.is_gpu else 2) * self.device.compute_units:
            return list(self.batch[:3])
        return tiles[1:2] if shape == "diamond" else tiles[1:3]

    def _side_by_side(self, attempt: Attempt, iname: str, length: int) -> str | None:
        part, tag = ("item", "l.0") if self.is_gpu else ("lane", "vec")
        return attempt.cut(iname, length, (f"{iname}_strip", f"{iname}_{part}"), tag)[0]


class TimeTiles(_Tiles):
    """For parallel rows. A tile is `height` along the first axis, `run` along the last and `depth` between."""

    label = "time_tiles"

    def __init__(self, s: Schedule, nest: Nest, path: list[str]) -> None:
        super().__init__(s, nest, path)
        first, *others = path[1:]
        extent, cores = nest.extents[first], s.device.compute_units
        swept = {use.array for body in nest.bodies for use in body.uses if len(use.strides) >= len(path) - 1}
        point_bytes = max(len(swept), 1) * nest.itemsize
        room = near_bytes(s.device) // point_bytes
        paths = [path_of(s, id_)[len(self.batch) :] for id_ in nest.statements]
        self.lanes = sorted({own[-1] for own in paths} & nest.free)
        self.rows = sorted({own[-2] for own in paths if len(own) == len(path) > 2} & nest.free) * (not self.is_gpu)
        sweep = nest.count(path[1:])
        is_short = sweep < _SHORT_SWEEP * cores and not self.batch
        self.is_promising = is_short or (not self.is_gpu and is_far(s.device, sweep * point_bytes))
        """Whether the usual plan, a launch for each sweep, would wait for its launches or for memory."""
        shape = "diamond" if nest.free.issuperset(own[1] for own in paths if own[1:]) else "wavefront"
        usual: dict[str, Any] = {"shape": shape, "steps": 16, "run": 0, "depth": 0, "unroll": 1}
        usual["rows"], usual["phase"] = 2 if self.rows else 1, self._phase(s)
        if not others:
            usual["height"] = 8 * _ITEMS if self.is_gpu else _power_near(min(extent / cores, room / 8), 64, 4096)
            usual["unroll"] = 1 if self.is_gpu else 4
            wishes = [{"height": usual["height"] * 2}, {"height": usual["height"] // 2}]
        else:
            run = _ITEMS if self.is_gpu else PAGE_BYTES // nest.itemsize
            row = min(nest.extents[others[-1]], run)
            usual["run"] = run if nest.extents[others[-1]] > 1.5 * run else 0
            side = (room / row) ** (1 / len(others))
            # A diamond is on average half as high as at its widest.
            usual["height"] = _power_near(min(2 * side, extent / cores / 2), 16, 128)
            usual["depth"] = _power_near(side, 4, 32) if others[1:] else 0
            low = {"shape": "wavefront", "height": max(usual["height"] // 2, 8)}
            wishes = [low, {"height": usual["height"] // 2, "run": 2 * usual["run"]}, {"height": usual["height"] * 2}]
        self.offer(
            usual,
            [*wishes, {"phase": 0}],
            height=[usual["height"] * 2**power // 4 for power in range(5)],
            rows=[1, 2, 4] * bool(self.rows),
            unroll=[1, 2, 4] * (not self.is_gpu),
            steps=[4, 8, 16, 32] * (bool(others) or shape != "diamond"),
            run=[usual["run"] * 2**power // 2 for power in range(4)],
            depth=[usual["depth"] * 2**power // 2 for power in range(4)],
        )

    def _phase(self, s: Schedule) -> int:
        """The shift along a row that keeps the stores to NumPy's arrays within cache lines, if one does."""
        nest = self.nest
        stores = [use for use in nest.hot.uses if use.is_write]
        is_numpy = all(use.array in s._flat.arg_dict and nest.footprint(use) > near_bytes(s.device) for use in stores)
        strides = (stride for use in stores for iname, stride in use.strides.items() if iname not in self.lanes)
        is_whole = all(stride % self.width == 0 for stride in strides)
        return NUMPY_OFFSET // nest.itemsize % self.width if is_whole and is_numpy and s.device.target == "c" else 0

    def build(self, attempt: Attempt, params: Params) -> None:
        time, first, *others = self.path
        if params["phase"]:
            attempt.tried("", Schedule.shift, ",".join(self.lanes), params["phase"])
        inner = {iname: params["run" if iname == others[-1] else "depth"] for iname in others}
        inner = {iname: length for iname, length in inner.items() if length}
        if params["shape"] == "diamond":
            lengths = {time: _ALL_STEPS, first: params["height"], **inner}
        else:
            lengths = {first: params["height"], **inner, time: params["steps"]}
        share_out(attempt, self._tiled(attempt, lengths, params["shape"]))  # The proof is quickest before any split.
        for iname in self.lanes:
            strip = self._side_by_side(attempt, iname, _ITEMS if self.is_gpu else self.width)
            if strip and params["unroll"] > 1:
                attempt.tried("", Schedule.tag, **{strip: f"unr_hint.{params['unroll']}"})
        for iname in self.rows:
            attempt.cut(iname, params["rows"], (f"{iname}_rows", f"{iname}_row"), "ilp")


class Wavefront(_Tiles):
    """For sweeps whose points wait for their neighbours. Of the `height` rows of a tile, `rows` go on together."""

    label = "wavefront"

    def __init__(self, s: Schedule, nest: Nest, path: list[str], lag: int) -> None:
        """Each row keeps `lag` points behind the one before. With 0 the rows go one after another."""
        super().__init__(s, nest, path)
        self.lag = lag
        is_flat = len(path) < 4 or self.is_gpu  # With a further axis, the tiles along that one keep the cores busy.
        run = _power_near(nest.extents[path[-1]] / (2 * s.device.compute_units if is_flat else 0.5), 32, 256)
        run *= 2 if run == 256 and nest.extents[path[-1]] >= 1024 * s.device.compute_units and not self.is_gpu else 1
        usual = {"height": 32, "rows": 32 if self.is_gpu else 8, "run": run if lag else 32, "steps": 4}
        usual["lanes"] = self.is_gpu
        staggered: list[Params] = [{"rows": usual["rows"] // 2}, {"height": usual["rows"]}, {"lanes": True}]
        self.offer(
            usual,
            [*staggered * bool(lag), {"height": 64}, {"steps": 16 if len(path) > 2 else 4}],
            height=[8, 16, 32, 64, 128],
            run=[32, 64, 128, 256, 512, 1024],
            steps=[1, 2, 4, 16] * (len(path) > 2),
        )

    def build(self, attempt: Attempt, params: Params) -> None:
        *outer, row, column = self.path
        lengths = {row: params["height"], column: params["run"], **dict.fromkeys(outer, params["steps"])}
        tiles = self._tiled(attempt, lengths, "wavefront")
        band, line = attempt.name(f"{row}_band"), attempt.name(f"{row}_line")

        def staggered(s: Schedule) -> Schedule:
            s = _from_edge(s, row, params["height"]).split(row, params["rows"], names=f"{band},{line}")
            return s.skew(column, line, self.lag).interchange(line, column)

        is_staggered = self.lag and attempt.tried(f"stagger the rows of {row}", staggered)
        if not self.lag:
            as_sums(attempt, self.nest.loops)
        share_out(attempt, tiles)
        if is_staggered and params["lanes"]:
            self._side_by_side(attempt, line, 32 if self.is_gpu else self.width)
        elif is_staggered:
            attempt.tried("", Schedule.tag, **{line: "unr"})
        for iname in sorted(summed_loops(attempt.s._flat).intersection(self.nest.loops)) if not self.lag else ():
            self._side_by_side(attempt, iname, 32 if self.is_gpu else self.width)


def _from_edge(s: Schedule, iname: str, length: int) -> Schedule:
    """Count a loop from the edge of its tile, which gives it constant bounds."""
    region = s._domains.region(s._domains.coupled([iname]).intersection(s._order[: s._order.index(iname) + 1]))
    for side in sides(region, iname)[0]:
        if side.slack and side.slack.weight(iname) == 1 and region.interval(side.slack) == (0, length - 1):
            return s.shift(iname, str(side.slack.without(iname).expr))
    return s
