"""Ask isl's scheduler for an order of some statements that keeps their dependences, and can be tiled."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import islpy as isl
import pymbolic.primitives as p
from loopy.symbolic import aff_to_expr

from loopwright.common.errors import IllegalStep
from loopwright.ir.linear import Linear, substituted
from loopwright.ir.polyhedra.regions import Region

OPERATIONS = 200_000
"""isl's allocations and pivots for one order. Unlike seconds, they are the same on every machine."""

_LARGEST_WEIGHT, _LARGEST_SHIFT = 8, 64
_PARAM, _IN, _OUT, _SET = isl.dim_type.param, isl.dim_type.in_, isl.dim_type.out, isl.dim_type.set


class SchedulerGaveUp(IllegalStep):
    """isl found no order within its limit."""


@dataclass(frozen=True, eq=False)
class Unit:
    """What is ordered as a whole: a statement, or the body of a loop."""

    loops: tuple[str, ...]
    points: Region
    """Any other variable is the same for all units."""


@dataclass(frozen=True)
class Edge:
    """Iterations of `second` that must follow some of `first`."""

    first: Unit
    second: Unit
    pairs: Region
    """The loops of `first` are named `NAME#1`, and those of `second` are named `NAME#2`."""
    chained: Literal["first", "second"] | None = None
    """A side whose iterations other edges keep in order, so that only the nearest of them counts."""


Row = Mapping[Unit, Linear]
"""The value of one new loop at the iterations of each unit."""


@dataclass(frozen=True)
class Order:
    """Loops that may nest in any order and be tiled, and what runs inside them, one after the other."""

    rows: tuple[Row, ...]
    inside: tuple[Order | Unit, ...]


def scheduled(
    units: Sequence[Unit], edges: Sequence[Edge], operations: int, *, also: Sequence[Edge] = (), fused: bool = False
) -> Order:
    """An order in which the ends of `edges` lie close together. `also` only has to be kept.

    With `fused`, even units that no edges join share their outermost loops where they can.
    """
    context = isl.Context()
    context.set_schedule_whole_component(1)
    context.set_schedule_max_coefficient(_LARGEST_WEIGHT)
    context.set_schedule_max_constant_term(_LARGEST_SHIFT)
    context.set_max_operations(operations)
    text = _Text(context, units, [*edges, *also])
    try:
        near = text.of_edges(edges)
        constraints = isl.ScheduleConstraints.on_domain(text.of_units()).set_proximity(near)
        constraints = constraints.set_validity(near.union(text.of_edges(also)))
        if fused:  # A condition with nothing that depends on it only joins the units.
            links = [Edge(units[0], unit, Region.all_of([])) for unit in units[1:]]
            constraints = constraints.set_conditional_validity(text.of_edges(links), text.of_edges([]))
        else:
            constraints = constraints.set_coincidence(near)
        context.reset_operations()
        root = constraints.compute_schedule().get_root()
    except isl.Error:
        raise SchedulerGaveUp(f"isl's scheduler found no order within {operations} operations") from None
    finally:
        context.set_max_operations(0)
    order = text.read(root.child(0), list(units))
    return order if isinstance(order, Order) else Order((), (order,))


class _Text:
    """isl's options belong to a context, and only text passes between two. It has stand-ins for the names."""

    def __init__(self, context: isl.Context, units: Sequence[Unit], edges: Sequence[Edge]) -> None:
        self._context = context
        self._units = {unit: f"S{at}" for at, unit in enumerate(units)}
        names = {name for unit in units for name in unit.points.names.difference(unit.loops)}
        names |= {name for edge in edges for name in edge.pairs.names if "#" not in name}
        self._shared = {name: f"p{at}" for at, name in enumerate(sorted(names))}

    def _set(self, region: Region, loops: Sequence[str]) -> isl.Set:
        own = {iname: f"x{at}" for at, iname in enumerate(loops)}
        region = region.without(region.all_names - own.keys() - self._shared.keys()).renamed(own | self._shared)
        return region.over(list(own.values()))

    def of_units(self) -> isl.UnionSet:
        union = isl.UnionSet.read_from_str(self._context, "{ }")
        for unit, name in self._units.items():
            points = self._set(unit.points, unit.loops).set_tuple_name(name)
            union = union.union(isl.UnionSet.read_from_str(self._context, str(points)))
        return union

    def of_edges(self, edges: Sequence[Edge]) -> isl.UnionMap:
        union = isl.UnionMap.read_from_str(self._context, "{ }")
        for edge in edges:
            loops = [*(f"{iname}#1" for iname in edge.first.loops), *(f"{iname}#2" for iname in edge.second.loops)]
            pairs = isl.Map.from_range(self._set(edge.pairs, loops)).move_dims(_IN, 0, _OUT, 0, len(edge.first.loops))
            pairs = pairs.set_tuple_name(_IN, self._units[edge.first]).set_tuple_name(_OUT, self._units[edge.second])
            self._context.reset_operations()
            own = isl.UnionMap.read_from_str(self._context, str(pairs))
            if edge.chained:  # Constant distances are far quicker to schedule.
                own = own.reverse().lexmax().reverse() if edge.chained == "first" else own.lexmin()
            union = union.union(own)
        return union

    def read(self, node: isl.ScheduleNode, units: list[Unit]) -> Order | Unit:
        kind = node.get_type()
        if kind == isl.schedule_node_type.band:
            rows = node.band_get_partial_schedule()
            found = tuple(self._row(rows.get_union_pw_aff(at), units) for at in range(node.band_n_member()))
            inside = (self.read(node.child(0), units),)
            if node.band_get_permutable():
                return Order(found, inside)
            for row in reversed(found):
                inside = (Order((row,), inside),)
            return inside[0]
        if kind == isl.schedule_node_type.leaf:
            return units[0] if len(units) == 1 else Order((), tuple(units))
        parts = []
        for child in map(node.child, range(node.n_children())):
            kept: list[isl.Set] = []
            child.filter_get_filter().foreach_set(kept.append)
            names = {points.get_tuple_name() for points in kept}
            parts.append(self.read(child.child(0), [unit for unit in units if self._units[unit] in names]))
        return Order((), tuple(parts))

    def _row(self, row: isl.UnionPwAff, units: list[Unit]) -> Row:
        parts: list[isl.PwAff] = []
        row.foreach_pw_aff(parts.append)
        values = {part.get_domain_space().get_tuple_name(_SET): part.get_pieces() for part in parts}
        found = {}
        for unit in units:
            (_, value), *others = values[self._units[unit]]
            if others:
                raise SchedulerGaveUp("isl's scheduler found only an order that is not affine")
            names = {stand_in: name for name, stand_in in self._shared.items()}
            for at, iname in enumerate(unit.loops):
                value, names[f"x{at}"] = value.set_dim_name(_IN, at, f"x{at}"), iname
            expr = substituted(aff_to_expr(value), {old: p.Variable(new) for old, new in names.items()})
            found[unit] = Linear.of(expr) + 0
        return found
