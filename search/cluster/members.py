"""Which of a Dask cluster's workers serve a search: one for each device, and all on devices of one kind."""

import contextlib
import importlib.metadata
import time
import warnings
from collections import Counter
from collections.abc import Callable
from typing import Any

from loopwright.backends.device import Device
from loopwright.common.errors import DeviceError, Error, InputError
from loopwright.search.cluster import node
from loopwright.search.cluster.node import Description

PATIENCE_SECONDS = 600.0
"""How long to wait while the cluster has no worker to use. A batch system may be about to start one."""

_REFRESH_SECONDS = 0.5


class ClusterLost(Error):
    """The scheduler has gone, or every worker that could serve."""


class Members:
    def __init__(self, client: Any, search: str, spec: Any) -> None:
        if not (spec is None or isinstance(spec, str)):
            raise InputError(f"on a cluster, device must be an id or part of a name, not a {type(spec).__name__}")
        self._client, self._search, self._spec = client, search, spec
        self._threads: dict[str, int] = {}
        self._probes: dict[str, Any] = {}
        self._known: dict[str, Description] = {}
        self._unfit: dict[str, str] = {}
        self._unreported: list[str] = []
        self._setup: tuple[bytes, float] | None = None
        self._refreshed, self._last_served = 0.0, time.monotonic()
        self.workers: list[str] = []
        """Those with a node. The first runs the baseline and the finals."""
        while not self._known or self._probes:
            time.sleep(0.05)
            self._probe_workers()
            self._check_has_workers(bool(self._known or self._probes))
        places = {found.place: found.device for found in self._known.values()}
        counts = Counter(map(_model, places.values()))
        self.device = max(places.values(), key=lambda device: (device.kind == "gpu", counts[_model(device)]))

    @property
    def threads(self) -> int:
        return sum(self._threads[worker] for worker in self.workers)

    def start(self, shipped: bytes, timeout: float) -> None:
        self._setup = shipped, timeout
        self.refresh()

    def refresh(self) -> None:
        """Forget the workers that have gone, and open a node on each device that has none."""
        if self._setup is None or time.monotonic() - self._refreshed < _REFRESH_SECONDS:
            return
        self._probe_workers()
        for worker, found in list(self._known.items()):
            if _model(found.device) != _model(self.device):
                self._reject(worker, f"its {_label(found.device)} is unlike the search's {_label(self.device)}")
            elif found.place not in [self._known[other].place for other in self.workers]:
                shipped, timeout = self._setup
                arguments = self._search, shipped, found.device, self._threads[worker], timeout
                with contextlib.suppress(OSError):  # It has only just gone.
                    self._client.run(node.open_node, *arguments, workers=[worker])
                    self.workers.append(worker)
        self._check_has_workers(bool(self.workers or self._probes))
        self._refreshed = time.monotonic()
        while self._unreported:
            warnings.warn(self._unreported.pop(0), stacklevel=1)

    def dismiss(self, worker: str, why: str) -> None:
        if worker in self.workers:
            self.workers.remove(worker)
            self._reject(worker, why)

    def tell(self, function: Callable[[str], None]) -> None:
        """Call `function` for this search on every worker that still answers."""
        if self.workers and self._client.status == "running":
            with contextlib.suppress(OSError):
                self._client.run(function, self._search, workers=self.workers, on_error="ignore")

    def _probe_workers(self) -> None:
        self._threads = self._client.nthreads()
        self.workers = [worker for worker in self.workers if worker in self._threads]
        self._known = {worker: found for worker, found in self._known.items() if worker in self._threads}
        self._probes = {worker: future for worker, future in self._probes.items() if worker in self._threads}
        for worker in sorted(self._threads.keys() - {*self._known, *self._probes, *self._unfit}):
            self._probes[worker] = self._client.submit(_describer(self._spec), workers=[worker], pure=False)
        for worker, future in list(self._probes.items()):
            if future.done():
                del self._probes[worker]
                try:
                    found, error = future.result(timeout=10)
                except TimeoutError:
                    continue
                except Exception as failure:
                    found, error = None, f"it cannot run Loopwright ({type(failure).__name__}: {failure})"
                if found and found.version != (ours := importlib.metadata.version("loopwright")):
                    error = f"it has Loopwright {found.version}, and this is {ours}"
                if error:
                    self._reject(worker, str(error))
                else:
                    self._known[worker] = found

    def _reject(self, worker: str, why: str) -> None:
        self._known.pop(worker, None)
        self._unfit[worker] = why
        self._unreported.append(f"the Dask worker {worker} is left out: {why}")

    def _check_has_workers(self, has_workers: bool) -> None:
        if has_workers:
            self._last_served = time.monotonic()
        elif self._threads and self._threads.keys() <= self._unfit.keys():
            worker = next(worker for worker in reversed(self._unfit) if worker in self._threads)
            kind = DeviceError if self._setup is None else ClusterLost
            raise kind(f"no worker of the cluster can serve. {worker}: {self._unfit[worker].rstrip('.')}.")
        elif time.monotonic() - self._last_served > PATIENCE_SECONDS:
            raise ClusterLost(f"the cluster has had no worker for {PATIENCE_SECONDS:.0f} s.")


def _describer(spec: str | None) -> Callable[[], Any]:
    """A closure travels by value, so a worker that lacks Loopwright answers with an ImportError."""

    def describe_device() -> Any:
        return importlib.import_module("loopwright.search.cluster.node").describe(spec)

    return describe_device


def _model(device: Device) -> tuple[Any, ...]:
    """Equal for devices whose timings may be ranked together."""
    return device.target, device.name, device.vendor, device.driver, device.compute_units, device.sound_vector_bytes


def _label(device: Device) -> str:
    return f"{device.name} ({device.driver}, {device.compute_units} units)"
