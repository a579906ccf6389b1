"""Strategies on recorded spaces, beside Kernel Tuner's and Optuna's: python benchmarks/search_recorded.py FOLDER

FOLDER holds Kernel Tuner caches or T4 files. A score is the optimum's time over the best found, averaged over the
spaces and seeds. Each distinct recorded point counts against the budget, failures too. A proposal that repeats a
point, or lies outside the recorded ones, is free.
"""

import argparse
import importlib.util
import json
import math
import random
import statistics
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np

from loopwright.search.recordings import reading
from loopwright.search.recordings.replay import Replay

MARKS = (50, 100)
CONTENDERS = "auto,auto/6,local,genetic,random,kernel_tuner:genetic_algorithm,kernel_tuner:pso,optuna:tpe"
MOST_PROPOSALS = 1000


def ours(replay: Replay, name: str, seeds: range) -> list[list[float]]:
    """``auto/6`` is asked six points ahead of what it has heard, as in a search with two build workers."""
    strategy, _, pending = name.partition("/")
    return [replay.run(strategy, max(MARKS), seed, int(pending or 1)) for seed in seeds]


def axes_and_times(replay: Replay) -> tuple[dict[str, list], dict[tuple, float]]:
    (space,) = replay.spaces
    axes = {name: sorted(values) for name, values in space.axes.items()}
    return axes, {tuple(point.params[name] for name in axes): seconds for point, seconds in replay.times.items()}


def kernel_tuner(replay: Replay, name: str, seeds: range) -> list[list[float]]:
    """In its simulation mode, with default settings. All seeds run inside one call, which reads the cache once."""
    from kernel_tuner import interface, util

    axes, times = axes_and_times(replay)
    runs = []

    def is_recorded(*values) -> bool:
        return tuple(values[0].values() if isinstance(values[0], dict) else values) in times

    def tune(searchspace, runner, options) -> list:
        for seed in seeds:
            random.seed(seed)
            np.random.seed(seed)
            runner.visited_results.clear()
            options["budget"] = util.TuningBudget(None, min(max(MARKS), len(times)))
            tried = interface.strategy_map[name].tune(searchspace, runner, options)
            points = dict.fromkeys(tuple(result[axis] for axis in axes) for result in tried if result)
            runs.append([times[point] for point in points if point in times])
        return []

    overheads = dict.fromkeys(("compile_time", "verification_time", "benchmark_time"), 0)
    entries = {
        ",".join(map(str, point)): dict(zip(axes, point, strict=True))
        | {"time": 1e3 * seconds if seconds < math.inf else "RuntimeFailedConfig", **overheads}
        for point, seconds in times.items()
    }
    header = {"device_name": "recorded", "kernel_name": "k", "tune_params_keys": list(axes), "tune_params": axes}
    with tempfile.TemporaryDirectory() as folder:
        (cache := Path(folder) / "cache.json").write_text(json.dumps(header | {"cache": entries}))
        interface.tune_kernel(
            *("k", "__global__ void k() {}", 1, [], axes),
            restrictions=is_recorded,
            strategy=type("EverySeed", (), {"tune": tune}),
            strategy_options={"max_fevals": max(MARKS)},
            cache=str(cache),
            simulation_mode=True,
            quiet=True,
        )
    return runs


def optuna(replay: Replay, name: str, seeds: range) -> list[list[float]]:
    """TPE with default settings. It maximises speed, and is told 0 for a failure or an invalid point."""
    import optuna

    if name != "tpe":
        raise SystemExit(f"no Optuna sampler {name!r}: only tpe is set up")
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    axes, times = axes_and_times(replay)
    choices = {axis: optuna.distributions.CategoricalDistribution(values) for axis, values in axes.items()}
    runs = []
    for seed in seeds:
        study = optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=seed))
        tried = {}
        for _ in range(MOST_PROPOSALS):
            trial = study.ask(choices)
            if (point := tuple(trial.params[axis] for axis in axes)) in times:
                tried[point] = times[point]
            study.tell(trial, 1 / times.get(point, math.inf))
            if len(tried) == min(max(MARKS), len(times)):
                break
        runs.append(list(tried.values()))
    return runs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--contenders", default=CONTENDERS, help=f"default: {CONTENDERS}")
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--first-seed", type=int, default=100, help="0 to 64 were used to develop the model")
    parser.add_argument("--optuna-seeds", type=int, help="fewer for Optuna, which is slow")
    args = parser.parse_args()
    paths = sorted([*args.folder.glob("*.json"), *args.folder.glob("*.json.gz")])
    if not paths:
        parser.error(f"{args.folder} holds no .json or .json.gz file")
    warnings.simplefilter("ignore")
    replays = [Replay(recording) for path in paths for recording in reading.read(path)]
    print("Spaces:", ", ".join(path.name for path in paths))
    print(f"{'':32}seeds  {'  '.join(f'{mark:5}' for mark in MARKS)}  CPU s  each space after {max(MARKS)}")
    for contender in args.contenders.split(","):
        package, _, name = contender.rpartition(":")
        if package and not importlib.util.find_spec(package):
            print(f"{contender:32}not installed. In the clone: pip install '.[bench]'")
            continue
        count = args.optuna_seeds if package == "optuna" and args.optuna_seeds else args.seeds
        run, began = {"": ours, "kernel_tuner": kernel_tuner, "optuna": optuna}[package], time.process_time()
        seeds = range(args.first_seed, args.first_seed + count)
        scores = [replay.scores(run(replay, name, seeds), MARKS) for replay in replays]
        means = "  ".join(f"{statistics.fmean(column):.3f}" for column in zip(*scores, strict=True))
        each = " ".join(f"{score[-1]:.2f}" for score in scores)
        print(f"{contender:32}{count:5}  {means}  {time.process_time() - began:5.0f}  {each}", flush=True)


if __name__ == "__main__":
    main()
