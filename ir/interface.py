"""A kernel's arguments and assumptions, as a Program describes them."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

import loopy as lp
import pymbolic.primitives as p
from loopy.preprocess import make_args_for_offsets_and_strides, make_arrays_for_sep_arrays
from loopy.symbolic import parse

from loopwright.backends.program import Array, Formula, Reach, Scalar, type_fields
from loopwright.common.errors import BuildError
from loopwright.ir.linear import Expr, Linear, names_in
from loopwright.ir.polyhedra import Region
from loopwright.ir.reach import reach_of
from loopwright.ir.storage import Storage, describe
from loopwright.ir.variables import declared_dtype, shape_of, variables_of


def size_names(knl: lp.LoopKernel) -> frozenset[str]:
    """The integer arguments on which loop bounds, shapes, strides, offsets and assumptions depend."""
    # Some of loopy's transformations list every scalar among a domain's parameters.
    names = {name for name in knl.all_params() if getattr(declared_dtype(knl.arg_dict.get(name)), "kind", "i") == "i"}
    if others := knl.all_params() - names:
        names.update(*(others & Region.of_domain(domain).names for domain in knl.domains))
    for name in Region.of_domain(knl.assumptions).names:
        if getattr(declared_dtype(knl.arg_dict.get(name)), "kind", "i") in "iu":
            names.add(name)
    for variable in variables_of(knl):
        strides = [getattr(tag, "stride", None) for tag in getattr(variable, "dim_tags", None) or ()]
        parts = (*(shape_of(knl, variable.name) or ()), *strides, declared_offset(knl.arg_dict.get(variable.name)))
        names.update(*(names_in(part) for part in parts if isinstance(part, p.ExpressionNode)))
    return frozenset(name for name in names if name in knl.arg_dict and not hasattr(knl.arg_dict[name], "shape"))


def declared_offset(arg: lp.KernelArgument | lp.TemporaryVariable | None) -> Expr:
    """0 for an automatic one, which is wherever the array that is passed starts."""
    offset = getattr(arg, "offset", None)
    return parse(offset) if isinstance(offset, str) else 0 if offset in (None, lp.auto) else offset


def without_offsets(knl: lp.LoopKernel) -> lp.LoopKernel:
    """Without the automatic ones: the runtime applies those of the arrays that it is given."""
    args = [arg.copy(offset=declared_offset(arg)) if getattr(arg, "offset", 0) != 0 else arg for arg in knl.args]
    return knl.copy(args=args)


def with_named_strides(knl: lp.LoopKernel) -> lp.LoopKernel:
    """With an argument for each automatic stride, as the Program has."""
    tags = (tag for arg in knl.args for tag in getattr(arg, "dim_tags", None) or ())
    is_automatic = any(getattr(tag, "stride", None) is lp.auto for tag in tags)
    return make_args_for_offsets_and_strides(without_offsets(knl)) if is_automatic else knl


def parts_of(knl: lp.LoopKernel) -> dict[str, dict[tuple[int, ...], str]]:
    """For each argument with `sep` axes, the name of the part at each position."""
    infos = make_arrays_for_sep_arrays(knl)._separation_info()
    return {whole: dict(sorted(info.subarray_names.items())) for whole, info in infos.items()}


def arguments(knl: lp.LoopKernel) -> tuple[Array | Scalar, ...]:
    """In the kernel's order. An argument with `sep` axes is there only as its parts."""
    wholes = {arg.name: info for arg in knl.args if (info := getattr(arg, "_separation_info", None))}
    found = {arg.name: argument(knl, arg.name) for arg in knl.args if arg.name not in wholes}
    for whole, info in wholes.items():
        for position, name in info.subarray_names.items():
            found[name] = replace(array(knl, name), part_of=whole, position=tuple(map(int, position)))
    return tuple(found.values())


def argument(knl: lp.LoopKernel, name: str) -> Array | Scalar:
    storage = describe(knl, name)
    if storage.space == "value":
        return Scalar(name=name, **type_fields(storage.dtype), is_size=name in size_names(knl))
    return array(knl, name)


