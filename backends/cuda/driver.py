"""CUDA's driver API, with every return code checked."""

import contextlib
import ctypes
import functools
import weakref
from collections.abc import Iterator
from typing import Any

from loopwright.backends.cuda.launches import Launches
from loopwright.backends.cuda.nvrtc import INSTALL_BINDINGS, INSTALL_CUDA_12, version
from loopwright.backends.device import Device
from loopwright.backends.forks import is_inherited, use_driver
from loopwright.backends.profiles import nvidia_gpu
from loopwright.common.errors import DeviceError, DeviceLost, OutOfMemory, OutOfResources

LEGACY_STREAM = 1
"""The default stream. The handle 0 means another one where the bindings are set to a stream for each thread."""

# After these, the driver's manual says, the process must be ended before CUDA can be used again.
_KERNEL_FAULTS = (
    *("ILLEGAL_ADDRESS", "LAUNCH_TIMEOUT", "ASSERT", "HARDWARE_STACK_ERROR", "ILLEGAL_INSTRUCTION"),
    *("MISALIGNED_ADDRESS", "INVALID_ADDRESS_SPACE", "INVALID_PC", "LAUNCH_FAILED", "TENSOR_MEMORY_LEAK"),
)
_MACHINE_FAULTS = ("ECC_UNCORRECTABLE", "NVLINK_UNCORRECTABLE", "CONTAINED", "EXTERNAL_DEVICE", "MPS_CLIENT_TERMINATED")
# And these pass.
_BUSY = (
    *("DEVICE_UNAVAILABLE", "SYSTEM_NOT_READY", "FABRIC_NOT_READY", "OPERATING_SYSTEM", "MPS_CONNECTION_FAILED"),
    *("MPS_RPC_FAILURE", "MPS_SERVER_NOT_READY", "MPS_MAX_CLIENTS_REACHED", "MPS_MAX_CONNECTIONS_REACHED"),
)
_ATTRIBUTES = {
    "compute_units": "MULTIPROCESSOR_COUNT",
    "warp_size": "WARP_SIZE",
    "max_group_size": "MAX_THREADS_PER_BLOCK",
    "local_bytes": "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN",
    "constant_bytes": "TOTAL_CONSTANT_MEMORY",
    "cache_bytes": "L2_CACHE_SIZE",
    "unit_groups": "MAX_BLOCKS_PER_MULTIPROCESSOR",
    "unit_items": "MAX_THREADS_PER_MULTIPROCESSOR",
    "unit_registers": "MAX_REGISTERS_PER_MULTIPROCESSOR",
    "unit_local_bytes": "MAX_SHARED_MEMORY_PER_MULTIPROCESSOR",
}


class NoGpu(DeviceError):
    """The machine shows no NVIDIA GPU, so nothing is lost by passing over CUDA."""


class MachineFault(DeviceLost, OutOfResources):
    """The context is lost through no fault of a kernel, as to an error in the GPU's memory."""


def _has_driver() -> bool:
    try:
        return bool(ctypes.CDLL("libcuda.so.1"))
    except OSError:
        return False


@functools.cache
def api() -> Any:
    """The bindings, with the driver started. Raises a `DeviceError` that says what to install."""
    try:
        from cuda.bindings import driver
    except ImportError:
        kind = DeviceError if _has_driver() else NoGpu
        raise kind(f"CUDA needs the package cuda-bindings. {INSTALL_BINDINGS}") from None
    try:
        (status,) = driver.cuInit(0)
    except (OSError, RuntimeError):
        raise NoGpu(
            "CUDA needs NVIDIA's driver, and libcuda.so.1 was not found. Install it from "
            "https://www.nvidia.com/drivers, and in a container pass --gpus all. "
            "Without a GPU, device='cuda-cpu' checks CUDA code on the host."
        ) from None
    if status:
        kind = NoGpu if status.name in ("CUDA_ERROR_NO_DEVICE", "CUDA_ERROR_STUB_LIBRARY") else DeviceError
        raise kind(f"CUDA's driver did not start ({status.name}). Check nvidia-smi and CUDA_VISIBLE_DEVICES.")
    return driver


def failure(function: str, status: Any) -> DeviceError:
    code, lost = status.name.removeprefix("CUDA_ERROR_"), "CUDA cannot be used again until the process restarts."
    if code in _KERNEL_FAULTS:
        return DeviceLost(f"a kernel failed with {status.name}. {lost}")
    if code in _MACHINE_FAULTS:
        return MachineFault(f"the GPU failed with {status.name}. {lost}")
    if code in _BUSY:
        return OutOfResources(f"the GPU cannot be used just now ({function} gave {status.name}).")
    if code == "OUT_OF_MEMORY":
        return OutOfMemory(f"the GPU is out of memory ({function}). Use smaller sizes, or free some.")
    return DeviceError(f"{function} failed with {status.name}.")


def call(function: str, *arguments: Any) -> Any:
    bindings = api()
    use_driver("CUDA")
    status, *results = getattr(bindings, function)(*arguments)
    if status:
        raise failure(function, status)
    return results[0] if results else None


