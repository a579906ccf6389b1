"""Finish reductions over a work-group with warp shuffles.

loopy halves the partial results in local memory, with a barrier after each stage. The stages that lie within one warp
become a single statement, in which each item reads its element as folded with those of the others.
"""

from collections.abc import Collection, Mapping
from dataclasses import replace

import loopy as lp
import pymbolic.primitives as p

from loopwright.ir.domains import Domains
from loopwright.ir.linear import Linear
from loopwright.ir.loops import Kind, axis_of, kind_of
from loopwright.ir.polyhedra import Region
from loopwright.ir.statements import Instruction, accumulation, array_name, index_of
from loopwright.ir.storage import WARP, Fold, Folded, Storage
from loopwright.ir.variables import dtype_of, known_shape


def with_shuffles(knl: lp.LoopKernel, accumulators: Collection[str]) -> tuple[lp.LoopKernel, dict[str, Fold]]:
    """The kernel, and the views that it now reads, by name."""
    domains, views = Domains(knl), {}
    on_x = {iname for iname in knl.all_inames() if kind_of(knl, iname) is Kind.ITEM and axis_of(knl, iname) == 0}
    lengths = [domains.length(iname) or 0 for iname in on_x]
    for name in sorted(accumulators):
        array = knl.temporary_variables[name]
        if array.address_space != lp.AddressSpace.LOCAL or dtype_of(array).itemsize < 4 or dtype_of(array).names:
            continue
        size = Linear.of((known_shape(array) or (1,))[-1]).constant
        items = min(size, WARP)
        # The items that fold together must lie in one warp, in every row of the group.
        if WARP % items or any(length % items for length in lengths if length >= size):
            continue
        stages = _stages(knl, name, on_x)
        first, operation = stages.get(items // 2, (None, ""))
        if first is None or (dtype_of(array).kind == "c" and operation != "sum"):
            continue
        new_name, (*row, old) = knl.get_var_name_generator(), index_of(first.assignee)
        view, iname = new_name(f"{name}_folded"), new_name(f"{name}_lane")
        views[view], index = Fold(name, operation, items), (*row, p.Variable(iname))
        changed: dict[str, Instruction] = {
            insn.id: lp.NoOpInstruction(id=insn.id, depends_on=insn.depends_on, within_inames=insn.within_inames - on_x)
            for distance, (insn, _) in stages.items()
            if distance < items
        }
        changed[first.id] = first.copy(
            assignee=p.Variable(name)[index],
            expression=p.Variable(view)[index],
            within_inames=first.within_inames - {str(old)} | {iname},
        )
        knl = knl.copy(
            domains=[*knl.domains, Region.box({iname: (0, items - 1)}).to_domain([iname])],
            instructions=[changed.get(insn.id, insn) for insn in knl.instructions],
        )
        knl = knl.copy(inames={**knl.inames, iname: knl.inames[iname].copy(tags=knl.inames[str(old)].tags)})
    return knl, views


def _stages(knl: lp.LoopKernel, name: str, on_x: Collection[str]) -> dict[int, tuple[lp.Assignment, str]]:
    """The statements ``a[x] = a[x] + a[x + distance]``, by distance, each with its operation."""
    found = {}
    for insn in knl.instructions:
        if isinstance(insn, lp.Assignment) and insn.assignee_name == name:
            last = index_of(insn.assignee)[-1]
            field = "parameters" if isinstance(insn.expression, p.Call) else "children"
            *_, other = parts = getattr(insn.expression, field, None) or [None]
            if isinstance(other, p.Subscript) and array_name(other) == name and str(last) in on_x:
                alone = replace(insn.expression, **{field: (parts[0], p.Variable("other"))})  # type: ignore[type-var]
                if update := accumulation(insn.copy(expression=alone)):
                    found[(Linear.of(other.index_tuple[-1]) - last).constant] = insn, update[0]
    return found


def with_views(variables: Mapping[str, Storage], views: Mapping[str, Fold]) -> dict[str, Storage]:
    used = {name: fold for name, fold in views.items() if fold.array in variables}
    return {**variables, **{name: Folded(**vars(variables[fold.array]), fold=fold) for name, fold in used.items()}}
