"""Arrange a kernel's statements into a tree of loops."""

from __future__ import annotations

import heapq
import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import loopy as lp

from loopwright.common.errors import BuildError
from loopwright.ir.loops import Kind, bound_writers, in_order, kind_of, loop_order
from loopwright.ir.statements import Instruction, all_loops


@dataclass(eq=False)
class Statement:
    insn: Instruction
    innermost: tuple[str, ...] = ()
    """Its tile and lane loops, until `with_tiles` opens them."""


@dataclass(eq=False)
class Barrier:
    is_global: bool = False
    fences_global: bool = False
    insn: lp.BarrierInstruction | None = None
    """Set for those that the kernel itself asks for."""


@dataclass(eq=False)
class Loop:
    iname: str
    body: list[Node]


Node = Statement | Barrier | Loop


def walk(nodes: Sequence[Node]) -> Iterator[Node]:
    for node in nodes:
        yield node
        if isinstance(node, Loop):
            yield from walk(node.body)


def instructions(nodes: Sequence[Node]) -> list[Instruction]:
    return [node.insn for node in walk(nodes) if isinstance(node, Statement)]


def has_barrier(node: Node, *, only_global: bool = False) -> bool:
    return any(isinstance(part, Barrier) and (part.is_global or not only_global) for part in walk([node]))


def nest(knl: lp.LoopKernel, order: Sequence[str] | None = None) -> list[Node]:
    """The tree of a kernel without its tile and lane loops, which go in once the barriers stand."""
    order = loop_order(knl) if order is None else order
    kinds = {iname: kind_of(knl, iname) for iname in order}
    places = {iname: at for at, iname in enumerate(order)}
    writers = bound_writers(knl)
    needs = {}
    for insn in knl.instructions:
        bounds = frozenset().union(*(writers[iname] for iname in all_loops(insn)))
        needs[insn.id] = (insn.depends_on | bounds) - {insn.id}

    def arrange(group: list[tuple[Instruction, tuple[str, ...]]]) -> list[Node]:
        # A unit is what must stay together: one statement, or all that share an ordered loop.
        units: dict[str, list[tuple[Instruction, tuple[str, ...]]]] = {}
        paths: dict[str, tuple[str, ...]] = {}
        for insn, loops in group:
            first = next((at for at, iname in enumerate(loops) if kinds[iname].is_ordered), None)
            key = f"statement {insn.id}" if first is None else loops[first]
            paths[key] = loops if first is None else loops[: first + 1]
            units.setdefault(key, []).append((insn, loops[len(paths[key]) :]))
        owner = {insn.id: key for key, unit in units.items() for insn, _ in unit}
        waits = {
            key: {owner[id_] for insn, _ in unit for id_ in needs[insn.id] if id_ in owner} - {key}
            for key, unit in units.items()
        }
        jammed = {key: sum(kinds[iname].is_jammed for iname in path) for key, path in paths.items()}
        keys = _in_turn(waits, paths, jammed)
        return _opened([(paths[key], arrange(units[key]) if key in kinds else leaf(units[key][0][0])) for key in keys])

    def split_loops(insn: Instruction) -> tuple[tuple[str, ...], tuple[str, ...]]:
        loops = in_order(insn.within_inames, places)
        outer = tuple(itertools.dropwhile(lambda iname: kinds[iname] in (Kind.TILE, Kind.LANES), reversed(loops)))
        return loops[: len(outer)], loops[len(outer) :]

    def leaf(insn: Instruction) -> list[Node]:
        if isinstance(insn, lp.BarrierInstruction):
            return [Barrier(insn.synchronization_kind == "global", insn.mem_kind == "global", insn)]
        return [] if isinstance(insn, lp.NoOpInstruction) else [Statement(insn, split_loops(insn)[1])]

    return arrange([(insn, split_loops(insn)[0]) for insn in knl.instructions])


def _in_turn(
    waits: dict[str, set[str]], paths: Mapping[str, tuple[str, ...]], jammed: Mapping[str, int]
) -> Iterator[str]:
    """Each unit after those that it `waits` for, which are struck off on the way.

    Among the ready ones, the next shares the most loops with the last, then has the fewest `jammed`, then comes first.
    """
    ranks, followers = {key: (jammed[key], at, key) for at, key in enumerate(waits)}, defaultdict(list)
    for key, others in waits.items():
        for other in others:
            followers[other].append(key)
    ready: dict[tuple[str, ...], list[tuple[int, int, str]]] = defaultdict(list)
    freed, last = [key for key, others in waits.items() if not others], tuple[str, ...]()
    while waits:
        for key in freed:
            heapq.heappush(ready[paths[key]], ranks[key])
        if not ready:
            raise BuildError(f"these depend on each other in a cycle: {', '.join(sorted(waits))}")
        near = [(-_shared(path, last), heap[0]) for path, heap in ready.items() if path[:1] == last[:1] != ()]
        *_, key = min(near)[1] if near else min(ready.values())[0]
        heapq.heappop(ready[last := paths[key]])
        if not ready[last]:
            del ready[last]
        del waits[key]
        for follower in followers[key]:
            waits[follower].remove(key)
        freed = [follower for follower in followers[key] if not waits[follower]]
        yield key


def with_tiles(nodes: Sequence[Node]) -> list[Node]:
    """Open the innermost loops, once for each run of statements that share them."""
    placed: list[tuple[tuple[str, ...], list[Node]]] = []
    for node in nodes:
        if isinstance(node, Statement):
            placed.append((node.innermost, [Statement(node.insn)]))
        else:
            placed.append(((), [Loop(node.iname, with_tiles(node.body)) if isinstance(node, Loop) else node]))
    return _opened(placed)


def _opened(placed: list[tuple[tuple[str, ...], list[Node]]]) -> list[Node]:
    nodes: list[Node] = []
    for head, run in itertools.groupby(placed, key=lambda entry: entry[0][:1]):
        if not head:
            nodes += [node for _, body in run for node in body]
        elif body := _opened([(path[1:], body) for path, body in run]):
            nodes.append(Loop(head[0], body))
    return nodes


def _shared(one: tuple[str, ...], other: tuple[str, ...]) -> int:
    return sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False)))
