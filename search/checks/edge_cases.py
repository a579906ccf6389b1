"""Cases on inputs chosen from the kernel, which reach its branches and compare only what it defines."""

import contextlib
import dataclasses
import functools
import math
import time
from collections.abc import Callable, Iterator

import numpy as np
from loopy.symbolic import TypeCast

from loopwright.backends.numpy_arrays import leaves
from loopwright.backends.program import Program
from loopwright.common.errors import BuildError
from loopwright.ir.prepare import prepare, quiet_loopy
from loopwright.search.checks import edge_inputs as kinds
from loopwright.search.checks.branch_search import BranchSearch, Exhausted, Gaps, Point
from loopwright.search.checks.branches import branches_of, unreached
from loopwright.search.checks.dataflow import Dataflow
from loopwright.search.checks.edge_inputs import EdgeInputs
from loopwright.search.checks.inputs import kept_assumptions, varied
from loopwright.search.checks.instrumented import TURNS, Instrumented, Trace, moves
from loopwright.search.checks.other_sizes import edge_sizes, is_small
from loopwright.search.checks.tolerance import Outputs, sum_length
from loopwright.search.task import Task
from loopwright.search.workers.cases import Case, Expected, is_poison

Run = Callable[[Program, Case], Outputs | None]
"""None if the program fails on the case."""
Reached = frozenset[tuple[int, int]]

_MOST_BRANCHES = 96
_MOST_TRIALS, _MOST_FOR_TIES = 2000, 200
"""Runs of the instrumented kernel in one search for the sides that drawn inputs miss."""
_MOST_FOUND = 24
_MOST_BYTES = 1 << 29
_ENOUGH_ELEMENTS = 600
_MOST_NOTES = 5


