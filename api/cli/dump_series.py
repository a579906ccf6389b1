"""`loopwright dump --steps` and `--all`: the source after each step, and that of every candidate."""

import argparse
import inspect
import itertools
import json
import sys
from collections.abc import Callable
from typing import Any

from loopwright.backends.export.c_header import comment
from loopwright.cli.candidate import Candidate
from loopwright.common.errors import BuildError, IllegalStep, InputError, Rejected
from loopwright.search.trial import plain
from loopwright.transforms.idle import silently
from loopwright.transforms.schedule import Schedule
from loopwright.transforms.step import STEPS

MAX_CANDIDATES = 1000
_REFUSALS = (Rejected, IllegalStep, BuildError)


def texts(args: argparse.Namespace, chosen: Candidate, target: str, suffix: str) -> dict[str, str]:
    """The further files, by how their names end."""
    found: dict[str, str] = {}
    recipe, schedule = chosen.recipe, chosen.schedule
    stage = start = chosen.subject.schedule(schedule.device)
    points = _points(chosen, start) if args.all else []
    if args.steps:
        for number, step in enumerate((None, *schedule.steps)):
            title = f"After step {number}: {step}" if step else "Untransformed"
            with silently():
                stage = STEPS[step.name](stage, *step.args, **dict(step.kwargs)) if step else start
                try:
                    text = _source(title, stage, target)
                except _REFUSALS as error:
                    text = comment([title, f"There is no code yet: {error}"])
            found[f".step-{number:02}{suffix}"] = text
    if recipe and args.all:
        index = []
        for number, point in enumerate(points, 1):
            if sys.stderr.isatty():
                print(f"{number}/{len(points)}", end="\r", file=sys.stderr)
            reason = ""
            try:
                text = _source(recipe.describe(point), recipe.schedule(start, **point), target)
                found[f".candidate-{number:04}{suffix}"] = text
            except _REFUSALS as error:
                reason = str(error)
            index.append({"number": number, "params": plain(point), "reason": reason})
        listed = {"version": 1, "recipe": recipe.name, "candidates": index}
        found[".candidates.json"] = json.dumps(listed, indent=2) + "\n"
    return found


def _source(title: str, schedule: Schedule, target: str) -> str:
    return comment(title.splitlines()) + "\n" + schedule.code(target)


def _points(chosen: Candidate, start: Schedule) -> list[dict[str, Any]]:
    """The space, with the parameters of `--set` held at their values."""
    fixed, space = chosen.fixed, chosen.recipe and (chosen.subject.space or chosen.recipe.space(start))
    if not space:
        raise InputError("--all needs a recipe with a space: add --recipe or --space")
    for name, value in fixed.items():
        if name in space.axes and value in space.axes[name]:
            space = space.where(_equal_to(name, value))
    points: dict[str, dict[str, Any]] = {}
    for point in itertools.islice(space, 100 * MAX_CANDIDATES):
        points.setdefault(json.dumps(plain(point | fixed)), point | fixed)
        if len(points) > MAX_CANDIDATES:
            free = ", ".join(name for name, axis in space.axes.items() if name not in fixed and len(axis) > 1)
            raise InputError(f"--all writes at most {MAX_CANDIDATES} candidates. Use --set to fix some of {free}.")
    return list(points.values())


def _equal_to(name: str, value: Any) -> Callable[..., bool]:
    """A constraint, which names its axis by its signature."""

    def constraint(*given: Any, **named: Any) -> bool:
        return bool((*given, *named.values())[0] == value)

    constraint.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
        [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD)]
    )
    return constraint
