"""Files that earlier versions wrote, one for each version of each format, still open whole. They are never renewed."""

import contextlib
import dataclasses
import importlib
import json
import pickle
import shutil
import sqlite3
from pathlib import Path

import numpy as np
import pytest
from pinned import SCHEDULES
from stepping import quickest

import loopwright as lw
from loopwright import moved
from loopwright.backends.call import Compiled
from loopwright.cli import main

STORED = Path(__file__).parent / "stored"
GEMM = {"m": 40, "n": 48, "k": 32}


def assert_multiplies(function):
    problem = lw.kernels.get("gemm", **GEMM)
    inputs = problem.inputs()
    np.testing.assert_allclose(function(**inputs)["c"], problem.reference(**inputs)["c"], atol=1e-4)


@pytest.mark.devices("native", "opencl")
def test_steps(device):
    text = (STORED / "steps-1.json").read_text(encoding="utf-8")
    s = lw.Schedule.from_json(lw.kernels.get("gemm").kernel, text)
    assert len(s.steps) == len(json.loads(text)["steps"])
    assert_multiplies(s.compile(quickest(device)))


@pytest.mark.filterwarnings("ignore:axpy was tuned on")
@pytest.mark.devices("opencl")
def test_a_dispatcher(device):
    dispatcher, x = lw.Dispatcher.load(STORED / "dispatcher-1.json", device), np.arange(77, dtype=np.float32)
    assert len(dispatcher.variants) > 1
    np.testing.assert_array_equal(dispatcher(alpha=2, x=x, y=x)["out"], 3 * x)


@pytest.mark.devices("opencl")
def test_a_store(device, tmp_path):
    path = shutil.copy(STORED / "store-1.sqlite", tmp_path)
    assert main(["results", "--store", path]) == 0
    with contextlib.closing(sqlite3.connect(path)) as connection, connection:  # Make it this device's.
        connection.execute("UPDATE tasks SET device = ?", [json.dumps(dataclasses.asdict(device))])
    assert_multiplies(lw.lookup(lw.kernels.get("gemm", **GEMM), store=path, device=device))


@pytest.fixture(scope="module")
def unpickled():
    return pickle.loads((STORED / "objects-1.pickle").read_bytes())


@pytest.mark.parametrize("name", ["register_tile", "pipelined", "masks"])
def test_a_pickled_schedule(unpickled, name):
    old, fresh = unpickled[name], SCHEDULES[name]()
    assert old.steps == fresh.steps
    for target in ("opencl", "cuda", "c"):
        assert old.code(target) == fresh.code(target)


def test_a_pickled_result_and_error(unpickled):
    best = unpickled["result"].best
    assert (best.status, best.schedule.steps) == ("ok", ())
    assert best.schedule.program("opencl").digest() == best.program.digest()
    assert isinstance(unpickled["error"], lw.IllegalStep)


@pytest.mark.devices("opencl")
def test_pickled_programs_run(unpickled, device):
    """On this device: the one that the pickles name is another machine's."""
    a, x = np.ones((3, 5), "f4"), np.arange(1000, dtype="f4")
    np.testing.assert_array_equal(Compiled(unpickled["compiled"].program, device)(a=a, b=a.T)["c"], a @ a.T)
    for holder in (unpickled["result"].best, *unpickled["dispatcher"].variants):
        np.testing.assert_array_equal(Compiled(holder.program, device)(alpha=2, x=x, y=x)["out"], 3 * x)


@pytest.mark.parametrize(
    ("module", "name", "home"),
    [
        ("kernels.gemm_cpu", "packed", "kernels.builtin.gemm_cpu"),
        ("kernels.blocks", "blocks_of", "kernels.planning.blocks"),
        ("kernels.derived.attempt", "Attempt", "kernels.planning.derived.attempt"),
        ("backends.linear", "Linear", "ir.linear"),
    ],
)
def test_pickled_recipes_find_what_has_moved(module, name, home):
    found = pickle.loads(f"cloopwright.{module}\n{name}\n.".encode())
    assert found is getattr(importlib.import_module(f"loopwright.{home}"), name)


def test_every_old_path_leads_to_a_module():
    for old in moved._MOVED:
        assert not hasattr(importlib.import_module(f"loopwright.{old}"), "no_such_name")
