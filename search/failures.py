"""How the errors that a candidate causes become measurements."""

from loopwright.common.errors import BuildError, DeviceError, InternalError, OutOfMemory, Rejected
from loopwright.search.measurement import Cause, Measurement
from loopwright.search.workers.device_client import NoWorker
from loopwright.search.workers.process import WorkerDied, WorkerKilled, WorkerLost, WorkerTimedOut

CandidateFault = (WorkerLost, BuildError, DeviceError, Rejected)


class OutOfTime(Exception):
    """The run's time ended during a measurement, which therefore says nothing."""


def as_failure(error: Exception, doing: str, limit: float) -> Measurement:
    if isinstance(error, NoWorker):
        raise error
    if isinstance(error, WorkerTimedOut):
        return Measurement("timeout", f"{doing} was still running after {limit:.3g} s", limit=limit)
    if isinstance(error, WorkerDied | DeviceError):
        reason = f"{doing} {error}" if isinstance(error, WorkerDied) else str(error)
        is_external = isinstance(error, WorkerKilled | OutOfMemory)
        return Measurement("crashed", reason, cause=Cause.EXTERNAL if is_external else None)
    if isinstance(error, InternalError):
        return Measurement("build_failed", str(error), cause=Cause.INTERNAL)
    return Measurement("rejected" if isinstance(error, Rejected) else "build_failed", str(error))
