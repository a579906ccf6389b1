"""Writing a C file and its header side by side."""

import os
from collections.abc import Mapping
from typing import Any

from loopwright.backends.export.outline import SIGNATURE
from loopwright.common.errors import InputError
from loopwright.common.files import as_path, check_writable, first_bytes, write_texts


def paths_of(path: Any) -> dict[str, str]:
    """By suffix. `path` ends in one of the two, and is kept as it is spelled."""
    given, suffix = os.fspath(path), as_path(path).suffix
    stem = given[: given.rindex(suffix)]
    return {each: given if each == suffix.lower() else stem + each for each in (".c", ".h")}


def write_pair(path: Any, texts: Mapping[str, str]) -> None:
    paths = paths_of(path)
    for each in paths.values():
        check_writable(each)
        _check_replaceable(each, is_named=each == os.fspath(path))
    write_texts([(each, texts[suffix]) for suffix, each in paths.items()])


def _check_replaceable(path: str, is_named: bool) -> None:
    """Whoever asks for sim.h may have a sim.c of their own."""
    file = as_path(path)
    if not file.exists():
        return
    if not file.is_file():
        raise InputError(f"cannot write {path!r}: it is not an ordinary file")
    if not is_named:
        opening = first_bytes(path, 1 << 16).splitlines()[:2]
        if opening and not opening[-1].endswith(SIGNATURE.encode()):
            raise InputError(
                f"the export is a .c and a .h file, and would write over {path}, which Loopwright did not export. "
                "Move it, or choose another name."
            )
