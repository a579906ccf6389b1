"""`loopwright dump --steps` and `--all`: the source after each step, and that of every candidate."""

import argparse
import inspect
import itertools
import json
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from loopwright.backends.export.c_header import comment
from loopwright.cli.candidate import Candidate
from loopwright.common.errors import BuildError, IllegalStep, InputError, Rejected
from loopwright.search.trial import plain
from loopwright.transforms.idle import silently
from loopwright.transforms.schedule import Schedule
from loopwright.transforms.step import STEPS

MAX_CANDIDATES = 1000


def texts(args: argparse.Namespace, chosen: Candidate, target: str, suffix: str) -> dict[str, str]:
    """The further files, by how their names end."""

    def source(title: str, make: Callable[[], Schedule]) -> tuple[str | None, str]:
        """The text, or why there is none."""
        try:
            return comment(title.splitlines()) + "\n" + make().code(target), ""
        except (Rejected, IllegalStep, BuildError) as error:
            return None, str(error)

    found: dict[str, str] = {}
    recipe, schedule = chosen.recipe, chosen.schedule
    start = chosen.subject.schedule(schedule.device)
    points = _points(chosen, start) if args.all else []
    if args.steps:
        with silently():
            stages = itertools.accumulate(
                schedule.steps, lambda s, step: STEPS[step.name](s, *step.args, **dict(step.kwargs)), initial=start
            )
            for number, (step, stage) in enumerate(zip((None, *schedule.steps), stages, strict=True)):
                title = f"After step {number}: {step}" if step else "Untransformed"
                text, reason = source(title, partial(_same, stage))
                found[f".step-{number:02}{suffix}"] = text or comment([title, f"There is no code yet: {reason}"])
    index = []
    for number, point in enumerate(points, 1):
        assert recipe is not None
        if sys.stderr.isatty():
            print(f"{number}/{len(points)}", end="\r", file=sys.stderr)
        text, reason = source(recipe.describe(point), partial(recipe.schedule, start, **point))
        index.append({"number": number, "params": plain(point), "reason": reason})
        if text:
            found[f".candidate-{number:04}{suffix}"] = text
    if recipe and args.all:
        found[".candidates.json"] = (
            json.dumps({"version": 1, "recipe": recipe.name, "candidates": index}, indent=2) + "\n"
        )
    return found


def _same(schedule: Schedule) -> Schedule:
    return schedule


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
