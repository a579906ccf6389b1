"""A second opinion on the baseline, which comes from the same generator as every candidate: loopy's own code.

It runs in a child of a build worker, while the baseline is built and timed. C is tried first, since it takes a fraction
of OpenCL's time. One run that agrees settles the matter.
"""

import dataclasses
import functools
import math
import signal
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import loopy as lp
import numpy as np

from loopwright.backends.device import Device
from loopwright.common.errors import Error, InputError
from loopwright.ir.prepare import without_cache
from loopwright.ir.variables import declared_dtype
from loopwright.search.checks import loopy_runs
from loopwright.search.checks.inputs import DRAWS, kept_assumptions, layouts_at, make_case
from loopwright.search.checks.loopy_corrections import COUNTERS, KnownFaults, corrected
from loopwright.search.checks.loopy_runs import Failure
from loopwright.search.checks.other_sizes import other_sizes
from loopwright.search.checks.tolerance import Outputs, Tolerances
from loopwright.search.measurement import Cause, Measurement
from loopwright.search.task import Task
from loopwright.search.workers.apart import Ended
from loopwright.search.workers.build_pool import BuildPool, Job
from loopwright.search.workers.cases import Case, Expected, by_member, compare, is_poison, same_bytes
from loopwright.search.workers.device_client import DeviceClient
from loopwright.search.workers.device_service import SLOW_RUN, Code
from loopwright.search.workers.pickling import ship
from loopwright.search.workers.process import WorkerLost

_CPU_SECONDS = {"C": 4, "OpenCL": 10}
"""For loopy, the compiler and the runs. OpenCL's include the start of a process."""
_LOOPY_SLOWER = 10
"""So many times as long as ours, its generator may take."""
_BASELINE_SECONDS = 20.0
_SMALL_WORK, _MOST_WORK = 3_000_000, 2_000_000_000
_SMALL_BYTES, _MOST_BYTES = 4 << 20, 256 << 20
_STRAY_SHARE = 0.01
"""Of an output's elements. So many may differ where a last bit can tip a comparison, or a conversion to an integer."""
_TRAPS = (signal.SIGILL, signal.SIGTRAP, signal.SIGFPE)


class Disagreement(InputError):
    """The baseline does not compute what loopy's own code does."""


class _Attempt(NamedTuple):
    language: str
    is_corrected: bool


_ATTEMPTS = [_Attempt(language, is_corrected) for language in _CPU_SECONDS for is_corrected in (False, True)]


class _Answer(NamedTuple):
    corrections: list[str]
    outputs: list[Outputs]
    """For the first so many cases."""
    failure: Failure | None
    is_undefined: bool = False


class _Findings(NamedTuple):
    cases: list[Case]
    excused: dict[str, str]
    """The outputs that differ where loopy is known to be wrong, each with its fault."""
    fault: str = ""


class LoopyOracle:
    """One serves all the sizes of a run, and asks about each baseline once."""

    def __init__(self, pool: BuildPool, client: DeviceClient) -> None:
        self._pool, self._client = pool, client
        self._inquiries: dict[str, _Inquiry] = {}

    def begin(self, task: Task) -> None:
        """Set a build worker to it, ahead of the candidates."""
        if task.program.digest() not in self._inquiries:
            self._inquiries[task.program.digest()] = _Inquiry(task, self._pool, self._client)

    def verdict(self, task: Task, baseline: Code) -> Measurement:
        """Its reason is a sentence that says what was done. Raises `Disagreement`."""
        self.begin(task)
        return self._inquiries[task.program.digest()].verdict(baseline)


