"""Keeps tests out of the user's own cache and store, and hands them a real device."""

import compileall
import glob
import os
import shutil
import tempfile

import pytest

import loopwright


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


@pytest.fixture(scope="session")
def device():
    """The best working device, which is never a simulator."""
    from loopwright.backends.devices import resolve

    return resolve(None)


@pytest.fixture(scope="session")
def queue(device):
    from loopwright.backends.opencl_devices import open_queue

    return open_queue(device)
