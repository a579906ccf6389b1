"""Which nests can be fused, along which loops, and which are worth it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence

from loopwright.common.errors import IllegalStep
from loopwright.ir.domains import limit, sides
from loopwright.ir.statements import all_loops
from loopwright.kernels.planning.derived.cpu_product import Product
from loopwright.kernels.planning.derived.structure import Nest, Structure
from loopwright.kernels.planning.derived.work import elements_of, itemsize_of
from loopwright.transforms.fusion.stages import Level, Stage
from loopwright.transforms.fusion.windows import Chain, Direction, Tiling
from loopwright.transforms.legality.timeline import GLOBAL, Timeline

_DEEPEST = 256
"""A product with longer sums than this needs its own cache blocks more than it needs to be fused."""


class Candidates:
    """The nests of one level that may join a chain."""

    def __init__(self, structure: Structure, line: Timeline, host: tuple[str, ...]) -> None:
        self.s, self.level = structure.s, Level(line, host)
        nests = {frozenset(nest.statements): nest for nest in structure.nests if nest.host == host and _is_light(nest)}
        self.nests = {stage: nests[stage.ids] for stage in self.level.stages if stage.ids in nests}

    def bytes_of(self, name: str) -> int:
        return elements_of(self.s, name) * itemsize_of(self.s._flat.get_var_descriptor(name))

    def users(self, name: str) -> list[Stage]:
        return [stage for stage in self.level.stages if name in stage.used]

    def temporaries(self) -> list[str]:
        """The arrays that fusion could do away with, the largest first."""
        line = self.level.line
        written = dict.fromkeys(name for stage in reversed(self.nests) for name in sorted(stage.written))
        arrays = (name for name in written if self.level.users(name) and line.knl.temporary_variables[name].shape)
        return sorted(arrays, key=self.bytes_of, reverse=True)

    def closed(self, stages: Sequence[Stage], groups: Sequence[Sequence[Stage]] = ()) -> list[Stage]:
        """With whatever has to run between them, and with the groups that they belong to."""
        found = set(stages)
        while True:
            found = found.union(*(group for group in groups if found.intersection(group)))
            ordered = [stage for stage in self.level.stages if stage in found]
            if not (stuck := self.level.around(ordered)[2]):
                return ordered
            found.update(stuck)

    def grouped(self, links: Sequence[str], gains: Callable[[list[Stage], str], bool]) -> list[list[Stage]]:
        """Join the users of each link in turn, wherever that `gains`."""
        groups: list[list[Stage]] = []
        for name in [*links, *links]:  # A nest with two results can join only once both their readers have.
            joined = self.closed(self.users(name), groups)
            if joined not in groups and self.nests.keys() >= set(joined) and gains(joined, name):
                groups = [group for group in groups if group[0] not in joined] + [joined]
        return sorted(groups, key=lambda group: self.level.stages.index(group[0]))

    def tiling(self, stages: Sequence[Stage], *, any_shape: bool = True) -> Tiling | None:
        """Along every loop whose tiles can run in parallel, if there is one."""
        if not self.nests.keys() >= set(stages):
            return None
        chain = Chain(self.level, stages)
        with contextlib.suppress(IllegalStep):
            if directions := list(self._directions(chain)):
                return Tiling(chain, directions, any_shape=any_shape)
        return None

    def _directions(self, chain: Chain) -> Iterator[Direction]:
        for iname in max(reversed(chain.stages), key=lambda stage: len(stage.loops)).loops:
            with contextlib.suppress(IllegalStep):
                if self._is_parallel(direction := Direction(chain, iname)):
                    yield direction

    def _is_parallel(self, direction: Direction) -> bool:
        chain, domains = direction.chain, self.s._domains
        tiling = Tiling(chain, [direction], any_shape=True)
        for stage, iname in direction.loops.items():
            is_free = iname in self.nests[stage].band or not stage.written - chain.links - tiling.own[stage].keys()
            if not is_free or domains.coupled([iname]) != {iname}:
                return False
            if any(iname in domains.coupled([other]) for other in all_loops(*stage.insns) - {iname}):
                return False
        _, arrays = tiling.windows(direction, direction.unit)
        kept = (arrays.get(name) for name in chain.links - tiling.contracted)
        return all(window and window.length == window.step for window in kept)

    def pointwise(self, stages: Sequence[Stage]) -> Tiling | None:
        """If all their loops can become one nest, in which each iteration needs only itself."""
        tiling = self.tiling(stages, any_shape=False)
        if tiling is None or any(each.unit > 1 for each in tiling.directions):
            return None
        for stage in stages:
            nest = self.nests[stage]
            if {each.loops.get(stage) for each in tiling.directions} != set(nest.loops) - nest.summed:
                return None
        for direction in tiling.directions:
            with contextlib.suppress(IllegalStep):
                windows, arrays = tiling.windows(direction, 1)
                ends = {self._ends(direction.loops[stage], windows[stage].low) for stage in tiling.once}
                if len(ends) == 1 and all(window.length == 1 for window in (*windows.values(), *arrays.values())):
                    continue
            return None
        return tiling

    def _ends(self, iname: str, shift: int) -> tuple[object, ...]:
        return shift, *(
            side and limit(side, iname) for side in map(tuple, sides(self.s._domains.region([iname]), iname))
        )

    def saves_memory(self, tiling: Tiling) -> bool:
        return any(self.level.line.space(name) == GLOBAL or self.bytes_of(name) > 4096 for name in tiling.gone)


def _is_light(nest: Nest) -> bool:
    is_deep = nest.count(nest.summed & nest.hot.loops) > _DEEPEST and any(Product.row_for(nest, i) for i in nest.band)
    return not (is_deep or nest.tagged or nest.computed or nest.is_scalar)


def levels_of(structure: Structure) -> list[Candidates]:
    s = structure.s
    line = Timeline(s._flat, s._domains, s._order)
    hosts = (nest.host[:depth] for nest in structure.nests for depth in range(len(nest.host) + 1))
    return [Candidates(structure, line, host) for host in dict.fromkeys(hosts)]


def ids_of(stages: Sequence[Stage]) -> str:
    """As a step takes them."""
    return ",".join(dict.fromkeys(insn.id for stage in stages for insn in (stage.insns[0], stage.insns[-1])))
