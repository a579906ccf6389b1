"""The views as one HTML file, which has no script and fetches nothing."""

import contextlib
import io
import os
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from markupsafe import Markup

from loopwright.common.errors import Error, InputError
from loopwright.common.files import as_path, write_text
from loopwright.common.views import from_extra
from loopwright.display import listings, plot, schedules
from loopwright.display import markup as m
from loopwright.display.hooks import html
from loopwright.search.dispatch.dispatcher import Dispatcher
from loopwright.search.result import Result

_INK = "#010203"
"""Pictures are drawn in this colour, which is then replaced by the page's own."""
_PICTURES = {
    **dict.fromkeys(("text.color", "axes.labelcolor", "axes.edgecolor", "xtick.color", "ytick.color"), _INK),
    "savefig.dpi": 160,
    "svg.fonttype": "none",
    "svg.hashsalt": "loopwright",
}
_HEAD = Markup("""<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="generator" content="Loopwright">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'; img-src data:">
<style>
:root { color-scheme: light dark }
body { font: 15px system-ui, sans-serif; max-width: 78em; margin: 0 auto; padding: 1em 1.5em; overflow-wrap: anywhere }
section { border-top: 1px solid #8886; margin-top: 1.5em; padding-top: 1em }
table { border-collapse: collapse; font-size: 14px; font-variant-numeric: tabular-nums }
th, td { padding: .25em .6em; border-bottom: 1px solid #8883 }
code { font-size: 12.5px }
.pictures { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(32em, 100%), 1fr)); gap: 1.5em }
.pictures { margin: 1.5em 0; align-items: start }
svg { width: 100%; height: auto }
</style>
""")


def report(path: str | os.PathLike[str], *things: Any) -> None:
    """Write results with their plots and winners, schedules, dispatchers and comparisons as one HTML file."""
    as_path(path)
    if not things:
        raise InputError("there is nothing to report. Pass results, schedules or dispatchers after the path.")
    sections = [m.tag("section", *_views(thing), id=f"part-{at}") for at, thing in enumerate(things, 1)]
    links = [
        m.tag("li", m.tag("a", thing.name, href=f"#part-{at}"), " ", schedules.setting(thing.sizes, thing.device))
        for at, thing in enumerate(things, 1)
        if isinstance(thing, Result)
    ]
    top = [m.tag("title", "Loopwright report"), m.tag("h1", "Loopwright report")]
    contents = m.tag("ul", *links) if len(links) > 1 else None
    write_text(path, m.joined([_HEAD, *top, contents, *sections, Markup("</html>")], "\n"))


def _views(thing: Any) -> Iterator[Markup]:
    yield Markup(thing.html) if isinstance(thing, m.View) else html(thing)
    if isinstance(thing, Dispatcher):
        yield _pictures(thing, [plot.choices])
    if isinstance(thing, Result):
        yield _pictures(thing, [plot.progress, plot.roofline, plot.heat_map, plot.effects])
        if (schedule := thing.best.schedule) is not None:
            yield m.tag("h3", "The winner") + html(schedule)
        elif program := thing.best.program:  # A store has the code of a user's kernel, but not the kernel.
            source = listings.listing(program.source, program.target)
            yield m.tag("h3", "The winner") + schedules.launches(program, thing.device, thing.sizes)
            yield m.folded(m.tag("b", schedules.LANGUAGES[program.target]), source)


def _pictures(thing: Any, plots: Sequence[Callable[[Any], Any]]) -> Markup:
    try:
        style = from_extra("matplotlib.style")
    except Error as error:
        return m.paragraph(m.faint(f"There are no pictures: {error}"))
    drawn = []
    with style.context(["default", _PICTURES]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # The browser draws the text, in its own fonts.
        for draw in plots:
            with contextlib.suppress(InputError):  # Such as a heat map of a single parameter.
                drawn.append(_svg(draw(thing)))
    return m.tag("div", *drawn, class_="pictures")


def _svg(figure: Any) -> Markup:
    file = io.StringIO()
    figure.savefig(file, format="svg", transparent=True, metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    text = file.getvalue()
    return Markup(re.sub(r"\n\s+", "\n", text[text.index("<svg") :]).replace(f": {_INK}", ": currentColor"))
