"""Tests marked `gpu` need a driver: NVIDIA's, or the stand-in under which test_stand_in.py runs them."""

import portfolios
import pytest

from loopwright.backends.devices import resolve


@pytest.fixture(scope="session")
def gpu():
    return portfolios.gpu()


@pytest.fixture(params=["cuda-cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def cuda(request):
    """The emulator, and a GPU if there is one."""
    return resolve("cuda-cpu") if request.param == "cuda-cpu" else request.getfixturevalue("gpu")
