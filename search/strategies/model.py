"""The model-based strategy: try the point that a Gaussian process expects to improve most on the best speed."""

import functools
import itertools
import math
import random
from collections import deque
from collections.abc import Sequence

import numpy as np
from scipy import special
from threadpoolctl import ThreadpoolController

from loopwright.search.strategies.base import History, Strategy, speeds
from loopwright.search.strategies.gaussian_process import Predictor, Process, is_power_of_two
from loopwright.transforms.constraints import Index

_SCOUTS = 8  # Scattered points before the model takes over, where no start works.
_REMEMBERED = 150  # The most points that the model is given, which bounds the cost of a proposal.
_LEARNT_FROM = 128
_CAUTIOUS = 10  # Until it has this many points, a search from starts changes one parameter at a time.
_CENTRES = 4  # How many of the best points, and of the most promising, have their neighbours considered.
_ROUNDS = 2  # Steps taken from the most promising candidates towards still better ones.
_POOL = 300
_SETTLED = 30
_PATIENCE = 10
_LEAP = 0.3
_POWER = 2  # On speeds, so that differences among the fast points count for more than those among the slow.
_TYPICAL = 0.3  # The guess at an unknown point, on that scale. It weighs as one measurement.
_DOUBT = 1.3  # On the deviation: a model fitted to few points is too sure of itself.
_SMALL = 8  # Hardware has no preference among numbers up to this.
_SAMPLED_VALUES = 1000  # Values of an axis that are read to tell its kind.
_AWKWARD = 0.8  # On the deviation, for each of up to two larger numbers that are no power of two: they seldom surprise.

_thread_pools = functools.cache(ThreadpoolController)


class Model(Strategy):
    @functools.cached_property
    def _models(self) -> list["_SpaceModel"]:
        return [_SpaceModel(history, self._rng, self._budget) for history in self._histories]

    def _propose(self, history: History) -> Index | None:
        if len(history.seen) == history.grid.size:
            return None
        # BLAS threads spin for a while after their work, which would slow a kernel being timed on the same cores.
        with _thread_pools().limit(limits=1):
            index = self._models[history.number].propose()
        return history.fresh() if index is None else index


class _SpaceModel:
    """The model of one space."""

    def __init__(self, history: History, rng: random.Random, budget: int | None) -> None:
        self._history = history
        self._rng = rng
        self._scouts = _SCOUTS if budget is None else max(3, min(_SCOUTS, budget // 4))
        self._process = Process(history.grid.axes)
        self._learnt_at = 0
        self._sizes = [slot for slot, axis in enumerate(history.grid.axes) if _is_mixed(axis.values[:_SAMPLED_VALUES])]
        """The axes that offer awkward numbers beside powers of two."""
        self._pool: deque[Index] = deque(maxlen=_POOL)
        self._neighbours = functools.lru_cache(maxsize=256)(history.grid.neighbours)

    def propose(self) -> Index | None:
        """The most promising point, or None where a random one will do as well."""
        history = self._history
        starts = [index for index in history.starts if history.times.get(index) != math.inf]
        if not starts and len(history.seen) < self._scouts:
            return self._scout()
        ranked = history.ranked()
        if not ranked:
            near = [index for start in starts for index in self._neighbours(start) if index not in history.seen]
            return self._rng.choice(near) if near else None
        # When the best has stood for a while, every other trial doubts what was learnt, and aims well above it.
        is_stuck = (
            len(history.seen) > _SETTLED and len(history.times) - list(history.times).index(ranked[0]) > _PATIENCE
        )
        is_bold = is_stuck and len(history.seen) % 2 == 1
        predict, best = self._fit(wary=is_bold)
        best += _LEAP if is_bold else 0.0
        # Draws from a tightly constrained space are dear, so the pool of random candidates is renewed gradually.
        draws = 40 if history.grid.size else 10
        self._pool.extend(history.grid.draw(self._rng) for _ in range(draws))
        gains: dict[Index, float] = {}
        is_cautious = bool(starts) and len(history.seen) < _CAUTIOUS
        candidates = itertools.chain(() if is_cautious else self._pool, *map(self._neighbours, ranked[:_CENTRES]))
        for _ in range(1 if is_cautious else 1 + _ROUNDS):
            new = [index for index in dict.fromkeys(candidates) if index not in history.seen and index not in gains]
            if not new:
                break
            self._rng.shuffle(new)  # Ties must not always fall to the first axis.
            mean, deviation = predict(new)
            gains.update(zip(new, _expected_gain(mean, deviation * self._doubt(new), best).tolist(), strict=True))
            leaders = sorted(gains, key=gains.__getitem__, reverse=True)[:_CENTRES]
            candidates = itertools.chain.from_iterable(map(self._neighbours, leaders))
        return max(gains, key=gains.__getitem__, default=None)

    def _doubt(self, points: Sequence[Index]) -> np.ndarray:
        axes = self._history.grid.axes
        awkward = np.zeros(len(points))
        for slot in self._sizes:
            awkward += [_is_awkward(axes[slot].values[point[slot]]) for point in points]
        return _DOUBT * _AWKWARD ** np.minimum(awkward, 2)

    def _scout(self) -> Index | None:
        """Of a few random points, the one least like those seen. Powers of two, which hardware favours, count too."""
        grid, seen = self._history.grid, self._history.seen

        def appeal(index: Index) -> int:
            novelty = min((sum(a != b for a, b in zip(index, other, strict=True)) for other in seen), default=0)
            return novelty + sum(map(is_power_of_two, grid.params(index).values()))

        drawn = (grid.draw(self._rng) for _ in range(8))
        return max((index for index in drawn if index not in seen), key=appeal, default=None)

    def _fit(self, wary: bool) -> tuple[Predictor, float]:
        """The model of speed given all that is known, and the best speed on the model's own scale."""
        times = self._history.times
        rates = speeds(list(times.values())) ** _POWER
        # Measured points are a flattering sample, most of all when they are starts. Expect less of the unknown.
        rates -= (rates.sum() + _TYPICAL) / (len(rates) + 1)
        values = dict(zip(times, rates.tolist(), strict=True))
        if len(times) >= max(4, self._learnt_at * 1.1):
            self._learnt_at = len(times)
            self._process.learn(*_subset(values, _LEARNT_FROM))
        return self._process.given(*_subset(values, _REMEMBERED), self._history.pending[-64:], wary), rates.max()


def _subset(values: dict[Index, float], most: int) -> tuple[Sequence[Index], np.ndarray]:
    """At most `most` of the points and their values: the best, the latest, and an even spread of the rest."""
    points = list(values)
    if len(points) > most:
        best = sorted(points, key=values.__getitem__, reverse=True)[: most // 3]
        spread = points[:: math.ceil(len(points) / (most // 3))]
        points = list(dict.fromkeys([*best, *spread, *reversed(points)]))[:most]
    return points, np.array([values[point] for point in points])


def _is_awkward(value: object) -> bool:
    return isinstance(value, int) and value > _SMALL and not is_power_of_two(value)


def _is_mixed(values: Sequence[object]) -> bool:
    return any(map(_is_awkward, values)) and any(map(is_power_of_two, values))


def _expected_gain(mean: np.ndarray, deviation: np.ndarray, best: float) -> np.ndarray:
    z = (mean - best) / deviation
    return deviation * (z * special.ndtr(z) + np.exp(-0.5 * z * z) / math.sqrt(2 * math.pi))
