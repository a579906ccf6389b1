"""How errors become measurements, and what the user is told of those that failed."""

from collections import Counter
from collections.abc import Sequence

from loopwright.common.errors import BuildError, DeviceError, DeviceLost, InternalError, OutOfResources, Rejected
from loopwright.search.measurement import Cause, Measurement
from loopwright.search.trial import Trial, by_reason
from loopwright.search.workers.control import blame_machine
from loopwright.search.workers.device_client import NoWorker
from loopwright.search.workers.process import WorkerDied, WorkerFaulted, WorkerKilled, WorkerLost, WorkerTimedOut

CandidateFault = (WorkerLost, BuildError, DeviceError, Rejected)


class OutOfTime(Exception):
    """The run's time ended during a measurement, which therefore says nothing."""


class FailedControl(OutOfResources):
    """From a cluster's node. The arguments are the error that a candidate met, and how the control failed after it."""


class FailureWarning(UserWarning):
    """It repeats one of the result's notes, which a script might never look at."""


def as_failure(error: Exception, doing: str, limit: float) -> Measurement:
    """Only a timeout, a rejection and a fault of the running code can last. The rest are cheap to try again."""
    if isinstance(error, NoWorker):
        raise error
    if isinstance(error, FailedControl):
        return blame_machine(as_failure(error.args[0], doing, limit), error.args[1])
    if isinstance(error, WorkerTimedOut):
        return Measurement("timeout", f"{doing} was still running after {limit:.3g} s", limit=limit)
    if isinstance(error, WorkerDied | DeviceError):
        reason = f"{doing} {error}" if isinstance(error, WorkerDied) else str(error)
        cause = Cause.FAULT if isinstance(error, WorkerFaulted | DeviceLost) else Cause.UNPROVEN
        is_external = isinstance(error, WorkerKilled | OutOfResources)
        return Measurement("crashed", reason, cause=Cause.EXTERNAL if is_external else cause)
    if isinstance(error, Rejected):
        return Measurement("rejected", str(error))
    cause = Cause.INTERNAL if isinstance(error, InternalError) else Cause.UNPROVEN
    return Measurement("build_failed", str(error), cause=cause)


def count_reasons(trials: Sequence[Trial]) -> str:
    """For a search in which all of `trials` failed."""
    groups = by_reason(trials)
    lines = [f"all {len(trials)} candidates failed:" if len(trials) > 1 else "the only candidate failed:"]
    for group in groups[:4]:
        lines.append(f"  {len(group)} {group[0].status}, such as {_example(group[0])}")
    rest = Counter(trial.status for group in groups[4:] for trial in group)
    if rest:
        lines.append(f"  for other reasons, {', '.join(f'{count} {status}' for status, count in rest.items())}")
    return "\n".join(lines)


def failure_notes(failed: Sequence[Trial], *, are_all: bool) -> list[str]:
    """What the user must hear of the failures: that they `are_all` there was, or that the machine caused some."""
    notes = [f"The untransformed kernel is the winner, since {count_reasons(failed)}"] if failed and are_all else []
    if external := [trial for trial in failed if trial._cause is Cause.EXTERNAL]:
        notes.append(
            f"The machine, and not the code, made {len(external)} of the trials fail. The next search tries them "
            f"again. One was {_example(external[0])}"
        )
    return notes


def _example(trial: Trial) -> str:
    reason = trial.reason.partition("\n")[0][:300]
    return f"{trial.label}: {reason}"
