"""A store as a whole: its winners, and merging and pruning it."""

import json
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from loopwright.backends.device import Device
from loopwright.backends.portfolio import Variant, device_from
from loopwright.common.conditions import Conditions
from loopwright.common.errors import StoreError
from loopwright.common.files import as_path
from loopwright.search.measurement import Cause
from loopwright.search.store.database import BY_TASK, Store, default_path

_IS_FAULT = f"({{0}}status = 'wrong' OR {{0}}cause IS '{Cause.FAULT.name}')"
"""Takes a prefix for the columns."""
_USED = "SELECT program FROM trials UNION SELECT program FROM measurements UNION SELECT baseline FROM tasks"


@dataclass(frozen=True, kw_only=True)
class Tuned:
    """One task: a kernel, with its sizes and inputs, on one device."""

    key: str
    name: str
    kernel: str | None
    baseline: str
    sizes: dict[str, int]
    settings: dict[str, Any]
    device: Device
    trials: int
    made_at: float
    """When it was last measured, in seconds since 1970."""
    leaders: tuple[dict[str, Any], ...]
    """The winner of each finished search, the best first, as `as_finalist` gave it. Old ones have no ``conditions``."""

    @property
    def winner(self) -> dict[str, Any] | None:
        return self.leaders[0] if self.leaders else None

    @property
    def is_provisional(self) -> bool:
        return bool(self.winner and self.winner.get("is_provisional"))

    def by_search(self) -> list["Tuned"]:
        """Once with each leader as its winner. Searches that made different promises share a task."""
        return [replace(self, leaders=(leader,)) for leader in self.leaders]

    @property
    def seconds(self) -> float:
        return self.winner["seconds"] if self.winner else math.inf

    @property
    def described(self) -> dict[str, Any]:
        """The sizes and options, as the user gave them."""
        return {name: value for name, value in (self.settings or self.sizes).items() if value is not None}


def exists(location: Any) -> bool:
    return location is not False and os.path.exists(default_path() if location in (None, True) else as_path(location))


