"""The step that does away with a temporary."""

from __future__ import annotations

from typing import TYPE_CHECKING

import loopy as lp
import pymbolic.primitives as p

from loopwright.common.errors import IllegalStep, StepError, unknown
from loopwright.ir.linear import Expr, names_in, rewritten, substituted
from loopwright.ir.loops import is_fresh
from loopwright.ir.prepare import with_wide_indices
from loopwright.ir.statements import Instruction, subexpressions
from loopwright.ir.value_types import Types
from loopwright.ir.variables import dtype_of
from loopwright.transforms.fusion.recomputing import recomputed
from loopwright.transforms.moved_values import (
    anchored,
    converted,
    is_address,
    places,
    sealed,
    settled,
    with_accumulators_of,
)

if TYPE_CHECKING:
    from loopwright.transforms.schedule import Schedule


def inline(s: Schedule, name: str) -> lp.LoopKernel:
    """Write the value of a temporary wherever it is used. It still wraps and rounds as the temporary did.

        for k:                              for k:
            t = a[k] + b[k]         ->          y = y + (a[k] + b[k])*(a[k] + b[k])
            y = y + t*t

    One statement must set the temporary, from values that stay as they are until it is used. An array is computed
    anew at each read, from the loops that its subscript gives.
    """
    if any(key == name and temporary.shape for key, temporary in s._flat.temporary_variables.items()):
        return recomputed(s, name)
    s, types = settled(s)
    knl = s._flat
    definition = _definition(s, name)
    value = definition.expression
    users = [insn for insn in knl.instructions if insn is not definition and name in insn.dependency_names()]
    as_value = sealed(types, value)
    if types and not _is_harmless(types, definition, users):
        as_value = _as_stored(types, definition)
    is_index = names_in(value) <= knl.all_inames() | knl.all_params() and all(
        isinstance(part, int | p.Variable | p.Sum | p.Product | tuple) for part in subexpressions(value)
    )

    def change(expr: Expr) -> Expr | None:
        if isinstance(expr, p.Variable):
            return as_value if expr.name == name else None
        return plain if is_index and is_address(knl, plain := substituted(expr, {name: value})) else None

    def edited(insn: Instruction) -> Instruction:
        if insn in users:
            insn = insn.with_transformed_expressions(lambda expr: rewritten(expr, change))
        waits = insn.depends_on | definition.depends_on if definition.id in insn.depends_on else insn.depends_on
        exempt = frozenset(pair for pair in insn.no_sync_with if pair[0] != definition.id)
        return insn.copy(depends_on=waits - {definition.id}, no_sync_with=exempt)

    knl = knl.copy(
        instructions=[edited(insn) for insn in knl.instructions if insn is not definition],
        temporary_variables={key: each for key, each in knl.temporary_variables.items() if key != name},
    )
    return with_accumulators_of(types, knl) if types else knl


def _definition(s: Schedule, name: str) -> lp.Assignment:
    knl = s._flat
    scalars = [key for key, temporary in knl.temporary_variables.items() if temporary.shape == ()]
    if name not in scalars:
        raise StepError(unknown("scalar temporary", name, scalars))
    writers = [knl.id_to_insn[id_] for id_ in knl.writer_map().get(name, ())]
    is_plain = len(writers) == 1 and isinstance(writers[0], lp.Assignment) and writers[0].assignee == p.Variable(name)
    if not is_plain or writers[0].reduction_inames() or not is_fresh(knl, name):
        raise IllegalStep(f"{name} must be set by one plain statement, before its uses and in each of their iterations")
    (definition,) = writers
    if name in s._domains.parameters or any(name in getattr(i, "read_variables", ()) for i in knl.instructions):
        raise IllegalStep(f"{name} bounds a loop or is read by inline C, which needs the variable itself")
    earlier = knl.recursive_insn_dep_map()[definition.id]
    for source in sorted(names_in(definition.expression)):
        if later := sorted(set(knl.writer_map().get(source, ())) - earlier):
            raise IllegalStep(
                f"statement {later[0]} may change {source} between where {name} is set and where it is used"
            )
    return definition


def _is_harmless(types: Types, definition: lp.Assignment, users: list[Instruction]) -> bool:
    """Whether the value and every place that it goes to have the temporary's own type, so that it needs no cast."""
    dtype, variable = types(definition.assignee), definition.assignee
    found = {types(definition.expression)}
    for insn in users:
        for part, place in places(types, insn):
            found |= {place} if part == variable else set()
            if dtype.kind in "iu" and isinstance(part, p.Sum | p.Product) and variable in part.children:
                found.add(types(part))
    is_tested = any(definition.assignee_name in names_in(tuple(insn.predicates)) for insn in users)
    return (
        found == {dtype}
        and dtype.itemsize >= 4
        and not is_tested
        and isinstance(definition.expression, p.ExpressionNode)
    )


def _as_stored(types: Types, definition: lp.Assignment) -> Expr:
    dtype = dtype_of(with_wide_indices(types.knl).temporary_variables[definition.assignee_name])
    return converted(anchored(types, definition.expression, dtype), dtype)
