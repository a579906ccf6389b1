"""NumPy's einsum notation: from subscripts and shapes to a label and a length for each axis."""

import numbers
import string
from collections.abc import Sequence
from typing import Any

from loopwright.common.errors import InputError

_SUBLIST_LETTERS = string.ascii_uppercase + string.ascii_lowercase


def operand_names(count: int) -> list[str]:
    """``a`` to ``z``, and then ``a26`` and so on."""
    return [string.ascii_lowercase[at] if at < 26 else f"a{at}" for at in range(count)]


def with_subscripts(first: Any, rest: Sequence[Any]) -> tuple[str, Sequence[Any]]:
    """The subscripts and the operands, from either form of einsum's arguments."""
    if isinstance(first, str | bytes):
        return first if isinstance(first, str) else first.decode("latin-1"), rest
    if not rest:
        raise InputError("einsum takes a string such as 'ij,jk->ik' first, or operands that each have a list of axes")
    operands, sublists = [first, *rest[1:-1:2]], rest[::2]
    result = "" if len(rest) % 2 else f"->{_spelt(rest[-1])}"
    return ",".join(map(_spelt, sublists)) + result, operands


def _spelt(sublist: Any) -> str:
    try:
        axes = list(sublist)
    except TypeError:
        axes = [None]
    for axis in axes:
        if axis is not ... and not (isinstance(axis, numbers.Integral) and 0 <= int(axis) < len(_SUBLIST_LETTERS)):
            raise InputError(
                "einsum takes a string such as 'ij,jk->ik' first, or after each operand a list of numbers "
                f"from 0 to 51 and ..., not {sublist!r:.60}"
            )
    return "".join("..." if axis is ... else _SUBLIST_LETTERS[axis] for axis in axes)


def parsed(subscripts: str, shapes: Sequence[tuple[int, ...]]) -> tuple[list[str], str]:
    """The labels of each operand and of the result, with letters of their own for the axes of `...`."""
    left, arrow, right = "".join(subscripts.split()).partition("->")
    terms = left.split(",")
    for term in (*terms, right):
        if strays := [letter for letter in term.replace("...", "", 1) if letter not in string.ascii_letters]:
            raise InputError(f"einsum's subscripts are letters, commas, '...' and one '->', not {strays[0]!r}")
    if len(terms) != len(shapes):
        raise InputError(f"the subscripts name {len(terms)} operands, and {len(shapes)} were given")
    extra = [len(shape) - len(term.replace("...", "")) for term, shape in zip(terms, shapes, strict=True)]
    for name, term, shape, count in zip(operand_names(len(terms)), terms, shapes, extra, strict=True):
        if count < 0 or (count and "..." not in term):
            raise InputError(f"operand {name} has the shape {shape}, which does not fit the subscripts {term[:60]!r}")
    dots = "".join(letter for letter in string.ascii_letters[::-1] if letter not in subscripts)[: max(extra)]
    if len(dots) < max(extra):
        raise InputError(f"einsum takes at most {len(string.ascii_letters)} different axes")
    if not arrow:
        right = "..." + "".join(sorted(letter for letter in set(left) if letter.isalpha() and left.count(letter) == 1))
    elif dots and "..." not in right:
        raise InputError("the operands have axes under '...', so the result needs '...' too")
    for letter in right.replace("...", ""):
        if right.count(letter) > 1 or letter not in left:
            raise InputError(f"the result's subscript {letter!r} must appear once there, and in some operand")
    listed = [term.replace("...", dots[len(dots) - count :]) for term, count in zip(terms, extra, strict=True)]
    return listed, right.replace("...", dots)


def label_lengths(names: Sequence[str], listed: Sequence[str], shapes: Sequence[tuple[int, ...]]) -> dict[str, int]:
    """A length of 1 gives way to any other, 0 included."""
    lengths: dict[str, int] = {}
    for name, labels, shape in zip(names, listed, shapes, strict=True):
        for label, length in zip(labels, shape, strict=True):
            known, own = lengths.get(label, 1), shape[labels.index(label)]
            if length != own or (1 not in (known, length) and known != length):
                other = own if length != own else known
                raise InputError(f"the axis {label!r} has length {length} in operand {name}, and {other} before that")
            lengths[label] = length if known == 1 else known
    return lengths
