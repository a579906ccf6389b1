"""How a function becomes a library kernel, and how its sizes and options are checked."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from loopwright.common.dtypes import make_known
from loopwright.common.errors import InputError, unknown
from loopwright.kernels.problem import Problem

MAX_SIZE = 2**31 - 1

Builder = Callable[..., Problem]


@dataclass(frozen=True)
class Entry:
    name: str
    summary: str
    defaults: dict[str, Any]
    choices: Mapping[str, Sequence[Any]]
    build: Builder

    def problem(self, settings: Mapping[str, Any]) -> Problem:
        for key in settings:
            if key not in self.defaults:
                raise InputError(f"{self.name} has {unknown('setting', key, self.defaults)}")
        checked = self.defaults | {key: self._checked(key, value) for key, value in settings.items()}
        make_known(checked.get("dtype"))
        return dataclasses.replace(self.build(**checked), name=self.name, settings=checked)

    def _checked(self, key: str, value: Any) -> Any:
        if key == "dtype" and not isinstance(value, str) and isinstance(value, type | np.dtype):
            value = np.dtype(value).name
        if isinstance(value, np.integer) or (isinstance(value, float) and value.is_integer()):
            value = int(value)
        choices = self.choices.get(key, range(1, MAX_SIZE + 1))
        if value is None and self.defaults[key] is None:
            return None
        if type(value) is not type(choices[0]) or value not in choices:
            valid = f"an integer from {choices[0]} to {choices[-1]}" if isinstance(choices, range) else None
            raise InputError(
                f"{self.name}: {key} must be {valid or 'one of ' + ', '.join(map(str, choices))}, not {value!r}"
            )
        return value


ENTRIES: dict[str, Entry] = {}


def library(name: str, **choices: Sequence[Any]) -> Callable[[Builder], Builder]:
    """Register a function that builds a Problem. Its keyword arguments are sizes, unless `choices` lists their values.

    The first line of its docstring describes the kernel.
    """

    def register(build: Builder) -> Builder:
        defaults = {key: parameter.default for key, parameter in inspect.signature(build).parameters.items()}
        ENTRIES[name] = Entry(name, (build.__doc__ or "").strip().splitlines()[0], defaults, choices, build)
        return build

    return register
