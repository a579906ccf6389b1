"""The Oracle: what candidates must compute, from the user's reference or else the untransformed kernel."""

import dataclasses
import functools
import hashlib
import math
import time
import weakref
from collections.abc import Callable, Hashable
from typing import NamedTuple

import numpy as np

from loopwright.backends.program import Program
from loopwright.common.dtypes import finfo, number_kind
from loopwright.common.errors import Error, InputError, InternalError
from loopwright.search.checks.edge_cases import EdgeCases, NoEdgeCases, edge_cases
from loopwright.search.checks.inputs import DRAWS, Draw, kept_assumptions, make_case, needed_inputs
from loopwright.search.checks.other_sizes import checked_sizes, is_small
from loopwright.search.checks.sparse_case import sparse_case
from loopwright.search.checks.tolerance import LONG_SUM, MOST_RERUNS, Outputs, Rerun, Tolerances, largest, sum_length
from loopwright.search.failures import CandidateFault, as_failure
from loopwright.search.measurement import Cause
from loopwright.search.task import Task
from loopwright.search.workers.cases import Case, by_member, compare, is_poison, same_bytes
from loopwright.search.workers.device_client import DeviceClient
from loopwright.search.workers.device_service import Code
from loopwright.search.workers.process import WorkerLost
from loopwright.search.workers.spilling import by_parts, in_parts
from loopwright.transforms.schedule import Schedule

CHECKS_VERSION = 3
"""Part of every stored measurement's key. Raise it when the checks or the generated inputs change."""

MAIN, STRICT = "main", "strict"

_QUICK = 0.7
"""Seconds. An oracle this quick is run several more times, to tighten the tolerances."""
_SMALL_CASE_SECONDS = 20.0
_HUGE_BYTES = 16 << 20
_BYTES_PER_SECOND = 5e7  # Moving and comparing arrays, on a busy machine.


class _SlowOracle(NamedTuple):
    """An oracle too slow to run again unless a candidate's fate hangs on it."""

    exact: Outputs
    own: Outputs | None
    rerun: Rerun
    seconds: float


