"""The launcher of exported CUDA modules."""

import contextlib
import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from cuda.bindings import driver, nvrtc

from loopwright.backends.export.standalone.calls import Launcher, Layout, Limits, Plan, dense_strides, evaluate

# An exported module sets these at its end.
PORTFOLIO: dict[str, Any] = {}
SELECTOR: dict[str, Any] = {}
SOURCES: list[str] = []

_LEGACY_STREAM = 1
_STATIC_SHARED_BYTES = 48 << 10


def _checked(function: Any, *arguments: Any) -> Any:
    status, *results = function(*arguments)
    if status:
        raise RuntimeError(f"{function.__name__} failed with {status.name}")
    return results[0] if len(results) == 1 else results


@functools.cache
def build(variant: int, arch: str, options: tuple[str, ...] = ()) -> bytes:
    """Machine code for an architecture such as ``sm_90``. This needs no GPU."""
    flags = [flag.encode() for flag in (f"--gpu-architecture={arch}", "--std=c++17", *options)]
    program = _checked(nvrtc.nvrtcCreateProgram, SOURCES[variant].encode(), b"kernel.cu", 0, [], [])
    try:
        if nvrtc.nvrtcCompileProgram(program, len(flags), flags)[0]:
            log = bytearray(_checked(nvrtc.nvrtcGetProgramLogSize, program))
            _checked(nvrtc.nvrtcGetProgramLog, program, log)
            raise RuntimeError(f"NVRTC refused the code: {log.decode(errors='replace')}")
        cubin = bytearray(_checked(nvrtc.nvrtcGetCUBINSize, program))
        _checked(nvrtc.nvrtcGetCUBIN, program, cubin)
        return bytes(cubin)
    finally:
        _checked(nvrtc.nvrtcDestroyProgram, program)


