"""Matrix multiplication."""

import numpy as np

from loopwright.common.dtypes import HALVES
from loopwright.kernels.builtin import gemm_cpu, gemm_gpu
from loopwright.kernels.common import REALS, maths, normal
from loopwright.kernels.problem import Problem
from loopwright.kernels.registry import library


@library("gemm", layout=("nn", "nt", "tn", "tt"), dtype=(*REALS, *HALVES))
def gemm(*, m: int = 1024, n: int = 1024, k: int = 1024, layout: str = "nn", dtype: str = "float32") -> Problem:
    """Matrix product: c = op(a) op(b)"""
    sizes = {"m": m, "n": n, "k": k}
    flip_a, flip_b = (-1 if letter == "t" else 1 for letter in layout)
    shapes = {"a": ("m", "k")[::flip_a], "b": ("k", "n")[::flip_b], "c": ("m", "n")}
    product = f"a[{'i,l'[::flip_a]}] * b[{'l,j'[::flip_b]}]"
    return Problem(
        kernel=maths("gemm", {"i": "m", "j": "n", "l": "k"}, f"c[i,j] = sum(l, {product})", shapes, dtype),
        sizes=sizes,
        flops=2 * m * n * k,
        bytes=np.dtype(dtype).itemsize * (m * k + k * n + m * n),
        make_inputs=normal({name: tuple(sizes[axis] for axis in shapes[name]) for name in "ab"}, dtype),
        compute=lambda a, b: {"c": (a if flip_a == 1 else a.T) @ (b if flip_b == 1 else b.T)},
        cpu_recipes=(gemm_cpu.packed,),
        gpu_recipes=(gemm_gpu.staged,),
        tensor_recipes=(gemm_gpu.tensor,),
    )
