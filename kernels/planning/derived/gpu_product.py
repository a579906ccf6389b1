"""Sums of products on a GPU's tensor cores."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pymbolic.primitives as p
from loopy.symbolic import Reduction

from loopwright.common.dtypes import is_half
from loopwright.ir.linear import Expr, names_in
from loopwright.ir.mma.fragments import QUAD, QUADS, has_instruction
from loopwright.ir.statements import operands, subexpressions, value_of
from loopwright.ir.tags import allows_tf32
from loopwright.ir.value_types import FLOAT32, FLOAT64, Types, is_whole
from loopwright.kernels.planning.blocks import blocks_of
from loopwright.kernels.planning.derived import estimate
from loopwright.kernels.planning.derived.attempt import Attempt
from loopwright.kernels.planning.derived.gpu import GridScheme
from loopwright.kernels.planning.derived.operands import Components
from loopwright.kernels.planning.derived.scheme import Scheme
from loopwright.kernels.planning.derived.structure import Nest
from loopwright.kernels.planning.derived.work import Use, loops_moving
from loopwright.kernels.planning.tensor_cores import WarpTiling, on_warps
from loopwright.transforms.moved_values import settled
from loopwright.transforms.recipe import Params
from loopwright.transforms.schedule import Schedule

_LEAST_FILLED = 0.1
_WELL_FILLED = 0.4
"""Of an instruction's multiply-adds, the shares that have to count for a plan to be tried, and to be tried first."""

_THIN = 64
"""A matrix with no more rows and columns is worth keeping whole, while the other operand streams past."""


class _Roles(NamedTuple):
    rows: str
    columns: str
    sum: str
    reads: tuple[Use, ...]
    """Those that the sum moves."""
    inner: frozenset[str]
    """The loops of short sums within its term."""
    dtype: np.dtype
    filled: float


def with_tensor_cores(s: Schedule, nest: Nest, plain: list[Scheme]) -> list[Scheme]:
    """The schemes `plain`, and one on tensor cores if the nest is a product that they take."""
    if not plain or s.device.target != "cuda" or nest.tagged or len(nest.band) < 2 or not nest.summed:
        return plain
    typed, types = settled(s)
    writes = [use for body in nest.bodies for use in body.uses if use.is_write]

    def merit(roles: _Roles) -> tuple[float, bool]:
        return round(roles.filled, 1), any(use.strides.get(roles.columns) == 1 for use in writes)

    for roles in sorted(_roles(typed, types, nest) if types else (), key=merit, reverse=True)[:2]:
        cost = min(scheme.cost for scheme in plain) * (0.99 if roles.filled >= _WELL_FILLED else 1.01)
        scheme = Warps(s, nest, roles, cost)
        if scheme.blocks(Attempt(s), scheme.wishes[0]):
            return [scheme, *plain]
    return plain


def _sums_in(expr: Expr) -> list[Reduction]:
    return [part for part in subexpressions(expr) if isinstance(part, Reduction)]


def _roles(s: Schedule, types: Types, nest: Nest) -> Iterator[_Roles]:
    """The ways to take the loops of the nest's heaviest sum for those of a matrix product."""

    def work(each: Reduction) -> int:
        return nest.count(loops_moving(s, each.expr).union(each.inames) & nest.extents.keys())

    sums = _sums_in(tuple(value_of(s._flat.id_to_insn[id_]) for id_ in nest.statements))
    sums = [each for each in sums if set(each.inames) <= nest.free - nest.computed and nest.count(each.inames) >= 4]
    if (heaviest := max(sums, key=work, default=None)) is None:
        return
    k, names = max(heaviest.inames, key=nest.extents.__getitem__), names_in(heaviest)
    factors = [loops_moving(s, f) for term in operands(heaviest.expr, p.Sum) for f in operands(term, p.Product)]
    reads = tuple(use for body in nest.bodies for use in body.uses if k in use.strides and use.array in names)
    inner = frozenset(iname for each in _sums_in(heaviest.expr) for iname in each.inames)
    dtypes = [dtype for use in reads if not is_whole(dtype := types(p.Variable(use.array)))]
    dtype = min(dtypes, key=lambda each: each.itemsize) if dtypes and types(heaviest) != FLOAT64 else types(heaviest)
    if not has_instruction(s.device, dtype) or (dtype == FLOAT32 and not allows_tf32(s._knl)):
        return
    for i, j in itertools.permutations(nest.band, 2):
        both = [use for use in reads if {i, j} <= use.strides.keys()]
        is_window = bool(both) and all(use.strides[j] in (use.strides[k], 2 * use.strides[k]) for use in both)
        right = {k} if is_window else {j, k}
        has_sides = any({i, k} <= loops for loops in factors) and any(right <= f and i not in f for f in factors)
        if has_sides and (is_window or not any({i, j} <= loops for loops in factors)):
            lengths = {2 * QUADS: nest.extents[i], QUADS: nest.extents[j], QUAD: nest.extents[k]}
            filled = math.prod(length / (blocks_of(length, unit) * unit) for unit, length in lengths.items())
            filled *= nest.extents[k] / (nest.extents[k] + QUADS) if is_window else 1
            is_scattered = any(1 not in map(use.strides.get, (i, j, k)) for use in reads)
            filled /= 4 if is_scattered else 1
            yield from [_Roles(i, j, k, reads, inner, dtype, filled)] * (filled >= _LEAST_FILLED)


