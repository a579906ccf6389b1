"""Source code with colours, and the differences between two versions of it."""

import difflib
import itertools
import re
from collections.abc import Sequence
from typing import Any

from markupsafe import Markup
from pygments.lexers import get_lexer_by_name
from pygments.token import Token

from loopwright.display.markup import BLUE, GREEN, GREY, ORANGE, PURPLE, SHADE, faint, joined, paragraph, tag
from loopwright.wording import counted

_MOST_LINES = 400
_MOST_CHANGED_LINES = 50
_CONTEXT = 2
_FONTS = "ui-monospace,Menlo,Consolas,DejaVu Sans Mono,monospace"

_LEXERS = {"opencl": "cuda", "cuda": "cuda", "c": "c", "python": "python"}
_COLOURS = [
    (Token.Comment.Preproc, PURPLE),
    (Token.Comment, GREY),
    (Token.Keyword.Type, GREEN),
    (Token.Keyword, BLUE),
    (Token.Name.Builtin, PURPLE),
    (Token.Name.Decorator, PURPLE),
    (Token.Literal.String, GREEN),
    (Token.Literal.Number, ORANGE),
]
_WORDS = [
    (re.compile(r"__(kernel|global|local|private|constant|attribute__|launch_bounds__|restrict__)"), BLUE),
    (re.compile(r"(lw_)?(u?(char|short|int|long)|half|float|double)\d+\w*|lw_index"), GREEN),
    (re.compile(r"barrier|get_(group|local|global)_id|v(load|store)\w+"), PURPLE),
]
_REMOVED, _ADDED = "rgba(221,75,75,.16)", "rgba(43,145,80,.18)"


def listing(source: str, language: str) -> Markup:
    """`language` is "opencl", "cuda", "c" or "python"."""
    lines = source.splitlines()
    return _block(_highlighted(lines[:_MOST_LINES], language)) + _rest(len(lines) - _MOST_LINES)


def change(before: str, after: str, language: str) -> tuple[Markup, str]:
    """The lines that differ, one version under the other, and their count in words. Indentation is no difference."""
    old, new = before.splitlines(), after.splitlines()
    rows: list[tuple[str, str]] = []
    for hunk in _matcher(old, new).get_grouped_opcodes(_CONTEXT):
        rows += [(" ", "...")] * bool(rows)
        for kind, a, b, c, d in hunk:
            rows += [("-", line) for line in old[a:b] if kind != "equal"]
            rows += [(" " if kind == "equal" else "+", line) for line in new[c:d]]
    if not rows:
        return paragraph(faint("The code is the same.")), "same code"
    signs = [sign for sign, _ in rows]
    shown = _highlighted([line for _, line in rows[:_MOST_CHANGED_LINES]], language)
    block = _block([_marked(sign, line) for sign, line in zip(signs, shown, strict=False)])
    return block + _rest(len(rows) - _MOST_CHANGED_LINES), f"+{signs.count('+')} -{signs.count('-')} lines"


def side_by_side(left: str, right: str, language: str) -> Markup:
    """Both in full, with like lines level with each other, and unlike ones marked."""
    old, new = left.splitlines(), right.splitlines()
    ours, theirs = _highlighted(old[:_MOST_LINES], language), _highlighted(new[:_MOST_LINES], language)
    rows = [
        (
            Markup(" ") if one is None else _marked(" " if kind == "equal" else "-", one),
            Markup(" ") if other is None else _marked(" " if kind == "equal" else "+", other),
        )
        for kind, a, b, c, d in _matcher(old[:_MOST_LINES], new[:_MOST_LINES]).get_opcodes()
        for one, other in itertools.zip_longest(ours[a:b], theirs[c:d])
    ]
    halves = [tag("div", _block(half), style="flex:1 1 0;min-width:0") for half in zip(*rows, strict=True)]
    return tag("div", *halves, style="display:flex;gap:1em") + _rest(max(len(old), len(new)) - _MOST_LINES)


def _matcher(old: Sequence[str], new: Sequence[str]) -> difflib.SequenceMatcher[str]:
    return difflib.SequenceMatcher(None, [line.strip() for line in old], [line.strip() for line in new])


def _highlighted(lines: Sequence[str], language: str) -> list[Markup]:
    done: list[list[object]] = [[]]
    tokens = get_lexer_by_name(_LEXERS[language], stripnl=False).get_tokens("\n".join(lines))
    for colour, run in itertools.groupby(tokens, key=lambda token: _colour(*token)):
        for number, piece in enumerate("".join(text for _, text in run).split("\n")):
            done += [[]] if number else []
            done[-1].append(tag("span", piece, style=f"color:{colour}") if colour and piece.strip() else piece)
    return [joined(pieces) for pieces in done[: len(lines)]]


def _colour(kind: Any, text: str) -> str | None:
    known = next((colour for parent, colour in _COLOURS if kind in parent), None)
    return known or next((colour for pattern, colour in _WORDS if pattern.fullmatch(text)), None)


def _marked(sign: str, line: Markup) -> Markup:
    if sign == " ":
        return joined(["  ", line])
    style = f"display:inline-block;min-width:100%;background-color:{_ADDED if sign == '+' else _REMOVED}"
    return tag("span", sign, " ", line, style=style)


def _block(lines: Sequence[Markup]) -> Markup:
    style = f"margin:.3em 0;padding:.5em;background-color:{SHADE};overflow-x:auto;white-space:pre;font-size:12px"
    return tag("pre", joined(lines, "\n"), style=f"{style};line-height:1.4;font-family:{_FONTS}")


def _rest(count: int) -> Markup:
    return paragraph(faint(f"And {counted(count, 'more line')}.")) if count > 0 else Markup()
