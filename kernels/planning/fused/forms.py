"""Bring a chain to the form in which it is tiled: with what is cheap recomputed, and what is pointwise fused."""

from __future__ import annotations

import copy
import dataclasses
import math
import re
from collections.abc import Sequence, Set
from functools import partial

import pymbolic.primitives as p

from loopwright.common.errors import Error
from loopwright.ir.linear import Expr
from loopwright.ir.statements import subexpressions, uses_of, value_of
from loopwright.kernels.planning.blocks import near_bytes
from loopwright.kernels.planning.derived.attempt import Attempt
from loopwright.kernels.planning.derived.choices import schemes
from loopwright.kernels.planning.derived.scheme import Scheme
from loopwright.kernels.planning.derived.structure import Nest, Structure
from loopwright.kernels.planning.derived.work import FAR, bodies_of
from loopwright.kernels.planning.fused.chains import Candidates, ids_of, levels_of
from loopwright.kernels.planning.fused.shapes import Shapes
from loopwright.kernels.planning.fused.tiles import tiled
from loopwright.transforms.fusion.stages import Stage
from loopwright.transforms.legality.timeline import GLOBAL, Timeline
from loopwright.transforms.schedule import Schedule
from loopwright.transforms.steps.storage import can_share, memories

Plan = tuple[Structure, list[list[Scheme]]]
"""A form, in which each chain counts as one nest, and the schemes for each nest."""

_IN_MEMORY = 24.0
"""What it costs to store a value, in the cycles of `Body`, beyond a load for each read."""

_IN_TILE = 8.0, 1.0
"""The same for a tile, which varies with the CPU. There is a form for each."""

_LOAD, _GATHER, _CALL = 0.5, 4.0, 20.0
_WORTH_A_TRY = 0.6
_MOST_NODES = 800
_MOST_REPEATS = 30


def plans(structure: Structure) -> list[Plan]:
    """The forms that pass less through memory than `structure` does, the most promising first."""
    if len(structure.nests) < 2 and not any(each.shape for each in structure.s._flat.temporary_variables.values()):
        return []
    try:
        return _plans(structure)
    except Error:  # The nests can still run one by one.
        return []


def _plans(structure: Structure) -> list[Plan]:
    found, sparing = list[Plan](), _recomputed(_with_own_scalars(structure), _IN_TILE[1])
    for form in dict.fromkeys([_recomputed(sparing, _IN_TILE[0]), sparing]):
        plan = _planned(fused := _pointwise(form))
        found += [plan] if plan[0].s is not structure.s or plan[0].nests != structure.nests else []
        if len(found) == 1 and (turned := _turned(fused)):
            found.insert(int(turned[0] < 1), turned[1])
    return found


def _after(structure: Structure, attempt: Attempt) -> Structure:
    return structure if attempt.s is structure.s else Structure(attempt.s)


def _with_own_scalars(structure: Structure) -> Structure:
    """A scalar that several nests use in turn would tie their iterations together."""
    attempt = Attempt(structure.s)
    for level in (each.level for each in levels_of(structure)):
        sharing = [stage for stage in level.stages if any(len(level.users(name)) > 1 for name in level.own(stage))]
        if sharing:
            span = level.stages[level.stages.index(sharing[0]) : level.stages.index(sharing[-1]) + 1]
            attempt.tried("", Schedule.fuse_nests, ids_of(span), {})
    return _after(structure, attempt)


def _recomputed(structure: Structure, in_tile: float) -> Structure:
    """Inline arrays, from the last to the first, so that each is weighed with the reads that it will really have."""
    refused: set[str] = set()
    while True:
        attempt = Attempt(structure.s)
        for each in levels_of(structure):
            names = sorted(each.temporaries(), key=lambda name: -each.level.stages.index(each.users(name)[0]))
            for name in (name for name in names if name not in refused and attempt.s is structure.s):
                if (scalars := _is_cheap(each, name, in_tile)) is not None:
                    attempt.tried("", _inlined, [*scalars, name])
                refused.add(name)
        if attempt.s is structure.s:
            return structure
        structure = Structure(attempt.s)


def _inlined(s: Schedule, names: Sequence[str]) -> Schedule:
    for name in names:
        s = s.inline(name)
    return s


