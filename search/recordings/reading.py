"""Recorded timings, read from a store, from our own exports, from Kernel Tuner caches and from T4 files."""

import contextlib
import math
import os
import statistics
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, get_args

from loopwright.common.errors import InputError
from loopwright.search.measurement import Status
from loopwright.search.recordings import json_files
from loopwright.search.store.database import Store, is_database

RECORDINGS_VERSION = 1

T4_WORDS: dict[Status, str] = {
    "ok": "correct",
    "rejected": "constraints",
    "build_failed": "compile",
    "wrong": "correctness",
    "crashed": "runtime",
    "timeout": "timeout",
}
_KERNEL_TUNER_WORDS: dict[str, Status] = {
    "InvalidConfig": "rejected",
    "CompilationFailedConfig": "build_failed",
    "RuntimeFailedConfig": "crashed",
    "ErrorConfig": "crashed",
}
_SECONDS = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "\N{MICRO SIGN}s": 1e-6, "\N{GREEK SMALL LETTER MU}s": 1e-6, "ns": 1e-9}
_SECONDS |= {"second": 1.0, "millisecond": 1e-3, "milisecond": 1e-3, "microsecond": 1e-6, "nanosecond": 1e-9}
_SECONDS["\N{REPLACEMENT CHARACTER}s"] = 1e-6  # The micro sign of a Windows code page.


class Row(NamedTuple):
    recipe: str
    params: dict[str, Any]
    status: Status
    seconds: float = math.inf
    reason: str = ""


@dataclass(frozen=True)
class Recording:
    """The timings of one problem on one device."""

    name: str
    device: str
    settings: dict[str, Any]
    rows: list[Row] = field(repr=False)
    is_cut_off: bool = False
    objective: str = ""
    """What the run that recorded it aimed at, if that was not the time. The rows hold times all the same."""

    @property
    def title(self) -> str:
        words = [self.name, *(f"{name}={value}" for name, value in self.settings.items())]
        return " ".join([*words, "on", self.device] if self.device else words)


def read(path: str | os.PathLike[str]) -> list[Recording]:
    """All that a file holds. Its contents say which format it has, and it is never changed."""
    path = Path(path).expanduser()
    if is_database(path):
        with contextlib.closing(Store(path)) as store:
            return of_store(store)
    data, is_cut_off = json_files.load(path)
    try:
        if isinstance(data, dict) and "cache" in data:
            return [_of_kernel_tuner(data, path, is_cut_off)]
        if isinstance(data, dict) and "results" in data:
            return _of_t4(data, path, is_cut_off)
        if isinstance(data, dict) and data.keys() & {"recordings", "trials"} and not is_cut_off:
            return _of_ours(data)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except (KeyError, TypeError, AttributeError, ValueError, OverflowError) as error:
        fault = f"{error} is missing" if isinstance(error, KeyError) else str(error)
        raise InputError(f"{path} is not laid out as its format requires: {fault}") from error
    if is_cut_off:
        raise InputError(f"{path} is cut off before its timings end")
    raise InputError(f"{path} is JSON, but not a Kernel Tuner cache, a T4 file or results that Loopwright wrote")


def of_store(store: Store, tasks: Container[str] | None = None) -> list[Recording]:
    """One for each of `tasks`, by key. By default, all that have trials."""
    return [
        Recording(task["name"], task["device"]["name"], task["settings"] or task["sizes"], list(map(_our_row, trials)))
        for task in store.tasks()
        if (tasks is None or task["key"] in tasks) and (trials := store.trials(task["key"]))
    ]


def _of_ours(data: Mapping[str, Any]) -> list[Recording]:
    """An export, or the output of `tune --json`."""
    if data["version"] != RECORDINGS_VERSION:
        raise InputError(f"it has format {data['version']!r}, and this Loopwright reads format {RECORDINGS_VERSION}")
    if "recordings" not in data:
        rows = [_our_row(trial) for trial in (data["baseline"], *data["trials"])]
        return [Recording(str(data["name"]), str(data["device"]["name"]), dict(data["sizes"]), rows)]
    return [
        Recording(str(each["name"]), str(each["device"]), dict(each["settings"]), list(map(_our_row, each["trials"])))
        for each in data["recordings"]
    ]


def _our_row(trial: Mapping[str, Any]) -> Row:
    params, status = dict(trial["params"]), trial["status"]
    if status not in get_args(Status):
        raise InputError(f"the trial {params} has the unknown status {status!r}")
    seconds = _time(trial["seconds"], params) if status == "ok" else math.inf
    return Row(str(trial["recipe"]), params, status, seconds, str(trial.get("reason") or ""))


