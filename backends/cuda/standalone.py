"""An exported module for CUDA."""

import dataclasses
import functools
import sys
from collections.abc import Mapping
from typing import Any

import cuda.bindings.driver  # noqa: F401  Without the bindings, it is the import of the module that fails.
import numpy as np

from loopwright.backends.arguments import ArrayLayout
from loopwright.backends.caller import Allocator, CallPlan, Choose, Values
from loopwright.backends.cuda.call import CudaCaller
from loopwright.backends.cuda.driver import (
    LEGACY_STREAM,
    Module,
    call,
    describe_gpu,
    entered,
    foreign_owner,
    order_streams,
    release_with,
    transfer,
)
from loopwright.backends.cuda.launches import build_options
from loopwright.backends.cuda.nvrtc import compile_source
from loopwright.backends.device import Device
from loopwright.backends.limits import check_limits
from loopwright.backends.numpy_arrays import is_tensor, pack, unpack
from loopwright.backends.program import Array, Program
from loopwright.backends.sizes import Sizes, row_major
from loopwright.backends.standalone import PORTFOLIO, SOURCES, ExportedKernel
from loopwright.common.dtypes import make_known
from loopwright.common.errors import InputError

_in_use: set["_InterfaceCaller"] = set()
"""Those that have loaded code. Launches may still be queued when the user lets go of a `Kernel`."""


@functools.cache
def build(variant: int, arch: str, options: tuple[str, ...] = ()) -> bytes:
    """Machine code for an architecture such as ``sm_90``. This needs no GPU."""
    own = tuple(PORTFOLIO["variants"][variant]["program"].get("build_options", ()))
    return compile_source(SOURCES[variant], arch, options if options[: len(own)] == own else own + options)[0]


class _Allocation:
    def __init__(self, layout: ArrayLayout, context: Any, stream: int) -> None:
        self.layout, self.address = layout, int(call("cuMemAlloc", max(1, layout.nbytes)))
        release_with(self, context, "cuMemFree", self.address, stream)


def _interface_signature(value: Any) -> tuple[ArrayLayout, bool]:
    """How it lies, and whether its memory holds its values, which in a tensor's conjugate view it does not."""
    described = value.__cuda_array_interface__
    shape, dtype = tuple(described["shape"]), np.dtype(described["typestr"])
    if dtype.kind == "V":  # Of a struct or a bfloat16, the interface names only the size.
        own = getattr(value, "dtype", dtype)
        make_known(kind := str(own).removeprefix("torch."))
        dtype = np.dtype(kind) if is_tensor(value) else own
    strides = tuple(described.get("strides") or (step * dtype.itemsize for step in row_major(shape)))
    is_lazy = getattr(value, "is_conj", bool)() or getattr(value, "is_neg", bool)()
    return ArrayLayout(shape, strides, dtype), not is_lazy


def _stream_of(value: Any) -> int | None:
    """The stream on which an array may be in use. PyTorch's interface leaves that out."""
    if is_tensor(value):
        return sys.modules["torch"].cuda.current_stream(value.device).cuda_stream or LEGACY_STREAM
    stream = value.__cuda_array_interface__.get("stream")
    return None if stream is None else int(stream) or LEGACY_STREAM


