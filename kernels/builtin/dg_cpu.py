"""DG operators on CPUs: the lanes of a vector are elements."""

import math
from typing import Any

from loopwright.kernels.builtin.dg_factors import Operator
from loopwright.kernels.common import up_to
from loopwright.kernels.planning.blocks import Knobs, blocks_of, is_far, near_bytes, tunable, widths
from loopwright.kernels.planning.tiles import best_tiles, fits, runs_along
from loopwright.transforms.schedule import Schedule
from loopwright.transforms.space import Space
from loopwright.transforms.steps.caches import LINE_BYTES

_STREAMED = ("jac", "vec", "result")

_FOLLOWED_ROWS = 24
"""A CPU follows about so many rows of memory at once by itself."""


def _knobs(s: Schedule) -> Knobs:
    operator, itemsize = Operator.of(s), s.dtype("vec").itemsize
    width, row_bytes = widths(s, "vec", operator.element)[-1], s.extent(operator.element) * itemsize
    count, is_last = blocks_of(s.extent(operator.element), width), runs_along(s, "vec", operator.element)
    tiles = best_tiles(s.device, s.extent("i"), count, copies=operator.copies, tallest=12)
    height = operator.copies * s.extent("i")
    strip_bytes = math.prod(map(s.extent, operator.summed.split(","))) * width * itemsize
    is_large = is_last and is_far(s.device, height * row_bytes)
    space = Space(
        width=[width],
        rows=sorted({rows for rows, _ in tiles[:8]}),
        vectors=sorted({vectors for _, vectors in tiles[:8]}),
        strips=up_to([2, 8, 16, 32, 64, 128], count // s.device.compute_units),
        pack=[True] if operator.before else [False, True],
        ahead=[0, 1, 2, 4],
        across=[False, True][: 1 + is_last],
        bypass=[False, True][: 1 + is_large],
    ).where(lambda rows, vectors: fits(s.device, operator.copies * rows, vectors))
    space = space.where(
        lambda across, pack, strips, vectors: (
            not (across and pack) or strips * vectors * strip_bytes <= s.device.private_bytes // 2
        )
    )

    # Rows that lie a multiple of 512 bytes apart crowd into a few sets of the first-level cache.
    pack = row_bytes % 512 == 0 or s.extent("j") > 64 or not is_last
    first, *others = ({"rows": rows, "vectors": vectors} for rows, vectors in tiles[:3])
    down: dict[str, Any] = {"width": width, "strips": 8, "pack": pack, "ahead": 1, "across": False, "bypass": False}
    strips = min(max(near_bytes(s.device) // 2 // (first["vectors"] * strip_bytes), 16), 64)
    across = down | {"strips": strips, "pack": True, "ahead": 0, "across": True}
    has_many_rows = is_large and height + s.extent("j") > _FOLLOWED_ROWS
    wishes = [across, down, across | {"ahead": 4}] if has_many_rows else [down, across]
    wishes[1:1] = [down | {"bypass": True}] * (row_bytes % LINE_BYTES == 0)
    wishes.append(down | {"pack": not pack})
    return space, [*(first | wish for wish in wishes), *others]


@tunable(_knobs)
def vector(
    s: Schedule,
    *,
    width: int,
    rows: int,
    vectors: int,
    strips: int,
    pack: bool,
    ahead: int,
    across: bool = False,
    bypass: bool = False,
) -> Schedule:
    """A register tile of `rows` nodes by `vectors` vectors of elements. A work-group takes `strips` strips of those.

    The tile goes down each strip, or `across` them all, which touches fewer rows at a time. `pack` copies `vec` first,
    the caches look `ahead` strips ahead, and the result may `bypass` them.
    """
    operator, arrays = Operator.of(s), [name for name in s._knl.arg_dict if name in _STREAMED]
    s = operator.hoisted(s).split(operator.element, width, names="vector,lane").vectorize("lane")
    s = s.split("vector", vectors, names="strips,column", inner="ilp")
    s = s.split("strips", strips, names="group,strip", outer="g.0").register_tile(i=rows)
    s = operator.shared(s.reorder("i_outer,strip" if across else "strip,i_outer").reorder(operator.summed))
    block, summed = ["strip"] * across, operator.summed.split(",")
    if operator.before:
        s = s.precompute(operator.before, [*block, *summed, "column", "lane"], name="scaled")
        # The divergence reads each row of `vec` once for each r.
        order = summed[::-1] if operator.before == "x" else summed
        s = s.reorder([f"scaled_{iname}" for iname in (*order, "strip")]) if across else s
    elif pack:
        s = s.pack("vec", [*block, "j", "column", "lane"], order=["j", *block, "column", "lane"])
    arrays = [name for name in arrays if (not bypass if name == "result" else not (across and pack))]
    s = s.bypass_cache("result") if bypass else s
    return s.look_ahead(arrays, "strip", ahead) if ahead and arrays else s