class EdgeCases:
    def __init__(self, task: Task, make: Callable[[dict[str, int]], Case], run: Run) -> None:
        self._task, self._make, self._run = task, make, run
        with quiet_loopy():
            self._flow = flow = Dataflow(prepare(task.schedule.kernel))
            casts = [node.type.numpy_dtype for node in flow.nodes if isinstance(node, TypeCast)]
            types = [task.analysis.precision(array.name) for array in task.program.arrays if array.is_output]
            self._roundoff = max(float(np.finfo(each).eps) / 2 for each in (*types, *casts) if each.kind in "fc")
            branches = branches_of(flow, task.sizes)
            # Those that keep the inputs safe are never left out.
            self._branches = [b for at, b in enumerate(branches) if at < _MOST_BRANCHES or b.is_bounds_test]
            self._copy = Instrumented(flow, self._branches, self._roundoff, task.device.has_double)
        self._is_plain = not (branches or self._copy.has_undefined)
        self._limits = ["those in C text and in functions of your own"] * flow.is_opaque
        self._limits += [f"those after the first {_MOST_BRANCHES}"] * (len(branches) > len(self._branches))
        self._reached: set[tuple[int, int]] = set()
        self._made: dict[tuple[tuple[str, int], ...], list[Case]] = {}
        self._thorough: set[tuple[tuple[str, int], ...]] = set()
        """The sizes that have a case of each kind."""
        self._deadline = math.inf
        self.is_cut_short = False

    @property
    def notes(self) -> list[str]:
        missed = [(self._branches[number], side) for number, side in unreached(self._branches, self._reached)]
        notes = []
        for branch, side in missed if self._program else ():
            operands = (branch.left, branch.right)
            fixed = sorted(self._flow.sources_of(operands) & self._flow.inputs - self._flow.counters - self._flow.free)
            why = f" The checks cannot change {', '.join(fixed)}, on which addresses or bounds depend." * bool(fixed)
            notes += [f"No input reached the case where {side.text}, so it is unchecked.{why}"] * bool(side.text)
        notes = list(dict.fromkeys(notes))
        notes[_MOST_NOTES:] = [f"Nor did any reach {len(notes) - _MOST_NOTES} more."] * (len(notes) > _MOST_NOTES)
        notes += ["There was no time to look further. A longer time_limit or smaller sizes give more."] * bool(
            notes and self.is_cut_short
        )
        return notes + [f"It is not known which branches the checks reached: {limit}." for limit in self._limits]

    def cases(self, program: Program, seconds: float, one_run: float | None) -> list[Case]:
        """Those that suit `program`. The ones that are not made yet may take about `seconds`.

        `one_run` is the baseline's time at full size, or None to keep to other sizes.
        """
        wanted = [branch.sizes for branch in self._branches if branch.sizes is not None]
        places = edge_sizes(self._task, program, wanted)
        # Without branches there is less to find, so less to pay for it.
        if one_run is None or one_run * (4 if self._branches else 32) > seconds:
            self.is_cut_short |= one_run is not None and bool(self._branches) and places == [self._task.sizes]
            places.remove(self._task.sizes)
        cases: list[Case] = []
        deadline = time.monotonic() + seconds
        for at, sizes in enumerate(places):
            key = tuple(sizes.items())
            is_needed = any(side.text for _, side in unreached(self._branches, self._reached)) and self._program
            if (key not in self._made and is_needed) or (not at and key not in self._thorough):
                made = self._made.setdefault(key, [])
                self._thorough |= set() if at else {key}
                self._deadline = deadline
                with contextlib.suppress(Exhausted):
                    for case in self._at(sizes, is_first=not at):
                        made.append(case)
            cases += self._made.get(key, [])
        return cases

    @functools.cached_property
    def _program(self) -> Program | None:
        """Of the instrumented copy, unless the kernel needs none or can have none."""
        if self._is_plain:
            return None
        try:
            return self._copy.program(self._task.device.target)
        except BuildError as error:
            self._limits.append(f"the kernel cannot be instrumented ({str(error).partition(chr(10))[0][:200]})")
            return None

    def _at(self, sizes: dict[str, int], is_first: bool) -> Iterator[Case]:
        """At the first sizes, one case of each kind. Anywhere, those that reach what the others have not."""
        friendly = self._make(sizes)
        terms = max(sum_length(self._task, friendly, name) for name in friendly.members.outputs)
        inputs = EdgeInputs(self._flow, self._branches, friendly, terms, self._roundoff)
        is_measured, is_cheap = self._program is not None, is_small(self._task, sizes)
        drawn = inputs.kinds(self._is_plain) if is_measured or self._is_plain else [kinds.WHOLE, kinds.POSITIVE]
        room = _MOST_BYTES // (1 + 3 * sum(each.count * each.dtype.itemsize for each in friendly.layouts.values()))
        elements = max((np.size(friendly.values[name]) for name in inputs.free), default=0)
        rounds = min(3, math.ceil(_ENOUGH_ELEMENTS / elements)) if elements and not self._is_plain else 1
        if not is_cheap:
            drawn = [*drawn[:1]] if self._flow.is_opaque else [kinds.MIXED, *drawn[: len(drawn) * is_measured]]
        tries = [(kind, seed) for seed in range(rounds) for kind in drawn] if inputs.free else []
        always = len(tries) * is_first if is_cheap else is_first
        tries += [(kinds.THRESHOLDS, rounds + seed) for seed in range(4 * (is_measured and is_cheap and bool(tries)))]

        if is_measured and (not tries or not is_first):
            tries.insert(always, ("", 0))
        for at, (kind, seed) in enumerate(tries):
            if at >= always and not (is_measured and unreached(self._branches, self._reached)):
                break
            if at >= always:
                self._check_time()
            case = inputs.draw(kind, seed) if kind else friendly
            trace = self._trace(case)[1] if is_measured else None
            if trace and trace.overran and kind:
                inputs.free -= self._flow.inputs_of(tuple(branch.guards for branch in trace.overran))
                trace = self._trace(case := inputs.draw(kind, seed))[1]
            is_news = trace is not None and not self._reached.issuperset(trace.gaps)
            is_safe = not is_measured or (trace is not None and not trace.overran)
            if is_safe and (at < always or is_news) and (done := self._with_expectations(case, inputs, terms, kind)):
                yield done
                if (room := room - 1) <= 0:
                    return
        if is_measured and inputs.free:
            for point in self._searched(inputs, terms, isolates=is_first and is_cheap and terms > 16):
                if done := self._with_expectations(inputs.throughout(point), inputs, terms):
                    yield done
                    if (room := room - 1) <= 0:
                        return

    def _searched(self, inputs: EdgeInputs, terms: int, isolates: bool) -> Iterator[Point]:
        """In a sum, the terms from one side may drown those from another. `isolates` gives each a case to itself."""
        values = {name: next(leaves(np.atleast_1d(inputs.case.values[name])))[1].real for name in inputs.free}
        start = {name: flat.item() if flat.size == 1 else 1 for name, flat in values.items()}
        trials = iter(range(_MOST_TRIALS))

        def gaps(point: Point) -> Gaps:
            self._check_time()
            if next(trials, None) is None:
                raise Exhausted
            trace = self._trace(inputs.throughout(point))[1]
            return trace.gaps if trace and not trace.overran else {}

        def firm(point: Point) -> Reached:
            return self._turned(inputs.throughout(point), terms, 2)[1]

        search = BranchSearch({name: flat.dtype for name, flat in values.items()}, start, gaps, firm)
        found: list[Point] = []
        for is_tie in (False, True):
            trials = iter(range(_MOST_FOR_TIES)) if is_tie else trials
            missed = [number for number, side in unreached(self._branches, self._reached) if is_tie or side.text]
            last = len(self._branches) - 1 if isolates else max(missed, default=-1)
            for number, branch in enumerate(self._branches[: last + 1]):
                names = sorted(self._flow.inputs_of((branch.left, branch.right)) & inputs.free)
                for side in branch.sides if not branch.is_running and not branch.is_bounds_test else ():
                    is_missed = (number, side) in unreached(self._branches, self._reached)
                    if (side.is_tie != is_tie) or (is_tie and not is_missed) or len(found) >= _MOST_FOUND:
                        continue
                    if is_tie and not self._copy.can_tie(branch, inputs.case, terms):
                        continue
                    point = search.reach(number, side, names)
                    if point and point not in found and (is_missed or isolates):
                        found.append(point)
                        yield point

    def _check_time(self) -> None:
        if time.monotonic() > self._deadline:
            self.is_cut_short = True
            raise Exhausted

    def _trace(self, case: Case, *turn: int | float) -> tuple[Outputs | None, Trace | None]:
        assert self._program is not None
        if not kept_assumptions(self._task.program, case):
            return None, None
        outputs = self._run(self._program, self._copy.case(case, *turn))  # type: ignore[arg-type]
        return outputs, None if outputs is None else self._copy.trace(outputs)

    def _turned(self, case: Case, terms: int, turns: int) -> tuple[list[Outputs], Reached]:
        """What other right versions might give, and the sides that they all reach. Nothing if a run fails."""
        step = min(128 * self._roundoff * max(1, math.sqrt(terms) / 16), 1 / 32)
        others: list[Outputs] = []
        reached: list[Reached] = []
        for turn in range(turns):
            changed = case
            if self._program is None or self._flow.is_opaque:
                changed = varied(case, _Shaker(turn, step), "fc", case.values.keys() - self._flow.free)
            if self._program:
                outputs, trace = self._trace(changed, turn, step, terms)
                reached.append(frozenset(trace.gaps if trace else ()))
            else:
                outputs = self._run(self._task.program, changed)
            if outputs is None:
                return [], frozenset()
            others.append(outputs)
        return others, frozenset.intersection(*reached) if reached else frozenset()

    def _with_expectations(self, case: Case, inputs: EdgeInputs, terms: int, kind: str = "") -> Case | None:
        """None if the kernel defines nothing on these inputs."""
        own = self._run(self._task.program, case) if kept_assumptions(self._task.program, case) else None
        others, reached = self._turned(case, terms, TURNS) if own else ([], frozenset())
        if not own or not others:
            return None
        expected = {
            name: self._expect(own[name], [each[name] for each in others], terms, kind) for name in case.members.outputs
        }
        if kind in (kinds.INFINITE, kinds.NAN) and self._program:
            # The knobs leave special values alone. What is undefined without them is so with them too.
            if not (plain := self._with_expectations(inputs.without_specials(case), inputs, terms)):
                return None
            for name, each in expected.items():
                expected[name] = dataclasses.replace(each, undefined=each.undefined | plain.expected[name].undefined)  # type: ignore[operator]
        if all(np.all(each.undefined) for each in expected.values()):
            return None
        self._reached |= reached
        return dataclasses.replace(case, expected=expected)

    def _expect(self, own: np.ndarray, others: list[np.ndarray], terms: int, kind: str) -> Expected:
        unwritten = is_poison(own)
        if own.dtype.kind not in "fc":
            return Expected(own, undefined=np.logical_or.reduce([other != own for other in others]))
        info, work = np.finfo(own.dtype), np.promote_types(own.dtype, np.float32)
        is_finite = np.isfinite(own)
        # A NaN or an infinity that the kernel makes of ordinary numbers says that they lie outside its domain.
        is_passed_on = {kinds.NAN: np.isnan(own), kinds.INFINITE: np.isinf(own)}.get(kind, False)
        undefined = ~(is_finite | unwritten | is_passed_on)
        with np.errstate(all="ignore"):
            size = np.where(is_finite, np.abs(own.astype(work)), 0)
            moved = np.zeros_like(size)
            for other in others:
                is_same = (other == own) | (np.isnan(other) & np.isnan(own) & (is_poison(other) == unwritten))
                undefined |= ~(is_same | (is_finite & np.isfinite(other)))
                moved = np.fmax(moved, np.where(is_finite, np.abs(other.astype(work) - own), 0))
            # The baseline is the oracle, and a long sum of its own may drift by a rounding for each term.
            tolerance = 8 * moved + (self._roundoff * (64 + terms) + 2 * float(info.eps)) * size
            tolerance += info.smallest_subnormal if info.dtype == np.float16 else 64 * info.tiny
            if self._program is None or self._flow.is_opaque:  # Inputs alone do not show the rounding of (1 + x) - 1.
                tolerance += 64 * self._roundoff * min(1.0, float(np.median(size)) if size.size else 0)
            undefined |= ~(tolerance + size < info.max)
        return Expected(own, np.where(undefined, 0, tolerance), undefined=undefined)


@dataclasses.dataclass
class _Shaker:
    """Moves each input that it is given in a way of its own, and the opposite way in the next turn."""

    turn: int
    step: float

    def __call__(self, flat: np.ndarray) -> np.ndarray:
        self.turn += TURNS
        step = max(self.step, 2 * float(np.finfo(flat.dtype).eps))
        with np.errstate(over="ignore"):
            return flat * (1 + step * moves(self.turn, flat.size))
