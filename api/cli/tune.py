"""`loopwright tune`."""

from __future__ import annotations

import argparse
import contextlib
import shlex
import textwrap
import zipfile
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from loopwright.backends.errors import Error, InputError
from loopwright.cli import files, many_sizes, progress, values
from loopwright.cli import subject as subjects
from loopwright.cli.report import INTERRUPTED, Report, printable
from loopwright.cli.summary import summary

if TYPE_CHECKING:
    from loopwright.search.result import Result


def configure(parser: argparse.ArgumentParser) -> None:
    subjects.configure(parser)
    add = parser.add_argument
    add("--budget", type=values.count, metavar="N", help="the most candidates to try")
    add("--time-limit", type=values.seconds, metavar="S", help="seconds for the whole search")
    add("--timeout", type=values.seconds, metavar="S", help="seconds for one candidate")
    add("--strategy", metavar="NAME", help="auto (default), exhaustive, genetic, local, model, random or file.py:name")
    add("--seed", type=values.seed, metavar="N", help="for the strategy and the random inputs")
    add("--device", metavar="D", help="an id from `loopwright devices`, or part of a name")
    add("--inputs", metavar="I", help="input arrays by name: file.npz, or a dict as file.py:name")
    add("--reference", metavar="F", help="a function that computes the right outputs, as file.py:name")
    add("--cold-cache", action="store_true", help="empty the device's cache before each timed run")
    add("--scheduler", metavar="ADDRESS", help="build and time on the workers of this Dask scheduler")
    add("--top", type=values.count, default=10, metavar="N", help="rows of the ranking to show (default: 10)")
    store = parser.add_mutually_exclusive_group()
    store.add_argument("--store", metavar="PATH", help="where measurements are kept and resumed from")
    store.add_argument("--no-store", action="store_true", help="keep nothing, and measure everything afresh")
    many_sizes.configure(parser)


def run(args: argparse.Namespace) -> Report:
    from loopwright.search.driver import tune

    subject = subjects.load(many_sizes.checked(args))
    if subject.unsized and args.inputs is None and args.sizes is None:
        example = " ".join(f"{name}=1000" for name in subject.unsized)
        raise InputError(f"{args.kernel} needs its sizes. Add them after it, as in {example}.")
    is_own_strategy = args.strategy is not None and files.is_file_spec(args.strategy)
    options = {
        "sizes": subject.sizes or None,
        "inputs": {**_inputs(args.inputs), **subject.scalars} or None,
        "reference": None if args.reference is None else files.load(args.reference, "reference", lambda _: False),
        "budget": args.budget,
        "time_limit": args.time_limit,
        "timeout": args.timeout,
        "strategy": files.load(args.strategy, "strategy", lambda v: hasattr(v, "ask"))
        if is_own_strategy
        else args.strategy,
        "device": args.device,
        "store": False if args.no_store else args.store,
        "seed": args.seed,
        "cold_cache": args.cold_cache or None,
        "client": args.scheduler,
    }
    given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    if args.sizes is not None:
        return many_sizes.run(args, subject, given)
    with progress.shown() as update:
        result = tune(subject.problem or subject.kernel, subject.recipe, subject.space, progress=update, **given)

    settings = subject.problem.settings if subject.problem else result.sizes
    title = " ".join([result.name, *(f"{name}={value}" for name, value in settings.items())])
    # A derived recipe has no name that `dump` knows. Its steps, printed below, are the way to its source.
    is_derived = not (
        subject.recipe or (subject.problem and subject.problem.recipes()) or result.best is result.baseline
    )
    command = None if is_derived else _dump_command(args, result)
    python = _python(args, subject, result)
    source = f"\nIts source:\n\n    {command}\n" if command else ""
    paste = printable(f"\n{textwrap.indent(python, '    ')}\n{source}")
    data = {**result.to_dict(), "python": python, "dump_command": command}
    return Report(data, summary(result, title, args.top) + paste, status=INTERRUPTED if result.interrupted else 0)


def _inputs(spec: str | None) -> Mapping[str, Any]:
    import numpy as np

    if spec is None:
        return {}
    if files.is_file_spec(spec) and not spec.endswith(".npz"):
        found = files.load(spec, "dict of inputs", lambda value: isinstance(value, Mapping))
        if not isinstance(found, Mapping):
            raise InputError(f"{spec} is a {type(found).__name__}, not a dict of inputs by name")
        return found
    try:
        with np.load(spec, allow_pickle=False) as archive:
            return {name: archive[name][()] for name in archive.files}
    except OSError as error:
        raise InputError(f"cannot read {spec!r}: {error.strerror or error}") from None
    except (ValueError, TypeError, EOFError, zipfile.BadZipFile):
        raise InputError(f"{spec} is not an archive of named arrays, as numpy.savez writes") from None


def _python(args: argparse.Namespace, subject: subjects.Subject, result: Result) -> str:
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
    device = repr(result.device.id) if result.device.kind == "gpu" else ""
    return f"{steps or head}\nknl = lw.kernels.get({args.kernel!r}{settings}).schedule({device})\n{line}"


def _dump_command(args: argparse.Namespace, result: Result) -> str:
    """The command that prints the winner's source."""
    best = result.best
    is_from_file = args.recipe is not None and files.is_file_spec(args.recipe) and best is not result.baseline
    words = ["loopwright", "dump", args.kernel, *args.settings, "--device", result.device.id]
    words += ["--recipe", args.recipe if is_from_file else best.recipe]
    if best.params:
        words += ["--space", args.space] if args.space else []
        words += ["--set", *(f"{name}={_spelt(value)}" for name, value in best.params.items())]
    return shlex.join(words)


def _spelt(value: Any) -> str:
    return value if isinstance(value, str) and value.isidentifier() and values.literal(value) == value else repr(value)
