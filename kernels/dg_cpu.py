"""DG operators on CPUs: the lanes of a vector are elements."""

from __future__ import annotations

from loopwright.kernels.blocks import Knobs, blocks_of, tunable, widths
from loopwright.kernels.common import up_to
from loopwright.kernels.dg_factors import Operator
from loopwright.kernels.tiles import best_tiles, fits, runs_along
from loopwright.transforms.schedule import Schedule
from loopwright.transforms.space import Space

_STREAMED = ("jac", "vec", "result")


def _knobs(s: Schedule) -> Knobs:
    operator = Operator.of(s)
    width = widths(s, "vec", operator.element)[-1]
    count = blocks_of(s.extent(operator.element), width)
    tiles = best_tiles(s, s.extent("i"), count, copies=operator.copies, tallest=12)
    space = Space(
        width=[width],
        rows=sorted({rows for rows, _ in tiles[:8]}),
        vectors=sorted({vectors for _, vectors in tiles[:8]}),
        strips=up_to([2, 8, 32, 128], count // s.device.compute_units),
        pack=[True] if operator.before else [False, True],
        ahead=[0, 1, 2],
    ).where(lambda rows, vectors: fits(s, operator.copies * rows, vectors))

    # Rows that lie a multiple of 512 bytes apart crowd into a few sets of the first-level cache.
    collide = s.extent(operator.element) * s.dtype("vec").itemsize % 512 == 0
    pack = collide or s.extent("j") > 64 or not runs_along(s, "vec", operator.element)
    first, *others = ({"rows": rows, "vectors": vectors} for rows, vectors in tiles[:3])
    return space, [first | {"width": width, "strips": 8, "pack": pack, "ahead": 1}, {"pack": not pack}, *others]


@tunable(_knobs)
def vector(s: Schedule, *, width: int, rows: int, vectors: int, strips: int, pack: bool, ahead: int) -> Schedule:
    """A register tile of `rows` nodes by `vectors` vectors of elements. A work-group takes `strips` strips of those.

    `pack` copies each strip of `vec` first, and the caches look `ahead` strips ahead.
    """
    operator, arrays = Operator.of(s), [name for name in s.kernel.default_entrypoint.arg_dict if name in _STREAMED]
    s = operator.hoisted(s).split(operator.element, width, names="vector,lane").vectorize("lane")
    s = s.split("vector", vectors, names="strips,column", inner="ilp")
    s = s.split("strips", strips, names="group,strip", outer="g.0")
    s = operator.shared(s.register_tile(i=rows).reorder("strip", "i_outer").reorder(operator.summed))
    if operator.before:
        s = s.precompute(operator.before, f"{operator.summed},column,lane", name="scaled")
    elif pack:
        s = s.pack("vec", "j,column,lane")
    return s.look_ahead(arrays, "strip", ahead) if ahead else s
