"""As much of CuPy as Loopwright and its tests use, on the stand-in driver, whose memory is the host's."""

import ctypes
import itertools
from types import SimpleNamespace

import numpy as np
from stand_in_driver import allocations

IS_STAND_IN = True


def alloc(nbytes):
    memory = np.full(nbytes + 256, 0xFF, np.uint8)
    address = memory.ctypes.data // 256 * 256 + 256
    allocations[address] = nbytes, memory
    return (ctypes.c_char * nbytes).from_address(address)


class ndarray:
    def __init__(self, shape, dtype, memptr=None, strides=None, view=None):
        if view is None:
            memptr = memptr or alloc(int(np.prod(shape)) * np.dtype(dtype).itemsize)
            view = np.ndarray(shape, dtype, memptr, strides=strides)
        self._view, self.shape, self.strides, self.dtype = view, view.shape, view.strides, view.dtype
        self.data = SimpleNamespace(ptr=view.ctypes.data, device_id=0)

    @property
    def __cuda_array_interface__(self):
        return self._view.__array_interface__ | {"stream": Stream.current[-1].ptr or 1}

    def __getitem__(self, index):
        return ndarray(None, None, view=self._view[index])

    def __setitem__(self, index, value):
        self._view[index] = value if isinstance(value, int) else value._view

    @property
    def T(self):
        return ndarray(None, None, view=self._view.T)

    def get(self):
        return self._view.copy()


def asarray(host):
    array = ndarray(host.shape, host.dtype)
    array._view[...] = host
    return array


class Stream:
    current, _handles = [SimpleNamespace(ptr=0)], itertools.count(0x500)

    def __init__(self, non_blocking=False):
        self.ptr = next(self._handles)

    def __enter__(self):
        self.current.append(self)
        return self

    def __exit__(self, *_):
        self.current.pop()


cuda = SimpleNamespace(alloc=alloc, Stream=Stream, get_current_stream=lambda ordinal: Stream.current[-1])
