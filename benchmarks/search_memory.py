"""Memory over a long search: python benchmarks/search_memory.py [--candidates 1000]

Every candidate is different code, and is built, checked and timed. The kernel is tiny, so that they are quick.
"""

import argparse
import statistics
import tempfile
from pathlib import Path

import loopy as lp
import numpy as np
import psutil

import loopwright as lw

STRETCHES = 10


@lw.recipe
def blocks(s, *, length):
    return s.split("i", length, outer="g.0")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--candidates", type=int, default=1000)
    count = parser.parse_args().candidates
    arguments = [lp.GlobalArg("x,out", np.float32, shape=("n",)), lp.ValueArg("n", np.int32)]
    knl = lp.make_kernel("{[i]: 0<=i<n}", "out[i] = 2*x[i]", arguments, lang_version=(2018, 2))
    driver, samples = psutil.Process(), []

    def sample(progress) -> None:
        workers = 0
        for child in driver.children():
            try:
                workers += child.memory_info().rss
            except psutil.Error:
                continue
        samples.append((driver.memory_info().rss / 1e6, workers / 1e6))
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


if __name__ == "__main__":
    main()
