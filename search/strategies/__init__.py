"""Strategies decide which points to try. They see only parameters and times, through `ask` and `tell`."""

from collections.abc import Callable, Sequence
from typing import Any

from loopwright.common.errors import InputError, unknown
from loopwright.search.strategies.base import Point, Strategy, total_size
from loopwright.search.strategies.custom import Custom
from loopwright.search.strategies.genetic import Genetic
from loopwright.search.strategies.local import Local
from loopwright.search.strategies.plain import Exhaustive, Random, Sweep
from loopwright.transforms.space import Space

__all__ = ["NAMES", "Genetic", "Point", "Strategy", "make_strategy"]


def _model(spaces: Sequence[Space], **options: Any) -> Strategy:
    """SciPy takes half a second to import, which the other strategies are spared, and builders need not wait for."""
    from loopwright.search.strategies.model import Model

    return Model(spaces, **options)


_BUILT_IN: dict[str, Callable[..., Strategy]] = {
    "exhaustive": Exhaustive,
    "genetic": Genetic,
    "local": Local,
    "model": _model,
    "random": Random,
}
NAMES = ("auto", *_BUILT_IN)


def make_strategy(
    strategy: Any,
    spaces: Sequence[Space],
    *,
    starts: Sequence[Point] = (),
    budget: int | None = None,
    seed: int | None = 0,
) -> Strategy:
    """Start a strategy on one space for each recipe.

    `strategy` is one of `NAMES`, or a user's own: an object with `ask` and `tell`, or a class or function that makes
    one from ``(spaces, *, budget, seed)``. `budget` is for planning: the caller decides when to stop. Starts that
    lie outside their space are passed over, and so is an empty space unless all are empty.
    """
    if not isinstance(strategy, str):
        return Custom(strategy, spaces, starts=starts, budget=budget, seed=seed)
    if strategy not in NAMES:
        raise InputError(unknown("strategy name", strategy, NAMES))
    if strategy == "auto":
        size = total_size(spaces)
        fits = budget is not None and size is not None and size <= budget
        return (Sweep if fits else _model)(spaces, starts=starts, budget=budget, seed=seed)
    return _BUILT_IN[strategy](spaces, starts=starts, budget=budget, seed=seed)
