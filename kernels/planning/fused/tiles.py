"""A chain that runs tile by tile, with a layout for each nest inside a tile."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Collection, Iterator, Mapping, Sequence, Set
from dataclasses import replace
from typing import Any, NamedTuple

import pymbolic.primitives as p

from loopwright.common.errors import IllegalStep
from loopwright.ir.linear import names_in
from loopwright.ir.loops import Kind, kind_of
from loopwright.ir.statements import Instruction, array_name, subexpressions, uses_of, value_of
from loopwright.kernels.planning.blocks import blocks_of, is_far, near_bytes
from loopwright.kernels.planning.derived import cpu, estimate
from loopwright.kernels.planning.derived.attempt import Attempt
from loopwright.kernels.planning.derived.choices import schemes
from loopwright.kernels.planning.derived.scheme import Scheme
from loopwright.kernels.planning.derived.structure import Nest, Structure
from loopwright.kernels.planning.derived.work import FAR, Use, bodies_of
from loopwright.kernels.planning.fused.chains import ids_of
from loopwright.kernels.planning.fused.shapes import Shape, Shapes
from loopwright.transforms.legality.timeline import Timeline
from loopwright.transforms.recipe import Params
from loopwright.transforms.schedule import Schedule
from loopwright.transforms.steps.caches import LINE_BYTES
from loopwright.transforms.steps.storage import can_share, memories

_MOST_SHAPES = 12
_MOST_PACKED = 1 << 14
_ITEMS = 256
_RANKS = 4
_AHEAD = 2048
_LONG = 16

_TRIFLE = 0.002
"""A stage with less than this share of the heaviest one's work, as for a boundary, is left as it is."""


class _Fused(NamedTuple):
    s: Schedule
    tiles: list[str]
    """The loops over the tiles."""
    around: tuple[str, ...]
    """All loops around the stages."""
    inner: frozenset[str]
    """The stages' loops whose lengths are the tile's."""


class _Tiles(Scheme):
    """The parameters `tile_LOOP` are the lengths of a tile. Tiles of no constant shape take turns in `copies`."""

    def __init__(self, nest: Nest, shapes: Shapes, ranked: Sequence[Shape], copies: int) -> None:
        s, best = shapes.s, ranked[0]
        super().__init__(nest, s.device, best.cost * nest.work)
        self.statements, self.loops, self.kept = ids_of(list(shapes.nests)), list(best.lengths), best.kept
        self.label = (
            f"{'rings' if best.kept else 'turned' if shapes.is_turned else 'tiles'}_{best.kept or self.loops[0]}"
        )
        whole = {each.iname for each in shapes.directions} - best.lengths.keys()
        is_open = shapes.open or s._domains.region(whole).names - whole
        self.fixed, self.copies, self.is_turned = shapes.fixed, copies if is_open else 0, shapes.is_turned
        # A length of 1 leaves a loop out, and the stages' layouts are made for one set of loops.
        alike = [shape.lengths for shape in ranked if _cuts(shape) == _cuts(best)][:_MOST_SHAPES]
        self.shapes = [{f"tile_{iname}": length for iname, length in lengths.items()} for lengths in alike]
        self.limited = tuple(self.shapes[0])
        fused = self._fused(s, self.shapes[0])
        nests = _Inside(fused.s, fused.around, s._flat.id_to_insn.keys() if self.fixed else ()).nests
        self._plan(fused, [each for each in nests if each.work >= _TRIFLE * max(other.work for other in nests)])

    def allows(self, **params: Any) -> bool:
        return {name: params[name] for name in self.limited} in self.shapes

    def _lengths(self) -> dict[str, set[int]]:
        return {name: {shape[name] for shape in self.shapes} for name in self.limited}

    def _fused(self, s: Schedule, params: Params) -> _Fused:
        before, tile = s._knl, {iname: params[f"tile_{iname}"] for iname in self.loops}
        options: dict[str, Any] = {"copies": self.copies} if self.copies else {}
        s = s.fuse_nests(self.statements, tile, **options)
        tiles = self._shared(s)[: len(tile)]
        if self.kept:
            (inner,) = (i for i in s._knl.all_inames() - before.all_inames() if i.startswith(f"{self.kept}_inner"))
            s = s.fuse_nests(self.statements, {inner: 1}, keep_halo=True)
        around = (*self.nest.host, *self._shared(s)[: len(tile) + bool(self.kept)])
        cut = s._knl.all_inames() - before.all_inames() - set(around)
        line = Timeline(s._flat, s._domains, s._order)
        new = [name for name in line.touches if name not in before.temporary_variables and can_share(line, name)]
        if not self.kept and len(memories(line, new)) < len(new):
            s = s.reuse_storage(",".join(new))
        if self.fixed:
            s, cut = s.specialize(self.statements, **self.fixed), frozenset(f"{iname}_fixed" for iname in cut)
        for name in (
            sorted(s._knl.temporary_variables.keys() - before.temporary_variables.keys()) if self.is_turned else ()
        ):
            index = uses_of(s._flat, name)[0][1].index
            if (order := sorted(range(len(index)), key=lambda at: bool(names_in(index[at]) & cut))) != sorted(order):
                s = s.layout(name, tuple(order))
        return _Fused(s, tiles, around, cut)

    def _shared(self, s: Schedule) -> list[str]:
        around = frozenset.intersection(*(s._flat.id_to_insn[id_].within_inames for id_ in self.statements.split(",")))
        return [iname for iname in s._order if iname in around and iname not in self.nest.host]

    def build(self, attempt: Attempt, params: Params) -> None:
        tiles: list[str] = []

        def fuse(s: Schedule) -> Schedule:
            s, tiles[:], *_ = self._fused(s, params)
            return s

        if attempt.tried(f"fuse the nests of {self.nest.name}", fuse):
            self._lay_out(attempt, tiles, params)
            if not self.copies:
                self._share_out(attempt, tiles, params)
            elif self.copies > 1:
                rounds, copy = attempt.cut(tiles[0], self.copies, (f"{tiles[0]}_round", f"{tiles[0]}_copy"))
                attempt.grouped(copy or rounds, 0)

    def _plan(self, fused: _Fused, stages: Sequence[Nest]) -> None:
        raise NotImplementedError

    def _lay_out(self, attempt: Attempt, tiles: Sequence[str], params: Params) -> None:
        raise NotImplementedError

    def _share_out(self, attempt: Attempt, tiles: Sequence[str], params: Params) -> None:
        raise NotImplementedError


