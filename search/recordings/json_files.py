"""JSON files as other programs leave them: gzipped, in another encoding, or cut off by an interrupted run."""

import json
import re
import zlib
from pathlib import Path
from typing import Any

from loopwright.common.errors import InputError
from loopwright.common.files import decoded, read_bytes

MOST_BYTES = 1 << 30

_GZIP = b"\x1f\x8b"
_STRUCTURE = re.compile(r'"(?:[^"\\]|\\.)*+(?:"|\\?\Z)|[][{}]')
_UNFINISHED = re.compile(r'\s*(?:"(?:[^"\\]|\\.)*+\\?|\\?u[0-9a-fA-F]*|[-+.\w]*)\s*')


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
    data = read_bytes(path, MOST_BYTES)
    if data.startswith(_GZIP) and len(data := _unzipped(data, path)) > MOST_BYTES:
        raise InputError(f"{path} holds over {MOST_BYTES} bytes, which is the limit")
    # A file that was cut off may end in padding, or in half a character.
    return decoded(data, "replace").lstrip("\ufeff").strip().rstrip("\0\x1a\N{REPLACEMENT CHARACTER}")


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
