"""Strategies run on recorded timings, with no device."""

import math
import statistics
from collections import deque
from collections.abc import Sequence
from typing import Any

from loopwright.common.errors import InputError
from loopwright.search.recordings.reading import Recording
from loopwright.search.strategies import Point, make_strategy
from loopwright.search.trial import BASELINE, as_params
from loopwright.transforms.space import Space


class Replay:
    """The recorded points are the whole space, with one Space for each recipe."""

    def __init__(self, recording: Recording) -> None:
        numbers: dict[str, int] = {}
        self.times: dict[Point, float] = {}
        for row in recording.rows:
            if row.recipe != BASELINE:  # It is no point of any space. Of a point recorded twice, the later counts.
                self.times[Point(numbers.setdefault(row.recipe, len(numbers)), as_params(row.params))] = row.seconds
        self.optimum = min(self.times.values(), default=math.inf)
        if self.optimum == math.inf:
            raise InputError(f"{recording.title} has no candidate with a time, among {len(self.times)}")
        self.spaces = [Space.of([p.params for p in self.times if p.space == number]) for number in numbers.values()]

    def run(self, strategy: Any, budget: int, seed: int, pending: int = 1) -> list[float]:
        """The times of the points that `strategy` tries, in order. It is asked for `pending` ahead of what it hears."""
        search = make_strategy(strategy, self.spaces, budget=budget, seed=seed)
        untold: deque[Point] = deque()
        times: list[float] = []
        while True:
            if len(untold) < pending and len(times) + len(untold) < budget and (points := search.ask(1)):
                untold += points
            elif untold:
                times.append(self.times[untold[0]])
                search.tell(untold.popleft(), times[-1])
            else:
                return times

    def scores(self, runs: Sequence[Sequence[float]], marks: Sequence[int]) -> list[float]:
        """For each mark, the optimum's time over the best found by then, averaged over `runs`."""
        return [statistics.fmean(self.optimum / min(run[:mark], default=math.inf) for run in runs) for mark in marks]
