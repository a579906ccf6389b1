"""Numbers and `name=value` words, as people type them."""

import argparse
import ast
import math
import re
from collections.abc import Container, Iterable, Sequence
from decimal import Decimal, InvalidOperation
from typing import Any, TypeVar

from loopwright.common.errors import InputError

T = TypeVar("T")

_WORDS = {"true": True, "false": False, "none": None}
_MOST_DIGITS = 30
_MOST_TITLES = 20
_SECONDS = {"": 1, "s": 1, "m": 60, "min": 60, "h": 3600}


def pairs(words: Iterable[str], example: str) -> dict[str, str]:
    """The text of each value by name. One word may hold several pairs, as in ``wg=64, stage=True``."""
    found: dict[str, str] = {}
    for word in words:
        for pair in re.split(r",\s*(?=[\w-]+\s*=)", word.strip().rstrip(",")):
            name, _, text = (part.strip() for part in pair.partition("="))
            name = name.replace("-", "_")
            if not name.isidentifier() or not text:
                raise InputError(f"expected name=value with no spaces, such as {example}, not {pair!r}")
            if name in found:
                raise InputError(f"{name} is given twice")
            found[name] = text
    return found


def settings(words: Iterable[str]) -> dict[str, Any]:
    """Sizes and options by name."""
    return {name: size(text) for name, text in pairs(words, "n=1000").items()}


def check_unambiguous(words: Iterable[str], reals: Container[str] = ()) -> None:
    """Of settings, all but `reals` are counts, and for those many countries write a point between the thousands."""
    for name, text in pairs(words, "n=1000").items():
        if name not in reals and (doubt := _doubt(text)):
            raise InputError(f"{name} is {doubt}")


def _doubt(text: str) -> str:
    is_either = re.fullmatch(r"[1-9]\d{0,2}\.000", text)
    return f"{text!r}, which may mean {text[:-4]} or {text.replace('.', '')}. Write that" if is_either else ""


def picked(things: Sequence[T], titles: Sequence[str], words: Sequence[str], where: object) -> list[T]:
    """The things whose titles have every one of `words`. Numbers may be spelt in any way that `size` reads."""

    def read(text: str) -> set[str]:
        parts = (word.partition("=") for word in text.lower().split())
        return {f"{name}={size(value)}" if value else name for name, _, value in parts}

    wanted = " ".join(words)
    chosen = [thing for thing, title in zip(things, titles, strict=True) if read(wanted) <= read(title)]
    if things and not chosen:
        listed = "".join(f"\n  {title}" for title in titles[:_MOST_TITLES])
        raise InputError(f"nothing in {where} matches {wanted!r}. It holds:{listed}")
    return chosen


def literal(text: str) -> Any:
    """A number, True, False, None or a tuple of them if `text` spells one, and else the text. Nothing is run."""
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if power := re.fullmatch(r"(\d{1,9})(?:\*\*|\^)(\d{1,2})", text):
        return int(power[1]) ** int(power[2])
    try:
        number = Decimal(text)
    except InvalidOperation:
        try:
            return ast.literal_eval(text)
        except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
            return text
    if not number.is_finite():
        return text
    is_whole = number.adjusted() < _MOST_DIGITS and number == number.to_integral_value()
    return int(number) if is_whole else float(number)


def size(text: str) -> Any:
    """As `literal`, but ``100,000`` is a number and not a tuple."""
    return literal(text.replace(",", "") if re.fullmatch(r"\d{1,3}(,\d{3})+", text) else text)


def count(text: str) -> int:
    return whole(text, least=1)


def whole(text: str, least: int = 0) -> int:
    if doubt := _doubt(text):
        raise argparse.ArgumentTypeError(f"got {doubt}")
    value = size(text)
    if type(value) is not int or value < least:
        raise argparse.ArgumentTypeError(f"expected a whole number, {least} or more, not {text!r}")
    return value


def figure(text: str) -> float:
    value = literal(text)
    if type(value) not in (int, float) or value < 0:
        raise argparse.ArgumentTypeError(f"expected a number, 0 or more, such as 1e-3, not {text!r}")
    return float(value)


def seconds(text: str) -> float:
    digits = text.rstrip("sminh")
    value, unit = size(digits.strip()), text[len(digits) :]
    if type(value) not in (int, float) or unit not in _SECONDS or not 0 < value < math.inf:
        raise argparse.ArgumentTypeError(f"expected a positive time, such as 60, 90s or 5m, not {text!r}")
    return float(value * _SECONDS[unit])
