"""Steps that fill a temporary with one element for each iteration of some loops."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import loopy as lp
import numpy as np
import pymbolic.primitives as p
from loopy.symbolic import Reduction
from loopy.types import LoopyType

from loopwright.common.errors import IllegalStep, StepError
from loopwright.ir.linear import Expr, Interval, in_bounds, names_in, substituted
from loopwright.ir.loops import Kind, axis_of, kind_of
from loopwright.ir.polyhedra import Region
from loopwright.ir.statements import accesses, array_name, assignment, children, may_divide_by_zero, subexpressions
from loopwright.ir.storage import lanes_of
from loopwright.ir.tags import Lanes
from loopwright.ir.value_types import Types
from loopwright.ir.variables import known_shape
from loopwright.transforms import matching
from loopwright.transforms.kernel import Names, array_of, loops_of, new_name, with_loop
from loopwright.transforms.legality.timeline import GLOBAL
from loopwright.transforms.moved_values import movable, places, settled, with_accumulators_of
from loopwright.transforms.staging import Use, bounds_in, constant_bounds, read_by, site_of, table_of, with_copy

if TYPE_CHECKING:
    from loopwright.transforms.schedule import Schedule

_TWIN_TAGS: dict[Kind, tuple[str | Lanes, ...]] = {Kind.LANES: ("ilp", Lanes()), Kind.TILE: ("unr",)}


def pack(
    s: Schedule, array: str, sweep: Names, *, name: str | None = None, order: Names | None = None, trim: bool = False
) -> Schedule:
    """Copy what the loops `sweep` read of `array` into a private panel that has one axis for each of those loops.

        for j_outer:                        for j_outer:
            for i, k, j_inner:      ->          for k, j_inner: panel[k, j_inner] = b[k, j]
                f(b[k, j])                      for i, k, j_inner: f(panel[k, j_inner])

    Name the loops in the order in which they run, and the panel is read straight through, whatever the array's
    layout. Partial tiles are filled with zeros, and so are those wholly past the end unless `trim` leaves them out.
    `order` nests the copy's own loops; by default it is `sweep`.
    """
    s = settled(s)[0] if array_of(s._flat, array).dtype is None else s
    variable, swept = array_of(s._flat, array), loops_of(s._knl, sweep)
    reads: dict[tuple[Expr, ...], list[Use]] = {}
    for insn in s._flat.instructions:
        for access in accesses(insn):
            if access.name == array and not access.is_write and access.is_exact and access.inames >= set(swept):
                reads.setdefault(access.index, []).append((insn, access.inames))
    if not reads or not swept:
        raise StepError(f"{array} is not read inside all of the loops ({', '.join(swept)})")
    for number, (index, uses) in enumerate(reads.items()):
        parts = (part for insn, _ in uses for part in subexpressions(read_by(insn)))
        elements = (part for part in parts if isinstance(part, p.Subscript) and array_name(part) == array)
        source = next(element for element in elements if element.index_tuple == index)
        temporary = new_name(s._flat, None if number else name, name or f"{array}_panel")
        nest = loops_of(s._knl, order) or swept
        s = s._with(_private(s, source, source, uses, swept, temporary, variable.dtype, nest, trim))
    return s


def _private(
    s: Schedule,
    source: Expr,
    value: Expr,
    uses: Sequence[Use],
    sweep: Sequence[str],
    name: str,
    dtype: LoopyType | np.dtype | None,
    order: Sequence[str],
    trim: bool = False,
) -> lp.LoopKernel:
    """A private table that stands for `source`, with `value` for every iteration of `sweep`."""
    knl = s._flat
    if sorted(order) != sorted(sweep):
        raise StepError(f"order must name the same loops as the sweep: {', '.join(sweep)}")
    if parallel := [iname for iname in sweep if kind_of(knl, iname).is_hardware]:
        raise IllegalStep(f"a private panel cannot sweep the parallel loop {parallel[0]}. Use prefetch.")
    site = site_of(s, uses, source, sweep, shared=False)
    bounds = constant_bounds(s, sweep)
    for iname in (iname for iname in order if kind_of(knl, iname) is Kind.LANES):
        first, width = lanes_of(s._domains, iname)
        bounds[iname] = first, first + width - 1
    tiles = {iname for iname in sweep if kind_of(knl, iname) in (Kind.LANES, Kind.TILE)}
    known = site.inames | set(sweep)
    conditions = [c.expr for c in s._domains.region(known).conditions(s._domains.region(site.inames))]
    conditions += _guards(s, source, uses, known)
    edges = tuple(condition for condition in conditions if names_in(condition) & tiles)
    tests = [condition for condition in conditions if not names_in(condition) & tiles]
    if dtype and dtype is not lp.auto and lp.to_loopy_type(dtype).numpy_dtype.names:  # A struct has no zero.
        edges, tests = (), conditions
    if trim:
        tests += [c.expr for c in s._domains.region(known).without(tiles).conditions(s._domains.region(site.inames))]
    knl, twins = _with_twin_loops(knl, name, {iname: bounds[iname] for iname in order})
    element, shape = table_of(name, bounds)
    table = lp.TemporaryVariable(name, None if dtype is lp.auto else dtype, shape, lp.AddressSpace.PRIVATE)
    target, value = substituted(element, twins), substituted(value, twins)
    value = p.If(p.LogicalAnd(tuple(substituted(edge, twins) for edge in edges)), value, 0) if edges else value
    copy = assignment(target, value, (substituted(test, twins) for test in tests))
    return with_copy(knl, site, table, copy, list(map(str, twins.values())), uses, {source: element})


def _with_twin_loops(
    knl: lp.LoopKernel, table: str, bounds: Mapping[str, Interval]
) -> tuple[lp.LoopKernel, dict[str, Expr]]:
    """Add the loops that fill a table: one for each swept loop, which runs in the same way."""
    twins: dict[str, Expr] = {}
    for iname, ends in bounds.items():
        twin, kind = new_name(knl, None, f"{table}_{iname}"), kind_of(knl, iname)
        tags = (f"l.{axis_of(knl, iname)}",) if kind is Kind.ITEM else _TWIN_TAGS.get(kind, ())
        knl, twins[iname] = with_loop(knl, twin, ends, *tags), p.Variable(twin)
    return knl, twins


def _guards(s: Schedule, source: Expr, uses: Sequence[Use], known: frozenset[str]) -> Sequence[Expr]:
    """Conditions that keep the reads in `source` inside their arrays, where the kernel makes them only sometimes."""
    reads = [part for part in subexpressions(source) if isinstance(part, p.Subscript)]
    names = {array_name(read) for read in reads}
    is_guarded = any(a.guards for insn, _ in uses for a in accesses(insn) if a.name in names)
    shapes = [(read, known_shape(s._flat.get_var_descriptor(array_name(read)))) for read in reads]
    tests = [test for read, shape in shapes if shape is not None for test in in_bounds(read.index_tuple, shape)]
    is_plain = not is_guarded and all(not s._domains.coupled(inames - known) & known for _, inames in uses)
    if is_plain and not _needs_an_iteration(s, tests, uses, known):
        return []
    if any(isinstance(part, p.Subscript) for read in reads for part in subexpressions(read.index)):
        raise IllegalStep(f"{source} is indirect and is read only under a condition, so it cannot be read ahead")
    if any(shape is None for _, shape in shapes):
        raise IllegalStep(f"{source} is read only under a condition, and its array has no shape to keep a copy inside")
    # Where the source itself passes over a read, its value is needed although that read would lie outside.
    made = accesses(assignment(p.Variable("lw_table"), source, ()))
    return [
        test
        for read, shape in shapes
        for bound in in_bounds(read.index_tuple, shape or ())
        for guards in dict.fromkeys(a.guards for a in made if (a.name, a.index) == (array_name(read), read.index_tuple))
        for test in _if_made(bound, guards)
    ]


def _if_made(bound: Expr, guards: tuple[Expr, ...]) -> list[Expr]:
    """The test that a read keeps to `bound`, or that its `guards` do not let it happen."""
    if not guards:
        return [bound]
    made, inside = Region.where(p.LogicalAnd(guards)), Region.where(bound)
    return [] if made and inside and made <= inside else [p.LogicalOr((bound, p.LogicalNot(p.LogicalAnd(guards))))]


def _needs_an_iteration(s: Schedule, tests: Sequence[Expr], uses: Sequence[Use], known: frozenset[str]) -> bool:
    """Whether a test holds only because some further loop is not empty, as for ``w[0]`` inside a loop over `w`."""
    ahead = s._domains.region(known) & s._domains.assumptions
    further = [s._domains.region(inames) for _, inames in uses if inames - known]
    lengths = frozenset().union(*(region.names for region in further)) - s._domains.inames
    regions = filter(None, (Region.where(test) for test in tests if names_in(test) & lengths))
    return any(not ahead <= inside and any(ahead & run <= inside for run in further) for inside in regions)


def precompute(s: Schedule, what: str, sweep: Names = (), *, name: str | None = None) -> Schedule:
    """Compute an expression once, as far out as its loops allow, and keep it for each iteration of `sweep`.

        for e, x:                                   for e:
            y[x,e] = sum(r, c[x,r] * f(r,e))   ->       for r: table[r] = f(r,e)
                                                        for x: y[x,e] = sum(r, c[x,r] * table[r])

    `what` is a substitution rule, the loop of an inner reduction, or an expression in the kernel's original loops,
    where an array's subscripts may be left out: `"jac*vec"`. The table is private, or in local memory if `sweep` has a
    loop on work-items. It is filled by new loops `NAME_LOOP`, one for each swept loop, which later steps can tag.
    """
    swept = loops_of(s._knl, sweep)
    with_rules = s._knl if s._knl.substitutions else s._origin.default_entrypoint
    s, types = settled(s)
    knl, sources = matching.found(s._flat, with_rules, what, types)
    s = s._with(knl)
    if not (sources := [source for source in sources if _uses(knl, source, swept)]):
        raise StepError(f"{what} is not used inside all of the loops ({', '.join(swept)})")
    for number, source in enumerate(sources):
        table = new_name(s._flat, None if number else name, name or f"{what if what.isidentifier() else 'the'}_table")
        if users := _uses(s._flat, source, swept):
            s = s._with(_tabulated(s, source, users, swept, table, is_typed=bool(types)))
    return s


def _uses(knl: lp.LoopKernel, source: Expr, sweep: Sequence[str]) -> list[Use]:
    def around(expr: Expr, inames: frozenset[str]) -> Iterator[frozenset[str]]:
        if isinstance(expr, p.ExpressionNode) and expr == source:
            yield inames
        else:
            for child in children(expr):
                yield from around(child, inames.union(expr.inames if isinstance(expr, Reduction) else ()))

    insns = (insn for insn in knl.instructions if isinstance(insn, lp.MultiAssignmentBase))
    uses = ((insn, inames) for insn in insns for inames in around(insn.expression, insn.within_inames))
    return [(insn, inames) for insn, inames in uses if inames >= set(sweep)]


def _tabulated(
    s: Schedule, source: Expr, uses: Sequence[Use], sweep: Sequence[str], name: str, *, is_typed: bool
) -> lp.LoopKernel:
    knl = s._flat
    reductions = [part for part in subexpressions(source) if isinstance(part, Reduction)]
    summed = frozenset(iname for reduction in reductions for iname in reduction.inames)
    if any(reduction.is_tuple_typed for reduction in reductions):
        raise IllegalStep(f"{source} has several results, and a table holds one")
    # Whether an element of an array in memory changes meanwhile is for the dependence analysis to say, as in `pack`.
    is_element = isinstance(source, p.Subscript) and array_of(knl, array_name(source)).address_space == GLOBAL
    read = names_in(source.index if isinstance(source, p.Subscript) and is_element else source)
    for variable in sorted(read | bounds_in(s, source)):
        for id_ in knl.writer_map().get(variable, ()):
            if loops := sorted(knl.id_to_insn[id_].within_inames.intersection(sweep)):
                raise IllegalStep(f"{variable} changes inside loop {loops[0]}, so it cannot be read ahead of that loop")
    divisors = names_in(tuple(part.denominator for part in subexpressions(source) if may_divide_by_zero(part)))
    if any(access.guards and access.name in divisors for insn, _ in uses for access in accesses(insn)):
        raise IllegalStep(f"{source} is computed only under a condition, and ahead of that it might divide by zero")
    types = Types(knl, s._unit.callables_table)
    value, dtype = _value_for_a_table(types, source, uses) if is_typed else (source, None)
    if any(kind_of(knl, iname) is Kind.ITEM for iname in sweep):
        result = _shared(s, source, value, uses, sweep, name, dtype)
    else:
        result = _private(s, source, value, uses, sweep, name, dtype, sweep)
    (copy,) = (insn for insn in result.instructions if name in insn.assignee_var_names())
    if strays := sorted(s._domains.coupled(summed) - summed - copy.within_inames):
        raise IllegalStep(f"the bounds of the reduction involve loop {strays[0]}, so it must stay inside that loop")
    if summed & names_in(tuple(copy.predicates)):
        raise IllegalStep(f"the reduction over {min(summed)} is computed only under a condition, so not ahead of it")
    return with_accumulators_of(types, result) if is_typed else result


def _value_for_a_table(types: Types, source: Expr, uses: Sequence[Use]) -> tuple[Expr, np.dtype]:
    """As its users compute it, and the type in which they do."""
    found = {place for insn, _ in uses for part, place in places(types, insn) if part == source}
    (value, dtype), *others = (movable(types, source, place) for place in sorted(found, key=str))
    if any(other != (value, dtype) for other in others):
        raise IllegalStep(f"{source} is computed for results of different types, so no one table serves them all")
    return value, dtype


def _shared(
    s: Schedule, source: Expr, value: Expr, uses: Sequence[Use], sweep: Sequence[str], name: str, dtype: np.dtype | None
) -> lp.LoopKernel:
    """A table in local memory. Each swept loop on work-items has a twin on the same axis."""
    knl = s._flat
    if groups := [iname for iname in sweep if kind_of(knl, iname) is Kind.GROUP]:
        raise IllegalStep(f"work-groups share no memory, so a table cannot sweep {groups[0]}")
    site, bounds = site_of(s, uses, source, sweep, shared=True), constant_bounds(s, sweep)
    if items := sorted(iname for iname in site.inames if kind_of(knl, iname) is Kind.ITEM):
        raise IllegalStep(f"the table depends on loop {items[0]}, which is on work-items too. Sweep it as well.")
    known = site.inames | set(sweep)
    reads = [a for insn, _ in uses for a in accesses(insn) if a.index and a.name in names_in(source)]
    if any(access.guards for access in reads):
        raise IllegalStep(f"{source} is computed only under a condition, so it cannot be computed ahead")
    conditions = s._domains.region(known).conditions(s._domains.region(site.inames))
    (knl, twins), (element, shape) = _with_twin_loops(knl, name, bounds), table_of(name, bounds)
    table = lp.TemporaryVariable(name, dtype, shape=shape, address_space=lp.AddressSpace.LOCAL)
    tests = (substituted(condition.expr, twins) for condition in conditions)
    copy = assignment(substituted(element, twins), substituted(value, twins), tests)
    return with_copy(knl, site, table, copy, list(map(str, twins.values())), uses, {source: element})
