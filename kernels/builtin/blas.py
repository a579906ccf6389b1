"""The vector and matrix-vector kernels of BLAS. Memory bounds them all."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from loopwright.kernels.builtin import blas_recipes as recipes
from loopwright.kernels.common import REALS, maths, normal
from loopwright.kernels.problem import Problem
from loopwright.kernels.registry import library
from loopwright.transforms.recipe import Recipe

_VECTOR, _MATRIX = ("n",), ("m", "n")


def _problem(
    name: str,
    statement: str,
    sizes: Mapping[str, int],
    arguments: Mapping[str, tuple[str, ...] | None],
    dtype: str,
    *,
    flops: int,
    compute: Callable[..., Any],
    families: tuple[Recipe, Recipe],
) -> Problem:
    """The loop i runs over a vector or over rows, and j over columns. Only the largest arrays count as traffic."""
    inputs = {key: axes for key, axes in arguments.items() if key != "out"}
    shapes = {key: tuple(sizes[axis] for axis in axes) if axes else None for key, axes in inputs.items()}
    largest = [key for key, axes in arguments.items() if axes == tuple(sizes)]
    return Problem(
        kernel=maths(name, dict(zip("ij", sizes, strict=False)), statement, arguments, dtype),
        sizes=sizes,
        flops=flops,
        bytes=len(largest) * math.prod(sizes.values()) * np.dtype(dtype).itemsize,
        metric="GB/s",
        make_inputs=normal(shapes, dtype),
        compute=lambda **given: {"out": np.asarray(compute(**given))},
        cpu_recipes=families[:1],
        gpu_recipes=families[1:],
    )


@library("axpy", dtype=REALS)
def axpy(*, n: int = 10_000_000, dtype: str = "float32") -> Problem:
    """Scaled sum of vectors: out = alpha x + y"""
    return _problem(
        "axpy",
        "out[i] = alpha * x[i] + y[i]",
        {"n": n},
        {"alpha": None, "x": _VECTOR, "y": _VECTOR, "out": _VECTOR},
        dtype,
        flops=2 * n,
        compute=lambda alpha, x, y: alpha * x + y,
        families=(recipes.streamed, recipes.spread),
    )


@library("dot", dtype=REALS)
def dot(*, n: int = 10_000_000, dtype: str = "float32") -> Problem:
    """Inner product: out = sum x y"""
    return _problem(
        "inner_product",  # `dot` is a function of OpenCL.
        "out = sum(i, x[i] * y[i])",
        {"n": n},
        {"x": _VECTOR, "y": _VECTOR, "out": ()},
        dtype,
        flops=2 * n,
        compute=lambda x, y: x @ y,
        families=(recipes.streamed, recipes.spread),
    )


@library("matrix-add", dtype=REALS)
def matrix_add(*, m: int = 2560, n: int = 2560, dtype: str = "float32") -> Problem:
    """Sum of matrices: out = a + b"""
    return _problem(
        "matrix_add",
        "out[i,j] = a[i,j] + b[i,j]",
        {"m": m, "n": n},
        {"a": _MATRIX, "b": _MATRIX, "out": _MATRIX},
        dtype,
        flops=m * n,
        compute=lambda a, b: a + b,
        families=(recipes.along_rows, recipes.spread_rows),
    )


@library("ger", dtype=REALS)
def ger(*, m: int = 2560, n: int = 2560, dtype: str = "float32") -> Problem:
    """Rank-one update: out = a + alpha x y^T"""
    return _problem(
        "ger",
        "out[i,j] = a[i,j] + alpha * x[i] * y[j]",
        {"m": m, "n": n},
        {"a": _MATRIX, "alpha": None, "x": ("m",), "y": _VECTOR, "out": _MATRIX},
        dtype,
        flops=2 * m * n,
        compute=lambda a, alpha, x, y: a + np.outer(alpha * x, y),
        families=(recipes.along_rows, recipes.spread_rows),
    )


@library("gemv", layout=("n", "t"), dtype=REALS)
def gemv(*, m: int = 2560, n: int = 2560, layout: str = "n", dtype: str = "float32") -> Problem:
    """Matrix times vector: out = a x, or a^T x"""
    is_plain = layout == "n"
    return _problem(
        "gemv",
        "out[i] = sum(j, a[i,j] * x[j])" if is_plain else "out[j] = sum(i, a[i,j] * x[i])",
        {"m": m, "n": n},
        {"a": _MATRIX, "x": _VECTOR if is_plain else ("m",), "out": ("m",) if is_plain else _VECTOR},
        dtype,
        flops=2 * m * n,
        compute=lambda a, x: a @ x if is_plain else x @ a,
        families=(recipes.along_rows, recipes.spread_rows)
        if is_plain
        else (recipes.down_columns, recipes.spread_columns),
    )
