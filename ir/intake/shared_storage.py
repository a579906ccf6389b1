"""Rewrite temporaries that have a `base_storage` as elements of that array, so that every analysis sees them meet."""

import re

import loopy as lp
import pymbolic.primitives as p
from loopy.kernel.array import ArrayBase
from loopy.symbolic import LinearSubscript, SubArrayRef

from loopwright.common.errors import BuildError
from loopwright.ir.linear import Expr, Linear, arithmetic, rewritten
from loopwright.ir.statements import Instruction, array_name
from loopwright.ir.storage import offset_of, strides_of
from loopwright.ir.variables import declared_dtype


def has_shared_storage(knl: lp.LoopKernel) -> bool:
    return any(variable.base_storage for variable in knl.temporary_variables.values())


def with_one_array_for_each_base(knl: lp.LoopKernel) -> lp.LoopKernel:
    temporaries = _with_bases(knl)
    views = {}
    for name, view in temporaries.items():
        if view.base_storage:
            obstacle = _obstacle(knl, view, temporaries.get(view.base_storage) or knl.arg_dict.get(view.base_storage))
            if obstacle and view._base_storage_access_may_be_aliasing:
                raise BuildError(f"{name} cannot lie in its base_storage {view.base_storage}: {obstacle}")
            if obstacle:  # It never sees what the others wrote, so it can do with memory of its own.
                temporaries[name] = view.copy(base_storage=None, offset=0)
            else:
                views[name] = view
    knl = knl.copy(temporary_variables={name: kept for name, kept in temporaries.items() if name not in views})

    def change(expr: Expr) -> Expr | None:
        if isinstance(expr, p.Variable) and expr.name in views:
            return element(views[expr.name], ())
        if isinstance(expr, SubArrayRef):
            return SubArrayRef(expr.swept_inames, rewritten(expr.subscript, change))  # type: ignore[arg-type]
        if isinstance(expr, p.Subscript) and array_name(expr) in views:
            return element(views[array_name(expr)], tuple(rewritten(part, change) for part in expr.index_tuple))
        return None

    def element(view: lp.TemporaryVariable, index: tuple[Expr, ...]) -> Expr:
        strides, base = strides_of(view), knl.get_var_descriptor(view.base_storage or "")
        if len(index) != len(strides := (1,) if strides is None else strides):
            raise BuildError(f"{view.name} has {len(strides)} axes, but is used with {len(index)} indices")
        at = sum(
            (Linear.of(p.Product(arithmetic(*pair))) for pair in zip(strides, index, strict=True)), offset_of(view)
        )
        is_flat = isinstance(base, ArrayBase) and strides_of(base) == (1,)
        return (
            p.Subscript(p.Variable(base.name), (at.expr,))
            if is_flat
            else LinearSubscript(p.Variable(base.name), at.expr)
        )

    def edited(insn: Instruction) -> Instruction:
        insn = insn.with_transformed_expressions(lambda expr: rewritten(expr, change))
        if kinds := getattr(insn, "atomicity", ()):
            moved = (
                type(kind)(views[kind.var_name].base_storage) if kind.var_name in views else kind for kind in kinds
            )
            insn = insn.copy(atomicity=tuple(moved))
        return insn.copy(depends_on_is_final=True)

    return knl.copy(instructions=[*map(edited, knl.instructions)])


def _with_bases(knl: lp.LoopKernel) -> dict[str, lp.TemporaryVariable]:
    """The temporaries, and the bases that have yet to be made for those whose type and address space are declared."""
    unplaced = {
        name: view
        for name, view in knl.temporary_variables.items()
        if view.base_storage
        and view.base_storage not in knl.all_variable_names()
        and view.dtype
        and view.address_space is not lp.auto
    }
    placed = lp.allocate_temporaries_for_base_storage(knl.copy(temporary_variables=unplaced)).temporary_variables
    return {**knl.temporary_variables, **placed}


def _obstacle(
    knl: lp.LoopKernel, view: lp.TemporaryVariable, base: lp.KernelArgument | lp.TemporaryVariable | None
) -> str:
    if base is None:
        return "it has no declared dtype and address space"
    if view.dtype and base.dtype and declared_dtype(view) != declared_dtype(base):
        return f"one is {declared_dtype(view)}, and the other {declared_dtype(base)}"
    if view.name in knl.all_params():
        return "it bounds a loop"
    is_in_c = any(
        re.search(rf"\b{view.name}\b", insn.code) for insn in knl.instructions if isinstance(insn, lp.CInstruction)
    )
    return "a CInstruction uses it" if is_in_c else ""
