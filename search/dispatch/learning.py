"""From a table of timings to a small portfolio, its selector, and an honest estimate of both."""

import math
import random
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from loopwright.backends.portfolio import Variant
from loopwright.backends.selector import busy_share, rank
from loopwright.backends.sizes import Sizes, evaluate, names

_TREES = 32
_LEAVES = 32
_FOLDS = 12
_NEARBY = 12
_REACH = 1.8
"""Nearby sizes differ by up to this factor along each axis."""
_MOST_POTENTIAL = 1.25
"""Where memory or the launch is the limit, idle units cost less than their share, and would inflate a variant."""
_LEAST_GAIN = 0.003
_FLOOR = 1e-3


@dataclass(frozen=True)
class Timings:
    sizes: Sequence[Sizes]
    variants: Sequence[Variant]
    """The untransformed kernel is last."""
    seconds: np.ndarray
    """A row for each size and a column for each variant. Infinite where it was not, or could not be, timed."""
    units: int
    varying: Sequence[str]
    """The names of the sizes that differ from call to call."""


def main_grid(variant: Variant) -> list[str]:
    """The work-groups of the launch that has the most, which is taken to do the work."""
    grids = [
        launch.groups
        for launch in variant.program.functions
        if all(names(count) <= variant.sizes.keys() for count in launch.groups)
    ]
    return list(max(grids, key=lambda grid: math.prod(evaluate(count, variant.sizes) for count in grid), default=()))


def shares(variants: Sequence[Variant], sizes: Sequence[Sizes], units: int) -> np.ndarray:
    """How busy each variant keeps the device at each size, as a fraction of the best there. 0 where it is invalid."""
    table = np.zeros((len(sizes), len(variants)))
    for column, variant in enumerate(variants):
        grid = main_grid(variant)
        for row, at in enumerate(sizes):
            if all(evaluate(assumption, at) for assumption in variant.program.assumptions):
                table[row, column] = busy_share(grid, at, units, evaluate)
    return table / np.maximum(table.max(axis=1, keepdims=True), 1e-12)


def nearby(sizes: Sizes, varying: Sequence[str]) -> list[Sizes]:
    rng = random.Random(0)
    return [
        {**sizes, **{name: max(1, round(sizes[name] * _REACH ** rng.uniform(-1, 1))) for name in varying}}
        for _ in range(_NEARBY)
    ]


class Learner:
    """A variant's speed is taken as its potential, which is learnt, times the share of the device that it keeps busy,
    which follows from its launch. So a block size that suited one shape is not trusted at the next."""

    def __init__(self, timings: Timings, most: int) -> None:
        self._timings, self._most = timings, most
        self._features = timings.varying
        variants, units = timings.variants, timings.units
        self._relative = timings.seconds.min(axis=1, keepdims=True) / timings.seconds
        """Speeds as fractions of the best at each size."""
        busy = np.maximum(shares(variants, timings.sizes, units), _FLOOR)
        self._potential = np.minimum(self._relative / busy, _MOST_POTENTIAL)
        around = np.array([shares(variants, nearby(at, self._features), units) for at in timings.sizes])
        measured = np.repeat(self._relative[:, None], _NEARBY // 3, axis=1)
        self._expected = np.concatenate([measured, self._potential[:, None] * around], axis=1)
        """Speeds at each size and near it: size, sample, variant."""

    def learn(self) -> tuple[list[int], dict[str, Any]]:
        """The columns to keep, and their selector."""
        return self._learn(range(len(self._timings.sizes)), range(len(self._timings.variants)))

    def held_out(self) -> list[float]:
        """For each size, the fraction of its best speed that is reached if neither it nor its variants are known."""
        timings, count = self._timings, len(self._timings.sizes)
        reached = [0.0] * count if count > 1 else []
        for fold in range(min(_FOLDS, len(reached))):
            hidden = range(fold, count, _FOLDS)
            unseen = [timings.sizes[row] for row in hidden]
            columns = [n for n, variant in enumerate(timings.variants[:-1]) if variant.sizes not in unseen]
            rows = [row for row in range(count) if row not in hidden]
            kept, selector = self._learn(rows, [*columns, len(timings.variants) - 1])
            for row in hidden:
                order = rank(selector, timings.sizes[row], timings.units, evaluate)
                reached[row] = next((float(s) for n in order if (s := self._relative[row, kept[n]])), 0.0)
        return reached

    def _learn(self, rows: Sequence[int], columns: Sequence[int]) -> tuple[list[int], dict[str, Any]]:
        timings, kept = self._timings, self.portfolio(rows, columns)
        known = [
            {"sizes": dict(timings.sizes[row]), "variant": int(self._relative[row, kept].argmax())} for row in rows
        ]
        selector = {
            "trees": self._forest(rows, kept),
            "grids": [main_grid(timings.variants[column]) for column in kept],
            "known": known,
            "units": timings.units,
        }
        return kept, selector

    def portfolio(self, rows: Sequence[int], columns: Sequence[int]) -> list[int]:
        """Add the variant that helps most until none helps. Then drop those that later ones have made idle."""
        speeds = np.log(np.maximum(self._expected[list(rows)].reshape(-1, self._expected.shape[2]), _FLOOR))
        *rivals, fallback = columns

        def worth(kept: Sequence[int]) -> float:
            return float(speeds[:, [*kept, fallback]].max(axis=1).mean())

        kept: list[int] = []
        for _ in range(2 * self._most):
            best = max(rivals, key=lambda column: worth([*kept, column]), default=None)
            if best is None or worth([*kept, best]) < worth(kept) + _LEAST_GAIN:
                break
            kept.append(best)
            fewer = max(([other for other in kept if other != column] for column in kept), key=worth)
            if len(kept) > self._most or worth(fewer) > worth(kept) - _LEAST_GAIN / 2:
                kept = fewer
        return [*kept, fallback]

    def _forest(self, rows: Sequence[int], kept: Sequence[int]) -> list[list[dict[str, Any]]]:
        """Extremely randomised trees: with few sizes, their random thresholds blend smoothly from one to the next."""
        targets = self._potential[np.ix_(rows, kept)]
        if len(rows) == 1 or len(kept) == 1 or not self._features:
            return [[_leaf(targets.mean(axis=0))]]
        from sklearn.ensemble import ExtraTreesRegressor

        logs = [[math.log2(max(self._timings.sizes[row][name], 0.5)) for name in self._features] for row in rows]
        forest = ExtraTreesRegressor(_TREES, max_leaf_nodes=_LEAVES, random_state=0).fit(logs, targets)
        return [self._nodes(estimator.tree_) for estimator in forest.estimators_]

    def _nodes(self, tree: Any) -> list[dict[str, Any]]:
        """Thresholds go back from logarithms to whole sizes, so that every language takes the same branch."""
        return [
            _leaf(tree.value[at, :, 0])
            if tree.children_left[at] < 0
            else {
                "size": self._features[tree.feature[at]],
                "at_most": math.floor(2 ** tree.threshold[at]),
                "then": int(tree.children_left[at]),
                "else": int(tree.children_right[at]),
            }
            for at in range(tree.node_count)
        ]


def _leaf(speeds: np.ndarray) -> dict[str, Any]:
    return {"speeds": [round(1000 * float(speed)) for speed in speeds]}


def geometric_mean(fractions: Sequence[float]) -> float:
    return statistics.geometric_mean([max(fraction, _FLOOR) for fraction in fractions])


def distance(one: Mapping[str, int], other: Mapping[str, int]) -> float:
    return math.hypot(*(math.log((abs(one[name]) + 1) / (abs(other.get(name, 0)) + 1)) for name in one))
