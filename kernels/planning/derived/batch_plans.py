"""Ways to run a batch of particles or cells: across the lanes of vectors on CPUs, and across work-items on GPUs."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

from loopwright.backends.device import MAX_LANES
from loopwright.ir.loops import Kind, kind_of
from loopwright.ir.statements import accesses, all_loops, is_atomic
from loopwright.ir.variables import shape_of
from loopwright.kernels.planning.blocks import PAGE_BYTES, blocks_of, group_sizes, registers
from loopwright.kernels.planning.derived.attempt import Attempt
from loopwright.kernels.planning.derived.batches import Batch, batch_loops, batches, prepared
from loopwright.kernels.planning.derived.bodies import folded, has_stages, in_stages
from loopwright.kernels.planning.derived.choices import schemes
from loopwright.kernels.planning.derived.cpu import worthwhile_groups
from loopwright.kernels.planning.derived.scheme import Scheme
from loopwright.kernels.planning.derived.structure import Nest, Structure
from loopwright.kernels.planning.derived.work import elements_of, itemsize_of, value_at
from loopwright.transforms.recipe import Params
from loopwright.transforms.schedule import Schedule

_ATOMIC, _COPIED = 20, 4
"""Cycles for an atomic update, and for an element of a copy to be cleared and added up."""

_LONGEST_TURN, _FEWEST_TURNS = 4096, 8
_RAGGED_BLOCK = 256
_SURELY_UNROLLED = 4


class Plan(NamedTuple):
    name: str
    structure: Structure
    chosen: list[Scheme]


class _Batched(Scheme):
    def __init__(self, s: Schedule, batch: Batch, label: str) -> None:
        super().__init__(batch.nest, s.device, batch.nest.work)
        self.batch, self.label, nest = batch, label, batch.nest
        insns = [s._flat.id_to_insn[id_] for id_ in nest.statements]
        given = [iname for iname in all_loops(*insns) if kind_of(s._flat, iname) is Kind.GROUP]
        self.axis, self.given = len(given), math.prod(nest.extents[iname] for iname in given)
        """The first free axis, and the work-groups that the kernel came with."""
        updates = (insn for insn in insns if set(insn.assignee_var_names()).intersection(batch.scattered))
        self.unsafe = sorted({i.assignee_name for i in updates if not is_atomic(i, i.assignee_name)})
        long = [iname for iname in (batch.outer, batch.each, batch.totalled) if iname]
        outside = nest.hot.loops.intersection(nest.loops[: max(map(nest.loops.index, long)) + 1])
        self.short = [iname for iname in nest.loops if iname in nest.constant - outside]

    def _unrolled(self, most: int) -> list[str]:
        """The innermost short loops, as far as no statement gets more than `most` copies."""
        chosen: set[str] = set()
        for iname in self.short if most > 1 else ():
            around = [body.loops for body in self.nest.bodies if iname in body.loops]
            later = self.short[self.short.index(iname) :]
            if all(self.nest.count(loops.intersection(later)) <= most for loops in around):
                chosen.add(iname)
        return sorted(chosen)

    def _limits(self, *limits: int) -> list[int]:
        """Those that make a difference."""
        return [
            most for at, most in enumerate(limits) if not at or self._unrolled(most) != self._unrolled(limits[at - 1])
        ]

    def _unroll(self, attempt: Attempt, most: int) -> None:
        if loops := self._unrolled(most):
            attempt.tried("unroll the inner loops", Schedule.tag, **dict.fromkeys(loops, "unr"))

    def _make_atomic(self, attempt: Attempt) -> None:
        for array in self.unsafe:
            attempt.tried(f"update {array} atomically", Schedule.atomic, array)

    def _deal_out(self, attempt: Attempt, iname: str, groups: int) -> str:
        """Where ragged ranges may overlap, every group walks through them all, and takes the blocks that it owns."""
        before = attempt.s
        blocks, inner = attempt.cut(iname, _RAGGED_BLOCK, (f"{iname}_block", f"{iname}_step"))
        _, owner = attempt.cut(blocks, groups, (f"{iname}_round", f"{iname}_group"))
        if inner and attempt.grouped(owner, self.axis):
            return inner
        attempt.s = before
        return iname

    def _is_dealt(self, groups: int) -> bool:
        return groups > 1 and not self.axis and not self.batch.outer and self.batch.each is not None


class InLanes(_Batched):
    """A vector holds `width` iterations of the loop `lane`. Private arrays become arrays of vectors.

    An `unroll` of 1 leaves the short loops to the compiler, and 0 keeps it from unrolling them. With `stages`, a
    short loop with inner loops at both ends is cut into three.
    """

    def __init__(self, s: Schedule, batch: Batch, lane: str | None, label: str) -> None:
        super().__init__(s, batch, label)
        self.lane, nest, cores = lane, batch.nest, s.device.compute_units
        itemsize = max((use.itemsize for body in nest.bodies for use in body.uses), default=8)
        width = max(min(s.device.vector_width(f"i{min(itemsize, 8)}"), 16), 2) if lane else 1
        counts = [worthwhile_groups(replace(nest, tagged=frozenset()), cores, each) for each in (1, 4, 16)]
        most = nest.extents[batch.outer] if batch.outer else counts[-1] if self._is_dealt(2) else 1
        counts = [min(blocks_of(count, self.given), most) for count in counts]
        widths = [width, min(2 * width, 16)] if lane else [1]
        if lane in nest.computed:  # Each row ends with a partial vector.
            widths.append(max(width // 2, 2))
        elif lane == batch.each and 2 * _values_in(s, nest) <= registers(s.device) + 2:
            widths.reverse()  # Two registers a value share each number that they load, and hide a sum's latency.
        self.width, self.row = width, self._row() if lane and lane == batch.each else None
        self.short = [iname for iname in self.short if iname != self.row]
        self.staged = next((i for i in self.short if i in nest.hot.loops and has_stages(s, i)), None)
        limits = [1, *[0] * bool(self._rolled), *self._limits(1, 32, 256)[1:]]
        alone = nest.work / width
        groups = 1 if self.unsafe and alone + _cost_of_atomics(batch) > cores * alone else counts[-1]
        others: list[Params] = [{"width": other} for other in widths[1:]]
        others += [{"stages": False}, *({"unroll": most} for most in limits)]
        others += [{"groups": 1}, {"groups": counts[-1]}] * bool(self.unsafe)
        usual = {"width": widths[0], "unroll": 1, "stages": bool(self.staged), "groups": groups}
        self.offer(usual, others, groups=counts)

    def _row(self) -> str | None:
        """The short loop just outside the hottest statements' sums, whose iterations can share what those load."""
        nest = self.nest
        around = [iname for iname in self.short if iname in nest.hot.loops - nest.summed]
        is_summing = bool(sums := nest.hot.loops & nest.summed) and sums.issubset(self.short)
        return around[-1] if is_summing and around and around[-1] in nest.free else None

    def _rows(self, width: int) -> int:
        """The height of even tiles, whose totals leave four registers free."""
        length, most = self.nest.extents[self.row or ""], (registers(self.device) - 4) // blocks_of(width, self.width)
        return blocks_of(length, blocks_of(length, most))

    @property
    def _rolled(self) -> list[str]:
        return [iname for iname in self.short if self.nest.extents[iname] > _SURELY_UNROLLED]

    def _from_zero(self, attempt: Attempt, iname: str) -> str:
        name = attempt.name(f"{iname}_offset")
        return name if iname in self.nest.computed and attempt.tried("", Schedule.from_zero, iname) else iname

    def spreads(self, params: Params) -> bool:
        return bool(self.axis) or super().spreads(params)

    def build(self, attempt: Attempt, params: Params) -> None:
        batch, lane, groups = self.batch, self.lane, params["groups"]
        rest = {batch.outer: batch.outer}
        if self.staged and params["stages"]:
            attempt.tried("", in_stages, self.staged)
        is_dealt = self._is_dealt(groups)
        if is_dealt and batch.each:
            inner = self._deal_out(attempt, batch.each, groups)
            lane = inner if lane == batch.each else lane
        if lane:
            looped = self._from_zero(attempt, lane) if lane == self.lane else lane
            rest[lane], lanes = attempt.cut(
                looped, params["width"], (f"{self.lane}_vector", f"{self.lane}_lane"), "vec"
            )
            if lanes and (vectors := rest[lane]):
                attempt.tried("", Schedule.partial_totals, vectors, lanes)
        if self.row:
            attempt.cut(self.row, self._rows(params["width"]), (f"{self.row}_tile", f"{self.row}_row"), "ilp")
        if groups > 1 and batch.outer and (outer := rest[batch.outer]) and self.axis < 3:
            self._make_atomic(attempt)
            attempt.shared_out(outer, batch.outer, groups, self.axis)
        if params["unroll"]:
            self._unroll(attempt, params["unroll"])
        else:
            attempt.tried("", Schedule.tag, **dict.fromkeys(self._rolled, "unr_hint.1"))


