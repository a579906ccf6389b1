"""Inputs chosen from the kernel: its own thresholds, both signs, wide ranges, special values and integers' limits."""

import dataclasses
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import numpy as np
import pymbolic.primitives as p

from loopwright.backends.numpy_arrays import leaves
from loopwright.common.dtypes import finfo, number_kind
from loopwright.ir.domains import Domains
from loopwright.ir.statements import accumulation, subexpressions
from loopwright.search.checks.branches import Branch
from loopwright.search.checks.dataflow import Dataflow
from loopwright.search.workers.cases import Case
from loopwright.search.workers.spilling import by_parts, joined, parts

THRESHOLDS, WHOLE, POSITIVE, NEGATIVE, SMALL, LARGE = (
    "inputs near the kernel's thresholds",
    "inputs with ties and zeros",
    "positive inputs",
    "negative inputs",
    "small inputs",
    "large inputs",
)
WIDE, EXTREME, INFINITE, NAN, ZERO_SCALARS, MIXED = (
    "inputs of widely different sizes",
    "inputs near the limits of their types",
    "inputs with infinities",
    "inputs with NaNs",
    "inputs whose scalars are zero",
    "inputs of mixed kinds",
)
HIGHEST, LOWEST = "huge positive inputs", "huge negative inputs"
FRIENDLY = "ordinary inputs"
_FINITE = (THRESHOLDS, WHOLE, POSITIVE, NEGATIVE, SMALL, LARGE, WIDE)
_BLOCK = 65_521
"""Longer arrays repeat after so many elements."""


