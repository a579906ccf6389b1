"""Cauchy multiplies, the kernels of S4 state-space models, and their gradients."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from loopwright.kernels.builtin import cauchy_recipes as recipes
from loopwright.kernels.common import maths, normal
from loopwright.kernels.problem import Problem
from loopwright.kernels.registry import library

_BLOCK_VALUES = 1 << 15

# One real division for each fraction, which the products need not wait for.
# It holds while the squared distance to a pole is a normal number.
_RULES = """
    weight(d) := 1 / (real(d)*real(d) + imag(d)*imag(d))
    over(top, d) := (top * conj(d)) * weight(d)
    over_square(top, d) := (((top * conj(d)) * conj(d)) * weight(d)) * weight(d)
"""


def _cauchy(name: str, *, is_symmetric: bool, is_backward: bool) -> Callable[[Callable[[], str]], object]:
    """Register a kernel from its statements."""

    def register(statements: Callable[[], str]) -> object:
        def sized(*, batch: int = 64, n: int = 32, length: int = 16384, dtype: str = "complex64") -> Problem:
            sizes = {"batch": batch, "n": n, "length": length}
            poles, points = ("batch", "n"), ("batch", "length")
            shapes: dict[str, tuple[str, ...]] = {"v": poles, "z": ("length",), "w": poles}
            shapes |= {"g": points, "dv": poles, "dw": poles} if is_backward else {"out": points}
            inputs = {key: tuple(map(sizes.__getitem__, shapes[key])) for key in "vzwg" if key in shapes}
            loops = {"b": "batch", "j": "n", "l": "length"}
            return Problem(
                kernel=maths(name.replace("-", "_"), loops, _RULES + statements(), shapes, dtype),
                sizes=sizes,
                # For each fraction: 6 for the distance and its weight, then 10 forward and 18 backward.
                flops=(24 if is_backward else 16) * (1 + is_symmetric) * batch * n * length,
                bytes=np.dtype(dtype).itemsize * ((4 if is_backward else 2) * batch * n + (1 + batch) * length),
                make_inputs=functools.partial(_inputs, inputs, dtype),
                compute=functools.partial(_backward if is_backward else _forward, is_symmetric),
                cpu_recipes=(recipes.vector_poles if is_backward else recipes.vector,),
                gpu_recipes=(recipes.grouped_poles if is_backward else recipes.grouped,),
            )

        sized.__doc__ = statements.__doc__
        return library(name, dtype=("complex64", "complex128"))(sized)

    return register


@_cauchy("cauchy", is_symmetric=False, is_backward=False)
def cauchy() -> str:
    """Cauchy multiply: out = sum_n v/(z-w)"""
    return "out[b,l] = sum(j, over(v[b,j], z[l] - w[b,j]))"


@_cauchy("cauchy-sym", is_symmetric=True, is_backward=False)
def cauchy_sym() -> str:
    """With conjugate pairs of poles: out = sum_n v/(z-w) + v*/(z-w*)"""
    # Merging the two fractions would lose accuracy near the poles.
    return "out[b,l] = sum(j, over(v[b,j], z[l] - w[b,j]) + over(conj(v[b,j]), z[l] - conj(w[b,j])))"


@_cauchy("cauchy-backward", is_symmetric=False, is_backward=True)
def cauchy_backward() -> str:
    """Gradients of cauchy: dv = sum_l g/(z-w)*, dw = v* sum_l g/((z-w)*)^2"""
    return """
        near(bb, jj, ll) := conj(z[ll] - w[bb,jj])
        dv[b,j] = simul_reduce(sum, l, over(g[b,l], near(b,j,l)))
        dw[b,j] = conj(v[b,j]) * simul_reduce(sum, l, over_square(g[b,l], near(b,j,l)))
    """


@_cauchy("cauchy-sym-backward", is_symmetric=True, is_backward=True)
def cauchy_sym_backward() -> str:
    """Gradients of cauchy-sym: dv = sum_l g/(z-w)* + g*/(z-w*), dw = v* sum_l g/((z-w)*)^2 + g*/(z-w*)^2"""
    return """
        near(bb, jj, ll) := conj(z[ll] - w[bb,jj])
        far(bb, jj, ll) := z[ll] - conj(w[bb,jj])
        squares(bb, jj, ll) := over_square(g[bb,ll], near(bb,jj,ll)) + over_square(conj(g[bb,ll]), far(bb,jj,ll))
        dv[b,j] = simul_reduce(sum, l, over(g[b,l], near(b,j,l)) + over(conj(g[b,l]), far(b,j,l)))
        dw[b,j] = conj(v[b,j]) * simul_reduce(sum, l, squares(b,j,l))
    """


def _inputs(shapes: dict[str, tuple[int, ...]], dtype: str, rng: np.random.Generator) -> dict[str, Any]:
    """As in a stable model, the poles lie to the left of the imaginary axis and the points do not."""
    inputs = normal(shapes, dtype)(rng)
    inputs["w"].real = -0.25 - np.abs(inputs["w"].real)
    inputs["z"].real = np.abs(inputs["z"].real)
    return inputs


def _inverses(z: np.ndarray, poles: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
    """``1/(z - pole)`` as (poles, points), for a few points at a time."""
    count = max(1, _BLOCK_VALUES // len(poles))
    for start in range(0, len(z), count):
        distances = z[start : start + count] - poles[:, None]
        yield slice(start, start + count), np.reciprocal(distances, out=distances)


def _forward(is_symmetric: bool, *, v: np.ndarray, z: np.ndarray, w: np.ndarray) -> dict[str, np.ndarray]:
    if is_symmetric:
        v, w = np.hstack([v, v.conj()]), np.hstack([w, w.conj()])
    out = np.empty((len(v), len(z)), np.complex128)
    for b, poles in enumerate(w):
        for some, inverses in _inverses(z, poles):
            out[b, some] = v[b] @ inverses
    return {"out": out}


def _backward(
    is_symmetric: bool, *, v: np.ndarray, z: np.ndarray, w: np.ndarray, g: np.ndarray
) -> dict[str, np.ndarray]:
    poles = np.hstack([w, w.conj()]) if is_symmetric else w
    sums = np.zeros((2, *poles.shape), np.complex128)
    for b, row in enumerate(g):
        for some, inverses in _inverses(z, poles[b]):
            sums[0, b] += inverses @ row[some].conj()
            sums[1, b] += np.square(inverses, out=inverses) @ row[some].conj()
    n = w.shape[1]
    dv, squares = sums[..., :n].conj() + (sums[..., n:] if is_symmetric else 0)
    return {"dv": dv, "dw": v.conj() * squares}
