import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

import loopwright as lw
from loopwright.search.measurement import Measurement
from loopwright.search.store.database import Store, default_path

FOUND = Measurement("ok", samples=(0.25, 0.5, 1.0))


def make(path):
    with closing(Store(path)) as store:
        for number in range(50):
            store.add_measurement("task", f"program {number}", "run", FOUND)


def execute(path, statement):
    with closing(sqlite3.connect(path)) as db, db:
        return db.execute(statement).fetchall()


def test_the_default_store_is_in_the_data_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("LOOPWRIGHT_DATA_DIR", str(tmp_path / "new"))
    make(None)
    assert default_path().parent == tmp_path / "new"
    with closing(Store(default_path())) as store:
        assert store.measurement("task", "program 7", "run") == FOUND
        assert store.measurement("other task", "program 7", "run") is None


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.write_text("x"), "is damaged"),
        (lambda path: path.write_text("notes\n" * 500), "is damaged"),
        (lambda path: path.write_bytes(path.read_bytes()[:9000]), "is damaged"),
        (lambda path: path.write_bytes(path.read_bytes()[:4096].ljust(path.stat().st_size, b"\xff")), "is damaged"),
        (lambda path: execute(path, "DROP TABLE trials"), "no table trials"),
        (lambda path: execute(path, "PRAGMA user_version = 99"), "has format 99"),
        (lambda path: execute(path, "PRAGMA application_id = 0"), "another program's database"),
    ],
)
def test_a_file_that_cannot_be_read_is_never_overwritten(tmp_path, spoil, message):
    make(path := tmp_path / "store")
    spoil(path)
    before = path.read_bytes()
    with pytest.raises(lw.Error, match=message):
        Store(path)
    assert path.read_bytes() == before


def test_a_damaged_row_and_an_unusable_path_are_errors(tmp_path):
    make(path := tmp_path / "store")
    execute(path, "UPDATE measurements SET samples = '[0.1,'")
    with closing(Store(path)) as store, pytest.raises(lw.Error, match="is damaged"):
        store.measurement("task", "program 7", "run")
    with pytest.raises(lw.Error, match="is a folder"):
        Store(tmp_path)
    with pytest.raises(lw.Error, match="cannot be used"):
        Store(path / "below")


def test_several_processes_create_and_write_one_store(tmp_path):
    script = (
        "import sys; from loopwright.search.store.database import Measurement, Store\n"
        "print(flush=True); input(); store = Store(sys.argv[1])\n"
        "for n in range(30): store.add_measurement(sys.argv[2], str(n), 'run', Measurement('ok', samples=(1.0,)))"
    )
    command = [sys.executable, "-c", script, tmp_path / "store"]
    writers = [subprocess.Popen([*command, name], stdin=subprocess.PIPE, stdout=subprocess.PIPE) for name in "abc"]
    for writer in writers:
        writer.stdout.readline()
    for writer in writers:
        writer.stdin.write(b"\n")
        writer.stdin.flush()
    for writer in writers:
        writer.communicate()
    assert [writer.returncode for writer in writers] == [0, 0, 0]
    assert execute(tmp_path / "store", "SELECT count(*) FROM measurements") == [(90,)]


def test_a_mistake_in_using_the_store_does_not_pass_for_damage():
    with closing(Store(False)) as store, pytest.raises(sqlite3.ProgrammingError):
        store.program(object())