class EdgeInputs:
    """Variations of one friendly case. Only the inputs in `free` change."""

    def __init__(self, flow: Dataflow, branches: list[Branch], case: Case, terms: int, roundoff: float) -> None:
        self.case, self._flow, self._terms = case, flow, terms
        self.free = set(flow.free & case.values.keys())
        self._constants = sorted({c for branch in branches for c in _constants(flow, branch)})
        self._has_branches = any(not branch.is_bounds_test for branch in branches)
        # No product of inputs may overflow or underflow, since that would depend on the order of its factors.
        bits = 12 if roundoff > 1e-4 else 104 if roundoff > 1e-8 else 900
        self._reach = max(1.0, (bits - math.log2(terms)) / flow.degree)
        self._always_finite = _padded_factors(flow, self._has_branches)
        self._has_extremum = any(branch.is_running for branch in branches)
        self._rarely = min(0.1, 0.5 / terms)

    def kinds(self, is_plain: bool, is_small: bool) -> list[str]:
        """Those worth drawing, the most useful first. A plain kernel only adds and multiplies, and needs few."""
        if self._flow.is_opaque:  # A loop in C text may never end on an infinity.
            return [THRESHOLDS, WHOLE, POSITIVE, NEGATIVE]
        kinds = [WHOLE, WIDE] if is_plain else [*_FINITE[not self._has_branches :]]
        arrays = {name for name in self.free if np.size(self.case.values[name]) > 1}
        members = [(name, number_kind(leaf.dtype)) for name in arrays for _, leaf in leaves(self.case.values[name])]
        reals = {name for name, kind in members if kind == "f"}
        # These outdo any wrong value that a maximum may start from, and fill an integer that holds a sum.
        kinds += [HIGHEST, LOWEST] * (self._has_extremum or any(kind in "iu" for _, kind in members))
        is_complex = any(dtype is not None and dtype.kind == "c" for dtype in self._flow.dtypes.values())
        has_specials = reals - self._always_finite and not is_complex
        unusual = [EXTREME, *[NAN, INFINITE] * bool(has_specials), *[ZERO_SCALARS] * (arrays != self.free)]
        return [*kinds, *unusual] if is_small else [MIXED, *unusual, *kinds]

    def draw(self, kind: str, seed: int = 0) -> Case:
        rng = np.random.default_rng([seed, *kind.encode()])
        marks = list(self._constants)

        def fill(name: str, old: np.ndarray) -> np.ndarray:
            new = self._scalar(kind, old, seed, rng) if old.size == 1 else self._array(kind, name, old, marks, rng)
            if old.size == 1:
                marks.append(float(new[0]))
            return new

        return self._changed(fill, kind, () if kind == FRIENDLY else None)

    def throughout(self, point: Mapping[str, float]) -> Case:
        """With one value in every element of each input that `point` names."""
        label = ", ".join(f"{name}={value:.9g}" for name, value in sorted(point.items()))
        return self._changed(lambda name, old: _as(old.dtype, [point[name]]), f"{label} throughout", point)

    def without_specials(self, case: Case) -> Case:
        """`case` with the friendly values where it has NaNs and infinities."""

        def mended(special: np.ndarray, friendly: np.ndarray) -> np.ndarray:
            for (_, leaf), (_, other) in zip(leaves(flat := special.copy()), leaves(friendly), strict=True):
                np.copyto(leaf, other, where=~np.isfinite(leaf))
            return flat

        arrays = self.free & case.layouts.keys()
        values = {name: by_parts(mended, case.values[name], self.case.values[name]) for name in arrays}
        return dataclasses.replace(case, values=case.values | values)

    def _changed(
        self, fill: Callable[[str, np.ndarray], np.ndarray], label: str, names: Collection[str] | None = None
    ) -> Case:
        values = dict(self.case.values)
        for name in sorted(
            self.free.intersection(self.free if names is None else names),
            key=lambda name: (np.size(values[name]), name),
        ):
            whole = np.atleast_1d(values[name])
            flat = whole[:_BLOCK].copy()  # np.array does not copy a single struct.
            for _, leaf in leaves(flat):
                for part in (leaf.real, leaf.imag) if leaf.dtype.kind == "c" else (leaf,) * bool(leaf.size):
                    new = fill(name, part.flat[:_BLOCK])
                    part[...] = new[0] if new.size == 1 else np.resize(new, part.shape)
            repeated = (flat.take(np.arange(part.start, part.stop) % _BLOCK) for part in parts(whole.size))
            values[name] = joined(whole.size, repeated) if name in self.case.layouts else flat[0]
        return dataclasses.replace(self.case, values=values, label=f"{self.case.label} on {label}", cold_cache=False)

    def _scalar(self, kind: str, old: np.ndarray, seed: int, rng: np.random.Generator) -> np.ndarray:
        """One value colours every output, so it is never an extreme one. The user's own serves most kinds."""
        if kind == ZERO_SCALARS:
            return np.zeros_like(old)
        if kind == THRESHOLDS and seed:
            return rng.choice(self._pool(old.dtype, self._constants), 1)
        if kind not in (WHOLE, POSITIVE, NEGATIVE):
            return old
        size = rng.choice([2, 3, 4] if number_kind(old.dtype) != "f" else [0.5, 1.5, 2, 3])
        return _as(old.dtype, [-size if kind == NEGATIVE and number_kind(old.dtype) in "fi" else size])

    def _array(self, kind: str, name: str, old: np.ndarray, marks: list[float], rng: np.random.Generator) -> np.ndarray:
        count, dtype = old.size, old.dtype
        if dtype.kind == "b":
            return rng.random(count) < {POSITIVE: 0.98, NEGATIVE: 0.02}.get(kind, 0.5)
        if kind == MIXED:  # In stretches, so that some rows are all of one kind.
            choices = np.array([self._array(each, name, old, marks, rng) for each in (*_FINITE, THRESHOLDS)])
            return choices[np.arange(count) * 4 * len(choices) // count % len(choices), np.arange(count)]
        if kind == THRESHOLDS:
            return np.where(rng.random(count) < 0.8, rng.choice(self._pool(dtype, marks), count), old)
        if kind == WHOLE:
            whole = rng.integers(0, 9, count) - 4 * (dtype.kind != "u")
            return _as(
                dtype, np.where(whole == 0, rng.choice([0.0, -0.0], count), whole / (1 + (number_kind(dtype) == "f")))
            )
        if kind in (INFINITE, NAN) and self._has_branches:  # Two sides that agree at a tie may not on a NaN.
            old = self._sprinkled(old, self._pool(dtype, marks), rng, 3)
        if kind in (INFINITE, NAN) and (number_kind(dtype) != "f" or name in self._always_finite):
            return old
        if kind in (INFINITE, NAN):
            return self._sprinkled(old, _as(dtype, [np.nan] if kind == NAN else [np.inf, -np.inf]), rng)
        if kind == ZERO_SCALARS:
            return old
        return self._floats(kind, old, rng) if number_kind(dtype) == "f" else self._integers(kind, old, rng)

    def _floats(self, kind: str, old: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        reach = min(self._reach, finfo(old.dtype).maxexp - 3)
        if kind == EXTREME:
            sizes = 2.0 ** (np.array([-1, -0.75, -0.5, 0.5, 0.75, 1]) * reach)
            return self._sprinkled(old, _as(old.dtype, [*sizes, *-sizes, 0.0, -0.0]), rng)
        if kind in (HIGHEST, LOWEST):
            return _as(old.dtype, 2.0 ** (reach - rng.random(old.size)) * (1 if kind == HIGHEST else -1))
        low, high = {SMALL: (-14, -9), LARGE: (5, 11), WIDE: (-16, 16)}.get(kind, (-4, 4))
        sizes = 2.0 ** (rng.uniform(low, high, old.size) * min(1, reach / max(-low, high)))
        return _as(old.dtype, sizes * {POSITIVE: 1, NEGATIVE: -1}.get(kind, rng.choice([-1, 1], old.size)))

    def _integers(self, kind: str, old: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        dtype, count, limits = old.dtype, old.size, np.iinfo(old.dtype)
        is_signed = dtype.kind == "i"
        if kind == EXTREME:
            edges = [
                2**bits + near for bits in (7, 8, 15, 16, 24, 30, 31, 32, 53, 62, 63, 64) for near in (-2, -1, 0, 1)
            ]
            pool = [value for edge in (*edges, 0, 1) for value in (edge, -edge) if limits.min <= value <= limits.max]
            ends = [limits.min, limits.min + 1, limits.max - 1, limits.max] * (len(pool) // 8)
            return self._sprinkled(old, np.array(pool + ends, dtype), rng, 8)
        if kind in (HIGHEST, LOWEST):
            steps = rng.integers(0, 8, count).astype(dtype)
            return dtype.type(limits.max) - steps if kind == HIGHEST else dtype.type(limits.min) + steps
        bits = limits.bits - is_signed
        if is_signed and limits.bits >= 32:  # Sums and products of these must not overflow.
            bits = max(2, int((bits - math.log2(self._terms)) / self._flow.degree))
        lengths = {SMALL: min(bits, 4), LARGE: bits, POSITIVE: bits}.get(kind) or rng.integers(1, bits + 1, count)
        values = (rng.integers(0, 2**64, count, np.uint64) >> np.asarray(64 - lengths, np.uint64)).astype(dtype)
        if not is_signed or kind == POSITIVE:
            return values
        return -values - 1 if kind == NEGATIVE else np.where(rng.random(count) < 0.5, values, -values - 1)

    def _sprinkled(self, old: np.ndarray, pool: np.ndarray, rng: np.random.Generator, times: int = 1) -> np.ndarray:
        """So thinly that some sums meet none, and others just one."""
        is_hit = rng.random(old.size) < times * self._rarely
        is_hit[rng.integers(old.size)] = True
        return np.where(is_hit, rng.choice(pool, old.size), old)

    def _pool(self, dtype: np.dtype, marks: list[float]) -> np.ndarray:
        """The `marks` and zero, their neighbours, and what gives them when it is doubled, halved or squared."""
        exact = np.array([0.0, 1.0, *(mark for mark in marks if math.isfinite(mark))])
        if number_kind(dtype) != "f":
            near = np.concatenate([exact, exact, exact - 1, exact + 1, exact // 2, 2 * exact])
            return _as(dtype, np.concatenate([near, -near]))
        exact = _as(dtype, exact)
        steps = [np.nextafter(exact[1:], dtype.type(end)) for end in (-np.inf, np.inf)]
        with np.errstate(over="ignore"):
            scaled = [exact * dtype.type(factor) for factor in (1, 1, 1, 0.5, 0.97, 1.03, 2)]
        pool = np.concatenate([*scaled, *steps, np.sqrt(np.abs(exact))])
        pool = pool[(pool == 0) | (np.abs(np.frexp(pool)[1]) <= self._reach + 1) & np.isfinite(pool)]
        return np.concatenate([pool, -pool])


def _as(dtype: np.dtype, values: Any) -> np.ndarray:
    """The nearest finite values of that type, unless they are not finite to begin with."""
    if dtype.kind == "b":
        return np.asarray(values) > 0
    if number_kind(dtype) == "f":
        top = float(finfo(dtype).max)
        return np.where(np.isfinite(values), np.clip(values, -top, top), values).astype(dtype)
    limits = np.iinfo(dtype)
    if isinstance(values, list):
        return np.array([min(max(int(value), limits.min), limits.max) for value in values], dtype)
    return np.clip(values, limits.min, limits.max - (limits.max >> 50)).astype(dtype)


def _constants(flow: Dataflow, branch: Branch) -> Iterator[float]:
    """The numbers that a branch compares, and those that flow into its operands."""
    nodes = [] if branch.is_bounds_test else flow.upstream(branch.left, branch.right)
    return (float(node) for node in nodes if isinstance(node, int | float | np.integer | np.floating))


def _padded_factors(flow: Dataflow, has_branches: bool) -> frozenset[str]:
    """The factors of sums of products. A right candidate may pad those with zeros, or skip zeros, and 0*inf is NaN.

    Where the values decide which terms count, and the loops do not, it must keep them out as the kernel does.
    """
    found: set[str] = set()
    domains = Domains(flow.knl)
    for insn in flow.knl.instructions:
        operation, term = accumulation(insn) or ("", 0)
        nodes = list(subexpressions((term, *insn.predicates)))
        is_ragged = any(isinstance(node, p.Comparison) and not flow.inputs_of(node) for node in nodes) or any(
            len(domains.coupled([iname])) > 1 for iname in insn.within_inames
        )
        if operation == "sum" and (is_ragged or not has_branches):
            for node in flow.upstream(term):
                if isinstance(node, p.Product) and (is_ragged or len({*filter(flow.inputs_of, node.children)}) > 1):
                    found |= flow.inputs_of(node)
    return frozenset(found)
