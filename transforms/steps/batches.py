"""Steps that let the iterations of a loop with a long body, as over particles or cells, run side by side."""

from __future__ import annotations

from typing import TYPE_CHECKING

import loopy as lp
import numpy as np
import pymbolic.primitives as p
from loopy.kernel.instruction import AtomicUpdate
from loopy.types import AtomicNumpyType

from loopwright.common.dtypes import is_half
from loopwright.common.errors import IllegalStep, StepError, unknown
from loopwright.ir.linear import Expr, Linear, in_bounds, is_integer, names_in, rewritten, substituted
from loopwright.ir.loops import Kind, kind_of
from loopwright.ir.nest import instructions, nest
from loopwright.ir.polyhedra import Region
from loopwright.ir.statements import Instruction, all_loops, index_of, update_of
from loopwright.ir.tags import PerLane
from loopwright.ir.updates import identity
from loopwright.ir.variables import declared_dtype, known_shape
from loopwright.transforms.kernel import Names, loop_of, names_of, new_name, summed_loops, with_loop
from loopwright.transforms.moved_values import settled
from loopwright.transforms.shared_bounds import with_ids
from loopwright.transforms.steps.updates import joined, needed_types, total_type

if TYPE_CHECKING:
    from loopwright.transforms.schedule import Schedule


def keep_private(s: Schedule, temporaries: Names | None = None) -> lp.LoopKernel:
    """Move temporaries to private memory, where each work-item and each lane of a vector has a copy of its own.

        local t                 private t
        for i:          ->      for i:
            t = f(i)                t = f(i)

    By default these are all the local temporaries that the kernel writes.
    """
    knl = s._flat
    written = {name: knl.temporary_variables[name] for name in knl.get_written_variables() - knl.arg_dict.keys()}
    local = [name for name, temporary in written.items() if temporary.address_space == lp.AddressSpace.LOCAL]
    moved = {}
    for name in local if temporaries is None else names_of(temporaries):
        if name not in written:
            raise StepError(unknown("written temporary", name, written))
        shape = known_shape(written[name])
        if shape is None or not all(map(is_integer, shape)) or written[name].initializer is not None:
            raise IllegalStep(f"{name} needs a constant shape and no initial values to be private")
        if any(kind.var_name == name for insn in knl.instructions for kind in getattr(insn, "atomicity", ())):
            raise IllegalStep(f"{name} is updated atomically, which private memory cannot be")
        if is_half(declared_dtype(written[name])) and written[name].address_space == lp.AddressSpace.GLOBAL:
            raise IllegalStep(f"{name} is rounded to half precision, which only global memory does")
        moved[name] = written[name].copy(address_space=lp.AddressSpace.PRIVATE)
    return knl.copy(temporary_variables={**knl.temporary_variables, **moved})


def atomic(s: Schedule, array: str) -> lp.LoopKernel:
    """Make the updates of a global array atomic, so that the loops around them can go to work-groups and work-items.

    for i:                          for i:
        y[at[i]] += f(i)    ->          atomically y[at[i]] += f(i)
    """
    s, types = settled(s)
    knl = s._flat
    updates = {insn.id: insn for insn in knl.instructions if update_of(insn) and insn.assignee_name == array}
    if not updates:
        raise StepError(f"{array!r} has no update such as `x = x + term`")
    variable = knl.get_var_descriptor(array)
    if variable.address_space != lp.AddressSpace.GLOBAL:
        raise IllegalStep(f"{array} is not in global memory")
    (dtype,) = {total_type(types or needed_types(s), insn) for insn in _of_whole_elements(array, *updates.values())}
    if dtype.kind not in "iuf" or dtype.itemsize < 4:
        raise IllegalStep(f"atomic updates need real numbers of 32 or 64 bits, and {array} holds {dtype}")
    marked = variable.copy(dtype=AtomicNumpyType(dtype))
    return knl.copy(
        instructions=[i.copy(atomicity=(AtomicUpdate(array),)) if i.id in updates else i for i in knl.instructions],
        args=[marked if arg is variable else arg for arg in knl.args],
        temporary_variables={name: marked if t is variable else t for name, t in knl.temporary_variables.items()},
    )


def _of_whole_elements(array: str, *updates: Instruction) -> tuple[Instruction, ...]:
    if not all(isinstance(insn.assignee, p.Variable | p.Subscript) for insn in updates):
        raise IllegalStep(f"{array} is updated by its members, or through a flat subscript")
    return updates


def partial_totals(s: Schedule, iname: str, lanes: str) -> lp.LoopKernel:
    """Give each iteration of the vector or tile loop `lanes` its own part of each total that `iname` keeps.

                                                for lanes: part[:] = 0
        for j:                                  for j:
            for lanes, c:               ->          for lanes, c: part[c] += f(j, lanes, c)
                y[c] += f(j, lanes, c)          for lanes: y[:] += part[:]

    The lanes are then joined once, and not in each iteration. The loop may do anything else beside its updates.
    """
    s, types = settled(s)
    knl = s._flat
    iname, lanes = loop_of(knl, iname), loop_of(knl, lanes)
    if not kind_of(knl, iname).is_ordered or kind_of(knl, lanes) not in (Kind.LANES, Kind.TILE):
        raise StepError(f"{iname} must be a sequential loop, and {lanes} a vector loop or one tagged ilp")
    if any(isinstance(insn, lp.BarrierInstruction) and iname in insn.within_inames for insn in knl.instructions):
        raise IllegalStep(f"loop {iname} holds a barrier")
    updates = [insn for insn in running_totals(s, iname, lanes) if lanes in insn.within_inames]
    if not updates or {iname, lanes} & summed_loops(knl):
        raise IllegalStep(f"the iterations of {iname} and {lanes} share no total, as in `x = x + term`")
    for insn in updates:
        knl = _with_part(s, knl, insn.id, iname, lanes, total_type(types or needed_types(s), insn))
    return knl.copy(inames={**knl.inames, lanes: knl.inames[lanes].tagged(PerLane())})


