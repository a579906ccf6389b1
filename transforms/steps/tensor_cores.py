"""The step that puts a sum of products on tensor cores."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import loopy as lp
import pymbolic.primitives as p
from loopy.library.reduction import SumReductionOperation
from loopy.symbolic import Reduction

from loopwright.common.errors import BuildError, IllegalStep, StepError
from loopwright.ir.linear import Expr, Linear, arithmetic, names_in, rewritten, substituted
from loopwright.ir.loops import Kind, kind_of
from loopwright.ir.mma.fragments import INSTRUCTIONS, PAIR, QUADS, has_instruction
from loopwright.ir.mma.products import MatrixSum
from loopwright.ir.polyhedra import Region
from loopwright.ir.statements import Instruction, accesses, subexpressions, value_of
from loopwright.ir.tags import TensorCores
from loopwright.ir.updates import keeps_its_rounding
from loopwright.ir.value_types import Types, working
from loopwright.transforms.kernel import count_of, loop_of, loops_of, new_name, retagged
from loopwright.transforms.moved_values import settled
from loopwright.transforms.step import moved
from loopwright.transforms.twins import in_loops

if TYPE_CHECKING:
    from loopwright.transforms.schedule import Schedule

USUAL_LENGTH = 32
"""Of a warp's rows, its columns and its terms, where `mma` has to cut a loop itself."""

_LONGEST = 128
_MOST_WARPS = 32
_MOST_WRITTEN_OUT = 16


def mma(
    s: Schedule,
    i: str,
    j: str,
    k: str,
    *,
    warps: tuple[int, int] = (1, 1),
    depth: int | None = None,
    tf32: bool = False,
) -> Schedule:
    """Have `warps` warps, down `i` by across `j`, do the sum of products over `k` on their tensor cores.

        for i, j:                                   i_lane, j_lane, j_warp = the work-item
            c[i,j] = sum(k, a[i,k]*b[k,j])    ->    for k, `depth` at a time:
                                                        for i_tile, j_tile: acc += fragment of a @ fragment of b
                                                    for i_tile, j_tile, j_pair: c[i,j] = acc

    Each factor has to lack `i` or `j`, or else be a window such as ``x[i, j + k]``. A loop that is long, or has no
    constant length, is split first. `tf32` allows float32 operands, which are then rounded to TF32. Where there
    are no tensor cores, as on OpenCL and C, the work-items compute the same results by ordinary arithmetic.
    """
    i, j, k = loops_of(s._knl, [loop_of(s._knl, iname) for iname in (i, j, k)])
    if not isinstance(warps, tuple) or len(warps) != 2:
        raise StepError(f"warps is a pair such as (2, 4), not {warps!r}")
    if not isinstance(tf32, bool):
        raise StepError(f"tf32 is True or False, not {tf32!r}")
    down, across = (count_of("a number of warps", count) for count in warps)
    if down * across > _MOST_WARPS:
        raise IllegalStep(f"a work-group holds at most {_MOST_WARPS} warps, not {down * across}")
    tag = TensorCores(0 if depth is None else count_of("the depth", depth), tf32)
    insn, reduction = sum_over(s._flat, k)
    for iname in (i, j, k):
        if kind_of(s._knl, iname) is not Kind.PLAIN:
            raise StepError(f"loop {iname} is tagged already. Split it first, and use the inner part.")
        if iname != k and iname not in insn.within_inames:
            raise StepError(f"{iname} is not one of the loops around the statement that sums over {k}")
    if keeps_its_rounding(s._flat, "sum", reduction.expr):
        raise IllegalStep("the kernel's option allow_fp_reordering is off, and tensor cores change how a sum rounds")

    s, types = settled(s)
    s = _with_short_sums_written_out(s, types, k) if types else s
    s, i_block = _block(_with_rows_out_of_the_window(s, i, j, k), i, down)
    s, j_block = _block(s, j, across)
    s, k = _block(s, k, 1)
    if others := [iname for iname in sum_over(s._flat, k)[1].inames if s._order.index(iname) > s._order.index(k)]:
        s = s.reorder(*sorted(others, key=s._order.index), k)
    s = _cut(s, i_block, QUADS * down, (f"{i}_tile", "ilp"), (f"{i}_lane", "l.1"))[0]
    if across > 1:
        each = QUADS * math.ceil((s._domains.length(j_block) or 1) / (QUADS * across))
        s, j_block = _cut(s, j_block, each, (f"{j}_warp", "l.2"), (f"{j}_columns", None))
    s, j_block = _cut(s, j_block, QUADS, (f"{j}_tile", "ilp"), (f"{j}_fragment", None))
    s = _cut(s, j_block, PAIR, (f"{j}_lane", "l.0"), (f"{j}_pair", "vec"))[0]
    loop = s._knl.inames[k]
    knl = s._knl.copy(inames={**s._knl.inames, k: loop.without_tags(loop.tags_of_type(TensorCores))})
    s = s._with(retagged(knl, k, "unr", tag))
    if types:
        _check(s, Types(s._flat, types.callables), k)
    return s


def sum_over(knl: lp.LoopKernel, k: str) -> tuple[Instruction, Reduction]:
    parts = ((insn, part) for insn in knl.instructions for part in subexpressions(value_of(insn)))
    found = [(insn, part) for insn, part in parts if isinstance(part, Reduction) and k in part.inames]
    if not found:
        raise StepError(
            f"{k} is not the loop of a reduction. If it holds updates such as c = c + a*b, use as_reduction."
        )
    if len(found) > 1 or not isinstance(found[0][1].operation, SumReductionOperation):
        raise IllegalStep(f"{k} has to be the loop of one sum, and of no other reduction")
    return found[0]