class Kernel(Launcher):
    """Device arrays are any with `__cuda_array_interface__`, such as CuPy's and PyTorch's. With those, pass the outputs
    in too. `stream` is the handle of the stream that they are used on, if that is not the default one."""

    def __init__(self, ordinal: int = 0, stream: int = 0) -> None:
        _checked(driver.cuInit, 0)
        device = _checked(driver.cuDeviceGet, ordinal)

        def attribute(name: str) -> int:
            key = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            return int(_checked(driver.cuDeviceGetAttribute, key, device))

        limits = Limits(
            is_gpu=True,
            units=attribute("MULTIPROCESSOR_COUNT"),
            items=attribute("MAX_THREADS_PER_BLOCK"),
            shape=[attribute(f"MAX_BLOCK_DIM_{axis}") for axis in "XYZ"],
            local_bytes=attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
            constant_bytes=attribute("TOTAL_CONSTANT_MEMORY"),
            has_double=True,
        )
        super().__init__(PORTFOLIO, SELECTOR, limits)
        self._arch = f"sm_{attribute('COMPUTE_CAPABILITY_MAJOR')}{attribute('COMPUTE_CAPABILITY_MINOR')}"
        self._context, self._stream = _checked(driver.cuDevicePrimaryCtxRetain, device), stream or _LEGACY_STREAM
        self._modules: dict[tuple[Any, ...], Any] = {}
        self._functions: dict[tuple[Any, ...], Any] = {}
        self._scratch: dict[str, tuple[int, int]] = {}

    def close(self) -> None:
        """Wait for the launches, and free the code and the scratch memory. A later call makes them again."""
        with self._lock, self._entered():
            _checked(driver.cuStreamSynchronize, self._stream)
            self._functions.clear()
            while self._scratch:
                _checked(driver.cuMemFree, self._scratch.popitem()[1][0])
            while self._modules:
                _checked(driver.cuModuleUnload, self._modules.popitem()[1])

    def _layout_of(self, value: Any) -> Layout | None:
        if (described := getattr(value, "__cuda_array_interface__", None)) is None:
            return None
        shape, dtype = tuple(described["shape"]), np.dtype(described["typestr"])
        if getattr(value, "is_conj", bool)() or getattr(value, "is_neg", bool)():
            raise ValueError("a tensor's conjugation or negation is still pending. Resolve it first.")
        return Layout(shape, tuple(described.get("strides") or dense_strides(shape, dtype.itemsize)), dtype)

    @contextlib.contextmanager
    def _entered(self) -> Iterator[None]:
        _checked(driver.cuCtxPushCurrent, self._context)
        try:
            yield
        finally:
            _checked(driver.cuCtxPopCurrent)

    def _new_array(self, name: str, layout: Layout) -> Any:
        raise TypeError(f"with device arrays, pass the output {name!r} too: {layout.dtype}, of shape {layout.shape}")

    def _allocate(self, nbytes: int) -> int:
        return int(_checked(driver.cuMemAlloc, max(1, nbytes)))

    def _run(
        self, plan: Plan, values: dict[str, Any], resident: dict[str, Any], memories: Any, downloads: list[str]
    ) -> None:
        at = {name: int(array.__cuda_array_interface__["data"][0]) for name, array in resident.items()}
        for one, other in itertools.permutations(at, 2):
            ends = [at[name] + plan.layouts[name].nbytes for name in (one, other)]
            if one in self._outputs and max(at[one], at[other]) < min(ends):
                raise ValueError(f"the output {one!r} shares its memory with {other!r}")
        for name, nbytes in plan.temporaries.items():
            if name in self._scratch and self._scratch[name][1] < nbytes:
                _checked(driver.cuStreamSynchronize, self._stream)
                _checked(driver.cuMemFree, self._scratch.pop(name)[0])
            if name not in self._scratch:
                self._scratch[name] = self._allocate(nbytes), nbytes
            at[name] = self._scratch[name][0]
        with contextlib.ExitStack() as stack:
            for name, memory in memories.items():
                at[name] = self._allocate(memory.nbytes)
                stack.callback(driver.cuMemFree, at[name])
                if memory.nbytes:
                    _checked(driver.cuMemcpyHtoDAsync, at[name], memory.ctypes.data, memory.nbytes, self._stream)
            self._launch(plan, values | {name: np.uint64(address) for name, address in at.items()}, at)
            for name in downloads:
                if (memory := memories[name]).nbytes:
                    _checked(driver.cuMemcpyDtoHAsync, memory.ctypes.data, at[name], memory.nbytes, self._stream)
            if memories:
                _checked(driver.cuStreamSynchronize, self._stream)

    def _launch(self, plan: Plan, values: dict[str, Any], addresses: dict[str, int]) -> None:
        options = ["-DLW_NARROW_INDEX"] * plan.is_narrow
        for name, rows in PORTFOLIO["variants"][plan.variant]["aligned"].items():
            alignment = math.gcd(16, addresses[name], *(evaluate(row, plan.sizes) for row in rows))
            options.append(f"-DLW_ALIGN_{name}={alignment}")
        for launch, groups, counters in plan.launches:
            dynamic_bytes = launch["local_bytes"] if launch["local_bytes"] > _STATIC_SHARED_BYTES else 0
            function = self._function(plan.variant, tuple(options), launch["function"], dynamic_bytes)
            cells = [np.array(counters[name] if name in counters else values[name]) for name in launch["arguments"]]
            pointers = np.array([cell.ctypes.data for cell in cells] or [0], np.uint64)
            shape = (*(*groups, 1, 1)[:3], *(*launch["items"], 1, 1)[:3])
            _checked(driver.cuLaunchKernel, function, *shape, dynamic_bytes, self._stream, pointers.ctypes.data, 0)

    def _function(self, variant: int, options: tuple[str, ...], name: str, dynamic_bytes: int) -> Any:
        if (variant, options) not in self._modules:
            self._modules[variant, options] = _checked(driver.cuModuleLoadData, build(variant, self._arch, options))
        if (variant, options, name) not in self._functions:
            function = _checked(driver.cuModuleGetFunction, self._modules[variant, options], name.encode())
            if dynamic_bytes:
                key = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                _checked(driver.cuFuncSetAttribute, function, key, dynamic_bytes)
            self._functions[variant, options, name] = function
        return self._functions[variant, options, name]


_default_kernel = functools.cache(Kernel)


def run(**args: Any) -> dict[str, Any]:
    """Run on the first GPU, on the default stream."""
    return _default_kernel()(**args)
