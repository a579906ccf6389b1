"""Tests marked `gpu` need a driver: NVIDIA's, or the stand-in under which test_stand_in.py runs them."""

import pytest

import loopwright as lw
from loopwright.backends.devices import resolve


@pytest.fixture(scope="session")
def gpu():
    from loopwright.backends.cuda import driver

    try:
        driver.api()
    except lw.Error as error:
        pytest.skip(str(error))
    return resolve("cuda:0")


@pytest.fixture(params=["cuda-cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def cuda(request):
    """The emulator, and a GPU if there is one."""
    return resolve("cuda-cpu") if request.param == "cuda-cpu" else request.getfixturevalue("gpu")
