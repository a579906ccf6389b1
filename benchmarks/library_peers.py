"""The library's kernels as NumPy, PyTorch and CLBlast do them best.

Each function takes a Problem and its inputs, and yields peers. Outputs and temporaries are made once, and changes of
layout are not timed.
"""

from __future__ import annotations

import contextlib
import ctypes
import ctypes.util
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

try:
    import torch
except ImportError:
    torch = None


class Peer(NamedTuple):
    name: str
    call: Callable[[], Any]
    outputs: Callable[[Any], list[Any]] = lambda result: [result]
    """From what `call` returns to arrays in the layout and order of the reference."""


def keep_freed_memory() -> None:
    """Have glibc reuse large blocks, so that a peer which allocates its output does not pay for new pages each call."""
    trim_threshold, mmap_max = -1, -4
    with contextlib.suppress(OSError, AttributeError):
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_max, 0)
        libc.mallopt(trim_threshold, 2**31 - 1)


def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    torch.compiler.reset()  # After a few shapes of one function it would fall back to eager mode.
    # By default it stores values that take many operations or have several uses, and so every term of a Cauchy sum.
    fused = {f"realize_{name}_threshold": 1000 for name in ("reads", "opcount", "acc_reads")}
    return torch.compile(function, dynamic=False, fullgraph=True, options=fused)


def _tensors(*arrays: np.ndarray) -> list[Any]:
    return [torch.from_numpy(np.ascontiguousarray(array)) for array in arrays]


def gemm(problem: Any, a: np.ndarray, b: np.ndarray) -> Iterator[Peer]:
    left, right = (x.T if letter == "t" else x for x, letter in zip((a, b), problem.settings["layout"], strict=True))
    c = np.empty((len(left), right.shape[1]), a.dtype)
    yield Peer("NumPy", lambda: np.matmul(left, right, out=c))
    if torch:
        x, y, z = map(torch.from_numpy, (left, right, c))
        yield Peer("PyTorch", lambda: torch.matmul(x, y, out=z))


def clblast_gemm(problem: Any, queue: Any, a: Any, b: Any) -> Iterator[Peer]:
    """On the same queue and device arrays. Its OpenCL loader need not be pyopencl's: handles carry their driver."""
    import pyopencl.array as cl_array

    if not (path := ctypes.util.find_library("clblast")):
        return
    library, is_single = ctypes.CDLL(path), a.dtype == np.float32
    function, real = (library.CLBlastSgemm, ctypes.c_float) if is_single else (library.CLBlastDgemm, ctypes.c_double)
    m, n, k = (problem.settings[name] for name in "mnk")
    c = cl_array.zeros(queue, (m, n), a.dtype)
    row_major, transposes = 101, [{"n": 111, "t": 112}[letter] for letter in problem.settings["layout"]]

    def matrix(array: Any) -> tuple[Any, ...]:
        return ctypes.c_void_p(array.data.int_ptr), ctypes.c_size_t(0), ctypes.c_size_t(array.shape[1])

    def call() -> Any:
        operands = (real(1), *matrix(a), *matrix(b), real(0), *matrix(c))
        handle = ctypes.byref(ctypes.c_void_p(queue.int_ptr))
        if status := function(row_major, *transposes, *map(ctypes.c_size_t, (m, n, k)), *operands, handle, None):
            raise RuntimeError(f"CLBlast returned the status {status}")
        queue.finish()
        return c

    yield Peer("CLBlast", call, lambda result: [result.get()])


def axpy(problem: Any, alpha: Any, x: np.ndarray, y: np.ndarray) -> Iterator[Peer]:
    out = np.empty_like(x)
    yield Peer("NumPy", lambda: np.add(np.multiply(x, alpha, out=out), y, out=out))
    if torch:
        tx, ty, tout = _tensors(x, y, out)
        yield Peer("PyTorch", lambda: torch.add(ty, tx, alpha=float(alpha), out=tout))


def dot(problem: Any, x: np.ndarray, y: np.ndarray) -> Iterator[Peer]:
    yield Peer("NumPy", lambda: x @ y)
    if torch:
        tx, ty = _tensors(x, y)
        yield Peer("PyTorch", lambda: torch.dot(tx, ty))


def matrix_add(problem: Any, a: np.ndarray, b: np.ndarray) -> Iterator[Peer]:
    out = np.empty_like(a)
    yield Peer("NumPy", lambda: np.add(a, b, out=out))
    if torch:
        ta, tb, tout = _tensors(a, b, out)
        yield Peer("PyTorch", lambda: torch.add(ta, tb, out=tout))


