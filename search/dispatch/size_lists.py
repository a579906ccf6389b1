"""Size lists: which row of a table is the header, and which of its columns hold sizes."""

import difflib
import re
from collections.abc import Callable, Sequence
from typing import Any

from loopwright.common.errors import InputError, unknown
from loopwright.search.dispatch.tables import DELIMITERS, Line, Numbers, is_number, lines_of, read_text

MAX_ROWS = 1000

_LABELS = {"case", "comment", "description", "entry", "id", "idx", "index", "item", "label", "layer", "line", "name",
    "no", "note", "notes", "nr", "op", "problem", "remark", "remarks", "row", "run", "stage", "test"}  # fmt: skip
"""Words for a column that tells the rows apart, and may do so by numbers."""

Check = Callable[[dict[str, Any]], object]


def read_sizes(
    path: Any, names: Sequence[str], words: Sequence[str] = (), check: Check | None = None, is_partial: bool = False
) -> list[dict[str, Any]]:
    """The rows of a table whose header holds some of `names`. Columns in `words` hold text, and the rest whole numbers.

    `check` may refuse a row with an `InputError`, to which the row's number is added. With `is_partial`, other columns
    may hold numbers too.
    """
    delimiter, (number, header, _), body = _table(path, names, words)
    if not body:
        raise InputError(f"{path}: there are no sizes after the header in row {number}")
    if len(body) > MAX_ROWS:
        raise InputError(f"{path} has {len(body)} sizes, and the limit is {MAX_ROWS}")
    try:
        columns = _columns(header, names)
        for at in range(len(header)):
            if at not in columns.values():
                cells = [] if is_partial else [line.cells[at] for line in body if any(line.cells[at : at + 1])]
                _check_is_no_size(header[at], at, cells, names, [n for n in names if n not in columns], words, check)
        numeric = [at for name, at in columns.items() if name not in words]
        numbers = Numbers(
            (cell for line in body for at in numeric for cell in line.cells[at : at + 1]),
            delimiter,
            len(header),
        )
        rows: list[dict[str, Any]] = []
        for line in body:
            number, cells = line.number, line.cells + [""] * len(header)
            _check_is_aligned(line.cells, len(header), numeric, delimiter)
            rows.append({})
            for name, at in columns.items():
                if not cells[at]:
                    raise InputError(f"{name} is empty")
                rows[-1][name] = cells[at].lower() if name in words else numbers.whole(name, cells[at])
            if check:
                check(rows[-1])
    except InputError as error:
        raise InputError(f"{path}, row {number}: {error}") from None
    return rows


def _table(path: Any, names: Sequence[str], words: Sequence[str]) -> tuple[str, Line, list[Line]]:
    """The delimiter that gives the likeliest header, that header, and the rows of sizes below it."""
    text = read_text(path)
    tables = {delimiter: lines_of(path, text, delimiter) for delimiter in DELIMITERS}
    kept = {mark: [line for line in lines if not _is_comment(line, names, mark)] for mark, lines in tables.items()}
    headers = {delimiter: _header(lines, names) for delimiter, lines in kept.items()}
    delimiter = max(headers, key=lambda delimiter: headers[delimiter][0])
    (matches, start), lines = headers[delimiter], kept[delimiter]
    header = lines[start].cells if matches else []
    numbers = sum(_name(cell, names) not in (None, *words) for cell in header[:MAX_ROWS])
    for line in tables[delimiter if matches else DELIMITERS[0]]:
        if line.has_open_quote or (numbers and _holds_rows(line, delimiter, numbers, len(header))):
            raise InputError(f"{path}, row {line.number}: a quote is never closed, and takes in the rows that follow")
    if not matches:
        raise InputError(f"{path}: no row names the sizes. Put a header first, with some of: {', '.join(names)}.")
    return delimiter, lines[start], [line for line in lines[start + 1 :] if line.cells != header]


def _is_comment(line: Line, names: Sequence[str], delimiter: str) -> bool:
    is_header = line.cells[0] == "#" and delimiter != " " and any(_name(cell, names) for cell in line.cells[:MAX_ROWS])
    return bool(re.match(r"#(\s|$)", line.cells[0])) and not is_header


