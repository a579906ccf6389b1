"""`loopwright export`."""

from __future__ import annotations

import argparse
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from loopwright.cli import files, options, values
from loopwright.cli.report import Report
from loopwright.common.conditions import Conditions
from loopwright.common.errors import InputError, unknown
from loopwright.common.files import write_text
from loopwright.wording import printable

if TYPE_CHECKING:
    from loopwright.backends.portfolio import Portfolio

_FORMATS = {"source": None, "python": ".py", "c": ".h"}


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("kernel", metavar="WHAT", help="a saved dispatcher, or a kernel with a stored winner: a name or file.py:name")
    add("settings", nargs="*", default=[], metavar="size=value", help="those that it was tuned at")
    add("--out", metavar="FILE", help="ends in .cl, .cu or .c, .py or .h (default: standard output)")
    add("--format", choices=list(_FORMATS), help="default: as --out ends, or source")
    add("--name", metavar="PREFIX", help="of the C functions (default: the kernel's name)")
    add("--device", metavar="D", help="where the store holds winners of several")
    add("--inputs", metavar="I", help="as for tune, where they gave the sizes or dtypes")
    add("--store", metavar="PATH", help="where the winner is kept")
    add("--assume-independent", metavar="ARRAYS", help="make the promise that the winner rests on")
    options.add_tolerance(parser, "the tolerance to allow, for a winner that was tuned with one")


def run(args: argparse.Namespace) -> Report:
    from loopwright.backends.export.formats import SOURCE_SUFFIXES, destinations, is_pair, render, write

    is_saved = args.kernel.lower().endswith(".json") or (
        Path(args.kernel).is_file() and not args.kernel.endswith(".py")
    )
    portfolio = _saved(args) if is_saved else _winner(args)
    suffix = _FORMATS[args.format or "source"] or SOURCE_SUFFIXES[portfolio.device.target]
    if args.out is not None and args.format is None:
        suffix = Path(args.out).suffix
    has_header = is_pair(portfolio, suffix)
    text = render(portfolio, ".c" if has_header else suffix, args.name)  # Of a pair, the file that stands alone.
    conditions = Conditions.joined(variant.conditions for variant in portfolio.variants)
    data = {"name": portfolio.name, "variants": len(portfolio.variants), "conditions": conditions.to_dict()}
    remarks = printable("".join(f"{sentence}\n" for sentence in conditions.sentences()))
    if args.out is None:
        header = {"header": render(portfolio, ".h", args.name)} if has_header else {}
        return Report({**data, "text": text, **header}, text, remarks)
    written = destinations(portfolio, args.out) if has_header else [args.out]
    for path in written:
        files.check_spared(args.kernel if is_saved else files.split(args.kernel)[0], path)
    if len(written) > 1:
        write(portfolio, args.out, args.name)
    else:
        write_text(args.out, text)
    return Report(
        {**data, "file": args.out, "files": written}, "", remarks + printable(f"wrote {' and '.join(written)}\n")
    )


def _saved(args: argparse.Namespace) -> Portfolio:
    from loopwright.backends.opencl.width_probe import present
    from loopwright.search.dispatch.dispatcher import read, with_settings
    from loopwright.search.dispatch.rechecking import rechecked

    portfolios, _ = read(args.kernel)
    settings = values.settings(args.settings)
    if strays := settings.keys() - portfolios[0].settings.keys():
        raise InputError(
            f"a dispatcher serves every size, and has {unknown('setting', min(strays), portfolios[0].settings)}"
        )
    portfolio = with_settings(portfolios, settings)
    return rechecked([portfolio], here)[0] if (here := present(portfolio.device)) else portfolio


def _winner(args: argparse.Namespace) -> Portfolio:
    from loopwright.backends.devices import resolve
    from loopwright.backends.portfolio import Portfolio
    from loopwright.cli import subject as subjects
    from loopwright.search.checks.own_tolerance import as_tolerance
    from loopwright.search.lookup import find
    from loopwright.transforms.schedule import Schedule

    subject = subjects.as_typed(args.kernel, args.settings)
    if subject.unsized and args.inputs is None:
        raise InputError(f"{args.kernel} needs the sizes that it was tuned at: {', '.join(subject.unsized)}")
    device = None if args.device is None else resolve(args.device)
    inputs = {**files.inputs(args.inputs), **subject.scalars}
    cure = "Run `loopwright tune` with the same words first."
    knl: Any = subject.problem or subject.kernel
    if args.assume_independent is not None:
        promised = Schedule(subject.kernel).assume_independent(args.assume_independent)
        knl = replace(subject.problem, kernel=promised.kernel) if subject.problem else promised
    allowed = as_tolerance(options.tolerance(args))
    tuned, variant, _ = find(knl, subject.sizes, inputs, device, args.store, cure, allowed)
    return Portfolio.of_one(variant.program.name, tuned.device, variant)
