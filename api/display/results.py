"""A Result as HTML: the winner, the ranking and the failures."""

import contextlib
import sys
from collections.abc import Sequence

from markupsafe import Markup

from loopwright.backends.errors import Error
from loopwright.cli.report import figure
from loopwright.display import listings
from loopwright.display import markup as m
from loopwright.display.schedules import setting
from loopwright.search.result import Result, Trial, by_reason

_TOP = 8
_MOST_RANKED = 50
_MOST_REASONS = 8


def overview(result: Result) -> Markup:
    ranked = list(enumerate(result.ranking, 1))
    firsts = {trial.recipe: rank for rank, trial in reversed(ranked)}
    leaders = [(rank, trial) for rank, trial in ranked if rank <= _TOP or rank == firsts[trial.recipe]]
    others = [(rank, trial) for rank, trial in ranked[_TOP:_MOST_RANKED] if rank != firsts[trial.recipe]]
    more = f"{len(others)} more of the {len(ranked):,} that passed"
    return m.panel(
        m.title(result.name, setting(result.sizes, result.device)),
        m.paragraph(*_verdict(result)),
        m.paragraph(m.faint(_effort(result))),
        _ranking(result, leaders[:_MOST_RANKED]),
        m.folded(more, _ranking(result, others)) if others else None,
        *(m.paragraph(m.faint(m.shortened(note))) for note in result.notes),
        _failures(result),
        m.heading("To paste"),
        _to_paste(result.best),
    )


def _verdict(result: Result) -> list[object]:
    facts: list[object] = [m.tag("b", m.duration(result.best.seconds))]
    if (rate := result.rate()) is not None:
        facts.append(f"{figure(rate)} {result.metric}")
    if (fraction := result.fraction()) is not None and (limit := result.limit()):
        facts.append(f"{fraction:.0%} of the {limit[1]} limit")
    if result.best is result.baseline:
        return ["Nothing beat the untransformed kernel: ", m.joined(facts, ", "), "."]
    if (speedup := result.speedup()) is not None:
        facts.append(m.joined([m.tag("b", f"{figure(speedup)} times"), " as fast as untransformed"]))
    ties = f" The timings cannot tell it from the {len(result.ties)} marked =." if result.ties else ""
    return ["The best so far: " if result.interrupted else "Winner: ", m.joined(facts, ", "), ".", ties]


def _effort(result: Result) -> str:
    text = m.counted(len(result.trials), "candidate") + (f" in {result.elapsed:.0f} s" if result.elapsed else "")
    if reused := sum(trial.is_reused for trial in result.trials):
        text += f" ({reused:,} already measured)"
    text += f", checked against {result.checked_against}." if result.checked_against else "."
    return text + " The search was interrupted." * result.interrupted


def _ranking(result: Result, ranked: Sequence[tuple[int, Trial]]) -> Markup:
    def cells(rank: int, trial: Trial) -> dict[str, object]:
        rate, speedup, fraction = result.rate(trial), result.speedup(trial), result.fraction(trial)
        is_tied = trial in result.ties
        return {
            "rank": f"{'=' * is_tied}{rank}",
            "time": m.duration(trial.seconds),
            "spread": f"{trial.spread:.1%}" if trial.runs > 1 else "",
            result.metric or "rate": None if rate is None else figure(rate),
            "speed-up": None if speedup is None else f"{figure(speedup)}x",
            "roofline": None if fraction is None else f"{fraction:.0%}",
            "speed": m.meter(result.best.seconds / trial.seconds, m.GREEN if is_tied or rank == 1 else m.BLUE),
            "candidate": m.literal(m.shortened(trial.label)),
        }

    rows = [cells(rank, trial) for rank, trial in ranked]
    headings = [name for name, cell in rows[0].items() if cell is not None]
    return m.table(headings, ([row[name] for name in headings] for row in rows), right=headings[:-2])


def _failures(result: Result) -> Markup:
    parts = []
    if result.baseline.status != "ok":
        reason = m.shortened(result.baseline.reason)
        parts.append(m.paragraph(f"The untransformed kernel has no time ({result.baseline.status}): {reason}"))
    groups = by_reason(result.trials)
    rows: list[Sequence[object]] = [
        (f"{len(group):,}", group[0].status, m.shortened(group[0].reason), m.literal(m.shortened(group[0].label)))
        for group in groups[:_MOST_REASONS]
    ]
    if rest := groups[_MOST_REASONS:]:
        statuses = ", ".join(dict.fromkeys(group[0].status for group in rest))
        rows.append((f"{sum(map(len, rest)):,}", statuses, m.counted(len(rest), "other reason"), ""))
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
