"""How far a right answer may lie from the oracle's, element by element.

Rounding errors follow the size of a sum's terms, not of its result, and grow as the root of its length. So each
element's tolerance is scaled by an estimate of its own terms, which the oracle gives when run on changed inputs.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from loopwright.common.dtypes import finfo, number_kind
from loopwright.search.checks.inputs import random_floats, varied, whole_numbers
from loopwright.search.checks.own_tolerance import Tf32
from loopwright.search.task import Task
from loopwright.search.workers.cases import Case, Expected, is_poison, poison
from loopwright.search.workers.spilling import by_parts, in_parts, sample

Outputs = dict[str, np.ndarray]
"""Flat, and by member for structs."""
Rerun = Callable[[Case], Outputs | None]
"""Evaluates the oracle on other inputs. None if that cannot be done, or not in good time."""

LONG_SUM = 256
"""Beyond this many terms, float32's tolerance nears the size of one term."""

_PERTURBATIONS = 6
MOST_RERUNS = _PERTURBATIONS + 2
"""Of the oracle, for the tolerances of one case."""


class Tolerances:
    """The tolerances of one case, and its twin on whole numbers where it needs and can have one."""

    def __init__(self, task: Task, case: Case, rerun: Rerun) -> None:
        self._task, self._case, self._rerun = task, case, rerun
        self._analysis = task.analysis
        self._floats = [name for name in case.members.outputs if number_kind(case.members.layouts[name].dtype) in "fc"]
        self._terms = {name: sum_length(task, case, name) for name in self._floats}
        self._roundoff = {name: float(finfo(task.analysis.precision(name)).eps) / 2 for name in self._floats}
        self._term_error = {
            name: task.tolerance.relative
            for name, roundoff in self._roundoff.items()
            if isinstance(task.tolerance, Tf32) and task.tolerance.applies_at(roundoff)
        }
        """For the outputs whose terms may be products of rounded factors."""
        self.is_coarse = False
        """Set when the oracle could not be run again, so that one scale serves a whole output."""
        is_long = bool(self._term_error) or any(
            self._terms[name] ** 1.5 * self._roundoff[name] > 2.5e-4 for name in self._floats
        )
        self.whole_case = self._on_whole_numbers() if is_long or task.has_own_arrays else None
        self._is_magnitude = self._analysis.is_additive and (self.whole_case is not None or not is_long)

    def expect(
        self, exact: Outputs, own: Outputs | None, *, with_wide: bool = True
    ) -> tuple[dict[str, Expected], dict[str, Expected]]:
        """What candidates must give, and the wider bounds within which the baseline's `own` outputs can be trusted.

        A candidate may be as far from `exact` as the baseline is, since it may well add in the same order.
        """
        with np.errstate(all="ignore"):
            scales = None
            if self._floats:
                scales = self._magnitudes() if self._is_magnitude else self._sensitivities(exact)
            self.is_coarse = bool(self._floats) and scales is None
            strict, wide = {}, {}
            for name, values in exact.items():
                known = name, values, None if own is None else own[name], (scales or {}).get(name)
                strict[name] = self._expect(*known, is_wide=False)
                if with_wide:
                    wide[name] = self._expect(*known, is_wide=True)
        return strict, wide

    def _expect(
        self, name: str, exact: np.ndarray, own: np.ndarray | None, scale: np.ndarray | None, is_wide: bool
    ) -> Expected:
        values = self._values(name, exact, own)
        if name not in self._floats:
            return Expected(values, zeros_may_be_unwritten=own is None)
        info, roundoff, count = finfo(values.dtype), self._roundoff[name], values.size
        work = np.promote_types(info.dtype, np.float32)
        # Some rounding owes nothing to the inputs, as in cos(0.1*i*j). Only the baseline's own errors show it.
        rounds_by_itself = not (self._analysis.is_additive or self._analysis.is_exact_on_integers)

        def size_of(values: np.ndarray) -> np.ndarray:
            return _finite(np.abs(values).astype(work, copy=False))

        def usual(size: np.ndarray, scale: np.ndarray | None) -> np.ndarray:
            tolerance = self._rounding(name, size, scale, typical, count) + float(info.eps) * size
            tolerance += info.smallest_subnormal if info.dtype == np.float16 else info.tiny  # Devices may flush to 0.
            return np.minimum(tolerance, np.finfo(work).max).astype(work, copy=False)

        def wide(values: np.ndarray, scale: np.ndarray | None) -> np.ndarray:
            """One sum in sequence can drift by a rounding for each term, and a comparison can fall the other way."""
            size = size_of(values)
            bound = 4 * usual(size, scale) + roundoff * (self._terms[name] * size + 64 * typical)
            if scale is not None and not self._is_magnitude:
                bound += 2 * _step(roundoff) * _finite(scale).astype(work)
            return bound + 4 * math.sqrt(roundoff) * (size + typical) if rounds_by_itself else bound

        def strict(values: np.ndarray, scale: np.ndarray | None, own: np.ndarray | None) -> np.ndarray:
            tolerance = usual(size_of(values), scale)
            return tolerance if own is None else factor * tolerance + _finite(np.abs(own - values))

        typical = sum(float(size_of(part).sum(dtype=np.float64)) for part in in_parts(values)) / max(count, 1)
        if own is not None and is_wide:
            return Expected(values, by_parts(wide, values, scale))
        factor = 1.0
        if own is not None and own is not values and rounds_by_itself and count:
            every = max(1, count >> 14) | 1
            few, few_scales = sample(values, every), None if scale is None else sample(scale, every)
            errors = _finite(np.abs(sample(own, every) - few)) / usual(size_of(few), few_scales)
            factor = 8 * excess if (excess := float(np.quantile(errors, 0.9))) > 0.25 else 1.0
        tolerance = by_parts(strict, values, scale, None if own is values else own)
        return Expected(values, tolerance, zeros_may_be_unwritten=own is None)

    def _values(self, name: str, exact: np.ndarray, own: np.ndarray | None) -> np.ndarray:
        """`exact` in the output's own type, with what must stay as it was wherever the kernel does not write."""
        layout, before = self._case.members.layouts[name], self._case.members.values.get(name)
        is_member, inside = name not in self._case.layouts, None
        if before is not None or own is None or not (is_member or any(not is_poison(p).all() for p in in_parts(own))):
            own, inside = None, None if layout.is_dense else layout.pack(np.ones(layout.shape, bool), bool)
        if inside is None and (own is None or own is exact) and exact.dtype == layout.dtype:
            return exact

        def merged(exact: np.ndarray, own: np.ndarray | None, inside: np.ndarray | None, before: Any) -> np.ndarray:
            values = exact.astype(layout.dtype)
            is_kept = is_poison(own) if own is not None else False if inside is None else ~inside
            np.copyto(values, poison(layout.dtype, 1) if before is None else before, where=is_kept)
            return values

        return by_parts(merged, exact, own, inside, before)

    def _rounding(
        self, name: str, size: np.ndarray, scale: np.ndarray | None, typical: float, count: int
    ) -> np.ndarray:
        roundoff, terms = self._roundoff[name], self._terms[name]
        root = math.sqrt(terms)
        drift = terms if roundoff < 1e-10 else 0  # No oracle is finer than double, so allow it the worst case.
        error = self._term_error.get(name, 0)
        if scale is None:
            return roundoff * ((32 + 16 * root) * typical + (32 + 3 * root + drift) * size) + 4 * error * (
                typical + size
            )
        scale = _finite(scale).astype(size.dtype, copy=False)
        if self._is_magnitude:
            return (roundoff * (8 + 4 * root + drift) + error) * np.maximum(scale, size)
        # Among many elements, some get only small changes from every perturbation.
        bad_luck = 0.5 * (4e4 * count) ** (1 / _PERTURBATIONS)
        return (roundoff * (32 + bad_luck * root) + error * bad_luck) * scale + roundoff * (
            32 + 3 * root + drift
        ) * size

    def _magnitudes(self) -> Outputs | None:
        """For each element, the sum of the absolute values of its terms."""
        outputs = self._rerun(varied(self._case, np.abs, "fci", self._analysis.indices))
        return outputs and {name: by_parts(np.abs, outputs[name]) for name in self._floats if name in outputs}

    def _sensitivities(self, exact: Outputs) -> Outputs | None:
        """For each element, how far it moves for each unit of relative change in the inputs."""
        rng = np.random.default_rng(1)

        def shaken(flat: np.ndarray) -> np.ndarray:
            step = _step(float(finfo(flat.dtype).eps) / 2)
            return flat + flat * (step * math.sqrt(12) * (rng.random(flat.size, np.float32) - 0.5))

        kinds = [value.dtype for value in self._case.members.values.values() if number_kind(value.dtype) in "fc"]
        if not kinds:
            return None
        # Each input moves by about 512 of its own roundings, which is comparable between precisions.
        moved: Outputs = {}
        centre = self._rerun(self._case)
        for _ in range(_PERTURBATIONS):
            outputs = centre and self._rerun(varied(self._case, shaken, "fc", self._analysis.indices))
            if not outputs or not centre:
                return None
            for name in outputs.keys() & exact.keys() & {*self._floats}:
                moved[name] = by_parts(_furthest, outputs[name], centre[name], moved.get(name))
        return {
            name: by_parts(functools.partial(np.multiply, np.float64(1 / _step(self._coarsest_input(name)))), flat)
            for name, flat in moved.items()
        }

    def _coarsest_input(self, output: str) -> float:
        inputs, values = self._analysis.inputs_of(output), self._case.members.values
        dtypes = [value.dtype for name, value in values.items() if name.partition(".")[0] in inputs]
        return max((float(finfo(dtype).eps) / 2 for dtype in dtypes if number_kind(dtype) in "fc"), default=1.0)

    def _on_whole_numbers(self) -> Case | None:
        """A case whose sums are exact in any order. One term lost from millions shows in it."""
        if not self._floats or not self._analysis.is_exact_on_integers:
            return None
        stored = [float(finfo(self._case.members.layouts[name].dtype).eps) / 2 for name in self._floats]
        capacity = 1 / max(*self._roundoff.values(), *stored)
        terms = max(self._terms.values())
        for largest, margin in ((3, 8.0), (1, 1.05)):
            # Sums that cancel must fit on their way, not just at their end.
            if largest**2 * (5 * math.sqrt(terms) if self._analysis.is_additive else 4 * terms) > capacity:
                continue
            rng, draw = np.random.default_rng(2), whole_numbers(largest)
            case = varied(
                self._case,
                lambda flat, draw=draw, rng=rng: random_floats(flat.dtype, flat.size, draw, rng),  # type: ignore[misc]
                "fc",
                self._analysis.indices,
            )
            outputs = self._rerun(case)
            if not outputs:
                return None
            if all(_fits(outputs[name], capacity / margin) for name in self._floats if name in outputs):
                expected = {name: Expected(values) for name, values in outputs.items()}
                return dataclasses.replace(case, expected=expected, label=f"{case.label} on whole-number inputs")
        return None