class Oracle:
    def __init__(self, task: Task, client: DeviceClient) -> None:
        self._task, self._client = task, client
        self._draw = DRAWS[0]
        self._exact: Outputs = {}
        self._timed: Outputs = {}
        """The largest value of each output on the inputs that are timed, where the user's tolerance needs them."""
        self._reference_seconds = 0.0
        self.baseline: Code | None = None
        """The untransformed kernel, once it is built."""
        self._small: dict[Hashable, list[Hashable]] = {}
        self._unrefined: set[Hashable] = set()
        self._slow: _SlowOracle | None = None
        self._baseline_seconds = math.inf
        """Of one run at full size."""
        self._has_jumps = False
        self._codes: dict[str, Code | None] = {}
        self._edge_keys: dict[Case, Hashable] = {}
        self._trouble = ""
        """How the untransformed kernel failed on some other case, if that may have been the machine's doing."""
        self.keys: list[Hashable] = []
        """The cases at full size, the one to time on first. Empty until `learn` has succeeded."""
        self.is_coarse = False
        """Whether the checks at full size are weak enough that every candidate needs those at small sizes too."""
        if task.reference:
            self.case, self._exact = self._informative(self._ask_reference)
        else:
            self.case = self._make(task.sizes, self._draw)

    @property
    def needs_kernel(self) -> bool:
        """Whether some output can be had only by running a kernel."""
        return not self._exact.keys() >= set(self.case.members.outputs)

    @property
    def is_thorough(self) -> bool:
        """False if the machine or the time limit has cost some cases, so that a later search should check again."""
        return self.baseline is not None and not (self._trouble or self._edges.is_cut_short)

    @property
    def notes(self) -> list[str]:
        if self.baseline is None:
            return [
                "The untransformed kernel could not be built, so nothing was checked at other sizes or on edge inputs."
            ]
        return self._edges.notes + [f"Some checks were skipped: {self._trouble.rstrip('.')}."] * bool(self._trouble)

    @property
    def transfer_seconds(self) -> float:
        return sum(array.count * array.dtype.itemsize for array in self.case.layouts.values()) / _BYTES_PER_SECOND

    def identity(self) -> str:
        """A hash of all that candidates are checked against."""
        digest = hashlib.sha256(f"{CHECKS_VERSION} {self._task.program.digest()} {self.case.layouts}".encode())
        exact = {f"exact {name}": flat for name, flat in _as_stored(self.case, self._exact).items()}
        for name, value in sorted({**self.case.values, **exact}.items()):
            digest.update(name.encode())
            for part in in_parts(np.atleast_1d(value)):
                digest.update(part.view(np.uint8).data)
        if self._task.tolerance:
            digest.update(repr(self._task.tolerance).encode())
        return digest.hexdigest()

    def learn(self, code: Code, limit: float) -> float:
        """Run a trusted kernel at full size, settle the expectations, and return the seconds of one run.

        Raises `WorkerLost` if a run does not end within `limit`. Moving the arrays does not count.
        """
        call, moving, seconds = self._client.call, _SMALL_CASE_SECONDS + self.transfer_seconds, 0.0

        def run(case: Case) -> Outputs:
            nonlocal seconds
            call("stage", code, case, timeout=moving, timed=False)
            seconds = call("run_once", timeout=limit, timed=True)
            outputs, fault = call("outcome", timeout=moving, timed=False)
            if fault:
                raise InputError(f"the untransformed kernel is at fault: {fault.reason}. Check its bounds and inputs.")
            return by_member(outputs)

        if self._task.reference:
            own = run(self.case)
        else:
            self.case, own = self._informative(run)
        self._baseline_seconds = seconds if code is self.baseline else self._baseline_seconds
        rerun, is_quick = self._rerun(code, 2 * limit + self.transfer_seconds, self.case, own), seconds < _QUICK
        exact = own | (self._exact or (self._in_double() if is_quick and code is self.baseline else {}))
        self.is_coarse = not self._settle(exact, own, rerun if is_quick else self._rerun_reference(own, 3 * _QUICK))
        self._slow = _SlowOracle(exact, own, rerun, seconds) if self.is_coarse and not is_quick else None
        return seconds

    def learn_from_reference(self) -> None:
        self._slow = None
        if not self._settle(self._exact, None, self._rerun_reference(None, 3 * _QUICK)):
            rerun = self._rerun_reference(None, math.inf)
            self._slow = _SlowOracle(self._exact, None, rerun, self._reference_seconds)
        self.is_coarse = True  # Only the kernel itself can say which elements it leaves unwritten.

    def refine_tolerances(self, seconds: float) -> bool:
        """Do what was too costly until a candidate failed, if `seconds` allow. Says whether anything changed.

        A slow oracle gives each element its own tolerance: one scale for a whole output is too tight where sums cancel.
        And the elements that hang on a last bit are found, and those that lose digits to rounding.
        """
        before = self._client.cases[MAIN]
        if (slow := self._slow) and MOST_RERUNS * slow.seconds <= seconds:
            self._slow = None
            self._settle(slow.exact, slow.own, slow.rerun)
        tolerance = self._task.tolerance
        is_strict = tolerance and not (tolerance.relative or tolerance.absolute)
        if not (self._has_jumps or is_strict) and 2 * MOST_RERUNS * self._baseline_seconds < seconds:
            self._has_jumps = True
            case = self._edges.with_jumps(self._client.cases[MAIN])
            self._client.cases[MAIN] = case if tolerance else self._edges.with_lost_digits(case, is_generated=False)
        return self._client.cases[MAIN] is not before

    def refine_small_case(self, key: Hashable) -> bool:
        """The same for a case at other sizes, on which a candidate has failed."""
        if key not in self._unrefined:
            return False
        self._unrefined.remove(key)
        before = self._client.cases[key]
        self._client.cases[key] = self._edges.with_lost_digits(before, is_generated=True)
        return self._client.cases[key] is not before

    def edge_keys(self, program: Program, seconds: float, only_cheap: bool = False) -> list[Hashable]:
        """Cases on inputs chosen from the kernel. Making them may take about `seconds`."""
        if self.baseline is None:
            return []
        is_cheap = is_small(self._task, self._task.sizes) and self._baseline_seconds < math.inf
        one_run = 0 if is_cheap else None if only_cheap else self._baseline_seconds + self.transfer_seconds / 10
        keys = []
        for case in self._edges.cases(program, seconds, one_run):
            if case not in self._edge_keys:
                self._edge_keys[case] = "edge", len(self._edge_keys)
                self._client.cases[self._edge_keys[case]] = self._loosened(case)
            keys += [self._edge_keys[case]] * (not only_cheap or is_small(self._task, case.sizes))
        return keys

    @functools.cached_property
    def _edges(self) -> EdgeCases | NoEdgeCases:
        this, clock = weakref.proxy(self), self._client.clock  # A cycle would keep the cases' files after the search.

        def make(sizes: dict[str, int]) -> Case:
            return this.case if sizes == this._task.sizes else this._make(sizes, this._draw)

        run = functools.partial(Oracle._run_program, this)
        return edge_cases(self._task, make, run, clock.edge_seconds if clock else math.inf)

    def _run_program(self, program: Program, case: Case) -> Outputs | None:
        """Of the baseline, or of its instrumented copy."""
        self._client.feed_build_pool()
        code = self.baseline
        if program is not self._task.program:
            if program.source not in self._codes:
                self._codes[program.source] = None
                try:
                    binary = self._client.call(
                        "build", program, case.sizes, timeout=3 * _SMALL_CASE_SECONDS, timed=False
                    )
                    self._codes[program.source] = Code(program, binary)
                except CandidateFault as error:
                    self._trouble = as_failure(error, "the compiler", 3 * _SMALL_CASE_SECONDS).reason.partition("\n")[0]
            code = self._codes[program.source]
        limit = _SMALL_CASE_SECONDS / 4
        if not is_small(self._task, case.sizes):
            limit = _SMALL_CASE_SECONDS + self.transfer_seconds + 20 * min(self._baseline_seconds, _SMALL_CASE_SECONDS)
        return code and self._rerun(code, limit)(case)

    def small_keys(self, program: Program, only_cheap: bool = False) -> list[Hashable]:
        """Cases at awkward small sizes that `program` claims to handle. Empty where none can be made."""
        keys: list[Hashable] = []
        for sizes in checked_sizes(self._task, program) if self.baseline else ():
            if only_cheap and not is_small(self._task, sizes):
                continue
            key = tuple(sizes.items())
            if key not in self._small:
                self._small[key] = self._small_cases(sizes)
            keys += self._small[key]
        return keys

    def _small_cases(self, sizes: dict[str, int]) -> list[Hashable]:
        assert self.baseline is not None
        case = self._make(sizes, self._draw)
        rerun = self._rerun(self.baseline, _SMALL_CASE_SECONDS)
        if (own := rerun(case)) is None:  # The untransformed kernel itself does not work at these sizes.
            return []
        tolerances = Tolerances(self._task, case, self._rerun(self.baseline, _SMALL_CASE_SECONDS, case, own))
        cases = [
            self._edges.with_jumps(dataclasses.replace(case, expected=tolerances.expect(own, own, with_wide=False)[0])),
            tolerances.whole_case,
        ]
        made: dict[Hashable, Case] = {case.label: self._loosened(case) for case in cases if case}
        self._client.cases |= made
        self._unrefined.add(case.label)
        return list(made)

    def _settle(self, exact: Outputs, own: Outputs | None, rerun: Rerun) -> bool:
        """Says whether each element got a tolerance of its own."""
        self._client.feed_build_pool()
        tolerances = Tolerances(self._task, self.case, rerun)
        self._client.feed_build_pool()
        expected, wide = tolerances.expect(exact, own, with_wide=bool(own and self._exact))
        if tolerance := self._task.tolerance:
            expected = {
                name: each.by_parts(tolerance.in_place_of, own[name] if own and name not in self._exact else None)
                for name, each in expected.items()
            }
            self._timed = {name: largest(flat) for name, flat in exact.items()}
            wide = self._loosened(dataclasses.replace(self.case, expected=wide)).expected
        for name in self._exact if own else ():
            if own and (problem := compare(name, own[name], wide[name], self.case.members.layouts[name])):
                raise InputError(f"the untransformed kernel disagrees with the reference: {problem.reason}")
        for name in expected if tolerance else ():
            if own and (problem := compare(name, own[name], expected[name], self.case.members.layouts[name])):
                raise InputError(f"the untransformed kernel itself misses the tolerance, {tolerance}: {problem.reason}")
        self._client.cases[MAIN] = dataclasses.replace(self.case, expected=expected)
        self.keys, self._has_jumps = [MAIN], False
        if strict := tolerances.whole_case or sparse_case(self._task, self.case, exact, rerun):
            loose = {
                name: dataclasses.replace(value, zeros_may_be_unwritten=own is None)
                for name, value in strict.expected.items()
            }
            self._client.cases[STRICT] = self._loosened(dataclasses.replace(strict, expected=loose))
            self.keys.append(STRICT)
        return not tolerances.is_coarse

    def _loosened(self, case: Case) -> Case:
        """With the user's tolerance as a second chance."""
        if (tolerance := self._task.tolerance) is None:
            return case
        expected = {}
        for name, each in case.expected.items():
            roundoff = float(finfo(self._task.analysis.precision(name)).eps) / 2
            beside = functools.partial(tolerance.beside, roundoff=roundoff, timed=self._timed.get(name, np.ones(1)))
            # Some of its figures are of the whole output, and a part stands for that only where it is one of many.
            expected[name] = each.by_parts(beside) if each.values.nbytes > _HUGE_BYTES else beside(each)
        return dataclasses.replace(case, expected=expected)

    def _make(self, sizes: dict[str, int], draw: Draw) -> Case:
        task = self._task
        given, label = task.given, ""
        if sizes != task.sizes:
            given = {name: value for name, value in given.items() if name not in self.case.layouts}
            label = " at " + ", ".join(f"{name}={value}" for name, value in sizes.items())
        case = make_case(task.program, sizes, given, draw, zeros=not task.analysis.divides_integers, label=label)
        return dataclasses.replace(case, cold_cache=task.cold_cache and not label)

    def _informative(self, evaluate: Callable[[Case], Outputs]) -> tuple[Case, Outputs]:
        """The case, among the ways of drawing inputs, whose outputs say the most."""
        task = self._task
        floats = {argument.name for argument in task.program.arguments if number_kind(argument.numpy_dtype) in "fc"}
        draws = DRAWS if floats & {*needed_inputs(task.program)} - task.given.keys() else DRAWS[:1]
        best: tuple[float, Case, Outputs] | None = None
        for draw in draws:
            is_made = draw is DRAWS[0] and not task.reference and self._draw is draw
            case = self.case if is_made else self._make(task.sizes, draw)
            outputs = evaluate(case)
            lost = sum(map(_uninformative, outputs.values())) / len(outputs)
            if best is None or lost < best[0]:
                best, self._draw = (lost, case, outputs), draw
            if lost < 0.01:
                break
        assert best is not None
        if best[0] == 1:
            raise InputError(
                "every output is NaN or infinite on these inputs, so no candidate could be checked. "
                "Pass inputs= with values that the kernel is meant for."
            )
        return best[1:]

    def _ask_reference(self, case: Case) -> Outputs:
        began = time.monotonic()
        outputs = by_member(self._task.call_reference(case))
        self._reference_seconds = time.monotonic() - began
        return outputs

    def _rerun(self, code: Code, limit: float, known: Case | None = None, outputs: Outputs | None = None) -> Rerun:
        def rerun(case: Case) -> Outputs | None:
            if case is known:
                return outputs
            if not kept_assumptions(self._task.program, case):
                return None
            try:
                run = self._client.call("run", code, case, timeout=limit, timed=False)
            except WorkerLost as error:
                if (failure := as_failure(error, "the kernel", limit)).cause is not Cause.FAULT:
                    self._trouble = failure.reason
                return None
            return None if run.fault else by_member(run.outputs)

        return rerun

    def _rerun_reference(self, own: Outputs | None, patience: float) -> Rerun:
        def rerun(case: Case) -> Outputs | None:
            if self.needs_kernel or self._reference_seconds > patience:
                return None
            if case is self.case:
                return self._exact
            self._client.feed_build_pool()
            try:
                outputs = by_member(self._task.call_reference(case))
            except Exception:  # It was written for the real inputs, and need not take others.
                return None
            if all(same_bytes(outputs[name], self._exact[name]) for name in outputs):
                return None  # It returns a stored answer, whatever it is given.
            outputs = _as_stored(case, outputs)
            for name in outputs if own else ():
                if own and name not in case.members.values:
                    outputs[name] = by_parts(lambda a, b: np.where(is_poison(a), a, b), own[name], outputs[name])
            return outputs

        return rerun

    def _in_double(self) -> Outputs:
        """The outputs of the kernel in double precision, where single would make its long sums a poor oracle."""
        task, case = self._task, self.case
        names = [
            name
            for name in case.outputs
            if number_kind(case.layouts[name].dtype) in "fc"
            and task.analysis.precision(name) != np.float64
            and sum_length(task, case, name) > LONG_SUM
        ]
        if not names or task.analysis.is_opaque or not task.device.has_double:
            return {}
        try:
            program = Schedule(task.analysis.in_double(), task.sizes, task.device).program(task.device.target)
            dtypes = {argument.name: argument.numpy_dtype for argument in program.arguments}
            wide = dataclasses.replace(
                case,
                layouts={name: dataclasses.replace(old, dtype=dtypes[name]) for name, old in case.layouts.items()},
                values={name: _converted(value, dtypes[name]) for name, value in case.values.items()},
            )
            outputs = self._rerun(Code(program), _SMALL_CASE_SECONDS)(wide)
        except InternalError:
            raise
        except Error:  # Twice the memory may not fit.
            return {}
        return {name: outputs[name] for name in names} if outputs else {}


def _uninformative(flat: np.ndarray) -> float:
    """The share of an output that any wrong kernel might match. All zeros is bad, but better than all NaN."""
    if number_kind(flat.dtype) not in "fc" or not flat.size:
        return 0.0
    written = lost = telling = 0
    for part in in_parts(flat):
        count = part.size - int(np.count_nonzero(is_poison(part))) if flat.real.itemsize <= 8 else part.size
        finite = np.isfinite(part)
        written, lost = written + count, lost + count - int(np.count_nonzero(finite))
        telling = telling or part[finite].any()
    return lost / written if lost else 0.0 if telling else 0.9


def _converted(value: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if value.dtype == dtype:
        return value
    with np.errstate(all="ignore"):
        return by_parts(lambda part: part.astype(dtype), value) if value.ndim else value.astype(dtype)


def _as_stored(case: Case, outputs: Outputs) -> Outputs:
    return {name: _converted(flat, case.members.layouts[name].dtype) for name, flat in outputs.items()}
