"""Structs, and OpenCL's vector types such as ``float4``, which NumPy knows as structs.

A member is read and written through a view of its whole array as numbers, so it vectorises like any strided access.
A whole struct is a value that is only ever copied, lane by lane. Arithmetic on a vector type is done member by member.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import pymbolic.primitives as p
from loopy.symbolic import LinearSubscript

from loopwright.codegen import tree as t
from loopwright.codegen.lower.complex_numbers import Number
from loopwright.codegen.lower.values import Value
from loopwright.common.errors import BuildError
from loopwright.ir.functions import library_name
from loopwright.ir.linear import Expr, arithmetic, rewritten
from loopwright.ir.storage import Storage, View
from loopwright.ir.value_types import VECTOR_TYPES, Types, is_vector_type, offset_in

if TYPE_CHECKING:
    from loopwright.codegen.lower.expressions import Translator


def view_name(variable: str, dtype: np.dtype) -> str:
    return f"{variable} as {dtype}"


def with_member_views(variables: Mapping[str, Storage]) -> dict[str, Storage]:
    """With a view of each variable of structs for each type among their members."""
    views = {}
    for name, storage in variables.items():
        for dtype in _member_types(name, storage.dtype):
            space = "private" if storage.space == "value" else storage.space
            seen = replace(storage, dtype=dtype, space=space, shape=None, is_uncached=False)
            views[view_name(name, dtype)] = View(**vars(seen), whole=storage)
    return {**variables, **views}


def _member_types(variable: str, dtype: np.dtype) -> Iterator[np.dtype]:
    for name in dtype.names or ():
        member = dtype[name].base
        if offset_in(dtype, name) % member.alignment or dtype.itemsize % member.alignment:
            raise BuildError(f"the member {name} of {variable} is not aligned as in C. Make its dtype with align=True.")
        if member.kind not in "biufc" and not member.names:
            raise BuildError(f"the member {name} of {variable} is no number, but {member}")
        yield from (member, *_member_types(variable, member))


def is_stored(expr: Expr) -> bool:
    """Whether it is a variable, an element or a member of one."""
    return (
        is_stored(expr.aggregate)
        if isinstance(expr, p.Lookup)
        else isinstance(expr, p.Variable | p.Subscript | LinearSubscript)
    )


def _is_made_whole(types: Types, expr: Expr) -> bool:
    if isinstance(expr, p.Call):
        return library_name(expr.function, types.callables) is None
    return is_stored(expr) or not is_vector_type(types(expr))


def member(code: Translator, expr: p.Lookup) -> Number:
    """A member of a struct that lies in no variable."""
    types = code.symbols.types
    struct, dtype = types(expr.aggregate), types(expr)
    if not _is_made_whole(types, expr.aggregate):
        return code(_component(types, expr.aggregate, offset_in(struct, expr.name) // dtype.itemsize))
    if dtype.kind == "c" or dtype == np.float16:
        raise BuildError(f"store {expr.aggregate} in a variable before you take its {dtype} member {expr.name}")

    def taken() -> Value:
        whole = code.reals.bind(whole_struct(code, expr.aggregate, struct))
        node = code.make(t.Member, whole.node, t.member_name(struct, expr.name))
        return Value(node, np.dtype("i1") if dtype.kind == "b" else dtype)

    return code.by_lane(expr, taken)


def whole_struct(code: Translator, expr: Expr, dtype: np.dtype) -> Value:
    """In scalar code. A number stands for a vector of equal members."""
    types, make = code.symbols.types, code.make
    if types(expr).names and _is_made_whole(types, expr):
        value = code(expr)
        if not isinstance(value, Value) or value.dtype != dtype:
            raise BuildError(f"{expr} is not of the struct type {dtype}")
        return value
    if not is_vector_type(dtype):
        raise BuildError(f"the number {expr} cannot stand for the struct {dtype}")
    scalar, count = VECTOR_TYPES[dtype]
    with code.computing(scalar):
        values = [code.reals.cast(code.real(_component(types, expr, at)), scalar) for at in range(count)]
    result = Value(code.reals.fresh(), dtype)
    code.reals.body.append(make(t.Let, code.reals.type_of(result), result.node, None, is_constant=False))
    code.reals.body += [make(t.Assign, make(t.Member, result.node, f"s{at:x}"), v.node) for at, v in enumerate(values)]
    return result


def dot(code: Translator, call: p.Call) -> Number:
    types = code.symbols.types
    _, count = VECTOR_TYPES[types(call.parameters[0])]
    product = p.Product(arithmetic(*call.parameters))
    return code(p.Sum(arithmetic(*(_component(types, product, at) for at in range(count)))))


def _component(types: Types, expr: Expr, number: int) -> Expr:
    """One member of arithmetic on vector types."""

    def change(part: Expr) -> Expr | None:
        if isinstance(part, tuple):
            return None
        if not types(part).names:
            return part
        if _is_made_whole(types, part):
            return p.Lookup(part, f"s{number}")
        if not isinstance(part, p.Call):
            return None
        if (library_name(part.function, types.callables) or "").startswith("make_"):
            return part.parameters[number]
        return p.Call(part.function, tuple(rewritten(parameter, change) for parameter in part.parameters))

    return rewritten(expr, change)
