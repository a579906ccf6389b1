"""The places where a kernel goes one way or another: its comparisons, and each min, max, abs and the like."""

import dataclasses
import itertools
import numbers
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import pymbolic.primitives as p
from loopy.symbolic import TypeCast

from loopwright.ir.domains import Domains
from loopwright.ir.linear import Expr, in_bounds, names_in
from loopwright.ir.polyhedra import Region
from loopwright.ir.statements import Instruction, accumulation, tests_in_order, value_of
from loopwright.ir.value_types import BOOL
from loopwright.ir.variables import known_shape
from loopwright.search.checks.dataflow import Dataflow, name_of, operands_of, with_operands

LESS, EQUAL, GREATER, UNORDERED = range(4)
"""How the two operands of a branch stand to each other."""

_TRUE = {
    "<": {LESS},
    "<=": {LESS, EQUAL},
    ">": {GREATER},
    ">=": {GREATER, EQUAL},
    "==": {EQUAL},
    "!=": {LESS, GREATER, UNORDERED},
}


class Side(NamedTuple):
    orders: frozenset[int]
    """Any one of these reaches it."""
    text: str = ""
    """For a note, should nothing reach it. Empty for a side that is only worth a try, such as a tie."""

    @property
    def is_tie(self) -> bool:
        return self.orders == {EQUAL} and not self.text


@dataclass(frozen=True, kw_only=True, eq=False)
class Branch:
    insn: Instruction
    left: Expr
    right: Expr
    guards: tuple[Expr, ...]
    """What holds wherever it is evaluated."""
    sides: tuple[Side, ...]
    is_bounds_test: bool = False
    """If set, `left` says whether a subscript lies inside its array. Inputs for which it does not are not used."""
    is_running: bool = False
    """Set for the step of a running minimum or maximum."""
    sizes: Mapping[str, int] | None = None
    """For a test of loops and sizes that goes only one way at the tuned sizes: some at which it goes the other."""


def branches_of(flow: Dataflow, sizes: Mapping[str, int]) -> list[Branch]:
    """Guards come before what they guard. Tests of loops and sizes that go both ways at `sizes` are left out."""
    found: dict[object, Branch] = {}
    domains = Domains(flow.knl)
    for insn in flow.knl.instructions:
        for branch in _in_statement(flow, insn):
            names = names_in((branch.left, branch.right, *branch.guards))
            may_change = any(len(flow.writers.get(name, ())) > (name not in flow.inputs) for name in names)
            key = (branch.left, branch.right, branch.guards, branch.sides, insn.within_inames, may_change and insn.id)
            if key not in found and (kept := _unless_settled(branch, flow, domains, sizes)):
                found[key] = kept
    return list(found.values())


def unreached(branches: list[Branch], reached: Collection[tuple[int, int]]) -> list[tuple[int, Side]]:
    """The sides that are not among the `reached` pairs of a branch's number and an order."""
    sides = ((number, side) for number, branch in enumerate(branches) for side in branch.sides)
    return [(number, side) for number, side in sides if not any((number, order) in reached for order in side.orders)]