def _values_in(s: Schedule, nest: Nest) -> int:
    """How many private values the hottest statements use."""
    knl = s._flat
    found = (access for id_ in nest.statements for access in accesses(knl.id_to_insn[id_]))
    private = knl.temporary_variables.keys() & knl.get_written_variables()
    return len({(a.name, a.index) for a in found if a.name in private and a.inames == nest.hot.loops})


class Cleared(Scheme):
    """Each core clears the copy that it will add to, which then lies in its own cache."""

    label = "cleared"

    def __init__(self, s: Schedule, nest: Nest) -> None:
        super().__init__(nest, s.device, nest.work)
        self.offer({}, [])

    def build(self, attempt: Attempt, params: Params) -> None:
        attempt.grouped(self.nest.loops[0], 0)


class OnItems(_Batched):
    """Each work-item runs one iteration of a loop, with its short loops unrolled so that arrays stay in registers."""

    def __init__(self, s: Schedule, batch: Batch, lane: str) -> None:
        super().__init__(s, batch, f"batches_{batch.name}")
        self.lane = lane
        sizes = group_sizes(s, [32, 64, 128, 256], batch.nest.extents[lane])
        limits = self._limits(1, 128, 1024)
        self.offer(
            {"items": min(sizes[-1], 128), "unroll": max(most for most in limits if most <= 128)},
            [{"unroll": limits[-1]}, {"items": sizes[0]}],
            items=sizes,
            unroll=limits,
        )

    def build(self, attempt: Attempt, params: Params) -> None:
        batch, lane, groups = self.batch, self.lane, 4 * self.device.compute_units
        self._make_atomic(attempt)
        # A ragged loop keeps its start: an element then always falls to one item, and needs no barrier between rows.
        looped = self._deal_out(attempt, lane, groups) if self._is_dealt(groups) else lane
        passes, _ = attempt.cut(looped, params["items"], (f"{lane}_pass", f"{lane}_item"), "l.0")
        loops = [batch.outer] * (batch.outer != lane) + [passes] * (lane not in self.nest.computed)
        axis = self.axis
        for iname in loops:
            axis += axis < 3 and attempt.grouped(iname, axis)
        self._unroll(attempt, params["unroll"])


