"""The step that lets temporaries which are never needed at once share their memory."""

from __future__ import annotations

import math
from collections.abc import Sequence, Set
from dataclasses import dataclass
from typing import TYPE_CHECKING

import loopy as lp

from loopwright.common.errors import IllegalStep
from loopwright.ir.linear import Arithmetic, Linear
from loopwright.ir.statements import Instruction, all_loops
from loopwright.ir.tags import Independent, Staged
from loopwright.ir.variables import declared_dtype, known_shape
from loopwright.transforms.fusion.stages import is_replaceable
from loopwright.transforms.kernel import Names, array_of, names_of
from loopwright.transforms.legality.lifetimes import lifetime
from loopwright.transforms.legality.timeline import Timeline
from loopwright.transforms.moved_values import settled
from loopwright.transforms.twins import in_loops

if TYPE_CHECKING:
    from loopwright.transforms.schedule import Schedule


@dataclass
class _Memory:
    names: list[str]
    kind: tuple[object, ...]
    """What must be the same for all that share it."""
    shape: tuple[Arithmetic, ...]
    first: int
    last: int
    """The positions of the statements between which its values are needed."""


def reuse_storage(s: Schedule, arrays: Names | None = None) -> lp.LoopKernel:
    """Let temporary arrays take over the memory of earlier ones, whose values are no longer needed.

        a[:] = f(x); b[:] = g(a); c[:] = h(b)    ->    a[:] = f(x); b[:] = g(a); a[:] = h(b)

    `arrays` are those that may share, by default all. They need the same type, rank and enclosing loops.
    """
    s, _ = settled(s)
    knl, line = s._flat, Timeline(s._flat, s._domains, s._order)
    names = [name for name in line.touches if can_share(line, name)]
    for name in names_of(arrays):
        if Independent(name) in knl.tags:
            raise IllegalStep(f"{name} is assumed to be independent, which it would not be if it shared its memory")
        if array_of(knl, name).name not in names:
            raise IllegalStep(
                f"{name} must be a temporary that is used by its elements, in loops that have no tags yet"
            )
    shared = [memory for memory in memories(line, names if arrays is None else names_of(arrays)) if memory.names[1:]]
    temporaries, homes = dict(knl.temporary_variables), {}
    waits: dict[str, set[str]] = {}
    for memory in shared:
        home, *others = memory.names
        old, tags = temporaries[home], frozenset.intersection(*(temporaries[name].tags for name in memory.names))
        temporaries[home] = lp.TemporaryVariable(
            home, old.dtype, memory.shape, old.address_space, tags=tags & {Staged()}
        )
        for earlier, name in zip(memory.names, others, strict=False):
            homes[name] = home
            del temporaries[name]
            for touch in line.touches[name]:
                waits.setdefault(touch.insn.id, set()).update(each.insn.id for each in line.touches[earlier])

    def edited(insn: Instruction) -> Instruction:
        return in_loops(insn, homes).copy(depends_on=insn.depends_on | waits[insn.id]) if insn.id in waits else insn

    return knl.copy(instructions=list(map(edited, knl.instructions)), temporary_variables=temporaries)


def can_share(line: Timeline, name: str) -> bool:
    """Only where the statements run one after the other do their positions tell when a value is needed."""
    touches = line.touches[name]
    loops = all_loops(*(touch.insn for touch in touches))
    is_in_turn = all(line.kinds[iname].is_ordered for iname in loops) and not any(map(line.axes, touches))
    is_checked = Independent(name) not in line.knl.tags
    return is_in_turn and is_checked and is_replaceable(line, name) and bool(line.knl.temporary_variables[name].shape)


def memories(line: Timeline, names: Sequence[str], units: Sequence[Set[str]] = ()) -> list[_Memory]:
    """Each array goes to the first memory that is free by then. The statements of each of `units` run at once."""
    found: list[_Memory] = []
    for own in sorted((_memory_of(line, name, units) for name in dict.fromkeys(names)), key=lambda each: each.first):
        for memory in found:
            if memory.kind == own.kind and memory.last < own.first and (shape := _larger(memory.shape, own.shape)):
                memory.names, memory.shape, memory.last = memory.names + own.names, shape, own.last
                break
        else:
            found.append(own)
    return found


def _memory_of(line: Timeline, name: str, units: Sequence[Set[str]]) -> _Memory:
    """Its values are needed throughout every loop that does not fill it anew in each iteration."""
    temporary, insns = line.knl.temporary_variables[name], [touch.insn for touch in line.touches[name]]
    loops = frozenset().union(*(insn.within_inames for insn in insns)) - lifetime(line, name)
    during = [place.position for place in line.places.values() if loops.intersection(place.path)]
    ids = {insn.id for insn in insns}
    during += [line.places[id_].position for id_ in ids.union(*(unit for unit in units if unit & ids))]
    shape = known_shape(temporary) or ()
    kind = declared_dtype(temporary) or name, temporary.address_space, line.around(name), len(shape)
    return _Memory([name], kind, shape, min(during), max(during))


def _larger(one: Sequence[Arithmetic], other: Sequence[Arithmetic]) -> tuple[Arithmetic, ...] | None:
    """A shape that holds both, if their lengths differ by constants and it is smaller than the two together."""
    excess = [Linear.of(a) - b for a, b in zip(one, other, strict=True)]
    if any(each.terms for each in excess):
        return None
    shape = tuple(a if each.constant >= 0 else b for a, b, each in zip(one, other, excess, strict=True))
    sizes = [math.prod(Linear.of(n).constant for n in each if not Linear.of(n).terms) for each in (shape, one, other)]
    return shape if sizes[0] < sizes[1] + sizes[2] else None
