"""DG operators on work-groups: each work-item takes its own elements."""

from loopwright.kernels.builtin.dg_factors import Operator
from loopwright.kernels.planning.blocks import Knobs, blocks_of, group_sizes, tunable
from loopwright.kernels.planning.tiles import runs_along
from loopwright.transforms.schedule import Schedule
from loopwright.transforms.space import Space


def _classic_knobs(s: Schedule) -> Knobs:
    elements, rows, limit = s.extent("k"), s.extent("i"), s.device.max_group_size
    space = Space(
        wg=[wg for wg in (16, 32, 64, 128, 256, 512) if wg <= min(elements, limit)] or [min(elements, limit)],
        stage=["none", "plain", "transposed", "padded"],
        unroll=[False, True],
        rows_on_items=[False, True],
        stage_mat=[False, True],
    ).where(lambda wg, rows_on_items: not rows_on_items or wg * rows <= limit)
    wg = 256 if "nvidia" in s.device.vendor.lower() else 32
    usual = {"wg": wg, "stage": "plain", "unroll": True, "rows_on_items": False, "stage_mat": False}
    return space, [usual | {"stage": "none", "rows_on_items": True} if s.device.kind == "cpu" else usual]


@tunable(_classic_knobs)
def classic(s: Schedule, *, wg: int, stage: str, unroll: bool, rows_on_items: bool, stage_mat: bool) -> Schedule:
    """One work-item for each element, with the group's part of `vec` in local memory."""
    s = s.split("k", wg, outer="g.0", inner="l.0", slabs=(0, int(s.extent("k") % wg != 0)))
    if rows_on_items:
        s = s.tag(i="l.1")
    if stage != "none":
        s = s.prefetch("vec", "j,k_inner", transpose=stage != "plain", pad=int(stage == "padded"))
    if stage_mat:
        s = s.prefetch("mat", "i,j")
    if unroll:
        s = s.tag(j="unr")
    return s.decouple()


def _tiled_knobs(s: Schedule) -> Knobs:
    operator, nodes = Operator.of(s), s.extent("i")
    itemsize = s.dtype("vec").itemsize
    heights = sorted({blocks_of(nodes, teams) for teams in (1, 2, 3, 4, 5, 6, 8, 12, 16, 24)})
    space = Space(
        wg=group_sizes(s, [16, 32, 64, 128], s.extent(operator.element)),
        width=[1, 2, 4][: 3 if itemsize == 4 else 2],
        rows=heights,
        stage=[True] if operator.before else [False, True],
        stage_mat=["none", "plain", "transposed"],
        unroll=[1, 4, 128],
    )
    space = space.where(lambda wg, rows: wg * blocks_of(nodes, rows) <= s.device.max_group_size)
    space = space.where(lambda width, rows: operator.copies * rows * width * itemsize <= 320 or rows == heights[0])
    is_last = runs_along(s, "vec", operator.element)
    width = 16 // itemsize if is_last and operator.copies == 1 else 2
    wish = {"wg": 32, "width": width, "rows": 5, "stage": True, "stage_mat": "transposed", "unroll": 4}
    return space, [wish, {"wg": 64, "rows": 12 // operator.copies}, {"stage_mat": "none"}, {"width": 1, "rows": nodes}]


@tunable(_tiled_knobs)
def tiled(s: Schedule, *, wg: int, width: int, rows: int, stage: bool, stage_mat: str, unroll: int) -> Schedule:
    """Each work-item holds `rows` nodes of `width` elements. A group has `wg` items for each such set of nodes."""
    operator = Operator.of(s)
    s = operator.hoisted(s).split(operator.element, width, names="vector,lane", inner="vec" if width > 1 else "ilp")
    s = s.split("vector", wg, names="group,item", outer="g.0", inner="l.0")
    s = s.split("i", rows, outer="l.1", inner="ilp")
    if stage_mat != "none":
        sweep = "i_outer,i_inner," + ("r,j" if operator.copies > 1 else operator.summed)
        s = s.prefetch("mat", sweep, transpose=stage_mat == "transposed")
    if operator.before:
        s = s.precompute(operator.before, f"{operator.summed},item,lane", name="scaled")
        s = s.tag(**{f"scaled_{operator.summed[0]}": "unr"}, **{"x": "unr"} if operator.before == "x" else {})
        s = s.split("scaled_j", s.extent("i_outer"), outer="unr_hint.4", inner="l.1")
        s = s.reorder("scaled_j_outer", f"scaled_{operator.summed[0]}")
    elif stage:
        s = s.prefetch("vec", "j,item,lane", width=width)
    return operator.shared(s).tag(j=f"unr_hint.{unroll}")
