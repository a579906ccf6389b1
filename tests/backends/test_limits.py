from dataclasses import replace

import pytest
from handmade import AXPY, FLIPS, TYPES, vector

from loopwright.backends.device import Device
from loopwright.backends.limits import check_limits, check_memory
from loopwright.common.errors import DeviceError, Rejected

DEVICE = Device(item_private_bytes=16384)


def launched(**changes):
    (loop,) = FLIPS.launches
    return replace(FLIPS, launches=(replace(loop, body=(loop.body[0], replace(loop.body[1], **changes))),))


@pytest.mark.parametrize(
    ("fits", "too_much", "message"),
    [
        ({"items": (32, 32)}, {"items": (32, 33)}, "a work-group needs 1056 items, the limit is 1024"),
        ({"items": (1, 1, 64)}, {"items": (1, 1, 65)}, "axis 2 of a work-group needs 65 items, the limit is 64"),
        ({"local_bytes": 32768}, {"local_bytes": 32769}, "local memory needs 32769 bytes, the limit is 32768"),
        ({"private_bytes": 16384}, {"private_bytes": 16385}, "work-item needs 16385 bytes, the limit is 16384"),
        (
            {"items": (128,), "private_bytes": 8192},
            {"items": (1024,), "private_bytes": 8192},
            "work-group needs 8388608 bytes, the limit is 1048576",
        ),
    ],
)
def test_launch_limits(fits, too_much, message):
    check_limits(launched(**fits), DEVICE, {"n": 5, "steps": 1})
    with pytest.raises(Rejected, match=message):
        check_limits(launched(**too_much), DEVICE, {"n": 5, "steps": 1})


def test_constant_memory_and_doubles():
    check_limits(TYPES, DEVICE, {"n": 65536})
    with pytest.raises(Rejected, match="constant memory needs 65537 bytes, the limit is 65536"):
        check_limits(TYPES, DEVICE, {"n": 65537})
    with pytest.raises(Rejected, match="'t' is complex128, and generic CPU has no double precision"):
        check_limits(replace(AXPY, temporaries=(vector("t", "complex128"),)), Device(has_double=False), {"n": 1})


def test_arrays_too_large():
    small = Device(max_array_bytes=400, global_bytes=600)
    check_memory(FLIPS, small, {"n": 75})
    with pytest.raises(DeviceError, match=r"608 bytes in all, the limit on generic CPU is 600"):
        check_memory(FLIPS, small, {"n": 76})
    with pytest.raises(DeviceError, match=r"array 'u' needs 404 bytes, the limit for one array on generic CPU is 400"):
        check_memory(FLIPS, small, {"n": 101})
