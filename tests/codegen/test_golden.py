"""Generated source changes only on purpose. After such a change, renew these files with --renew-golden.

Stores find a kernel by the digest of its untransformed source, so read tests/test_digests.py first.
"""

import functools
import json
from pathlib import Path

import pytest
from pinned import SCHEDULES, library_pins, library_schedule

GOLDEN = Path(__file__).parent / "golden"
SUFFIXES = {"opencl": "cl", "cuda": "cu", "c": "c"}


@pytest.fixture
def golden(request):
    def compare(name, text):
        if request.config.getoption("--renew-golden"):
            (GOLDEN / name).write_text(text, encoding="utf-8")
        assert text == (GOLDEN / name).read_text(encoding="utf-8")

    return compare


@functools.cache
def made(name):
    return SCHEDULES[name]()


@pytest.mark.parametrize("target", SUFFIXES)
@pytest.mark.parametrize("name", SCHEDULES)
def test_small_schedules(golden, name, target):
    golden(f"{name}.{SUFFIXES[target]}", made(name).code(target))


@pytest.mark.slow
def test_the_librarys_schedules_in_c(golden):
    digests = {
        f"{pin['kernel']} {pin['device']}": library_schedule(pin).program("c").digest() for pin in library_pins()
    }
    golden("library-c.json", json.dumps(digests, indent=1) + "\n")
