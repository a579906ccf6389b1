"""The one candidate that `dump` and `check` work on."""

import argparse
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from loopwright.backends.device import Device
from loopwright.backends.devices import resolve
from loopwright.backends.profiles import PROFILES
from loopwright.cli import subject as subjects
from loopwright.cli import values
from loopwright.cli.options import ARCH
from loopwright.cli.subject import Subject
from loopwright.common.errors import Error, InputError, Rejected, unknown
from loopwright.kernels.problem import recipes_for
from loopwright.search.checks.own_tolerance import as_tolerance
from loopwright.search.trial import BASELINE, plain
from loopwright.transforms.recipe import Recipe
from loopwright.transforms.schedule import Schedule
from loopwright.transforms.space import Space

_TRIES = 20
_GENERIC_GPU = Device(name="generic GPU", kind="gpu", compute_units=64, vector_bytes=16, warp_size=32)


@dataclass(frozen=True)
class Candidate:
    subject: Subject
    recipe: Recipe | None
    params: dict[str, Any]
    fixed: dict[str, Any]
    """Those of `params` that `--set` gave."""
    schedule: Schedule

    def to_dict(self, target: str) -> dict[str, Any]:
        return {
            "name": (self.subject.problem or self.schedule.program(target)).name,
            "recipe": self.recipe.name if self.recipe else BASELINE,
            "params": plain(self.params),
        }


def load(args: argparse.Namespace, named: str | None) -> Candidate:
    """For the device `named`, or else for a generic one."""
    overrides = values.pairs(args.set, "wg=64")
    is_plain = args.recipe == BASELINE
    subject = subjects.as_typed(args.kernel, args.settings)
    subject.tolerance = as_tolerance(args.tolerance)
    device = Device() if named is None else resolve(named)
    if not is_plain:
        subject.choose(args.recipe, args.space, device)
    recipe = None if is_plain else _pick(subject, device, overrides)
    if recipe is None and overrides:
        raise InputError("--set needs a recipe: add --recipe file.py:name")
    if named is None and subject.problem and recipe not in subject.problem.recipes(device):
        device = _GENERIC_GPU if recipe in subject.problem.gpu_recipes else device
        device = PROFILES[ARCH] if recipe in subject.problem.tensor_recipes else device

    schedule = subject.schedule(device)
    params: dict[str, Any] = {}
    if recipe:
        params, schedule = _apply(recipe, schedule, subject.space or recipe.space(schedule), overrides)
    return Candidate(subject, recipe, params, {name: params[name] for name in overrides}, schedule)


def _pick(subject: Subject, device: Device, overrides: dict[str, str]) -> Recipe | None:
    """The recipe asked for, or else the first that takes every parameter of `--set`."""
    if subject.recipe or not subject.problem:
        return subject.recipe
    recipes = list(dict.fromkeys(recipes_for(subject.problem, subject.schedule(device)) + subject.problem.recipes()))
    hint = " Sizes go before --set." if overrides.keys() & subject.problem.settings.keys() else ""
    complaint = f"no recipe takes {' with '.join(overrides)}."
    return subjects.first_taking(overrides, recipes, complaint, hint) if recipes else None


def _apply(
    recipe: Recipe, plain: Schedule, space: Space | None, overrides: dict[str, str]
) -> tuple[dict[str, Any], Schedule]:
    """Run `recipe` at the first point that it accepts once `overrides` are laid over it: starts, then its space."""
    axes = space.axes if space else {}
    takes = subjects.parameters(recipe)
    points = [start for start in recipe.starts(plain) if not space or start in space]
    if space and not points:
        points = list(itertools.islice(space, _TRIES)) or space.sample(1)
    points = points or [{}]
    for name in overrides:
        if name not in (known := {*takes, *axes, *points[0]}):
            raise InputError(f"{recipe.name} has {unknown('parameter', name, known)}")
    fixed = {name: _value(name, text, axes.get(name)) for name, text in overrides.items()}

    refusals = []
    for point in points:
        params = {**point, **fixed}
        if missing := [name for name, p in takes.items() if p.default is p.empty and name not in params]:
            raise InputError(f"{recipe.name} needs a value for {', '.join(missing)}: add --set {missing[0]}=VALUE")
        try:
            return params, recipe.schedule(plain, **params)
        except Rejected as refusal:
            refusals.append(f"{recipe.describe(params)} is rejected: {refusal}")
        except Exception as error:
            if isinstance(error, Error) or not space or params in space:
                raise
            raise InputError(
                f"{recipe.describe(params)} lies outside the recipe's space, and fails: {error}"
            ) from error
    raise InputError(refusals[0])


def _value(name: str, text: str, choices: Sequence[Any] | None) -> Any:
    """The value on the axis that `text` spells. A number or a shape may also lie off an axis of such values."""
    value = values.literal(text)
    if choices is None:
        return value
    choices = choices[:_TRIES] if isinstance(choices, range) else choices
    spelt = [choice for choice in choices if text in (str(choice), repr(choice))]
    if found := spelt or [choice for choice in choices if choice == value]:
        return found[0]
    if type(value) in (int, float, tuple) and any(type(choice) is type(value) for choice in choices):
        return value
    if type(value) is int and any(type(choice) is float for choice in choices):
        return float(value)
    shown = ", ".join(map(str, choices[:_TRIES])) + (", ..." if len(choices) >= _TRIES else "")
    raise InputError(f"{name} cannot be {text!r}. Its values are {shown}.")
