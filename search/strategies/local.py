"""Hill climbing through neighbours."""

import functools

from loopwright.search.strategies.base import TOLERANCE, History, Strategy
from loopwright.transforms.constraints import Index

_FIRST = 5


class Local(Strategy):
    """Moves to the first neighbour that is over 3% faster. At a local optimum it starts again from random points."""

    @functools.cached_property
    def _climbs(self) -> list["_Climb"]:
        return [_Climb(0 if history.starts else _FIRST) for history in self._histories]

    def _propose(self, history: History) -> Index | None:
        climb = self._climbs[history.number]
        if climb.scouts <= 0:
            own = [index for index in history.ranked() if index not in climb.spent]
            centre = climb.centre
            if own and (centre not in history.times or _beats(history.times[own[0]], history.times[centre])):
                centre = own[0]
            elif centre is None and not history.times and history.starts:
                centre = history.starts[0]
            if centre is not None:
                climb.centre = centre
                near = [index for index in history.grid.neighbours(centre) if index not in history.seen]
                if near:
                    return min(near, key=lambda index: _distance(index, centre) * self._rng.random())
                climb.restart(history)
        climb.scouts -= 1
        return history.fresh()


class _Climb:
    def __init__(self, scouts: int) -> None:
        self.scouts = scouts
        """Random points still to try before climbing from the best of them."""
        self.centre: Index | None = None
        self.spent: set[Index] = set()
        """Points measured by earlier climbs."""

    def restart(self, history: History) -> None:
        self.scouts, self.centre, self.spent = _FIRST, None, set(history.times)


def _beats(seconds: float, other: float) -> bool:
    return seconds + TOLERANCE * abs(seconds) < other


def _distance(index: Index, other: Index) -> int:
    """Grows slowly with the length of the step, so that short steps tend to go first."""
    return sum(abs(a - b) for a, b in zip(index, other, strict=True)).bit_length()
