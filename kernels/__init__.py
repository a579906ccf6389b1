"""The kernel library: plain maths, a NumPy reference and recipes for each kernel."""

from typing import Any

from loopwright.common.errors import InputError, unknown
from loopwright.kernels.builtin import blas, cauchy, depthwise, dg, gemm
from loopwright.kernels.peaks import roofline
from loopwright.kernels.problem import Problem
from loopwright.kernels.registry import ENTRIES, Entry, library
from loopwright.kernels.size_sets import size_set

__all__ = ["Problem", "get", "library", "roofline", "size_set"]

_MODULES = (dg, blas, gemm, cauchy, depthwise)
"""Importing a module registers its kernels."""


def catalog() -> dict[str, Entry]:
    return dict(ENTRIES)


def get(name: str, /, **settings: Any) -> Problem:
    """A library kernel at the given sizes and options, such as ``get("dg-diff", elements=50_000)``."""
    if name not in ENTRIES:
        raise InputError(unknown("kernel", name, ENTRIES))
    return ENTRIES[name].problem(settings)
