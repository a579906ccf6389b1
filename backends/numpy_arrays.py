"""NumPy arrays, and PyTorch's tensors on the CPU, on their way to and from a device."""

import itertools
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from loopwright.backends.arguments import ArrayLayout, layout_of
from loopwright.backends.program import WIDEST_VECTOR, Array, Program
from loopwright.common.errors import InputError


def as_host_array(array: Array, value: Any) -> np.ndarray:
    """What the caller gave for `array`, as a NumPy array. An input may be a list or anything else array-like."""
    if is_tensor(value):
        value = _tensor_in_place(array, value)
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
        host = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{array.name!r} must be an array, and this {type(value).__name__} is not: {error}") from None
    if host.dtype.kind not in "biufc":
        raise InputError(
            f"{array.name!r} must be an array of {array.dtype}, not a {type(value).__name__} of {host.dtype}."
        )
    if isinstance(value, list | tuple | int | float | complex) and not isinstance(value, np.generic):
        # Python's numbers have no dtype of their own, so they take the kernel's where that only rounds them.
        kind = np.dtype(array.dtype).kind
        if kind == "c" or host.dtype.kind != "c":
            with np.errstate(invalid="ignore"):
                converted = host.astype(array.dtype)
            if kind in "fc" or np.array_equal(converted, host):
                return converted
    return host


def is_tensor(value: Any) -> bool:
    """Nobody holds a tensor unless PyTorch is loaded."""
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def _tensor_in_place(array: Array, tensor: Any) -> np.ndarray:
    name = array.name
    if array.is_output and tensor.requires_grad:
        raise InputError(f"{name!r} is written to, which autograd cannot follow. Pass {name}.detach().")
    try:
        return (tensor if array.is_output else tensor.detach().resolve_conj().resolve_neg()).numpy()
    except (TypeError, RuntimeError) as error:
        raise InputError(f"{name!r} must be a dense tensor of {array.dtype} on the CPU: {error}") from None


def as_given(outputs: Mapping[str, np.ndarray], args: Mapping[str, Any], *, is_alike: bool) -> dict[str, Any]:
    """A call's result: the caller's own objects for the outputs that were passed in, and the new ones.

    Autograd is told of each tensor that was written to. With `is_alike`, new outputs are tensors if any argument is.
    """
    tensors = {name: value for name, value in args.items() if is_tensor(value)}
    for name in outputs.keys() & tensors.keys():
        if not tensors[name].is_inference():
            sys.modules["torch"].autograd.graph.increment_version(tensors[name])
    wrap = sys.modules["torch"].from_numpy if tensors and is_alike else np.asarray
    return {name: args[name] if name in args else wrap(value) for name, value in outputs.items()}


def check_outputs_apart(program: Program, arrays: Mapping[str, np.ndarray]) -> None:
    outputs = [array.name for array in program.arrays if array.is_output and array.name in arrays]
    for first, second in itertools.combinations(outputs, 2):
        if np.shares_memory(arrays[first], arrays[second]):
            raise InputError(f"outputs {first!r} and {second!r} overlap in memory. Give each its own array.")


def zeros(nbytes: int) -> np.ndarray:
    """Memory that starts on a cache line, so that no vector straddles two. NumPy's own starts 16 bytes into one."""
    memory = np.zeros(nbytes + WIDEST_VECTOR, np.uint8)
    return memory[-memory.ctypes.data % WIDEST_VECTOR :][:nbytes]


def view_as(memory: np.ndarray, layout: ArrayLayout) -> np.ndarray:
    """The array that lies in the bytes of `memory`."""
    return np.ndarray(layout.shape, layout.dtype, memory, strides=layout.strides if layout.nbytes else None)


def bytes_in_place(host: np.ndarray, layout: ArrayLayout) -> np.ndarray | None:
    """The memory of `host` itself, if it already lies as `layout` asks with no gaps."""
    if host.dtype == layout.dtype and host.flags.forc and layout.matches(layout_of(host)):
        return host.ravel("A").view(np.uint8)
    return None


def pack(host: np.ndarray, layout: ArrayLayout) -> np.ndarray:
    """The bytes of `host` laid out as the kernel needs, copied only if need be."""
    memory = bytes_in_place(host, layout)
    if memory is None:
        memory = zeros(layout.nbytes)
        view_as(memory, layout)[...] = host
    return memory


def unpack(memory: np.ndarray, layout: ArrayLayout, host: np.ndarray) -> None:
    """Bring `host` up to date with the `memory` that `pack` gave for it."""
    if not np.may_share_memory(memory, host):
        host[...] = view_as(memory, layout)
