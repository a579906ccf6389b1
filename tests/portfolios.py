"""Portfolios made without a search, for the tests of dispatch and export."""

import dataclasses
import functools
import os

import numpy as np

from loopwright import kernels
from loopwright.backends.portfolio import Portfolio, Variant
from loopwright.search.dispatch.learning import Learner, Timings

FULL_SIZES = {"gemm": {"m": 37, "n": 19, "k": 300}, "dot": {"n": 10_007}, "cauchy": {"batch": 3, "n": 5, "length": 131}}


def variant(program, recipe="by hand", sizes=(), **params):
    return Variant(program=program, recipe=recipe, params=params, sizes=dict(sizes))


def in_order(device, *programs, **fields):
    """The selector prefers the earlier programs at every size."""
    count = len(programs)
    trees = [[{"speeds": list(range(count, 0, -1))}]]
    selector = {"trees": trees, "grids": [[]] * count, "known": [], "units": device.compute_units}
    variants = tuple(map(variant, programs))
    return Portfolio(name=programs[0].name, device=device, variants=variants, selector=selector, **fields)


def relaunched(program, **changes):
    return dataclasses.replace(program, launches=(dataclasses.replace(program.launches[0], **changes),))


@functools.cache
def library(name, device):
    """For gemm: a tiled variant, one that splits long sums, and the plain kernel. For the others, one variant."""
    problem = kernels.get(name, **FULL_SIZES[name])
    s = problem.schedule(device)

    def made(schedule, recipe):
        return variant(schedule.program(device.target), recipe, problem.sizes, width=4)

    if name == "dot":
        parts = s.split("i", 256, names="part,i_inner").reduce_across_groups("part")
        return Portfolio.of_one(name, device, made(parts, "two_stages"))
    if name == "cauchy":
        recipe = problem.recipes(device)[0]
        return Portfolio.of_one(name, device, made(recipe.schedule(s, **recipe.starts(s)[0]), recipe.name))
    rows = s.split("j", 4, names="vector,lane").vectorize("lane").split("i", 8, outer="g.0")
    split = s.split("l", 64, names="slab,step").reduce_across_groups("slab")
    variants = [made(rows, "rows"), made(split, "split"), made(s, "untransformed")]
    sizes = [
        {"m": 500, "n": 400, "k": 8},
        {"m": 64, "n": 64, "k": 64},
        {"m": 2, "n": 2, "k": 3000},
        {"m": 6, "n": 30, "k": 900},
    ]
    seconds = np.array([[1, 5, 9], [1, 2, 9], [4, 1, 9], [2, 1, 9]], float)
    kept, selector = Learner(Timings(sizes, variants, seconds, device.compute_units, ["k", "m", "n"]), 4).learn()
    return Portfolio(name=name, device=device, variants=tuple(variants[at] for at in kept), selector=selector)


def cases(name):
    """Problems that between them use every variant but gemm's plain one."""
    others = {"gemm": [{"m": 2, "n": 2, "k": 3000}, {"m": 45, "n": 70, "k": 9}], "dot": [{"n": 1}], "cauchy": []}
    return [kernels.get(name, **sizes) for sizes in (FULL_SIZES[name], *others[name])]


def assert_right(problem, outputs):
    expected = problem.reference(**problem.inputs())
    assert outputs.keys() == expected.keys()
    for name, value in expected.items():
        np.testing.assert_allclose(outputs[name], value, rtol=1e-4, atol=1e-4 * max(1.0, np.abs(value).max()))


def without(folder, *modules):
    """An environment in which these modules cannot be imported."""
    hidden = folder / "hidden"
    hidden.mkdir(exist_ok=True)
    for name in modules:
        (hidden / f"{name}.py").write_text(f"raise ModuleNotFoundError('No module named {name}', name={name!r})")
    inherited = filter(None, [os.environ.get("PYTHONPATH")])
    return {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, (hidden, folder, *inherited)))}
