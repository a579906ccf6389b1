"""The Measurer: checks and times Programs on one device, and never measures what the store already knows."""

import dataclasses
import hashlib
import math
import time
import weakref
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from loopwright.backends.program import Program
from loopwright.backends.resources import resources_of
from loopwright.common.errors import InputError, OutOfResources
from loopwright.search.checks.loopy_oracle import Disagreement, LoopyOracle
from loopwright.search.checks.oracle import MAIN, Oracle
from loopwright.search.checks.other_sizes import other_sizes
from loopwright.search.clock import Clock
from loopwright.search.code_runner import CodeRunner
from loopwright.search.failures import CandidateFault, OutOfTime, as_failure
from loopwright.search.measurement import Cause, Measurement
from loopwright.search.store.database import FOR_CALL, Store
from loopwright.search.task import Task
from loopwright.search.workers.build_service import kernel_key
from loopwright.search.workers.control import Control
from loopwright.search.workers.device_client import DeviceClient
from loopwright.search.workers.device_service import SLOW_RUN, Code
from loopwright.search.workers.process import WorkerTimedOut

RUN, OTHER_SIZES, UNREACHED, LOOPY = "run", "other sizes", "unreached", "loopy"

_PATIENCE = 4.0
"""Seconds to wait for a kernel that cannot win and is not needed as the oracle."""
_GPU_PATIENCE = 0.5
_ORACLE_PATIENCE = 15.0
_SOLE_ORACLE_PATIENCE = 60.0
_RUNS_PER_WORKER = 300  # Drivers keep a little of every program that they have loaded.


class Standing(NamedTuple):
    """How a search stands, for a Measurer on another machine."""

    baseline: Measurement | None
    best: Program | None
    best_seconds: float


