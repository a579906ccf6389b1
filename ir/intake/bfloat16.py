"""Showing bfloat16 to loopy, which takes it for a struct."""

from collections.abc import Callable

import loopy as lp
import numpy as np
from loopy.tools import LoopyKeyBuilder

from loopwright.common.dtypes import is_bfloat16
from loopwright.ir.variables import declared_dtype, variables_of

# A kernel's hash goes through this class, which looks for a method by the name of each type that it meets.
LoopyKeyBuilder.update_for_bfloat16 = lambda self, digest, key: digest.update(f"bfloat16 {key}".encode())  # type: ignore[attr-defined]


def in_disguise(
    transform: Callable[[lp.TranslationUnit], lp.TranslationUnit], unit: lp.TranslationUnit
) -> lp.TranslationUnit:
    """Apply `transform` with float16 in place of bfloat16, or float32 where the kernel has both."""
    dtypes = map(declared_dtype, (v for v in variables_of(unit.default_entrypoint) if v.dtype))
    if (own := next(filter(is_bfloat16, dtypes), None)) is None:
        return transform(unit)
    hidden = _having(unit, own)
    if _having(unit, np.dtype(np.float16)):
        return _retyped(transform(_retyped(unit, hidden, np.dtype(np.float32))), hidden, own)
    result = transform(_retyped(unit, hidden, np.dtype(np.float16)))
    return _retyped(result, _having(result, np.dtype(np.float16)), own)


def _having(unit: lp.TranslationUnit, dtype: np.dtype) -> set[str]:
    return {v.name for v in variables_of(unit.default_entrypoint) if v.dtype and declared_dtype(v) == dtype}


def _retyped(unit: lp.TranslationUnit, names: set[str], dtype: np.dtype) -> lp.TranslationUnit:
    knl = unit.default_entrypoint
    args = [arg.copy(dtype=dtype) if arg.name in names else arg for arg in knl.args]
    temporaries = {name: t.copy(dtype=dtype) if name in names else t for name, t in knl.temporary_variables.items()}
    return unit.with_kernel(knl.copy(args=args, temporary_variables=temporaries))
