"""The options that the benchmarks with named rows share."""

from __future__ import annotations

import argparse
from collections.abc import Collection


def parser_for(description: str | None, rows: Collection[str], *, searches: bool = True) -> argparse.ArgumentParser:
    def known(name: str) -> str:
        if name not in rows:
            raise argparse.ArgumentTypeError(f"no row {name!r}. The rows are {', '.join(rows)}.")
        return name

    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("rows", nargs="*", type=known, metavar="ROW", help=f"any of {', '.join(rows)}")
    if searches:
        parser.add_argument("--time-limit", type=float, default=60, help="seconds for each search")
        parser.add_argument("--budget", type=int, help="the most candidates in each search")
    return parser
