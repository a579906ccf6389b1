"""A store of format 1 is read as it lies, and upgraded whole at the first write."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from loopwright.search.measurement import Cause, Measurement
from loopwright.search.store.archive import Archive
from loopwright.search.store.database import Store

MACHINES = [
    ("build_failed", "the C compiler refused the code: error: unable to open output file: No space left on device"),
    ("build_failed", "the OpenCL compiler refused the code: clBuildProgram failed: BUILD_PROGRAM_FAILURE"),
    ("crashed", "the compiler died with SIGXFSZ"),
    ("crashed", "the kernel died with SIGTERM"),
    ("crashed", "the kernel died with exit code 1: libgomp: Thread creation failed"),
    ("crashed", "cuDevicePrimaryCtxRetain failed with CUDA_ERROR_DEVICE_UNAVAILABLE."),
    ("timeout", "the compiler was still running after 30 s"),
]


def dump(path):
    with closing(sqlite3.connect(path)) as db:
        db.row_factory = sqlite3.Row
        tables = [name for (name,) in db.execute("SELECT name FROM sqlite_master WHERE type = 'table'")]
        rows = {table: [dict(row) for row in db.execute(f"SELECT * FROM {table}")] for table in tables}
        return db.execute("PRAGMA user_version").fetchone()[0], rows


@pytest.fixture
def old(tmp_path):
    """With the winner's own code among the victims of the machine."""
    path = Path(shutil.copy(Path(__file__).with_name("failures-1.sqlite"), tmp_path))
    with closing(Archive(path)) as archive:
        (tuned,) = archive.tuned()
    with closing(sqlite3.connect(path)) as db, db:
        for kind, failure in enumerate(MACHINES):
            values = (tuned.key, tuned.winner["program"], str(kind), *failure)
            db.execute("INSERT INTO measurements VALUES (?, ?, ?, ?, ?, '[]', NULL, '[]', 1)", values)
            db.execute("INSERT INTO builds VALUES (?, NULL, ?, ?, NULL)", values[2:])
    return path, tuned


def assert_believes_only_the_candidates_own(store, old):
    path, tuned = old
    keys = [(row["task"], row["program"], row["kind"]) for row in dump(path)[1]["measurements"]]
    found = [each for key in keys if (each := store.measurement(*key))]
    assert sorted((each.status, each.cause) for each in found if each.status != "ok") == [
        ("crashed", Cause.FAULT),
        ("timeout", Cause.FAR_BEHIND),
        ("wrong", None),
    ]
    assert sum(each.status == "ok" for each in found) == 3
    assert not any(store.build(str(kind)) for kind in range(len(MACHINES)))
    assert store.tuned()[0].winner == tuned.winner


def test_reading_it_merging_from_it_and_a_dry_run_leave_it_as_it_is(old, tmp_path):
    before = old[0].read_bytes()
    with closing(Archive(old[0])) as archive, closing(Archive(tmp_path / "new")) as new:
        archive.prune(archive.tuned(), keep_winners=False, dry_run=True)
        new.merge([archive])
        for store in (archive, new):
            assert_believes_only_the_candidates_own(store, old)
    assert old[0].read_bytes() == before


def test_a_write_upgrades_it_and_loses_nothing_while_another_has_it_open(old):
    version, before = dump(old[0])
    with closing(Archive(old[0])) as first, closing(Archive(old[0])) as second:
        first.prune(first.tuned(), keep_winners=False, dry_run=True)
        for store in (first, second):
            assert_believes_only_the_candidates_own(store, old)
            store.add_race("task", {})
            assert_believes_only_the_candidates_own(store, old)
    upgraded, after = dump(old[0])
    assert (version, upgraded) == (1, 2) and after["races"].pop()["task"] == "task"
    for rows in after.values():
        for row in rows:
            row.pop("cause", None)
    assert after == before


def test_a_cause_is_kept_apart_from_the_wording():
    failures = [
        Measurement("timeout", "any words", limit=4, cause=Cause.FAR_BEHIND),
        Measurement("timeout", "it is called, far behind the best", limit=4),
    ]
    with closing(Store(False)) as store:
        for found in failures:
            store.add_measurement("task", "program", "run", found)
            store.add_failed_build("schedule", found)
            assert store.measurement("task", "program", "run") == store.build("schedule") == found
