"""The type that loopy infers for an expression, also where its functions are not resolved."""

from collections.abc import Iterable, Mapping

import loopy as lp
import numpy as np
import pymbolic.primitives as p
from loopy.symbolic import LinearSubscript, Reduction, SubArrayRef, TypeCast
from loopy.target.opencl import vec
from loopy.translation_unit import CallablesTable

from loopwright.common.dtypes import finfo, number_kind
from loopwright.ir.functions import CONSTANTS, built_in_name
from loopwright.ir.linear import Expr
from loopwright.ir.statements import children
from loopwright.ir.variables import declared_dtype

BOOL, INT32, INT64, FLOAT32, FLOAT64 = map(np.dtype, ("?", "i4", "i8", "f4", "f8"))

KEEP_INTEGERS = frozenset(["abs", "clamp", "conj", "imag", "max", "min", "pow", "real"])
"""The functions that give an integer for integers."""


def is_whole(dtype: np.dtype) -> bool:
    return dtype.kind in "biu"


def working(dtype: np.dtype) -> np.dtype:
    """The type in which values of `dtype` are computed and summed."""
    return dtype if dtype.itemsize >= 4 or dtype.names else FLOAT32 if number_kind(dtype) == "f" else INT32


def precision_of(dtype: np.dtype) -> np.dtype | None:
    """The type in which fractions are computed for a result of `dtype`. None for an integer or a struct."""
    if dtype.names:
        return precision_of(dtype[0]) if is_vector_type(dtype) else None
    return None if number_kind(dtype) not in "fc" else np.result_type(finfo(dtype).dtype, FLOAT32)


VECTOR_TYPES: Mapping[np.dtype, tuple[np.dtype, int]] = vars(vec)["type_to_scalar_and_count"]
"""The type and the number of the members of each."""


def is_vector_type(dtype: np.dtype) -> bool:
    """Whether it is one of OpenCL's, such as ``float4``, which NumPy knows as a struct."""
    return dtype in VECTOR_TYPES


def offset_in(struct: np.dtype, member: str) -> int:
    assert struct.fields is not None
    return int(struct.fields[member][1])


def combined(dtypes: Iterable[np.dtype]) -> np.dtype:
    """As in NumPy, except that an int32 leaves a float32 as it is, and that a struct prevails."""
    result, *others = dtypes
    for other in others:
        if result.names or other.names:
            result = result if result.names else other
        else:
            result = FLOAT32 if {result, other} == {INT32, FLOAT32} else np.result_type(result, other)
    return result


class Types:
    """For a kernel whose variables all have types. `callables` is needed only for the user's own functions."""

    def __init__(self, knl: lp.LoopKernel, callables: CallablesTable) -> None:
        self.knl, self.callables = knl, callables

    def __call__(self, expr: Expr) -> np.dtype:
        match expr:
            case np.generic():
                return expr.dtype
            case int():
                return INT32 if -(2**31) <= expr < 2**31 else INT64
            case float():
                with np.errstate(over="ignore"):
                    return FLOAT32 if float(np.float32(expr)) == expr else FLOAT64
            case complex():
                return np.dtype(np.complex64)
            case p.NaN():
                return np.dtype(expr.data_type or FLOAT32)  # type: ignore[arg-type]
            case p.Variable():
                return self._variable(expr.name)
            case p.Subscript() | LinearSubscript():
                return self(expr.aggregate)
            case SubArrayRef():
                return self(expr.subscript)
            case p.Lookup():
                return self(expr.aggregate)[expr.name]
            case p.Comparison() | p.LogicalAnd() | p.LogicalOr() | p.LogicalNot():
                return BOOL
            case TypeCast():
                return expr.type.numpy_dtype
            case Reduction():
                return self(expr.expr[0] if isinstance(expr.expr, tuple) else expr.expr)
            case p.Call():
                return self._call(expr)
            case p.If():
                return combined([self(expr.then), self(expr.else_)])
            case p.Quotient():
                sides = [self(expr.numerator), self(expr.denominator)]
                return FLOAT64 if all(map(is_whole, sides)) else combined(sides)
            case p.Sum() | p.Product():  # A small integer leaves a half or a complex64 as it is.
                others = [self(part) for part in expr.children if type(part) is not int or abs(part) >= 1024]
                is_inexact = not all(map(is_whole, others))
                return combined(others if is_inexact or 0 < len(others) == len(expr.children) else [*others, INT32])
        return combined([*map(self, operands_of(expr))] or [INT32])

    def _variable(self, name: str) -> np.dtype:
        knl = self.knl
        if (dtype := declared_dtype(knl.arg_dict.get(name) or knl.temporary_variables.get(name))) is not None:
            return dtype
        if name not in knl.inames and (symbol := knl.mangle_symbol(knl.target.get_device_ast_builder(), name)):
            return lp.to_loopy_type(symbol[0]).numpy_dtype
        return self(CONSTANTS[name]) if name in CONSTANTS and name not in knl.inames else knl.index_dtype.numpy_dtype

    def _call(self, call: p.Call) -> np.dtype:
        name = built_in_name(call.function, self.callables)
        if name is None:
            known = getattr(self.callables.get(getattr(call.function, "name", "")), "arg_id_to_dtype", None) or {}
            if known.get(-1) is not None:
                return known[-1].numpy_dtype
        dtype = combined([*map(self, call.parameters)] or [INT32])
        if name == "isnan":
            return INT32
        if name in ("abs", "imag", "real") and dtype.kind == "c":
            return finfo(dtype).dtype
        return FLOAT32 if is_whole(dtype) and name not in KEEP_INTEGERS else dtype


def operands_of(expr: Expr) -> tuple[Expr, ...]:
    """The direct operands of an operator, plain numbers included."""
    match expr:
        case p.QuotientBase():
            return expr.numerator, expr.denominator
        case p.Power():
            return expr.base, expr.exponent
        case p.LeftShift() | p.RightShift():
            return expr.shiftee, expr.shift
        case p.Comparison():
            return expr.left, expr.right
        case p.If():
            return expr.condition, expr.then, expr.else_
        case p.BitwiseNot() | p.LogicalNot() | p.CommonSubexpression() | TypeCast():
            return (expr.child,)
    return getattr(expr, "children", None) or tuple(children(expr))
