"""Awkward small sizes: a winner with symbolic sizes will be called at others than the one it was tuned for."""

import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

from loopwright.backends.limits import check_limits
from loopwright.backends.program import Program
from loopwright.backends.sizes import evaluate, names
from loopwright.common.errors import Error
from loopwright.search.checks.inputs import layouts_at, needed_inputs
from loopwright.search.task import Task

# One element; under a tile; a tile or two and a tail; many tiles. The longest loop takes the first of each.
_PATTERNS = ((1,), (3, 5, 2, 7), (37, 19, 23, 13), (131, 67, 71, 17), (4099, 11, 5, 3))
_LONG, _MOST_LONG = (4099, 1031, 263, 131), 4
_MOST_WORK = 30_000_000
_MOST_ELEMENTS = 2_000_000
_FURTHEST = 4096
_SMALL_WORK, _SMALL_ELEMENTS = 1_000_000, 100_000


def other_sizes(task: Task, program: Program, more: Sequence[Mapping[str, int]] = ()) -> Iterator[dict[str, int]]:
    """Sizes at which both `program` and the untransformed kernel should work, and inputs can be generated.

    After the usual ones come those nearest to `more`.
    """
    order, seen = _free_sizes(task, program), [task.sizes]
    wishes = [dict(zip(order, itertools.cycle(pattern))) for pattern in _PATTERNS]
    wishes += [{name: max(1, each.get(name, wishes[1][name])) for name in order} for each in more]
    for sizes in (_allowed(task, program, wish) for wish in wishes if order):
        if sizes not in seen and _is_usable(task, program, sizes):
            seen.append(sizes)
            yield sizes


def checked_sizes(task: Task, program: Program) -> list[dict[str, int]]:
    """`other_sizes`, and each size in turn as long as a small case allows, so that its loops take several blocks."""
    order, found = _free_sizes(task, program), list(other_sizes(task, program))
    short = dict(zip(order, itertools.cycle(_PATTERNS[1])))
    for name in order[:_MOST_LONG] if found and len(order) > 1 else ():
        options = (_allowed(task, program, short | {name: length}) for length in _LONG)
        sizes = next((each for each in options if _is_usable(task, program, each) and is_small(task, each)), None)
        if sizes and not any(each[name] >= sizes[name] and is_small(task, each) for each in found):
            found.append(sizes)
    return found


def _free_sizes(task: Task, program: Program) -> list[str]:
    """Those that the checks can change, the longest first."""
    baseline = task.program
    if task.analysis.indices & {*needed_inputs(baseline)} or any(array.shape is None for array in baseline.arrays):
        return []
    lengths = {name for array in baseline.arrays for length in array.shape or () for name in names(length)}
    free = (lengths | task.analysis.loop_parameters) & {*program.size_names} & task.sizes.keys()
    return sorted(free, key=lambda name: (-task.sizes[name], name))


def _allowed(task: Task, program: Program, wish: Mapping[str, int]) -> dict[str, int]:
    assumptions = (*task.program.assumptions, *program.assumptions)
    return dict(_nearest(tuple(task.sizes.items()), tuple(wish.items()), assumptions))


def edge_sizes(task: Task, program: Program, more: Sequence[Mapping[str, int]]) -> list[dict[str, int]]:
    """For the inputs chosen from the kernel. First come the small sizes with the most elements, if there are any."""
    options = list(other_sizes(task, program, more))
    small = [sizes for sizes in (task.sizes, *options) if is_small(task, sizes)]
    # CUDA compiles the sizes in, so the tuned ones save a build.
    prefers_tuned = task.device.target == "cuda"
    first = max(small, key=lambda s: (prefers_tuned and s is task.sizes, _elements(task, s)), default=None)
    ordered = [first or (options[0] if options else task.sizes), *reversed(options), task.sizes]
    return [sizes for at, sizes in enumerate(ordered) if sizes not in ordered[:at]]


def is_small(task: Task, sizes: dict[str, int]) -> bool:
    """Whether a run at these sizes costs next to nothing beside a build."""
    elements = _elements(task, sizes)
    return elements <= _SMALL_ELEMENTS and task.analysis.work(sizes, unknown=math.isqrt(elements)) <= _SMALL_WORK


def _elements(task: Task, sizes: dict[str, int]) -> int:
    return max(layout.count for layout in layouts_at(task.program, sizes, task.given).values())


_Items = tuple[tuple[str, int], ...]


@functools.lru_cache(maxsize=1024)
def _nearest(tuned: _Items, wanted: _Items, assumptions: tuple[str, ...]) -> dict[str, int]:
    """Most candidates of a search have the same assumptions."""
    return nearest(dict(tuned), dict(wanted), assumptions)


def nearest(tuned: dict[str, int], wanted: dict[str, int], assumptions: tuple[str, ...]) -> dict[str, int]:
    """Move from the `tuned` sizes towards those `wanted`, as far as the assumptions allow."""

    def holds(sizes: dict[str, int]) -> bool:
        try:
            return all(evaluate(assumption, sizes) for assumption in assumptions)
        except Error:
            return False

    if holds(tuned | wanted):
        return tuned | wanted
    alike = tuned | dict.fromkeys(wanted, max(wanted.values(), default=1))
    sizes = alike if holds(alike) else dict(tuned)
    for name in (*wanted, *wanted):  # Twice, since one size may have held another back.
        values = range(wanted[name], wanted[name] + _FURTHEST)
        sizes[name] = next((value for value in values if holds(sizes | {name: value})), sizes[name])
    return sizes


def _is_usable(task: Task, program: Program, sizes: dict[str, int]) -> bool:
    try:
        layouts = layouts_at(task.program, sizes, {}).values()
        check_limits(task.program, task.device, sizes)
        check_limits(program, task.device, sizes)
        if task.interface_change(program, sizes):  # It has fixed a size that the others depend on.
            return False
    except Error:
        return False
    elements = max(layout.count for layout in layouts)
    return (
        elements <= _MOST_ELEMENTS
        and all(layout.count >= math.prod(layout.shape) for layout in layouts)
        and task.analysis.work(sizes, unknown=elements) <= _MOST_WORK
    )
