"""pyopencl arrays: where they lie, and copies between layouts."""

import functools

import numpy as np
import pyopencl as cl
import pyopencl.array as cla

from loopwright.backends.arguments import ArrayLayout
from loopwright.backends.caller import Allocator
from loopwright.backends.opencl.build import OPTIONS, build_once

_PARENT = cl.mem_info.ASSOCIATED_MEMOBJECT


def allocator_for(queue: cl.CommandQueue, layout: ArrayLayout) -> Allocator:
    """Its arrays have room for the gaps in `layout`, and come from the pool of the array that they take after."""
    model = cla.Array(queue, layout.shape, layout.dtype, allocator=lambda nbytes: (), strides=layout.strides)
    model.base_data, nbytes = None, layout.nbytes
    new_buffer = functools.partial(cl.Buffer, model.context, cl.mem_flags.READ_WRITE)

    def allocate(like: cla.Array | None) -> cla.Array:
        array = object.__new__(cla.Array)  # The constructor's checks cost more than a launch.
        array.__dict__ = model.__dict__.copy()
        array.events, array.allocator = [], None if like is None else like.allocator
        if nbytes:
            array.base_data = (array.allocator or new_buffer)(nbytes)
        return array

    return allocate


def address(array: cla.Array) -> int:
    """Of its first element, in a space where each allocation has 64 bits to itself."""
    data = array.base_data
    if not isinstance(data, cl.MemoryObjectHolder):  # Shared virtual memory is one address space.
        return getattr(data, "svm_ptr", 0) + array.offset
    parent = data.get_info(_PARENT)
    if parent is None:
        return (data.int_ptr << 64) + array.offset
    return (parent.int_ptr << 64) + data.get_info(cl.mem_info.OFFSET) + array.offset


def _copy_source(axes: int, itemsize: int) -> str:
    parameters = "".join(f", long length{axis}, long to{axis}, long from{axis}" for axis in range(axes))
    moves = "".join(
        f"  to_start += rest % length{axis} * to{axis}; from_start += rest % length{axis} * from{axis};\n"
        f"  rest /= length{axis};\n"
        for axis in reversed(range(axes))
    )
    return (
        "__kernel void rearrange(__global char *to, long to_start, __global char const *from, long from_start"
        f"{parameters})\n{{\n  long rest = get_global_id(0);\n{moves}"
        f"  for (int byte = 0; byte < {itemsize}; ++byte) to[to_start + byte] = from[from_start + byte];\n}}\n"
    )


def rearrange(queue: cl.CommandQueue, destination: cla.Array, source: cla.Array) -> None:
    """Enqueue a copy between arrays of one shape and dtype, whatever their strides and alignment."""
    code = _copy_source(source.ndim, source.dtype.itemsize)
    kernel = cl.Kernel(build_once(queue.context, queue.device, code, OPTIONS), "rearrange")
    values = [destination.base_data, np.int64(destination.offset), source.base_data, np.int64(source.offset)]
    for axis in zip(source.shape, destination.strides, source.strides, strict=True):
        values += map(np.int64, axis)
    for index, value in enumerate(values):
        kernel.set_arg(index, value)
    wait_for = destination.events + source.events
    destination.add_event(cl.enqueue_nd_range_kernel(queue, kernel, (source.size,), None, None, wait_for))
