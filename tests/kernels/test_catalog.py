"""What must hold for every kernel of the library.

LOOPWRIGHT_SWEEP=N draws N configurations of each family of each kernel, in place of one, and runs them on
both back ends' real devices.
"""

import dataclasses
import itertools
import math
import os
import random
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from stepping import quickest

import loopwright as lw
from loopwright.backends.arguments import temporary_bytes
from loopwright.backends.device import Device
from loopwright.backends.limits import check_limits
from loopwright.backends.sizes import walk
from loopwright.common.errors import Rejected
from loopwright.kernels import catalog, registry

NAMES = list(catalog())
DRAWS = range(int(os.environ.get("LOOPWRIGHT_SWEEP", "1")))
PRIMES = (8209, 2053, 521, 263, 131, 67, 37, 19, 11, 7, 5, 3, 2)

GPU = Device(name="small GPU", kind="gpu", compute_units=2, vector_bytes=16, warp_size=32, max_group_size=256)
LARGE_GPU = dataclasses.replace(GPU, compute_units=108, max_group_size=1024, local_bytes=48 << 10)
CPUS = [Device(vector_bytes=16), Device(vector_bytes=32, compute_units=64), Device(vector_bytes=64, compute_units=2)]


def drawn_options(name, rng):
    """A value for each option, and for each size that is compiled in."""
    entry, symbolic = catalog()[name], lw.kernels.get(name).sizes
    small = {key: [v for v in values if isinstance(v, str) or v <= 5] for key, values in entry.choices.items()}
    return {key: rng.choice(small.get(key, (1, 2, 3))) for key in entry.defaults if key not in symbolic}


def at_sizes(name, options, lengths):
    sizes = dict(zip(lw.kernels.get(name).sizes, lengths, strict=False))
    if options.get("padding") == "valid":  # The lengths are then the output's.
        sizes |= {axis: sizes[axis] + options[f"filter_{axis}"] - 1 for axis in ("height", "width")}
    return lw.kernels.get(name, **options, **sizes)


def at_primes(name, options, rng, work):
    """With different primes for sizes, as large as `work` allows."""
    count = len(lw.kernels.get(name).sizes)
    for start in range(len(PRIMES) - count + 1):
        problem = at_sizes(name, options, rng.sample(PRIMES[start : start + count], count))
        if problem.flops + problem.bytes / 2 <= work:
            break
    return problem


def drawn_schedule(problem, recipes, planned_for, runs_on, rng):
    """A start of a recipe, or any point of its space, that the device admits."""
    plain, refusals = problem.schedule(planned_for), []
    for _ in range(20):
        recipe = rng.choice(recipes)
        params = rng.choice(recipe.starts(plain) + recipe.space(plain).sample(8, seed=rng.randrange(1 << 30)))
        try:
            s = recipe.schedule(plain, **params)
            check_limits(s.program(), runs_on, problem.sizes)
        except lw.IllegalStep:
            raise
        except Rejected as error:
            refusals.append(str(error))
        else:
            print(problem.settings, recipe.describe(params))
            return s
    pytest.fail(f"every candidate was refused: {refusals}")


def assert_right(problem, inputs, outputs):
    reference = problem.reference(**inputs)
    assert outputs.keys() == reference.keys()
    for name, exact in reference.items():
        found = outputs[name]
        assert exact.dtype in (np.float64, np.complex128)
        assert found.shape == exact.shape
        terms = problem.flops / max(exact.size, 1)
        rounding = np.finfo(np.result_type(found.dtype, np.float32)).eps
        atol = 16 * rounding * max(math.sqrt(terms), np.abs(exact).max())
        np.testing.assert_allclose(found, exact, rtol=np.finfo(found.dtype).eps, atol=atol, err_msg=str(problem.sizes))


def assert_scales(problem, program):
    """Ten times any size takes at most ten times the work-items and the scratch memory, rounding up aside."""

    def costs(sizes):
        return sum(math.prod(step.grid) for step in walk(program, sizes)), sum(temporary_bytes(program, sizes).values())

    before = costs(problem.sizes)
    for name, value in problem.sizes.items():
        after = costs({**problem.sizes, name: 10 * value})
        assert all(new <= 11 * old for old, new in zip(before, after, strict=True)), name


def drawn_cases():
    """The first draw takes every CPU recipe to the native device and every GPU recipe to OpenCL, and some across."""
    for draw, (number, name), family in itertools.product(DRAWS, enumerate(NAMES), ("cpu", "gpu")):
        own, other = ("native", "opencl") if family == "cpu" else ("opencl", "native")
        yield name, family, draw, own
        if draw or number % 3 == (family == "gpu") * 2:
            yield name, family, draw, other


