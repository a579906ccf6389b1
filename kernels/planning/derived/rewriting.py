"""Rewrite what a kernel's statements compute, so that it takes less work."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence

import loopy as lp
import pymbolic.primitives as p
from loopy.symbolic import Reduction

from loopwright.ir.linear import names_in
from loopwright.ir.statements import Instruction, accesses, all_loops, operands, subexpressions, value_of, waits_for
from loopwright.kernels.planning.blocks import near_bytes
from loopwright.kernels.planning.derived.attempt import Attempt
from loopwright.kernels.planning.derived.work import elements_of, itemsize_of, loops_moving
from loopwright.transforms.expressions.batching import loops_of_product
from loopwright.transforms.expressions.repeats import spelling
from loopwright.transforms.schedule import Schedule

_SHORT = 4
"""A tile of registers holds a loop of so many iterations whole, and so many products."""


def rewritten(s: Schedule) -> Schedule:
    """Only the steps that change something are kept, so a second call adds none."""
    attempt = Attempt(s._started())
    _if_changed(attempt, Schedule.simplify)
    s, insns = attempt.s, attempt.s._flat.instructions
    if inner := [iname for insn in insns for iname in (*_repeated_sums(s, insn), *_scaled_sums(s, insn))]:
        _if_changed(attempt, lambda s: s.hoist(list(dict.fromkeys(inner))))
    # Temporaries inside a loop that statements share would change how that loop can run.
    if alone := _in_loops_of_their_own(attempt.s):
        named = [[insn.id for insn in alone]] * (len(alone) < len(attempt.s._flat.instructions))
        loops = (iname for insn in alone if insn.reduction_inames() for iname in sorted(insn.within_inames))
        short = [iname for iname in loops if 1 < (attempt.s._domains.length(iname) or 0) <= _SHORT]
        _if_changed(attempt, lambda s: s.share(*named, tiled=short) if short else s.share(*named))
    for ids in list(_batches(attempt.s)):
        attempt.tried("", Schedule.batch, ids)
    return attempt.s


def _if_changed(attempt: Attempt, change: Callable[[Schedule], Schedule]) -> None:
    before = attempt.s
    if attempt.tried("", change) and attempt.s._flat.instructions == before._flat.instructions:
        attempt.s = before


def _in_loops_of_their_own(s: Schedule) -> list[Instruction]:
    users = Counter(iname for insn in s._flat.instructions for iname in all_loops(insn))
    insns = (insn for insn in s._flat.instructions if isinstance(insn, lp.Assignment))
    return [insn for insn in insns if {users[iname] for iname in all_loops(insn)} == {1}]


def _repeated_sums(s: Schedule, insn: Instruction) -> Iterator[str]:
    """Loops of sums over several, which would be the same for several results if they were summed first."""
    for part in subexpressions(value_of(insn)) if len(insn.reduction_inames()) > 1 else ():
        if isinstance(part, Reduction) and len(part.inames) > 1 and isinstance(part.expr, p.Product):
            moving = [loops_moving(s, factor) for factor in operands(part.expr, p.Product)]
            spans = {i: frozenset().union(*(loops for loops in moving if i in loops)) for i in part.inames}
            work = {i: math.prod(s._domains.length(j) or 1000 for j in span) for i, span in spans.items()}
            iname = min(work, key=work.__getitem__)
            if frozenset().union(*moving) - spans[iname] - set(part.inames):
                yield iname


def _scaled_sums(s: Schedule, insn: Instruction) -> Iterator[str]:
    """Loops of sums with a factor that differs for each result but not for each term, which no tile could share."""
    for part in subexpressions(value_of(insn)) if len(insn.within_inames) > 1 else ():
        if isinstance(part, Reduction) and len(part.inames) == 1 and isinstance(part.expr, p.Product):
            moving = (loops_moving(s, factor) for factor in operands(part.expr, p.Product))
            yield from part.inames if insn.within_inames in moving else ()


def _batches(s: Schedule) -> Iterator[Sequence[str]]:
    """Independent products that would each stream the same matrix from memory. In the cache, tiles share it anyway."""
    knl, alike = s._flat, defaultdict[Hashable, list[list[Instruction]]](list)
    for insn in _in_loops_of_their_own(s):
        own, summed = loops_of_product(insn)
        numbered = {iname: f"lw_{number}" for number, iname in enumerate((*own, *summed))}
        reads = (a for a in accesses(insn) if own and summed and names_in(a.index) >= numbered.keys())
        for read in (read for read in reads if not read.is_write):
            if elements_of(s, read.name) * itemsize_of(knl.get_var_descriptor(read.name)) > near_bytes(s.device):
                groups = alike[read.name, spelling(read.index, numbered)]
                free = (
                    g for g in groups if not any(waits_for(knl, a, b) for o in g for a, b in [(o, insn), (insn, o)])
                )
                if group := next((group for group in free if len(group) < _SHORT), None):
                    group.append(insn)
                else:
                    groups.append([insn])
                break
    return ([insn.id for insn in group] for groups in alike.values() for group in groups if len(group) > 1)
