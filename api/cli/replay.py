"""`loopwright replay`."""

from __future__ import annotations

import argparse
import math
import os
from typing import TYPE_CHECKING, Any

from loopwright.backends.errors import InputError
from loopwright.cli import files, values
from loopwright.cli.report import Report, duration, printable, table

if TYPE_CHECKING:
    from loopwright.search.recordings import Recording

_STRATEGIES = ("auto", "local", "genetic", "random")
_MOST_EVALUATIONS = 10_000_000


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", metavar="FILE", help="a store, a Kernel Tuner cache, a T4 file or JSON results; gzipped or not")
    add("words", nargs="*", metavar="WORD", help="where it holds several problems, words that pick some: gemm m=512")
    add("--strategy", action="append", metavar="NAME", help="a name or file.py:name; repeat it, or use commas")
    add("--budget", type=values.count, default=100, metavar="N", help="evaluations in one run (default: 100)")
    add("--seeds", type=values.count, default=5, metavar="N", help="runs of each strategy (default: 5)")
    add("--seed", type=values.seed, default=0, metavar="N", help="the first seed (default: 0)")
    add("--export", metavar="OUT", help="write the timings to OUT.json, OUT.csv or OUT.t4.json, and run nothing")


def run(args: argparse.Namespace) -> Report:
    from loopwright.search import recordings, tables
    from loopwright.search.result import BASELINE

    found = recordings.read(args.file)
    chosen = [each for each in found if {*" ".join(args.words).lower().split()} <= {*each.title.lower().split()}]
    if found and not chosen:
        titles = "".join(f"\n  {each.title}" for each in found[:20])
        raise InputError(f"nothing in {args.file} matches {' '.join(args.words)!r}. It holds:{titles}")
    remarks = printable(f"{args.file} is cut off. Its whole entries are used.\n" * any(e.is_cut_off for e in chosen))
    if args.export is not None and chosen:
        if os.path.exists(args.export) and os.path.samefile(os.path.expanduser(args.file), args.export):
            raise InputError(f"{args.export} is the file being read. Name another.")
        tables.write(chosen, args.export)
        count = sum(len(each.rows) for each in chosen)
        return Report({"file": args.export, "trials": count}, printable(f"{args.export}: {count} trials\n"), remarks)

    chosen = [each for each in chosen if any(row.status == "ok" and row.recipe != BASELINE for row in each.rows)]
    if not chosen:
        raise InputError(f"{args.file} has no candidate with a time, so there is nothing to replay")
    if args.seeds * min(args.budget, max(len(each.rows) for each in chosen)) > _MOST_EVALUATIONS:
        raise InputError(f"--seeds times --budget is over the limit of {_MOST_EVALUATIONS} evaluations")
    names = [name.strip() for word in args.strategy or _STRATEGIES for name in word.split(",")]
    strategies = {
        name: files.load(name, "strategy", lambda value: hasattr(value, "ask")) if files.is_file_spec(name) else name
        for name in names
    }
    replays = [_replay(each, strategies, args) for each in chosen]
    note = f"\nEach score is the optimum's time over the best found, averaged over {args.seeds} seeds.\n"
    return Report({"seeds": args.seeds, "replays": replays}, "\n".join(map(_text, replays)) + note, remarks)


def _replay(recording: Recording, strategies: dict[str, Any], args: argparse.Namespace) -> dict[str, Any]:
    from loopwright.search.replay import Replay

    replay = Replay(recording)
    most = min(args.budget, len(replay.times))
    marks = sorted({math.ceil(most / 4), math.ceil(most / 2), most})
    seeds = range(args.seed, args.seed + args.seeds)
    return {
        "title": recording.title,
        "points": len(replay.times),
        "failures": sum(seconds == math.inf for seconds in replay.times.values()),
        "optimum": {"params": min(replay.times, key=replay.times.__getitem__).params, "seconds": replay.optimum},
        "is_cut_off": recording.is_cut_off,
        "evaluations": marks,
        "scores": {
            name: replay.scores([replay.run(strategy, args.budget, seed) for seed in seeds], marks)
            for name, strategy in strategies.items()
        },
    }


def _text(replay: dict[str, Any]) -> str:
    optimum = replay["optimum"]
    point = ", ".join(f"{name}={value!r}" for name, value in optimum["params"].items())
    heading = (
        f"{replay['title']}\n{replay['points']} points, of which {replay['failures']} failed. "
        f"The optimum takes {duration(optimum['seconds'])}: {point}\n\n"
    )
    columns = [f"after {mark}" for mark in replay["evaluations"]]
    rows = [[name, *(f"{score:.3f}" for score in scores)] for name, scores in replay["scores"].items()]
    return printable(heading) + table(["strategy", *columns], rows, right=columns)
