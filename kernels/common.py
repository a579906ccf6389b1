"""What the library's kernels share: how their maths is declared and how their inputs are drawn."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import loopy as lp
import numpy as np
from numpy.typing import DTypeLike

REALS = ("float32", "float64")

_NAME = re.compile(r"[A-Za-z_]\w*")

Shape = tuple[int | str, ...] | None
"""None declares a scalar argument."""


def maths(
    name: str,
    loops: Mapping[str, int | str],
    statements: str,
    shapes: Mapping[str, Shape],
    dtype: str | Mapping[str, str],
    where: str = "",
    apart: Sequence[str] = (),
) -> lp.TranslationUnit:
    """A kernel whose loops each run from 0 to below a number or a size. `dtype` is one type, or one for each argument.

    `where` bounds further loops in isl's syntax. Each name in it that no shape uses is such a loop. `apart` are further
    domains, for sums that may be empty: in one domain with the loops around them, isl may drop those iterations.
    """
    dtypes = dtype if isinstance(dtype, Mapping) else dict.fromkeys(shapes, dtype)
    bounds = " and ".join(f"0 <= {iname} < {length}" for iname, length in loops.items())
    args = [
        lp.ValueArg(key, np.dtype(dtypes[key]))
        if shape is None
        else lp.GlobalArg(key, np.dtype(dtypes[key]), shape=", ".join(map(str, shape)) + "," if shape else ())
        for key, shape in shapes.items()
    ]
    sizes = _NAME.findall(" ".join(str(length) for shape in shapes.values() for length in shape or ()))
    inames = dict.fromkeys([*loops, *(word for word in _NAME.findall(where) if word not in (*sizes, "and"))])
    domain = f"{{[{', '.join(inames)}]: {bounds}{' and ' * bool(where)}{where}}}"
    return lp.make_kernel([domain, *apart], statements, [*args, ...], name=name, lang_version=(2018, 2))


def normal(
    shapes: Mapping[str, tuple[int, ...] | None], dtype: DTypeLike
) -> Callable[[np.random.Generator], dict[str, Any]]:
    """Draws standard normal inputs."""
    dtype = np.dtype(dtype)
    real: Any = np.dtype(np.float64 if dtype in (np.float64, np.complex128) else np.float32)

    def draw(rng: np.random.Generator, shape: tuple[int, ...] | None) -> np.ndarray | np.generic:
        values = rng.standard_normal((*(shape or ()), 2 if dtype.kind == "c" else 1), dtype=real)
        array = (values.view(dtype) if dtype.kind == "c" else values.astype(dtype, copy=False)).reshape(shape or ())
        return array[()] if shape is None else array

    return lambda rng: {name: draw(rng, shape) for name, shape in shapes.items()}


def up_to(values: Iterable[int], limit: int) -> list[int]:
    """The ascending `values` as far as the first that reaches `limit`. Larger ones would only repeat it."""
    kept: list[int] = []
    for value in values:
        if not kept or kept[-1] < limit:
            kept.append(value)
    return kept
