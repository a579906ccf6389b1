"""Recipes for the kernels that stream through memory. The loop i runs over a vector or rows, and j over columns."""

from loopwright.kernels.common import up_to
from loopwright.kernels.planning.blocks import (
    FETCHES,
    Knobs,
    blocks_of,
    can_stage,
    dealt,
    group_counts,
    group_sizes,
    in_vectors,
    is_far,
    is_summed,
    on_groups,
    tunable,
    widths,
)
from loopwright.transforms.schedule import Schedule
from loopwright.transforms.space import Space
from loopwright.transforms.steps.caches import LINE_BYTES

_GROUP_BYTES = 128 << 10
"""Less work than this does not pay for waking another core."""


def _arrays(s: Schedule, rank: int) -> list[str]:
    return [arg.name for arg in s._knl.args if len(getattr(arg, "shape", ())) == rank]


def _cpu_axes(s: Schedule, along: str, values: int) -> dict[str, list[int]]:
    units = s.device.compute_units
    worthwhile = blocks_of(values * s.dtype("out").itemsize, _GROUP_BYTES)
    return {
        "width": widths(s, "out", along),
        "groups": up_to(sorted({1, units, 4 * units, 16 * units, 64 * units}), worthwhile),
        "ahead": [0, 512, 1024, 2048],
    }


def _bypasses(s: Schedule, along: str, values: int) -> list[bool]:
    """Writing past the caches is never the first start: at some distances between the streams it is far slower."""
    return [False, True] if not is_summed(s, along) and is_far(s.device, values * s.dtype("out").itemsize) else [False]


