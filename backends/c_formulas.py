"""Formulas as C expressions of type `long long`, with Python's rounding."""

import ast
import functools
from collections.abc import Callable

from loopwright.backends.program import Formula
from loopwright.backends.sizes import names

_INFIX = {
    ast.Add: "+",
    ast.Sub: "-",
    ast.Mult: "*",
    ast.And: "&&",
    ast.Or: "||",
    ast.Eq: "==",
    ast.NotEq: "!=",
    ast.Lt: "<",
    ast.LtE: "<=",
    ast.Gt: ">",
    ast.GtE: ">=",
}
_HELPERS = {ast.FloorDiv: "div", ast.Mod: "mod"}
_PREFIX = {ast.UAdd: "+", ast.USub: "-", ast.Not: "!"}


def in_c(formula: Formula, prefix: str, variable: Callable[[str], str]) -> str:
    """`variable` spells a size as a `long long`. The helpers are PREFIX_div, _mod, _min and _max."""
    names(formula)  # Refuses all but integer arithmetic.

    def condition(node: ast.expr) -> str:
        return spell(node) if _is_condition(node) else f"({spell(node)} != 0)"

    def spell(node: ast.expr) -> str:
        match node:
            case ast.Constant(value=int(value)):
                return f"{int(value)}LL"
            case ast.Name(id=name):
                return variable(name)
            case ast.BinOp(left=left, op=ast.FloorDiv() | ast.Mod() as op, right=right):
                return f"{prefix}_{_HELPERS[type(op)]}({spell(left)}, {spell(right)})"
            case ast.BinOp(left=left, op=op, right=right):
                return f"({spell(left)} {_INFIX[type(op)]} {spell(right)})"
            case ast.UnaryOp(op=op, operand=operand):
                return f"({_PREFIX[type(op)]}{condition(operand) if isinstance(op, ast.Not) else spell(operand)})"
            case ast.BoolOp(op=op, values=values) if _is_condition(node):
                return f"({f' {_INFIX[type(op)]} '.join(map(spell, values))})"
            case ast.BoolOp(op=op, values=[first, *others]):  # Python gives one of the operands.
                rest = others[0] if len(others) == 1 else ast.BoolOp(op, others)
                return spell(
                    ast.IfExp(first, rest, first) if isinstance(op, ast.And) else ast.IfExp(first, first, rest)
                )
            case ast.Compare(left=left, ops=ops, comparators=rights):
                links = zip([left, *rights], ops, rights, strict=False)
                return f"({' && '.join(f'{spell(a)} {_INFIX[type(op)]} {spell(b)}' for a, op, b in links)})"
            case ast.IfExp(test=test, body=body, orelse=other):
                return f"({condition(test)} ? {spell(body)} : {spell(other)})"
            case ast.Call(func=ast.Name(id=function), args=arguments):
                return functools.reduce(lambda a, b: f"{prefix}_{function}({a}, {b})", map(spell, arguments))
        raise AssertionError(ast.dump(node))

    return spell(ast.parse(formula.strip(), mode="eval").body)


def _is_condition(node: ast.expr) -> bool:
    if isinstance(node, ast.BoolOp):
        return all(map(_is_condition, node.values))
    return isinstance(node, ast.Compare) or (isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not))
