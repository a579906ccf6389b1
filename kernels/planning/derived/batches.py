"""Find the loops whose every iteration is a small program of its own, as for one particle or one cell.

The iterations run side by side, in batches.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import loopy as lp
import pymbolic.primitives as p

from loopwright.common.errors import IllegalStep
from loopwright.ir.linear import Linear, is_integer, names_in
from loopwright.ir.loops import Kind, bound_writers, kind_of
from loopwright.ir.statements import Instruction, accesses, all_loops, index_of, update_of
from loopwright.ir.variables import known_shape
from loopwright.kernels.planning.derived.attempt import Attempt
from loopwright.kernels.planning.derived.dependence import Ties
from loopwright.kernels.planning.derived.structure import Nest, Structure
from loopwright.kernels.planning.derived.work import elements_of, itemsize_of, loops_moving
from loopwright.transforms.schedule import Schedule
from loopwright.transforms.shared_bounds import bound_statements

_LONG = 256
"""A loop of a constant length below this is part of a body, as one over quadrature points is."""

_FEWEST = 8
_STATEMENTS_TO_SCATTER = 6
_STATEMENTS_TO_NEST = 16
_MOST_PRIVATE_BYTES = 64 << 10


@dataclass(frozen=True)
class Batch:
    """The parts that the long loops around a nest's hottest statements can play."""

    nest: Nest
    name: str | None
    """What `each` was called before any step."""
    outer: str | None
    """The outermost that work-groups can share."""
    scattered: tuple[str, ...]
    """The arrays whose elements several iterations of `outer` add to."""
    each: str | None
    """The innermost whose iterations are independent, but for those updates."""
    is_even: bool
    """Whether the loops inside `each` have the same bounds in all its iterations, as lanes need."""
    totalled: str | None
    """The innermost loop, if it only keeps totals."""
    copies: tuple[str, ...] = ()
    """The arrays that have taken the place of `scattered`, with a part for each iteration of `outer`."""


def batch_loops(s: Schedule) -> set[str]:
    """Long loops with private arrays, a long body of updates, or ragged loops that nest or keep several totals."""
    knl, bodies = s._flat, defaultdict[str, list[Instruction]](list)
    around: dict[str, frozenset[str]] = {}
    for insn in knl.instructions:
        loops = all_loops(insn)
        for iname in insn.within_inames:
            bodies[iname].append(insn)
        for name in insn.dependency_names() & knl.temporary_variables.keys():
            around[name] = around.get(name, loops) & loops
    written, ragged = knl.get_written_variables(), {iname for iname, ids in bound_writers(knl).items() if ids}
    held = defaultdict[str, int](int)
    for name in sorted(around.keys() & written):
        temporary = knl.temporary_variables[name]
        shape = known_shape(temporary)
        if shape and all(map(is_integer, shape)) and temporary.address_space != lp.AddressSpace.GLOBAL:
            for iname in around[name]:
                held[iname] += elements_of(s, name) * itemsize_of(temporary)

    def is_rich(iname: str) -> bool:
        updates = [insn for insn in bodies[iname] if update_of(insn)]
        scatters = any(
            not Linear.of(i).is_affine or names_in(i) & written for u in updates for i in index_of(u.assignee)
        )
        inner = {loop for insn in bodies[iname] for loop in all_loops(insn) & ragged} - set(_outside(s, iname))
        totals = [insn for insn in updates if inner & insn.within_inames]
        has_totals = len(totals) > 1 or any(insn.within_inames - inner - set(_outside(s, iname)) for insn in totals)
        is_long = len(bodies[iname]) >= (_STATEMENTS_TO_SCATTER if scatters else _STATEMENTS_TO_NEST)
        is_long &= scatters or any(insn.within_inames - set(_outside(s, iname)) for insn in updates)
        return bool(held[iname] or is_long or has_totals or (inner and iname in ragged))

    plain = (iname for iname in list(bodies) if kind_of(knl, iname) is Kind.PLAIN)
    return {i for i in plain if held[i] <= _MOST_PRIVATE_BYTES and _is_long(s, i) and is_rich(i)}


def _outside(s: Schedule, iname: str) -> list[str]:
    """A loop, and all that may lie around it."""
    return [*s._order[: s._order.index(iname) + 1], *(s._domains.inames - set(s._order))]


