"""The user's files, and things in them that the command line names as ``file.py:name``."""

import hashlib
import re
import sys
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from loopwright.common.errors import InputError, unknown
from loopwright.common.files import as_path


def is_file_spec(spec: str) -> bool:
    return ":" in spec or spec.endswith(".py")


def split(spec: str) -> tuple[str, str]:
    """The path, and the name if there is one."""
    path, _, name = (spec, "", "") if spec.endswith(".py") or ":" not in spec else spec.rpartition(":")
    return path, name


def load(spec: str, what: str, suits: Callable[[Any], bool]) -> Any:
    """The object that `spec` names. With no ``:name``, the only one in the file that `suits`."""
    path, name = split(spec)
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


def inputs(spec: str | None) -> Mapping[str, Any]:
    """From an archive of NumPy's, or from a dict in a Python file."""
    import numpy as np

    if spec is None:
        return {}
    if is_file_spec(spec) and not spec.endswith(".npz"):
        found = load(spec, "dict of inputs", lambda value: isinstance(value, Mapping))
        if not isinstance(found, Mapping):
            raise InputError(f"{spec} is a {type(found).__name__}, not a dict of inputs by name")
        return found
    try:
        with np.load(as_path(spec), allow_pickle=False) as archive:
            return {name: archive[name][()] for name in archive.files}
    except OSError as error:
        raise InputError(f"cannot read {spec!r}: {error.strerror or error}") from None
    except (ValueError, TypeError, EOFError, zipfile.BadZipFile):
        raise InputError(f"{spec} is not an archive of named arrays, as numpy.savez writes") from None


def strategy(spec: str) -> Any:
    """The user's own class, or else the name as it is."""
    return load(spec, "strategy", lambda value: hasattr(value, "ask")) if is_file_spec(spec) else spec


def stem(name: str) -> str:
    """`name` as the start of a file's name."""
    return re.sub(r"[^\w-]", "_", name)


def check_spared(source: Any, out: str) -> None:
    """A slip must not write over what the command reads."""
    if as_path(out).exists() and as_path(source).is_file() and as_path(out).samefile(as_path(source)):
        raise InputError(f"this would write over {source}, which is the file being read. Name another.")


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
