"""Keep a value as it is while a step moves it to another statement.

A value depends on its place: plain numbers and quotients take the type of the result, a temporary with no type takes
that of its value, and a reduction sums in the type of its term. On a kernel with no types yet these functions do
nothing, and `Schedule.with_dtypes` makes the steps again.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, cast

import loopy as lp
import numpy as np
import pymbolic.primitives as p
from loopy.symbolic import LinearSubscript, Reduction, TypeCast

from loopwright.common.dtypes import is_bfloat16
from loopwright.common.errors import InputError
from loopwright.ir.arithmetic import explicit, starts_narrow
from loopwright.ir.interface import size_names
from loopwright.ir.linear import Expr, arithmetic, names_in, rewritten
from loopwright.ir.polyhedra import Region
from loopwright.ir.prepare import quiet_loopy, typed, with_wide_indices
from loopwright.ir.statements import Instruction, children, is_negation, subexpressions, value_of
from loopwright.ir.updates import identity
from loopwright.ir.value_types import INT32, INT64, Types, is_whole, operands_of, precision_of, working
from loopwright.ir.variables import declared_dtype, variables_of

if TYPE_CHECKING:
    from loopwright.transforms.schedule import Schedule

_BITWISE = (p.BitwiseAnd, p.BitwiseOr, p.BitwiseXor, p.BitwiseNot, p.LeftShift, p.RightShift)


def settled(s: Schedule) -> tuple[Schedule, Types | None]:
    """With the inferred types declared, so that no rewritten statement changes that of its variable."""
    knl = s._flat
    open_ = {v.name for v in variables_of(knl) if declared_dtype(v) is None} - size_names(knl)
    if open_:
        try:
            with quiet_loopy(InputError):
                inferred = typed(s._unit.with_kernel(knl)).default_entrypoint
        except InputError:
            return s, None
        args = [arg.copy(dtype=inferred.arg_dict[arg.name].dtype) if arg.name in open_ else arg for arg in knl.args]
        temporaries = {
            n: t.copy(dtype=inferred.temporary_variables[n].dtype) for n, t in knl.temporary_variables.items()
        }
        s = s._with(knl := knl.copy(args=args, temporary_variables=temporaries))
    return s, Types(knl, s._unit.callables_table)


def converted(expr: Expr, dtype: np.dtype) -> Expr:
    """As a variable of `dtype` would hold it. loopy casts to numbers only."""
    if dtype.kind == "b":
        return expr if isinstance(expr, p.Comparison) else p.Comparison(expr, "!=", 0)
    return expr if dtype.names else TypeCast(working(dtype) if is_bfloat16(dtype) else dtype, expr)


def counter_type(types: Types, counter: Expr, place: np.dtype) -> np.dtype:
    """The type of a loop counter or a size that serves as a value, for a result of the type `place`."""
    return INT64 if _counts_wide(place) else working(types(counter))


def _counts_wide(place: np.dtype) -> bool:
    return (precision_of(place) or place).itemsize == 8


def is_address(knl: lp.LoopKernel, expr: Expr) -> bool:
    """Whether it is an element of an array or a test of loops and sizes, inside which integers have no width."""
    if isinstance(expr, p.Comparison):
        return names_in(expr) <= knl.all_inames() | size_names(knl) and Region.where(expr) is not None
    return isinstance(expr, p.Subscript | LinearSubscript)


def places(types: Types, insn: Instruction) -> Iterator[tuple[Expr, np.dtype]]:
    """Each part of a statement's value, with the type of result from which its plain numbers take theirs."""

    def visit(expr: Expr, place: np.dtype) -> Iterator[tuple[Expr, np.dtype]]:
        yield expr, place
        place = _place_inside(types, expr, place)
        for child in children(expr):
            yield from visit(child, place)

    return visit(value_of(insn), types(insn.assignees[0]) if insn.assignees else INT32)


