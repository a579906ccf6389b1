"""The device worker, seen from the search: restarted when lost, and alone on the CPU while it times."""

import contextlib
import threading
import time
from collections.abc import Hashable, Iterable
from pathlib import Path
from typing import Any

from loopwright.backends.device import Device
from loopwright.common.errors import DeviceError, Error
from loopwright.search.clock import Clock
from loopwright.search.workers.build_pool import BuildPool
from loopwright.search.workers.cases import Case
from loopwright.search.workers.device_service import DEVICE_SERVICE
from loopwright.search.workers.process import STARTUP_SECONDS, Worker, WorkerLost

_TIMING = threading.Lock()  # Searches in one process, such as a cluster's worker, take turns to time.


class NoWorker(DeviceError):
    """The device worker failed through no fault of a candidate."""


class DeviceClient:
    def __init__(self, device: Device, scratch: Path, builders: BuildPool) -> None:
        self._device, self._scratch = device, scratch
        self._builders = builders
        """Paused while a CPU is timed, and kept at work while the device does anything else."""
        self.clock: Clock | None = None
        """Says how long a busy machine may hold up a request."""
        self.cases: dict[Hashable, Case] = {}
        self.cleared: set[Hashable] = set()
        """What has passed the cheap checks on other sizes and inputs. Searches at several sizes share them."""
        self._start()

    def _start(self) -> None:
        self._worker = Worker(DEVICE_SERVICE, self._scratch, runs_kernels=True)
        self._worker.begin(self._device)
        self._is_ready = False
        self._sent: dict[Hashable, Case] = {}
        self.candidates_run = 0
        """In this process. Its user keeps the count."""

    def restart(self) -> None:
        self._worker.kill()
        self._start()

    def call(self, method: str, *arguments: Any, cases: Iterable[Hashable] = (), timeout: float, timed: bool) -> Any:
        """Call a method of `DeviceService`, which may use `cases`. A worker that is lost or in error is replaced."""
        try:
            if not self._worker.is_alive:
                self.restart()
            if not self._is_ready:
                self._worker.receive(STARTUP_SECONDS)
                self._is_ready = True
            for key in cases:
                if self._sent.get(key) is not self.cases[key]:
                    self._worker.call("keep", key, self.cases[key], timeout=STARTUP_SECONDS)
                    self._sent[key] = self.cases[key]
        except Error as error:
            raise NoWorker(f"the worker for {self._device.name} failed before it ran a kernel: {error}") from None
        grace = self.clock.grace(timeout) if self.clock else 0.0
        try:
            with _TIMING if timed else contextlib.nullcontext():
                if timed and self._device.kind != "gpu":
                    with self._builders.paused():
                        return self._worker.call(method, *arguments, timeout=timeout, grace=grace)
                self._worker.send(method, *arguments)
                deadline = (began := time.monotonic()) + timeout
                while time.monotonic() < deadline and not self._worker.connection.poll():
                    self._builders.work(deadline - time.monotonic(), until=self._worker.connection)
                return self._worker.receive(timeout, grace, spent=time.monotonic() - began)
        except (WorkerLost, DeviceError):  # After some errors, a driver fails every later call in that process.
            self.restart()  # Now, so that it starts up while the search does other things.
            raise

    def feed_build_pool(self) -> None:
        """Hand them their next requests, before this process turns to work of its own."""
        self._builders.work(0)

    def close(self) -> None:
        self.cases, self._sent = {}, {}
        self._worker.kill()