class _InterfaceCaller(CudaCaller):
    """`__cuda_array_interface__` only describes an array, so this can neither make one for the user nor copy one."""

    can_copy = False

    def __init__(
        self, interface: Program, defaults: Sizes, choose: Choose, device: Device, ordinal: int, stream: int
    ) -> None:
        super().__init__(interface, defaults, choose, ordinal)
        self._device, self._stream, self.signature = device, stream, _interface_signature
        self._modules: dict[tuple[str, tuple[str, ...]], Module] = {}
        self._temporaries: dict[str, _Allocation] = {}

    def holds(self, value: Any) -> bool:
        return getattr(value, "__cuda_array_interface__", None) is not None

    def describe(self, array: Array, value: Any) -> tuple[ArrayLayout, bool]:
        return _interface_signature(value)

    def strides(self, array: Array, layout: ArrayLayout) -> tuple[int, ...]:
        return tuple(stride // layout.dtype.itemsize for stride in layout.strides)

    def address(self, value: Any) -> int:
        return value.address if isinstance(value, _Allocation) else int(value.__cuda_array_interface__["data"][0])

    def stream(self) -> int:
        return self._stream

    def run(self, plan: CallPlan, values: Values) -> Values:
        if plan.resident and plan.new:
            shape, _, dtype = plan.layouts[name := plan.new[0][0]]
            raise InputError(f"with device arrays, pass the output {name!r} too: {dtype}, of shape {shape}")
        with entered(self._context):
            for name in plan.resident:
                self._check_usable(name, *values[name].__cuda_array_interface__["data"])
            others = filter(None, {_stream_of(values[name]) for name in plan.resident} - {self._stream})
            for stream in (streams := list(others)):
                order_streams(stream, self._stream)
            outputs = super().run(plan, values)
            for stream in streams:
                order_streams(self._stream, stream)
        return outputs

    def _check_usable(self, name: str, address: int, is_read_only: bool) -> None:
        if is_read_only and name in self._outputs:
            raise InputError(f"{name!r} is written to, but the array is read-only. Pass a copy.")
        if address and (owner := foreign_owner(address, self._ordinal)) is not None:
            raise InputError(f"{name!r} is on GPU {owner}, and this runs on GPU {self._ordinal}. Use Kernel({owner}).")

    def copy_of(self, name: str, value: Any, layout: ArrayLayout) -> Any:
        if self.holds(value):
            raise InputError(
                f"{name!r} must have strides {layout.strides}, aligned elements and no pending conjugation or "
                "negation, and must not share its memory with an output. Copy it."
            )
        return super().copy_of(name, value, layout)

    def allocator(self, layout: ArrayLayout) -> Allocator:
        return lambda like: _Allocation(layout, self._context, self._stream)

    def assign(self, destination: Any, source: Any) -> None:
        if isinstance(source, np.ndarray):
            memory = pack(source, destination.layout)
            transfer("cuMemcpyHtoDAsync", destination.address, memory.ctypes.data, memory.nbytes, self._stream)
        else:
            with unpack(destination, source.layout) as memory:
                transfer("cuMemcpyDtoHAsync", memory.ctypes.data, source.address, memory.nbytes, self._stream)

    def temporary(self, name: str, nbytes: int) -> Any:
        if name not in self._temporaries or self._temporaries[name].layout.nbytes < nbytes:
            self._temporaries.pop(name, None)
            self._temporaries[name] = _Allocation(ArrayLayout.of_bytes(nbytes), self._context, self._stream)
        return self._temporaries[name]

    def load(self, program: Program, sizes: Sizes, addresses: Mapping[str, int]) -> Module:
        source, options = key = program.source, build_options(program, self._device, sizes, addresses)
        if key not in self._modules:
            self._modules[key] = Module(self._context, build(SOURCES.index(source), self._device.arch, options))
            _in_use.add(self)
        return self._modules[key]

    def close(self) -> None:
        with self._lock, entered(self._context):
            call("cuStreamSynchronize", self._stream)
            self.forget_plans()
            self._modules.clear()
            self._temporaries.clear()
            _in_use.discard(self)


class Kernel(ExportedKernel):
    """Device arrays are any with `__cuda_array_interface__`, such as CuPy's and PyTorch's. With those, pass the outputs
    in too. It launches on `stream`, a handle, and orders that both ways with any other that an array is used on."""

    _caller: _InterfaceCaller

    def __init__(self, ordinal: int = 0, stream: int = 0) -> None:
        # A launch bound that this GPU cannot meet costs speed, and is no reason to refuse a winner.
        device, stream = dataclasses.replace(describe_gpu(ordinal, "CUDA"), unit_groups=0), stream or LEGACY_STREAM
        super().__init__(device.compute_units, lambda program, sizes: check_limits(program, device, sizes))
        self._caller = _InterfaceCaller(self._interface, self._defaults, self._choose, device, ordinal, stream)

    def close(self) -> None:
        """Wait for the launches, and free the code and the scratch memory. A later call makes them again."""
        self._caller.close()


_default_kernel = functools.cache(Kernel)


def run(**args: Any) -> dict[str, Any]:
    """Run on the first GPU, on the default stream."""
    return _default_kernel()(**args)
