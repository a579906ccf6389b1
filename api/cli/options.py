"""The arguments that several commands share."""

import argparse
import re
from typing import Any

from loopwright.cli import files, values
from loopwright.common.errors import InputError

ARCH = "sm_90"
"""The GPU to write CUDA for, where none is named."""


def add_subject(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("kernel", metavar="KERNEL", help="a name from `loopwright list`, or file.py:name")
    parser.add_argument("settings", nargs="*", default=[], metavar="size=value", help="such as elements=1e5")
    parser.add_argument("--recipe", metavar="R", help="one of the kernel's own recipes, auto, or file.py:name")
    parser.add_argument("--space", metavar="S", help="the recipe's space, as file.py:name")


def add_tolerance(parser: argparse.ArgumentParser, what: str) -> None:
    add = parser.add_argument_group(what).add_argument
    add("--tolerance", metavar="T", help="RTOL,ATOL such as 1e-3,1e-6, RTOL alone, tf32, or a function as file.py:name")
    add("--rtol", type=values.figure, metavar="R", help="the relative figure")
    add("--atol", type=values.figure, metavar="A", help="the absolute figure")


def tolerance(args: argparse.Namespace) -> Any:
    """As `tune` takes it."""
    figures = {name: figure for name in ("rtol", "atol") if (figure := getattr(args, name)) is not None}
    if args.tolerance is None:
        return figures or None
    if figures:
        raise InputError(f"--tolerance cannot be combined with --{min(figures)}")
    if files.is_file_spec(args.tolerance):
        return files.load(args.tolerance, "tolerance function", lambda _: False)
    if "=" in args.tolerance:
        return {name: values.literal(text) for name, text in values.pairs([args.tolerance], "rtol=1e-3").items()}
    if re.fullmatch(r"0,\d*[1-9]\d*", args.tolerance):
        raise InputError(f"--tolerance {args.tolerance} may be one figure or two. Use --rtol and --atol, with a point.")
    return values.literal(args.tolerance)


def add_candidate(parser: argparse.ArgumentParser) -> None:
    add_subject(parser)
    parser.add_argument("--tolerance", choices=["tf32"], help="let recipes offer TF32, as `tune` would")
    parser.add_argument(
        "--set", nargs="+", action="extend", default=[], metavar="param=value", help="override the recipe's first start"
    )
