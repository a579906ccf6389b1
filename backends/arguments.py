"""From a call's arguments to what it needs: sizes, layouts and scalars, checked, for any target."""

import contextlib
import functools
import math
import numbers
from collections.abc import Container, Mapping
from typing import Any, NamedTuple

import numpy as np

from loopwright.backends.open_arrays import check_presumed, is_dense
from loopwright.backends.program import NARROW_LIMIT, Array, Program, Scalar
from loopwright.backends.sizes import (
    Sizes,
    bytes_of,
    evaluate,
    row_major,
    shape_of,
    span,
    strides_of,
    traced_sizes,
    walk,
)
from loopwright.backends.source_text import largest_factor
from loopwright.common.dtypes import number_kind
from loopwright.common.errors import InputError, unknown


class ArrayLayout(NamedTuple):
    """How an array lies in memory."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """In bytes."""
    dtype: np.dtype

    @classmethod
    def of_bytes(cls, nbytes: int) -> "ArrayLayout":
        return cls((nbytes,), (1,), np.dtype(np.uint8))

    @property
    def reach(self) -> tuple[int, int]:
        """The range of bytes it touches, counted from its first element."""
        if 0 in self.shape:
            return 0, 0
        ends = [(length - 1) * stride for length, stride in zip(self.shape, self.strides, strict=True)]
        return sum(end for end in ends if end < 0), sum(end for end in ends if end > 0) + self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.reach[1]

    @property
    def extent(self) -> int:
        """Elements from the first to the last, with the gaps."""
        return self.nbytes // self.dtype.itemsize

    @property
    def folds(self) -> bool:
        """Whether two of its elements lie in one place."""
        if 0 in self.shape:
            return False
        reached = self.dtype.itemsize
        for stride, length in sorted(zip(map(abs, self.strides), self.shape, strict=True)):
            if length > 1 and stride < reached:
                break
            reached += stride * (length - 1)
        else:
            return False
        if math.prod(self.shape) * self.dtype.itemsize > self.reach[1] - self.reach[0]:
            return True
        axes = (np.arange(length) * stride for length, stride in zip(self.shape, self.strides, strict=True))
        return bool((np.diff(np.sort(functools.reduce(np.add.outer, axes), axis=None)) < self.dtype.itemsize).any())

    def matches(self, other: "ArrayLayout") -> bool:
        """Whether an array of the same shape has each element in the same place."""
        steps = zip(self.shape, self.strides, other.strides, strict=True)
        return 0 in self.shape or all(length == 1 or mine == theirs for length, mine, theirs in steps)


def layout_of(array: Any) -> ArrayLayout:
    return ArrayLayout(tuple(array.shape), tuple(array.strides), array.dtype)


def share_elements(first_address: int, first: ArrayLayout, second_address: int, second: ArrayLayout) -> bool:
    """Whether two arrays in one address space overlap. NumPy decides, on stand-ins whose memory is never read."""
    origin, anchor = min(first_address, second_address), np.zeros(1, np.uint8)

    def stand_in(address: int, layout: ArrayLayout) -> np.ndarray:
        start = np.lib.stride_tricks.as_strided(anchor, (2, 1), (address - origin, 1))[1]
        return np.lib.stride_tricks.as_strided(start, (*layout.shape, layout.dtype.itemsize), (*layout.strides, 1))

    return bool(np.shares_memory(stand_in(first_address, first), stand_in(second_address, second)))


def sizes_among(program: Program, values: Mapping[str, Any]) -> dict[str, int]:
    """The sizes in `values`, which must hold every argument."""
    missing = [argument.name for argument in program.arguments if argument.name not in values]
    if missing:
        raise InputError(f"{program.name} needs {', '.join(map(repr, missing))}, which the call does not give.")
    return {name: int(values[name]) for name in program.size_names}


def check_names(program: Program, args: Mapping[str, Any]) -> None:
    known = [argument.name for argument in program.arguments]
    for name in args:
        if name not in known:
            wholes = {array.part_of for array in program.arrays if array.part_of}
            raise InputError(f"{program.name} has {unknown('argument', name, [*known, *wholes])}")
    absent = [argument for argument in program.arguments if argument.name not in args and _needed(argument)]
    if missing := dict.fromkeys(getattr(argument, "part_of", None) or argument.name for argument in absent):
        raise InputError(f"{program.name} needs {', '.join(map(repr, missing))}, which the call does not give.")


def _needed(argument: Array | Scalar) -> bool:
    if isinstance(argument, Scalar):
        return not argument.is_size
    return argument.is_input or argument.shape is None


def call_sizes(
    program: Program,
    given: Mapping[str, ArrayLayout],
    strides: Mapping[str, tuple[int, ...]],
    offsets: Mapping[str, int],
    args: Mapping[str, Any],
    defaults: Sizes,
) -> dict[str, int]:
    """Check the `given` arrays and the sizes in `args`, and give all the sizes. The rest is as in `traced_sizes`."""
    arrays = {array.name: array for array in program.arrays}
    for name, layout in given.items():
        if layout.dtype != (dtype := arrays[name].numpy_dtype):
            cure = f" Convert it with {name}.astype('{dtype}')." * (number_kind(dtype) != "V")
            raise InputError(f"{name!r} has dtype {layout.dtype}, but {program.name} needs {dtype}.{cure}")
        if arrays[name].is_output and layout.folds:
            raise InputError(f"{name!r} is written to, but its strides put several elements in one place.")
    size_arguments = [arg for arg in program.arguments if isinstance(arg, Scalar) and arg.is_size]
    stated = {size.name: int(to_scalar(size, args[size.name])) for size in size_arguments if size.name in args}
    shapes = {name: layout.shape for name, layout in given.items()}
    sizes, presumed = traced_sizes(program, shapes, strides, offsets, stated, defaults)
    for name, shape in shapes.items():
        check_presumed(program, arrays[name], math.prod(shape), sizes, presumed)
    for size in size_arguments:
        to_scalar(size, sizes[size.name])
    return sizes


def needed_layouts(
    program: Program,
    sizes: Sizes,
    given: Mapping[str, ArrayLayout],
    never_copied: Container[str] = (),
    with_gaps: Container[str] = (),
) -> dict[str, ArrayLayout]:
    """The layout in which the kernel needs each of its arrays. Only those `never_copied` may run backwards."""
    layouts = {}
    for array in program.arrays:
        name, dtype = array.name, array.numpy_dtype
        shape = given[name].shape if name in given else shape_of(array, sizes)
        if array.shape is None:
            steps = open_strides(array, given[name], sizes, name in with_gaps)
        else:
            steps = strides_of(array, sizes)
        layouts[name] = layout = ArrayLayout(shape, tuple(step * dtype.itemsize for step in steps), dtype)
        is_as_given = name in given and not array.is_output and layout.matches(given[name])
        if (layout.reach[0] < 0 and name not in never_copied) or (not is_as_given and layout.folds):
            raise InputError(f"{program.name} gives {name!r} strides {steps}, which cannot hold shape {shape}.")
    return layouts


def own_strides(layout: ArrayLayout, with_gaps: bool) -> tuple[int, ...] | None:
    """In elements: those of an array that can be read as it lies in memory."""
    size = layout.dtype.itemsize
    own = tuple(stride // size for stride in layout.strides)
    is_whole = all(stride >= 0 and stride % size == 0 for stride in layout.strides)
    return own if is_whole and (with_gaps or is_dense(layout.shape, own)) else None


def open_strides(array: Array, layout: ArrayLayout, sizes: Sizes, with_gaps: bool = False) -> tuple[int, ...]:
    """In elements, for an array whose shape is open. With no axes declared, the kernel reads it as it lies."""
    if array.declared_lengths is None and (own := own_strides(layout, with_gaps)) is not None:
        return own
    if len(declared := array.declared_strides or ()) == len(layout.shape):
        return tuple(evaluate(stride, sizes) for stride in declared)
    return row_major(layout.shape)


def serving_strides(array: Array, layout: ArrayLayout) -> tuple[int, ...]:
    """In elements, for a kernel that takes strides as sizes: those of `layout` if they serve, or else a copy's."""
    size, formulas = layout.dtype.itemsize, array.declared_strides or ()
    own = tuple(stride // size for stride in layout.strides)
    is_whole = all(stride > 0 and stride % size == 0 for stride in layout.strides)
    fits = all(int(formula) == n for formula, n in zip(formulas, own, strict=False) if formula.isdigit())
    return own if is_whole and fits and not layout.folds else dense_strides(array, layout.shape)


def dense_strides(array: Array, shape: tuple[int, ...]) -> tuple[int, ...]:
    """In elements: those of a copy with no gaps, in the kernel's order."""
    formulas = array.declared_strides or ()
    return row_major(shape[::-1])[::-1] if formulas[:1] == ("1",) and formulas[-1] != "1" else row_major(shape)


@functools.cache
def _scalar_type(name: str) -> tuple[np.dtype, int, int]:
    """A dtype, and its range if it holds whole numbers."""
    dtype = np.dtype(name)
    return (dtype, np.iinfo(dtype).min, np.iinfo(dtype).max) if dtype.kind in "iu" else (dtype, 0, 1)


def to_scalar(argument: Scalar, value: Any) -> np.generic:
    """`value` in the argument's own type. Only rounding is allowed."""
    if argument.members:
        return _to_struct(argument, value)
    dtype, low, high = _scalar_type(argument.dtype)
    if type(value) is dtype.type:
        return value
    if type(value) is float and number_kind(dtype) == "f":  # The commonest case, on the path of every call.
        return dtype.type(value)
    if isinstance(value, (np.ndarray, np.generic)) and value.ndim == 0:
        value = value.item()
    if dtype.kind in "iub":
        is_whole = isinstance(value, int) or (isinstance(value, float | np.floating) and value % 1 == 0)
        if is_whole and low <= value <= high:
            return dtype.type(value)
        wanted = f"a whole number from {low} to {high}"
    elif isinstance(value, (float, int, numbers.Complex if dtype.kind == "c" else numbers.Real)):
        with contextlib.suppress(OverflowError):
            return dtype.type(value)
        raise InputError(f"{argument.name!r} is too large for {dtype}.")
    else:
        wanted = "a number" if dtype.kind == "c" else "a real number"
    shown = repr(value) if isinstance(value, numbers.Number | str | None) else f"a {type(value).__name__}"
    raise InputError(f"{argument.name!r} must be {wanted} ({dtype}), not {shown}.")


def _to_struct(argument: Scalar, value: Any) -> np.generic:
    dtype = argument.numpy_dtype
    if isinstance(value, tuple) or (getattr(value, "dtype", None) == dtype and np.ndim(value) == 0):
        with contextlib.suppress(TypeError, ValueError, OverflowError):
            (struct := np.zeros(1, dtype))[0] = value
            return struct[0]
    raise InputError(f"{argument.name!r} must be one value of {dtype}, or a tuple of its members, not {value!r}.")


def zero_of(argument: Scalar) -> np.generic:
    return np.zeros(1, argument.numpy_dtype)[0]


def fits_narrow_index(program: Program, sizes: Sizes) -> bool:
    """Whether 32-bit indices are safe at `sizes`."""
    counts = [largest_factor(program, name) * abs(sizes[name]) for name in program.size_names]
    for array in (*program.arrays, *program.temporaries):
        if array.shape is None or array.offset or array.members:
            return False
        reals = 2 if np.dtype(array.dtype).kind == "c" else 1
        counts.append(reals * span(shape_of(array, sizes), strides_of(array, sizes)))
    counts += (math.prod(step.grid) for step in walk(program, sizes))
    return max(counts, default=0) < NARROW_LIMIT


def temporary_bytes(program: Program, sizes: Sizes) -> dict[str, int]:
    return {temporary.name: bytes_of(temporary, sizes) for temporary in program.temporaries}
