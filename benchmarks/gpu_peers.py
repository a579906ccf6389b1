"""The library's kernels as PyTorch does them on a GPU, through cuBLAS and cuDNN where it can.

Each function takes a Problem and its inputs as tensors, and yields peers. Changes of layout are not timed.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import library_peers
import torch
from library_peers import Peer


def allow_tf32(is_allowed: bool) -> None:
    """TF32 rounds the operands to 10 bits."""
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = is_allowed
    torch.backends.cudnn.benchmark = True


def compiled(peer: Peer) -> Peer:
    """In its default mode. To tune its own products would take it longer than the whole row has."""
    torch.compiler.reset()
    return peer._replace(name="torch.compile", call=torch.compile(peer.call, dynamic=False, fullgraph=True))


def gemm(problem: Any, a: Any, b: Any) -> Iterator[Peer]:
    left, right = (x.T if letter == "t" else x for x, letter in zip((a, b), problem.settings["layout"], strict=True))
    yield Peer("cuBLAS", lambda: left @ right)


def axpy(problem: Any, alpha: Any, x: Any, y: Any) -> Iterator[Peer]:
    yield Peer("PyTorch", lambda: torch.add(y, x, alpha=float(alpha)))


def dot(problem: Any, x: Any, y: Any) -> Iterator[Peer]:
    yield Peer("cuBLAS", lambda: torch.dot(x, y))


def matrix_add(problem: Any, a: Any, b: Any) -> Iterator[Peer]:
    yield Peer("PyTorch", lambda: a + b)


def ger(problem: Any, a: Any, alpha: Any, x: Any, y: Any) -> Iterator[Peer]:
    yield Peer("PyTorch", lambda: torch.addr(a, x, y, alpha=float(alpha)))


def gemv(problem: Any, a: Any, x: Any) -> Iterator[Peer]:
    matrix = a.T if problem.settings["layout"] == "t" else a
    yield Peer("cuBLAS", lambda: torch.mv(matrix, x))


def dg_diff(problem: Any, mat: Any, vec: Any) -> Iterator[Peer]:
    yield Peer("cuBLAS", lambda: mat @ vec)


def _mix(weights: Any, fields: Any) -> Any:
    mixed = weights[:, 0, None] * fields[0]
    return mixed.addcmul_(weights[:, 1, None], fields[1]).addcmul_(weights[:, 2, None], fields[2])


def dg_grad(problem: Any, jac: Any, mat: Any, vec: Any) -> Iterator[Peer]:
    yield Peer("PyTorch", lambda: _mix(jac, (mat.flatten(0, 1) @ vec).view(3, *vec.shape)))


def dg_div(problem: Any, jac: Any, mat: Any, vec: Any) -> Iterator[Peer]:
    wide, weights = torch.hstack(list(mat)), jac.swapaxes(0, 1).contiguous()
    yield Peer("PyTorch", lambda: wide @ _mix(weights, vec).flatten(0, 1))


def dg_lift(problem: Any, jac: Any, mat: Any, vec: Any) -> Iterator[Peer]:
    yield Peer("PyTorch", lambda: mat.flatten(1) @ (jac[:, None] * vec).flatten(0, 1))


def cauchy(problem: Any, v: Any, z: Any, w: Any, g: Any = None) -> Iterator[Peer]:
    """Eager, on complex tensors: it stores every term."""

    def call() -> list[Any]:
        poles = [(v, w, lambda x: x), (v.conj(), w.conj(), torch.conj)][: 1 + ("sym" in problem.name)]
        if g is None:
            return [sum((top[..., None] / (z - pole[..., None])).sum(1) for top, pole, _ in poles)]
        inverses = [(flip, 1 / (z - pole[..., None])) for _, pole, flip in poles]
        dv, dw = (sum(flip(g[:, None] * q.conj() ** power).sum(2) for flip, q in inverses) for power in (1, 2))
        return [dv, v.conj() * dw]

    yield Peer("PyTorch", call, list)


def depthwise(problem: Any, **inputs: Any) -> Iterator[Peer]:
    """cuDNN takes filters only in the type of the images."""
    dtype = getattr(torch, problem.settings["dtype"])
    return library_peers.depthwise(problem, **{name: tensor.to(dtype) for name, tensor in inputs.items()})


def peers_of(problem: Any, inputs: dict[str, Any]) -> Iterator[Peer]:
    functions = (gemm, axpy, dot, matrix_add, ger, gemv, dg_diff, dg_grad, dg_div, dg_lift, cauchy, depthwise)
    by_name: dict[str, Any] = {function.__name__.replace("_", "-"): function for function in functions}
    return (by_name.get(problem.name) or by_name[problem.name.partition("-")[0]])(problem, **inputs)
