"""PyTorch's and CuPy's arrays, behind one face. Neither library is imported unless the caller has done so."""

import functools
import sys
from typing import Any, NamedTuple, Protocol

import numpy as np

from loopwright.backends.arguments import ArrayLayout
from loopwright.common.errors import InputError


class Library(Protocol):
    """Its allocations and copies are ordered on its current stream."""

    name: str
    array_type: type

    def signature(self, array: Any) -> tuple[Any, ...]:
        """The ordinal of its GPU (-1 on the host), then all else but its address that a launch depends on."""

    def address(self, array: Any) -> int: ...

    def describe(self, name: str, array: Any, is_output: bool) -> "Described": ...

    def stream(self, ordinal: int) -> int: ...

    def allocator(self, layout: ArrayLayout, ordinal: int) -> Any:
        """A function that returns a new array, not cleared."""

    def assign(self, destination: Any, source: Any) -> None:
        """Copy between arrays of one shape. One of the two may be NumPy's, and `source` may be the number 0."""


class Described(NamedTuple):
    layout: ArrayLayout
    is_lazy: bool = False
    """Whether its values differ from what is in its memory, as in a conjugate view."""


class Torch:
    name = "PyTorch"

    def __init__(self, torch: Any) -> None:
        self._torch, self.array_type, self.address = torch, torch.Tensor, torch.Tensor.data_ptr
        # The public way builds a Stream object, which costs as much as a launch.
        raw = getattr(torch._C, "_cuda_getCurrentRawStream", None)
        self.stream = raw or (lambda ordinal: torch.cuda.current_stream(ordinal).cuda_stream)

    def signature(self, array: Any) -> tuple[Any, ...]:
        if not array.is_cuda:
            return (-1,)
        flags = array.is_conj(), array.is_neg(), array.requires_grad
        return array.get_device(), array.shape, array.stride(), array.dtype, flags

    def describe(self, name: str, array: Any, is_output: bool) -> Described:
        if is_output and array.requires_grad:
            raise InputError(f"{name!r} is written to, which autograd cannot follow. Pass {name}.detach().")
        kind = str(array.dtype).removeprefix("torch.")
        if kind not in np.sctypeDict:
            raise InputError(f"{name!r} has dtype {kind}, which no kernel takes. Convert it with {name}.float().")
        strides = tuple(stride * array.element_size() for stride in array.stride())
        return Described(ArrayLayout(tuple(array.shape), strides, np.dtype(kind)), array.is_conj() or array.is_neg())

    def allocator(self, layout: ArrayLayout, ordinal: int) -> Any:
        torch, strides = self._torch, tuple(stride // layout.dtype.itemsize for stride in layout.strides)
        dtype, device = getattr(torch, layout.dtype.name), torch.device("cuda", ordinal)
        return functools.partial(torch.empty_strided, layout.shape, strides, dtype=dtype, device=device)

    def assign(self, destination: Any, source: Any) -> None:
        if isinstance(destination, np.ndarray):
            destination[...] = source.cpu().numpy()
        elif isinstance(source, np.ndarray):
            destination.copy_(self._torch.from_numpy(source.astype(source.dtype.newbyteorder("="), order="C")))
        elif isinstance(source, int):
            destination.fill_(source)
        else:
            destination.copy_(source.detach())


class CuPy:
    name = "CuPy"

    def __init__(self, cupy: Any) -> None:
        self._cupy, self.array_type = cupy, cupy.ndarray

    def signature(self, array: Any) -> tuple[Any, ...]:
        return array.data.device_id, array.shape, array.strides, array.dtype

    def address(self, array: Any) -> int:
        return int(array.data.ptr)

    def describe(self, name: str, array: Any, is_output: bool) -> Described:
        return Described(ArrayLayout(array.shape, array.strides, array.dtype))

    def stream(self, ordinal: int) -> int:
        return int(self._cupy.cuda.get_current_stream(ordinal).ptr)

    def allocator(self, layout: ArrayLayout, ordinal: int) -> Any:
        """CuPy allocates on the current device, which is the arrays' during a call."""
        cupy, nbytes = self._cupy, layout.nbytes
        if not nbytes:
            return functools.partial(cupy.ndarray, layout.shape, layout.dtype)
        return lambda: cupy.ndarray(layout.shape, layout.dtype, cupy.cuda.alloc(nbytes), layout.strides)

    def assign(self, destination: Any, source: Any) -> None:
        if isinstance(destination, np.ndarray):
            destination[...] = source.get()
        elif isinstance(source, np.ndarray):
            destination[...] = self._cupy.asarray(source.astype(source.dtype.newbyteorder("="), order="C"))
        else:
            destination[...] = source


def library_of(value: Any) -> Library | None:
    """The library whose array on a GPU `value` is."""
    if isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ())) and getattr(value, "is_cuda", False):
        return _adapter(Torch, sys.modules["torch"])
    if isinstance(value, getattr(sys.modules.get("cupy"), "ndarray", ())):
        return _adapter(CuPy, sys.modules["cupy"])
    return None


@functools.cache
def _adapter(kind: Any, module: Any) -> Library:
    return kind(module)