def _is_cheap(candidates: Candidates, name: str, in_tile: float) -> list[str] | None:
    """If an array costs less to recompute than to store, the scalars that go into it."""
    s, (producer, *readers) = candidates.s, candidates.users(name)
    knl, writers = s._flat, s._flat.writer_map()
    if not readers or len(writers[name]) > 1 or producer not in candidates.nests:
        return None
    needed, insns = {name}, []
    for insn in reversed(producer.insns):
        if needed.intersection(insn.assignee_var_names()):
            insns.append(insn)
            needed |= insn.read_dependency_names() & candidates.level.own(producer).keys()
    stages = candidates.closed([producer, *readers])
    if any(insn.reduction_inames() for insn in insns) or candidates.pointwise(stages):
        return None
    reads = [(insn, access) for insn, access in uses_of(knl, name) if not access.is_write]
    if len(reads) * sum(1 for insn in insns for _ in subexpressions(value_of(insn))) > _MOST_NODES:
        return None

    def count(loops: frozenset[str]) -> int:
        return math.prod(Attempt(s).extent(iname, 16) for iname in loops.difference(candidates.level.outer))

    repeats = sum(count(loops) for loops, _ in {(a.inames, a.index) for _, a in reads}) / count(insns[0].within_inames)
    bodies = bodies_of(s, insns)
    loads = [use for body in bodies for use in body.uses if not use.is_write]
    parts = list(subexpressions(tuple(map(value_of, insns))))
    cycles = sum(body.cycles for body in bodies) + _CALL * sum(map(_is_slow, parts))
    uses = (use for stage in readers for body in bodies_of(s, stage.insns) for use in body.uses if use.array == name)
    read = _GATHER if any(1 not in use.strides.values() for use in uses) else _LOAD
    once = cycles + sum(_GATHER if FAR in use.strides.values() else _LOAD for use in loads)
    again = cycles + sum(_GATHER if FAR in use.strides.values() else read for use in loads)
    is_near = candidates.bytes_of(name) <= near_bytes(s.device) or _shapes(candidates, stages, name)
    price = in_tile if is_near else _IN_MEMORY
    is_cheap = repeats <= _MOST_REPEATS and repeats * again <= once + price + repeats * read
    return [insn.assignee_var_names()[0] for insn in reversed(insns[1:])] if is_cheap else None


def _is_slow(part: Expr) -> bool:
    """Whether it is a function that takes a polynomial, and not one instruction."""
    is_quick = isinstance(part, p.Call) and re.match(r"f?(min|max|abs)|sqrt", str(getattr(part.function, "name", "")))
    return isinstance(part, p.Call) and not is_quick


def _pointwise(structure: Structure) -> Structure:
    attempt = Attempt(structure.s)
    for each in levels_of(structure):
        outputs = sorted(each.level.line.touches.keys() & structure.s._flat.arg_dict.keys())
        # A nest that overwrites an input could keep the one that it joins out of a chain.
        chained = {stage for chain in _chains(each) for stage in chain} if outputs else set()
        links = [name for name in outputs if len(each.users(name)) > 1 and chained.isdisjoint(each.users(name))]
        for group in each.grouped([*each.temporaries(), *links], partial(_is_pointwise, each)):
            if (tiling := each.pointwise(group)) and (len(group) > 1 or each.saves_memory(tiling)):
                tile = {direction.iname: 1 for direction in tiling.directions}
                attempt.tried("", Schedule.fuse_nests, ids_of(group), tile)
    return _after(structure, attempt)


def _is_pointwise(candidates: Candidates, stages: Sequence[Stage], _: str) -> bool:
    return candidates.pointwise(stages) is not None


def _turned(structure: Structure) -> tuple[float, Plan] | None:
    """A plan with vectors across elements, and its likely gain. A first stage copies each input into the tile."""
    attempt, gains, turned = Attempt(structure.s), [], set[str]()
    knl = structure.s._flat
    for each in (each for each in levels_of(structure) if not each.level.outer):
        for stages in _chains(each):
            if (shapes := _shapes(each, stages)) and (gain := shapes.turning_gain()) > _WORTH_A_TRY:
                ids, loops = {id_ for stage in stages for id_ in stage.ids}, set(shapes.directions[0].loops.values())
                for name in sorted(knl.arg_dict.keys() - knl.get_written_variables()):
                    uses = uses_of(knl, name)
                    is_own = all(
                        insn.id in ids and access.index and str(access.index[0]) in loops for insn, access in uses
                    )
                    if is_own and (len(uses) > 1 or any(access.summed for _, access in uses)):
                        attempt.tried("", _copied, name, attempt.name(f"{name}_copy"))
                gains.append(gain)
                turned |= ids
    return (max(gains), _planned(_after(structure, attempt), turned)) if gains else None


