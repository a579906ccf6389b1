"""Find the parts of a kernel that a user names: by a reduction's loop, a substitution rule or an expression."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Hashable
from dataclasses import fields, is_dataclass

import loopy as lp
import numpy as np
import pymbolic.primitives as p
from loopy.symbolic import Reduction, SubstitutionRuleExpander, TypeCast, parse

from loopwright.common.errors import BuildError, IllegalStep, StepError
from loopwright.ir.linear import Expr, Linear, arithmetic, rewritten
from loopwright.ir.prepare import quiet_loopy
from loopwright.ir.statements import array_name, operands, subexpressions, value_of
from loopwright.ir.updates import keeps_its_rounding
from loopwright.ir.value_types import Types, is_whole, working
from loopwright.transforms.kernel import summed_loops
from loopwright.transforms.moved_values import is_plain, spelt_out
from loopwright.transforms.twins import renamed


def found(
    flat: lp.LoopKernel, origin: lp.LoopKernel, what: str, types: Types | None
) -> tuple[lp.LoopKernel, list[Expr]]:
    """The distinct expressions that `what` names, and the kernel regrouped so that each is a subexpression.

    `origin` is a form of the kernel that still has its substitution rules.
    """
    if not isinstance(what, str):
        raise StepError(f"expected the name of a rule or of a reduction's loop, or an expression, not {what!r}")
    if what in summed_loops(flat):
        parts = (part for insn in flat.instructions for part in subexpressions(value_of(insn)))
        return flat, list(dict.fromkeys(e for e in parts if isinstance(e, Reduction) and what in e.inames))
    patterns = _uses(origin, what) if what in origin.substitutions else [_parsed(origin, what)]
    for rewrite in flat.applied_iname_rewrites:
        values = {str(old): new for old, new in rewrite.items()}
        values = {old: new for old, new in values.items() if old not in flat.inames}
        patterns = [renamed(pattern, {}, values) for pattern in patterns]
    matches: list[Expr] = []
    unmovable: list[Expr] = []
    for pattern in patterns:
        change, insns = _matcher(pattern, matches, unmovable, types), []
        for insn in flat.instructions:
            count = len(matches)
            value = rewritten(value_of(spelt_out(types, insn) if types else insn), change)
            insns.append(insn.copy(expression=value) if len(matches) > count else insn)
        flat = flat.copy(instructions=insns)
    if unmovable and not matches:
        raise IllegalStep(
            f"the operands of {unmovable[0]} would wrap around or round differently if they were regrouped"
        )
    if not matches:
        choices = ", ".join(sorted({*origin.substitutions, *summed_loops(flat)})) or "none"
        raise StepError(f"the kernel computes no {what!r}. Its rules and the loops of its reductions are: {choices}.")
    return flat, list(dict.fromkeys(matches))


def _parsed(knl: lp.LoopKernel, text: str) -> Expr:
    try:
        with quiet_loopy():
            return SubstitutionRuleExpander(knl.substitutions)(parse(text))
    except BuildError as error:
        raise StepError(f"{text!r} is not an expression") from error


def _uses(knl: lp.LoopKernel, rule: str) -> list[Expr]:
    others = SubstitutionRuleExpander({name: other for name, other in knl.substitutions.items() if name != rule})
    parts = (part for insn in knl.instructions for part in subexpressions(others(value_of(insn))))
    calls = (part for part in parts if getattr(getattr(part, "function", part), "name", None) == rule)
    return list(dict.fromkeys(map(SubstitutionRuleExpander(knl.substitutions), calls)))


def _key(expr: Expr, bare: Collection[str]) -> Hashable:
    """Equal for expressions that differ only in grouping and order, or in the subscripts of the arrays `bare`."""
    if isinstance(expr, np.generic):
        return complex(str(expr)) if expr.dtype.kind in "fc" else expr.item()
    if isinstance(expr, TypeCast):
        return _key(expr.child, bare)
    if isinstance(expr, p.Subscript):
        name = array_name(expr)
        return name if name in bare else (name, *(Linear.of(index) + 0 for index in expr.index_tuple))
    if isinstance(expr, p.Variable):
        return expr.name
    if isinstance(expr, Reduction):
        body = expr.expr
        is_nested = isinstance(body, Reduction) and body.operation == expr.operation
        return _key(body, bare) if is_nested else (str(expr.operation), _key(body, bare))
    if isinstance(expr, p.Sum | p.Product):
        return type(expr).__name__, frozenset(Counter(_key(part, bare) for part in operands(expr, type(expr))).items())
    if isinstance(expr, p.Call):
        return getattr(expr.function, "name", None), *(_key(part, bare) for part in expr.parameters)
    if not is_dataclass(expr):
        return tuple(_key(part, bare) for part in expr) if isinstance(expr, tuple) else expr
    return type(expr).__name__, *(_key(getattr(expr, field.name), bare) for field in fields(expr))


def _matcher(
    pattern: Expr, matches: list[Expr], unmovable: list[Expr], types: Types | None
) -> Callable[[Expr], Expr | None]:
    parts = list(subexpressions(pattern))
    indexed = {array_name(part) for part in parts if isinstance(part, p.Subscript)}
    bare = {part.name for part in parts if isinstance(part, p.Variable)} - indexed
    wanted, kind = _key(pattern, bare), type(pattern) if isinstance(pattern, p.Sum | p.Product) else None

    def change(expr: Expr) -> Expr | None:
        if _key(expr, bare) == wanted:
            matches.append(expr)
            return expr
        if kind is None or not isinstance(expr, kind):
            return expr if isinstance(expr, p.Subscript) else None
        missing = Counter(_key(part, bare) for part in operands(pattern, kind))
        taken: list[Expr] = []
        rest: list[Expr] = []
        for part in operands(expr, kind):
            missing[key := _key(part, bare)] -= 1
            (taken if missing[key] >= 0 else rest).append(part)
        if +missing:
            return None
        dtypes = [working(types(part)) for part in taken + rest if not is_plain(part)] if types else []
        is_fixed = types is not None and keeps_its_rounding(types.knl, kind.__name__.lower(), expr)
        if types and (
            is_fixed or len({*dtypes, working(types(expr)) if all(map(is_whole, dtypes)) else dtypes[0]}) > 1
        ):
            if any(_key(part, bare) == wanted for part in subexpressions(expr)):
                return None
            if is_fixed or sum(map(is_whole, dtypes)) > 1:
                unmovable.append(expr)
                return None
            taken[0] = TypeCast(types(expr), taken[0])
        matches.append(kind(arithmetic(*taken)))
        return kind(arithmetic(matches[-1], *(rewritten(part, change) for part in rest)))

    return change