def _cuts(shape: Shape) -> dict[str, bool]:
    return {iname: length > 1 for iname, length in shape.lengths.items()}


class _Inside(Structure):
    """The nests inside the loops `host`, but for the statements `skipped`."""

    def __init__(self, s: Schedule, host: tuple[str, ...], skipped: Collection[str]) -> None:
        self._host, self._skipped = host, skipped
        super().__init__(s)

    def _nests(self, insns: Sequence[Instruction], host: tuple[str, ...]) -> list[Nest]:
        if host:
            return super()._nests(insns, host)
        own = [insn for insn in insns if insn.within_inames >= set(self._host) and insn.id not in self._skipped]
        return super()._nests(own, self._host)


class OnCores(_Tiles):
    """Each stage has the vectors and the register tile that it would have alone. `rank` takes their next best."""

    def __init__(self, nest: Nest, shapes: Shapes, ranked: Sequence[Shape]) -> None:
        knl, cores = shapes.s._flat, shapes.device.compute_units
        uses = [use for body in nest.bodies for use in body.uses if use.array not in shapes.tiling.gone]
        self.far = {use.array for use in uses if nest.footprint(use) > near_bytes(shapes.device)}
        large = {use.array for use in uses if use.is_write and is_far(shapes.device, nest.footprint(use))}
        self.outputs = sorted(large & knl.arg_dict.keys() - knl.get_read_variables())
        super().__init__(nest, shapes, ranked, cpu.worthwhile_groups(nest, cores, 4))
        usual = self.shapes[0] | {"rank": 0, "ahead": _AHEAD * bool(self.far), "bypass": False}
        others: list[Params] = [{"rank": 1}, *self.shapes[1:2], *[{"bypass": True}] * bool(self.outputs), {"ahead": 0}]
        self.offer(usual, others, rank=range(_RANKS), ahead=[512, 4 * _AHEAD] * bool(self.far), **self._lengths())
        self.groups = cpu.worthwhile_groups(nest, cores, 16)

    def _plan(self, fused: _Fused, stages: Sequence[Nest]) -> None:
        self.layouts = [_ranked(found) for stage in stages if (found := self._schemes(fused, stage))]

    def _schemes(self, fused: _Fused, stage: Nest) -> list[Scheme]:
        """Those of a nest that has its groups already, and in which the loop over a tile's elements is the longest."""
        inner = tuple(fused.inner.intersection(stage.band))
        stage = replace(stage, tagged=frozenset({Kind.GROUP}), constant=stage.constant - fused.inner)
        if self.is_turned and inner:
            return [cpu.Streamed(fused.s, stage, inner, stage.work)]
        if len(inner) == 1 and stage.extents[inner[0]] > 4 and stage.constant:
            longest = max(stage.extents[inner[0]], *(stage.extents[iname] + 1 for iname in stage.constant))
            stage = replace(stage, extents={**stage.extents, inner[0]: longest + -longest % 12})
        return schemes(fused.s, stage)

    def _lay_out(self, attempt: Attempt, tiles: Sequence[str], params: Params) -> None:
        for layout, wish in (ways[params["rank"]] for ways in self.layouts):
            layout.build(attempt, wish | dict.fromkeys({"ahead"} & wish.keys(), 0))
            _pack_matrices(attempt, layout.nest)
        far = set(self.far)
        if params["bypass"] and attempt.tried("", lambda s: s.bypass_cache(",".join(self.outputs))):
            far -= set(self.outputs)
        # Only some stages use memory, which would stand idle during the others.
        stages = [ways[0][0].nest for ways in self.layouts if params["ahead"]]
        for stage in stages:
            far -= _along_rows(attempt, stage, far, params["ahead"])
        if stages and len(tiles) == 1 and not self.kept:
            jump = self.copies or 1
            for stage in (stage for stage in stages if stage.summed):
                far -= _in_next_tile(attempt, stage, far, tiles[0], jump)
            for array in sorted(far):
                attempt.look_ahead([array], tiles[0], jump)

    def _share_out(self, attempt: Attempt, tiles: Sequence[str], params: Params) -> None:
        axes = cpu.spread(attempt, tiles, {iname: iname for iname in tiles}, self.groups)
        if not axes and self.groups > 1:  # A ring that is gathered from is known to start afresh only in unsplit loops.
            attempt.grouped(max(tiles, key=attempt.extent), 0)


