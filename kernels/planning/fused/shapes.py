"""The shapes of a chain's tiles, ranked by what their halos, their edges and their size cost."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

from loopwright.ir.linear import names_in
from loopwright.ir.variables import shape_of
from loopwright.kernels.planning.blocks import blocks_of, near_bytes
from loopwright.kernels.planning.derived import cpu, estimate
from loopwright.kernels.planning.derived.work import FAR, itemsize_of, value_at
from loopwright.kernels.planning.fused.chains import Candidates
from loopwright.transforms.fusion.stages import Stage
from loopwright.transforms.fusion.windows import Direction, Tiling, Window
from loopwright.transforms.steps.caches import LINE_BYTES

_SHORT = 64
"""A size up to this is worth a copy of the code in which it is constant."""

_NEAREST_BYTES = 24 << 10
"""What a CPU's first-level cache can spare."""

_WHOLE_ROWS = (1, 2, 4, 12, 24, 60, 120, 240)
"""Lengths that register tiles of most heights divide."""

_Windows = tuple[Mapping[Stage, Window], Mapping[str, Window]]


@dataclass(frozen=True)
class Shape:
    lengths: Mapping[str, int]
    """For the loops that are cut, outermost first."""
    kept: str | None
    """The loop along which halos are kept."""
    cost: float
    """The time, over that of the chain's arithmetic alone."""


