"""Turn all else that orders a kernel's statements into dependencies: groups, priorities, and a linearisation."""

import contextlib
import io
from collections import defaultdict
from collections.abc import Sequence

import loopy as lp
from constantdict import constantdict
from loopy.kernel import KernelState
from loopy.schedule import Barrier, EnterLoop, LeaveLoop, RunInstruction, ScheduleItem
from loopy.translation_unit import CallablesTable

from loopwright.common.errors import BuildError
from loopwright.ir.loops import bound_writers, kind_of, loop_order
from loopwright.ir.polyhedra import Region
from loopwright.ir.statements import Instruction, all_loops


def has_ranks(knl: lp.LoopKernel) -> bool:
    """Whether conflicts between groups or priorities have a say in the order."""
    return any(insn.conflicts_with_groups or insn.priority for insn in knl.instructions)


def has_loose_ends(knl: lp.LoopKernel) -> bool:
    """Whether the kernel excuses two statements from an order, though one writes a variable that the other uses."""
    if knl.options.enforce_variable_access_ordered is True and not any(i.no_sync_with for i in knl.instructions):
        return False
    needs, writers = knl.recursive_insn_dep_map(), knl.writer_map()
    return any(
        id_ != insn.id and id_ not in needs[insn.id] and insn.id not in needs[id_]
        for insn in knl.instructions
        for name in insn.dependency_names()
        for id_ in writers.get(name, ())
    )


def in_loopys_order(knl: lp.LoopKernel) -> lp.LoopKernel:
    """loopy's scheduler is shown the bare statements and their sequential loops, so it needs no types."""
    order, writers = [iname for iname in loop_order(knl) if kind_of(knl, iname).is_ordered], bound_writers(knl)
    bare = [
        lp.NoOpInstruction(
            id=insn.id,
            depends_on=insn.depends_on.union(*(writers[iname] for iname in all_loops(insn))) - {insn.id},
            within_inames=insn.within_inames.intersection(order),
            groups=insn.groups,
            conflicts_with_groups=insn.conflicts_with_groups,
            priority=insn.priority,
        )
        for insn in knl.instructions
    ]
    loops = [iname for iname in order if any(iname in insn.within_inames for insn in bare)]
    outline = knl.copy(
        domains=[Region.box({iname: (0, 1)}).to_domain([iname]) for iname in loops or ["idle"]],
        instructions=bare,
        args=[],
        temporary_variables={},
        loop_priority=frozenset(tuple(i for i in loops if i in insn.within_inames) for insn in bare) - {()},
        state=KernelState.PREPROCESSED,
    )
    return _in_order(knl, _linearised(outline, constantdict()))


def as_linearised(knl: lp.LoopKernel) -> lp.LoopKernel:
    """With the order, the nesting and the global barriers of its `linearization`, and without that."""
    return _in_order(knl, knl.linearization or ()).copy(linearization=None)


def with_loopys_barriers(unit: lp.TranslationUnit) -> lp.LoopKernel:
    """A preprocessed kernel with the global barriers that the option `insert_gbarriers` asks for."""
    return _in_order(unit.default_entrypoint, _linearised(unit.default_entrypoint, unit.callables_table))


def _linearised(knl: lp.LoopKernel, callables: CallablesTable) -> Sequence[ScheduleItem]:
    try:
        with contextlib.redirect_stdout(io.StringIO()):  # Left alone, it prints a dead end and waits for a key.
            return next(iter(lp.generate_loop_schedules(knl, callables, {"interactive": False}))).linearization or ()
    except RuntimeError as error:
        raise BuildError(
            f"no order of the statements of {knl.name} meets their dependencies, their loops and conflicts_with_groups"
        ) from error


def _in_order(knl: lp.LoopKernel, items: Sequence[ScheduleItem]) -> lp.LoopKernel:
    new_id, listed = knl.get_instruction_id_generator(), list[Instruction]()
    around, nests = list[str](), set[tuple[str, ...]]()
    for item in items:
        if isinstance(item, EnterLoop) and kind_of(knl, item.iname).is_ordered:
            around.append(item.iname)
            nests |= {tuple(around)} if len(around) > 1 else set()
        elif isinstance(item, LeaveLoop) and item.iname in around:
            around.remove(item.iname)
        elif isinstance(item, RunInstruction):
            listed.append(knl.id_to_insn[item.insn_id])
        elif isinstance(item, Barrier) and item.originating_insn_id:
            listed.append(knl.id_to_insn[item.originating_insn_id])
        elif isinstance(item, Barrier) and item.synchronization_kind == "global":
            listed.append(lp.BarrierInstruction(new_id("barrier"), within_inames=frozenset(around), mem_kind="global"))
    return knl.copy(instructions=_chained(knl, listed), loop_priority=knl.loop_priority | nests)


def _chained(knl: lp.LoopKernel, listed: Sequence[Instruction]) -> list[Instruction]:
    """Each statement waits for the last barrier, and for those before it with which it shares a written variable."""
    needs, done, since_barrier = knl.recursive_insn_dep_map(), list[Instruction](), set[str]()
    barrier, writer, readers = set[str](), defaultdict[str, set[str]](set), defaultdict[str, set[str]](set)
    waits: dict[str, set[str]] = {}
    for insn in listed:
        if isinstance(insn, lp.BarrierInstruction):
            earlier, barrier, since_barrier = since_barrier | barrier, {insn.id}, set()
        else:
            earlier = barrier.union(*(writer[name] for name in insn.dependency_names()))
            # Reductions that share a loop run through it together, so neither can wait for the other.
            alongside = {id_ for id_ in earlier - barrier if _share_a_sum(insn, knl.id_to_insn[id_])}
            earlier = (earlier - alongside).union(*(waits[id_] for id_ in alongside))
            for name in insn.read_dependency_names():
                readers[name].add(insn.id)
            for name in insn.assignee_var_names():
                earlier |= readers.pop(name, set()) - alongside - {insn.id}
                writer[name] = {insn.id} | writer[name] & alongside
            since_barrier.add(insn.id)
        waits[insn.id] = earlier
        added = earlier - needs.get(insn.id, set())
        # An order that nobody asked for is no reason for work-groups to wait for each other.
        excused = insn.no_sync_with | {(id_, "global") for id_ in added}
        ranks = {"groups": frozenset(), "conflicts_with_groups": frozenset(), "priority": 0}
        done.append(
            insn.copy(depends_on=insn.depends_on | added, depends_on_is_final=True, no_sync_with=excused, **ranks)
        )
    return done


def _share_a_sum(one: Instruction, other: Instruction) -> bool:
    return not one.reduction_inames().isdisjoint(other.reduction_inames())
