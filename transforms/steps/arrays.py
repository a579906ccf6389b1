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
from loopwright.ir.statements import uses_of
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

    A temporary is simply stored that way. An input stays as the caller has it, and a launch before the others copies
    it to a global temporary, in loops `NAME_dim_0` and so on, of which the slowest is on work-groups.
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
    if array in knl.get_written_variables():
        raise IllegalStep(f"the kernel writes {array}, whose layout is the caller's. Use buffer.")
    name, space = new_name(knl, name, f"{array}_copy"), lp.AddressSpace.GLOBAL
    copy = lp.TemporaryVariable(name, variable.dtype, shape=padded, dim_tags=strides, address_space=space)
    return _copied_first(knl, variable, copy, axes)


def _stored(
    shape: Sequence[Expr], axes: Sequence[int], pad: int
) -> tuple[tuple[Arithmetic, ...], tuple[FixedStrideArrayDimTag, ...]]:
    lengths = [(Linear.of(length) + pad * (axis == axes[-1])).expr for axis, length in enumerate(shape)]
    strides, stride = {}, Linear.of(1).expr
    for depth, axis in enumerate(reversed(axes)):
        strides[axis] = FixedStrideArrayDimTag(stride, layout_nesting_level=depth)
        stride = Linear.of(p.Product((stride, lengths[axis]))).expr
    return tuple(lengths), tuple(strides[axis] for axis in range(len(shape)))


def _copied_first(
    knl: lp.LoopKernel, variable: Variable, copy: lp.TemporaryVariable, axes: Sequence[int]
) -> lp.LoopKernel:
    knl, loops = with_loops_over(knl, f"{copy.name}_dim_", needed_shape(variable))
    index = tuple(map(p.Variable, loops))
    new_id = knl.get_instruction_id_generator()
    to, source = (p.Subscript(p.Variable(name), index) for name in (copy.name, variable.name))
    fill = lp.Assignment(to, source, id=new_id(copy.name), within_inames=frozenset(loops))
    barrier = barrier_after(new_id(f"{copy.name}_done"), [fill.id])
    insns = [in_loops(insn, {variable.name: copy.name}) for insn in knl.instructions]
    insns = [fill, barrier, *(insn.copy(depends_on=insn.depends_on | {barrier.id}) for insn in insns)]
    knl = knl.copy(instructions=insns, temporary_variables={**knl.temporary_variables, copy.name: copy})
    knl = retagged(knl, loops[axes[0]], "g.0") if len(axes) > 1 else knl
    return pinned(knl, loop_order(knl, [tuple(loops[axis] for axis in axes)]))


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
