import contextlib
import functools

import pytest
from checking import Checker

from loopwright.search.store.database import Store


@pytest.fixture
def checker(device):
    """Makes a `Checker` for a kernel."""
    with contextlib.closing(Store(False)) as store:
        yield functools.partial(Checker, device, store)