def ger(problem: Any, a: np.ndarray, alpha: Any, x: np.ndarray, y: np.ndarray) -> Iterator[Peer]:
    out = np.empty_like(a)
    yield Peer("NumPy", lambda: np.add(np.multiply.outer(alpha * x, y, out=out), a, out=out))
    if torch:
        ta, tx, ty, tout = _tensors(a, x, y, out)
        yield Peer("PyTorch", lambda: torch.addr(ta, tx, ty, alpha=float(alpha), out=tout))


def gemv(problem: Any, a: np.ndarray, x: np.ndarray) -> Iterator[Peer]:
    matrix = a.T if problem.settings["layout"] == "t" else a
    out = np.empty(len(matrix), a.dtype)
    yield Peer("NumPy", lambda: np.matmul(matrix, x, out=out))
    if torch:
        ta, tx, tout = map(torch.from_numpy, (matrix, x, out))
        yield Peer("PyTorch", lambda: torch.mv(ta, tx, out=tout))


def _mixed(weights: Any, fields: Any, out: Any) -> Any:
    """``out[x] = sum_r weights[x,r] fields[r]`` in eager PyTorch, with no temporary."""
    torch.mul(weights[:, 0, None], fields[0], out=out)
    return out.addcmul_(weights[:, 1, None], fields[1]).addcmul_(weights[:, 2, None], fields[2])


def _mix(weights: Any, fields: Any) -> Any:
    return weights[:, 0, None] * fields[0] + weights[:, 1, None] * fields[1] + weights[:, 2, None] * fields[2]


def dg_diff(problem: Any, mat: np.ndarray, vec: np.ndarray) -> Iterator[Peer]:
    result = np.empty((len(mat), vec.shape[1]), vec.dtype)
    yield Peer("NumPy", lambda: np.matmul(mat, vec, out=result))


def dg_grad(problem: Any, jac: np.ndarray, mat: np.ndarray, vec: np.ndarray) -> Iterator[Peer]:
    stacked = mat.reshape(-1, len(vec))
    local, result = (np.empty((3, *vec.shape), vec.dtype) for _ in range(2))
    flat = local.reshape(len(stacked), -1)

    def with_numpy() -> np.ndarray:
        np.matmul(stacked, vec, out=flat)
        return np.einsum("xre,rie->xie", jac, local, out=result)

    yield Peer("NumPy", with_numpy)
    if torch:
        j, m, v, f, r = _tensors(jac, stacked, vec, flat, result)
        yield Peer("PyTorch", lambda: _mixed(j, torch.matmul(m, v, out=f).view(r.shape), r))
        fused = _compiled(lambda j, m, v: _mix(j, (m @ v).view(3, *v.shape)))
        yield Peer("torch.compile", lambda: fused(j, m, v))


def dg_div(problem: Any, jac: np.ndarray, mat: np.ndarray, vec: np.ndarray) -> Iterator[Peer]:
    wide = np.hstack(list(mat))
    local, result = np.empty_like(vec), np.empty_like(vec[0])

    def with_numpy() -> np.ndarray:
        np.einsum("xre,xje->rje", jac, vec, out=local)
        return np.matmul(wide, local.reshape(wide.shape[1], -1), out=result)

    yield Peer("NumPy", with_numpy)
    if torch:
        j, m, v, f, r = _tensors(jac.swapaxes(0, 1), wide, vec, local, result)
        yield Peer("PyTorch", lambda: torch.matmul(m, _mixed(j, v, f).flatten(0, 1), out=r))
        fused = _compiled(lambda j, m, v: m @ _mix(j, v).flatten(0, 1))
        yield Peer("torch.compile", lambda: fused(j, m, v))


def dg_lift(problem: Any, jac: np.ndarray, mat: np.ndarray, vec: np.ndarray) -> Iterator[Peer]:
    wide = mat.reshape(len(mat), -1)
    scaled, result = np.empty_like(vec), np.empty((len(mat), vec.shape[2]), vec.dtype)

    def with_numpy() -> np.ndarray:
        np.multiply(jac[:, None], vec, out=scaled)
        return np.matmul(wide, scaled.reshape(wide.shape[1], -1), out=result)

    yield Peer("NumPy", with_numpy)
    if torch:
        j, m, v, f, r = _tensors(jac, wide, vec, scaled, result)
        yield Peer("PyTorch", lambda: torch.matmul(m, torch.mul(j[:, None], v, out=f).flatten(0, 1), out=r))
        fused = _compiled(lambda j, m, v: m @ (j[:, None] * v).flatten(0, 1))
        yield Peer("torch.compile", lambda: fused(j, m, v))


