"""A user's own strategy, held to the same contract as the others."""

from collections.abc import Sequence
from typing import Any

from loopwright.common.errors import InputError
from loopwright.search.strategies.base import History, Point, Strategy
from loopwright.transforms.constraints import Index
from loopwright.transforms.space import Space

_REPEATS = 1000


class Custom(Strategy):
    """The starts go first and are told to it. A point that it repeats is answered from memory."""

    def __init__(
        self, own: Any, spaces: Sequence[Space], *, starts: Sequence[Point], budget: int | None, seed: int | None
    ) -> None:
        super().__init__(spaces, starts=starts, budget=budget, seed=seed)
        is_maker = isinstance(own, type) or (callable(own) and not hasattr(own, "ask"))
        self._own: Any = own(list(spaces), budget=budget, seed=seed) if is_maker else own
        if not all(callable(getattr(self._own, method, None)) for method in ("ask", "tell")):
            raise InputError(f"a strategy is a name, or has the methods ask(n) and tell(point, seconds): not {own!r}")

    def tell(self, point: Point, seconds: float) -> None:
        super().tell(point, seconds)
        self._own.tell(point, seconds)

    def _next(self) -> tuple[History, Index] | None:
        for _ in range(_REPEATS):
            points = list(self._own.ask(1))
            if not points:
                break
            if len(points) > 1:
                raise InputError(f"the strategy answered ask(1) with {len(points)} points")
            if not (found := self._locate(points[0])):
                raise InputError(f"the strategy proposed {points[0].params}, which is not in the space")
            history, index = found
            if index not in history.seen:
                return found
            if index in history.times:
                self._own.tell(points[0], history.times[index])
        return None
