"""`loopwright tune --sizes`."""

import argparse
import inspect
import shlex
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from loopwright import wording
from loopwright.cli import files, progress, values
from loopwright.cli.report import INTERRUPTED, Report, table
from loopwright.cli.subject import Subject
from loopwright.common.errors import InputError
from loopwright.common.files import check_writable
from loopwright.kernels.problem import Problem
from loopwright.search.dispatch.dispatcher import Dispatcher
from loopwright.search.dispatch.families import KERNELS, read_rows
from loopwright.search.dispatch.tuning import tune_sizes
from loopwright.wording import duration, printable


def first_settings(args: argparse.Namespace) -> dict[str, Any]:
    """Those at which the subject is loaded. A function that makes the kernel also gets the first row's sizes."""
    settings = values.settings(args.settings)
    if args.sizes is None:
        if args.save is not None or args.variants is not None:
            raise InputError("--save and --variants are for a dispatcher: add --sizes")
        return settings
    if args.cold_cache or args.scheduler:
        raise InputError("--sizes cannot be combined with --cold-cache or --scheduler")
    if not inspect.isfunction(maker := _source(args.kernel)):
        return settings
    return read_rows(maker, args.sizes, settings)[0] | settings


def _source(spec: str) -> Any:
    """A library kernel's name, or what the user's file holds."""
    is_file = files.is_file_spec(spec)
    return files.load(spec, "kernel", lambda value: isinstance(value, (Problem, *KERNELS))) if is_file else spec


def run(args: argparse.Namespace, subject: Subject, options: Mapping[str, Any]) -> Report:
    knl = _source(args.kernel)
    common = {name: value for name, value in values.settings(args.settings).items() if name not in subject.scalars}
    rows = read_rows(knl, args.sizes, common)
    if twice := common.keys() & rows[0].keys():
        raise InputError(f"{min(twice)} is given both on the command line and in {args.sizes}")
    stem = files.stem(files.split(args.kernel)[1] or Path(args.kernel).stem)
    path = args.save or f"{stem}.dispatcher.json"
    check_writable(path)
    for source in (args.sizes, files.split(args.kernel)[0]):
        files.check_spared(source, path)
    given = {**options, "sizes": [common | row for row in rows]}
    with progress.shown() as update:
        dispatcher = tune_sizes(knl, subject.recipe, subject.space, progress=update, **given)
    dispatcher.save(path)

    data = {
        "name": dispatcher.name,
        "device": dispatcher.device.name,
        "file": path,
        "variants": [{"recipe": v.recipe, "params": v.params, "sizes": v.sizes} for v in dispatcher.variants],
        "timed": [asdict(row) for row in dispatcher.timed],
        "held_out": dispatcher.held_out,
        "conditions": dispatcher.conditions.to_dict(),
        "notes": list(dispatcher.notes),
        "interrupted": dispatcher.interrupted,
    }
    use = (
        f"\nSaved. To use it:\n\n    run = lw.Dispatcher.load({path!r})\n"
        f"    loopwright export {shlex.quote(path)} --out {stem.replace('-', '_')}_tuned.py\n"
    )
    return Report(data, _summary(dispatcher) + printable(use), status=INTERRUPTED if dispatcher.interrupted else 0)


def _summary(dispatcher: Dispatcher) -> str:
    rows = [
        [
            wording.settings(row.sizes),
            str(row.variant),
            duration(row.seconds) if row.seconds else "-",
            f"{row.best_seconds / row.seconds:.0%}" if row.seconds else "-",
            "-" if row.held_out is None else f"{row.held_out:.0%}",
        ]
        for row in dispatcher.timed
    ]
    headings = ["sizes", "variant", "time", "of the best", "held out"]
    text = printable(f"{dispatcher.name} on {dispatcher.device.name}\n\n") + table(headings, rows, right=headings[1:])
    text += "\n" + printable("".join(f"{n:>3}  {variant.label}\n" for n, variant in enumerate(dispatcher.variants)))
    text += printable("".join(f"\n{note}\n" for note in dispatcher.notes))
    if dispatcher.held_out is None:
        return text + "\nWith one size for each kernel, none can be held out to estimate its speed at others.\n"
    return text + f"\nAt a size held out of training, it reaches {dispatcher.held_out:.0%} of the best speed found.\n"
