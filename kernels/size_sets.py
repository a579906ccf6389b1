"""Named sets of sizes that occur in practice, to tune or to measure a kernel over."""

from loopwright.common.errors import InputError, unknown

Sizes = dict[str, int]

_SQUARES = (896, 1760, 2048, 2560)
_THIN = (16, 32, 64, 128)
_DEEP = (1760, 2048, 2560, 4096)

_VECTORS = {"vectors": [{"n": round(10 ** (exponent / 2))} for exponent in range(6, 15)]}
_OBLONGS = [(short, long) for short in (16, 64, 256, 1024) for long in (1024, 4096, 16384, 65536)]
_MATRICES = {
    "square": [{"m": n, "n": n} for n in _SQUARES],
    "wide": [{"m": short, "n": long} for short, long in _OBLONGS],
    "tall": [{"m": long, "n": short} for short, long in _OBLONGS],
}
_PRODUCTS = {
    "square": [(n, n, n) for n in _SQUARES],
    "lapack": [(n, n, k) for n in _SQUARES for k in _THIN],
    "covariance": [(m, m, k) for m in (*_THIN, 256) for k in (16_000, 32_000, 64_000, 128_000)],
    "deep-learning": [(m, n, m) for m in _DEEP for n in _THIN] + [(35, 8457, k) for k in _DEEP],
}

SIZE_SETS: dict[str, dict[str, list[Sizes]]] = {
    **dict.fromkeys(("axpy", "dot"), _VECTORS),
    **dict.fromkeys(("matrix-add", "ger", "gemv"), _MATRICES),
    "gemm": {name: [dict(zip("mnk", sizes, strict=True)) for sizes in shapes] for name, shapes in _PRODUCTS.items()},
    **{name: {"orders": [{"order": order} for order in range(1, 8)]} for name in ("dg-grad", "dg-div", "dg-lift")},
}


def size_set(kernel: str, name: str | None = None) -> list[Sizes]:
    """The sizes of one named set, such as ``size_set("gemm", "lapack")``, or of all the kernel's sets."""
    if kernel not in SIZE_SETS:
        raise InputError(f"{kernel!r} has no size sets. These kernels do: {', '.join(SIZE_SETS)}.")
    sets = SIZE_SETS[kernel]
    if name is not None and name not in sets:
        raise InputError(f"{kernel} has {unknown('size set', name, sets)}")
    chosen = [sizes for key, listed in sets.items() if name in (None, key) for sizes in listed]
    return [dict(sizes) for at, sizes in enumerate(chosen) if sizes not in chosen[:at]]
