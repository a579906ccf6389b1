"""Find the sums that run on tensor cores, and keep the lanes of each warp together on the way to them.

Every lane has to reach an `mma.sync`, just as every item has to reach a barrier. So the loop of such a sum gets a
`Meeting`, which lowering treats as a barrier that prints nothing: no test then encloses the loop.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import loopy as lp

from loopwright.common.dtypes import is_half
from loopwright.common.errors import BuildError
from loopwright.ir.domains import Domains
from loopwright.ir.grid import Grid
from loopwright.ir.linear import Interval
from loopwright.ir.loops import Kind, kind_of
from loopwright.ir.mma.fragments import QUAD, QUADS
from loopwright.ir.mma.products import MatrixSum, tag_of
from loopwright.ir.nest import Barrier, Loop, Node, has_barrier, instructions, walk
from loopwright.ir.statements import Instruction, accumulation
from loopwright.ir.tags import Narrow, Staged
from loopwright.ir.value_types import Types
from loopwright.ir.variables import dtype_of


def is_on_tensor_cores(knl: lp.LoopKernel, insn: Instruction) -> bool:
    return any(tag_of(knl, iname) for iname in insn.within_inames)


def with_narrow_blocks(knl: lp.LoopKernel) -> lp.LoopKernel:
    """Staged halves stay halves where tensor cores read them."""
    read = {name for insn in knl.instructions if is_on_tensor_cores(knl, insn) for name in insn.read_dependency_names()}
    blocks = (block for name, block in knl.temporary_variables.items() if name in read and Staged() in block.tags)
    narrow = {
        b.name: b.tagged(Narrow()) for b in blocks if b.address_space == lp.AddressSpace.LOCAL and is_half(dtype_of(b))
    }
    return knl.copy(temporary_variables={**knl.temporary_variables, **narrow}) if narrow else knl


def matrix_sums(types: Types, domains: Domains, nodes: Sequence[Node]) -> dict[str, MatrixSum]:
    """Those of one launch, by their loops."""
    knl, found = types.knl, {}
    for loop in (node for node in walk(nodes) if isinstance(node, Loop) and tag_of(knl, node.iname)):
        insn, *others = instructions(loop.body)
        inner = (kind_of(knl, node.iname) for node in walk(loop.body) if isinstance(node, Loop))
        update = accumulation(insn)
        total = update and knl.temporary_variables.get(insn.assignee_name)
        is_alone = not others and all(kind in (Kind.TILE, Kind.LANES) for kind in inner)
        if not (is_alone and update and total):
            raise BuildError(f"loop {loop.iname} is on tensor cores, so it can hold only its sum and register tiles")
        uses = (other.within_inames for other in knl.instructions if total.name in other.dependency_names())
        loops, summed = insn.within_inames, insn.within_inames - frozenset.intersection(*uses)
        found[loop.iname] = MatrixSum(
            types, domains, loop.iname, update[1], dtype_of(total), loops, summed, insn.predicates
        )
    return found


class _WholeWarps(Domains):
    def __init__(self, knl: lp.LoopKernel, lanes: Mapping[str, Interval]) -> None:
        super().__init__(knl)
        self._lanes = lanes

    def interval(self, name: str) -> Interval | None:
        return self._lanes.get(name) or super().interval(name)


def grid_of_warps(knl: lp.LoopKernel, insns: Sequence[Instruction], sums: Mapping[str, MatrixSum]) -> Grid:
    """A grid with whole warps, even where the rows or the columns of a product are too few to fill them."""
    grid = Grid(knl, _WholeWarps(knl, {k: v for each in sums.values() for k, v in each.lanes().items()}), insns)
    if grid.items[0] != QUAD or grid.items[1] % QUADS:
        raise BuildError(
            f"tensor cores need {QUAD} items on l.0 and a multiple of {QUADS} on l.1, and other loops of this launch "
            f"make that {grid.items[0]} and {grid.items[1]}"
        )
    return grid


@dataclass(eq=False)
class Meeting(Barrier):
    """Stands first in the loop of a sum on tensor cores."""


@dataclass(eq=False)
class Checked(Loop):
    """Holds a product that is not exact. If its totals come out finite they are right, and else `plain` runs."""

    plain: Loop
    sum: MatrixSum


def with_meetings(knl: lp.LoopKernel, nodes: Sequence[Node], sums: Mapping[str, MatrixSum]) -> list[Node]:
    def marked(node: Node, is_checked: bool) -> Node:
        if not isinstance(node, Loop):
            return node
        inside = [part.iname for part in walk([node]) if isinstance(part, Loop)]
        inexact = next((sums[iname] for iname in inside if iname in sums and not sums[iname].is_exact), None)
        # The further out the check is, the more products share it.
        can_repeat = len(instructions([node])) == 1 and not has_barrier(node)
        can_repeat &= not any(kind_of(knl, iname) is Kind.JAMMED for iname in inside)
        checks = None if is_checked or not can_repeat else inexact
        if node.iname in sums:
            body = [Meeting(), *node.body]
        else:
            body = [marked(inner, is_checked or checks is not None) for inner in node.body]
        return Checked(node.iname, body, node, checks) if checks else Loop(node.iname, body)

    return [marked(node, False) for node in nodes]
