"""Progress on standard error: a bar on a terminal, and elsewhere a line for each new best."""

import contextlib
import warnings
from collections.abc import Iterator

from rich import progress as bars
from rich.console import Console

from loopwright.search.failures import FailureWarning
from loopwright.search.result import Progress, ProgressCallback
from loopwright.wording import duration, printable


@contextlib.contextmanager
def shown() -> Iterator[ProgressCallback]:
    console = Console(stderr=True, markup=False, highlight=False, emoji=False)
    # It is redrawn only after a trial: a thread that animated it would take a core from the kernel being timed.
    bar = bars.Progress(
        bars.BarColumn(bar_width=24),
        bars.TextColumn("{task.description}", markup=False),
        console=console,
        auto_refresh=False,
        transient=True,
    )
    task = bar.add_task("setting up", total=1)

    def update(news: Progress) -> None:
        tried = f"{news.done}/{news.budget}" if news.budget else str(news.done)
        best = f", best {duration(news.best.seconds)}" if news.best else ""
        text = f"{news.elapsed:.0f} s, {tried} tried{best}"
        if console.is_interactive:
            bar.update(task, completed=news.fraction, description=text, refresh=True)
        elif news.best is news.trial:
            console.print(printable(f"{text}: {news.trial.label}"), soft_wrap=True)

    with bar if console.is_interactive else contextlib.nullcontext(), warnings.catch_warnings():
        warnings.simplefilter("ignore", FailureWarning)  # The report has the notes.
        yield update
