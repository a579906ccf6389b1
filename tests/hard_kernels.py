"""Kernels as people write them, each with the same loops in NumPy, for the tests of derived recipes."""

import loopy as lp
import numpy as np
from pymbolic import evaluate

M, N = 11, 37


def kernel(domains, statements, shapes, *extra, order="C"):
    """A shape that begins with `int` is that of an int32 array."""
    args = [
        lp.GlobalArg(name, "int32" if "int" in shape else "float32", shape.removeprefix("int ") or (), order=order)
        for name, shape in shapes.items()
    ]
    return lp.make_kernel(domains, statements, [*args, *extra, ...], name="hard", lang_version=(2018, 2))


def _time_steps(a, b):
    for _ in range(3):
        b[1:-1, 1:-1] = (a[:-2, 1:-1] + a[2:, 1:-1] + a[1:-1, :-2] + a[1:-1, 2:]) / 4
        a[1:-1, 1:-1] = b[1:-1, 1:-1]
    return {"a": a, "b": b}


def _seidel(a):
    for i, j in np.ndindex(M - 1, N - 1):
        a[i + 1, j + 1] = (a[i, j + 1] + a[i + 1, j]) / 2
    return {"a": a}


def _tagged_rows():
    rows = kernel("{[i,j]: 0<=i<m and 0<=j<n}", "y[i] = sum(j, a[i,j]*x[j])", {"a": "m,n", "x": "n", "y": "m"})
    return lp.split_iname(rows, "i", 4, outer_tag="g.0", inner_tag="l.0")


HARD = {
    "atax in one loop": (
        kernel(
            "{[c,i,j,k]: 0<=i<m and 0<=c,j,k<n}",
            """
            y[c] = 0                              {id=clear}
            for i
                t[i] = 0                          {id=start}
                t[i] = t[i] + a[i,j]*x[j]         {id=row, dep=start}
                y[k] = y[k] + a[i,k]*t[i]         {dep=row:clear}
            end
            """,
            {"a": "m,n", "x": "n", "t": "m", "y": "n"},
        ),
        lambda a, x: {"t": a @ x, "y": a.T @ (a @ x)},
    ),
    "bicg": (
        kernel(
            "{[i,j]: 0<=i<m and 0<=j<n}",
            "s[j] = s[j] + r[i]*a[i,j] \n q[i] = q[i] + a[i,j]*x[j]",
            {"a": "m,n", "r": "m", "x": "n", "s": "n", "q": "m"},
        ),
        lambda a, r, x, s, q: {"s": s + r @ a, "q": q + a @ x},
    ),
    "imperfect product": (
        kernel(
            "{[i,j,k,l]: 0<=i,j,l<m and 0<=k<n}",
            "c[i,j] = 2*c[i,j] {id=scale} \n c[i,l] = c[i,l] + a[i,k]*b[k,l] {dep=scale}",
            {"a": "m,n", "b": "n,m", "c": "m,m"},
        ),
        lambda a, b, c: {"c": 2 * c + a @ b},
    ),
    "min-plus in Fortran order": (
        kernel(
            "{[i,j,k]: 0<=i,j<m and 0<=k<n}",
            "d(u, v) := abs(u - v) \n c[i,j] = reduce(min, k, d(a[i,k], b[k,j]))",
            {"a": "m,n", "b": "n,m", "c": "m,m"},
            order="F",
        ),
        lambda a, b: {"c": np.abs(a[:, :, None] - b).min(1)},
    ),
    "normalised vector": (
        kernel(
            "{[i,j]: 0<=i,j<n}",
            """
            <float32> top = 0                     {id=start}
            if x[i] < 1
                top = fmax(top, x[i])             {id=grow, dep=start}
            end
            <> total = top + 1                    {dep=grow}
            y[j] = x[j] / total
            """,
            {"x": "n", "y": "n"},
        ),
        lambda x: {"y": x / (max(x[x < 1].max(), 0) + 1)},
    ),
    "time steps": (
        kernel(
            "{[t,i,j,k,l]: 0<=t<3 and 1<=i,k<m-1 and 1<=j,l<n-1}",
            """
            for t
                for i, j
                    <> up = i - 1                                              {id=up}
                    b[i,j] = (a[up,j] + a[i+1,j] + a[i,j-1] + a[i,j+1]) / 4    {id=step, dep=*up}
                end
                a[k,l] = b[k,l]                                                {dep=step}
            end
            """,
            {"a": "m,n", "b": "m,n"},
        ),
        _time_steps,
    ),
    "Gauss-Seidel": (
        kernel("{[i,j]: 1<=i<m and 1<=j<n}", "a[i,j] = (a[i-1,j] + a[i,j-1]) / 2", {"a": "m,n"}),
        _seidel,
    ),
    "sums down columns": (
        kernel("{[i,j]: 1<=i<m and 0<=j<n}", "a[i,j] = a[i,j] + a[i-1,j]", {"a": "m,n"}),
        lambda a: {"a": a.cumsum(0)},
    ),
    "triangular product": (
        kernel("{[i,j]: 0<=i<n and 0<=j<i}", "y[i] = sum(j, a[i,j]*x[j])", {"a": "n,n", "x": "n", "y": "n"}),
        lambda a, x: {"y": np.tril(a, -1) @ x},
    ),
    "weighted bins": (
        kernel("{[i]: 0<=i<n}", "h[at[i]] = h[at[i]] + x[i]", {"at": "int n", "x": "n", "h": "4"}),
        lambda at, x, h: {"h": h + np.bincount(at, x, 4)},
    ),
    "scatter": (
        kernel("{[i]: 0<=i<n}", "y[at[i]] = x[i]", {"at": "int n", "x": "n", "y": "4"}),
        lambda at, x: {"y": np.array([x[at == place][-1] for place in range(4)])},
    ),
    "gathered rows": (
        kernel("{[i,j]: 0<=i,j<n}", "y[i,j] = a[at[i],j]", {"at": "int n", "a": "m,n", "y": "n,n"}),
        lambda at, a: {"y": a[at]},
    ),
    "partly tagged": (_tagged_rows(), lambda a, x: {"y": a @ x}),
}


def sizes_of(knl, m=M, n=N):
    return {name: value for name, value in {"m": m, "n": n}.items() if name in knl.default_entrypoint.arg_dict}


def inputs_of(knl, reference):
    rng, inputs = np.random.default_rng(0), {}
    for name in reference.__code__.co_varnames[: reference.__code__.co_argcount]:
        arg = knl.default_entrypoint.arg_dict[name]
        shape, dtype = evaluate(arg.shape, sizes_of(knl)), arg.dtype.numpy_dtype
        inputs[name] = (rng.integers(0, 4, shape) if dtype.kind == "i" else rng.standard_normal(shape)).astype(dtype)
    return inputs
