"""Tune plain loops with no recipe, and time the winner beside gcc, gcc with threads and Polly on the same loops.

Polly needs Debian's clang-19, libpolly-19-dev and libomp-19-dev.
"""

from __future__ import annotations

import argparse
import ctypes
import dataclasses
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from command_line import parser_for
from loop_nests_source import Loops
from timing import pause

import loopwright as lw
from loopwright.backends.sizes import bytes_of
from loopwright.kernels.planning.derived import derive

_FLAGS = ["-O3", "-march=native", "-ffast-math", "-fPIC"]
_POLLY = ["-mllvm", "-polly", "-mllvm", "-polly-parallel", "-fno-crash-diagnostics"]
_STRIPS = ["-mllvm", "-polly-vectorizer=stripmine"]
PEERS = {
    "gcc": ["gcc"],
    "gcc, threads": ["gcc", f"-ftree-parallelize-loops={len(os.sched_getaffinity(0))}"],
    "Polly": ["clang-19", *_POLLY],
}
Call = Callable[[], object]


def peers(loops: Loops, arrays: Mapping[str, np.ndarray]) -> dict[str, Call]:
    """The loops as each compiler builds them, bound to `arrays`."""
    pointers = [ctypes.c_void_p(arrays[name].ctypes.data) for name in loops.shapes]
    found = {}
    with tempfile.TemporaryDirectory() as folder:
        (source := Path(folder, "loops.c")).write_text(loops.c_source())
        for at, (name, command) in enumerate(PEERS.items()):
            built, library = (Path(folder, f"peer{at}.{ending}") for ending in ("o", "so"))
            command = [*command, *_FLAGS, "-c", source, "-o", built]
            if name != "Polly" or subprocess.run([*command, *_STRIPS], capture_output=True).returncode:
                subprocess.run(command, check=True)  # Polly's own vectoriser crashes on some loops.
            # Linking with -ffast-math would make this whole process flush denormals.
            subprocess.run(["gcc", "-shared", built, "-lm", "-lgomp", "-o", library], check=True)
            found[name] = lambda run=ctypes.CDLL(str(library)).run: run(*pointers)  # noqa: B008
    return found


def fastest(contenders: Mapping[str, Call], restore: Call, rounds: int = 3) -> dict[str, float]:
    """The least seconds of each. They take turns, and every call starts from the same values."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, call in contenders.items():
            if sum(times[name]) < 2:
                pause()
                turn: list[float] = []
                while len(turn) < 2 or (len(turn) < 6 and sum(turn) < 0.1):
                    restore()
                    start = time.perf_counter()
                    call()
                    turn.append(time.perf_counter() - start)
                times[name] += turn
    return {name: min(each) for name, each in times.items()}


def first_plan(loops: Loops, device: str) -> lw.Schedule:
    """What a search would try first."""
    s = lw.Schedule(loops.kernel(), loops.open_sizes, device)
    recipe = derive(s)[0]
    return recipe.schedule(s, **next(iter(recipe.starts(s)), {}))


def scratch_bytes(s: lw.Schedule) -> int:
    """Its global temporaries, and the most private and local memory that one work-group holds."""
    program = s.program()
    held = max(launch.private_bytes + launch.local_bytes for launch in program.functions)
    return held + sum(bytes_of(array, s.sizes) for array in program.temporaries)


def compare(loops: Loops, ours: Mapping[str, Callable[..., Any]], with_peers: bool = True) -> dict[str, float]:
    """Seconds for `ours`, which take the kernel's arguments by name and must agree with gcc, and for the peers.

    A peer that disagrees is reported, and its time still counts.
    """
    fresh = loops.arrays()
    arrays = {name: values.copy() for name, values in fresh.items()}
    arguments = {name: values for name, values in arrays.items() if name not in loops.temporaries}
    written = arguments.keys() & loops.kernel().default_entrypoint.get_written_variables()

    def restore() -> None:
        for name in written:
            np.copyto(arrays[name], fresh[name])

    others = peers(loops, arrays)
    others["gcc"]()
    expected = {name: arrays[name].copy() for name in written}
    contenders = {name: lambda f=f: f(**arguments, **loops.open_sizes) for name, f in ours.items()}
    contenders |= others if with_peers else {}
    tolerance = {"float64": 1e-8, "float32": 1e-4}.get(loops.dtype.name, 0)
    for name, call in contenders.items():
        restore()
        call()
        for array, values in expected.items():
            if not np.linalg.norm(arrays[array] - values) <= tolerance * np.linalg.norm(values):
                print(f"{loops.name}: {name} and gcc differ in {array}", file=sys.stderr)
                if name in ours:
                    raise SystemExit(1)
    return fastest(contenders, restore)


def _row(loops: Loops, options: argparse.Namespace) -> tuple[float, list[str]]:
    if options.first:
        schedule = first_plan(loops, options.device)
        function, tried, label = schedule.compile(), 0, "the first plan"
    else:
        kernel = loops.kernel()
        read = kernel.default_entrypoint.get_read_variables().difference(loops.temporaries)
        inputs = {name: values for name, values in loops.arrays().items() if name in read}
        search = {"time_limit": options.time_limit, "budget": options.budget, "device": options.device}
        result = lw.tune(kernel, sizes=loops.open_sizes, inputs=inputs, store=False, **search)
        function, schedule, tried, label = result.best, result.best.schedule, len(result.trials), result.best.label
        if result.failures:
            print(f"{loops.name}: failed candidates: {dict(result.failures)}", file=sys.stderr)
    seconds = compare(loops, {"Loopwright": function})
    ratio = min(seconds[name] for name in PEERS) / seconds["Loopwright"]
    times = [f"{each * 1e3:.2f}" for each in seconds.values()]
    return ratio, [loops.name, *times, f"{ratio:.2f}", f"{scratch_bytes(schedule) / 1024:.0f}", str(tried), label]


def main(table: Mapping[str, Loops], description: str | None) -> None:
    parser = parser_for(description, table)
    parser.add_argument("--first", action="store_true", help="time the first derived plan, with no search")
    parser.add_argument("--size", action="append", default=[], metavar="NAME=VALUE", help="in place of a row's own")
    parser.add_argument("--device", default="native", help="a CPU")
    options = parser.parse_args()
    sizes = {name: int(value) for name, _, value in (each.partition("=") for each in options.size)}
    times = [f"{name} (ms)" for name in ("Loopwright", *PEERS)]
    heads = ["Loops", *times, "Over the best", "Scratch (KiB)", "Trials", "Winner"]
    print(f"| {' | '.join(heads)} |\n{'|---' * len(heads)}|")
    ratios = []
    for loops in map(table.__getitem__, options.rows or table):
        loops = dataclasses.replace(loops, sizes={name: sizes.get(name, n) for name, n in loops.sizes.items()})
        ratio, cells = _row(loops, options)
        ratios.append(ratio)
        print(f"| {' | '.join(cells)} |", flush=True)
    print(
        f"\nOver the best C compiler: geometric mean {statistics.geometric_mean(ratios):.2f}, least {min(ratios):.2f}"
    )
