"""`loopwright results`."""

from __future__ import annotations

import argparse
import contextlib
import datetime
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

from loopwright.cli import files, values
from loopwright.cli.report import Report, table
from loopwright.common.errors import InputError, unknown
from loopwright.wording import counted, duration, keywords, printable, settings

if TYPE_CHECKING:
    from loopwright.common.conditions import Conditions
    from loopwright.search.store.archive import Archive, Tuned

_ACTIONS = ("list", "merge", "prune", "export")
_ONLY_FOR = {"all": "prune", "dry_run": "prune", "out": "export", "format": "export"}
_DAY = 86400


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = (
        "%(prog)s [list | prune | export] [KERNEL] [size=value ...] [options]\n"
        "       %(prog)s merge STORE ... [--store PATH]"
    )
    add = parser.add_argument
    add("words", nargs="*", default=[], help=argparse.SUPPRESS)
    add("--store", metavar="PATH", help="the store to list, prune, export or merge into (default: your own)")
    add("--device", metavar="TEXT", help="only devices whose name, driver or id holds this")
    add("--older-than", type=values.whole, metavar="DAYS", help="only what was last measured this long ago")
    add("--all", action="store_true", help="prune: drop the winners too")
    add("--dry-run", action="store_true", help="prune: say what would go, and change nothing")
    add("--out", metavar="FILE", help="export: where to write (default: standard output)")
    add("--format", choices=["json", "csv", "t4"], help="export: by default as --out ends, or csv")


def run(args: argparse.Namespace) -> Report:
    from loopwright.search.store.archive import Archive, exists

    words = list(args.words)
    action = words.pop(0) if words and words[0] in _ACTIONS else "list"
    for option, owner in _ONLY_FOR.items():
        if getattr(args, option) and action != owner:
            raise InputError(f"--{option.replace('_', '-')} is for `loopwright results {owner}`")
    if action == "merge":
        return _merge(args, words)
    if args.store is not None and not exists(args.store):
        raise InputError(f"there is no store {args.store!r}")
    with contextlib.closing(Archive(args.store if exists(args.store) else False)) as archive:
        chosen = _filtered(archive.tuned(), words, args)
        if action == "list":
            return _listing(archive, chosen)
        if action == "export":
            return _export(archive, chosen, args)
        if args.all and not (words or args.device or args.older_than is not None):
            raise InputError(
                "--all would empty the store. Name a kernel, --device or --older-than, or delete the file."
            )
        trials = archive.prune(chosen, keep_winners=not args.all, dry_run=args.dry_run)
    drop, keep = ("Would drop", "keep") if args.dry_run else ("Dropped", "kept")
    winners = "with their winners" if args.all else f"and {keep} the winners"
    text = f"{drop} {counted(trials, 'trial')} of {counted(len(chosen), 'search', 'es')}, {winners}.\n"
    return Report({"searches": len(chosen), "trials": trials, "dry_run": args.dry_run}, text)


def _filtered(tasks: list[Tuned], words: list[str], args: argparse.Namespace) -> list[Tuned]:
    if words and "=" not in words[0]:
        name, words = words[0], words[1:]
        if name not in (known := {task.name for task in tasks}):
            hint = f" The actions are {', '.join(_ACTIONS)}."
            raise InputError(f"the store has {unknown('kernel', name, known)}{hint}")
        tasks = [task for task in tasks if task.name == name]
    known = {name for task in tasks for name in (*task.sizes, *task.settings)}
    values.check_unambiguous(words)
    for name, value in values.settings(words).items():
        if name not in known:
            raise InputError(f"these results have {unknown('size', name, known)}")
        tasks = [task for task in tasks if {**task.sizes, **task.settings}.get(name) == value]
    if args.device is not None:
        wanted = args.device.casefold()
        tasks = [t for t in tasks if wanted in f"{t.device.id} {t.device.name} {t.device.driver}".casefold()]
    if args.older_than is not None:
        tasks = [task for task in tasks if time.time() - task.made_at >= args.older_than * _DAY]
    return sorted(tasks, key=lambda task: (task.name, task.device.name, sorted(task.sizes.items()), task.key))


def _listing(archive: Archive, tasks: list[Tuned]) -> Report:
    conditions = {task.key: archive.conditions(task) for task in tasks if task.winner}

    def label(winner: dict[str, Any], needs: Conditions) -> str:
        listed = keywords(winner["params"])
        return winner["recipe"] + f"({listed})" * bool(listed) + f", with {needs}" * bool(needs)

    rows = [
        [
            task.name,
            settings(task.described),
            task.device.name,
            datetime.date.fromtimestamp(task.made_at).isoformat() if task.made_at else "-",
            str(task.trials),
            duration(task.seconds) if task.winner else "-",
            label(task.winner, conditions[task.key]) if task.winner else "none: the search did not end",
        ]
        for task in tasks
    ]
    data = [
        {name: getattr(task, name) for name in ("name", "sizes", "settings", "trials", "made_at")}
        | {"winner": task.winner and task.winner | {"conditions": conditions[task.key].to_dict()}}
        | {"device": task.device.name, "driver": task.device.driver}
        for task in tasks
    ]
    headings = ["kernel", "sizes", "device", "measured", "trials", "time", "winner"]
    return Report({"results": data}, table(headings, rows, right=["trials", "time"]) if rows else "No results.\n")


def _merge(args: argparse.Namespace, paths: list[str]) -> Report:
    from loopwright.search.store.archive import Archive, exists

    if not paths or args.device is not None or args.older_than is not None:
        raise InputError("merge takes whole stores, as in `loopwright results merge theirs.sqlite --store ours.sqlite`")
    for path in paths:
        if not exists(path) or not Path(path).expanduser().stat().st_size:
            raise InputError(f"there is no store {path!r}")
    with contextlib.ExitStack() as stack:
        sources = [stack.enter_context(contextlib.closing(Archive(path))) for path in paths]
        archive = stack.enter_context(contextlib.closing(Archive(args.store)))
        before = len(archive.tuned())
        rows = archive.merge(sources)
        added = len(archive.tuned()) - before
    counts = f"{counted(added, 'new search', 'es')}, {counted(rows, 'row')} added or updated"
    text = printable(f"Merged into {archive.path}: {counts}.\n")
    return Report({"store": str(archive.path), "searches": added, "rows": rows}, text)


def _export(archive: Archive, tasks: list[Tuned], args: argparse.Namespace) -> Report:
    from loopwright.search.recordings import reading, writing

    if not tasks:
        raise InputError("no results match. See `loopwright results`.")
    recorded = reading.of_store(archive, [task.key for task in tasks])
    if args.out is None:
        text = writing.FORMATS[args.format or "csv"](recorded)
        return Report({"text": text}, text)
    if archive.path:
        files.check_spared(archive.path, args.out)
    writing.write(recorded, args.out, args.format)
    return Report({"file": args.out}, "", printable(f"wrote {args.out}\n"))
