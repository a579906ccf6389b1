"""Recipes for depthwise convolution. The loops are c, n, the output's p and q, and the filter's r and s.

The gradient in the image has the same loops, and `p_phase` and `q_phase` within each stride, so it shares the recipes
of the convolution itself.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from loopwright.ir.linear import Linear
from loopwright.ir.loops import Kind, kind_of
from loopwright.ir.statements import accesses
from loopwright.kernels.common import up_to
from loopwright.kernels.planning.blocks import (
    Knobs,
    blocks_of,
    in_tiles,
    in_vectors,
    is_far,
    on_groups,
    registers,
    tunable,
    widths,
)
from loopwright.transforms.schedule import Schedule
from loopwright.transforms.space import Space

_BATCH_BLOCK = 32
"""Images that a CPU block covers: whole cache lines, whatever the vector width."""

_MOST_TESTED_TAPS = 25
"""Beyond this, testing the image's edges for each tap costs more than staging it, and builds slowly."""

_MOST_UNROLLED_PHASES = 4

_MOST_UNROLLED_VECTORS = 8

_UNROLLED_TAPS = 25


def phases_of(s: Schedule) -> list[str]:
    return [iname for iname in ("p_phase", "q_phase") if iname in s._knl.all_inames()]


def source_of(s: Schedule) -> str:
    """The array that is read through the filter's window."""
    return "d_out" if phases_of(s) else "image"


def _output(s: Schedule) -> str:
    return "d_image" if phases_of(s) else "out"


def halo_bytes(s: Schedule) -> Callable[[int, int, int], int]:
    """The size of the staged block under so many rows, columns and images of the output."""
    source, taps = source_of(s), (s.extent("r"), s.extent("s"))
    read = next(access for access in accesses(s._knl.instructions[0]) if access.name == source)
    stride, itemsize = Linear.of(read.index[1]).weight("p"), max(s.dtype(source).itemsize, 4)
    return lambda rows, columns, images: (
        (stride * (rows - 1) + taps[0]) * (stride * (columns - 1) + taps[1]) * images * itemsize
    )


def _batch_in_vectors(s: Schedule, width: int) -> Schedule:
    vectors = blocks_of(min(s.extent("n"), _BATCH_BLOCK), width)
    return in_vectors(s, "n", width).split("n_vector", vectors, names="n_block,n_step")


def _staged(s: Schedule, array: str, sweep: str) -> Schedule:
    """The copy's loop over the few vectors of a pixel becomes a tile, so that their tests are made once."""
    s, before = s.prefetch_halo(array, sweep), s._knl.all_inames()
    plain = [iname for iname in s._order if iname not in before and kind_of(s._knl, iname) is Kind.PLAIN]
    return s.tag(**{plain[-1]: "ilp"}) if plain and s.extent(plain[-1]) <= _MOST_UNROLLED_VECTORS else s


def _block_space(s: Schedule, **tile: Sequence[int]) -> Space:
    halo, images = halo_bytes(s), min(s.extent("n"), _BATCH_BLOCK)
    down, across = up_to([8, 16, 32, 64], s.extent("p")), up_to([16, 32, 64], s.extent("q"))

    def fits(down: int, across: int) -> bool:
        return halo(down, across, images) <= s.device.private_bytes // 2

    must_stage = _taps(s) > _MOST_TESTED_TAPS and fits(down[0], across[0])
    width, stage = widths(s, source_of(s), "n")[-1:], [True] if must_stage else [False, True]
    space = Space(width=width, **tile, down=down, across=across, stage=stage)
    return space.where(lambda down, across, stage: not stage or fits(down, across))


def _unrolled(s: Schedule, phases: list[str]) -> dict[str, str]:
    """With the phases unrolled, each knows its taps at compile time."""
    return {iname: "unr" for iname in phases if s.extent(iname) <= _MOST_UNROLLED_PHASES}


def _taps(s: Schedule) -> int:
    return s.extent("r") * s.extent("s")


def _parts(s: Schedule) -> int:
    """How many groups must share a channel to keep every core busy."""
    return blocks_of(4 * s.device.compute_units, s.extent("c"))


