"""The step that gives the iterations of some loops their own copies of a temporary."""

from __future__ import annotations

import itertools
import math
from typing import TYPE_CHECKING

import loopy as lp
import numpy as np
import pymbolic.primitives as p

from loopwright.common.dtypes import is_half
from loopwright.common.errors import IllegalStep, StepError, unknown
from loopwright.ir.domains import limit, sides
from loopwright.ir.linear import Expr, Linear, is_integer, rewritten
from loopwright.ir.prepare import with_wide_indices
from loopwright.ir.statements import index_of
from loopwright.ir.variables import declared_dtype
from loopwright.transforms.kernel import Names, loops_of, needed_shape, new_name, summed_loops
from loopwright.transforms.legality.lifetimes import is_filled_within
from loopwright.transforms.legality.timeline import GLOBAL, Timeline, Touch
from loopwright.transforms.moved_values import settled

if TYPE_CHECKING:
    from loopwright.transforms.schedule import Schedule

_MOST_PRIVATE = 4096
"""Elements."""


def expand(s: Schedule, variable: str, inames: Names, *, name: str | None = None) -> lp.LoopKernel:
    """Give each iteration of `inames` its own copy of a scratch scalar or array, so that it no longer ties them.

        for i:                          for i:
            t = f(i)            ->          t[i] = f(i)
            y[i] = g(t)                     y[i] = g(t[i])

    Every iteration must set what it reads. Where other loops use the temporary too, the copies are `NAME_copies`,
    unless `name` says otherwise. They lie in global memory, but for a few of constant number, which stay where it was.
    """
    s, types = settled(s)
    knl, loops = s._flat, loops_of(s._knl, inames)
    if not isinstance(variable, str) or variable not in knl.temporary_variables:
        raise StepError(unknown("temporary variable", variable, knl.temporary_variables))
    if not loops or summed_loops(knl).intersection(loops):
        raise StepError("name one or more loops around statements, and none of a reduction")
    line, old = Timeline(knl, s._domains, s._order), knl.temporary_variables[variable]
    touches = line.touches.get(variable, [])
    inside = [touch for touch in touches if touch.insn.within_inames.issuperset(loops)]
    if not inside:
        raise StepError(f"{variable} is not written inside all of the loops ({', '.join(loops)})")
    is_plain = all(touch.access.is_exact and isinstance(touch.insn, lp.MultiAssignmentBase) for touch in inside)
    if not is_plain or variable in s._domains.parameters or any(touch.is_atomic for touch in inside):
        raise IllegalStep(f"{variable} bounds a loop, or is used atomically, flatly or by inline C")
    _check_apart(line, variable, inside, loops)

    firsts, lengths = zip(*(_range(s, line, iname) for iname in loops), strict=True)
    is_alone = len(inside) == len(touches) and name is None
    new = variable if is_alone else new_name(knl, name, f"{variable}_copies")
    own = tuple((Linear.of(iname) - first).expr for iname, first in zip(loops, firsts, strict=True))

    def change(expr: Expr) -> Expr | None:
        if getattr(getattr(expr, "aggregate", expr), "name", None) != variable or isinstance(expr, p.Lookup):
            return None
        return p.Subscript(p.Variable(new), (*own, *(rewritten(index, change) for index in index_of(expr))))

    shape, ids = (*lengths, *needed_shape(old)), {touch.insn.id for touch in inside}
    is_small = all(map(is_integer, shape)) and math.prod(Linear.of(n).constant for n in shape) <= _MOST_PRIVATE
    space = line.space(variable) if is_small else GLOBAL
    dtype = declared_dtype(with_wide_indices(knl).temporary_variables[variable] if types else old)
    if is_half(dtype) and space != line.space(variable):  # Only in global memory is it rounded.
        dtype = np.dtype(np.float32)
    copies = lp.TemporaryVariable(new, old.dtype if dtype == declared_dtype(old) else dtype, shape, space)
    insns = [
        insn.with_transformed_expressions(lambda expr: rewritten(expr, change)) if insn.id in ids else insn
        for insn in knl.instructions
    ]
    kept = {key: each for key, each in knl.temporary_variables.items() if key != variable or len(inside) < len(touches)}
    return knl.copy(instructions=insns, temporary_variables={**kept, new: copies})


def _range(s: Schedule, line: Timeline, iname: str) -> tuple[Expr, Expr]:
    """A loop's first value and its length, or more, in terms of the sizes alone."""
    if ends := s._domains.interval(iname):
        return ends[0], max(ends[1] - ends[0] + 1, 1)
    region = (s._domains.region([iname]) & s._domains.assumptions).shadow({iname, *line.sizes})
    limits = [[Linear.of(limit([side], iname)) for side in each] for each in sides(region, iname)]
    if not all(limits):
        raise IllegalStep(f"the sizes do not bound loop {iname}")
    first, stop = (min(each, key=lambda form: (not form.is_affine, len(form.terms))) for each in limits)
    return first.expr, (stop - first).expr


def _check_apart(line: Timeline, name: str, inside: list[Touch], loops: tuple[str, ...]) -> None:
    """No value may pass between two iterations of `loops`, or between them and the statements outside."""

    def is_filled(touches: list[Touch], within: frozenset[str]) -> bool:
        return is_filled_within(line, name, within, touches)

    around = frozenset.intersection(*(touch.insn.within_inames for touch in inside))
    path = [iname for iname in line.places[inside[0].insn.id].path if iname in around]
    path = path[: max((at + 1 for at, iname in enumerate(path) if iname in loops), default=0)]
    if not is_filled(inside, frozenset((*path, *loops))):
        raise IllegalStep(f"an iteration of {', '.join(loops)} may read a value of {name} that it has not set")
    start = line.rank(inside[0])
    outside = [touch for touch in line.touches[name] if touch not in inside]
    for read in (touch for touch in outside if not touch.access.is_write):
        shared = frozenset(itertools.takewhile(read.insn.within_inames.__contains__, path))
        near = [t for t in outside if t.access.is_write and t.insn.within_inames >= shared]
        if not is_filled([read, *(t for t in near if (line.rank(t) < start) == (line.rank(read) < start))], shared):
            raise IllegalStep(f"statement {read.insn.id} may read a value of {name} from inside {', '.join(loops)}")
