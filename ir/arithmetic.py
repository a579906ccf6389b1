"""Spell out as casts what loopy's arithmetic takes from the place of an expression.

loopy writes C. A plain number there takes the type of the statement's result, or of the comparison or the call that
holds it, and so does a quotient of integers. Once that is spelt out, an expression means the same in any statement:

    int32 <- (a / b) * b        cast(int32, a / b) * b
    float64 <- x32 / 3          x32 / cast(float64, 3)

What is left plain follows `codegen.lower.values`. docs/loopy.md lists where we are more exact than loopy.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import loopy as lp
import numpy as np
import pymbolic.primitives as p
from loopy.symbolic import LinearSubscript, Reduction, SubArrayRef, TypeCast

from loopwright.ir.functions import built_in_name, library_name
from loopwright.ir.interface import size_names
from loopwright.ir.linear import Expr, arithmetic, names_in
from loopwright.ir.polyhedra import Region
from loopwright.ir.statements import Instruction, is_negation, subexpressions
from loopwright.ir.value_types import (
    BOOL,
    FLOAT32,
    FLOAT64,
    INT32,
    INT64,
    Types,
    is_whole,
    operands_of,
    precision_of,
    working,
)

_UINT32, _UINT64 = np.dtype(np.uint32), np.dtype(np.uint64)
_STEPWISE = frozenset(["ceil", "floor", "fmod", "rint", "round", "trunc"])
_MIRRORED = {"<": ">", "<=": ">=", ">": "<", ">=": "<="}
_OWN_CONTEXT = (p.Comparison, p.Call, p.Subscript, LinearSubscript, p.Lookup, Reduction, SubArrayRef)


class Typed(NamedTuple):
    expr: Expr
    dtype: np.dtype
    """The type in which it is computed."""
    is_plain: bool = False
    """Whether it is made of plain numbers alone."""


class _Context(NamedTuple):
    real: np.dtype | None
    """The type of a plain number. None among integers."""
    truncates: bool = False
    is_strict: bool = False
    """Whether the last bit matters, so that more precision would be no better."""


def drops_fraction(expr: Expr) -> bool:
    """Whether loopy, given an integer result, would cut a number in `expr` short: it makes 0*x of 0.5*x."""
    if type(expr) is float:
        return math.isfinite(expr) and not expr.is_integer()
    return not isinstance(expr, _OWN_CONTEXT) and any(map(drops_fraction, operands_of(expr)))


def explicit(types: Types, expr: Expr, result: np.dtype) -> Typed:
    """`expr`, as a statement computes it for an assignee of the type `result`. The same object, if nothing changes."""
    return _Statement(types, result).whole(expr)


def starts_narrow(types: Types, chain: Expr) -> bool:
    """Whether a sum or product of 64-bit integers begins with an operation in 32 bits, as ``a + b + q`` can."""

    def links(expr: Expr) -> Iterator[Expr]:
        for operand in operands_of(expr):
            yield from links(operand) if type(operand) is type(chain) else [operand]

    if not isinstance(chain, p.Sum | p.Product) or not is_whole(dtype := types(chain)) or dtype.itemsize < 8:
        return False
    return all(explicit(types, link, dtype).dtype.itemsize < 8 for link in itertools.islice(links(chain), 2))


def with_explicit_arithmetic(unit: lp.TranslationUnit) -> lp.TranslationUnit:
    """For a typed kernel whose reductions are statements."""
    knl = unit.default_entrypoint
    types = Types(knl, unit.callables_table)

    def edited(insn: Instruction) -> Instruction:
        changes: dict[str, object] = {}
        if isinstance(insn, lp.Assignment):
            code = _Statement(types, types(insn.assignee))
            parts = {"assignee": code.whole(insn.assignee).expr, "expression": code.whole(insn.expression).expr}
            changes = {name: part for name, part in parts.items() if part is not getattr(insn, name)}
        elif isinstance(insn, lp.CallInstruction):
            call = insn.expression
            if library_name(call.function, types.callables) == "make_tuple":
                pairs = zip(call.parameters, insn.assignees, strict=True)
                changes = {"expression": _rebuilt(call, [explicit(types, e, types(to)).expr for e, to in pairs])}
            else:
                changes = {"expression": explicit(types, call, BOOL).expr}
        result = types(insn.assignee) if isinstance(insn, lp.Assignment) else BOOL
        tests = [_Statement(types, result).among_integers(test).expr for test in insn.predicates]
        if _differ(tests, list(insn.predicates)):
            changes["predicates"] = frozenset(tests)
        return insn.copy(**changes) if changes else insn

    insns = list(map(edited, knl.instructions))
    return unit.with_kernel(knl.copy(instructions=insns)) if _differ(insns, knl.instructions) else unit


def _differ(new: Sequence[object], old: Sequence[object]) -> bool:
    """By identity, since 1 equals 1.0."""
    return len(new) != len(old) or any(a is not b for a, b in zip(new, old, strict=True))


def _cast(value: Typed, dtype: np.dtype) -> Typed:
    return Typed(TypeCast(dtype, value.expr), dtype)


def _wider(*reals: np.dtype | None) -> np.dtype:
    return np.result_type(*(real for real in reals if real is not None))


def _rebuilt(expr: Expr, operands: Sequence[Expr]) -> Expr:
    if not _differ(operands, operands_of(expr)):
        return expr
    if isinstance(expr, TypeCast):
        return TypeCast(expr.type, operands[0])
    if isinstance(expr, p.CommonSubexpression):
        return dataclasses.replace(expr, child=operands[0])
    if isinstance(expr, p.Call):
        return p.Call(expr.function, tuple(operands))
    if isinstance(expr, p.Comparison):
        return p.Comparison(operands[0], expr.operator, operands[1])
    kind: Callable[..., Expr] = type(expr)
    return kind(tuple(operands)) if hasattr(expr, "children") else kind(*operands)


def _joined(expr: Expr, operands: Sequence[Typed], dtype: np.dtype, is_plain: bool = False) -> Typed:
    return Typed(_rebuilt(expr, [operand.expr for operand in operands]), dtype, is_plain)


class _Statement:
    def __init__(self, types: Types, result: np.dtype) -> None:
        self._types, self._result, self._precision = types, result, precision_of(result)
        self._keeps_order = not types.knl.options.allow_fp_reordering

    def whole(self, expr: Expr) -> Typed:
        return self._in_type(expr, self._result)

    def among_integers(self, expr: Expr) -> Typed:
        return self._typed(expr, _Context(None, truncates=not drops_fraction(expr)))

    def _in_type(self, expr: Expr, dtype: np.dtype, *, is_strict: bool = False) -> Typed:
        real = precision_of(dtype)
        return self.among_integers(expr) if real is None else self._typed(expr, _Context(real, is_strict=is_strict))

    def _typed(self, expr: Expr, context: _Context) -> Typed:
        match expr:
            case np.complexfloating() | complex():
                return Typed(expr, np.result_type(np.complex64, self._precision or FLOAT64))
            case np.generic() | bool():
                return Typed(expr, working(self._types(expr)))
            case float() if context.truncates and expr.is_integer() and abs(expr) < 2**63:
                return self._typed(int(expr), context)
            case int():  # C reads a sign apart from its number, so that -2147483648 has 64 bits.
                return Typed(expr, self._types(abs(expr)), True)
            case float():
                return Typed(expr, self._precision or FLOAT64, True)
            case p.Subscript() | LinearSubscript():
                index = self._index(expr.index)
                return Typed(expr if index is expr.index else type(expr)(expr.aggregate, index), self._declared(expr))
            case p.Lookup():
                inner = self._typed(expr.aggregate, context).expr
                return Typed(expr if inner is expr.aggregate else p.Lookup(inner, expr.name), self._declared(expr))
            case p.Sum() | p.Product():
                return self._chain(expr, context)
            case p.BitwiseAnd() | p.BitwiseOr() | p.BitwiseXor():
                return self._chain(expr, _Context(None, truncates=True))._replace(is_plain=False)
            case p.Quotient():
                return self._quotient(expr, context)
            case p.Comparison():
                return Typed(self._comparison(expr), INT32)
            case p.Call():
                return self._call(expr)
            case TypeCast():
                return self._user_cast(expr, context)
            case p.If():
                test, *sides = (self._typed(part, context) for part in operands_of(expr))
                if context.real is not None and all(side.is_plain and is_whole(side.dtype) for side in sides):
                    sides[0] = _cast(sides[0], _wider(context.real, self._precision))
                sides = self._with_real_numbers(sides, context)
                return _joined(expr, [test, *sides], self._common(sides))
            case p.Power():
                base = self._typed(expr.base, context)
                is_count = is_whole(self._types(expr.exponent))
                power = self.among_integers(expr.exponent) if is_count else self._typed(expr.exponent, context)
                is_fraction = isinstance(power.expr, int) and power.expr < 0 and is_whole(base.dtype)
                dtype = self._precision or FLOAT64 if is_fraction else self._common([base, power])
                is_plain = base.is_plain and isinstance(power.expr, int)
                return _joined(expr, [base, power], dtype, is_plain)
            case p.FloorDiv() | p.Remainder() | p.LeftShift() | p.RightShift() | p.BitwiseNot():
                on_integers = is_whole(self._types(expr))
                parts = [self.among_integers(e) if on_integers else self._typed(e, context) for e in operands_of(expr)]
                if isinstance(expr, p.FloorDiv | p.Remainder) and self._types(expr) == INT32:
                    # loopy's function takes the inferred type, in which -2147483648 has 32 bits.
                    parts = [_cast(part, INT32) if part.dtype == INT64 else part for part in parts]
                is_shift = isinstance(expr, p.LeftShift | p.RightShift) and not parts[0].is_plain
                return _joined(expr, parts, self._common(parts[:1] if is_shift else parts))
            case p.Min() | p.Max() | p.CommonSubexpression() | p.LogicalAnd() | p.LogicalOr() | p.LogicalNot():
                inner_context = _Context(None, truncates=True) if is_whole(self._types(expr)) else context
                parts = [self._typed(part, inner_context) for part in operands_of(expr)]
                is_test = isinstance(expr, p.LogicalAnd | p.LogicalOr | p.LogicalNot)
                return _joined(expr, parts, INT32 if is_test else self._common(parts))
        return Typed(expr, self._declared(expr))

    def _declared(self, expr: Expr) -> np.dtype:
        return working(self._types(expr))

    def _index(self, expr: Expr) -> Expr:
        """An address is worked out in full, whatever the types of its terms."""
        if isinstance(expr, tuple | p.Sum | p.Product):
            old = expr if isinstance(expr, tuple) else expr.children
            new = tuple(map(self._index, old))
            return expr if not _differ(new, old) else new if isinstance(expr, tuple) else _rebuilt(expr, new)
        return expr if isinstance(expr, int | p.Variable) else self.among_integers(expr).expr

    def _common(self, values: Sequence[Typed]) -> np.dtype:
        """The type that lowering gives their sum."""
        typed = [value.dtype for value in values if not value.is_plain]
        if structs := [dtype for dtype in typed if dtype.names]:
            return structs[0]
        has_plain_float = any(value.is_plain and not is_whole(value.dtype) for value in values)
        if inexact := [dtype for dtype in typed if not is_whole(dtype)]:
            return _wider(*inexact, self._precision if has_plain_float else None)
        if has_plain_float:
            return self._precision or FLOAT64
        dtype = np.result_type(*typed, *(value.dtype for value in values if value.dtype == INT64 or not typed))
        return dtype if is_whole(dtype) else _UINT64

    def _with_real_numbers(self, pair: Iterable[Typed], context: _Context, *, is_test: bool = False) -> list[Typed]:
        """Give a plain number the context's type, where what it meets would give it another."""
        left, right = pair
        number, other = (left, right) if left.is_plain else (right, left)
        if context.real is None or left.is_plain == right.is_plain or other.dtype.kind in "cV":
            return [left, right]
        got = other.dtype if is_test and not is_whole(other.dtype) else self._common([left, right])
        if is_whole(other.dtype):
            wanted = _wider(context.real, self._precision if is_whole(got) else got)
        else:
            wanted = _wider(context.real, other.dtype if context.is_strict else got)
        if got == wanted:
            return [left, right]
        return [_cast(side, wanted) if side is number else side for side in (left, right)]

    def _paired(self, pair: Iterable[Typed], context: _Context, *, is_test: bool = False) -> list[Typed]:
        """Two operands of one of C's operators, where an int32 that meets a uint32 becomes one."""
        sides = self._with_real_numbers(pair, context, is_test=is_test)
        if {side.dtype for side in sides} != {INT32, _UINT32}:
            return sides
        stays = [side.dtype == _UINT32 or (type(side.expr) is int and side.expr >= 0) for side in sides]
        if is_test and not any(side.is_plain for side in sides):  # A negative number stays below any unsigned one.
            return sides
        return [side if stay else _cast(side, _UINT32) for side, stay in zip(sides, stays, strict=True)]

    def _chain(self, expr: p.Sum | p.Product | p.BitwiseAnd | p.BitwiseOr | p.BitwiseXor, context: _Context) -> Typed:
        if not expr.children:
            return Typed(expr, INT32)
        total, pending = self._typed(expr.children[0], context), list(reversed(expr.children[1:]))
        done = [total.expr]
        while pending:
            term = self._typed(child := pending.pop(), context)
            left, right = self._paired([total, term], context)
            is_group = type(child) is type(expr) and term.dtype.kind in "iuf" and not term.is_plain
            dtype = self._common([left, right])
            widens = dtype != term.dtype or (is_group and left.dtype == dtype and starts_narrow(self._types, child))
            if is_group and dtype.kind in "iuf" and (widens or self._keeps_order):
                pending += reversed(operands_of(child))  # loopy prints no brackets here, so the wider type reaches in.
                continue
            if (
                isinstance(expr, p.Sum)
                and is_negation(term.expr)
                and term.dtype == _UINT32 != dtype
                and is_whole(dtype)
            ):
                # It is subtracted in the total's type, where alone it would wrap around.
                first, *others = factors = term.expr.children[1:]
                wide = TypeCast(dtype, p.Product(factors) if others else first)
                right = Typed(p.Product((-1, wide)), dtype)
            if is_negation(expr) and len(done) == 1 and done[0] is expr.children[0]:
                is_widened = left is not total and not is_whole(left.dtype)
                left, right = total, _cast(term, left.dtype) if is_widened else term
            done = [*(done if left is total else [left.expr]), right.expr]
            total = Typed(type(expr)(arithmetic(*done)), self._common([left, right]), left.is_plain and right.is_plain)
        return total._replace(expr=_rebuilt(expr, done))

    def _quotient(self, expr: p.Quotient, context: _Context) -> Typed:
        top, bottom = self._paired((self._typed(side, context) for side in operands_of(expr)), context)
        is_plain, dtype = top.is_plain and bottom.is_plain, self._common([top, bottom])
        if is_whole(dtype) and context.truncates:
            knl, names = self._types.knl, _values_in(expr)
            # Lowering counts in 64 bits for such a result, and the cast must not undo that.
            is_wide = dtype == INT32 and self._result.itemsize == 8 and names & (knl.all_inames() | size_names(knl))
            return _cast(_joined(expr, [top, bottom], dtype), INT64 if is_wide else dtype)
        if is_whole(dtype) and not is_plain and context.real is not None:
            top = _cast(top, _wider(context.real, self._precision))
        dtype = self._common([top, bottom])
        return _joined(expr, [top, bottom], self._precision or FLOAT64 if is_whole(dtype) else dtype, is_plain)

    def _user_cast(self, expr: TypeCast, context: _Context) -> Typed:
        child, dtype = expr.child, expr.type.numpy_dtype
        if isinstance(child, p.Quotient) and all(map(is_whole, [dtype, *map(self._types, operands_of(child))])):
            sides = self._paired(map(self.among_integers, operands_of(child)), _Context(None))
            child = _rebuilt(child, [side.expr for side in sides])
        elif isinstance(child, p.ExpressionNode):
            child = self._typed(child, context).expr
        return Typed(_rebuilt(expr, [child]), working(dtype))

    def _comparison(self, expr: p.Comparison) -> Expr:
        knl, symbol = self._types.knl, expr.operator
        if Region.where(expr) is not None and all(n in knl.inames or n in knl.all_params() for n in names_in(expr)):
            return expr
        dtype = self._types(p.Sum(arithmetic(expr.left, expr.right)))
        left, right = (self._in_type(side, dtype, is_strict=True) for side in (expr.left, expr.right))
        if symbol in _MIRRORED and dtype == FLOAT64 and left.is_plain != right.is_plain:
            number, other = (left, right) if left.is_plain else (right, left)
            if other.dtype == FLOAT32 and isinstance(number.expr, int | float):
                bound = _single(number.expr, _MIRRORED[symbol] if left.is_plain else symbol)
                return _rebuilt(expr, [bound, right.expr] if left.is_plain else [left.expr, bound])
        left, right = self._paired([left, right], _Context(precision_of(dtype), is_strict=True), is_test=True)
        return _rebuilt(expr, [left.expr, right.expr])

    def _call(self, call: p.Call) -> Typed:
        types = self._types
        name, dtype = built_in_name(call.function, types.callables), types(call)
        if name is None:
            known = getattr(types.callables.get(getattr(call.function, "name", "")), "arg_id_to_dtype", None) or {}
            wanted = [known[at].numpy_dtype if known.get(at) else types(e) for at, e in enumerate(call.parameters)]
            passed = [explicit(types, e, own) for e, own in zip(call.parameters, wanted, strict=True)]
            return _joined(call, passed, working(dtype))
        inside = types(call.parameters[0]) if name == "isnan" else dtype
        if inside == FLOAT64 and self._precision == FLOAT32 and name not in _STEPWISE and not self._has_double(call):
            inside = FLOAT32  # Only plain numbers ask for more, and the result could not show it.
        values = [self._in_type(parameter, inside, is_strict=name in _STEPWISE) for parameter in call.parameters]
        if len(values) == 2 and name != "pow":
            values = self._with_real_numbers(values, _Context(precision_of(inside), is_strict=name in _STEPWISE))
        computed = self._common(values)
        if name == "isnan" or (computed.kind == "c" and dtype.kind != "c"):
            computed = INT32 if name == "isnan" else np.finfo(computed).dtype
        elif is_whole(computed) and not is_whole(dtype):
            computed = self._precision or FLOAT64
        return _joined(call, values, computed)

    def _has_double(self, expr: Expr) -> bool:
        typed = (e for e in subexpressions(expr) if isinstance(e, p.Variable | p.Lookup | TypeCast | np.floating))
        return any(self._types(part) in (FLOAT64, np.complex128) for part in typed)


def _values_in(expr: Expr) -> set[str]:
    """The variables that serve as values, which those in a subscript do not."""
    if isinstance(expr, p.Variable | p.Subscript | LinearSubscript):
        return {expr.name} if isinstance(expr, p.Variable) else set()
    return set().union(*map(_values_in, operands_of(expr)))


def _single(bound: float, symbol: str) -> float:
    """The float32 that ``x symbol bound`` can take for its bound, with the same outcome for every float32 x."""
    with np.errstate(over="ignore"):
        near = np.float32(bound)
    goes_down = symbol in (">", "<=")
    if float(near) > bound if goes_down else float(near) < bound:
        near = np.nextafter(near, np.float32(-math.inf if goes_down else math.inf))
    return float(near)