def _fractions(is_symmetric: bool, zr: Any, zi: Any, wr: Any, wi: Any) -> Iterator[tuple[int, Any, Any, Any]]:
    """For a pole and its conjugate: the sign of the imaginary parts, ``z - w`` in parts, and 1 over its square norm."""
    for sign in (1, -1)[: 1 + is_symmetric]:
        dr, di = zr - wr[..., None], zi - sign * wi[..., None]
        yield sign, dr, di, 1 / (dr * dr + di * di)


def cauchy(problem: Any, v: np.ndarray, z: np.ndarray, w: np.ndarray, g: np.ndarray | None = None) -> Iterator[Peer]:
    """On split real and imaginary parts, with one division for each fraction."""
    is_symmetric = "sym" in problem.name

    def forward(vr: Any, vi: Any, zr: Any, zi: Any, wr: Any, wi: Any) -> list[Any]:
        terms = []
        for sign, dr, di, weight in _fractions(is_symmetric, zr, zi, wr, wi):
            a, b = vr[..., None], sign * vi[..., None]
            terms.append(((a * dr + b * di) * weight, (b * dr - a * di) * weight))
        return [sum(part[1:], part[0]).sum(1) for part in zip(*terms, strict=True)]

    def backward(vr: Any, vi: Any, zr: Any, zi: Any, wr: Any, wi: Any, gr: Any, gi: Any) -> list[Any]:
        terms = []
        for sign, dr, di, weight in _fractions(is_symmetric, zr, zi, wr, wi):
            a, b, qr, qi = gr[:, None], sign * gi[:, None], dr * weight, sign * di * weight
            tr, ti = a * qr - b * qi, a * qi + b * qr
            terms.append((tr, ti, tr * qr - ti * qi, tr * qi + ti * qr))
        dvr, dvi, sr, si = (sum(part[1:], part[0]).sum(2) for part in zip(*terms, strict=True))
        return [dvr, dvi, vr * sr + vi * si, vr * si - vi * sr]

    def joined(parts: list[Any]) -> list[Any]:
        return [torch.complex(*pair) for pair in zip(parts[::2], parts[1::2], strict=True)]

    if torch:
        parts = _tensors(*(part for x in (v, z, w, g) if x is not None for part in (x.real, x.imag)))
        fused = _compiled(forward if g is None else backward)
        yield Peer("torch.compile", lambda: fused(*parts), joined)


def depthwise(problem: Any, **inputs: Any) -> Iterator[Peer]:
    """In both of PyTorch's memory formats. Compiling adds nothing to one call of a convolution."""
    if not torch:
        return
    channels, height, width, batch, size, stride = (
        problem.settings[name] for name in ("channels", "height", "width", "batch", "filter", "stride")
    )
    options = ([stride] * 2, [(size - 1) // 2] * 2, [1, 1], False, [0, 0], channels)
    tensors = {name: torch.as_tensor(x) for name, x in inputs.items()}
    device = next(iter(tensors.values())).device
    weights = tensors.pop("weights", torch.zeros(channels, size, size, device=device))
    arrays = {name: x.permute(3, 0, 1, 2) for name, x in tensors.items()}
    arrays.setdefault("image", torch.zeros(batch, channels, height, width, device=device))
    is_update = problem.name.endswith("update")

    def peer(name: str, layout: Any) -> Peer:
        x = {key: array.contiguous(memory_format=layout) for key, array in arrays.items()}
        w, aten = weights[:, None].contiguous(memory_format=layout), torch.ops.aten

        def call() -> Any:
            if "d_out" not in x:
                return aten.convolution(x["image"], w, None, *options)
            wanted = [not is_update, is_update, False]
            return aten.convolution_backward(x["d_out"], x["image"], w, None, *options, wanted)[is_update]

        return Peer(name, call, lambda result: [result[:, 0] if is_update else result.permute(1, 2, 3, 0)])

    yield peer("PyTorch", torch.contiguous_format)
    yield peer("cuDNN" if device.type == "cuda" else "PyTorch channels-last", torch.channels_last)


def peers_of(problem: Any, inputs: dict[str, Any]) -> Iterator[Peer]:
    """The peers that run on the host."""
    family = problem.name.partition("-")[0]
    functions = (gemm, axpy, dot, matrix_add, ger, gemv, dg_diff, dg_grad, dg_div, dg_lift, cauchy, depthwise)
    by_name: dict[str, Any] = {function.__name__.replace("_", "-"): function for function in functions}
    return (by_name.get(problem.name) or by_name[family])(problem, **inputs)
