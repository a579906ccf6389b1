"""Other libraries' arrays on the host are read and updated where they lie."""

import array
import ctypes

import loopy as lp
import numpy as np
import pytest

import loopwright as lw
from loopwright.search.task import make_task

KNL = lp.make_kernel("{[i]: 0<=i<n}", "y[i] = y[i] + 2*x[i]", lang_version=(2018, 2))
TYPED = lw.Schedule(lp.add_dtypes(KNL, {"x,y": np.float64}))


class ByDLPack:
    def __init__(self, values):
        self.values = values
        self.__dlpack__, self.__dlpack_device__ = values.__dlpack__, values.__dlpack_device__


class ByInterface:
    def __init__(self, values):
        self.values, self.__array_interface__ = values, values.__array_interface__


KINDS = {
    "dlpack": ByDLPack,
    "interface": ByInterface,
    "memoryview": lambda values: memoryview(np.repeat(values, 2))[::2],
    "array": lambda values: array.array("d", values),
    "ctypes": lambda values: (ctypes.c_double * len(values))(*values),
    "torch": lambda values: pytest.importorskip("torch").from_numpy(values),
}


@pytest.mark.devices("native", "opencl")
@pytest.mark.parametrize("kind", KINDS)
def test_an_in_place_argument_is_updated(device, kind):
    if kind == "dlpack" and not np.from_dlpack(np.ones(1)).flags.writeable:
        pytest.skip("this NumPy takes DLPack's arrays as read-only")
    x, y = KINDS[kind](np.arange(4.0)), KINDS[kind](np.ones(4))
    assert make_task(KNL, None, {"x": x, "y": y}, None, device).sizes == {"n": 4}
    assert TYPED.compile(device)(x=x, y=y)["y"] is y
    assert list(y.values if isinstance(y, ByDLPack | ByInterface) else y) == [1, 3, 5, 7]


def test_memory_that_cannot_be_written_or_reached_is_refused(native):
    class OnAGpu:
        def __dlpack__(self, **options):
            raise BufferError("it is on a GPU")

    run, x = TYPED.compile(native), np.ones(4)
    with pytest.raises(lw.Error, match="'y' is written to, but the array is read-only"):
        run(x=x, y=memoryview(np.ones(4)).toreadonly())
    with pytest.raises(lw.Error, match="'x' must be an array in the host's memory: it is on a GPU"):
        run(x=OnAGpu(), y=x)
