"""Cache folders that cannot be written to, as in a container or on a cluster's read-only home."""

import atexit
import functools
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

import platformdirs

from loopwright.common.errors import OutOfResources


def is_writable(folder: str | os.PathLike[str]) -> bool:
    """Found by trying, since permissions do not show a full disk or a read-only mount. It makes the folder."""
    try:
        os.makedirs(folder, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
            file.write(b"\0")
    except OSError:
        return False
    return True


@functools.cache
def stand_in_for(folder: str) -> str:
    """A cache folder that lasts as long as this process."""
    try:
        made = tempfile.mkdtemp(prefix="loopwright-cache-")
    except OSError as error:
        raise OutOfResources(
            f"the cache folder {folder} cannot be written to, and nor can a temporary one ({error}). "
            "Set XDG_CACHE_HOME or TMPDIR to a folder that can."
        ) from None
    atexit.register(shutil.rmtree, made, ignore_errors=True)
    return made


def protect_pytools() -> None:
    """loopy and pyopencl open caches through pytools as they are imported, and fail if they cannot write them.

    pytools has no setting but XDG_CACHE_HOME, and changing that would hide other libraries' read-only caches. So where
    its folder cannot be used, it alone is given another answer when it asks for that.
    """
    usual = platformdirs.user_cache_dir
    folder = usual("pytools", "pytools")
    if is_writable(folder) and all(os.access(file, os.R_OK | os.W_OK) for file in Path(folder).glob("pdict-*")):
        return

    @functools.wraps(usual)
    def user_cache_dir(*args: Any, **options: Any) -> str:
        return stand_in_for(found) if (found := usual(*args, **options)) == folder else found

    platformdirs.user_cache_dir = user_cache_dir