class _Inquiry:
    def __init__(self, task: Task, pool: BuildPool, client: DeviceClient) -> None:
        self._task, self._pool, self._client = task, pool, client
        is_too_long = task.analysis.build_seconds > _CPU_SECONDS["C"]
        self._cases = [] if is_too_long else _cases(task)
        self._answers: dict[_Attempt, _Answer | None] = {}
        self._own: dict[Case, Outputs | None] = {}
        self._bounds: dict[Case, dict[str, Expected]] = {}
        self._baseline_seconds = 0.0
        self._verdict: Measurement | None = None
        if self._cases:
            self._submit(_ATTEMPTS[0])
        else:
            why = (
                "loopy would take too long over it"
                if is_too_long
                else "it has no small sizes, and is too large at these"
            )
            self._verdict = _unchecked(Failure(why))

    def verdict(self, baseline: Code) -> Measurement:
        self._verdict = self._verdict or self._decide(baseline)
        self._cases, self._answers, self._own, self._bounds = [], {}, {}, {}
        return self._verdict

    def _decide(self, baseline: Code) -> Measurement:
        self._own = {case: self._run(baseline, case) for case in self._cases}
        if not any(self._own.values()):
            return _unchecked(Failure("our own code did not finish where loopy's could be run", is_lasting=False))
        faults: dict[str, str] = {}
        failures: dict[str, Failure] = {}
        for attempt in _ATTEMPTS:
            language = attempt.language
            if attempt.is_corrected and language not in faults:
                continue
            answer = self._answer(attempt)
            findings = self._compare(baseline, attempt, answer)
            if findings.fault:
                faults[language] = findings.fault
            elif answer.is_undefined and (language in faults or not findings.cases):
                return _unchecked(Failure("on these inputs it shifts, divides or converts in a way that C leaves open"))
            elif findings.cases and not (answer.failure and language in faults):
                return _agreed(language, findings, answer.corrections)
            elif answer.failure and answer.failure.is_final:
                return _unchecked(answer.failure)
            elif answer.failure:
                failures[language] = answer.failure
        if faults:
            language, fault = list(faults.items())[-1]
            raise Disagreement(
                f"Loopwright's code for the untransformed kernel disagrees with loopy's own {language} code: {fault}. "
                "Unless the kernel has a race or reads what it has not written, one of the two has a bug. "
                "Please report it, and meanwhile pass reference= to say what is right."
            )
        reason = "; ".join(f"as {language}, {failure.reason}" for language, failure in failures.items())
        return _unchecked(Failure(reason, all(failure.is_lasting for failure in failures.values())))

    def _submit(self, attempt: _Attempt) -> None:
        task = self._task
        types = {a.name: a.numpy_dtype for a in task.program.arguments if a.name in task.sizes}
        unit = task.schedule.kernel
        run = functools.partial(_attempt, attempt, unit, task.device, loopy_runs.struct_names(unit), self._cases, types)
        seconds = _CPU_SECONDS[attempt.language]

        is_long = task.analysis.build_seconds > seconds / _LOOPY_SLOWER

        def job() -> Job:
            try:
                ended = yield "run_apart", ship(run, ()), seconds, attempt.language == "OpenCL"
                self._answers[attempt] = _read(ended, seconds, is_long)
            except Error as error:
                self._answers[attempt] = _Answer([], [], Failure(str(error).partition("\n")[0], is_lasting=False))

        self._answers[attempt] = None
        self._pool.submit(job())

    def _answer(self, attempt: _Attempt) -> _Answer:
        if attempt not in self._answers:
            self._submit(attempt)
        while (answer := self._answers[attempt]) is None:
            if not self._pool.size:
                return _Answer([], [], Failure("no build worker was left to run it", is_lasting=False))
            self._pool.work(0.25)
        return answer

    def _run(self, baseline: Code, case: Case) -> Outputs | None:
        if not kept_assumptions(self._task.program, case):
            return None
        call = functools.partial(self._client.call, timeout=_BASELINE_SECONDS, timed=False)
        try:
            call("stage", baseline, case)
            self._baseline_seconds = call("run_once")
            outputs, fault = call("outcome")
        except WorkerLost:
            return None
        return None if fault else by_member(outputs)

    @functools.cached_property
    def _known(self) -> KnownFaults:
        return KnownFaults(self._task.schedule.kernel)

    def _compare(self, baseline: Code, attempt: _Attempt, answer: _Answer) -> _Findings:
        """How the baseline's outputs differ from loopy's, by more than rounding and the faults that loopy has."""
        cases, excused = [], {}
        as_written = self._answer(attempt._replace(is_corrected=False)).outputs
        for case, theirs, before in zip(self._cases, answer.outputs, as_written, strict=False):
            if (own := self._own[case]) is None:
                continue
            cases.append(case)
            for name in (name for name in own if not same_bytes(own[name], theirs[name])):
                layout, output = case.members.layouts[name], name.partition(".")[0]
                expected = dataclasses.replace(self._bounds_of(baseline, case)[name], values=theirs[name])
                if answer.corrections == [COUNTERS]:  # C gives an int32 no value once it has overflowed.
                    expected = dataclasses.replace(expected, undefined=theirs[name] != before[name])
                if not (fault := compare(name, own[name], expected, layout, case.label)):
                    continue
                if expected.tolerance is not None and self._known.is_single(output):
                    expected = _in_single(expected)
                    fault = compare(name, own[name], expected, layout, case.label)
                if not fault or (self._known.has_steps(output) and _are_strays(own[name], expected)):
                    continue
                if not (excuse := self._known.excuse(output)):
                    return _Findings(cases, {}, fault.reason.replace("the untransformed kernel", "loopy's code"))
                excused[output] = excuse
        return _Findings(cases, excused)

    def _bounds_of(self, baseline: Code, case: Case) -> dict[str, Expected]:
        own = self._own[case]
        assert own is not None

        def rerun(other: Case) -> Outputs | None:
            return own if other is case else None if self._baseline_seconds > SLOW_RUN else self._run(baseline, other)

        if case not in self._bounds:
            self._bounds[case] = Tolerances(self._task, case, rerun).expect(own, own)[1]
        return self._bounds[case]


