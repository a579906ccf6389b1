"""JSON files as other programs leave them: gzipped, in another encoding, or cut off by an interrupted run."""

import json
import re
import zlib
from pathlib import Path
from typing import Any

from loopwright.common.errors import InputError

MOST_BYTES = 1 << 30

_GZIP = b"\x1f\x8b"
_STRUCTURE = re.compile(r'"(?:[^"\\]|\\.)*+(?:"|\\?\Z)|[][{}]')
_UNFINISHED = re.compile(r'\s*(?:"(?:[^"\\]|\\.)*+\\?|\\?u[0-9a-fA-F]*|[-+.\w]*)\s*')


def first_bytes(path: Path, count: int) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read(count)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def load(path: Path) -> tuple[Any, bool]:
    """The data, and whether the file was cut off. If so, an unfinished entry of a top-level table is dropped."""
    text = _text(path)
    try:
        try:
            return json.loads(text), False
        except json.JSONDecodeError as error:
            if text.startswith("{") and _UNFINISHED.fullmatch(text, error.pos) and (closed := _closed(text)):
                return json.loads(closed), True
            raise
    except json.JSONDecodeError as error:
        if not text.startswith(("{", "[")):
            raise InputError(
                f"{path} is {'not JSON' if text else 'empty'}. "
                "Give a store, a Kernel Tuner cache, a T4 file, or results that Loopwright wrote as JSON."
            ) from None
        raise InputError(f"{path} is damaged at line {error.lineno}, column {error.colno}: {error.msg}") from None
    except (RecursionError, ValueError) as error:
        raise InputError(f"{path} cannot be read as JSON: {error}") from None


def _text(path: Path) -> str:
    is_zipped = first_bytes(path, 2) == _GZIP
    data = b"" if path.stat().st_size > MOST_BYTES else first_bytes(path, path.stat().st_size)
    if is_zipped:
        data = _unzipped(data, path)
    if max(len(data), path.stat().st_size) > MOST_BYTES:
        raise InputError(f"{path} holds over {MOST_BYTES} bytes, which is the limit")
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        is_cut = error.end == len(data) and error.start >= len(data) - 3  # In the middle of its last character.
        text = data[: error.start].decode(json.detect_encoding(data)) if is_cut else data.decode("cp1252", "replace")
    return text.lstrip("\ufeff").strip().rstrip("\0\x1a")


def _unzipped(data: bytes, path: Path) -> bytes:
    """As much as there is, which `gzip` would refuse if the end were missing."""
    parts: list[bytes] = []
    room = MOST_BYTES + 1
    try:
        while data.startswith(_GZIP) and room > 0:
            stream = zlib.decompressobj(wbits=31)
            parts.append(stream.decompress(data, room))
            room, data = room - len(parts[-1]), stream.unused_data
    except zlib.error as error:
        raise InputError(f"{path} is a damaged gzip file ({error})") from None
    return b"".join(parts)


def _closed(text: str) -> str:
    """`text` as far as the end of its last whole entry, with the brackets that it then lacks."""
    closers: list[str] = []
    end, missing = 0, ""
    for token in _STRUCTURE.finditer(text):
        if token[0] in "{[":
            closers.append("}" if token[0] == "{" else "]")
        elif token[0] in "}]" and closers:
            closers.pop()
        else:
            continue
        if len(closers) <= 2:
            end, missing = token.end(), "".join(reversed(closers))
    return text[:end] + missing if missing else ""
