"""Rewrite an argument that has `sep` axes as its parts, which are arrays of their own."""

from collections.abc import Iterator
from functools import partial
from typing import TypeGuard

import loopy as lp
import pymbolic.primitives as p
from loopy.preprocess import make_arrays_for_sep_arrays

from loopwright.common.errors import BuildError
from loopwright.ir.linear import Expr, Linear, rewritten
from loopwright.ir.statements import Instruction, array_name


def separated(unit: lp.TranslationUnit) -> lp.TranslationUnit:
    """For a flat kernel. The whole stays among the arguments, to say which the parts are, and nothing uses it.

    An index along such an axis that is not constant becomes a choice, which unrolling its loop settles.
    """
    knl = make_arrays_for_sep_arrays(unit.default_entrypoint)
    wholes = {arg.name: info for arg in knl.args if (info := getattr(arg, "_separation_info", None))}
    if not wholes:
        return unit
    new_id = knl.get_instruction_id_generator()

    def choices(expr: p.Subscript) -> Iterator[tuple[tuple[Expr, ...], Expr]]:
        """The tests under which each part is meant, and its element."""
        info, index = wholes[array_name(expr)], [rewritten(part, read) for part in expr.index_tuple]
        picks = [index[axis] for axis in sorted(info.sep_axis_indices_set)]
        rest = tuple(part for axis, part in enumerate(index) if axis not in info.sep_axis_indices_set)
        for position, name in sorted(info.subarray_names.items()):
            gaps = [(pick, int(at), Linear.of(pick) - at) for pick, at in zip(picks, position, strict=True)]
            if all(gap.terms or not gap.constant for *_, gap in gaps):
                tests = tuple(p.Comparison(pick, "==", at) for pick, at, gap in gaps if gap.terms)
                yield tests, p.Subscript(p.Variable(name), rest) if rest else p.Variable(name)

    def is_whole(expr: Expr) -> TypeGuard[p.Subscript]:
        return isinstance(expr, p.Subscript) and array_name(expr) in wholes

    def read(expr: Expr) -> Expr | None:
        if not is_whole(expr):
            return None
        if not (found := list(choices(expr))):
            raise BuildError(f"{expr} lies outside the parts of {array_name(expr)}")
        value = found.pop()[1]
        for tests, element in reversed(found):
            value = p.If(tests[0] if len(tests) == 1 else p.LogicalAnd(tests), element, value)
        return value

    def edited(insn: Instruction) -> Iterator[Instruction]:
        """A statement for each part that it may write. The last has its id."""
        roots = (assignee.aggregate if isinstance(assignee, p.Lookup) else assignee for assignee in insn.assignees)
        target = next(filter(is_whole, roots), None)
        if target is None:
            yield insn.with_transformed_expressions(lambda expr: rewritten(expr, read))
            return
        found, waits = list(choices(target)), insn.depends_on
        for number, (tests, element) in enumerate(found, 1):
            id_ = insn.id if number == len(found) else new_id(insn.id)
            one = insn.with_transformed_expressions(partial(_replaced, target, element))
            one = one.copy(id=id_, predicates=one.predicates.union(tests), depends_on=waits, depends_on_is_final=True)
            yield from edited(one)
            waits = waits | {id_}

    return unit.with_kernel(knl.copy(instructions=[new for insn in knl.instructions for new in edited(insn)]))


def _replaced(old: Expr, new: Expr, within: Expr) -> Expr:
    return rewritten(within, lambda part: new if part == old else None)


def without_wholes(knl: lp.LoopKernel) -> lp.LoopKernel:
    """With only the arguments that the code takes."""
    parts = [arg for arg in knl.args if not getattr(arg, "_separation_info", None)]
    return knl if len(parts) == len(knl.args) else knl.copy(args=parts)