def array(knl: lp.LoopKernel, name: str) -> Array:
    storage, variable = describe(knl, name), knl.get_var_descriptor(name)
    is_known = storage.shape is not None and None not in storage.shape
    is_output = name in knl.arg_dict and bool(variable.is_output or name in knl.get_written_variables())
    offset = None if (added := declared_offset(knl.arg_dict.get(name))) == 0 else formula(added)
    return Array(
        name=name,
        **type_fields(storage.dtype),
        shape=tuple(map(formula, storage.shape or ())) if is_known else None,
        strides=tuple(map(formula, storage.strides)) if is_known and storage.strides is not None else None,
        is_input=name in knl.arg_dict and bool(variable.is_input or not is_output),
        is_output=is_output,
        is_constant=storage.space == "constant",
        offset=offset,
        reach=_reach(knl, storage) if name in knl.arg_dict and (offset or not is_known) else None,
    )


def _reach(knl: lp.LoopKernel, storage: Storage) -> Reach:
    conditions, untold = reach_of(knl, storage)
    lengths = tuple(None if length is None else formula(length) for length in storage.shape or ())
    return Reach(
        lengths=None if storage.shape is None else lengths,
        strides=None if storage.strides is None else tuple(map(formula, storage.strides)),
        conditions=tuple(dict.fromkeys(map(formula, conditions))),
        untold=tuple(sorted(untold)),
    )


def global_temporaries(knl: lp.LoopKernel) -> tuple[Array, ...]:
    used = knl.get_written_variables() | knl.get_read_variables()
    names = sorted(used & knl.temporary_variables.keys())
    return tuple(array(knl, name) for name in names if describe(knl, name).space == "global")


def assumptions(knl: lp.LoopKernel) -> tuple[Formula, ...]:
    """Those on the sizes alone."""
    return _assumed(knl, size_names(knl))


def value_assumptions(knl: lp.LoopKernel) -> tuple[Formula, ...]:
    """Those in which other arguments take part. What is assumed of a temporary, no call can check."""
    on_sizes = assumptions(knl)
    values = {arg.name for arg in knl.args if getattr(arg, "shape", ()) == ()}
    return tuple(text for text in _assumed(knl, values) if text not in on_sizes)


def _assumed(knl: lp.LoopKernel, names: Collection[str]) -> tuple[Formula, ...]:
    region = Region.of_domain(knl.assumptions)
    return tuple(formula(condition.expr) for condition in region.without(region.names - {*names}).conditions())


def formula(expr: Expr) -> str:
    """An integer expression or condition as a Program's formula."""
    if isinstance(expr, p.Comparison):
        return f"{formula(expr.left)} {expr.operator} {formula(expr.right)}"
    if isinstance(expr, p.LogicalNot):
        return f"not ({formula(expr.child)})"
    if isinstance(expr, p.LogicalAnd | p.LogicalOr):
        joint, empty = (" and ", "0 == 0") if isinstance(expr, p.LogicalAnd) else (" or ", "0 == 1")
        return joint.join(f"({formula(child)})" for child in expr.children) or empty

    def term_text(term: Expr) -> str:
        if isinstance(term, p.Variable):
            return term.name
        if isinstance(term, p.Min | p.Max):
            return f"{'min' if isinstance(term, p.Min) else 'max'}({', '.join(map(formula, term.children))})"
        if isinstance(term, p.Product):
            return " * ".join(f"({formula(child)})" for child in term.children)
        if isinstance(term, p.FloorDiv | p.Remainder):
            symbol = "//" if isinstance(term, p.FloorDiv) else "%"
            return f"(({formula(term.numerator)}) {symbol} ({formula(term.denominator)}))"
        if isinstance(term, p.If):
            return f"({formula(term.then)} if {formula(term.condition)} else {formula(term.else_)})"
        raise BuildError(f"{term} cannot be part of a shape or a launch size")

    return Linear.of(expr).text(term_text)
