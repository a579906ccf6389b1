"""Stores and dispatchers find code by its hash. These are the hashes of format 1, and they are never renewed."""

import json
from pathlib import Path

import loopy as lp
import numpy as np
import pytest
from pinned import library_pins, library_schedule

import loopwright as lw
from loopwright.backends.device import Device
from loopwright.backends.devices import resolve
from loopwright.search.checks import oracle
from loopwright.search.clock import Clock
from loopwright.search.measurer import Measurer
from loopwright.search.store.database import Store
from loopwright.search.task import make_task

TASKS = json.loads((Path(__file__).parent / "stored" / "task-keys-1.json").read_bytes())


@pytest.fixture
def released_checks(monkeypatch):
    """Stronger checks give every task a new key, on purpose. Nothing else may."""
    monkeypatch.setattr(oracle, "CHECKS_VERSION", 2)


def named(pin):
    return f"{pin['kernel']}-{pin['device']}"


@pytest.mark.parametrize("pin", library_pins(), ids=named)
def test_saved_steps_give_the_same_programs(pin):
    s = library_schedule(pin)
    assert {target: s.program(target).digest() for target in pin["digests"]} == pin["digests"]


def test_what_candidates_are_checked_against_keeps_its_hash(released_checks):
    knl = lp.make_kernel("{[i]: 0<=i<n}", "y[i] = 2*x[i]", lang_version=(2018, 2))
    task = make_task(knl, None, {"x": np.arange(100, dtype="f4")}, None, Device())
    assert oracle.Oracle(task, None).identity() == "832349c2422598d150d0c6b343f5c6d29e563dcd83df110fa81a70e26eb580e9"


@pytest.mark.parametrize("pin", TASKS, ids=named)
def test_a_task_keeps_its_key_but_for_the_version_of_the_checks(pin, released_checks, monkeypatch):
    problem = lw.kernels.get(pin["kernel"], **pin["settings"])
    inputs = {
        name: (np.arange(np.size(value)).reshape(np.shape(value)) % 7).astype(np.asarray(value).dtype)
        for name, value in problem.inputs().items()
    }
    device = Device() if pin["device"] == "generic" else resolve(pin["device"])
    task = make_task(problem.kernel, problem.sizes, inputs, None, device)
    assert Measurer(task, None, Store(False), Clock(None, 30)).key == pin["key"]
    monkeypatch.undo()
    assert Measurer(task, None, Store(False), Clock(None, 30)).key != pin["key"]