class Archive(Store):
    def tuned(self, name: str | None = None) -> list[Tuned]:
        """Every task, or those of one name. The winner is the fastest finalist that no check has failed since."""
        with self._guard():
            return sorted(map(self._tuned, self.tasks(name)), key=lambda tuned: (tuned.name, tuned.key))

    def _tuned(self, row: Mapping[str, Any]) -> Tuned:
        def column(query: str) -> list[Any]:
            return [value for found in self._select(query, row["key"]) for value in found.values()]

        faulty = column(f"SELECT program FROM measurements WHERE task = ? AND {_IS_FAULT.format('')}")
        rankings = column("SELECT finalists FROM rankings WHERE task = ?")
        leaders = [next((entry for entry in ranking if entry["program"] not in faulty), None) for ranking in rankings]
        times = [at for table in BY_TASK for at in column(f"SELECT max(made_at) FROM {table} WHERE task = ?")]
        return Tuned(
            **{name: row[name] for name in ("key", "name", "kernel", "baseline")},
            sizes=dict(row["sizes"]),
            settings=dict(row["settings"]),
            device=device_from(row["device"]),
            trials=column("SELECT count(*) FROM trials WHERE task = ?")[0],
            made_at=max((at for at in times if at is not None), default=0.0),
            leaders=tuple(sorted(filter(None, leaders), key=_rank)),
        )

    def variant(self, tuned: Tuned) -> Variant:
        """The winner's code."""
        assert tuned.winner is not None
        digest = tuned.winner["program"]
        if (program := self.program(digest)) is None:
            raise StoreError(f"the store {self.path} has lost the code of the winner for {tuned.name}. Tune it again.")
        details = {name: tuned.winner[name] for name in ("recipe", "params")}
        conditions = self.conditions(tuned)
        if "conditions" not in tuned.winner:
            taken = {argument.name for argument in program.arguments}
            conditions = replace(conditions, fixed={name: n for name, n in tuned.sizes.items() if name not in taken})
        return Variant(program=program, sizes=tuned.sizes, steps=self._steps(tuned), conditions=conditions, **details)

    def conditions(self, tuned: Tuned) -> Conditions:
        """The winner's. Of one that was stored without them, only the promises among its steps are known."""
        assert tuned.winner is not None
        with self._guard():
            stored = tuned.winner.get("conditions")
            return Conditions.from_dict(stored) if stored else Conditions.from_steps(self._steps(tuned))

    def _steps(self, tuned: Tuned) -> str | None:
        """The winner's own, or else those of another candidate that gave its code."""
        assert tuned.winner is not None
        query = """SELECT steps FROM trials WHERE (task, program) = (?, ?)
            ORDER BY steps IS NULL, recipe != ?, recipe, params"""
        return (self._get(query, tuned.key, tuned.winner["program"], tuned.winner["recipe"]) or {}).get("steps")

    def merge(self, sources: Sequence["Archive"]) -> int:
        """Copy in all that `sources` hold, or on an error nothing, and return the number of rows that changed.

        Where both measured the same thing the later result stands, except that a fault is never forgotten.
        """
        others = [source for source in sources if not (source.path and self.path and source.path.samefile(self.path))]
        with self._guard(), self._transaction():
            before = self._db.total_changes
            for (table,) in self._db.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall():
                described = self._db.execute(f"PRAGMA table_info({_quoted(table)})").fetchall()
                columns = [_quoted(column[1]) for column in described]
                insert = f"INSERT INTO {_quoted(table)} VALUES ({', '.join('?' * len(columns))}) ON CONFLICT DO "
                for source in others:
                    rows = source._rows(f"SELECT {', '.join(columns)} FROM {_quoted(table)}")
                    self._db.executemany(insert + _on_conflict(columns), rows)
        return self._db.total_changes - before

    def _rows(self, query: str) -> Iterable[Any]:
        with self._guard():
            yield from self._db.execute(query)

    def prune(self, tasks: Sequence[Tuned], *, keep_winners: bool, dry_run: bool = False) -> int:
        """Drop `tasks`, or all of them but their finalists and faults. Returns the number of trials dropped."""
        count = "SELECT count(*) FROM trials"
        with self._guard():
            with self._transaction():
                (before,) = self._db.execute(count).fetchone()
                for task in tasks:
                    self._prune(task, keep_winners)
                if tasks:
                    self._db.execute(f"DELETE FROM programs WHERE digest NOT IN ({_USED})")
                    self._db.execute("DELETE FROM builds WHERE program NOT IN (SELECT digest FROM programs)")
                (after,) = self._db.execute(count).fetchone()
                if dry_run:
                    self._db.rollback()
            if tasks and not dry_run:
                self._db.execute("VACUUM")
        return int(before - after)

    def _prune(self, task: Tuned, keep_winners: bool) -> None:
        if not keep_winners:
            for table in BY_TASK:
                self._db.execute(f"DELETE FROM {table} WHERE task = ?", (task.key,))
            self._db.execute("DELETE FROM tasks WHERE key = ?", (task.key,))
            return
        rankings = self._select("SELECT finalists FROM rankings WHERE task = ?", task.key)
        kept = json.dumps([task.baseline, *(entry["program"] for row in rankings for entry in row["finalists"])])
        losers = "task = ? AND program NOT IN (SELECT value FROM json_each(?))"
        self._db.execute(f"DELETE FROM trials WHERE {losers}", (task.key, kept))
        self._db.execute(f"DELETE FROM measurements WHERE {losers} AND NOT {_IS_FAULT.format('')}", (task.key, kept))


def _rank(entry: Mapping[str, Any]) -> tuple[Any, ...]:
    return entry.get("is_provisional", False), entry["seconds"], entry["program"], "conditions" not in entry


def _quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def _on_conflict(columns: Sequence[str]) -> str:
    if '"made_at"' not in columns:
        return "NOTHING"
    order = f"({_IS_FAULT}, {{0}}made_at)" if '"status"' in columns else "{0}made_at"
    updates = ", ".join(f"{column} = excluded.{column}" for column in columns)
    return f"UPDATE SET {updates} WHERE {order.format('excluded.')} > {order.format('')}"
