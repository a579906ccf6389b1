"""Order the loops of a register tile so that its operands need the fewest registers."""

from __future__ import annotations

import math
from collections.abc import Sequence

import loopy as lp

from loopwright.ir.domains import Domains
from loopwright.ir.linear import names_in
from loopwright.ir.loops import Kind, kind_of, private_along
from loopwright.ir.nest import Loop, Node, instructions, walk
from loopwright.ir.statements import accesses


def with_thrifty_tiles(knl: lp.LoopKernel, domains: Domains, nodes: Sequence[Node]) -> list[Node]:
    """Put the loops of a tile's largest operand outermost, where no iteration can see another's work.

    In `acc[i,j] += a[i] * b[j]` the operand of the inner loop stays in registers, and the other passes through one.
    Compilers keep the order that they are given, and spill an accumulator if that needs a register too many.
    """

    def rearranged(node: Node) -> Node:
        if not isinstance(node, Loop):
            return node
        tile: list[str] = []
        body: list[Node] = [node]
        while len(body) == 1 and isinstance(loop := body[0], Loop) and kind_of(knl, loop.iname) is Kind.TILE:
            tile, body = [*tile, loop.iname], loop.body
        if len(tile) < 2 or not _is_independent(knl, tile, body):
            return Loop(node.iname, [rearranged(inner) for inner in node.body])
        operands = [names_in(use.index) & set(tile) for insn in instructions(body) for use in accesses(insn)]
        sizes = [(loops, math.prod(domains.length(iname) or 1 for iname in loops)) for loops in operands]
        tile.sort(key=lambda iname: -max((size for loops, size in sizes if iname in loops), default=0))
        for iname in reversed(tile):
            body = [Loop(iname, body)]
        return body[0]

    return [rearranged(node) for node in nodes]


def _is_independent(knl: lp.LoopKernel, tile: list[str], body: list[Node]) -> bool:
    """Whether `body` only writes private temporaries that have a copy for each iteration of `tile`."""
    if any(isinstance(part, Loop) and kind_of(knl, part.iname) is not Kind.LANES for part in walk(body)):
        return False
    insns, temporaries = instructions(body), knl.temporary_variables
    return all(isinstance(insn, lp.Assignment) for insn in insns) and all(
        name in temporaries
        and temporaries[name].address_space == lp.AddressSpace.PRIVATE
        and private_along(knl, name) >= set(tile)
        for insn in insns
        for name in insn.assignee_var_names()
    )
