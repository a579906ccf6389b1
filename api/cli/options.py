"""The arguments that several commands share."""

import argparse


def add_subject(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("kernel", metavar="KERNEL", help="a name from `loopwright list`, or file.py:name")
    parser.add_argument("settings", nargs="*", default=[], metavar="size=value", help="such as elements=1e5")
    parser.add_argument("--recipe", metavar="R", help="one of the kernel's own recipes, or file.py:name")
    parser.add_argument("--space", metavar="S", help="the recipe's space, as file.py:name")


def add_candidate(parser: argparse.ArgumentParser) -> None:
    add_subject(parser)
    parser.add_argument(
        "--set", nargs="+", action="extend", default=[], metavar="param=value", help="override the recipe's first start"
    )
