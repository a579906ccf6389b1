"""Reading and writing the user's files, with short errors and nothing half written."""

import contextlib
import json
import os
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import platformdirs

from loopwright.common.errors import InputError


def as_path(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path) or "\0" in str(path):
        raise InputError(f"expected the path of a file, not {path!r}")
    return Path(os.path.expanduser(path))


def first_bytes(path: Any, count: int) -> bytes:
    try:
        with as_path(path).open("rb") as file:
            return file.read(count)
    except OSError as error:
        raise InputError(f"cannot read {str(path)!r}: {error.strerror}") from None


def read_bytes(path: Any, limit: int) -> bytes:
    if len(data := first_bytes(path, limit + 1)) > limit:
        raise InputError(f"{path} is larger than the limit of {limit >> 20} MB")
    return data


def decoded(data: bytes, errors: str) -> str:
    """Text in UTF-8, UTF-16 or UTF-32, less its BOM. `errors` says what becomes of other bytes, as for `decode`."""
    return data.decode(json.detect_encoding(data), errors)


def check_writable(path: Any) -> None:
    """For a file that will be written only after long work."""
    file = as_path(path).absolute()
    folder = next(parent for parent in file.parents if os.path.exists(parent)) if file.parents else file
    if os.path.isdir(file):
        raise InputError(f"cannot write {str(path)!r}: it is a folder. Name a file.")
    if not os.path.isdir(folder) or not os.access(folder, os.W_OK):
        raise InputError(f"cannot write {str(path)!r}: {folder} is not a folder that can be written to")


def write_text(path: Any, text: str) -> None:
    write_texts([(path, text)])


def write_texts(texts: Sequence[tuple[Any, str]]) -> None:
    """By path. The same bytes on every system. No existing file is replaced until all the new ones are complete."""
    named = " and ".join(repr(str(path)) for path, _ in texts)
    drafts: dict[Path, Path] = {}
    try:
        for path, text in texts:
            file, data = as_path(path), text.encode(errors="backslashreplace")
            if file.exists() and not file.is_file():  # Such as /dev/stdout.
                file.write_bytes(data)
                continue
            if (file := file.resolve()) in drafts:
                raise InputError(f"cannot write {named}: they are one file")
            file.parent.mkdir(parents=True, exist_ok=True)
            drafts[file] = file.with_name(f".{uuid.uuid4().hex}.part")
            drafts[file].write_bytes(data)
        for file, draft in drafts.items():
            draft.replace(file)
    except OSError as error:
        raise InputError(f"cannot write {named}: {error.strerror}") from None
    finally:
        for draft in drafts.values():
            with contextlib.suppress(OSError):
                draft.unlink()


def cache_dir() -> Path:
    """Where Loopwright keeps what it can work out again. The folder may be missing or unwritable."""
    return Path(os.environ.get("LOOPWRIGHT_CACHE_DIR") or platformdirs.user_cache_dir("loopwright"))
