"""What the body of each loop does: its arithmetic, and how its accesses move through memory."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass

import loopy as lp
import numpy as np
import pymbolic.primitives as p
from loopy.symbolic import Reduction
from pymbolic import evaluate

from loopwright.ir.linear import Expr, Linear, names_in
from loopwright.ir.statements import Access, Instruction, accesses, children, value_of
from loopwright.ir.variables import Variable, declared_dtype, shape_of
from loopwright.transforms.schedule import Schedule

FAR = 1 << 20
"""Stands in for a stride that is no constant, as in an indirect access."""

_OPERATIONS = {p.Sum: 0.5, p.Product: 0.25, p.If: 1.0, p.Comparison: 0.5, p.Quotient: 4.0, p.Power: 1.0, p.Call: 4.0}
"""Rough cycles for each further operand."""


@dataclass(frozen=True, eq=False)
class Use:
    """An access to an array in memory."""

    array: str
    strides: Mapping[str, int]
    """In elements, along each loop that moves it."""
    itemsize: int
    is_write: bool


@dataclass(frozen=True, eq=False)
class Body:
    """All that runs inside exactly the loops `loops`."""

    loops: frozenset[str]
    uses: tuple[Use, ...]
    cycles: float


def bodies_of(s: Schedule, insns: Iterable[Instruction]) -> list[Body]:
    cycles: dict[frozenset[str], float] = defaultdict(float)
    uses: dict[frozenset[str], dict[Hashable, Use]] = defaultdict(dict)

    def count(expr: Expr, loops: frozenset[str]) -> None:
        parts = [] if isinstance(expr, p.Subscript) else list(children(expr))
        if isinstance(expr, Reduction):
            loops = loops.union(expr.inames)
            cycles[loops] += 0.25
        cycles[loops] += _OPERATIONS.get(type(expr), 0) * max(len(getattr(expr, "children", ())) - 1, 1)
        for part in parts:
            count(part, loops)

    for insn in insns:
        count(value_of(insn), insn.within_inames)
        for access in accesses(insn):
            if use := _use(s, access):
                uses[access.inames][access.name, access.index, access.is_write] = use
    return [Body(loops, tuple(uses[loops].values()), cycles[loops]) for loops in sorted({*cycles, *uses}, key=sorted)]


def loops_moving(s: Schedule, expr: Expr) -> frozenset[str]:
    """The loops along which a value may change, through the scalars that it reads as well."""
    knl, names = s._flat, names_in(expr)
    scalars = (name for name in names & knl.temporary_variables.keys() if knl.temporary_variables[name].shape == ())
    around = (knl.id_to_insn[id_].within_inames for name in scalars for id_ in knl.writer_map().get(name, ()))
    return names.union(*around) & s._domains.inames


def itemsize_of(variable: Variable) -> int:
    return (declared_dtype(variable) or np.dtype(np.float32)).itemsize


def value_at(s: Schedule, expr: Expr | None, default: int) -> int:
    """An expression in the sizes, at the planned ones."""
    if expr is None or expr is lp.auto or not names_in(expr) <= s.sizes.keys():
        return default
    return int(evaluate(expr, s.sizes))


def elements_of(s: Schedule, name: str) -> int:
    shape = shape_of(s._flat, name)
    return math.prod(value_at(s, length, FAR) for length in shape) if shape is not None else FAR


def _use(s: Schedule, access: Access) -> Use | None:
    knl = s._flat
    variable = knl.arg_dict.get(access.name) or knl.temporary_variables.get(access.name)
    if not access.index or variable is None:
        return None
    is_memory = variable.address_space == lp.AddressSpace.GLOBAL or access.name in knl.arg_dict
    if not is_memory and elements_of(s, access.name) <= 64:
        return None
    steps = [value_at(s, getattr(tag, "stride", 1), FAR) for tag in variable.dim_tags or ()]
    strides: dict[str, int] = defaultdict(int)
    for index, step in zip(access.index, steps if len(steps) == len(access.index) else [1], strict=False):
        for term, weight in Linear.of(index).terms:
            factors = term.children if isinstance(term, p.Product) else (term,)
            moving = [factor for factor in factors if loops_moving(s, factor)]
            is_plain = len(moving) == 1 and Linear.of(moving[0]).is_affine and names_in(moving[0]) <= access.inames
            scale = math.prod(value_at(s, factor, FAR) for factor in factors if factor not in moving)
            for iname in loops_moving(s, term) & access.inames:
                strides[iname] += step * weight * scale * Linear.of(moving[0]).weight(iname) if is_plain else FAR
    moved = {iname: abs(stride) for iname, stride in sorted(strides.items()) if stride}
    return Use(access.name, moved, itemsize_of(variable), access.is_write)
