"""Whether a launch's own arithmetic can outgrow 32 bits, even though every size and array fits."""

from collections.abc import Iterator, Sequence

import pymbolic.primitives as p

from loopwright.backends.program import NARROW_LIMIT
from loopwright.ir.domains import Domains
from loopwright.ir.grid import Grid
from loopwright.ir.linear import Linear
from loopwright.ir.loops import Kind
from loopwright.ir.statements import Instruction, subexpressions


def reaches_far(domains: Domains, grid: Grid, insns: Sequence[Instruction]) -> bool:
    """Whether some test is made for positions that lie `NARROW_LIMIT` or more past the end of their loop.

    Every item of the last group makes the tests of a whole tile, and a loop that shares its axis with a longer one
    makes them for all the groups of that.
    """
    steps = dict.fromkeys(domains.inames, 1)
    steps |= {iname: max(map(abs, ends)) for iname in domains.inames if (ends := domains.interval(iname))}
    steps |= {i: max(steps[i], grid.items[number]) for i, (kind, number) in grid.axes.items() if kind is Kind.ITEM}
    on_groups = {iname for iname, (kind, number) in grid.axes.items() if kind is Kind.GROUP and number in grid.uneven}
    for form in _tested(domains, insns):
        reach = abs(form.constant) + sum(abs(form.weight(name)) * steps[name] for name in form.names & steps.keys())
        if reach >= NARROW_LIMIT or any(abs(form.weight(iname)) > 1 for iname in on_groups):
            return True
    return False


def _tested(domains: Domains, insns: Sequence[Instruction]) -> Iterator[Linear]:
    for loops in {insn.within_inames for insn in insns}:
        yield from (test.slack for test in domains.region(loops).conditions() if test.slack)
    for insn in insns:
        for part in subexpressions(tuple(insn.predicates)):
            if isinstance(part, p.Comparison):
                yield Linear.of(part.left) - Linear.of(part.right)
