"""`loopwright replay`."""

from __future__ import annotations

import argparse
import math
from typing import TYPE_CHECKING, Any

from loopwright.cli import files, values
from loopwright.cli.report import Report, table
from loopwright.common.errors import InputError
from loopwright.wording import counted, duration, keywords, printable

if TYPE_CHECKING:
    from loopwright.search.recordings.reading import Recording

_STRATEGIES = ("auto", "local", "genetic", "random")
_MOST_EVALUATIONS = 10_000_000


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", metavar="FILE", help="a store, a Kernel Tuner cache, a T4 file or JSON results; gzipped or not")
    add("words", nargs="*", metavar="WORD", help="where it holds several problems, words that pick some: gemm m=512")
    add("--strategy", action="append", metavar="NAME", help="a name or file.py:name; repeat it, or use commas")
    add("--budget", type=values.count, default=100, metavar="N", help="evaluations in one run (default: 100)")
    add("--seeds", type=values.count, default=5, metavar="N", help="runs of each strategy (default: 5)")
    add("--seed", type=values.whole, default=0, metavar="N", help="the first seed (default: 0)")
    add("--export", metavar="OUT", help="write the timings to OUT.json, OUT.csv or OUT.t4.json, and run nothing")


def run(args: argparse.Namespace) -> Report:
    from loopwright.search.recordings import reading, writing
    from loopwright.search.trial import BASELINE

    found = reading.read(args.file)
    chosen = values.picked(found, [each.title for each in found], args.words, args.file)
    remarks = printable(f"{args.file} is cut off. Its whole entries are used.\n" * any(e.is_cut_off for e in chosen))
    for objective in dict.fromkeys(each.objective for each in chosen if each.objective):
        remarks += printable(f"The objective of {args.file} is {objective}. Only its times are used, and not that.\n")
    if args.export is not None and chosen:
        files.check_spared(args.file, args.export)
        writing.write(chosen, args.export)
        count = sum(len(each.rows) for each in chosen)
        return Report(
            {"file": args.export, "trials": count}, printable(f"{args.export}: {counted(count, 'trial')}\n"), remarks
        )

    chosen = [each for each in chosen if any(row.status == "ok" and row.recipe != BASELINE for row in each.rows)]
    if not chosen:
        raise InputError(f"{args.file} has no candidate with a time, so there is nothing to replay")
    if args.seeds * min(args.budget, max(len(each.rows) for each in chosen)) > _MOST_EVALUATIONS:
        raise InputError(f"--seeds times --budget is over the limit of {_MOST_EVALUATIONS} evaluations")
    names = [name.strip() for word in args.strategy or _STRATEGIES for name in word.split(",")]
    strategies = {name: files.strategy(name) for name in names}
    replays = [_replay(each, strategies, args) for each in chosen]
    note = f"\nEach score is the optimum's time over the best found, averaged over {counted(args.seeds, 'seed')}.\n"
    return Report({"seeds": args.seeds, "replays": replays}, "\n".join(map(_text, replays)) + note, remarks)


def _replay(recording: Recording, strategies: dict[str, Any], args: argparse.Namespace) -> dict[str, Any]:
    from loopwright.search.recordings.replay import Replay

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
        "other_objective": recording.objective or None,
        "evaluations": marks,
        "scores": {
            name: replay.scores([replay.run(strategy, args.budget, seed) for seed in seeds], marks)
            for name, strategy in strategies.items()
        },
    }


def _text(replay: dict[str, Any]) -> str:
    optimum = replay["optimum"]
    heading = (
        f"{replay['title']}\n{counted(replay['points'], 'point')}, of which {replay['failures']} failed. "
        f"The optimum takes {duration(optimum['seconds'])}: {keywords(optimum['params'])}\n\n"
    )
    columns = [f"after {mark}" for mark in replay["evaluations"]]
    rows = [[name, *(f"{score:.3f}" for score in scores)] for name, scores in replay["scores"].items()]
    return printable(heading) + table(["strategy", *columns], rows, right=columns)
