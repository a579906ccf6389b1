"""Processes that share a store, such as MPI ranks, take turns at a kernel: one searches, the rest find its winner."""

import contextlib
import fcntl
import hashlib
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from loopwright.search.store.database import path_of


@contextlib.contextmanager
def turn_to_search(store: Any, subject: object) -> Iterator[float]:
    """Gives the seconds waited. The system ends the turn of a process that dies.

    Where the file system has no locks, all search at once, which costs only time.
    """
    began = time.monotonic()
    with contextlib.ExitStack() as stack:
        if path := path_of(store):
            lock = path.with_name(f".{path.name}.{hashlib.sha256(repr(subject).encode()).hexdigest()[:16]}.lock")
            with contextlib.suppress(OSError):
                lock.parent.mkdir(parents=True, exist_ok=True)
                stack.enter_context(_locked(lock))
                stack.callback(_remove, lock)
        yield time.monotonic() - began


def _locked(lock: Path) -> BinaryIO:
    """Whoever had it last removes the file, and a newcomer may by then have locked another of that name."""
    while True:
        with contextlib.ExitStack() as stack:
            fcntl.flock(file := stack.enter_context(lock.open("ab")), fcntl.LOCK_EX)
            with contextlib.suppress(FileNotFoundError):
                if os.path.samestat(os.fstat(file.fileno()), lock.stat()):
                    stack.pop_all()
                    return file


def _remove(lock: Path) -> None:
    with contextlib.suppress(OSError):
        lock.unlink()
