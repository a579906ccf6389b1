"""Recipes for the Cauchy kernels. The loop b runs over the batch, j over the poles and l over the points."""

from loopwright.kernels.common import up_to
from loopwright.kernels.planning.blocks import (
    Knobs,
    blocks_of,
    group_sizes,
    in_tiles,
    in_vectors,
    on_groups,
    registers,
    tunable,
    widths,
)
from loopwright.transforms.schedule import Schedule
from loopwright.transforms.space import Space

_BLOCKS = (64, 128, 256, 512, 1024)
_LEAST_POINTS = 32
"""Work-items side by side on adjacent points, so that a warp's loads and stores are coalesced."""


def _vector_knobs(s: Schedule) -> Knobs:
    space = Space(
        width=widths(s, "z", "l"),
        vectors=up_to([1, 2, 4], blocks_of(s.extent("l"), s.device.vector_width(s.dtype("z")))),
        points=up_to([256, 2048, 16384], s.extent("l")),
    )
    return space, [{"width": 16, "vectors": registers(s.device) // 8, "points": 2048}, {"vectors": 2}, {"vectors": 1}]


@tunable(_vector_knobs)
def vector(s: Schedule, *, width: int, vectors: int, points: int) -> Schedule:
    """A group takes `points` points of one batch entry, `vectors` vectors at a time."""
    s = in_tiles(in_vectors(s, "l", width), "l_vector", vectors, blocks_of(points, vectors * width))
    return s.tag(l_vector_block="g.0", b="g.1").precompute("z")


def _vector_poles_knobs(s: Schedule) -> Knobs:
    space = Space(
        width=widths(s, "z", "l"),
        poles=up_to([1, 2, 4], s.extent("j")),
        parts=up_to([1, 4, 16], min(s.extent("l") // 256, blocks_of(4 * s.device.compute_units, s.extent("b")))),
        across=[False, True],
    )
    width = space.axes["width"][-1]
    fills_lanes = 5 * s.extent("j") >= 4 * width * blocks_of(s.extent("j"), width)
    along, across = {"poles": 4, "across": False}, {"poles": 1, "across": True}
    first, second = (across, along) if fills_lanes else (along, across)
    return space, [first | {"width": 16, "parts": 1}, second, {"poles": 2}, {"parts": 16}]


@tunable(_vector_poles_knobs)
def vector_poles(s: Schedule, *, width: int, poles: int, parts: int, across: bool = False) -> Schedule:
    """A group sums for `poles` poles at once, with vectors along the points, which `parts` groups may share.

    Vectors that lie `across` the poles need no shuffles in the sum. `poles` then counts vectors.
    """
    tiled, summed = ("j_vector", "l") if across else ("j", "l_vector")
    s = in_vectors(s, "j" if across else "l", width).split(tiled, poles, outer="g.0", inner="ilp").tag(b="g.1")
    if parts > 1:
        s = on_groups(s.split(summed, blocks_of(s.extent(summed), parts)), f"{summed}_outer", 2)
    return s.precompute("w") if across else s.precompute("z").precompute("g")


def _grouped_knobs(s: Schedule) -> Knobs:
    n, outputs = s.extent("j"), s.extent("b") * s.extent("l")
    space = Space(
        block=group_sizes(s, _BLOCKS, s.extent("l") * blocks_of(n, 2)),
        terms=up_to([2, 4, 8, 16, 32, 64, 128], n),
        points=up_to([1, 2, 4], blocks_of(s.extent("l"), _BLOCKS[0])),
        stage=[False, True],
    )
    # Items share a sum only where the outputs are too few to fill the device.
    terms = blocks_of(n * outputs, 2048 * s.device.compute_units)
    return space, [{"block": 256, "terms": terms, "points": 2, "stage": True}, {"points": 4}, {"stage": False}]


@tunable(_grouped_knobs)
def grouped(s: Schedule, *, block: int, terms: int, points: int, stage: bool) -> Schedule:
    """Groups of `block` items. An item sums `terms` poles at a time for `points` points, and the group adds up.

    `stage` puts the poles in local memory. Where `terms` covers all the poles, each item has whole sums to itself.
    """
    sharers = 1 if terms >= min(s.extent("j"), 128) else min(blocks_of(s.extent("j"), terms), block // _LEAST_POINTS)
    s = s.split("l", block // max(sharers, 1), names="rows,item", inner="l.0").tag(b="g.1")
    s = s.split("rows", points, names="group,point", outer="g.0", inner="ilp").split("j", terms, names="runs,term")
    sweep = "term"
    if sharers > 1:
        s, sweep = s.split("runs", sharers, names="run,sharer", inner="l.1"), "sharer,term"
    s = s.tag(term="unr_hint.4").precompute("z")
    return s.prefetch("v", sweep).prefetch("w", sweep) if stage else s


def _grouped_poles_knobs(s: Schedule) -> Knobs:
    space = Space(
        block=group_sizes(s, _BLOCKS, blocks_of(s.extent("l"), 8)),
        terms=up_to([8, 16, 32, 64, 128], blocks_of(s.extent("l"), _BLOCKS[0])),
        poles=up_to([1, 2, 4], s.extent("j")),
    )
    return space, [{"block": 128, "terms": 128, "poles": 2}, {"poles": 4}, {"block": 256, "terms": 32}]


@tunable(_grouped_poles_knobs)
def grouped_poles(s: Schedule, *, block: int, terms: int, poles: int) -> Schedule:
    """Each of `block` items sums `terms` points for `poles` poles. Then the group adds up, and then the groups."""
    s = s.split("j", poles, outer="g.0", inner="ilp").tag(b="g.1").split("l", block, names="turns,item", inner="l.0")
    if s.extent("turns") > terms:
        s = on_groups(s.split("turns", terms, names="part,turn"), "part", 2)
    return s.precompute("z").precompute("g")
