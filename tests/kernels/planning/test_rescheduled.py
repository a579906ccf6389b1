"""Recipes that change the order of dependent iterations: which kernels get them, and that they are right."""

# ruff: noqa: B007, F821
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
import polybench
from loop_nests_source import collection

TABLE, nest = collection()
TABLE.update(polybench.TABLE)


@nest(prepare=polybench.dominant, n=500)
def backwards(a: "n,n", x: "n"):
    for i in range(n - 1, -1, -1):
        for j in range(i + 1, n):
            x[i] -= a[i, j] * x[j]
        x[i] /= a[i, i]


@nest(prepare=polybench.dominant, n=500)
def with_a_sum(a: "n,n", b: "n", x: "n"):
    for i in range(n):
        x[i] = (b[i] - sum(a[i, j] * x[j] for j in range(i))) / a[i, i]


@nest(prepare=polybench.dominant, n=500)
def with_a_multiplier(a: "n,n"):
    for k in range(n):
        for i in range(k + 1, n):
            factor = a[i, k] / a[k, k]
            for j in range(k + 1, n):
                a[i, j] -= factor * a[k, j]


@nest(steps=100, n=1_000_000)
def through_a_temporary(a: "n", tmp: "n"):
    for t in range(steps):
        for i in range(1, n - 1):
            tmp[i] = 0.5 * (a[i - 1] + a[i + 1])
        for i in range(1, n - 1):
            a[i] = tmp[i]


@nest(m=1000, steps=100, n=1_000_000)
def in_a_batch(a: "m,n", b: "m,n"):
    for e in range(m):
        for t in range(steps):
            for i in range(1, n - 1):
                b[e, i] = 0.5 * (a[e, i - 1] + a[e, i + 1])
            for i in range(1, n - 1):
                a[e, i] = 0.5 * (b[e, i - 1] + b[e, i + 1])


def planned(name, family="cpu"):
    return lw.Schedule(TABLE[name].kernel(), TABLE[name].sizes, PLANNED_FOR[family])


@pytest.mark.parametrize(
    ("name", "family", "label", "params", "steps"),
    [
        ("jacobi_1d", "cpu", "time_tiles", {"height": 16}, {"tile_nest"}),
        ("seidel_2d", "cpu", "wavefront", {"run": 32}, {"tile_nest", "skew", "interchange"}),
        ("cholesky", "cpu", "blocked", {"block": 8}, {"split_at", "as_reduction", "precompute"}),
        ("backwards", "cpu", "blocked", {"block": 8}, {"reverse", "split_at"}),
        ("with_a_sum", "cpu", "blocked", {"block": 8}, {"accumulate", "expand", "split_at"}),
        ("with_a_multiplier", "cpu", "blocked", {"block": 8}, {"expand", "precompute"}),
        ("through_a_temporary", "cpu", "time_tiles", {"height": 16}, {"tile_nest", "tag"}),
        ("in_a_batch", "cpu", "time_tiles", {"height": 16}, {"tile_nest", "tag"}),
        ("gramschmidt", "cpu", "transposed", {}, {"layout"}),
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
        sizes = {size: length + at for at, size in enumerate(sorted(plain.sizes, reverse=True))}
        loops = dataclasses.replace(TABLE[name], sizes=sizes)
        given = {key: values for key, values in loops.arrays().items() if key not in loops.temporaries}
        expected, found = (f(**{k: x.copy() for k, x in given.items()}, **loops.sizes) for f in (baseline, ours))
        for key, values in expected.items():
            np.testing.assert_allclose(found[key], values, rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("name", ["gemm", "symm", "atax", "syrk", "adi"])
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


def test_a_product_multiplies_by_its_constant_once_for_each_packed_value():
    plain = planned("gemm")
    recipe = derive(plain)[0]
    tuned = recipe.schedule(plain, **recipe.starts(plain)[0])
    scaled = [insn for insn in tuned._flat.instructions if "1.5" in str(getattr(insn, "expression", ""))]
    assert [insn.assignee_name for insn in scaled] == ["b_panel"]