def _cases(task: Task) -> list[Case]:
    """The real inputs, if they are small or there are no others. Then two small sizes, one with positive inputs."""

    def fits(sizes: Mapping[str, int], given: Mapping[str, object], work: int, nbytes: int) -> bool:
        layouts = layouts_at(task.program, sizes, given).values()
        return (
            sum(layout.count * layout.dtype.itemsize for layout in layouts) <= nbytes
            and task.analysis.work(sizes, unknown=math.isqrt(max(layout.count for layout in layouts))) <= work
        )

    def at(sizes: Mapping[str, int], given: Mapping[str, object], draw: int) -> Case:
        label = " at " * bool(sizes) + ", ".join(f"{name}={value}" for name, value in sizes.items())
        return make_case(task.program, sizes, given, DRAWS[draw], zeros=not task.analysis.divides_integers, label=label)

    scalars = {name: value for name, value in task.given.items() if all(a.name != name for a in task.program.arrays)}
    small = [
        sizes
        for sizes in other_sizes(task, task.program)
        if fits(sizes, {}, _SMALL_WORK, _SMALL_BYTES)
        and all(layout.count for layout in layouts_at(task.program, sizes, {}).values())
    ]
    small = small[1:3] if len(small) > 2 else small  # The first has one element.
    limits = (_SMALL_WORK, _SMALL_BYTES) if small else (_MOST_WORK, _MOST_BYTES)
    real = [at(task.sizes, task.given, 0)] if fits(task.sizes, task.given, *limits) else []
    cases = real + [at(sizes, scalars, draw) for draw, sizes in enumerate(reversed(small))]
    return [case for case in cases if kept_assumptions(task.program, case)]


def _attempt(
    attempt: _Attempt,
    unit: lp.TranslationUnit,
    device: Device,
    structs: Mapping[str, np.dtype],
    cases: list[Case],
    size_types: Mapping[str, np.dtype],
) -> Iterator[list[str] | Outputs | Failure]:
    """In the child. Yields the outputs of each case, and at the end the corrections that were made."""
    made: list[str] = []

    def start() -> loopy_runs.Executor:
        chosen = unit
        if attempt.is_corrected:
            with without_cache():
                chosen, made[:] = corrected(_with_types(unit, cases[0], size_types))
        if attempt.language == "C":
            return loopy_runs.c_executor(chosen)
        return loopy_runs.opencl_executor(chosen, device, structs)

    for found in loopy_runs.outputs_of(start, cases, size_types):
        if isinstance(found, Failure) and attempt == _Attempt("C", is_corrected=False):
            found = _refusal(unit, cases[0], size_types) or found
        yield found
    yield made


