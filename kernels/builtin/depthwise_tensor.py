"""Depthwise convolution and its gradients on tensor cores."""

from __future__ import annotations

from loopwright.ir.mma.fragments import QUADS
from loopwright.kernels.builtin.depthwise_recipes import halo_bytes, phases_of, source_of
from loopwright.kernels.common import up_to
from loopwright.kernels.planning.blocks import Knobs, blocks_of, on_groups, tunable
from loopwright.kernels.planning.tensor_cores import rounds_to_tf32
from loopwright.transforms.schedule import Schedule
from loopwright.transforms.space import Space

_IMAGES = 16

_MOST_RESULTS = 1024
"""Of one warp. Each takes up to three registers: its total, and those for the two halves of a weight."""


def _knobs(s: Schedule) -> Knobs:
    halo, tf32 = halo_bytes(s), rounds_to_tf32(s, source_of(s))
    room = 2 * s.device.local_bytes // s.dtype(source_of(s)).itemsize  # `halo` counts a half as 4 bytes.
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
            halo(rows * warps, columns, images + QUADS) <= room or (images, columns, rows, warps) == (16, 8, 1, 1)
        )
    )
    usual = {"images": 16, "columns": 16, "rows": 4, "warps": 4, "tf32": tf32}
    return space, [usual, {"columns": 32, "rows": 2, "warps": 8}, {"rows": 2, "warps": 8}]


@tunable(_knobs)
def banded(s: Schedule, *, images: int, columns: int, rows: int, warps: int, tf32: bool) -> Schedule:
    """Each of `warps` warps takes `rows` by `columns` outputs of `images` images, from a halo in local memory.

    Each row of the filter is a banded matrix, which multiplies a row of the images.
    """
    s = s.split("n", images, names="n_block,image_in").split("q", columns, outer="g.0")
    s = s.split("p", rows, names="p_tiles,p_tile", inner="ilp")
    s = s.split("p_tiles", warps, names="p_block,p_warp", outer="g.1", inner="l.2").tag(c="g.2")
    s = s.mma("image_in", "q_inner", "s", tf32=tf32).reorder("n_block", *phases_of(s), "r", "s")
    return s.prefetch_halo(source_of(s), "r,s")


def _taps_knobs(s: Schedule) -> Knobs:
    halo, tf32 = halo_bytes(s), rounds_to_tf32(s, "image")
    space = Space(
        rows=up_to([4, 8, 16], s.extent("p")),
        columns=up_to([4, 8, 16], s.extent("q")),
        warps=[1, 2, 4, 8],
        parts=up_to([1, 2, 4, 8], blocks_of(s.extent("p"), 8)),
        tf32=[tf32],
    ).where(lambda rows, warps: warps <= rows)
    space = space.where(
        lambda rows, columns: (
            2 * halo(rows, columns, _IMAGES + QUADS) <= s.device.local_bytes or max(rows, columns) == 4
        )
    )
    parts = blocks_of(4 * s.device.compute_units, s.extent("c"))
    usual = {"rows": 8, "columns": 16, "warps": 8, "parts": parts, "tf32": tf32}
    return space, [usual, {"rows": 16, "columns": 8}, {"columns": 8, "warps": 4}]


@tunable(_taps_knobs)
def skewed_taps(s: Schedule, *, rows: int, columns: int, warps: int, parts: int, tf32: bool) -> Schedule:
    """The gradient in the weights, at a stride of 1. The filter is the result, and the images are the terms.

    Summed over the image's rows h = p + r, `d_out` lacks `s` and `image` lacks `r`. `warps` warps share the rows of a
    staged tile of `rows` by `columns`, and `parts` groups the tiles of a channel.
    """
    s = s.split("n", _IMAGES, names="n_block,image_in").mma("r", "s", "image_in", tf32=tf32).tag(c="g.0")
    s = s.split("p_skewed", warps, names="h_turns,h_warp").split("h_turns", rows // warps, names="h_block,h_step")
    down = "h_block"
    if parts > 1:
        s, down = on_groups(s.split(down, parts, names="h_pass,part"), "part", 1), "h_pass"
    s = s.split("q", columns).tag(h_warp="l.2").reorder("n_block", down, "q_outer", "h_step", "q_inner", "image_in")
    tile = "h_step,q_inner,image_in"
    return s.prefetch_halo("image", tile).prefetch("d_out", tile)
