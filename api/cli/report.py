"""What a command hands back, in both its forms: text for people, and data for `--json`."""

import sys
import traceback
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from loopwright.common.errors import Error, as_shortage
from loopwright.wording import printable

JSON_VERSION = 1
INTERRUPTED = 130

_UNWRAPPED = 1000


@dataclass
class Report:
    data: dict[str, Any]
    text: str
    """For standard output."""
    remarks: str = ""
    """For standard error."""
    status: int = 0

    def __post_init__(self) -> None:
        self.data = {"version": JSON_VERSION, **self.data}


def failure(error: Exception, status: int = 1) -> Report:
    """A deliberate error is one short message. A bug keeps its traceback, from the first frame outside this package."""
    error = error if isinstance(error, Error) else as_shortage(error) or error
    details = {"type": type(error).__name__, "message": str(error)}
    if isinstance(error, Error):
        return Report({"error": details}, "", printable(f"loopwright: {error}\n"), status)
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__name__", "").startswith("loopwright."):
        frames = frames.tb_next
    is_the_files = isinstance(error, SyntaxError) and Path(error.filename or "").is_file()
    shown = frames if frames or is_the_files else error.__traceback__
    details["traceback"] = "".join(traceback.format_exception(type(error), error, shown))
    return Report({"error": details}, "", printable(details["traceback"]), status)


def table(headings: Sequence[str], rows: Iterable[Sequence[str]], *, right: Sequence[str] = ()) -> str:
    """Columns of plain text, wrapped only for a terminal. Those named in `right` hold numbers."""
    grid = Table(box=None, pad_edge=False)
    for heading in headings:
        is_number = heading in right
        grid.add_column(Text(heading), justify="right" if is_number else "left", no_wrap=is_number, overflow="fold")
    for row in rows:
        grid.add_row(*(Text(printable(cell)) for cell in row))
    # While a command runs, `sys.stdout` is standard error.
    is_terminal = sys.__stdout__ is not None and sys.__stdout__.isatty()
    console = Console(force_terminal=is_terminal, force_jupyter=False, width=None if is_terminal else _UNWRAPPED)
    with console.capture() as captured:
        console.print(grid)
    return "".join(f"{line.rstrip()}\n" for line in captured.get().splitlines())