def batch_plans(s: Schedule, bare: Schedule | None) -> list[Plan]:
    """The most promising first. `bare` is `s` without its tags, which serves unless they are groups and unrolling.

    Given groups stay, since they are the user's word that their iterations are independent.
    """
    kinds = {kind_of(s._knl, iname) for iname in s._knl.all_inames()}
    form = s if kinds <= {Kind.PLAIN, Kind.UNROLLED, Kind.GROUP} else bare
    if form is None or not (loops := batch_loops(form._started())):
        return []
    form = prepared(form, loops)
    plans = _plans_of(form, loops, "")
    if plans and (shorter := folded(form, loops)) is not form:
        plans[1:1] = _plans_of(shorter, loops, "_folded")[:1]  # It may lose digits, and the first may run unchecked.
    return plans


def _plans_of(s: Schedule, loops: set[str], suffix: str) -> list[Plan]:
    structure = Structure(s, loops)
    found = list(batches(structure, loops))
    if 2 * sum(batch.nest.work for batch in found) <= sum(nest.work for nest in structure.nests):
        return []
    plans = _plans(structure, found, suffix)
    if s.device.kind == "cpu" and (copied := _with_copies(structure, found, loops)):
        is_cheaper = sum(_cost_of_copies(structure.s, b) - _cost_of_atomics(b) for b in found) < 0
        others = _plans(*copied, f"{suffix}_copies")
        plans = [*others, *plans] if is_cheaper else [*plans, *others]
    return plans


