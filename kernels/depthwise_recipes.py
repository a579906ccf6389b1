"""Recipes for depthwise convolution. The loops are c, n, the output's p and q, and the filter's r and s.

The gradient in the image has the same loops, and `p_phase` and `q_phase` within each stride, so it shares the recipes
of the convolution itself.
"""

from __future__ import annotations

from collections.abc import Callable

from loopwright.kernels.blocks import Knobs, blocks_of, in_tiles, in_vectors, on_groups, registers, tunable, widths
from loopwright.kernels.common import up_to
from loopwright.transforms.schedule import Schedule
from loopwright.transforms.space import Space

_BATCH_BLOCK = 32
"""Images that a CPU block covers: whole cache lines, whatever the vector width."""


def _phases(s: Schedule) -> list[str]:
    return [iname for iname in ("p_phase", "q_phase") if iname in s.kernel.default_entrypoint.all_inames()]


def _source(s: Schedule) -> str:
    """The array that is read through the filter's window."""
    return "d_out" if _phases(s) else "image"


def _halo_bytes(s: Schedule) -> Callable[[int, int, int], int]:
    """The size of the staged block under so many rows, columns and images of the output."""
    source, taps = s.kernel.default_entrypoint.arg_dict[_source(s)], (s.extent("r"), s.extent("s"))
    stride = 1 if _phases(s) else blocks_of(s.sizes["height"] - taps[0] // 2, s.extent("p"))
    itemsize = max(source.dtype.itemsize, 4)
    return lambda rows, columns, images: (
        (stride * (rows - 1) + taps[0]) * (stride * (columns - 1) + taps[1]) * images * itemsize
    )


def _batch_in_vectors(s: Schedule, width: int) -> Schedule:
    vectors = blocks_of(min(s.extent("n"), _BATCH_BLOCK), width)
    return in_vectors(s, "n", width).split("n_vector", vectors, names="n_block,n_step")


def _vector_knobs(s: Schedule) -> Knobs:
    space = Space(
        width=widths(s, _source(s), "n")[-1:],
        rows=up_to([1, 2, 4], s.extent("p")),
        columns=up_to([2, 4, 8, 16], s.extent("q")),
        block=up_to([4, 8, 16, 32, 64], s.extent("p")),
        stage=[False, True],
        ahead=[False, True],
    )
    return space, [{"width": 16, "rows": 1, "columns": 8, "block": 16, "stage": True, "ahead": False}]


@tunable(_vector_knobs)
def vector(
    s: Schedule, *, width: int, rows: int, columns: int, block: int, stage: bool, ahead: bool, across: int = 64
) -> Schedule:
    """Vectors across the batch, and a register tile of `rows` by `columns` outputs.

    A group takes `block` rows of one channel. `stage` first copies what they read, with its border of zeros.
    """
    steps, source, phases = blocks_of(min(s.extent("q"), across), columns), _source(s), _phases(s)
    s = in_tiles(in_tiles(_batch_in_vectors(s, width), "p", rows, blocks_of(block, rows)), "q", columns, steps)
    s = s.reorder("q_block", "n_block", "p_step", *phases[:1], "q_step", "n_step", *phases[1:], "r", "s")
    s = s.tag(c="g.1", p_block="g.0", s="unr", **dict.fromkeys(phases[1:], "unr"))
    if stage:
        s = s.prefetch_halo(source, "p_step,p_tile,q_step,q_tile,n_step,n_lane,r,s")
    return s


@tunable(_vector_knobs)
def vector_taps(
    s: Schedule, *, width: int, rows: int, columns: int, block: int, stage: bool, ahead: bool, across: int = 64
) -> Schedule:
    """Vectors across the batch, with partial sums for `rows` whole rows of the filter in registers."""
    steps = blocks_of(min(s.extent("q"), across), columns)
    s = in_tiles(_batch_in_vectors(s, width), "q", columns, steps, tag="unr")
    s = s.split("p", block, names="p_block,p_step").split("r", rows, inner="ilp").tag(c="g.0", s="ilp")
    s = s.partial_sums("p_block,q_block,n_block")
    s = s.reorder("p_block", "q_block", "n_block", "r_outer", "p_step", "q_step", "n_step", "q_tile")
    if stage:
        s = s.prefetch_halo("image", "p_step,q_step,q_tile,n_step,n_lane,r_outer,r_inner,s")
    return s


def _tile_space(s: Schedule, **axes: list[int]) -> Space:
    halo, limit = _halo_bytes(s), s.device.local_bytes
    space = Space(
        images=up_to([2, 4, 8, 16, 32], s.extent("n")),
        rows=up_to([2, 4, 8, 16], s.extent("p")),
        columns=up_to([2, 4, 8, 16], s.extent("q")),
        **axes,
        pad=[0, 1],
        resident=[0, 2, 4] if s.device.target == "cuda" else [0],
    )
    return space.where(lambda rows, columns, images, pad: halo(rows, columns, images + pad) <= 0.75 * limit)


def _tiled_knobs(s: Schedule) -> Knobs:
    limit = min(s.device.max_group_size, 1024)
    space = _tile_space(s, warps=up_to([1, 2, 4, 8, 16], s.extent("p")), sharers=up_to([1, 2, 4], s.extent("r")))
    space = space.where(lambda rows, warps: warps <= rows <= 4 * warps)
    space = space.where(lambda images, warps, sharers: images * warps * sharers <= limit)
    usual = {"images": 16, "rows": 8, "columns": 8, "warps": 8, "sharers": 1, "pad": 0, "resident": 0}
    return space, [usual, {"rows": 16}, {"columns": 16}]


@tunable(_tiled_knobs)
def tiled(
    s: Schedule, *, images: int, rows: int, columns: int, warps: int, sharers: int, pad: int, resident: int
) -> Schedule:
    """A group takes `rows` by `columns` outputs of `images` images, with their halo in local memory.

    Its items lie along the images, `warps` of them along the rows, and `sharers` along the sum over the filter.
    """
    source, phases = _source(s), _phases(s)
    s = s.split("n", images, names="n_block,n_item", inner="l.0").split("q", columns, outer="g.0", inner="ilp")
    s = s.split("p", rows // warps, names="p_tiles,p_tile", inner="ilp")
    s = s.split("p_tiles", warps, names="p_block,p_item", outer="g.1", inner="l.1").tag(c="g.2")
    taps = ["r"]
    if sharers > 1:
        s, taps = s.split("r", sharers, inner="l.2"), ["r_outer", "r_inner"]
    s = s.reorder("n_block", *phases, taps[0], "s").tag(s="unr", **dict.fromkeys(phases, "unr"))
    s = s.prefetch_halo(source, ["p_item", "p_tile", "q_inner", "n_item", "s", *taps], pad=pad)
    return s.resident_groups(resident)


def _tiled_taps_knobs(s: Schedule) -> Knobs:
    taps, limit = s.extent("r"), min(s.device.max_group_size, 1024)
    space = _tile_space(s, warps=up_to([1, 2, 4], s.extent("p")), parts=up_to([1, 4, 16], blocks_of(s.extent("p"), 4)))
    space = space.where(lambda rows, warps: warps <= rows).where(lambda images, warps: images * taps * warps <= limit)
    parts = blocks_of(8 * s.device.compute_units, s.extent("c"))
    usual = {
        "images": 16,
        "rows": 8,
        "columns": 8,
        "warps": max(1, 12 // taps),
        "parts": parts,
        "pad": 0,
        "resident": 0,
    }
    return space, [usual, {"columns": 16}, {"warps": 1}]


@tunable(_tiled_taps_knobs)
def tiled_taps(
    s: Schedule, *, images: int, rows: int, columns: int, warps: int, parts: int, pad: int, resident: int
) -> Schedule:
    """An item keeps one image's sums for one row of the filter, and reads tiles of `rows` by `columns` in local memory.

    `warps` such items share the rows of a tile, and `parts` groups the tiles of a channel.
    """
    s = s.split("p", warps, names="p_turns,p_item").split("p_turns", rows // warps, names="p_block,p_step")
    down = "p_block"
    if parts > 1:
        s, down = on_groups(s.split(down, parts, names="p_pass,part"), "part", 1), "p_pass"
    s = s.split("n", images, names="n_block,n_item", inner="l.0").split("q", columns, inner="unr")
    s = s.tag(c="g.0", r="l.1", s="ilp", **{"p_item": "l.2"} if warps > 1 else {})
    s = s.reorder("n_block", down, "q_outer", "p_step", "p_item", "q_inner")
    tile = "p_step,p_item,q_inner,n_item"
    return s.prefetch_halo("image", f"{tile},r,s", pad=pad).prefetch("d_out", tile, pad=pad).resident_groups(resident)
