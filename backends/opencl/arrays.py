"""pyopencl arrays: where they lie, and copies between layouts."""

import functools
import math

import numpy as np
import pyopencl as cl
import pyopencl.array as cla

from loopwright.backends.arguments import ArrayLayout
from loopwright.backends.caller import Allocator
from loopwright.backends.numpy_arrays import leaves
from loopwright.backends.opencl.build import OPTIONS, build_once
from loopwright.backends.program import Array
from loopwright.backends.sizes import row_major
from loopwright.common.errors import InputError

_PARENT = cl.mem_info.ASSOCIATED_MEMOBJECT
_CHANNELS = {cl.channel_order.R: 1, cl.channel_order.RG: 2, cl.channel_order.RGBA: 4}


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


def from_image(queue: cl.CommandQueue, array: Array, image: cl.Image) -> cla.Array:
    """A copy of what loopy's code reads there: the axes reversed, and each element from a pixel's first channels."""
    name, dtype, channels = array.name, array.numpy_dtype, _CHANNELS.get(image.format.channel_order, 0)
    if array.is_output:
        raise InputError(f"{name!r} is written to, so it must be an array, not an image.")
    if image.context != queue.context:
        raise InputError(f"{name!r} is in another OpenCL context than the call's queue. Use one for all.")
    is_real = all(leaf.dtype.kind == "f" and leaf.itemsize >= 4 for _, leaf in leaves(np.zeros(1, dtype)))
    if not (is_real and image.format.channel_data_type == cl.channel_type.FLOAT and dtype.itemsize <= 4 * channels):
        raise InputError(
            f"{name!r} is an image of {image.format}, which cannot be read as {dtype}. "
            "An image needs channels of type FLOAT, in the order R, RG or RGBA."
        )
    region = (image.width, max(image.height, 1), max(image.depth, 1))
    shape: tuple[int, ...] = region[::-1]
    while len(shape) > max(len(array.declared_lengths or region[:2]), 1) and shape[0] == 1:
        shape = shape[1:]
    memory = cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, 4 * channels * math.prod(shape))
    copy = cla.Array(queue, shape, dtype, data=memory, strides=tuple(4 * channels * n for n in row_major(shape)))
    copy.add_event(cl.enqueue_copy(queue, memory, image, offset=0, origin=(0, 0, 0), region=region))
    return copy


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
