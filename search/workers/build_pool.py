"""Build workers side by side, each working through one job at a time."""

import contextlib
import math
import multiprocessing.connection
import time
from collections import deque
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from loopwright.common.errors import Error, OutOfResources
from loopwright.search.workers.process import STARTUP_SECONDS, Worker, WorkerLost, WorkerTimedOut

Job = Generator[tuple[Any, ...], Any, None]
"""Yields requests, ``(method, *arguments)``, all for one worker. It is sent each answer, or thrown the error."""

_JOBS_PER_WORKER = 300  # loopy, isl and LLVM all keep caches that only grow.


@dataclass(eq=False)
class _Slot:
    worker: Worker
    deadline: float
    is_ready: bool = False
    job: Job | None = None
    jobs_done: int = 0
    excused: float = 0.0
    """Seconds added to `deadline` during the present request."""


class BuildPool:
    """Its workers start their imports at once, and take jobs after `load`."""

    def __init__(self, size: int, scratch: Path, timeout: float) -> None:
        self._scratch, self._timeout = scratch, timeout
        self._shipped: bytes | None = None
        self._queue: deque[Job] = deque()
        self._waited = 0.0
        """Deadlines are on this clock, which stands still while workers are paused or wait for their next request."""
        self._slots: list[_Slot] = []
        self._wanted = size
        self._fill()

    def load(self, shipped: bytes, most: int | None) -> None:
        """Give new workers the kernel and the recipes, and keep only `most` of them. Only the first call counts."""
        if self._shipped is None:
            self._shipped = shipped
            self.keep(len(self._slots) if most is None else most)
            for slot in self._slots:
                slot.worker.begin(shipped)

    @property
    def size(self) -> int:
        return len(self._slots)

    @property
    def window(self) -> int:
        return 3 * self.size

    @property
    def is_starved(self) -> bool:
        return not self._queue and any(slot.is_ready and slot.job is None for slot in self._slots)

    def submit(self, job: Job) -> None:
        self._queue.append(job)

    def work(self, seconds: float, until: multiprocessing.connection.Connection | None = None) -> None:
        """Hand out jobs, wait up to `seconds` for an answer here or on `until`, and act on those that have come."""
        self._assign()
        busy = [slot for slot in self._slots if slot.job or not slot.is_ready]
        soonest = min((slot.deadline for slot in busy), default=math.inf) - self._waited
        began, seconds = time.monotonic(), max(0.0, min(seconds, soonest, 1.0))
        multiprocessing.connection.wait([slot.worker.connection for slot in busy] + ([until] if until else []), seconds)
        self._waited += min(time.monotonic() - began, seconds + 0.01)  # Ctrl-Z or a closed laptop times nothing out.
        for slot in busy:
            if self._waited >= slot.deadline:
                self._extend_deadline(slot)
            if slot.worker.connection.poll() or self._waited >= slot.deadline:
                self._receive(slot)
        self._assign()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Stop every worker and its children where they stand."""
        try:
            for slot in self._slots:
                slot.worker.pause()
            yield
        finally:
            for slot in self._slots:
                slot.worker.resume()

    def close(self) -> None:
        self._queue.clear()
        self.keep(0)

    drop_jobs = close

    def keep(self, most: int) -> None:
        """End all but `most` of the workers, for good."""
        self._wanted = min(self._wanted, most)
        while len(self._slots) > most:
            self._slots[-1].worker.kill()
            self._slots.pop()

    def _fill(self) -> None:
        """At a limit on processes or files, fewer workers will do."""
        while len(self._slots) < self._wanted:
            try:
                self._slots.append(self._spawn())
            except OutOfResources:
                if not self._slots:
                    raise
                self._wanted = len(self._slots)

    def _spawn(self) -> _Slot:
        worker = Worker("loopwright.search.workers.build_service.BuildService", self._scratch)
        if self._shipped is not None:
            worker.begin(self._shipped)
        return _Slot(worker, self._waited + STARTUP_SECONDS)

    def _assign(self) -> None:
        self._fill()
        for slot in self._slots:
            if self._queue and slot.is_ready and slot.job is None:
                slot.job = self._queue.popleft()
                self._advance(slot, None, None)
                slot.deadline = self._waited + self._timeout

    def _extend_deadline(self, slot: _Slot) -> None:
        """Give back the time that a busy machine took from a worker, or good candidates would be stored as slow."""
        lost = slot.worker.kept_waiting()
        slot.deadline += lost - slot.excused
        slot.excused = lost

    def _receive(self, slot: _Slot) -> None:
        answer = None
        failure: Error | None = None
        try:
            answer = slot.worker.receive(0)
        except WorkerTimedOut:
            failure = WorkerTimedOut(f"still running after {self._timeout if slot.job else STARTUP_SECONDS:.3g} s")
        except Error as error:
            failure = error
        if slot.is_ready:
            self._advance(slot, answer, failure)
        elif isinstance(failure, WorkerLost):
            raise Error(f"a build worker could not start: {failure}")
        elif failure:
            raise failure
        slot.is_ready = True
        if slot.job is None and (not slot.worker.is_alive or slot.jobs_done >= _JOBS_PER_WORKER):
            slot.worker.kill()
            self._slots.remove(slot)

    def _advance(self, slot: _Slot, answer: Any, failure: Error | None) -> None:
        assert slot.job is not None
        self._extend_deadline(slot)
        slot.excused = 0.0
        try:
            slot.worker.send(*(slot.job.throw(failure) if failure else slot.job.send(answer)))
        except StopIteration:
            slot.job = None
            slot.jobs_done += 1
