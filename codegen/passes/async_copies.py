"""Fill the staged blocks of a pipelined loop several iterations ahead, by copies that pass through no register.

    for k:                          for k in the first buffers - 1:
        block = x[k]                    start(block[k % buffers] = x[k])
        barrier             ->      for k:
        f(block)                        wait for the oldest copies, barrier
        barrier                         start(block[(k - 1) % buffers] = x[k + buffers - 1])
                                        f(block[k % buffers])

The one barrier shows each item the others' copies, and tells it that all are done with the buffer that it fills next.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import loopy as lp

from loopwright.codegen.passes.pipelines import throughout
from loopwright.ir.copies import Copy, copies_in
from loopwright.ir.domains import Domains
from loopwright.ir.linear import names_in
from loopwright.ir.mma.products import tag_of
from loopwright.ir.nest import Barrier, Loop, Node, instructions, with_tiles
from loopwright.ir.polyhedra import Condition, Region
from loopwright.ir.tags import Alternating, Pipelined


def asynchronous_loops(knl: lp.LoopKernel) -> dict[str, int]:
    """The pipelined loops that have over two buffers, or two and a sum on tensor cores, each with its buffers."""
    loops = {
        iname: tag.buffers for iname in sorted(knl.all_inames()) for tag in knl.iname_tags_of_type(iname, Pipelined)
    }
    nests = (insn.within_inames for insn in knl.instructions if loops)
    around = frozenset().union(*(nest for nest in nests if any(tag_of(knl, iname) for iname in nest)))
    return {iname: buffers for iname, buffers in loops.items() if buffers > (1 if iname in around else 2)}


def with_ring_buffers(knl: lp.LoopKernel) -> lp.LoopKernel:
    temporaries = dict(knl.temporary_variables)
    for iname, buffers in asynchronous_loops(knl).items():
        for name in (copy.insn.assignee_name for copy in copies_in(knl, Domains(knl), iname)):
            temporaries[name] = temporaries[name].tagged(Alternating(iname, buffers))
    return knl if temporaries == knl.temporary_variables else knl.copy(temporary_variables=temporaries)


@dataclass(eq=False, kw_only=True)
class Refill(Barrier):
    """Stands first in a pipelined loop, and holds the copies that were taken out of it."""

    iname: str
    buffers: int
    copies: list[Node]
    whole: list[Condition]
    """Tests, which all items make alike, under which no block hangs over an edge."""


def _whole(copies: Sequence[Copy]) -> list[Condition]:
    tests = ((test, copy.own) for copy in copies for test in sorted(copy.insn.predicates, key=str))
    slacks = (throughout(test, own) for test, own in tests if not names_in(test) <= own.keys() and Region.where(test))
    return [Condition.at_least_zero(slack) for slack in slacks if slack]


def with_refills(knl: lp.LoopKernel, domains: Domains, nodes: Sequence[Node]) -> list[Node]:
    """For a tree that has no barriers yet. None will then be added for the sake of the copies."""
    loops = asynchronous_loops(knl)

    def arranged(body: Sequence[Node], repeats: bool) -> list[Node]:
        done: list[Node] = []
        for node in body:
            if isinstance(node, Loop):
                node = Loop(node.iname, arranged(node.body, True))
                found = copies_in(knl, domains, node.iname) if node.iname in loops else []
                ids = {copy.insn.id for copy in found}
                if copies := [inner for inner in node.body if any(insn.id in ids for insn in instructions([inner]))]:
                    refill = Refill(
                        iname=node.iname, buffers=loops[node.iname], copies=with_tiles(copies), whole=_whole(found)
                    )
                    node = Loop(node.iname, [refill, *(inner for inner in node.body if inner not in copies)])
                    done += [Barrier()] * repeats  # Others may still be reading the last round's blocks.
            done.append(node)
        return done

    return arranged(nodes, False) if loops else list(nodes)
