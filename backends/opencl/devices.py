"""OpenCL's devices as plain descriptions, and queues on them."""

import contextlib
import functools
import os
from typing import Any, Literal

import pyopencl as cl

from loopwright.backends.device import Device
from loopwright.backends.forks import use_driver
from loopwright.backends.opencl.pocl import prepare_environment, thread_stack_bytes, user_cache
from loopwright.backends.profiles import GPU_ITEM_PRIVATE_BYTES
from loopwright.common.caches import is_writable
from loopwright.common.errors import DeviceError


@functools.cache
def discover() -> dict[Device, cl.Device]:
    """Every OpenCL device, with its handle."""
    prepare_environment()
    if not is_writable(user_cache("pytools")):  # pyopencl could make no kernel, and it has read this setting already.
        cl._PYOPENCL_NO_CACHE = True
    try:
        platforms = cl.get_platforms()
    except cl.Error:  # How the loader says that no driver is installed.
        return {}
    found = {}
    for platform_index, platform in enumerate(platforms):
        try:
            for index, handle in enumerate(platform.get_devices()):
                found[describe_device(handle, f"opencl:{platform_index}:{index}")] = handle
        except cl.Error:  # A driver without its hardware must not hide the other platforms.
            continue
    return found


def describe_handle(handle: Any) -> Device | None:
    """The device behind a pyopencl queue, context or device, and None for anything else."""
    if isinstance(handle, cl.CommandQueue):
        handle = handle.device
    elif isinstance(handle, cl.Context):
        handle = handle.devices[0]
    if not isinstance(handle, cl.Device):
        return None
    for device, known in discover().items():
        if known == handle:
            return device
    return describe_handle(handle.parent_device)  # Part of a partitioned device.


def chosen_by_environment() -> Device | None:
    """The device that ``PYOPENCL_CTX`` names, read as pyopencl reads it."""
    try:
        handle = cl.choose_devices(interactive=False, answers=os.environ["PYOPENCL_CTX"].split(":"))[0]
    except (cl.Error, RuntimeError, IndexError):
        return None
    return describe_handle(handle)


def open_queue(device: Device, spec: Any = None) -> cl.CommandQueue:
    """A profiling queue on `device`. If `spec` is the user's own queue or context, that is used."""
    use_driver("OpenCL")
    if isinstance(spec, cl.CommandQueue):
        return spec
    try:
        context = spec if isinstance(spec, cl.Context) else _context(_handle(device))
        return cl.CommandQueue(context, properties=cl.command_queue_properties.PROFILING_ENABLE)
    except cl.Error as error:
        raise DeviceError(f"{device.id} ({device.name}) cannot be opened: {error}") from None


def counterpart(device: Device) -> Device | None:
    """What this process's drivers report for `device`, if they have it.

    Ids can shift between processes, when their drivers differ, so the name and driver must match as well.
    """
    alike = [known for known in discover() if (known.name, known.driver) == (device.name, device.driver)]
    return next((known for known in alike if known.id == device.id), alike[0] if alike else None)


def _handle(device: Device) -> cl.Device:
    if (found := counterpart(device)) is None:
        here = ", ".join(f"{known.id} ({known.name})" for known in discover()) or "none"
        raise DeviceError(f"no device {device.id} ({device.name}) on this machine. The devices are {here}.")
    return discover()[found]


@functools.cache
def _context(handle: cl.Device) -> cl.Context:
    return cl.Context([handle])


def describe_device(handle: cl.Device, device_id: str) -> Device:
    platform = handle.platform.name.strip().replace("Portable Computing Language", "PoCL")
    kind: Literal["cpu", "gpu", "simulator"]
    if "oclgrind" in platform.lower():
        kind, vector_bytes, warp_size, private_bytes = "simulator", 16, 1, 4 << 20
    elif handle.type & cl.device_type.CPU:
        # A work-group runs on one thread's stack. Half is left for what the compiler spills or keeps across barriers.
        private_bytes = thread_stack_bytes() // 2 if platform == "PoCL" else 1 << 20
        kind, vector_bytes, warp_size = "cpu", max(16, 4 * handle.native_vector_width_float), 1
    else:
        private_bytes = GPU_ITEM_PRIVATE_BYTES * handle.max_work_group_size
        kind, vector_bytes, warp_size = "gpu", 16, _warp_size(handle)
    return Device(
        id=device_id,
        name=handle.name.strip(),
        vendor=handle.vendor.strip(),
        driver=f"{platform} {handle.driver_version.removeprefix(platform).strip()}",
        target="opencl",
        kind=kind,
        compute_units=handle.max_compute_units,
        vector_bytes=vector_bytes,
        warp_size=warp_size,
        max_group_size=handle.max_work_group_size,
        max_group_shape=tuple(handle.max_work_item_sizes),
        local_bytes=handle.local_mem_size,
        constant_bytes=handle.max_constant_buffer_size,
        private_bytes=private_bytes,
        item_private_bytes=GPU_ITEM_PRIVATE_BYTES if kind == "gpu" else None,
        cache_bytes=handle.global_mem_cache_size or Device.cache_bytes,
        max_array_bytes=handle.max_mem_alloc_size,
        global_bytes=handle.global_mem_size,
        has_double="cl_khr_fp64" in handle.extensions,
        is_integrated=kind == "gpu" and bool(handle.host_unified_memory),
        max_constant_arguments=handle.max_constant_args,
    )


def pci_address(device: Device) -> str | None:
    handle = _handle(device)
    with contextlib.suppress(cl.Error):  # An older driver has the extension, but not all of its queries.
        if "cl_nv_device_attribute_query" in handle.extensions:
            return f"{handle.pci_domain_id_nv:04x}:{handle.pci_bus_id_nv:02x}:{handle.pci_slot_id_nv:02x}"
        if "cl_amd_device_attribute_query" in handle.extensions:
            place = handle.topology_amd
            return f"{place.bus % 256:02x}:{place.device % 256:02x}.{place.function}"
    return None


def _warp_size(handle: cl.Device) -> int:
    if "cl_nv_device_attribute_query" in handle.extensions:
        return handle.warp_size_nv
    if "cl_amd_device_attribute_query" in handle.extensions:
        return handle.wavefront_width_amd
    return 32
