"""Factorisations and triangular solves in blocks, so that most of the work is a product."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Sequence

import pymbolic.primitives as p

from loopwright.ir.linear import names_in
from loopwright.ir.statements import array_name, subexpressions
from loopwright.kernels.planning.blocks import blocks_of
from loopwright.kernels.planning.derived.attempt import Attempt
from loopwright.kernels.planning.derived.choices import schemes
from loopwright.kernels.planning.derived.cpu import Streamed, in_strips, width_for
from loopwright.kernels.planning.derived.scheme import Scheme
from loopwright.kernels.planning.derived.structure import Nest, Structure
from loopwright.kernels.planning.rescheduled.patterns import is_total, path_of
from loopwright.kernels.planning.tiles import best_tiles, fits
from loopwright.transforms.recipe import Params
from loopwright.transforms.schedule import Schedule


def as_sums(attempt: Attempt, loops: Collection[str]) -> None:
    """Make a reduction of each of `loops` that only updates totals."""
    for iname in [iname for iname in reversed(attempt.s._order) if iname in loops]:
        body = [insn for insn in attempt.s._flat.instructions if iname in insn.within_inames]
        if body and all(hasattr(insn, "assignee") and is_total(insn, iname) for insn in body):
            attempt.tried("", Schedule.as_reduction, iname)


def share_out(attempt: Attempt, loops: Sequence[str | None]) -> None:
    """Put loops on work-groups in one step, since each such step has every dependence proved again."""
    if tags := {iname: f"g.{axis}" for axis, iname in enumerate(filter(None, loops))}:
        attempt.tried(f"share {', '.join(tags)} among groups", Schedule.tag, **tags)


class Blocked(Scheme):
    """The loop `cut` of the statement `hot` goes in blocks. Every loop that it bounds is split at a block's edges.

    for i, j, k < min(i, j):            for each block of k:
        a[i,j] -= a[i,k]*a[k,j]   ->        i and j in the block, as before
                                            i in it and j after it, in parallel, and then the other way round
                                            i and j after it: a product
    """

    label = "blocked"
    limited = ("rows", "vectors")

    def __init__(self, s: Schedule, nest: Nest, hot: str, cut: str) -> None:
        super().__init__(nest, s.device, nest.work)
        path = path_of(s, hot)
        self.hot, self.depth, self.width = hot, path.index(cut), width_for(s, nest)
        extent, is_product = nest.extents[cut], len(path) > 2 and s.device.kind == "cpu"
        block = 128 if len(path) < 3 else 32 if extent < 512 else 48 if extent < 2048 else 96
        (rows, vectors), *others = best_tiles(s.device, 24, 12, tallest=12)[:3]
        usual = {"block": block, "rows": rows, "vectors": vectors, "columns": 192, "height": 96, "ahead": True}
        wishes = [{"block": block * 3 // 2}, {"block": block * 2}]
        wishes += [{"ahead": False}, *({"rows": rows, "vectors": vectors} for rows, vectors in others)] * is_product
        self.offer(usual, wishes, block=[block // 2, 3 * block, 4 * block], columns=[48, 192, 384] * is_product)

    def allows(self, **params: int) -> bool:
        return fits(self.device, params["rows"], params["vectors"])

    def build(self, attempt: Attempt, params: Params) -> None:
        others = attempt.s._knl.all_inames() - set(self.nest.loops)
        attempt.tried("", Schedule.distribute, self.nest.loops[0])
        attempt.tried("work in blocks", self._in_blocks, params["block"])
        as_sums(attempt, attempt.s._knl.all_inames() - others)
        nests = [nest for nest in Structure(attempt.s).nests if nest.loops and others.isdisjoint(nest.loops)]
        plans = [self._plan(attempt.s, nest, params) for nest in nests]
        spread = [plan is not None and plan.spreads(plan.wishes[0]) for plan in plans]
        for nest, pair in zip(nests[1:], itertools.pairwise(spread), strict=True):
            if any(pair):
                attempt.tried(f"start a launch at {nest.statements[0]}", Schedule.new_launch, nest.statements[0])
        for plan in filter(None, plans):
            plan.build(attempt, plan.wishes[0] | {"unroll": False} if isinstance(plan, Streamed) else plan.wishes[0])

    def _in_blocks(self, s: Schedule, block: int) -> Schedule:
        path = path_of(s, self.hot)
        body = [insn for insn in s._flat.instructions if path[0] in insn.within_inames]
        plain = frozenset().union(*(insn.within_inames for insn in body))
        tied = s._domains.coupled([path[self.depth]])
        while grown := {i for iname in plain if (both := s._domains.coupled([iname])) & tied for i in both} - tied:
            tied |= grown
        loops, tile = sorted(tied & plain), Attempt(s).name(f"{path[self.depth]}_tile")
        s = s.tile_nest(path[self.depth], block, around=path[0])
        # The block comes to lie just below zero, so that what follows it starts with a whole register tile.
        s = s.shift(",".join(loops), f"-{block}*{tile} - {block}").split_at(",".join(loops), -block, 0)
        paths = [path_of(s, insn.id) for insn in s._flat.instructions if tile in insn.within_inames]
        attempt = Attempt(s)
        attempt.tried("", Schedule.distribute, ",".join(dict.fromkeys(path[1] for path in paths if path[1:])))
        return attempt.s

    def _plan(self, s: Schedule, nest: Nest, params: Params) -> Scheme | None:
        if s.device.kind == "cpu" and (update := Update.of(s, nest, params)):
            return update
        return next(iter(schemes(s, nest)), None)


class Update(Scheme):
    """A product with a short sum, whose operands may lie in the array that it updates. A group takes some columns."""

    label = "update"

    def __init__(self, s: Schedule, nest: Nest, row: str, lane: str, params: Params) -> None:
        super().__init__(nest, s.device, nest.work)
        self.row, self.lane, (self.sum,), self.width = row, lane, nest.summed, width_for(s, nest, [lane])
        self.offer(params, [])

    @staticmethod
    def of(s: Schedule, nest: Nest, params: Params) -> Update | None:
        if len(nest.statements) != 1 or len(nest.band) != 2 or len(nest.summed) != 1:
            return None
        (result,) = (use for body in nest.bodies for use in body.uses if use.is_write)
        lane, row = sorted(nest.band, key=lambda iname: result.strides.get(iname, 0))
        is_shared = all(not {row, lane} <= use.strides.keys() for use in nest.hot.uses)
        return Update(s, nest, row, lane, params) if is_shared and nest.summed <= nest.constant else None

    def build(self, attempt: Attempt, params: Params) -> None:
        lane, row, k = self.lane, self.row, self.sum
        strip = in_strips(attempt, lane, self.width, params["vectors"])
        count = blocks_of(params["columns"], params["vectors"] * self.width)
        right, across = attempt.cut(strip.rest, count, (f"{lane}_block", f"{lane}_turn"))
        tiles, line = attempt.cut(row, params["rows"], (f"{row}_tile", f"{row}_row"), "ilp")
        below, down = attempt.cut(tiles, blocks_of(params["height"], params["rows"]), (f"{row}_block", f"{row}_turn"))
        # What the kernel itself writes is copied just outside the swept loops, so each of those takes a turn outside.
        attempt.nested([below, right, across, down])
        self._pack(attempt, strip.lane, [across, k, strip.column, strip.lane])
        attempt.nested([below, right, down, across])
        self._pack(attempt, line, [down, line, k])
        share_out(attempt, [right, below])
        if params["ahead"] and down:
            attempt.look_ahead([attempt.s._flat.id_to_insn[self.nest.statements[0]].assignee_name], across or down)

    def _pack(self, attempt: Attempt, along: str | None, sweep: Sequence[str | None]) -> None:
        """Copy each operand that moves along one side of the register tile, in vectors along its rows in memory."""
        insn = attempt.s._flat.id_to_insn[self.nest.statements[0]]
        reads = (part for part in subexpressions(insn.expression) if isinstance(part, p.Subscript))
        for read in dict.fromkeys(read for read in reads if {along, self.sum} <= names_in(read.index)):
            name, loops = attempt.name(f"{array_name(read)}_panel"), [iname for iname in sweep if iname]
            if not attempt.tried(f"keep {read}", Schedule.precompute, str(read), ",".join(loops), name=name):
                continue
            if loops[-1] == self.sum and self.sum in names_in(read.index_tuple[-1]):
                attempt.cut(f"{name}_{self.sum}", self.width, (f"{name}_vector", f"{name}_lane"), "vec")
