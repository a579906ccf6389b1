"""What the body of each loop does: its arithmetic, and how its accesses move through memory."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import loopy as lp
import numpy as np
import pymbolic.primitives as p
from loopy.symbolic import Reduction
from pymbolic import evaluate

from loopwright.ir.linear import Expr, Linear, names_in
from loopwright.ir.statements import Access, accesses, children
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


def bodies_of(s: Schedule, insns: Iterable[Any]) -> list[Body]:
    cycles: dict[frozenset[str], float] = defaultdict(float)
    uses: dict[frozenset[str], dict[Any, Use]] = defaultdict(dict)

    def count(expr: Expr, loops: frozenset[str]) -> None:
        parts = [] if isinstance(expr, p.Subscript) else list(children(expr))
        if isinstance(expr, Reduction):
            loops = loops.union(expr.inames)
            cycles[loops] += 0.25
        cycles[loops] += _OPERATIONS.get(type(expr), 0) * max(len(getattr(expr, "children", ())) - 1, 1)
        for part in parts:
            count(part, loops)

    for insn in insns:
        count(getattr(insn, "expression", 0), insn.within_inames)
        for access in accesses(insn):
            if use := _use(s, access):
                uses[access.inames][access.name, access.index, access.is_write] = use
    return [Body(loops, tuple(uses[loops].values()), cycles[loops]) for loops in sorted({*cycles, *uses}, key=sorted)]


def loops_moving(s: Schedule, expr: Expr) -> frozenset[str]:
    """The loops along which a value may change, through the scalars that it reads as well."""
    knl, found, pending = s._flat, set[str](), set(names_in(expr))
    writers = knl.writer_map()
    while pending:
        found.add(name := pending.pop())
        if name in knl.temporary_variables and knl.temporary_variables[name].shape == ():
            found.update(*(knl.id_to_insn[id_].within_inames for id_ in writers.get(name, ())))
    return frozenset(found) & s._domains.inames


def itemsize_of(variable: Any) -> int:
    return int(np.dtype(getattr(variable.dtype, "numpy_dtype", np.float32)).itemsize)


def value_at(s: Schedule, expr: Expr, default: int) -> int:
    """An expression in the sizes, at the planned ones."""
    is_known = expr is not None and expr is not lp.auto and names_in(expr) <= s.sizes.keys()
    return int(evaluate(expr, s.sizes)) if is_known else default


def elements_of(s: Schedule, name: str) -> int:
    shape = s._flat.get_var_descriptor(name).shape
    return math.prod(value_at(s, length, FAR) for length in shape) if isinstance(shape, tuple) else FAR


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
