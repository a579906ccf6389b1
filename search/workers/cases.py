"""Cases: inputs with the outputs that they must give, as plain data for the device worker."""

import contextlib
import dataclasses
import functools
import inspect
import math
import pickle
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from loopwright.backends.numpy_arrays import leaves
from loopwright.backends.sizes import row_major, span
from loopwright.common.dtypes import finfo, number_kind
from loopwright.common.errors import InputError
from loopwright.search.measurement import Cause, Measurement
from loopwright.search.workers.spilling import by_parts, parts, spilled

_POISON_NANS = {"float16": 0x7EA5, "bfloat16": 0x7FE5, "float32": 0x7FE5A5A5, "float64": 0x7FFDA5A5A5A5A5A5}
_POISON_BYTE = 0xA5


@dataclass(frozen=True)
class Layout:
    """How an array lies in memory. Arrays are kept flat, as the device sees them, padding included."""

    dtype: np.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def count(self) -> int:
        return span(self.shape, self.strides)

    @property
    def is_dense(self) -> bool:
        return self.count == math.prod(self.shape)

    def pack(self, values: Any, dtype: Any = None) -> np.ndarray:
        """Flat storage for `values`, with zeros as padding. It may share memory with them."""
        if self.strides == row_major(self.shape):
            return np.ascontiguousarray(values, dtype or self.dtype).reshape(self.count)
        flat = np.zeros(self.count, dtype or self.dtype)
        self.unpack(flat)[...] = np.reshape(values, self.shape)
        return flat

    def unpack(self, flat: np.ndarray) -> np.ndarray:
        return np.lib.stride_tricks.as_strided(flat, self.shape, [stride * flat.itemsize for stride in self.strides])

    def by_member(self) -> dict[str, "Layout"]:
        """Of what the function `by_member` makes of such an array, by the member's path."""
        found = {}
        for path, leaf in leaves(np.zeros(1, self.dtype)):
            strides = (*(stride * leaf.size for stride in self.strides), *row_major(leaf.shape[1:]))
            found[path] = Layout(leaf.dtype, (*self.shape, *leaf.shape[1:]), strides)
        return found

    def subscript(self, offset: int) -> str:
        index = [0] * len(self.shape)
        for axis in sorted(range(len(index)), key=lambda axis: -self.strides[axis]):
            if self.shape[axis] > 1 and self.strides[axis]:
                index[axis], offset = divmod(offset, self.strides[axis])
        return f"[{', '.join(map(str, index))}]" if index else ""


@dataclass(frozen=True, eq=False)
class Expected:
    """What one output must hold. Poison among the `values` marks an element that must stay unwritten."""

    values: np.ndarray
    tolerance: np.ndarray | None = None
    """For each element. None asks for equality."""
    zeros_may_be_unwritten: bool = False
    """Set when only the reference is known, and it cannot say which elements the kernel leaves alone."""
    undefined: np.ndarray | None = None
    """Marks the elements that the kernel does not define on these inputs. They may hold anything."""
    judge: bytes | None = None
    """The user's tolerance function, pickled. It may excuse what lies outside `tolerance`."""
    has_only_judge: bool = False
    """Whether it may also refuse what lies inside."""
    sizes: np.ndarray | None = None
    excess: np.ndarray | None = None
    """Where this is over 1, the judge sees the size of the element's terms and its error, both divided by it."""

    def by_parts(self, change: Callable[..., "Expected"], *flats: np.ndarray | None) -> "Expected":
        """What an elementwise ``change(expected, *flats)`` gives."""
        names, changed = ("values", "tolerance", "undefined", "sizes", "excess"), self

        def arrays(*pieces: Any) -> tuple[np.ndarray | None, ...]:
            nonlocal changed
            own = dict(zip(names, pieces, strict=False))
            changed = change(dataclasses.replace(self, **own), *pieces[len(names) :])
            return tuple(getattr(changed, name) for name in names)

        whole = by_parts(arrays, *(getattr(self, name) for name in names), *flats)
        return dataclasses.replace(changed, **dict(zip(names, whole, strict=True)))


