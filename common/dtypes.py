"""bfloat16 among NumPy's own types. NumPy gives it the kind of a struct, and before 2.4 knows no limits for it.

Exported modules copy from here, and must need ml_dtypes only if their kernel does. So the tests go by its name.
"""

from typing import Any

import ml_dtypes
import numpy as np

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)

HALVES = ("float16", "bfloat16")
"""They are for storage only: loads give a float32, and stores round one."""


def is_half(dtype: np.dtype | None) -> bool:
    return dtype is not None and dtype.type.__name__ in HALVES


def number_kind(dtype: np.dtype) -> str:
    """As `dtype.kind`, but ``f`` for bfloat16."""
    return "f" if dtype.type.__name__ == "bfloat16" else dtype.kind


def finfo(dtype: Any) -> Any:
    return ml_dtypes.finfo(dtype) if dtype == BFLOAT16 else np.finfo(dtype)
