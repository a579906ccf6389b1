"""A Result as text: the ranking, the failures and the winner."""

from __future__ import annotations

from typing import TYPE_CHECKING

from loopwright.cli.report import duration, figure, printable, table

if TYPE_CHECKING:
    from loopwright.search.result import Result, Trial

_REASON = 160


def summary(result: Result, title: str, top: int) -> str:
    reused = sum(trial.is_reused for trial in result.trials)
    tried = f"{len(result.trials)} candidate{'' if len(result.trials) == 1 else 's'} in {result.elapsed:.0f} s"
    tried += f" ({reused} already measured)" if reused else ""
    tried += f", checked against {result.checked_against}" if result.checked_against else ""
    heading = f"{title} on {result.device.name} ({result.device.id})\n{tried}.\n"
    if result.interrupted:
        heading += "Interrupted: this is the best so far.\n"
    notes = "".join(f"{note}\n" for note in result.notes)
    parts = [printable(heading), _ranking(result, top), *map(printable, (_failures(result), notes, _verdict(result)))]
    return "\n".join(part for part in parts if part)


def _ranking(result: Result, top: int) -> str:
    """The fastest few, then the best of every recipe that is not among them, the untransformed kernel included."""
    numbers = ["rank", "time", "spread", *([result.metric] if result.metric else []), "speed-up"]
    numbers += ["roofline"] if result.limit() else []
    rows = []
    recipes = set()
    for rank, trial in enumerate(result.ranking, 1):
        if rank <= top or trial.recipe not in recipes:
            rate, speedup = result.rate(trial), result.speedup(trial)
            row = [f"{'=' if trial in result.ties else ''}{rank}", duration(trial.seconds), _spread(trial)]
            row += ["-" if rate is None else figure(rate)] if result.metric else []
            row.append("-" if speedup is None else f"{figure(speedup)}x")
            row += [f"{result.fraction(trial):.0%}"] if result.limit() else []
            rows.append([*row, trial.label])
        recipes.add(trial.recipe)
    return table([*numbers, "candidate"], rows, right=numbers)


def _failures(result: Result) -> str:
    lines = []
    if result.baseline.status != "ok":
        lines.append(f"The untransformed kernel has no time ({result.baseline.status}): {_reason(result.baseline)}")
    if result.failures:
        lines.append(f"Failed: {', '.join(f'{count} {status}' for status, count in result.failures.items())}.")
    for status in result.failures:
        first = next(trial for trial in result.trials if trial.status == status)
        lines.append(f"  {status}, such as {first.label}: {_reason(first)}")
    return "".join(f"{line}\n" for line in lines)


def _verdict(result: Result) -> str:
    best = result.best
    facts = [duration(best.seconds) + (f" with a spread of {_spread(best)}" if best.runs > 1 else "")]
    if (rate := result.rate()) is not None:
        facts.append(f"{figure(rate)} {result.metric}")
    if limit := result.limit():
        facts.append(f"{result.fraction():.0%} of the {limit[1]} limit")
    if best is result.baseline:
        return f"Nothing beat the untransformed kernel: {', '.join(facts)}.\n"
    if (speedup := result.speedup()) is not None:
        facts.append(f"{figure(speedup)} times as fast as untransformed")
    ties = f" The timings cannot tell it from the {len(result.ties)} marked =." if result.ties else ""
    optimum = "is a local optimum, within 3%" if result.is_local_optimum else "has neighbours that were not tried"
    return f"Winner: {', '.join(facts)}.{ties}\nIt {optimum}.\n"


def _spread(trial: Trial) -> str:
    return f"{trial.spread:.1%}" if trial.runs > 1 else "-"


def _reason(trial: Trial) -> str:
    reason = " ".join(trial.reason.split())
    return reason if len(reason) <= _REASON else f"{reason[: _REASON - 3]}..."
