"""A Result as HTML: the winner, the ranking and the failures."""

import contextlib
import sys
from collections.abc import Sequence

from markupsafe import Markup

from loopwright import wording
from loopwright.common.errors import Error
from loopwright.display import listings
from loopwright.display import markup as m
from loopwright.display.schedules import setting
from loopwright.search.result import Result
from loopwright.search.trial import Trial, by_reason
from loopwright.wording import counted, figure, shortened

_TOP = 8
_MOST_RANKED = 50
_MOST_REASONS = 8


def overview(result: Result) -> Markup:
    leaders, passed = wording.leaders(result, _TOP), result.ranking
    others = [(rank, trial) for rank, trial in enumerate(passed[:_MOST_RANKED], 1) if rank not in leaders]
    more = f"{len(others)} more of the {len(passed):,} that passed"
    return m.panel(
        m.title(result.name, setting(result.sizes, result.device)),
        m.paragraph(*_verdict(result)),
        m.paragraph(m.faint(wording.effort(result), " The search was interrupted." * result.interrupted)),
        _ranking(result, list(leaders.items())[:_MOST_RANKED]),
        m.folded(more, _ranking(result, others)) if others else None,
        *(m.paragraph(m.faint(shortened(note))) for note in result.notes),
        _failures(result),
        m.heading("To paste"),
        _to_paste(result.best),
    )


def _verdict(result: Result) -> list[object]:
    facts = [m.tag("b", m.duration(result.best.seconds)), *wording.rates(result)]
    if result.best is result.baseline:
        return ["Nothing beat the untransformed kernel: ", m.joined(facts, ", "), "."]
    if (speedup := result.speedup()) is not None:
        facts.append(m.joined([m.tag("b", f"{figure(speedup)} times"), " as fast as untransformed"]))
    start = "The best so far: " if result.interrupted else "Winner: "
    return [start, m.joined(facts, ", "), ".", wording.ties(result)]


def _ranking(result: Result, ranked: Sequence[tuple[int, Trial]]) -> Markup:
    rows = []
    for rank, trial in ranked:
        numbers = wording.standing(result, rank, trial, m.MICRO)
        bar = m.meter(result.best.seconds / trial.seconds, m.GREEN if trial in result.ties or rank == 1 else m.BLUE)
        rows.append([*numbers.values(), bar, m.literal(shortened(trial.label))])
    return m.table([*numbers, "speed", "candidate"], rows, right=numbers)


def _failures(result: Result) -> Markup:
    parts = []
    if result.baseline.status != "ok":
        reason = shortened(result.baseline.reason)
        parts.append(m.paragraph(f"The untransformed kernel has no time ({result.baseline.status}): {reason}"))
    groups = by_reason(result.trials)
    rows: list[Sequence[object]] = [
        (f"{len(group):,}", group[0].status, shortened(group[0].reason), m.literal(shortened(group[0].label)))
        for group in groups[:_MOST_REASONS]
    ]
    if rest := groups[_MOST_REASONS:]:
        statuses = ", ".join(dict.fromkeys(group[0].status for group in rest))
        rows.append((f"{sum(map(len, rest)):,}", statuses, counted(len(rest), "other reason"), ""))
    if rows:
        parts += [m.heading("Failures"), m.table(["count", "status", "reason", "such as"], rows, right=["count"])]
    return m.joined(parts)


def _to_paste(trial: Trial) -> Markup:
    """The recipe is called by name if the notebook has that name. Otherwise its steps are spelt out."""
    line, steps = listings.listing(trial.line, "python"), None
    with contextlib.suppress(Error):  # A step may apply a function that another process cannot import.
        if trial.schedule is not None and trial.schedule.steps:
            steps = listings.listing(f"{trial.schedule.to_python()}\n\nknl = tuned(knl)", "python")
    if steps and hasattr(sys.modules["__main__"], trial.recipe):
        return line + m.folded("Or its steps, as a recipe of their own", steps)
    return steps or line
