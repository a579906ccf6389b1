"""Discontinuous Galerkin operators on tetrahedra."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from loopwright.kernels.builtin import dg_cpu, dg_gpu
from loopwright.kernels.common import REALS, maths, normal
from loopwright.kernels.problem import Problem
from loopwright.kernels.registry import library
from loopwright.transforms.recipe import Recipe

_LAST = "element-last"
_CHOICES: dict[str, Any] = {"layout": (_LAST, "element-first"), "dtype": REALS}
_ORDERS = range(1, 8)


def _nodes(order: int) -> int:
    return math.comb(order + 3, 3)


@library("dg-diff", **_CHOICES)
def dg_diff(
    *, elements: int = 100_000, nodes_in: int = 35, nodes_out: int = 35, layout: str = _LAST, dtype: str = "float32"
) -> Problem:
    """DG differentiation: result[i,k] = sum_j mat[i,j] vec[j,k]"""
    return _operator(
        "dg_diff",
        "{result} = sum(j, {mat} * {vec})",
        {"mat": "ij", "vec": "jk", "result": "ik"},
        {"i": nodes_out, "j": nodes_in, "k": elements},
        2 * nodes_in * nodes_out,
        lambda mat, vec: mat @ vec,
        (layout, dtype),
        cpu=(dg_cpu.vector, dg_gpu.classic),
        gpu=(dg_gpu.tiled, dg_gpu.classic),
    )


@library("dg-grad", order=_ORDERS, **_CHOICES)
def dg_grad(*, elements: int = 100_000, order: int = 4, layout: str = _LAST, dtype: str = "float32") -> Problem:
    """DG gradient: result[x,i,e] = sum_rj jac[x,r,e] mat[r,i,j] vec[j,e]"""
    nodes = _nodes(order)
    return _operator(
        "dg_grad",
        "{result} = sum((r, j), {jac} * {mat} * {vec})",
        {"jac": "xre", "mat": "rij", "vec": "je", "result": "xie"},
        {"x": 3, "r": 3, "i": nodes, "j": nodes, "e": elements},
        6 * nodes * nodes + 18 * nodes,
        lambda jac, mat, vec: np.einsum("xre,rie->xie", jac, mat @ vec),
        (layout, dtype),
    )


@library("dg-div", order=_ORDERS, **_CHOICES)
def dg_div(*, elements: int = 100_000, order: int = 4, layout: str = _LAST, dtype: str = "float32") -> Problem:
    """DG divergence: result[i,e] = sum_xrj jac[x,r,e] mat[r,i,j] vec[x,j,e]"""
    nodes = _nodes(order)
    return _operator(
        "dg_div",
        "{result} = sum((x, r, j), {jac} * {mat} * {vec})",
        {"jac": "xre", "mat": "rij", "vec": "xje", "result": "ie"},
        {"x": 3, "r": 3, "i": nodes, "j": nodes, "e": elements},
        6 * nodes * nodes + 18 * nodes,
        lambda jac, mat, vec: np.tensordot(mat, np.einsum("xre,xje->rje", jac, vec), ((0, 2), (0, 1))),
        (layout, dtype),
    )


@library("dg-lift", order=_ORDERS, **_CHOICES)
def dg_lift(*, elements: int = 100_000, order: int = 4, layout: str = _LAST, dtype: str = "float32") -> Problem:
    """DG lift from the faces: result[i,e] = sum_fj mat[i,f,j] jac[f,e] vec[f,j,e]"""
    nodes, on_face = _nodes(order), math.comb(order + 2, 2)
    return _operator(
        "dg_lift",
        "{result} = sum((f, j), {mat} * {jac} * {vec})",
        {"mat": "ifj", "jac": "fe", "vec": "fje", "result": "ie"},
        {"f": 4, "i": nodes, "j": on_face, "e": elements},
        8 * nodes * on_face + 8 * nodes,
        lambda mat, jac, vec: np.tensordot(mat, jac[:, None] * vec),
        (layout, dtype),
    )


def _operator(
    name: str,
    statement: str,
    indices: Mapping[str, str],
    lengths: Mapping[str, int],
    flops: int,
    compute: Callable[..., np.ndarray],
    options: tuple[str, str],
    cpu: tuple[Recipe, ...] = (dg_cpu.vector,),
    gpu: tuple[Recipe, ...] = (dg_gpu.tiled,),
) -> Problem:
    """`indices` and `compute` have the element last, as has `lengths`. `flops` are for one element."""
    (layout, dtype), element = options, list(lengths)[-1]
    nodal = () if layout == _LAST else ("vec", "result")
    indices = {array: axes[:-2] + axes[:-3:-1] if array in nodal else axes for array, axes in indices.items()}
    loops: dict[str, int | str] = {**lengths, element: "elements"}
    shapes = {array: tuple(lengths[axis] for axis in axes) for array, axes in indices.items()}

    def swapped(array: str, values: np.ndarray) -> np.ndarray:
        return values.swapaxes(-1, -2) if array in nodal else values

    return Problem(
        kernel=maths(
            name,
            loops,
            statement.format(**{array: f"{array}[{','.join(axes)}]" for array, axes in indices.items()}),
            {array: tuple(loops[axis] for axis in axes) for array, axes in indices.items()},
            dtype,
        ),
        sizes={"elements": lengths[element]},
        flops=flops * lengths[element],
        bytes=np.dtype(dtype).itemsize * sum(map(math.prod, shapes.values())),
        make_inputs=normal({array: shape for array, shape in shapes.items() if array != "result"}, dtype),
        compute=lambda **given: {"result": swapped("result", compute(**{k: swapped(k, v) for k, v in given.items()}))},
        cpu_recipes=cpu,
        gpu_recipes=gpu,
        tensor_recipes=(dg_gpu.tensor,),
    )
