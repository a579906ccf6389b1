"""Strategies on a fully measured space of the library's gemm: python benchmarks/search_gemm.py STORE

It measures all 72 points on the CPU, or resumes from STORE, and then replays each strategy on them with no starts.
"""

import argparse

import loopwright as lw
from loopwright.backends.devices import resolve
from loopwright.kernels.builtin.gemm_cpu import packed
from loopwright.search.recordings.replay import Replay
from loopwright.search.result import recording_of

SIZE = 256
MARKS = (5, 10, 20)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store")
    parser.add_argument("--seeds", type=int, default=20)
    args = parser.parse_args()
    device = resolve("cpu")
    fixed = {"width": device.vector_width("float32"), "block_rows": 96, "block_columns": SIZE, "ahead": ""}
    fixed |= {"pack_a": False, "split_k": False}
    space = lw.Space(
        rows=[2, 4, 6],
        vectors=[1, 2, 4],
        depth=[32, SIZE],
        pack_b=[False, True],
        unroll=[1, 4],
        **{name: [value] for name, value in fixed.items()},
    )
    problem = lw.kernels.get("gemm", m=SIZE, n=SIZE, k=SIZE)
    result = lw.tune(problem, packed, space, strategy="exhaustive", device=device, store=args.store, timeout=200)
    replay = Replay(recording_of(result))
    speeds = sorted(replay.optimum / seconds for seconds in replay.times.values())
    print(f"{len(speeds)} points on {device.name}, {device.compute_units} units. Failures: {result.failures or 'none'}")
    print(f"The best: {result.best.label}, {result.rate():.0f} GFLOP/s")
    print(f"The median point has {speeds[len(speeds) // 2]:.2f} of its speed, and the worst {speeds[0]:.2f}.")
    print(f"{'after':10}" + "".join(f"{mark:7}" for mark in MARKS))
    for strategy in ("auto", "local", "genetic", "random"):
        scores = replay.scores([replay.run(strategy, max(MARKS), seed) for seed in range(args.seeds)], MARKS)
        print(f"{strategy:10}" + "".join(f"{score:7.3f}" for score in scores))


if __name__ == "__main__":
    main()
