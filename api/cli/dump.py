"""`loopwright dump`."""

from __future__ import annotations

import argparse
import contextlib
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from loopwright.backends.errors import Error, InputError, Rejected, unknown
from loopwright.backends.profiles import PROFILES
from loopwright.cli import dump_cuda, dump_series, values
from loopwright.cli import subject as subjects
from loopwright.cli.report import Report, printable
from loopwright.cli.subject import Subject

if TYPE_CHECKING:
    from loopwright.backends.device import Device
    from loopwright.transforms.recipe import Recipe
    from loopwright.transforms.schedule import Schedule
    from loopwright.transforms.space import Space

_SUFFIXES = {"opencl": ".cl", "cuda": ".cu"}
_ARCH = "sm_90"
_TRIES = 20


def configure(parser: argparse.ArgumentParser) -> None:
    subjects.configure(parser)
    parser.add_argument("--target", choices=list(_SUFFIXES), help="default: the device's, or else opencl")
    parser.add_argument(
        "--set", nargs="+", action="extend", default=[], metavar="param=value", help="override the recipe's first start"
    )
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--device", metavar="D", help="write for this device, not for a generic one")
    where.add_argument("--arch", choices=list(PROFILES), help=f"write for such a GPU; for CUDA by default {_ARCH}")
    parser.add_argument("--out", metavar="DIR", help="write the source, launches and schedule there; for CUDA, PTX too")
    dump_series.configure(parser)


def candidate(args: argparse.Namespace) -> tuple[Subject, Recipe | None, dict[str, Any], Schedule]:
    """The one candidate that the command line names."""
    from loopwright.backends.devices import resolve
    from loopwright.search.result import BASELINE

    overrides = values.pairs(args.set, "wg=64")
    is_plain = args.recipe == BASELINE
    subject = subjects.load(argparse.Namespace(**{**vars(args), "recipe": None if is_plain else args.recipe}))
    named = args.device or getattr(args, "arch", None) or (_ARCH if args.target == "cuda" else None)
    device = _generic() if named is None else resolve(named)
    args.target = args.target or device.target
    recipe = None if is_plain else _pick(subject, device, overrides)
    if recipe is None and overrides:
        raise InputError("--set needs a recipe: add --recipe file.py:name")
    if named is None and subject.problem and recipe not in subject.problem.recipes(device):
        device = _generic(is_gpu=recipe in subject.problem.gpu_recipes)

    schedule = subject.schedule(device)
    params: dict[str, Any] = {}
    if recipe:
        params, schedule = _apply(recipe, schedule, subject.space or recipe.space(schedule), overrides)
    return subject, recipe, params, schedule


def run(args: argparse.Namespace) -> Report:
    from loopwright.search.result import BASELINE, plain

    dump_series.check(args)
    subject, recipe, params, schedule = candidate(args)
    program = schedule.program(args.target)
    source = program.source if program.source.endswith("\n") else f"{program.source}\n"
    data = {
        "name": subject.problem.name if subject.problem else program.name,
        "target": args.target,
        "recipe": recipe.name if recipe else BASELINE,
        "params": plain(params),
        "source": source,
    }
    if args.out is None:
        return Report(data, source)
    texts = {_SUFFIXES[args.target]: source, ".program.json": program.to_json()}
    with contextlib.suppress(Error):  # A function that no other process can import has no such form.
        texts[".schedule.py"] = schedule.to_python()
    texts |= dump_series.texts(args, subject, recipe, params, schedule, _SUFFIXES[args.target])
    remarks = ""
    if args.target == "cuda":
        compiled, data["resources"], remarks = dump_cuda.compiled(schedule)
        texts |= compiled
    paths = _write(Path(args.out), re.sub(r"[^\w-]", "_", data["name"]), texts)
    return Report({**data, "files": paths}, "", printable("".join(f"wrote {path}\n" for path in paths) + remarks))


def _generic(is_gpu: bool = False) -> Device:
    from loopwright.backends.device import Device

    return (
        Device(name="generic GPU", kind="gpu", compute_units=64, vector_bytes=16, warp_size=32) if is_gpu else Device()
    )


def _pick(subject: Subject, device: Device, overrides: dict[str, str]) -> Recipe | None:
    """The recipe asked for, or else the first that takes every parameter of `--set`."""
    if subject.recipe or not subject.problem:
        return subject.recipe
    recipes = dict.fromkeys(subject.problem.recipes(device) + subject.problem.recipes())
    for recipe in recipes:
        if overrides.keys() <= subjects.parameters(recipe).keys():
            return recipe
    if not recipes:
        return None
    offers = " ".join(f"{recipe.name} takes {', '.join(subjects.parameters(recipe))}." for recipe in recipes)
    hint = " Sizes go before --set." if overrides.keys() & subject.problem.settings.keys() else ""
    raise InputError(f"no recipe takes {' with '.join(overrides)}. {offers}{hint}")


def _apply(
    recipe: Recipe, plain: Schedule, space: Space | None, overrides: dict[str, str]
) -> tuple[dict[str, Any], Schedule]:
    """Run `recipe` at the first point that it accepts once `overrides` are laid over it: starts, then its space."""
    axes = space.axes if space else {}
    takes = subjects.parameters(recipe)
    points = [start for start in recipe.starts(plain) if not space or start in space]
    if space and not points:
        points = [point for point, _ in zip(space, range(_TRIES), strict=False)] or space.sample(1)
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
            raise InputError(f"{recipe.describe(params)} lies outside the recipe's space, and fails: {error}") from None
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


def _write(folder: Path, stem: str, texts: dict[str, str]) -> list[str]:
    paths = {folder / f"{stem}{suffix}": text for suffix, text in texts.items()}
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for path, text in paths.items():
            path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise InputError(f"cannot write into {str(folder)!r}: {error.strerror}") from None
    return [str(path) for path in paths]
