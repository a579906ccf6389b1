"""Worker processes, seen from outside: spawn, call, pause and kill."""

import contextlib
import math
import os
import pickle
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from loopwright.backends.opencl import width_probe
from loopwright.common.errors import Error, OutOfResources
from loopwright.search.workers.spilling import dumps

STARTUP_SECONDS = 180.0

_FAULTS = {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGTRAP}

# Not multiprocessing's spawn, which would run the user's script again.
_BOOT = (
    "import sys; channel, parent, maker, *sys.path[:] = sys.argv[1:]; "
    "from loopwright.search.workers.main import main; main(int(channel), int(parent), maker)"
)


class WorkerLost(Error):
    """A worker that will not answer. It has been killed."""


class WorkerDied(WorkerLost):
    pass


class WorkerKilled(WorkerDied):
    """By a signal from outside: from a user, a batch system, or the system when a limit is reached."""


class WorkerFaulted(WorkerDied):
    """By the processor, while it ran kernels."""


class WorkerTimedOut(WorkerLost):
    pass


class Worker:
    """A process that holds one object, `service(*arguments)`. It imports at once, and `begin` brings the arguments.

    It leads a process group of its own. So signals reach the compilers that it starts, and Ctrl-C does not reach it.
    """

    def __init__(self, service: str, scratch: Path, *, runs_kernels: bool = False) -> None:
        self._runs_kernels = runs_kernels
        try:
            self._spawn(service, scratch)
        except OSError as error:
            raise OutOfResources(
                f"a worker process cannot be started ({error}). Check the space in {scratch.parent}, and the limits on "
                "processes and open files. workers=1 needs the fewest."
            ) from None
        self.is_alive = True

    def _spawn(self, service: str, scratch: Path) -> None:
        self._folder = Path(tempfile.mkdtemp(dir=scratch))
        ours, theirs = socket.socketpair()
        with ours, theirs, open(self._folder / "log", "wb") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _BOOT, str(theirs.fileno()), str(os.getpid()), service, *map(str, sys.path)],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
                process_group=0,
                env=_environment(self._folder, self._runs_kernels),
            )
            self.connection = Connection(ours.detach())

    def begin(self, *arguments: Any) -> None:
        """The first answer says that the object is ready."""
        self.send("its start", dict(width_probe.known), *arguments)
        self._log_start = 0  # It may have died while importing.

    def send(self, method: str, *arguments: Any) -> None:
        self._log_start = (self._folder / "log").stat().st_size
        self._queued_before = self._queued()
        with contextlib.suppress(ConnectionError):  # `receive` finds out why it died.
            self.connection.send_bytes(dumps((method, arguments)))

    def kept_waiting(self) -> float:
        """Seconds since the last request in which it had work and no core. Only Linux tells, so elsewhere 0."""
        return max((now - self._queued_before.get(thread, 0) for thread, now in self._queued().items()), default=0.0)

    def receive(self, timeout: float = math.inf, grace: float = 0.0, spent: float = 0.0) -> Any:
        """The answer to the last request. Raises the worker's `Error`, or `WorkerLost`.

        Up to `grace` seconds that it is kept waiting by a busy machine do not count against `timeout`, of which the
        caller has `spent` some.
        """
        deadline = time.monotonic() + timeout - spent
        try:
            excused = 0.0
            while not self.connection.poll(max(0.0, min(1.0, deadline + excused - time.monotonic()))):
                if self._process.poll() is not None:  # A child of the worker may hold the connection open.
                    raise EOFError
                excused = min(grace, self.kept_waiting()) if grace else 0.0
                if time.monotonic() >= deadline + excused:
                    raise WorkerTimedOut(f"still running after {timeout:.3g} s")
            value, error = pickle.loads(self.connection.recv_bytes())
        except (EOFError, OSError):
            raise self._post_mortem() from None
        except BaseException:
            self.kill()  # Its answer would be taken for that of the next request.
            raise
        if error is not None:
            raise error
        return value

    def call(self, method: str, *arguments: Any, timeout: float, grace: float = 0.0) -> Any:
        self.send(method, *arguments)
        return self.receive(timeout, grace)

    def pause(self) -> None:
        self._signal(signal.SIGSTOP)

    def resume(self) -> None:
        self._signal(signal.SIGCONT)

    def kill(self) -> None:
        self._signal(signal.SIGKILL)
        self.is_alive = False
        self._process.wait()
        self.connection.close()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _queued(self) -> dict[str, float]:
        seconds = {}
        with contextlib.suppress(OSError):
            for thread in Path(f"/proc/{self._process.pid}/task").iterdir():
                with contextlib.suppress(OSError, ValueError, IndexError):
                    seconds[thread.name] = 1e-9 * int((thread / "schedstat").read_text().split()[1])
        return seconds

    def _signal(self, number: int) -> None:
        if self.is_alive:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, number)

    def _post_mortem(self) -> WorkerDied:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(2)
        with open(self._folder / "log", "rb") as log:
            log.seek(max(self._log_start, os.fstat(log.fileno()).st_size - 2000))
            said = log.read().decode(errors="replace").strip().splitlines()
        self.kill()
        code = self._process.returncode
        how = f"exit code {code}" if code >= 0 else {int(s): s.name for s in signal.Signals}.get(-code, str(code))
        kind = WorkerDied  # Compilers and drivers exit or abort, for the code's faults and for the machine's alike.
        if -code in _FAULTS:
            kind = WorkerFaulted if self._runs_kernels else WorkerDied
        elif code < 0 and -code != signal.SIGABRT:
            kind = WorkerKilled
        return kind(f"died with {how}" + (f": {said[-1][:300]}" if said else ""))


def _environment(folder: Path, runs_kernels: bool) -> dict[str, str]:
    """Caches are private, so that a paused or killed worker holds no lock and leaves no half-written entry.

    PoCL's takes no locks and renames finished files into place. A run shares it, as it carries builds to the device.
    """
    environment = {
        **os.environ,
        "LOOPY_NO_CACHE": "1",
        "PYOPENCL_NO_CACHE": "1",
        "XDG_CACHE_HOME": str(folder),
        "POCL_CACHE_DIR": str(folder.parent / "pocl"),
        "TMPDIR": str(folder),
        "PYTHONHASHSEED": "0",
        "OPENBLAS_NUM_THREADS": "1",
    }
    if not runs_kernels:
        environment["POCL_AFFINITY"] = "0"  # PoCL compiles on its own threads, and two builders' could share a CPU.
    return environment
