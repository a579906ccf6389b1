"""Steps that share a loop out among work-groups and work-items."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import loopy as lp
from loopy.symbolic import Reduction

from loopwright.common.errors import IllegalStep, StepError
from loopwright.ir.loops import Kind, kind_of, members
from loopwright.ir.statements import subexpressions, value_of
from loopwright.ir.value_types import is_whole, working
from loopwright.transforms.kernel import count_of, loop_of, new_name, retagged, summed_loops
from loopwright.transforms.moved_values import settled
from loopwright.transforms.step import Chosen
from loopwright.transforms.two_stage import in_two_stages

if TYPE_CHECKING:
    from loopwright.transforms.schedule import Schedule


def reduce_across_groups(s: Schedule, iname: str, axis: int = 0) -> lp.LoopKernel:
    """Give each iteration of one loop of a reduction to a work-group, and combine their results in a second launch.

        y = sum((g, k), f(g, k))    ->      g = get_group_id(axis)
                                            parts[g] = sum(k, f(g, k))
                                            ... second launch ...
                                            y = sum(g, parts[g])

    Split the loop first to choose the number of groups. The second launch runs the statement's other loops as the
    first does, whether they are split and tagged before this step or after it.
    """
    knl, tag = s._flat, f"g.{_axis(axis)}"
    iname = loop_of(knl, iname)
    if iname not in summed_loops(knl):
        raise StepError(f"{iname} is not the loop of a reduction. Tag it {tag} instead.")
    if kind_of(knl, iname) is not Kind.PLAIN:
        raise StepError(f"loop {iname} is tagged already. Split it first, and use the outer part.")
    inside = members(knl)
    for other in sorted(inside):
        if inside[other] & inside[iname] and tag in map(str, knl.inames[other].tags):
            raise IllegalStep(f"loop {other} is on {tag} already, and nests with {iname}. Choose another axis.")
    _check_widths(s, iname)
    knl = retagged(knl, iname, tag)
    in_two_stages(s._unit.with_kernel(knl))
    return knl


def _check_widths(s: Schedule, iname: str) -> None:
    """The groups' parts of an inner sum are added up in the type of the outermost."""
    parts = (part for insn in s._flat.instructions for part in subexpressions(value_of(insn)))
    sums = [part for part in parts if isinstance(part, Reduction)]
    around = [each for each in sums if any(iname in getattr(part, "inames", ()) for part in subexpressions(each))]
    if len(around) > 1 and (types := settled(s)[1]):
        dtypes = {working(types(each)) for each in around}
        if len(dtypes) > 1 and any(map(is_whole, dtypes)):
            raise IllegalStep(f"the sum over {iname} lies in one of another type, and its parts would not wrap around")


def grid_stride(s: Schedule, iname: str, groups: int, items: int, *, block: int = 1, axis: int = 0) -> Schedule:
    """Deal a loop out to a fixed grid: of T = groups * items work-items, item t takes t, t + T, t + 2T and so on.

        for i:              t = items*i_group + i_item
            f(i)    ->      for i_pass:
                                for i_inner in 0..block-1:
                                    f(block*(T*i_pass + t) + i_inner)

    Each turn takes `block` adjacent iterations, so that `NAME_inner` can be a vector. A part of length 1 gets no loop.
    On the loop of a reduction the items and the groups each keep a partial result, as in `reduce_across_groups`.
    """
    lengths = [("inner", count_of("block", block)), ("item", count_of("items", items))]
    s, loops = _cut(
        s, iname, [part for part in (*lengths, ("group", count_of("groups", groups))) if part[1] > 1], "pass"
    )
    return _placed(s, loops.get("group"), loops.get("item"), axis)


def chunks(
    s: Schedule, iname: str, groups: int, items: int, *, multiple: int = 1, length: int | None = None, axis: int = 0
) -> Chosen:
    """Give each work-item one contiguous chunk of a loop.

        for i:              t = items*i_group + i_item
            f(i)    ->      for i_inner in 0..length-1:
                                f(length*t + i_inner)

    `length` is by default what fills `groups` groups at the planned sizes, rounded up to a `multiple`. Other sizes
    get more groups or fewer. On the loop of a reduction each item and group keeps a partial result.
    """
    total = count_of("groups", groups) * count_of("items", items) * count_of("multiple", multiple)
    if length is None:
        length = max(-(-s.extent(iname) // total), 1) * multiple
    s, loops = _cut(s, iname, [("inner", count_of("length", length)), *[("item", items)] * (items > 1)], "group")
    return Chosen(_placed(s, loops["group"], loops.get("item"), axis), {"length": length})


def _axis(axis: object) -> int:
    if isinstance(axis, bool) or not isinstance(axis, int) or axis not in (0, 1, 2):
        raise StepError(f"axis is 0, 1 or 2, not {axis!r}")
    return axis


def _cut(s: Schedule, iname: str, parts: Sequence[tuple[str, int]], rest: str) -> tuple[Schedule, dict[str, str]]:
    """Split off `parts`, the fastest first, and name each `INAME_PART`. What is left is the part `rest`."""
    iname = remaining = loop_of(s._knl, iname)
    names = {part: new_name(s._knl, None, f"{iname}_{part}") for part in (*dict(parts), rest)}
    for number, (part, length) in enumerate(parts, 1):
        outer = names[rest] if number == len(parts) else new_name(s._knl, None, f"{iname}_rest{number}")
        s, remaining = s.split(remaining, length, names=(outer, names[part])), outer
    return s, names


def _placed(s: Schedule, group: str | None, item: str | None, axis: int) -> Schedule:
    axis = _axis(axis)
    if item:
        s = s.tag(**{item: f"l.{axis}"})
    if group:
        s = s.reduce_across_groups(group, axis) if group in summed_loops(s._flat) else s.tag(**{group: f"g.{axis}"})
    return s
