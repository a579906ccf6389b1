"""Steps that copy the block of an array that some loops read into local or private memory."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, cast

import loopy as lp
import numpy as np
import pymbolic.primitives as p
from loopy.symbolic import TypeCast

from loopwright.backends.program import WIDEST_ACCESS
from loopwright.common.errors import IllegalStep, StepError
from loopwright.ir.arithmetic import explicit
from loopwright.ir.copies import copies_in
from loopwright.ir.linear import Expr, Linear, in_bounds, rewritten
from loopwright.ir.loops import Kind, axis_of, kind_of
from loopwright.ir.mma.fragments import INSTRUCTIONS, without_bank_conflicts
from loopwright.ir.mma.products import tag_of, warp_loops
from loopwright.ir.polyhedra import Region
from loopwright.ir.statements import (
    Access,
    Instruction,
    accesses,
    all_loops,
    array_name,
    assignment,
    index_of,
    subexpressions,
    value_of,
)
from loopwright.ir.storage import lanes_of
from loopwright.ir.tags import Lanes, Pipelined
from loopwright.ir.value_types import Types, working
from loopwright.ir.variables import Variable, declared_dtype, known_shape
from loopwright.transforms.kernel import Names, array_of, count_of, loop_of, loops_of, needed_shape, new_name, with_loop
from loopwright.transforms.legality.timeline import Timeline
from loopwright.transforms.moved_values import converted, places, settled, with_accumulators_of
from loopwright.transforms.staging import constant_bounds, read_by, site_of, with_copy

if TYPE_CHECKING:
    from loopwright.transforms.schedule import Schedule

_Read = tuple[Instruction, Access]

MAX_UNROLLED_PASSES = 8
MAX_BUFFERS = 8


@dataclass(frozen=True)
class _Span:
    """The block along one axis of the array: `length` elements, `step` apart, from `start`."""

    start: Linear
    step: int
    length: int

    def position(self, index: Expr) -> Expr:
        return ((Linear.of(index) - self.start) // self.step).expr


def prefetch(
    s: Schedule,
    array: str,
    sweep: Names = (),
    *,
    name: str | None = None,
    transpose: bool = False,
    pad: int | None = None,
    loader: int | None = None,
    width: int | None = None,
) -> Schedule:
    """Copy the block of `array` that the loops `sweep` read into a temporary, and read it there.

        for i_outer:                    for i_outer:
            for i_inner, j:       ->        for a, b: block[a, b] = x[16*i_outer + a, b]
                f(x[i, j])                  for i_inner, j: f(block[i_inner, j])

    The block is in local memory, and the work-items load it together, unless each reads a block of its own: so tag
    the work-items first. `transpose` reverses the block's axes, and `pad` lengthens its rows against bank conflicts.
    `loader` is how many work-items load one row side by side, and `width` makes each load a vector.

    The loop of a sum on tensor cores sweeps the warps and their tiles with it. By default the loads are then as wide
    as they can be, and the padding is what avoids bank conflicts.
    """
    variable, swept = array_of(s._flat, array), loops_of(s._knl, sweep)
    reads = [(insn, a) for insn in s._flat.instructions for a in accesses(insn) if a.name == array and not a.is_write]
    uses = [(insn, a) for insn, a in reads if not swept or a.inames.intersection(swept)]
    if any(tag_of(s._knl, iname) for iname in swept):
        around = sorted(frozenset.intersection(*(a.inames for _, a in uses)).difference(swept)) if uses else []
        swept += tuple(iname for iname in around if kind_of(s._knl, iname) in (Kind.ITEM, Kind.TILE))
        width = width or _widest(s, variable, transpose)
    if not uses:
        raise StepError(f"{array} is not read{' inside ' * bool(swept)}{', '.join(swept)}")
    if not all(access.is_exact for _, access in uses) or known_shape(variable) is None:
        raise IllegalStep(f"{array} needs a known shape and a subscript for each axis")
    if any(a.guards and any(isinstance(e, p.Subscript) for e in subexpressions(a.index)) for _, a in uses):
        raise IllegalStep(f"{array} is indirect and is read only under a condition, so it cannot be read ahead")
    items = {i for _, a in uses for i in a.inames if kind_of(s._knl, i) is Kind.ITEM}
    indexing = {iname for _, access in uses for index in access.index for iname in Linear.of(index).names}
    shared = bool(items.intersection(swept) or (items and not items & indexing))
    swept += tuple(sorted(items - set(swept))) if shared else ()
    swept += tuple(sorted(i for i in indexing - set(swept) if i in s._knl.inames and kind_of(s._knl, i) is Kind.LANES))

    # Reads that move together share a block, as in a stencil. a[i, k] and a[j, k] need one each.
    blocks: dict[tuple[Linear, ...], list[_Read]] = {}
    for insn, access in uses:
        forms = [Linear.of(index) for index in access.index]
        fixed = (Linear(tuple((t, w) for t, w in form.terms if str(t) not in swept)) for form in forms)
        blocks.setdefault(tuple(fixed), []).append((insn, access))
    for number, (outer, group) in enumerate(blocks.items()):
        if tangled := sorted({iname for form in outer for iname in form.names}.intersection(swept)):
            raise IllegalStep(
                f"the subscript of {array} is not linear in {tangled[0]}, so it reads no block. Use pack."
            )
        temporary = new_name(s._flat, None if number else name, name or f"{array}_fetch")
        spans = [_span(s, start, [access.index[axis] for _, access in group]) for axis, start in enumerate(outer)]
        how = _Options(
            temporary, bool(transpose), pad if pad is None else count_of("pad", pad, 0), shared, loader, width
        )
        s = s._with(_fetched(s, variable, group, swept, spans, how))
    return s


@dataclass(frozen=True)
class _Options:
    name: str
    transpose: bool
    pad: int | None
    shared: bool
    loader: int | None
    width: int | None


def _widest(s: Schedule, variable: Variable, transpose: bool) -> int:
    dtype = declared_dtype(variable)
    return 1 if transpose or dtype is None or dtype.names else max(1, WIDEST_ACCESS // dtype.itemsize)


def _for_fragments(s: Schedule, use: Access, swept: Sequence[str], forms: list[Linear], shape: list[int]) -> list[int]:
    """A block's shape, padded if tensor cores read it. `forms` are its subscript."""
    k = next((iname for iname in swept if iname in use.summed and tag_of(s._knl, iname)), None)
    dtype = declared_dtype(s._flat.get_var_descriptor(use.name))
    if k is None or dtype is None or dtype.name not in INSTRUCTIONS:
        return shape
    _, rows, columns = warp_loops(s._knl, use.inames, k)
    lines = [form.weight(rows) or form.weight(columns) for form in forms]
    return without_bank_conflicts(shape, dtype, lines, [form.weight(k) for form in forms])


