"""Awkward small sizes: a winner with symbolic sizes will be called at others than the one it was tuned for."""

import itertools
import math
from collections.abc import Iterator

from loopwright.backends.limits import check_limits
from loopwright.backends.program import Program
from loopwright.backends.sizes import evaluate, names
from loopwright.common.errors import Error
from loopwright.search.checks.inputs import layouts_at, needed_inputs
from loopwright.search.task import Task

# One element; under a tile; a tile or two and a tail; many tiles. The longest loop takes the first of each.
_PATTERNS = ((1,), (3, 5, 2, 7), (37, 19, 23, 13), (131, 67, 71, 17), (4099, 11, 5, 3))
_MOST_WORK = 30_000_000
_MOST_ELEMENTS = 2_000_000
_FURTHEST = 4096


def other_sizes(task: Task, program: Program) -> Iterator[dict[str, int]]:
    """Sizes at which both `program` and the untransformed kernel should work, and inputs can be generated."""
    baseline = task.program
    if task.analysis.indices & {*needed_inputs(baseline)} or any(array.shape is None for array in baseline.arrays):
        return
    lengths = {name for array in baseline.arrays for length in array.shape or () for name in names(length)}
    free = (lengths | task.analysis.loop_parameters) & {*program.size_names} & task.sizes.keys()
    order = sorted(free, key=lambda name: (-task.sizes[name], name))
    assumptions = (*baseline.assumptions, *program.assumptions)
    seen = [task.sizes]
    for pattern in _PATTERNS:
        sizes = nearest(task.sizes, dict(zip(order, itertools.cycle(pattern))), assumptions)
        if sizes not in seen and _is_usable(task, program, sizes):
            seen.append(sizes)
            yield sizes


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
