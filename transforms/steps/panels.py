"""Steps that fill a private temporary with one element for each iteration of some loops."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import loopy as lp
import pymbolic.primitives as p

from loopwright.common.errors import IllegalStep, StepError
from loopwright.ir.linear import Expr, Linear, in_bounds, names_in, substituted
from loopwright.ir.loops import Kind, kind_of
from loopwright.ir.polyhedra import Region
from loopwright.ir.statements import accesses, subexpressions
from loopwright.ir.storage import lanes_of
from loopwright.ir.tags import Lanes
from loopwright.transforms.kernel import Names, array_of, loops_of, new_name, retagged, with_loops
from loopwright.transforms.staging import constant_bounds, read_by, site_of, with_copy

if TYPE_CHECKING:
    from loopwright.transforms.schedule import Schedule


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
    variable, swept = array_of(s._flat, array), loops_of(s._knl, sweep)
    reads: dict[tuple[Expr, ...], list[tuple[Any, frozenset[str]]]] = {}
    for insn in s._flat.instructions:
        for access in accesses(insn):
            if access.name == array and not access.is_write and access.is_exact and access.inames >= set(swept):
                reads.setdefault(access.index, []).append((insn, access.inames))
    if not reads or not swept:
        raise StepError(f"{array} is not read inside all of the loops ({', '.join(swept)})")
    for number, (index, uses) in enumerate(reads.items()):
        parts = (part for insn, _ in uses for part in subexpressions(read_by(insn)))
        source = next(
            e for e in parts if isinstance(e, p.Subscript) and (e.aggregate.name, e.index_tuple) == (array, index)
        )
        temporary = new_name(s._flat, None if number else name, name or f"{array}_panel")
        nest = loops_of(s._knl, order) or swept
        s = s._with(tabulated(s, source, uses, swept, temporary, variable.dtype, nest, trim))
    return s


def tabulated(
    s: Schedule,
    source: Expr,
    uses: Sequence[tuple[Any, frozenset[str]]],
    sweep: Sequence[str],
    name: str,
    dtype: Any,
    order: Sequence[str],
    trim: bool = False,
) -> Any:
    """Compute `source` ahead for every iteration of `sweep`. `uses` pair instructions with the loops around it."""
    knl = s._flat
    if sorted(order) != sorted(sweep):
        raise StepError(f"order must name the same loops as the sweep: {', '.join(sweep)}")
    if parallel := [iname for iname in sweep if kind_of(knl, iname).is_hardware]:
        raise IllegalStep(f"a private panel cannot sweep the parallel loop {parallel[0]}. Use prefetch.")
    site = site_of(s, uses, source, sweep, shared=False)
    bounds = constant_bounds(s, sweep)
    twins, tiles = {}, set()
    for iname in order:
        kind = kind_of(knl, iname)
        if kind is Kind.LANES:
            first, width = lanes_of(s._domains, iname)
            bounds[iname] = first, first + width - 1
        twins[iname] = twin = new_name(knl, None, f"{name}_{iname}")
        tags = {Kind.LANES: ("ilp", Lanes()), Kind.TILE: ("unr",)}.get(kind, ())
        knl = retagged(with_loops(knl, {twin: bounds[iname]}), twin, *tags)
        tiles |= {iname} if tags else set()

    def renamed(expr: Expr) -> Expr:
        return substituted(expr, {iname: p.Variable(twin) for iname, twin in twins.items()})

    known = site.inames | set(sweep)
    conditions = [c.expr for c in s._domains.region(known).conditions(s._domains.region(site.inames))]
    conditions += _guards(s, source, uses, known)
    edges = tuple(renamed(condition) for condition in conditions if names_in(condition) & tiles)
    value = p.If(p.LogicalAnd(edges), renamed(source), 0) if edges else renamed(source)
    element = p.Subscript(p.Variable(name), tuple((Linear.of(iname) - bounds[iname][0]).expr for iname in sweep))
    element = element if sweep else element.aggregate
    predicates = frozenset(renamed(condition) for condition in conditions if not names_in(condition) & tiles)
    if trim:
        reached = s._domains.region(known).without(tiles).conditions(s._domains.region(site.inames))
        predicates |= {renamed(condition.expr) for condition in reached}
    shape = tuple(bounds[iname][1] - bounds[iname][0] + 1 for iname in sweep)
    temporary = lp.TemporaryVariable(
        name, None if dtype is lp.auto else dtype, shape=shape, address_space=lp.AddressSpace.PRIVATE
    )
    copy = lp.Assignment(renamed(element), value, predicates=predicates)
    return with_copy(knl, site, temporary, copy, list(twins.values()), {insn.id for insn, _ in uses}, {source: element})


def _guards(s: Schedule, source: Expr, uses: Sequence[tuple[Any, frozenset[str]]], known: frozenset[str]) -> list[Expr]:
    """Conditions that keep the reads in `source` inside their arrays, where the kernel makes them only sometimes."""
    reads = [part for part in subexpressions(source) if isinstance(part, p.Subscript)]
    names = {read.aggregate.name for read in reads}
    is_guarded = any(a.guards for insn, _ in uses for a in accesses(insn) if a.name in names)
    shapes = {read: s._flat.get_var_descriptor(read.aggregate.name).shape for read in reads}
    shaped = [read for read in reads if isinstance(shapes[read], tuple) and None not in shapes[read]]
    tests = [test for read in shaped for test in in_bounds(read.index_tuple, shapes[read])]
    is_plain = not is_guarded and all(not s._domains.coupled(inames - known) & known for _, inames in uses)
    if is_plain and not _needs_an_iteration(s, tests, uses, known):
        return []
    if any(isinstance(part, p.Subscript) for read in reads for part in subexpressions(read.index)):
        raise IllegalStep(f"{source} is indirect and is read only under a condition, so it cannot be read ahead")
    if len(shaped) < len(reads):
        raise IllegalStep(f"{source} is read only under a condition, and its array has no shape to keep a copy inside")
    return tests


def _needs_an_iteration(
    s: Schedule, tests: Sequence[Expr], uses: Sequence[tuple[Any, frozenset[str]]], known: frozenset[str]
) -> bool:
    """Whether a test holds only because some further loop is not empty, as for ``w[0]`` inside a loop over `w`."""
    ahead = s._domains.region(known) & s._domains.assumptions
    further = [s._domains.region(inames) for _, inames in uses if inames - known]
    lengths = frozenset().union(*(region.names for region in further)) - s._domains.inames
    regions = filter(None, (Region.where(test) for test in tests if names_in(test) & lengths))
    return any(not ahead <= inside and any(ahead & run <= inside for run in further) for inside in regions)