def _place_inside(types: Types, expr: Expr, place: np.dtype) -> np.dtype:
    if isinstance(expr, Reduction | p.Call):
        return working(types(expr))
    if isinstance(expr, p.Comparison):
        return working(types(p.Sum(arithmetic(expr.left, expr.right))))
    is_integral = isinstance(expr, p.Subscript) or (
        isinstance(expr, p.FloorDiv | p.Remainder) and is_whole(types(expr))
    )
    return _whole(place) if is_integral else place


def _whole(place: np.dtype) -> np.dtype:
    return INT64 if _counts_wide(place) else INT32


def with_sealed_counters(s: Schedule) -> Schedule:
    """Where a loop counter or a size wraps around with an unsigned value, so does whatever comes to stand for it.

    For a float result ``u*(4*outer + inner)`` would be a product of floats. ``| 0`` keeps its operand among integers.
    """
    dtypes = filter(None, map(declared_dtype, variables_of(s._knl)))
    if not any(dtype.kind == "u" and dtype.itemsize >= 4 for dtype in dtypes):
        return s
    typed_s, narrow = settled(s)
    if narrow is None:
        return s
    knl, types = narrow.knl, Types(with_wide_indices(narrow.knl), narrow.callables)
    indices = knl.all_inames() | size_names(knl)

    def visit(expr: Expr, place: np.dtype) -> Expr:
        if is_address(knl, expr) or not names_in(expr) & indices:
            return expr
        place = _whole(place) if isinstance(expr, _BITWISE) else _place_inside(types, expr, place)
        done = rewritten(expr, lambda part: None if part is expr else visit(part, place))
        if not isinstance(done, p.Sum | p.Product) or (is_whole(place) and not _counts_wide(place)):
            return done
        parts = list(done.children)
        for at, part in enumerate(parts):
            if set() < names_in(part) <= indices and not isinstance(part, TypeCast) and types(part) == INT32:
                so_far = explicit(types, type(done)(done.children[: max(at + 1, 2)]), place).dtype
                if so_far.kind == "u" and (so_far.itemsize == 4 or not is_whole(place)):
                    parts[at] = TypeCast(INT32, p.BitwiseOr((part, 0)))
        return type(done)(tuple(parts))

    insns = [
        insn.copy(expression=visit(insn.expression, types(insn.assignee))) if isinstance(insn, lp.Assignment) else insn
        for insn in knl.instructions
    ]
    return s if insns == list(knl.instructions) else typed_s._with(knl.copy(instructions=insns))


def sealed(types: Types | None, value: Expr) -> Expr:
    """A value that wraps and rounds as it does alone, also as one operand of a longer sum or product."""
    if not types or not isinstance(value, p.Sum | p.Product):
        return value
    keeps_order = not types.knl.options.allow_fp_reordering and types(value).kind == "f"
    return TypeCast(types(value), value) if keeps_order or starts_narrow(types, value) else value


def is_chained(reduction: Reduction) -> bool:
    """Whether its term goes on with its own operation, as a sum of sums or of negatives does."""
    term, operation = reduction.expr, str(reduction.operation)
    return isinstance(term, {"sum": p.Sum, "product": p.Product}.get(operation, ())) or (
        operation == "sum" and is_negation(term)
    )


def term_of(types: Types, reduction: Reduction) -> Expr:
    """Its term, for use away from the total. loopy writes ``acc + a + b``, which adds `b` in the type of `acc`."""
    term, dtype = reduction.expr, working(types(reduction))
    if not is_chained(reduction) or not starts_narrow(types, term):
        return term
    operation = str(reduction.operation)
    return (p.Sum if operation == "sum" else p.Product)(arithmetic(identity(operation, dtype), term))


def with_whole_terms(unit: lp.TranslationUnit) -> lp.TranslationUnit:
    """With each reduction's term as `term_of` gives it."""
    knl = unit.default_entrypoint
    parts = subexpressions(tuple(map(value_of, knl.instructions)))
    if not any(isinstance(part, Reduction) and is_chained(part) for part in parts):
        return unit
    try:
        with quiet_loopy(InputError):
            inferred = typed(unit)
    except InputError:
        return unit
    types = Types(inferred.default_entrypoint, inferred.callables_table)

    def change(expr: Expr) -> Expr | None:
        if not isinstance(expr, Reduction) or not is_chained(expr):
            return None
        term = rewritten(term_of(types, expr), change)
        return Reduction(expr.operation, tuple(expr.inames), term, expr.allow_simultaneous)

    edited = [insn.with_transformed_expressions(lambda expr: rewritten(expr, change)) for insn in knl.instructions]
    return unit.with_kernel(knl.copy(instructions=edited))


