"""Things named on the command line as ``file.py:name``."""

import hashlib
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from loopwright.backends.errors import InputError, unknown


def is_file_spec(spec: str) -> bool:
    return ":" in spec or spec.endswith(".py")


def load(spec: str, what: str, suits: Callable[[Any], bool]) -> Any:
    """The object that `spec` names. With no ``:name``, the only one in the file that `suits`."""
    path, _, name = (spec, "", "") if spec.endswith(".py") or ":" not in spec else spec.rpartition(":")
    module = _run(path)
    found = vars(module)
    if name in found:
        return found[name]
    public = {key: value for key, value in found.items() if not key.startswith("_")}
    suitable = [key for key, value in public.items() if suits(value)]
    if not name and len(suitable) == 1:
        return found[suitable[0]]
    functions = [key for key, value in public.items() if getattr(value, "__module__", None) == module.__name__]
    choices = list(dict.fromkeys(suitable + functions))
    if name:
        raise InputError(f"{path} has {unknown('name', name, choices)}")
    names = f"The names are {', '.join(choices)}." if choices else "It defines none."
    raise InputError(f"say which {what} of {path} to use, as {path}:NAME. {names}")


def _run(path: str) -> ModuleType:
    """Run a file once, as a module that cannot be imported, so that its functions go to the workers by value."""
    try:
        file = Path(path).expanduser().resolve()
        source = file.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path!r}: {error.strerror}") from None
    except RuntimeError as error:
        raise InputError(f"cannot read {path!r}: {error}") from None
    if b"\0" in source:
        raise InputError(f"{path} is not Python source: save it as UTF-8 text")
    name = f"_file_{hashlib.sha256(bytes(file) + source).hexdigest()[:12]}"
    if name not in sys.modules:
        code = compile(source, str(file), "exec", dont_inherit=True)
        if str(file.parent) not in sys.path:
            sys.path.append(str(file.parent))  # Last, so that a neighbour called `random.py` hides nothing.
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = str(file)
        arguments, sys.argv = sys.argv, [path]
        try:
            exec(code, vars(module))
        except BaseException as error:
            del sys.modules[name]
            if isinstance(error, SystemExit):
                raise InputError(f'{path} exits when loaded: put that under `if __name__ == "__main__":`') from None
            raise
        finally:
            sys.argv = arguments
    return sys.modules[name]
