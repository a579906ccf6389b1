"""What every strategy shares: the ask and tell contract, and how trials are divided between recipes."""

import math
import numbers
import random
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from loopwright.common.errors import InputError
from loopwright.transforms.axis import identity
from loopwright.transforms.constraints import Index
from loopwright.transforms.grid import Grid
from loopwright.transforms.space import Space, grid_of, seeded

TOLERANCE = 0.03
"""Times this close count as equal when climbing to a local optimum."""


@dataclass(frozen=True, eq=False)
class Point:
    space: int
    """Which of the search's spaces, and so which recipe."""
    params: dict[str, Any]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Point) and (self.space, identity(self.params)) == (other.space, identity(other.params))

    def __hash__(self) -> int:
        return hash((self.space, identity(self.params)))


class History:
    """What a search knows about one space."""

    def __init__(self, number: int, grid: Grid, rng: random.Random) -> None:
        self.number = number
        self.grid = grid
        self.starts: list[Index] = []
        self.times: dict[Index, float] = {}
        self.pending: list[Index] = []
        self.seen: set[Index] = set()
        """Every point that was asked for or told."""
        self.best = math.inf
        self._shuffled = grid.shuffled(rng)

    def fresh(self) -> Index | None:
        """A random point not seen yet."""
        return next((index for index in self._shuffled if index not in self.seen), None)

    def ranked(self) -> list[Index]:
        """The points that worked, fastest first."""
        return sorted(
            (index for index, seconds in self.times.items() if seconds < math.inf), key=self.times.__getitem__
        )


class Strategy:
    """Hands out points, starts first and none twice, and hears their times in any order."""

    def __init__(
        self, spaces: Sequence[Space], *, starts: Sequence[Point] = (), budget: int | None = None, seed: int | None = 0
    ) -> None:
        self._rng = seeded(seed)
        self._budget = budget
        self._histories = [History(number, grid_of(space), self._rng) for number, space in enumerate(spaces)]
        self._open = [history for history in self._histories if not history.grid.trouble]
        if not self._open:
            raise InputError(self._histories[0].grid.trouble if self._histories else "there is no space to search")
        self._starts = deque(found for found in map(self._locate, starts) if found)
        for history, index in self._starts:
            history.starts.append(index)

    def ask(self, n: int = 1) -> list[Point]:
        """Up to `n` new points. Earlier ones need not have been told. An empty list means that none is left."""
        points: list[Point] = []
        while len(points) < n and (found := self._starts.popleft() if self._starts else self._next()):
            history, index = found
            if index not in history.seen:
                history.seen.add(index)
                history.pending.append(index)
                points.append(Point(history.number, history.grid.params(index)))
        return points

    def tell(self, point: Point, seconds: float) -> None:
        """Record a time, `inf` for a failure. A point that was never asked for counts too, if it is in its space."""
        if not isinstance(seconds, numbers.Real):
            raise InputError(f"a time must be a number, or inf for a failure, not {seconds!r}")
        if found := self._locate(point):
            history, index = found
            if index in history.pending:
                history.pending.remove(index)
            history.seen.add(index)
            history.times[index] = float(seconds) if math.isfinite(seconds) else math.inf
            history.best = min(history.best, history.times[index])

    def at_local_optimum(self) -> bool:
        """Whether the fastest point, or one within 3% of it, has had every neighbour measured."""
        best = min(history.best for history in self._histories)
        return best < math.inf and any(
            all(near in history.times for near in history.grid.neighbours(index))
            for history in self._histories
            for index, seconds in history.times.items()
            if seconds <= best + TOLERANCE * abs(best)
        )

    def _propose(self, history: History) -> Index | None:
        """A point of this space that is not in `history.seen`, or None when the strategy is done with the space."""
        raise NotImplementedError

    def _next(self) -> tuple[History, Index] | None:
        while self._open:
            history = self._choose() if len(self._open) > 1 else self._open[0]
            if (index := self._propose(history)) is not None:
                return history, index
            self._open.remove(history)
        return None

    def _choose(self) -> History:
        """The space that is furthest behind its share of the trials.

        Each gets a few to show what it can do. After that its share falls steeply with how far its best lags the
        best of all, with a benefit of the doubt that shrinks as it is tried.
        """
        for history in sorted(self._open, key=lambda history: len(history.seen)):
            if len(history.seen) < (2 if history.starts else 4):
                return history
        rates = speeds([history.best for history in self._histories])

        def turn(history: History) -> float:
            worked = sum(seconds < math.inf for seconds in history.times.values())
            if not worked:
                return len(history.seen) * max(1.0, len(history.times) / 2)
            doubt = 1 + (2 if history.starts else 5) / worked
            return len(history.seen) / max(min(1.0, rates[history.number] * doubt) ** 4, 1e-3)

        return min(self._open, key=turn)

    def _locate(self, point: Point) -> tuple[History, Index] | None:
        if not isinstance(point, Point) or point.space not in range(len(self._histories)):
            raise InputError(f"expected a Point(space, params) with space below {len(self._histories)}, not {point!r}")
        history = self._histories[point.space]
        index = history.grid.index(point.params)
        return (history, index) if index is not None and index in history.grid else None


def total_size(spaces: Sequence[Space]) -> int | None:
    """None if a space is too dear to count."""
    sizes = [grid_of(space).size for space in spaces]
    return None if None in sizes else sum(size or 0 for size in sizes)


def speeds(times: Sequence[float]) -> np.ndarray:
    """Each time as a fraction of the best speed: 1 for the fastest, 0 for a failure."""
    values = np.array(times, dtype=float)
    worked = values[np.isfinite(values)]
    if not worked.size:
        return np.zeros(len(values))
    least = worked.min()
    if least > 0:
        return least / values
    # An objective that is not a time may reach zero or less: measure from a little below its least.
    margin = 0.25 * (np.median(worked) - least) or 1.0
    return margin / (values - least + margin)
