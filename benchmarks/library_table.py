"""The rows of the library's benchmark, and the targets that they are held to."""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

REALS = ("float32", "float64")
BANDWIDTH, BESIDE = "Bandwidth", "Other device"


class Row(NamedTuple):
    kernel: str
    settings: dict[str, Any]

    @property
    def label(self) -> str:
        return " ".join([self.kernel, *(f"{key}={value}" for key, value in self.settings.items())])


class Target(NamedTuple):
    """Our speed over that of the fastest peer whose name starts with one of `peers`."""

    peers: tuple[str, ...]
    mean: float | None = None
    least: float | None = None

    def ratio(self, record: Mapping[str, Any]) -> float | None:
        rivals = [seconds for name, seconds in record["peers"].items() if name.startswith(self.peers)]
        return min(rivals) / record["seconds"] if rivals else None


class Group(NamedTuple):
    name: str
    rows: list[Row]
    targets: list[Target]

    @property
    def all_targets(self) -> list[Target]:
        """No row may be slower than on the other device by more than the noise between turns."""
        return [*self.targets, Target((BESIDE,), mean=1.0, least=0.9)]


def _rows(kernels: Iterable[str], shapes: Iterable[Mapping[str, Any]] = ({},), **axes: Iterable[Any]) -> list[Row]:
    options = [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]
    return [Row(kernel, {**shape, **more}) for kernel, shape, more in itertools.product(kernels, shapes, options)]


def _products(*shapes: tuple[int, int, int]) -> list[dict[str, int]]:
    return [dict(zip("mnk", shape, strict=True)) for shape in shapes]


GROUPS = [
    Group(
        "gemm-square",
        _rows(
            ["gemm"], _products(*((n,) * 3 for n in (1024, 1760, 1013))), layout=("nn", "nt", "tn", "tt"), dtype=REALS
        ),
        [Target(("NumPy",), mean=1.0, least=0.9), Target(("CLBlast",), mean=5)],
    ),
    Group(
        "gemm-skinny",
        _rows(["gemm"], _products((2560, 16, 2560), (35, 8457, 1760), (64, 64, 64000), (2048, 2048, 32))),
        [Target(("NumPy",), mean=1.4)],
    ),
    Group(
        "matrix-vector",
        [*_rows(["gemv"], m=[8000], n=[8000], layout="nt"), *_rows(["ger"], m=[5500], n=[5500])],
        [Target(("NumPy",), least=1.0), Target((BANDWIDTH,), least=0.9)],
    ),
    Group(
        "streaming",
        [
            *_rows(["dot"], n=[32_000_000]),
            *_rows(["axpy"], n=[20_000_000]),
            *_rows(["matrix-add"], m=[4500], n=[4500]),
        ],
        [Target(("NumPy",), least=1.0), Target((BANDWIDTH,), least=0.85)],
    ),
    Group(
        "dg-diff",
        [
            *_rows(["dg-diff"], elements=(100_000, 100_003, 10_000, 1_000_000)),
            *_rows(["dg-diff"], elements=[100_000], nodes_in=[56], nodes_out=[20]),
        ],
        [Target(("NumPy",), least=1.3)],
    ),
    Group(
        "dg",
        _rows(["dg-grad", "dg-div", "dg-lift"], order=(1, 3, 4, 7), dtype=REALS),
        [Target(("NumPy", "PyTorch", "torch.compile"), mean=2)],
    ),
    Group(
        "cauchy",
        _rows(["cauchy", "cauchy-sym", "cauchy-backward", "cauchy-sym-backward"], length=(16384, 8193)),
        [Target(("torch.compile",), mean=2, least=1.2)],
    ),
    Group(
        "depthwise-forward",
        _rows(["depthwise-fprop"], filter=(3, 5, 7, 15), stride=(1, 2)),
        [Target(("PyTorch",), mean=2, least=1.5)],
    ),
    Group(
        "depthwise-backward",
        _rows(["depthwise-bprop", "depthwise-update"], filter=(3, 7, 15), stride=(1, 2)),
        [Target(("PyTorch",), mean=2)],
    ),
]


def verdicts(records: Mapping[str, Mapping[str, Any]]) -> Iterator[list[str]]:
    """For each target with a measured row: the group, peer, rows, geometric mean, least, the target and the verdict."""
    for group in GROUPS:
        measured = [records[row.label] for row in group.rows if row.label in records]
        for target in group.all_targets:
            if not (ratios := [ratio for ratio in map(target.ratio, measured) if ratio is not None]):
                continue
            mean, least = statistics.geometric_mean(ratios), min(ratios)
            wanted = [f"{word} {value:g}" for word, value in (("mean", target.mean), ("least", target.least)) if value]
            verdict = "met" if mean >= (target.mean or 0) and least >= (target.least or 0) else "missed"
            yield [
                group.name,
                " or ".join(target.peers),
                f"{len(ratios)} of {len(group.rows)}",
                f"{mean:.2f}",
                f"{least:.2f}",
                ", ".join(wanted),
                verdict + " so far" * (len(ratios) < len(group.rows)),
            ]
