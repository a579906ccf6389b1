"""Work out once, for all the lanes of a vector, the bounds of the inner loops that are the same in each lane.

for lane:                           stop = count[box]
    stop = count[box]       ->      for j in 0..stop-1:
    for j in 0..stop-1:                 for lane: f(lane, j)
        f(lane, j)
"""

from collections.abc import Iterable, Mapping

import loopy as lp
import pymbolic.primitives as p

from loopwright.common.errors import IllegalStep
from loopwright.ir.domains import Domains
from loopwright.ir.loops import bound_writers, is_fresh
from loopwright.ir.statements import Instruction
from loopwright.ir.tags import PerLane
from loopwright.transforms.kernel import retagged


def bound_statements(knl: lp.LoopKernel, iname: str) -> set[str]:
    """The ids of the statements in a loop that bounds come from. Raises `IllegalStep` unless its iterations agree."""
    bounds, writers = bound_writers(knl), knl.writer_map()
    found: set[str] = set()
    for other in sorted(bounds):
        pending = sorted(bounds[other])
        while pending:
            insn = knl.id_to_insn[pending.pop()]
            if iname not in insn.within_inames or insn.id in found:
                continue
            if not _is_steady(knl, insn, iname):
                raise IllegalStep(
                    f"the bounds of loop {other} are computed anew for each {iname}, so its lanes would differ"
                )
            found.add(insn.id)
            pending += [id_ for name in insn.read_dependency_names() for id_ in writers.get(name, ())]
    return found


def _is_steady(knl: lp.LoopKernel, insn: Instruction, iname: str) -> bool:
    """Whether it alone sets a scalar that only this loop uses, and does not look at the loop's counter."""
    if not isinstance(insn, lp.Assignment) or not isinstance(insn.assignee, p.Variable) or insn.reduction_inames():
        return False
    name = insn.assignee_name
    temporary = knl.temporary_variables.get(name)
    return (
        temporary is not None
        and temporary.address_space in (lp.auto, lp.AddressSpace.PRIVATE)
        and len(knl.writer_map()[name]) == 1
        and is_fresh(knl, name)
        and iname not in insn.read_dependency_names()
    )


def with_shared_bounds(knl: lp.LoopKernel, iname: str) -> lp.LoopKernel:
    """The statements get new ids, since each now stands for those of several iterations."""
    new_id = knl.get_instruction_id_generator()
    ids = {id_: new_id(f"{id_}_shared") for id_ in sorted(bound_statements(knl, iname))}
    domains = Domains(knl)
    for loops in (knl.id_to_insn[id_].within_inames for id_ in ids):
        if not domains.region(loops - {iname}) & domains.assumptions <= domains.region(loops).without([iname]):
            raise IllegalStep(f"loop {iname} may be empty, and bounds are computed in it. Split it first.")

    insns = (i.copy(within_inames=i.within_inames - {iname}) if i.id in ids else i for i in knl.instructions)
    return retagged(knl.copy(instructions=with_ids(insns, ids)), iname, PerLane())


def with_ids(insns: Iterable[Instruction], ids: Mapping[str, str]) -> list[Instruction]:
    """With other ids for some statements, also where others wait for them."""
    return [
        insn.copy(
            id=ids.get(insn.id, insn.id),
            depends_on=frozenset(ids.get(id_, id_) for id_ in insn.depends_on),
            no_sync_with=frozenset((ids.get(id_, id_), scope) for id_, scope in insn.no_sync_with),
        )
        for insn in insns
    ]
