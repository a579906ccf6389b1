"""A copy of the kernel that records which way its branches go, and shows which results it does not define.

The copy takes an array of knobs. With them at rest it is the kernel. Turned, they do all that another right version
might: each operation rounds a little differently, and one with no defined result gives something else. So the outputs
that then hardly move are those that every right candidate must match.

    y[i] = sqrt(x[i]) if x[i] > 1 else 0

becomes, in outline,

    trace[0, order(x[i], 1)] = x[i] - 1
    y[i] = in_range(sqrt(x[i])) * knobs[1, hash(i)] if x[i] > 1 else 0
"""

import dataclasses
import functools
import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

import loopy as lp
import numpy as np
import pymbolic.primitives as p
from loopy.symbolic import TypeCast

from loopwright.backends.program import Program
from loopwright.codegen.generate import generate
from loopwright.common.dtypes import number_kind
from loopwright.ir.linear import Expr, arithmetic, names_in
from loopwright.ir.statements import Instruction, accumulation, subexpressions, tests_in_order, value_of
from loopwright.ir.tags import Independent
from loopwright.ir.variables import known_shape
from loopwright.search.checks.branches import EQUAL, GREATER, LESS, UNORDERED, Branch, bounds_test
from loopwright.search.checks.dataflow import (
    ROUNDINGS,
    Dataflow,
    Exactness,
    Read,
    Span,
    name_of,
    operands_of,
    with_operands,
)
from loopwright.search.workers.cases import Case, Layout, is_poison
from loopwright.search.workers.spilling import in_parts

_COLUMNS = 61
_FLOOR_FIRST, _CEILING, _FLOOR_LAST, _NAN_DOWN, _NAN_UP, _TINY, _WILD, _WILD_INTEGER = range(8)
"""The knobs of row 0. Each other row scales one operation."""
_WILD_VALUES = (1e9, -1e9, np.nan, 0.375, 77.0, 0.0)
_WILD_INTEGERS = (2**31 - 128, -(2**31), 0, 1234567, -77, 1)
_NAN_SIDES = (0, 1, 0, 0, 1, 1)
"""Whether a NaN becomes low or high. One that only a single turn of each pair makes must still become both."""
_UNDERFLOW = frozenset(["exp", "exp2", "exp10", "erfc", "pow", "tgamma"])
_STEPS = ROUNDINGS | {"fmod", "copysign"}
_SAMPLE = 1 << 17

TURNS = len(_WILD_VALUES)


class Trace(NamedTuple):
    gaps: dict[tuple[int, int], float]
    """For each branch's number and order that came up, one of the differences of its operands."""
    overran: tuple[Branch, ...]


