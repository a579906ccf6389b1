"""Bring a kernel, however it was written, to a form with more parallel loops."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import Any

import loopy as lp
import pymbolic.primitives as p
from loopy.symbolic import Reduction

from loopwright.ir.linear import Expr, names_in
from loopwright.ir.loops import Kind, bound_writers, kind_of
from loopwright.ir.statements import Instruction, accumulation, all_loops, index_of, operands, subexpressions, value_of
from loopwright.ir.variables import shape_of
from loopwright.kernels.planning.blocks import PAGE_BYTES, blocks_of
from loopwright.kernels.planning.derived.attempt import Attempt
from loopwright.kernels.planning.derived.rewriting import rewritten
from loopwright.kernels.planning.derived.structure import Nest, Structure
from loopwright.kernels.planning.derived.work import elements_of, itemsize_of, loops_moving, value_at
from loopwright.transforms.kernel import summed_loops
from loopwright.transforms.schedule import Schedule

_MOST_FISSIONS = 8
_MOST_NODES = 120

_TURN = 1 << 14
"""Adjacent iterations that go to one copy of an array."""


def untagged(s: Schedule) -> Schedule | None:
    """Without the tags that the kernel came with. None if it has none, or needs them."""
    tagged = sorted(iname for iname in s._knl.all_inames() if kind_of(s._knl, iname) is not Kind.PLAIN)
    attempt = Attempt(s)
    return attempt.s if tagged and attempt.tried("", lambda s: s.tag(**dict.fromkeys(tagged))) else None


def prepared(s: Schedule) -> tuple[Structure, list[str]]:
    """The structure of the best form, and the reasons for what could not be done."""
    attempt = Attempt(s._started())
    _inline_indices(attempt)
    _inline_terms(attempt)
    _reduce(attempt)
    attempt.s = rewritten(attempt.s)
    for iname in sorted(iname for iname, writers in bound_writers(attempt.s._flat).items() if writers):
        attempt.tried("", Schedule.from_zero, iname)
    structure = Structure(attempt.s)
    for _ in range(_MOST_FISSIONS):
        if (better := next(_fissions(structure), None)) is None:
            break
        structure = better
    attempt.s = before = structure.s
    for nest in structure.nests:
        _privatize(attempt, structure, nest)
    if any(_saves_work(attempt.s, insn) for insn in attempt.s._flat.instructions):
        attempt.tried("take factors out of the sums", lambda s: s.hoist())
    return structure if attempt.s is before else Structure(attempt.s), attempt.refusals


def _inline_indices(attempt: Attempt) -> None:
    """A scalar such as ``right = i + 1`` would hide that the accesses through it are adjacent."""
    knl = attempt.s._flat
    known = set(knl.all_inames() | attempt.s.sizes.keys())
    for insn in knl.instructions:
        if isinstance(insn, lp.Assignment) and insn.assignee_name in knl.temporary_variables:
            name, parts = insn.assignee_name, list(subexpressions((insn.assignee, insn.expression)))
            is_index = all(isinstance(part, int | tuple | p.Variable | p.Sum | p.Product) for part in parts)
            is_index &= names_in(insn.expression) <= known and len(knl.writer_map()[name]) == 1
            is_index &= knl.temporary_variables[name].dtype in (None, lp.auto, knl.index_dtype) and not insn.predicates
            if is_index and name not in attempt.s._domains.parameters:
                known |= {name} if attempt.tried("", Schedule.inline, name) else set()


def _totals(s: Schedule, iname: str) -> list[Instruction]:
    """The statements that update the same element in every iteration of a loop."""
    updates = (insn for insn in s._flat.instructions if iname in insn.within_inames and accumulation(insn))
    return [insn for insn in updates if iname not in loops_moving(s, index_of(insn.assignee))]


def _inline_terms(attempt: Attempt) -> None:
    """Write scalars out in the reductions that use them, so that those can be split and their operands staged."""
    s = attempt.s
    knl = s._flat
    for iname in s._order:
        users = _totals(s, iname) + [insn for insn in knl.instructions if iname in insn.reduction_inames()]
        sizes: dict[str, int] = {}
        for insn in knl.instructions if users else ():
            if isinstance(insn, lp.Assignment) and iname in insn.within_inames and not insn.reduction_inames():
                name, temporary = insn.assignee_name, knl.temporary_variables.get(insn.assignee_name)
                if temporary is None or temporary.shape != () or name in s._domains.parameters:
                    continue
                is_steady = names_in(insn.expression) & knl.get_written_variables() <= sizes.keys()
                if is_steady and len(knl.writer_map()[name]) == 1 and not insn.predicates:
                    sizes[name] = _size(insn.expression, sizes)
        must_split = s.device.kind != "cpu" or any(insn.within_inames <= {iname} for insn in users)
        if sum(_size(insn.expression, sizes) for insn in users) <= _MOST_NODES * (8 if must_split else 1):
            for name in [name for name in sizes if name in attempt.s._knl.temporary_variables]:
                attempt.tried("", Schedule.inline, name)


def _size(expr: Expr, sizes: dict[str, int]) -> int:
    return sum(sizes.get(part.name, 1) if isinstance(part, p.Variable) else 1 for part in subexpressions(expr))


def _reduce(attempt: Attempt) -> None:
    """Make a reduction of each loop that only updates totals, the innermost first."""
    for iname in reversed(attempt.s._order):
        if _totals(attempt.s, iname):
            attempt.tried("", Schedule.as_reduction, iname)


def _score(structure: Structure) -> float:
    """The work, with that of each nest less by a factor for each of the first two parallel loops around all of it."""

    def ways(nest: Nest) -> float:
        is_product = bool(nest.summed & nest.hot.loops)
        long = [iname for iname in nest.band if nest.extents[iname] >= 8]
        return 4 * (1 + (is_product and len(long) > 1)) if long else 3 if nest.free and not nest.host else 1

    return sum(n.work * math.prod(n.extents.get(i, 1) for i in n.host) / ways(n) for n in structure.nests)


def _fissions(structure: Structure) -> Iterator[Structure]:
    """Forms in which one loop is cut in two, and which are the better for it."""
    s, goal = structure.s, 0.8 * _score(structure)
    suspects = [nest.host[0] for nest in structure.nests if nest.host]
    for nest in structure.nests:
        is_imperfect = len(nest.hot.loops & nest.free - nest.summed) > 1 == len(nest.band) and nest.summed
        suspects += nest.common[:1] if is_imperfect or not nest.band else ()
    for iname in dict.fromkeys(suspects):
        body = [insn for insn in structure.placed if iname in insn.within_inames]
        cuts = [at for at in range(1, len(body)) if not _shares_scalars(s, body[:at], body[at:])]
        # One cut, or two that set a run of statements apart.
        for first, last in [*((at, 0) for at in cuts[:4]), *itertools.pairwise(cuts[:4])]:
            attempt = Attempt(s)
            for at in filter(None, (last, first)):
                later = ",".join(insn.id for insn in body[at : last if last > at else None])
                attempt.tried("", Schedule.fission, iname, later)
            if attempt.s is not s:
                _reduce(attempt)
                if _score(found := Structure(attempt.s)) < goal:
                    yield found


def _shares_scalars(s: Schedule, first: list[Instruction], second: list[Instruction]) -> bool:
    knl = s._flat
    scalars = {name for name, temporary in knl.temporary_variables.items() if temporary.shape == ()}
    written = scalars.intersection(name for insn in first for name in insn.assignee_var_names())
    ids, bounds = {insn.id for insn in first}, bound_writers(knl)
    loops = all_loops(*second)
    return any(written & insn.dependency_names() for insn in second) or any(ids & bounds[iname] for iname in loops)


def _privatize(attempt: Attempt, structure: Structure, nest: Nest) -> None:
    """Deal a loop that scatters updates out to copies of the arrays."""
    device = attempt.s.device
    ties = {iname: structure.ties[iname] for iname in nest.common}
    if not ties or any(tie.is_parallel and not tie.updated and nest.extents[i] >= 8 for i, tie in ties.items()):
        return
    iname = next((iname for iname, tie in ties.items() if tie.updated and not tie.is_ordered), None)
    if iname is None or nest.tagged or iname in nest.computed:
        return
    arrays, is_gpu = sorted(ties[iname].updated), device.kind != "cpu"
    inside = nest.count(nest.hot.loops - {iname})
    affordable = nest.count(nest.hot.loops) // (2 * sum(elements_of(attempt.s, array) for array in arrays) or 1)
    copies = min(device.compute_units * (1 if is_gpu else 4), affordable, nest.extents[iname])
    if copies < 2 and (ties[iname].is_parallel or not is_gpu):
        return
    turn = max(min(_TURN // inside, nest.extents[iname] // (max(copies, 1) * 4)), 1)
    turn = 1 << turn.bit_length() - 1
    turns, step, rounds, copy = (attempt.name(f"{iname}_{part}") for part in ("turns", "step", "round", "copy"))

    def change(s: Schedule) -> Schedule:
        s = s.split(iname, turn, names=f"{turns},{step}") if turn > 1 else s
        s = s.split(turns if turn > 1 else iname, max(copies, 1), names=f"{rounds},{copy}")
        for array in arrays:
            variable = s._flat.get_var_descriptor(array)
            row = itemsize_of(variable) * math.prod(
                value_at(s, length, 1) for length in (shape_of(s._flat, array) or ())[1:]
            )
            options: dict[str, Any] = {"atomic": True} if is_gpu else {"pad": blocks_of(PAGE_BYTES, max(row, 1))}
            s = s.private_copies(array, copy, **options)
        return s

    attempt.tried(f"give loop {iname} copies of {', '.join(arrays)}", change)


def _saves_work(s: Schedule, insn: Instruction) -> bool:
    """Whether a sum over several loops has three or more factors, some of which one of its loops does not move."""
    summed = summed_loops(s._flat)
    for part in subexpressions(value_of(insn)):
        if isinstance(part, Reduction) and len(part.inames) > 1 and isinstance(part.expr, p.Product):
            moving = [loops & summed for factor in operands(part.expr, p.Product) if (loops := loops_moving(s, factor))]
            if len(moving) > 2 and any(not loops >= set(part.inames) for loops in moving):
                return True
    return False
