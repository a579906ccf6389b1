"""`lw.check`: look for races and overruns, which comparing outputs does not find."""

import itertools
import math
import numbers
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from loopwright.backends.numpy_arrays import leaves
from loopwright.backends.opencl import oclgrind
from loopwright.backends.program import Array, Program
from loopwright.backends.sizes import evaluate, infer_sizes, names, shape_of
from loopwright.common.errors import InputError, unknown
from loopwright.search.checks.inputs import needed_inputs
from loopwright.search.checks.kernel_facts import Analysis
from loopwright.search.task import as_analysed, typed_by_inputs
from loopwright.transforms.schedule import Schedule

_AWKWARD = (19, 23, 13, 11)
_LARGER = (37, 67, 131, 263, 521, 1031, 2053, 4099)
_FURTHEST = 4096
_SMALL_ELEMENTS = 200_000
_MOST_ELEMENTS = 4_000_000


@dataclass(frozen=True)
class Findings:
    """What a check found. It is true if there were no faults."""

    faults: tuple[str, ...]
    sizes: dict[str, int]
    outputs: dict[str, Any] = field(repr=False, compare=False)

    @property
    def ok(self) -> bool:
        return not self.faults

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        where = " at " * bool(self.sizes) + ", ".join(f"{name}={value}" for name, value in self.sizes.items())
        if self.ok:
            return f"no races or overruns{where}"
        return "\n  ".join([f"{len(self.faults)} fault{'s' * (len(self.faults) > 1)}{where}:", *self.faults])


def check(
    schedule: Any,
    *,
    sizes: Mapping[str, int] | None = None,
    inputs: Mapping[str, Any] | None = None,
    timeout: float = 120,
) -> Findings:
    """Run a small instance of a Schedule or a loopy kernel under Oclgrind, and report races and overruns.

    Sizes that neither `sizes` nor `inputs` settle are small primes, raised until there are several work-groups.
    Inputs are generated, except for arrays of indices, which must be in `inputs`.
    """
    if not isinstance(timeout, numbers.Real) or not 0 < float(timeout) < 1e6:
        raise InputError(f"timeout is a positive number of seconds, not {timeout!r}")
    s = schedule if isinstance(schedule, Schedule) else Schedule(schedule)
    _, given, s = typed_by_inputs(s, {}, dict(inputs or {}))
    program = s.program("opencl")
    chosen = dict(sizes or {}) | {name: given.pop(name) for name in program.size_names if name in given}
    for name, value in chosen.items():
        if name not in program.size_names:
            raise InputError(unknown("size", name, program.size_names))
        if not isinstance(value, numbers.Integral):
            raise InputError(f"the size {name} must be an integer, not {value!r}")

    missing = [name for name in needed_inputs(program) if name not in given]
    if indices := sorted(Analysis(as_analysed(s.kernel)).indices.intersection(missing)):
        raise InputError(f"the values of {', '.join(indices)} decide addresses or loop bounds. Pass them in `inputs`.")
    shapes = {name: np.shape(value) for name, value in given.items()}
    settled = {n for array in program.arrays if array.name in given for axis in array.shape or () for n in names(axis)}
    guess = _small_sizes(program, chosen, s.sizes)
    at = infer_sizes(program, shapes, given=chosen, defaults=guess)
    at = _small_sizes(program, chosen | {name: at[name] for name in settled & at.keys()}, s.sizes)
    placing = _strides_and_offsets(program) - chosen.keys()
    at = infer_sizes(program, {}, given={name: value for name, value in at.items() if name not in placing})
    if (elements := _elements(program, at)) > _MOST_ELEMENTS:
        raise InputError(
            f"an array has {elements} elements, and the limit under Oclgrind is {_MOST_ELEMENTS}. Use smaller sizes."
        )

    rng = np.random.default_rng(0)
    for argument in program.arguments:
        if argument.name in missing:
            shape = shape_of(argument, at) if isinstance(argument, Array) else ()
            values = np.zeros(shape, argument.numpy_dtype)
            for _, leaf in leaves(values):
                leaf[...] = rng.uniform(1, 4, leaf.shape)
            given[argument.name] = values if isinstance(argument, Array) else values[()]
    outputs, faults = oclgrind.simulate(program, given | at, timeout)
    return Findings(tuple(faults), at, outputs)


def _strides_and_offsets(program: Program) -> set[str]:
    """The sizes that only say where the elements of an array lie. At random they would overlap."""
    shaped = [array for array in program.arrays if array.shape]
    found = {formula for array in shaped for formula in (*(array.strides or ()), array.offset or "0")}
    bound = (*(length for array in shaped for length in array.shape or ()), *program.assumptions)
    return found.intersection(program.size_names).difference(*map(names, bound))


def _small_sizes(program: Program, fixed: Mapping[str, int], planned: Mapping[str, int]) -> dict[str, int]:
    free = [name for name in program.size_names if name not in fixed]
    sizes = dict(zip(free, itertools.cycle(_AWKWARD))) | {name: int(value) for name, value in fixed.items()}

    def allowed(start: dict[str, int], name: str) -> dict[str, int]:
        """Raise one size to where the most assumptions hold."""

        def broken(value: int) -> int:
            return sum(not evaluate(formula, start | {name: value}) for formula in bearing)

        bearing = [formula for formula in program.assumptions if name in names(formula)]
        values = [*range(start[name], start[name] + _FURTHEST), *range(start[name], 0, -1), planned.get(name, 0)]
        return start | {name: min(values, key=broken)} if bearing else start

    for name in free * 2:
        sizes = allowed(sizes, name)
    counts = [count for launch in program.functions for count in launch.groups if names(count) <= sizes.keys()]
    for name, value in itertools.product(free, _LARGER):
        if any(name in names(count) and evaluate(count, sizes) < 2 for count in counts):
            larger = allowed(sizes | {name: value}, name)
            if _elements(program, larger) <= _SMALL_ELEMENTS and all(evaluate(a, larger) for a in program.assumptions):
                sizes = larger
    return {name: sizes[name] for name in program.size_names}


def _elements(program: Program, sizes: Mapping[str, int]) -> int:
    arrays = (array for array in (*program.arrays, *program.temporaries) if array.shape is not None)
    return max((math.prod(shape_of(array, sizes)) for array in arrays), default=0)
