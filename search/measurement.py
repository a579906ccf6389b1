"""What was found out about one piece of code, whichever candidates share it."""

import math
import statistics
from dataclasses import dataclass
from typing import Literal

from loopwright.backends.resources import Resources

Status = Literal["ok", "rejected", "build_failed", "wrong", "crashed", "timeout"]


@dataclass(frozen=True)
class Measurement:
    status: Status
    reason: str = ""
    samples: tuple[float, ...] = ()
    """Seconds, one for each timed run."""
    limit: float | None = None
    """For a timeout, the seconds that it was given."""
    resources: tuple[Resources, ...] = ()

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
