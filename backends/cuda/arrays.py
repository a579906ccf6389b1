"""Calls on PyTorch's and CuPy's arrays. Neither library is imported unless the caller has done so."""

import functools
import operator
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from loopwright.backends.arguments import ArrayLayout
from loopwright.backends.caller import Allocator, Values
from loopwright.backends.cuda import driver, nvrtc
from loopwright.backends.cuda.call import CudaCaller
from loopwright.backends.limits import only
from loopwright.backends.numpy_arrays import as_numpy, as_tensor, check_no_gradient, is_tensor
from loopwright.backends.program import Array, Program
from loopwright.backends.sizes import Sizes
from loopwright.common.dtypes import make_known
from loopwright.common.errors import InputError

# Never unloaded: a launch may still be queued, or be part of a graph that the caller has captured.
_module = functools.cache(driver.Module)


class LibraryCaller(CudaCaller):
    """All its memory comes from the library, whose allocations and copies are ordered on its current stream."""

    name: str

    def __init__(self, program: Program, defaults: Sizes, ordinal: int) -> None:
        if program.target != "cuda":
            raise InputError(
                f"{program.name} was generated for {program.target}, and cannot take {self.name}'s arrays on a GPU. "
                "Compile or tune it with device='cuda:0'."
            )
        self._device = driver.discover()[ordinal]
        super().__init__(program, defaults, only(program, self._device), ordinal)

    def __call__(self, args: Values) -> Values:
        places = {name: place for name, value in args.items() if (place := library_of(value))}
        for name, (library, _) in places.items():
            if library is not type(self):
                raise InputError(f"{name!r} is {library.name}'s and others are {self.name}'s. Use one.")
        if len({*places.values()}) > 1:
            listed = ", ".join(f"{name!r} on cuda:{ordinal}" for name, (_, ordinal) in places.items())
            raise InputError(f"the arrays are on different GPUs: {listed}. Move them to one.")
        return super().__call__(args)

    def holds(self, value: Any) -> bool:
        return library_of(value) == (type(self), self._ordinal)

    def temporary(self, name: str, nbytes: int) -> Any:
        return self.allocator(ArrayLayout.of_bytes(nbytes))(None)

    def load(self, program: Program, sizes: Sizes, addresses: Mapping[str, int]) -> driver.Module:
        is_planned = sizes.items() <= self._defaults.items()
        return _module(self._context, nvrtc.build(program, self._device, sizes, addresses, is_fixed=is_planned).cubin)


class TorchCaller(LibraryCaller):
    name = "PyTorch"

    def __init__(self, program: Program, defaults: Sizes, ordinal: int) -> None:
        super().__init__(program, defaults, ordinal)
        if structs := [array.name for array in program.arrays if array.members]:
            raise InputError(
                f"{structs[0]!r} holds structs, which PyTorch's tensors cannot. Pass NumPy's or CuPy's arrays."
            )
        self._torch = torch = sys.modules["torch"]
        self.array_type, self.signature = torch.Tensor, _tensor_signature
        # The public way builds a Stream object, which costs as much as a launch.
        raw = getattr(torch._C, "_cuda_getCurrentRawStream", None)
        self._stream = raw or (lambda ordinal: torch.cuda.current_stream(ordinal).cuda_stream)

    def describe(self, array: Array, value: Any) -> tuple[ArrayLayout, bool]:
        """The values of a conjugate or negative view differ from what is in its memory."""
        check_no_gradient(array, value)
        name, kind = array.name, str(value.dtype).removeprefix("torch.")
        make_known(kind)
        if kind not in np.sctypeDict or kind.startswith(("float8", "float4", "complex32")):
            raise InputError(f"{name!r} has dtype {kind}, which no kernel takes. Convert it with {name}.float().")
        strides = tuple(stride * value.element_size() for stride in value.stride())
        return ArrayLayout(tuple(value.shape), strides, np.dtype(kind)), not (value.is_conj() or value.is_neg())

    def address(self, value: Any) -> int:
        return value.data_ptr()

    def stream(self) -> int:
        return self._stream(self._ordinal) or driver.LEGACY_STREAM

    def allocator(self, layout: ArrayLayout) -> Allocator:
        torch, strides = self._torch, tuple(stride // layout.dtype.itemsize for stride in layout.strides)
        dtype, device = getattr(torch, layout.dtype.name), torch.device("cuda", self._ordinal)
        return lambda like: torch.empty_strided(layout.shape, strides, dtype=dtype, device=device)

    def assign(self, destination: Any, source: Any) -> None:
        if isinstance(destination, np.ndarray):
            destination[...] = as_numpy(source.cpu())
        elif isinstance(source, np.ndarray):
            destination.copy_(as_tensor(source.astype(source.dtype.newbyteorder("="), order="C")))
        elif isinstance(source, int):
            destination.fill_(source)
        else:
            destination.copy_(source.detach())


def _tensor_signature(tensor: Any) -> tuple[Any, ...] | None:
    if not tensor.is_cuda:
        return None
    flags = tensor.is_conj(), tensor.is_neg(), tensor.requires_grad
    return tensor.get_device(), tensor.shape, tensor.stride(), tensor.dtype, flags


class CuPyCaller(LibraryCaller):
    name = "CuPy"
    signature = operator.attrgetter("data.device_id", "shape", "strides", "dtype")

    def __init__(self, program: Program, defaults: Sizes, ordinal: int) -> None:
        super().__init__(program, defaults, ordinal)
        self._cupy = sys.modules["cupy"]
        self.array_type = self._cupy.ndarray

    def address(self, value: Any) -> int:
        return int(value.data.ptr)

    def stream(self) -> int:
        return int(self._cupy.cuda.get_current_stream(self._ordinal).ptr) or driver.LEGACY_STREAM

    def allocator(self, layout: ArrayLayout) -> Allocator:
        """CuPy allocates on the current device, which is the arrays' during a call."""
        cupy, nbytes = self._cupy, layout.nbytes
        if not nbytes:
            return lambda like: cupy.ndarray(layout.shape, layout.dtype)
        return lambda like: cupy.ndarray(layout.shape, layout.dtype, cupy.cuda.alloc(nbytes), layout.strides)

    def assign(self, destination: Any, source: Any) -> None:
        if isinstance(destination, np.ndarray):
            destination[...] = source.get()
        elif isinstance(source, np.ndarray):
            destination[...] = self._cupy.asarray(source.astype(source.dtype.newbyteorder("="), order="C"))
        else:
            destination[...] = source


def library_of(value: Any) -> tuple[type[LibraryCaller], int] | None:
    """For an array on a GPU, what calls on its library's arrays, and the GPU's ordinal."""
    if is_tensor(value) and value.is_cuda:
        return TorchCaller, value.get_device()
    array_type: Any = getattr(sys.modules.get("cupy"), "ndarray", ())
    if isinstance(value, array_type):
        return CuPyCaller, value.data.device_id
    return None
