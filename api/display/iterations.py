"""A picture of a small iteration space, with its dependences and its tiles."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from pymbolic import evaluate

from loopwright.common.errors import InputError
from loopwright.common.views import from_extra
from loopwright.display import figures
from loopwright.ir.linear import names_in
from loopwright.ir.polyhedra import Region
from loopwright.ir.statements import Instruction, accesses
from loopwright.transforms.kernel import Names, loops_of
from loopwright.transforms.legality.timeline import Timeline
from loopwright.transforms.schedule import Schedule

_MOST_POINTS = 5000


class _Iteration(NamedTuple):
    turn: tuple[int, ...]
    insn: Instruction
    values: dict[str, int]


def iterations(s: Schedule, x: Names, y: Names, *, tiles: Names = (), ax: Any = None) -> Any:
    """A dot for each iteration at the schedule's sizes, and an arrow for each value that one passes to another.

    `x` and `y` name the loops along the axes, one for each statement. The first of the loops `tiles` picks a dot's
    colour, and the others its shade.
    """
    if not isinstance(s, Schedule):
        raise InputError(f"expected a Schedule, not {type(s).__name__}")
    across, up, cuts = (loops_of(s._knl, names) for names in (x, y, tiles))
    run = sorted(_iterations(s), key=lambda each: each.turn)
    shown = [each for each in run if each.values.keys() & set(across) and each.values.keys() & set(up)]
    if not shown:
        raise InputError(f"at these sizes no statement runs in the loops {', '.join(across + up)}")
    ids = [insn.id for insn in s._flat.instructions if any(each.insn is insn for each in shown)]

    def place(each: _Iteration) -> tuple[float, float]:
        first, second = (next(each.values[i] for i in loops if i in each.values) for loops in (across, up))
        return first, second + ids.index(each.insn.id) / len(ids)

    def colour(each: _Iteration) -> int:
        first, *others = [each.values.get(iname, 0) for iname in cuts] or [0]
        return 2 * (first % 10) + sum(others) % 2

    places = {id(each): place(each) for each in shown}
    ends = {(places[id(a)], places[id(b)]) for a, b in _flows(s, run) if id(a) in places and id(b) in places}
    ax, arrows = figures.axes(ax, 3.2), np.array(sorted(pair for pair in ends if pair[0] != pair[1]))
    if len(arrows):
        style = {"angles": "xy", "scale_units": "xy", "scale": 1.2, "width": 0.0018, "headwidth": 5, "color": "0.55"}
        ax.quiver(*arrows[:, 0].T, *(arrows[:, 1] - arrows[:, 0]).T, **style)
    colours = from_extra("matplotlib").colormaps["tab20"](list(map(colour, shown)))
    ax.scatter(*zip(*places.values(), strict=True), s=min(20_000 / len(shown), 60), c=colours, zorder=2)
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_locator(from_extra("matplotlib.ticker").MaxNLocator(integer=True))
    title = f"{s._knl.name}: iterations" + f", by {', '.join(cuts)}" * bool(cuts)
    ax.set(xlabel=figures.words(", ".join(across)), ylabel=figures.words(", ".join(up)), title=figures.words(title))
    return ax.figure


def _iterations(s: Schedule) -> Iterator[_Iteration]:
    line, left = Timeline(s._flat, s._domains, s._order), _MOST_POINTS
    starts: dict[str, int] = {}
    for id_, place in line.places.items():
        insn = s._flat.id_to_insn[id_]
        starts = dict.fromkeys(place.path, place.position) | starts
        if not insn.assignees:
            continue
        tests = (Region.where(test) for test in insn.predicates if names_in(test) <= insn.within_inames | line.sizes)
        region = Region.all_of([s._domains.region(insn.within_inames), *filter(None, tests)]).at(s.sizes)
        if missing := sorted(region.names - insn.within_inames):
            raise InputError(f"the loops depend on {missing[0]}. Give the Schedule a value for each size.")
        for values in region.points(sorted(insn.within_inames)):
            if (left := left - 1) < 0:
                raise InputError(f"there are over {_MOST_POINTS} iterations to draw. Give the Schedule smaller sizes.")
            turn = itertools.chain.from_iterable((starts[iname], values[iname]) for iname in place.path)
            yield _Iteration((*turn, place.position), insn, values)


def _flows(s: Schedule, run: list[_Iteration]) -> Iterator[tuple[_Iteration, _Iteration]]:
    """Each read with the last write of its element, where loops and sizes alone say which element that is."""
    last: dict[tuple[str, Any], _Iteration] = {}
    for each in run:
        known = each.values | s.sizes
        for access in accesses(each.insn):
            if access.is_exact and names_in(access.index) <= known.keys():
                element = access.name, evaluate(access.index, known)
                if access.is_write:
                    last[element] = each
                elif element in last:
                    yield last[element], each
