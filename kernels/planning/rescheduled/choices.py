"""Which changes of order suit a kernel, from its structure."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from loopwright.common.errors import Error
from loopwright.ir.linear import Linear
from loopwright.ir.polyhedra.scheduler import OPERATIONS, SchedulerGaveUp
from loopwright.ir.statements import all_loops
from loopwright.kernels.planning.derived import forms
from loopwright.kernels.planning.derived.attempt import Attempt
from loopwright.kernels.planning.derived.choices import schemes
from loopwright.kernels.planning.derived.scheme import Scheme
from loopwright.kernels.planning.derived.structure import Nest, Structure
from loopwright.kernels.planning.derived.work import elements_of
from loopwright.kernels.planning.rescheduled.blocked import Blocked, as_sums
from loopwright.kernels.planning.rescheduled.forms import room_for_copies, tileable
from loopwright.kernels.planning.rescheduled.one_group import OneGroup
from loopwright.kernels.planning.rescheduled.patterns import Outline, outlines
from loopwright.kernels.planning.rescheduled.time_tiles import TimeTiles, Wavefront
from loopwright.transforms.recipe import require
from loopwright.transforms.reordering.orders import Graph, by_loop
from loopwright.transforms.reordering.pieces import Subnest
from loopwright.transforms.schedule import Schedule

_WORTHWHILE = 0.25
"""The least share of the work that the reordered nests must have."""
_MOST_NESTS = 4
_SHORTEST = 64
"""A shorter loop is not worth cutting into blocks."""
_TRIFLE = 100_000
"""Cycles."""
_LAUNCH = 1 << 15
"""Iterations that one group gets through in about the time of a launch."""


class Plan(NamedTuple):
    name: str
    structure: Structure
    schemes: list[Scheme]
    is_promising: bool
    """Whether it is likely to beat the plans that keep the order."""


def plans(s: Schedule, form: Schedule, usual: Sequence[Scheme], notes: list[str]) -> Iterator[Plan]:
    """The most promising last. `usual` are the schemes that keep the order, for the kernel `form`.

    `notes` gains a line for each nest on which isl gave up.
    """
    found = list(outlines(s))
    yield from _parted(s, found)
    yield from _in_one_group(form, usual) if s.device.kind != "cpu" else ()
    if turned := _transposed(s, found):
        structure, _ = forms.prepared(turned)
        yield from _tiled(turned, list(outlines(turned)), notes)
        yield Plan("transposed", structure, _usual(structure, []), True)
    else:
        yield from _tiled(s, found, notes)


def _transposed(s: Schedule, found: list[Outline]) -> Schedule | None:
    """A CPU goes along rows far faster than down columns, which repays two copies of a matrix."""
    attempt = Attempt(s)
    for outline in found[:_MOST_NESTS] if s.device.kind == "cpu" else ():
        for array in outline.columns if Attempt(s).extent(outline.root) >= _SHORTEST else ():
            attempt.tried("", Schedule.layout, array, (1, 0))
    return None if attempt.s is s else attempt.s


def _in_one_group(s: Schedule, usual: Sequence[Scheme]) -> Iterator[Plan]:
    """Where an iteration of a host's loop does too little to pay for a launch, one group runs the whole loop."""
    hosted = [scheme.nest for scheme in usual if scheme.nest.host]
    small = {nest.host[0] for nest in hosted} - {n.host[0] for n in hosted if n.count(n.hot.loops) > _LAUNCH}
    if small:
        structure = Structure(s, whole=small)
        whole = [nest for nest in structure.nests if small.intersection(nest.loops)]
        if chosen := [OneGroup(s, nest) for nest in whole if nest.free]:
            yield Plan("one_group", structure, _usual(structure, chosen), True)


def _parted(s: Schedule, found: list[Outline]) -> Iterator[Plan]:
    """The usual schemes, once the few iterations or the scratch that tie a loop together are set apart."""
    attempt, name = Attempt(s), ""
    for outline in found[:_MOST_NESTS]:
        for bound in dict.fromkeys(outline.pivots.values()):
            loops = ",".join(iname for iname, own in outline.pivots.items() if own == bound)
            name = "pivots_apart" if attempt.tried("", _without_pivot, loops, bound) else name
        if outline.scratch:
            name = "expanded" if attempt.tried("", _with_copies, outline) else name
    if name:
        structure, _ = forms.prepared(attempt.s)
        if chosen := _usual(structure, []):
            yield Plan(name, structure, chosen, True)


