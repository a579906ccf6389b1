"""How many work-groups a kernel asks to have resident on one compute unit."""

from typing import Any

from pytools.tag import UniqueTag, tag_dataclass


@tag_dataclass
class Resident(UniqueTag):
    """A tag on a kernel. loopy itself ignores it."""

    groups: int


def resident_groups(knl: Any) -> int:
    """0 where the kernel leaves it to the compiler."""
    return max((tag.groups for tag in knl.tags_of_type(Resident)), default=0)
