"""The words and figures that the command line and the notebook share."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from loopwright.search.result import Result
    from loopwright.search.trial import Trial

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_LONGEST_TEXT = 300


def printable(text: str) -> str:
    """`text` with no character that a terminal would take as a command."""
    return _CONTROL.sub(lambda match: repr(match[0])[1:-1], text)


def shortened(text: str, length: int = _LONGEST_TEXT) -> str:
    text = " ".join(text.split())
    return text if len(text) <= length else f"{text[: length - 1]}…"


def counted(count: int, noun: str, plural: str = "s") -> str:
    return f"{count:,} {noun}{plural * (count != 1)}"


def settings(values: Mapping[str, object]) -> str:
    """As they are typed on the command line: ``m=512 layout=nt``."""
    return " ".join(f"{name}={value}" for name, value in values.items() if value is not None)


def keywords(params: Mapping[str, object]) -> str:
    """As they are typed in Python: ``wg=64, fetch='local'``."""
    return ", ".join(f"{name}={value!r}" for name, value in params.items())


def figure(number: float) -> str:
    """At least three significant digits, and no exponent."""
    return f"{number:.{0 if number >= 100 else 1 if number >= 10 else 2 if number >= 1 else 3}f}"


def duration(seconds: float, micro: str = "us") -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, micro)
    return f"{figure(seconds * scale)} {unit}"


def effort(result: Result) -> str:
    text = counted(len(result.trials), "candidate") + (f" in {result.elapsed:.0f} s" if result.elapsed else "")
    if reused := sum(trial.is_reused for trial in result.trials):
        text += f" ({reused:,} already measured)"
    return text + (f", checked against {result.checked_against}." if result.checked_against else ".")


def rates(result: Result) -> list[str]:
    """The winner's rate and its share of the roofline, where they are known."""
    facts = [] if (rate := result.rate()) is None else [f"{figure(rate)} {result.metric}"]
    if limit := result.limit():
        facts.append(share(result, f"{limit[1]} limit"))
    return facts


def share(result: Result, limit: str) -> str:
    """How the winner stands to the roofline, which must be known. A limit that it beats is no measure of it."""
    fraction = result.fraction() or 0.0
    return f"{fraction:.0%} of the {limit}" if fraction <= 1 else f"above the {limit}, even as measured again"


def ties(result: Result) -> str:
    return f" The timings cannot tell it from the {len(result.ties)} marked =." if result.ties else ""


def leaders(result: Result, top: int) -> dict[int, Trial]:
    """By rank: the fastest few, and the best of every recipe, the untransformed kernel included."""
    ranked = list(enumerate(result.ranking, 1))
    firsts = {trial.recipe: rank for rank, trial in reversed(ranked)}
    return {rank: trial for rank, trial in ranked if rank <= top or rank == firsts[trial.recipe]}


def standing(result: Result, rank: int, trial: Trial, micro: str = "us") -> dict[str, str]:
    """The numbers in one row of the ranking, by heading. Those that this result cannot give are left out."""
    rate, speedup, fraction = result.rate(trial), result.speedup(trial), result.fraction(trial)
    cells = {
        "rank": f"{'=' * (trial in result.ties)}{rank}",
        "time": duration(trial.seconds, micro),
        "spread": f"{trial.spread:.1%}" if trial.runs > 1 else "-",
        str(result.metric): None if rate is None else figure(rate),
        "speed-up": None if speedup is None else f"{figure(speedup)}x",
        "roofline": None if fraction is None else f"{fraction:.0%}" if fraction <= 1 else "above",
    }
    return {heading: cell for heading, cell in cells.items() if cell is not None}
