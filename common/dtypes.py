"""bfloat16 among NumPy's own types. NumPy gives it the kind of a struct, and before 2.4 knows no limits for it.

ml_dtypes takes longer to import than loopy, in every worker, and exported modules must need it only if their kernel
does. So it is imported only where its name comes up, and the tests go by that name.
"""

import importlib
from typing import Any

import numpy as np

HALVES = ("float16", "bfloat16")
"""They are for storage only: loads give a float32, and stores round one."""


def make_known(name: object) -> None:
    """After this, NumPy takes the name of any of our types."""
    if isinstance(name, str) and name == "bfloat16":
        importlib.import_module("ml_dtypes")


def is_bfloat16(dtype: np.dtype | None) -> bool:
    return dtype is not None and dtype.type.__name__ == "bfloat16"


def is_half(dtype: np.dtype | None) -> bool:
    return dtype is not None and dtype.type.__name__ in HALVES


def number_kind(dtype: np.dtype) -> str:
    """As `dtype.kind`, but ``f`` for bfloat16."""
    return "f" if is_bfloat16(dtype) else dtype.kind


def finfo(dtype: Any) -> Any:
    return (importlib.import_module("ml_dtypes") if is_bfloat16(np.dtype(dtype)) else np).finfo(dtype)
