"""The step that computes an expression ahead of its uses."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import loopy as lp
import numpy as np
import pymbolic.primitives as p
from loopy.symbolic import Reduction

from loopwright.common.errors import IllegalStep, StepError
from loopwright.ir.linear import Expr, Linear, names_in, substituted
from loopwright.ir.loops import Kind, axis_of, kind_of
from loopwright.ir.prepare import quiet_loopy, typed, with_working_types
from loopwright.ir.statements import accesses, children, may_divide_by_zero, subexpressions
from loopwright.ir.tags import Lanes
from loopwright.transforms import matching
from loopwright.transforms.kernel import Names, has_narrow_values, loops_of, new_name, retagged, with_loops
from loopwright.transforms.staging import constant_bounds, site_of, with_copy
from loopwright.transforms.steps.panels import tabulated

if TYPE_CHECKING:
    from loopwright.transforms.schedule import Schedule

Use = tuple[Any, frozenset[str]]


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
    knl, sources = matching.found(s._flat, with_rules, what)
    s = s._with(knl)
    uses = {source: [use for use in _uses(knl, source) if use[1] >= set(swept)] for source in sources}
    if not (sources := [source for source in sources if uses[source]]):
        raise StepError(f"{what} is not used inside all of the loops ({', '.join(swept)})")
    for number, source in enumerate(sources):
        table = new_name(s._flat, None if number else name, name or f"{what if what.isidentifier() else 'the'}_table")
        if users := [use for use in _uses(s._flat, source) if use[1] >= set(swept)]:
            s = s._with(_tabulated(s, source, users, swept, table))
    return s


def _uses(knl: Any, source: Expr) -> list[Use]:
    def around(expr: Expr, inames: frozenset[str]) -> Iterator[frozenset[str]]:
        if isinstance(expr, p.ExpressionNode) and expr == source:
            yield inames
        else:
            for child in children(expr):
                yield from around(child, inames.union(expr.inames if isinstance(expr, Reduction) else ()))

    insns = (insn for insn in knl.instructions if isinstance(insn, lp.MultiAssignmentBase))
    return [(insn, inames) for insn in insns for inames in around(insn.expression, insn.within_inames)]


def _tabulated(s: Schedule, source: Expr, uses: Sequence[Use], sweep: Sequence[str], name: str) -> Any:
    knl = s._flat
    reductions = [part for part in subexpressions(source) if isinstance(part, Reduction)]
    summed = frozenset(iname for reduction in reductions for iname in reduction.inames)
    if any(reduction.is_tuple_typed for reduction in reductions):
        raise IllegalStep(f"{source} has several results, and a table holds one")
    for variable in sorted(names_in(source)):
        for id_ in knl.writer_map().get(variable, ()):
            if loops := sorted(knl.id_to_insn[id_].within_inames.intersection(sweep)):
                raise IllegalStep(f"{variable} changes inside loop {loops[0]}, so it cannot be read ahead of that loop")
    divisors = names_in(tuple(part.denominator for part in subexpressions(source) if may_divide_by_zero(part)))
    if any(access.guards and access.name in divisors for insn, _ in uses for access in accesses(insn)):
        raise IllegalStep(f"{source} is computed only under a condition, and ahead of that it might divide by zero")
    is_shared = any(kind_of(knl, iname) is Kind.ITEM for iname in sweep)
    if is_shared:
        result = _shared(s, source, uses, sweep, name)
    else:
        result = tabulated(s, source, uses, sweep, name, None, sweep)
    (copy,) = (insn for insn in result.instructions if name in insn.assignee_var_names())
    if strays := sorted(s._domains.coupled(summed) - summed - copy.within_inames):
        raise IllegalStep(f"the bounds of the reduction involve loop {strays[0]}, so it must stay inside that loop")
    if summed & names_in(tuple(copy.predicates)):
        raise IllegalStep(f"the reduction over {min(summed)} is computed only under a condition, so not ahead of it")
    if _has_fractions_of_integers(knl, source):
        result = _as_precise_as_its_users(s._unit.with_kernel(result), name, uses)
    if not has_narrow_values(knl):
        return result
    with quiet_loopy():
        return with_working_types(s._unit.with_kernel(result), [name]).default_entrypoint


def _has_fractions_of_integers(knl: Any, source: Expr) -> bool:
    """Whether some part, such as ``sqrt(i)``, takes its precision from the statement and not from its operands."""
    dtypes = {v.name: getattr(v.dtype, "numpy_dtype", None) for v in (*knl.args, *knl.temporary_variables.values())}
    integers = knl.all_inames() | knl.all_params() | {n for n, t in dtypes.items() if t is not None and t.kind in "iu"}
    parts = (part for part in subexpressions(source) if isinstance(part, p.Call | p.Quotient | p.Power))
    return any(names_in(tuple(children(part))) <= integers for part in parts)


def _as_precise_as_its_users(unit: Any, name: str, uses: Sequence[Use]) -> Any:
    knl = unit.default_entrypoint
    with quiet_loopy():
        inferred = typed(unit).default_entrypoint
    own = inferred.temporary_variables[name].dtype.numpy_dtype
    results = [inferred.get_var_descriptor(n).dtype.numpy_dtype for insn, _ in uses for n in insn.assignee_var_names()]
    if own.kind not in "fc" or not {np.dtype(np.float64), np.dtype(np.complex128)}.intersection(results):
        return knl
    table = knl.temporary_variables[name].copy(dtype=np.result_type(own, np.float64))
    return knl.copy(temporary_variables={**knl.temporary_variables, name: table})


def _shared(s: Schedule, source: Expr, uses: Sequence[Use], sweep: Sequence[str], name: str) -> Any:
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
    twins = {}
    for iname in sweep:
        twins[iname] = twin = new_name(knl, None, f"{name}_{iname}")
        kind = kind_of(knl, iname)
        tags = {Kind.LANES: ("ilp", Lanes()), Kind.TILE: ("unr",)}.get(kind, ())
        tags = (f"l.{axis_of(knl, iname)}",) if kind is Kind.ITEM else tags
        knl = retagged(with_loops(knl, {twin: bounds[iname]}), twin, *tags)

    def renamed(expr: Expr) -> Expr:
        return substituted(expr, {iname: p.Variable(twin) for iname, twin in twins.items()})

    conditions = s._domains.region(known).conditions(s._domains.region(site.inames))
    element = p.Subscript(p.Variable(name), tuple((Linear.of(iname) - bounds[iname][0]).expr for iname in sweep))
    shape = tuple(bounds[iname][1] - bounds[iname][0] + 1 for iname in sweep)
    table = lp.TemporaryVariable(name, shape=shape, address_space=lp.AddressSpace.LOCAL)
    copy = lp.Assignment(renamed(element), renamed(source), predicates=frozenset(renamed(c.expr) for c in conditions))
    return with_copy(knl, site, table, copy, list(twins.values()), {insn.id for insn, _ in uses}, {source: element})
