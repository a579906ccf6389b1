"""The step that hides the time that staged blocks take to load."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from loopwright.common.errors import IllegalStep, StepError
from loopwright.ir.copies import copies_in
from loopwright.ir.tags import Pipelined
from loopwright.transforms.kernel import loop_of

if TYPE_CHECKING:
    from loopwright.transforms.schedule import Schedule


def pipeline(s: Schedule, iname: str, buffers: int = 2) -> Any:
    """Load the next iteration's prefetched blocks into registers while this iteration computes.

        for k:                          next = x[0]
            block = x[k]                for k:
            barrier             ->          block[k % 2] = next
            f(block)                        next = x[k + 1]
            barrier                         barrier
                                            f(block[k % 2])

    Two `buffers` take twice the local memory, and save one of the two barriers. Apply it once the loops stand.
    """
    knl, iname = s._knl, loop_of(s._knl, iname)
    if isinstance(buffers, bool) or buffers not in (1, 2):
        raise StepError(f"buffers is 1 or 2, not {buffers!r}")
    if not copies_in(s._flat, s._domains, iname):
        raise IllegalStep(
            f"nothing can be loaded ahead in loop {iname}. It must be the innermost sequential loop around a "
            "prefetch into local memory, of an array that the kernel does not write."
        )
    loop = knl.inames[iname]
    tags = {tag for tag in loop.tags if not isinstance(tag, Pipelined)} | {Pipelined(int(buffers))}
    return knl.copy(inames={**knl.inames, iname: loop.copy(tags=frozenset(tags))})
