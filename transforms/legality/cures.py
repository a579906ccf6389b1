"""Changes that make a parallel loop legal: a barrier, or a temporary moved to where a work-group shares it."""

from __future__ import annotations

import loopy as lp

from loopwright.ir.statements import Instruction
from loopwright.transforms.kernel import barrier_after
from loopwright.transforms.legality.events import Event, Stage
from loopwright.transforms.legality.hazards import Hazard
from loopwright.transforms.legality.timeline import LOCAL, PRIVATE, Timeline


def cured(line: Timeline, hazard: Hazard) -> lp.LoopKernel | None:
    """The kernel with one hazard removed, which has to be checked again. None if there is no cure."""
    if hazard.gap is not None:
        return _with_barrier(line, hazard, *hazard.gap)
    temporary = line.knl.temporary_variables.get(hazard.name)
    if (
        hazard.cause == "copy"
        and temporary
        and temporary.address_space is lp.auto
        and line.space(hazard.name) == PRIVATE
    ):
        shared = temporary.copy(address_space=LOCAL)
        return line.knl.copy(temporary_variables={**line.knl.temporary_variables, hazard.name: shared})
    return None


def _with_barrier(line: Timeline, hazard: Hazard, first: Event, second: Event, stage: Stage) -> lp.LoopKernel | None:
    knl, is_global = line.knl, hazard.cause == "groups"
    path = line.common_path(first.touch, second.touch)
    while path and (path[-1] != stage.loop if stage.loop else not line.kinds[path[-1]].is_ordered):
        path.pop()
    if not all(line.kinds[iname].is_ordered for iname in path) or line.domains.region(path).names & line.written:
        return None

    ids, places, depth = list(line.places), list(line.places.values()), len(path)

    def inner_loop(at: int) -> str | None:
        return next((iname for iname in places[at].path[depth:] if line.kinds[iname].is_ordered), None)

    def keeps_temporaries(cut: int) -> bool:
        return not any(
            len({line.places[touch.insn.id].position < cut for touch in touches}) > 1
            for name, touches in line.touches.items()
            if line.owners(name)
        )

    if stage.loop:
        cut = 1 + max(place.position for place in places if stage.loop in place.path)
    else:
        between = range(first.place.position + 1, second.place.position + 1)
        cuts = [at for at in between if inner_loop(at) is None or inner_loop(at) != inner_loop(at - 1)]
        cut = next((at for at in cuts if not is_global or keeps_temporaries(at)), 0)
        if not cut:
            return None
    barrier = barrier_after(
        knl.get_instruction_id_generator()("barrier"), ids[:cut], path, "global" if is_global else "local"
    )
    # loopy asks for a global barrier between any items that share global memory, unless it is told that they wait.
    users = {touch.insn.id for touch in line.touches[hazard.name]} if not is_global else set()

    def waiting(insn: Instruction) -> Instruction:
        exempt = {(id_, "global") for id_ in users} if insn.id in users else set()
        insn = insn.copy(no_sync_with=insn.no_sync_with | exempt) if exempt else insn
        return insn.copy(depends_on=insn.depends_on | {barrier.id}) if insn.id in ids[cut:] else insn

    return knl.copy(instructions=[*map(waiting, knl.instructions), barrier])
