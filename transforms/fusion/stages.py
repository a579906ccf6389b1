"""The nests that follow each other inside some loops, and the variables through which they meet."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import loopy as lp
import pymbolic.primitives as p
from pytools import memoize_method

from loopwright.common.dtypes import is_half
from loopwright.ir.linear import names_in
from loopwright.ir.statements import Access, Instruction, all_loops, subexpressions, value_of
from loopwright.ir.tags import Refilled, Staged
from loopwright.ir.variables import declared_dtype, known_shape
from loopwright.transforms.legality.lifetimes import lifetime
from loopwright.transforms.legality.timeline import Timeline


@dataclass(frozen=True, eq=False)
class Stage:
    """One nest."""

    insns: tuple[Instruction, ...]
    loops: tuple[str, ...]
    """Its own loops that hold all its statements, outermost first."""
    accesses: tuple[Access, ...]
    """To the variables that the kernel writes."""

    @cached_property
    def ids(self) -> frozenset[str]:
        return frozenset(insn.id for insn in self.insns)

    @cached_property
    def used(self) -> frozenset[str]:
        return frozenset(access.name for access in self.accesses)

    @cached_property
    def written(self) -> frozenset[str]:
        return frozenset(access.name for access in self.accesses if access.is_write)


def runs_of(insns: Sequence[Instruction], outer: Collection[str]) -> list[list[Instruction]]:
    """The shortest runs of statements that share no loop with other runs, but for the loops `outer`."""
    last = {iname: at for at, insn in enumerate(insns) for iname in all_loops(insn).difference(outer)}
    runs: list[list[Instruction]] = []
    end = -1
    for at, insn in enumerate(insns):
        if at > end:
            runs.append([])
        runs[-1].append(insn)
        end = max(at, end, *(last.get(iname, at) for iname in all_loops(insn)))
    return runs


class Level:
    """The stages inside the loops `outer`, in the order in which they run. Barriers between them belong to none."""

    def __init__(self, line: Timeline, outer: Sequence[str]) -> None:
        self.line, self.outer = line, tuple(outer)
        placed = (line.knl.id_to_insn[id_] for id_ in line.places)
        inside = [insn for insn in placed if insn.within_inames >= set(outer)]
        self._made: dict[str, list[Access]] = defaultdict(list)
        for touch in (touch for touches in line.touches.values() for touch in touches):
            self._made[touch.insn.id].append(touch.access)
        runs = runs_of([insn for insn in inside if not self._is_between(insn)], outer)
        self.stages = [self._stage(run) for run in runs]
        self._stage_of = {id_: stage for stage in self.stages for id_ in stage.ids}

    def _is_between(self, insn: Instruction) -> bool:
        return isinstance(insn, lp.BarrierInstruction) and insn.within_inames == set(self.outer)

    def _stage(self, insns: Sequence[Instruction]) -> Stage:
        common = frozenset.intersection(*(insn.within_inames for insn in insns)).difference(self.outer)
        made = tuple(access for insn in insns for access in self._made[insn.id])
        return Stage(tuple(insns), tuple(iname for iname in self.line.order if iname in common), made)

    def holding(self, ids: Iterable[str]) -> list[Stage]:
        found = {self._stage_of.get(id_) for id_ in ids}
        return [stage for stage in self.stages if stage in found]

    @memoize_method
    def users(self, name: str) -> tuple[Stage, ...]:
        """The stages that use a temporary, if nothing else does and no value in it outlives the outer loops."""
        ids = {touch.insn.id for touch in self.line.touches[name]}
        is_inside = is_replaceable(self.line, name) and ids <= self._stage_of.keys()
        stages = tuple(self.holding(ids)) if is_inside else ()
        is_kept = stages and self.outer and not self._are_apart(name, stages)
        return () if is_kept and not lifetime(self.line, name) >= set(self.outer) else stages

    @memoize_method
    def own(self, stage: Stage) -> dict[str, frozenset[str]]:
        """The temporaries that pass nothing in or out of a stage, with the loops in which each starts afresh."""
        found = {}
        for name in sorted(stage.written):
            if (users := self.users(name)) and self._are_apart(name, users):
                found[name] = frozenset.intersection(*(a.inames for a in stage.accesses if a.name == name))
            elif users == (stage,) and (fresh := lifetime(self.line, name)) >= {*stage.loops[:1]}:
                found[name] = fresh
        return found

    @memoize_method
    def _are_apart(self, name: str, stages: tuple[Stage, ...]) -> bool:
        """Whether it is a scalar that each stage plainly sets before it reads it."""
        for stage in stages:
            set_in: list[frozenset[str]] = []
            for access in (access for access in stage.accesses if access.name == name):
                if access.index or not (access.is_write or any(loops <= access.inames for loops in set_in)):
                    return False
                set_in += [access.inames] * (access.is_write and not access.guards)
        return True

    def meet(self, one: Stage, other: Stage) -> bool:
        """Whether their order matters."""
        shared = (one.written & other.used) | (other.written & one.used)
        return any(name not in self.own(one) for name in shared)

    def around(self, chain: Sequence[Stage]) -> tuple[list[Stage], list[Stage], list[Stage]]:
        """Of the other stages between those of a chain: which can go before it, which after, and which neither."""
        span = self.stages[self.stages.index(chain[0]) : self.stages.index(chain[-1]) + 1]

        def tied(stages: Sequence[Stage]) -> list[Stage]:
            reached: list[Stage] = []
            for stage in stages:
                reached += [stage] * (stage in chain or any(self.meet(other, stage) for other in reached))
            return reached

        others = [stage for stage in span if stage not in chain]
        later, earlier = (tied(span), tied(span[::-1])) if others else ([], [])
        after = [stage for stage in others if stage in later]
        return [s for s in others if s not in later], after, [stage for stage in after if stage in earlier]


def unstaged(knl: lp.LoopKernel, names: Iterable[str]) -> lp.LoopKernel:
    """For temporaries whose uses have come to share other iterations, in which they need not start afresh."""
    named = (each for name in names if (each := knl.temporary_variables.get(name)))
    plain = {t.name: t.without_tags(marks) for t in named if (marks := t.tags & {Staged()} | t.tags_of_type(Refilled))}
    return knl.copy(temporary_variables={**knl.temporary_variables, **plain}) if plain else knl


def is_replaceable(line: Timeline, name: str) -> bool:
    """Whether a variable is a temporary whose values alone matter, and not where or how they are stored."""
    temporary = line.knl.temporary_variables.get(name)
    if temporary is None or temporary.initializer is not None or temporary.base_storage:
        return False
    shape, touches = known_shape(temporary), line.touches.get(name, ())
    values = subexpressions(tuple(value_of(touch.insn) for touch in touches))
    calls = (part for part in values if isinstance(part, p.Call) and "indexof" in str(part.function))
    return (
        shape is not None
        and not getattr(declared_dtype(temporary), "names", None)  # A write may set only one member.
        and not is_half(declared_dtype(temporary))  # Only in global memory is it rounded.
        and name not in line.domains.parameters
        and all(t.access.is_exact and len(t.access.index) == len(shape) and not t.is_atomic for t in touches)
        and not any(name in names_in(call) for call in calls)
    )
