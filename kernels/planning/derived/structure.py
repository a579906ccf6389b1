"""Find a kernel's loop nests, and the part that each loop can play."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import loopy as lp

from loopwright.ir.linear import Linear
from loopwright.ir.loops import Kind, bound_writers, kind_of
from loopwright.ir.statements import Instruction, accesses, all_loops
from loopwright.kernels.planning.derived.attempt import Attempt
from loopwright.kernels.planning.derived.dependence import Dependences, Ties
from loopwright.kernels.planning.derived.work import Body, Use, bodies_of, elements_of
from loopwright.transforms.fusion.stages import runs_of
from loopwright.transforms.legality.ordered_reductions import ordered_reductions
from loopwright.transforms.schedule import Schedule


@dataclass(frozen=True, kw_only=True, eq=False)
class Nest:
    """Statements that share loops, and run in one launch. It is plain data, in terms of the untransformed loops."""

    statements: tuple[str, ...]
    name: str
    """The variable that it is there to compute."""
    host: tuple[str, ...]
    """Sequential loops around it, which the host runs if it has work-groups."""
    loops: tuple[str, ...]
    """Its own untagged loops, outermost first."""
    common: tuple[str, ...]
    """Those that hold all its statements."""
    band: tuple[str, ...]
    """The common loops that are parallel."""
    free: frozenset[str]
    """Loops whose iterations can run side by side where they stand, those of reductions among them."""
    summed: frozenset[str]
    computed: frozenset[str]
    """Loops whose bounds are data."""
    tagged: frozenset[Kind]
    """The kinds of the loops that it came with."""
    is_scalar: bool
    """Whether it has statements for which there is no vector code."""
    extents: Mapping[str, int]
    constant: frozenset[str]
    """Loops whose length does not depend on the sizes."""
    bodies: tuple[Body, ...]

    def count(self, loops: Iterable[str]) -> int:
        """The iterations of some loops together, in one launch."""
        return math.prod(self.extents[iname] for iname in loops if iname not in self.host)

    def footprint(self, use: Use) -> int:
        """Bytes that an access touches. Loops with one stride, as in a filter, overlap."""
        reach: dict[int, int] = {}
        for iname, stride in use.strides.items():
            reach[stride] = reach.get(stride, 1) + self.count([iname]) - 1
        return use.itemsize * math.prod(reach.values())

    def cycles(self, body: Body) -> float:
        """A rough cost in scalar code."""
        return self.count(body.loops) * (body.cycles + 0.5 * len(body.uses) + 0.25)

    @property
    def is_shared_out(self) -> bool:
        """Whether it came with loops on work-groups or work-items."""
        return any(kind.is_hardware for kind in self.tagged)

    @cached_property
    def work(self) -> float:
        return sum(map(self.cycles, self.bodies))

    @cached_property
    def hot(self) -> Body:
        return max(self.bodies, key=self.cycles)

    @cached_property
    def itemsize(self) -> int:
        return max((use.itemsize for use in self.hot.uses), default=4)

    def inner(self, body: Body) -> list[str]:
        """The loops of a body that are not in the band, outermost first."""
        return [iname for iname in self.loops if iname in body.loops and iname not in self.band]


class Structure:
    """The loops `whole` belong to their nests even where they are not parallel, and never go to the host."""

    def __init__(self, s: Schedule, whole: Collection[str] = ()) -> None:
        self.s, self._knl, self._dependences, self._whole = s, s._flat, Dependences(s), whole
        self.ties: dict[str, Ties] = {}
        """For every untagged loop that is no reduction's."""
        self._computed = {iname for iname, writers in bound_writers(self._knl).items() if writers}
        self.placed = [self._knl.id_to_insn[id_] for id_ in self._dependences.line.places]
        self.nests = self._nests([insn for insn in self.placed if not isinstance(insn, lp.BarrierInstruction)], ())

    @property
    def notes(self) -> list[str]:
        own = self.s._origin.default_entrypoint.all_variable_names()
        hazards = {iname: ties.hazard for iname, ties in self.ties.items() if ties.hazard and ties.hazard.name in own}
        return [f"loop {iname} stays sequential: {hazard.text()}" for iname, hazard in hazards.items()]

    def _nests(self, insns: Sequence[Instruction], host: tuple[str, ...]) -> list[Nest]:
        nests = []
        for group in runs_of(insns, host):
            around = frozenset.intersection(*(insn.within_inames for insn in group)).difference(host)
            common = [iname for iname in self.s._order if iname in around and kind_of(self._knl, iname) is Kind.PLAIN]
            ties = {iname: self._dependences.ties(iname, host) for iname in common}
            band = [iname for iname in common if ties[iname].is_parallel and iname not in self._computed]
            self.ties |= ties
            is_launchable = len(common) == len(around) and {*self._computed, *self._whole}.isdisjoint(common[:1])
            inner = self._nests(group, (*host, common[0])) if common and not band and is_launchable else []
            is_better = any(nest.free for nest in inner)
            nests += inner if is_better else [self._nest(group, host, common, band)]
        return nests

    def _nest(self, insns: Sequence[Instruction], host: tuple[str, ...], common: list[str], band: list[str]) -> Nest:
        knl, used = self._knl, all_loops(*insns)
        loops = [i for i in self.s._order if i in used and i not in host and kind_of(knl, i) is Kind.PLAIN]
        summed = frozenset().union(*(insn.reduction_inames() for insn in insns)).intersection(loops)
        whole = {iname for insn in insns for each in ordered_reductions(knl, insn.id) for iname in each.inames}
        free = {*band, *(summed - whole)}
        for iname in [iname for iname in loops if iname not in (*band, *summed)]:
            around = frozenset.intersection(*(insn.within_inames for insn in insns if iname in insn.within_inames))
            later = self.s._order[self.s._order.index(iname) :]
            self.ties[iname] = self._dependences.ties(iname, around.difference(later))
            free |= {iname} if self.ties[iname].is_parallel else set()
        extents = {iname: Attempt(self.s).extent(iname, 0) for iname in used}
        extents |= {iname: self._guess(insns, iname, extents) for iname in used if not extents[iname]}
        written = [name for insn in insns for name in insn.assignee_var_names()]
        return Nest(
            statements=tuple(insn.id for insn in insns),
            name=next((name for name in reversed(written) if name in knl.arg_dict), (written or ["nest"])[-1]),
            host=host,
            loops=tuple(loops),
            common=tuple(common),
            band=tuple(band),
            free=frozenset(free),
            summed=summed,
            computed=used & self._computed,
            tagged=frozenset(kind_of(knl, iname) for iname in used) - {Kind.PLAIN},
            is_scalar=not all(
                isinstance(insn, lp.Assignment) or not getattr(insn, "code", "call").strip() for insn in insns
            ),
            extents=extents,
            constant=frozenset(iname for iname in used if self.s._domains.length(iname)),
            bodies=tuple(bodies_of(self.s, insns)),
        )

    def _guess(self, insns: Sequence[Instruction], iname: str, extents: Mapping[str, int]) -> int:
        """The mean length of a loop with computed bounds, if it walks through an array once."""
        for access in (access for insn in insns for access in accesses(insn)):
            if len(access.index) == 1 and Linear.of(access.index[0]).weight(iname) == 1:
                rows = math.prod(extents[other] or 1 for other in access.inames)
                return min(max(elements_of(self.s, access.name) // rows, 1), 1024)
        return 16
