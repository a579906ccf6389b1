"""The Measurer of a search on a cluster. It keeps the store and the lead here, and leaves the devices to nodes."""

from collections.abc import Callable, Sequence
from typing import Any, cast

from loopwright.backends.program import Program
from loopwright.common.errors import InputError
from loopwright.search.clock import Clock
from loopwright.search.measurement import Measurement
from loopwright.search.measurer import OTHER_SIZES, Measurer
from loopwright.search.store.database import Store
from loopwright.search.task import Task
from loopwright.search.workers.device_client import DeviceClient
from loopwright.search.workers.device_service import Code


class RemoteMeasurer(Measurer):
    """`call(method, *arguments)` asks one node, and the same one for as long as it lives."""

    has_one_device = False

    def __init__(self, task: Task, call: Callable[..., Any], store: Store, clock: Clock) -> None:
        super().__init__(task, cast(DeviceClient, None), store, clock)
        self._call_node = call
        self._delivered: dict[str, tuple[Measurement, Measurement | None]] = {}

    @property
    def needs_one_node(self) -> bool:
        """Candidates that can be checked only against each other must all meet the same stand-in."""
        return self._oracle.needs_kernel and (self.baseline is None or self.baseline.status != "ok")

    def deliver(self, program: Program, findings: tuple[Measurement, Measurement | None]) -> None:
        """Take what a node found when it had built `program`: at full size, and perhaps at others."""
        self._delivered[program.digest()] = findings

    def forget_unchecked(self) -> None:
        """For when the checks are in doubt. Candidates checked only against each other cannot be trusted."""
        if self.needs_one_node:
            self._store.forget(self.key)

    def attributed(self, found: Measurement) -> Measurement:
        """The node that met a failure has run the control, on its own machine."""
        return found

    def measure(self, code: Code) -> Measurement:
        found, verdict = self._delivered.pop(code.program.digest())
        if verdict:
            self.remember(code.program, verdict, OTHER_SIZES)
        return self.remember(code.program, found)

    def measure_again(self, program: Program) -> Measurement:
        found = self._ask("measure_again", program)
        return found if found.status == "ok" else self.remember(program, found)

    def time_in_turn(self, programs: Sequence[Program], seconds: float, left: float) -> list[tuple[float, ...]] | None:
        return self._ask("time_in_turn", programs, seconds, left)

    def ask_loopy(self) -> Measurement | None:
        return self._ask("ask_loopy")

    def _ask(self, method: str, *arguments: Any) -> Any:
        """Call a method of the node's own Measurer."""
        return self._call_node("call_measurer", self.standing, method, *arguments)

    def _verify_afresh(self, program: Program) -> Measurement:
        return self.remember(program, self._ask("verify", program), OTHER_SIZES)

    def _prepare(self) -> None:
        standing = self.standing
        try:
            found, _ = self._ask("measure_baseline", self._limit)
        except InputError:
            self.forget_unchecked()
            raise
        if standing.baseline and standing.baseline.status != "ok" and found.status == "ok":
            self.forget_unchecked()
        self.baseline = self.remember(self._task.program, found)
        self.keep_notes(self._ask("current_notes"))
