"""What the plots share: figures that display themselves, and axes that people can read."""

import functools
import io
import math
import numbers
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from loopwright.common.views import from_extra
from loopwright.display.markup import MICRO
from loopwright.wording import printable, shortened

WIDTH = 7.5
"""Inches."""

_DOTS_PER_INCH = 96


def new_figure(height: float) -> Any:
    """A figure that pyplot does not know of, so that a notebook shows it once, and frees it."""
    figure = from_extra("matplotlib.figure").Figure((WIDTH, height), _DOTS_PER_INCH, layout="constrained")
    figure._repr_png_ = functools.partial(_png, figure)
    return figure


def _png(figure: Any) -> bytes:
    file = io.BytesIO()
    figure.savefig(file, format="png", metadata={"Software": None})
    return file.getvalue()


def axes(ax: Any, height: float = 3.6) -> Any:
    """The user's axes, or new ones."""
    ax = new_figure(height).subplots() if ax is None else ax
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def words(value: object, length: int = 60) -> str:
    """Text that Matplotlib draws as it is, and does not take for a formula."""
    return printable(shortened(str(value), length)).replace("$", r"\$")


def legend(owner: Any, entries: Sequence[tuple[Any, str]], columns: int = 4) -> None:
    """Under some axes or a whole figure, where it hides nothing."""
    place: dict[str, Any] = {"loc": "outside lower center"}
    if hasattr(owner, "transAxes"):
        is_slanted = any(label.get_rotation() for label in owner.get_xticklabels())
        shift = {"y": -64 if is_slanted else -32, "units": "points"}
        below = from_extra("matplotlib.transforms").offset_copy(owner.transAxes, owner.figure, **shift)
        place = {"loc": "upper center", "bbox_to_anchor": (0.5, 0), "bbox_transform": below}
    size = "small" if columns == 1 else "medium"  # One column is for long labels.
    made = owner.legend(*zip(*entries, strict=True), ncols=columns, frameon=False, fontsize=size, **place)
    for handle in made.legend_handles:
        if hasattr(handle, "set_sizes"):  # However small the marks themselves are.
            handle.set(sizes=np.maximum(handle.get_sizes(), 24), alpha=1, rasterized=False)


def logarithmic(ax: Any, which: str, low: float, high: float) -> None:
    """A logarithmic axis, "x" or "y", whose ticks are plain numbers."""
    ticker, axis = from_extra("matplotlib.ticker"), getattr(ax, f"{which}axis")
    ax.set(**{f"{which}scale": "log", f"{which}lim": (low, high)})
    decades = math.log10(high / low)
    if decades < 0.7:
        axis.set_major_locator(ticker.MaxNLocator(6))
    else:
        axis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5) if decades < 3.3 else (1,), numticks=12))
    axis.set_major_formatter(lambda value, _: f"{value:,.0f}" if value >= 1000 else f"{value:g}")
    axis.set_minor_formatter(ticker.NullFormatter())


def time_unit(seconds: float) -> tuple[float, str]:
    """What to multiply seconds by, and the name of the unit, to suit times from `seconds` up."""
    return (1, "s") if seconds >= 0.1 else (1e3, "ms") if seconds >= 1e-4 else (1e6, MICRO)


def in_order(values: Iterable[Any]) -> list[str]:
    """The `repr` of each different value: numbers in ascending order, and then the rest."""
    known = {repr(value): value for value in values}

    def place(text: str) -> tuple[int, Any]:
        parts = known[text] if isinstance(known[text], tuple | list) else [known[text]]
        return (0, tuple(parts)) if all(isinstance(part, numbers.Real) for part in parts) else (1, text)

    return sorted(known, key=place)


def categories(axis: Any, values: Sequence[str], room: int) -> None:
    """Label the places 0, 1, 2... with as many of `values` as fit. `room` is in characters, or on a y axis in lines."""
    labels = [words(value.strip("'"), 14) for value in values]
    longest = max(map(len, labels)) + 1 if axis.axis_name == "x" else 1
    is_slanted = longest > 4 and longest * len(labels) > room
    every = math.ceil(len(labels) * (4 if is_slanted else longest) / room)
    slant = {"rotation": 40, "ha": "right", "rotation_mode": "anchor"} if is_slanted else {}
    axis.set_ticks(range(0, len(labels), every), labels[::every], **slant)
