"""Pickle recipes for workers, wherever they were defined: a notebook, a script, a test or a library."""

import contextlib
import hashlib
import os
import site
import sys
import sysconfig
from collections.abc import Iterable
from types import ModuleType
from typing import Any

import cloudpickle

from loopwright.common.errors import InputError
from loopwright.search.workers.spilling import dumps


def ship(value: Any, functions: Iterable[Any]) -> bytes:
    """Pickle `value`, with the user's code inside it by value.

    A worker then runs `functions` as this process has them, and does not import (and so run) the files that hold them.
    """
    homes = {getattr(getattr(function, "func", function), "__module__", None) for function in functions}
    own = _users_modules()
    unreachable = [module for module in own if not _can_be_imported(module.__name__)]
    try:
        return _dumps(value, [module for module in own if module.__name__ in homes or module in unreachable])
    except Exception:
        try:  # A global such as a lock cannot be pickled, but importing its module makes one.
            return _dumps(value, unreachable)
        except Exception as error:
            raise InputError(
                f"the recipe, its parameters or the kernel cannot be sent to a worker ({error}). "
                "They must not refer to open files, locks, OpenCL objects or the like."
            ) from None


def fingerprint(value: Any, functions: Iterable[Any]) -> str:
    """Changes when `value` does, or any of the user's imported files. It may change for no such reason, too."""
    functions = list(functions)
    homes = [sys.modules.get(getattr(function, "__module__", "")) for function in functions]
    digest = hashlib.sha256(ship(value, functions))
    files = {vars(module).get("__file__") for module in (*_users_modules(), *homes) if module}
    for file in sorted(filter(None, files)):
        with contextlib.suppress(OSError):
            digest.update(f"{file} {os.stat(file).st_mtime_ns}".encode())
    return digest.hexdigest()


def _dumps(value: Any, by_value: list[ModuleType]) -> bytes:
    added = [module for module in by_value if module.__name__ not in cloudpickle.list_registry_pickle_by_value()]
    for module in added:
        cloudpickle.register_pickle_by_value(module)
    try:
        return dumps(value, cloudpickle.Pickler)
    finally:
        for module in added:
            cloudpickle.unregister_pickle_by_value(module)


def _users_modules() -> list[ModuleType]:
    installed = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
    found = []
    for name, module in list(sys.modules.items()):
        attributes = vars(module) if type(module) is ModuleType else {}
        path = attributes.get("__file__") or ""
        is_library = path.startswith(installed) or name.partition(".")[0] in ("__main__", "loopwright", "loopy")
        if attributes.get("__name__") == name and path.endswith(".py") and not is_library:
            found.append(module)
    return found


def _can_be_imported(name: str) -> bool:
    top = name.partition(".")[0]
    return any(hasattr(finder, "find_spec") and finder.find_spec(top, None) for finder in sys.meta_path)
