"""How a kernel's loops run, and in what order they nest."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping
from enum import Enum

import loopy as lp
from loopy.kernel import data
from pytools.graph import compute_topological_order

from loopwright.common.errors import BuildError
from loopwright.ir.linear import names_in
from loopwright.ir.polyhedra import domain_inames, domain_parameters
from loopwright.ir.statements import accesses, uses_of, waits_for
from loopwright.ir.tags import Lanes, Partials, Staged


class Kind(Enum):
    PLAIN = "plain"
    UNROLLED = "unr"
    GROUP = "g"
    ITEM = "l"
    JAMMED = "ilp.seq"
    """Sequential, at its place in the loop order, but entered anew wherever other loops make that necessary."""
    TILE = "ilp"
    """Unrolled, inside every plain loop."""
    LANES = "vec"

    @property
    def is_hardware(self) -> bool:
        return self in (Kind.GROUP, Kind.ITEM)

    @property
    def is_jammed(self) -> bool:
        """Whether its iterations are interleaved, each with its own copy of the temporaries inside it."""
        return self in (Kind.JAMMED, Kind.TILE, Kind.LANES)

    @property
    def is_ordered(self) -> bool:
        """Whether it is entered once, and each iteration ends before the next begins."""
        return self in (Kind.PLAIN, Kind.UNROLLED)


_KINDS = [
    ((Lanes, data.VectorizeTag), Kind.LANES),
    ((Partials, data.UnrolledIlpTag), Kind.TILE),
    ((data.LoopedIlpTag,), Kind.JAMMED),
    ((data.GroupInameTag,), Kind.GROUP),
    ((data.LocalInameTagBase,), Kind.ITEM),
    ((data.UnrollTag,), Kind.UNROLLED),
]


def kind_of(knl: lp.LoopKernel, iname: str) -> Kind:
    tags = knl.inames[iname].tags
    return next((kind for types, kind in _KINDS if any(isinstance(tag, types) for tag in tags)), Kind.PLAIN)


def axis_of(knl: lp.LoopKernel, iname: str) -> int:
    """The hardware axis of a group or item loop."""
    (axis,) = (tag.axis for tag in knl.inames[iname].tags if isinstance(tag, data.GroupInameTag | data.LocalInameTag))
    return axis


def bound_writers(knl: lp.LoopKernel) -> dict[str, frozenset[str]]:
    """For each loop, the ids of the instructions that compute its bounds, as in a sparse row."""
    writers = knl.writer_map()
    return {
        iname: frozenset(id_ for name in domain_parameters(domain) for id_ in writers.get(name, ()))
        for domain in knl.domains
        for iname in domain_inames(domain)
    }


def members(knl: lp.LoopKernel) -> dict[str, set[str | tuple[str, tuple[str, ...]]]]:
    """For each loop, what runs inside it: instruction ids, and (id, loops) for the body of each reduction."""
    inside: dict[str, set[str | tuple[str, tuple[str, ...]]]] = {iname: set() for iname in knl.all_inames()}
    for insn in knl.instructions:
        bodies = {access.summed for access in accesses(insn)} if insn.reduction_inames() else set()
        for iname in insn.within_inames:
            inside[iname].add(insn.id)
        for summed in (bodies - {()}) or {tuple(insn.reduction_inames())} - {()}:
            for iname in insn.within_inames.union(summed):
                inside[iname].add((insn.id, summed))
    return inside


def loop_order(knl: lp.LoopKernel, hints: Iterable[tuple[str, ...]] = ()) -> list[str]:
    """Every loop that is no hardware axis, outermost first. Any one statement's loops nest in this order.

    The kernel's structure comes first, then its loop priorities, then `hints`. What those leave open goes by name,
    as in loopy, except that the outer half of a split comes before the inner.
    """
    kinds = {iname: kind_of(knl, iname) for iname in knl.all_inames()}
    inside = {iname: what for iname, what in members(knl).items() if what and not kinds[iname].is_hardware}
    before: dict[str, set[str]] = {iname: set() for iname in inside}

    def reaches(start: str, goal: str) -> bool:
        seen, pending = set(), [start]
        while pending:
            if (iname := pending.pop()) not in seen:
                seen.add(iname)
                pending += before[iname]
        return goal in seen

    def prefer(outer: str, inner: str) -> bool:
        if outer not in before or inner not in before:
            return True
        if reaches(inner, outer):
            return False
        before[outer].add(inner)
        return True

    around = defaultdict(set)
    for iname, what in inside.items():
        for member in what:
            around[member].add(iname)
    pairs = sorted({pair for loops in {*map(frozenset, around.values())} for pair in itertools.permutations(loops, 2)})
    forced = [(a, b) for a, b in pairs if kinds[a].is_ordered and not inside[a] <= inside[b]]
    for inner, writers in sorted(bound_writers(knl).items()):
        forced += [(outer, inner) for id_ in sorted(writers) for outer in sorted(knl.id_to_insn[id_].within_inames)]
    for outer, inner in forced:
        if not prefer(outer, inner):
            raise BuildError(f"the loops {outer} and {inner} cannot be nested: each has to lie outside the other")
    for domain in knl.domains:
        for outer, inner in itertools.product(domain_parameters(domain), domain_inames(domain)):
            if outer in kinds and kinds[outer].is_ordered:
                prefer(outer, inner)
    depth = {Kind.TILE: 1, Kind.LANES: 2}
    for outer, inner in pairs:
        if depth.get(kinds[outer], 0) < depth.get(kinds[inner], 0):
            prefer(outer, inner)
    for chain in [*sorted(knl.loop_priority), *hints]:
        for outer, inner in itertools.combinations(chain, 2):
            prefer(outer, inner)
    for outer, inner in pairs:
        if kinds[outer].is_ordered and kinds[inner] is Kind.JAMMED:
            prefer(outer, inner)
    return list(compute_topological_order(before, key=lambda n: n.replace("_outer", "_0").replace("_inner", "_1")))


def in_order(inames: Iterable[str], places: Mapping[str, int]) -> tuple[str, ...]:
    """Those of `inames` that have a place in a loop order, outermost first."""
    return tuple(sorted((iname for iname in inames if iname in places), key=places.__getitem__))


def private_along(knl: lp.LoopKernel, name: str) -> frozenset[str]:
    """The jammed loops whose iterations each get their own copy of a private or local temporary.

    These are the loops that hold every use of it, unless all its writes are indexed by the loop anyway.
    """
    uses = [access for _, access in uses_of(knl, name)]
    if not (writes := [access for access in uses if access.is_write]):
        return frozenset()
    around = frozenset.intersection(*(access.inames for access in uses))
    indexed = frozenset.intersection(*(names_in(access.index) for access in writes))
    return frozenset(iname for iname in around - indexed if kind_of(knl, iname).is_jammed)


def is_fresh(knl: lp.LoopKernel, name: str) -> bool:
    """Whether a temporary plainly gets a new value, before any use, in each iteration of the loops around its uses."""
    if Staged() in knl.temporary_variables[name].tags:
        return True
    uses = uses_of(knl, name)
    if not all(access.is_exact and access.index == uses[0][1].index for _, access in uses):
        return False
    around = frozenset.intersection(*(access.inames for _, access in uses))
    return any(
        write.is_write
        and not write.guards
        and write.inames == around
        and not names_in(write.index) & knl.get_written_variables()
        and all(access is write or waits_for(knl, insn, first) for insn, access in uses)
        for first, write in uses
    )
