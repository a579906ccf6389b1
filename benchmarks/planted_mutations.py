"""Every small change of some kinds that can be made to a loopy kernel."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import islpy as isl
import loopy as lp
import numpy as np
import pymbolic.primitives as p
from loopy.symbolic import Reduction, TypeCast, UncachedIdentityMapper

from loopwright.ir.statements import subexpressions
from loopwright.search.checks.dataflow import operands_of, with_operands

NARROWER = {"float64": "float32", "float32": "float16", "int64": "int32", "int32": "int16", "int16": "int8"}
NARROWER |= {"uint32": "uint16"}
STRICTNESS = {"<": "<=", "<=": "<", ">": ">=", ">=": ">", "==": ">=", "!=": ">"}
OPPOSITES = {"fmin": "fmax", "fmax": "fmin", "min": "max", "max": "min"}


class Mutation(NamedTuple):
    kind: str
    text: str
    make: Callable[[], lp.LoopKernel]


def mutations(knl: lp.LoopKernel) -> Iterator[Mutation]:
    """Of a kernel with known types and no substitution rules."""
    yield from _of_domains(knl)
    for name, temporary in knl.temporary_variables.items():
        if narrow := NARROWER.get(temporary.dtype.numpy_dtype.name):
            temporaries = {**knl.temporary_variables, name: temporary.copy(dtype=np.dtype(narrow))}
            change = functools.partial(knl.copy, temporary_variables=temporaries)
            yield Mutation("type narrowed", f"{name} as {narrow}", change)
    for insn in knl.instructions:
        if not isinstance(insn, lp.Assignment):
            continue
        for test in sorted(insn.predicates, key=str):
            for kind, tests in (("guard removed", ()), ("branch swapped", (p.LogicalNot(test),))):
                new = insn.copy(predicates=(insn.predicates - {test}) | {*tests})
                yield Mutation(kind, f"if {test}, around {insn.assignee}", functools.partial(_with, knl, new))
        for node in dict.fromkeys(_values((insn.expression, *sorted(insn.predicates, key=str)))):
            for kind, other in _of_node(knl, node):
                yield Mutation(kind, f"{node} -> {other}", functools.partial(_replaced, knl, insn, node, other))


def _of_domains(knl: lp.LoopKernel) -> Iterator[Mutation]:
    def changed(at: int, constraints: list[isl.Constraint]) -> lp.LoopKernel:
        domain = functools.reduce(
            isl.BasicSet.add_constraint, constraints, isl.BasicSet.universe(knl.domains[at].space)
        )
        return knl.copy(domains=[*knl.domains[:at], domain, *knl.domains[at + 1 :]])

    for at, domain in enumerate(knl.domains):
        constraints = domain.get_constraints() if not domain.dim(isl.dim_type.div) else []
        for number, bound in enumerate(constraints):
            rest = constraints[:number] + constraints[number + 1 :]
            text = str(bound).partition(":")[2].strip(" }")
            loops = knl.all_inames() & bound.get_coefficients_by_name().keys()
            for shift in (-1, 1) if loops else ():
                moved = bound.set_constant_val(bound.get_constant_val() + shift)
                yield Mutation("bound off by one", f"{text}, {shift:+}", functools.partial(changed, at, [*rest, moved]))
            if len(loops) > 1:  # Such as the test for the tail of a split loop.
                yield Mutation("guard removed", text, functools.partial(changed, at, rest))


def _of_node(knl: lp.LoopKernel, node: Any) -> Iterator[tuple[str, Any]]:
    parts = operands_of(node) if not isinstance(node, Reduction) else []

    def with_part(at: int, *new: Any) -> Any:
        rest = [*parts[:at], *new, *parts[at + 1 :]]
        return rest[0] if len(rest) < len(parts) == 2 else with_operands(node, rest)

    if isinstance(node, p.If):
        yield "branch swapped", p.If(node.condition, node.else_, node.then)
        yield from (("guard removed", side) for side in (node.then, node.else_))
    elif isinstance(node, p.Comparison):
        yield "comparison changed", p.Comparison(node.left, STRICTNESS[node.operator], node.right)
    elif isinstance(node, p.LogicalAnd | p.LogicalOr):
        yield "comparison changed", (p.LogicalOr if isinstance(node, p.LogicalAnd) else p.LogicalAnd)(node.children)
        yield from (("guard removed", with_part(at)) for at in range(len(parts)))
    elif isinstance(node, p.Sum | p.Product):
        for at, part in enumerate(parts):
            yield "term dropped" if isinstance(node, p.Sum) else "factor dropped", with_part(at)
            if isinstance(node, p.Sum):
                yield "sign flipped", with_part(at, p.Product((-1, part)))
    elif isinstance(node, p.Call):
        name = node.function.name
        if name in OPPOSITES:
            yield "min and max swapped", p.Call(p.Variable(OPPOSITES[name]), node.parameters)
        if name != "isnan":
            yield from (("function dropped", part) for part in parts if not isinstance(part, int | float | np.number))
    elif isinstance(node, Reduction) and str(node.operation) in OPPOSITES:
        swapped = Reduction(OPPOSITES[str(node.operation)], node.inames, node.expr, node.allow_simultaneous)
        yield "min and max swapped", swapped
    elif isinstance(node, p.Subscript):
        index = node.index_tuple
        for at, shift in ((at, shift) for at in range(len(index)) for shift in (-1, 1)):
            yield "index off by one", p.Subscript(node.aggregate, (*index[:at], index[at] + shift, *index[at + 1 :]))
        own = knl.get_var_descriptor(node.aggregate.name)
        for other in knl.args:
            if (
                other.name != own.name
                and other.is_input
                and (getattr(other, "shape", 0), other.dtype) == (own.shape, own.dtype)
            ):
                yield "wrong array", p.Subscript(p.Variable(other.name), node.index)
        if narrow := NARROWER.get(own.dtype.numpy_dtype.name):
            yield "type narrowed", TypeCast(own.dtype.numpy_dtype.type, TypeCast(np.dtype(narrow).type, node))
    for at, part in enumerate(parts):
        if isinstance(part, int | float | np.integer | np.floating) and part != -1:
            is_whole = isinstance(part, int | np.integer)
            yield "constant changed", with_part(at, part + 1 if is_whole else type(part)(part * 1.02 if part else 0.02))


def _values(roots: tuple[Any, ...]) -> Iterator[Any]:
    """The nodes, other than those within subscripts."""
    nodes = list(subexpressions(roots))
    inside = {id(part) for node in nodes if isinstance(node, p.Subscript) for part in subexpressions(node.index)}
    return (node for node in nodes if isinstance(node, p.ExpressionNode) and id(node) not in inside)


def _with(knl: lp.LoopKernel, new: lp.Assignment) -> lp.LoopKernel:
    return knl.copy(instructions=[new if insn.id == new.id else insn for insn in knl.instructions])


def _replaced(knl: lp.LoopKernel, insn: lp.Assignment, node: Any, other: Any) -> lp.LoopKernel:
    class Replacer(UncachedIdentityMapper):
        def rec(self, expr: Any) -> Any:
            return other if expr == node else super().rec(expr)

    replace = Replacer().rec
    return _with(
        knl, insn.copy(expression=replace(insn.expression), predicates=frozenset(map(replace, insn.predicates)))
    )
