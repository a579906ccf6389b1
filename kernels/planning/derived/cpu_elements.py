"""Nests on CPUs with one long loop, as over the elements of a mesh, around short ones over the nodes."""

import math

from loopwright.ir.linear import names_in
from loopwright.ir.statements import accesses
from loopwright.kernels.planning.blocks import blocks_of
from loopwright.kernels.planning.derived import cpu, estimate
from loopwright.kernels.planning.derived.attempt import Attempt
from loopwright.kernels.planning.derived.operands import Components
from loopwright.kernels.planning.derived.scheme import Scheme
from loopwright.kernels.planning.derived.structure import Nest
from loopwright.kernels.planning.derived.work import FAR
from loopwright.kernels.planning.tiles import best_tiles, fits
from loopwright.transforms.recipe import Params
from loopwright.transforms.schedule import Schedule

_MOST_NODES, _MOST_PACKED = 256, 1 << 15
_MOST_UNROLLED = 4
_WIDEST = 7
"""A tile of up to so many vectors can take all of an element's nodes."""


def for_elements(s: Schedule, nest: Nest, cost: float) -> list[Scheme]:
    """The scheme that suits a nest whose results lie element by element, if one does."""
    if len(nest.band) < 2 or nest.computed or nest.is_scalar or len(nest.band) < len(nest.common):
        return []
    results = [use for body in nest.bodies for use in body.uses if use.is_write]
    node = next((iname for iname in nest.band if results and all(u.strides.get(iname) == 1 for u in results)), None)
    element = max((iname for iname in nest.band if iname != node), key=nest.extents.__getitem__)
    others = set(nest.loops) - {element}
    if node is None or not others <= nest.constant or any(nest.extents[iname] > _MOST_NODES for iname in others):
        return []
    matrices = [use for use in estimate.moving(nest) if node in use.strides and element not in use.strides]
    if any(nest.footprint(use) > _MOST_PACKED * use.itemsize for use in matrices) or nest.extents[element] < 8:
        return []
    if matrices and estimate.is_product(nest, node, element):
        return [SmallProducts(s, nest, element, node, cost)]
    has_gathers = any(use.strides.get(node, 0) >= FAR for body in nest.bodies for use in body.uses)
    is_ragged = nest.extents[node] % cpu.width_for(s, nest) and nest.extents[node] < 32 and nest.hot.cycles < 4
    is_flat = nest.count(nest.summed) <= _MOST_UNROLLED**2
    return [Nodes(s, nest, element, node, cost)] if is_flat and (has_gathers or is_ragged) else []


class _Elements(Scheme):
    def __init__(self, s: Schedule, nest: Nest, element: str, node: str, cost: float) -> None:
        super().__init__(nest, s.device, cost)
        self.element, self.node = element, node
        self.shares = [cpu.worthwhile_groups(nest, s.device.compute_units, each) for each in (8, 1, 32)]

    def _share_out(self, attempt: Attempt, rest: str | None, groups: int) -> str | None:
        left = {self.element: rest}
        cpu.spread(attempt, [self.element], left, groups)
        return left[self.element]


class Nodes(_Elements):
    """Scalar code for each element, which reads its indices once. With a `width`, each lane takes an element."""

    def __init__(self, s: Schedule, nest: Nest, element: str, node: str, cost: float) -> None:
        super().__init__(s, nest, element, node, cost)
        self.label = f"nodes_{node}"
        self.between = estimate.by_traffic(nest, [i for i in nest.band if i not in (element, node)], s.device)
        self.sums = [iname for iname in nest.loops if iname in nest.summed and nest.extents[iname] <= _MOST_UNROLLED]
        others = [{"unroll": True}] * (nest.extents[node] <= 32) + [{"width": cpu.width_for(s, nest, [element])}]
        self.offer({"width": 1, "unroll": False, "groups": self.shares[0]}, others, groups=self.shares)

    def build(self, attempt: Attempt, params: Params) -> None:
        rest = self._share_out(attempt, cpu.in_strips(attempt, self.element, params["width"], 1).rest, params["groups"])
        attempt.nested([rest, *self.between, self.node])
        if unrolled := self.sums + [self.node] * params["unroll"]:
            attempt.tried("unroll the inner loops", lambda s: s.tag(**dict.fromkeys(unrolled, "unr")))


class SmallProducts(_Elements):
    """Vectors along the nodes, for `rows` elements at a time. Each group first packs the matrices that they share."""

    limited = ("rows", "vectors")

    def __init__(self, s: Schedule, nest: Nest, element: str, node: str, cost: float) -> None:
        super().__init__(s, nest, element, node, cost)
        self.label, self.short = f"elements_{element}", Components(s, nest, node)
        self.between = [iname for iname in nest.band if iname not in (element, node, *self.short.loops)]
        products = [id_ for id_ in nest.statements if s._flat.id_to_insn[id_].reduction_inames()]
        self.copies = self.short.copies * len(products)
        width = cpu.width_for(s, nest, [node])
        wishes = [
            {"width": lanes, "rows": rows, "vectors": vectors}
            for lanes, most in ((width, 3), (max(width // 2, 2), 1))
            for rows, vectors in self._tiles(lanes)[:most]
        ]
        self.offer(wishes[0] | {"groups": self.shares[0]}, wishes[1:], groups=self.shares)

    def _tiles(self, width: int) -> list[tuple[int, int]]:
        height, across = self.nest.extents[self.element], blocks_of(self.nest.extents[self.node], width)
        return best_tiles(self.device, height, across, copies=self.copies, widest=_WIDEST) or [(1, 1)]

    def allows(self, **params: int) -> bool:
        rows, vectors = params["rows"], params["vectors"]
        return rows * vectors == 1 or fits(self.device, self.copies * rows, vectors)

    def build(self, attempt: Attempt, params: Params) -> None:
        element, old = self.element, attempt.s._flat.id_to_insn.keys()
        strip = cpu.in_strips(attempt, self.node, params["width"], params["vectors"])
        rest, row = attempt.cut(element, params["rows"], (f"{element}_tile", f"{element}_row"), "ilp")
        turn = self._share_out(attempt, rest, params["groups"])
        attempt.nested([turn, *self.between, strip.rest])
        self.short.build(attempt)
        s = attempt.s  # The sums that the tile's copies share are statements of their own by now.
        insns = [insn for insn in s._flat.instructions if insn.id in self.nest.statements or insn.id not in old]
        written, apart = s._flat.get_written_variables(), {rest, row, turn, *self.nest.host}
        for array, loops in dict.fromkeys((a.name, names_in(a.index)) for insn in insns for a in accesses(insn)):
            is_small = loops <= s._domains.inames and loops.isdisjoint(apart)
            is_small = is_small and math.prod(map(attempt.extent, loops)) <= 2 * _MOST_PACKED
            if strip.lane in loops and is_small and array not in written:
                sweep = ",".join(iname for iname in s._order if iname in loops)
                attempt.tried(f"pack {array}", Schedule.pack, array, sweep, name=attempt.name(f"{array}_panel"))
