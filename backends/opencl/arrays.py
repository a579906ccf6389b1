"""pyopencl arrays: where they lie, and copies between layouts."""

import ctypes
import functools
import mmap
from typing import Any

import numpy as np
import pyopencl as cl
import pyopencl.array as cla

from loopwright.backends.arguments import ArrayLayout
from loopwright.backends.opencl.build import build_once

_PARENT = cl.mem_info.ASSOCIATED_MEMOBJECT
_HUGE_BYTES = 4 << 20


def new_buffer(context: cl.Context, nbytes: int) -> cl.Buffer:
    """On a CPU a large one gets huge pages, as NumPy's arrays do. Faulting in small ones takes longer than a kernel."""
    buffer = cl.Buffer(context, cl.mem_flags.READ_WRITE, nbytes)
    if nbytes >= _HUGE_BYTES and (queue := _idle_cpu_queue(context)):
        memory, _ = cl.enqueue_map_buffer(queue, buffer, cl.map_flags.READ, 0, (nbytes,), np.uint8)
        skipped = -memory.ctypes.data % mmap.PAGESIZE
        start, length = ctypes.c_void_p(memory.ctypes.data + skipped), ctypes.c_size_t(nbytes - skipped)
        ctypes.CDLL(None).madvise(start, length, mmap.MADV_HUGEPAGE)
        memory.base.release(queue).wait()
    return buffer


@functools.lru_cache(maxsize=8)
def _idle_cpu_queue(context: cl.Context) -> cl.CommandQueue | None:
    """A queue of our own, since mapping on the user's would wait for all that is in it."""
    is_cpu = all(device.type == cl.device_type.CPU for device in context.devices)
    return cl.CommandQueue(context) if is_cpu and hasattr(mmap, "MADV_HUGEPAGE") else None


def empty(queue: cl.CommandQueue, layout: ArrayLayout, allocator: Any = None) -> cla.Array:
    """An array with room for the gaps in `layout`, which pyopencl's own constructor leaves out."""
    data = None
    if nbytes := layout.nbytes:
        data = allocator(nbytes) if allocator else new_buffer(queue.context, nbytes)
    return cla.Array(queue, layout.shape, layout.dtype, allocator=allocator, data=data, strides=layout.strides)


def empty_like(model: cla.Array, nbytes: int, allocator: Any) -> cla.Array:
    """`empty` for a repeated call: it skips the constructor's checks, which cost more than a launch."""
    array = object.__new__(cla.Array)
    array.__dict__ = model.__dict__.copy()
    array.events, array.allocator = [], allocator
    if nbytes:
        array.base_data = allocator(nbytes) if allocator else new_buffer(model.context, nbytes)
    return array


def address(array: cla.Array) -> tuple[int, int]:
    """Which allocation holds `array`, and the byte at which its first element lies there."""
    data = array.base_data
    if not isinstance(data, cl.MemoryObjectHolder):  # Shared virtual memory is one address space.
        return 0, getattr(data, "svm_ptr", 0) + array.offset
    parent = data.get_info(_PARENT)
    if parent is None:
        return data.int_ptr, array.offset
    return parent.int_ptr, data.get_info(cl.mem_info.OFFSET) + array.offset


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


def copy(queue: cl.CommandQueue, destination: cla.Array, source: cla.Array) -> None:
    """Enqueue a copy between arrays of one shape and dtype, whatever their strides and alignment."""
    if not source.size:
        return
    code = _copy_source(source.ndim, source.dtype.itemsize)
    kernel = cl.Kernel(build_once(queue.context, queue.device, code, ("-w", "-cl-std=CL1.2")), "rearrange")
    values = [destination.base_data, np.int64(destination.offset), source.base_data, np.int64(source.offset)]
    for axis in zip(source.shape, destination.strides, source.strides, strict=True):
        values += map(np.int64, axis)
    for index, value in enumerate(values):
        kernel.set_arg(index, value)
    wait_for = destination.events + source.events
    destination.add_event(cl.enqueue_nd_range_kernel(queue, kernel, (source.size,), None, None, wait_for))