class Measurer:
    has_one_device = True

    def __init__(
        self, task: Task, client: DeviceClient, store: Store, clock: Clock, loopy: LoopyOracle | None = None
    ) -> None:
        self._task, self._client, self._store, self._clock = task, client, store, clock
        self._oracle = Oracle(task, client)
        this = weakref.proxy(self)  # A cycle would keep the oracle's files after the search.
        self._runner = CodeRunner(task, client, self._oracle, clock, lambda: this.has_result)
        self._control = Control(task.device, client)
        self._is_prepared = False
        self._by_agreement = False
        """Whether a candidate stands in for the baseline at full size."""
        self._best: Program | None = None
        self._best_wall = 0.0
        self.verified = {task.program.digest()}
        """The digests of the programs that no other size or input has shown to be wrong."""
        self.best_seconds = math.inf
        """Of the fastest program so far that has passed every check."""
        device, problem = task.device, task.problem
        identity = (
            self._oracle.identity(),
            sorted(task.sizes.items()),
            device.name,
            device.vendor,
            device.driver,
            device.compute_units,
            task.cold_cache,
            # What was measured before the driver's fault was known is not reused.
            *([device.sound_vector_bytes] if device.sound_vector_bytes else []),
        )
        self.key = hashlib.sha256(repr(identity).encode()).hexdigest()
        store.add_program(task.program)
        store.add_task(
            self.key,
            name=task.name,
            kernel=kernel_key(task.schedule.kernel),
            baseline=task.program.digest(),
            sizes=task.sizes,
            settings=problem.settings if problem else {},
            device=dataclasses.asdict(device),
            has_reference=task.reference is not None,
            **({"flops": problem.flops, "bytes": problem.bytes, "metric": problem.metric} if problem else {}),
        )
        if task.is_for_call:
            self.remember(task.program, Measurement("ok"), FOR_CALL)
        self.baseline = self._stored(task.program, RUN)
        self._loopy, self._second_opinion = loopy, self._stored(task.program, LOOPY)
        if loopy and self._needs_loopy:
            loopy.begin(task)
        self._limit = self._baseline_limit()
        # The limit follows `time_limit`, and a little more time is no reason to wait all over again.
        if self.baseline and self.baseline.status == "timeout" and self._limit > 2 * (self.baseline.limit or 0):
            self.baseline = None

    @property
    def needs_baseline(self) -> bool:
        """Whether some right answers can be had only by running the untransformed kernel."""
        return self._oracle.needs_kernel

    @property
    def checked_against(self) -> str:
        return self._first_opinion + (f". {self._second_opinion.reason}" if self._second_opinion else "")

    @property
    def _needs_loopy(self) -> bool:
        return self._task.reference is None and self._second_opinion is None

    @property
    def _first_opinion(self) -> str:
        if not self._oracle.needs_kernel:
            return "the reference"
        if self._by_agreement or self.baseline is None or self.baseline.status == "timeout":
            return "the untransformed kernel at small sizes, and each other at full size"
        return "the untransformed kernel" + " and the reference" * (self._task.reference is not None)

    @property
    def notes(self) -> tuple[str, ...]:
        """What the checks could not reach."""
        found = self._stored(self._task.program, UNREACHED)
        return tuple(found.reason.splitlines()) if found else ()

    def current_notes(self) -> list[str]:
        """The same, found out now."""
        if not self._is_prepared:
            self._prepare()
        self._oracle.edge_keys(self._task.program, self._runner.edge_seconds)
        return self._oracle.notes

    def keep_notes(self, notes: Sequence[str]) -> None:
        if tuple(notes) != self.notes:
            self.remember(self._task.program, Measurement("ok", "\n".join(notes)), UNREACHED)

    @property
    def has_result(self) -> bool:
        """Until it has, a run goes over its time limit."""
        return self._best is not None or self._clock.has_result

    @property
    def standing(self) -> Standing:
        return Standing(self._stored(self._task.program, RUN), self._best, self.best_seconds)

    def catch_up(self, standing: Standing) -> None:
        if standing.baseline and not self.baseline:
            self.baseline = self.remember(self._task.program, standing.baseline)
        if standing.best_seconds < self.best_seconds:
            self._best, self.best_seconds = standing.best, standing.best_seconds

    def measure_baseline(self, limit: float | None = None) -> tuple[Measurement, bool]:
        """The baseline's measurement, and whether it is reused. With `limit`, one that was cut short gets that long."""
        if limit is not None:
            self._limit, self.baseline = limit, None
        is_reused = self.baseline is not None
        if not is_reused:
            with self._clock.phase("checking"):
                self._prepare()
        if self._needs_loopy:
            self._check_with_loopy()
        assert self.baseline is not None
        if self.baseline.seconds < self.best_seconds:
            self.best_seconds, self._best = self.baseline.seconds, self._task.program
        return self.baseline, is_reused

    def ask_loopy(self) -> Measurement | None:
        """How the baseline compares with loopy's own code. Raises `Disagreement`."""
        return self._loopy.verdict(self._task, self.build(self._task.program)) if self._loopy else None

    def _check_with_loopy(self) -> None:
        try:
            with self._clock.phase("checking"):
                self._second_opinion = self.ask_loopy()
        except Disagreement:
            self._store.forget(self.key)  # Whatever was stored has been checked against this baseline.
            raise
        if self._second_opinion:
            self.remember(self._task.program, self._second_opinion, LOOPY)

    def recall(self, program: Program) -> Measurement | None:
        """What is known of `program` at full size, unless that is a timeout which more time might overturn."""
        if program.digest() == self._task.program.digest():
            return self.baseline
        found = self._stored(program, RUN)
        if found and found.limit is not None and found.limit < self._clock.timeout:
            return found if found.cause is Cause.FAR_BEHIND and self.best_seconds < found.limit / 10 else None
        return found

    def attributed(self, found: Measurement) -> Measurement:
        """After a failure that the machine may have caused, this runs a tiny kernel to find out."""
        return self._control.attributed(found)

    def remember(self, program: Program, found: Measurement, kind: str = RUN) -> Measurement:
        found = found if found.status == "ok" else self.attributed(found)
        if found.is_lasting:
            self._store.add_measurement(self.key, program.digest(), kind, found)
        return found

    def measure(self, code: Code) -> Measurement:
        """Check and time code that has not been measured. Raises `OutOfTime`."""
        with self._clock.phase("checking"):
            if not self._is_prepared:
                self._prepare()
            return self.remember(code.program, self._measure(code))

    def confirm(self, program: Program, found: Measurement, is_reused: bool = False) -> Measurement:
        """Let `program` lead only once it is right on other sizes and inputs, so that the best so far is sound."""
        known = self._stored(program, OTHER_SIZES) if is_reused and found.status == "ok" else None
        if known and known.status == "wrong":
            return known
        # Stored results come back in a new order. One that never led is left for the finals, and the device idle.
        is_deferred = is_reused and known is None and self._best is not None
        if found.seconds < self.best_seconds and not is_deferred:
            if (verdict := self.verify(program)).status != "ok":
                return verdict
            self.best_seconds, self._best = found.seconds, program
        return found

    def verify(self, program: Program) -> Measurement:
        """Check `program` at awkward small sizes, and on inputs chosen from the kernel. Raises `OutOfTime`."""
        if (verdict := self._verify(program)).status == "ok":
            self.verified.add(program.digest())
        return verdict

    def measure_again(self, program: Program) -> Measurement:
        """For a finalist under suspicion. Only a failure replaces what is stored."""
        if not self._is_prepared:
            self._prepare()
        found = self._measure(self.build(program))
        return found if found.status == "ok" else self.remember(program, found)

    def race(self, programs: Sequence[Program], seconds: float) -> dict[str, Measurement] | None:
        """Time `programs` in turn, by digest. None if one of them failed."""
        digests = [program.digest() for program in programs]
        samples = self._store.race(self.key, digests)
        if samples is None:
            times = self.time_in_turn(programs, seconds, self._clock.left)
            if times is None:
                return None
            self._store.add_race(self.key, samples := dict(zip(digests, times, strict=True)))
        return {digest: Measurement("ok", samples=times) for digest, times in samples.items()}

    def time_in_turn(self, programs: Sequence[Program], seconds: float, left: float) -> list[tuple[float, ...]] | None:
        """The samples of each program, taken for about `seconds` and within the time `left`. None if one failed."""
        deadline = time.monotonic() + left
        self._client.cases.setdefault(MAIN, self._oracle.case)
        limit = seconds + len(programs) * (self._clock.timeout + self._oracle.transfer_seconds)
        try:
            codes = [self.build(program) for program in programs]
            seconds = min(seconds, max(deadline - time.monotonic() - 0.3, 0.2))
            return self._client.call("race", codes, MAIN, seconds, cases=[MAIN], timeout=limit, timed=True)
        except CandidateFault:
            return None

    def build(self, program: Program) -> Code:
        """In the device worker, unless the binary was kept. Raises `CandidateFault` or `OutOfTime`."""
        return self._runner.build(program, 0.0 if program is self._task.program else self.best_seconds)

    def _verify(self, program: Program) -> Measurement:
        if program.digest() in self.verified:
            return Measurement("ok")
        if (found := self._stored(program, OTHER_SIZES)) and (found.limit or math.inf) >= self._clock.timeout:
            return found
        with self._clock.phase("checking"):
            return self._verify_afresh(program)

    def _verify_afresh(self, program: Program) -> Measurement:
        if not self._is_prepared:
            self._prepare()
        try:
            code = self.build(program)
        except CandidateFault as error:
            return as_failure(error, "the compiler", self._clock.timeout)
        found = self._runner.check_sides(code, only_cheap=False)
        self.keep_notes(self._oracle.notes)
        is_unproven = found.status == "ok" and not self._oracle.is_thorough
        return self.remember(program, Measurement("ok", cause=Cause.UNPROVEN) if is_unproven else found, OTHER_SIZES)

    def _stored(self, program: Program, kind: str) -> Measurement | None:
        return self._store.measurement(self.key, program.digest(), kind)

    @property
    def _is_one_thread(self) -> bool:
        """Whether the baseline is a GPU kernel with no parallel loop, which the checks can do without."""
        launches = self._task.program.functions
        is_serial = all(str(count) == "1" for launch in launches for count in (*launch.groups, *launch.items))
        return self._task.device.kind == "gpu" and is_serial and not self._oracle.needs_kernel

    def _baseline_limit(self) -> float:
        clock = self._clock
        if self._oracle.needs_kernel and not any(other_sizes(self._task, self._task.program)):
            return max(clock.timeout, min(_SOLE_ORACLE_PATIENCE, clock.time_limit or math.inf))
        if self._oracle.needs_kernel:
            patience, share = _ORACLE_PATIENCE, 1 / 4
        else:  # Nothing is built meanwhile on a CPU, and all that the wait buys is a figure for the speed-up.
            patience, share = _GPU_PATIENCE if self._is_one_thread else _PATIENCE, 1 / 15
        return min(clock.timeout, patience, max(1.0, share * (clock.time_limit or math.inf)))

    def _prepare(self) -> None:
        """Run the baseline, as the oracle and, unless its time is known, as a candidate."""
        task, oracle, found = self._task, self._oracle, self.baseline
        earlier = self._stored(task.program, RUN)
        limit = self._limit if found is None or found.status != "ok" else max(self._limit, 5 * found.seconds)
        try:
            task.admit(task.program)
            oracle.baseline = code = self.build(task.program)
            if found is None or found.status == "ok":
                seconds = oracle.learn(code, limit)
                if found is None and earlier and earlier.status != "ok" and oracle.needs_kernel:
                    self._store.forget(self.key)  # Those candidates were only compared with each other.
                    if self._best and (late := self._time(self.build(self._best), oracle.keys, limit)).status != "ok":
                        raise InputError(
                            f"the candidates agree with each other, but not with the kernel: {late.reason}"
                        )
                is_slow = seconds > SLOW_RUN
                found = found or (
                    Measurement("ok", samples=(seconds,), resources=resources_of(code.binary))
                    if is_slow
                    else self._time(code, [MAIN], limit + 5)
                )
        except CandidateFault as error:
            found = as_failure(error, "the untransformed kernel", limit)
        if found.status == "wrong":
            raise InputError(f"the untransformed kernel does not give the same result twice: {found.reason}")
        self._by_agreement = oracle.needs_kernel and (not oracle.keys or (self._by_agreement and found.status != "ok"))
        if not oracle.keys:
            if not oracle.needs_kernel:
                oracle.learn_from_reference()
            elif found.status != "timeout" or not oracle.small_keys(task.program):
                if (found := self.attributed(found)).is_external:
                    raise OutOfResources(found.reason)
                cure = " or a longer timeout" * (found.status == "timeout")
                raise InputError(
                    f"there is nothing to check candidates against: {found.reason}. Pass reference={cure}."
                )
        self.baseline = self.baseline or self.remember(task.program, found)
        self._is_prepared = True

    def _measure(self, code: Code) -> Measurement:
        oracle, clock = self._oracle, self._clock
        by_agreement = self._by_agreement
        if oracle.is_coarse or by_agreement:
            if (verdict := self._runner.check(code, oracle.small_keys(code.program))).status != "ok":
                return verdict
            if by_agreement and not oracle.keys and not oracle.small_keys(code.program):
                return Measurement(
                    "rejected", "it runs only at sizes where the untransformed kernel is too slow to check it"
                )
        limit = clock.timeout
        if self.best_seconds < math.inf:
            limit = min(limit, max(_PATIENCE, 10 * self._best_wall, 50 * self.best_seconds))
        is_last = self.has_result and clock.left_to_search + 0.5 < limit
        allowed = max(clock.left_to_search, 0) + 0.5 if is_last else limit + oracle.transfer_seconds
        if self._client.candidates_run >= _RUNS_PER_WORKER:
            self._client.restart()
        began = time.monotonic()
        for is_retry in (False, True):
            was_fresh = self._client.candidates_run == 0
            try:
                if not oracle.keys:  # Right at small sizes, it stands in for a baseline too slow to wait for.
                    oracle.learn(self.build(self._best) if self._best else code, allowed)
                self._client.candidates_run += 1
                found = self._time(code, oracle.keys, allowed)
                if found.cause in (Cause.INEXACT, Cause.MISMATCH) and oracle.refine_tolerances(clock.left_to_search):
                    found = self._time(code, oracle.keys, allowed)
                break
            except CandidateFault as error:
                if isinstance(error, WorkerTimedOut) and is_last:
                    raise OutOfTime from None
                found = as_failure(error, "the kernel", limit)
                # An earlier candidate may have damaged the process, and left the crash to this one.
                if found.status != "crashed" or was_fresh or is_retry:
                    break
        if found.status == "timeout" and limit < clock.timeout:
            return dataclasses.replace(found, reason=f"{found.reason}, far behind the best", cause=Cause.FAR_BEHIND)
        if by_agreement and found.cause in (Cause.INEXACT, Cause.MISMATCH):
            self._store.forget(self.key)
            raise InputError(
                f"two candidates disagree at full size ({found.reason}), and the untransformed kernel is too slow "
                "to say which is right. Pass reference=, or tune at smaller sizes."
            )
        if found.status != "ok":
            return found
        wall = time.monotonic() - began
        if (verdict := self._runner.check_sides_if_cheap(code)).status != "ok":
            return verdict
        self._runner.keep(code, found.seconds)
        if found.seconds < self.best_seconds:
            self._best_wall = wall
        return found

    def _time(self, code: Code, keys: Sequence[Hashable], limit: float) -> Measurement:
        return self._runner.time(code, keys, limit, self.best_seconds)
