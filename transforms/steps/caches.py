"""Hints for a CPU's caches. They change no value, and are nothing on other devices."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable
from typing import TYPE_CHECKING, cast

import loopy as lp
import pymbolic.primitives as p
from loopy.kernel.array import FixedStrideArrayDimTag

from loopwright.common.errors import IllegalStep, StepError
from loopwright.ir.linear import Expr, Linear, names_in
from loopwright.ir.loops import Kind, kind_of
from loopwright.ir.names import identifier
from loopwright.ir.statements import Access, accesses, all_loops
from loopwright.ir.tags import Uncached
from loopwright.ir.variables import Variable, declared_dtype, dtype_of
from loopwright.transforms.kernel import Names, array_of, count_of, loop_of, names_of
from loopwright.transforms.staging import constant_bounds

if TYPE_CHECKING:
    from loopwright.transforms.schedule import Schedule

LINE_BYTES = 64
MAX_HINTS = 32
HINT_ADDRESS = "lw_at"

_LONG_LOOP = 128

_PREAMBLE = (
    "lw_look_ahead",
    """
    #if defined(__OPENCL_VERSION__) && defined(__clang__) && (defined(__x86_64__) || defined(__aarch64__))
    #define LW_LOOK_AHEAD(array, byte) __builtin_prefetch((const void *) ((size_t) (array) + (byte)), 0, 2)
    #else
    #define LW_LOOK_AHEAD(array, byte) ((void) (byte))
    #endif
    """,
)


def look_ahead(s: Schedule, arrays: Names, iname: str, distance: int = 1) -> lp.LoopKernel:
    """Have the cache fetch what a later iteration of `iname` will read or write of `arrays`, while this one computes.

        for k_outer:                    for k_outer:
            for i, j:           ->          for i, j:
                f(x[j, k])                      hint(a line of x for k_outer + 1)
                                                f(x[j, k])

    A CPU follows only a few streams by itself, so this pays where a tile touches many rows. The hints are spread
    over the longest nest inside `iname`: apply the step once the loops stand.
    """
    knl, iname, ahead = s._flat, loop_of(s._knl, iname), count_of("the distance", distance, 0)
    if iname not in s._order or kind_of(knl, iname) in (Kind.TILE, Kind.LANES):
        raise StepError(f"{iname} is not a sequential loop, so it has no later iteration")
    inner = s._order[s._order.index(iname) + 1 :]
    uses = [access for insn in knl.instructions for access in accesses(insn) if iname in access.inames]
    nest = _longest_nest(s, uses, inner)
    around = frozenset(loop for loop in nest if kind_of(knl, loop) not in (Kind.TILE, Kind.LANES))
    spread = [loop for loop in inner if loop in around]

    blocks = []
    for name in names_of(arrays):
        array = array_of(knl, name)
        if array.dtype is None and name in knl.arg_dict:
            array = array.copy(dtype=s.dtype(name))
        has_strides = all(isinstance(tag, FixedStrideArrayDimTag) for tag in array.dim_tags or [None])
        if array.address_space != lp.AddressSpace.GLOBAL or not has_strides or declared_dtype(array) is None:
            raise StepError(f"{name} must be a global array with a known type and layout")
        indices = dict.fromkeys(access.index for access in uses if access.name == name and access.is_exact)
        if not indices:
            raise StepError(f"{name} is not used inside loop {iname}")
        bounded = [i for i in indices if all(s._domains.interval(loop) for loop in names_in(i).intersection(inner))]
        for index in _without_neighbours(bounded or indices, LINE_BYTES // dtype_of(array).itemsize):
            forms = [Linear.of(part).substituted({iname: Linear.of(iname) + ahead}) for part in index]
            if not all(form.is_affine for form in forms) or names_in(index) - {*around, *inner, *knl.all_params()}:
                raise IllegalStep(f"the subscript of {name} is not linear in the loops, so its future is unknown")
            blocks.append((array, forms))

    def spread_over(loops: list[str]) -> list[tuple[Variable, Expr, list[Expr]]]:
        return [(array, *hint) for array, forms in blocks for hint in _hints(s, array, forms, inner, loops)]

    hints = spread_over(spread)
    if spread and (s._domains.length(spread[-1]) or 0) >= _LONG_LOOP:
        # A short burst ahead of a long loop is over early in it, and leaves that loop free of tests.
        burst = spread_over(spread[:-1])
        hints, around = (burst, around - {spread[-1]}) if len(burst) <= MAX_HINTS else (hints, around)
    hints = hints[:MAX_HINTS]  # More in one iteration would take longer than the wait that they save.

    ids = knl.get_instruction_id_generator()
    added = [
        lp.CInstruction(
            [(HINT_ADDRESS, address)],
            f"LW_LOOK_AHEAD({identifier(array.name)}, {dtype_of(array).itemsize}l * {HINT_ADDRESS});",
            id=ids(f"{array.name}_ahead"),
            within_inames=around,
            predicates=frozenset(tests),
            depends_on=_barriers_before(knl, iname),
            depends_on_is_final=True,
        )
        for array, address, tests in hints
    ]
    preambles = tuple(dict.fromkeys([*knl.preambles, _PREAMBLE]))
    served = [
        insn.copy(depends_on=insn.depends_on | {hint.id for hint in added})
        if any(access.inames == nest for access in accesses(insn))
        else insn
        for insn in knl.instructions
    ]
    return knl.copy(instructions=[*added, *served], preambles=preambles)


def bypass_cache(s: Schedule, arrays: Names) -> lp.LoopKernel:
    """Write whole vectors of `arrays` straight to memory.

        out[8*i : +8] = f(i)    ->    store_uncached(out[8*i : +8], f(i))

    A CPU reads each cache line before it writes there. This saves that read, for an output that is too large to stay
    in the cache and whose lines are written whole, and once.
    """
    knl, names = s._knl, names_of(arrays)
    for name in names:
        array_of(knl, name)
        if name not in knl.arg_dict or name not in knl.get_written_variables():
            raise StepError(f"{name} must be an argument that the kernel writes")
    return knl.copy(args=[arg.tagged(Uncached()) if arg.name in names else arg for arg in knl.args])


def _without_neighbours(indices: Iterable[tuple[Expr, ...]], reach: int) -> list[tuple[Expr, ...]]:
    """Of subscripts that lie within `reach` of each other in a row, as a stencil's do, the first stands for all."""
    kept: list[tuple[Expr, ...]] = []
    for index in indices:
        gaps = (Linear.of(index[-1]) - other[-1] for other in kept if other[:-1] == index[:-1])
        kept += [index] * all(bool(gap.terms) or abs(gap.constant) >= reach for gap in gaps)
    return kept


