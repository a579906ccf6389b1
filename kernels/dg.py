"""Discontinuous Galerkin operators."""

from __future__ import annotations

import numpy as np

from loopwright.kernels.common import REALS, maths, nearest, normal, up_to
from loopwright.kernels.problem import Problem
from loopwright.kernels.registry import library
from loopwright.transforms.recipe import recipe
from loopwright.transforms.schedule import Schedule
from loopwright.transforms.space import Space


def _classic_space(s: Schedule) -> Space:
    elements, rows, limit = s.extent("k"), s.extent("i"), s.device.max_group_size
    sizes = [wg for wg in (16, 32, 64, 128, 256, 512) if wg <= min(elements, limit)] or [1]
    space = Space(
        wg=sizes,
        stage=["none", "plain", "transposed", "padded"],
        unroll=[False, True],
        rows_on_items=[False, True],
        stage_mat=[False, True],
    )
    return space.where(lambda wg, rows_on_items: not rows_on_items or wg * rows <= limit)


def _classic_starts(s: Schedule) -> list[dict[str, object]]:
    wg = max(
        (
            wg
            for wg in (1, 16, 32, 64, 128, 256)
            if wg <= min(s.extent("k"), 256 if "nvidia" in s.device.vendor.lower() else 32)
        )
    )
    usual = {"wg": wg, "stage": "plain", "unroll": True, "rows_on_items": False, "stage_mat": False}
    if s.device.kind != "cpu":
        return [usual]
    return [usual | {"stage": "none", "rows_on_items": wg * s.extent("i") <= s.device.max_group_size}]


@recipe(space=_classic_space, starts=_classic_starts)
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


def _vector_space(s: Schedule) -> Space:
    return Space(
        width=[s.device.vector_width(s.dtype("vec"))],
        rows=range(1, 13),
        vectors=[1, 2, 3, 4],
        strips=[1, 4, 16, 64],
        pack=[False, True],
    )


@recipe(space=_vector_space)
def vector(s: Schedule, *, width: int, rows: int, vectors: int, strips: int, pack: bool) -> Schedule:
    """A register tile of `rows` by `vectors` vectors of elements."""
    s = s.split("k", width, names="vector,lane").vectorize("lane")
    s = s.split("vector", vectors, names="strip,column", inner="ilp")
    s = s.split("strip", strips, names="group,panel", outer="g.0")
    s = s.register_tile(i=rows)
    if pack:
        return s.reorder("panel", "i_outer").pack("vec", "j,column,lane")
    return s.reorder("i_outer", "panel")


@library("dg-diff", dtype=REALS)
def dg_diff(*, elements: int = 100_000, nodes_in: int = 35, nodes_out: int = 35, dtype: str = "float32") -> Problem:
    """DG differentiation: result[i,k] = sum_j mat[i,j] vec[j,k]"""
    shapes = {"mat": (nodes_out, nodes_in), "vec": (nodes_in, "elements"), "result": (nodes_out, "elements")}
    return Problem(
        kernel=maths(
            "dg_diff",
            {"i": nodes_out, "j": nodes_in, "k": "elements"},
            "result[i,k] = sum(j, mat[i,j] * vec[j,k])",
            shapes,
            dtype,
        ),
        sizes={"elements": elements},
        flops=2 * nodes_in * nodes_out * elements,
        bytes=np.dtype(dtype).itemsize * ((nodes_in + nodes_out) * elements + nodes_in * nodes_out),
        make_inputs=normal({"mat": (nodes_out, nodes_in), "vec": (nodes_in, elements)}, dtype),
        compute=lambda mat, vec: {"result": mat @ vec},
        cpu_recipes=(vector, classic),
        gpu_recipes=(classic, vector),
    )
