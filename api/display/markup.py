"""Pieces of HTML. Every plain string that goes in is escaped.

Styles are inline, since Jupyter drops style sheets from a notebook that it has not run. Text takes the page's own
colour, backgrounds are translucent, and the few colours are mid-tones, so one page suits a light and a dark theme.
"""

from collections.abc import Collection, Iterable, Sequence

from markupsafe import Markup

from loopwright import wording

BLUE, GREEN, ORANGE, PURPLE, RED, GREY = "#3a80d9", "#2b9150", "#bf6d17", "#a261d4", "#dd4b4b", "#808080"
SHADE = "rgba(128,128,128,.1)"
MICRO = "µs"

_LONGEST_WORD = 30


class View:
    """A piece of a page. Jupyter displays it, and `html` is its text."""

    def __init__(self, html: str) -> None:
        self.html = str(html)

    def _repr_html_(self) -> str:
        return self.html

    def __repr__(self) -> str:
        return "<a view for Jupyter>"


def tag(name: str, *children: object, **attributes: object) -> Markup:
    """An element. An attribute's name may end in an underscore, as `class_` must."""
    listed = joined(Markup(' {}="{}"').format(key.rstrip("_"), value) for key, value in attributes.items() if value)
    return Markup("<{0}{1}>{2}</{0}>").format(name, listed, joined(children))


def joined(parts: Iterable[object], separator: str = "") -> Markup:
    return Markup.escape(separator).join(
        part if isinstance(part, Markup) else wording.printable(str(part)) for part in parts if part is not None
    )


def panel(*children: object) -> Markup:
    """The outermost element of a view. Its classes keep MathJax from reading dollar signs in names."""
    style = "line-height:1.45;max-width:100%;min-width:0;overflow-wrap:anywhere"
    return tag("div", *children, class_="tex2jax_ignore mathjax_ignore", style=style)


def title(text: object, *remark: object) -> Markup:
    return paragraph(tag("b", text, style="font-size:1.15em"), " ", faint(*remark))


def heading(text: object) -> Markup:
    return tag("p", tag("b", text), style="margin:1em 0 .3em")


def paragraph(*children: object) -> Markup:
    return tag("p", *children, style="margin:.4em 0")


def faint(*children: object) -> Markup:
    return tag("span", *children, style="opacity:.72")


def trouble(text: object) -> Markup:
    return paragraph(tag("span", wording.shortened(str(text)), style=f"color:{RED}"))


def literal(text: object) -> Markup:
    return tag("code", text, style="background:none;padding:0;white-space:pre-wrap")


def folded(summary: object, *children: object) -> Markup:
    return tag("details", tag("summary", summary, style="cursor:pointer;display:list-item"), *children)


def columns(*parts: object) -> Markup:
    """Side by side, or one under another where there is no room."""
    cells = [tag("div", part, style="flex:1 1 22em;min-width:0") for part in parts]
    return tag("div", *cells, style="display:flex;flex-wrap:wrap;gap:0 1em")


def table(headings: Sequence[str], rows: Iterable[Sequence[object]], *, right: Collection[str] = ()) -> Markup:
    """The columns named in `right` hold numbers."""
    styles = ["text-align:right;white-space:nowrap" if name in right else "text-align:left" for name in headings]

    def cell(kind: str, content: object, style: str) -> Markup:
        is_long = len(Markup.escape(content).striptags()) > _LONGEST_WORD
        return tag(kind, content, style=style + ";overflow-wrap:anywhere;min-width:12em" * is_long)

    def line(kind: str, cells: Sequence[object]) -> Markup:
        return tag("tr", *(cell(kind, *pair) for pair in zip(cells, styles, strict=True)))

    body = tag("tbody", *(line("td", row) for row in rows))
    style = "margin:.6em 0;table-layout:auto;overflow-wrap:break-word"
    return tag("div", tag("table", tag("thead", line("th", headings)), body, style=style), style="overflow-x:auto")


def meter(fraction: float, colour: str = BLUE, width: str = "5em") -> Markup:
    """A bar, filled to `fraction`."""
    filled = f"width:{min(max(fraction, 0), 1):.1%};height:100%;background-color:{colour}"
    track = f"display:inline-block;width:{width};height:.6em;background-color:rgba(128,128,128,.25)"
    return tag("span", tag("span", style=f"display:block;{filled}"), style=track)


def duration(seconds: float) -> str:
    return wording.duration(seconds, MICRO)


def amount(nbytes: int) -> str:
    unit, scale = next((pair for pair in (("GiB", 30), ("MiB", 20), ("KiB", 10)) if nbytes >> pair[1]), ("B", 0))
    return f"{nbytes / (1 << scale):.4g} {unit}"
