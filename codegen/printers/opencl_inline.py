"""OpenCL's cheap functions, written out for CPUs.

PoCL 3 calls even `fabs` out of line. A call saves and restores every vector register, accumulators included.
"""

import numpy as np

_CPU = "defined(__x86_64__) || defined(__aarch64__)"
_ROUNDS = "defined(__SSE4_1__) || defined(__aarch64__)"

_WHOLE = {
    "fmax": "a > b || b != b ? a : b",
    "fmin": "a < b || b != b ? a : b",
    "max": "a > b ? a : b",
    "min": "a < b ? a : b",
}

_BY_LANE = {
    "fabs": ("__builtin_fabs{f}({a})", _CPU),
    "sqrt": ("__builtin_sqrt{f}({a})", _CPU),
    "rsqrt": ("1 / __builtin_sqrt{f}({a})", _CPU),
    "fma": ("__builtin_fma{f}({a}, {b}, {c})", "defined(__FMA__) || defined(__aarch64__)"),
    "floor": ("__builtin_floor{f}({a})", _ROUNDS),
    "ceil": ("__builtin_ceil{f}({a})", _ROUNDS),
}
"""Each with the condition under which it is one instruction. Clang joins the lanes again."""


def written_out(name: str, dtype: np.dtype, kind: str, width: int) -> tuple[str, str] | None:
    """An expression in a, b and c of type `kind` for the function `name`, and the preprocessor's condition for it."""
    if name in _WHOLE:
        return _WHOLE[name], _CPU
    if name not in _BY_LANE or dtype.kind != "f":
        return None
    template, condition = _BY_LANE[name]
    suffixes = [f".s{lane:x}" for lane in range(width)] if width > 1 else [""]
    lanes = (template.format(f="f" * (dtype.itemsize == 4), **{x: x + suffix for x in "abc"}) for suffix in suffixes)
    return f"({kind})({', '.join(lanes)})", condition


def any_lane(width: int) -> tuple[str, str]:
    return f"({' | '.join(f'a.s{lane:x}' for lane in range(width))}) < 0", _CPU