class Shapes:
    """With `is_turned` the vectors run across the outermost loop, and a tile is one or two of them."""

    def __init__(self, candidates: Candidates, tiling: Tiling, is_turned: bool = False) -> None:
        self.is_turned = is_turned
        self.s, self.tiling, self.device = candidates.s, tiling, candidates.s.device
        self.nests = {stage: candidates.nests[stage] for stage in tiling.chain.stages}
        self.work = sum(nest.work for nest in self.nests.values())
        named = {each.iname: each for each in tiling.directions}
        self.main = next(nest for nest in self.nests.values() if named.keys() <= set(nest.common))
        self.order = estimate.by_traffic(self.main, self.main.common, self.device)
        self.directions = [named[iname] for iname in self.order if iname in named]
        self.has_products = any(estimate.is_shared_along(n, i) for n in self.nests.values() for i in n.band)
        self.shapes = {name: shape_of(self.s._flat, name) or () for name in tiling.contracted}
        self.own = [
            (name, [length for at, length in enumerate(shape_of(self.s._flat, name) or ()) if at not in cut])
            for each in tiling.own.values()
            for name, cut in each.items()
        ]
        whole = [n for name, shape in self.shapes.items() for at, n in enumerate(shape) if at not in self._cut(name)]
        self.open = names_in(tuple(whole + [length for _, shape in self.own for length in shape]))
        """The sizes that the shape of some tile depends on."""
        summed = self.s._domains.region(frozenset().union(*(nest.summed for nest in self.nests.values()))).names
        self.fixed = {size: n for size, n in sorted(self.s.sizes.items()) if size in self.open | summed and n <= _SHORT}
        self._windows: dict[tuple[Direction, int], _Windows] = {}

    def turning_gain(self) -> float:
        """How many times faster short products would be across elements, which have to be transposed for that."""
        first, width = self.directions[0], cpu.width_for(self.s, self.main)
        inner = [iname for iname in self.order if iname != first.iname]
        sizes = self.s._domains.region(inner).names - set(inner)
        is_short = inner and self.main.count(inner) <= _SHORT**2 and self.open | sizes <= self.fixed.keys()
        if self.device.kind != "cpu" or first.iname != self.order[0] or first.unit > 1 or not is_short:
            return 0.0
        if any(n >= FAR for nest in self.nests.values() for use in nest.hot.uses for n in use.strides.values()):
            return 0.0
        along = across = 0.0
        masked = 2 if self.device.vector_bytes >= 64 else 14
        for stage, nest in self.nests.items():
            length = nest.extents[estimate.by_traffic(nest, nest.common, self.device)[-1]] if nest.common else 1
            filled = length / (blocks_of(length, width) * width)
            along += nest.work / 4 / width / filled + nest.count(nest.common) / length * masked * (filled < 1)
            across += nest.work / 4 / width
            moved = {
                use.array: use for body in nest.bodies for use in body.uses if first.loops.get(stage) in use.strides
            }
            across += sum(
                0.7 * nest.footprint(use) / use.itemsize for name, use in moved.items() if name not in self.shapes
            )
        return along / across if self.has_products else 0.0

    def _cut(self, name: str) -> set[int]:
        return {each.axes[name][0] for each in self.directions}

    @cached_property
    def kinds(self) -> list[list[Shape]]:
        """The shapes that fit, the cheapest first, apart for tiles that compute their halos and that keep them."""
        return sorted(filter(None, map(self._ranked, (False, True))), key=lambda shapes: shapes[0].cost)

    @property
    def cost(self) -> float:
        return self.kinds[0][0].cost if self.kinds else math.inf

    def _ranked(self, keep_halo: bool) -> list[Shape]:
        kept = self._kept() if keep_halo else None
        is_gpu = self.device.kind != "cpu"
        if (keep_halo and (kept is None or self.open or is_gpu)) or (is_gpu and not self.open <= self.fixed.keys()):
            return []
        found = []
        for lengths in itertools.product(*map(self._lengths, self.directions)):
            cut = {each: length for each, length in zip(self.directions, lengths, strict=True) if length}
            if cut and (kept is None or cut.get(kept, 1) > 1) and (cost := self._cost(cut, kept)) < math.inf:
                found.append(Shape({each.iname: n for each, n in cut.items()}, kept.iname if kept else None, cost))
        return sorted(found, key=lambda shape: shape.cost)

    def _kept(self) -> Direction | None:
        """The outermost loop with a halo, unless the vectors run along it."""
        outer = (each for each in self.directions if each.iname != self.order[-1] and each.unit == 1)
        return next((each for each in outer if any(w.length > w.step for w in self._of(each, 1)[1].values())), None)

    def _of(self, direction: Direction, length: int) -> _Windows:
        if (direction, length) not in self._windows:
            self._windows[direction, length] = self.tiling.windows(direction, length)
        return self._windows[direction, length]

    def _lengths(self, direction: Direction) -> list[int]:
        """Lengths that cut the loop into equal parts. 0 leaves it whole."""
        sizes = self.s._domains.region([direction.iname]).names - {direction.iname}
        if self.is_turned:
            width = cpu.width_for(self.s, self.main)
            return [width, 2 * width] if direction is self.directions[0] else [0]
        if sizes & self.fixed.keys():
            return [0]
        if len(self.nests) == 1:  # Its inner nests are the stages.
            return [1]
        extent, is_gpu = self.main.extents[direction.iname], self.device.kind != "cpu"
        unit, powers = direction.unit, range(13)
        if direction.iname == self.order[-1]:
            unit = math.lcm(unit, self.device.warp_size if is_gpu else LINE_BYTES // self.main.itemsize or 1)
        elif direction.iname == self.order[0] and self.has_products and not is_gpu:
            return [length * unit for length in _WHOLE_ROWS if length < 2 * extent]
        elif len(self.directions) > 3:
            powers = range(0, 8, 2)
        targets = [unit << power for power in powers if unit << power < 2 * extent or not power]
        evened = (blocks_of(blocks_of(extent, blocks_of(extent, n)), unit) * unit if n > 32 else n for n in targets)
        return [0] * (not sizes and extent <= _SHORT) + sorted(set(evened))

    def _sizes(self, cut: Mapping[Direction, int], kept: Direction | None) -> Iterator[int]:
        """The bytes in the tile of each temporary."""
        for name, shape in self.shapes.items():
            lengths = [value_at(self.s, length, 1) for length in shape]
            for each, length in cut.items():
                lengths[each.axes[name][0]] = self._of(each, 1 if each is kept else length)[1][name].length
            row = itemsize_of(self.s._flat.temporary_variables[name]) * lengths[-1]
            yield math.prod(lengths[:-1]) * (row + -row % LINE_BYTES * (row > LINE_BYTES))
        for name, own in self.own:
            yield itemsize_of(self.s._flat.temporary_variables[name]) * math.prod(value_at(self.s, n, 1) for n in own)

    def _cost(self, cut: Mapping[Direction, int], kept: Direction | None) -> float:
        device, main, nbytes = self.device, self.main, sum(self._sizes(cut, kept))
        is_gpu, room = device.kind != "cpu", near_bytes(device)
        if nbytes > (device.local_bytes * 0.9 if is_gpu else 2 * room):
            return math.inf
        counts = {each.iname: blocks_of(main.extents[each.iname], length) for each, length in cut.items()}
        tiles, work, shared = math.prod(counts.values()), 0.0, 0
        for stage, nest in self.nests.items():
            windows = [(self._of(each, n)[0][stage], counts[each.iname]) for each, n in cut.items()]
            work += nest.work * math.prod(1 + (w.length - w.step) / w.step * (count > 1) for w, count in windows)
            loops = {each.loops.get(stage) for each in cut if counts[each.iname] > 1}
            shared += sum(nest.footprint(u) for body in nest.bodies for u in body.uses if loops.isdisjoint(u.strides))
        setup = (2000 if is_gpu else 200) * len(self.nests) + 4 * shared / main.itemsize
        turns = tiles * (cut[kept] if kept else 1)
        cost = (work + setup * turns) / max(self.work, 1)

        lengths, run = {each.iname: length for each, length in cut.items()}, main.itemsize
        for iname in reversed(self.order):  # Memory is read in runs, and each starts slowly.
            run *= min(lengths.get(iname, main.extents[iname]), main.extents[iname])
            if counts.get(iname, 1) > 1:
                cost *= 1 + (64 if is_gpu else 1024) / run * (iname != self.order[0])
                break
        units = device.compute_units * (4 if is_gpu else 1)
        cost *= 1 + units / tiles * (0.5 if self.work > 1e6 else 0.01)
        if is_gpu:  # Several groups have to share a multiprocessor.
            return cost * (1 + max(nbytes / (device.local_bytes / 6) - 1, 0) / 4)
        return cost * (1 + 0.04 * math.log2(max((nbytes + shared) / _NEAREST_BYTES, 1)) + max(nbytes / room - 0.75, 0))
