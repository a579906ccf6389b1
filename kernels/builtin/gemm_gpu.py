"""Matrix multiplication on GPUs: a register tile for each work-item or each warp, with slabs staged in local memory."""

from __future__ import annotations

from typing import Any

from loopwright.kernels.common import up_to
from loopwright.kernels.planning.blocks import Knobs, blocks_of, tunable
from loopwright.kernels.planning.tensor_cores import WarpTiling, on_warps, rounds_to_tf32
from loopwright.kernels.planning.tiles import runs_along
from loopwright.transforms.schedule import Schedule
from loopwright.transforms.space import Space

_TILE_BYTES = 512
"""Accumulators may take half of the 255 registers that a thread can have."""

_SHAPE = ("across", "down", "rows", "columns", "depth", "buffers", "resident")
_LARGE_SHAPES = [(16, 8, 4, 2, 8, 2, 2), (32, 8, 4, 2, 8, 2, 0), (16, 16, 2, 2, 8, 1, 2)]
_SMALL_SHAPES = [(16, 16, 2, 1, 16, 2, 2), (16, 16, 2, 2, 16, 2, 2), (16, 16, 1, 1, 16, 2, 2)]


def _knobs(s: Schedule) -> Knobs:
    m, n, k = (s.extent(iname) for iname in "ijl")
    itemsize, device = max(s.dtype("c").itemsize, 4), s.device
    width = min(4, device.vector_width(s.dtype("c")))
    space = Space(
        width=[width],
        across=up_to([4, 8, 16, 32], blocks_of(n, width)),
        down=up_to([4, 8, 16, 32], blocks_of(m, width)),
        rows=[1, 2, 4],
        columns=[1, 2, 4],
        depth=up_to([8, 16, 32], k),
        unroll=[4, 32],
        fetch_a=["local", "direct"],
        fetch_b=["local", "direct"],
        loader=[0, 2],
        buffers=[0, 1, 2],
        resident=[0, 2, 3, 4] if device.target == "cuda" else [0],
        split_k=up_to([1, 2, 4, 16, 64, 256], blocks_of(k, 128)),
    )
    space = space.where(lambda across, down: across * down <= min(device.max_group_size, 512))
    space = space.where(lambda rows, columns: rows * columns * width * width * itemsize <= _TILE_BYTES)
    space = space.where(lambda buffers, fetch_a, fetch_b: not buffers or "local" in (fetch_a, fetch_b))
    space = space.where(
        lambda across, down, rows, columns, depth, buffers: (
            (across * columns + down * rows + 2) * width * depth * itemsize * max(buffers, 1) <= device.local_bytes
        )
    )

    def wish(shape: tuple[int, ...]) -> dict[str, object]:
        across, down, rows, columns = shape[:4]
        groups = blocks_of(m, down * rows * width) * blocks_of(n, across * columns * width)
        usual = {"width": width, "unroll": 32, "fetch_a": "local", "fetch_b": "local", "loader": 2}
        split_k = max(1, device.compute_units // groups)
        return usual | dict(zip(_SHAPE, shape, strict=True)) | {"split_k": split_k}

    is_large = m * n * itemsize >= 1.5 * device.compute_units * 128 * _TILE_BYTES and itemsize == 4
    shapes = _LARGE_SHAPES + _SMALL_SHAPES if is_large else _SMALL_SHAPES + _LARGE_SHAPES
    if device.warp_size > 32:  # The largest tiles take over 300 registers there, and a SIMD then holds one wavefront.
        shapes.sort(key=lambda shape: shape[2] * shape[3] > 4)
    return space, [wish(shape) for shape in shapes]


@tunable(_knobs)
def staged(
    s: Schedule,
    *,
    width: int,
    across: int,
    down: int,
    rows: int,
    columns: int,
    depth: int,
    unroll: int,
    fetch_a: str,
    fetch_b: str,
    loader: int,
    buffers: int,
    resident: int,
    split_k: int,
) -> Schedule:
    """Groups of `across` by `down` items. Each holds `rows` by `columns` squares of `width` by `width` results.

    Neighbouring items take neighbouring squares, so that they read local memory without bank conflicts. `loader`
    items load one row of a slab side by side, or with 0 as many as it takes. With `buffers` the next slab is loaded
    while this one is used. `split_k` groups share each sum.
    """
    plain_a, plain_b = runs_along(s, "a", "l"), runs_along(s, "b", "j")
    slabs, slab = blocks_of(s.extent("l"), depth * split_k), "slab"
    s = s.split("j", width, names="vector,lane").vectorize("lane")
    s = s.split("vector", across, names="spans,x", inner="l.1")
    s = s.split("spans", columns, names="right,column", outer="g.0", inner="ilp")
    s = s.split("i", width, names="squares,line", inner="ilp")
    # Each four items of a warp form a square. They then read two vectors of each operand, which halves the traffic.
    s = s.split("squares", 2, names="pairs,twin", inner="l.0").split("pairs", down // 2, names="bands,y", inner="l.2")
    s = s.split("bands", rows, names="down,row", outer="g.1", inner="ilp")
    s = s.split("l", depth, names="slab,step")
    if split_k > 1:
        s, slab = s.split("slab", slabs).reduce_across_groups("slab_outer", axis=2), "slab_inner"
    for array, fetch, sweep, flip in (
        ("a", fetch_a, "row,y,twin,line", plain_a),
        ("b", fetch_b, "column,x,lane", not plain_b),
    ):
        if fetch == "local":
            side_by_side = loader if flip and loader else None
            s = s.prefetch(array, f"{sweep},step", transpose=flip, pad=width * flip, loader=side_by_side, width=width)
    s = s.tag(step="unr" if unroll >= depth else f"unr_hint.{unroll}")
    return (s.pipeline(slab, buffers) if buffers else s).resident_groups(resident)


def _tensor_knobs(s: Schedule) -> Knobs:
    m, n, k = (s.extent(iname) for iname in "ijl")
    tiling, tf32 = WarpTiling(m=m, n=n, k=k, dtype=s.dtype("a"), device=s.device), rounds_to_tf32(s, "a")
    space = Space(**tiling.axes(), tf32=[tf32]).where(tiling.allows)
    return space, [wish | {"tf32": tf32} for wish in tiling.wishes()]


@tunable(_tensor_knobs)
def tensor(s: Schedule, *, buffers: int, split_k: int, **block: Any) -> Schedule:
    """On tensor cores, in the blocks that `planning.tensor_cores` describes. `split_k` groups share each sum."""
    s, (down, across, slab, step) = on_warps(s, ("i", "j", "l"), **block)
    groups = [iname for iname in (across, down) if iname]
    groups.sort(key=lambda iname: s.extent(iname) < 1 << 14)  # Only the first axis of a grid is long.
    s = s.tag(**{iname: f"g.{axis}" for axis, iname in enumerate(groups)})
    if slab and split_k > 1:
        s = s.split(slab, blocks_of(s.extent(slab), split_k), names="part,slab").reduce_across_groups("part", axis=2)
        slab = "slab"
    s = s.prefetch("a", step).prefetch("b", step)
    return s.pipeline(slab, buffers) if slab and buffers > 1 else s