def spelt_out(types: Types, insn: Instruction) -> Instruction:
    """The same statement, with the casts that the generator would add. Most need none."""

    def in_sums(expr: Expr) -> Expr | None:
        if not isinstance(expr, Reduction) or expr.is_tuple_typed:
            return None
        body = explicit(types, rewritten(term_of(types, expr), in_sums), working(types(expr))).expr
        return _summed_in(types, expr, body, working(types(expr)))

    if not isinstance(insn, lp.Assignment):
        return insn
    return insn.copy(expression=explicit(types, rewritten(insn.expression, in_sums), types(insn.assignee)).expr)


def _summed_in(types: Types, reduction: Reduction, body: Expr, dtype: np.dtype) -> Reduction:
    body = body if working(types(body)) == dtype else TypeCast(dtype, body)
    return Reduction(reduction.operation, tuple(reduction.inames), body, reduction.allow_simultaneous)


def with_accumulators_of(before: Types, knl: lp.LoopKernel) -> lp.LoopKernel:
    """With a cast in each reduction whose term has come to have another type than it had."""
    after = Types(knl, before.callables)

    def kept(insn: Instruction) -> Instruction:
        old = before.knl.id_to_insn.get(insn.id)
        if old is None or old is insn or not insn.reduction_inames():
            return insn
        sums = (part for part in subexpressions(value_of(old)) if isinstance(part, Reduction))
        had = {tuple(part.inames): working(before(part)) for part in sums if not part.is_tuple_typed}

        def change(expr: Expr) -> Expr | None:
            if isinstance(expr, Reduction) and tuple(expr.inames) in had:
                return _summed_in(after, expr, rewritten(expr.expr, change), had[tuple(expr.inames)])
            return None

        return insn.copy(expression=rewritten(value_of(insn), change))

    return knl.copy(instructions=list(map(kept, knl.instructions)))


def movable(types: Types, expr: Expr, place: np.dtype) -> tuple[Expr, np.dtype]:
    """A value in a form that means the same when it is assigned to a variable of its own type, and that type."""
    value, dtype, _ = explicit(types, expr, place)
    if precision_of(dtype) == precision_of(place) and _counts_wide(dtype) == _counts_wide(place):
        return value, dtype
    value = anchored(types, value, place)
    return value, explicit(types, value, place).dtype


def anchored(types: Types, expr: Expr, place: np.dtype) -> Expr:
    """A value that means in any statement what it does in one with a result of the type `place`."""
    knl = types.knl
    indices = knl.all_inames() | size_names(knl)

    def counters(part: Expr) -> Expr | None:
        if isinstance(part, p.Variable) and part.name in indices:
            return TypeCast(counter_type(types, part, place), part)
        return part if is_address(knl, part) or isinstance(part, Reduction) else None

    def numbers(part: Expr) -> Expr | None:
        if not isinstance(part, p.Sum | p.Product | p.Quotient | p.If):
            return None if isinstance(part, TypeCast | p.Power) else part
        dtype = explicit(types, part, place).dtype
        parts = [_in_type(each, dtype) if is_plain(each) else rewritten(each, numbers) for each in operands_of(part)]
        if isinstance(part, p.Sum | p.Product):
            return type(part)(arithmetic(-1, *parts[1:]) if is_negation(part) else arithmetic(*parts))
        return type(part)(*parts)  # type: ignore[arg-type]

    return rewritten(rewritten(explicit(types, expr, place).expr, counters), numbers)


def is_plain(expr: Expr) -> bool:
    """Whether it is a real number with no type of its own."""
    return type(expr) in (int, float)


def _in_type(number: Expr, dtype: np.dtype) -> Expr:
    return cast("Expr", np.array(number).astype(precision_of(dtype) or dtype)[()])
