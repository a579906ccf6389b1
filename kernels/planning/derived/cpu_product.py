"""Nests like a matrix product on CPUs: a register tile inside cache blocks, with packed operands."""

from typing import Any

from loopwright.kernels.planning.blocks import blocks_of
from loopwright.kernels.planning.derived import estimate
from loopwright.kernels.planning.derived.attempt import Attempt
from loopwright.kernels.planning.derived.cpu import Strip, in_strips, spread, width_for, worthwhile_groups
from loopwright.kernels.planning.derived.operands import Operand, operands, stride_of, with_scales
from loopwright.kernels.planning.derived.scheme import Scheme
from loopwright.kernels.planning.derived.structure import Nest
from loopwright.kernels.planning.products import WHOLE_LINES, Blocking
from loopwright.transforms.recipe import Params
from loopwright.transforms.schedule import Schedule


class Product(Scheme):
    """Each group takes a block of results, and goes through the reduction in slabs, as `Blocking` plans."""

    limited = ("rows", "vectors", "depth", "block_columns", "pack_b", "split_k", "ahead")

    def __init__(self, s: Schedule, nest: Nest, lane: str, row: str, cost: float) -> None:
        super().__init__(nest, s.device, cost)
        self.lane, self.row, self.label, self.width = lane, row, f"product_{lane}", width_for(s, nest, [lane])
        sums = [iname for iname in nest.inner(nest.hot) if iname in nest.summed]
        self.sum = max(reversed(sums), key=nest.extents.__getitem__)
        short = [iname for iname in sums if iname != self.sum and iname in nest.constant]
        self.short = short if nest.count(short) <= 32 else []
        self.outer = [iname for iname in sums if iname not in (self.sum, *self.short)]
        self.others = [i for i in estimate.by_traffic(nest, nest.band, s.device) if i not in (lane, row)]
        self.columns = with_scales(s, nest, [o for o in operands(s, nest, row) if {lane, self.sum} <= o.loops])
        self.rows = [o for o in operands(s, nest, lane) if {row, self.sum} <= o.loops]
        (self.result, *more) = (s._flat.id_to_insn[id_].assignee_var_names() for id_ in nest.statements)
        is_alone = not more and not {row, lane} & s._domains.coupled(sums)
        is_alone = is_alone and Attempt(s).tried("", lambda s: s.accumulate(self.sum))
        self.in_place = is_alone and self.result[0] in s._flat.arg_dict
        self.groups = worthwhile_groups(nest, s.device.compute_units, 1)
        self.blocking = Blocking(
            m=nest.extents[row],
            n=nest.extents[lane],
            k=nest.extents[self.sum],
            itemsize=nest.itemsize,
            width=self.width,
            device=s.device,
            cores=blocks_of(self.groups, nest.count(self.others)),
            plain_a=all(stride_of(nest, o, self.sum) == 1 and not o.is_computed for o in self.rows),
            plain_b=all(stride_of(nest, o, lane) == 1 and not o.is_computed for o in self.columns),
            terms=max(len(self.columns), 1) * nest.count(self.short),
            passes=nest.count(self.outer),
            is_ragged=row in s._domains.coupled([lane]) or bool({row, lane} & s._domains.coupled(sums)),
            in_place=self.in_place,
            can_split=not self.others,
        )
        first, *others = self.blocking.wishes()
        self.offer(first, others, **self.blocking.axes())

    @staticmethod
    def row_for(nest: Nest, lane: str) -> str | None:
        row = estimate.row_loop(nest, [lane])
        is_shared = estimate.is_product(nest, lane, row)
        is_sum = bool(nest.hot.loops & nest.summed) and set(nest.inner(nest.hot)) <= nest.summed - nest.computed
        return row if is_shared and is_sum and not nest.is_shared_out else None

    def allows(self, **params: Any) -> bool:
        return self.blocking.allows(*(params[name] for name in self.limited))

    def build(self, attempt: Attempt, params: Params) -> None:
        lane, row, k = self.lane, self.row, self.sum
        rest: dict[str, str | None] = {iname: iname for iname in self.others}
        slab, step = attempt.cut(k, params["depth"], (f"{k}_slab", f"{k}_step"))
        slabs = [*self.outer, *filter(None, [slab])]
        attempt.nested([*slabs, *self.short, step])
        axis = int(bool(params["split_k"] and self.groups > 1 and slabs and attempt.grouped(slabs[0], 0)))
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
        stack, is_stacked = None, params["stack"] > 1 and in_place
        is_crossed = params["pack_a"] and any(stride_of(self.nest, operand, k) > 1 for operand in self.rows)
        if (is_stacked or is_crossed) and in_place and count > 1:
            layers = min(params["stack"] if is_stacked else WHOLE_LINES, count)
            stack, down = attempt.cut(down, layers, (f"{row}_stack", f"{row}_layer"))
        turns = [across, down] if is_stacked and stack else [down, across]
        attempt.nested([*(rest[iname] for iname in blocks), *slabs, stack, *turns, *self.short, step])

        for operand in self.columns if params["pack_b"] else ():
            self._pack_columns(attempt, operand, across, step, strip)
        for operand in self.rows if params["pack_a"] else ():
            self._pack_rows(attempt, operand, down if stack else None, step, line)
        if params["unroll"] > 1 and step:
            attempt.tried("", lambda s: s.tag(**{step: f"unr_hint.{params['unroll']}"}))
        targets = {
            "a": ([o.array for o in self.rows], stack or down),
            "b": ([o.array for o in self.columns], slabs[-1] if slabs else None),
            "c": (self.result[:in_place], turns[-1]),
        }
        for letter in params["ahead"]:
            arrays, iname = targets[letter]
            if arrays and iname:
                attempt.look_ahead(arrays, iname, int(letter != "c" or params["depth"] < 128))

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
        attempt.tried("", lambda s: s.tag(**dict.fromkeys(sorted({column, lane} & s._knl.all_inames()))))
        vectors, _ = attempt.cut(f"{name}_{step}", self.width, (f"{name}_vector", f"{name}_lane"), "vec")
        attempt.nested([column, vectors, lane])

    def _pack_rows(
        self, attempt: Attempt, part: Operand, layer: str | None, step: str | None, line: str | None
    ) -> None:
        short = [iname for iname in self.short if iname in part.loops]
        if stride_of(self.nest, part, self.sum) > 1:
            if name := part.staged(attempt, [layer, *short, step, line]):
                attempt.nested([f"{name}_{iname}" for iname in (*short, step, layer)])
        elif name := part.staged(attempt, [layer, line, *short, step]):
            attempt.tried("", lambda s: s.tag(**{f"{name}_{line}": None}))
            attempt.cut(f"{name}_{step}", self.width, (f"{name}_vector", f"{name}_lane"), "vec")
