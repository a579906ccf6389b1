"""Candidates that give the same code."""

import loopy as lp
import numpy as np
from checking import run_kernels_in_process

import loopwright as lw


def test_known_code_costs_none_of_the_budget(native, monkeypatch):
    run_kernels_in_process(monkeypatch)
    knl = lp.make_kernel("{[i]: 0<=i<64}", "out[i] = 2*x[i]", lang_version=(2018, 2))
    recipe = lw.recipe(lambda s, size, idle: s.split("i", size) if size else s)
    space = [{"size": size, "idle": idle} for size in (0, 4, 8, 16) for idle in range(3)]
    options = {"inputs": {"x": np.ones(64)}, "reference": lambda x: 2 * x, "device": native, "store": False}
    heard = []
    result = lw.tune(knl, recipe, space, budget=2, strategy="exhaustive", workers=1, progress=heard.append, **options)
    assert len({trial.source for trial in (result.baseline, *result.trials)}) == len(result.trials) + 1 == 3
    assert result.best in result.ranking and max(progress.done for progress in heard) == 2
