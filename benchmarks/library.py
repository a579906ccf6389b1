"""Tune the library's kernels and time them beside NumPy, PyTorch and CLBlast.

    python benchmarks/library.py                          # every row, with 60 s of search each
    python benchmarks/library.py cauchy 'gemm.*tn' --budget 4

What is timed is the user's call with its outputs given, until they are written. Every contender is first checked
against the double-precision reference. `pip install ".[bench]"` brings PyTorch, and Debian's libclblast-dev
brings CLBlast. Peers that are missing are left out.
"""

from __future__ import annotations

import argparse
import json
import re
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from library_table import BANDWIDTH, BESIDE, GROUPS, Group, Row, verdicts
from placement import Place
from timing import alternate

import loopwright as lw
from loopwright.backends.devices import open_runtime
from loopwright.kernels import peaks

RECORD_VERSION = 1
OURS = "Loopwright"


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("rows", nargs="*", type=pattern, help="regular expressions that pick rows, as --list prints them")
    add("--list", action="store_true", help="print the rows and stop")
    add("--time-limit", type=float, default=60, metavar="S", help="seconds of search for each row (60)")
    add("--budget", type=int, metavar="N", help="candidates for each row; 0 takes the first start with no search")
    add("--device", default="native", help="native, or an OpenCL device")
    add("--beside", metavar="DEVICE", help="tune on this device too, and time its winner as one more peer")
    add("--store", metavar="PATH", help="keep measurements, and reuse them; by default every search starts afresh")
    add("--without", type=pattern, metavar="PEERS", help="a regular expression for peers to leave out")
    add("--rounds", type=int, default=3, help="turns for each contender (3)")
    add("--out", type=Path, default=Path("library-results.jsonl"), help="gets one line of JSON as each row ends")
    add("--report", action="store_true", help="run nothing, and print the latest of each row in --out")
    return parser.parse_args(arguments)


def pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not a regular expression: {error}") from None


def tuned(problem: Any, device: Any, args: argparse.Namespace) -> tuple[Callable[..., Any], dict[str, Any]]:
    """The winner as a function, and how it was found."""
    if args.budget == 0:
        plain, recipe = problem.schedule(device), problem.recipes(device)[0]
        params = recipe.starts(plain)[0]
        return recipe.schedule(plain, **params).compile(device), {"winner": recipe.describe(params), "candidates": 0}
    result = lw.tune(problem, device=device, budget=args.budget, time_limit=args.time_limit, store=args.store or False)
    search = {"candidates": len(result.trials), "failures": result.failures, "search_seconds": result.elapsed}
    return result.best, {"winner": result.best.label, **search}


def verify(name: str, outputs: Iterable[Any], reference: Mapping[str, np.ndarray]) -> None:
    for found, (key, exact) in zip(map(np.asarray, outputs), reference.items(), strict=True):
        if found.shape != exact.shape:
            raise lw.Error(f"{name} gives {key} the shape {found.shape}, not {exact.shape}")
        error = np.abs(found - exact).max() / np.abs(exact).max()
        if not error < 4000 * np.finfo(found.dtype).eps:
            raise lw.Error(f"{name} is wrong in {key}, by {error:.1e} of its largest value")


def contender(
    problem: Any, inputs: Mapping[str, Any], reference: Mapping[str, np.ndarray], place: Place, args: argparse.Namespace
) -> tuple[Callable[[], Any], dict[str, Any]]:
    """A checked call of the winner on one device, and how that was found."""
    best, search = tuned(problem, place.device, args)
    call, outputs = place.checked(best, inputs, reference, problem.settings["dtype"])
    verify(f"{OURS} on {place.device.id}", outputs.values(), reference)
    return call, search