def _vector_knobs(s: Schedule) -> Knobs:
    output = _output(s)
    is_large = is_far(
        s.device, math.prod(map(s.extent, ["c", "p", "q", "n", *phases_of(s)])) * s.dtype(output).itemsize
    )
    tile = {"rows": up_to([1, 2], s.extent("p")), "columns": up_to([4, 8, 16], s.extent("q"))}
    space = _block_space(s, **tile, bypass=[False, True][: 1 + is_large])
    space = space.where(lambda rows, columns: rows * columns <= registers(s.device) // 2)
    is_small = _taps(s) <= 9
    usual = {"width": 16, "rows": 1, "columns": 8 if is_small else registers(s.device) // 2, "down": 32, "across": 64}
    others = [{"columns": 4, "bypass": True}] * is_small + [{"rows": 2, "columns": 4 if is_small else 8}]
    others += [{"down": 16, "columns": 8}, {"down": 64}]
    return space, [usual | {"stage": not is_small, "bypass": False}, *others, {"stage": is_small}]


@tunable(_vector_knobs)
def vector(
    s: Schedule, *, width: int, rows: int, columns: int, down: int, across: int, stage: bool, bypass: bool = False
) -> Schedule:
    """Vectors across the batch, and a register tile of `rows` by `columns` outputs.

    A group takes blocks of `down` by `across` outputs. `stage` first copies what one reads, with its border of zeros.
    The output may `bypass` the caches.
    """
    source, phases = source_of(s), phases_of(s)
    s = in_tiles(_batch_in_vectors(s, width), "p", rows, blocks_of(down, rows))
    s = in_tiles(s, "q", columns, blocks_of(across, columns))
    s = s.reorder("q_block", "n_block", "p_step", *phases[:1], "q_step", "n_step", *phases[1:], "r", "s")
    s = s.tag(c="g.1", p_block="g.0", s="unr", **_unrolled(s, phases[1:]))
    s = s.bypass_cache(_output(s)) if bypass else s
    return _staged(s, source, "p_step,p_tile,q_step,q_tile,n_step,n_lane,r,s") if stage else s


def _vector_taps_knobs(s: Schedule) -> Knobs:
    taps, sums = s.extent("s"), registers(s.device) * 3 // 4
    rows = [count for count in up_to([1, 2, 3, 4], s.extent("r")) if count == 1 or count * taps <= sums]
    space = _block_space(s, rows=rows, columns=up_to([2, 4, 8], s.extent("q")))
    if _taps(s) <= 9:
        usual = {"rows": 3, "columns": 4, "down": 16, "across": 64, "stage": False}
        return space, [usual | {"width": 16}, {"stage": True, "columns": 8, "down": 8}]
    usual = {"rows": 1, "columns": 8, "down": 16, "across": 64 if taps < 10 else 16, "stage": True}
    return space, [usual | {"width": 16}, {"across": 32}, {"rows": 2, "columns": 4}]


@tunable(_vector_taps_knobs)
def vector_taps(s: Schedule, *, width: int, rows: int, columns: int, down: int, across: int, stage: bool) -> Schedule:
    """Vectors across the batch, with partial sums for `rows` rows of the filter in registers.

    A group takes blocks of `down` by `across` outputs, `columns` at a time. `stage` is as in `vector`.
    """
    taps, parts, blocks = s.extent("s"), _parts(s), ["p_block", "q_block", "n_block"]
    s = s.split("s", blocks_of(taps, blocks_of(taps, registers(s.device) * 3 // 4)), inner="ilp")
    s = s.split("r", rows, inner="ilp").split("p", down, names="p_block,p_step").tag(c="g.0")
    if parts > 1:
        s, blocks[0] = on_groups(s.split("p_block", parts, names="p_pass,part"), "part", 1), "p_pass"
    s = in_tiles(_batch_in_vectors(s, width), "q", columns, blocks_of(across, columns), tag="unr")
    s = s.partial_sums(blocks).reorder(*blocks, "r_outer", "s_outer", "p_step", "q_step", "n_step", "q_tile")
    sweep = "p_step,q_step,q_tile,n_step,n_lane,r_outer,r_inner,s_outer,s_inner"
    return _staged(s, "image", sweep) if stage else s


def _tile_space(s: Schedule, **axes: list[int]) -> Space:
    halo, limit = halo_bytes(s), s.device.local_bytes
    lengths = [2, 4, 8, 16] if halo(2, 2, 2) <= 0.75 * limit else [1, 2]
    space = Space(
        images=up_to([2, 4, 8, 16, 32], s.extent("n")),
        rows=up_to(lengths, s.extent("p")),
        columns=up_to(lengths, s.extent("q")),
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
    source, phases = source_of(s), phases_of(s)
    s = s.split("n", images, names="n_block,n_item", inner="l.0").split("q", columns, outer="g.0", inner="ilp")
    s = s.split("p", rows // warps, names="p_tiles,p_tile", inner="ilp")
    s = s.split("p_tiles", warps, names="p_block,p_item", outer="g.1", inner="l.1").tag(c="g.2")
    taps = ["r"]
    if sharers > 1:
        s, taps = s.split("r", sharers, inner="l.2"), ["r_outer", "r_inner"]
    s = s.reorder("n_block", *phases, taps[0], "s").tag(s="unr", **_unrolled(s, phases))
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


def _direct_space(s: Schedule, **axes: list[int]) -> Space:
    widths = up_to([1, 2, 4], min(s.extent("n"), s.device.vector_width(s.dtype(source_of(s)))))
    space = Space(
        width=widths[-2:],
        images=up_to([1, 2, 4, 8, 16, 32], blocks_of(s.extent("n"), widths[-1])),
        across=up_to([4, 8, 16, 32, 64], s.extent("q")),
        columns=up_to([1, 2, 4], s.extent("q")),
        rows=up_to([1, 2, 4, 8], s.extent("p")),
        **axes,
        resident=[0, 2, 4] if s.device.target == "cuda" else [0],
    )
    return space.where(lambda images, across: images * across <= min(s.device.max_group_size, 512))


def _direct_wish(s: Schedule) -> dict[str, int]:
    images = min(blocks_of(s.extent("n"), 4), 32)
    return {"width": 4, "images": images, "across": 128 // images, "columns": 1, "rows": 4, "resident": 0}


def _along_batch_and_columns(s: Schedule, width: int, images: int, across: int, columns: int, tag: str) -> Schedule:
    s = in_vectors(s, "n", width).split("n_vector", images, names="n_block,n_item", inner="l.0")
    s = s.split("q", columns, names="q_tiles,q_tile", inner=tag)
    return s.split("q_tiles", across, names="q_block,q_item", inner="l.1")


def _direct_knobs(s: Schedule) -> Knobs:
    space = _direct_space(s).where(lambda rows, columns: rows * columns <= 16)
    return space, [_direct_wish(s), {"columns": 2}, {"across": 16, "rows": 8}]


@tunable(_direct_knobs)
def direct(s: Schedule, *, width: int, images: int, across: int, columns: int, rows: int, resident: int) -> Schedule:
    """Nothing is staged: an item reads vectors of `width` images through the cache, for `rows` by `columns` outputs.

    A group has `images` items along the batch, and `across` along a row.
    """
    s = _along_batch_and_columns(s, width, images, across, columns, "ilp")
    s = s.split("p", rows, outer="g.1", inner="ilp").tag(q_block="g.0", c="g.2")
    unrolled = [*phases_of(s), "s", *["r"] * (s.extent("r") * s.extent("s") <= _UNROLLED_TAPS)]
    return s.reorder("n_block", *phases_of(s), "r", "s").tag(**dict.fromkeys(unrolled, "unr")).resident_groups(resident)


def _direct_taps_knobs(s: Schedule) -> Knobs:
    space = _direct_space(s, parts=up_to([1, 2, 4, 8, 16], blocks_of(s.extent("p"), 4)))
    parts = blocks_of(8 * s.device.compute_units, s.extent("c"))
    return space, [_direct_wish(s) | {"parts": parts, "across": 16, "rows": 2, "columns": 2}, {"rows": 1, "columns": 1}]


@tunable(_direct_taps_knobs)
def direct_taps(
    s: Schedule, *, width: int, images: int, across: int, columns: int, rows: int, parts: int, resident: int
) -> Schedule:
    """Items as in `direct`. Each keeps sums for the whole filter, or one row of a large one, and `parts` groups share
    the rows of a channel."""
    s = s.split("p", rows, names="p_tiles,p_tile", inner="unr")
    s = s.split("p_tiles", blocks_of(s.extent("p_tiles"), parts), names="part,p_step")
    s = _along_batch_and_columns(s, width, images, across, columns, "unr")
    s = s.tag(c="g.0", s="ilp", r="ilp" if s.extent("r") * s.extent("s") * width <= 4 * _UNROLLED_TAPS else "g.2")
    s = on_groups(s, "part", 1).reorder("n_block", "q_block", "p_step", "p_tile", "q_tile")
    return s.resident_groups(resident)
