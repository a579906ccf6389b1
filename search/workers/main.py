"""The inside of a worker process: it makes one object, and calls its methods on request until its parent goes."""

import contextlib
import ctypes
import gc
import importlib
import os
import pickle
import resource
import signal
import sys
import threading
import time
import traceback
from multiprocessing.connection import Connection
from typing import Any

from loopwright.backends.opencl import width_probe
from loopwright.common.errors import Error, InternalError, as_shortage
from loopwright.search.workers.spilling import dumps

_PR_SET_PDEATHSIG = 1


def main(channel: int, parent: int, maker: str) -> None:
    """The first request holds what probes found and the arguments of `maker`, whose module is imported meanwhile."""
    _die_with(parent)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # Candidates crash as a matter of course.
    os.set_inheritable(channel, False)
    connection = Connection(channel)
    module, _, name = maker.rpartition(".")
    gc.disable()  # What imports make lives for good, so collections would search it in vain, now and later.
    make, service = getattr(importlib.import_module(module), name), None
    gc.freeze()
    gc.set_threshold(50_000)  # Steps make many small objects and few cycles.
    gc.enable()
    while True:
        try:
            method, arguments = pickle.loads(connection.recv_bytes())
        except (EOFError, OSError):
            os._exit(0)
        reply: tuple[Any, Error | None] = None, None
        try:
            if service is None:
                width_probe.known.update(arguments[0])
                service = make(*arguments[1:])
            else:
                reply = getattr(service, method)(*arguments), None
        except Error as error:
            reply = None, error
        except Exception as error:
            summary = f"internal error in Loopwright ({type(error).__name__}: {error})"
            bug = InternalError(f"{summary}. A worker failed in {method}:\n{traceback.format_exc()}")
            reply = None, as_shortage(error) or bug
        connection.send_bytes(dumps(reply))  # It is kept until the next request, for the sake of its files.
        del arguments


def _die_with(parent: int) -> None:
    """Linux sends the signal even to a worker that is paused or stuck in C. Elsewhere a thread keeps watch."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError, AttributeError):
            if ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL)) == 0:
                if os.getppid() != parent:
                    os._exit(1)
                return

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()
