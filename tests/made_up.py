"""Results and dispatchers with invented timings, so that views can be tested without a search."""

import math
import random

import loopy as lp
import numpy as np

import loopwright as lw
from loopwright.backends.device import Device
from loopwright.backends.portfolio import Portfolio, Variant
from loopwright.kernels import peaks
from loopwright.search.dispatch.dispatcher import Timed
from loopwright.search.result import Result
from loopwright.search.trial import BASELINE, Trial

DEVICE = Device(id="made-up", name="made-up CPU")
ROOFLINE = peaks.Roofline({"float32": 100e9}, ((1 << 20, 50e9), (1 << 28, 10e9)))


def knows_roofline(monkeypatch, device=DEVICE):
    monkeypatch.setitem(peaks._unsaved, device, ROOFLINE)


def trial(milliseconds=None, /, *, recipe="tiled", reason="", status="rejected", **params):
    if milliseconds is None:
        return Trial(recipe=recipe, params=params, status=status, reason=reason)
    return Trial(recipe=recipe, params=params, status="ok", seconds=milliseconds / 1e3, spread=0.025, runs=9)


def result(trials, **fields):
    """Of 1e8 flops and 2e6 bytes, which under `ROOFLINE` take at least 1 ms."""
    baseline = fields.pop("baseline", None) or trial(40, recipe=BASELINE)
    best = min([baseline, *trials], key=lambda each: each.seconds)
    usual = {"name": "scale", "sizes": {"n": 1000}, "device": DEVICE, "flops": 10**8, "bytes": 2 * 10**6}
    usual |= {"metric": "GFLOP/s", "elapsed": 12.0, "checked_against": "the reference"}
    return Result(best=best, baseline=baseline, trials=tuple(trials), **(usual | fields))


def many_trials(count):
    rng, trials = random.Random(0), []
    space = lw.Space(
        wg=[16, 32, 64, 128, 256, 512, 1024],
        depth=range(1, 65),
        tile=[(a, b) for a in (1, 2, 4, 16) for b in (2, 8, 16)],
        fetch=["strided", "contiguous", "local"],
        pad=[None, 1, 2],
        unroll=[False, True],
    )
    for point in space.sample(count):
        if (nbytes := 4 * point["wg"] * point["depth"]) > 65536:
            trials.append(trial(reason=f"local memory needs {nbytes} bytes, the limit is 65536", **point))
        elif rng.random() < 0.03:
            reason = f"error: {''.join(rng.choices('abcdef', k=9))} {'x' * 3000}"
            trials.append(trial(reason=reason, status=rng.choice(["build_failed", "crashed"]), **point))
        else:
            cost = 1.3 + abs(math.log2(point["wg"] / 128)) + abs(math.log(point["depth"] / 20)) + point["unroll"] / 3
            trials.append(trial(cost * rng.uniform(1, 1.5), **point))
    return trials


def kernel(name="rows"):
    knl = lp.make_kernel(
        "{[i,j]: 0<=i<m and 0<=j<n}", "y[i] = sum(j, a[i,j] * x[j])", name=name, lang_version=(2018, 2)
    )
    return lp.add_dtypes(knl, {"a,x": np.float32})


def dispatcher(name="rows", recipe="wide", heights=(10, 100, 10, 100)):
    """It takes variant 0 up to m = 1000, and variant 1 above."""
    program = lw.Schedule(kernel()).program()
    variants = tuple(Variant(program=program, recipe=recipe, params={"wg": wg}, sizes={}) for wg in (8, 64))
    tree = [{"size": "m", "at_most": 1000, "then": 1, "else": 2}, {"speeds": [900, 100]}, {"speeds": [100, 900]}]
    selector = {"trees": [tree], "grids": [[], []], "known": [], "units": 4}
    timed = [
        Timed(sizes={"m": m, "n": n}, variant=int(m > 1000), seconds=m * 1e-6, best_seconds=m * 0.9e-6, held_out=0.8)
        for m, n in zip((30, 300, 3000, 30000), heights, strict=True)
    ]
    return lw.Dispatcher([Portfolio(name=name, device=DEVICE, variants=variants, selector=selector)], timed)
