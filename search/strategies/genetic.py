"""A genetic algorithm on the Gray codes of value positions, in which one flipped bit reaches either next value."""

import numbers
import time
from collections.abc import Sequence

from loopwright.common.errors import InputError, check_count
from loopwright.search.strategies.base import History, Point, Strategy
from loopwright.transforms.constraints import Index
from loopwright.transforms.space import Space

_REDRAWS = 60


class Genetic(Strategy):
    """Each space has its own population. Parents come from the fastest points of all generations so far.

    It stops after `generations` generations or `time_limit` seconds, where those are given.
    """

    def __init__(
        self,
        spaces: Sequence[Space],
        *,
        starts: Sequence[Point] = (),
        budget: int | None = None,
        seed: int | None = 0,
        population: int = 12,
        generations: int | None = None,
        time_limit: float | None = None,
    ) -> None:
        super().__init__(spaces, starts=starts, budget=budget, seed=seed)
        self._population = check_count("population", population, least=2)
        for name, limit in ("generations", generations), ("time_limit", time_limit):
            if limit is not None and not (isinstance(limit, numbers.Real) and limit > 0):
                raise InputError(f"{name} must be a positive number, not {limit!r}")
        self._generations: int | None = generations
        self._deadline: float | None = None if time_limit is None else time.monotonic() + time_limit
        self._parents: dict[int, tuple[int, list[Index]]] = {}

    def _propose(self, history: History) -> Index | None:
        generation = len(history.seen) // self._population
        if self._generations is not None and generation >= self._generations:
            return None
        if self._deadline is not None and time.monotonic() > self._deadline:
            return None
        bred_for, parents = self._parents.get(history.number, (0, []))
        if generation and (generation > bred_for or not parents):
            parents = history.ranked()[: self._population]
            self._parents[history.number] = generation, parents
        lengths = [len(axis) for axis in history.grid.axes]
        for attempt in range(_REDRAWS if parents else 0):
            child = self._child(self._select(parents), self._select(parents), lengths, flips=1 + attempt / 15)
            on_axes = all(position < length for position, length in zip(child, lengths, strict=True))
            if on_axes and child not in history.seen and child in history.grid:
                return child
        return history.fresh()

    def _select(self, ranked: Sequence[Index]) -> Index:
        """The winner of a tournament of three."""
        return ranked[min(self._rng.randrange(len(ranked)) for _ in range(3))]

    def _child(self, mother: Index, father: Index, lengths: Sequence[int], flips: float) -> Index:
        """Takes each axis from either parent, then flips `flips` bits on average."""
        widths = [(length - 1).bit_length() for length in lengths]
        chance = flips / max(1, sum(widths))
        child = []
        for *genes, width in zip(mother, father, widths, strict=True):
            position = self._rng.choice(genes)
            code = position ^ (position >> 1)
            code ^= sum(1 << bit for bit in range(width) if self._rng.random() < chance)
            child.append(_from_gray(code))
        return tuple(child)


def _from_gray(code: int) -> int:
    position = 0
    while code:
        position ^= code
        code >>= 1
    return position
