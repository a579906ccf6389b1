"""NumPy's arrays, and other libraries' on the host, on their way to and from a device."""

import contextlib
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from loopwright.backends.arguments import ArrayLayout, layout_of
from loopwright.backends.program import WIDEST_VECTOR, Array
from loopwright.common.dtypes import make_known, number_kind
from loopwright.common.errors import InputError


def as_host_array(array: Array, value: Any) -> np.ndarray:
    """What the caller gave for `array`, as a NumPy array. An input may be a list or anything else array-like."""
    if is_tensor(value):
        value = _tensor_in_place(array, value)
    value = in_place(array.name, value)
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        raise InputError(
            f"{array.name!r} has masked values, which a kernel cannot skip. Pass {array.name}.filled(...)."
        )
    if array.is_output:
        if not isinstance(value, np.ndarray):
            raise InputError(f"{array.name!r} is written to, so it must be an array, not a {type(value).__name__}.")
        if not value.flags.writeable:
            raise InputError(f"{array.name!r} is written to, but the array is read-only. Pass a copy.")
    try:
        host = np.asarray(value, array.numpy_dtype if array.members and isinstance(value, list | tuple) else None)
    except (TypeError, ValueError, RuntimeError, OverflowError) as error:
        raise InputError(f"{array.name!r} must be an array, and this {type(value).__name__} is not: {error}") from None
    if array.members and host.dtype.names:
        return host
    if array.members or number_kind(host.dtype) not in "biufc":
        raise InputError(
            f"{array.name!r} must be an array of {array.type_name}, not a {type(value).__name__} of {host.dtype}."
        )
    if isinstance(value, list | tuple | int | float | complex) and not isinstance(value, np.generic):
        # Python's numbers have no dtype of their own, so they take the kernel's where that only rounds them.
        kind = number_kind(np.dtype(array.dtype))
        if kind == "c" or host.dtype.kind != "c":
            with np.errstate(invalid="ignore"):
                converted = host.astype(array.dtype)
            if kind in "fc" or np.array_equal(converted, host):
                return converted
    return host


def in_place(name: str, value: Any) -> Any:
    """A NumPy view of what shares host memory by a buffer, the array interface or DLPack. Else `value` itself."""
    if isinstance(value, np.ndarray | np.generic | bytes | type):
        return value
    with contextlib.suppress(TypeError, ValueError, BufferError):
        return np.asarray(memoryview(value))
    if hasattr(value, "__array_interface__"):
        return np.asarray(value)
    try:
        return np.from_dlpack(value) if hasattr(value, "__dlpack__") else value
    except (TypeError, ValueError, RuntimeError, BufferError) as error:
        if hasattr(value, "__array__"):  # It may yet give a copy.
            return value
        raise InputError(f"{name!r} must be an array in the host's memory: {error}") from None


def leaves(array: np.ndarray, path: str = "") -> Iterator[tuple[str, np.ndarray]]:
    """A view of each member of an array of structs that holds numbers, with a path such as ``.position.x``.

    An array of numbers is its own one leaf. A member that is an array adds its axes at the end.
    """
    if array.dtype.names is None:
        yield path, array
    for name in array.dtype.names or ():
        yield from leaves(array[name], f"{path}.{name}")


def is_tensor(value: Any) -> bool:
    """Nobody holds a tensor unless PyTorch is loaded."""
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def check_no_gradient(array: Array, tensor: Any) -> None:
    if array.is_output and tensor.requires_grad:
        raise InputError(f"{array.name!r} is written to, which autograd cannot follow. Pass {array.name}.detach().")


def as_numpy(tensor: Any) -> np.ndarray:
    """A tensor on the CPU, in the same memory. PyTorch passes bfloat16 to NumPy only as bits."""
    torch = sys.modules["torch"]
    if tensor.dtype != torch.bfloat16:
        return tensor.numpy()
    make_known("bfloat16")
    return tensor.view(torch.int16).numpy().view("bfloat16")


def as_tensor(host: np.ndarray) -> Any:
    torch = sys.modules["torch"]
    return (
        torch.from_numpy(host.view(np.int16)).view(torch.bfloat16)
        if host.dtype.name == "bfloat16"
        else torch.from_numpy(host)
    )


def _tensor_in_place(array: Array, tensor: Any) -> np.ndarray:
    check_no_gradient(array, tensor)
    try:
        return as_numpy(tensor if array.is_output else tensor.detach().resolve_conj().resolve_neg())
    except (TypeError, RuntimeError) as error:
        raise InputError(f"{array.name!r} must be a dense tensor of {array.dtype} on the CPU: {error}") from None


def note_write(value: Any) -> None:
    """Tell autograd, if `value` is a tensor, that it was written to."""
    if is_tensor(value) and not value.is_inference():
        sys.modules["torch"].autograd.graph.increment_version(value)


def like_tensors(outputs: dict[str, Any], args: Mapping[str, Any]) -> dict[str, Any]:
    """`outputs`, with the new ones as tensors if any argument is one. Tensors cannot hold structs."""
    if not any(map(is_tensor, args.values())):
        return outputs
    return {name: each if name in args or each.dtype.names else as_tensor(each) for name, each in outputs.items()}


def zeros(nbytes: int) -> np.ndarray:
    """Memory that starts on a cache line, so that no vector straddles two. NumPy's own starts 16 bytes into one."""
    memory = np.zeros(nbytes + WIDEST_VECTOR, np.uint8)
    return memory[-memory.ctypes.data % WIDEST_VECTOR :][:nbytes]


def view_as(memory: np.ndarray, layout: ArrayLayout) -> np.ndarray:
    """The array that lies in the bytes of `memory`."""
    return np.ndarray(layout.shape, layout.dtype, memory, strides=layout.strides if layout.nbytes else None)


def new_array(layout: ArrayLayout) -> np.ndarray:
    return view_as(zeros(layout.nbytes), layout)


def memory_of(host: np.ndarray) -> np.ndarray:
    """The bytes from an array's first element to its last, with any gaps between them."""
    if host.flags.forc:
        return host.ravel("A").view(np.uint8)
    length = layout_of(host).nbytes // host.itemsize
    return np.lib.stride_tricks.as_strided(host, (length,), (host.itemsize,)).view(np.uint8)


def _lies_as(host: np.ndarray, layout: ArrayLayout) -> bool:
    return host.dtype == layout.dtype and host.flags.forc and layout.matches(layout_of(host))


def pack(host: np.ndarray, layout: ArrayLayout) -> np.ndarray:
    """The bytes of `host` laid out as the kernel needs, copied only if need be."""
    if _lies_as(host, layout):
        return memory_of(host)
    view_as(memory := zeros(layout.nbytes), layout)[...] = host
    return memory


@contextlib.contextmanager
def unpack(host: np.ndarray, layout: ArrayLayout) -> Iterator[np.ndarray]:
    """Bytes to fill in the kernel's layout. When the block ends, `host` has their values."""
    if _lies_as(host, layout):
        yield memory_of(host)
    else:
        yield (memory := zeros(layout.nbytes))
        host[...] = view_as(memory, layout)
