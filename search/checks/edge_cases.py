"""Cases on inputs chosen from the kernel, which reach its branches and compare only what it defines."""

import contextlib
import dataclasses
import functools
import itertools
import math
import numbers
import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pymbolic.primitives as p
from loopy.symbolic import TypeCast

from loopwright.backends.numpy_arrays import leaves
from loopwright.backends.program import Program
from loopwright.backends.sizes import names
from loopwright.common.dtypes import finfo, number_kind
from loopwright.common.errors import BuildError
from loopwright.ir.linear import Expr
from loopwright.ir.prepare import prepare, quiet_loopy
from loopwright.search.checks import edge_inputs as kinds
from loopwright.search.checks.branch_search import BranchSearch, Exhausted, Gaps, Point
from loopwright.search.checks.branches import branches_of, unreached
from loopwright.search.checks.dataflow import Dataflow
from loopwright.search.checks.edge_inputs import EdgeInputs
from loopwright.search.checks.inputs import kept_assumptions, varied
from loopwright.search.checks.instrumented import TURNS, Instrumented, Trace, moves
from loopwright.search.checks.lost_digits import with_lost_digits
from loopwright.search.checks.other_sizes import edge_sizes, is_small
from loopwright.search.checks.tolerance import Outputs, sum_length
from loopwright.search.task import Task
from loopwright.search.workers.cases import Case, Expected, is_poison
from loopwright.search.workers.spilling import by_parts, sample

Run = Callable[[Program, Case], Outputs | None]
"""None if the program fails on the case."""
Reached = frozenset[tuple[int, int]]

_MOST_BRANCHES = 96
_MOST_TRIALS, _MOST_FOR_TIES = 2000, 200
"""Runs of the instrumented kernel in one search for the sides that drawn inputs miss."""
_MOST_FOUND, _MOST_LARGE = 24, 4
_MOST_BYTES = 1 << 29
_ENOUGH_ELEMENTS = 600
_MOST_NOTES = _MOST_NAMED = 5
_INSTRUMENTED = 8
"""So many times as long as the kernel, its instrumented copy takes to build."""
_ALWAYS_SECONDS = 8.0


def edge_cases(
    task: Task, make: Callable[[dict[str, int]], Case], run: Run, seconds: float
) -> "EdgeCases | NoEdgeCases":
    """There are none if getting ready would take more than the `seconds` that finding them may."""
    cost = task.analysis.build_seconds * (1 if task.analysis.is_additive else _INSTRUMENTED)
    return EdgeCases(task, make, run) if cost <= max(seconds, _ALWAYS_SECONDS) else NoEdgeCases()


class NoEdgeCases:
    is_cut_short = True

    @property
    def notes(self) -> list[str]:
        return ["As a whole, the kernel is too long to be checked on inputs chosen from its branches in this time."]

    def cases(self, program: Program, seconds: float, one_run: float | None) -> list[Case]:
        return []

    def with_jumps(self, case: Case) -> Case:
        return case

    def with_lost_digits(self, case: Case, *, is_generated: bool) -> Case:
        return case


