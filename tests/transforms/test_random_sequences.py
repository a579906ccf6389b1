"""A quick part of the random sequences, in which every step must come up."""

import io
import json
import subprocess
import sys
from pathlib import Path

import pytest
from random_sequences import SEEDS_A_KERNEL, Failure, Runner, unoptimised
from random_steps import DRAWS, HOMES
from stepping import quickest

from loopwright.ir import updates
from loopwright.transforms.step import STEPS, USER_STEPS

pytestmark = pytest.mark.filterwarnings("ignore::loopy.diagnostic.LoopyWarning", "ignore:the domain of")

OURS = sorted(STEPS.keys() - USER_STEPS.keys())


def test_every_step_is_drawn():
    assert sorted(name for name, (weight, _) in DRAWS.items() if weight > 0) == OURS


@pytest.mark.parametrize("kernels", sorted(set(HOMES.values())))
def test_every_step_succeeds_and_keeps_the_meaning(native, kernels):
    runner = Runner(native, io.StringIO(), build=unoptimised, kernels=kernels)
    steps = sorted(name for name, home in HOMES.items() if home == kernels)
    for seed in range(0, 150 * SEEDS_A_KERNEL, SEEDS_A_KERNEL):
        for name in steps:
            if not runner.tally["applied steps"][name]:
                print(seed, name)
                runner.run(seed, first=name)
        if not (missing := [name for name in steps if not runner.tally["applied steps"][name]]):
            break
    assert missing == []


@pytest.mark.devices("native", "opencl")
def test_a_range_of_seeds(device):
    options = ["--quick-builds"] if device.target == "c" else ["--loopy"]
    script = Path(__file__).parents[1] / "random_sequences.py"
    command = [sys.executable, script, "--count", "20", "--device", quickest(device).id, *options]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    tally = json.loads(done.stdout)
    assert tally["sequences"]["accepted and right"] >= 16
    assert {"derived for a cpu", "derived for a gpu"} <= tally["applied steps"].keys()


def test_a_step_that_loses_a_special_value_is_found(native, monkeypatch):
    monkeypatch.setattr(updates, "identity", lambda operation, dtype: dtype.type(operation == "product"))
    runner = Runner(native, io.StringIO(), build=unoptimised)
    with pytest.raises(Failure, match="wrong at"):
        [runner.run(seed, first="as_reduction") for seed in range(0, 150 * SEEDS_A_KERNEL, SEEDS_A_KERNEL)]