def _without_pivot(s: Schedule, loops: str, bound: Linear) -> Schedule:
    """The pivot's own loops come to count from 0 to 0, which shows later plans that they are short."""
    before, s = s._knl.all_inames(), s.split_at(loops, str(bound.expr), str((bound + 1).expr))
    new = sorted(s._knl.all_inames() - before)
    own = [i for i in new if s._domains.region({i, *bound.names}).interval(Linear.of(i) - bound) == (0, 0)]
    return s.shift(",".join(own), str((bound * -1).expr)) if own else s


def _with_copies(s: Schedule, outline: Outline) -> Schedule:
    """With two loops or more around the scratch, the statements part in the innermost, which may leave a product."""
    room = room_for_copies(s)
    for variable in outline.scratch:
        users = [insn for insn in outline.statements if variable in insn.dependency_names()]
        loops = [iname for iname in outline.path if all(iname in insn.within_inames for insn in users)]
        while loops[1:] and elements_of(s, variable) * math.prod(map(s.extent, loops)) > room:
            loops.pop()
        require(loops and elements_of(s, variable) * math.prod(map(s.extent, loops)) <= room)
        s = s.expand(variable, ",".join(loops))
    attempt = Attempt(s)
    if loops[1:]:
        attempt.tried("", Schedule.distribute, loops[-1])
    return attempt.s


def _tiled(s: Schedule, found: list[Outline], notes: list[str]) -> Iterator[Plan]:
    s, found = tileable(s, found)
    attempt = Attempt(s)
    suited = sorted((each for each in found if each.is_stencil or each.eliminated), key=lambda each: -len(each.path))
    suited = [each for each in suited[:_MOST_NESTS] if len(each.path) == len(suited[0].path)]
    bands = {each.root: band for each in suited if (band := _band(s, each, notes))}
    if not bands:
        return
    own = all_loops(*(insn for each in suited if each.root in bands for insn in each.statements))
    as_sums(attempt, s._knl.all_inames() - own)
    structure = Structure(attempt.s, whole=own)
    nests = {iname: nest for nest in structure.nests for iname in nest.loops}
    ours = [_scheme(attempt.s, each, nests[each.root], bands[each.root]) for each in suited if each.root in bands]
    chosen = [scheme for scheme in ours if scheme]
    if sum(scheme.nest.work for scheme in chosen) > _WORTHWHILE * sum(nest.work for nest in structure.nests):
        is_promising = not isinstance(chosen[0], TimeTiles) or chosen[0].is_promising
        yield Plan(chosen[0].label, structure, _usual(structure, chosen), is_promising)


def _band(s: Schedule, outline: Outline, notes: list[str]) -> list[str]:
    """The loops of the hot statement along which the whole nest can be tiled."""
    try:
        graph = Graph(Subnest(s, [outline.root]), OPERATIONS)
        return list(by_loop(graph.order(fused=True).rows, graph.unit_of[outline.hot.id]))
    except SchedulerGaveUp as error:
        notes.append(f"The recipes that tile loop {outline.root} are left out: {error}.")
    except Error:
        pass
    return []


def _scheme(s: Schedule, outline: Outline, nest: Nest, band: list[str]) -> Scheme | None:
    path = outline.path
    if cut := outline.eliminated:
        cut = cut if len(path) > 2 else next(iname for iname in path if iname != cut)
        if nest.extents[cut] < _SHORTEST:
            return None
        if {cut, outline.eliminated} <= set(band):
            return Blocked(s, nest, outline.hot.id, cut)
        return Wavefront(s, nest, path[:2], 0) if set(path[:2]) <= set(band) else None
    if not set(path) <= set(band) or nest.extents[path[0]] < 2 or nest.work < _TRIFLE:
        return None
    if path[-1] in nest.free:
        return TimeTiles(s, nest, path)
    is_perfect = all(
        insn.within_inames >= set(path[-2:]) for insn in outline.statements if path[-2] in insn.within_inames
    )
    is_diagonal = len(path) == 2 or any(offset[-2] and offset[-1] for offset in outline.offsets)
    lag = 1 + is_diagonal * max(abs(offset[-1]) for offset in outline.offsets)
    return Wavefront(s, nest, path, lag * is_perfect)


def _usual(structure: Structure, chosen: Sequence[Scheme]) -> list[Scheme]:
    """With the best of the usual schemes for each other nest."""
    own = {scheme.nest: [scheme] for scheme in chosen}
    return [found[0] for nest in structure.nests if (found := own.get(nest) or schemes(structure.s, nest))]
