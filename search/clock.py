"""The limits on a run's time, and the account of where it went."""

import contextlib
import math
import time
from collections.abc import Iterator

PHASES = ("setup", "building", "checking", "timing", "finals", "other")


class Clock:
    def __init__(self, time_limit: float | None, timeout: float) -> None:
        self.time_limit = time_limit
        self.timeout = timeout
        """Seconds for one candidate to build, and as many again to run."""
        self.finals_seconds = 4.0 if time_limit is None else min(0.25 * time_limit, 1.5 + 0.04 * time_limit, 10)
        self.has_result = False
        """Whether an earlier search, at another size, has left something to return when the time is up."""
        self._began = self._mark = time.monotonic()
        self._spent = dict.fromkeys(PHASES, 0.0)
        self._phase = "other"

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._began

    @property
    def left(self) -> float:
        return math.inf if self.time_limit is None else self.time_limit - self.elapsed

    @property
    def left_to_search(self) -> float:
        return self.left - self.finals_seconds

    @property
    def edge_seconds(self) -> float:
        """For finding the inputs that reach the kernel's branches."""
        return min(max((self.time_limit or math.inf) / 4, 3.0), 60.0)

    def grace(self, limit: float) -> float:
        """The most seconds by which a busy machine may stretch a request's `limit`."""
        return max(0.0, min(10 * limit, self.left_to_search / 4 - limit))

    @contextlib.contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Charge the time inside to `name`. Within the finals, everything counts as finals."""
        outer = self._switch(self._phase if self._phase == "finals" else name)
        try:
            yield
        finally:
            self._switch(outer)

    def account(self) -> dict[str, float]:
        self._switch(self._phase)
        return dict(self._spent)

    def _switch(self, name: str) -> str:
        now, previous = time.monotonic(), self._phase
        self._spent[previous] += now - self._mark
        self._mark, self._phase = now, name
        return previous
