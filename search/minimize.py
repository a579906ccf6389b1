"""The strategies alone, on any function."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from loopwright.common.errors import InputError, check_count
from loopwright.search.strategies import Point, make_strategy
from loopwright.transforms.axis import plain
from loopwright.transforms.space import Space, grid_of

DEFAULT_BUDGET = 100
_MOST_EXHAUSTED = 10_000_000


class Evaluation(NamedTuple):
    params: dict[str, Any]
    seconds: float


@dataclass(frozen=True)
class Minimum:
    best: Evaluation
    trials: tuple[Evaluation, ...] = field(repr=False)
    """Every call of the objective, in order."""
    is_local_optimum: bool
    """Whether the best point, or one within 3% of it, had all its neighbours tried."""
    interrupted: bool = False


def minimize(
    objective: Callable[..., float],
    space: Space,
    *,
    strategy: Any = "auto",
    budget: int | None = None,
    seed: int | None = 0,
    starts: Iterable[Mapping[str, Any]] = (),
) -> Minimum:
    """Search `space` for the least `objective(**params)`, which returns seconds, or `inf` for a failure.

    The objective is called in this process, at most `budget` times and never twice at a point, beginning with
    `starts`. The default budget is 100, or the whole space for ``strategy="exhaustive"``. Ctrl-C returns the best
    so far.
    """
    if not callable(objective):
        raise InputError(f"the objective must be a function of the parameters, not {type(objective).__name__}")
    size = grid_of(space).size
    if budget is None:
        if strategy == "exhaustive" and (size is None or size > _MOST_EXHAUSTED):
            raise InputError("this space is too large to exhaust: give a budget, or use another strategy")
        budget = size if strategy == "exhaustive" else DEFAULT_BUDGET
    else:
        budget = check_count("budget", budget)
    starts = list(starts)
    for start in starts:
        if start not in space:
            raise InputError(f"the start {start!r} is not a point of {space!r}")
    search = make_strategy(strategy, [space], starts=[Point(0, dict(p)) for p in starts], budget=budget, seed=seed)

    trials: list[Evaluation] = []
    interrupted = False
    try:
        while len(trials) < (budget or 0) and (points := search.ask(1)):
            params = points[0].params
            value = objective(**params)
            seconds = plain(value) if isinstance(value, np.generic | np.ndarray) else value
            if not isinstance(seconds, int | float):
                raise InputError(f"the objective must return a number, or inf for a failure: at {params}, {value!r}")
            trials.append(Evaluation(params, float(seconds) if math.isfinite(seconds) else math.inf))
            search.tell(points[0], seconds)
    except KeyboardInterrupt:
        if all(trial.seconds == math.inf for trial in trials):
            raise
        interrupted = True
    if all(trial.seconds == math.inf for trial in trials):
        raise InputError(f"the objective failed at every one of the {len(trials)} points tried")
    return Minimum(min(trials, key=lambda trial: trial.seconds), tuple(trials), search.at_local_optimum(), interrupted)
