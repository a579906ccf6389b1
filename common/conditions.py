"""What a winner rests on, beyond the kernel itself. It goes wherever the winner's code does."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

TF32: Mapping[str, Any] = {"name": "tf32"}
"""``tolerance="tf32"``, as it is stored."""


@dataclass(frozen=True, kw_only=True)
class Conditions:
    """False where there are none. Assumptions on sizes are not here: the Program holds them, and calls check them."""

    independent: tuple[str, ...] = ()
    """The arrays promised to `assume_independent`. No call can check that."""
    fixed: Mapping[str, Any] = field(default_factory=dict, hash=False)
    """The arguments that became constants, with their values."""
    tolerance: Mapping[str, Any] | None = field(default=None, hash=False)
    """The user's, which it was checked with: ``relative`` and ``absolute``, ``function`` and ``digest``, or `TF32`."""

    def __bool__(self) -> bool:
        return bool(self.independent or self.fixed or self.tolerance)

    def __str__(self) -> str:
        """In brief, such as ``assume_independent("y"), n=100 only``."""
        parts = [spell_promise(self.independent)] if self.independent else []
        parts += [f"{name}={value} only" for name, value in self.fixed.items()]
        return ", ".join(parts + ([spell_tolerance(self.tolerance)] if self.tolerance else []))

    def sentences(self) -> list[str]:
        """One for each kind of condition, for those who will run the code."""
        said = []
        if self.independent:
            said.append(
                f"Right only if no iteration depends on another through {', '.join(self.independent)}, "
                f"as {spell_promise(self.independent)} promised. No call checks that."
            )
        if self.fixed:
            said.append(f"Right only at {', '.join(f'{name}={value}' for name, value in self.fixed.items())}.")
        if self.tolerance:
            meaning = ": products may round float32 factors to 10 bits of fraction" * (self.tolerance == TF32)
            said.append(f"Checked only to the user's {spell_tolerance(self.tolerance)}{meaning}.")
        return said

    def to_dict(self) -> dict[str, Any]:
        tolerance = None if self.tolerance is None else dict(self.tolerance)
        return {"independent": list(self.independent), "fixed": dict(self.fixed), "tolerance": tolerance}

    @classmethod
    def joined(cls, several: Iterable[Conditions]) -> Conditions:
        """All that the winners of one search rest on between them."""
        listed = list(several)
        return cls(
            independent=tuple(sorted({name for each in listed for name in each.independent})),
            fixed={name: value for each in listed for name, value in each.fixed.items()},
            tolerance=next((each.tolerance for each in listed if each.tolerance), None),
        )

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Conditions:
        """Raises `ValueError`, `TypeError` or `LookupError` for what `to_dict` cannot have given."""
        tolerance = None if stored["tolerance"] is None else dict(stored["tolerance"])
        if tolerance is not None and tolerance != TF32 and "function" not in tolerance:
            tolerance = {name: float(tolerance[name]) for name in ("relative", "absolute")}
        return cls(independent=tuple(map(str, stored["independent"])), fixed=dict(stored["fixed"]), tolerance=tolerance)

    @classmethod
    def from_steps(cls, steps: str | None) -> Conditions:
        """For a winner that was stored with no conditions: the promises that its steps, as JSON, spell out."""
        promises = (
            [step for step in json.loads(steps)["steps"] if step["step"] == "assume_independent"] if steps else []
        )
        names = _names_in([[step.get("args", []), step.get("kwargs", {})] for step in promises])
        return cls(independent=tuple(sorted({*names})))


NO_CONDITIONS = Conditions()


def _names_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield from value.replace(",", " ").split()
    elif isinstance(value, list | dict):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _names_in(part)


def spell_promise(arrays: Iterable[str]) -> str:
    return f'assume_independent("{",".join(arrays)}")'


def spell_tolerance(tolerance: Mapping[str, Any]) -> str:
    """As it is typed: ``tolerance=(0.001, 0)``."""
    if tolerance == TF32:
        return 'tolerance="tf32"'
    if "function" in tolerance:
        return f"tolerance={tolerance['function']}"
    return f"tolerance=({tolerance['relative']:g}, {tolerance['absolute']:g})"