class Warps(GridScheme):
    """Blocks as `WarpTiling` has them.

    They `stage` all operands, none, or the `shorter` one of a thin product. With none, a group can take a `stack` of
    products, one for each warp.
    """

    limited = (*WarpTiling.limited, "stage", "stack")

    def __init__(self, s: Schedule, nest: Nest, roles: _Roles, cost: float) -> None:
        super().__init__(nest, s.device, cost)
        self.roles, self.label = roles, f"tensor_{roles.sum}"
        self.components = Components(s, nest, roles.columns)
        if roles.rows in self.components.loops or not self.components.sums:
            self.components = Components(s, nest, None)
        band = reversed(estimate.by_traffic(nest, nest.band, s.device))
        self.others = [iname for iname in band if iname not in (roles.rows, roles.columns, *self.components.loops)]
        (m, n, k), copies = (nest.extents[iname] for iname in roles[:3]), self.components.copies
        layers = [nest.count(roles.inner & use.strides.keys()) for use in roles.reads if len(use.strides) > 1] or [1]
        self.tiling = WarpTiling(
            m=m,
            n=n,
            k=k,
            dtype=roles.dtype,
            device=s.device,
            batch=nest.count(self.others),
            copies=copies,
            blocks=max(*layers, copies) * blocks_of(len(layers), 2),
        )
        wishes = [wish | {"stage": "all", "stack": 1} for wish in self.tiling.wishes()]
        direct = wishes[0] | {"stage": "none", "buffers": 1}
        warp = direct | {"down": 1, "across": 1, "rows": blocks_of(m, 16) * 16, "columns": blocks_of(n, 8) * 8}
        warp |= {"depth": blocks_of(k, 8) * 8, "terms": min(self.tiling.terms, key=lambda terms: -k % terms)}
        if self.others and max(m, n, k // 2) <= _THIN // 2:
            special = [warp | {"stack": 4}]
        elif max(min(m, n), k) <= _THIN and max(m, n) >= 4 * _THIN:
            special = [
                warp | {"stage": "shorter"} | ({"down": 4, "rows": 16} if m > n else {"across": 4, "columns": 16})
            ]
        else:
            special = []
        # Only staged halves are loaded by whole matrices.
        wishes[is_half(roles.dtype) : is_half(roles.dtype)] = (wish for wish in special if self.allows(**wish))
        self.offer(wishes[0], [*wishes[1:], direct], **self.tiling.axes(), stack=[1, 2, 4, 8] * bool(self.others))

    def allows(self, **params: Any) -> bool:
        shape, stage = {name: params[name] for name in WarpTiling.limited}, params["stage"]
        can_stack = params["stack"] == 1 or (stage == "none" and shape["across"] == shape["down"] == 1)
        return can_stack and (stage == "all" or shape["buffers"] == 1) and self.tiling.allows(**shape)

    def blocks(self, attempt: Attempt, params: Params) -> tuple[str | None, ...]:
        """Put one block on tensor cores, and give the loops that `on_warps` does. None of them if it is refused."""
        found: list[str | None] = []
        shape = {name: params[name] for name in WarpTiling.limited if name != "buffers"}

        def change(s: Schedule) -> Schedule:
            s, loops = on_warps(s, self.roles[:3], tf32=self.roles.dtype == FLOAT32, **shape)
            found.extend(loops)
            return s

        self.components.build(attempt)
        attempt.tried(f"put the sum over {self.roles.sum} on tensor cores", change)
        return tuple(found)

    def build(self, attempt: Attempt, params: Params) -> None:
        if not (loops := self.blocks(attempt, params)):
            return
        (down, across, slab, step), k, part = loops, self.roles.sum, None
        batch, others = next(iter(self.others), None), self.others[1:]
        batch, _ = attempt.cut(batch, params["stack"], (f"{batch}_group", f"{batch}_warp"), "l.2")
        if params["split_k"] > 1:
            turns = max(blocks_of(attempt.extent(slab), params["split_k"]), 2)
            part, slab = attempt.cut(slab, turns, (f"{k}_part", f"{k}_turn"))
        self.on_groups(attempt, [across, down, batch, *others], part)
        longer = max(self.roles[:2], key=self.nest.extents.__getitem__)
        reads = [use for use in self.roles.reads if params["stage"] == "all" or longer not in use.strides]
        for array in sorted({use.array for use in reads if params["stage"] != "none"}):
            attempt.tried(f"stage {array}", Schedule.prefetch, array, step or k)
        if params["buffers"] > 1 and slab:
            attempt.tried("load ahead", Schedule.pipeline, slab, params["buffers"])