def _copied(s: Schedule, array: str, name: str) -> Schedule:
    s, before = s.layout(array, name=name), s._knl.all_inames()
    return s.tag(**dict.fromkeys(sorted(s._knl.all_inames() - before)))


def _shapes(
    candidates: Candidates, stages: Sequence[Stage], name: str | None = None, *, is_turned: bool = False
) -> Shapes | None:
    """If they can run in tiles, in which the array `name` is contracted."""
    tiling = candidates.tiling(stages)
    if tiling is None or not candidates.saves_memory(tiling) or (name and name not in tiling.gone):
        return None
    shapes = Shapes(candidates, tiling, is_turned)
    return shapes if shapes.cost < math.inf else None


def _chains(candidates: Candidates) -> list[list[Stage]]:
    """Stages join while the memory that they save outweighs what their halos and smaller tiles cost."""
    near = near_bytes(candidates.s.device) // 2

    def traffic(stages: Sequence[Stage], gone: Set[str] = frozenset()) -> float:
        moved: dict[tuple[str, bool], int] = {}
        for nest in map(candidates.nests.__getitem__, stages):
            for use in (use for body in nest.bodies for use in body.uses if use.array not in gone):
                if candidates.bytes_of(use.array) > near:
                    key = use.array, use.is_write
                    moved[key] = max(moved.get(key, 0), nest.footprint(use) // use.itemsize * (1 + use.is_write))
        return _IN_MEMORY / 3 * sum(moved.values())

    def gains(stages: list[Stage], name: str) -> bool:
        if not (shapes := _shapes(candidates, stages, name)):
            return False
        parts = [part for part in costs if part <= set(stages)]
        cost = shapes.cost * shapes.work + traffic(stages, shapes.tiling.gone)
        if cost >= sum(map(costs.__getitem__, parts)):
            return False
        for part in parts:
            del costs[part]
        costs[frozenset(stages)] = cost
        return True

    costs = {frozenset([stage]): nest.work + traffic([stage]) for stage, nest in candidates.nests.items()}
    return candidates.grouped(candidates.temporaries(), gains)


def _planned(structure: Structure, turned: Set[str] = frozenset()) -> Plan:
    """`turned` are the statements whose vectors run across elements."""
    attempt, chains = Attempt(structure.s), []
    for each in levels_of(structure):
        for stages in _chains(each):
            is_gathered = not any(each.level.around(stages))
            if is_gathered or attempt.tried("", Schedule.fuse_nests, ids_of(stages), {}):
                chains.append(frozenset().union(*(stage.ids for stage in stages)))
    _reuse_storage(attempt, chains)
    structure, found = _after(structure, attempt), {}
    nests = list(structure.nests)
    for each in levels_of(structure):
        for ids in chains:
            stages = each.level.holding(ids)
            is_own = sum(len(stage.ids) for stage in stages) == len(ids) and each.nests.keys() >= set(stages)
            if (
                is_own
                and not any(each.level.around(stages))
                and (shapes := _shapes(each, stages, is_turned=bool(ids & turned)))
            ):
                parts = list(shapes.nests.values())
                if ways := tiled(whole := _as_one(parts), shapes):
                    at = nests.index(parts[0])
                    nests[at : at + len(parts)], found[whole] = [whole], ways
    planned = copy.copy(structure)
    planned.nests = nests
    return planned, [ways for nest in nests if (ways := found.get(nest) or schemes(structure.s, nest))]


def _reuse_storage(attempt: Attempt, chains: Sequence[frozenset[str]]) -> None:
    """Of the temporaries that stay whole."""
    s = attempt.s
    line = Timeline(s._flat, s._domains, s._order)
    users = {name: {touch.insn.id for touch in touches} for name, touches in line.touches.items()}
    whole = [name for name, ids in users.items() if not any(ids <= chain for chain in chains) and can_share(line, name)]
    for memory in memories(line, [name for name in whole if line.space(name) == GLOBAL], chains):
        if len(memory.names) > 1:
            attempt.tried("", Schedule.reuse_storage, ",".join(memory.names))


def _as_one(nests: Sequence[Nest]) -> Nest:
    return dataclasses.replace(
        nests[-1],
        statements=tuple(id_ for nest in nests for id_ in nest.statements),
        extents={iname: extent for nest in nests for iname, extent in nest.extents.items()},
        bodies=tuple(body for nest in nests for body in nest.bodies),
    )
