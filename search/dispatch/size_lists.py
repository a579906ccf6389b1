"""Size lists, as editors and spreadsheets really save them."""

import contextlib
import csv
import difflib
import io
import re
from collections.abc import Callable, Sequence
from decimal import Decimal, InvalidOperation
from typing import Any

from loopwright.common.errors import InputError, unknown
from loopwright.common.files import decoded, read_bytes

MAX_BYTES = 1 << 20
MAX_ROWS = 1000
_MOST_DIGITS = 18
_DELIMITERS = ",;\t| "
_HARD_SPACE, _APOSTROPHE = "\udca0", "\udc92"  # Windows' own, with which spreadsheets group digits.
_GROUPED = re.compile(rf"[1-9]\d{{0,2}}([.,'\u2019\s{_HARD_SPACE}{_APOSTROPHE}])\d{{3}}(?:\1\d{{3}})*")

Lines = list[tuple[int, list[str]]]


def read_sizes(
    path: Any,
    names: Sequence[str],
    words: Sequence[str] = (),
    check: Callable[[dict[str, Any]], object] | None = None,
    is_partial: bool = False,
) -> list[dict[str, Any]]:
    """The rows of a table whose header holds some of `names`. Columns in `words` hold text, and the rest whole numbers.

    `check` may refuse a row with an `InputError`, to which the row's number is added. With `is_partial`, other columns
    may hold numbers too.
    """
    text = _text(path)
    tables = [(delimiter, _lines(path, text, delimiter)) for delimiter in _DELIMITERS]
    headers = [(_header(lines, names), delimiter, lines) for delimiter, lines in tables]
    (matches, start), delimiter, lines = max(headers, key=lambda found: found[0][0])
    if not matches:
        raise InputError(f"{path}: no row names the sizes. Put a header first, with some of: {', '.join(names)}.")
    (number, header), body = lines[start], lines[start + 1 :]
    body = [(row, cells) for row, cells in body if cells != header]
    if not body:
        raise InputError(f"{path}: there are no sizes after the header in row {number}")
    if len(body) > MAX_ROWS:
        raise InputError(f"{path} has {len(body)} sizes, and the limit is {MAX_ROWS}")
    try:
        columns = _columns(header, [] if is_partial else body, names)
        rows = []
        for line in body:
            number, cells = line
            if extra := next((cell for cell in cells[len(header) :] if _is_number(cell)), None):
                raise InputError(f"{extra[:40]!r} lies beyond the header's {len(header)} columns")
            cells = cells + [""] * len(header)
            rows.append({name: _value(name, cells[at], name in words, delimiter) for name, at in columns.items()})
            if check:
                check(rows[-1])
    except InputError as error:
        raise InputError(f"{path}, row {number}: {error}") from None
    return rows


def _text(path: Any) -> str:
    """Only digits and column names matter, so a label in a Windows code page may stay undecoded."""
    with contextlib.suppress(UnicodeDecodeError):
        if "\0" not in (text := decoded(read_bytes(path, MAX_BYTES), "surrogateescape")):
            return text
    raise InputError(f"{path} is not text. If it is a workbook, save the sheet as CSV.")


def _lines(path: Any, text: str, delimiter: str) -> Lines:
    """The rows that hold anything but a comment, numbered as a spreadsheet shows them."""
    if delimiter == " ":
        table = [line.split() for line in text.splitlines()]
    else:
        try:
            table = list(csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True))
        except csv.Error as error:
            raise InputError(f"{path} is not a table: {error}") from None
    rows = [(number, [cell.strip().strip(_HARD_SPACE) for cell in cells]) for number, cells in enumerate(table, 1)]
    return [(number, cells) for number, cells in rows if any(cells) and not re.match(r"#(\s|$)", cells[0])]


def _name(cell: str, names: Sequence[str]) -> str | None:
    spelt = re.sub(r"[\s-]+", "_", cell)
    alike = [name for name in names if name.casefold() == spelt.casefold()]
    return spelt if spelt in names else alike[0] if len(alike) == 1 else None


def _header(lines: Lines, names: Sequence[str]) -> tuple[int, int]:
    """How many sizes the likeliest header names, and where it is. Of equals it is the last before any numbers."""
    best = (0, 0)
    for at, (_, cells) in enumerate(lines[:MAX_ROWS]):
        matches = len({_name(cell, names) for cell in cells[:MAX_ROWS]} - {None})
        if best[0] and any(map(_is_number, cells[:MAX_ROWS])) and not matches:
            break
        best = max(best, (matches, at))
    return best


def _columns(header: list[str], body: Lines, names: Sequence[str]) -> dict[str, int]:
    """Columns of remarks are passed over. One that may be a misspelt size is not, or a default would take its place."""
    columns: dict[str, int] = {}
    for at, cell in enumerate(header):
        if name := _name(cell, names):
            if name in columns:
                raise InputError(f"the column {name} comes twice")
            columns[name] = at
            continue
        has_numbers = any(_is_number(cells[at]) for _, cells in body if at < len(cells))
        is_counter = at == 0 and cell in ("", "#")
        if (has_numbers and not is_counter) or difflib.get_close_matches(cell.casefold(), names, cutoff=0.75):
            raise InputError(unknown("size", cell[:40], names) if cell else f"column {at + 1} has numbers, but no name")
    return columns


def _is_number(cell: str) -> bool:
    return bool(re.fullmatch(rf"[-+]?\d[\d.,'\s{_HARD_SPACE}]*([eE][-+]?\d+)?", cell[:100]))


def _value(name: str, cell: str, is_word: bool, delimiter: str) -> Any:
    if not cell:
        raise InputError(f"{name} is empty")
    if is_word:
        return cell.lower()
    digits = cell.replace(",", ".")
    if grouped := _GROUPED.fullmatch(cell):
        mark = grouped[1]
        is_single = mark in ".," and cell.count(mark) == 1
        if is_single and delimiter != "," and cell.endswith("000"):
            raise InputError(f"{name} is {cell!r}, which may mean {cell[:-4]} or {cell.replace(mark, '')}. Write that.")
        if not (is_single and delimiter == "," and mark == "."):
            digits = cell.replace(mark, "")
    try:
        number = Decimal(digits)
    except InvalidOperation:
        number = Decimal("NaN")
    if not number.is_finite() or number.adjusted() >= _MOST_DIGITS or number != number.to_integral_value():
        raise InputError(f"{name} must be a whole number of at most {_MOST_DIGITS} digits, not {cell[:40]!r}")
    if number < 0:
        raise InputError(f"{name} cannot be negative, and is {cell}")
    return int(number)
