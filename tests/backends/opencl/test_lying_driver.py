"""A driver that lies about its vector width gives right answers, and what was stored on it is checked again."""

import contextlib
import dataclasses
import json
import os
import runpy
import shutil
import sqlite3
import subprocess
from pathlib import Path

import loopy as lp
import numpy as np
import pytest
from portfolios import in_order

import loopwright as lw
from loopwright.backends.devices import resolve
from loopwright.backends.opencl import width_probe
from loopwright.cli import main
from loopwright.common.errors import DeviceError, Rejected
from loopwright.search import lookup
from loopwright.search.trial import pack_program, unpack_program

pytest.importorskip("pyopencl")

STAND_IN = Path(__file__).parents[2] / "stand_in_opencl"
N = 1 << 16
X = np.linspace(-2, 2, N + 5, dtype=np.float32)
SIZES = {"n": N}


def kernel(statement="y[i] = tanh(x[i]) + k[i]", **dtypes):
    knl = lp.make_kernel("{[i]: 0<=i<n}", statement, name="wide", lang_version=(2018, 2))
    return lp.add_dtypes(knl, dtypes or {"x": np.float32, "k": np.int32})


def lanes(s, width):
    return s.vectorize("i", width=width)


def assert_right(function):
    k = np.arange(X.size, dtype=np.int32) % 7
    np.testing.assert_allclose(function(x=X, k=k)["y"], np.tanh(X) + k, atol=1e-5)


@pytest.fixture(scope="module")
def honest():
    try:
        device = resolve("opencl")
    except DeviceError as error:
        pytest.skip(f"no OpenCL device works: {error}")
    if not device.driver.startswith("PoCL") or device.kind != "cpu" or device.sound_vector_bytes:
        pytest.skip("the stand-in is built on a sound PoCL")
    return device


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@contextlib.contextmanager
def lying(cache, is_curable=True):
    from loopwright.backends.opencl import build, devices

    driver = runpy.run_path(str(STAND_IN / "lying_driver.py"))
    discover = devices.discover
    with pytest.MonkeyPatch.context() as patch:
        driver["install"](patch.setattr)
        patch.setenv("PYTHONPATH", str(STAND_IN), prepend=os.pathsep)
        patch.setenv("LOOPWRIGHT_CACHE_DIR", str(cache / str(is_curable)))
        patch.setenv(driver["INCURABLE"], "" if is_curable else "1")
        patch.setattr(width_probe, "known", {})
        discover.cache_clear()
        build.build_once.cache_clear()
        try:
            yield
        finally:
            discover.cache_clear()
            build.build_once.cache_clear()


@pytest.fixture
def liar(honest, cache):
    with lying(cache):
        yield resolve(honest.id)


@pytest.fixture(scope="module")
def old_store(honest, tmp_path_factory):
    """As a release with no probe left it: a winner of 16 lanes, and no word of the driver's fault."""
    path = tmp_path_factory.mktemp("store") / "store.sqlite"
    assert lw.tune(kernel(), lw.recipe(lanes), {"width": [16]}, sizes=SIZES, device=honest, store=path).best.params
    with contextlib.closing(sqlite3.connect(path)) as db, db:
        db.execute(
            "UPDATE tasks SET device = json_set(json_remove(device, '$.sound_vector_bytes'), '$.vector_bytes', 64)"
        )
    return path


@pytest.fixture
def store(old_store, tmp_path):
    return shutil.copy(old_store, tmp_path)


def test_a_driver_that_never_returns_is_found_out_for_good(opencl, monkeypatch):
    if opencl.kind != "cpu":
        pytest.skip("needs a driver for the CPU")
    monkeypatch.setenv("PYTHONPATH", str(STAND_IN), prepend=os.pathsep)
    monkeypatch.setenv("LYING_DRIVER_SPINS", "1")
    outcome = width_probe._try(opencl, [16, 32], 0)
    assert (outcome.passed, outcome.is_lasting) == (1, True)
    assert outcome.fault == "a kernel on vectors of 32 bytes ran on and on"


def test_a_sound_driver_is_left_alone(honest, store, monkeypatch):
    source = lanes(lw.Schedule(kernel()), 16).code()
    assert width_probe.made_safe(source, honest) == source
    monkeypatch.setattr(lookup, "first_right", None)
    assert_right(lw.lookup(kernel(), sizes=SIZES, device=honest, store=store))


def test_the_probe_survives_a_crash_and_is_remembered(liar, monkeypatch, capsys):
    assert (liar.vector_bytes, liar.sound_vector_bytes) == (32, 32)
    assert main(["devices"]) == 0
    said = capsys.readouterr().err
    assert "vectors of 64 bytes crashed" in said and "reports vectors of 64 bytes, and is planned for 32" in said
    width_probe.known.clear()
    monkeypatch.setattr(subprocess, "run", None)
    assert main(["devices", "--json"]) == 0
    (entry,) = (each for each in json.loads(capsys.readouterr().out)["devices"] if each["id"] == liar.id)
    assert (entry["vector_bytes"], entry["vector_probe"]["reported_bytes"], entry["works"]) == (32, 64, True)


@pytest.mark.parametrize(("lacks_avx512", "planned"), [(True, 32), (False, 64)])
def test_64_bytes_are_planned_for_only_with_avx512(honest, monkeypatch, tmp_path, lacks_avx512, planned):
    lines = f"probed {json.dumps(['', lacks_avx512])}\n" * 4
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: subprocess.CompletedProcess([], 0, lines, ""))
    with lying(tmp_path):
        device = resolve(honest.id)
    assert (device.vector_bytes, device.sound_vector_bytes) == (planned, 0)


