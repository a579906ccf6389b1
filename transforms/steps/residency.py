"""The step that trades registers for resident work-groups."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from loopwright.ir.tags import Resident
from loopwright.transforms.kernel import count_of

if TYPE_CHECKING:
    from loopwright.transforms.schedule import Schedule


def resident_groups(s: Schedule, count: int) -> Any:
    """Have CUDA's compiler use few enough registers for `count` work-groups to share a multiprocessor.

    The loops stay as they are. With work-groups of 256 and a count of 2::

        __launch_bounds__(256)    ->    __launch_bounds__(256, 2)

    A count of 0 leaves the choice to the compiler. OpenCL has no such request, so its code does not change.
    """
    knl, groups = s._knl, count_of("the count of resident groups", count, least=0)
    others = frozenset(tag for tag in knl.tags if not isinstance(tag, Resident))
    return knl.copy(tags=others | {Resident(groups)} if groups else others)
