"""Inputs for checking: the user's own, and random ones for the rest."""

import dataclasses
import numbers
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import numpy as np

from loopwright.backends.arguments import layout_of, open_strides
from loopwright.backends.forks import use_driver
from loopwright.backends.numpy_arrays import as_numpy, in_place, is_tensor, leaves
from loopwright.backends.program import Array, Formula, Program
from loopwright.backends.sizes import broken_assumption, names, outcomes, shape_of, strides_of
from loopwright.common.dtypes import finfo, number_kind
from loopwright.common.errors import InputError
from loopwright.search.workers.cases import Case, Layout
from loopwright.search.workers.spilling import by_parts, joined, parts, spilled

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
    real = finfo(dtype).dtype
    counts = ((part.stop - part.start) * dtype.itemsize // real.itemsize for part in parts(count))
    return joined(count, (draw(rng, reals).astype(real).view(dtype) for reals in counts))


def to_host(name: str, value: Any, dtype: np.dtype | None = None) -> Any:
    """An input as a NumPy array or a number. A device array is fetched; a NumPy array is not copied."""
    if isinstance(value, numbers.Number | np.generic):
        return value
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        raise InputError(f"input {name!r} has masked values, which a kernel cannot skip. Pass {name}.filled(...).")
    if hasattr(value, "queue"):
        use_driver("OpenCL")
    try:
        if hasattr(value, "detach"):
            value = as_numpy(value.detach().cpu()) if is_tensor(value) else value.detach().cpu()
        elif hasattr(value, "get") and hasattr(value, "dtype"):
            value = value.get()
        array = np.asarray(in_place(name, value), dtype)
    except Exception as error:
        raise InputError(f"input {name!r} cannot be read as an array: {error}") from None
    if any(number_kind(leaf.dtype) not in "biufc" for _, leaf in leaves(array)):
        raise InputError(f"input {name!r} must be an array or a number, not {type(value).__name__} of {array.dtype}")
    return array


def layouts_at(program: Program, sizes: Mapping[str, int], given: Mapping[str, Any]) -> dict[str, Layout]:
    layouts = {}
    for array in program.arrays:
        if array.shape is None and array.name in given:
            lying = layout_of(np.asarray(given[array.name]))
            strides = open_strides(array, lying, sizes)
            layouts[array.name] = Layout(array.numpy_dtype, lying.shape, strides)
        else:
            layouts[array.name] = Layout(array.numpy_dtype, shape_of(array, sizes), strides_of(array, sizes))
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
    dtypes = {argument.name: argument.numpy_dtype for argument in program.arguments}
    values = {}
    for name in needed_inputs(program):
        dtype, layout = dtypes[name], layouts.get(name)
        if name in given:
            values[name] = spilled(layout.pack(given[name])) if layout else np.asarray(given[name], dtype)[()]
        elif layout:
            values[name] = spilled(random_array(dtype, layout.count, draw, zeros, rng))
        else:
            is_drawn = number_kind(dtype) in "fcV"
            values[name] = (random_array(dtype, 1, draw, False, rng) if is_drawn else np.full(1, 3).astype(dtype))[0]
    outputs = tuple(array.name for array in program.arrays if array.is_output)
    case = Case(sizes=dict(sizes), layouts=layouts, values=values, outputs=outputs, label=label)
    return _within_assumptions(program, case, given.keys())


def random_array(dtype: np.dtype, count: int, draw: Draw, zeros: bool, rng: np.random.Generator) -> np.ndarray:
    """Structs are filled member by member, with zeros between."""
    if number_kind(dtype) in "fc":
        return random_floats(dtype, count, draw, rng)
    if number_kind(dtype) != "V":
        return _random_integers(dtype, count, zeros, rng)
    structs = np.zeros(count, dtype)
    for _, leaf in leaves(structs):
        leaf[...] = random_array(leaf.dtype, leaf.size, draw, zeros, rng).reshape(leaf.shape)
    return structs


def kept_assumptions(program: Program, case: Case) -> bool:
    """Whether the inputs of `case` are as the kernel assumes."""
    return broken_assumption(program, _numbers(program, case)) is None


def _numbers(program: Program, case: Case) -> dict[str, Any]:
    used = frozenset().union(*map(names, program.value_assumptions))
    return {**case.sizes, **{name: np.ravel(case.values[name])[0] for name in used & case.values.keys()}}


def _within_assumptions(program: Program, case: Case, given: Collection[str]) -> Case:
    """Move generated numbers by whole steps until the kernel's assumptions hold of them."""
    if not program.value_assumptions:
        return case
    chosen = _numbers(program, case)
    known = [assumption for assumption in program.value_assumptions if names(assumption) <= chosen.keys()]
    moves = dict.fromkeys(sorted(chosen.keys() - case.sizes.keys() - {*given}), 0)

    def doubts(point: dict[str, Any]) -> list[Formula]:
        return [assumption for assumption in known if outcomes(assumption, point) != {True}]

    for assumption in known * 3:  # A later move may break an earlier one.
        if assumption in doubts(chosen):
            free = sorted((name for name in moves if name in names(assumption)), key=moves.__getitem__)
            tried = ((name, chosen | {name: value}) for name in free for value in _values(assumption, chosen, name))
            if mended := [(name, point) for name, point in tried if outcomes(assumption, point) == {True}]:
                name, chosen = min(mended, key=lambda pair: len(doubts(pair[1])))
                moves[name] += 1
    if (broken := broken_assumption(program, chosen)) and not case.label:
        free = sorted(names(broken) - case.sizes.keys())
        raise InputError(
            f"{program.name} assumes {broken}, which the inputs do not keep. "
            f"Pass inputs={{{', '.join(f'{name!r}: ...' for name in free)}}} with values that do."
        )
    moved = {name: np.reshape(chosen[name], np.shape(old))[()] for name, old in case.values.items() if name in chosen}
    return dataclasses.replace(case, values=case.values | moved)


def _values(assumption: Formula, chosen: Mapping[str, Any], name: str) -> list[np.generic]:
    """Near zero, near the other numbers, and near the constants of an assumption. Whole ones hide more, and go last."""
    finite = (int(value.real) for value in chosen.values() if np.isfinite(value))
    marks = {0, *finite, *map(int, re.findall(r"\b\d+\b", assumption))}
    steps = sorted({sign * mark + near for mark in marks for sign in (1, -1) for near in range(-8, 9)}, key=abs)
    steps = [step for step in steps if step] + [0]
    with np.errstate(all="ignore"):
        return list(np.add.outer([abs(chosen[name].item()) % 1, 0], steps).ravel().astype(chosen[name].dtype))


def _random_integers(dtype: np.dtype, count: int, zeros: bool, rng: np.random.Generator) -> np.ndarray:
    if dtype.kind == "b":
        return joined(count, (rng.random(part.stop - part.start) < 0.5 for part in parts(count)))
    values = rng.integers(1, 101, count, dtype)
    if dtype.kind == "i":
        values *= rng.integers(0, 2, count, dtype) * 2 - 1
    for part in parts(count) if zeros else ():  # Integers are often masks.
        values[part][rng.random(part.stop - part.start) < 0.125] = 0
    return values


def varied(case: Case, change: Callable[[np.ndarray], np.ndarray], kinds: str, keep: Iterable[str]) -> Case:
    """`case` with `change` applied to each input or member whose dtype is of one of `kinds`, except those to `keep`."""
    values = dict(case.values)
    for name, value in case.values.items():
        if name not in keep and number_kind(value.dtype) in kinds:
            flat = by_parts(lambda part: change(part).astype(part.dtype, copy=False), np.atleast_1d(value))
            values[name] = flat if name in case.layouts else flat[0]
        elif name not in keep and number_kind(value.dtype) == "V":
            flat = np.frombuffer(bytearray(np.atleast_1d(value).view(np.uint8)), value.dtype)
            for leaf in (leaf for _, leaf in leaves(flat) if number_kind(leaf.dtype) in kinds):
                leaf[...] = change(leaf.ravel()).reshape(leaf.shape)
            values[name] = spilled(flat) if name in case.layouts else flat[0]
    return Case(sizes=case.sizes, layouts=case.layouts, values=values, outputs=case.outputs, label=case.label)
