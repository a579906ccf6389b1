"""Pictures of a search, drawn by Matplotlib in its current style. Each function returns the Figure."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from loopwright.common.errors import InputError, unknown
from loopwright.common.views import from_extra
from loopwright.display import figures
from loopwright.display.choices import choices
from loopwright.display.figures import words
from loopwright.display.iterations import iterations
from loopwright.display.markup import BLUE, GREEN, GREY, ORANGE, PURPLE, RED, duration
from loopwright.kernels import peaks
from loopwright.search.minimize import Minimum
from loopwright.search.result import Result
from loopwright.wording import figure as rounded
from loopwright.wording import share

__all__ = ["choices", "effects", "heat_map", "iterations", "progress", "roofline"]

_MANY = 200
_MOST_PANELS = 16
_MOST_WRITTEN = 12
"""A heat map with more rows or columns than this has no room for numbers."""
_SHARE = "% of the best speed"


def progress(result: Result | Minimum, *, ax: Any = None) -> Any:
    """The time of each candidate in the order tried, the best so far, and the failures."""
    times = np.array([trial.seconds for trial in _trials(result)])
    baseline = result.baseline.seconds if isinstance(result, Result) else math.inf
    finite = [seconds for seconds in (*times, baseline) if seconds < math.inf]
    scale, unit = figures.time_unit(min(finite))
    numbers, passed, ax = np.arange(1, len(times) + 1), np.isfinite(times), figures.axes(ax)
    top, style = 1.5 * scale * max(finite), _dots(len(times))
    recipes = np.array([getattr(trial, "recipe", "candidate") for trial in result.trials])
    names = list(dict.fromkeys(recipes[passed]))
    if len(names) > 3:
        recipes[:], names = "", [""]
    entries = []
    for name, colour in zip(names, (BLUE, PURPLE, ORANGE), strict=False):
        own = passed & (recipes == name)
        entries.append(
            (ax.scatter(numbers[own], scale * times[own], c=colour, **style), words(name or "candidate", 24))
        )
    if passed.any():
        (line,) = ax.step(numbers, scale * np.minimum.accumulate(times), where="post", color=GREEN)
        entries.append((line, f"best so far, to {duration(times.min())}"))
    if baseline < math.inf:
        entries.append((ax.axhline(scale * baseline, color=GREY, ls="--"), f"untransformed, {duration(baseline)}"))
    if not passed.all():
        entries.append((_crosses(ax, numbers[~passed], np.full((~passed).sum(), top), len(times)), "failed"))
    figures.logarithmic(ax, "y", 0.8 * scale * min(finite), 1.25 * top)
    ax.xaxis.set_major_locator(from_extra("matplotlib.ticker").MaxNLocator(integer=True, min_n_ticks=1))
    ax.set(xlabel="candidates tried", ylabel=f"time ({unit})", title=_titled(result, "progress of the search"))
    figures.legend(ax, entries, 3 if len(entries) > 4 or sum(len(label) for _, label in entries) > 64 else 4)
    return ax.figure


def heat_map(
    result: Result | Minimum, x: str | None = None, y: str | None = None, *, recipe: str | None = None, ax: Any = None
) -> Any:
    """The best time at each pair of values of two parameters, by default the two with the most effect.

    `recipe` names one of several that were searched together. By default it is the fastest.
    """
    recipe, trials = _of_recipe(result, recipe)
    known = {name for trial in trials for name in trial.params}
    for name in (x, y):
        if name is not None and name not in known:
            raise InputError(unknown("parameter", name, known))
    others = [name for name in _by_effect(trials) if name not in (x, y)]
    x, y = (others.pop(0) if name is None and others else name for name in (x, y))
    if x is None or y is None or x == y:
        raise InputError("a heat map needs two different parameters that vary. For one, use `effects`.")
    (across, columns), (down, rows) = _places(trials, x), _places(trials, y)
    best, failures = np.full((len(down), len(across)), np.inf), np.zeros((len(down), len(across)), bool)
    for trial, row, column in zip(trials, rows, columns, strict=True):
        best[row, column] = min(best[row, column], trial.seconds)
        failures[row, column] |= trial.seconds == math.inf
    ax, passed = figures.axes(ax, min(5.5, 2.2 + 0.35 * len(down))), np.isfinite(best)
    shares = np.ma.masked_array(100 * _least(result) / best, ~passed)
    mesh = ax.pcolormesh(range(len(across)), range(len(down)), shares, cmap="viridis", vmin=0, vmax=100)
    ax.figure.colorbar(mesh, ax=ax, label=_SHARE)
    scale, unit = figures.time_unit(_least(result))
    is_written = max(best.shape) <= _MOST_WRITTEN
    for row, column in np.argwhere(passed & is_written):
        ink = "black" if shares[row, column] > 55 else "white"
        ax.text(column, row, rounded(scale * best[row, column]), ha="center", va="center", color=ink, size="small")
    blank = from_extra("matplotlib.patches").Patch(fill=False, edgecolor=GREY)
    entries = [(blank, "not tried")] if (~passed & ~failures).any() else []
    size = min(90, (300 / max(best.shape)) ** 2 / 4)
    if len(cells := np.argwhere(~passed & failures)):
        entries.append((ax.scatter(cells[:, 1], cells[:, 0], s=size, c=RED, marker="x", lw=1.2), "all failed"))
    if len(corners := np.argwhere(passed & failures) + 0.33):
        dots = ax.scatter(corners[:, 1], corners[:, 0], s=max(size / 4, 12), c=RED, edgecolors="white", lw=0.5)
        entries.append((dots, "some failed"))
    figures.categories(ax.xaxis, across, 64)
    figures.categories(ax.yaxis, down, 16)
    what = f"best time in {unit}" if is_written else "best speed"
    ax.set(xlabel=words(x), ylabel=words(y), title=_titled(result, what, recipe))
    if entries:
        figures.legend(ax, entries)
    return ax.figure


def effects(result: Result | Minimum, *, recipe: str | None = None) -> Any:
    """A panel for each parameter that varied, the one with the most effect first. `recipe` is as for `heat_map`."""
    recipe, trials = _of_recipe(result, recipe)
    names = _by_effect(trials)[:_MOST_PANELS]
    if not names:
        raise InputError("no parameter took more than one value, so there is no effect to show")
    rows = math.ceil(len(names) / 4)
    columns = math.ceil(len(names) / rows)
    figure = figures.new_figure(0.9 + 2 * rows)
    panels = figure.subplots(rows, columns, sharey=True, squeeze=False).ravel()
    shares = np.array([100 * _least(result) / trial.seconds for trial in trials])
    scatter = np.random.default_rng(0).uniform(-0.18, 0.18, len(trials))
    for name, ax in zip(names, panels, strict=False):
        values, places = _places(trials, name)
        beside, tops = places + scatter, np.zeros(len(values))
        np.maximum.at(tops, places, shares)
        entries = [
            (ax.scatter(beside[shares > 0], shares[shares > 0], c=BLUE, **_dots(len(trials))), "candidate"),
            (ax.hlines(tops[tops > 0], *(np.flatnonzero(tops) + end for end in (-0.35, 0.35)), color=GREEN), "best"),
        ]
        if not shares.all():
            entries.append((_crosses(ax, beside[shares == 0], shares[shares == 0] - 5, len(trials)), "failed"))
        figures.categories(figures.axes(ax).xaxis, values, 80 // columns - 3)
        ax.set(xlabel=words(name, 80 // columns), xlim=(-0.6, len(values) - 0.4), ylim=(-10, 106))
    for ax in panels[len(names) :]:
        ax.remove()
    figure.supylabel(_SHARE, size="medium")
    figure.suptitle(_titled(result, "the effect of each parameter", recipe))
    figure.align_xlabels()
    figures.legend(figure, entries)
    return figure


def roofline(*results: Result, ax: Any = None) -> Any:
    """Searches on one device, each from its untransformed kernel up to its winner, under what the device can do."""
    if not results or not all(isinstance(result, Result) for result in results):
        raise InputError("roofline takes one or more results of lw.tune")
    device, dtype = results[0].device, results[0].dtype
    if any((result.device, result.dtype) != (device, dtype) for result in results):
        raise InputError("one roofline holds for one device and one dtype, and these results have several")
    work = [(result, result.flops, result.bytes) for result in results if result.flops and result.bytes]
    if len(work) < len(results):
        raise InputError("a roofline needs the counts of flops and bytes, which only a Problem has")
    if any(result.limit() is None for result in results) or (limits := peaks.stored(device)) is None:
        raise InputError(f"the roofline of {device.name} is not known here")
    peak, memory = 1 / limits.limit(10**9, 0, dtype)[0], limits.bandwidth() / 1e9
    caches = max(limits.bandwidth(nbytes) for _, _, nbytes in work) / 1e9
    intensities = [peak / memory, peak / caches, *(flops / nbytes for _, flops, nbytes in work)]
    left, right, ax = min(intensities) / 6, 6 * max(intensities), figures.axes(ax, 4)
    (roof,) = ax.plot([left, peak / memory, right], [left * memory, peak, peak], color=GREY, lw=2)
    entries = [(roof, f"{rounded(memory)} GB/s, and {rounded(peak)} GFLOP/s in {dtype}")]
    if caches > 1.1 * memory:
        (line,) = ax.plot([left, peak / caches, right], [left * caches, peak, peak], color=GREY, ls=":")
        entries.append((line, f"{rounded(caches)} GB/s with the help of caches"))
    lowest, highest = left * memory, peak
    for number, (result, flops, nbytes) in enumerate(work):
        rates = [flops / trial.seconds / 1e9 for trial in result.ranking]
        colour, intensity = (BLUE, ORANGE, PURPLE, GREEN, RED)[number % 5], flops / nbytes
        ax.scatter([intensity] * len(rates), rates, c=colour, marker="_", s=50, lw=1, alpha=0.8)
        if result.baseline.status == "ok":
            ax.scatter(intensity, flops / result.baseline.seconds / 1e9, facecolors="none", edgecolors=colour, s=60)
        label = f"{words(result.name, 20)}: {rounded(rates[0])} GFLOP/s, {share(result, 'limit')}"
        entries.append((ax.scatter(intensity, rates[0], c=colour, marker="*", s=170, zorder=3), label))
        lowest, highest = min(lowest, *rates), max(highest, *rates)
    entries.append((ax.scatter([], [], c=GREY, marker="_", s=50, lw=1), "other candidates"))
    if any(result.baseline.status == "ok" for result in results):
        entries.append((ax.scatter([], [], facecolors="none", edgecolors=GREY, s=60), "untransformed"))
    figures.logarithmic(ax, "x", left, right)
    figures.logarithmic(ax, "y", lowest / 1.6, 1.6 * highest)
    ax.set(xlabel="arithmetic intensity (flops per byte)", ylabel="speed (GFLOP/s)")
    ax.set_title(f"roofline of {words(device.name, 56)}")
    figures.legend(ax, entries, 2)
    return ax.figure


def _trials(result: Any) -> Sequence[Any]:
    if not isinstance(result, Result | Minimum):
        raise InputError(f"expected the result of lw.tune or lw.minimize, not {type(result).__name__}")
    if not result.trials:
        raise InputError("no candidate was tried, so there is nothing to plot")
    if result.best.seconds <= 0:
        raise InputError(f"these plots are of times, which lie above 0, and the least here is {result.best.seconds}")
    return result.trials


def _least(result: Result | Minimum) -> float:
    return min(trial.seconds for trial in (result.best, *result.trials))


def _of_recipe(result: Result | Minimum, recipe: str | None) -> tuple[str, list[Any]]:
    """The name of the recipe, if the search had several, and its trials."""
    groups: dict[str, list[Any]] = {}
    for trial in _trials(result):
        groups.setdefault(getattr(trial, "recipe", ""), []).append(trial)
    if recipe is None:
        recipe = min(groups, key=lambda name: min(trial.seconds for trial in groups[name]))
    elif recipe not in groups:
        raise InputError(unknown("recipe", recipe, filter(None, groups)))
    return recipe if len(groups) > 1 else "", groups[recipe]


def _places(trials: Sequence[Any], name: str) -> tuple[list[str], np.ndarray]:
    """The values that a parameter took, and where among them each trial's stands."""
    taken = [trial.params.get(name, "default") for trial in trials]
    places = {text: place for place, text in enumerate(figures.in_order(taken))}
    return list(places), np.array([places[repr(value)] for value in taken])


