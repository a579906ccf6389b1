"""Recipes that change the order of dependent iterations: which kernels get them, and that they are right."""

import dataclasses
import sys
from pathlib import Path

import numpy as np
import pytest
from random_sequences import PLANNED_FOR, unoptimised

import loopwright as lw
from loopwright.kernels.planning.derived import derive
from loopwright.kernels.planning.rescheduled import choices

sys.path.insert(0, str(Path(__file__).parents[3] / "benchmarks"))
from polybench import TABLE


def planned(name, family="cpu"):
    return lw.Schedule(TABLE[name].kernel(), TABLE[name].sizes, PLANNED_FOR[family])


@pytest.mark.parametrize(
    ("name", "family", "label", "params", "steps"),
    [
        ("jacobi_1d", "cpu", "time_tiles", {"height": 16}, {"tile_nest"}),
        ("seidel_2d", "cpu", "wavefront", {"run": 32}, {"tile_nest", "skew", "interchange"}),
        ("cholesky", "cpu", "blocked", {"block": 8}, {"split_at", "as_reduction", "precompute"}),
        ("doitgen", "cpu", "expanded", {}, {"expand"}),
        ("durbin", "gpu", "one_group", {"items": 32}, {"split"}),
    ],
)
def test_the_first_plan_is_right_below_and_above_one_tile(native, name, family, label, params, steps):
    plain = planned(name, family)
    recipe = derive(plain)[0]
    attempt = recipe._attempt(plain, recipe.starts(plain)[0] | params)
    assert (recipe.name, attempt.refusals) == (label, [])
    assert steps <= {step.name for step in attempt.s.steps}
    ours, baseline = unoptimised(attempt.s), unoptimised(plain)
    for length in (1, 3, 37):
        loops = dataclasses.replace(TABLE[name], sizes={size: length + at for at, size in enumerate(plain.sizes)})
        given = {key: values for key, values in loops.arrays().items() if key not in loops.temporaries}
        expected, found = (f(**{k: x.copy() for k, x in given.items()}, **loops.sizes) for f in (baseline, ours))
        for key, values in expected.items():
            np.testing.assert_allclose(found[key], values, rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("name", ["gemm", "symm", "atax", "gramschmidt", "adi"])
def test_other_kernels_never_reach_the_scheduler(name, monkeypatch):
    monkeypatch.delattr(choices, "Graph")
    s = planned(name)._started()
    assert list(choices.plans(s, s, [], [])) == []


def test_past_the_limit_the_other_recipes_remain_and_say_so(monkeypatch):
    monkeypatch.setattr(choices, "OPERATIONS", 50)
    *recipes, last = derive(planned("jacobi_1d"))
    assert recipes
    assert "time_tiles" not in [recipe.name for recipe in recipes]
    assert "loop t_0 are left out: isl's scheduler found no order within 50 operations" in "".join(last.notes())
