"""Matrix multiplication on CPUs: a register tile inside cache blocks, with packed operands."""

from loopwright.common.dtypes import is_half
from loopwright.kernels.planning.blocks import Knobs, blocks_of, tunable, widths
from loopwright.kernels.planning.products import WHOLE_LINES, Blocking
from loopwright.kernels.planning.tiles import runs_along
from loopwright.transforms.schedule import Schedule
from loopwright.transforms.space import Space


def _knobs(s: Schedule) -> Knobs:
    width = widths(s, "c", "j")[-1]
    blocking = Blocking(
        m=s.extent("i"),
        n=s.extent("j"),
        k=s.extent("l"),
        itemsize=max(s.dtype("c").itemsize, 4),
        width=width,
        device=s.device,
        cores=s.device.compute_units,
        plain_a=runs_along(s, "a", "l"),
        plain_b=runs_along(s, "b", "j"),
        in_place=not is_half(s.dtype("c")),
    )
    space = Space(width=[width], **blocking.axes()).where(blocking.allows)
    return space, [{"width": width, **wish} for wish in blocking.wishes()]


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
    stack: int = 1,
) -> Schedule:
    """Each work-group takes a block of `c`, and goes through the sum in slabs of `depth`.

    Each strip of `b` meets `stack` tiles of `a` in turn. `ahead` names the arrays to look ahead in, and `split_k`
    gives each slab to a work-group of its own.
    """
    plain_a, plain_b = runs_along(s, "a", "l"), runs_along(s, "b", "j")
    tiles = blocks_of(block_rows, rows)
    s = s.split("l", depth, names="slab,step")
    is_held = is_half(s.dtype("c")) and not split_k  # Halves would round after each slab, so a block's sums stay apart.
    s = (
        s.reduce_across_groups("slab", axis=2)
        if split_k
        else s.partial_sums("slab")
        if is_held
        else s.accumulate("slab")
    )
    s = s.split("j", width, names="vector,lane").vectorize("lane")
    s = s.split("vector", vectors, names="strips,column", inner="ilp")
    s = s.split("strips", blocks_of(block_columns, vectors * width), names="right,strip", outer="g.0")
    s = s.split("i", rows, names="tiles,row", inner="ilp")
    s = s.split("tiles", tiles, names="down,tile", outer="g.1")
    s = s if is_held else s.reorder("slab", "tile", "strip")
    layers = ["layer"] if stack > 1 or (pack_a and not plain_a) else []
    if layers:
        s = s.split("tile", min(stack if stack > 1 else WHOLE_LINES, tiles), names="stack,layer")
        s = s.reorder("strip", "layer") if stack > 1 else s
    if is_held:
        s = s.reorder("slab", *(["stack", "layer"] if layers else ["tile"]), "strip")

    if pack_b and plain_b:
        s = s.pack("b", "strip,step,column,lane", name="bp", order="step,strip,column,lane", trim=True)
    elif pack_b:
        s = s.pack("b", "strip,step,column,lane", name="bp", trim=True).tag(bp_lane=None, bp_column=None)
        s = s.split("bp_step", width, inner="vec").reorder("bp_column", "bp_step_outer", "bp_lane")
    if pack_a and plain_a:
        s = s.pack("a", [*layers, "row", "step"], name="ap").tag(ap_row=None).split("ap_step", width, inner="vec")
    elif pack_a:
        s = s.pack("a", "layer,step,row", name="ap", order="step,layer,row").tag(ap_layer="unr")

    if unroll > 1:
        s = s.tag(step=f"unr_hint.{unroll}")
    loops = {"a": "stack" if layers else "tile", "b": "slab", "c": "layer" if stack > 1 else "strip"}
    for array in ahead:
        # A deep slab gives a tile the time to fetch its own part of `c`.
        s = s.look_ahead(array, loops[array], int(array != "c" or depth < 128))
    return s
