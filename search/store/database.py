"""The store: every measurement, in SQLite. Rows are keyed on their content, so stores merge by copying rows."""

import contextlib
import dataclasses
import json
import os
import sqlite3
import time
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import platformdirs

from loopwright.backends.program import Program
from loopwright.backends.resources import Resources
from loopwright.common.errors import InputError, StoreError
from loopwright.search.measurement import Cause, Measurement
from loopwright.search.store import format_1
from loopwright.search.trial import Trial, pack_program, plain, unpack_program

STORE_VERSION = 2
_APPLICATION_ID = int.from_bytes(b"LpWr")
_MAGIC = b"SQLite format 3\0"
_SMALLEST_DATABASE = 512
_PATIENCE_SECONDS = 60

FOR_CALL = "for a call"
"""The kind of a measurement of a baseline that only says that its task was `autotuned`'s."""

# `program` is a Program's digest, and `task` a task's key. `cause` is the name of a Cause.
_TABLES = {
    "tasks": """key TEXT PRIMARY KEY, name TEXT, kernel TEXT, baseline TEXT, sizes TEXT, settings TEXT,
        device TEXT, has_reference INTEGER, flops INTEGER, bytes INTEGER, metric TEXT""",
    "programs": "digest TEXT PRIMARY KEY, zipped_json BLOB",
    "builds": "schedule TEXT PRIMARY KEY, program TEXT, status TEXT, reason TEXT, time_allowed REAL, cause TEXT",
    "measurements": """task TEXT, program TEXT, kind TEXT, status TEXT, reason TEXT, samples TEXT,
        time_allowed REAL, resources TEXT, made_at REAL, cause TEXT, PRIMARY KEY (task, program, kind)""",
    "trials": """task TEXT, recipe TEXT, params TEXT, program TEXT, steps TEXT, status TEXT, reason TEXT,
        seconds REAL, spread REAL, made_at REAL, cause TEXT, PRIMARY KEY (task, recipe, params, program)""",
    "races": "task TEXT, programs TEXT, samples TEXT, made_at REAL, PRIMARY KEY (task, programs)",
    "rankings": """task TEXT, finalists TEXT, is_complete INTEGER, made_at REAL, PRIMARY KEY (task, finalists)""",
}
BY_TASK = ("measurements", "trials", "races", "rankings")
_JSON_COLUMNS = {"sizes", "settings", "device", "params", "samples", "resources", "programs", "finalists"}


def default_path() -> Path:
    return Path(os.environ.get("LOOPWRIGHT_DATA_DIR") or platformdirs.user_data_dir("loopwright")) / "store.sqlite"


def path_of(location: Any) -> Path | None:
    """See `Store`."""
    if not (location is None or isinstance(location, bool | str | os.PathLike)) or location == "":
        raise InputError(f"store must be the path of a file, or False for none, not {location!r}")
    if location is False:
        return None
    return (default_path() if location in (None, True) else Path(location)).expanduser().absolute()


def is_database(path: Path) -> bool:
    with contextlib.suppress(OSError):  # Whoever goes on to use the file says why it cannot be.
        if path.is_file():
            with path.open("rb") as file:
                return file.read(len(_MAGIC)) == _MAGIC
    return False


