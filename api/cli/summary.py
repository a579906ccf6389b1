"""A Result as text: the ranking, the failures and the winner."""

from loopwright import wording
from loopwright.cli.report import table
from loopwright.search.result import Result
from loopwright.wording import duration, figure, printable, shortened

_REASON = 160


def summary(result: Result, title: str, top: int) -> str:
    heading = f"{title} on {result.device.name} ({result.device.id})\n{wording.effort(result)}\n"
    if result.interrupted:
        heading += "Interrupted: this is the best so far.\n"
    notes = "".join(f"{note}\n" for note in result.notes)
    parts = [printable(heading), _ranking(result, top), *map(printable, (_failures(result), notes, _verdict(result)))]
    return "\n".join(part for part in parts if part)


def _ranking(result: Result, top: int) -> str:
    rows = [(wording.standing(result, rank, trial), trial) for rank, trial in wording.leaders(result, top).items()]
    numbers = list(rows[0][0])
    return table([*numbers, "candidate"], ([*cells.values(), trial.label] for cells, trial in rows), right=numbers)


def _failures(result: Result) -> str:
    lines = []
    if result.baseline.status != "ok":
        reason = shortened(result.baseline.reason, _REASON)
        lines.append(f"The untransformed kernel has no time ({result.baseline.status}): {reason}")
    if result.failures:
        lines.append(f"Failed: {', '.join(f'{count} {status}' for status, count in result.failures.items())}.")
    for status in result.failures:
        first = next(trial for trial in result.trials if trial.status == status)
        lines.append(f"  {status}, such as {first.label}: {shortened(first.reason, _REASON)}")
    return "".join(f"{line}\n" for line in lines)


def _verdict(result: Result) -> str:
    best = result.best
    spread = f" with a spread of {best.spread:.1%}" if best.runs > 1 else ""
    facts = [duration(best.seconds) + spread, *wording.rates(result)]
    if best is result.baseline:
        return f"Nothing beat the untransformed kernel: {', '.join(facts)}.\n"
    if (speedup := result.speedup()) is not None:
        facts.append(f"{figure(speedup)} times as fast as untransformed")
    optimum = "is a local optimum, within 3%" if result.is_local_optimum else "has neighbours that were not tried"
    return f"Winner: {', '.join(facts)}.{wording.ties(result)}\nIt {optimum}.\n"
