"""`export`: write a winner or a dispatcher as code that needs no Loopwright."""

import os
from collections.abc import Mapping
from typing import Any

from loopwright.backends.devices import resolve
from loopwright.backends.export.formats import write
from loopwright.backends.portfolio import Portfolio, Variant
from loopwright.common.errors import InputError
from loopwright.search.dispatch.dispatcher import Dispatcher, with_settings
from loopwright.search.result import Result
from loopwright.search.trial import Trial, plain


def export(
    winner: Result | Trial | Dispatcher,
    path: str | os.PathLike[str],
    *,
    name: str | None = None,
    settings: Mapping[str, Any] | None = None,
) -> None:
    """Write device source (``.cl``, ``.cu``), a Python module (``.py``) or a C header (``.h``), as `path` ends.

    For the native device, ``.c`` and ``.h`` each write both: a C file, and its header beside it.

    :param name: the prefix of the C functions. By default the kernel's name.
    :param settings: which kernel, of a dispatcher that holds several, such as ``{"order": 4}``.
    """
    if isinstance(winner, Dispatcher):
        portfolio = with_settings(winner._portfolios, settings or {})
    elif isinstance(winner, Result | Trial):
        trial = winner.best if isinstance(winner, Result) else winner
        compiled: Any = trial._compiled
        details = {"recipe": trial.recipe, "params": plain(trial.params), "sizes": compiled._sizes}
        variant = Variant(program=compiled.program, conditions=trial.conditions, **details)
        portfolio = Portfolio.of_one(compiled.program.name, resolve(compiled._device), variant)
    else:
        raise InputError(f"export takes a winner, a Result or a Dispatcher, not {type(winner).__name__}")
    write(portfolio, path, name)