def _items(s: Schedule, users: Sequence[Instruction]) -> tuple[int, ...]:
    """The shape of the work-group in the launch that holds `users`. Loops of reductions count too."""
    knl, places = s._flat, Timeline(s._flat, s._domains, s._order).places
    launches = {places[insn.id].launch for insn in users}
    if len(launches) > 1:
        raise IllegalStep("it is read on both sides of a global barrier, which no block in local memory outlives")
    lengths: dict[int, int] = {}
    for iname in all_loops(*(knl.id_to_insn[id_] for id_, place in places.items() if place.launch in launches)):
        if kind_of(knl, iname) is Kind.ITEM:
            lengths[axis_of(knl, iname)] = max(lengths.get(axis_of(knl, iname), 1), s._domains.length(iname) or 1)
    return tuple(lengths.get(axis, 1) for axis in range(max(lengths, default=0) + 1))


def _span(s: Schedule, start: Linear, indices: Sequence[Expr]) -> _Span:
    offsets = [Linear.of(index) - start for index in indices]
    bounds = constant_bounds(s, sorted(set().union(*(offset.names for offset in offsets))))
    ends = [end for offset in offsets for end in offset.interval(bounds.get) or ()]
    low = min(ends)
    step = math.gcd(*(w for offset in offsets for _, w in offset.terms), *(o.constant - low for o in offsets)) or 1
    return _Span(start + low, step, (max(ends) - low) // step + 1)


def _fetched(
    s: Schedule, variable: Variable, uses: list[_Read], swept: Sequence[str], spans: list[_Span], how: _Options
) -> lp.LoopKernel:
    source = p.Variable(variable.name)
    anchor = p.Subscript(source, tuple(span.start.expr for span in spans))
    users = [(insn, access.inames) for insn, access in uses]
    site = site_of(s, users, anchor, swept, shared=how.shared)
    axes = [axis for axis, span in enumerate(spans) if span.length > 1] or [len(spans) - 1]
    tags = variable.dim_tags or ()
    by_stride = sorted(axes, key=lambda axis: bool(tags) and getattr(tags[axis], "stride", None) == 1)
    lanes = [iname for iname in swept if kind_of(s._knl, iname) is Kind.LANES]
    width = how.width or (lanes_of(s._domains, lanes[0])[1] if lanes and not how.shared else 1)
    if count_of("the width", width) not in (1, 2, 4, 8, 16):
        raise IllegalStep(f"a vector has 2, 4, 8 or 16 lanes, not {width}")
    grid = _items(s, [insn for insn, _ in uses]) if how.shared else ()
    walk = _Walk(s._flat, how.name)
    found = walk.block([spans[axis].length for axis in by_stride], grid, how.loader, width)
    positions = [dict(zip(by_stride, found, strict=True)).get(axis, 0) for axis in range(len(spans))]

    index = tuple((span.start + Linear.of(at) * span.step).expr for span, at in zip(spans, positions, strict=True))
    tests = [*in_bounds(index, needed_shape(variable)), *walk.tests]

    stored = axes[::-1] if how.transpose else axes
    shape, use = [spans[axis].length for axis in stored], uses[0][1]
    forms = [Linear.of(spans[axis].position(use.index[axis])) for axis in stored]
    shape = _for_fragments(s, use, swept, forms, shape) if how.pad is None else [*shape[:-1], shape[-1] + how.pad]
    space = lp.AddressSpace.LOCAL if how.shared else lp.AddressSpace.PRIVATE
    temporary = lp.TemporaryVariable(how.name, variable.dtype, shape=tuple(shape), address_space=space)

    def element(at: Sequence[Expr]) -> p.Subscript:
        return p.Subscript(p.Variable(how.name), tuple(at[axis] for axis in stored))

    wanted = {access.index for _, access in uses}
    replacements: dict[Expr, Expr] = {
        part: element([span.position(i) for span, i in zip(spans, part.index_tuple, strict=True)])
        for insn, _ in uses
        for part in subexpressions(read_by(insn))
        if isinstance(part, p.Subscript) and array_name(part) == variable.name and part.index_tuple in wanted
    }
    copy = assignment(element(positions), p.Subscript(source, index), tests)
    return with_copy(walk.knl, site, temporary, copy, walk.loops, users, replacements)


class _Walk:
    """New loops that visit each element of a block once."""

    def __init__(self, knl: lp.LoopKernel, prefix: str) -> None:
        self.knl, self._prefix = knl, prefix
        self.loops: list[str] = []
        self.tests: list[Expr] = []

    def _loop(self, suffix: str, length: int, *tags: Lanes | str | None) -> Linear:
        iname = new_name(self.knl, None, f"{self._prefix}_{suffix}")
        self.knl = with_loop(self.knl, iname, (0, length - 1), *tags)
        self.loops.append(iname)
        return Linear.of(iname)

    def _passes(self, suffix: str, total: int, at_once: int) -> Linear:
        count = -(-total // at_once)
        return self._loop(suffix, count, "unr" if count <= MAX_UNROLLED_PASSES else None) * at_once

    def block(self, lengths: list[int], items: Sequence[int], loader: int | None, width: int) -> list[Expr]:
        """A position along each axis. The last axis is the fastest, and `items` is empty for a private copy."""
        *slow, fast = lengths
        rows, columns = math.prod(slow), -(-fast // width)
        if not items:
            positions = [self._loop(f"dim_{axis}", n).expr for axis, n in enumerate(slow)]
            column = self._loop(f"dim_{len(slow)}", columns)
        else:
            item, size = Linear(), math.prod(items)
            for axis, length in enumerate(items):
                item += self._loop(f"item_{axis}", length, f"l.{axis}") * math.prod(items[:axis])
            if loader is None and (columns % size == 0 or size % columns == 0):
                loader = min(size, columns)
            if loader is None:
                row, column = _divided(item + self._passes("pass", rows * columns, size), columns)
            elif size % count_of("loader", loader):
                raise IllegalStep(f"loader={loader} does not divide the {size} items of a work-group")
            else:
                row, column = (Linear(), item) if loader == size else _divided(item, loader)
                row += self._passes("row", rows, size // loader)
                column += self._passes("column", columns, loader)
            self.tests.append(p.Comparison(row.expr, "<", rows))
            positions = []
            for length in slow[:0:-1]:
                row, rest = _divided(row, length)
                positions.insert(0, rest.expr)
            positions = [row.expr, *positions][: len(slow)]
        if width > 1:
            column = column * width + self._loop("lane", width, "ilp", Lanes())
        self.tests.append(p.Comparison(column.expr, "<", fast))
        return [*positions, column.expr]


def _divided(form: Linear, by: int) -> tuple[Linear, Linear]:
    return (
        (form, Linear()) if by == 1 else (Linear.of(p.FloorDiv(form.expr, by)), Linear.of(p.Remainder(form.expr, by)))
    )


def prefetch_halo(
    s: Schedule, array: str, sweep: Names, *, pad: int | None = None, loader: int | None = None
) -> lp.LoopKernel:
    """`prefetch` an array that is read as ``a[i] if <i is inside a> else 0``, and put the zeros in the block.

        for i_outer:                                    for i_outer:
            for i_inner, r:                       ->        for a: block[a] = x[..] if <inside> else 0
                f(x[i+r-1] if <inside> else 0)              for i_inner, r: f(block[i_inner + r])

    The edges are tested once for each element, and no longer for each use. Any number can stand for the zero.
    """
    s, types = settled(s)
    variable = array_of(s._flat, array)
    fill, chosen = _fill_of(s, variable), None
    own = stored = declared_dtype(variable)
    if types and own:
        chosen = _type_of_choices(types, array)
        with np.errstate(all="ignore"):
            number = np.array(fill).astype(chosen)[()]
            if not np.array_equal(number.astype(own), number, equal_nan=True):
                fill, stored = cast("float", number), np.result_type(own, chosen)
    knl = s.prefetch(array, sweep, pad=pad, loader=loader)._flat
    blocks = knl.temporary_variables.keys() - s._flat.temporary_variables.keys()

    def unconditional(expr: Expr) -> Expr | None:
        if isinstance(expr, p.If) and _chosen_array(expr) in blocks:
            return TypeCast(chosen, expr.then) if stored and chosen and chosen != working(stored) else expr.then
        is_read = isinstance(expr, p.Subscript) and array_name(expr) in blocks
        return converted(expr, own) if own and is_read and stored != own else None

    def edited(insn: Instruction) -> Instruction:
        if not blocks.intersection(insn.assignee_var_names()):
            return insn.with_transformed_expressions(lambda expr: rewritten(expr, unconditional))
        edges = in_bounds(index_of(insn.expression), needed_shape(variable))
        block = knl.temporary_variables[insn.assignee_name]
        return insn.copy(
            expression=p.If(p.LogicalAnd(edges), insn.expression, fill),
            predicates=insn.predicates.difference(edges).union(in_bounds(index_of(insn.assignee), needed_shape(block))),
        )

    temporaries = dict(knl.temporary_variables)
    temporaries |= {name: temporaries[name].copy(dtype=stored) for name in blocks}
    knl = knl.copy(instructions=[edited(insn) for insn in knl.instructions], temporary_variables=temporaries)
    return with_accumulators_of(types, knl) if types else knl


def _type_of_choices(types: Types, array: str) -> np.dtype:
    """The type of ``array[i] if ... else NUMBER``, which the number and the statement have a say in."""
    parts = (pair for insn in types.knl.instructions for pair in places(types, insn))
    choices = [(part, place) for part, place in parts if isinstance(part, p.If) and _chosen_array(part) == array]
    dtypes = {explicit(types, choice, place).dtype for choice, place in choices}
    if len(dtypes) > 1:
        raise IllegalStep(f"the number that stands for the outside of {array} has several types. Use prefetch.")
    return dtypes.pop() if dtypes else working(types(p.Variable(array)))


def _chosen_array(choice: p.If) -> str | None:
    return array_name(choice.then) if isinstance(choice.then, p.Subscript) else None


def _fill_of(s: Schedule, variable: Variable) -> float:
    """The one number that stands for the elements outside the array, wherever it is read."""
    name, shape, fills = variable.name, needed_shape(variable), dict[str, float]()
    form = f"{name}[...] if <the subscript is inside {name}> else NUMBER"
    for insn in s._flat.instructions:
        parts = subexpressions((value_of(insn), *insn.predicates))
        for choice in (part for part in parts if isinstance(part, p.If) and _chosen_array(part) == name):
            chosen = Region.where(choice.condition)
            inside = Region.where(p.LogicalAnd(in_bounds(index_of(choice.then), shape)))
            if chosen is None or inside is None or not isinstance(choice.else_, int | float | np.number):
                raise IllegalStep(f"{choice} is not of the form {form}. Use prefetch.")
            for access in accesses(insn):
                if access.name == name and access.index == index_of(choice.then):
                    runs = s._domains.region(access.inames) & s._domains.assumptions
                    if not (runs & chosen <= inside and runs & inside <= chosen):
                        raise IllegalStep(f"{choice.condition} tests something other than the edges of {name}")
            fills[repr(float(choice.else_))] = cast("float", choice.else_)  # -0.0 equals 0.0.
    if len(fills) != 1:
        raise IllegalStep(f"{name} must be read as {form}, with one and the same number. Use prefetch.")
    return fills.popitem()[1]


def pipeline(s: Schedule, iname: str, buffers: int = 2) -> lp.LoopKernel:
    """Load the next iteration's prefetched blocks into registers while this iteration computes.

        for k:                          next = x[0]
            block = x[k]                for k:
            barrier             ->          block[k % 2] = next
            f(block)                        next = x[k + 1]
            barrier                         barrier
                                            f(block[k % 2])

    Two `buffers` take twice the local memory, and save one of the two barriers. Apply it once the loops stand. On
    CUDA, with more than two or around tensor cores, `cp.async` fills all but the one in use, and takes no registers.
    """
    knl, iname = s._knl, loop_of(s._knl, iname)
    if isinstance(buffers, bool) or buffers not in range(1, MAX_BUFFERS + 1):
        raise StepError(f"buffers is from 1 to {MAX_BUFFERS}, not {buffers!r}")
    if not (copies := copies_in(s._flat, s._domains, iname)):
        raise IllegalStep(
            f"nothing can be loaded ahead in loop {iname}. It must be the innermost sequential loop around a "
            "prefetch into local memory, of an array that the kernel does not write."
        )
    for block in (knl.temporary_variables[copy.insn.assignee_name] for copy in copies):
        if getattr(declared_dtype(block), "names", None):
            raise IllegalStep(f"{block.name} holds structs, which cannot be loaded ahead")
    loop = knl.inames[iname]
    tags = {tag for tag in loop.tags if not isinstance(tag, Pipelined)} | {Pipelined(int(buffers))}
    return knl.copy(inames={**knl.inames, iname: loop.copy(tags=frozenset(tags))})