@functools.cache
def discover() -> tuple[Device, ...]:
    """The GPUs, by ordinal. This makes no context, so it takes none of their memory."""
    major, minor = divmod(call("cuDriverGetVersion") // 10, 100)
    compiler = version()
    if int(compiler.partition(".")[0]) > major:
        raise DeviceError(
            f"the driver supports CUDA {major}.{minor}, which is too old for NVRTC {compiler}. "
            f"Update the driver, or install CUDA 12's packages with: {INSTALL_CUDA_12}"
        )
    # Stored timings are keyed on the driver, and the compiler changes them as much.
    return tuple(describe_gpu(n, f"CUDA {major}.{minor}, NVRTC {compiler}") for n in range(call("cuDeviceGetCount")))


def describe_gpu(ordinal: int, driver: str) -> Device:
    handle = call("cuDeviceGet", ordinal)

    def attribute(name: str) -> int:
        key = getattr(api().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(call("cuDeviceGetAttribute", key, handle))

    return nvidia_gpu(
        id=f"cuda:{ordinal}",
        name=call("cuDeviceGetName", 256, handle).partition(b"\0")[0].decode(errors="replace").strip(),
        driver=driver,
        arch=f"sm_{attribute('COMPUTE_CAPABILITY_MAJOR')}{attribute('COMPUTE_CAPABILITY_MINOR')}",
        max_group_shape=tuple(attribute(f"MAX_BLOCK_DIM_{axis}") for axis in "XYZ"),
        max_groups=tuple(attribute(f"MAX_GRID_DIM_{axis}") for axis in "XYZ"),
        global_bytes=int(call("cuDeviceTotalMem", handle)),
        **{field: attribute(name) for field, name in _ATTRIBUTES.items()},
    )


def ordinal_of(device: Device) -> int:
    """Ids can shift between processes, with CUDA_VISIBLE_DEVICES, so the name must match as well."""
    alike = [known for known in discover() if known.name == device.name]
    if not alike:
        here = ", ".join(f"{known.id} ({known.name})" for known in discover()) or "none"
        raise DeviceError(f"no device {device.id} ({device.name}) on this machine. The CUDA devices are {here}.")
    return discover().index(next((known for known in alike if known.id == device.id), alike[0]))


def uuid_of(device: Device) -> str:
    return bytes(call("cuDeviceGetUuid", call("cuDeviceGet", ordinal_of(device))).bytes).hex()


def foreign_owner(address: int, ordinal: int) -> int | None:
    """The other GPU in whose own memory `address` lies. Managed memory and the host's serve every GPU."""
    keys = api().CUpointer_attribute
    status, owner = api().cuPointerGetAttribute(keys.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, address)
    if status or owner == ordinal or call("cuPointerGetAttribute", keys.CU_POINTER_ATTRIBUTE_IS_MANAGED, address):
        return None
    place = call("cuPointerGetAttribute", keys.CU_POINTER_ATTRIBUTE_MEMORY_TYPE, address)
    return int(owner) if place == api().CUmemorytype.CU_MEMORYTYPE_DEVICE else None


@functools.cache
def primary_context(ordinal: int) -> Any:
    """The context that PyTorch and CuPy use too. It is kept until the process ends."""
    return call("cuDevicePrimaryCtxRetain", call("cuDeviceGet", ordinal))


@contextlib.contextmanager
def entered(context: Any) -> Iterator[None]:
    """Make `context` this thread's current one, and then put the caller's back."""
    call("cuCtxPushCurrent", context)
    try:
        yield
    finally:
        call("cuCtxPopCurrent")


def transfer(function: str, destination: int, source: int, nbytes: int, stream: int) -> None:
    """Copy with one of the driver's asynchronous functions, and wait. A context must be current."""
    if nbytes:
        call(function, destination, source, nbytes, stream)
        call("cuStreamSynchronize", stream)


def order_streams(first: int, then: int) -> None:
    """Have later work on one stream wait for what is now on another. A context must be current."""
    event = call("cuEventCreate", api().CUevent_flags.CU_EVENT_DISABLE_TIMING)
    try:
        call("cuEventRecord", event, first)
        call("cuStreamWaitEvent", then, event, 0)
    finally:
        call("cuEventDestroy", event)


def release_with(owner: object, context: Any, function: str, handle: Any, stream: int | None = None) -> None:
    """Have the driver free `handle` when `owner` is collected, after all the work on `stream` if one is given."""

    def release() -> None:
        if is_inherited("CUDA"):  # It is the parent's to free.
            return
        # A lost context has taken everything with it, and the call that met the loss has raised already.
        with contextlib.suppress(DeviceLost), entered(context):
            if stream is not None:
                call("cuStreamSynchronize", stream)
            call(function, handle)

    weakref.finalize(owner, release).atexit = False


class Module:
    """Machine code, loaded into a context. It must outlive the launches that use it."""

    def __init__(self, context: Any, cubin: bytes) -> None:
        self.context = context
        with entered(context):
            self.handle = call("cuModuleLoadData", cubin)
        release_with(self, context, "cuModuleUnload", self.handle)


class Kernels:
    """A module's functions, tied to `launches`."""

    def __init__(self, module: Module, launches: Launches) -> None:
        self._held, self._launch = (module, launches), api().cuLaunchKernel
        functions = {}
        with entered(module.context):
            for name, dynamic_bytes in {step.launch.name: step.dynamic_bytes for step in launches.steps}.items():
                functions[name] = call("cuModuleGetFunction", module.handle, name.encode())
                if dynamic_bytes:  # More than 48 KB has to be asked for.
                    key = api().CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                    call("cuFuncSetAttribute", functions[name], key, dynamic_bytes)
        self._steps = [
            ((functions[step.launch.name], *step.grid, *step.block, step.dynamic_bytes), step.arguments)
            for step in launches.steps
        ]

    def enqueue(self, stream: int) -> None:
        """The module's context must be current. The driver has copied the arguments when this returns."""
        for shape, arguments in self._steps:
            if status := self._launch(*shape, stream, arguments, 0)[0]:
                raise failure("cuLaunchKernel", status)
