"""The step that keeps results in private memory until they are final."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING

import loopy as lp
import pymbolic.primitives as p

from loopwright.common.dtypes import is_half
from loopwright.common.errors import IllegalStep, StepError
from loopwright.ir.linear import Expr, in_bounds, names_in, rewritten, substituted
from loopwright.ir.loops import kind_of, loop_order
from loopwright.ir.polyhedra import Region
from loopwright.ir.statements import Instruction, accesses, accumulation, assignment
from loopwright.ir.tags import Staged
from loopwright.ir.variables import Variable, declared_dtype, known_shape
from loopwright.transforms.kernel import Names, array_of, loops_of, new_name, pinned, with_loop
from loopwright.transforms.staging import constant_bounds, table_of

if TYPE_CHECKING:
    from loopwright.transforms.schedule import Schedule


def buffer(s: Schedule, array: str, inames: Names = (), *, name: str | None = None) -> lp.LoopKernel:
    """Update a private copy of the elements of `array` that the loops `inames` write, and store each once.

        for i:                          for i:
            for k:                          for j: held[j] = c[i,j]
                for j:          ->          for k, j: held[j] += f(i, j, k)
                    c[i,j] += f(i, j, k)    for j: c[i,j] = held[j]

    The copy starts from the array's values, so that updates and conditional writes keep them. Vector and `ilp` loops
    and work-items get a copy each whether they are named or not.
    """
    knl = s._flat
    variable, named = array_of(knl, array), loops_of(knl, inames)
    index, users = _users(knl, array, named)
    used = names_in(index) & knl.all_inames()
    swept = [iname for iname in named if iname in used and kind_of(knl, iname).is_ordered]
    site = _site(s, users, used - set(swept), swept)
    _check_apart(s, array, index, site, swept)
    earlier, later = _neighbours(knl, array, users, site)

    name, bounds = new_name(knl, name, f"{array}_buffer"), constant_bounds(s, swept)
    source, (held, shape) = p.Subscript(p.Variable(array), index), table_of(name, bounds)
    tests = [c.expr for c in s._domains.region(site.union(swept)).conditions(s._domains.region(site))]
    tests += _inside(s, variable, index, users, site.union(swept))
    new_id, hints = knl.get_instruction_id_generator(), []

    def copying(suffix: str, to: Expr, value: Expr, needs: frozenset[str]) -> lp.Assignment:
        nonlocal knl
        twins = {iname: new_name(knl, None, f"{name}_{suffix}_{iname}") for iname in swept}
        for iname, twin in twins.items():
            knl = with_loop(knl, twin, bounds[iname], *knl.inames[iname].tags)
        hints.append((*(iname for iname in s._order if iname in site), *twins.values()))
        insn = assignment(to, value, tests, new_id(f"{name}_{suffix}"))
        insn = insn.with_transformed_expressions(lambda e: substituted(e, {i: p.Variable(t) for i, t in twins.items()}))
        return insn.copy(within_inames=site.union(twins.values()), depends_on=needs, depends_on_is_final=True)

    is_set = _overwrites(users, array, site.union(swept), knl.recursive_insn_dep_map())
    loads = [] if is_set else [copying("load", held, source, earlier)]
    ids = frozenset(insn.id for insn in users)
    store = copying("store", source, held, ids)

    def redirected(insn: Instruction) -> Instruction:
        if insn.id not in ids:
            return insn.copy(depends_on=insn.depends_on | {store.id}) if insn.id in later else insn
        insn = insn.with_transformed_expressions(lambda e: rewritten(e, lambda x: held if _is(x, source) else None))
        return insn.copy(depends_on=insn.depends_on.union(load.id for load in loads), depends_on_is_final=True)

    space, tags = lp.AddressSpace.PRIVATE, frozenset({Staged()})
    temporary = lp.TemporaryVariable(name, variable.dtype, shape=shape, address_space=space, tags=tags)
    knl = knl.copy(
        instructions=[*loads, *map(redirected, knl.instructions), store],
        temporary_variables={**knl.temporary_variables, name: temporary},
    )
    return pinned(knl, loop_order(knl, hints))


def _is(expr: Expr, element: p.Subscript) -> bool:
    return isinstance(expr, p.Subscript) and expr.aggregate == element.aggregate and expr.index_tuple == element.index


def _users(knl: lp.LoopKernel, array: str, named: Sequence[str]) -> tuple[tuple[Expr, ...], list[Instruction]]:
    """The subscript of the most deeply nested write inside the loops `named`, and the statements that use it."""
    uses = {insn.id: [access for access in accesses(insn) if access.name == array] for insn in knl.instructions}
    writes = [access for found in uses.values() for access in found if access.is_write and access.inames >= set(named)]
    if not writes:
        raise StepError(f"{array} is not written{' inside ' * bool(named)}{', '.join(named)}")
    index = max(writes, key=lambda access: len(access.inames)).index
    users = [insn for insn in knl.instructions if any(access.index == index for access in uses[insn.id])]
    if moving := sorted(names_in(index) & knl.get_written_variables()):
        raise IllegalStep(f"the subscript of {array} depends on {moving[0]}, which the kernel writes")
    for insn in users:
        if not isinstance(insn, lp.Assignment) or insn.atomicity:
            raise IllegalStep(f"statement {insn.id} is atomic or no plain assignment, and must use {array} itself")
        if any(access.index != index or not access.is_exact for access in uses[insn.id]):
            raise IllegalStep(f"statement {insn.id} uses {array} with two subscripts, and would miss buffered values")
        is_reader = array in insn.read_dependency_names() and not accumulation(insn) and len(users) > 1
        if is_reader and is_half(declared_dtype(knl.get_var_descriptor(array))):
            raise IllegalStep(f"statement {insn.id} reads {array} rounded to half precision, which a buffer is not")
    return index, users


def _site(s: Schedule, users: Sequence[Instruction], picking: frozenset[str], swept: Sequence[str]) -> frozenset[str]:
    """The loops around the load and the store: those that pick the elements, and those outside them."""
    knl, order = s._flat, s._order
    around = frozenset.intersection(*(insn.within_inames for insn in users))
    if strays := sorted(picking.union(swept) - around):
        raise IllegalStep(f"loop {strays[0]} does not hold every statement that uses these elements")
    last = max((order.index(iname) for iname in picking if kind_of(knl, iname).is_ordered), default=0)
    outside = {iname for iname in order[:last] if iname in around and kind_of(knl, iname).is_ordered}
    if early := sorted(outside.intersection(swept)):
        raise IllegalStep(f"loop {early[0]} is outside {order[last]}. Buffer along {order[last]} too, or reorder them.")
    for insn in users:
        if parallel := sorted(i for i in insn.within_inames - picking if kind_of(knl, i).is_hardware):
            raise IllegalStep(f"the iterations of the parallel loop {parallel[0]} share the elements")
    return picking | outside


def _check_apart(s: Schedule, array: str, index: Sequence[Expr], site: frozenset[str], swept: Sequence[str]) -> None:
    """No element may have two copies at once."""
    loops = [*swept, *sorted(iname for iname in site if not kind_of(s._flat, iname).is_ordered)]
    others = {iname: f"{iname}'" for iname in loops}
    variables = {iname: p.Variable(other) for iname, other in others.items()}
    same = (Region.where(p.Comparison(i, "==", substituted(i, variables))) for i in index)
    differ = Region.where(p.LogicalOr(tuple(p.Comparison(p.Variable(i), "!=", v) for i, v in variables.items())))
    points = s._domains.region(site.union(swept)) & s._domains.assumptions
    if not Region.all_of(filter(None, [points, points.renamed(others), differ, *same])).is_empty:
        raise IllegalStep(f"different iterations of {', '.join(loops)} may use the same element of {array}")


def _neighbours(
    knl: lp.LoopKernel, array: str, users: Sequence[Instruction], site: frozenset[str]
) -> tuple[frozenset[str], set[str]]:
    """The statements that the load waits for, and those that wait for the store."""
    needs, ids = knl.recursive_insn_dep_map(), {insn.id for insn in users}
    inner = frozenset().union(*(insn.within_inames for insn in users)) - site
    earlier, later = set(), set()
    for other in knl.instructions:
        if other.id in ids or not (array in other.dependency_names() or isinstance(other, lp.BarrierInstruction)):
            continue
        is_before, is_after = any(other.id in needs[id_] for id_ in ids), bool(ids & needs[other.id])
        if (is_before and is_after) or other.within_inames & inner:
            raise IllegalStep(f"statement {other.id} needs {array} while its values would be in the buffer")
        earlier |= {other.id} if is_before else set()
        later |= {other.id} if is_after else set()
    return frozenset(earlier), later


def _inside(
    s: Schedule, variable: Variable, index: Sequence[Expr], users: Sequence[Instruction], loops: frozenset[str]
) -> list[Expr]:
    """Tests that keep the copies inside the array, where the kernel uses an element only sometimes."""
    uses = [access for insn in users for access in accesses(insn) if access.name == variable.name]
    points = s._domains.region(loops)
    if any(not a.guards and points <= s._domains.region(a.inames).without(a.inames - loops) for a in uses):
        return []
    if (shape := known_shape(variable)) is None:
        raise IllegalStep(f"{variable.name} is used only sometimes, so it needs a known shape")
    if names_in(tuple(index)) - s._domains.inames - points.names and any(access.guards for access in uses):
        raise IllegalStep(f"the subscript of {variable.name} is indirect and is used only under a condition")
    return list(in_bounds(index, shape))


def _overwrites(
    users: Sequence[Instruction], array: str, loops: frozenset[str], needs: Mapping[str, Collection[str]]
) -> bool:
    """Whether the first statement sets every element, so that there is nothing to load."""
    first = min(users, key=lambda insn: len(needs[insn.id]))
    is_first = all(first.id in needs[insn.id] for insn in users if insn is not first)
    is_whole = isinstance(first.assignee, p.Subscript)  # And not one member of a struct.
    sets = is_whole and first.assignee_name == array and array not in names_in(first.expression)
    return is_first and sets and first.within_inames == loops and not first.predicates
