"""A Gaussian process over the points of one space.

Two points are alike by ``exp(-distance)``. The distance is a weighted sum with up to three terms an axis: whether
the values differ, how far apart they are in rank, and whether just one is a power of two. The weights are learnt,
so the model finds out which axes matter, and whether each acts as a quantity or as a choice.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
from scipy import linalg, optimize

from loopwright.transforms.axis import Axis
from loopwright.transforms.constraints import Index

_LONG = 64
_REACH = 1.0  # The distance expected between two random points, before anything is learnt.
_WEIGHT_SPREAD = 1.2  # Of the prior on the logarithm of each weight. A wider one writes axes off too soon.
_NOISE = 0.01  # The variance expected of a measurement, over that of the space.
_NOISE_SPREAD = 1.5

Predictor = Callable[[Sequence[Index]], tuple[np.ndarray, np.ndarray]]


class Process:
    def __init__(self, axes: Sequence[Axis]) -> None:
        self._scales = [_Scale(slot, axis) for slot, axis in enumerate(axes) if len(axis) > 1]
        weights = [2 * _REACH / len(self._scales) / scale.terms for scale in self._scales for _ in range(scale.terms)]
        self._prior = np.log([*weights, _NOISE])
        self._spread = np.array([_WEIGHT_SPREAD] * len(weights) + [_NOISE_SPREAD])
        self._logs = self._prior

    def learn(self, points: Sequence[Index], values: np.ndarray) -> None:
        """Set the weights and the noise to the most probable, given `values` whose prior mean is zero."""
        n = len(points)
        columns = np.array(points).T
        terms = np.concatenate([s.gaps(columns[s.slot], columns[s.slot]) for s in self._scales]).reshape(-1, n * n)

        def cost(logs: np.ndarray) -> tuple[float, np.ndarray]:
            weights, noise = np.exp(logs[:-1]), math.exp(logs[-1])
            alike = np.exp(-weights @ terms).reshape(n, n)
            factor = linalg.cho_factor(alike + noise * np.eye(n), lower=True, check_finite=False)
            inverse = linalg.cho_solve(factor, np.eye(n), check_finite=False)
            solved = inverse @ values
            variance = values @ solved / n + 1e-12
            slope = 0.5 * (inverse - np.outer(solved, solved) / variance)
            gradient = np.append(-weights * (terms @ (slope * alike).ravel()), noise * np.trace(slope))
            offset = (logs - self._prior) / self._spread
            total = 0.5 * n * math.log(variance) + np.log(np.diag(factor[0])).sum() + 0.5 * offset @ offset
            return total, gradient + offset / self._spread

        bounds = [(centre - 6, centre + 5) for centre in self._prior]
        options = {"maxfun": 25, "ftol": 1e-4}
        self._logs = optimize.minimize(cost, self._logs, jac=True, method="L-BFGS-B", bounds=bounds, options=options).x

    def given(self, points: Sequence[Index], values: np.ndarray, pending: Sequence[Index], wary: bool) -> Predictor:
        """The mean and deviation anywhere. `pending` points are taken to come out as predicted.

        A `wary` model lets every term count, even those that have seemed not to matter so far.
        """
        weights = np.exp(np.maximum(self._logs, self._prior + 0.5) if wary else self._logs)[:-1]
        known = np.array([*points, *pending])
        n = len(points)
        alike = self._likeness(known, weights)
        covariance = alike(known) + math.exp(self._logs[-1]) * np.eye(len(known))
        factor = linalg.cholesky(covariance, lower=True, check_finite=False)
        whitened = linalg.solve_triangular(factor[:n, :n], values, lower=True, check_finite=False)
        variance = whitened @ whitened / n + 1e-12

        def predict(others: Sequence[Index]) -> tuple[np.ndarray, np.ndarray]:
            reach = linalg.solve_triangular(factor, alike(np.array(others)).T, lower=True, check_finite=False)
            unexplained = np.maximum(1 - np.einsum("ij,ij->j", reach, reach), 1e-9)
            return whitened @ reach[:n], np.sqrt(variance * unexplained)

        return predict

    def _likeness(self, known: np.ndarray, weights: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
        """How alike any points are to those `known`: a row for each."""
        shares = np.split(weights, np.cumsum([scale.terms for scale in self._scales[:-1]], dtype=int))
        parts = [(s.slot, s.distances(known[:, s.slot], own)) for s, own in zip(self._scales, shares, strict=True)]
        return lambda points: np.exp(-sum(distances(points[:, slot]) for slot, distances in parts))


class _Scale:
    """The terms of the distance along one axis."""

    def __init__(self, slot: int, axis: Axis) -> None:
        self.slot = slot
        self._length = len(axis)
        self._range = axis.values if isinstance(axis.values, range) and len(axis) > _LONG else None
        self._marks: list[np.ndarray] = []
        if self._range is None and len(axis) > 2:
            self._marks = _marks(axis.values)
        self.terms = 1 + (3 if self._range else len(self._marks))

    def distances(self, others: np.ndarray, weights: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
        """The weighted terms from any positions to `others`. A short axis has them worked out in advance."""

        def weighted(positions: np.ndarray) -> np.ndarray:
            distinct, rows = np.unique(positions, return_inverse=True)
            return np.einsum("t,tij->ij", weights, self.gaps(distinct, others))[rows]

        return weighted if self._length > _LONG else weighted(np.arange(self._length)).__getitem__

    def gaps(self, positions: np.ndarray, others: np.ndarray) -> np.ndarray:
        """Each term, for every pair: an array of shape (terms, positions, others)."""
        apart = [np.abs(a[:, None] - b) for a, b in zip(self._at(positions), self._at(others), strict=True)]
        differ = positions[:, None] != others
        # On a long axis nearly all values differ, which says little.
        return np.array([differ * min(1.0, 16 / self._length), *apart], dtype=float)

    def _at(self, positions: np.ndarray) -> list[np.ndarray]:
        if self._range is None:
            return [mark[positions] for mark in self._marks]
        powers = np.array([is_power_of_two(self._range[position]) for position in positions.tolist()], dtype=float)
        return [positions / (self._length - 1), np.log1p(positions) / math.log(self._length), powers]


def _marks(values: Sequence[object]) -> list[np.ndarray]:
    """Coordinates for the values of a listed axis. Tuples of numbers, such as tile shapes, get some for each part."""
    shapes = [value for value in values if isinstance(value, tuple)]
    if len(shapes) == len(values) and len({len(shape) for shape in shapes}) == 1:
        return [mark for part in zip(*shapes, strict=True) for mark in _marks(part)]
    numbers = sorted({value for value in values if isinstance(value, int | float)})
    if len(numbers) < 2:
        return []
    ranks: dict[object, float] = {number: rank / (len(numbers) - 1) for rank, number in enumerate(numbers)}
    marks = [np.array([ranks[value] if isinstance(value, int | float) else 0.0 for value in values])]
    if len({is_power_of_two(number) for number in numbers if number}) == 2:
        marks.append(np.array([is_power_of_two(value) for value in values], dtype=float))
    return marks


def is_power_of_two(value: object) -> bool:
    return isinstance(value, int) and value > 0 and value & (value - 1) == 0