@dataclass(frozen=True, kw_only=True, eq=False)
class Case:
    sizes: dict[str, int]
    layouts: dict[str, Layout]
    """Of every array argument."""
    values: dict[str, Any]
    """Flat arrays, and scalars other than sizes. An array that is not here starts as poison."""
    outputs: tuple[str, ...]
    expected: dict[str, Expected] = field(default_factory=dict)
    """By output, or for structs by member, as in ``out.x``."""
    label: str = ""
    """Ends the reason for a failure: `` at n=7``."""
    cold_cache: bool = False
    """Whether to empty the device's cache before each run."""

    @functools.cached_property
    def members(self) -> "Case":
        """To look things up in, with each member of a struct as an array of its own. It cannot be run."""
        paths = {name: layout.by_member() for name, layout in self.layouts.items()}
        layouts = {name + path: layout for name in paths for path, layout in paths[name].items()}
        outputs = tuple(name + path for name in self.outputs for path in paths[name])
        return dataclasses.replace(self, layouts=layouts, values=by_member(self.values), outputs=outputs)


def by_member(arrays: Mapping[str, Any]) -> dict[str, Any]:
    """With a flat copy of each member in place of an array of structs."""
    return {
        name + path: spilled(leaf.flatten()) if path else array
        for name, array in arrays.items()
        for path, leaf in leaves(np.asarray(array))
    }


