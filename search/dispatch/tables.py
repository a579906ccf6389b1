"""Tables of text, as editors and spreadsheets really save them: their rows, and the numbers in their cells."""

import contextlib
import csv
import io
import re
from collections.abc import Iterable
from decimal import Decimal, InvalidOperation
from typing import Any, NamedTuple

from loopwright.common.errors import InputError
from loopwright.common.files import decoded, read_bytes

MAX_BYTES = 1 << 20
DELIMITERS = ",;\t| "
_MOST_DIGITS = 18
_HARD_SPACE, _APOSTROPHE = "\udca0", "\udc92"  # Windows' own, with which spreadsheets group digits.
_GROUPED = re.compile(rf"[1-9]\d{{0,2}}([.,'\u2019\s{_HARD_SPACE}{_APOSTROPHE}])\d{{3}}(?:\1\d{{3}})*")
_LAST_LINE = "\0"  # No text holds it, so it stands alone in the last row unless a quote is still open.


class Line(NamedTuple):
    number: int
    """As a spreadsheet shows it."""
    cells: list[str]
    has_open_quote: bool = False
    """Whether its last cell took in all the rows that follow."""


def read_text(path: Any) -> str:
    """Only digits and column names matter, so a label in a Windows code page may stay undecoded."""
    with contextlib.suppress(UnicodeDecodeError):
        if "\0" not in (text := decoded(read_bytes(path, MAX_BYTES), "surrogateescape")):
            return text
    raise InputError(f"{path} is not text. If it is a workbook, save the sheet as CSV.")


def lines_of(path: Any, text: str, delimiter: str) -> list[Line]:
    """The rows that hold anything."""
    is_open = False
    if delimiter == " ":
        table = [line.split() for line in text.splitlines()]
    else:
        file = io.StringIO(f"{text}\n{_LAST_LINE}", newline="")
        try:
            table = list(csv.reader(file, delimiter=delimiter, skipinitialspace=True))
        except csv.Error as error:
            raise InputError(f"{path} is not a table: {error}. Look for a quote that is never closed.") from None
        is_open, table[-1][-1] = table[-1] != [_LAST_LINE], table[-1][-1].removesuffix(_LAST_LINE)
    lines = []
    for number, row in enumerate(table, 1):
        is_swallowing = is_open and number == len(table) and len(row[-1].rstrip(f" \t\r\n{delimiter}").splitlines()) > 1
        lines.append(Line(number, [cell.strip().strip(_HARD_SPACE) for cell in row], is_swallowing))
    return [line for line in lines if any(line.cells)]


def is_number(cell: str) -> bool:
    return bool(re.fullmatch(rf"[-+]?\d[\d.,'_\s{_HARD_SPACE}]*([eE][-+]?\d+)?", cell[:100]))


class Numbers:
    """Reads whole numbers. Whether ``100.000`` is 100 or 100000, only the other `cells` of its table can show."""

    def __init__(self, cells: Iterable[str], delimiter: str, width: int) -> None:
        self._delimiter, self._width = delimiter, width
        self._grouping: set[str] = set()
        self._decimal: set[str] = set()
        for cell in cells:
            if (grouped := _GROUPED.fullmatch(cell)) and not _is_either(cell):
                self._grouping.add(grouped[1])
            elif not grouped and (decimal := re.fullmatch(r"\d+([.,])\d+", cell)):
                self._decimal.add(decimal[1])

    def whole(self, name: str, cell: str) -> int:
        grouped = _GROUPED.fullmatch(cell)
        is_grouped = grouped and self._groups_digits(name, cell, grouped[1])
        try:
            number = Decimal(cell.replace(grouped[1], "") if grouped and is_grouped else cell.replace(",", "."))
        except InvalidOperation:
            number = Decimal("NaN")
        if not number.is_finite() or number.adjusted() >= _MOST_DIGITS or number != number.to_integral_value():
            raise InputError(f"{name} must be a whole number of at most {_MOST_DIGITS} digits, not {cell[:40]!r}")
        if number < 0:
            raise InputError(f"{name} cannot be negative, and is {cell}")
        return int(number)

    def _groups_digits(self, name: str, cell: str, mark: str) -> bool:
        if mark not in ".," or cell.count(mark) > 1:
            return True
        if not _is_either(cell):  # Where commas part the columns, a point is most likely a decimal one.
            return not (mark == "." and self._delimiter == "," and self._width > 1)
        if (mark in self._grouping) != (mark in self._decimal):
            return mark in self._grouping
        if mark == self._delimiter:  # It was in quotes. Who writes decimal commas parts columns by something else.
            return True
        raise InputError(f"{name} is {cell!r}, which may mean {cell[:-4]} or {cell.replace(mark, '')}. Write that.")


def _is_either(cell: str) -> bool:
    return bool(re.fullmatch(r"[1-9]\d{0,2}[.,]000", cell))