def _streams(s: Schedule, stage: Nest, arrays: Set[str]) -> Iterator[tuple[Use, list[str]]]:
    """A stage's regular accesses to `arrays`, each with the stage's sequential loops that move it."""
    own = [iname for iname in s._order if iname not in stage.host and kind_of(s._knl, iname).is_ordered]
    for body in bodies_of(s, filter(None, map(s._flat.id_to_insn.get, stage.statements))):
        for use in (use for use in body.uses if use.array in arrays and all(n % FAR for n in use.strides.values())):
            yield use, [iname for iname in own if iname in use.strides]


def _along_rows(attempt: Attempt, stage: Nest, arrays: Set[str], ahead: int) -> set[str]:
    """Look `ahead` bytes along the long rows that a stage streams through. Returns their arrays."""
    hints = {}
    for use, loops in _streams(attempt.s, stage, arrays):
        long = [iname for iname in loops if attempt.extent(iname) >= _LONG]
        if long and (step := use.strides[long[-1]] * use.itemsize) <= 4 * LINE_BYTES:
            hints[use.array] = long[-1], blocks_of(ahead, step)
    return _hinted(attempt, hints)


def _in_next_tile(attempt: Attempt, stage: Nest, arrays: Set[str], tile: str, jump: int) -> set[str]:
    """Have a stage fetch its own part of the tile that lies `jump` further on. Returns the arrays."""
    hints = {}
    for use, loops in _streams(attempt.s, stage, arrays):
        stride = use.strides.get(tile, 0)
        if stride and (along := next((iname for iname in loops if stride % use.strides[iname] == 0), None)):
            hints[use.array] = along, jump * stride // use.strides[along]
    return _hinted(attempt, hints)


def _hinted(attempt: Attempt, hints: Mapping[str, tuple[str, int]]) -> set[str]:
    for hint in dict.fromkeys(hints.values()):
        attempt.look_ahead([array for array in hints if hints[array] == hint], *hint)
    return set(hints)


