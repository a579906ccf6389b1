"""Memory in a search: python benchmarks/search_memory.py [--megabytes 200] [--kernels triad,blur] [--seconds 60]

Each kernel is tuned on small arrays, which shows what the processes need for themselves, and then on large ones.
Memory is the resident size of this process and all its children, summed, and includes the user's own arrays.

With --candidates N it follows a long search on a tiny kernel instead, in which every candidate is different code.
"""

import argparse
import contextlib
import math
import os
import statistics
import tempfile
import threading
from pathlib import Path

import loopy as lp
import numpy as np
import psutil

import loopwright as lw

STRETCHES = 10

KERNELS = {
    # The domain, the statements, the shapes of the inputs and of the other arrays, and whether the size is built in.
    "triad": ("{[i]: 0<=i<n}", "out[i] = x[i] + 3*y[i]", {"x,y": "n"}, {"out": "n"}, False),
    "update": ("{[i]: 0<=i<n}", "y[i] = y[i] / (1 + y[i]*y[i])", {"y": "n"}, {}, False),
    "blur": (
        "{[i,j]: 0<=i,j<n}",
        "out[i,j] = x[i,j+1] + x[i+1,j] + x[i+1,j+2] + x[i+2,j+1] - 4*x[i+1,j+1]",
        {"x": "n+2,n+2"},
        {"out": "n,n"},
        False,
    ),
    "upwind": (
        "{[i,j]: 0<=i,j<n}",
        "out[i,j] = v[i,j]*(x[i,j] if v[i,j] > 0.5 else x[i+1,j])",
        {"x": "n+1,n", "v": "n,n"},
        {"out": "n,n"},
        True,
    ),
}


def resident() -> tuple[float, float]:
    """Megabytes of this process, and of its children."""
    children = 0
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            children += child.memory_info().rss
    return psutil.Process().memory_info().rss / 1e6, children / 1e6


def in_files(folder: str) -> float:
    sizes = {}
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(OSError):
                facts = os.stat(os.path.join(parent, name))
                sizes[facts.st_ino] = facts.st_size
    return sum(sizes.values()) / 1e6


@contextlib.contextmanager
def peaks():
    """Gives a list that ends as the most megabytes in memory, and in scratch files."""
    found, is_over = [0.0, 0.0], threading.Event()

    def watch() -> None:
        while not is_over.wait(0.05):
            found[:] = max(found[0], sum(resident())), max(found[1], in_files(folder))

    with tempfile.TemporaryDirectory() as folder:
        usual, tempfile.tempdir = tempfile.tempdir, folder
        (watcher := threading.Thread(target=watch)).start()
        try:
            yield found
        finally:
            is_over.set()
            watcher.join()
            tempfile.tempdir = usual


def search(name: str, megabytes: float, **options) -> tuple[float, object]:
    """The megabytes that the arrays really have, and the result."""
    domain, code, read, written, is_fixed = KERNELS[name]
    shapes = {each: shape for names, shape in (read | written).items() for each in names.split(",")}
    axes = domain.partition("]")[0].count(",") + 1
    n = round((megabytes * 1e6 / 4 / len(shapes)) ** (1 / axes))
    arguments = [lp.GlobalArg(each, np.float32, shape=shape) for each, shape in shapes.items()]
    knl = lp.make_kernel(domain, code, [*arguments, ...], name=name, lang_version=(2018, 2))
    fixed = lp.fix_parameters(knl, n=n)
    shapes = {each: fixed.default_entrypoint.arg_dict[each].shape for each in shapes}
    rng = np.random.default_rng(0)
    inputs = {each: rng.random(shapes[each], np.float32) for names in read for each in names.split(",")}
    result = lw.tune(fixed if is_fixed else knl, inputs=inputs, store=False, **options)
    return sum(map(math.prod, shapes.values())) * 4 / 1e6, result


def large_arrays(names: list[str], megabytes: float, seconds: float, device: str | None) -> None:
    print("kernel   arrays MB  own MB  peak MB  (peak-own)/arrays  files MB  candidates  a minute", flush=True)
    for name in names:
        with peaks() as own:
            search(name, 1, budget=4, device=device)
        with peaks() as peak:
            arrays, result = search(name, megabytes, time_limit=seconds, device=device)
        count = sum(trial.status == "ok" and not trial.is_reused for trial in result.trials)
        memory = f"{arrays:9.0f} {own[0]:7.0f} {peak[0]:8.0f} {(peak[0] - own[0]) / arrays:18.1f} {peak[1]:9.0f}"
        print(f"{name:8} {memory} {count:11} {60 * count / result.elapsed:9.0f}")
        print(" " * 8, ", ".join(f"{phase} {spent:.1f} s" for phase, spent in result.time_spent.items()), flush=True)


@lw.recipe
def blocks(s, *, length):
    return s.split("i", length, outer="g.0")


def long_search(count: int) -> None:
    arguments = [lp.GlobalArg("x,out", np.float32, shape=("n",)), lp.ValueArg("n", np.int32)]
    knl = lp.make_kernel("{[i]: 0<=i<n}", "out[i] = 2*x[i]", arguments, lang_version=(2018, 2))
    samples = []

    def sample(progress) -> None:
        samples.append(resident())
        if progress.done and progress.done % max(1, count // STRETCHES) == 0:
            own, others = zip(*samples, strict=True)
            print(
                f"{progress.done:10} {max(own):10.0f} {statistics.median(others):10.0f} {max(others):10.0f}", flush=True
            )
            samples.clear()

    print("Resident MB since the row before\ncandidates     driver    workers  at most", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        space = lw.Space(length=range(100, 100 + count))
        options = {"strategy": "random", "budget": count, "timeout": 300, "store": Path(folder) / "store"}
        result = lw.tune(knl, blocks, space, sizes={"n": 10_000}, progress=sample, **options)
    measured = sum(trial.status == "ok" and not trial.is_reused for trial in result.trials)
    print(f"{measured} of {len(result.trials)} candidates were built, checked and timed.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=float, default=200)
    parser.add_argument("--kernels", default=",".join(KERNELS))
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--device")
    parser.add_argument("--candidates", type=int)
    options = parser.parse_args()
    if options.candidates:
        long_search(options.candidates)
    else:
        large_arrays(options.kernels.split(","), options.megabytes, options.seconds, options.device)


if __name__ == "__main__":
    main()
