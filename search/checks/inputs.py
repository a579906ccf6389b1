"""Inputs for checking: the user's own, and random ones for the rest."""

import numbers
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from loopwright.backends.program import Array, Program
from loopwright.backends.sizes import row_major, shape_of, strides_of
from loopwright.common.errors import InputError
from loopwright.search.workers.cases import Case, Layout

Draw = Callable[[np.random.Generator, int], np.ndarray]


def _between(low: float, high: float) -> Draw:
    return lambda rng, count: rng.uniform(low, high, count)


def _signed(rng: np.random.Generator, count: int) -> np.ndarray:
    values = rng.uniform(-0.9, 0.9, count)
    return values + np.copysign(0.1, values)  # No term so small that its loss would hide.


DRAWS: tuple[Draw, ...] = (_signed, _between(0.1, 1), _between(1.1, 2), _between(0.999, 1.001))
"""Tried in turn until the outputs are informative. The later ones suit logarithms, roots and long products."""


def whole_numbers(largest: int) -> Draw:
    choices = np.array([number for number in range(-largest, largest + 1) if number], np.float32)
    return lambda rng, count: choices[rng.integers(0, len(choices), count, np.uint8)]


def random_floats(dtype: np.dtype, count: int, draw: Draw, rng: np.random.Generator) -> np.ndarray:
    real = np.finfo(dtype).dtype
    return draw(rng, count * dtype.itemsize // real.itemsize).astype(real).view(dtype)


def to_host(name: str, value: Any) -> Any:
    """An input as a NumPy array or a number. A device array is fetched; a NumPy array is not copied."""
    if isinstance(value, numbers.Number | np.generic):
        return value
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        raise InputError(f"input {name!r} has masked values, which a kernel cannot skip. Pass {name}.filled(...).")
    try:
        if hasattr(value, "detach"):
            value = value.detach().cpu()
        elif hasattr(value, "get") and hasattr(value, "dtype"):
            value = value.get()
        array = np.asarray(value)
    except Exception as error:
        raise InputError(f"input {name!r} cannot be read as an array: {error}") from None
    if array.dtype.kind not in "biufc":
        raise InputError(f"input {name!r} must be an array or a number, not {type(value).__name__} of {array.dtype}")
    return array


def layouts_at(program: Program, sizes: Mapping[str, int], given: Mapping[str, Any]) -> dict[str, Layout]:
    layouts = {}
    for array in program.arrays:
        if array.shape is None and array.name in given:
            shape = np.shape(given[array.name])
            layouts[array.name] = Layout(np.dtype(array.dtype), shape, row_major(shape))
        else:
            layouts[array.name] = Layout(np.dtype(array.dtype), shape_of(array, sizes), strides_of(array, sizes))
    return layouts


def needed_inputs(program: Program) -> list[str]:
    """The arguments, other than sizes, whose values the kernel reads."""
    return [arg.name for arg in program.arguments if (arg.is_input if isinstance(arg, Array) else not arg.is_size)]


def make_case(
    program: Program, sizes: Mapping[str, int], given: Mapping[str, Any], draw: Draw, *, zeros: bool, label: str = ""
) -> Case:
    """A case with no expectations yet. `zeros` says whether integer inputs may be 0."""
    rng = np.random.default_rng(0)  # The same for every search, so that stored measurements stay valid.
    layouts = layouts_at(program, sizes, given)
    dtypes = {argument.name: np.dtype(argument.dtype) for argument in program.arguments}
    values = {}
    for name in needed_inputs(program):
        dtype, layout = dtypes[name], layouts.get(name)
        if name in given:
            values[name] = layout.pack(given[name]) if layout else dtype.type(given[name])
            continue
        count = layout.count if layout else 1
        if dtype.kind in "fc":
            flat = random_floats(dtype, count, draw, rng)
        else:
            flat = _random_integers(dtype, count, zeros, rng) if layout else np.full(1, 3).astype(dtype)
        values[name] = flat if layout else flat[0]
    outputs = tuple(array.name for array in program.arrays if array.is_output)
    return Case(sizes=dict(sizes), layouts=layouts, values=values, outputs=outputs, label=label)


def _random_integers(dtype: np.dtype, count: int, zeros: bool, rng: np.random.Generator) -> np.ndarray:
    if dtype.kind == "b":
        return rng.random(count) < 0.5
    values = rng.integers(1, 101, count, dtype)
    if dtype.kind == "i":
        values *= rng.integers(0, 2, count, dtype) * 2 - 1
    if zeros:  # Integers are often masks.
        values[rng.random(count) < 0.125] = 0
    return values


def varied(case: Case, change: Callable[[np.ndarray], np.ndarray], kinds: str, keep: Iterable[str]) -> Case:
    """`case` with `change` applied to each input whose dtype is of one of `kinds`, except those to `keep`."""
    values = dict(case.values)
    for name, value in case.values.items():
        if name not in keep and value.dtype.kind in kinds:
            flat = change(np.atleast_1d(value)).astype(value.dtype, copy=False)
            values[name] = flat if name in case.layouts else flat[0]
    return Case(sizes=case.sizes, layouts=case.layouts, values=values, outputs=case.outputs, label=case.label)
