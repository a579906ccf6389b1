"""Depthwise convolution on tensor cores: each row of the filter is a banded matrix that multiplies the images."""

from __future__ import annotations

from loopwright.ir.mma.fragments import QUADS
from loopwright.kernels.builtin.depthwise_recipes import halo_bytes, phases_of, source_of
from loopwright.kernels.common import up_to
from loopwright.kernels.planning.blocks import Knobs, tunable
from loopwright.kernels.planning.tensor_cores import rounds_to_tf32
from loopwright.transforms.schedule import Schedule
from loopwright.transforms.space import Space

_MOST_RESULTS = 1024
"""Of one warp. Each takes up to three registers: its total, and those for the two halves of a weight."""


def _knobs(s: Schedule) -> Knobs:
    halo, tf32 = halo_bytes(s), rounds_to_tf32(s, source_of(s))
    space = Space(
        images=up_to([16, 32], s.extent("n")),
        columns=up_to([8, 16, 32], s.extent("q")),
        rows=up_to([1, 2, 4], s.extent("p")),
        warps=up_to([1, 2, 4, 8], s.extent("p")),
        tf32=[tf32],
    )
    space = space.where(lambda images, columns, rows: images * columns * rows <= _MOST_RESULTS)
    space = space.where(
        lambda images, columns, rows, warps: (
            halo(rows * warps, columns, images + QUADS) <= s.device.local_bytes // 3
            or (images, columns, rows, warps) == (16, 8, 1, 1)
        )
    )
    usual = {"images": 16, "columns": 16, "rows": 4, "warps": 4, "tf32": tf32}
    return space, [usual, {"columns": 32, "rows": 2, "warps": 8}, {"rows": 2, "warps": 8}]


@tunable(_knobs)
def banded(s: Schedule, *, images: int, columns: int, rows: int, warps: int, tf32: bool) -> Schedule:
    """Each of `warps` warps takes `rows` by `columns` outputs of `images` images, from a halo in local memory."""
    s = s.split("n", images, names="n_block,image_in").split("q", columns, outer="g.0")
    s = s.split("p", rows, names="p_tiles,p_tile", inner="ilp")
    s = s.split("p_tiles", warps, names="p_block,p_warp", outer="g.1", inner="l.2").tag(c="g.2")
    s = s.mma("image_in", "q_inner", "s", tf32=tf32).reorder("n_block", *phases_of(s), "r", "s")
    return s.prefetch_halo(source_of(s), "r,s")
