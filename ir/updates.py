"""What it takes to reorder or regroup updates such as ``x = x + term``, and leave every bit of the result as it was."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import loopy as lp
import numpy as np
import pymbolic.primitives as p
from loopy.library import reduction
from loopy.symbolic import LinearSubscript, TypeCast

from loopwright.common.dtypes import is_bfloat16, number_kind
from loopwright.ir.linear import Expr, rewritten
from loopwright.ir.statements import Instruction, array_name, value_of
from loopwright.ir.value_types import BOOL, FLOAT64, INT32, KEEP_INTEGERS, operands_of
from loopwright.ir.variables import declared_dtype

_TESTS = (p.Comparison, p.LogicalAnd, p.LogicalOr, p.LogicalNot)


def identity(operation: str, dtype: np.dtype) -> Expr:
    """What changes no total. For floats that is -0 in a sum, and NaN in a minimum or maximum, which pass over NaNs."""
    dtype = np.dtype(np.float32) if is_bfloat16(dtype) else dtype  # loopy has no numbers of that type.
    if operation == "product":
        return dtype.type(1)
    if operation == "sum":
        return -dtype.type(0) if number_kind(dtype) in "fc" else dtype.type(0)
    if number_kind(dtype) == "f":
        return p.NaN(dtype.type)
    return dtype.type(np.iinfo(dtype).max if operation == "min" else np.iinfo(dtype).min)


class _FromIdentity(reduction.ScalarReductionOperation):
    """A reduction that stands for updates. loopy's own start from 0 and from infinities, which would change a total."""

    def neutral_element(self, *dtypes: Any, callables_table: Any, target: Any) -> tuple[Expr, Any]:
        return identity(str(self), dtypes[0].numpy_dtype), callables_table

    def __str__(self) -> str:
        return type(self).__name__.removesuffix("OfUpdates").lower()


class SumOfUpdates(_FromIdentity, reduction.SumReductionOperation):
    pass


class MinOfUpdates(_FromIdentity, reduction.MinReductionOperation):
    pass


class MaxOfUpdates(_FromIdentity, reduction.MaxReductionOperation):
    pass


def reduction_of(operation: str, dtype: np.dtype) -> reduction.ReductionOperation:
    """The reduction that starts from the `identity`."""
    own = {"sum": SumOfUpdates(), "min": MinOfUpdates(), "max": MaxOfUpdates()} if number_kind(dtype) in "fc" else {}
    found = own.get(operation) or reduction.parse_reduction_op(operation)
    assert found is not None, operation
    return found


def from_identity(insn: Instruction, operation: str, dtype: np.dtype) -> Expr:
    """All that an update brings to its total, each operand in the type in which it meets that total.

    With a total of 64 bits, ``x + a + b`` adds `a` and `b` in 64 bits, which ``a + b`` alone would not.
    """
    start = identity(operation, dtype)
    return rewritten(insn.expression, lambda part: start if part == insn.assignee else None)


def commutes(knl: lp.LoopKernel, insn: Instruction, operation: str, term: Expr) -> bool:
    """Whether updates give the same in any order, rounding aside. They do not if each store cuts something off.

    An argument with no type yet is taken to be harmless.
    """
    total = insn.assignee_name
    if keeps_its_rounding(knl, operation, insn.assignee):
        return False
    dtype = declared_dtype(knl.get_var_descriptor(total)) and next(_types_in(knl, insn.assignee, set()), None)
    if dtype is None or dtype.kind not in "biu":
        return True
    types = set(_types_in(knl, term, {total}))
    if dtype.kind == "b":
        return types == {BOOL}
    if operation in ("sum", "product"):
        return all(each.kind in "biu" for each in types)
    if not isinstance(term, p.Variable | p.Subscript | TypeCast):  # Arithmetic takes 32 bits at least.
        types = {INT32 if each.itemsize < 4 else each for each in types} or {INT32}
    return all(number_kind(each) == "f" or np.can_cast(each, dtype) for each in types)


def keeps_its_rounding(knl: lp.LoopKernel, operation: str, value: Expr) -> bool:
    """Whether `value` is a sum or a product of floats, in a kernel whose option `allow_fp_reordering` is off."""
    if knl.options.allow_fp_reordering or operation not in ("sum", "product"):
        return False
    return any(number_kind(each) in "fc" for each in _types_in(knl, value, set()))


def _types_in(knl: lp.LoopKernel, expr: Expr, seen: set[str]) -> Iterator[np.dtype]:
    """The types that have a say in that of `expr`. This follows untyped temporaries, and is far quicker than loopy."""
    if isinstance(expr, p.Subscript | LinearSubscript | p.Variable):
        name = expr.name if isinstance(expr, p.Variable) else array_name(expr)
        if name in knl.inames:
            yield knl.index_dtype.numpy_dtype
        elif dtype := declared_dtype(knl.arg_dict.get(name) or knl.temporary_variables.get(name)):
            yield dtype
        elif name not in seen:
            for id_ in knl.writer_map().get(name, ()):
                yield from _types_in(knl, value_of(knl.id_to_insn[id_]), seen | {name})
    elif isinstance(expr, TypeCast):
        yield expr.type.numpy_dtype
    elif isinstance(expr, _TESTS):
        yield BOOL
    elif isinstance(expr, p.Lookup):
        yield from (each[expr.name] for each in _types_in(knl, expr.aggregate, seen) if each.names)
    elif isinstance(expr, int | float | complex | np.generic):
        yield from [] if type(expr) is int and 0 <= expr < 2**31 else [INT32 if expr == -1 else np.result_type(expr)]
    else:
        is_function = isinstance(expr, p.Call) and getattr(expr.function, "name", "") not in KEEP_INTEGERS
        yield from [FLOAT64] * (is_function or isinstance(expr, p.Quotient))
        for part in (expr.then, expr.else_) if isinstance(expr, p.If) else operands_of(expr):
            yield from _types_in(knl, part, seen)
