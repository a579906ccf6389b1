"""Matrix multiplication on CPUs: a register tile inside cache blocks, with packed operands."""

from __future__ import annotations

from typing import Any

from loopwright.kernels.blocks import Knobs, blocks_of, tunable, widths
from loopwright.kernels.common import up_to
from loopwright.kernels.tiles import best_tiles, fits, runs_along
from loopwright.transforms.schedule import Schedule
from loopwright.transforms.space import Space

_STACK = 8
"""Tiles of a transposed `a` that are packed together, so that whole cache lines are read."""

_PACKING_COST = 24
"""Multiply-adds that take as long as bringing one element of an operand from memory."""


def _panel_elements(s: Schedule) -> int:
    """Half the second-level cache, whose size CPU drivers give as that of local memory."""
    half_cache = min(max(s.device.local_bytes // 2, 128 << 10), 1 << 20)
    return min(half_cache, s.device.private_bytes // 4) // s.dtype("c").itemsize


def _even(total: int, most: int, multiple: int) -> int:
    """The length, in whole `multiple`s, of the fewest equal blocks of about `most` at most."""
    units = blocks_of(total, multiple)
    return blocks_of(units, blocks_of(units, max(most // multiple, 1))) * multiple


def _some(first: int, count: int) -> range:
    """At most 64 of `count` numbers from `first`, so that planning for hundreds of cores stays quick."""
    return range(first, first + count, blocks_of(count, 64))


def _block(s: Schedule, rows: int, columns: int, widest: int, turns: int) -> dict[str, int]:
    """The block of `c` for one work-group that gives every core `turns` of them, or more, with the least packing."""
    m, n, cores = s.extent("i"), s.extent("j"), turns * s.device.compute_units
    fewest = blocks_of(n, _even(n, widest, columns))

    def cost(block: tuple[int, int]) -> int:
        height, width = block
        waves = blocks_of(blocks_of(m, height) * blocks_of(n, width), cores)
        return waves * (height * width + _PACKING_COST * (height + width))

    heights = {blocks_of(blocks_of(m, rows), parts) * rows for parts in _some(1, 2 * cores)}
    across = {blocks_of(blocks_of(n, columns), parts) * columns for parts in _some(fewest, 2 * cores)}
    height, width = min(((h, w) for h in sorted(heights) for w in sorted(across)), key=cost)
    return {"block_rows": height, "block_columns": width}


def _wishes(s: Schedule) -> list[dict[str, Any]]:
    m, n, k = (s.extent(iname) for iname in "ijl")
    width, panel = widths(s, "c", "j")[-1], _panel_elements(s)
    plain_a, plain_b = runs_along(s, "a", "l"), runs_along(s, "b", "j")

    def wish(tile: tuple[int, int], depth: int, *, widest: int = 0, turns: int = 1, **rest: Any) -> dict[str, Any]:
        (rows, vectors), depth = tile, _even(k, depth, 16)
        block = _block(s, rows, vectors * width, widest or panel * 9 // 8 // depth, turns)
        usual = {"pack_a": not plain_a, "pack_b": True, "ahead": "c", "unroll": 2, "split_k": False}
        return {"width": width, "rows": rows, "vectors": vectors, "depth": depth, **block, **usual, **rest}

    tiles = best_tiles(s, m, blocks_of(n, width))
    tile, depth = tiles[0], 256 if s.dtype("c").itemsize == 4 else 192
    is_narrow = n <= 4 * width
    wishes = []
    if max(m, n) <= 256 and k >= 8 * max(m, n, 256):
        whole = {"block_rows": m, "block_columns": n, "split_k": True, "pack_b": not (plain_b and is_narrow)}
        wishes += [wish(tile, panel // max(n, 64) // 2, ahead=ahead, unroll=1, **whole) for ahead in ("", "a")]
    if is_narrow and m > 256:
        wishes += [wish(tile, panel // max(n, 32), turns=8, ahead="", unroll=4, pack_b=not plain_b)]
    if m <= 128 and not is_narrow and plain_b:
        wishes += [wish(each, 32, widest=48 * width, turns=4, ahead="b", unroll=1) for each in tiles[:2]]
    wishes += [wish(tile, depth), wish(tile, depth * 2 // 3), wish(tile, depth, turns=4)]
    wishes += [wish(tile, depth * 3 // 2, widest=panel // depth)]
    return wishes + [wish(each, depth) for each in tiles[1:3]]


def _knobs(s: Schedule) -> Knobs:
    wishes = _wishes(s)

    def around(name: str, usual: list[int], total: int) -> list[int]:
        return sorted({*(wish[name] for wish in wishes), *up_to(usual, total)})

    space = Space(
        width=widths(s, "c", "j")[-1:],
        rows=around("rows", [4, 6, 8, 12], s.extent("i")),
        vectors=up_to([1, 2, 3, 4], blocks_of(s.extent("j"), wishes[0]["width"])),
        depth=around("depth", [32, 128, 512], s.extent("l")),
        block_rows=around("block_rows", [192], s.extent("i")),
        block_columns=around("block_columns", [256], s.extent("j")),
        pack_a=[False, True],
        pack_b=[False, True],
        ahead=["", "a", "b", "c", "bc"],
        unroll=[1, 2, 4],
        split_k=sorted({wish["split_k"] for wish in wishes}),
    )
    most = 4 * _panel_elements(s)
    space = space.where(lambda rows, vectors: fits(s, rows, vectors))
    space = space.where(lambda depth, block_columns, pack_b: not pack_b or depth * block_columns <= most)
    return space.where(lambda split_k, ahead: not split_k or "b" not in ahead), wishes


@tunable(_knobs)
def packed(
    s: Schedule,
    *,
    width: int,
    rows: int,
    vectors: int,
    depth: int,
    block_rows: int,
    block_columns: int,
    pack_a: bool,
    pack_b: bool,
    ahead: str,
    unroll: int,
    split_k: bool,
) -> Schedule:
    """Each work-group takes a block of `c`, and goes through the sum in slabs of `depth`.

    A slab of `b` stays in the second-level cache, and `rows` rows of `a` in the first. `ahead` names the arrays to
    look ahead in, and `split_k` gives each slab to a work-group of its own.
    """
    plain_a, plain_b = runs_along(s, "a", "l"), runs_along(s, "b", "j")
    tiles = blocks_of(block_rows, rows)
    s = s.split("l", depth, names="slab,step")
    s = s.reduce_across_groups("slab", axis=2) if split_k else s.accumulate("slab")
    s = s.split("j", width, names="vector,lane").vectorize("lane")
    s = s.split("vector", vectors, names="strips,column", inner="ilp")
    s = s.split("strips", blocks_of(block_columns, vectors * width), names="right,strip", outer="g.0")
    s = s.split("i", rows, names="tiles,row", inner="ilp")
    s = s.split("tiles", tiles, names="down,tile", outer="g.1")
    s = s.reorder("slab", "tile", "strip")

    if pack_b and plain_b:
        s = s.pack("b", "strip,step,column,lane", name="bp", order="step,strip,column,lane")
    elif pack_b:
        s = s.pack("b", "strip,step,column,lane", name="bp").tag(bp_lane=None, bp_column=None)
        s = s.split("bp_step", width, inner="vec").reorder("bp_column", "bp_step_outer", "bp_lane")
    if pack_a and plain_a:
        s = s.pack("a", "row,step", name="ap").tag(ap_row=None).split("ap_step", width, inner="vec")
    elif pack_a:
        s = s.split("tile", min(_STACK, tiles), names="stack,layer")
        s = s.pack("a", "layer,step,row", name="ap", order="step,layer,row").tag(ap_layer="unr")

    if unroll > 1:
        s = s.tag(step=f"unr_hint.{unroll}")
    loops = {"a": "stack" if pack_a and not plain_a else "tile", "b": "slab", "c": "strip"}
    for array in ahead:
        # A deep slab gives a tile the time to fetch its own part of `c`.
        s = s.look_ahead(array, loops[array], int(array != "c" or depth < 128))
    return s
