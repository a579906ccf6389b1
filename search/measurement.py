"""What was found out about one piece of code, whichever candidates share it."""

import enum
import math
import statistics
from dataclasses import dataclass
from typing import Literal

from loopwright.backends.resources import Resources

Status = Literal["ok", "rejected", "build_failed", "wrong", "crashed", "timeout"]


class Cause(enum.Enum):
    """The kind of a failure, where the search must know more than its status. The reason is only for people.

    The store holds their names.
    """

    INEXACT = "a number lies outside its tolerance"
    MISMATCH = "an element is wrong in a way that no tolerance would excuse"
    OVERRUN = "it wrote outside an array"
    CHANGED_INPUT = "it wrote to an input"
    FAR_BEHIND = "it was stopped before its timeout, since it could not win"
    FAULT = "it did what the processor forbids, such as reading memory that is not there"
    UNPROVEN = "the compiler, the driver or a worker gave up on it, as each also does when the machine is at fault"
    EXTERNAL = "it was killed from outside, or the machine lacked something"
    INTERNAL = "it met a bug in Loopwright"


@dataclass(frozen=True)
class Measurement:
    status: Status
    reason: str = ""
    samples: tuple[float, ...] = ()
    """Seconds, one for each timed run."""
    limit: float | None = None
    """For a timeout, the seconds that it was given."""
    resources: tuple[Resources, ...] = ()
    cause: Cause | None = None

    @property
    def is_lasting(self) -> bool:
        """Whether it is known to be true of the candidate, so that a later search need not find it again."""
        return self.cause not in (Cause.EXTERNAL, Cause.INTERNAL, Cause.UNPROVEN)

    @property
    def is_external(self) -> bool:
        return self.cause is Cause.EXTERNAL

    @property
    def seconds(self) -> float:
        return statistics.median(self.samples) if self.status == "ok" else math.inf

    @property
    def spread(self) -> float:
        """The interquartile range, as a fraction of the median."""
        if self.status != "ok" or len(self.samples) < 2:
            return 0.0
        low, middle, high = statistics.quantiles(self.samples, n=4, method="inclusive")
        return (high - low) / middle
