"""The marks that steps leave on a kernel. loopy itself ignores them all."""

import loopy as lp
from pytools.tag import Tag, UniqueTag, tag_dataclass


@tag_dataclass
class Resident(UniqueTag):
    """On a kernel: how many of its work-groups should be resident on one compute unit."""

    groups: int


def resident_groups(knl: lp.LoopKernel) -> int:
    """0 where the kernel leaves it to the compiler."""
    return max((tag.groups for tag in knl.tags_of_type(Resident)), default=0)


@tag_dataclass
class Lanes(Tag):
    """Marks a loop whose iterations are the lanes of a vector."""


@tag_dataclass
class Partials(Tag):
    """Marks a loop of a reduction that keeps one partial result for each iteration, as a register tile does."""


@tag_dataclass
class Staged(Tag):
    """Marks a temporary that is filled anew in each iteration of the loops that hold all its uses."""


@tag_dataclass
class PerLane(Tag):
    """Marks a vector loop, and each temporary that starts afresh in its lanes, so that idle lanes may hold anything."""


@tag_dataclass
class Refilled(UniqueTag):
    """Marks a temporary that is filled anew in each iteration of `loops`, the outermost around it, as a ring is."""

    loops: tuple[str, ...]


@tag_dataclass
class Skipping(Tag):
    """On a kernel whose steps skip whole nests by conditions, so that their reductions need not start either."""


@tag_dataclass
class Independent(Tag):
    """On a kernel: the user's word that the iterations never depend on each other through the array `name`."""

    name: str


@tag_dataclass
class Settled(Tag):
    """On a kernel whose empty sums have been found. isl drops the bounds that tell them, so nobody may look again."""


@tag_dataclass
class Uncached(Tag):
    """Marks an array whose vectors are written straight to memory."""


@tag_dataclass
class Pipelined(UniqueTag):
    """Marks a loop whose staged blocks are loaded an iteration ahead."""

    buffers: int


@tag_dataclass
class Alternating(UniqueTag):
    """Marks a local temporary with several copies, which the iterations of a loop take in turn."""

    iname: str
    buffers: int = 2


@tag_dataclass
class LoadedAhead(Tag):
    """Marks an argument whose loads must stay where they are, well ahead of their use."""


def loaded_ahead(knl: lp.LoopKernel) -> frozenset[str]:
    return frozenset(arg.name for arg in knl.args if LoadedAhead() in arg.tags)


@tag_dataclass
class AllowsTf32(Tag):
    """On a kernel: the user's word that recipes may round the operands of its float32 products to TF32."""


def allows_tf32(knl: lp.LoopKernel) -> bool:
    return AllowsTf32() in knl.tags


@tag_dataclass
class TensorCores(UniqueTag):
    """Marks the loop of a sum of products that each warp hands to its tensor cores."""

    depth: int
    """The terms that one instruction takes, or 0 for the number that pads the loop least."""
    tf32: bool


@tag_dataclass
class Narrow(Tag):
    """Marks a local temporary of 16-bit floats that is stored as such, and not as float32."""
