"""What all exported modules share: their data, and the choice of a variant. Each runtime has the rest in its own
`standalone`, from which `export.bundle` makes one file."""

import dataclasses
import json
import numbers
from collections.abc import Callable
from typing import Any

import numpy as np

from loopwright.backends.caller import Caller
from loopwright.backends.parts import call_by_parts, wholes_of
from loopwright.backends.program import Program, Scalar
from loopwright.backends.selector import rank
from loopwright.backends.sizes import Sizes, check_assumptions, evaluate
from loopwright.common.errors import InputError, Rejected

# An exported module sets these at its end.
PORTFOLIO: dict[str, Any] = {}
SELECTOR: dict[str, Any] = {}
SOURCES: list[str] = []


def _with_sizes_sorted(program: Program) -> Program:
    """Sizes take their defaults in the order of the arguments, and a module promises the order of their names."""
    sizes = [argument for argument in program.arguments if argument.name in program.size_names]
    others = [argument for argument in program.arguments if argument not in sizes]
    return dataclasses.replace(program, arguments=(*others, *sorted(sizes, key=lambda size: size.name)))


class ExportedKernel:
    """`check` raises `Rejected` for a variant that is beyond the device's limits. A subclass sets `_caller`."""

    _caller: Caller

    def __init__(self, units: int, check: Callable[[Program, Sizes], None] | None = None) -> None:
        self._units, self._check, self._defaults = units, check, PORTFOLIO["defaults"]
        self._programs = [
            dataclasses.replace(Program.from_json(json.dumps(stored)), source=source)
            for stored, source in zip(PORTFOLIO["variants"], SOURCES, strict=True)
        ]
        self._interface = _with_sizes_sorted(self._programs[-1])
        self._wholes = wholes_of(self._interface)
        self._scalars = [argument for argument in self._interface.arguments if isinstance(argument, Scalar)]

    def select(self, /, **sizes: int) -> int:
        """The number of the variant that runs at these sizes."""
        sizes = {**self._defaults, **sizes}
        if sizes.keys() != {*self._interface.size_names}:
            raise InputError(f"the sizes are {', '.join(self._interface.size_names)}")
        for number in rank(SELECTOR, sizes, self._units, evaluate):
            try:
                check_assumptions(self._programs[number], sizes)
                if self._check:
                    self._check(self._programs[number], sizes)
            except (InputError, Rejected):
                continue
            return number
        raise InputError(f"no variant of {PORTFOLIO['name']} is valid at {sizes} within this device's limits")

    def _choose(self, sizes: Sizes) -> Program:
        return self._programs[self.select(**sizes)]

    def __call__(self, /, **args: Any) -> dict[str, Any]:
        """NumPy in, NumPy out. Device arrays are used where they lie, and the call does not wait for them."""
        return call_by_parts(self._wholes, self._call, args) if self._wholes else self._call(args)

    def _call(self, args: dict[str, Any]) -> dict[str, Any]:
        args = {name: value for name, value in args.items() if value is not None}
        for scalar in self._scalars:  # A number may be any array without axes, and a bool any real number.
            if hasattr(args.get(scalar.name), "__array__"):
                args[scalar.name] = np.asarray(args[scalar.name])[()]
            if scalar.dtype == "bool" and isinstance(args.get(scalar.name), numbers.Real):
                args[scalar.name] = bool(args[scalar.name])
        outputs = self._caller.repeat(args)
        return self._caller(args) if outputs is None else outputs
