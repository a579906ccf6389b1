"""Run code that may crash or hang in a child of a worker. The child is paused and killed along with the worker."""

import contextlib
import os
import pickle
import resource
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from loopwright.backends.probe import call_in_child
from loopwright.search.workers.spilling import dumps


class Ended(NamedTuple):
    values: list[Any]
    """All that it had yielded."""
    code: int
    """As `subprocess` gives it: 0, an exit status, or minus the number of a signal."""


def run_apart(shipped: bytes, seconds: int, is_fresh: bool) -> Ended:
    """Call the generator function in `shipped`, which has `seconds` of CPU time before SIGXCPU ends it.

    A fork costs no imports. But it lacks the threads of any driver that the worker has opened, so OpenCL `is_fresh`.
    """
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "request").write_bytes(pickle.dumps((shipped, seconds)))
        Path(folder, "values").touch()
        if is_fresh:
            try:
                done = call_in_child(__name__, "serve", folder, 60 * seconds)
            except subprocess.TimeoutExpired:
                return Ended([], 1)
            code = done.returncode
            sys.stderr.write(done.stderr)
        elif child := os.fork():
            code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        else:
            serve(folder)
        values = []
        with open(Path(folder, "values"), "rb") as file, contextlib.suppress(EOFError, pickle.UnpicklingError):
            while True:
                values.append(pickle.load(file))
        return Ended(values, code)


def serve(folder: str) -> NoReturn:
    try:
        shipped, seconds = pickle.loads(Path(folder, "request").read_bytes())
        hard = resource.getrlimit(resource.RLIMIT_CPU)[1]
        with contextlib.suppress(ValueError):  # A lower limit is in force.
            resource.setrlimit(resource.RLIMIT_CPU, (seconds, hard))
        with open(Path(folder, "values"), "wb", buffering=0) as file:
            values = []  # Their files must outlast this process.
            for value in pickle.loads(shipped)():
                values.append(value)
                file.write(dumps(value))
        os._exit(0)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)
