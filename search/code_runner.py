"""The Measurer's requests to the device worker: build some code, check it on cases, and time it."""

import dataclasses
import time
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from loopwright.backends.program import Program
from loopwright.backends.resources import resources_of
from loopwright.search.checks.oracle import Oracle
from loopwright.search.clock import Clock
from loopwright.search.failures import CandidateFault, OutOfTime, as_failure
from loopwright.search.measurement import Cause, Measurement
from loopwright.search.task import Task
from loopwright.search.workers.device_client import DeviceClient
from loopwright.search.workers.device_service import SLOW_RUN, Code
from loopwright.search.workers.process import WorkerTimedOut

_PATIENCE = 60.0
"""Seconds, for what a search cannot do without."""
_SIDE_SECONDS, _SIDE_SHARE = 1.0, 0.03
"""What the checks on other sizes and inputs may cost for candidates that do not lead, and their share of the run."""
_BINARIES_KEPT = 10


class CodeRunner:
    def __init__(
        self, task: Task, client: DeviceClient, oracle: Oracle, clock: Clock, has_result: Callable[[], bool]
    ) -> None:
        self._task, self._client, self._oracle, self._clock, self._has_result = task, client, oracle, clock, has_result
        self._codes: dict[str, tuple[float, Code]] = {}
        self._side_seconds: list[float] = []

    def build(self, program: Program, seconds: float) -> Code:
        """Unless the binary was kept. It is then kept as one that runs in `seconds`."""
        if kept := self._codes.get(program.digest()):
            return kept[1]
        code = Code(program, self._call("build", program, self._task.sizes, limit=max(self._clock.timeout, _PATIENCE)))
        self.keep(code, seconds)
        return code

    def keep(self, code: Code, seconds: float) -> None:
        """The binaries of the fastest are kept."""
        self._codes[code.program.digest()] = (seconds, code)
        if len(self._codes) > _BINARIES_KEPT:
            del self._codes[max(self._codes, key=lambda digest: self._codes[digest][0])]

    def time(self, code: Code, keys: Sequence[Hashable], limit: float, best: float) -> Measurement:
        """Check `code` on every case, and time it on the first: briefly, if it is far behind the `best` seconds."""
        allowance, deadline = min(1.0, limit / 5), time.monotonic() + limit

        def call(method: str, *arguments: Any, timed: bool = False) -> Any:
            with self._clock.phase("timing" if timed else "checking"):
                left = max(deadline - time.monotonic(), limit / 2)
                return self._client.call(method, *arguments, cases=keys, timeout=left, timed=timed)

        call("load", code, keys[0])
        samples = (call("run_once", timed=True),)
        fault = call("fault")
        if not fault and samples[0] <= min(SLOW_RUN, allowance, max(0.05, 10 * best)):
            samples = call("repeat", best, allowance, timed=True)
            if fault := call("fault"):  # A race, or state that one run leaves for the next, may show only now.
                fault = dataclasses.replace(fault, reason=f"on a later run, {fault.reason}")
        found = self._verdict(fault or call("check", code, keys[1:])[0], samples=samples)
        return dataclasses.replace(found, resources=resources_of(code.binary))

    @property
    def edge_seconds(self) -> float:
        return self._clock.edge_seconds

    def check_sides_if_cheap(self, code: Code) -> Measurement:
        """For any candidate. The first does not count: it pays for making the cases, which the leader needs anyway."""
        pair, began = (self._task.program.digest(), code.program.digest()), time.monotonic()
        if (
            pair in self._client.cleared
            or sum(self._side_seconds[1:]) > _SIDE_SECONDS + _SIDE_SHARE * self._clock.elapsed
        ):
            return Measurement("ok")
        if (verdict := self.check_sides(code, only_cheap=True)).status == "ok":
            self._client.cleared.add(pair)
            self._side_seconds.append(time.monotonic() - began)
        return verdict

    def check_sides(self, code: Code, only_cheap: bool) -> Measurement:
        """At other sizes, and on other inputs."""
        oracle, program = self._oracle, code.program
        keys = oracle.small_keys(program, only_cheap) + oracle.edge_keys(program, self.edge_seconds, only_cheap)
        return self.check(code, keys)

    def check(self, code: Code, keys: Sequence[Hashable]) -> Measurement:
        limit = self._clock.timeout
        if not keys:
            return Measurement("ok")
        try:
            self._client.candidates_run = max(self._client.candidates_run, 1)
            while True:
                fault, key = self._call("check", code, keys, cases=keys, limit=limit + 5)
                is_close = fault and fault.cause in (Cause.INEXACT, Cause.MISMATCH)
                if not (is_close and self._oracle.refine_small_case(key)):
                    return self._verdict(fault)
                keys = keys[keys.index(key) :]
        except CandidateFault as error:
            return as_failure(error, "on other sizes or inputs, the kernel", limit)

    def _verdict(self, fault: Measurement | None, samples: tuple[float, ...] = ()) -> Measurement:
        if fault and fault.cause is Cause.OVERRUN:  # It may have written further than the guard zone.
            self._client.restart()
        return fault or Measurement("ok", samples=samples)

    def _call(self, method: str, *arguments: Any, limit: float, cases: Sequence[Hashable] = ()) -> Any:
        """An untimed request. Once there is a result to return, it may not outlast the run."""
        allowed = min(limit, max(self._clock.left, 1.0)) if self._has_result() else limit
        try:
            return self._client.call(method, *arguments, cases=cases, timeout=allowed, timed=False)
        except WorkerTimedOut:
            if allowed < limit:
                raise OutOfTime from None
            raise