def _is_long(s: Schedule, iname: str) -> bool:
    return (s._domains.length(iname) or _LONG) >= _LONG and Attempt(s).extent(iname, _FEWEST) >= _FEWEST


def prepared(s: Schedule, loops: set[str]) -> Schedule:
    """With private temporaries and copies, and with subscripts that show which loops move them."""
    attempt, knl = Attempt(s._started()), s._flat
    spaces = (knl.temporary_variables[name].address_space for name in knl.get_written_variables() - knl.arg_dict.keys())
    if lp.AddressSpace.LOCAL in spaces:
        attempt.tried("make the local temporaries private", Schedule.keep_private)
    subscripts = names_in(
        tuple(index_of(insn.assignee) for insn in knl.instructions if isinstance(insn, lp.Assignment))
    )
    for insn in knl.instructions:
        if isinstance(insn, lp.Assignment) and insn.assignee_name in subscripts and not insn.reduction_inames():
            form = Linear.of(insn.expression)
            if form.is_affine and form.names & insn.within_inames:
                attempt.tried("", Schedule.inline, insn.assignee_name)
    for access in dict.fromkeys(_revisited(attempt.s, loops)):
        if access.is_write:
            attempt.tried("", Schedule.buffer, access.name, access.sweep)
        else:
            attempt.tried("", Schedule.precompute, access.text, access.sweep, name=attempt.name(f"{access.name}_held"))
    return attempt.s


class _Revisit(NamedTuple):
    name: str
    text: str
    sweep: str
    is_write: bool


def _revisited(s: Schedule, loops: set[str]) -> Iterator[_Revisit]:
    """An iteration's own part of an argument, where short loops go through it again and again."""
    knl = s._flat
    for access in (access for insn in knl.instructions for access in accesses(insn)):
        is_steady = access.is_write or access.name not in knl.get_written_variables()
        if access.name not in knl.arg_dict or not is_steady or not loops & access.inames:
            continue
        moving = loops_moving(s, access.index)
        around = [iname for iname in s._order if iname in access.inames]
        inner = list(itertools.takewhile(lambda iname: not _is_long(s, iname), reversed(around)))[::-1]
        inner = [iname for iname in inner if s._domains.length(iname)]
        sweep = [iname for iname in inner if iname in moving]
        if loops & moving and sweep and not moving.issuperset(inner[: inner.index(sweep[-1])]):
            text = str(p.Subscript(p.Variable(access.name), access.index))
            yield _Revisit(access.name, text, ",".join(sweep), access.is_write)


def batches(structure: Structure, loops: set[str]) -> Iterator[Batch]:
    """One for each nest whose hottest statements lie in one of the `batch_loops`."""
    s = structure.s
    for nest in structure.nests:
        if not loops & nest.hot.loops or nest.is_scalar:
            continue
        chain = [iname for iname in nest.loops if iname in nest.hot.loops and _is_long(s, iname)]
        ties = {iname: structure.ties[iname] for iname in chain if iname not in nest.summed}
        loose = [i for i, tie in ties.items() if not tie.is_ordered and (i == chain[0] or not _has_totals(s, i, tie))]
        outer = next((iname for iname in loose if iname not in nest.computed), None)
        each = loose[-1] if loose else None
        last = chain[-1] if chain and chain[-1] != each else None
        is_totalled = last in nest.summed & nest.free or (last in ties and not ties[last].is_ordered)
        if each or is_totalled:
            scattered = tuple(sorted(ties[outer].updated)) if outer else ()
            yield Batch(nest, each, outer, scattered, each, _is_even(s, each), last if is_totalled else None)


def _has_totals(s: Schedule, iname: str, ties: Ties) -> bool:
    """Whether all the iterations of a loop update some element, and do not just scatter their updates."""
    updates = (i for i in s._flat.instructions if iname in i.within_inames and ties.updated & {*i.assignee_var_names()})
    return any(iname not in loops_moving(s, index_of(insn.assignee)) for insn in updates)


def _is_even(s: Schedule, iname: str | None) -> bool:
    try:
        return iname is not None and bound_statements(s._flat, iname) is not None
    except IllegalStep:
        return False
