"""A search on a Dask cluster. Dask places the work and runs again what a lost worker had; each device has a Node."""

import contextlib
import pickle
import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from loopwright.common.errors import DeviceError, Error, InputError
from loopwright.search.clock import Clock
from loopwright.search.cluster import node
from loopwright.search.cluster.measurer import RemoteMeasurer
from loopwright.search.cluster.members import ClusterLost, Members
from loopwright.search.cluster.node import NodeLost
from loopwright.search.measurer import Measurer
from loopwright.search.placement import Pool
from loopwright.search.store.database import Store
from loopwright.search.task import Task
from loopwright.search.workers.build_pool import Job
from loopwright.search.workers.pickling import ship
from loopwright.search.workers.process import WorkerKilled

_POLL_SECONDS = 0.02
_FETCH_SECONDS = 10
_MOST_SENDINGS = 4


@dataclass(eq=False)
class _Request:
    arguments: tuple[Any, ...]
    is_for_first_node: bool = False
    job: Job | None = None
    transform: tuple[Any, ...] = ()
    """The job's first request. Any node may get the next, and must repeat it."""
    future: Any = None
    workers: tuple[str, ...] = ()
    sendings: int = 0


class Cluster:
    """Both the Placement and the Pool of a search."""

    def __init__(self, client: Any, device: Any) -> None:
        self._name = f"loopwright-{uuid.uuid4().hex}"
        self._requests: list[_Request] = []
        with contextlib.ExitStack() as stack:
            self._client = _connect(client, stack)
            with self._connected():
                self._members = Members(self._client, self._name, device)
            self._stack = stack.pop_all()
        self.device = self._members.device

    def open(self, task: Task, shipped: bytes, most: int | None, store: Store, clock: Clock) -> tuple[Pool, Measurer]:
        functions = (task.reference, *((task.problem.compute, task.problem.make_inputs) if task.problem else ()))
        with self._connected():
            self._members.start(ship((task, shipped, most), functions), clock.timeout)
        self._measurer = RemoteMeasurer(task, self._call, store, clock)
        return self, self._measurer

    @property
    def window(self) -> int:
        return 2 * self._members.threads + 1

    @property
    def is_starved(self) -> bool:
        return len(self._requests) < self._members.threads

    def submit(self, job: Job) -> None:
        self._advance(job, (), (None, None))

    def work(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        with self._connected():
            while True:
                self._members.refresh()
                replies = [(request, reply) for request in self._requests if (reply := self._poll(request))]
                for request, (answer, error) in replies:
                    self._requests.remove(request)
                    self._finish(request, answer, error)
                if replies or time.monotonic() >= deadline:
                    return
                time.sleep(_POLL_SECONDS)

    def drop_jobs(self) -> None:
        self._requests.clear()  # Dask drops the tasks of futures that nobody holds.
        self._members.tell(node.stop_building)

    def close(self) -> None:
        self._requests.clear()
        self._members.tell(node.close_node)
        self._stack.close()

    def _finish(self, request: _Request, answer: Any, error: Error | None) -> None:
        assert request.job is not None
        if request.arguments[0] == "measure":
            if isinstance(error, InputError):
                self._measurer.forget_unchecked()
            elif error is None:
                self._measurer.deliver(request.arguments[-1], answer)
                answer = None  # The binary stays where it ran.
        self._advance(request.job, request.transform, (answer, error))

    def _advance(self, job: Job, transform: tuple[Any, ...], reply: node.Reply) -> None:
        answer, error = reply
        try:
            wanted = job.throw(error) if error else job.send(answer)
        except StopIteration:
            return
        if wanted[0] == "compile":
            request = _Request(("measure", self._measurer.standing, wanted[1]), self._measurer.needs_one_node)
        else:
            request = _Request(("build", transform, wanted) if transform else ("build", wanted))
        request.job, request.transform = job, transform or wanted
        self._requests.append(request)

    def _call(self, *arguments: Any) -> Any:
        """Ask the first node, and wait. The candidates' requests run meanwhile, and are answered later."""
        request = _Request(arguments, is_for_first_node=True)
        with self._connected():
            while not (reply := self._poll(request)):
                for unsent in self._requests:
                    if not unsent.sendings:
                        self._poll(unsent)
                time.sleep(_POLL_SECONDS)
                self._members.refresh()
        answer, error = reply
        if error:
            raise error
        return answer

    def _poll(self, request: _Request) -> node.Reply | None:
        """The reply, if there is one. Sends the request if none of the workers that it was meant for is left."""
        from distributed import KilledWorker

        future = request.future
        if future is not None and future.done() and not future.cancelled():
            try:
                worker, (answer, error) = pickle.loads(future.result(timeout=_FETCH_SECONDS))
            except TimeoutError:  # The worker went before its answer was fetched.
                return None
            except KilledWorker:
                pass
            else:
                if not isinstance(error, NodeLost):
                    return answer, error
                self._members.dismiss(worker, str(error))
                request.sendings -= 1
        elif future is not None and not future.cancelled() and {*request.workers} & {*self._members.workers}:
            return None
        request.future, request.workers = None, tuple(self._members.workers[: 1 if request.is_for_first_node else None])
        if request.sendings >= _MOST_SENDINGS:
            if request.job is None:
                raise ClusterLost(f"the cluster lost the same request {_MOST_SENDINGS} times.")
            return None, WorkerKilled(f"was lost with its Dask worker {_MOST_SENDINGS} times, as if by SIGKILL")
        if request.workers:
            request.sendings += 1
            priority = 2 if request.job is None else int(request.arguments[0] == "measure")
            options = {"workers": list(request.workers), "priority": priority, "pure": False}
            request.future = self._client.submit(node.ask, self._name, pickle.dumps(request.arguments), **options)
        return None

    @contextlib.contextmanager
    def _connected(self) -> Iterator[None]:
        try:
            yield
        except Error:
            raise
        except Exception as error:
            if isinstance(error, OSError) or self._client.status != "running":
                raise ClusterLost(f"the connection to the Dask scheduler was lost ({error}).") from None
            raise


def _connect(client: Any, stack: contextlib.ExitStack) -> Any:
    try:
        import distributed
    except ImportError:
        raise InputError("a search on a cluster needs Dask: pip install distributed") from None
    if isinstance(client, str) and client.strip():
        try:
            return stack.enter_context(distributed.Client(client.strip(), set_as_default=False))
        except (OSError, ValueError) as error:
            raise DeviceError(f"no Dask scheduler answers at {client!r}: {error}") from None
    if not isinstance(client, distributed.Client) or client.asynchronous:
        raise InputError(
            f"client must be a blocking distributed.Client, or an address such as 'tcp://host:8786', not {client!r}"
        )
    if client.status != "running":
        raise InputError(f"the Dask client is {client.status}. Make a new one.")
    return client
