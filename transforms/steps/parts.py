"""The step that cuts a large kernel into parts, and transforms each by itself."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import loopy as lp

from loopwright.common.errors import IllegalStep, StepError, unknown
from loopwright.ir.interface import parts_of, size_names
from loopwright.ir.parts.joining import Part, joined
from loopwright.ir.parts.shapes import shape_of_kernel
from loopwright.ir.parts.whole import Block, Whole
from loopwright.ir.prepare import flattened, quiet_loopy
from loopwright.ir.variables import declared_dtype
from loopwright.transforms.kernel import names_of
from loopwright.transforms.legality.review import watched
from loopwright.transforms.step import Chosen, Steps

if TYPE_CHECKING:
    from loopwright.transforms.schedule import Schedule

_RUN = 16
"""So many of the nests that no part names share a launch. A store finds large kernels by this cut, so it must stay."""


def in_parts(s: Schedule, *parts: tuple[Any, ...]) -> Chosen:
    """Give regions of the kernel launches and steps of their own. Each of `parts` is a recipe, and then its regions.

        s.in_parts((vectors, "a,b", "d,e"))

        a: t[i] = f(x[i])           vectors(a, b)
        b: u[j] = g(t[j])           ... next launch ...
        c: v[k] = u[p[k]]     ->    c
        d: w[l] = f(v[l])           ... next launch ...
        e: y[m] = g(w[m])           vectors(d, e), which is the same device function

    A region is named by statements, each of which brings its whole nest. The recipe runs once, on a kernel of the first
    region alone, so the others must differ from that only in their names.
    """
    whole = whole_of(s)
    homes = {id_: at for at, block in enumerate(whole.blocks) for id_ in block.statements}
    made: dict[frozenset[int], Part] = {}
    recorded, taken = [], set[int]()
    for entry in parts:
        if not isinstance(entry, tuple) or len(entry) < 2 or not callable(entry[0]):
            raise StepError(f'expected a recipe and then its regions, such as (recipe, "a,b", "c,d"), not {entry!r}')
        regions = [names_of(region) for region in entry[1:]]
        groups = [_blocks_named(region, homes, taken) for region in regions]
        units = [whole.part(group) for group in groups]
        model, steps = _transformed(part_schedule(s, units[0]), entry[0])
        first = shape_of_kernel(units[0].default_entrypoint)
        for region, group, unit in zip(regions, groups, units, strict=True):
            shape = first if unit is units[0] else shape_of_kernel(unit.default_entrypoint)
            if shape.key != first.key:
                raise StepError(f"the region of {region[0]} differs from that of {regions[0][0]} in more than names")
            names = {name: name for name in _names(unit)} | dict(zip(first.names, shape.names, strict=True))
            names = {name: names[name] for name in _names(units[0])}
            made[group] = Part(model, names, dict(zip(first.ids, shape.ids, strict=True)))
        recorded.append((steps, *regions))
    unit, listed = joined(whole, [made.get(group) or _as_it_is(whole.part(group)) for group in _order(whole, [*made])])
    # The parts have been checked one by one, and the order between them is that of the kernel's dependencies.
    done = watched(s._with(unit)._noting(_legal=None))
    return Chosen(done._noting(_parts=tuple(listed)), {}, tuple(recorded))


def whole_of(s: Schedule) -> Whole:
    s = s._started()
    with quiet_loopy(StepError):
        if separate := parts_of(s._knl):
            raise IllegalStep(f"{min(separate)} has `sep` axes, so the kernel cannot be cut into parts")
        return Whole(flattened(s._finished))


def part_schedule(s: Schedule, unit: lp.TranslationUnit) -> Schedule:
    """With no steps, and with the sizes and the device of `s`."""
    own = size_names(unit.default_entrypoint)
    return type(s)(unit, {name: value for name, value in s.sizes.items() if name in own}, s._device)


def _names(unit: lp.TranslationUnit) -> frozenset[str]:
    return frozenset(unit.default_entrypoint.all_variable_names())


def _blocks_named(region: Sequence[str], homes: dict[str, int], taken: set[int]) -> frozenset[int]:
    if not region:
        raise StepError("a region needs at least one statement")
    for id_ in region:
        if id_ not in homes:
            raise StepError(unknown("statement", id_, homes))
        if homes[id_] in taken:
            raise IllegalStep(f"the nest of statement {id_} is in two regions")
    taken.update(group := frozenset(homes[id_] for id_ in region))
    return group


def _transformed(start: Schedule, recipe: Callable[[Schedule], Any]) -> tuple[lp.TranslationUnit, Steps]:
    done = recipe(start)
    if not isinstance(done, type(start)) or done._origin is not start._origin:
        raise StepError("the recipe of a part must return the Schedule that it is given, after its steps")
    if any(step.name == "in_parts" for step in done.steps):
        raise StepError("a part cannot be cut into parts again")
    before, after = (_interface(each._knl) for each in (start, done))
    if changed := sorted(name for name in before.keys() | after.keys() if before.get(name) != after.get(name)):
        raise IllegalStep(f"the steps of a part change {changed[0]}, which the rest of the kernel sees too")
    with quiet_loopy(StepError):
        return flattened(done._finished), Steps(done.steps)


def _interface(knl: lp.LoopKernel) -> dict[str, object]:
    fields = ("shape", "dim_tags", "offset")
    return {arg.name: (declared_dtype(arg), *(getattr(arg, field, None) for field in fields)) for arg in knl.args}


def _as_it_is(unit: lp.TranslationUnit) -> Part:
    ids = unit.default_entrypoint.id_to_insn
    return Part(unit, {name: name for name in _names(unit)}, {id_: id_ for id_ in ids}, shares_storage=False)


def _order(whole: Whole, regions: Sequence[frozenset[int]]) -> Iterator[frozenset[int]]:
    """The regions, and runs of the other blocks, each after all that it waits for. Runs are as long as they can be."""
    blocks: Sequence[Block] = whole.blocks
    groups = {at: frozenset([at]) for at in range(len(blocks))} | {at: region for region in regions for at in region}
    waits = {
        group: {groups[need] for at in group for need in blocks[at].needs} - {group} for group in {*groups.values()}
    }
    followers, named = defaultdict(list), set(regions)
    for group, others in waits.items():
        for other in others:
            followers[other].append(group)
    ready, run = sorted((group in named, min(group)) for group in waits if not waits[group]), list[int]()
    while ready:
        is_named, first = heapq.heappop(ready)
        if run and (is_named or len(run) == _RUN):
            yield frozenset(run)
            run = []
        if is_named:
            yield groups[first]
        else:
            run.append(first)
        del waits[groups[first]]
        for follower in followers[groups[first]]:
            waits[follower].remove(groups[first])
            if not waits[follower]:
                heapq.heappush(ready, (follower in named, min(follower)))
    if waits:
        stuck = blocks[min(min(group) for group in waits if group in named)].statements[0]
        raise IllegalStep(f"the region of {stuck} cannot run in one piece: other statements must come in between")
    if run:
        yield frozenset(run)