def _in_statement(flow: Dataflow, insn: Instruction) -> Iterator[Branch]:
    def branch(left: Expr, right: Expr, guards: tuple[Expr, ...], *sides: Side, **flags: bool) -> Branch:
        return Branch(insn=insn, left=left, right=right, guards=guards, sides=sides, **flags)  # type: ignore[arg-type]

    def truth(test: Expr, guards: tuple[Expr, ...]) -> Branch:
        return branch(test, 0, guards, _side(_TRUE["!="], test, "is true"), _side({EQUAL}, test, "is false"))

    def condition(test: Expr, guards: tuple[Expr, ...]) -> Iterator[Branch]:
        yield from value(test, guards)
        if not isinstance(test, p.Comparison | p.LogicalAnd | p.LogicalOr | p.LogicalNot):
            yield truth(test, guards)

    def value(expr: Expr, guards: tuple[Expr, ...]) -> Iterator[Branch]:
        if isinstance(expr, p.If):
            yield from condition(expr.condition, guards)
            yield from value(expr.then, (*guards, expr.condition))
            yield from value(expr.else_, (*guards, p.LogicalNot(expr.condition)))
        elif isinstance(expr, p.LogicalAnd | p.LogicalOr | p.LogicalNot):
            for test in operands_of(expr):
                yield from condition(test, guards)
                guards += (test if isinstance(expr, p.LogicalAnd) else p.LogicalNot(test),)
        else:
            for operand in operands_of(expr):
                yield from value(operand, guards)
            yield from own(expr, guards)

    def own(expr: Expr, guards: tuple[Expr, ...]) -> Iterator[Branch]:
        parts, function = operands_of(expr), flow.function(expr)
        is_real = all(flow.kind(part) not in "cV" for part in parts)
        if isinstance(expr, p.Comparison) and is_real:
            true = _TRUE[expr.operator]
            sides = [_side(true, expr, "is true"), _side({*range(4)} - true, expr, "is false")]
            orders = [{LESS, GREATER}, {EQUAL}] if expr.operator in ("==", "!=") else [{LESS}, {GREATER}, {EQUAL}]
            tries = [Side(frozenset(each)) for each in orders if expr.left != expr.right]
            yield branch(expr.left, expr.right, guards, *sides, *tries)
        elif isinstance(expr, p.Comparison):
            yield truth(expr, guards)
        elif function in ("min", "max", "fmin", "fmax", "fdim", "clamp", "argmin", "argmax") and is_real:
            is_running = function.startswith("arg") or (expr is value_of(insn) and accumulation(insn) is not None)
            parts = parts[::2] if function.startswith("arg") else parts  # Each value is followed by its index.
            pairs = itertools.product(parts[:1], parts[1:]) if function == "clamp" else itertools.combinations(parts, 2)
            for left, right in pairs:
                texts = [
                    f"{_text(a)} is less than {_text(b)} in `{function}`" for a, b in [(left, right), (right, left)]
                ]
                sides = [Side(frozenset([order]), text) for order, text in zip((LESS, GREATER), texts, strict=True)]
                yield branch(left, right, guards, *sides, Side(frozenset([EQUAL])), is_running=is_running)
        elif function in ("abs", "fabs", "copysign") and is_real and flow.kind(parts[-1]) not in "bu":
            sides = [_side({LESS}, parts[-1], f"is negative in `{function}`"), Side(frozenset([EQUAL]))]
            yield branch(parts[-1], 0, guards, *sides, _side({GREATER}, parts[-1], f"is positive in `{function}`"))
        elif isinstance(expr, p.Subscript) and flow.inputs_of(guards) and (inside := bounds_test(flow, expr)):
            yield branch(inside, 0, guards, is_bounds_test=True)

    tests = tests_in_order(insn.predicates)
    for at, test in enumerate(tests):
        # loopy forgets how `if`s nest, so one may have no false side under the others. Only their sum must be reached.
        for each in condition(test, tests[:at]):
            yield dataclasses.replace(each, sides=tuple(Side(side.orders) for side in each.sides)) if at else each
    if len(tests) > 1:
        yield truth(p.LogicalAnd(tests), ())
    yield from value(value_of(insn), tests)
    for assignee in insn.assignees:
        yield from own(assignee, tests)


def bounds_test(flow: Dataflow, element: p.Subscript) -> Expr | None:
    """None for a subscript of plain loop counters and numbers, and for an array of unknown shape."""
    shape, index = known_shape(flow.knl.get_var_descriptor(name_of(element))), element.index_tuple
    is_plain = all(isinstance(i, numbers.Integral) or getattr(i, "name", "") in flow.knl.all_inames() for i in index)
    if is_plain or not shape or len(shape) != len(index):
        return None
    return p.LogicalAnd(in_bounds(index, shape))


def _unless_settled(branch: Branch, flow: Dataflow, domains: Domains, sizes: Mapping[str, int]) -> Branch | None:
    """Where only loops and sizes decide it, isl tells without a run which way it goes."""
    if not names_in((branch.left, branch.right)) <= flow.counters:
        return branch if flow.sources_of((branch.left, branch.right)) & (flow.inputs | flow.counters) else None
    known = (Region.where(guard) for guard in branch.guards if names_in(guard) <= flow.counters)
    around = Region.all_of([domains.region(branch.insn.within_inames), domains.assumptions, *filter(None, known)])
    if flow.dtype(branch.left) == BOOL:
        if (true := Region.where(branch.left)) is None:
            return branch
        if branch.is_bounds_test:
            return None if around <= true else branch
        regions = {GREATER: around & true, EQUAL: around - true}
    else:
        tests = (Region.where(p.Comparison(branch.left, symbol, branch.right)) for symbol in ("<", "==", ">"))
        regions = {order: around & test for order, test in enumerate(tests) if test}
        if not regions:
            return branch
    for side in branch.sides:
        possible = [region for order, region in regions.items() if order in side.orders and not region.is_empty]
        if side.text and possible and all(region.at(sizes).is_empty for region in possible):
            elsewhere = {name: value for name, value in possible[0].sample().items() if name in sizes}
            return dataclasses.replace(branch, sides=(side,), sizes=elsewhere)
    return None


def _side(orders: Collection[int], subject: Expr, what: str) -> Side:
    return Side(frozenset(orders), f"{_text(subject)} {what}")


def _text(expr: Expr) -> str:
    text = str(_as_written(expr))
    return f"`{text if len(text) <= 80 else text[:77] + '...'}`"


def _as_written(expr: Expr) -> Expr:
    """Without the casts and the resolved functions that loopy and the generator have put in."""
    parts = list(map(_as_written, operands_of(expr)))
    if isinstance(expr, p.Call):
        return p.Call(p.Variable(str(getattr(expr.function, "name", expr.function))), tuple(parts))
    return parts[0] if isinstance(expr, TypeCast) else with_operands(expr, parts) if parts else expr
