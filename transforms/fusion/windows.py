"""Which iterations of each stage one tile needs, and so which elements of each temporary.

    t[i] = f(x[i])                      tile b of 8:    t for 8b - 1 <= i <= 8b + 8
    y[i] = t[i-1] + t[i+1]                              y for 8b     <= i <= 8b + 7

This works on the linear forms of subscripts, from the last stage back to the first.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction

from loopwright.common.errors import IllegalStep
from loopwright.ir.linear import Interval, Linear, is_integer
from loopwright.ir.statements import Access
from loopwright.ir.variables import shape_of
from loopwright.transforms.fusion.stages import Level, Stage


@dataclass(frozen=True)
class Window:
    """Tile `b` holds the positions from ``step*b + low`` to ``step*b + high``."""

    step: int
    low: int
    high: int

    @property
    def length(self) -> int:
        return self.high - self.low + 1

    def __or__(self, other: Window) -> Window:
        return Window(self.step, min(self.low, other.low), max(self.high, other.high))

    def start(self, tile: str) -> Linear:
        return Linear.of(tile) * self.step + self.low


@dataclass(frozen=True)
class _Reach:
    """An access to the elements ``stride*position + offset`` along an axis, for each offset in an interval."""

    array: str
    is_write: bool
    stride: int
    offsets: Interval

    def of(self, window: Window) -> Window:
        low, high = self.stride * window.low + self.offsets[0], self.stride * window.high + self.offsets[1]
        return Window(self.stride * window.step, low, high)


class Chain:
    """Some stages of one level."""

    def __init__(self, level: Level, stages: Sequence[Stage]) -> None:
        self.level, self.stages = level, tuple(stages)
        written = frozenset().union(*(stage.written - level.own(stage).keys() for stage in stages))
        self.local = {name for name in written if level.users(name) and set(level.users(name)) <= set(stages)}
        """The temporaries that only these stages use, but for each stage's own."""
        self.links = self.local | {name for name in written if sum(name in stage.used for stage in stages) > 1}


class Direction:
    """How the stages of a chain line up with the loop `iname` of one of them."""

    def __init__(self, chain: Chain, iname: str) -> None:
        self.chain, self.iname, self._domains = chain, iname, chain.level.line.domains
        self.loops: dict[Stage, str] = {}
        self.positions: dict[Stage, Linear] = {}
        """Each stage's loop, or the one position that it writes, as a stage for the boundary does."""
        self.axes: dict[str, tuple[int, Linear]] = {}
        """For each array that lines up: the axis, and the part of its subscripts that the chain does not move."""
        self._scales: dict[Stage | str, Fraction] = {}
        first = next(stage for stage in chain.stages if iname in stage.loops)
        self._place(first, iname, Fraction(1))
        while waiting := [stage for stage in chain.stages if stage not in self.positions]:
            if not any(map(self._follows_loop, waiting)) and not any(map(self._follows_write, waiting)):
                if len(waiting[0].loops) != len(first.loops):
                    raise IllegalStep(f"statement {waiting[0].insns[0].id} has no loop that lines up with {iname}")
                self._place(waiting[0], waiting[0].loops[first.loops.index(iname)], Fraction(1))
        reaches = {stage: dict(self._reaches(stage)) for stage in chain.stages}
        crooked = {access.name for each in reaches.values() for access, reach in each.items() if reach is None}
        self.axes = {name: axis for name, axis in self.axes.items() if name not in crooked}
        self.reaches = {s: [r for r in each.values() if r and r.array in self.axes] for s, each in reaches.items()}

    def _place(self, stage: Stage, iname: str, scale: Fraction) -> None:
        self.loops[stage], self.positions[stage], self._scales[stage] = iname, Linear.of(iname), scale
        for access in sorted(stage.accesses, key=lambda access: not access.is_write):
            for axis, form in enumerate(map(Linear.of, access.index) if access.name in self.chain.links else ()):
                if form.weight(iname) > 0 and access.name not in self.axes:
                    steady = Linear(tuple(term for term in form.terms if self._is_steady(Linear((term,)))))
                    self.axes[access.name], self._scales[access.name] = (axis, steady), scale * form.weight(iname)

    def _is_steady(self, form: Linear) -> bool:
        return form.is_affine and form.names <= self.chain.level.line.sizes.union(self.chain.level.outer)

    def _along(self, stage: Stage) -> Iterator[tuple[Access, Linear]]:
        for access in stage.accesses:
            if access.name in self.axes:
                axis, steady = self.axes[access.name]
                is_known = access.is_exact and axis < len(access.index)
                yield access, Linear.of(access.index[axis] if is_known else "<anywhere>") - steady

    def _follows_loop(self, stage: Stage) -> bool:
        for access, form in self._along(stage):
            if moving := [iname for iname in stage.loops if form.weight(iname) > 0]:
                iname = max(moving, key=lambda iname: self._domains.length(iname) or math.inf)
                self._place(stage, iname, self._scales[access.name] / form.weight(iname))
                return True
        return False

    def _follows_write(self, stage: Stage) -> bool:
        for access, form in self._along(stage):
            if access.is_write and self._is_steady(form):
                self.positions[stage], self._scales[stage] = form, self._scales[access.name]
                return True
        return False

    def _reaches(self, stage: Stage) -> Iterator[tuple[Access, _Reach | None]]:
        """None for an access that strays without bound, or that ties the stage's own iterations together."""
        iname, along = self.loops.get(stage), list(self._along(stage))
        for access, form in along:
            stride = self._scales[access.name] / self._scales[stage]
            rest = form - self.positions[stage] * int(stride)
            offsets = None if iname in rest.names else rest.interval(self._domains.interval)
            if stride.denominator > 1 or offsets is None:
                yield access, None
            elif access.is_write:
                is_alone = iname is None or all(f == form for a, f in along if a.name == access.name)
                is_plain = is_alone and stride == 1 and offsets[0] == offsets[1]
                yield access, _Reach(access.name, True, 1, offsets) if is_plain else None
            else:
                yield access, _Reach(access.name, False, int(stride), offsets)

    @property
    def unit(self) -> int:
        """The shortest tile. It is 2 along the fine loop of a chain that goes on to a coarse grid."""
        return math.lcm(*(scale.denominator for scale in self._scales.values()))

    def step(self, stage: Stage, length: int) -> int:
        if length % self.unit:
            raise IllegalStep(f"the length of a tile along {self.iname} must be a multiple of {self.unit}")
        return int(self._scales[stage] * length)


