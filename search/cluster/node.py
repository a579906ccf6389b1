"""What runs on a Dask worker: a Node holds the build workers, the device worker and a Measurer for one search.

The functions here are the Dask tasks. They hand their request to the node's own thread, and wait for it.
"""

import contextlib
import importlib.metadata
import os
import pickle
import queue
import socket
import threading
import time
import traceback
from concurrent.futures import Future
from typing import Any, NamedTuple, NoReturn

from loopwright.backends.device import Device
from loopwright.backends.devices import check_can_time, hardware_id, resolve
from loopwright.backends.program import Program
from loopwright.common.errors import BuildError, DeviceError, Error, InternalError
from loopwright.search.clock import Clock
from loopwright.search.failures import CandidateFault, FailedControl, as_failure
from loopwright.search.measurement import Measurement
from loopwright.search.measurer import Standing
from loopwright.search.placement import LocalPlacement
from loopwright.search.store.database import Store
from loopwright.search.workers.build_pool import Job
from loopwright.search.workers.build_service import RecipeBug
from loopwright.search.workers.control import Control
from loopwright.search.workers.device_client import NoWorker
from loopwright.search.workers.device_service import Code
from loopwright.search.workers.process import WorkerLost

_ABANDONED_SECONDS = 1800.0
_POLL_SECONDS = 0.01

_nodes: dict[str, "Node"] = {}

Reply = tuple[Any, Error | None]
"""Errors travel as values: a refused candidate is no failure of a Dask task."""


class NodeLost(Error):
    """This worker cannot serve the search. That says nothing about the candidate."""


class Description(NamedTuple):
    device: Device
    place: tuple[str, ...]
    """Equal for workers that would time on the same piece of hardware."""
    version: str


def describe(spec: Any) -> Reply:
    try:
        device = resolve(spec)
        check_can_time(device)
        place = place_of(device)
    except Error as error:
        return None, error
    return Description(device, place, importlib.metadata.version("loopwright")), None


def place_of(device: Device) -> tuple[str, ...]:
    """Batch systems show each job its own GPU as number 0. The driver says which it is, or else the environment."""
    if device.kind != "gpu":
        return (socket.gethostname(),)
    if known := hardware_id(device):
        return socket.gethostname(), known
    number = device.id.rpartition(":")[2]
    # From the runtime's own list down to that of the layer beneath it. HIP's means nothing to OpenCL.
    for variable in (
        ("CUDA_VISIBLE_DEVICES",) if "NVIDIA" in device.vendor else ("GPU_DEVICE_ORDINAL", "ROCR_VISIBLE_DEVICES")
    ):
        visible = os.environ.get(variable, "").split(",")
        if number.isdigit() and int(number) < len(visible):
            number = visible[int(number)].strip() or number
    return socket.gethostname(), os.environ.get("SLURM_STEP_GPUS") or os.environ.get("SLURM_JOB_GPUS", ""), number


def open_node(search: str, shipped: bytes, device: Device, threads: int, timeout: float) -> None:
    close_node(search)
    _nodes[search] = Node(shipped, device, threads, timeout)


def stop_building(search: str) -> None:
    if node := _nodes.get(search):
        node.stop_building()


def close_node(search: str) -> None:
    if node := _nodes.pop(search, None):
        node.close()


def ask(search: str, request: bytes) -> bytes:
    """This worker's address, and its Reply. Both ways are pickled, since Dask reads meanings into tuples."""
    from distributed import get_worker

    node = _nodes.get(search)
    reply = node.ask(*pickle.loads(request)) if node else (None, NodeLost("its node has closed"))
    return pickle.dumps((get_worker().address, reply))