def test_a_driver_with_no_right_width_does_not_work(honest, monkeypatch, tmp_path):
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: subprocess.CompletedProcess([], -11, "", ""))
    with lying(tmp_path), pytest.raises(DeviceError, match="does not work: a kernel on vectors of 16 bytes crashed"):
        resolve(honest.id)
    assert not list(tmp_path.rglob("*.json"))


@pytest.mark.parametrize(
    ("statement", "dtype", "width", "expected"),
    [
        ("y[i] = x[i] if x[i] > 0 else 3*x[i]", np.float64, 8, lambda x: np.where(x > 0, x, 3 * x)),
        ("y[i] = x[i] + 1", np.float16, 16, lambda x: x + 1),
    ],
)
def test_wide_vectors_are_right_only_with_the_cure(liar, monkeypatch, statement, dtype, width, expected):
    s, x = lanes(lw.Schedule(kernel(statement, x=dtype, y=dtype)), width), X.astype(dtype)
    np.testing.assert_array_equal(s.compile(liar)(x=x)["y"], expected(x))
    monkeypatch.setattr(width_probe, "prelude", lambda source, sound_bytes: "")
    assert not np.allclose(s.compile(liar)(x=x)["y"], expected(x))


def test_device_arrays_and_descriptions_from_before_the_probe(liar):
    from pyopencl.array import to_device

    from loopwright.backends.opencl.devices import open_queue

    run = lanes(lw.Schedule(kernel()), 16).compile(dataclasses.replace(liar, vector_bytes=64, sound_vector_bytes=0))
    queue = open_queue(liar)
    assert_right(run)
    assert_right(lambda **arrays: {"y": run(**{n: to_device(queue, a) for n, a in arrays.items()})["y"].get()})


def test_a_search_measures_afresh_and_its_workers_do_not_probe(store, liar, monkeypatch, tmp_path):
    monkeypatch.setenv("LOOPWRIGHT_CACHE_DIR", str(tmp_path / "empty"))
    result = lw.tune(kernel(), lw.recipe(lanes), {"width": [16]}, sizes=SIZES, device=liar, store=store)
    (trial,) = result.trials
    assert (trial.status, trial.is_reused) == ("ok", False)
    assert not list(tmp_path.glob("empty/vector-probes*"))
    lw.export(trial, tmp_path / "exported.py")
    from loopwright.backends.opencl.devices import open_queue

    assert_right(runpy.run_path(str(tmp_path / "exported.py"))["Kernel"](open_queue(liar)))


def test_an_old_winner_is_checked_once_and_served(store, liar, monkeypatch, capsys, tmp_path):
    checks, check = [], lookup.first_right
    monkeypatch.setattr(lookup, "first_right", lambda *arguments: checks.append(1) or check(*arguments))
    (tmp_path / "my.py").write_text(f"import runpy\nknl = runpy.run_path({__file__!r})['kernel']()\n")
    assert main(["export", f"{tmp_path}/my.py:knl", f"n={N}", "--store", store]) == 0
    assert "LW_WIDE float16 tanh(" in capsys.readouterr().out
    winner = lw.lookup(kernel(), sizes=SIZES, device=liar, store=store)
    assert (winner.params, checks) == ({"width": 16}, [1])
    assert_right(winner)
    assert main(["results", "--store", store, "--json"]) == 0
    assert len(json.loads(capsys.readouterr().out)["results"]) == 2


def wrong_above_one(program):
    source = program.source.replace("tanh(", "clipped(")
    return dataclasses.replace(program, source=f"#define clipped(x) tanh(fmin(x, 0.5f))\n{source}")


def test_an_old_winner_that_is_wrong_is_not_served(store, liar):
    with contextlib.closing(sqlite3.connect(store)) as db, db:
        for digest, packed in db.execute("SELECT * FROM programs").fetchall():
            if "float16" in (program := unpack_program(packed)).source:
                wrong = wrong_above_one(program)
                db.execute("INSERT INTO programs VALUES (?, ?)", (wrong.digest(), pack_program(wrong)))
                db.execute("UPDATE rankings SET finalists = replace(finalists, ?, ?)", (digest, wrong.digest()))
    with pytest.raises(lw.NotTuned, match=r"fails when checked again: lanes\(width=16\): y\[\d+\] is"):
        lw.lookup(kernel(), sizes=SIZES, device=liar, store=store)


def saved(path, device, *programs):
    lw.Dispatcher([in_order(device, *programs, defaults=SIZES)], []).save(path)
    return path


def test_an_old_dispatcher_is_checked(honest, liar, tmp_path):
    plain = lw.Schedule(kernel())
    wide = lanes(plain, 16).program()
    dispatcher = lw.Dispatcher.load(saved(tmp_path / "right.json", honest, wide), liar)
    assert_right(dispatcher)
    lw.export(dispatcher, tmp_path / "right.h")
    assert "LW_WIDE" in (tmp_path / "right.h").read_text()
    with pytest.raises(lw.NotTuned, match=r"fails when checked again: by hand: y\[\d+\] is"):
        lw.Dispatcher.load(saved(tmp_path / "wrong.json", honest, wrong_above_one(wide), plain.program()), liar)


def test_where_halves_do_not_help_wide_code_is_refused(honest, cache):
    with lying(cache, is_curable=False):
        device, s = resolve(honest.id), lw.Schedule(kernel())
        assert_right(s.vectorize("i").compile(device))
        with pytest.raises(Rejected, match=r"vectors of 64 bytes.*only up to 32.*gave wrong selects, conversions"):
            assert_right(lanes(s, 16).compile(device))
