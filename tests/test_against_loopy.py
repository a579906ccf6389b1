"""A quick part of `random_against_loopy.py`: whole random kernels give what they give under loopy."""

import functools
import itertools
import random

import pytest
import random_features
from random_against_loopy import compare

from loopwright.codegen import generate

pytestmark = pytest.mark.usefixtures("native")

PARTS = {*random_features.MIXED, *random_features.ALONE}


@functools.cache
def first_seed(part):
    return next(seed for seed in itertools.count() if random_features.draw_parts(random.Random(seed)) == [part])


@pytest.mark.parametrize("part", sorted(PARTS, key=lambda part: part.__name__), ids=lambda part: part.__name__)
def test_each_part(part, request):
    if part in random_features.ONLY_OPENCL:
        request.getfixturevalue("opencl")
    compare(first_seed(part), ["native"])


@pytest.mark.parametrize("device", ["opencl", "emulator"], indirect=True)
def test_the_other_targets(device):
    compare(first_seed(random_features.arithmetic), [device])


def test_a_wrong_generator_is_noticed(monkeypatch, opencl):
    def prepare(unit, right=generate.prepare):
        knl = (unit := right(unit)).default_entrypoint
        *others, last = knl.instructions
        return unit.with_kernel(knl.copy(instructions=[*others, last.copy(expression=last.expression + 1)]))

    monkeypatch.setattr(generate, "prepare", prepare)
    with pytest.raises(AssertionError, match="and loopy's has"):
        compare(first_seed(random_features.assumption), ["native"])
