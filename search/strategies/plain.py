"""The strategies that take no notice of times within a space."""

import functools
from collections.abc import Iterator

from loopwright.search.strategies.base import Ledger, Strategy
from loopwright.transforms.constraints import Index, Stalled


class Sweep(Strategy):
    """Every point in random order, with the faster recipes first in case time runs out."""

    def _propose(self, ledger: Ledger) -> Index | None:
        return ledger.fresh()


class Random(Sweep):
    """Takes several spaces in turn."""

    def _choose(self) -> Ledger:
        return min(self._open, key=lambda ledger: len(ledger.seen))


class Exhaustive(Random):
    """Every point, in the space's own order."""

    @functools.cached_property
    def _orders(self) -> list[Iterator[Index]]:
        return [iter(ledger.grid) for ledger in self._ledgers]

    def _propose(self, ledger: Ledger) -> Index | None:
        try:
            index = next((index for index in self._orders[ledger.number] if index not in ledger.seen), None)
        except Stalled:  # Its points are too far apart to list, but they can still be drawn.
            index = None
        return ledger.fresh() if index is None and ledger.grid.size is None else index
