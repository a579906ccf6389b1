"""Steps that cut, order and map loops."""

from __future__ import annotations

import itertools
import re
from typing import TYPE_CHECKING

import loopy as lp
import numpy as np

from loopwright.backends.device import MAX_LANES
from loopwright.common.errors import IllegalStep, StepError
from loopwright.ir.linear import Linear
from loopwright.ir.loops import Kind, kind_of, loop_order, members
from loopwright.ir.statements import accesses
from loopwright.ir.tags import Lanes, Partials
from loopwright.ir.variables import declared_dtype
from loopwright.transforms.kernel import (
    Names,
    count_of,
    loop_of,
    loops_of,
    names_of,
    new_name,
    pinned,
    retagged,
    summed_loops,
    with_partial_results,
)
from loopwright.transforms.shared_bounds import bound_statements, with_shared_bounds
from loopwright.transforms.step import Chosen, moved

if TYPE_CHECKING:
    from loopwright.transforms.schedule import Schedule

MAX_UNROLLED = 4096

_TAG = re.compile(r"[gl]\.[012]|unr|unr_hint(\.[1-9]\d*)?|ilp|ilp\.unr|ilp\.seq|vec|for")


def split(
    s: Schedule,
    iname: str,
    n: int,
    *,
    outer: str | None = None,
    inner: str | None = None,
    slabs: tuple[int, int] = (0, 0),
    names: Names | None = None,
) -> Schedule:
    """Cut a loop into blocks of `n`, which need not divide its length.

        for i:                  for i_outer:
            f(i)        ->          for i_inner in 0..n-1:
                                        f(n*i_outer + i_inner)

    `outer` and `inner` tag the new loops, and `names` names them. `slabs` counts the first and the last blocks that
    get a copy of the code to themselves, so that the others test no bounds.
    """
    knl = s._knl
    iname, n = loop_of(knl, iname), count_of("the length of a block", n)
    if kind_of(knl, iname) is not Kind.PLAIN:
        raise StepError(f"loop {iname} is tagged already. Split it first, and tag the parts.")
    if not isinstance(slabs, tuple) or len(slabs) != 2:
        raise StepError(f"slabs is a pair such as (0, 1), not {slabs!r}")
    wanted = names_of(names) or (None, None)
    if len(wanted) != 2 or (names and wanted[0] == wanted[1]):
        raise StepError(f"names are two different names, for the outer and the inner loop, not {names!r}")
    first, second = (
        new_name(knl, name, f"{iname}_{part}") for name, part in zip(wanted, ("outer", "inner"), strict=True)
    )
    depths = count_of("a slab", slabs[0], 0), count_of("a slab", slabs[1], 0)
    knl = lp.split_iname(retagged(knl, iname), iname, n, outer_iname=first, inner_iname=second, slabs=depths)
    knl = knl.copy(loop_priority=knl.loop_priority | {(first, second)})
    s = moved(s._with(knl), {iname: (Linear.of(first) * n + Linear.of(second)).expr})
    tags = {name: tag for name, tag in ((first, outer), (second, inner)) if tag is not None}
    return s.tag(**tags) if tags else s


def tag(s: Schedule, /, **tags: str | None) -> Schedule:
    """Say how loops run.

        for i:                  i = get_group_id(0)
            for j:      ->      j = get_local_id(0)
                f(i, j)         f(i, j)

    `g.0` to `g.2` are work-groups and `l.0` to `l.2` work-items. `unr` unrolls a loop where it stands. `ilp` unrolls
    it inside all other loops, with a copy of each accumulator for each iteration. `ilp.seq` makes those copies but
    keeps the loop, at its place in the order. `vec` is `vectorize`, and None or `for` makes it a plain loop again.
    """
    for iname, how in tags.items():
        loop_of(s._knl, iname)
        if how is not None and not (isinstance(how, str) and _TAG.fullmatch(how)):
            raise StepError(
                f"no tag {how!r}. The tags are g.0 to g.2, l.0 to l.2, unr, unr_hint, ilp, ilp.seq, vec, for."
            )
        s = s.vectorize(iname) if how == "vec" else s._with(_tagged(s, iname, None if how == "for" else how))
    return s


def _tagged(s: Schedule, iname: str, how: str | None) -> lp.LoopKernel:
    if how is None or how.startswith("unr_hint"):
        return retagged(s._knl, iname, how)
    length = s._domains.length(iname)
    if length is None and not how.startswith("g."):
        raise IllegalStep(f"{how} needs a loop of constant length, and {iname} has none. Split it, or fix its size.")
    if how in ("unr", "ilp", "ilp.unr") and (length or 0) > MAX_UNROLLED:
        raise IllegalStep(f"unrolling {iname} takes {length} copies, and the limit is {MAX_UNROLLED}. Split it first.")
    if how[1] == ".":
        inside = members(s._flat)
        for other in sorted(inside):
            if other != iname and inside[other] & inside[iname] and how in map(str, s._knl.inames[other].tags):
                raise IllegalStep(f"loop {other} is on {how} already, and nests with {iname}")
    if iname not in summed_loops(s._flat) or how == "unr":
        return retagged(s._knl, iname, how)
    if how.startswith("g."):
        raise IllegalStep(f"{iname} is the loop of a reduction, and work-groups cannot add to one result")
    if how == "ilp.seq":
        raise IllegalStep(f"{iname} is the loop of a reduction. Use ilp to give it several partial results.")
    return retagged(with_partial_results(s._flat, [iname]), iname, how if how.startswith("l.") else Partials())