def running_totals(s: Schedule, *inames: str) -> list[Instruction]:
    """The updates in the first of some loops whose elements none of those loops picks, and that nothing there reads."""
    knl = s._flat
    body = [insn for insn in knl.instructions if inames[0] in all_loops(insn)]
    moving = {*inames, *(name for insn in body for name in insn.assignee_var_names())}

    def is_total(insn: Instruction) -> bool:
        if not (update := update_of(insn)) or not isinstance(insn.assignee, p.Variable | p.Subscript):
            return False
        name = insn.assignee_name
        users = [other for other in knl.instructions if name in other.dependency_names()]
        is_own = name in knl.temporary_variables and any(all(i in all_loops(u) for u in users) for i in inames)
        are_alike = all(
            (update_of(other) or ("",))[0] == update[0] and other.assignee_name == name
            for other in users
            if inames[0] in all_loops(other)
        )
        is_fixed = moving.isdisjoint(names_in(index_of(insn.assignee))) and name not in s._domains.parameters
        return are_alike and is_fixed and not is_own and _lies_inside(s, insn, inames[0])

    return [insn for insn in body if inames[0] in insn.within_inames and is_total(insn)]


def _inner_loops(s: Schedule, insn: Instruction, iname: str) -> set[str]:
    """Those of a statement that run anew in each iteration of `iname`."""
    later = s._order[s._order.index(iname) :]
    outside = all_loops(*(other for other in s._flat.instructions if iname not in all_loops(other)))
    return {i for i in insn.within_inames.intersection(later) if kind_of(s._flat, i).is_ordered or i not in outside}


def _lies_inside(s: Schedule, insn: Instruction, iname: str) -> bool:
    """Whether the elements of a total exist even where no update of them happens."""
    index, inner = index_of(insn.assignee), _inner_loops(s, insn, iname)
    box = {loop: ends for loop in inner & names_in(index) if (ends := s._domains.interval(loop))}
    shape = known_shape(s._flat.get_var_descriptor(insn.assignee_name))
    if shape is None or len(shape) != len(index) or len(box) < len(inner & names_in(index)):
        return False
    inside = Region.where(p.LogicalAnd(in_bounds(index, shape)))
    around = s._domains.region(insn.within_inames - inner) & s._domains.assumptions & Region.box(box)
    return inside is not None and around <= inside and all(first <= last for first, last in box.values())


def _with_part(s: Schedule, knl: lp.LoopKernel, id_: str, iname: str, lanes: str, dtype: np.dtype) -> lp.LoopKernel:
    insn, new_id = knl.id_to_insn[id_], knl.get_instruction_id_generator()
    total, (operation, _) = insn.assignee_name, update_of(insn) or ("sum", 0)
    inner = _inner_loops(s, insn, iname)
    box = {loop: s._domains.interval(loop) or (0, 0) for loop in sorted(inner & names_in(index_of(insn.assignee)))}
    name, shape = new_name(knl, None, f"{total}_part"), tuple(last - first + 1 for first, last in box.values())
    held = lp.TemporaryVariable(name, dtype, shape, address_space=lp.AddressSpace.PRIVATE)
    knl = knl.copy(temporary_variables={**knl.temporary_variables, name: held})
    index = tuple((Linear.of(loop) - first).expr for loop, (first, _) in box.items())
    part: Expr = p.Subscript(p.Variable(name), index) if index else p.Variable(name)

    def beside_loop(purpose: str, target: Expr, value: Expr, waits: set[str]) -> lp.Assignment:
        nonlocal knl
        twins = {}
        for loop, ends in box.items():
            twins[loop] = p.Variable(twin := new_name(knl, None, f"{name}_{purpose}_{loop}"))
            knl = with_loop(knl, twin, ends, *["unr"] * (kind_of(knl, loop) is not Kind.PLAIN))
        return lp.Assignment(
            substituted(target, twins),  # type: ignore[arg-type]
            substituted(value, twins),
            id=new_id(f"{name}_{purpose}"),
            within_inames=(insn.within_inames - inner).union([lanes], names_in(tuple(twins.values()))),
            depends_on=frozenset(waits),
            depends_on_is_final=True,
        )

    placed = instructions(nest(knl))
    at = placed.index(insn)
    users = [other for other in placed if total in other.dependency_names()]
    earlier = {other.id for other in users if placed.index(other) < at or iname in other.within_inames}
    start = beside_loop("start", part, identity(operation, dtype), set())
    join = beside_loop("join", insn.assignee, joined(operation, insn.assignee, part), earlier)
    update = insn.with_transformed_expressions(lambda e: rewritten(e, lambda x: part if x == insn.assignee else None))

    def changed(other: Instruction) -> list[Instruction]:
        if other is insn:
            waits = insn.depends_on | {start.id}
            return [start, update.copy(depends_on=waits, atomicity=()), join.copy(atomicity=insn.atomicity)]
        is_later = other in users and other.id not in earlier
        return [other.copy(depends_on=other.depends_on | {join.id}) if is_later else other]

    insns = [new for other in knl.instructions for new in changed(other)]
    return knl.copy(instructions=with_ids(insns, {id_: new_id(f"{name}_update")}))
