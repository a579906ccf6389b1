"""A simple model of traffic and reuse, which ranks the ways to run a nest."""

from __future__ import annotations

import math
from collections.abc import Sequence

from loopwright.backends.device import Device
from loopwright.kernels.planning.blocks import blocks_of, near_bytes
from loopwright.kernels.planning.derived.structure import Nest
from loopwright.kernels.planning.derived.work import FAR, Body, Use

_LOAD, _GATHER, _SCATTER = 0.5, 1.2, 2.0
"""Cycles for a scalar or a whole vector, and for each lane that goes by itself."""

_SHORT = 4


def lane_choices(nest: Nest, width: int, *, can_pack: bool) -> list[tuple[float, tuple[str, ...]]]:
    """Sets of loops to run side by side, with their costs, the cheapest first. The empty set is scalar code.

    A set is one loop around the whole nest, or one inner loop for each body.
    """
    choices = [(), *((iname,) for iname in nest.band if not (can_pack and nest.computed))]
    inner: list[str] = []
    nested: set[str] = set()  # The loops that lie inside or around one of those.
    for body in sorted(nest.bodies, key=nest.cycles, reverse=True):
        apart = [i for i in nest.inner(body) if i in nest.free and i not in nested]
        best = min([None, *apart], key=lambda iname: _cost(nest, body, iname, width, can_pack))
        inner += [best] if best else []
        nested.update(*(other.loops for other in nest.bodies if best in other.loops))
    if not inner:
        inner = [iname for iname in nest.inner(nest.hot) if iname in nest.free][-1:]
    choices += [tuple(sorted(inner, key=nest.loops.index))] * bool(inner)

    def total(lanes: tuple[str, ...]) -> float:
        return sum(_cost(nest, body, lane_of(body, lanes), width, can_pack) for body in nest.bodies)

    return sorted((total(lanes), lanes) for lanes in choices if all(nest.extents[iname] > 1 for iname in lanes))


def lane_of(body: Body, lanes: Sequence[str]) -> str | None:
    return next((iname for iname in lanes if iname in body.loops), None)


def _cost(nest: Nest, body: Body, lane: str | None, width: int, can_pack: bool) -> float:
    count, inner = nest.count(body.loops), nest.inner(body)
    extent = nest.extents[lane] if lane else 1
    filled = extent / (blocks_of(extent, width) + 0.5 * (lane in nest.computed))
    cost = count * (body.cycles + 0.25) / filled
    is_tiled = lane in nest.band and bool(inner) and len(nest.band) > 1
    for use in body.uses:
        is_hoisted = use.strides.keys().isdisjoint(inner)
        visits = nest.count(body.loops.difference(inner)) if is_hoisted else count
        elements = nest.footprint(use) // use.itemsize
        is_shared = is_tiled and not use.is_write and visits >= 4 * elements
        each = _LOAD / filled * (0.4 if is_shared else 1)
        if lane in nest.band and nest.computed & use.strides.keys():
            each = _GATHER
        elif lane and use.strides.get(lane, 0) > 1:
            apart = _SCATTER * (4 if can_pack and use.strides[lane] >= FAR else 1) if use.is_write else _GATHER
            can_share = can_pack and is_shared and use.strides[lane] % FAR != 0
            each = each + 2 * apart * elements / visits if can_share else apart
        cost += visits * each
    if lane in nest.summed:
        cost += nest.count(body.loops - nest.summed) * 0.7 * width
    return cost


def row_loop(nest: Nest, lanes: Sequence[str]) -> str | None:
    """The parallel loop whose iterations, side by side, share the most loads. Failing that, the closest in memory."""
    hot, lane = nest.hot, lane_of(nest.hot, lanes)
    options = [i for i in nest.band if i not in lanes and i not in short_loops(nest, lane) and nest.extents[i] > 1]

    def merit(iname: str) -> tuple[float, float]:
        shared = sum(1.0 if lane in use.strides else 0.5 for use in moving(nest) if iname not in use.strides)
        return shared, -min((use.strides.get(iname, math.inf) for use in hot.uses), default=0)

    return max(options, key=merit, default=None)


def short_loops(nest: Nest, lane: str | None) -> list[str]:
    """A short parallel loop, such as one over three components, that a tile along `lane` holds whole."""
    if lane not in nest.band or not nest.inner(nest.hot):
        return []
    return [i for i in nest.band if i != lane and i in nest.constant and 1 < nest.extents[i] <= _SHORT][-1:]


def moving(nest: Nest) -> list[Use]:
    """The accesses that the hottest bodies make anew in their inner loops."""
    bodies = [body for body in nest.bodies if 8 * nest.cycles(body) >= nest.cycles(nest.hot)]
    return [use for body in bodies for use in body.uses if not use.strides.keys().isdisjoint(nest.inner(body))]


def is_product(nest: Nest, lane: str | None, row: str | None) -> bool:
    """Whether the rows of a tile share vectors, and its vectors share scalars."""
    has_vectors = any(lane in use.strides and row not in use.strides for use in moving(nest))
    return row is not None and lane in nest.band and has_vectors and is_shared_along(nest, lane)


def is_shared_along(nest: Nest, iname: str | None) -> bool:
    return iname is not None and any(iname not in use.strides for use in moving(nest))


def by_traffic(nest: Nest, inames: Sequence[str], device: Device) -> list[str]:
    """Outermost first: the loops that would stream the least again in each iteration, then the widest strides."""
    uses = [(use, nest.footprint(use)) for body in nest.bodies for use in body.uses]

    def key(iname: str) -> tuple[int, float]:
        again = sum(size for use, size in uses if iname not in use.strides and size > near_bytes(device))
        spread = sum(size * math.log2(1 + use.strides.get(iname, 0)) * (1 + use.is_write) for use, size in uses)
        return again * (nest.extents[iname] - 1), -spread

    return sorted(inames, key=key)
