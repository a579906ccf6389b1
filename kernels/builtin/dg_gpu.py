"""DG operators on work-groups: each work-item, or each warp, takes its own elements."""

from loopwright.ir.mma.fragments import QUADS
from loopwright.ir.mma.products import tag_of
from loopwright.ir.storage import WARP
from loopwright.kernels.builtin.dg_factors import Operator
from loopwright.kernels.common import up_to
from loopwright.kernels.planning.blocks import Knobs, blocks_of, group_sizes, tunable
from loopwright.kernels.planning.tensor_cores import MOST_TOTAL_BYTES, rounds_to_tf32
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
    terms, room = s.extent("j"), s.device.local_bytes // s.dtype("vec").itemsize
    space = space.where(
        lambda wg, stage, stage_mat: (stage != "none") * wg * (terms + 1) + stage_mat * rows * terms <= room
    )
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
    terms, room = operator.terms(s), s.device.local_bytes // itemsize
    staged = terms // operator.copies
    least = min(16, 1 << max(room // staged, 1).bit_length() - 1) if operator.before else 16
    space = Space(
        wg=group_sizes(s, [least, 32, 64, 128], s.extent(operator.element)),
        width=[1, 2, 4][: 3 if itemsize == 4 else 2],
        rows=heights,
        stage=[True] if operator.before else [False, True],
        stage_mat=["none", "plain", "transposed"],
        unroll=[1, 4, 128],
    )
    space = space.where(lambda wg, rows: wg * blocks_of(nodes, rows) <= s.device.max_group_size)
    space = space.where(lambda width, rows: operator.copies * rows * width * itemsize <= 320 or rows == heights[0])
    space = space.where(
        lambda wg, width, rows, stage, stage_mat: (
            stage * staged * wg * width + (stage_mat != "none") * terms * blocks_of(nodes, rows) * rows <= room
        )
    )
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


def _tensor_knobs(s: Schedule) -> Knobs:
    operator, device, itemsize = Operator.of(s), s.device, s.dtype("vec").itemsize
    tiles, elements, tf32 = blocks_of(s.extent("i"), QUADS), s.extent(operator.element), rounds_to_tf32(s, "vec")
    # Against bank conflicts, `prefetch` may make the number of rows for each node odd, and lengthen them.
    row_bytes = (operator.terms(s) // s.extent("j") | 1) * (s.extent("j") + 7) * itemsize

    def total_bytes(elements: int, nodes: int) -> int:
        return operator.copies * elements * nodes * itemsize // WARP

    def staged_bytes(nodes: int, stage_mat: bool) -> int:
        return stage_mat * row_bytes * blocks_of(tiles * QUADS, nodes) * nodes

    space = Space(
        elements=up_to([16, 32, 64], elements),
        nodes=sorted({QUADS * min(blocks_of(tiles, passes), 16) for passes in (1, 2, 3, 4, tiles)}),
        warps=up_to([1, 2, 4, 8], blocks_of(elements, 16)),
        turns=up_to([1, 2, 3, 4, 8], blocks_of(elements, 16 * device.compute_units)),
        stage_mat=[False, True],
        resident=[1, 2, 3, 4, 6, 8] if device.target == "cuda" else [0],
        tf32=[tf32],
    )
    space = space.where(lambda elements, nodes: total_bytes(elements, nodes) <= MOST_TOTAL_BYTES)
    space = space.where(
        lambda nodes, stage_mat, resident: (
            (staged_bytes(nodes, stage_mat) + 1024) * max(resident, 1) <= device.local_bytes
        )
    )
    # The gradient's operand is a plain load, so it costs little to take it again for each few nodes.
    nodes = QUADS if operator.copies > 1 else space.axes["nodes"][-1]
    stage_mat = 2 * staged_bytes(nodes, True) <= device.local_bytes
    resident = 4 if total_bytes(16, nodes) + 4 * s.extent("j") * (operator.copies > 1) <= 256 else 2
    usual = {"elements": 16, "nodes": nodes, "warps": 4, "turns": blocks_of(elements, 4 * 64 * device.compute_units)}
    usual |= {"stage_mat": stage_mat, "resident": resident, "tf32": tf32}
    others = [{"elements": 32, "turns": 1, "resident": 2}, {"warps": 8, "turns": 1, "resident": resident // 2}]
    return space, [usual, *others, {"stage_mat": not stage_mat, "turns": 1}]


@tunable(_tensor_knobs)
def tensor(
    s: Schedule, *, elements: int, nodes: int, warps: int, turns: int, stage_mat: bool, resident: int, tf32: bool
) -> Schedule:
    """On tensor cores. Each of `warps` warps takes `elements` straight from memory, for `nodes` results at a time.

    A group goes through `turns` sets of elements with the same copy of `mat`.
    """
    operator = Operator.of(s)
    s = operator.hoisted(s).split(operator.element, elements * warps, names="set,element")
    s = s.split("set", turns, names="group,turn", outer="g.0").split("i", nodes, names="pass,node")
    s = operator.shared(s.reorder("turn", "pass", "element", "node"))
    s = s.mma("element", "node", "j", warps=(warps, 1), tf32=tf32)
    outer = operator.summed.split(",")[:-1]
    step = next(iname for iname in s._order if tag_of(s._knl, iname))
    s = s.prefetch("mat", ["pass", *outer, *["j_outer"] * (step != "j"), step]) if stage_mat else s
    return s.tag(**dict.fromkeys(outer, "unr")).resident_groups(resident)
