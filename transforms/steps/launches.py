"""Steps that cut a kernel into launches, and say how those fill the device."""

from __future__ import annotations

from typing import TYPE_CHECKING

import loopy as lp

from loopwright.common.errors import IllegalStep, StepError
from loopwright.ir.loops import kind_of
from loopwright.ir.nest import Loop, nest, walk
from loopwright.ir.statements import Instruction, all_loops
from loopwright.ir.tags import Resident
from loopwright.transforms.fusion.selection import statements_named
from loopwright.transforms.kernel import barrier_after, count_of, names_of

if TYPE_CHECKING:
    from loopwright.transforms.schedule import Schedule


def new_launch(s: Schedule, statement: str) -> lp.LoopKernel:
    """Finish all earlier statements on the whole device before `statement` begins.

        for i: t[i] = f(i)              for i: t[i] = f(i)
        for j: y[j] = g(t, j)    ->     ... second launch ...
                                        for j: y[j] = g(t, j)

    It is named by its id, by the variable that it writes or by one of loopy's match expressions, and of several the
    first counts. Each launch has its own groups and items. Temporaries that both sides use move to global memory, and
    the sequential loops that both sides share run on the host.
    """
    knl = s._flat
    placed = [node.insn for node in walk(nest(knl, s._order)) if not isinstance(node, Loop) and node.insn]
    ids = [insn.id for insn in placed]
    if len(names_of(statement)) != 1:
        raise StepError(f"expected the name of one statement, not {statement!r}")
    at = ids.index(statement if statement in ids else statements_named(knl, statement, placed)[0].id)
    if not at:
        raise StepError(f"{statement} is the first statement, so no launch ends before it")

    def names(insns: list[Instruction]) -> frozenset[str]:
        return s._domains.region(all_loops(*insns)).names.union(*(insn.dependency_names() for insn in insns))

    shared = all_loops(*placed[:at]) & all_loops(*placed[at:])
    for iname in sorted(shared):
        is_around = iname in placed[at - 1].within_inames & placed[at].within_inames
        if not is_around or not kind_of(knl, iname).is_ordered:
            raise IllegalStep(f"both launches would use loop {iname}, which the host cannot run around them")
    if computed := sorted(s._domains.region(shared).names & knl.get_written_variables()):
        raise IllegalStep(f"the host cannot run a loop whose bounds the device computes ({computed[0]})")
    temporaries = dict(knl.temporary_variables)
    for name in names(placed[:at]) & names(placed[at:]) & knl.get_written_variables() & temporaries.keys():
        temporaries[name] = temporaries[name].copy(address_space=lp.AddressSpace.GLOBAL)
    barrier = barrier_after(knl.get_instruction_id_generator()("launch"), ids[:at], shared)
    later = [insn.copy(depends_on=insn.depends_on | {barrier.id}) for insn in placed[at:]]
    idle = [insn for insn in knl.instructions if insn.id not in ids]
    return knl.copy(instructions=[*placed[:at], barrier, *later, *idle], temporary_variables=temporaries)


def resident_groups(s: Schedule, count: int) -> lp.LoopKernel:
    """Have CUDA's compiler use few enough registers for `count` work-groups to share a multiprocessor.

    The loops stay as they are. With work-groups of 256 and a count of 2::

        __launch_bounds__(256)    ->    __launch_bounds__(256, 2)

    A count of 0 leaves the choice to the compiler. OpenCL has no such request, so its code does not change.
    """
    knl, groups = s._knl, count_of("the count of resident groups", count, least=0)
    others = frozenset(tag for tag in knl.tags if not isinstance(tag, Resident))
    return knl.copy(tags=others | {Resident(groups)} if groups else others)