def _holds_rows(line: Line, delimiter: str, numbers: int, width: int) -> bool:
    """Whether a stray quote was closed only by one in a later row. A remark of several lines looks otherwise."""
    parts = (part.split(delimiter) for cell in line.cells if len(texts := cell.splitlines()) > 1 for part in texts)
    return any(len(row) >= min(width, 2) and sum(is_number(cell.strip()) for cell in row) >= numbers for row in parts)


def _name(cell: str, names: Sequence[str]) -> str | None:
    spelt = re.sub(r"[\s-]+", "_", cell)
    alike = [name for name in names if name.casefold() == spelt.casefold()]
    return spelt if spelt in names else alike[0] if len(alike) == 1 else None


def _header(lines: Sequence[Line], names: Sequence[str]) -> tuple[int, int]:
    """How many sizes the likeliest header names, and where it is. Of equals it is the last before any numbers."""
    best = (0, 0)
    for at, line in enumerate(lines[:MAX_ROWS]):
        matches = len({_name(cell, names) for cell in line.cells[:MAX_ROWS]} - {None})
        if best[0] and any(map(is_number, line.cells[:MAX_ROWS])) and not matches:
            break
        best = max(best, (matches, at))
    return best


def _columns(header: Sequence[str], names: Sequence[str]) -> dict[str, int]:
    columns: dict[str, int] = {}
    for at, cell in enumerate(header):
        if (name := _name(cell, names)) and columns.setdefault(name, at) != at:
            raise InputError(f"the column {name} comes twice")
    return columns


def _check_is_no_size(
    heading: str,
    at: int,
    cells: Sequence[str],
    names: Sequence[str],
    unlisted: Sequence[str],
    words: Sequence[str],
    check: Check | None,
) -> None:
    """Labels and remarks are passed over. What may be a misnamed size is not, or a default would take its place."""
    numbers = [cell for cell in cells if is_number(cell)]
    for name in difflib.get_close_matches(heading.casefold(), unlisted, cutoff=0.75):
        if any(_suits(name, cell, check) for cell in cells) if name in words else numbers:
            raise InputError(unknown("size", heading[:40], names))
    parts = {*re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", heading).casefold())} - {"num", "number"}
    is_label = heading.startswith("#") or (at == 0 and not heading) or (parts and parts <= _LABELS)
    has_every_size = all(name in words for name in unlisted)
    if not numbers or is_label or 2 * len(numbers) < len(cells) or (has_every_size and _counts_rows(cells)):
        return
    fault = unknown("size", heading[:40], names) if heading else f"column {at + 1} has numbers, but no name."
    raise InputError(f"{fault} To have a column of numbers passed over, start its heading with #.")


def _counts_rows(cells: Sequence[str]) -> bool:
    return any(all(cell.rstrip(".") == str(n) for n, cell in enumerate(cells, first)) for first in (0, 1))


def _suits(name: str, cell: str, check: Check | None) -> bool:
    try:
        if check:
            check({name: cell.lower()})
    except InputError:
        return False
    return True


def _check_is_aligned(cells: Sequence[str], width: int, numeric: Sequence[int], delimiter: str) -> None:
    """A comma in a number that has no quotes around it moves all that follows one column on."""
    extra = next((cell for cell in cells[width:] if is_number(cell)), None)
    fault = f"{extra[:40]!r} lies beyond the header's {width} columns. " if extra else ""
    for at in numeric if delimiter == "," else ():
        if at + 1 < len(cells) and re.fullmatch(r"[1-9]\d{0,2},\d{3}", joined := ",".join(cells[at : at + 2])):
            is_padded = cells[at + 1].startswith("0")
            if extra or (at + 1 not in numeric and (is_padded or any(cells[width:]))):
                raise InputError(f"{fault}If {joined} is one number, write {joined.replace(',', '')}.")
    if fault:
        raise InputError(fault.rstrip())
