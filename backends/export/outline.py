"""What an exported launcher must know of a Program, as numbers and formulas that need no more analysis."""

from collections.abc import Iterable, Sequence
from math import prod
from typing import Any

import numpy as np

from loopwright.backends.device import Device
from loopwright.backends.errors import InputError
from loopwright.backends.portfolio import Portfolio, spell_device
from loopwright.backends.profiles import GPU_ITEM_PRIVATE_BYTES
from loopwright.backends.program import ALIGN_MACRO, NARROW_LIMIT, Array, Formula, HostLoop, Launch, Program
from loopwright.backends.sizes import names


def span(array: Array) -> Formula:
    """Elements from the first to the last, padding included."""
    assert array.shape is not None
    if array.strides is None or array.strides == _row_major(array.shape):
        return _product(f"max(0, {length})" if not length.isdigit() else length for length in array.shape)
    steps = "".join(f" + (({n}) - 1) * ({stride})" for n, stride in zip(array.shape, array.strides, strict=True))
    return f"1{steps} if {' and '.join(f'({length}) > 0' for length in array.shape)} else 0"


def nbytes(array: Array) -> Formula:
    return f"{np.dtype(array.dtype).itemsize} * ({span(array)})"


def strides(array: Array) -> tuple[Formula, ...]:
    return _row_major(array.shape or ()) if array.strides is None else array.strides


def _row_major(shape: Sequence[Formula]) -> tuple[Formula, ...]:
    return tuple(_product(shape[axis + 1 :]) for axis in range(len(shape)))


def _product(factors: Iterable[Formula]) -> Formula:
    listed = list(factors)
    return listed[0] if len(listed) == 1 else " * ".join(f"({factor})" for factor in listed) or "1"


def outline(program: Program, device: Device) -> dict[str, Any]:
    """Plain data: the conditions under which `program` may run, the macros that it may be built with, its launches."""
    if shapeless := [array.name for array in program.arrays if array.shape is None]:
        raise InputError(f"{shapeless[0]!r} has no shape, so a launcher could not check it. Give it one in the kernel.")
    sizes, functions = {*program.size_names}, program.functions
    arrays = (*program.arrays, *program.temporaries)
    grids = [
        f"({count}) <= {limit}"
        for launch in functions
        for count, limit in zip(launch.groups, device.max_groups, strict=False)
        if names(count) <= sizes and not (count.isdigit() and int(count) <= limit)
    ]
    constants = [
        " + ".join(nbytes(array) for array in program.arrays if array.is_constant and array.name in launch.arguments)
        for launch in functions
    ]
    return {
        "conditions": list(dict.fromkeys([*program.assumptions, *grids])),
        "items": max((prod(launch.items) for launch in functions), default=1),
        "shape": [max(((*launch.items, 1, 1)[axis] for launch in functions), default=1) for axis in range(3)],
        "local_bytes": max((launch.local_bytes for launch in functions), default=0),
        "constant_bytes": f"max(0, {', '.join(filter(None, constants))})" if any(constants) else "0",
        "needs_double": any(each.dtype in ("float64", "complex128") for each in (*program.arguments, *arrays)),
        "suits_gpu": all(launch.private_bytes <= GPU_ITEM_PRIVATE_BYTES for launch in functions),
        "is_narrow": _is_narrow(program),
        "aligned": {
            array.name: [f"{np.dtype(array.dtype).itemsize} * {step}" for step in array.strides or () if step in sizes]
            for array in arrays
            if f"#ifndef {ALIGN_MACRO}{array.name}\n" in program.source
        },
        "temporaries": {array.name: nbytes(array) for array in program.temporaries},
        "launches": _launches(program.launches),
    }


def _is_narrow(program: Program) -> Formula:
    """`fits_narrow_index` as a condition. It is false where a launch's size follows a host loop."""
    counts = [f"max({name}, -{name})" for name in program.size_names]
    for array in (*program.arrays, *program.temporaries):
        counts.append(f"2 * ({span(array)})" if np.dtype(array.dtype).kind == "c" else f"({span(array)})")
    counts += (f"{prod(launch.items)} * ({_product(launch.groups)})" for launch in program.functions)
    if not all(names(count) <= {*program.size_names} for count in counts):
        return "0"
    return f"max(0, {', '.join(dict.fromkeys(counts))}) < {NARROW_LIMIT}"


def _launches(body: Iterable[Launch | HostLoop]) -> list[dict[str, Any]]:
    return [
        {"counter": node.counter, "start": node.start, "stop": node.stop, "body": _launches(node.body)}
        if isinstance(node, HostLoop)
        else {
            "function": node.name,
            "arguments": list(node.arguments),
            "groups": list(node.groups),
            "items": list(node.items),
            "local_bytes": node.local_bytes,
        }
        for node in body
    ]


def preface(portfolio: Portfolio) -> list[str]:
    """The lines of the opening comment. They hold no time and no path, so equal winners give equal files."""
    settings = "".join(f" {name}={value}" for name, value in portfolio.settings.items())
    lines = [f"{portfolio.name}{settings}, generated by Loopwright.", f"Device: {spell_device(portfolio.device)}", ""]
    lines.append("Arguments (strides are in elements):")
    for argument in portfolio.interface.arguments:
        if isinstance(argument, Array):
            role = "in and out" if argument.is_input and argument.is_output else "out" if argument.is_output else "in"
            layout = f"shape ({', '.join(argument.shape or ())}), strides ({', '.join(strides(argument))})"
            lines.append(f"  {argument.name}: {argument.dtype}, {role}" + f", {layout}" * (argument.shape is not None))
        else:
            lines.append(f"  {argument.name}: {argument.dtype}" + ", a size" * argument.is_size)
    for number, variant in enumerate(portfolio.variants):
        lines += ["", f"Variant {number}:"] if len(portfolio.variants) > 1 else [""]
        lines.append(f"Recipe: {variant.recipe}")
        for title, values in (("Parameters", variant.params), ("Tuned at", variant.sizes)):
            if values:
                lines.append(f"{title}: {', '.join(f'{name}={values[name]!r}' for name in sorted(values))}")
        lines += (f"Valid only if: {assumption}" for assumption in variant.program.assumptions)
        lines += (f"Scratch: {array.name}, {nbytes(array)} bytes" for array in variant.program.temporaries)
        lines += _spell_launches(variant.program.launches, "")
    return ["".join(c if " " <= c <= "~" else c.encode("unicode_escape").decode() for c in line) for line in lines]


def _spell_launches(body: Iterable[Launch | HostLoop], indent: str) -> list[str]:
    lines = []
    for node in body:
        if isinstance(node, HostLoop):
            lines.append(f"{indent}For {node.counter} from {node.start} to below {node.stop}:")
            lines += _spell_launches(node.body, indent + "  ")
        else:
            lines.append(f"{indent}Launch: {node.name}({', '.join(node.arguments)})")
            lines.append(f"{indent}  work-groups: ({', '.join(node.groups)})")
            lines.append(f"{indent}  items in each: ({', '.join(map(str, node.items))})")
            lines += [f"{indent}  local memory: {node.local_bytes} bytes"] * bool(node.local_bytes)
    return lines
