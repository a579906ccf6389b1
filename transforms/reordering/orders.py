"""The dependences inside a subnest, and the orders that they allow."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import pymbolic.primitives as p
from pytools.graph import compute_sccs, compute_topological_order

from loopwright.common.errors import IllegalStep
from loopwright.ir.linear import Expr, Linear, substituted
from loopwright.ir.polyhedra import Region
from loopwright.ir.polyhedra.scheduler import Edge, Order, Row, SchedulerGaveUp, Unit, scheduled
from loopwright.ir.tags import Independent
from loopwright.transforms.legality.events import compared, event, precedes, same_element, where
from loopwright.transforms.legality.hazards import Hazard
from loopwright.transforms.legality.lifetimes import lifetime
from loopwright.transforms.legality.timeline import Touch
from loopwright.transforms.reordering.pieces import Piece, Subnest


def touches_of(nest: Subnest, pieces: Sequence[Piece]) -> dict[str, list[Touch]]:
    ids = {piece.insn.id for piece in pieces}
    found = {name: [t for t in touches if t.insn.id in ids] for name, touches in nest.line.touches.items()}
    return {name: touches for name, touches in sorted(found.items()) if any(t.access.is_write for t in touches)}


def scratch(nest: Subnest, pieces: Sequence[Piece]) -> dict[str, frozenset[str]]:
    """The private and local temporaries that `pieces` write, with the loops in which each starts afresh."""
    return {name: lifetime(nest.line, name) for name in touches_of(nest, pieces) if nest.line.owners(name)}


def dependence(nest: Subnest, one: Touch, other: Touch, outer: Collection[str]) -> Hazard | None:
    """Where `other` must wait for `one`, within one iteration of the loops `outer`."""
    if not (one.access.is_write or other.access.is_write):
        return None
    if Independent(one.access.name) in nest.knl.tags:
        outer = one.insn.within_inames & other.insn.within_inames
    x, y = event(nest.line, one, "1"), event(nest.line, other, "2")
    points = x.region & y.region & where(same_element(x, y), *compared(x, "==", y, sorted(outer)), precedes(x, y))
    return None if points.is_empty else Hazard("order", x, y, points)


def components(nest: Subnest, iname: str) -> tuple[list[set[str]], Hazard | None]:
    """The statements of a loop in the most groups that can run one after another, and a dependence that runs back."""
    pieces, outer = [piece for piece in nest.pieces if iname in piece.path], nest.around(iname)
    position = {piece.insn.id: at for at, piece in enumerate(pieces)}
    later: dict[str, set[str]] = {id_: set() for id_ in position}
    lifetimes, backward = scratch(nest, pieces), None
    for name, touches in touches_of(nest, pieces).items():
        for one, other in itertools.permutations(touches, 2):
            first, second = one.insn.id, other.insn.id
            if first == second or second in later[first]:
                continue
            if iname in lifetimes.get(name, ()):
                later[first].add(second)
            elif hazard := dependence(nest, one, other, outer):
                later[first].add(second)
                backward = backward or (hazard if position[second] < position[first] else None)
    groups = {min(map(position.__getitem__, ids)): set(ids) for ids in compute_sccs(later)}
    home = {id_: at for at, ids in groups.items() for id_ in ids}
    graph = {at: {home[second] for first in ids for second in later[first]} - {at} for at, ids in groups.items()}
    return [groups[at] for at in compute_topological_order(graph, key=lambda at: at)], backward


class Graph:
    """A subnest as isl's scheduler sees it. Statements that pass values in private scratch stay together."""

    def __init__(self, nest: Subnest, operations: int) -> None:
        self.nest, self.operations = nest, operations
        self._scratch = {name: loops for name, loops in scratch(nest, nest.pieces).items() if loops & nest.loops}
        whole = {max(loops & nest.loops, key=nest.s._order.index) for loops in self._scratch.values()}

        def key(piece: Piece) -> tuple[tuple[str, ...], str]:
            depth = next((at + 1 for at, iname in enumerate(piece.path) if iname in whole), 0)
            return (piece.path[:depth], "") if depth else (piece.path, piece.insn.id)

        self.members: dict[Unit, list[Piece]] = {}
        for (loops, id_), group in itertools.groupby(nest.pieces, key=key):
            pieces = list(group)
            points = pieces[0].points if id_ else nest.s._domains.region((*nest.outer, *loops))
            self.members[Unit(loops, points & nest.s._domains.assumptions)] = pieces
        self.unit_of = {piece.insn.id: unit for unit, pieces in self.members.items() for piece in pieces}

    def _dependences(self) -> Iterator[Hazard]:
        for name, touches in touches_of(self.nest, self.nest.pieces).items():
            for one, other in itertools.product(() if name in self._scratch else touches, repeat=2):
                if hazard := dependence(self.nest, one, other, self.nest.outer):
                    yield hazard

    @cached_property
    def edges(self) -> list[tuple[Edge, Hazard]]:
        found = []
        for hazard in self._dependences():
            first, second = self.unit_of[hazard.first.insn.id], self.unit_of[hazard.second.insn.id]
            kept = {*(f"{i}#1" for i in (*self.nest.outer, *first.loops)), *(f"{i}#2" for i in second.loops)}
            pairs = hazard.points.without({name for name in hazard.points.all_names if "#" in name} - kept)
            pairs = pairs.renamed({f"{iname}#1": iname for iname in self.nest.outer})
            if first is second:
                pairs -= where(*compared(hazard.first, "==", hazard.second, first.loops))
            edge = Edge(first, second, pairs, "first" if hazard.first.access.is_write else "second")
            is_whole = all(len(self.members[unit]) == 1 for unit in (first, second))
            is_plain = is_whole and all(end.is_exact and not end.access.summed for end in (hazard.first, hazard.second))
            found.append((edge if is_plain else replace(edge, chained=None), hazard))
        return found

    def order(self, *, also: Sequence[Edge] = (), fused: bool = False) -> Order:
        edges = [edge for edge, _ in self.edges]
        return scheduled(list(self.members), edges, self.operations, also=also, fused=fused)

    def band(self, inames: Sequence[str]) -> dict[str, Row]:
        """Rows along which all the statements can be tiled, by the loop of `inames`' statement that each follows."""
        unit = self.deepest_in(inames)
        rows = by_loop(self.order(fused=True).rows, unit)
        if missing := [iname for iname in inames if iname not in rows]:
            why = self._obstacle(missing[0], is_forward=False)
            raise IllegalStep(f"no skew or shift lets tiles cut loop {missing[0]}{why}")
        return rows

    def mirror(self, rows: dict[str, Row], iname: str) -> Row:
        """A row that falls along `iname` where `rows[iname]` rises. The two bound a diamond."""
        also = []
        for unit in self.members:  # isl is told that each iteration waits for its neighbours further up the row.
            ways = [(row[unit], "<" if name == iname else "==") for name, row in rows.items()]
            pairs = where(*(p.Comparison(_change(form, unit), way, 0) for form, way in ways))
            ends = (unit.points.renamed({i: f"{i}#{mark}" for i in unit.loops}) for mark in "12")
            also.append(Edge(unit, unit, Region.all_of([pairs, *ends])))
        unit = self.deepest_in([iname])
        try:
            found = by_loop(self.order(also=also, fused=True).rows, unit).get(iname)
        except SchedulerGaveUp:
            found = None
        if found is None or found[unit].weight(iname) * rows[iname][unit].weight(iname) > 0:
            why = self._obstacle(iname, is_forward=True)
            raise IllegalStep(f"diamonds need iterations of {iname} that can start together{why}")
        return found

    def deepest_in(self, inames: Sequence[str]) -> Unit:
        if units := [unit for unit in self.members if set(inames) <= set(unit.loops)]:
            return max(units, key=lambda unit: len(unit.loops))
        for piece in (piece for piece in self.nest.pieces if set(inames) <= set(piece.path)):
            loop = self.unit_of[piece.insn.id].loops[-1]
            names = ", ".join(name for name, loops in self._scratch.items() if loop in loops)
            raise IllegalStep(f"each iteration of {loop} keeps its values in {names}. Use `expand` on that first.")
        raise IllegalStep(f"no statement lies in all of the loops {', '.join(inames)}")

    def _obstacle(self, iname: str, *, is_forward: bool) -> str:
        """Two iterations that stand in the way: with a dependence that runs along the loop, or far back along it."""
        found = []
        for edge, hazard in self.edges:
            ours, theirs = edge.first.loops, edge.second.loops
            depth = (ours if iname in ours else theirs).index(iname) if iname in (*ours, *theirs) else len(ours)
            if depth < min(len(ours), len(theirs)):
                x, y = hazard.first, hazard.second
                step = Linear.of(y[theirs[depth]]) - x[ours[depth]]
                outside = compared(x, "==", y, set(ours[:depth]).intersection(theirs)) if is_forward else []
                points = hazard.points & where(p.Comparison(step.expr, ">" if is_forward else "<", 0), *outside)
                found += [] if points.is_empty else [(points.interval(step) is None, replace(hazard, points=points))]
        found = found or [(False, hazard) for edge, hazard in self.edges if edge.first is not edge.second]
        return f": {max(found, key=lambda pair: pair[0])[1].text()}" if found else ""


def _change(form: Linear, unit: Unit) -> Expr:
    """From the first to the second of two iterations of a unit."""
    before, after = (substituted(form.expr, {i: p.Variable(f"{i}#{mark}") for i in unit.loops}) for mark in "12")
    return (Linear.of(after) - before).expr


def by_loop(rows: Sequence[Row], unit: Unit) -> dict[str, Row]:
    """Each row under the name of the innermost loop of `unit` that moves it, and that no earlier row has taken."""
    found: dict[str, Row] = {}
    for row in rows:
        if free := [iname for iname in unit.loops if iname not in found and row[unit].weight(iname)]:
            found[free[-1]] = row
    return found
