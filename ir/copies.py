"""The copies into local memory that a loop can make an iteration ahead."""

from collections.abc import Mapping
from dataclasses import dataclass

import loopy as lp

from loopwright.ir.domains import Domains
from loopwright.ir.linear import Interval, names_in
from loopwright.ir.loops import Kind, kind_of, loop_order
from loopwright.ir.statements import index_of, uses_of
from loopwright.ir.tags import Staged


@dataclass(frozen=True)
class Copy:
    insn: lp.Assignment
    outer: frozenset[str]
    """The loops that it shares with the uses of its block, less the pipelined one."""
    own: Mapping[str, Interval]
    """Its other loops, which walk the block."""


def copies_in(knl: lp.LoopKernel, domains: Domains, iname: str) -> list[Copy]:
    """The copies into local memory that each iteration of `iname` makes, and that can be loaded ahead."""
    written, order, found = knl.get_written_variables(), loop_order(knl), []
    for insn in knl.instructions:
        if not isinstance(insn, lp.Assignment) or iname not in insn.within_inames or insn.reduction_inames():
            continue
        block = knl.temporary_variables.get(insn.assignee_name)
        if block is None or block.address_space != lp.AddressSpace.LOCAL or Staged() not in block.tags:
            continue
        uses = [access for other, access in uses_of(knl, block.name) if other is not insn]
        shared = insn.within_inames.intersection(*(access.inames for access in uses))
        own = {loop: ends for loop in sorted(insn.within_inames - shared) if (ends := domains.interval(loop))}
        sequential = [loop for loop in order if loop in shared]
        bounds = [c for c in domains.region(shared).conditions() if iname in c.names]
        if (
            sequential[-1:] == [iname]
            and all(kind_of(knl, loop).is_ordered or kind_of(knl, loop) is Kind.GROUP for loop in shared)
            and all(bound.slack and bound.slack.is_affine for bound in bounds)
            and own.keys() == insn.within_inames - shared
            and not domains.coupled(own) - own.keys()
            and not insn.read_dependency_names() & written
            and not any(access.is_write for access in uses)
            and names_in(index_of(insn.assignee)) <= own.keys()
        ):
            found.append(Copy(insn, shared - {iname}, own))
    return found