def reorder(s: Schedule, *inames: Names) -> Schedule | lp.LoopKernel:
    """Nest loops in the order given, outermost first. The loops that are not named keep their places.

        for i:                  for j:
            for j:      ->          for i:
                f(i, j)                 f(i, j)

    A loop that moves inside a reduction gets one accumulator for each of its iterations. Work-groups and work-items
    are always outermost, and `ilp` and vector loops innermost, wherever they are named.
    """
    knl, old = s._knl, s._order
    named = loops_of(knl, [name for group in inames for name in names_of(group)])
    wanted = [iname for iname in named if iname in old and kind_of(knl, iname) not in (Kind.TILE, Kind.LANES)]
    placed = iter(wanted)
    order = [next(placed) if iname in wanted else iname for iname in old]
    inside = members(s._flat)
    pairs = [(a, b) for a, b in itertools.combinations(order, 2) if inside[a] & inside[b]]
    flat = s._flat
    for outer, inner in pairs:
        if kind_of(flat, inner).is_ordered and not inside[inner] <= inside[outer]:
            if inner in summed_loops(flat):
                raise IllegalStep(f"{outer} cannot go outside {inner}, the loop of a reduction that holds it")
            if s._domains.length(inner) is None:
                if outer in summed_loops(flat) and kind_of(flat, outer).is_ordered:
                    return s.accumulate(outer).reorder(*inames)
                raise IllegalStep(f"to move inside {outer}, loop {inner} needs a constant length. Split it first.")
            knl, flat = (retagged(kernel, inner, "ilp.seq") for kernel in (knl, flat))
    achieved = loop_order(pinned(flat, order))
    for outer, inner in pairs:
        if outer in wanted and inner in wanted and achieved.index(outer) > achieved.index(inner):
            raise IllegalStep(f"{outer} cannot go outside {inner}: its bounds or its other statements need {inner}")
    return pinned(knl, order, flat)


def vectorize(s: Schedule, iname: str, *, width: int | None = None) -> Chosen | lp.LoopKernel:
    """Run a loop's iterations as the lanes of explicit vectors.

        for i:                  for i_outer:
            y[i] = 2*x[i]   ->      y[8*i_outer : +8] = 2*x[8*i_outer : +8]

    A loop of at most 16 iterations becomes one vector. A longer one is first split into `NAME_outer` and `NAME_inner`
    by `width`, which by default follows the device. Arrays keep their shapes and need no alignment, and a last, partial
    vector is masked. In a reduction each lane keeps a partial result.
    """
    knl, flat = s._knl, s._flat
    iname = loop_of(knl, iname)
    if width is not None and count_of("the width", width) not in (2, 4, 8, 16):
        raise IllegalStep(f"a vector has 2, 4, 8 or 16 lanes, not {width}")
    if kind_of(knl, iname).is_hardware:
        raise StepError(f"loop {iname} is on a hardware axis. Split it, and vectorize the inner loop.")
    inside = members(flat)
    for other in sorted(inside):
        if other != iname and inside[other] & inside[iname] and kind_of(knl, other) is Kind.LANES:
            raise IllegalStep(f"loop {other}, which nests with {iname}, is a vector loop already")
    has_bounds_inside = bool(bound_statements(flat, iname))
    length = s._domains.length(iname)
    if length is None or length > (width or MAX_LANES):
        width = width or min(s.device.vector_width(dtype) for dtype in _dtypes(s, iname))
        inner = new_name(knl, None, f"{iname}_inner")
        return Chosen(s._with(retagged(knl, iname)).split(iname, width).vectorize(inner), {"width": width})
    if has_bounds_inside:
        knl = flat = with_shared_bounds(flat, iname)
    if iname in summed_loops(flat):
        return retagged(with_partial_results(flat, [iname]), iname, Lanes())
    return retagged(knl, iname, "ilp", Lanes())


def _dtypes(s: Schedule, iname: str) -> set[np.dtype]:
    """The types of the arrays that a loop uses, as far as they are known."""
    names = {a.name for insn in s._flat.instructions for a in accesses(insn) if iname in a.inames and a.index}
    return {dtype for name in names if (dtype := declared_dtype(s._flat.get_var_descriptor(name)))} or {np.dtype("f4")}


def register_tile(s: Schedule, /, **lengths: int) -> Schedule:
    """Compute a small block of results at once, with its accumulators in registers.

        for i:                      for i_outer:
            acc = 0                     acc[0..3] = 0
            for j:            ->        for j:
                acc += f(i, j)              acc[0..3] += f(4*i_outer + 0..3, j)
            y[i] = acc                  y[4*i_outer + 0..3] = acc[0..3]

    Each loop is split into `NAME_outer` and `NAME_inner`, and the inner part is tagged `ilp`.
    """
    for iname, length in lengths.items():
        s = s.split(iname, length, inner="ilp")
    return s


def partial_sums(s: Schedule, inames: Names) -> lp.LoopKernel:
    """Do a reduction in parts: one for each iteration of `inames`, each with an accumulator of its own.

        acc = 0                     acc = 0
        for k_outer:                for k_outer:
            for k_inner:      ->        part = 0
                acc += f(k)             for k_inner: part += f(k)
                                        acc += part

    The inner accumulator can stay in registers while the outer one covers a whole cache block.
    """
    loops = loops_of(s._knl, inames)
    if plain := [iname for iname in loops if iname not in summed_loops(s._flat)]:
        raise StepError(f"{plain[0]} is not the loop of a reduction")
    return with_partial_results(s._flat, loops)
