"""The finals. The fastest of many noisy timings is partly luck, so the leaders are timed again, in turn."""

import math
from collections.abc import Mapping, Sequence

from loopwright.search.clock import Clock
from loopwright.search.measurer import Measurer
from loopwright.search.strategies.base import TOLERANCE, Point
from loopwright.search.trial import Trial
from loopwright.search.trial_log import BASELINE_NUMBER, Entry, TrialLog
from loopwright.transforms.space import Space

_FINALISTS = 5
_CONTENDS_WITHIN = 1.3
_ROUNDS = 3
_RACE_SECONDS = 1.0
_LEAST_TIE = 0.02


def hold_finals(log: TrialLog, measurer: Measurer, clock: Clock) -> None:
    """Another round follows if the winner has slipped behind the first timing of one that was left out."""
    finalists: dict[str | None, Entry] = {}
    for _ in range(_ROUNDS):
        if not _add_finalists(log, measurer, clock, finalists):
            return
        one_turn = sum(entry.trial.seconds for entry in finalists.values())
        # A slow kernel times steadily, and a very slow baseline must not be waited for again.
        is_slow = one_turn > (0.1 if len(finalists) == 1 else max(clock.finals_seconds, 0.5))
        if is_slow and (measurer.has_one_device or len(finalists) == 1):
            return
        programs = [program for entry in finalists.values() if (program := entry.trial.program)]
        results = measurer.race(programs, max(_RACE_SECONDS, min(6 * one_turn, clock.finals_seconds)))
        if results is None:  # One of them crashed or hung this time. Find it, and start again without it.
            for program in programs:
                if (found := measurer.measure_again(program)).status != "ok":
                    log.revise(program.digest(), found)
            finalists.clear()
            continue
        for digest, found in results.items():
            log.revise(digest, found)
        if log.passed()[0].trial.is_finalist or clock.left < _RACE_SECONDS:
            return


def _add_finalists(log: TrialLog, measurer: Measurer, clock: Clock, finalists: dict[str | None, Entry]) -> bool:
    """Add the leaders that are right at other sizes too, and say whether there were any."""
    added = 0
    baseline = log.entries[BASELINE_NUMBER]
    for entry in log.passed():
        lead = min((rival.trial.seconds for rival in finalists.values()), default=math.inf)
        if entry.trial.seconds > _CONTENDS_WITHIN * lead:
            break
        is_full = added >= _FINALISTS or (finalists and clock.left < min(_RACE_SECONDS, clock.finals_seconds / 2))
        program = entry.trial.program
        if entry.digest in finalists or program is None or (is_full and entry is not baseline):
            continue
        if (verdict := measurer.verify(program)).status == "ok":
            finalists[entry.digest] = entry
            added += 1
        else:
            log.revise(entry.digest, verdict)
    return added > 0


def is_local_optimum(best: Trial, trials: Mapping[Point, Trial], spaces: Sequence[Space]) -> bool:
    """Whether `best`, or a candidate within 3% of it, had all its neighbours tried."""
    return any(
        all(Point(point.space, near) in trials for near in spaces[point.space].neighbours(point.params))
        for point, trial in trials.items()
        if trial.seconds <= (1 + TOLERANCE) * best.seconds
    )


def ties(best: Trial, others: list[Trial]) -> tuple[Trial, ...]:
    """The finalists whose medians lie within two standard errors of the winner's, or within 2%."""

    def error(trial: Trial) -> float:
        return 0.93 * trial.spread / math.sqrt(trial.runs)  # Of a median, from the interquartile range.

    return tuple(
        trial
        for trial in others
        if trial.is_finalist
        and trial is not best
        and trial.seconds / best.seconds - 1 <= max(_LEAST_TIE, 2 * math.hypot(error(trial), error(best)))
    )
