"""A Program's formulas at given sizes, and the sizes that given arrays imply."""

import ast
import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import CodeType
from typing import Any, NamedTuple

import numpy as np

from loopwright.backends.program import Array, Formula, HostLoop, Launch, Program
from loopwright.common.errors import InputError, UnknownSize

Sizes = Mapping[str, int]

_FUNCTIONS = {"min": min, "max": max}
_GLOBALS = {"__builtins__": {}, **{f"<{name}>": function for name, function in _FUNCTIONS.items()}}
_SYNTAX = (
    *(ast.Expression, ast.Name, ast.Load, ast.IfExp),
    *(ast.BinOp, ast.Add, ast.Sub, ast.Mult, ast.FloorDiv, ast.Mod),
    *(ast.UnaryOp, ast.UAdd, ast.USub, ast.Not, ast.BoolOp, ast.And, ast.Or),
    *(ast.Compare, ast.Eq, ast.NotEq, ast.Lt, ast.LtE, ast.Gt, ast.GtE),
)
_LARGEST_SIZE = 1 << 62


@functools.lru_cache(maxsize=8192)
def _compile(formula: Formula) -> tuple[CodeType, frozenset[str]]:
    """Formulas come from stored files, so nothing but integer arithmetic gets through."""
    try:
        tree = ast.parse(formula.strip(), mode="eval")
        for node in ast.walk(tree):
            if isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and node.func.id in _FUNCTIONS:
                node.func.id = f"<{node.func.id}>"  # No size can shadow this name.
            elif not (isinstance(node, _SYNTAX) or (isinstance(node, ast.Constant) and isinstance(node.value, int))):
                raise SyntaxError("it may hold only integer arithmetic, comparisons, min and max")
        used = frozenset(node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and node.id[0] != "<")
        return compile(tree, "<formula>", "eval"), used
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise InputError(f"{formula[:80]!r} is not a formula: {getattr(error, 'msg', error)}.") from None


def names(formula: Formula) -> frozenset[str]:
    """The sizes that `formula` uses."""
    return _compile(formula)[1]


def evaluate(formula: Formula, env: Mapping[str, Any]) -> int:
    """The value of `formula`, in integers that cannot overflow. A condition gives 0 or 1."""
    code, used = _compile(formula)
    try:
        return int(eval(code, _GLOBALS, {name: int(env[name]) for name in used}))
    except KeyError as error:
        raise InputError(f"size {error.args[0]!r} is not given, and {formula} needs it.") from None
    except (ZeroDivisionError, TypeError) as error:
        raise InputError(f"{formula} has no value at {describe(env, used)}: {error}.") from None


def describe(sizes: Mapping[str, Any], only: Iterable[str]) -> str:
    return ", ".join(f"{name}={sizes[name]}" for name in sorted(only)) or "any size"


def shape_of(array: Array, sizes: Sizes) -> tuple[int, ...]:
    if array.shape is None:
        raise InputError(f"the kernel gives {array.name!r} no shape, so pass the array itself.")
    return tuple(max(0, evaluate(length, sizes)) for length in array.shape)


def strides_of(array: Array, sizes: Sizes) -> tuple[int, ...]:
    """In elements. Row-major where the kernel names none."""
    if array.strides is not None:
        return tuple(evaluate(stride, sizes) for stride in array.strides)
    return row_major(shape_of(array, sizes))


def bytes_of(array: Array, sizes: Sizes) -> int:
    """Bytes from the first element to the last, padding included."""
    return span(shape_of(array, sizes), strides_of(array, sizes)) * np.dtype(array.dtype).itemsize


