"""Where candidates are built and run: this machine's workers, or a cluster that stands in for them."""

import contextlib
import shutil
from dataclasses import dataclass
from typing import Any, Protocol

from loopwright.backends.device import Device
from loopwright.backends.devices import check_can_time, resolve
from loopwright.search.clock import Clock
from loopwright.search.judge import Judge
from loopwright.search.pool import BuildPool, Job
from loopwright.search.process import make_scratch, usable_cores
from loopwright.search.store import Store
from loopwright.search.task import Task
from loopwright.search.testbed import Testbed

_MOST_BUILDERS = 16


@dataclass(frozen=True, eq=False)
class Order:
    """What a site needs to know of a search."""

    task: Task
    shipped: bytes
    """The untransformed Schedule and the recipes, as build workers load them."""
    most_at_once: int | None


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
        """Stop building for good. The Judge works on."""


class Site(Protocol):
    device: Device

    def open(self, order: Order, store: Store, clock: Clock) -> tuple[Pool, Judge]: ...

    def close(self) -> None: ...


class LocalSite:
    """The device worker starts at once, and the builders as soon as there is an order."""

    def __init__(self, device: Any) -> None:
        self.device = resolve(device)
        check_can_time(self.device)
        with contextlib.ExitStack() as stack:
            self._scratch = make_scratch()
            stack.callback(shutil.rmtree, self._scratch, ignore_errors=True)
            self._testbed = stack.enter_context(contextlib.closing(Testbed(self.device, self._scratch)))
            self._stack = stack.pop_all()

    def open(self, order: Order, store: Store, clock: Clock) -> tuple[BuildPool, Judge]:
        builders = min(count for count in (usable_cores(), _MOST_BUILDERS, order.most_at_once) if count is not None)
        pool = BuildPool(builders, order.shipped, self._scratch, clock.timeout)
        self._stack.callback(pool.close)
        self._testbed.clock = clock
        self._testbed.builders = pool  # They start up while the reference runs.
        return pool, Judge(order.task, self._testbed, store, clock)

    def close(self) -> None:
        self._stack.close()
