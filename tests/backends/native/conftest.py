import pytest
import toolchains


@pytest.fixture
def build(request, monkeypatch):
    """From a Schedule to a function, by the toolchain that `toolchains.each` names, and on three threads."""
    return toolchains.choose(request.param, monkeypatch)
