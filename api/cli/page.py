"""`loopwright report`."""

import argparse
import contextlib
import os
from typing import Any

from loopwright.cli import values
from loopwright.cli.report import Report
from loopwright.common.errors import InputError
from loopwright.common.files import as_path, check_writable
from loopwright.wording import counted, printable


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("words", nargs="*", metavar="WORD", help="words that pick some of the stored results, such as: gemm m=512")
    add("--store", metavar="PATH", help="the store to read, if not the default one")
    add("--dispatcher", action="append", default=[], metavar="FILE", help="a saved dispatcher to show; repeatable")
    add("--latest", type=values.count, default=10, metavar="N", help="the most results to show (default: 10)")
    add("--out", default="loopwright-report.html", metavar="FILE", help="default: loopwright-report.html")


def run(args: argparse.Namespace) -> Report:
    check_writable(args.out)
    out = as_path(args.out)
    if out.suffix.lower() not in (".html", ".htm"):  # A slip must not write over a store or a dispatcher.
        raise InputError(f"a report is HTML, so its name must end in .html, unlike {args.out!r}")

    from loopwright.display.page import report
    from loopwright.search.dispatch.dispatcher import Dispatcher, read

    dispatchers = [Dispatcher(*read(path)) for path in args.dispatcher]
    wants_results = args.words or args.store is not None or not dispatchers
    results, left_out = _results(args) if wants_results else ([], 0)
    report(out, *results, *dispatchers)
    data = {"file": os.fspath(out), "results": len(results), "dispatchers": len(dispatchers), "left_out": left_out}
    remarks = f"Left out: {counted(left_out, 'older result')}. Pick by words, or raise --latest.\n" if left_out else ""
    return Report(data, printable(f"wrote {out}\n"), remarks)


def _results(args: argparse.Namespace) -> tuple[list[Any], int]:
    """The latest results that match, and the number of older ones."""
    from loopwright.display.schedules import setting
    from loopwright.search.restoring import Restorer
    from loopwright.search.store.archive import exists
    from loopwright.search.store.database import default_path

    where = default_path() if args.store is None else args.store
    if not exists(args.store):
        raise InputError(f"there is no store at {where}. Run `loopwright tune` first, or name one with --store.")
    with contextlib.closing(Restorer(args.store)) as store:
        stored = sorted((each for each in store.tuned() if each.winner), key=lambda each: -each.made_at)
        if not stored:
            raise InputError(f"the store {where} holds no finished search. Run `loopwright tune` first.")
        titles = [f"{each.name} {setting(each.described, each.device)}" for each in stored]
        chosen = values.picked(stored, titles, args.words, where)
        return [store.result(each) for each in chosen[: args.latest]], len(chosen[args.latest :])
