"""Reading and writing the user's files, with short errors and nothing half written."""

import contextlib
import json
import os
import uuid
from pathlib import Path
from typing import Any

import platformdirs

from loopwright.common.errors import InputError


def as_path(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path) or "\0" in str(path):
        raise InputError(f"expected the path of a file, not {path!r}")
    return Path(os.path.expanduser(path))


def read_bytes(path: Any, limit: int) -> bytes:
    try:
        with as_path(path).open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise InputError(f"cannot read {str(path)!r}: {error.strerror}") from None
    if len(data) > limit:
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
    """The same bytes on every system. An existing file is replaced only once the new one is complete."""
    file, data = as_path(path), text.encode(errors="backslashreplace")
    draft = None
    try:
        if file.exists() and not file.is_file():  # Such as /dev/stdout.
            file.write_bytes(data)
            return
        file = file.resolve()
        file.parent.mkdir(parents=True, exist_ok=True)
        draft = file.with_name(f".{uuid.uuid4().hex}.part")
        draft.write_bytes(data)
        draft.replace(file)
    except OSError as error:
        raise InputError(f"cannot write {str(path)!r}: {error.strerror}") from None
    finally:
        if draft:
            with contextlib.suppress(OSError):
                draft.unlink()


def cache_dir() -> Path:
    """Where Loopwright keeps what it can work out again. The folder may be missing or unwritable."""
    return Path(os.environ.get("LOOPWRIGHT_CACHE_DIR") or platformdirs.user_cache_dir("loopwright"))
