"""Depthwise convolution and its two gradients, on images laid out as (channels, height, width, batch)."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from loopwright.common.dtypes import HALVES
from loopwright.common.errors import InputError
from loopwright.kernels.builtin import depthwise_recipes as recipes
from loopwright.kernels.builtin.depthwise_tensor import banded, skewed_taps
from loopwright.kernels.common import REALS, maths, normal
from loopwright.kernels.problem import Problem
from loopwright.kernels.registry import library

_FILTERS = range(1, 26)
_BLOCK_VALUES = 1 << 17


class _Axis(NamedTuple):
    """The height or the width. Output `p` and tap `r` meet the image at ``p*stride - pad + r``."""

    name: str
    length: int
    taps: int
    stride: int
    is_same: bool

    @property
    def pad(self) -> int:
        return (self.taps - 1) // 2 if self.is_same else 0

    @property
    def _surplus(self) -> int:
        return self.stride - (1 if self.is_same else self.taps)

    @property
    def outputs(self) -> int:
        return (self.length + self._surplus) // self.stride

    @property
    def outputs_formula(self) -> str:
        top = f"{self.name} {'-' if self._surplus < 0 else '+'} {abs(self._surplus)}" if self._surplus else self.name
        return top if self.stride == 1 else f"({top}) // {self.stride}"

    def forward(self, p: str, r: str) -> tuple[str, str, str]:
        """The position in the image, the test that it is inside, and the bounds of the loops."""
        at = f"{self.stride}*{p} + {r} - {self.pad}"
        bounds = f"0 <= {self.stride}*{p} <= {self.name} + {self._surplus - self.stride} and 0 <= {r} < {self.taps}"
        return at, f"{at} >= 0 and {at} < {self.name}", bounds

    def backward(self, p: str, phase: str, t: str) -> tuple[str, str, str, str, str, str]:
        """The adjoint, by phases: position ``stride*p + phase`` of the image meets only every stride-th tap.

        Gives that position, the tap, the position in the output, the test that it is inside, the bounds of the
        positions, and those of the taps.
        """
        behind = (self.taps - 1 - self.pad) // self.stride
        at, source = f"{self.stride}*{p} + {phase}", f"{p} + {t} - {behind}"
        tap = f"{phase} + {self.pad + self.stride * behind} - {self.stride}*{t}"
        inside = f"{source} >= 0 and {self.stride}*({source}) <= {self.name} + {self._surplus - self.stride}"
        bounds = f"0 <= {phase} < {self.stride} and {p} >= 0 and {at} < {self.name}"
        return at, tap, source, inside, bounds, f"0 <= {tap} < {self.taps}"


@dataclass(frozen=True)
class _Convolution:
    channels: int
    rows: _Axis
    columns: _Axis
    batch: int
    dtype: str

    @property
    def exact(self) -> str:
        """The type of filters and sums."""
        return "float32" if self.dtype in HALVES else self.dtype

    @property
    def zero(self) -> str:
        """Typed, so that a half image is widened as it is read."""
        return "0.0" if self.dtype == "float64" else "0.0f"

    @property
    def suits_tensor_cores(self) -> bool:
        """Over half of a band is zeros, which costs all that they gain on doubles."""
        return self.dtype != "float64"

    def problem(
        self,
        name: str,
        bounds: str,
        statement: str,
        arrays: tuple[str, str, str],
        apart: Sequence[str] = (),
        **rest: Any,
    ) -> Problem:
        """`arrays` are the two inputs and the output."""
        rows, columns = self.rows, self.columns
        sizes = {"channels": self.channels, "height": rows.length, "width": columns.length, "batch": self.batch}
        kinds: dict[str, tuple[Any, Any, Any]] = {
            "image": (tuple(sizes), tuple(sizes.values()), self.dtype),
            "weights": (("channels", rows.taps, columns.taps), (self.channels, rows.taps, columns.taps), self.exact),
            "out": (
                ("channels", rows.outputs_formula, columns.outputs_formula, "batch"),
                (self.channels, rows.outputs, columns.outputs, self.batch),
                self.dtype,
            ),
        }
        formulas, shapes, dtypes = ({key: kinds[key.removeprefix("d_")][at] for key in arrays} for at in range(3))
        draws = [normal({key: shapes[key]}, dtypes[key]) for key in arrays[:2]]
        return Problem(
            kernel=maths(name, {"c": "channels", "n": "batch"}, statement, formulas, dtypes, bounds, apart),
            sizes=sizes,
            flops=2 * self.channels * rows.outputs * columns.outputs * rows.taps * columns.taps * self.batch,
            bytes=sum(math.prod(shapes[key]) * np.dtype(dtypes[key]).itemsize for key in arrays),
            make_inputs=lambda rng: draws[0](rng) | draws[1](rng),
            **rest,
        )

    def forward(self) -> tuple[str, str]:
        """The image at output `p, q` and tap `r, s`, with zeros outside it, and the bounds of those loops."""
        (h, in_rows, rows), (w, in_columns, columns) = self.rows.forward("p", "r"), self.columns.forward("q", "s")
        return f"(image[c, {h}, {w}, n] if {in_rows} and {in_columns} else {self.zero})", f"{rows} and {columns}"


def _depthwise(name: str) -> Callable[[Callable[[_Convolution], Problem]], object]:
    """Register a kernel under the sizes and options that all three share."""

    def register(build: Callable[[_Convolution], Problem]) -> object:
        def sized(
            *,
            channels: int = 160,
            height: int = 64,
            width: int = 64,
            batch: int = 16,
            filter: int = 3,
            filter_height: int | None = None,
            filter_width: int | None = None,
            stride: int = 1,
            padding: str = "same",
            dtype: str = "float32",
        ) -> Problem:
            rows = _Axis("height", height, filter_height or filter, stride, padding == "same")
            columns = _Axis("width", width, filter_width or filter, stride, padding == "same")
            for axis in (rows, columns):
                if axis.outputs < 1:
                    raise InputError(
                        f"{name}: with padding=valid, {axis.name} must be at least the filter's {axis.taps}, "
                        f"not {axis.length}. With padding=same it may be anything."
                    )
            return build(_Convolution(channels, rows, columns, batch, dtype))

        sized.__doc__ = build.__doc__
        filters = dict.fromkeys(("filter", "filter_height", "filter_width"), _FILTERS)
        return library(name, **filters, padding=("same", "valid"), dtype=(*REALS, *HALVES))(sized)

    return register


@_depthwise("depthwise-fprop")
def fprop(shape: _Convolution) -> Problem:
    """Depthwise convolution: out[c,p,q,n] = sum_rs weights[c,r,s] image[c,h,w,n]"""
    image, bounds = shape.forward()
    return shape.problem(
        "depthwise_fprop",
        bounds,
        f"out[c,p,q,n] = sum((r, s), weights[c,r,s] * {image})",
        ("image", "weights", "out"),
        compute=functools.partial(_fprop, shape.rows, shape.columns),
        cpu_recipes=(recipes.vector,),
        gpu_recipes=(recipes.direct, recipes.tiled),
        tensor_recipes=(banded,) * shape.suits_tensor_cores,
    )


@_depthwise("depthwise-bprop")
def bprop(shape: _Convolution) -> Problem:
    """Its gradient in the image: d_image[c,h,w,n] = sum_rs weights[c,r,s] d_out[c,p,q,n]"""
    h, r, p, in_rows, rows, down = shape.rows.backward("p", "p_phase", "r")
    w, s, q, in_columns, columns, across = shape.columns.backward("q", "q_phase", "s")
    d_out = f"(d_out[c, {p}, {q}, n] if {in_rows} and {in_columns} else {shape.zero})"
    has_gaps = any(axis.taps < axis.stride for axis in (shape.rows, shape.columns))  # Some phases then meet no tap.
    return shape.problem(
        "depthwise_bprop",
        f"{rows} and {columns}" if has_gaps else f"{rows} and {down} and {columns} and {across}",
        f"d_image[c, {h}, {w}, n] = sum((r, s), weights[c, {r}, {s}] * {d_out})",
        ("d_out", "weights", "d_image"),
        apart=[f"{{[r, s]: {down} and {across}}}"] * has_gaps,
        compute=functools.partial(_bprop, shape.rows, shape.columns),
        cpu_recipes=(recipes.vector,),
        gpu_recipes=(recipes.direct, recipes.tiled),
        tensor_recipes=(banded,) * shape.suits_tensor_cores,
    )


@_depthwise("depthwise-update")
def update(shape: _Convolution) -> Problem:
    """Its gradient in the weights: d_weights[c,r,s] = sum_pqn d_out[c,p,q,n] image[c,h,w,n]"""
    image, bounds = shape.forward()
    return shape.problem(
        "depthwise_update",
        bounds,
        f"d_weights[c,r,s] = sum((p, q, n), d_out[c,p,q,n] * {image})",
        ("d_out", "image", "d_weights"),
        compute=functools.partial(_update, shape.rows, shape.columns),
        cpu_recipes=(recipes.vector_taps,),
        gpu_recipes=(recipes.direct_taps, recipes.tiled_taps),
        tensor_recipes=(skewed_taps,) * (shape.suits_tensor_cores and shape.rows.stride == 1),
    )


# The references sum over `r` with a matrix product, and over `s` with shifted slices.


def _windows(rows: _Axis, columns: _Axis, plane: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
    """For a few output rows at a time, a view of the zero-padded image rows under each: (p, r, width * batch)."""
    padding = [(axis.pad, (axis.taps - 1) * axis.is_same - axis.pad) for axis in (rows, columns)]
    padded = np.pad(plane, [*padding, (0, 0)])
    windows = sliding_window_view(padded.reshape(len(padded), -1), rows.taps, axis=0)[:: rows.stride].swapaxes(1, 2)
    count = max(1, _BLOCK_VALUES // (columns.taps * windows.shape[2]))
    for start in range(0, len(windows), count):
        yield slice(start, start + count), windows[start : start + count]


def _under(columns: _Axis, tap: int) -> slice:
    """The columns of the padded image that a tap meets."""
    return slice(tap, tap + columns.stride * (columns.outputs - 1) + 1, columns.stride)


def _convolve(rows: _Axis, columns: _Axis, plane: np.ndarray, weights: np.ndarray, out: np.ndarray) -> None:
    for some, windows in _windows(rows, columns, plane):
        sums = (np.ascontiguousarray(weights.T) @ windows).reshape(len(windows), columns.taps, -1, plane.shape[2])
        for s in range(columns.taps):
            out[some] += sums[:, s, _under(columns, s)]


def _fprop(rows: _Axis, columns: _Axis, *, image: np.ndarray, weights: np.ndarray) -> dict[str, np.ndarray]:
    rows, columns = rows._replace(length=image.shape[1]), columns._replace(length=image.shape[2])
    out = np.zeros((len(image), rows.outputs, columns.outputs, image.shape[3]))
    for c, plane in enumerate(image):
        _convolve(rows, columns, plane, weights[c], out[c])
    return {"out": out}


def _bprop(rows: _Axis, columns: _Axis, *, d_out: np.ndarray, weights: np.ndarray) -> dict[str, np.ndarray]:
    """Spread `d_out` out by the stride, and convolve it with the reversed filter."""
    wide = [_Axis(a.name, a.length + a.taps - 1, a.taps, 1, False) for a in (rows, columns)]
    spots = tuple(_under(axis, axis.taps - 1 - axis.pad) for axis in (rows, columns))
    spread = np.zeros((wide[0].length, wide[1].length, d_out.shape[3]))
    d_image = np.zeros((len(d_out), rows.length, columns.length, d_out.shape[3]))
    for c, plane in enumerate(d_out):
        spread[spots] = plane
        _convolve(wide[0], wide[1], spread, weights[c, ::-1, ::-1], d_image[c])
    return {"d_image": d_image}


def _update(rows: _Axis, columns: _Axis, *, d_out: np.ndarray, image: np.ndarray) -> dict[str, np.ndarray]:
    columns = columns._replace(length=image.shape[2])
    d_weights = np.zeros((len(image), rows.taps, columns.taps))
    shifted = None
    for c, plane in enumerate(image):
        for some, windows in _windows(rows, columns, plane):
            count, _, length = windows.shape
            if shifted is None:
                shifted = np.zeros((count, columns.taps, length // plane.shape[2], plane.shape[2]))
            for s in range(columns.taps):
                shifted[:count, s, _under(columns, s)] = d_out[c, some]
            d_weights[c] += (windows @ shifted[:count].reshape(count, columns.taps, length).swapaxes(1, 2)).sum(axis=0)
    return {"d_weights": d_weights}
