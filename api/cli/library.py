"""`loopwright list`."""

import argparse

from loopwright.cli.report import Report, table
from loopwright.wording import settings


def configure(parser: argparse.ArgumentParser) -> None:
    """It has no options of its own."""


def run(args: argparse.Namespace) -> Report:
    from loopwright import kernels
    from loopwright.search.trial import plain

    listed = [
        {
            "name": name,
            "summary": entry.summary,
            "defaults": plain(entry.defaults),
            "recipes": [recipe.name for recipe in kernels.get(name).recipes()],
        }
        for name, entry in kernels.catalog().items()
    ]
    rows = [[row["name"], row["summary"], settings(row["defaults"]), ", ".join(row["recipes"])] for row in listed]
    return Report({"kernels": listed}, table(["kernel", "computes", "sizes and options", "recipes"], rows))
