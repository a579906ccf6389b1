"""Matrix multiplication on GPUs: a register tile for each work-item, with slabs staged in local memory."""

from __future__ import annotations

from loopwright.kernels.blocks import Knobs, blocks_of, tunable
from loopwright.kernels.common import up_to
from loopwright.kernels.tiles import runs_along
from loopwright.transforms.schedule import Schedule
from loopwright.transforms.space import Space


def _knobs(s: Schedule) -> Knobs:
    m, n, k = (s.extent(iname) for iname in "ijl")
    itemsize, device = s.dtype("c").itemsize, s.device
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
        loader=[0, 2, 4],
        split_k=up_to([1, 2, 4, 16, 64], blocks_of(k, 128)),
    )
    space = space.where(lambda across, down: across * down <= min(device.max_group_size, 512))
    space = space.where(lambda rows, columns: rows * columns * width * width * itemsize <= 512)
    space = space.where(
        lambda across, down, rows, columns, depth: (
            (across * columns + down * rows + 2) * width * depth * itemsize <= device.local_bytes
        )
    )

    def wish(across: int, down: int, rows: int, columns: int, depth: int) -> dict[str, object]:
        groups = blocks_of(m, down * rows * width) * blocks_of(n, across * columns * width)
        shape = {"across": across, "down": down, "rows": rows, "columns": columns, "depth": depth}
        split_k = max(1, device.compute_units // groups)
        return {
            "width": width,
            **shape,
            "unroll": 32,
            "fetch_a": "local",
            "fetch_b": "local",
            "loader": 0,
            "split_k": split_k,
        }

    return space, [wish(16, 16, 2, 2, 16), wish(16, 8, 2, 2, 16), wish(16, 16, 1, 1, 16), wish(16, 16, 2, 2, 8)]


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
    split_k: int,
) -> Schedule:
    """Groups of `across` by `down` items. Each holds `rows` by `columns` squares of `width` by `width` results.

    Neighbouring items take neighbouring squares, so that they read local memory without bank conflicts. `loader`
    items load one row of a slab side by side, or with 0 as many as it takes. `split_k` groups share each sum.
    """
    plain_a, plain_b = runs_along(s, "a", "l"), runs_along(s, "b", "j")
    slabs = blocks_of(s.extent("l"), depth * split_k)
    s = s.split("j", width, names="vector,lane").vectorize("lane")
    s = s.split("vector", across, names="spans,x", inner="l.0")
    s = s.split("spans", columns, names="right,column", outer="g.0", inner="ilp")
    s = s.split("i", width, names="squares,line", inner="ilp")
    s = s.split("squares", down, names="bands,y", inner="l.1")
    s = s.split("bands", rows, names="down,row", outer="g.1", inner="ilp")
    s = s.split("l", depth, names="slab,step")
    if split_k > 1:
        s = s.split("slab", slabs).reduce_across_groups("slab_outer", axis=2)
    for array, fetch, sweep, flip in (
        ("a", fetch_a, "row,y,line", plain_a),
        ("b", fetch_b, "column,x,lane", not plain_b),
    ):
        if fetch == "local":
            side_by_side = loader if flip and loader else None
            s = s.prefetch(array, f"{sweep},step", transpose=flip, pad=width * flip, loader=side_by_side, width=width)
    return s.tag(step=f"unr_hint.{min(unroll, depth)}")