def _refusal(unit: lp.TranslationUnit, case: Case, size_types: Mapping[str, np.dtype]) -> Failure | None:
    """Why loopy generates nothing for the kernel's own target. That spares a process for OpenCL."""
    try:
        with without_cache():
            lp.generate_code_v2(_with_types(unit, case, size_types))
    except lp.LoopyError as error:
        return Failure(loopy_runs.brief(error), is_final=True)
    except Exception:  # Its executor may yet supply what is missing.
        pass
    return None


def _with_types(unit: lp.TranslationUnit, case: Case, size_types: Mapping[str, np.dtype]) -> lp.TranslationUnit:
    types = {**size_types, **{name: value.dtype for name, value in {**case.values, **case.layouts}.items()}}
    untyped = [arg.name for arg in unit.default_entrypoint.args if declared_dtype(arg) is None]
    return unit.with_kernel(lp.add_dtypes(unit.default_entrypoint, {n: types[n] for n in untyped if n in types}))


def _read(ended: Ended, seconds: int, is_long: bool) -> _Answer:
    """Where the time goes on generating a long kernel, another language would do no better."""
    outputs = [by_member(value) for value in ended.values if isinstance(value, dict)]
    corrections = next((value for value in ended.values if isinstance(value, list)), [])
    failure = next((value for value in ended.values if isinstance(value, Failure)), None)
    if ended.code == -signal.SIGXCPU:
        failure = Failure(f"it took over {seconds} s", is_final=is_long)
    elif ended.code:
        how = signal.Signals(-ended.code).name if ended.code < 0 else f"exit code {ended.code}"
        failure = Failure(f"it died with {how}", is_lasting=ended.code < 0 and ended.code != -signal.SIGKILL)
    return _Answer(corrections, outputs, failure, is_undefined=-ended.code in _TRAPS)


def _in_single(expected: Expected) -> Expected:
    """With the room that `Tolerances` leaves a float32 for rounding that owes nothing to the inputs."""
    assert expected.tolerance is not None
    size = np.nan_to_num(np.abs(expected.values), posinf=0)
    least = 4 * math.sqrt(np.finfo(np.float32).eps / 2) * (size + size.mean())
    return dataclasses.replace(expected, tolerance=np.maximum(expected.tolerance, least))


def _are_strays(own: np.ndarray, expected: Expected) -> bool:
    """Whether few elements differ, and both sides write the same ones."""
    if not np.array_equal(is_poison(own), is_poison(expected.values)):
        return False
    bound = 0 if expected.tolerance is None else expected.tolerance
    with np.errstate(all="ignore"):
        close = np.isclose(own, expected.values, 0, bound, equal_nan=True)
    return bool(np.count_nonzero(~close) <= _STRAY_SHARE * own.size)


def _agreed(language: str, findings: _Findings, corrections: list[str]) -> Measurement:
    excuses = "; ".join(f"{name}, since {excuse}" for name, excuse in findings.excused.items())
    if findings.excused.keys() >= set(findings.cases[0].outputs):
        return _unchecked(Failure(f"loopy gets wrong {excuses}"))
    places = " and".join(case.label for case in findings.cases)
    amended = f", once loopy's {' and '.join(corrections)} are put right" * bool(corrections)
    apart = f", except in {excuses}" * bool(excuses)
    return Measurement("ok", f"That agrees with loopy's own {language} code{places}{amended}{apart}")


def _unchecked(failure: Failure) -> Measurement:
    reason = f"That could not be compared with loopy's own code: {failure.reason}"
    return Measurement("rejected", reason, cause=None if failure.is_lasting else Cause.EXTERNAL)
