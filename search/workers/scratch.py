"""Folders for the files of one run, or of one process."""

import contextlib
import os
import shutil
import socket
import tempfile
import time
from pathlib import Path

from loopwright.common.errors import OutOfResources


def scratch_folder() -> tempfile.TemporaryDirectory[str]:
    """Also clears away the folders of runs that were killed."""
    prefix = f"loopwright-run-{os.getuid()}-{socket.gethostname()}-"
    try:
        folder = tempfile.TemporaryDirectory(prefix=f"{prefix}{os.getpid()}-", ignore_cleanup_errors=True)
    except OSError as error:
        raise OutOfResources(f"the workers have no scratch folder ({error}). Set TMPDIR to one with room.") from None
    for old in Path(folder.name).parent.glob("loopwright-run-*"):
        with contextlib.suppress(OSError, ValueError):
            if old.name.startswith(prefix) and time.time() - old.stat().st_mtime > 3600:
                try:
                    os.kill(int(old.name.removeprefix(prefix).partition("-")[0]), 0)
                except ProcessLookupError:
                    shutil.rmtree(old)
    return folder