class Tiling:
    """What becomes of a chain's temporaries in tiles along some directions.

    Those whose tiles would have no constant shape stay as they are, unless `any_shape`.
    """

    def __init__(self, chain: Chain, directions: Sequence[Direction], *, any_shape: bool = False) -> None:
        self.chain, self.directions, self._any_shape = chain, directions, any_shape
        for stage in chain.stages:
            loops = [each.loops[stage] for each in directions if stage in each.loops]
            if twice := [iname for iname in loops if loops.count(iname) > 1]:
                raise IllegalStep(f"loop {twice[0]} lines up with two of the loops named")
        lined_up = (name for name in chain.local if directions and all(name in each.axes for each in directions))
        axes = {name: {each.axes[name][0] for each in directions} for name in lined_up}
        self.contracted = {name for name, cut in axes.items() if len(cut) == len(directions) and self._fits(name, cut)}
        self.own = {stage: dict(self._own(stage)) for stage in chain.stages}
        """For each stage, its own temporaries that a tile can have to itself, with the axes that they do without."""
        self.gone = self.contracted.union(*self.own.values())
        self.once = {s for s in chain.stages if s.written - self.contracted - self.own[s].keys()}
        """The stages whose results outlive a tile, so that no iteration may be left out or repeated."""

    def _fits(self, name: str, cut: Collection[int]) -> bool:
        shape = shape_of(self.chain.level.line.knl, name) or ()
        return self._any_shape or all(axis in cut or is_integer(length) for axis, length in enumerate(shape))

    def _own(self, stage: Stage) -> Iterator[tuple[str, set[int]]]:
        line, loops = self.chain.level.line, {each.loops[stage] for each in self.directions if stage in each.loops}
        for name, fresh in self.chain.level.own(stage).items():
            columns = zip(*(access.index for access in stage.accesses if access.name == name), strict=True)
            steady = fresh | line.sizes
            cut = {at for at, c in enumerate(columns) if len(set(c)) == 1 and Linear.of(c[0]).names <= steady}
            if loops <= fresh and self._fits(name, cut):
                yield name, cut

    def windows(
        self, direction: Direction, length: int, *, keep_halo: bool = False
    ) -> tuple[dict[Stage, Window], dict[str, Window]]:
        """The iterations of each stage, and the elements of each array that lines up."""
        stages: dict[Stage, Window] = {}
        arrays: dict[str, Window] = {}
        overwritten: dict[str, int] = {}
        origin = self._origin(direction) if length > 1 else 0
        for stage in reversed(self.chain.stages):
            step, reaches = direction.step(stage, length), direction.reaches[stage]
            wanted = [(r.array, arrays[r.array], r.offsets[0]) for r in reaches if r.is_write and r.array in arrays]
            needs = [(name, Window(step, used.low - offset, used.high - offset)) for name, used, offset in wanted]
            high = max((need.high for _, need in needs), default=origin * step // length + step - 1)
            is_whole = keep_halo or stage in self.once or not needs
            window = Window(step, high - step + 1 if is_whole else min(need.low for _, need in needs), high)
            for name, need in needs:
                if name in self.contracted and need.low < window.low and not keep_halo:
                    kept = min(stage.written - self.contracted - self.own[stage].keys())
                    raise IllegalStep(f"the halo of {name} cannot be computed twice, since its nest also writes {kept}")
            stages[stage] = window
            for reach in reaches:
                touched = reach.of(window)
                if (
                    keep_halo
                    and reach.array in self.contracted
                    and touched.low < overwritten.get(reach.array, -math.inf)
                ):
                    raise IllegalStep(f"a later nest overwrites {reach.array} while its halo is still needed")
                arrays[reach.array] = arrays.get(reach.array, touched) | touched
            for reach in (reach for reach in reaches if reach.is_write):
                overwritten[reach.array] = max(low := reach.of(window).low, overwritten.get(reach.array, low))
        return stages, arrays

    def _origin(self, direction: Direction) -> int:
        """Where the first tile starts: with the results, so that it needs no test for its lower edge."""
        domains = self.chain.level.line.domains
        loops = (direction.loops[stage] for stage in self.once if stage in direction.loops)
        return min((domains.region([iname]).bounds(iname)[0] or 0 for iname in loops), default=0)