def measure(group: Group, row: Row, place: Place, args: argparse.Namespace) -> dict[str, Any]:
    import library_peers

    problem, device = lw.kernels.get(row.kernel, **row.settings), place.device
    inputs = problem.inputs(seed=1)
    reference = problem.reference(**inputs)
    ours, search = contender(problem, inputs, reference, place, args)

    peers = list(library_peers.peers_of(problem, inputs))
    if place.queue and group.name == "gemm-square":
        peers += library_peers.clblast_gemm(problem, place.queue, **place.put(inputs))
    peers = [peer for peer in peers if not (args.without and args.without.search(peer.name))]
    firsts = {}
    for peer in peers:
        start = time.perf_counter()
        result = peer.call()
        firsts[peer.name] = time.perf_counter() - start
        verify(peer.name, peer.outputs(result), reference)
    # A form of a peer that takes seconds, where another form of it is far faster, is not worth a second call.
    hopeless = {
        name: first
        for name, first in firsts.items()
        if first > 1
        and any(first > 10 * other for rival, other in firsts.items() if rival.split()[0] == name.split()[0])
    }
    calls = {peer.name: peer.call for peer in peers if peer.name not in hopeless}
    if args.beside:
        calls[BESIDE], other = contender(problem, inputs, reference, Place(args.beside), args)
        search["beside"] = other
    if any(BANDWIDTH in target.peers for target in group.targets):
        # A shared host's bandwidth moves from minute to minute, so the roofline's own kernels take turns too.
        for name, way in peaks.passes(open_runtime(device), problem.bytes).items():
            calls[f"{BANDWIDTH} ({name})"], _ = way(problem.bytes)
            calls[f"{BANDWIDTH} ({name})"]()
    times = alternate({OURS: ours} | calls, rounds=args.rounds) | hopeless

    roof = lw.kernels.roofline(device)
    least, bound = roof.limit(problem.flops, problem.bytes, problem.settings["dtype"])
    seconds = times.pop(OURS)
    return {
        "version": RECORD_VERSION,
        "when": time.strftime("%Y-%m-%dT%H:%M:%S%z"),
        "device": str(place),
        "group": group.name,
        "row": row.label,
        "seconds": seconds,
        "rate": (problem.bytes if problem.metric == "GB/s" else problem.flops) / seconds / 1e9,
        "metric": problem.metric,
        "roofline": least / seconds,
        "bound": bound,
        "peers": times,
        **search,
    }


def print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def print_heading(*names: str) -> None:
    print()
    print_row(*names)
    print_row(*["---"] * len(names))


def print_record(group: Group, record: Mapping[str, Any]) -> None:
    ratios = [target.ratio(record) for target in group.all_targets]
    print_row(
        f"`{record['row']}`",
        f"{1e3 * record['seconds']:.3g}",
        f"{record['rate']:.3g} {record['metric']}",
        f"{record['roofline']:.2f} ({record['bound']})",
        ", ".join(f"{name} {1e3 * seconds:.4g}" for name, seconds in record["peers"].items()),
        ", ".join("-" if ratio is None else f"{ratio:.2f}" for ratio in ratios),
    )


def read_records(path: Path) -> dict[str, Any]:
    """The latest record of each row. A line that an interrupted run cut short is skipped."""
    records = {}
    for line in path.read_text(encoding="utf-8-sig", errors="replace").splitlines():
        try:
            record = json.loads(line)
        except ValueError:
            continue
        if isinstance(record, dict) and record.get("version") == RECORD_VERSION:
            records[record["row"]] = record
    return records


def measured(rows: list[tuple[Group, Row]], args: argparse.Namespace) -> Iterable[tuple[Group, dict[str, Any]]]:
    import library_peers

    library_peers.keep_freed_memory()
    place = Place(args.device)
    with args.out.open("a", encoding="utf-8") as out:
        roof = lw.kernels.roofline(place.device, again=True)
        rates = ", ".join(f"{rate / 1e9:.0f} GFLOP/s in {dtype}" for dtype, rate in roof.flops.items())
        print(f"{place}: {rates}, {roof.bandwidth() / 1e9:.1f} GB/s", file=sys.stderr)
        for group, row in rows:
            try:
                record = measure(group, row, place, args)
            except lw.Error as error:
                print(f"{row.label} failed: {error}", file=sys.stderr)
                continue
            print(json.dumps(record), file=out, flush=True)
            yield group, record


def main(arguments: list[str] | None = None) -> int:
    args = parse(arguments)
    rows = [(group, row) for group in GROUPS for row in group.rows]
    rows = [(g, row) for g, row in rows if not args.rows or any(p.search(f"{g.name}: {row.label}") for p in args.rows)]
    if not rows:
        raise lw.Error(f"no row matches. The groups are {', '.join(group.name for group in GROUPS)}: see --list.")
    if args.list:
        print("\n".join(f"{group.name}: {row.label}" for group, row in rows))
        return 0
    saved = read_records(args.out) if args.report else {}
    results = ((g, saved[row.label]) for g, row in rows if row.label in saved) if args.report else measured(rows, args)
    records: dict[str, Any] = {}
    try:
        for group, record in results:
            if not records:
                print_heading("Kernel", "ms", "Rate", "Of the roofline", "Peers, ms", "Speed over the target's peer")
            records[record["row"]] = record
            print_record(group, record)
    finally:
        print_heading("Group", "Against", "Rows", "Geometric mean", "Least", "Target", "Verdict")
        for cells in verdicts(records):
            print_row(*cells)
    return int(len(records) < len(rows))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (lw.Error, OSError) as error:
        sys.exit(f"error: {error}")
