"""`loopwright tune`."""

from __future__ import annotations

import argparse
import contextlib
import shlex
import textwrap
from typing import TYPE_CHECKING, Any

from loopwright import wording
from loopwright.cli import files, options, values
from loopwright.cli.report import INTERRUPTED, Report
from loopwright.common.conditions import TF32
from loopwright.common.errors import Error
from loopwright.wording import printable

if TYPE_CHECKING:
    from loopwright.cli.subject import Subject
    from loopwright.search.result import Result


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_subject(parser)
    add = parser.add_argument
    add("--budget", type=values.count, metavar="N", help="the most candidates to try")
    add("--time-limit", type=values.seconds, metavar="S", help="seconds for the whole search")
    add("--timeout", type=values.seconds, metavar="S", help="seconds for one candidate")
    add("--strategy", metavar="NAME", help="auto (default), exhaustive, genetic, local, model, random or file.py:name")
    add("--seed", type=values.whole, metavar="N", help="for the strategy and the random inputs")
    add("--device", metavar="D", help="an id from `loopwright devices`, or part of a name")
    add("--inputs", metavar="I", help="input arrays by name: file.npz, or a dict as file.py:name")
    add("--reference", metavar="F", help="a function that computes the right outputs, as file.py:name")
    add("--cold-cache", action="store_true", help="empty the device's cache before each timed run")
    add("--scheduler", metavar="ADDRESS", help="build and time on the workers of this Dask scheduler")
    add("--workers", type=values.count, metavar="N", help="the most build processes (default: one for each core)")
    add("--top", type=values.count, default=10, metavar="N", help="rows of the ranking to show (default: 10)")
    store = parser.add_mutually_exclusive_group()
    store.add_argument("--store", metavar="PATH", help="where measurements are kept and resumed from")
    store.add_argument("--no-store", action="store_true", help="keep nothing, and measure everything afresh")
    options.add_tolerance(parser, "a tolerance of your own")
    add = parser.add_argument_group("many sizes").add_argument
    add("--sizes", metavar="SIZES", help="make a dispatcher from these sizes: a CSV file, or a named set")
    add("--save", metavar="FILE", help="where to write it (default: KERNEL.dispatcher.json)")
    add("--variants", type=values.count, metavar="N", help="the most variants that it keeps (default: 10)")


def run(args: argparse.Namespace) -> Report:
    from loopwright.cli import many_sizes, progress
    from loopwright.cli import subject as subjects
    from loopwright.cli.summary import summary
    from loopwright.search.driver import tune

    subject = subjects.as_typed(args.kernel, args.settings, many_sizes.first_settings(args))
    subject.choose(args.recipe, args.space)
    if args.inputs is None and args.sizes is None:
        subject.check_sized()
    arguments = {
        "sizes": subject.sizes or None,
        "inputs": {**files.inputs(args.inputs), **subject.scalars} or None,
        "reference": None if args.reference is None else files.load(args.reference, "reference", lambda _: False),
        "budget": args.budget,
        "time_limit": args.time_limit,
        "timeout": args.timeout,
        "strategy": None if args.strategy is None else files.strategy(args.strategy),
        "device": args.device,
        "store": False if args.no_store else args.store,
        "seed": args.seed,
        "cold_cache": args.cold_cache or None,
        "client": args.scheduler,
        "variants": args.variants,
        "tolerance": options.tolerance(args),
        "workers": args.workers,
    }
    given: dict[str, Any] = {name: value for name, value in arguments.items() if value is not None}
    if args.sizes is not None:
        return many_sizes.run(args, subject, given)
    with progress.shown() as update:
        result = tune(subject.problem or subject.kernel, subject.recipe, subject.space, progress=update, **given)

    settings = subject.problem.settings if subject.problem else result.sizes
    title = f"{result.name} {wording.settings(settings)}".rstrip()
    command = _source_command(args, subject, result)
    python = _python(args, subject, result)
    source = f"\nIts source:\n\n    {command}\n" if command else ""
    paste = printable(f"\n{textwrap.indent(python, '    ')}\n{source}")
    data = {**result.to_dict(), "python": python, "dump_command": command}
    return Report(data, summary(result, title, args.top) + paste, status=INTERRUPTED if result.interrupted else 0)


def _python(args: argparse.Namespace, subject: Subject, result: Result) -> str:
    """The winner as Python. Only a recipe from the user's own file is called by name: any other is spelt out."""
    best, head, line = result.best, "import loopwright as lw\n", result.best.line
    is_from_file = args.recipe is not None and files.is_file_spec(args.recipe)
    steps = None
    if not is_from_file and best is not result.baseline and best.schedule is not None:
        with contextlib.suppress(Error):  # A step may apply a function that cannot be imported.
            steps, line = best.schedule.to_python() + "\n", "knl = tuned(knl)"
    if subject.problem is None or files.is_file_spec(args.kernel):
        return f"{steps}\n{line}" if steps else line
    settings = "".join(f", {name}={value!r}" for name, value in subject.problem.settings.items())
    device = repr(result.device.id) if result.device.kind == "gpu" or result.device.target == "c" else ""
    return f"{steps or head}\nknl = lw.kernels.get({args.kernel!r}{settings}).schedule({device})\n{line}"


def _source_command(args: argparse.Namespace, subject: Subject, result: Result) -> str | None:
    """The command that prints the winner's source."""
    best, given = result.best, values.settings(args.settings)
    inferred = [] if subject.problem else [f"{name}={size}" for name, size in result.sizes.items() if name not in given]
    words = [args.kernel, *args.settings, *inferred, "--device", result.device.id]
    if subject.untyped and args.inputs is not None:  # The inputs gave the dtypes, and `dump` takes none.
        words += ["--inputs", args.inputs, *(["--store", args.store] if args.store else [])]
        for name in ("tolerance", "rtol", "atol"):
            words += [] if (given_figure := getattr(args, name)) is None else [f"--{name}", str(given_figure)]
        words += ["--assume-independent", ",".join(promised)] if (promised := best.conditions.independent) else []
        return None if args.no_store else shlex.join(["loopwright", "export", *words])
    is_from_file = args.recipe is not None and files.is_file_spec(args.recipe) and best is not result.baseline
    words += ["--recipe", args.recipe if is_from_file else best.recipe]
    if best.params:
        words += ["--space", args.space] if args.space else []
        words += ["--tolerance", "tf32"] * (best.conditions.tolerance == TF32)
        words += ["--set", *(f"{name}={_spelt(value)}" for name, value in best.params.items())]
    return shlex.join(["loopwright", "dump", *words])


def _spelt(value: Any) -> str:
    return value if isinstance(value, str) and value.isidentifier() and values.literal(value) == value else repr(value)
