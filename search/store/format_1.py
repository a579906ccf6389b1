"""Stores of format 1, whose rows have no cause. They are read as they lie, and upgraded at the first write."""

import re
import sqlite3

from loopwright.search.measurement import Cause

_TABLES = ("builds", "measurements", "trials")
_CAUSE = "cause_in_format_1(status, reason)"
_FAULT = re.compile(r"(at small sizes, )?the (untransformed )?kernel died with SIG(SEGV|FPE|ILL)|a kernel failed with")


def _cause(status: str, reason: str | None) -> str | None:
    """From the words that format 1 wrote. It never asked whether the machine was at fault, so most are in doubt."""
    if status == "timeout" and (reason or "").endswith(", far behind the best"):
        return Cause.FAR_BEHIND.name
    if status == "crashed" and _FAULT.match(reason or ""):
        return Cause.FAULT.name
    return Cause.UNPROVEN.name if status in ("build_failed", "crashed", "timeout") else None


def show_causes(db: sqlite3.Connection) -> None:
    """Hide the tables behind views that have causes. Only this connection sees them, and the file does not change."""
    db.create_function("cause_in_format_1", 2, _cause, deterministic=True)
    for table in _TABLES:
        db.execute(f"CREATE TEMP VIEW {table} AS SELECT *, {_CAUSE} AS cause FROM main.{table}")


def upgrade(db: sqlite3.Connection) -> None:
    """To format 2, inside a transaction, after `show_causes`. Another process may have done it meanwhile."""
    (version,) = db.execute("PRAGMA user_version").fetchone()
    for table in _TABLES:
        db.execute(f"DROP VIEW temp.{table}")
        if version == 1:
            db.execute(f"ALTER TABLE {table} ADD COLUMN cause TEXT")
            db.execute(f"UPDATE {table} SET cause = {_CAUSE} WHERE status != 'ok'")
    if version == 1:
        db.execute("PRAGMA user_version = 2")
