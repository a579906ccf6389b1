"""The progress of a search, in the cell that runs it."""

import contextlib
import math
import time
from collections.abc import Iterator
from typing import Any

from loopwright.common.views import from_extra
from loopwright.display import markup as m
from loopwright.search.result import Progress, ProgressCallback
from loopwright.wording import shortened

_LEAST_PAUSE = 0.2

_handles: dict[int, Any] = {}
"""The bar of the running cell, by its execution count. All the searches of one cell share it."""


@contextlib.contextmanager
def progress_bar() -> Iterator[ProgressCallback]:
    """It is redrawn only after a trial, and needs no widgets. It goes when the search ends."""
    ipython = from_extra("IPython")
    cell = ipython.get_ipython().execution_count
    if cell not in _handles:
        _handles.clear()
        _handles[cell] = from_extra("IPython.display").display({"text/plain": ""}, raw=True, display_id=True)
    handle, drawn = _handles[cell], -math.inf

    def draw(fraction: float, text: str, label: str = "") -> None:
        html = m.panel(m.meter(fraction, width="12em"), " ", text, " ", m.literal(label))
        handle.update({"text/html": str(html), "text/plain": f"{text} {label}"}, raw=True)

    def update(news: Progress) -> None:
        nonlocal drawn
        if news.best is news.trial or time.monotonic() - drawn >= _LEAST_PAUSE:
            drawn = time.monotonic()
            tried = f"{news.done} of {news.budget}" if news.budget else news.done
            best = f", best {m.duration(news.best.seconds)}:" if news.best else ""
            label = shortened(news.best.label) if news.best else ""
            draw(news.fraction, f"{news.elapsed:.0f} s, {tried} tried{best}", label)

    draw(0, "setting up")
    try:
        yield update
    finally:
        handle.update({"text/plain": ""}, raw=True)
