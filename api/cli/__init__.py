"""The `loopwright` command.

Each command is a module here with `configure(parser)` and `run(args) -> Report`. It is imported only when it is
chosen, and imports loopy, and the helpers here that need it, only when it runs. So help and mistakes are answered
at once.
"""

import argparse
import contextlib
import importlib
import io
import json
import os
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import NoReturn

from loopwright import __version__
from loopwright.cli.report import INTERRUPTED, Report, failure
from loopwright.common.errors import Error, InputError, unknown

COMMANDS = {
    "devices": ("devices", "Show the devices, and whether each works."),
    "list": ("library", "Show the library's kernels, with their sizes and options."),
    "tune": ("tune", "Search for the fastest correct code for a kernel."),
    "check": ("check", "Look for races and overruns in a small run under Oclgrind."),
    "report": ("page", "Write stored results, with their plots and winners, as one HTML file."),
    "replay": ("replay", "Compare search strategies on recorded timings. Needs no device."),
    "export": ("export", "Write a winner or a dispatcher as source, a Python module or C."),
    "results": ("results", "List, merge, prune or export what stores hold."),
    "dump": ("dump", "Print the source generated for a kernel. Needs no device."),
}
"""For each command, its module and what it does."""

_BAD_USAGE = 2
_BROKEN_PIPE = 141


class UsageError(InputError):
    """A command line that cannot be read."""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See `{self.prog} --help`.")


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status."""
    words = list(sys.argv[1:] if argv is None else argv)
    wants_json = "--json" in words
    try:
        report = _run([word for word in words if word != "--json"])
    except UsageError as error:
        report = failure(error, _BAD_USAGE)
    except KeyboardInterrupt:
        report = failure(Error("interrupted"), INTERRUPTED)
    except Exception as error:
        report = failure(error)

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        sys.stderr.write(report.remarks)
        sys.stdout.write(json.dumps(report.data, indent=2) + "\n" if wants_json else report.text)
        sys.stdout.flush()
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Or Python complains again as it exits.
        if isinstance(error, BrokenPipeError):
            return _BROKEN_PIPE
        print(f"loopwright: cannot write the output: {error.strerror}", file=sys.stderr)
        return 1
    return report.status


def _run(words: list[str]) -> Report:
    if not words or words[0] in ("-h", "--help", "help"):
        if len(words) > 1 and words[1] in COMMANDS:
            return _run([words[1], "--help"])
        return Report({"commands": {name: summary for name, (_, summary) in COMMANDS.items()}}, _overview())
    if words[0] == "--version":
        return Report({"loopwright": __version__}, f"loopwright {__version__}\n")
    if words[0] not in COMMANDS:
        raise UsageError(unknown("command", words[0], COMMANDS))

    parser = parser_of(words[0])
    if "-h" in words or "--help" in words:
        return Report({"help": parser.format_help()}, parser.format_help())
    args = parser.parse_intermixed_args(words[1:])
    with contextlib.redirect_stdout(sys.stderr):  # What a user's file prints must not mix with source or JSON.
        return _module(words[0]).run(args)


def parser_of(command: str) -> argparse.ArgumentParser:
    parser = _Parser(prog=f"loopwright {command}", description=COMMANDS[command][1], allow_abbrev=False)
    _module(command).configure(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object, errors included")
    return parser


def _module(command: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.{COMMANDS[command][0]}")


def _overview() -> str:
    commands = "".join(f"  {name:<9}{summary}\n" for name, (_, summary) in COMMANDS.items())
    return (
        "usage: loopwright COMMAND [...] [--json]\n\nAn autotuning compiler for loopy kernels.\n\n"
        f"{commands}\nTry `loopwright tune dg-diff`, or `loopwright COMMAND --help`.\n"
    )
