"""Recorded timings written out as JSON, CSV or T4."""

import csv
import io
import json
import os
from collections.abc import Callable, Sequence
from typing import Any

from loopwright.common.errors import InputError
from loopwright.common.files import as_path, write_text
from loopwright.search.recordings.reading import RECORDINGS_VERSION, T4_WORDS, Recording, Row
from loopwright.search.store.database import is_database
from loopwright.search.trial import spelt

_COLUMNS = ("kernel", "settings", "device", "recipe", "status", "seconds", "reason")


def write(recordings: Sequence[Recording], path: str | os.PathLike[str], format: str | None = None) -> None:
    """By default the name gives the format: ``.json``, ``.csv``, or ``.t4.json``. A file is replaced whole or not."""
    path = as_path(path)
    endings = path.name.lower().split(".")[1:]
    format = format or ("t4" if endings[-2:] == ["t4", "json"] else "".join(endings[-1:]))
    if format not in FORMATS:
        raise InputError(f"cannot write {path} as {format!r}. End its name with .json, .csv or .t4.json.")
    if is_database(path):
        raise InputError(f"{path} is a database, and was left as it is. Name another file.")
    mark = "\N{BYTE ORDER MARK}" if format == "csv" else ""  # Without it, Excel reads the local code page.
    write_text(path, mark + FORMATS[format](recordings))


def _json(recordings: Sequence[Recording]) -> str:
    def trial(row: Row) -> dict[str, Any]:
        return row._asdict() | {"seconds": row.seconds if row.status == "ok" else None}

    listed = [
        {"name": each.name, "settings": each.settings, "device": each.device, "trials": list(map(trial, each.rows))}
        for each in recordings
    ]
    return json.dumps({"version": RECORDINGS_VERSION, "recordings": listed}, indent=1) + "\n"


def _csv(recordings: Sequence[Recording]) -> str:
    names = list(dict.fromkeys(name for each in recordings for row in each.rows for name in row.params))
    headings = list(_COLUMNS)
    for name in names:
        headings.append(_unused(name, headings if name not in _COLUMNS else [*headings, *names]))
    output = io.StringIO()
    # Text is quoted, so that a spreadsheet which splits at semicolons cannot find a formula inside it.
    writer = csv.writer(output, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(map(_cell, headings))
    for each in recordings:
        for row in each.rows:
            seconds = row.seconds if row.status == "ok" else ""
            fixed = (each.name, spelt(each.settings), each.device, row.recipe, row.status, seconds, row.reason)
            writer.writerow(map(_cell, (*fixed, *(row.params.get(name, "") for name in names))))
    return output.getvalue()


def _cell(value: Any) -> Any:
    """A number, or text that no spreadsheet takes for a formula."""
    if isinstance(value, int | float) and not isinstance(value, bool):
        return value
    value = value if isinstance(value, str) else json.dumps(value)
    return f"'{value}" if value.lstrip().startswith(("=", "+", "-", "@")) or value.startswith(("\t", "\r")) else value


def _t4(recordings: Sequence[Recording]) -> str:
    if len(recordings) != 1:
        titles = "".join(f"\n  {each.title}" for each in recordings[:10])
        raise InputError(f"a T4 file holds one problem on one device, and there are {len(recordings)}:{titles}")
    (recording,) = recordings
    metadata = {
        "timeunit": "milliseconds",
        "kernel_name": recording.name,
        "device_name": recording.device,
        "settings": recording.settings,
    }
    key = None
    if any(row.recipe != recording.name for row in recording.rows):
        key = metadata["recipe_key"] = _unused("recipe", [name for row in recording.rows for name in row.params])
    results = [
        {
            "configuration": ({key: row.recipe} if key else {}) | row.params,
            "times": {},
            "invalidity": T4_WORDS[row.status],
            "correctness": int(row.status == "ok"),
            "measurements": [{"name": "time", "value": row.seconds * 1e3, "unit": "ms"}] * (row.status == "ok"),
            "objectives": ["time"],
        }
        for row in recording.rows
    ]
    return json.dumps({"schema_version": "1.0.0", "metadata": metadata, "results": results}, indent=1) + "\n"


def _unused(name: str, taken: Sequence[str]) -> str:
    while name in taken:
        name += "_"
    return name


FORMATS: dict[str, Callable[[Sequence[Recording]], str]] = {"json": _json, "csv": _csv, "t4": _t4}