def _by_lines(s: Schedule, iname: str, width: int) -> Schedule:
    """Split a loop into `NAME_line`, and a cache line of vectors inside that."""
    vectors = max(1, LINE_BYTES // (width * s.dtype("out").itemsize))
    return in_vectors(s, iname, width).split(
        f"{iname}_vector", vectors, names=f"{iname}_line,{iname}_tile", inner="ilp"
    )


def _hinted(s: Schedule, arrays: list[str], iname: str, ahead: int, bypass: bool = False) -> Schedule:
    if bypass:
        s, arrays = s.bypass_cache("out"), [name for name in arrays if name != "out"]
    return s.look_ahead(arrays, iname, ahead // LINE_BYTES) if ahead else s


def _streamed_knobs(s: Schedule) -> Knobs:
    bypass = _bypasses(s, "i", s.extent("i"))
    space = Space(**_cpu_axes(s, "i", s.extent("i")), streams=[1, 2, 4, 8], bypass=bypass)
    # Each is a way to keep more cache lines in flight, and one is enough.
    space = space.where(lambda streams, ahead: streams == 1 or ahead == 0)
    usual = {"width": 16, "groups": 16 * s.device.compute_units, "streams": 4, "ahead": 0, "bypass": False}
    return space, [usual, {"bypass": bypass[-1]}, {"streams": 1, "ahead": 2048}, {"streams": 2}]


@tunable(_streamed_knobs)
def streamed(s: Schedule, *, width: int, groups: int, streams: int, ahead: int, bypass: bool = False) -> Schedule:
    """Each group walks `streams` contiguous chunks side by side, and asks for memory `ahead` bytes early.

    The output may `bypass` the caches.
    """
    s = _by_lines(s, "i", width)
    s = s.split("i_line", blocks_of(s.extent("i_line"), groups * streams), names="chunk,step")
    s = s.split("chunk", streams, names="group,stream", inner="ilp")
    return _hinted(on_groups(s, "group", 0), _arrays(s, 1), "step", ahead, bypass)


def _rows_knobs(s: Schedule) -> Knobs:
    values = s.extent("i") * s.extent("j")
    bypass = _bypasses(s, "j", values)
    space = Space(**_cpu_axes(s, "j", values), rows=up_to([1, 2, 4, 8], s.extent("i")), bypass=bypass)
    rows = 8 if is_summed(s, "j") else 4
    usual = {"width": 16, "groups": 16 * s.device.compute_units, "rows": rows, "ahead": 0, "bypass": False}
    hinted, past = {"ahead": 1024}, {"bypass": bypass[-1]}
    # Where rows start off a cache line, half of the narrower vectors stay within one.
    narrow = hinted | {"width": space.axes["width"][0]}
    return space, [usual, past, hinted, past | {"rows": rows // 4}, {"rows": rows // 2}, narrow]


@tunable(_rows_knobs)
def along_rows(s: Schedule, *, width: int, groups: int, rows: int, ahead: int, bypass: bool = False) -> Schedule:
    """Each group walks `rows` rows side by side. Rows are cut too if there are too few for `groups`."""
    s = _by_lines(s, "j", width).split("i", rows, names="tiles,row", inner="ilp")
    tiles = s.extent("tiles")
    s = s.split("tiles", blocks_of(tiles, groups), names="group,tile", outer="g.0")
    along = "j_line"
    if (parts := groups // tiles) > 1:
        s = s.split(along, blocks_of(s.extent(along), parts), names="part,step")
        s, along = on_groups(s, "part", 1), "step"
    return _hinted(s.reorder("tile", along), _arrays(s, 2), along, ahead, bypass)


def _columns_knobs(s: Schedule) -> Knobs:
    space = Space(
        **_cpu_axes(s, "j", s.extent("i") * s.extent("j")),
        rows=up_to([2, 4, 8], s.extent("i")),
        panel=up_to([16 << 10, 64 << 10], s.extent("j") * s.dtype("out").itemsize),
    )
    usual = {"width": 16, "groups": 16 * s.device.compute_units, "rows": 8, "ahead": 0, "panel": 64 << 10}
    return space, [usual, {"ahead": 1024}, {"groups": s.device.compute_units}, {"rows": 4}, {"panel": 16 << 10}]


@tunable(_columns_knobs)
def down_columns(s: Schedule, *, width: int, groups: int, rows: int, panel: int, ahead: int) -> Schedule:
    """Each group adds `rows` rows at a time to `panel` bytes of sums. Columns are cut too if the panels are few."""
    s = _by_lines(s, "j", width).split("i", rows, names="tiles,row", inner="unr")
    panels = blocks_of(s.extent("j_line"), panel // LINE_BYTES)
    s = s.split("j_line", blocks_of(s.extent("j_line"), panels), names="panel,step", outer="g.0")
    down = "tiles"
    if (parts := groups // panels) > 1:
        s = s.split(down, blocks_of(s.extent(down), parts), names="part,tile")
        s, down = on_groups(s, "part", 1), "tile"
    return _hinted(s.reorder(down, "step", "row"), ["a"], "step", ahead)


def _gpu_widths(s: Schedule, iname: str) -> list[int]:
    return up_to([1, 2, 4], min(s.extent(iname), 16 // s.dtype("out").itemsize))


def _spread_knobs(s: Schedule) -> Knobs:
    n = s.extent("i")
    space = Space(
        width=_gpu_widths(s, "i"),
        items=group_sizes(s, [64, 128, 256, 512, 1024], n),
        groups=group_counts(s, blocks_of(n, 64)),
        fetch=FETCHES,
    )
    space = space.where(lambda width, items, fetch: fetch != "local" or can_stage(s, "out", 2 * width * items))
    units = s.device.compute_units
    usual = {"width": 4, "items": 256, "groups": min(8 * units, blocks_of(n, 1024)), "fetch": "strided"}
    return space, [usual, {"width": 1}, {"groups": 64 * units}]


@tunable(_spread_knobs)
def spread(s: Schedule, *, width: int, items: int, groups: int, fetch: str) -> Schedule:
    """A grid of `groups` by `items` shares the vector out."""
    inputs = [name for name in _arrays(s, 1) if name != "out"]
    return dealt(s, "i", groups, items, fetch=fetch, width=width, staged=inputs)


def _grid_space(s: Schedule, **axes: list[int]) -> Space:
    space = Space(
        width=_gpu_widths(s, "j"),
        items=group_sizes(s, [16, 32, 64, 128, 256], s.extent("j")),
        rows=up_to([1, 2, 4, 8, 16], s.extent("i")),
        **axes,
        fetch=FETCHES,
    )
    space = space.where(lambda items, rows: items * rows <= min(s.device.max_group_size, 1024))
    return space.where(
        lambda width, items, rows, fetch: fetch != "local" or can_stage(s, "out", 2 * width * items * rows)
    )


def _spread_rows_knobs(s: Schedule) -> Knobs:
    m, n, units = s.extent("i"), s.extent("j"), s.device.compute_units
    space = _grid_space(s, groups=group_counts(s, m), parts=up_to([1, 4, 16, 64], blocks_of(n, 64)))
    items = min(blocks_of(n, 16), 128)
    rows = 256 // max(items, 16)
    usual = {
        "width": 4,
        "items": items,
        "rows": rows,
        "groups": min(16 * units, blocks_of(m, rows)),
        "fetch": "strided",
    }
    return space, [usual | {"parts": max(1, 4 * units * rows // m)}, {"width": 1}, {"items": 32, "rows": 8}]


@tunable(_spread_rows_knobs)
def spread_rows(s: Schedule, *, width: int, items: int, rows: int, groups: int, parts: int, fetch: str) -> Schedule:
    """Groups of `rows` by `items`: `groups` of them down the rows, and `parts` along each row."""
    staged = ["x"] if is_summed(s, "j") else ["y"] if _arrays(s, 1) else ["a", "b"]
    s = s.grid_stride("i", groups, rows, axis=1)
    return dealt(s, "j", parts, items, fetch=fetch, width=width, staged=staged)


def _spread_columns_knobs(s: Schedule) -> Knobs:
    m, n, units = s.extent("i"), s.extent("j"), s.device.compute_units
    space = _grid_space(s, parts=up_to([1, 4, 16, 64, 256], blocks_of(m, 16)))
    usual = {"width": 4, "items": 32, "rows": 8, "parts": blocks_of(8 * units, blocks_of(n, 128)), "fetch": "strided"}
    return space, [usual, {"width": 1}, {"items": 128, "rows": 1}]


@tunable(_spread_columns_knobs)
def spread_columns(s: Schedule, *, width: int, items: int, rows: int, parts: int, fetch: str) -> Schedule:
    """An item for each `width` columns. `parts` groups of `rows` such items share the sum down each column."""
    s = in_vectors(s, "j", width).split("j_vector", items, outer="g.0", inner="l.0")
    return dealt(s, "i", parts, rows, fetch=fetch, staged=["x"], axis=1)
