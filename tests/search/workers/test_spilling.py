"""Large arrays lie in files, and the checks on them, part by part, miss nothing."""

import contextlib
import gc
import io
import os
import pickle
import shutil
import tempfile

import numpy as np
import pytest
from checking import Checker, vector

from loopwright.search.checks.inputs import DRAWS, random_floats
from loopwright.search.checks.tolerance import _fits
from loopwright.search.store.database import Store
from loopwright.search.workers import device_service, spilling

COUNT = 5 * spilling.PART + 3


def files(folder):
    return [name for _, _, names in os.walk(folder) for name in names]


def test_a_large_array_goes_by_name_and_its_files_go_with_it(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(spilling, "_folders", type(spilling._folders)())
    values = np.arange(COUNT, dtype=np.float32)
    sent = spilling.dumps([flat := spilling.spilled(values), flat[5:8]])
    assert len(sent) < 1000
    whole, few = pickle.loads(sent)
    del flat
    assert len(files(tmp_path)) == 1 and list(few) == [5, 6, 7]
    np.testing.assert_array_equal(whole, values)
    np.testing.assert_array_equal(spilling.sample(whole, 1001), values[::1001])
    del whole
    gc.collect()
    assert os.listdir(tmp_path) == []


def test_where_the_disk_fills_an_array_stays_in_memory(monkeypatch):
    class Filling(io.FileIO):
        def write(self, data):
            return super().write(data if self.tell() < 4 * 2 * spilling.PART else data[:10])

    monkeypatch.setattr(io, "FileIO", Filling)
    doubled = spilling.by_parts(lambda part: 2 * part, values := np.arange(COUNT, dtype=np.float32))
    assert doubled.flags.writeable
    np.testing.assert_array_equal(doubled, 2 * values)


def test_the_last_of_the_disk_is_left_to_compilers_and_the_store(monkeypatch):
    usage = shutil.disk_usage("/")._replace(free=8 * COUNT)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    assert spilling.spilled(np.arange(COUNT, dtype=np.float32)).flags.writeable


def test_generated_inputs_are_those_of_one_draw():
    """Stored measurements are keyed on them."""
    drawn = random_floats(np.dtype(np.complex64), COUNT, DRAWS[0], np.random.default_rng(0))
    np.testing.assert_array_equal(drawn.view(np.float32), DRAWS[0](np.random.default_rng(0), 2 * COUNT).astype("f4"))


def test_whole_numbers_must_fit_one_scale_in_all_parts():
    values = np.ones(COUNT, np.float32)
    values[0], values[-1] = 0.125, 100
    assert _fits(values, 801) and not _fits(values, 800) and not _fits(values[::-1].copy(), 800)


@pytest.mark.devices("native", "opencl")
def test_one_wrong_element_is_found_in_any_part(device, monkeypatch):
    monkeypatch.setattr(device_service, "_MOVED", 2 * spilling.PART)
    with contextlib.closing(Store(False)) as store:
        verdict = Checker(device, store, vector("out[i] = 3*x[i]"), {"n": COUNT})
        assert verdict(vector("out[i] = x[i] + 2*x[i]")) == "ok"
        wrong = verdict(vector(f"out[i] = (3.0001 if i == {COUNT - 1} or i == 200000 else 3)*x[i]"))
    assert wrong.startswith("out[200000] is") and f"2 of {COUNT} values" in wrong
