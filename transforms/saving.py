"""Steps as JSON and as Python."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import loopy as lp

from loopwright.backends.errors import InputError, unknown
from loopwright.transforms.step import STEPS, Step

if TYPE_CHECKING:
    from loopwright.transforms.schedule import Schedule

FORMAT, VERSION = "loopwright-recipe", 1


def to_json(steps: Sequence[Step]) -> str:
    def encoded(value: Any) -> Any:
        if getattr(lp, getattr(value, "__name__", ""), None) is value:
            return {"loopy": value.__name__}
        raise InputError(f"{value!r} cannot be saved as JSON")

    listed = [{"step": step.name, "args": step.args, "kwargs": dict(step.kwargs)} for step in steps]
    return json.dumps({"format": FORMAT, "version": VERSION, "steps": listed}, default=encoded)


def replay(s: Schedule, text: str | bytes) -> Schedule:
    for entry in json.loads(text)["steps"]:
        if entry["step"] not in STEPS or entry["step"] == "apply":
            raise InputError(unknown("step", entry["step"], STEPS))
        s = STEPS[entry["step"]](s, *entry["args"], **entry["kwargs"])
    return s


def to_python(steps: Sequence[Step]) -> str:
    imports = ["import loopy as lp"] * any(step.name == "apply" for step in steps) + ["import loopwright as lw"]
    body = [f"    s = s.{step}" for step in steps]
    return "\n".join([*imports, "", "", "@lw.recipe", "def tuned(s):", *body, "    return s", ""])
