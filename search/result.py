"""What a search hands back: a Trial for each candidate, and the Result that ranks them."""

from __future__ import annotations

import functools
import math
import os
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

import numpy as np

from loopwright.backends.device import Device
from loopwright.common.errors import Error
from loopwright.common.views import Displayed, from_extra
from loopwright.search.clock import Clock
from loopwright.search.recordings import writing
from loopwright.search.recordings.reading import Recording, Row
from loopwright.search.trial import Trial, plain

RESULT_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class Progress:
    """What `progress=` is told after each finished trial, the baseline included."""

    trial: Trial
    best: Trial | None
    """The fastest so far. None until one is `ok`."""
    done: int
    """Candidates finished, not counting the baseline."""
    budget: int | None
    """The most candidates that this run will try, where that is known."""
    elapsed: float
    time_limit: float | None

    @property
    def fraction(self) -> float:
        """How much of the run is over, by its budget or its time limit, whichever is further spent."""
        by_count = self.done / self.budget if self.budget else 0.0
        return min(1.0, max(by_count, self.elapsed / self.time_limit if self.time_limit else 0.0))


ProgressCallback = Callable[[Progress], object]


@dataclass(frozen=True, kw_only=True, eq=False)
class Result(Displayed):
    name: str
    sizes: Mapping[str, int]
    device: Device
    best: Trial
    """The winner. It is the baseline when nothing beat that."""
    baseline: Trial
    """The untransformed kernel. Its status is `timeout` if it was cut short."""
    trials: tuple[Trial, ...]
    """The candidates in the order proposed. The baseline is not among them."""
    ties: tuple[Trial, ...] = ()
    """The other finalists that the timings cannot tell from `best`."""
    is_local_optimum: bool = False
    """Whether the winner, or a candidate within 3% of it, had all its neighbours tried."""
    checked_against: str = ""
    """In words, such as ``the reference``."""
    flops: int | None = None
    bytes: int | None = None
    metric: Literal["GFLOP/s", "GB/s"] | None = None
    dtype: str = "float32"
    """Of the arithmetic."""
    notes: tuple[str, ...] = ()
    """What the user should know: the winner's conditions, what the checks missed, and what held the search back."""
    interrupted: bool = False
    """Whether Ctrl-C, or the loss of the cluster, ended the search."""
    elapsed: float = 0.0
    time_spent: Mapping[str, float] = field(default_factory=dict)
    """`elapsed` by phase, in seconds: ``setup``, ``building``, ``checking``, ``timing``, ``finals``, ``other``."""

    @property
    def ranking(self) -> list[Trial]:
        """Every `ok` trial and the baseline: the winner, the other finalists, then the rest, each fastest first."""
        passed = [trial for trial in (self.baseline, *self.trials) if trial.status == "ok"]
        return sorted(passed, key=lambda trial: (trial is not self.best, not trial.is_finalist, trial.seconds))

    @property
    def failures(self) -> dict[str, int]:
        """How many candidates failed, by status, the commonest first."""
        return dict(Counter(trial.status for trial in self.trials if trial.status != "ok").most_common())

    def speedup(self, trial: Trial | None = None) -> float | None:
        """How many times faster than the baseline `trial` is (by default the winner). None if either has no time."""
        trial = trial or self.best
        return self.baseline.seconds / trial.seconds if trial.status == self.baseline.status == "ok" else None

    def rate(self, trial: Trial | None = None) -> float | None:
        """The speed of `trial` (by default the winner) in `metric`. None where that is unknown."""
        trial = trial or self.best
        work = self.flops if self.metric == "GFLOP/s" else self.bytes
        return work / trial.seconds / 1e9 if self.metric and work is not None and trial.status == "ok" else None

    def limit(self) -> tuple[float, str] | None:
        """The least seconds that the device's roofline allows, and what sets that: ``arithmetic`` or ``memory``.

        Its first use on a device measures the roofline, and a trial that beats it has it measured again. None where
        that cannot be done, as for a cluster's device.
        """
        return self._limit

    @functools.cached_property
    def _limit(self) -> tuple[float, str] | None:
        from loopwright.backends.devices import list_devices
        from loopwright.backends.portfolio import is_alike
        from loopwright.kernels.peaks import measured_again, roofline, stored

        def is_here() -> bool:
            return any(is_alike(self.device, device) for device in list_devices())

        if self.bytes is None or self.device.kind == "simulator":
            return None
        work = self.flops or 0, self.bytes, self.dtype
        try:
            peaks = stored(self.device) or (roofline(self.device) if is_here() else None)
            if peaks and any(trial.seconds < peaks.limit(*work)[0] for trial in self.ranking):
                peaks = measured_again(self.device) if is_here() else None
            return peaks.limit(*work) if peaks else None
        except Error:
            return None

    def fraction(self, trial: Trial | None = None) -> float | None:
        """The speed of `trial` (by default the winner) as a fraction of the roofline.

        It is over 1 only if the roofline, measured again, is still no limit for this kernel.
        """
        trial, limit = trial or self.best, self.limit()
        return limit[0] / trial.seconds if limit and trial.status == "ok" else None

    def to_dataframe(self) -> Any:
        """A pandas table: the baseline in row 0, then the candidates in order, with a column for each parameter.

        A parameter that has the name of another column gets the prefix ``param_``. A failure's figures are NaN.
        """
        trials = (self.baseline, *self.trials)
        columns: dict[str, Any] = {
            "status": [trial.status for trial in trials],
            "seconds": [trial.seconds if trial.status == "ok" else math.nan for trial in trials],
            "spread": [trial.spread if trial.status == "ok" else math.nan for trial in trials],
            "speedup": np.array([self.speedup(trial) for trial in trials], float),
            "rate": np.array([self.rate(trial) for trial in trials], float),
            "roofline": np.array([self.fraction(trial) for trial in trials], float),
            "is_best": [trial is self.best for trial in trials],
            "is_tied": [trial in self.ties for trial in trials],
            "reason": [trial.reason for trial in trials],
        }
        pandas = from_extra("pandas")
        names = dict.fromkeys(name for trial in trials for name in trial.params)
        first = {"recipe": [trial.recipe for trial in trials]}
        for name in names:
            heading = name
            while heading in columns or heading in first or (heading != name and heading in names):
                heading = f"param_{heading}"
            first[heading] = pandas.Series([trial.params.get(name) for trial in trials], dtype=object).convert_dtypes()
        return pandas.DataFrame(first | columns)

    def save(self, path: str | os.PathLike[str], format: str | None = None) -> None:
        """Write the trials as ``json``, ``csv`` or ``t4``. By default the file's name says which."""
        writing.write([recording_of(self)], path, format)

    def to_dict(self) -> dict[str, Any]:
        """Plain data for JSON, with a `version`."""

        def rated(trial: Trial) -> dict[str, Any]:
            figures = {"rate": self.rate(trial), "speedup": self.speedup(trial), "roofline": self.fraction(trial)}
            return trial.to_dict() | figures

        return {
            "version": RESULT_VERSION,
            "name": self.name,
            "sizes": plain(self.sizes),
            "device": plain(asdict(self.device)),
            "best": rated(self.best),
            "baseline": rated(self.baseline),
            "ties": [rated(trial) for trial in self.ties],
            "trials": [rated(trial) for trial in self.trials],
            "failures": self.failures,
            "is_local_optimum": self.is_local_optimum,
            "checked_against": self.checked_against,
            "flops": self.flops,
            "bytes": self.bytes,
            "metric": self.metric,
            "notes": list(self.notes),
            "interrupted": self.interrupted,
            "elapsed": self.elapsed,
            "time_spent": dict(self.time_spent),
        }

    def __repr__(self) -> str:
        return (
            f"<Result {self.name} on {self.device.name}: {self.best.label} in {self.best.seconds * 1e3:.4g} ms, "
            f"the best of {len(self.trials)} candidates and the baseline>"
        )


def progress_at(clock: Clock, trial: Trial, best: Trial | None, done: int, budget: int | None = None) -> Progress:
    return Progress(
        trial=trial, best=best, done=done, budget=budget, elapsed=clock.elapsed, time_limit=clock.time_limit
    )


def recording_of(result: Result) -> Recording:
    rows = [
        Row(trial.recipe, plain(trial.params), trial.status, trial.seconds, trial.reason)
        for trial in (result.baseline, *result.trials)
    ]
    return Recording(result.name, result.device.name, plain(result.sizes), rows)


def home_of(spec: Any, device: Device) -> Any:
    """Where a winner runs: on the user's own queue or context if `spec` is one, and else on the `device` it named."""
    return device if spec is None or isinstance(spec, str) else spec