def poison(dtype: np.dtype, count: int) -> np.ndarray:
    """What outputs hold before a run: a NaN that arithmetic does not make, or a byte pattern for integers."""
    if dtype.names:
        structs = np.zeros(count, dtype)
        for _, leaf in leaves(structs):
            leaf[...] = poison(leaf.dtype, 1)[0]
        return structs
    if number_kind(dtype) not in "fc":
        return np.full(count * dtype.itemsize, _POISON_BYTE, np.uint8).view(dtype)
    real = finfo(dtype).dtype
    return np.full(count * dtype.itemsize // real.itemsize, _POISON_NANS[real.name], f"u{real.itemsize}").view(dtype)


def is_poison(array: np.ndarray) -> np.ndarray:
    bits = f"u{array.real.itemsize}"
    return array.real.view(bits) == poison(array.dtype, 1).real.view(bits)[0]


def same_bytes(first: np.ndarray, second: np.ndarray) -> bool:
    def words(flat: np.ndarray) -> np.ndarray:
        return flat.view(np.uint8).view(np.uint64 if flat.nbytes % 8 == 0 else np.uint8)

    pieces = parts(max(first.size, second.size), first, second)
    return all(np.array_equal(words(first[part]), words(second[part])) for part in pieces)


def compare(name: str, got: np.ndarray, expected: Expected, layout: Layout, label: str = "") -> Measurement | None:
    """How the flat array `got` is wrong, or None if it is right. `label` ends the reason."""
    if expected.judge:
        return _judged(name, got[:], expected, layout, label)
    first, count = -1, 0
    with np.errstate(all="ignore"):
        for part in parts(got.size, got, expected.values, expected.tolerance, expected.undefined):
            wrong = _wrong_elements(got, expected, part)
            if wrong.size and not count:
                first = part.start + int(wrong[0])
            count += wrong.size
    if not count:
        return None
    one, cause = slice(first, first + 1), Cause.MISMATCH
    if is_poison(got[one])[0]:
        problem = "was never written"
    elif is_poison(expected.values[one])[0]:
        problem = "was written, but the untransformed kernel leaves it alone"
    else:
        problem = f"is {got[one][0]!s}, not {expected.values[first]!s}"
        if expected.tolerance is not None and np.isfinite(expected.tolerance[first]):
            problem, cause = f"{problem} within {expected.tolerance[first]:.2g}", Cause.INEXACT
    extent = f"{count} of {math.prod(layout.shape)} values are wrong"
    return Measurement("wrong", f"{name}{layout.subscript(first)} {problem} ({extent}){label}", cause=cause)


def _judged(name: str, got: np.ndarray, expected: Expected, layout: Layout, label: str) -> Measurement | None:
    """The user's function sees whole arrays, with zeros where there is nothing for it to decide."""
    assert expected.judge is not None
    plain, want = dataclasses.replace(expected, judge=None), expected.values
    if not expected.has_only_judge and not compare(name, got, plain, layout):
        return None
    with np.errstate(all="ignore"):
        is_inside = np.ones(got.size, bool)
        is_inside[_wrong_elements(got, plain, slice(None))] = False
        is_open = np.isfinite(want) & ~is_poison(want) & ~is_poison(got)
    if expected.undefined is not None:
        is_open &= ~expected.undefined
    if fault := compare(name, got, dataclasses.replace(plain, undefined=is_open | is_inside), layout, label):
        return fault
    shown = got if expected.has_only_judge else np.where(is_inside, want, got)
    pair = [shown, want]
    if expected.sizes is not None and expected.excess is not None:
        with np.errstate(all="ignore"):
            sizes = expected.sizes / expected.excess
            shrunk = (sizes + (shown - want) / expected.excess, sizes)
            pair = [
                np.where(expected.excess > 1, new, old).astype(old.dtype) for new, old in zip(shrunk, pair, strict=True)
            ]
    arrays = [np.array(layout.unpack(np.where(is_open, flat, np.zeros((), flat.dtype)))) for flat in pair]
    verdict = _ask(expected.judge, name, *arrays)
    if verdict.all():
        return None
    if not verdict.ndim:
        return Measurement("wrong", f"the tolerance function refuses {name}{label}", cause=Cause.MISMATCH)
    first = int(np.dot(np.argwhere(~verdict)[0], layout.strides))
    problem = f"is {got[first]!s}, not {want[first]!s}, which the tolerance function refuses"
    extent = f"{np.count_nonzero(~verdict)} of {verdict.size} values are wrong"
    return Measurement("wrong", f"{name}{layout.subscript(first)} {problem} ({extent}){label}", cause=Cause.MISMATCH)


def _ask(judge: bytes, name: str, got: np.ndarray, want: np.ndarray) -> np.ndarray:
    try:
        function, takes_name = _loaded(judge)
        with np.errstate(all="ignore"):
            answer = function(got, want, **({"name": name} if takes_name else {}))
    except AssertionError:  # As from `np.testing.assert_allclose`.
        return np.array(False)
    except Exception as error:
        raise InputError(
            f"the tolerance function, called with (got, expected) for {name}, raised {type(error).__name__}: {error}"
        ) from error
    verdict = np.asarray(answer)
    if verdict.dtype != bool or verdict.shape not in ((), got.shape):
        found = f"{verdict.dtype} of shape {verdict.shape}" if verdict.ndim else repr(answer)
        raise InputError(f"the tolerance function must return a bool, or one for each element of {name}, not {found}")
    return verdict


@functools.lru_cache(maxsize=4)
def _loaded(judge: bytes) -> tuple[Callable[..., Any], bool]:
    function = pickle.loads(judge)
    with contextlib.suppress(TypeError, ValueError):
        return function, "name" in inspect.signature(function).parameters
    return function, False


def _wrong_elements(got: np.ndarray, expected: Expected, part: slice) -> np.ndarray:
    got, want = got[part], expected.values[part]
    close = got == want if expected.tolerance is None else np.abs(got - want) <= expected.tolerance[part]
    if expected.undefined is not None:
        close |= expected.undefined[part]
    if close.all():
        return np.empty(0, np.intp)
    doubtful = np.flatnonzero(~close)
    got, want = got[doubtful], want[doubtful]
    unwritten = is_poison(got)
    right = np.zeros(doubtful.size, bool)
    if number_kind(got.dtype) in "fc":
        # Complex arithmetic has no one rule for which parts overflow to inf and which to NaN.
        lost = np.isnan if number_kind(got.dtype) == "f" else lambda array: ~np.isfinite(array)
        right = (got == want) | (lost(got) & lost(want) & (unwritten == is_poison(want)))
    if expected.zeros_may_be_unwritten:
        right |= unwritten & ((want == 0) | (want != want))
    return doubtful[~right]
