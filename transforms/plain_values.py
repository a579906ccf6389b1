"""The arguments of steps as JSON values and as Python source."""

import math
from collections.abc import Mapping
from typing import Any

import loopy as lp
import numpy as np

from loopwright.common.errors import InputError

MAX_DEPTH = 8
MAX_TEXT = 1000

_CONSTANTS = {"auto": lp.auto} | {f"AddressSpace.{space.name}": space for space in lp.AddressSpace}
_DTYPES = {dtype.name: dtype for dtype in map(np.dtype, "? i1 i2 i4 i8 u1 u2 u4 u8 f2 f4 f8 c8 c16".split())}  # noqa: SIM905


def encoded(value: Any, depth: int = 0) -> Any:
    """Numbers, text and tuples stand for themselves. Anything else is an object whose one key says what it is."""
    if depth > MAX_DEPTH:
        raise InputError(f"an argument is nested more than {MAX_DEPTH} deep")
    for name, constant in _CONSTANTS.items():
        if value is constant:
            return {"loopy": name}
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, np.dtype) or (isinstance(value, type) and issubclass(value, np.generic)):
        names = (name for name, dtype in _DTYPES.items() if value is dtype.type or value is dtype)
        if found := next(names, None):
            return {"dtype": found}
    elif isinstance(value, tuple | list):
        items = [encoded(item, depth + 1) for item in value]
        return {"list": items} if isinstance(value, list) else items
    elif isinstance(value, set | frozenset):
        return {"set": [encoded(item, depth + 1) for item in sorted(value, key=repr)]}
    elif isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {"dict": {_plain(key): encoded(item, depth + 1) for key, item in value.items()}}
    return _plain(value)


def decoded(value: Any, depth: int = 0) -> Any:
    if depth > MAX_DEPTH:
        raise InputError(f"an argument is nested more than {MAX_DEPTH} deep")
    if isinstance(value, list):
        return tuple(decoded(item, depth + 1) for item in value)
    if not isinstance(value, dict):
        return _plain(value)
    match list(value.items()):
        case [("loopy", str(name))] if name in _CONSTANTS:
            return _CONSTANTS[name]
        case [("dtype", str(name))] if name in _DTYPES:
            return _DTYPES[name]
        case [("list", list(items))]:
            return [decoded(item, depth + 1) for item in items]
        case [("set", list(items))] if not any(isinstance(item, dict | list) for item in items):
            return frozenset(map(_plain, items))
        case [("dict", dict(items))]:
            return {_plain(key): decoded(item, depth + 1) for key, item in items.items()}
    raise InputError(f"an argument is an object of no known kind, with the keys {str(list(value))[:80]}")


def _plain(value: Any) -> Any:
    if type(value) is str and len(value) > MAX_TEXT:
        raise InputError(f"an argument has {len(value)} characters, and the limit is {MAX_TEXT}")
    if (type(value) is int and abs(value) >= 2**63) or (type(value) is float and not math.isfinite(value)):
        raise InputError("a number is too large, or is not finite")
    if value is None or type(value) in (bool, int, float, str):
        return value
    raise InputError(f"an argument of type {type(value).__name__} is not plain data")


def source(value: Any) -> str:
    """An encoded value as Python, given `loopy` as `lp` and `numpy` as `np`."""
    match value:
        case list(items):
            return f"({', '.join(map(source, items))}{',' * (len(items) == 1)})"
        case {"loopy": name}:
            return f"lp.{name}"
        case {"dtype": name}:
            return f'np.dtype("{name}")'
        case {"list": items}:
            return f"[{', '.join(map(source, items))}]"
        case {"set": items}:
            return f"frozenset({source(items)})"
        case {"dict": items}:
            return f"{{{', '.join(f'{source(key)}: {source(item)}' for key, item in items.items())}}}"
        case str() if value.isprintable() and not {'"', "\\"} & set(value):
            return f'"{value}"'
    return repr(value)