class Instrumented:
    def __init__(self, flow: Dataflow, branches: list[Branch], roundoff: float, has_double: bool) -> None:
        self._flow, self._branches, self._roundoff = flow, branches, roundoff
        fresh = flow.knl.get_var_name_generator()
        self._knobs, self._trace = fresh("check_knobs"), fresh("check_trace")
        self._real: np.dtype = np.dtype(np.float64 if roundoff < 1e-10 and has_double else np.float32)
        self._wide: np.dtype = np.dtype(np.float64 if has_double else np.float32)
        self._limit = 2.0 ** (400 if self._real == np.float64 else 50)
        self._rows: dict[tuple[Expr, Expr], int] = {}
        """By a value, and the one whose rounding moves it."""
        self._rounding: tuple[Case | None, list[int]] = None, []
        """The latest case, and the rows of the operations that may round on it."""
        self.has_undefined = False
        """Whether some operation of the kernel has inputs for which it is not defined."""
        self.has_steps = False
        """Whether a result may jump when a value rounds the other way."""
        self._statements = [new for insn in flow.knl.instructions for new in self._rewritten(insn)]

    def program(self, target: str) -> Program:
        knl, shapes = self._flow.knl, self._shapes
        added = [
            lp.GlobalArg(self._knobs, self._real, shapes[self._knobs], order="C", is_input=True, is_output=False),
            lp.GlobalArg(self._trace, self._wide, shapes[self._trace], order="C", is_input=False, is_output=True),
        ]
        options = knl.options.copy(enforce_variable_access_ordered="no_check", enforce_array_bounds="no_check")
        knl = knl.copy(instructions=self._statements, args=[*knl.args, *added], options=options)
        return generate(self._flow.unit.with_kernel(knl.tagged(Independent(self._trace))), target)

    def case(
        self, case: Case, turn: int | None = None, step: float = 0, terms: int = 1, only_rounding: bool = False
    ) -> Case:
        """For the copy. In each of the `TURNS`, values move by up to `step` of their size, opposite ways in a pair."""
        knobs = np.ones(self._shapes[self._knobs], self._real)
        knobs[0, :_TINY], knobs[0, _TINY:] = np.nan, 0
        if turn is not None:
            shaken = step * moves(turn, knobs.size).reshape(knobs.shape)
            if self._rounding[0] is not case:
                exactness = Exactness(self._flow, self._spans(case, terms), terms, self._roundoff)
                self._rounding = case, [row for (_, cause), row in self._rows.items() if not exactness.span(cause)]
            knobs[self._rounding[1]] += shaken[self._rounding[1]]
        if turn is not None and not only_rounding:
            reals = [value for value in case.members.values.values() if number_kind(value.dtype) in "fc"]
            if not _has_any(np.isnan, reals):  # Otherwise a NaN is data, and no sign of trouble.
                # Among infinities a NaN stays one, or it could pass for the baseline's result.
                limit, side = np.nan if _has_any(np.isinf, reals) else self._limit, _NAN_SIDES[turn]
                knobs[0, [_CEILING, (_FLOOR_FIRST, _FLOOR_LAST)[side]]] = limit, -limit
                knobs[0, (_NAN_DOWN, _NAN_UP)[side]] = (-np.inf, np.inf)[side]
            tiny = 4 * np.finfo(self._real).tiny * (-1) ** turn
            knobs[0, [_TINY, _WILD, _WILD_INTEGER]] = tiny, _WILD_VALUES[turn], _WILD_INTEGERS[turn]
        dtypes = {self._knobs: self._real, self._trace: self._wide}
        layouts = {name: Layout(dtypes[name], shape, (shape[1], 1)) for name, shape in self._shapes.items()}
        values = {**case.values, self._knobs: knobs.ravel()}
        outputs = (*case.outputs, self._trace)
        return dataclasses.replace(case, layouts=case.layouts | layouts, values=values, outputs=outputs)

    def can_tie(self, branch: Branch, case: Case, terms: int) -> bool:
        """Whether some inputs might make its operands equal however they are computed."""
        spans = self._spans(case, terms) | dict.fromkeys(self._flow.free, Span(1, 1))
        exactness = Exactness(self._flow, spans, terms, self._roundoff)
        return all(not names_in(each) or exactness.span(each) for each in (branch.left, branch.right))

    def trace(self, outputs: Mapping[str, np.ndarray]) -> Trace:
        flat = outputs[self._trace]
        gaps = {divmod(int(at), 4): float(flat[at]) for at in np.flatnonzero(~is_poison(flat))}
        tests = ((number, branch) for number, branch in enumerate(self._branches) if branch.is_bounds_test)
        return Trace(gaps, tuple(branch for number, branch in tests if (number, EQUAL) in gaps))

    @property
    def _shapes(self) -> dict[str, tuple[int, int]]:
        return {self._knobs: (1 + len(self._rows), _COLUMNS), self._trace: (max(len(self._branches), 1), 4)}

    def _spans(self, case: Case, terms: int) -> dict[str, Span]:
        longest = max(terms, *map(abs, case.sizes.values()), *(layout.count for layout in case.layouts.values()))
        numbers = {name: np.atleast_1d(value) for name, value in case.values.items() if number_kind(value.dtype) != "V"}
        spans = {name: Span.of(flat[:: 1 + flat.size // _SAMPLE]) for name, flat in numbers.items()}
        return dict.fromkeys(self._flow.counters, Span(longest, 1)) | spans

    def _rewritten(self, insn: Instruction) -> list[Instruction]:
        """The statement, after one that records each of its branches."""
        is_address = not self._flow.analysis.addresses.isdisjoint(insn.assignee_var_names())
        tests = tests_in_order(insn.predicates)
        rewrite = (lambda expr: expr) if is_address else functools.partial(self._value, insn=insn)
        records = [
            lp.Assignment(
                *self._record(number, rewrite(branch.left), rewrite(branch.right), self._flow.dtype(branch.left)),
                id=f"{self._trace}_{number}",
                predicates=_all_of(tuple(map(rewrite, branch.guards))),
                within_inames=insn.within_inames,
                depends_on=insn.depends_on,
                depends_on_is_final=True,
            )
            for number, branch in enumerate(self._branches)
            if branch.insn is insn
        ]
        changes: dict[str, Any] = {"depends_on": insn.depends_on | {record.id for record in records}}
        if isinstance(insn, lp.Assignment) and not is_address:
            value = self._converted(rewrite(insn.expression), insn.expression, self._flow.dtype(insn.assignee))
            changes |= {"expression": value, "assignee": self._kept_inside(insn.assignee, insn)}
            changes |= {"predicates": _all_of(tuple(map(rewrite, tests)))}
        elif isinstance(insn, lp.CallInstruction) and not is_address:
            call, new = insn.expression, list(map(rewrite, insn.expression.parameters))
            if self._flow.function(call) in ("argmin", "argmax") and self._flow.kind(call.parameters[2]) == "f":
                self.has_steps |= self._flow.may_round(call.parameters[2])
                new[2] = p.If(p.Comparison(new[2], "!=", new[2]), self._knob(_WILD), new[2])
            changes |= {"expression": with_operands(call, new)}
        return [*records, insn.copy(**changes)]

    def _record(self, number: int, left: Expr, right: Expr, dtype: np.dtype) -> tuple[p.Subscript, Expr]:
        if dtype.kind in "bc":
            order: Expr = p.If(left, GREATER, EQUAL)
            return p.Subscript(p.Variable(self._trace), (number, order)), 1
        order = UNORDERED
        for symbol, found in ((">", GREATER), ("==", EQUAL), ("<", LESS)):
            order = p.If(p.Comparison(left, symbol, right), found, order)
        gap = p.Sum((TypeCast(self._wide.type, left), p.Product((-1, TypeCast(self._wide.type, right)))))
        return p.Subscript(p.Variable(self._trace), (number, order)), gap

    def _value(self, expr: Expr, insn: Instruction, is_whole: bool = True) -> Expr:
        """`is_whole` is false for a part of an integer sum or product, which may wrap as long as the whole fits."""
        flow, kind = self._flow, self._flow.kind(expr)
        update = accumulation(insn)
        if isinstance(expr, Read):
            read = self._kept_inside(expr, insn)
            is_total = any(map(_adds_up, flow.writers.get(name_of(expr), ()))) and not (
                update and expr == insn.assignee
            )
            return self._shaken(read, expr, expr, insn) if is_total and kind in "fc" else read
        if not (parts := operands_of(expr)) or not names_in(expr) or isinstance(expr, p.Lookup):
            return expr
        if isinstance(expr, TypeCast) and kind in "iu" and self._is_integer_quotient(expr.child):
            top, bottom = (self._value(part, insn) for part in operands_of(expr.child))
            return self._divided(
                TypeCast(expr.type, p.Quotient(*arithmetic(top, bottom))), top, bottom, flow.dtype(expr)
            )
        new = [self._value(part, insn, not self._wraps_with(expr, part)) for part in parts]
        if isinstance(expr, p.Comparison) or flow.function(expr) in ("fmin", "fmax", "isnan"):
            new = [self._ordered(each, part) for each, part in zip(new, parts, strict=True)]
        is_step = isinstance(expr, p.Comparison | p.FloorDiv | p.Remainder) or flow.function(expr) in _STEPS
        self.has_steps |= is_step and any(map(flow.may_round, parts))
        if isinstance(expr, TypeCast):
            return TypeCast(expr.type, self._converted(new[0], expr.child, expr.type.numpy_dtype))
        if kind in "iu":
            return (
                self._integer(expr, new, is_whole and not getattr(insn, "atomicity", ()))
                if flow.inputs_of(expr)
                else expr
            )
        if kind not in "fc":
            return with_operands(expr, new)
        is_update = update is not None and expr is value_of(insn)
        if isinstance(expr, p.Sum):
            for at, part in enumerate(parts):
                is_own = update and insn.assignee in (part, *(operands_of(part) if isinstance(part, p.Sum) else ()))
                if flow.kind(part) in "fc" and flow.is_exact_operation(part) and names_in(part) and not is_own:
                    new[at] = self._shaken(new[at], part, expr, insn)
        result = self._defined(expr, new) if kind == "f" else with_operands(expr, new)
        if is_update and update and update[0] == "product" and kind == "f" and not insn.atomicity:
            # In another order, a part of a product that leaves this range may overflow.
            self.has_undefined, edge = True, self._limit**0.5
            size = _call("fabs", result)
            return p.If(_between(1 / edge, size, edge), result, self._knob(_WILD))
        holds_total = update and isinstance(expr, p.Sum) and insn.assignee in subexpressions(expr)
        return (
            result
            if is_update or holds_total or flow.is_exact_operation(expr)
            else self._shaken(result, expr, expr, insn)
        )

    def _ordered(self, new: Expr, expr: Expr) -> Expr:
        """For an operand that is compared. A NaN that arithmetic made, as of inf - inf, may lie on either side."""
        if not self._flow.may_round(expr):
            return new
        return _call("fmin", _call("fmax", new, self._knob(_NAN_DOWN)), self._knob(_NAN_UP))

    def _defined(self, expr: Expr, new: list[Expr]) -> Expr:
        """A real operation on the operands `new`, with the knobs in place of what it leaves open."""
        flow, result, function = self._flow, with_operands(expr, new), self._flow.function(expr)
        if function in ("min", "max", "clamp"):  # Only fmin and fmax say what becomes of a NaN.
            lost = [p.Comparison(each, "!=", each) for each in new if names_in(each)]
            return p.If(p.LogicalOr(tuple(lost)), self._knob(_WILD), result) if lost else result
        if function in ("copysign", "atan2"):  # A zero that was computed may have either sign.
            at = 1 if function == "copysign" else 0
            part = operands_of(expr)[at]
            if not (isinstance(part, Read) and name_of(part) not in flow.writers):
                return p.If(p.Comparison(new[at], "==", 0), self._knob(_WILD), result)
        may_fail = (
            (isinstance(expr, p.QuotientBase) and names_in(expr.denominator))
            or (isinstance(expr, p.Power) and expr.exponent not in range(5))
            or (isinstance(expr, p.Call) and function not in (None, "fma") and not flow.is_exact_operation(expr))
        )
        if not may_fail:
            return result
        self.has_undefined |= bool(flow.inputs_of(expr))
        if function in _UNDERFLOW or isinstance(expr, p.Power):
            result = p.Sum(arithmetic(result, self._knob(_TINY)))
        # A NaN among these knobs changes nothing. Otherwise what overflows or is NaN becomes a number, of either sign.
        for name, knob in (("fmax", _FLOOR_FIRST), ("fmin", _CEILING), ("fmax", _FLOOR_LAST)):
            result = _call(name, result, self._knob(knob))
        return result

    def _integer(self, expr: Expr, new: list[Expr], is_whole: bool) -> Expr:
        dtype = self._flow.dtype(expr)
        limits, test = np.iinfo(dtype), None
        if isinstance(expr, p.FloorDiv | p.Remainder):
            return self._divided(with_operands(expr, new), new[0], new[1], dtype)
        if isinstance(expr, p.LeftShift | p.RightShift) and names_in(expr.shift):
            test = _between(0, new[1], limits.bits - 1)
        elif isinstance(expr, p.Power):
            test = p.Comparison(new[1], ">=", 0) if names_in(expr.exponent) else None
        grows = isinstance(expr, p.Sum | p.Product | p.Power | p.LeftShift) or self._flow.function(expr) == "abs"
        if dtype.kind == "i" and is_whole and grows:
            edge = float(limits.max) * (1 - 8 * float(np.finfo(self._wide).eps))
            fits = p.Comparison(_call("fabs", self._as_real(expr)), "<=", self._wide.type(edge))
            test = fits if test is None else p.LogicalAnd((test, fits))
        if test is None:
            return with_operands(expr, new)
        self.has_undefined = True
        return p.If(test, with_operands(expr, new), self._wild_integer(dtype))

    def _is_integer_quotient(self, expr: Expr) -> bool:
        return isinstance(expr, p.Quotient) and all(self._flow.kind(part) in "biu" for part in operands_of(expr))

    def _divided(self, result: Expr, top: Expr, bottom: Expr, dtype: np.dtype) -> Expr:
        """Integers cannot be divided by zero, nor the most negative one by -1."""
        if not names_in(bottom) or not self._flow.inputs_of((top, bottom)):
            return result
        self.has_undefined = True
        tests: list[Expr] = [p.Comparison(bottom, "!=", 0)]
        if dtype.kind == "i":
            least = -dtype.type(np.iinfo(dtype).max)
            tests.append(p.LogicalOr((p.Comparison(bottom, "!=", -1), p.Comparison(top, ">=", least))))
        return p.If(p.LogicalAnd(tuple(tests)), result, self._wild_integer(dtype))

    def _as_real(self, expr: Expr) -> Expr:
        """The value that an integer expression would have if it could not overflow."""
        cast = functools.partial(TypeCast, self._wide.type)
        if isinstance(expr, p.Power):
            return _call("pow", cast(expr.base), cast(expr.exponent))
        if isinstance(expr, p.LeftShift):
            return p.Product((cast(expr.shiftee), _call("exp2", cast(expr.shift))))
        if not isinstance(expr, p.Sum | p.Product):
            return cast(operands_of(expr)[0])
        parts = [self._as_real(part) if self._wraps_with(expr, part) else cast(part) for part in expr.children]
        return with_operands(expr, parts)

    def _wraps_with(self, whole: Expr, part: Expr) -> bool:
        are_joins = isinstance(whole, p.Sum | p.Product) and isinstance(part, p.Sum | p.Product)
        return are_joins and self._flow.kind(part) == "i" and self._flow.dtype(part) == self._flow.dtype(whole)

    def _converted(self, new: Expr, expr: Expr, dtype: np.dtype) -> Expr:
        """For a real number that becomes an integer, which must hold it."""
        if dtype.kind not in "iu" or self._flow.kind(expr) != "f":
            return new
        self.has_undefined, limits = True, np.iinfo(dtype)
        self.has_steps |= self._flow.may_round(expr)
        inside = _between(float(limits.min) * (1 - 1e-6), new, float(limits.max) * (1 - 1e-6))
        return p.If(inside, TypeCast(dtype.type, new), self._wild_integer(dtype))

    def _kept_inside(self, read: Expr, insn: Instruction) -> Expr:
        """Where the inputs decide whether an element is touched, they must not lead the copy outside its arrays."""
        if not isinstance(read, p.Subscript):
            return read
        test = bounds_test(self._flow, read)
        if not any(branch.is_bounds_test and branch.left == test for branch in self._branches):
            return read
        ends = (
            p.Sum(arithmetic(length, -1))
            for length in known_shape(self._flow.knl.get_var_descriptor(name_of(read))) or ()
        )
        index = (p.Max((0, p.Min(arithmetic(*pair)))) for pair in zip(read.index_tuple, ends, strict=True))
        return p.Subscript(read.aggregate, tuple(index))

    def _shaken(self, new: Expr, expr: Expr, cause: Expr, insn: Instruction) -> Expr:
        row = self._rows.setdefault((expr, cause), 1 + len(self._rows))
        loops = map(p.Variable, sorted(insn.within_inames))
        terms = [p.Product((weight, p.Remainder(loop, _COLUMNS))) for weight, loop in zip(itertools.count(1, 6), loops)]
        column = p.Remainder(p.Sum(tuple(terms)), _COLUMNS) if terms else 0
        return p.Product(arithmetic(new, p.Subscript(p.Variable(self._knobs), (row, column))))

    def _knob(self, column: int) -> Expr:
        return p.Subscript(p.Variable(self._knobs), (0, column))

    def _wild_integer(self, dtype: np.dtype) -> Expr:
        return TypeCast(dtype.type, TypeCast(np.int32, self._knob(_WILD_INTEGER)))


def _has_any(test: np.ufunc, values: list[np.ndarray]) -> bool:
    return any(test(part).any() for value in values for part in in_parts(np.atleast_1d(value)))


def moves(turn: int, count: int) -> np.ndarray:
    """Numbers from a half to one in size. Those of an odd turn are the opposites of the turn before."""
    values = np.random.default_rng(turn // 2).uniform(-0.5, 0.5, min(count, _SAMPLE - 1))
    return np.resize((values + np.copysign(0.5, values)) * (-1) ** turn, count)


def _adds_up(insn: Instruction) -> bool:
    return (accumulation(insn) or ("",))[0] in ("sum", "product")


def _all_of(tests: tuple[Expr, ...]) -> Any:
    """As a statement's predicates, and still in order."""
    return frozenset([p.LogicalAnd(tests)] if len(tests) > 1 else tests)


def _between(low: float, value: Expr, high: float) -> Expr:
    return p.LogicalAnd((p.Comparison(value, ">=", low), p.Comparison(value, "<=", high)))


def _call(name: str, *arguments: Expr) -> p.Call:
    return p.Call(p.Variable(name), arguments)