def _by_effect(trials: Sequence[Any]) -> list[str]:
    """The parameters that varied, by how much of the variance in speed their values explain beyond chance."""
    speeds = np.array([1 / trial.seconds for trial in trials])
    explained = {}
    for name in dict.fromkeys(name for trial in trials for name in trial.params):
        values, places = _places(trials, name)
        if len(values) > 1:
            means = np.bincount(places, speeds) / np.bincount(places)
            explained[name] = len(trials) * means[places].var() - (len(values) - 1) * speeds.var()
    return sorted(explained, key=lambda name: -explained[name])


def _titled(result: Result | Minimum, what: str, recipe: str = "") -> str:
    names = [words(name, 20) for name in (getattr(result, "name", ""), recipe) if name]
    return f"{', '.join(names)}: {what}" if names else what


def _dots(count: int) -> dict[str, Any]:
    """Many are drawn smaller, and as an image, which keeps a report small."""
    return {"linewidths": 0} | (
        {"s": 24, "alpha": 0.8} if count < _MANY else {"s": 7, "alpha": 0.5, "rasterized": True}
    )


def _crosses(ax: Any, x: Any, y: Any, count: int) -> Any:
    return ax.scatter(x, y, c=RED, marker="x", **_dots(count) | {"linewidths": 1.2 if count < _MANY else 0.7})
