"""Kernels with conditions, extremes and integer arithmetic, and those of the other benchmarks, to plant faults in."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import loopy as lp
import numpy as np
from derived_kernels import CASES

import loopwright as lw


class Subject(NamedTuple):
    name: str
    kernel: Any
    sizes: dict[str, int]
    indices: Callable[..., dict[str, np.ndarray]] | None = None
    """Draws the index arrays, from a random generator and the sizes."""


LINE, ROWS = "{[i]: 0<=i<n}", "{[i,j]: 0<=i<m and 0<=j<n}"

WRITTEN = {
    "huber": (
        LINE,
        "<> d = abs(x[i] - t[i])\ny[i] = delta*(d - 0.5f*delta) if d > delta else 0.5f*d*d",
        "x,t,delta:f4",
    ),
    "hard_swish": (LINE, "y[i] = 0 if x[i] <= -3 else (x[i] if x[i] >= 3 else x[i]*(x[i] + 3)/6)", "x:f4"),
    "softplus": (LINE, "y[i] = x[i] if x[i] > 20 else log1p(exp(x[i]))", "x:f8"),
    "shrink": (LINE, "y[i] = copysign(fmax(abs(x[i]) - level, 0), x[i])", "x,level:f8"),
    "adam": (
        LINE,
        """
        <> g = fmin(fmax(grad[i], -5.0f), 5.0f)
        <> mean = 0.9f*first[i] + 0.1f*g
        <> square = 0.999f*abs(second[i]) + 0.001f*g*g
        new[i] = weight[i] - rate*mean/(sqrt(square) + 1e-4f)
        """,
        "grad,first,second,weight,rate:f4",
    ),
    "minmod": (
        "{[i]: 1<=i<n-1}",
        """
        <> left = u[i] - u[i-1]
        <> right = u[i+1] - u[i]
        slope[i] = 0 if left*right <= 0 else (left if abs(left) < abs(right) else right)
        """,
        "u:f8",
    ),
    "upwind": (
        "{[i,j]: 1<=i<m-1 and 0<=j<n}",
        "new[i,j] = u[i,j] - dt*v[i,j]*((u[i,j] - u[i-1,j]) if v[i,j] > 0 else (u[i+1,j] - u[i,j]))",
        "u,v,dt:f4",
    ),
    "cutoff": (
        ROWS,
        """
        r2(a, b) := (p[a] - q[b])*(p[a] - q[b])
        energy[i] = sum(j, charge[j]/sqrt(r2(i, j)) if r2(i, j) < 6.25 and r2(i, j) > 0 else 0)
        """,
        "p,q,charge:f8",
    ),
    "capped_dense": (ROWS, "y[i] = fmin(fmax(sum(j, w[i,j]*x[j]) + b[i], 0), 60)", "w,x,b:f4"),
    "nan_sum": (ROWS, "total[i] = sum(j, 0 if isnan(x[i,j]) or mask[j] == 0 else x[i,j])", "x:f4 mask:i1"),
    "max_pool": (
        "{[i,j,r,s]: 0<=i<m and 0<=j<n and 0<=r,s<2}",
        "y[i,j] = reduce(max, (r,s), x[2*i+r, 2*j+s])",
        "x:f4",
    ),
    "shortest": ("{[i,j,k]: 0<=i<m and 0<=j,k<n}", "c[i,j] = reduce(min, k, a[i,k] + b[k,j])", "a,b:f4"),
    "saturate": (
        LINE,
        """
        for i
            <int32> s = a[i] + 3*b[i]
            <int16> c = 32767 if s > 32767 else (-32768 if s < -32768 else s)
            y[i] = c
        end
        """,
        "a,b:i2",
    ),
    "in_range": (ROWS, "count[i] = sum(j, 1 if low[i] <= x[i,j] and x[i,j] < high[i] else 0)", "x,low,high:i4"),
    "wide_total": (
        ROWS,
        """
        for i
            <int64> total = 0                  {id=start}
            total = total + x[i,j] // 7        {id=add, dep=start}
            y[i] = total                       {dep=add}
        end
        """,
        "x:i4",
    ),
    "mix_bits": (
        LINE,
        "<uint32> h = (x[i] ^ (x[i] >> 15))*40503\ny[i] = h % 1021 if h % 8 > 3 else h >> 20",
        "x:u4",
    ),
    "alarm": (
        LINE,
        """
        for i
            state[i] = 0                       {id=calm}
            if heat[i] > 90 or load[i] < -40
                state[i] = 1                   {id=warn, dep=calm}
                if heat[i] > 2*load[i] + 400
                    state[i] = 2               {dep=warn}
                end
            end
        end
        """,
        "heat,load:f4 state:i4",
    ),
}

LIBRARY = {
    "gemm": {"m": 53, "n": 67, "k": 59},
    "gemv": {"m": 131, "n": 257, "dtype": "float64"},
    "axpy": {"n": 10_007},
    "dot": {"n": 10_007, "dtype": "float64"},
}


def subjects() -> Iterator[Subject]:
    for name, (domain, statements, types) in WRITTEN.items():
        knl = lp.make_kernel(domain, statements, name=name, lang_version=(2018, 2))
        knl = lp.add_dtypes(knl, {names: np.dtype(code) for names, code in (each.split(":") for each in types.split())})
        yield Subject(name, knl, {"m": 61, "n": 83} if "<m" in domain else {"n": 2003})
    for name, case in CASES.items():
        sizes = {key: 3 * value + 4 for key, value in case.small.items()}
        yield Subject(name, case.kernel(name), sizes, case.make)
    for name, settings in LIBRARY.items():
        problem = lw.kernels.get(name, **settings)
        yield Subject(name, problem.kernel, dict(problem.sizes))
