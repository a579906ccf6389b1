"""Rework the short loops in the body of a batch, such as one over the quadrature points of a cell."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Collection

import pymbolic.primitives as p

from loopwright.common.errors import Error
from loopwright.ir.linear import Expr
from loopwright.ir.nest import instructions, nest
from loopwright.ir.statements import Instruction, all_loops, children, value_of
from loopwright.kernels.planning.derived.attempt import Attempt
from loopwright.kernels.planning.derived.work import elements_of
from loopwright.transforms.expressions.folding import contractions, expansion
from loopwright.transforms.kernel import summed_loops
from loopwright.transforms.schedule import Schedule

_TABLE_BYTES = {"cpu": 256 << 10, "gpu": 32 << 10}
"""What a core's second cache holds, and half of a GPU's constant memory."""

_FEWEST_BETWEEN = 4
_MOST_HELD = 1024
"""Values that pass between stages, for each lane."""


def folded(s: Schedule, loops: set[str]) -> Schedule:
    """Without each loop inside `loops` that takes more multiplications than it would with its tables folded."""
    attempt, knl = Attempt(s), s._flat
    tables = {name for name, temporary in knl.temporary_variables.items() if temporary.initializer is not None}
    readers = [insn for insn in knl.instructions if tables & insn.dependency_names() and loops & insn.within_inames]
    for iname in (iname for iname in s._order if iname in all_loops(*readers) - loops - summed_loops(knl)):
        with contextlib.suppress(Error):
            if _repays_folding(attempt.s, iname):
                attempt.tried("", Schedule.fold_tables, iname)
    return attempt.s


def _repays_folding(s: Schedule, iname: str) -> bool:
    found = expansion(s, iname)

    def count(loops: Collection[str]) -> int:
        return math.prod(s._domains.length(loop) or 1 for loop in found.inner.intersection(loops))

    before = sum(count(all_loops(insn)) * _multiplications(value_of(insn)) for insn in found.body)
    after = entries = 0
    for id_, each in contractions(s, found):
        times = count(s._flat.id_to_insn[id_].within_inames - {iname}) * each.entries // count(each.loops)
        after += times * max(len(each.moving), 1) + sum(len(product) for ps in each.weights.values() for product in ps)
        entries += each.entries
    return after < before and entries * found.dtype.itemsize <= _TABLE_BYTES.get(s.device.kind, 0)


def _multiplications(expr: Expr) -> int:
    own = len(expr.children) - 1 if isinstance(expr, p.Product) else 0
    return 0 if isinstance(expr, p.Subscript) else own + sum(map(_multiplications, children(expr)))


def has_stages(s: Schedule, iname: str) -> bool:
    """Whether a loop has a stretch of arithmetic between two inner loops, and few values pass from one to the next."""
    stages = _stages(s, iname)
    held = sum(elements_of(s, name) for name in _passed_on(stages)) * (s._domains.length(iname) or 0)
    return bool(stages) and 0 < held <= _MOST_HELD


def in_stages(s: Schedule, iname: str) -> Schedule:
    """A loop for each stage. In one loop a stage waits for the one before it, and apart their iterations overlap."""
    stages = _stages(s, iname)
    for name in _passed_on(stages):
        s = s.expand(name, iname)
    for stage in reversed(stages[1:]):
        s = s.fission(iname, [insn.id for insn in stage])
    return s


def _stages(s: Schedule, iname: str) -> list[list[Instruction]]:
    """The statements before the longest stretch that has no inner loop, in it, and after it."""
    body = [insn for insn in instructions(nest(s._flat)) if iname in insn.within_inames]
    around = frozenset.intersection(*(insn.within_inames for insn in body)) if body else frozenset()
    looped = [at for at, insn in enumerate(body) if all_loops(insn) != around]
    start, stop = max(itertools.pairwise(looped), key=lambda ends: ends[1] - ends[0], default=(0, 0))
    return [body[: start + 1], body[start + 1 : stop], body[stop:]] if stop - start > _FEWEST_BETWEEN else []


def _passed_on(stages: list[list[Instruction]]) -> list[str]:
    used = [frozenset().union(*(insn.dependency_names() for insn in stage)) for stage in stages]
    written = {name for stage in stages for insn in stage for name in insn.assignee_var_names()}
    return sorted(name for name in written if sum(name in each for each in used) > 1)
