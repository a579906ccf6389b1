"""Kernels that between them use every helper of the C dialect, for the tests that run them or only compile them."""

import functools

import numpy as np
from scipy import special
from stepping import schedule

import loopwright as lw

WIDTHS = (2, 4, 8, 16)
KINDS = ("i1", "i2", "f2", "i4", "f4", "i8", "f8", "c8", "c16")
CHUNK = 64
"""`maths` takes arrays of a multiple of this length."""

_SAME_NAME = """abs cbrt ceil cos cosh exp exp2 expm1 fabs floor isnan log log10 log1p log2 rint sin sinh sqrt tan tanh
    trunc""".split()  # noqa: SIM905
_INVERSES = ("cos", "cosh", "sin", "sinh", "tan", "tanh")

FUNCTIONS = {
    **{f"{name}(x[i])": lambda x, y, name=name: getattr(np, name)(x) for name in _SAME_NAME},
    **{f"a{name}(x[i])": lambda x, y, name=name: getattr(np, f"arc{name}")(x) for name in _INVERSES},
    **{f"{name}(x[i], y[i])": getattr(np, name) for name in ("copysign", "fmax", "fmin", "fmod", "hypot", "pow")},
    "atan2(x[i], y[i])": np.arctan2,
    "maximum(x[i], y[i])": np.fmax,
    "minimum(x[i], y[i])": np.fmin,
    "clamp(x[i], -1.5, 2.5)": lambda x, y: np.fmin(np.fmax(x, -1.5), 2.5),
    "erf(x[i])": lambda x, y: special.erf(x),
    "erfc(x[i])": lambda x, y: special.erfc(x),
    "exp10(x[i])": lambda x, y: 10**x,
    "fdim(x[i], y[i])": lambda x, y: np.where(x <= y, 0, x - y),
    "fma(x[i], y[i], 0.0)": np.multiply,
    "lgamma(x[i])": lambda x, y: np.where(np.isinf(x), np.inf, special.gammaln(x)),
    "round(x[i])": lambda x, y: np.copysign(np.floor(np.abs(x) + 0.5), x),
    "rsqrt(x[i])": lambda x, y: 1 / np.sqrt(x),
    "tgamma(x[i])": lambda x, y: np.select([x == 0, (x < 0) & (x == np.floor(x))], [1 / x, np.nan], special.gamma(x)),
}
"""Each call, and what NumPy or SciPy gives for it."""


def in_lanes(s, width):
    return s.vectorize("i", width=width) if width > 1 else s


@functools.cache
def maths(dtype, width):
    statements = [f"out[{row}, i] = {call}" for row, call in enumerate(FUNCTIONS)]
    length = f"{CHUNK}*n"
    shapes = {"x": length, "y": length, "out": f"{len(FUNCTIONS)},{length}"}
    return in_lanes(schedule(f"{{[i]: 0<=i<{length}}}", statements, shapes, dtype), width)


@functools.cache
def halves(width):
    shapes = {"h": ("n", "f2"), "wide": "n", "x": "n", "narrow": ("n", "f2")}
    return in_lanes(schedule("{[i]: 0<=i<n}", "wide[i] = h[i]\nnarrow[i] = x[i]", shapes), width)


@functools.cache
def moves(width, is_uncached):
    """For each of `KINDS`, copies n elements of x from `first` on to y, and to z where `keep` holds."""
    statements = [f"y{kind}[i] = x{kind}[i]" for kind in KINDS]
    statements += [f"z{kind}[i] = x{kind}[i] {{if=keep[i]}}" for kind in KINDS if not is_uncached]
    arrays = "xy" if is_uncached else "xyz"
    shapes = {f"{array}{kind}": ("m", np.dtype(kind)) for kind in KINDS for array in arrays}
    shapes |= {} if is_uncached else {"keep": ("m", np.int32)}
    s = in_lanes(schedule("{[i]: first<=i<first + n and 0<=i<m}", statements, shapes), width)
    return s.bypass_cache([f"y{kind}" for kind in KINDS]) if is_uncached else s


@functools.cache
def first_start(name, device, family="cpu"):
    """A library kernel as its first recipe starts it, planned at its usual sizes."""
    problem = lw.kernels.get(name)
    plain, recipe = problem.schedule(device), (problem.gpu_recipes if family == "gpu" else problem.cpu_recipes)[0]
    return recipe.schedule(plain, **recipe.starts(plain)[0])
