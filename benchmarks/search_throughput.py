"""Candidates a minute, against a plain serial loopy script: python benchmarks/search_throughput.py

Both sides take the same plain loopy function through the same points, each in a fresh process with empty caches, and
are timed from its start to its end. The script transforms, generates, builds and runs five times. `tune` also measures
the baseline, checks every candidate, stores it and holds finals.
"""

import argparse
import itertools
import os
import subprocess
import sys
import tempfile
import time

import loopy as lp
import numpy as np

NODES, ELEMENTS = 35, 20_000


def kernel():
    arguments = [
        lp.GlobalArg("mat", np.float32, shape=(NODES, NODES)),
        lp.GlobalArg("vec,result", np.float32, shape=(NODES, "n")),
        lp.ValueArg("n", np.int32),
    ]
    domain = f"{{[i,j,k]: 0<=i,j<{NODES} and 0<=k<n}}"
    return lp.make_kernel(domain, "result[i,k] = sum(j, mat[i,j]*vec[j,k])", arguments, lang_version=(2018, 2))


def transform(knl, wg, rows, unroll):
    knl = lp.split_iname(knl, "k", wg, outer_tag="g.0", inner_tag="l.0")
    knl = lp.split_iname(knl, "i", rows, outer_tag="g.1", inner_tag="ilp")
    return lp.split_iname(knl, "j", unroll, inner_tag="unr")


def points(count: int) -> list[dict[str, int]]:
    grid = itertools.product(range(32, 1025, 16), (1, 5, 7), (1, 5, 7))
    return [{"wg": wg, "rows": rows, "unroll": unroll} for wg, rows, unroll in itertools.islice(grid, count)]


def serial(count: int, device: str, folder: str) -> None:
    import pyopencl as cl
    import pyopencl.array

    _, platform, number = device.split(":")
    queue = cl.CommandQueue(cl.Context([cl.get_platforms()[int(platform)].get_devices()[int(number)]]))
    rng, knl = np.random.default_rng(0), kernel()
    mat, vec = (cl.array.to_device(queue, rng.random((NODES, width), np.float32)) for width in (NODES, ELEMENTS))
    result = cl.array.empty_like(vec)
    for point in points(count):
        run = transform(knl, **point).executor(queue.context)
        for _ in range(5):
            run(queue, mat=mat, vec=vec, result=result)
            queue.finish()


def tuned(count: int, device: str, folder: str) -> None:
    import loopwright as lw

    options = {"sizes": {"n": ELEMENTS}, "budget": count, "device": device, "store": os.path.join(folder, "store")}
    result = lw.tune(kernel(), transform, lw.Space.of(points(count)), strategy="exhaustive", **options)
    assert sum(trial.status == "ok" and not trial.is_reused for trial in result.trials) == count, result.failures
    print("  " + ", ".join(f"{phase} {seconds:.1f} s" for phase, seconds in result.time_spent.items()))


def main() -> None:
    sides = {"serial": serial, "tuned": tuned}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--candidates", type=int, default=45)
    parser.add_argument("--only", choices=sides)
    parser.add_argument("--inside", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.inside:
        return sides[args.only](args.candidates, *args.inside)

    from loopwright.backends.devices import resolve

    device, rates = resolve("opencl"), {}
    print(f"{args.candidates} candidates on {device.name}, {device.compute_units} units", flush=True)
    for side in [args.only] if args.only else sides:
        with tempfile.TemporaryDirectory() as folder:
            caches = dict.fromkeys(("XDG_CACHE_HOME", "POCL_CACHE_DIR", "LOOPWRIGHT_CACHE_DIR"), folder)
            command = [sys.executable, __file__, "--candidates", str(args.candidates), "--only", side]
            began = time.monotonic()
            subprocess.run([*command, "--inside", device.id, folder], env=os.environ | caches, check=True)
            seconds = time.monotonic() - began
        rates[side] = 60 * args.candidates / seconds
        print(f"{side}: {seconds:.1f} s, {rates[side]:.1f} candidates a minute", flush=True)
    if len(rates) == 2:
        print(f"ratio: {rates['tuned'] / rates['serial']:.2f}")


if __name__ == "__main__":
    main()