def _plans(structure: Structure, found: list[Batch], suffix: str) -> list[Plan]:
    s, hottest = structure.s, max(found, key=lambda batch: batch.nest.work).nest
    copies = {name for batch in found for name in batch.copies}
    starts = (nest for nest in structure.nests if nest.name in copies and len(nest.statements) == 1 and not nest.summed)
    own: dict[Nest, list[Scheme]] = {nest: [Cleared(s, nest)] for nest in starts}
    own |= {batch.nest: _schemes(s, batch) for batch in found}
    choices = {nest: options for nest in structure.nests if (options := own.get(nest) or schemes(s, nest)[:1])}
    for batch in found:  # What keeps a body's own loops sequential is no news, and nor is a scatter.
        for iname in [i for i in batch.nest.loops if i in batch.nest.constant or i in (batch.outer, batch.totalled)]:
            structure.ties.pop(iname, None)
    return [
        Plan(scheme.label + suffix, structure, [options[min(rank, len(options) - 1)] for options in choices.values()])
        for rank, scheme in enumerate(own[hottest])
    ]


def _schemes(s: Schedule, batch: Batch) -> list[Scheme]:
    if s.device.kind != "cpu":
        return [OnItems(s, batch, batch.each)] if batch.each else []
    found: list[Scheme] = [InLanes(s, batch, batch.each, f"batches_{batch.name}")] if batch.is_even else []
    found += [InLanes(s, batch, batch.totalled, f"totals_{batch.totalled}")] if batch.totalled else []
    return found + [InLanes(s, batch, None, f"singly_{batch.name}")] * (not batch.is_even and bool(batch.each))


def _cost_of_atomics(batch: Batch) -> float:
    bodies = batch.nest.bodies
    return _ATOMIC * sum(
        batch.nest.count(b.loops) for b in bodies for u in b.uses if u.is_write and u.array in batch.scattered
    )


def _cost_of_copies(s: Schedule, batch: Batch) -> float:
    return _COPIED * s.device.compute_units * sum(elements_of(s, array) for array in batch.scattered)


def _with_copies(structure: Structure, found: list[Batch], loops: set[str]) -> tuple[Structure, list[Batch]] | None:
    """The form in which each core scatters to copies of its own, unless those are far larger than the work."""
    attempt, cores, renamed = Attempt(structure.s), structure.s.device.compute_units, []
    for batch in found:
        if batch.outer and batch.scattered and not batch.nest.is_shared_out:
            is_worthwhile = worthwhile_groups(batch.nest, cores, 1) > 1
            if is_worthwhile and _cost_of_copies(attempt.s, batch) < 4 * max(_cost_of_atomics(batch), batch.nest.work):
                batch = _copied(attempt, batch, batch.outer, cores)
        renamed.append(batch)
    if attempt.s is structure.s:
        return None
    after = Structure(attempt.s, loops)

    def home(nest: Nest) -> Nest:
        return next(other for other in after.nests if nest.statements[0] in other.statements)

    return after, [replace(batch, nest=home(batch.nest)) for batch in renamed]


def _copied(attempt: Attempt, batch: Batch, iname: str, copies: int) -> Batch:
    share = blocks_of(batch.nest.extents[iname], copies)
    turn = MAX_LANES * blocks_of(share, MAX_LANES * max(blocks_of(share, _LONGEST_TURN), _FEWEST_TURNS))
    turns, step, rounds, copy = (attempt.name(f"{iname}_{part}") for part in ("turns", "step", "round", "copy"))

    def change(s: Schedule) -> Schedule:
        s = s.split(iname, turn, names=f"{turns},{step}").split(turns, copies, names=f"{rounds},{copy}")
        for array in batch.scattered:
            lengths = [value_at(s, length, 1) for length in shape_of(s._flat, array) or ()]
            row = itemsize_of(s._flat.get_var_descriptor(array)) * math.prod(lengths[1:])
            s = s.private_copies(array, copy, pad=blocks_of(PAGE_BYTES, max(row, 1)))
        return s

    names = tuple(attempt.name(f"{array}_copies") for array in batch.scattered)
    if not attempt.tried("", change):
        return batch
    return replace(batch, outer=copy, scattered=(), copies=names, each=step if batch.each == iname else batch.each)
