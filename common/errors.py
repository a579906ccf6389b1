"""Every error that Loopwright raises on purpose."""

import difflib
import errno
import numbers
from collections.abc import Iterable


class Error(Exception):
    """Base of all Loopwright errors. The message names the cause."""


class InputError(Error, ValueError):
    """A kernel, size, array, space or option that cannot be used as given."""


class UnknownSize(InputError):
    """A size that was not given, and that no array's shape determines."""


class DeviceError(Error):
    """A device that is missing, broken or out of memory."""


class DeviceLost(DeviceError):
    """A fault after which the device cannot be used again in this process, such as CUDA's illegal address."""


class OutOfResources(DeviceError):
    """The machine has no disk space, processes or open files to give, or its tools do not work just now."""


class OutOfMemory(OutOfResources):
    """An allocation that failed, and may succeed once others have freed their memory."""


class BuildError(Error):
    """Code could not be generated for a kernel, or the device's compiler refused it."""


class StoreError(Error):
    """A results store that cannot be read or written."""


class StepError(Error):
    """A step that cannot be applied as written, such as one that names an unknown loop."""


class IllegalStep(StepError):
    """A step that would change what the kernel computes."""


class Rejected(Error):
    """A candidate ruled out before it runs, by `require` or by a limit of the device."""


class InternalError(Error):
    """A bug in Loopwright that a worker met. The message ends with its traceback."""


_SHORTAGES = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.ENOMEM, errno.EAGAIN, errno.EMFILE, errno.ENFILE}


def as_shortage(error: BaseException | None) -> OutOfResources | None:
    """Our own error, if `error` or what caused it says that the machine has run out of something."""
    if error is None or isinstance(error, OutOfResources):
        return error
    if isinstance(error, MemoryError):
        return OutOfMemory("the machine is out of memory" + f" ({error})" * bool(str(error)))
    if isinstance(error, OSError) and error.errno in _SHORTAGES:
        return OutOfResources(f"the machine has reached a limit on disk space, memory, files or processes ({error})")
    return as_shortage(error.__cause__)


def unknown(what: str, name: object, choices: Iterable[str]) -> str:
    """Word the answer to an unknown name: ``no loop 'ii'. The loops are i, j. Did you mean 'i'?``"""
    known = sorted(choices)
    if not known:
        return f"no {what} {name!r}. There are no {what}s."
    close = difflib.get_close_matches(str(name), known, n=1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    return f"no {what} {name!r}. The {what}s are {', '.join(known)}.{hint}"


def check_count(name: str, value: object, least: int = 1, unit: str = "") -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise InputError(f"{name} must be a whole number{unit}, {least} or more, not {value!r}")
    return int(value)
