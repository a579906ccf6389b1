"""The strategies that take no notice of times within a space."""

import functools
from collections.abc import Iterator

from loopwright.search.strategies.base import History, Strategy
from loopwright.transforms.constraints import Index, Stalled


class Sweep(Strategy):
    """Every point in random order, with the faster recipes first in case time runs out."""

    def _propose(self, history: History) -> Index | None:
        return history.fresh()


class Random(Sweep):
    """Takes several spaces in turn."""

    def _choose(self) -> History:
        return min(self._open, key=lambda history: len(history.seen))


class Exhaustive(Random):
    """Every point, in the space's own order."""

    @functools.cached_property
    def _orders(self) -> list[Iterator[Index]]:
        return [iter(history.grid) for history in self._histories]

    def _propose(self, history: History) -> Index | None:
        try:
            index = next((index for index in self._orders[history.number] if index not in history.seen), None)
        except Stalled:  # Its points are too far apart to list, but they can still be drawn.
            index = None
        return history.fresh() if index is None and history.grid.size is None else index
