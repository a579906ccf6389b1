"""Kernels written plainly, each with its inputs, its maths in NumPy, and the loops of its plain mapping."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import loopy as lp
import numpy as np
from pymbolic import evaluate, parse

Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class Case:
    domains: str | list[str]
    statements: str
    shapes: dict[str, str]
    """Arrays are float32 unless `integers` names them."""
    sizes: dict[str, int]
    """No tile divides these."""
    small: dict[str, int]
    reference: Callable[..., Arrays]
    """Takes the inputs in double precision."""
    parallel: str
    """The outermost parallel loop of each nest."""
    integers: tuple[str, ...] = ()
    make: Callable[..., Arrays] | None = None
    """Draws the inputs that are not standard normal."""
    atomic: tuple[str, ...] = field(default=())

    def kernel(self, name: str) -> Any:
        args = [
            lp.GlobalArg(key, np.int32 if key in self.integers else np.float32, shape, for_atomic=key in self.atomic)
            for key, shape in self.shapes.items()
        ]
        return lp.make_kernel(self.domains, self.statements, [*args, ...], name=name, lang_version=(2018, 2))

    def inputs(self, sizes: dict[str, int]) -> Arrays:
        rng = np.random.default_rng(0)
        given = self.make(rng, **sizes) if self.make else {}
        wanted = self.reference.__code__.co_varnames[: self.reference.__code__.co_argcount]
        return given | {
            key: rng.standard_normal(self.shape(key, sizes), np.float32) for key in wanted if key not in given
        }

    def shape(self, name: str, sizes: dict[str, int]) -> tuple[int, ...]:
        return tuple(evaluate(parse(n), sizes) for n in self.shapes[name].split(","))

    def expected(self, inputs: Arrays) -> Arrays:
        return self.reference(**{key: a.astype(float) if a.dtype.kind == "f" else a for key, a in inputs.items()})


def _jacobi(a):
    return {"b": np.pad((a[1:-1, 1:-1] + a[:-2, 1:-1] + a[2:, 1:-1] + a[1:-1, :-2] + a[1:-1, 2:]) / 5, 1)}


def _heat(u):
    inner = (slice(1, -1),) * 3
    around = sum(np.roll(u, shift, axis)[inner] for axis in range(3) for shift in (-1, 1))
    return {"v": np.pad(u[inner] + (around - 6 * u[inner]) / 8, 1)}


def _softmax(x):
    raised = np.exp(x - x.max(1, keepdims=True))
    return {"y": raised / raised.sum(1, keepdims=True)}


def _layer_norm(x, gain, bias):
    return {"y": (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5) * gain + bias}


def _forces(pos, mass):
    rows = []
    for some in np.array_split(pos, 64):
        apart = pos[None] - some[:, None]
        rows.append(np.einsum("ijd,ij->id", apart, mass * ((apart**2).sum(-1) + 0.01) ** -1.5))
    return {"force": np.concatenate(rows)}


def _sparse(rng, n, nnz):
    starts = np.sort(np.concatenate([[0, nnz], rng.integers(0, nnz + 1, n - 1)]))
    rows = np.repeat(np.arange(n), np.diff(starts))
    columns = (rows + rng.integers(-2000, 2000, nnz)) % n
    return {"starts": starts.astype(np.int32), "columns": columns[np.lexsort((columns, rows))].astype(np.int32)}


def _csr(starts, columns, values, x):
    return {"y": np.bincount(np.repeat(np.arange(len(x)), np.diff(starts)), values * x[columns], len(x))}


def _filter(image, weights):
    m, n = image.shape[0] - 4, image.shape[1] - 4
    return {"out": sum(weights[r, s] * image[r : r + m, s : s + n] for r in range(5) for s in range(5))}


CASES = {
    "jacobi_2d": Case(
        "{[i,j]: 1<=i<m-1 and 1<=j<n-1}",
        "b[i,j] = 0.2f * (a[i,j] + a[i-1,j] + a[i+1,j] + a[i,j-1] + a[i,j+1])",
        {"a": "m,n", "b": "m,n"},
        {"m": 1501, "n": 1499},
        {"m": 11, "n": 37},
        _jacobi,
        "i",
    ),
    "heat_3d": Case(
        "{[i,j,k]: 1<=i,j,k<n-1}",
        "v[i,j,k] = u[i,j,k] + 0.125f * (u[i-1,j,k] + u[i+1,j,k] + u[i,j-1,k] + u[i,j+1,k] + u[i,j,k-1] + u[i,j,k+1]"
        " - 6 * u[i,j,k])",
        {"u": "n,n,n", "v": "n,n,n"},
        {"n": 151},
        {"n": 9},
        _heat,
        "i",
    ),
    "atax": Case(
        "{[i,j,p,q]: 0<=i,p<m and 0<=j,q<n}",
        """
        t[i] = sum(j, a[i,j] * x[j])
        y[q] = sum(p, a[p,q] * t[p])
        """,
        {"a": "m,n", "x": "n", "t": "m", "y": "n"},
        {"m": 1901, "n": 2099},
        {"m": 19, "n": 37},
        lambda a, x: {"t": a @ x, "y": a.T @ (a @ x)},
        "i,q",
    ),
    "syrk": Case(
        "{[i,j,k]: 0<=j<=i<n and 0<=k<m}",
        """
        for i, j
            c[i,j] = 1.25f * c[i,j]                           {id=scale}
            for k
                c[i,j] = c[i,j] + 1.5f * a[i,k] * a[j,k]      {dep=scale}
            end
        end
        """,
        {"a": "n,m", "c": "n,n"},
        {"n": 1001, "m": 799},
        {"n": 21, "m": 19},
        lambda a, c: {"c": np.tril(1.25 * c + 1.5 * a @ a.T) + np.triu(c, 1)},
        "i",
    ),
    "covariance": Case(
        "{[d,r,i,j,k]: 0<=d,i,j<m and 0<=r,k<n}",
        """
        mean[d] = sum(r, data[r,d]) / n
        cov[i,j] = sum(k, (data[k,i] - mean[i]) * (data[k,j] - mean[j])) / (n - 1)
        """,
        {"data": "n,m", "mean": "m", "cov": "m,m"},
        {"n": 901, "m": 601},
        {"n": 23, "m": 19},
        lambda data: {"mean": data.mean(0), "cov": np.cov(data.T)},
        "d,i",
    ),
    "softmax": Case(
        "{[i,j,k,l]: 0<=i<m and 0<=j,k,l<n}",
        """
        for i
            <> top = reduce(max, j, x[i,j])
            <> total = sum(k, exp(x[i,k] - top))
            y[i,l] = exp(x[i,l] - top) / total
        end
        """,
        {"x": "m,n", "y": "m,n"},
        {"m": 2001, "n": 1003},
        {"m": 7, "n": 37},
        _softmax,
        "i",
    ),
    "layer_norm": Case(
        "{[i,j,k,l]: 0<=i<m and 0<=j,k,l<n}",
        """
        for i
            <> mean = sum(j, x[i,j]) / n
            <> scale = 1 / sqrt(sum(k, (x[i,k] - mean)**2) / n + 1e-5f)
            y[i,l] = (x[i,l] - mean) * scale * gain[l] + bias[l]
        end
        """,
        {"x": "m,n", "gain": "n", "bias": "n", "y": "m,n"},
        {"m": 3001, "n": 771},
        {"m": 7, "n": 37},
        _layer_norm,
        "i",
    ),
    "n_body": Case(
        "{[i,j]: 0<=i,j<n}",
        """
        for i
            <float32> fx = 0                    {id=fx0}
            <float32> fy = 0                    {id=fy0}
            <float32> fz = 0                    {id=fz0}
            for j
                <> dx = pos[j,0] - pos[i,0]
                <> dy = pos[j,1] - pos[i,1]
                <> dz = pos[j,2] - pos[i,2]
                <> r2 = dx*dx + dy*dy + dz*dz + 0.01f
                <> w = mass[j] / (r2 * sqrt(r2))
                fx = fx + w*dx                  {id=fx, dep=fx0}
                fy = fy + w*dy                  {id=fy, dep=fy0}
                fz = fz + w*dz                  {id=fz, dep=fz0}
            end
            force[i,0] = fx                     {dep=fx}
            force[i,1] = fy                     {dep=fy}
            force[i,2] = fz                     {dep=fz}
        end
        """,
        {"pos": "n,3", "mass": "n", "force": "n,3"},
        {"n": 4099},
        {"n": 37},
        _forces,
        "i",
    ),
    "csr_matvec": Case(
        ["{[i]: 0<=i<n}", "{[j]: first<=j<stop}"],
        """
        for i
            <> first = starts[i]
            <> stop = starts[i+1]
            y[i] = sum(j, values[j] * x[columns[j]])
        end
        """,
        {"starts": "n+1", "columns": "nnz", "values": "nnz", "x": "n", "y": "n"},
        {"n": 50_021, "nnz": 2_500_009},
        {"n": 23, "nnz": 301},
        _csr,
        "i",
        integers=("starts", "columns"),
        make=_sparse,
    ),
    "transpose": Case(
        "{[i,j]: 0<=i<m and 0<=j<n}",
        "b[j,i] = a[i,j]",
        {"a": "m,n", "b": "n,m"},
        {"m": 2003, "n": 1999},
        {"m": 37, "n": 41},
        lambda a: {"b": a.T},
        "i",
    ),
    "batched_8x8": Case(
        "{[e,i,j,k]: 0<=e<n and 0<=i,j,k<8}",
        "c[e,i,j] = sum(k, a[e,i,k] * b[e,k,j])",
        {"a": "n,8,8", "b": "n,8,8", "c": "n,8,8"},
        {"n": 20_011},
        {"n": 5},
        lambda a, b: {"c": a @ b},
        "e",
    ),
    "filter_2d": Case(
        "{[i,j,r,s]: 0<=i<m and 0<=j<n and 0<=r,s<5}",
        "out[i,j] = sum((r,s), weights[r,s] * image[i+r,j+s])",
        {"image": "m+4,n+4", "weights": "5,5", "out": "m,n"},
        {"m": 1201, "n": 1499},
        {"m": 7, "n": 37},
        _filter,
        "i",
    ),
    "histogram": Case(
        ["{[b]: 0<=b<256}", "{[i]: 0<=i<n}"],
        """
        counts[b] = 0                                  {id=clear}
        counts[level[i]] = counts[level[i]] + 1        {dep=clear, atomic}
        """,
        {"level": "n", "counts": "256"},
        {"n": 4_000_037},
        {"n": 3001},
        lambda level: {"counts": np.bincount(level, minlength=256)},
        "b,i",
        integers=("level", "counts"),
        make=lambda rng, n: {"level": rng.integers(0, 256, n, np.int32)},
        atomic=("counts",),
    ),
    "prefix_sum": Case(
        "{[i,j]: 0<=i<m and 1<=j<n}",
        """
        y[i,0] = x[i,0]                  {id=first}
        y[i,j] = y[i,j-1] + x[i,j]       {dep=first}
        """,
        {"x": "m,n", "y": "m,n"},
        {"m": 2001, "n": 1003},
        {"m": 11, "n": 19},
        lambda x: {"y": x.cumsum(1)},
        "i",
    ),
}
