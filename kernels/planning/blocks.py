"""Building blocks that the library's recipes share."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from loopwright.backends.device import Device
from loopwright.kernels.common import up_to
from loopwright.transforms.kernel import summed_loops
from loopwright.transforms.recipe import Params, Recipe
from loopwright.transforms.schedule import Schedule
from loopwright.transforms.space import Space

FETCHES = ("strided", "contiguous", "local")

PAGE_BYTES = 4096
"""A CPU fetches lines unasked from anywhere in the same page."""

_STAGED_TURNS = 4

Knobs = tuple[Space, Sequence[Params]]
"""A space, and wishes for the points to try first. Each wish after the first lists only how it differs from that."""


def tunable(knobs: Callable[[Schedule], Knobs]) -> Callable[[Callable[..., Schedule]], Recipe]:
    """Make a recipe whose starts are the points of its space that lie closest to its wishes."""

    def starts(s: Schedule) -> list[Params]:
        space, wishes = knobs(s)
        points = [_closest(space, {**wishes[0], **wish}) for wish in wishes]
        return [point for at, point in enumerate(points) if point not in points[:at]]

    return lambda function: Recipe(function, space=lambda s: knobs(s)[0], starts=starts)


def _closest(space: Space, wish: Params) -> Params:
    def distance(one: Any, other: Any) -> float:
        if isinstance(other, bool | str):
            return 10.0 * (one != other)
        return math.log((one + 0.5) / (other + 0.5)) ** 2

    snapped = {name: min(values, key=lambda v: distance(v, wish[name])) for name, values in space.axes.items()}
    if snapped in space:
        return snapped
    return min(space, key=lambda point: sum(distance(point[name], value) for name, value in snapped.items()))


def blocks_of(total: int, length: int) -> int:
    """How many blocks of `length` cover `total`."""
    return -(-total // length)


def widths(s: Schedule, array: str, iname: str) -> list[int]:
    """Vector widths for a loop: the device's own last, unless the loop is shorter, and half of it before."""
    widest = up_to((2, 4, 8, 16), min(s.device.vector_width(s.dtype(array)), s.extent(iname)))
    return widest[-2:]


def registers(device: Device) -> int:
    """Vector registers of a CPU core: 16 with AVX2, and 32 with AVX-512 and with NEON."""
    return device.vector_registers or (16 if device.vector_bytes == 32 else 32)


def near_bytes(device: Device) -> int:
    """Half a CPU core's second-level cache, whose size OpenCL drivers give as that of local memory."""
    return min(max((device.core_cache_bytes or device.local_bytes) // 2, 128 << 10), 1 << 20, device.private_bytes // 4)


def is_far(device: Device, nbytes: int) -> bool:
    """Whether so much is well beyond the caches that the cores have to themselves."""
    return nbytes > 4 * near_bytes(device) * device.compute_units


def group_sizes(s: Schedule, sizes: Iterable[int], needed: int) -> list[int]:
    """Those of the ascending `sizes` that the device allows, as far as the first that covers `needed` work-items."""
    limit = min(s.device.max_group_size, s.device.max_group_shape[0])
    return up_to([size for size in sizes if size <= limit] or [limit], needed)


def group_counts(s: Schedule, needed: int) -> list[int]:
    """Numbers of groups for a GPU, from one to many for each multiprocessor, as far as the first to reach `needed`."""
    units = s.device.compute_units
    return up_to(sorted({1, 8, *(units * each for each in (1, 2, 4, 8, 16, 64))}), needed)


def is_summed(s: Schedule, iname: str) -> bool:
    return iname in summed_loops(s._knl)


def on_groups(s: Schedule, iname: str, axis: int) -> Schedule:
    """Give each iteration to a work-group. The loop of a sum takes a second launch."""
    return s.reduce_across_groups(iname, axis) if is_summed(s, iname) else s.tag(**{iname: f"g.{axis}"})


def in_vectors(s: Schedule, iname: str, width: int) -> Schedule:
    """Split a loop into `NAME_vector` and the vector loop `NAME_lane`. A width of 1 gives scalar code."""
    s = s.split(iname, width, names=f"{iname}_vector,{iname}_lane")
    return s.vectorize(f"{iname}_lane") if width > 1 else s


def in_tiles(s: Schedule, iname: str, length: int, tiles: int, *, tag: str = "ilp") -> Schedule:
    """Split a loop in three: `NAME_block`, `tiles` steps `NAME_step`, and `NAME_tile` of `length`, tagged `tag`."""
    s = s.split(iname, length, names=f"{iname}_tiles,{iname}_tile", inner=tag)
    return s.split(f"{iname}_tiles", tiles, names=f"{iname}_block,{iname}_step")


def can_stage(s: Schedule, array: str, elements: int) -> bool:
    """Whether `dealt` has the local memory for a group that takes `elements` at a time, with room for a sum."""
    return (_STAGED_TURNS + 1) * elements * s.dtype(array).itemsize <= s.device.local_bytes


def dealt(
    s: Schedule,
    iname: str,
    groups: int,
    items: int,
    *,
    fetch: str,
    width: int = 1,
    staged: Sequence[str],
    axis: int = 0,
) -> Schedule:
    """Share a loop out among `groups` by `items` work-items, which load `width` elements at a time.

    With `fetch="strided"` item t of T takes t, t + T and so on. With `"contiguous"` each takes one chunk. With
    `"local"` each takes short runs, of which the group first copies the arrays `staged` into local memory together.
    """
    if fetch == "contiguous":
        s = s.chunks(iname, groups, items, multiple=width, axis=axis)
    else:
        s = s.grid_stride(iname, groups, items, block=width * (_STAGED_TURNS if fetch == "local" else 1), axis=axis)
    if fetch == "local":
        for array in staged:
            s = s.prefetch(array, [f"{iname}_item"] * (items > 1) + [f"{iname}_inner"], width=width)
    return in_vectors(s, f"{iname}_inner", width) if width > 1 else s