class Node:
    """One thread does all the work. So timings cannot overlap, and the workers, which die with the thread that
    started them, outlive each Dask task."""

    def __init__(self, shipped: bytes, device: Device, threads: int, timeout: float) -> None:
        self._inbox: queue.SimpleQueue[tuple[Future[Reply], str, tuple[Any, ...]]] = queue.SimpleQueue()
        self._end: Future[Reply] = Future()
        self._is_open = self._is_building = True
        self._heard = time.monotonic()
        threading.Thread(target=self._run, args=(shipped, device, threads, timeout), daemon=True).start()

    def ask(self, method: str, *arguments: Any) -> Reply:
        reply: Future[Reply] = Future()
        self._inbox.put((reply, method, arguments))
        while not self._end.done() and (self._is_building or method not in ("build", "measure")):
            with contextlib.suppress(TimeoutError):
                return reply.result(0.1)
        return self._end.result() if self._end.done() else (None, None)

    def stop_building(self) -> None:
        self._is_building = False

    def close(self) -> None:
        self._is_open = False

    def _run(self, shipped: bytes, device: Device, threads: int, timeout: float) -> None:
        why = "it heard nothing from the search for too long"
        try:
            task, recipes, most = pickle.loads(shipped)
            with (
                contextlib.closing(LocalPlacement(device, timeout, min(threads, most or threads))) as placement,
                contextlib.closing(Store(False)) as store,
            ):
                self._pool, self._measurer = placement.open(task, recipes, most, store, Clock(None, timeout))
                self._control, self._timeout = Control(placement.device, placement.client), timeout
                while self._is_open and time.monotonic() - self._heard < _ABANDONED_SECONDS + 2 * timeout:
                    self._serve()
        except Exception as error:
            why = str(error) if isinstance(error, Error) else traceback.format_exc().strip()
        finally:
            self._end.set_result((None, NodeLost(why)))
            for name in ("_pool", "_measurer", "_control"):  # An abandoned node must not hold the inputs for ever.
                vars(self).pop(name, None)

    def _serve(self) -> None:
        if not self._is_building:
            self._pool.drop_jobs()
        self._pool.work(_POLL_SECONDS if self._inbox.empty() else 0)
        if self._inbox.empty():
            return
        reply, method, arguments = self._inbox.get()
        if method == "build":
            self._pool.submit(self._build(reply, *arguments))
        elif method == "measure":
            self._pool.submit(self._compile(reply, *arguments))
        elif method != "measure_built" or self._is_building:
            try:
                reply.set_result((getattr(self, f"_{method}")(*arguments), None))
            except NoWorker:
                raise
            except Error as error:
                reply.set_result((None, error))
        self._heard = time.monotonic()

    def _build(self, reply: Future[Reply], *requests: tuple[Any, ...]) -> Job:
        try:
            for request in requests:
                answer = yield request
            reply.set_result((answer, None))
        except WorkerLost as error:
            self._inbox.put((reply, "blame", (error,)))
        except (RecipeBug, InternalError, *CandidateFault) as error:
            reply.set_result((None, error))

    def _compile(self, reply: Future[Reply], standing: Standing, program: Program) -> Job:
        try:
            binary = yield ("compile", program)
            self._inbox.put((reply, "measure_built", (standing, Code(program, binary))))
        except (WorkerLost, BuildError, DeviceError) as error:
            self._inbox.put((reply, "blame", (error,)))
        except (InternalError, *CandidateFault) as error:
            reply.set_result((None, error))

    def _blame(self, error: Error) -> NoReturn:
        trouble = self._control.trouble_behind(as_failure(error, "the build", self._timeout))
        raise FailedControl(error, trouble) if trouble else error

    def _measure_built(self, standing: Standing, code: Code) -> tuple[Measurement, Measurement | None]:
        """The measurement, and the verdict at other sizes if it would take the lead."""
        self._measurer.catch_up(standing)
        found = self._measurer.measure(code)
        return found, self._measurer.verify(code.program) if found.seconds < self._measurer.best_seconds else None

    def _call_measurer(self, standing: Standing, method: str, *arguments: Any) -> Any:
        self._measurer.catch_up(standing)
        return getattr(self._measurer, method)(*arguments)