class EdgeCases:
    def __init__(self, task: Task, make: Callable[[dict[str, int]], Case], run: Run) -> None:
        self._task, self._make, self._run = task, make, run
        with quiet_loopy():
            self._flow = flow = Dataflow(prepare(task.schedule.kernel))
            casts = [node.type.numpy_dtype for node in flow.nodes if isinstance(node, TypeCast)]
            types = [task.analysis.precision(array.name) for array in task.program.arrays if array.is_output]
            self._roundoff = max(float(finfo(each).eps) / 2 for each in (*types, *casts) if number_kind(each) in "fc")
            branches = branches_of(flow, task.sizes)
            # Those that keep the inputs safe are never left out.
            self._branches = [b for at, b in enumerate(branches) if at < _MOST_BRANCHES or b.is_bounds_test]
            self._copy = Instrumented(flow, self._branches, self._roundoff, task.device.has_double)
        self._has_poles = any(flow.may_round(each) for each in map(self._divisor, flow.nodes) if each is not None)
        self._is_plain = not (branches or self._copy.has_undefined)
        self._limits = ["it holds C text or functions of your own"] * flow.is_opaque
        self._limits += [f"it has more than {_MOST_BRANCHES}"] * (len(branches) > len(self._branches))
        self._made: dict[Hashable, tuple[list[Case], Reached]] = {}
        self._reached: set[tuple[int, int]] = set()
        """By the cases so far for the program in hand."""
        self._deadline = math.inf
        self._is_out_of_time = self._is_too_slow = False

    @property
    def is_cut_short(self) -> bool:
        """Whether more time would have given more cases."""
        return self._is_out_of_time or self._is_too_slow

    @property
    def notes(self) -> list[str]:
        reached = {pair for _, pairs in self._made.values() for pair in pairs}
        missed = [(self._branches[number], side) for number, side in unreached(self._branches, reached)]
        notes = []
        for branch, side in missed if (self._made or not self._is_too_slow) and self._program else ():
            operands = (branch.left, branch.right)
            fixed = sorted(self._flow.sources_of(operands) & self._flow.inputs - self._flow.counters - self._flow.free)
            fixed[_MOST_NAMED:] = [f"and {len(fixed) - _MOST_NAMED} more"] * (len(fixed) > _MOST_NAMED)
            why = f" The checks cannot change {', '.join(fixed)}, on which addresses or bounds depend." * bool(fixed)
            notes += [f"No input reached the case where {side.text}, so it is unchecked.{why}"] * bool(side.text)
        notes = list(dict.fromkeys(notes))
        notes[_MOST_NOTES:] = [f"Nor did any reach {len(notes) - _MOST_NOTES} more."] * (len(notes) > _MOST_NOTES)
        if self._is_too_slow:
            notes.append(
                "Code that runs only at the tuned sizes was not checked on inputs that reach the kernel's branches: "
                "the untransformed kernel is too slow there. Tune at smaller sizes, or with a longer time_limit."
            )
        elif notes and self._is_out_of_time:
            notes.append("The search for such inputs ran out of time. A longer time_limit gives it more.")
        return notes + [
            f"The checks may not have reached every branch of the kernel: {limit}." for limit in self._limits
        ]

    def cases(self, program: Program, seconds: float, one_run: float | None) -> list[Case]:
        """Those that suit `program`. The ones that are not made yet may take about `seconds`.

        `one_run` is the baseline's time at full size, or None to keep to other sizes.
        """
        places = edge_sizes(self._task, program, [each.sizes for each in self._branches if each.sizes is not None])
        # How many cases the time allows at full size. Without branches there is less to find, so less to pay for it.
        affordable = 0 if one_run is None else seconds / (12 if self._branches else 48) / max(one_run, 1e-6)
        if affordable < 1:
            self._is_too_slow |= one_run is not None and bool(self._branches) and places == [self._task.sizes]
            places.remove(self._task.sizes)
        # A candidate may have made a constant of a scalar, or have assumed something of it.
        assumed = {*program.value_assumptions} - {*self._task.program.value_assumptions}
        held = (self._flow.free - {argument.name for argument in program.arguments}).union(*map(names, assumed))
        cases: list[Case] = []
        self._reached, self._deadline = set(), time.monotonic() + seconds
        for at, sizes in enumerate(places):
            key = tuple(sizes.items()), held, at == 0
            if key not in self._made and (at == 0 or self._other_sizes_may_help()):
                always = 0 if at else math.inf if is_small(self._task, sizes) else min(1 + affordable / 4, _MOST_LARGE)
                before, made = set(self._reached), []
                with contextlib.suppress(Exhausted):
                    for case in self._at(sizes, held, always):
                        made.append(case)
                self._made[key] = made, frozenset(self._reached - before)
            made, reached = self._made.get(key, ([], frozenset()))
            cases += [case for case in made if kept_assumptions(program, case)]
            self._reached |= reached
        return cases

    def with_jumps(self, case: Case) -> Case:
        """`case` with room for the elements that jump when a last bit tips a comparison or a conversion."""
        if not self._copy.has_steps or not (runs := self._rounded(case, (None, *range(TURNS)))):
            return case
        expected = {
            name: each.by_parts(_with_jumps, *(run[name] for run in runs)) for name, each in case.expected.items()
        }
        return dataclasses.replace(case, expected=expected)

    def with_lost_digits(self, case: Case, *, is_generated: bool) -> Case:
        """`case` with room for the results that lose digits. Inputs that we made up may be singular too."""
        runs = self._rounded(case, range(TURNS))
        return with_lost_digits(case, runs, self._roundoff, is_generated and self._has_poles) if runs else case

    def _rounded(self, case: Case, turns: Iterable[int | None]) -> list[Outputs]:
        """The outputs when each operation rounds a little differently. Nothing if a run fails."""
        terms, bare = self._terms(case), dataclasses.replace(case, expected={})
        runs = [self._trace(bare, turn, self._step(terms), terms, True)[0] for turn in turns] if self._program else []
        return list(filter(None, runs)) if all(runs) else []

    def _divisor(self, node: Expr) -> Expr | None:
        if isinstance(node, p.Power):
            return node.base if isinstance(node.exponent, numbers.Real) and node.exponent < 0 else None
        if isinstance(node, p.Call):
            return node.parameters[0] if self._flow.function(node) == "rsqrt" else None
        return node.denominator if isinstance(node, p.Quotient) else None

    def _terms(self, case: Case) -> int:
        return max(sum_length(self._task, case, name) for name in case.members.outputs)

    def _step(self, terms: int) -> float:
        """By what part of itself each value is moved: well beyond what any order of its sums would do."""
        return min(128 * self._roundoff * max(1, math.sqrt(terms) / 16), 1 / 32)

    @functools.cached_property
    def _program(self) -> Program | None:
        """Of the instrumented copy, unless the kernel needs none or can have none."""
        if self._is_plain and self._task.analysis.is_additive:  # Nothing cancels that shaken inputs would not show.
            return None
        try:
            return self._copy.program(self._task.device.target)
        except BuildError as error:
            self._limits.append(f"it cannot be instrumented ({str(error).partition(chr(10))[0][:200]})")
            return None

    def _other_sizes_may_help(self) -> bool:
        missed = (self._branches[number] for number, side in unreached(self._branches, self._reached) if side.text)
        return any(self._flow.depends_on_sizes(each.left, each.right, *each.guards) for each in missed) and bool(
            self._program
        )

    def _at(self, sizes: dict[str, int], held: frozenset[str], always: float) -> Iterator[Case]:
        """Up to `always` cases of different kinds, and then those that reach what the others have not."""
        friendly = self._make(sizes)
        terms = self._terms(friendly)
        # A tolerance that admits a narrower type must admit its range too.
        coarsest = max(self._roundoff, self._task.tolerance.roundoff if self._task.tolerance else 0)
        inputs = EdgeInputs(self._flow, self._branches, friendly, terms, coarsest)
        inputs.free -= held
        found = self._drawn(inputs, terms, always)
        if self._program and inputs.free:
            points = self._searched(inputs, terms, isolates=always == math.inf and terms > 16)
            found = itertools.chain(
                found, (self._with_expectations(inputs.throughout(at), inputs, terms) for at in points)
            )
        nbytes = sum(layout.count * layout.dtype.itemsize for layout in friendly.layouts.values())
        return itertools.islice(filter(None, found), max(1, _MOST_BYTES // (1 + 3 * nbytes)))

    def _drawn(self, inputs: EdgeInputs, terms: int, always: float) -> Iterator[Case | None]:
        is_measured, is_cheap = self._program is not None, is_small(self._task, inputs.case.sizes)
        drawn = (
            inputs.kinds(self._is_plain, is_cheap) if is_measured or self._is_plain else [kinds.WHOLE, kinds.POSITIVE]
        )
        elements = max((np.size(inputs.case.values[name]) for name in inputs.free), default=0)
        rounds = min(3, math.ceil(_ENOUGH_ELEMENTS / elements)) if elements and not self._is_plain else 1
        tries = [(kind, seed) for seed in range(rounds) for kind in drawn] if elements else []
        always = min(always, len(tries))
        tries += [(kinds.THRESHOLDS, rounds + seed) for seed in range(4 * (is_cheap and bool(elements)))]
        for at, (kind, seed) in enumerate([*tries, (kinds.FRIENDLY, 0)]):
            is_extra = at + 1 > always
            if is_extra and not (is_measured and unreached(self._branches, self._reached)):
                return
            if is_extra:
                self._check_time()
            case = inputs.draw(kind, seed)
            if is_measured:
                if (trace := self._trace(case)[1]) and trace.overran:
                    inputs.free -= self._flow.inputs_of(tuple(branch.guards for branch in trace.overran))
                    trace = self._trace(case := inputs.draw(kind, seed))[1]
                if trace is None and self._flow.is_opaque:  # It may have hung, and may do so again.
                    raise Exhausted
                if trace is None or trace.overran or (is_extra and self._reached.issuperset(trace.gaps)):
                    continue
            yield self._with_expectations(case, inputs, terms, kind)

    def _searched(self, inputs: EdgeInputs, terms: int, isolates: bool) -> Iterator[Point]:
        """In a sum, the terms from one side may drown those from another. `isolates` gives each a case to itself."""
        values = {name: next(leaves(np.atleast_1d(inputs.case.values[name])))[1].real for name in inputs.free}
        start = {name: flat.item() if flat.size == 1 else flat.dtype.type(1.5).item() for name, flat in values.items()}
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
                movable = sorted(self._flow.inputs_of((branch.left, branch.right)) & inputs.free)
                for side in branch.sides if not branch.is_running and not branch.is_bounds_test else ():
                    is_missed = (number, side) in unreached(self._branches, self._reached)
                    if (side.is_tie != is_tie) or (is_tie and not is_missed) or len(found) >= _MOST_FOUND:
                        continue
                    if is_tie and not self._copy.can_tie(branch, inputs.case, terms):
                        continue
                    point = search.reach(number, side, movable)
                    if point and point not in found and (is_missed or isolates):
                        found.append(point)
                        yield point

    def _check_time(self) -> None:
        if time.monotonic() > self._deadline:
            self._is_out_of_time = True
            raise Exhausted

    def _trace(self, case: Case, *turn: Any) -> tuple[Outputs | None, Trace | None]:
        assert self._program is not None
        if not kept_assumptions(self._task.program, case):
            return None, None
        outputs = self._run(self._program, self._copy.case(case, *turn))
        return outputs, None if outputs is None else self._copy.trace(outputs)

    def _turned(self, case: Case, terms: int, turns: int) -> tuple[list[Outputs], Reached]:
        """What other right versions might give, and the sides that they all reach. Nothing if a run fails."""
        step = self._step(terms)
        others: list[Outputs] = []
        reached: list[Reached] = []
        for turn in range(turns):
            changed = case
            if self._program is None or self._flow.hides_rounding:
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
                undefined = by_parts(np.logical_or, each.undefined, plain.expected[name].undefined)
                expected[name] = dataclasses.replace(each, undefined=undefined)
        if all(np.all(each.undefined) for each in expected.values()):
            return None
        self._reached |= reached
        return dataclasses.replace(case, expected=expected)

    def _expect(self, own: np.ndarray, others: list[np.ndarray], terms: int, kind: str) -> Expected:
        if number_kind(own.dtype) not in "fc":
            return Expected(own, undefined=by_parts(lambda own, *others: _differs(own, others), own, *others))
        few = sample(own, max(1, own.size >> 16) | 1)
        sizes = np.where(np.isfinite(few), np.abs(few.astype(np.promote_types(own.dtype, np.float32))), 0)
        bounds = functools.partial(self._bounds, terms, kind, float(np.median(sizes)) if sizes.size else 0)
        tolerance, undefined = by_parts(bounds, own, *others)
        return Expected(own, tolerance, undefined=undefined)

    def _bounds(
        self, terms: int, kind: str, median: float, own: np.ndarray, *others: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each element's tolerance, and whether it is undefined."""
        unwritten = is_poison(own)
        info, work = finfo(own.dtype), np.promote_types(own.dtype, np.float32)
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
            # Inputs alone do not show the rounding of (1 + x) - 1. And another formula may round where this is exact.
            if self._program is None or self._flow.hides_rounding or kind == kinds.WHOLE:
                tolerance += 64 * self._roundoff * min(1.0, median)
            undefined |= ~(tolerance + size < info.max)
            if self._has_poles:  # A divisor that is all rounding may be far smaller than any turn shows.
                is_near_zero = (moved > 2 * size) & (moved <= math.sqrt(self._roundoff) * median)
                undefined |= (moved > size / 8) & ~is_near_zero
        return np.where(undefined, 0, tolerance), undefined


def _with_jumps(expected: Expected, rest: np.ndarray, *turned: np.ndarray) -> Expected:
    if number_kind(expected.values.dtype) not in "fc":
        return dataclasses.replace(expected, undefined=_differs(rest, turned))
    if expected.tolerance is None:
        return expected
    with np.errstate(all="ignore"):  # Smooth changes cancel between the two turns of a pair, and jumps do not.
        sums = [np.abs((a - rest) + (b - rest)) for a, b in zip(turned[::2], turned[1::2], strict=True)]
        jump = np.nan_to_num(np.max(sums, axis=0), nan=0, posinf=0)
        tolerance = expected.tolerance + np.where(jump > expected.tolerance / 2, 2 * jump, 0)
    is_unsure = _differs(is_poison(rest), [is_poison(run) for run in turned])
    return dataclasses.replace(expected, tolerance=tolerance, undefined=is_unsure)


def _differs(own: np.ndarray, others: Sequence[np.ndarray]) -> np.ndarray:
    return np.logical_or.reduce([other != own for other in others])


@dataclasses.dataclass
class _Shaker:
    """Moves each input that it is given in a way of its own, and the opposite way in the next turn."""

    turn: int
    step: float

    def __call__(self, flat: np.ndarray) -> np.ndarray:
        self.turn += TURNS
        step = max(self.step, 2 * float(finfo(flat.dtype).eps))
        with np.errstate(over="ignore"):
            return flat * (1 + step * moves(self.turn, flat.size))
