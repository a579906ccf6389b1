"""Portfolios made without a search, and what running their exports needs."""

import dataclasses
import functools
import os
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest

from loopwright import Error, kernels
from loopwright.backends.cuda import driver, nvrtc
from loopwright.backends.devices import resolve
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


def gpu():
    """The first GPU, or the stand-in for one. Skips where there is no driver."""
    try:
        driver.api()
    except Error as error:
        pytest.skip(str(error))
    return resolve("cuda:0")


def show_to_stand_in(module):
    """The stand-in driver runs only code whose source it has been shown."""
    if "STAND_IN_FOLDER" in os.environ:
        module.compile_source = nvrtc.compile_source


def opencl_loader():
    """The linker's options for the OpenCL library that pyopencl has loaded, its path first."""
    has_headers = not subprocess.run(["gcc", "-E", "-"], input=b"#include <CL/cl.h>", capture_output=True).returncode
    if not has_headers or not Path("/proc/self/maps").exists():
        pytest.skip("needs Linux, and OpenCL's headers: apt install opencl-c-headers")
    path = Path(re.search(r"/\S*/libOpenCL\S*", Path("/proc/self/maps").read_text())[0])
    return [path, f"-Wl,-rpath,{path.parent}"]


def without(folder, *modules):
    """An environment in which these modules cannot be imported."""
    hidden = folder / "hidden"
    hidden.mkdir(exist_ok=True)
    for name in modules:
        (hidden / f"{name}.py").write_text(f"raise ModuleNotFoundError('No module named {name}', name={name!r})")
    inherited = filter(None, [os.environ.get("PYTHONPATH")])
    return {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, (hidden, folder, *inherited)))}
