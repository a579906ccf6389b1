"""Where candidates are built and run: this machine's workers, or a cluster that stands in for them."""

import contextlib
from pathlib import Path
from typing import Any, Protocol

from loopwright.backends.cpu import usable_cpus
from loopwright.backends.device import Device
from loopwright.backends.devices import check_can_time, resolve
from loopwright.search.checks.loopy_oracle import LoopyOracle
from loopwright.search.clock import Clock
from loopwright.search.measurer import Measurer
from loopwright.search.store.database import Store
from loopwright.search.task import Task
from loopwright.search.workers.build_pool import BuildPool, Job
from loopwright.search.workers.device_client import DeviceClient
from loopwright.search.workers.scratch import scratch_folder

_MOST_BUILDERS = 16
_MOST_ON_OPENCL_GPU = 4
"""There each builder has a context of its own, which takes hundreds of megabytes of the GPU's memory."""


class Pool(Protocol):
    @property
    def window(self) -> int:
        """How many candidates to keep submitted, so that no worker waits."""

    @property
    def is_starved(self) -> bool:
        """Whether a worker has nothing to do."""

    def submit(self, job: Job) -> None: ...

    def work(self, seconds: float) -> None:
        """Move the jobs along, waiting up to `seconds` for news."""

    def drop_jobs(self) -> None:
        """Stop building for good. The Measurer works on."""


class Placement(Protocol):
    device: Device

    def open(self, task: Task, shipped: bytes, most: int | None, store: Store, clock: Clock) -> tuple[Pool, Measurer]:
        """Start on `task`, with `most` build workers at most, which load the Schedule and recipes in `shipped`."""

    def close(self) -> None: ...


class LocalPlacement:
    """At most `most` builders start first, so that they import while the device is probed and the kernel is read."""

    def __init__(self, device: Any, timeout: float, most: int | None = None) -> None:
        with contextlib.ExitStack() as stack:
            scratch = Path(stack.enter_context(scratch_folder()))
            builders = min(len(usable_cpus()), _MOST_BUILDERS, _MOST_BUILDERS if most is None else most)
            self.pool = stack.enter_context(contextlib.closing(BuildPool(builders, scratch, timeout)))
            self.device = resolve(device)
            check_can_time(self.device)
            if self.device.is_opencl_gpu:
                self.pool.keep(_MOST_ON_OPENCL_GPU)
            self.client = stack.enter_context(contextlib.closing(DeviceClient(self.device, scratch, self.pool)))
            self._loopy = LoopyOracle(self.pool, self.client)
            self._stack = stack.pop_all()

    def open(self, task: Task, shipped: bytes, most: int | None, store: Store, clock: Clock) -> tuple[Pool, Measurer]:
        self.pool.load(shipped, 1 if most == 0 and task.reference is None else most)  # loopy's code runs in a builder.
        self.client.clock = clock
        return self.pool, Measurer(task, self.client, store, clock, self._loopy)

    def close(self) -> None:
        self._stack.close()
