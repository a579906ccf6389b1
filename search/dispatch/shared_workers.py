"""One device worker and one pool of builders, shared by the searches at all sizes."""

import math
from collections.abc import Hashable

from loopwright.backends.arguments import fits_narrow_index
from loopwright.backends.program import Program
from loopwright.backends.sizes import bytes_of
from loopwright.search.clock import Clock
from loopwright.search.evaluator import Evaluator
from loopwright.search.failures import CandidateFault, as_failure
from loopwright.search.measurement import Measurement
from loopwright.search.placement import LocalPlacement
from loopwright.search.plan import Plan
from loopwright.search.store.database import Store
from loopwright.search.task import Task
from loopwright.search.workers.cases import Case
from loopwright.search.workers.device_service import Code
from loopwright.search.workers.pickling import ship

_MOST_STAGED_BYTES = 1 << 30
_NOT_RUN = Measurement("timeout", "it was not run, since it was far behind at another size", limit=0.0)


class SizeClock(Clock):
    """One size's view of the run's clock. Its own `time_limit` only sets how long a slow baseline is waited for."""

    def __init__(self, run: Clock, seconds: float, has_result: bool) -> None:
        super().__init__(None if seconds == math.inf else max(seconds, 1.0), run.timeout)
        self._run, self.finals_seconds, self.has_result = run, 0.0, has_result

    @property
    def left(self) -> float:
        """The run keeps its last seconds for learning."""
        return self._run.left_to_search


class SharedWorkers:
    def __init__(self, placement: LocalPlacement, store: Store) -> None:
        self.placement, self.store = placement, store
        self.binaries: dict[Hashable, bytes] = {}
        self._staged: dict[str, int] = {}

    def switch_to(self, context: "SizeContext") -> None:
        """The device worker keeps memory for every shape that it has seen, until it is restarted."""
        client, key = self.placement.client, context.measurer.key
        client.cases = context.cases
        most = min(_MOST_STAGED_BYTES, self.placement.device.global_bytes // 4)
        if self._staged and key not in self._staged and sum(self._staged.values()) + context.nbytes > most:
            client.restart()
            self._staged.clear()
        self._staged[key] = context.nbytes


class SizeContext:
    """The checks and timings at one size. Call `SharedWorkers.switch_to` before using it."""

    def __init__(self, workers: SharedWorkers, task: Task, plan: Plan, clock: Clock) -> None:
        self._workers, self.task, self.plan, self.clock = workers, task, plan, clock
        shipped = ship((task.schedule, plan.recipes), plan.functions)
        pool, self.measurer = workers.placement.open(task, shipped, None, workers.store, clock)
        self.cases: dict[Hashable, Case] = {}
        self.evaluator = Evaluator(task, plan, pool, self.measurer, workers.store, clock, reload=shipped)
        self.nbytes = sum(bytes_of(array, task.sizes) for array in task.program.arrays if array.shape is not None)

    @property
    def is_out_of_time(self) -> bool:
        return self.clock.left <= 0 and self.measurer.has_result

    def baseline(self, is_far_behind: bool) -> Measurement:
        if is_far_behind and self.measurer.baseline is None and not self.measurer.needs_baseline:
            self.measurer.baseline = _NOT_RUN
        return self.measurer.measure_baseline()[0]

    def keep(self, program: Program, binary: bytes | None) -> None:
        if binary is not None:
            self._workers.binaries[self._binary_key(program)] = binary

    def measure(self, program: Program) -> Measurement:
        """Check and time code that was made for another size. Raises `OutOfTime`."""
        measurer = self.measurer
        if (found := measurer.recall(program)) is None:
            try:
                self.task.admit(program)
                binary = self._workers.binaries.get(self._binary_key(program)) or measurer.build(program).binary
            except CandidateFault as error:
                return measurer.attributed(as_failure(error, "the compiler", self.clock.timeout))
            self.keep(program, binary)
            found = measurer.measure(Code(program, binary))
        if found.seconds < measurer.best_seconds:  # It passed the checks at small sizes when it was found.
            measurer.catch_up(measurer.standing._replace(best=program, best_seconds=found.seconds))
        return found

    def _binary_key(self, program: Program) -> Hashable:
        """CUDA's binaries have the sizes compiled in, and OpenCL's only the width of an index."""
        sizes = self.task.sizes
        return program.digest(), self.measurer.key if program.target == "cuda" else fits_narrow_index(program, sizes)
