"""How the errors that a candidate causes become measurements."""

from loopwright.common.errors import BuildError, DeviceError, Rejected
from loopwright.search.measurement import Measurement
from loopwright.search.workers.device_client import NoWorker
from loopwright.search.workers.process import WorkerDied, WorkerLost, WorkerTimedOut

CandidateFault = (WorkerLost, BuildError, DeviceError, Rejected)


class OutOfTime(Exception):
    """The run's time ended during a measurement, which therefore says nothing."""


def as_failure(error: Exception, doing: str, limit: float) -> Measurement:
    if isinstance(error, NoWorker):
        raise error
    if isinstance(error, WorkerTimedOut):
        return Measurement("timeout", f"{doing} was still running after {limit:.3g} s", limit=limit)
    if isinstance(error, WorkerDied):
        return Measurement("crashed", f"{doing} {error}")
    if isinstance(error, DeviceError):
        return Measurement("crashed", str(error))
    return Measurement("rejected" if isinstance(error, Rejected) else "build_failed", str(error))


def is_lasting(found: Measurement) -> bool:
    """Whether it is worth storing. A kill from outside, or memory that others hold, says nothing about the code."""
    return not (found.status == "crashed" and ("SIGKILL" in found.reason or "out of memory" in found.reason))