def _of_kernel_tuner(data: Mapping[str, Any], path: Path, is_cut_off: bool) -> Recording:
    names, name = data["tune_params_keys"], str(data.get("kernel_name") or _stem(path))
    rows, objective = [], _other_than_time([data.get("objective")])
    for entry in data["cache"].values():
        params = {key: entry[key] for key in names}
        errors = (value for key, value in entry.items() if key not in params and isinstance(value, str))
        if error := next((error for error in errors if error in _KERNEL_TUNER_WORDS), None):
            rows.append(Row(name, params, _KERNEL_TUNER_WORDS[error], reason=error))
        elif objective and "time" not in entry:
            raise _no_time(objective, params)
        else:
            rows.append(_timed(name, params, entry["time"], 1e-3))
    size = data.get("problem_size")
    settings = {} if size is None else {"size": "x".join(map(str, size)) if isinstance(size, list) else size}
    return Recording(name, str(data.get("device_name") or ""), settings, rows, is_cut_off, objective)


def _of_t4(data: Mapping[str, Any], path: Path, is_cut_off: bool) -> list[Recording]:
    if not str(version := data.get("schema_version", "1.0.0")).startswith("1."):
        raise InputError(f"it has T4 format {version}, and this Loopwright reads format 1")
    metadata = data.get("metadata") or {}
    name, unit = str(metadata.get("kernel_name") or _stem(path)), metadata.get("timeunit") or "ms"
    statuses = {word: status for status, word in T4_WORDS.items()}
    rows = []
    aims: dict[str, None] = {}
    for entry in data["results"]:
        params, word = dict(entry["configuration"]), entry["invalidity"]
        recipe = str(params.pop(metadata["recipe_key"])) if "recipe_key" in metadata else name
        if word not in statuses:
            raise InputError(f"the result {params} has the invalidity {word!r}, not one of {', '.join(statuses)}")
        if word != "correct" or entry.get("correctness") == 0:
            rows.append(Row(recipe, params, "wrong" if word == "correct" else statuses[word]))
            continue
        measured = {str(each.get("name")).lower(): each for each in entry.get("measurements") or ()}
        own = _listed(entry.get("objectives") or data.get("objectives") or metadata.get("objectives"))
        timed = [aim for aim in own if _seconds_in(measured.get(aim.lower(), {}).get("unit"))]
        own = own or [str(each.get("name")) for each in measured.values() if "time" not in measured]
        aims |= dict.fromkeys(aim for aim in own if aim not in timed)
        if found := measured.get(timed[0].lower() if timed and "time" not in own else "time"):
            rows.append(_timed(recipe, params, found["value"], _unit(found.get("unit") or unit)))
        elif (objective := _other_than_time(own)) and not (entry.get("times") or {}).get("runtimes"):
            raise _no_time(objective, params)
        else:
            rows.append(_timed(recipe, params, entry["times"]["runtimes"], _unit(unit)))
    device, settings = str(metadata.get("device_name") or ""), dict(metadata.get("settings", {}))
    return [Recording(name, device, settings, rows, is_cut_off, _other_than_time(aims))]


def _listed(names: Any) -> list[str]:
    return [names] if isinstance(names, str) else list(map(str, names or ()))


def _other_than_time(objectives: Iterable[Any]) -> str:
    return " and ".join(str(name) for name in objectives if name and str(name).lower() != "time")


def _no_time(objective: str, params: Mapping[str, Any]) -> InputError:
    return InputError(f"its objective is {objective}, and {params} has no time. Replay compares only times.")


def _timed(recipe: str, params: dict[str, Any], value: Any, unit: float) -> Row:
    """Other tuners mark a failure by a word, a null, or a number that is no time."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            value = float(value)
    if isinstance(value, Sequence) and not isinstance(value, str) and value:
        value = statistics.fmean(_time(part, params) for part in value)
    is_word = isinstance(value, str) and not any(character.isdigit() for character in value)
    if value is None or is_word or (isinstance(value, float) and not value < 1e20):
        return Row(recipe, params, _KERNEL_TUNER_WORDS.get(str(value), "crashed"), reason=str(value))
    return Row(recipe, params, "ok", _time(value, params) * unit)


def _time(value: Any, params: Mapping[str, Any]) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
        raise InputError(f"the time of {params} is {value!r}, not a number above 0")
    return float(value)


def _seconds_in(unit: Any) -> float | None:
    spelt = str(unit).strip().lower()
    return _SECONDS.get(spelt) or _SECONDS.get(spelt.removesuffix("s"))


def _unit(word: Any) -> float:
    if (unit := _seconds_in(word)) is None:
        raise InputError(f"the unit of time {word!r} is not one of s, ms, us and ns")
    return unit


def _stem(path: Path) -> str:
    return path.name.removesuffix(".gz").removesuffix(".json").removesuffix(".t4")