def _pack_matrices(attempt: Attempt, stage: Nest) -> None:
    """Copy the small arrays that all tiles share, and that vectors would gather from, once for each group."""
    s, knl = attempt.s, attempt.s._flat
    parts = subexpressions(tuple(value_of(knl.id_to_insn[id_]) for id_ in stage.statements if id_ in knl.id_to_insn))
    for element in dict.fromkeys(part for part in parts if isinstance(part, p.Subscript)):
        name, loops = array_name(element), [iname for iname in s._order if iname in names_in(element.index)]
        lanes = {iname for iname in loops if kind_of(knl, iname) is Kind.LANES}
        is_shared = names_in(element) == {name, *loops} and name not in knl.get_written_variables()
        is_small = math.prod(s._domains.length(iname) or math.inf for iname in loops) <= _MOST_PACKED
        if is_shared and is_small and {*loops}.isdisjoint(stage.host) and lanes - names_in(element.index_tuple[-1]):
            attempt.tried("", Schedule.precompute, str(element), ",".join(loops), name=attempt.name(f"{name}_panel"))


def _ranked(layouts: Sequence[Scheme]) -> list[tuple[Scheme, dict[str, Any]]]:
    """Ways to run a stage, the most promising first."""
    first = layouts[0]
    if "rows" in first.axes and not any(estimate.is_shared_along(first.nest, iname) for iname in first.nest.band):
        # The rows of a tile lie in the cache, so a taller register tile saves little, and it takes long to build.
        return [(first, first.wishes[0] | {"rows": rows, "vectors": n}) for rows, n in ((1, 1), (1, 2), (2, 1), (1, 4))]
    ways = [(first, wish) for wish in first.wishes[: _RANKS - 1]] + [(each, each.wishes[0]) for each in layouts[1:2]]
    return ways + ways[:1] * (_RANKS - len(ways))


class OnItems(_Tiles):
    """A work-group for each tile, whose items share each stage and hand it on in local memory."""

    def __init__(self, nest: Nest, shapes: Shapes, ranked: Sequence[Shape]) -> None:
        device = shapes.device
        super().__init__(nest, shapes, ranked, 8 * device.compute_units)
        most = min(_ITEMS, device.max_group_size)
        self.offer(self.shapes[0] | {"items": most}, [*self.shapes[1:3], {"items": most // 2}], **self._lengths())

    def _plan(self, fused: _Fused, stages: Sequence[Nest]) -> None:
        self.axes_of = [self._side_by_side(stage) for stage in stages]

    def _side_by_side(self, stage: Nest) -> list[list[str]]:
        """The loops for each axis of a group: first those that neighbouring items should take."""
        choices = estimate.lane_choices(stage, max(self.device.warp_size, 32), can_pack=False)
        lanes = next((list(lanes) for _, lanes in choices if lanes), [])
        others = [
            iname for iname in reversed(estimate.by_traffic(stage, stage.band, self.device)) if iname not in lanes
        ]
        has_scalars = stage.summed.intersection(lanes) and len(stage.statements) > 1
        return [lanes, *([iname] for iname in others[: 0 if has_scalars else 2])]

    def _lay_out(self, attempt: Attempt, tiles: Sequence[str], params: Params) -> None:
        left = params["items"]
        for axis in range(3):
            loops = [iname for axes in self.axes_of for iname in (axes[axis] if axis < len(axes) else ())]
            lengths = sorted(map(attempt.extent, loops)) or [1]
            is_last = all(len(axes) <= axis + 1 for axes in self.axes_of)
            most = min(
                left if is_last or axis else max(self.device.warp_size, 32), left, self.device.max_group_shape[axis]
            )
            items = blocks_of(lengths[-1], blocks_of(lengths[-1], most)) if axis or lengths[-1] < most else most
            for iname in loops:
                attempt.cut(iname, items, (f"{iname}_pass", f"{iname}_item"), f"l.{axis}")
            left //= items

    def _share_out(self, attempt: Attempt, tiles: Sequence[str], params: Params) -> None:
        axis = 0
        for iname in sorted(tiles, key=attempt.extent, reverse=True)[:3]:
            axis += attempt.grouped(iname, axis)


def tiled(nest: Nest, shapes: Shapes) -> list[Scheme]:
    """The ways to run a chain, which `nest` describes as a whole, the most promising first."""
    kind = OnCores if shapes.device.kind == "cpu" else OnItems
    found: list[Scheme] = []
    for ranked in shapes.kinds:
        with contextlib.suppress(IllegalStep):
            found.append(kind(nest, shapes, ranked))
    return found