def _longest_nest(s: Schedule, uses: list[Access], inner: list[str]) -> frozenset[str]:
    def iterations(nest: frozenset[str]) -> int:
        return math.prod(s._domains.length(iname) or 1 for iname in nest if iname in inner)

    return max(sorted({access.inames for access in uses}, key=sorted), key=iterations)


def _barriers_before(knl: lp.LoopKernel, iname: str) -> frozenset[str]:
    needs = knl.recursive_insn_dep_map()
    inside = [insn for insn in knl.instructions if iname in all_loops(insn)]
    earlier = frozenset().union(*(needs[insn.id] for insn in inside))
    return frozenset(id_ for id_ in earlier if isinstance(knl.id_to_insn[id_], lp.BarrierInstruction))


def _hints(
    s: Schedule, array: Variable, index: list[Linear], inner: list[str], spread: list[str]
) -> list[tuple[Expr, list[Expr]]]:
    """The elements to ask for in one iteration of the loops `spread`, each with its conditions.

    The block is a box of cache lines. Its longest side goes to the longest loop, which keeps addresses linear there,
    and the other sides are dealt out to the other loops.
    """
    strides = [tag.stride for tag in array.dim_tags or ()]
    start, sides = Linear(), []
    for form, stride in zip(index, strides, strict=True):
        swept = Linear(tuple((term, weight) for term, weight in form.terms if str(term) in inner))
        low, high = swept.interval(constant_bounds(s, swept.names).get) or (0, 0)
        step = max(1, LINE_BYTES // dtype_of(array).itemsize) if stride == 1 else 1
        start += Linear.of(p.Product((stride, (form - swept + low).expr)))
        sides.append(((high - low) // step + 1, stride * step))
    sides.sort(key=lambda side: side[0])

    bounds = constant_bounds(s, spread)
    counters = [(Linear.of(iname) - low, high - low + 1) for iname, (low, high) in bounds.items()]
    *outer, (along, length) = sorted(counters, key=lambda counter: counter[1]) or [(Linear(), 1)]
    turn, turns = Linear(), 1
    for counter, count in outer:
        turn, turns = turn * count + counter, turns * count
    (rows, row_step), rest = sides[-1], [side for side in sides[:-1] if side[0] > 1]
    lines = math.prod(count for count, _ in rest)
    at_once, per_turn = -(-rows // length), -(-lines // turns)

    hints: list[tuple[Expr, list[Expr]]] = []
    for extra_row, extra_line in itertools.islice(itertools.product(range(at_once), range(per_turn)), MAX_HINTS + 1):
        row, line = along * at_once + extra_row, turn * per_turn + extra_line
        tests: list[Expr] = [p.Comparison(at.expr, "<", end) for at, end in ((row, rows), (line, lines)) if at.terms]
        address, left = start + Linear.of(p.Product((row_step, row.expr))), cast("int | p.ExpressionNode", line.expr)
        for at, (count, step) in enumerate(rest):
            address += Linear.of(p.Product((step, left if at == len(rest) - 1 else left % count)))
            left = left // count
        hints.append((address.expr, tests))
    return hints
