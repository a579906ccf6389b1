"""Work-item loops of no constant length, for which loopy sizes the work-group at each call."""

import loopy as lp
from loopy.kernel.data import GroupInameTag, LocalInameTag

from loopwright.ir.domains import Domains
from loopwright.ir.loops import Kind, axis_of, kind_of


def open_item_loops(knl: lp.LoopKernel) -> list[str]:
    items = sorted(name for name, iname in knl.inames.items() if iname.tags_of_type(LocalInameTag))
    return [iname for iname in items if Domains(knl).interval(iname) is None]


def with_groups_for_items(knl: lp.LoopKernel) -> lp.LoopKernel:
    """A Program's groups have a fixed size, so such a loop goes on an axis of groups, if its items share no memory.

    Where they may, or no axis is free, the kernel stays as it is, and the generator says why it cannot write it.
    """
    loops = open_item_loops(knl)
    inside = [insn for insn in knl.instructions if insn.within_inames.intersection(loops)]
    written = {name for insn in inside for name in insn.assignee_var_names()} & knl.temporary_variables.keys()
    for temporary in map(knl.temporary_variables.__getitem__, written):
        if temporary.address_space == lp.AddressSpace.LOCAL or (temporary.address_space is lp.auto and temporary.shape):
            return knl
    if any(
        isinstance(insn, lp.BarrierInstruction) and insn.synchronization_kind == "local" for insn in knl.instructions
    ):
        return knl
    taken = {axis_of(knl, iname) for iname in knl.inames if kind_of(knl, iname) is Kind.GROUP}
    moves = dict(zip(sorted({axis_of(knl, iname) for iname in loops}), sorted({0, 1, 2} - taken), strict=False))
    if any(
        axis_of(knl, i) not in moves or any(i in insn.reduction_inames() for insn in knl.instructions) for i in loops
    ):
        return knl
    moved = {
        name: knl.inames[name].without_tags(LocalInameTag(axis)).tagged(GroupInameTag(moves[axis]))
        for name, axis in ((name, axis_of(knl, name)) for name in loops)
    }
    return knl.copy(inames={**knl.inames, **moved})
