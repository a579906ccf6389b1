"""Stores and dispatchers find code by its hash. These are the hashes of format 1, and they are never renewed."""

import json
from pathlib import Path

import loopy as lp
import numpy as np
import pytest

import loopwright as lw
from loopwright.backends.device import Device
from loopwright.search.oracle import Oracle
from loopwright.search.task import make_task

PINNED = json.loads((Path(__file__).parent / "stored" / "digests-1.json").read_bytes())


@pytest.mark.parametrize("pin", PINNED, ids=lambda pin: f"{pin['kernel']}-{pin['device']}")
def test_saved_steps_give_the_same_programs(pin):
    s = lw.Schedule.from_json(lw.kernels.get(pin["kernel"], **pin["settings"]).schedule(), json.dumps(pin["steps"]))
    assert {target: s.program(target).digest() for target in pin["digests"]} == pin["digests"]


def test_a_task_keeps_its_key():
    knl = lp.make_kernel("{[i]: 0<=i<n}", "y[i] = 2*x[i]", lang_version=(2018, 2))
    task = make_task(knl, None, {"x": np.arange(100, dtype="f4")}, None, Device())
    assert Oracle(task, None).identity() == "832349c2422598d150d0c6b343f5c6d29e563dcd83df110fa81a70e26eb580e9"
