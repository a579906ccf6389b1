"""A Dispatcher as HTML, and a map of what it chooses."""

import dataclasses
import statistics
from typing import Any

import numpy as np
from markupsafe import Markup

from loopwright.backends.portfolio import Variant
from loopwright.common.errors import DeviceError, InputError, unknown
from loopwright.common.views import from_extra
from loopwright.display import figures
from loopwright.display import markup as m
from loopwright.display.figures import words
from loopwright.search.dispatch.dispatcher import Dispatcher
from loopwright.wording import counted, shortened
from loopwright.wording import settings as spelt

_CELLS = 36
_MOST_SIZES = 100


def overview(dispatcher: Dispatcher) -> Markup:
    def share(fraction: float | None) -> str:
        return "" if fraction is None else f"{fraction:.0%}"

    timed, names = dispatcher.timed, list(dispatcher.timed[0].sizes if dispatcher.timed else ())
    summary = f"{counted(len(dispatcher.variants), 'variant')} from {counted(len(timed), 'size')}."
    if dispatcher.held_out is not None:
        summary += f" On sizes held out of its training it reached {dispatcher.held_out:.0%} of the best speed known."
    variants = [(number, m.literal(shortened(each.label))) for number, each in enumerate(dispatcher.variants)]
    headings = [*names, "variant", "time", "of the best", "held out"]
    rows = [
        [row.sizes.get(name) for name in names]
        + [row.variant]
        + ([m.duration(row.seconds), share(row.best_seconds / row.seconds)] if row.seconds else ["not timed", ""])
        + [share(row.held_out)]
        for row in timed[:_MOST_SIZES]
    ]
    return m.panel(
        m.title(dispatcher.name, f"on {dispatcher.device.name}"),
        m.paragraph(summary),
        *(m.paragraph(m.faint(shortened(note))) for note in dispatcher.notes),
        m.table(["variant", "recipe"], variants, right=["variant"]),
        m.table(headings, rows, right=headings),
        m.paragraph(m.faint(f"And {counted(len(timed) - len(rows), 'more size')}.")) if timed[len(rows) :] else None,
    )


def choices(dispatcher: Dispatcher, x: str | None = None, y: str | None = None, /, ax: Any = None, **fixed: Any) -> Any:
    """The variant that a dispatcher picks over two sizes, by default the first that varied in its training.

    The other sizes are `fixed`, by default at their medians. Where only one varied, the other axis shows the time.
    """
    if not isinstance(dispatcher, Dispatcher) or not dispatcher.timed:
        raise InputError(f"expected a dispatcher from lw.tune_sizes, not {type(dispatcher).__name__}")
    symbolic = {name for variant in dispatcher.variants for name in variant.program.size_names}
    settings = {name: value for name, value in {**dispatcher.timed[0].sizes, **fixed}.items() if name not in symbolic}
    rows = [row for row in dispatcher.timed if settings.items() <= {**settings, **row.sizes}.items()]
    rows = rows or list(dispatcher.timed)
    trained = {name: [row.sizes[name] for row in rows] for name in rows[0].sizes if name in symbolic}
    for name in (x, y):
        if name is not None and name not in trained:
            raise InputError(unknown("size", name, trained))
    spare = [name for name, values in trained.items() if len(set(values)) > 1 and name not in (x, y, *fixed)]
    x, y = (spare.pop(0) if name is None and spare else name for name in (x, y))
    if x is None or x == y:
        raise InputError(f"no size is left to vary. Name one or two different ones of {', '.join(trained)}.")
    held = {name: statistics.median_low(values) for name, values in trained.items()} | settings | fixed
    held = {name: value for name, value in held.items() if name not in (x, y)}
    dispatcher.select(**held, **{name: trained[name][0] for name in (x, y) if name})  # A mistake shows here.

    def chosen(sizes: dict[str, float]) -> float:
        try:
            return dispatcher.variants.index(dispatcher.select(**held, **{n: round(v) for n, v in sizes.items()}))
        except (InputError, DeviceError):  # Too large for the device, or against the kernel's assumptions.
            return np.nan

    scale, unit = figures.time_unit(min(row.best_seconds for row in rows))
    heights = trained[y] if y else [scale * row.best_seconds for row in rows]
    across = np.geomspace(max(min(trained[x]) / 2, 1), 2 * max(*trained[x], 1), _CELLS + 1)
    down = np.geomspace(max(min(heights) / 2, 1 if y else 0), 2 * max(*heights, 1 if y else 0), _CELLS + 1 if y else 2)
    grid = np.array(
        [[chosen({x: at, y: up} if y else {x: at}) for at in _middles(across)] for up in _middles(down)], float
    )
    used = sorted({*map(int, grid[np.isfinite(grid)]), *(row.variant for row in rows)})
    colours = dict(zip(used, from_extra("matplotlib").colormaps["tab10"](np.arange(len(used)) % 10), strict=True))
    ax, patch = figures.axes(ax, 3.8 + 0.2 * len(used)), from_extra("matplotlib.patches").Patch
    painted = [[(0, 0, 0, 0) if np.isnan(cell) else (*colours[int(cell)][:3], 0.5) for cell in line] for line in grid]
    ax.pcolormesh(across, down, np.array(painted), rasterized=True)
    ax.scatter(trained[x], heights, c=[colours[row.variant] for row in rows], edgecolors="black", s=55, zorder=3)
    figures.logarithmic(ax, "x", across[0], across[-1])
    figures.logarithmic(ax, "y", down[0], down[-1])
    where = f"at {spelt(held)}" if held else ""
    ax.set(xlabel=words(x), ylabel=words(y) if y else f"best time ({unit})")
    ax.set_title(f"{words(dispatcher.name, 20)}: the variant chosen {words(where, 40)}")
    labels = _told_apart([dispatcher.variants[number] for number in used])
    entries = [
        (patch(color=colours[number], alpha=0.7), words(f"{number}: {label}", 100))
        for number, label in zip(used, labels, strict=True)
    ]
    dot = ax.scatter([], [], c=m.GREY, edgecolors="black", s=55)
    figures.legend(ax, [*entries, (dot, "a size of the training, in the colour of the variant that runs there")], 1)
    return ax.figure


def _middles(edges: np.ndarray) -> np.ndarray:
    return np.sqrt(edges[1:] * edges[:-1])


def _told_apart(variants: list[Variant]) -> list[str]:
    """Labels with only the parameters in which the variants of one recipe differ, where there are several."""
    labels = []
    for variant in variants:
        kin = [other.params for other in variants if other.recipe == variant.recipe]
        own = {name: value for name, value in variant.params.items() if any(p.get(name) != value for p in kin)}
        labels.append(dataclasses.replace(variant, params=own or variant.params).label)
    return labels