def _block(s: Schedule, iname: str, warps: int) -> tuple[Schedule, str]:
    """A loop that is short enough for the registers of some warps."""
    if (s._domains.length(iname) or math.inf) <= _LONGEST * warps:
        return s, iname
    return _cut(s, iname, USUAL_LENGTH * warps, (f"{iname}_outer", None), (f"{iname}_inner", None))


def _cut(s: Schedule, iname: str, length: int, *parts: tuple[str, str | None]) -> tuple[Schedule, str]:
    """Split a loop into an outer and an inner part, each with a wish for its name and a tag. Also gives the inner."""
    names = [new_name(s._knl, None, name) for name, _ in parts]
    return s.split(iname, length, names=names, outer=parts[0][1], inner=parts[1][1]), names[1]


def _with_short_sums_written_out(s: Schedule, types: Types, k: str) -> Schedule:
    """An operand is one expression, so ``sum(x, g[x,i] * v[x,i,k])`` over three components becomes three terms."""
    insn, outer = sum_over(s._flat, k)
    gone: set[str] = set()

    def change(expr: Expr) -> Expr | None:
        if not isinstance(expr, Reduction) or not isinstance(expr.operation, SumReductionOperation):
            return None
        box = {iname: ends for iname in expr.inames if (ends := s._domains.interval(iname))}
        values: list[Sequence[int]] = [range(first, last + 1) for first, last in box.values()]
        if len(box) < len(expr.inames) or math.prod(map(len, values)) > _MOST_WRITTEN_OUT:
            return None
        is_box = s._domains.coupled(box) == box.keys() and Region.box(box) <= s._domains.region(box)
        if not is_box or working(types(expr)) != working(types(outer)) or working(types(expr)).kind != "f":
            return None
        gone.update(box)
        term = rewritten(expr.expr, change)
        points = (dict(zip(box, point, strict=True)) for point in itertools.product(*values))
        return p.Sum(arithmetic(0, *(substituted(term, point) for point in points)))

    changed = Reduction(outer.operation, tuple(outer.inames), rewritten(outer.expr, change), outer.allow_simultaneous)
    if not gone:
        return s
    edited = insn.copy(expression=rewritten(value_of(insn), lambda part: changed if part is outer else None))
    knl = s._flat.copy(instructions=[edited if each is insn else each for each in s._flat.instructions])
    return s._with(lp.remove_unused_inames(knl, gone))


def _with_rows_out_of_the_window(s: Schedule, i: str, j: str, k: str) -> Schedule:
    """In ``sum((p, k), d[p, k] * x[p + i, j, k])`` the loop p becomes `p_skewed` = p + i, and x then lacks i."""
    insn, reduction = sum_over(s._flat, k)
    forms = (
        Linear.of(at) for use in accesses(insn) if k in use.summed and j in names_in(use.index) for at in use.index
    )
    windows = ((iname, form) for form in forms for iname in reduction.inames if form.weight(i) and iname != k)
    iname, form = next(((n, f) for n, f in windows if f.weight(n) and f.weight(i) % f.weight(n) == 0), (None, Linear()))
    if iname is None or kind_of(s._knl, iname) is not Kind.PLAIN or s._domains.coupled([iname]) != {iname}:
        return s
    s = s.decouple(iname)
    knl, name = s._flat, new_name(s._flat, None, f"{iname}_skewed")
    value, home = (
        Linear.of(name) - Linear.of(i) * (form.weight(i) // form.weight(iname)),
        knl.get_home_domain_index(iname),
    )
    tie = Region.exactly(p.Comparison(p.Variable(iname), "==", value.expr))
    domain = (Region.of_domain(knl.domains[home]) & tie).without([iname]).to_domain([name])
    knl = knl.copy(
        domains=[*knl.domains[:home], *knl.domains[home + 1 :], domain],
        instructions=[in_loops(each, {iname: name}, {iname: value.expr}) for each in knl.instructions],
        loop_priority=frozenset(
            tuple(name if loop == iname else loop for loop in chain) for chain in knl.loop_priority
        ),
        inames={key: loop for key, loop in knl.inames.items() if key != iname},
    )
    return moved(s._with(knl), {iname: value.expr})


def _check(s: Schedule, types: Types, k: str) -> None:
    insn, reduction = sum_over(s._flat, k)
    inside = [access for access in accesses(insn) if k in access.summed]
    if not inside:
        raise IllegalStep(f"the sum over {k} reads nothing")
    loops = frozenset.intersection(*(access.inames for access in inside))
    tests = frozenset.intersection(*(frozenset(access.guards) for access in inside))
    summed, dtype = frozenset(reduction.inames), working(types(reduction))
    try:
        found = MatrixSum(types, s._domains, k, reduction.expr, dtype, loops, summed, tests)
    except BuildError as error:
        raise IllegalStep(str(error)) from None
    for product in found.products if s.device.target == "cuda" else ():
        if not has_instruction(s.device, product.dtype):
            kind, _, least = INSTRUCTIONS[product.dtype.name]
            raise IllegalStep(f"{s.device.arch} has no tensor-core instruction for {kind}, which takes sm_{least}")
