"""Time several contenders fairly on one machine."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable, Mapping

_GLANCE = 0.02
_LONGEST_PAUSE = 1.0


def pause() -> None:
    """Wait until this process is idle. The threads of OpenBLAS and OpenMP spin for a while after a call."""
    deadline = time.perf_counter() + _LONGEST_PAUSE
    while time.perf_counter() < deadline:
        before = time.process_time()
        time.sleep(_GLANCE)
        if time.process_time() - before < 0.1 * _GLANCE:
            return


def alternate(
    contenders: Mapping[str, Callable[[], object]], *, rounds: int = 3, seconds: float = 0.08, patience: float = 1.0
) -> dict[str, float]:
    """Seconds for one call of each contender, which must have been called before and must wait for its own work.

    The contenders take turns, with a pause between them. A turn lasts about `seconds`, and gives the median of its
    calls. Each contender's best turn counts, since whatever else the machine does can only slow one down.
    A contender that has used up `patience` seconds sits out the remaining rounds.
    """
    best, used = dict.fromkeys(contenders, math.inf), dict.fromkeys(contenders, 0.0)
    for _ in range(rounds):
        for name, call in contenders.items():
            if used[name] < patience:
                pause()
                times = _turn(call, seconds)
                used[name] += sum(times)
                best[name] = min(best[name], statistics.median(times[1:] or times))  # The first wakes the threads.
    return best


def _turn(call: Callable[[], object], seconds: float) -> list[float]:
    times: list[float] = []
    spent = 0.0
    while spent < seconds or (len(times) < 3 and spent < 3 * seconds):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
        spent += times[-1]
    return times