def row_major(shape: Sequence[int]) -> tuple[int, ...]:
    strides, stride = [], 1
    for length in reversed(shape):
        strides.append(stride)
        stride *= length
    return tuple(reversed(strides))


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How many elements an array reaches over."""
    if 0 in shape:
        return 0
    return 1 + sum((length - 1) * abs(stride) for length, stride in zip(shape, strides, strict=True))


def check_assumptions(program: Program, sizes: Sizes) -> None:
    for assumption in program.assumptions:
        if not evaluate(assumption, sizes):
            raise InputError(
                f"{program.name} assumes {assumption}, which fails at {describe(sizes, names(assumption))}."
            )


def _whole_neighbours(value: Any) -> tuple[int, ...]:
    """The integers on either side of a number. isl knows only those: to it, ``x > 0`` is ``x >= 1``."""
    if not isinstance(value, float | np.floating):
        return (int(value),)
    nearest = min(max(float(value), -_LARGEST_SIZE), _LARGEST_SIZE)
    return () if math.isnan(value) else (math.floor(nearest), math.ceil(nearest))


def outcomes(assumption: Formula, numbers: Mapping[str, Any]) -> set[bool]:
    """Whether it holds at each of the whole points around `numbers`."""
    used = names(assumption)
    points = itertools.product(*(_whole_neighbours(numbers[name].real) for name in used))
    return {bool(evaluate(assumption, dict(zip(used, point, strict=True)))) for point in points}


def broken_assumption(program: Program, numbers: Mapping[str, Any]) -> Formula | None:
    """The first of the `value_assumptions` that is sure to fail, among those for which `numbers` has every name."""
    known = (assumption for assumption in program.value_assumptions if names(assumption) <= numbers.keys())
    return next((assumption for assumption in known if True not in outcomes(assumption, numbers)), None)


def check_values(program: Program, numbers: Mapping[str, Any]) -> None:
    if assumption := broken_assumption(program, numbers):
        raise InputError(f"{program.name} assumes {assumption}, which fails at {describe(numbers, names(assumption))}.")


class Step(NamedTuple):
    """A launch at given sizes."""

    launch: Launch
    groups: tuple[int, ...]
    counters: dict[str, int]
    """The values of the host loops around it."""

    @property
    def grid(self) -> tuple[int, ...]:
        """Work-items along each axis."""
        return tuple(count * length for count, length in zip(self.groups, self.launch.items, strict=True))


def walk(program: Program, sizes: Sizes) -> Iterator[Step]:
    """The launches that run at `sizes`, in order: host loops are unrolled, and empty launches left out."""

    def visit(body: Iterable[Launch | HostLoop], counters: dict[str, int]) -> Iterator[Step]:
        env = {**sizes, **counters}
        for node in body:
            if isinstance(node, HostLoop):
                for value in range(evaluate(node.start, env), evaluate(node.stop, env)):
                    yield from visit(node.body, {**counters, node.counter: value})
            else:
                groups = tuple(evaluate(count, env) for count in node.groups)
                if all(count >= 1 for count in groups):
                    yield Step(node, groups, counters)

    return visit(program.launches, {})


class _Fact(NamedTuple):
    """A formula, and the value that an array shows it to have."""

    formula: Formula
    value: int
    array: str


def infer_sizes(
    program: Program,
    shapes: Mapping[str, Sequence[int]],
    strides: Mapping[str, Sequence[int]] | None = None,
    given: Sizes | None = None,
    defaults: Sizes | None = None,
) -> dict[str, int]:
    """Every size of `program`, from arrays' `shapes` and `strides` (in elements), by name.

    Sizes that are `given` must agree with the shapes. `defaults` fill in what nothing else determines.
    Strides only suggest sizes: an array whose strides end up differing can still be copied into place.
    """
    return traced_sizes(program, shapes, strides or {}, {}, given or {}, defaults or {})[0]


def traced_sizes(
    program: Program,
    shapes: Mapping[str, Sequence[int]],
    strides: Mapping[str, Sequence[int]],
    offsets: Mapping[str, int],
    given: Sizes,
    defaults: Sizes,
) -> tuple[dict[str, int], set[str]]:
    """As `infer_sizes`, with the names of those that rest on `defaults`. An array with no offset starts at 0."""
    arrays = [array for array in program.arrays if array.name in shapes and array.declared_lengths is not None]
    lengths: list[_Fact] = []
    for array in arrays:
        formulas, shape = array.declared_lengths or (), tuple(shapes[array.name])
        if len(shape) != len(formulas):
            raise InputError(f"{array.name!r} has shape {shape}, but {program.name} needs {_spell(formulas)}.")
        lengths += (_Fact(formula, n, array.name) for formula, n in zip(formulas, shape, strict=True) if formula)
    # An empty axis says little: a length of n - 2 is empty at n = 0, 1 and 2.
    facts = sorted(lengths, key=lambda fact: fact.value == 0)
    for array in program.arrays:
        if array.name in strides and len(steps := array.declared_strides or ()) == len(strides[array.name]):
            facts += (_Fact(*pair, array.name) for pair in zip(steps, strides[array.name], strict=True))
    for array in sorted(program.arrays, key=lambda array: array.name not in offsets):
        facts += [_Fact(array.offset, offsets.get(array.name, 0), array.name)] if array.offset else []

    sizes = {name: int(value) for name, value in given.items()}
    origins = dict.fromkeys(sizes, "the call")
    while _learn(facts, sizes, origins, defaults):
        pass
    presumed = {*program.size_names} - sizes.keys()
    new = [array for array in program.arrays if array.name not in shapes and array.shape]
    loose = presumed & {step for array in new for step in array.strides or ()}
    loose -= {name for array in program.arrays for length in array.shape or () for name in names(length)}
    fallbacks = [_Fact(n, int(defaults[n]), "") for n in program.size_names if n in defaults and n not in loose]
    while _learn(facts, sizes, origins, defaults) or _learn(fallbacks, sizes, origins, {}):
        pass
    if loose and {*program.size_names} <= sizes.keys() | loose:
        sizes |= _new_strides(program, new, sizes, defaults)

    for array in arrays:
        formulas, shape = array.declared_lengths or (), tuple(shapes[array.name])
        for formula, length in zip(formulas, shape, strict=True):
            if formula and (used := names(formula)) <= sizes.keys() and max(0, evaluate(formula, sizes)) != length:
                known = ", ".join(f"{name}={sizes[name]} from {origins[name]}" for name in sorted(used))
                raise InputError(
                    f"{array.name!r} has shape {shape}, but {program.name} needs {_spell(formulas)}"
                    + (f", with {known}." if known else ".")
                )
    for name in program.size_names:
        if name not in sizes and name not in loose:
            for fact in lengths:
                if names(fact.formula) - sizes.keys() == {name} and not _solve(fact, name, sizes):
                    raise InputError(
                        f"{fact.array!r} has an axis of length {fact.value}, but {program.name} needs "
                        f"{fact.formula} there, which no whole {name} gives."
                    )
            raise UnknownSize(f"size {name!r} cannot be inferred from the arrays given. Pass {name}=... as well.")
    return sizes, presumed - loose


def _new_strides(program: Program, new: Iterable[Array], sizes: Sizes, defaults: Sizes) -> dict[str, int]:
    """The strides that only the `new` arrays have. They leave no gaps, unless the defaults are for these sizes."""
    dense = dict(sizes)
    for array in new:
        axes = list(zip(array.strides or (), shape_of(array, sizes), strict=False))
        for name, _ in reversed(axes):
            if name in program.size_names and name not in dense:
                placed = (abs(evaluate(step, dense)) * length for step, length in axes if names(step) <= dense.keys())
                dense[name] = max([1, *placed])
    is_planned = all(defaults.get(name, value) == value for name, value in sizes.items())
    if is_planned or not all(evaluate(assumption, dense) for assumption in program.assumptions):
        return {name: int(defaults.get(name, value)) for name, value in dense.items() if name not in sizes}
    return dense


def _spell(formulas: Sequence[Formula | None]) -> str:
    return f"({', '.join(formula or 'any' for formula in formulas)}{',' if len(formulas) == 1 else ''})"


def _learn(facts: Iterable[_Fact], sizes: dict[str, int], origins: dict[str, str], defaults: Sizes) -> bool:
    """Add one size from the first fact that determines one, and say whether there was such a fact."""
    for fact in facts:
        unknowns = names(fact.formula) - sizes.keys()
        if len(unknowns) != 1:
            continue
        (name,) = unknowns
        if fact.formula == name:
            sizes[name] = int(fact.value)
        elif len(solutions := _solve(fact, name, sizes)) == 1 and not (fact.value == 0 and name in defaults):
            sizes[name] = solutions[0]
        else:
            continue
        origins[name] = repr(fact.array) if fact.array else "the default sizes"
        return True
    return False


def _solve(fact: _Fact, name: str, sizes: Sizes) -> list[int]:
    """Up to two values of `name` that make `fact` true, by bisection: lengths rise or fall steadily with a size."""

    def excess(value: int) -> int:
        return evaluate(fact.formula, {**sizes, name: value}) - int(fact.value)

    sign = 1 if excess(_LARGEST_SIZE) >= excess(1) else -1
    low, high = 1, _LARGEST_SIZE
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if sign * excess(middle) < 0 else (low, middle)
    solutions = [value for value in (low, low + 1) if excess(value) == 0]
    try:
        return [0, *solutions][:2] if excess(0) == 0 else solutions
    except InputError:  # The formula divides by this size.
        return solutions
