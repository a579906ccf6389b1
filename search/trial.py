"""One candidate and what became of it."""

from __future__ import annotations

import functools
import math
import zlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from loopwright.backends.open_arrays import with_reaches
from loopwright.backends.program import Program
from loopwright.backends.resources import Resources
from loopwright.common.conditions import NO_CONDITIONS, Conditions
from loopwright.common.errors import InputError
from loopwright.search.measurement import Cause, Measurement, Status

if TYPE_CHECKING:
    import loopy as lp

    from loopwright.transforms.schedule import Schedule


BASELINE = "untransformed"
"""The recipe name of the baseline's Trial."""

PROVISIONAL = {"is_provisional": True}
"""Added to the ranking's entry of a winner whose rivals were not all tried, or failed in ways that may not last."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Trial:
    """One candidate and what became of it. An `ok` Trial can be called, and runs the very code that was checked."""

    recipe: str
    params: dict[str, Any]
    status: Status
    reason: str = ""
    """Why it failed. Empty when it is `ok`."""
    seconds: float = math.inf
    """The median time of one run on the device. Infinite unless it is `ok`."""
    spread: float = 0.0
    """The interquartile range of the runs, as a fraction of `seconds`."""
    runs: int = 0
    """How many timed runs `seconds` rests on."""
    is_finalist: bool = False
    """Whether it was checked at other sizes and timed again, in turn with its rivals."""
    is_reused: bool = False
    """Whether the measurement came from the store, or from an earlier candidate with the same code."""
    resources: tuple[Resources, ...] = ()
    """Registers, spills, shared memory and occupancy for each device function. Only CUDA's compiler reports them."""
    conditions: Conditions = NO_CONDITIONS
    """What it rests on: promises, fixed sizes and the user's tolerance."""

    _cause: Cause | None = field(default=None, repr=False)
    _packed_program: bytes | None = field(default=None, repr=False)
    _make_schedule: Callable[[], Schedule] | None = field(default=None, repr=False)
    _compile: Callable[[Program], Callable[..., dict[str, Any]]] | None = field(default=None, repr=False)

    @property
    def label(self) -> str:
        """Such as ``staged(wg=64, stage=True)``."""
        return BASELINE if self.recipe == BASELINE else f"{self.recipe}({', '.join(self._keywords())})"

    @property
    def line(self) -> str:
        """Python to paste, which applies this candidate to a kernel `knl`."""
        if self.recipe == BASELINE:
            return "knl  # untransformed"
        return f"knl = {self.recipe}({', '.join(['knl', *self._keywords()])})"

    @functools.cached_property
    def schedule(self) -> Schedule | None:
        """None if the recipe did not finish. It is made on first use, so that a long search holds no kernels."""
        return self._make_schedule() if self._make_schedule else None

    @property
    def kernel(self) -> lp.TranslationUnit | None:
        """The transformed loopy kernel, or None if the recipe did not finish."""
        return None if self.schedule is None else self.schedule.kernel

    @property
    def program(self) -> Program | None:
        """None if no code was generated."""
        return None if self._packed_program is None else unpack_program(self._packed_program)

    @property
    def source(self) -> str | None:
        program = self.program
        return None if program is None else program.source

    def __call__(self, /, **arguments: Any) -> dict[str, Any]:
        """Run it, and return the outputs by name. NumPy in, NumPy out; device arrays in, device arrays out."""
        return self._compiled(**arguments)

    @functools.cached_property
    def _compiled(self) -> Callable[..., dict[str, Any]]:
        program = self.program
        if self.status != "ok" or program is None or self._compile is None:
            raise InputError(f"{self.label} cannot be called: its status is {self.status} ({self.reason})")
        # An old pickle's program does not say how far it reaches into arrays with no shape.
        if any(array.shape is None and array.reach is None for array in program.arrays) and self.schedule:
            arrays = self.schedule.program(program.target).arrays
            program = with_reaches(program, {array.name: array.reach for array in arrays if array.reach})
        return self._compile(program)

    def _keywords(self) -> list[str]:
        return [f"{name}={value!r}" for name, value in self.params.items()]

    def to_dict(self) -> dict[str, Any]:
        """Plain data for JSON. `seconds` is None for a failure."""
        return {
            "recipe": self.recipe,
            "params": plain(self.params),
            "status": self.status,
            "reason": self.reason,
            "seconds": self.seconds if self.status == "ok" else None,
            "spread": self.spread,
            "runs": self.runs,
            "is_finalist": self.is_finalist,
            "is_reused": self.is_reused,
            "resources": [asdict(used) for used in self.resources],
            "conditions": self.conditions.to_dict(),
            "line": self.line,
        }

    def __repr__(self) -> str:
        outcome = f"{self.seconds * 1e3:.4g} ms" if self.status == "ok" else f"{self.status}: {self.reason}"
        outcome += f", with {self.conditions}" if self.conditions and self.status == "ok" else ""
        return f"<Trial {self.label}: {outcome}>"


def measured(found: Measurement) -> dict[str, Any]:
    """The fields of a Trial that a measurement sets."""
    fields = {name: getattr(found, name) for name in ("status", "reason", "seconds", "spread")} | {
        "_cause": found.cause
    }
    return fields | {"runs": len(found.samples)} | ({"resources": found.resources} if found.resources else {})


def as_finalist(trial: Trial, digest: str | None, is_tied: bool = False) -> dict[str, Any]:
    """An entry of a stored ranking. See `PROVISIONAL` for one more key."""
    fields = {name: getattr(trial, name) for name in ("recipe", "params", "seconds", "spread", "runs")}
    return fields | {"program": digest, "is_tied": is_tied, "conditions": trial.conditions.to_dict()}


def may_not_last(trial: Trial) -> bool:
    """Whether it is a failure that the next search tries again."""
    return not Measurement(trial.status, cause=trial._cause).is_lasting


def by_reason(trials: Iterable[Trial]) -> list[list[Trial]]:
    """The failures in groups, the largest first. Reasons that differ only in their numbers count as one."""
    groups: dict[tuple[str, str], list[Trial]] = {}
    for trial in trials:
        if trial.status != "ok":
            groups.setdefault((trial.status, "".join(filter(str.isalpha, trial.reason))[:80]), []).append(trial)
    return sorted(groups.values(), key=len, reverse=True)


def plain(value: Any) -> Any:
    """`value` as JSON can hold it. What JSON has no form for becomes its `repr`."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if value is None or isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    return repr(value)


def spelt(values: Mapping[str, Any]) -> str:
    """Such as ``m=512 layout=nt``."""
    return " ".join(f"{name}={value}" for name, value in values.items())


def as_params(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Parameters read from JSON, which has turned tuples into lists, as values that a space can hold."""

    def frozen(value: Any) -> Any:
        if isinstance(value, Mapping):
            return tuple((name, frozen(part)) for name, part in sorted(value.items()))
        return tuple(map(frozen, value)) if isinstance(value, list) else value

    return {name: frozen(value) for name, value in stored.items()}


def pack_program(program: Program) -> bytes:
    """Compressed JSON: a few kilobytes, so that every Trial can keep its code."""
    return zlib.compress(program.to_json().encode())


def unpack_program(packed: bytes) -> Program:
    return Program.from_json(zlib.decompress(packed).decode())
