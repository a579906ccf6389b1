"""Keeps tests out of the user's own cache and store, and hands them real devices."""

import compileall
import gc
import glob
import os
import shutil
import tempfile

import pytest
from repeats import is_repeat

import loopwright

DEVICES = {"device", "native", "opencl", "simulator", "emulator", "cuda", "gpu", "build"}


def pytest_addoption(parser):
    parser.addoption("--fast", action="store_true", help="run only what needs no device and is not marked slow")
    parser.addoption("--all", action="store_true", help="also run the cases that tests/repeats.py names")
    parser.addoption("--renew-golden", action="store_true", help="write tests/codegen/golden from the generator")


def pytest_configure(config):
    # Set before collection, since drivers read their environment once. Parallel workers inherit the cache.
    folder = tempfile.mkdtemp(prefix="loopwright-tests-")
    config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))
    os.environ["LOOPWRIGHT_DATA_DIR"] = os.path.join(folder, "data")
    if not hasattr(config, "workerinput"):
        os.environ["LOOPWRIGHT_CACHE_DIR"] = os.path.join(folder, "cache")
        # Under PYTHONDONTWRITEBYTECODE, as in many containers, each of hundreds of workers would compile these again.
        for source in glob.glob(f"{glob.escape(loopwright.__path__[0])}/**/*.py", recursive=True):
            compileall.compile_file(source, quiet=2)
    os.environ.pop("PYOPENCL_CTX", None)
    if config.getoption("--fast"):  # A test that opens a device without asking for its fixture then fails.
        os.environ.update(OCL_ICD_VENDORS="none", CC="false", CUDA_VISIBLE_DEVICES="")


def pytest_collection_modifyitems(config, items):
    left = set() if config.getoption("--all") else {item for item in items if is_repeat(item.nodeid)}
    if config.getoption("--fast"):
        left |= {item for item in items if DEVICES.intersection(item.fixturenames) or item.get_closest_marker("slow")}
    config.hook.pytest_deselected(items=list(left))
    items[:] = [item for item in items if item not in left]


def pytest_collection_finish():
    # Steps make many small objects and few cycles. At its defaults the collector takes a tenth of the time.
    gc.freeze()
    gc.set_threshold(50_000)


def pytest_generate_tests(metafunc):
    mark = metafunc.definition.get_closest_marker("devices")
    if mark and "device" in metafunc.fixturenames:
        metafunc.parametrize("device", mark.args, indirect=True)


@pytest.fixture(scope="module", autouse=True)
def _same_threads():
    """A Dask cluster sets OMP_NUM_THREADS in the process that starts it, which would make `native` another device."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OMP_NUM_THREADS", asked := os.environ.get("OMP_NUM_THREADS", ""))
        if not asked:
            patch.delenv("OMP_NUM_THREADS")
        yield


@pytest.fixture
def device(request):
    """The native device, or in turn each that the mark `devices` names."""
    return request.getfixturevalue(getattr(request, "param", "native"))


@pytest.fixture(scope="session")
def native():
    from loopwright.backends.devices import resolve

    return resolve("native")


@pytest.fixture(scope="session")
def opencl():
    """The best OpenCL device that works, which is never a simulator."""
    from loopwright.backends.devices import resolve

    try:
        found = resolve("opencl")
    except loopwright.Error as error:
        pytest.skip(f"needs OpenCL: {error}")
    if found.kind == "simulator":
        pytest.skip("needs OpenCL: the only device is a simulator")
    return found


@pytest.fixture(scope="session")
def simulator():
    from loopwright.backends.opencl import oclgrind

    try:
        return oclgrind.simulator()
    except loopwright.Error as error:
        pytest.skip(str(error))


@pytest.fixture(scope="session")
def emulator():
    from loopwright.backends.profiles import EMULATOR

    return EMULATOR


@pytest.fixture(scope="session")
def queue(opencl):
    from loopwright.backends.opencl.devices import open_queue

    return open_queue(opencl)


@pytest.fixture
def as_default(device, monkeypatch):
    from stepping import make_default

    make_default(device, monkeypatch)