class Store:
    """`location` is a path, None or True for the default one, or False for a store that lasts only while open."""

    def __init__(self, location: Any = None) -> None:
        self.path = path_of(location)
        with self._guard():
            if self.path:
                if self.path.is_dir():
                    raise StoreError(
                        f"the store {self.path} is a folder. Name a file, such as {self.path}/store.sqlite."
                    )
                # SQLite would take a file of one byte for an empty database, and write over it.
                if self.path.exists() and 0 < self.path.stat().st_size < _SMALLEST_DATABASE:
                    raise sqlite3.DatabaseError("file is not a database")
                self.path.parent.mkdir(parents=True, exist_ok=True)
            # A write-ahead log cannot work on a network file system. The rollback journal can, as far as its locks do.
            self._db = sqlite3.connect(self.path or "", timeout=_PATIENCE_SECONDS, isolation_level=None)
            self._db.row_factory = sqlite3.Row
            try:
                self._prepare()
            except BaseException:
                self._db.close()
                raise

    def _prepare(self) -> None:
        is_new = not (self.path and self.path.exists() and self.path.stat().st_size)
        self._is_of_format_1 = False
        self._db.execute("PRAGMA temp_store = MEMORY")
        with self._transaction(writes=is_new):  # A store that is only to be read may be read-only.
            (application,), (version,) = (
                self._db.execute(f"PRAGMA {p}").fetchone() for p in ("application_id", "user_version")
            )
            if application == 0 and not self._db.execute("SELECT 1 FROM sqlite_master").fetchone():
                for name, columns in _TABLES.items():
                    self._db.execute(f"CREATE TABLE {name} ({columns})")
                self._db.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
                self._db.execute(f"PRAGMA user_version = {STORE_VERSION}")
            elif application != _APPLICATION_ID:
                raise StoreError(
                    f"{self.path} is another program's database, and was left as it is. Name another store."
                )
            elif version not in (1, STORE_VERSION):
                raise StoreError(
                    f"the store {self.path} has format {version}, and this Loopwright reads format {STORE_VERSION}. "
                    "Upgrade Loopwright, or name another store."
                )
            elif (verdict := self._db.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
                raise sqlite3.DatabaseError(verdict.splitlines()[-1])
            elif lost := _TABLES.keys() - {name for (name,) in self._db.execute("SELECT name FROM sqlite_master")}:
                raise sqlite3.DatabaseError(f"it has no table {min(lost)}")
        self._db.execute("PRAGMA synchronous = NORMAL")
        if version == 1:
            format_1.show_causes(self._db)
            self._is_of_format_1 = True

    def close(self) -> None:
        self._db.close()

    def add_task(self, key: str, **columns: Any) -> None:
        self._put("tasks", key=key, **columns)

    def add_program(self, program: Program, schedule: str | None = None) -> None:
        """With the key of a `schedule`, also remember that it gave this code."""
        with self._guard(), self._transaction():
            self._put("programs", digest=program.digest(), zipped_json=pack_program(program))
            if schedule:
                self._put("builds", schedule=schedule, program=program.digest(), status="ok", reason="")

    def program(self, digest: str) -> Program | None:
        with self._guard():
            row = self._get("SELECT zipped_json FROM programs WHERE digest = ?", digest)
            program = unpack_program(row["zipped_json"]) if row else None
            if program and program.digest() != digest:
                raise ValueError("a program does not match its hash")
            return program

    def add_failed_build(self, schedule: str, found: Measurement) -> None:
        self._put("builds", schedule=schedule, **_outcome(found))

    def build(self, schedule: str) -> Program | Measurement | None:
        with self._guard():
            if not (row := self._get("SELECT * FROM builds WHERE schedule = ?", schedule)):
                return None
            return self.program(row["program"]) if row["program"] else _believed(row)

    def add_measurement(self, task: str, program: str, kind: str, found: Measurement) -> None:
        columns = {"samples": found.samples, "resources": [dataclasses.asdict(used) for used in found.resources]}
        self._put("measurements", task=task, program=program, kind=kind, **columns, **_outcome(found))

    def measurement(self, task: str, program: str, kind: str) -> Measurement | None:
        with self._guard():
            query = "SELECT * FROM measurements WHERE (task, program, kind) = (?, ?, ?)"
            if not (row := self._get(query, task, program, kind)):
                return None
            resources = tuple(Resources(**used) for used in row["resources"])
            return _believed(row, samples=tuple(map(float, row["samples"])), resources=resources)

    def add_trial(self, task: str, trial: Trial, program: str | None, steps: str | None) -> None:
        """A failure that the machine caused is left out."""
        if trial._cause is Cause.EXTERNAL:
            return
        columns = {name: getattr(trial, name) for name in ("recipe", "params", "status", "reason", "spread")}
        columns["cause"] = trial._cause and trial._cause.name
        seconds = trial.seconds if trial.status == "ok" else None
        self._put("trials", task=task, program=program or "", steps=steps, seconds=seconds, **columns)

    def add_race(self, task: str, samples: Mapping[str, Sequence[float]]) -> None:
        self._put("races", task=task, programs=sorted(samples), samples=samples)

    def race(self, task: str, programs: Sequence[str]) -> dict[str, tuple[float, ...]] | None:
        """The timings of just these programs, taken in turn."""
        with self._guard():
            row = self._get("SELECT samples FROM races WHERE (task, programs) = (?, ?)", task, _json(sorted(programs)))
            return row and {digest: tuple(map(float, row["samples"][digest])) for digest in programs}

    def add_ranking(self, task: str, finalists: Sequence[Mapping[str, Any]], is_complete: bool) -> None:
        """The end of one search: its finalists, the winner first."""
        self._put("rankings", task=task, finalists=finalists, is_complete=is_complete)

    def tasks(self, name: str | None = None) -> list[dict[str, Any]]:
        """Every task, or those of one name."""
        return self._select(
            "SELECT * FROM tasks WHERE name = coalesce(?, name) ORDER BY name, sizes, settings, key", name
        )

    def tasks_for_calls(self) -> list[dict[str, Any]]:
        """The baseline and sizes of each task of `autotuned`."""
        query = "SELECT baseline, sizes FROM tasks JOIN measurements ON (task, program, kind) = (key, baseline, ?)"
        return self._select(query, FOR_CALL)

    def trials(self, task: str) -> list[dict[str, Any]]:
        """The latest trial of each recipe and parameters, oldest first."""
        query = """SELECT recipe, params, status, reason, seconds, max(made_at) AS latest FROM trials WHERE task = ?
            GROUP BY recipe, params ORDER BY latest"""
        return self._select(query, task)

    def leaders(self, task: str, *, as_of: str, most: int) -> list[tuple[str, dict[str, Any]]]:
        """The recipes and parameters of the fastest trials, among those measured before the task `as_of` began.

        So a search that is run again starts from the same points, and can retrace its steps.
        """
        query = """SELECT t.recipe, t.params FROM trials t JOIN measurements m USING (task, program)
            WHERE t.task = ? AND t.status = 'ok' GROUP BY t.recipe, t.params
            HAVING min(m.made_at) < (SELECT coalesce(min(made_at), 9e999) FROM measurements WHERE task = ?)
            ORDER BY min(t.seconds), t.recipe, t.params LIMIT ?"""
        with self._guard():
            return [(row["recipe"], dict(row["params"])) for row in self._select(query, task, as_of, most)]

    def forget(self, task: str) -> None:
        """Drop what was found for `task`, once the checks behind it are in doubt."""
        with self._guard(), self._transaction():
            for table in BY_TASK:
                self._db.execute(f"DELETE FROM {table} WHERE task = ?", (task,))

    def _select(self, query: str, *values: Any) -> list[dict[str, Any]]:
        """Rows by the names of their columns, with those that hold JSON decoded."""
        with self._guard():
            return [
                {name: json.loads(value) if name in _JSON_COLUMNS else value for name, value in dict(row).items()}
                for row in self._db.execute(query, values).fetchall()
            ]

    def _get(self, query: str, *values: Any) -> Any:
        return next(iter(self._select(query, *values)), None)

    def _put(self, table: str, **columns: Any) -> None:
        columns |= {"made_at": time.time()} if table in BY_TASK else {}
        values = [_json(value) if name in _JSON_COLUMNS else value for name, value in columns.items()]
        query = f"INSERT OR REPLACE INTO {table} ({', '.join(columns)}) VALUES ({', '.join('?' * len(columns))})"
        with self._guard(), contextlib.nullcontext() if self._db.in_transaction else self._transaction():
            self._db.execute(query, values)

    @contextlib.contextmanager
    def _transaction(self, writes: bool = True) -> Iterator[None]:
        self._db.execute("BEGIN IMMEDIATE" if writes else "BEGIN")
        with self._db:
            if is_upgrading := writes and self._is_of_format_1:
                format_1.upgrade(self._db)
            yield
            is_upgrading &= self._db.in_transaction  # A rollback undoes the upgrade too.
        self._is_of_format_1 &= not is_upgrading

    @contextlib.contextmanager
    def _guard(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.ProgrammingError:
            raise
        except (OSError, sqlite3.OperationalError) as error:
            raise StoreError(f"the store {self.path} cannot be used ({error}). Name another store, or none.") from None
        except (sqlite3.DatabaseError, zlib.error, ValueError, TypeError, KeyError) as error:
            raise StoreError(
                f"the store {self.path} is damaged ({error}), and was left as it is. "
                "Move it aside, or name another store."
            ) from error


def _outcome(found: Measurement) -> dict[str, Any]:
    cause = found.cause and found.cause.name
    return {"status": found.status, "reason": found.reason, "time_allowed": found.limit, "cause": cause}


def _believed(row: Mapping[str, Any], **rest: Any) -> Measurement | None:
    """None for a failure that is to be tried again: one from format 1, or with a later release's cause."""
    cause = Cause.__members__.get(row["cause"])
    found = Measurement(row["status"], row["reason"], limit=row["time_allowed"], cause=cause, **rest)
    return found if found.is_lasting and (cause or not row["cause"]) else None


def _json(value: Any) -> str:
    return json.dumps(plain(value), sort_keys=True)
