"""Calls in a forked child give the right answer or an error that names the fork."""

import ctypes
import multiprocessing
import re
import subprocess

import numpy as np
import pytest
from call_routes import exported, on, open_route

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")]

X = np.arange(100, dtype=np.float32)


@pytest.fixture
def route(request):
    return open_route(request)


def in_child(function):
    """What it returns there, or the text of its error."""
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()

    def report():
        try:
            theirs.send(function())
        except Exception as error:
            theirs.send(f"{type(error).__name__}: {error}")

    child = context.Process(target=report)
    child.start()
    try:
        assert ours.poll(60), "the child hangs"
        return ours.recv()
    finally:
        child.kill()
        child.join()


@on(["compiled-opencl", "compiled-opencl-arrays", "module-opencl", "compiled-gpu", "compiled-gpu-cupy", "module-gpu"])
def test_a_driver_that_the_parent_started_is_refused(route):
    axpy, x = route.kernel("axpy"), route.put(X)
    axpy(alpha=1, x=x, y=x, out=route.put(X))
    for call in (lambda: axpy(alpha=1, x=x, y=x, out=x), lambda: route.kernel("axpy")(alpha=1, x=x, y=x)):
        assert re.match("DeviceError: (OpenCL|CUDA) cannot run in this process, which was forked", in_child(call))
    assert axpy(alpha=1, x=X, y=X)["out"].tolist() == (2 * X).tolist()


@on(["compiled-native", "module-native", "compiled-emulator"])
def test_the_host_s_own_devices_work(route):
    axpy = route.kernel("axpy")
    axpy(alpha=1, x=X, y=X)
    assert in_child(lambda: axpy(alpha=2, x=X, y=X)["out"].tolist()) == (3 * X).tolist()


def test_exported_c_works_after_its_parent_has_used_threads(native, tmp_path):
    command = ["gcc", "-shared", "-fPIC", "-fopenmp", exported("axpy", native, ".c"), "-o", tmp_path / "axpy.so"]
    subprocess.run(command, check=True)
    library, plan = ctypes.CDLL(str(tmp_path / "axpy.so")), ctypes.pointer(ctypes.c_void_p())
    assert not library.tuned_create(plan, 2)

    def launch():
        out = 0 * X
        assert not library.tuned_launch(plan, ctypes.c_float(2), X.ctypes, X.ctypes, out.ctypes, 100)
        return out.tolist()

    assert launch() == in_child(launch) == (3 * X).tolist()