def sum_length(task: Task, case: Case, output: str) -> int:
    return task.analysis.terms(output, case.sizes, unknown=max(layout.count for layout in case.layouts.values()))


def largest(flat: np.ndarray) -> np.ndarray:
    """The greatest finite size in each part."""
    return np.array([np.abs(part[np.isfinite(part)]).max(initial=0) for part in in_parts(flat)])


def _step(roundoff: float) -> float:
    """The relative size of a perturbation: well above rounding, and still small."""
    return min(512 * roundoff, 1 / 32)


def _furthest(outputs: np.ndarray, centre: np.ndarray, so_far: np.ndarray | None) -> np.ndarray:
    change = _finite(np.abs(outputs - centre))
    return change if so_far is None else np.maximum(so_far, change)


def _finite(array: np.ndarray) -> np.ndarray:
    good = np.isfinite(array)
    return array if good.all() else np.where(good, array, 0)


def _fits(values: np.ndarray, capacity: float) -> bool:
    """Whether all written `values` are multiples of some power of two, fewer than `capacity` of it."""
    largest, doublings = 0.0, 0
    for part in in_parts(values):
        written = part[~is_poison(part)]
        reals = written.view(finfo(values.dtype).dtype).astype(np.promote_types(written.real.dtype, np.float32))
        largest = float(np.abs(reals).max(initial=largest))
        while largest * 2**doublings < capacity and doublings < 16:
            if np.array_equal(scaled := reals * 2**doublings, np.rint(scaled)):
                break
            doublings += 1
        else:
            return False
    return True
