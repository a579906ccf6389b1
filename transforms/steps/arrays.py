"""Steps that change where and how an array is stored. The arrays that the caller passes keep their shapes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import loopy as lp
import pymbolic.primitives as p
from loopy.kernel.array import FixedStrideArrayDimTag

from loopwright.common.errors import IllegalStep, StepError
from loopwright.ir.linear import Arithmetic, Expr, Linear, is_integer
from loopwright.ir.loops import loop_order
from loopwright.ir.statements import is_atomic, uses_of
from loopwright.ir.variables import Variable
from loopwright.transforms.kernel import (
    array_of,
    barrier_after,
    count_of,
    needed_shape,
    new_name,
    pinned,
    retagged,
    with_loops_over,
)
from loopwright.transforms.twins import in_loops

if TYPE_CHECKING:
    from loopwright.transforms.schedule import Schedule


def layout(
    s: Schedule, array: str, order: Sequence[int] | None = None, *, pad: int = 0, name: str | None = None
) -> lp.LoopKernel:
    """Store an array with its axes in `order`, slowest first, and with `pad` spare elements after each row.

        for i, k:               for r, c: copy[r,c] = a[r,c]        (stored with r fastest)
            f(a[i,k])   ->      ... second launch ...
                                for i, k: f(copy[i,k])

    A temporary is simply stored that way. An argument stays as the caller has it, and a launch before the others copies
    it to a global temporary, in loops `NAME_dim_0` and so on, of which the slowest is on work-groups. If the kernel
    writes it, a last launch copies it back, in loops `NAME_back_0` and so on.
    """
    knl = s._flat
    variable = array_of(knl, array)
    shape = needed_shape(variable)
    axes = tuple(range(len(shape))) if order is None else order
    if not isinstance(axes, tuple) or not all(map(is_integer, axes)) or sorted(axes) != list(range(len(shape))):
        raise StepError(f"order must list each axis of {array} once, such as {tuple(range(len(shape)))[::-1]}")
    if not all(access.is_exact and access.index for _, access in uses_of(knl, array)):
        raise IllegalStep(f"{array} is used with a flat index or as a whole, which depends on its layout")
    padded, strides = _stored(shape, axes, count_of("pad", pad, 0))
    if array in knl.temporary_variables:
        if variable.initializer is not None or variable.base_storage:
            raise IllegalStep(f"{array} has initial values or shares its storage, so its layout is fixed")
        changed = variable.copy(shape=padded, dim_tags=strides, storage_shape=None)
        return knl.copy(temporary_variables={**knl.temporary_variables, array: changed})
    if array in knl.get_written_variables() and any(is_atomic(insn, array) for insn, _ in uses_of(knl, array)):
        raise IllegalStep(f"{array} is used atomically, which a copy cannot be")
    name, space = new_name(knl, name, f"{array}_copy"), lp.AddressSpace.GLOBAL
    copy = lp.TemporaryVariable(name, variable.dtype, shape=padded, dim_tags=strides, address_space=space)
    return _through_copy(knl, variable, copy, axes)


def _stored(
    shape: Sequence[Expr], axes: Sequence[int], pad: int
) -> tuple[tuple[Arithmetic, ...], tuple[FixedStrideArrayDimTag, ...]]:
    lengths = [(Linear.of(length) + pad * (axis == axes[-1])).expr for axis, length in enumerate(shape)]
    strides, stride = {}, Linear.of(1).expr
    for depth, axis in enumerate(reversed(axes)):
        strides[axis] = FixedStrideArrayDimTag(stride, layout_nesting_level=depth)
        stride = Linear.of(p.Product((stride, lengths[axis]))).expr
    return tuple(lengths), tuple(strides[axis] for axis in range(len(shape)))


def _through_copy(
    knl: lp.LoopKernel, variable: Variable, copy: lp.TemporaryVariable, axes: Sequence[int]
) -> lp.LoopKernel:
    new_id, orders = knl.get_instruction_id_generator(), []

    def copying(to: Variable, source: Variable, id_: str, prefix: str, order: Sequence[int]) -> lp.Assignment:
        nonlocal knl
        knl, loops = with_loops_over(knl, prefix, needed_shape(variable))
        knl = retagged(knl, loops[order[0]], "g.0") if len(order) > 1 else knl
        orders.append(tuple(loops[axis] for axis in order))
        left, right = (p.Subscript(p.Variable(each.name), tuple(map(p.Variable, loops))) for each in (to, source))
        return lp.Assignment(left, right, id=new_id(id_), within_inames=frozenset(loops))

    is_written = variable.name in knl.get_written_variables()
    fill = copying(copy, variable, copy.name, f"{copy.name}_dim_", axes)
    barrier = barrier_after(new_id(f"{copy.name}_done"), [fill.id])
    insns = [in_loops(insn, {variable.name: copy.name}) for insn in knl.instructions]
    insns = [fill, barrier, *(insn.copy(depends_on=insn.depends_on | {barrier.id}) for insn in insns)]
    if is_written:
        last = barrier_after(new_id(f"{copy.name}_final"), [insn.id for insn in insns])
        back = copying(variable, copy, f"{copy.name}_back", f"{copy.name}_back_", range(len(axes)))
        insns[0] = fill.copy(depends_on_is_final=True)
        insns += [last, back.copy(depends_on=frozenset([last.id]), depends_on_is_final=True)]
    knl = knl.copy(instructions=insns, temporary_variables={**knl.temporary_variables, copy.name: copy})
    return pinned(knl, loop_order(knl, orders))


def constant(s: Schedule, array: str) -> lp.LoopKernel:
    """Read a small input from constant memory, which serves one element to all work-items at once.

    __global const float *mat    ->    __constant const float *mat
    """
    knl = s._knl
    variable = array_of(knl, array)
    if array not in knl.arg_dict or array in knl.get_written_variables() or variable.is_output:
        raise IllegalStep(f"only an argument that the kernel never writes can be constant, which {array} is not")
    if not all(map(is_integer, shape := needed_shape(variable))):
        raise IllegalStep(f"constant memory needs a constant shape, not ({', '.join(map(str, shape))}). Fix the sizes.")
    moved = lp.ConstantArg(array, variable.dtype, shape=shape, dim_tags=variable.dim_tags, offset=variable.offset)
    return knl.copy(args=[moved if arg.name == array else arg for arg in knl.args])