@pytest.mark.parametrize(("name", "family", "draw", "device"), list(drawn_cases()), indirect=["device"])
def test_a_drawn_configuration_is_right_at_awkward_sizes(name, family, draw, device):
    rng = random.Random(f"{name} {family} {draw}")
    options = drawn_options(name, rng)
    ones, few = at_sizes(name, options, itertools.repeat(1)), at_sizes(name, options, (3, 2, 5, 7))
    usual, primes = lw.kernels.get(name, **options), at_primes(name, options, rng, 3e7)
    planned = [primes, usual, primes, usual, few, ones][(draw + rng.randrange(2)) % 6]
    planned_for = GPU if family == "gpu" else dataclasses.replace(device, vector_bytes=rng.choice([16, 32, 64]))
    recipes = planned.gpu_recipes if family == "gpu" else planned.cpu_recipes
    s = drawn_schedule(planned, recipes, planned_for, GPU if family == "gpu" else device, rng)
    assert_scales(usual, s.program())

    # Oclgrind builds several times faster, so the first draw sends only some kernels to a real OpenCL device.
    runs_on = device if draw or NAMES.index(name) % 6 == (family == "gpu") * 3 else quickest(device)
    function, small = s.compile(runs_on), at_primes(name, options, rng, 3e4)
    for problem in [ones, few] + ([primes] if runs_on is device else [small] * (family == "cpu")):
        inputs = problem.inputs(seed=draw)
        poisoned = {key: np.full(x.shape, np.nan, s.dtype(key)) for key, x in problem.reference(**inputs).items()}
        assert_right(problem, inputs, function(**inputs, **poisoned))
    if family == "gpu" and quickest(device) is not device:
        inputs = small.inputs(seed=draw)
        findings = lw.check(s, sizes=small.sizes, inputs=inputs, timeout=280)
        assert findings.ok, str(findings)
        assert_right(small, inputs, findings.outputs)


@pytest.mark.parametrize("name", NAMES)
def test_every_device_gets_starts_inside_the_space(name):
    usual, ones = lw.kernels.get(name), at_sizes(name, {}, itertools.repeat(1))
    for problem, described in [(usual, CPUS[0]), (usual, CPUS[1]), (usual, LARGE_GPU), (ones, CPUS[2]), (ones, GPU)]:
        plain = problem.schedule(described)
        for number, recipe in enumerate(problem.recipes(described)):
            space, starts = recipe.space(plain), recipe.starts(plain)
            assert starts or number > 0
            assert [start for start in starts if start not in space] == [], (recipe, described)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.slow
def test_the_reference_needs_memory_in_proportion_to_the_arrays(name):
    problem = at_primes(name, {}, random.Random(0), lw.kernels.get(name).flops / 16)
    inputs = problem.inputs()
    tracemalloc.start()
    try:
        outputs = problem.reference(**inputs)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    arrays = sum(2 * np.asarray(x).nbytes for x in inputs.values()) + sum(x.nbytes for x in outputs.values())
    assert peak <= 3 * arrays + (4 << 20)


@pytest.mark.parametrize("name", NAMES)
def test_a_wrong_size_or_option_is_answered_with_the_valid_ones(name):
    entry = catalog()[name]
    with pytest.raises(lw.Error, match="no setting 'size'") as raised:
        lw.kernels.get(name, size=3)
    assert all(key in str(raised.value) for key in entry.defaults)
    for key in entry.defaults:
        choices = entry.choices.get(key, range(1, 2**31))
        valid = f"from {choices[0]} to {choices[-1]}" if isinstance(choices, range) else ", ".join(map(str, choices))
        for wrong in (0, -1, 2.5, True, "many", 2**31):
            with pytest.raises(lw.Error, match=f"{name}: {key} must be .*{valid}, not"):
                lw.kernels.get(name, **{key: wrong})


def test_an_unknown_kernel_is_answered_with_the_names():
    with pytest.raises(lw.Error, match="no kernel 'saxpy'") as raised:
        lw.kernels.get("saxpy")
    assert all(name in str(raised.value) for name in NAMES)


def test_size_sets_hold_sizes_that_their_kernels_take():
    assert lw.kernels.size_set("dot")[::4] == [{"n": 1000}, {"n": 100_000}, {"n": 10_000_000}]
    assert {"m": 35, "n": 8457, "k": 1760} in lw.kernels.size_set("gemm", "deep-learning")
    for name in ("axpy", "gemv", "gemm", "dg-lift"):
        sizes = lw.kernels.size_set(name)[-1]
        assert lw.kernels.get(name, **sizes).settings.items() >= sizes.items()
    with pytest.raises(lw.Error, match=r"no size set 'thin'.*square, tall, wide"):
        lw.kernels.size_set("ger", "thin")
    with pytest.raises(lw.Error, match="These kernels do: axpy, dot"):
        lw.kernels.size_set("cauchy")


def test_the_manual_shows_how_to_add_a_kernel(monkeypatch, device):
    page = (Path(__file__).parents[2] / "docs/kernels.md").read_text(encoding="utf-8")
    monkeypatch.setattr(registry, "ENTRIES", {})
    exec(page.partition("## Adding a kernel")[2].partition("```python")[2].partition("```")[0], {})
    problem = registry.ENTRIES["row-norms"].problem({"m": 3, "n": 21})
    plain, (recipe,), inputs = problem.schedule(), problem.cpu_recipes, problem.inputs()
    assert_right(problem, inputs, recipe.schedule(plain, **recipe.starts(plain)[0]).compile(quickest(device))(**inputs))
    assert [name for name in NAMES if f"`{name}`" not in page] == []
