"""The rows of `gpu.py`, their targets and their shares of the time. Nothing here needs a GPU or PyTorch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

COPY, ROOFLINE, PLAIN = "copy", "roofline", "no tensor cores"

_BESIDES_SEARCH = 12.0
"""Seconds to allow a row for its reference, its peers and their timing."""
_SHORTEST_SEARCH = 8.0


class Row(NamedTuple):
    kernel: str
    settings: Mapping[str, Any]
    targets: Mapping[str, float] = {}
    """For some peers, the least fraction of their speed. To meet one is enough."""
    seconds: float = 16
    """Of each search."""
    tolerance: str | None = None

    @property
    def label(self) -> str:
        settings = {**self.settings, "tolerance": self.tolerance}
        return " ".join([self.kernel, *(f"{name}={value}" for name, value in settings.items() if value)])

    @property
    def searches(self) -> int:
        return 1 + (PLAIN in self.targets)


def _cube(n: int, dtype: str = "float32") -> dict[str, Any]:
    return {**dict.fromkeys("mnk", n), "dtype": dtype}


_VECTOR, _MATRIX, _DG = {"n": 1 << 25}, {"m": 4096, "n": 8192}, {"elements": 200_000, "dtype": "float64"}
LEADING = [
    Row("gemm", _cube(4096, "float64"), {"cuBLAS": 0.9}, 30),
    Row("gemm", _cube(4096), {"cuBLAS": 0.95}, 40),
    Row("gemm", _cube(4096, "float16"), {"cuBLAS": 0.6}, 30),
    *(Row(f"dg-{name}", _DG, {PLAIN: 1.5, ROOFLINE: 0.85}, 14) for name in ("diff", "grad", "div", "lift")),
    Row("depthwise-fprop", {"filter": 7, "dtype": "float16"}),
    Row("depthwise-fprop", {"filter": 7}, tolerance="tf32"),
]
"""Those for tensor cores, and the rows to compare them with. They are also timed beside `torch.compile`."""
ROWS = [
    *LEADING,
    Row("gemm", _cube(4096, "bfloat16"), seconds=30),
    Row("gemm", _cube(4096), seconds=30, tolerance="tf32"),
    *(Row("gemm", _cube(n), {"cuBLAS": 0.9}, seconds) for n, seconds in ((1024, 25), (2048, 30))),
    *(Row(name, _VECTOR, {COPY: 0.9}, 22) for name in ("axpy", "dot")),
    *(Row(name, _MATRIX, {COPY: 0.9}, 22) for name in ("matrix-add", "ger")),
    *(Row("gemv", {"m": 8192, "n": 8192, "layout": layout}, {COPY: 0.9}, 22) for layout in "nt"),
    Row("dg-diff", {}, {"cuBLAS": 1.0}),
    *(Row(name, {}) for name in ("dg-grad", "dg-div", "dg-lift", "cauchy-sym", "cauchy-sym-backward")),
    *(Row(f"depthwise-{name}", {}) for name in ("fprop", "bprop", "update")),
]


def search_seconds(rows: Sequence[Row], left: float) -> float | None:
    """For each search of the first of `rows`, with `left` seconds for all. None if there is no time for it.

    The leading rows shorten their searches so that all of them fit. The others get what remains.
    """
    sharing = [row for row in rows if row in LEADING] or rows[:1]
    wanted = sum(row.seconds * row.searches for row in sharing)
    seconds = max(_SHORTEST_SEARCH, rows[0].seconds * min(1, (left - _BESIDES_SEARCH * len(sharing)) / wanted))
    return seconds if seconds * rows[0].searches + _BESIDES_SEARCH <= left + 1e-6 else None


def cells(row: Row, record: Mapping[str, Any]) -> list[str]:
    ratios = {name: seconds / record["seconds"] for name, seconds in record["peers"].items()}
    verdict = " or ".join(f"{least} of {peer}" for peer, least in row.targets.items())
    if row.targets:
        verdict += ": met" if any(ratios[peer] >= least for peer, least in row.targets.items()) else ": MISSED"
    speeds = ", ".join(f"{ratio:.2f} {name}" for name, ratio in ratios.items() if ratio >= 0.1 or name != COPY)
    rate = f"{record['rate']:.0f} {record['metric']}" + ", on tensor cores" * record["uses_tensor_cores"]
    return [f"`{row.label}`", f"{1e6 * record['seconds']:.1f}", rate, speeds, verdict, str(record["candidates"])]
