"""The maths functions and constants that a kernel may use, and the types of those that loopy gets wrong."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping

import loopy as lp
import numpy as np
import pymbolic.primitives as p
from constantdict import constantdict
from loopy.library.reduction import ReductionCallable
from loopy.symbolic import ResolvedFunction, UncachedIdentityMapper
from loopy.target.opencl import VECTOR_LITERAL_FUNCS
from loopy.translation_unit import CallablesInferenceContext, CallablesTable, resolve_callables
from loopy.types import LoopyType, NumpyType

from loopwright.common.dtypes import number_kind
from loopwright.common.errors import BuildError, unknown
from loopwright.ir.linear import Expr
from loopwright.ir.statements import Instruction, subexpressions, value_of

_TYPED_BY_LOOPY = """abs acos asin atan ceil clamp conj cos cosh erf erfc exp fabs floor fmax fmin imag isnan log log10
    max min real sin sinh sqrt tan tanh""".split()  # noqa: SIM905

_ARITIES = {
    **dict.fromkeys("acosh asinh atanh cbrt exp2 exp10 expm1 lgamma log1p log2 rint round rsqrt".split(), 1),  # noqa: SIM905
    **dict.fromkeys(("tgamma", "trunc"), 1),
    **dict.fromkeys(("atan2", "copysign", "fdim", "fmod", "hypot", "pow"), 2),
    "fma": 3,
}
"""loopy gives these no type, or that of their integer arguments. It would make ``<>t = 1 + hypot(x, y)`` an integer."""

_NAMES = frozenset([*_TYPED_BY_LOOPY, *_ARITIES])

_OTHERS = frozenset(["dot", "indexof", "indexof_vec", "make_tuple", *VECTOR_LITERAL_FUNCS])

_REALS = {
    "E": math.e, "LOG2E": math.log2(math.e), "LOG10E": math.log10(math.e), "LN2": math.log(2), "LN10": math.log(10),
    "PI": math.pi, "PI_2": math.pi / 2, "PI_4": math.pi / 4, "1_PI": 1 / math.pi, "2_PI": 2 / math.pi,
    "2_SQRTPI": 2 / math.sqrt(math.pi), "SQRT2": math.sqrt(2), "SQRT1_2": math.sqrt(0.5),
}  # fmt: skip
_LIMITS = {"MAX": "max", "MIN": "smallest_normal", "EPSILON": "eps"}

CONSTANTS: dict[str, float | np.floating | np.integer] = {
    **{f"M_{name}": value for name, value in _REALS.items()},
    **{f"M_{name}_F": np.float32(value) for name, value in _REALS.items()},
    **{f"FLT_{name}": getattr(np.finfo("f4"), field) for name, field in _LIMITS.items()},
    **{f"DBL_{name}": getattr(np.finfo("f8"), field) for name, field in _LIMITS.items()},
    "INFINITY": math.inf, "HUGE_VAL": math.inf, "NAN": math.nan,
    "INT_MAX": np.int32(2**31 - 1), "INT_MIN": np.int32(-(2**31)), "UINT_MAX": np.uint32(2**32 - 1),
    "LONG_MAX": np.int64(2**63 - 1), "LONG_MIN": np.int64(-(2**63)), "ULONG_MAX": np.uint64(2**64 - 1),
}  # fmt: skip
"""The names that C gives to numbers, and that a kernel may use unless it has a variable of that name."""


class _Maths(lp.ScalarCallable):
    def with_types(
        self, arg_id_to_dtype: Mapping[int | str, LoopyType], clbl_inf_ctx: CallablesInferenceContext
    ) -> tuple[lp.ScalarCallable, CallablesInferenceContext]:
        arity, given = _ARITIES[self.name], constantdict(arg_id_to_dtype)
        if any(given.get(at) is None for at in range(arity)):
            return self.copy(arg_id_to_dtype=given), clbl_inf_ctx
        dtypes = [given[at].numpy_dtype for at in range(arity)]
        floats = [dtype for dtype in dtypes if number_kind(dtype) in "fc"]
        dtype = NumpyType(np.result_type(*(floats or (dtypes if self.name == "pow" else [np.dtype("f4")]))))
        types = constantdict(dict.fromkeys(range(-1, arity), dtype))
        return self.copy(name_in_target=self.name, arg_id_to_dtype=types), clbl_inf_ctx


def library_name(function: Expr, callables: CallablesTable) -> str | None:
    """The name of the function of a call, if it is one that our generator writes. Any other is the user's own C."""
    name = getattr(function, "name", "")
    if isinstance(function, ResolvedFunction):
        entry = callables.get(name)
        if isinstance(entry, ReductionCallable):
            return str(entry.name.reduction_op)  # type: ignore[attr-defined]
        is_ours = isinstance(entry, _Maths) or type(entry).__module__.startswith(("loopy.target.", "loopy.library."))
        name = getattr(entry, "name", "") if is_ours else ""
    return name if name in _NAMES or name in _OTHERS else None


def built_in_name(function: Expr, callables: CallablesTable) -> str | None:
    """Its `library_name`, if it is a function of numbers."""
    name = library_name(function, callables)
    return name if name in _NAMES else None


def with_maths(unit: lp.TranslationUnit) -> lp.TranslationUnit:
    """A flat kernel with its calls resolved, so that type inference knows every function. The user's own come first."""
    unit = resolve_callables(unit)
    knl, table, ours = unit.default_entrypoint, unit.callables_table, {}
    parts = [(value_of(insn), *insn.assignees, *insn.predicates) for insn in knl.instructions]
    calls = [part for part in subexpressions(tuple(parts)) if isinstance(part, p.Call)]
    for call in calls:
        name = built_in_name(call.function, table)
        if name is None and isinstance(call.function, p.Variable):
            raise BuildError(unknown("function", call.function.name, _NAMES))
        if name in _ARITIES:
            if len(call.parameters) != _ARITIES[name]:
                raise BuildError(f"{name} takes {_ARITIES[name]} argument(s), and {call} has {len(call.parameters)}")
            ours[getattr(call.function, "name", name)] = _Maths(name)
    if not calls:
        return unit
    typed, bare = _Calls(table, ours), _Calls(table, None)

    def edited(insn: Instruction) -> Instruction:
        # loopy's type inference sees only the right-hand side, and then forgets the functions that it has not seen.
        changed = insn.with_transformed_expressions(bare)
        return changed.copy(expression=typed(insn.expression)) if hasattr(insn, "expression") else changed

    unit = unit.with_kernel(knl.copy(instructions=list(map(edited, knl.instructions))))
    return unit.copy(callables_table=constantdict({**unit.callables_table, **ours}))


class _Calls(UncachedIdentityMapper):
    """Resolves the calls of the functions `ours`. With None, it takes every built-in function back to its bare name."""

    def __init__(self, callables: CallablesTable, ours: Collection[str] | None) -> None:
        self._callables, self._ours = callables, ours

    def map_call(self, expr: p.Call) -> Expr:
        function = expr.function
        if self._ours is None:
            function = p.Variable(name) if (name := built_in_name(function, self._callables)) else function
        elif isinstance(function, p.Variable) and function.name in self._ours:
            function = ResolvedFunction(function)
        return p.Call(function, tuple(map(self.rec, expr.parameters)))
