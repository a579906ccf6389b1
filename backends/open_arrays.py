"""Arrays that no shape keeps a kernel inside: those whose shape is open, and those that have an offset."""

import bisect
import dataclasses
import math
from collections.abc import Collection, Mapping

from loopwright.backends.program import REACH_START, REACH_STOP, Array, Program, Reach
from loopwright.backends.sizes import Sizes, describe, evaluate, names
from loopwright.common.errors import InputError, UnknownSize

_MOST_ELEMENTS = 1 << 62


def with_reaches(program: Program, reaches: Mapping[str, Reach]) -> Program:
    """With what is known of its arrays from another Program for the same kernel."""
    changed = {name: dataclasses.replace(a, reach=reaches[name]) for a in program.arrays if (name := a.name) in reaches}
    arguments = tuple(changed.get(each.name, each) for each in program.arguments)
    return dataclasses.replace(program, arguments=arguments) if changed else program


def reach_names(array: Array) -> frozenset[str]:
    """The arguments that its conditions use."""
    conditions = array.reach.conditions if array.reach else ()
    return frozenset().union(*map(names, conditions)) - {REACH_START, REACH_STOP}


def sizes_bearing_on(program: Program, array: Array) -> frozenset[str]:
    """Those that may take the kernel outside `array`."""
    if array.shape is not None:
        return frozenset()
    return frozenset(program.size_names) if array.reach is None else reach_names(array).union(array.reach.untold)


def check_presumed(program: Program, array: Array, count: int, sizes: Sizes, presumed: Collection[str]) -> None:
    """A size that the call leaves to its default suits only an array like the one that the default was found for."""
    reach, bearing = array.reach, sizes_bearing_on(program, array)
    fixed = bearing - {argument.name for argument in program.arguments}
    if fixed and reach and reach.tuned_count not in (None, count):
        raise InputError(
            f"{program.name} has {', '.join(sorted(fixed))} fixed, for {reach.tuned_count} elements of {array.name!r}, "
            f"and this array has {count}. Tune it again for these arrays, or leave the size open."
        )
    if not (doubted := bearing.intersection(presumed)):
        return
    if reach and (count == reach.tuned_count or (reach.tuned_count is None and doubted.isdisjoint(reach.untold))):
        return
    tuned = f", and {count} elements where it was tuned on {reach.tuned_count}" if reach and reach.tuned_count else ""
    raise UnknownSize(
        f"{array.name!r} has no shape in the kernel{tuned}, so {describe(sizes, doubted)} cannot be assumed. "
        f"Pass {', '.join(f'{name}=...' for name in sorted(doubted))} as well."
    )


def check_reach(program: Program, array: Array, start: int, count: int, numbers: Sizes) -> None:
    """Raise `InputError` if the kernel would leave the `count` elements of `array` that lie from `start` on."""
    if array.reach is None or (array.shape is not None and evaluate(array.offset or "0", numbers) == start):
        return
    conditions = array.reach.conditions

    def is_inside(length: int) -> bool:
        env = {**numbers, REACH_START: start, REACH_STOP: start + length}
        return all(evaluate(condition, env) for condition in conditions)

    if is_inside(count):
        return
    needed = bisect.bisect_left(range(_MOST_ELEMENTS), True, count, key=is_inside)
    fault = f"needs {needed} elements of {array.name!r}, which has {count}"
    if needed == _MOST_ELEMENTS:
        fault = f"goes before the first element of {array.name!r}"
    offset = f" The kernel adds the offset {array.offset} to the start of the array's buffer." * bool(array.offset)
    raise InputError(f"at {describe(numbers, reach_names(array))}, {program.name} {fault}.{offset}")


def is_dense(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    """Whether strides in elements leave no gaps, with the axes in any order."""
    axes = sorted((stride, length) for stride, length in zip(strides, shape, strict=True) if length > 1)
    return 0 in shape or all(stride == math.prod(n for _, n in axes[:at]) for at, (stride, _) in enumerate(axes))
