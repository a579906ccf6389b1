"""Cut a program into regions, only where its nests could not be fused or a region would grow too long."""

import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence

import loopy as lp

from loopwright.ir.graph import reached
from loopwright.ir.linear import names_in
from loopwright.ir.parts.whole import Whole
from loopwright.ir.polyhedra import is_quasi_affine
from loopwright.ir.statements import Access, Instruction, accesses, subexpressions, value_of
from loopwright.ir.variables import shape_of
from loopwright.kernels.planning.derived.work import FAR, elements_of, value_at
from loopwright.transforms.schedule import Schedule

MOST_STATEMENTS = 32
"""In one region, unless a single nest has more."""


def regions_of(s: Schedule, whole: Whole) -> list[list[int]]:
    """The blocks of each region, in an order in which they can run.

    A block runs as late as it can, so that it lies beside its consumer. Those between the same two forced cuts form a
    region if they depend on each other.
    """
    blocks = [[whole.knl.id_to_insn[id_] for id_ in block.statements] for block in whole.blocks]
    cuts_after = [0] * len(blocks)
    for at in reversed(range(len(blocks))):
        for need in whole.blocks[at].needs:
            cuts_after[need] = max(cuts_after[need], cuts_after[at] + _must_wait(s, blocks[need], blocks[at]))
    neighbours = defaultdict[int, set[int]](set)
    for at, block in enumerate(whole.blocks):
        for need in (need for need in block.needs if cuts_after[need] == cuts_after[at]):
            neighbours[at].add(need)
            neighbours[need].add(at)
    regions, seen = list[list[int]](), set[int]()
    for at in sorted(range(len(blocks)), key=lambda at: -cuts_after[at]):
        if at not in seen:
            seen.update(group := sorted(reached(neighbours, [at])))
            regions += ([group[place] for place in run] for run in _runs(s, [blocks[member] for member in group]))
    return regions


def _must_wait(s: Schedule, earlier: Sequence[Instruction], later: Sequence[Instruction]) -> bool:
    """Whether `later` needs all of some result before it can begin."""
    if any(isinstance(block[0], lp.BarrierInstruction) and len(block) == 1 for block in (earlier, later)):
        return True
    written = {name for insn in earlier for name in insn.assignee_var_names()}
    return any(a.name in written and not _is_local(s, a) for insn in later for a in accesses(insn))


def _is_local(s: Schedule, access: Access) -> bool:
    """Whether the statement's own loops move it along the longest axis of its array: no gather, and no sum."""
    lengths = [value_at(s, length, FAR) for length in shape_of(s._flat, access.name) or ()]
    if not lengths or len(lengths) != len(access.index):
        return False
    index = access.index[lengths.index(max(lengths))]
    return is_quasi_affine(index) and not names_in(index).isdisjoint(access.inames.difference(access.summed))


def _runs(s: Schedule, blocks: Sequence[Sequence[Instruction]]) -> Iterator[range]:
    """Each ends where the fewest elements cross. Among equal places the next statement's form decides, so that a
    program that repeats itself is cut at the same places each time."""
    last = {name: at for at, block in enumerate(blocks) for insn in block for name in insn.dependency_names()}
    start = 0
    while start < len(blocks):
        stop, count, alive, ends = start, 0, set[str](), []
        while stop < len(blocks) and (stop == start or count + len(blocks[stop]) <= MOST_STATEMENTS):
            count += len(blocks[stop])
            alive.update(name for insn in blocks[stop] for name in insn.assignee_var_names())
            stop += 1
            alive = {name for name in alive if last[name] >= stop}
            if stop < len(blocks) and 2 * count > MOST_STATEMENTS:
                ends.append((sum(elements_of(s, name) for name in alive), _form(blocks[stop][0]), -stop))
        stop = -min(ends)[2] if ends and stop < len(blocks) else stop
        yield range(start, stop)
        start = stop


def _form(insn: Instruction) -> int:
    """A number that does not depend on names."""
    parts = list(subexpressions(value_of(insn)))
    numbers = [child for part in parts for child in getattr(part, "children", ()) if isinstance(child, int | float)]
    return zlib.crc32(repr(([type(part).__name__ for part in parts], numbers)).encode())
