"""Arguments with `sep` axes. The user passes one whole, and the kernel takes each part as an array of its own."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from loopwright.backends.program import Program
from loopwright.common.errors import InputError

Wholes = Mapping[str, Mapping[tuple[int, ...], str]]
"""For each such argument, the name of the part at each position."""


def wholes_of(program: Program) -> Wholes:
    wholes: dict[str, dict[tuple[int, ...], str]] = {}
    for array in program.arrays:
        if array.part_of:
            wholes.setdefault(array.part_of, {})[array.position] = array.name
    return wholes


def _counts(parts: Mapping[tuple[int, ...], str]) -> tuple[int, ...]:
    return tuple(last + 1 for last in max(parts))


def taken_apart(wholes: Wholes, args: Mapping[str, Any]) -> dict[str, Any]:
    """With the parts in place of each whole, which may be an object array, nested lists, or one array of them all."""
    found = {name: value for name, value in args.items() if name not in wholes}
    for whole, parts in wholes.items():
        for position, name in parts.items() if args.get(whole) is not None else ():
            if found.get(name) is not None:
                raise InputError(f"{name!r} is a part of {whole!r}, and the call gives both. Pass one.")
            part = args[whole]
            for index, count in zip(position, _counts(parts), strict=True):
                lengths = getattr(part, "shape", (len(part),) if isinstance(part, list | tuple) else ())
                if tuple(lengths[:1]) != (count,):
                    shown = f"one of shape {tuple(lengths)}" if lengths else f"a {type(part).__name__}"
                    raise InputError(f"{whole!r} must be an object array of shape {_counts(parts)}, not {shown}.")
                part = part[index, ...] if isinstance(part, np.ndarray) and part.dtype != object else part[index]
            found[name] = part
    return found


def put_together(wholes: Wholes, values: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """An object array for each whole whose parts are all among `values`."""
    found = {}
    for whole, parts in wholes.items():
        if all(name in values for name in parts.values()):
            found[whole] = np.empty(_counts(parts), object)
            for position, name in parts.items():
                found[whole][position] = values[name]
    return found


def call_by_parts(
    wholes: Wholes, call: Callable[[dict[str, Any]], dict[str, Any]], args: Mapping[str, Any]
) -> dict[str, Any]:
    """The outputs have each whole, and as under loopy each part by its own name."""
    parts = taken_apart(wholes, args)
    outputs = call(parts.copy())
    for whole, made in put_together(wholes, outputs).items():
        is_given = args.get(whole) is not None and all(parts[name] is not None for name in wholes[whole].values())
        outputs[whole] = args[whole] if is_given else made
    return outputs
