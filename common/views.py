"""How the lower layers show themselves in a notebook without importing the code that draws them."""

import contextlib
import importlib
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from loopwright.common.errors import Error, InputError

_load: Callable[[], ModuleType]


def provide(load: Callable[[], ModuleType]) -> None:
    """The package does this as it is imported. `load()` gives a module with `html(thing)` and `progress_bar()`."""
    global _load
    _load = load


class Displayed:
    """Jupyter shows it as a page of HTML."""

    def _repr_html_(self) -> str:
        return str(_load().html(self))


def live_progress(given: Any) -> contextlib.AbstractContextManager[Any]:
    """Gives the function to tell of each trial: the one `given`, or else a bar in a notebook, and None elsewhere."""
    if given is not None and not callable(given):
        raise InputError(f"progress must be a function of one argument, not {given!r}")
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return _load().progress_bar() if given is None and hasattr(shell, "kernel") else contextlib.nullcontext(given)


def from_extra(module: str) -> Any:
    """Import a library that only the `notebook` extra installs."""
    try:
        return importlib.import_module(module)
    except ImportError:
        library = module.partition(".")[0]
        raise Error(f"this needs {library}. Install it with: pip install {library.lower()}") from None
