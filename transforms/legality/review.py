"""The check that ends every step."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING

from loopy.kernel.tools import assign_automatic_axes

from loopwright.common.errors import BuildError, IllegalStep
from loopwright.ir.domains import Domains
from loopwright.ir.linear import Expr, substituted
from loopwright.ir.loops import loop_order
from loopwright.ir.prepare import Kernel, has_automatic_axes, quiet_loopy
from loopwright.ir.statements import all_loops, global_barriers
from loopwright.ir.tags import Independent
from loopwright.transforms.legality.cures import cured
from loopwright.transforms.legality.dependences import hazards
from loopwright.transforms.legality.events import JAMMED
from loopwright.transforms.legality.hazards import Hazard
from loopwright.transforms.legality.ordered_reductions import check_ordered_reductions
from loopwright.transforms.legality.races import races_on
from loopwright.transforms.legality.timeline import Timeline
from loopwright.transforms.legality.tracing import Moves, Trace

if TYPE_CHECKING:
    from loopwright.transforms.schedule import Schedule


class _State:
    """A kernel, with its timeline worked out on demand."""

    def __init__(self, s: Schedule) -> None:
        self.unit, self._flat, self._domains, self._order = s._unit, s._flat, s._domains, s._order

    @cached_property
    def line(self) -> Timeline:
        if not has_automatic_axes(self._flat):
            return Timeline(self._flat, self._domains, self._order)
        with quiet_loopy():
            knl = assign_automatic_axes(self._flat, self.unit.callables_table)
        return Timeline(knl, Domains(knl), loop_order(knl))


@dataclass(frozen=True)
class _Basis:
    """The last kernel that passed, and its loops that have been replaced since. Edited schedules inherit it."""

    state: _State
    moves: Moves = field(default_factory=dict)
    is_foreign: bool = False

    def __reduce__(self) -> tuple[object, ...]:
        return type(None), ()


def watched(s: Schedule) -> Schedule:
    """Ready for a step, with a kernel to compare the result with."""
    s = s._started()
    return s if s._legal else s._noting(_legal=_Basis(_State(s)))


def moved(s: Schedule, loops: Mapping[str, Expr]) -> Schedule:
    """Tell the check that some loops have been replaced, by giving each in terms of the new ones."""
    earlier = {iname: substituted(value, loops) for iname, value in s._legal.moves.items()}
    return s._noting(_legal=replace(s._legal, moves={**loops, **earlier}))


def moved_in_statements(s: Schedule, loops: Mapping[str, Mapping[str, Expr]]) -> Schedule:
    """The same for each statement by its id, as a step's only move. A new loop may have the name of an old one."""
    moves: Moves = {(id_, iname): value for id_, own in loops.items() for iname, value in own.items()}
    return s._noting(_legal=replace(s._legal, moves=moves))


def foreign(s: Schedule) -> Schedule:
    """Tell the check that any function may have made this kernel. What it cannot follow gets only the race check."""
    return s._noting(_legal=replace(s._legal, is_foreign=True))


def reviewed(start: Schedule, result: Schedule | Kernel) -> Schedule:
    """A step's result, with any barriers that it needs. Raises `IllegalStep` if it would compute something else."""
    s = start._with(result) if isinstance(result, Kernel) else result
    basis = s._legal or start._legal
    if s._unit is basis.state.unit:
        return s
    try:
        old, first = basis.state.line, None
    except BuildError:
        return _without_a_past(s._started())
    for _ in range(4 * len(old.places) + 1):
        try:
            s = s._started()
            state = _State(s)
            check_ordered_reductions(trace := Trace(old, state.line, basis.moves, basis.is_foreign))
            _check_host_loops(state.line)
            hazard = _worst(trace)
        except BuildError as error:
            raise first.error() if first else IllegalStep(str(error)) from None
        if hazard is None:
            return s._noting(_legal=_Basis(state))
        first = hazard if hazard.cause == "reuse" else first or hazard
        knl = cured(state.line, hazard)
        if knl is None:
            break
        s = s._with(knl)
    assert first is not None
    raise first.error()


def _without_a_past(s: Schedule) -> Schedule:
    """A loop on both sides of a global barrier has no order until it is parallel. Then only races can be looked for."""
    state = _State(s)
    try:
        line = state.line
    except BuildError:
        return s._noting(_legal=_Basis(state))
    for name in sorted(name for name in line.touches if Independent(name) not in line.knl.tags):
        for race in races_on(line, name):
            raise race.error()
    return s._noting(_legal=_Basis(state))


def _check_host_loops(line: Timeline) -> None:
    """The accumulators of a jammed loop are needed each time that it is entered, and none outlives a launch."""
    barriers = global_barriers(line.knl)
    for iname in line.of_kind(all_loops(*barriers), *JAMMED):
        if any(iname in insn.within_inames and insn.reduction_inames() for insn in line.knl.instructions):
            raise IllegalStep(f"loop {iname} holds a global barrier, so it cannot move inside a reduction")


def _worst(trace: Trace) -> Hazard | None:
    """One that no barrier cures, if there is one. A global barrier comes next, since it also serves the items.

    Lifetimes that overlap come last, since the barriers that the others need may part them too.
    """
    found = []
    for hazard in hazards(trace):
        if hazard.gap is None and hazard.cause != "reuse":
            return hazard
        found.append(hazard)
    return min(found, key=lambda h: (not h.gap, h.cause != "groups", bool(h.gap and h.gap[2].loop)), default=None)
