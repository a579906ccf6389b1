"""`tune(..., tolerance=...)`: the user's own idea of how close is close enough."""

import dataclasses
import hashlib
import inspect
import io
import math
import numbers
import pickle
import site
import sysconfig
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle
import numpy as np

from loopwright.common.conditions import TF32
from loopwright.common.dtypes import number_kind
from loopwright.common.errors import InputError, unknown
from loopwright.ir.tags import AllowsTf32
from loopwright.search.workers.cases import Expected
from loopwright.search.workers.pickling import ship
from loopwright.transforms.schedule import Schedule

_NAMES = {"rtol": "relative", "atol": "absolute", "relative": "relative", "absolute": "absolute"}


@dataclass(frozen=True)
class OwnTolerance:
    """Two figures, or else a function."""

    relative: float = 0.0
    absolute: float = 0.0
    function: bytes | None = field(default=None, repr=False, compare=False)
    """Pickled, for the device worker."""
    name: str = ""
    digest: str = ""
    """Changes when the function does."""

    def __str__(self) -> str:
        return f"the function {self.name}" if self.function else f"rtol={self.relative:g}, atol={self.absolute:g}"

    def to_dict(self) -> dict[str, Any]:
        return (
            {"function": self.name, "digest": self.digest}
            if self.function
            else {"relative": self.relative, "absolute": self.absolute}
        )

    def granted(self, untransformed: Schedule) -> Schedule:
        """With a mark for recipes, if this allows them something."""
        return untransformed

    def in_place_of(self, expected: Expected, own: np.ndarray | None) -> Expected:
        """For the inputs that are timed. `own` is the baseline's output, if `expected` holds it in double precision."""
        if self.function or not (self.relative or self.absolute):
            expected, own = dataclasses.replace(expected, values=expected.values if own is None else own), None
        if self.function:
            return dataclasses.replace(expected, judge=self.function, has_only_judge=True)
        if number_kind(expected.values.dtype) not in "fc":
            return expected
        drift = 0 if own is None else np.abs(_finite(own) - _finite(expected.values))
        with np.errstate(over="ignore"):
            bound = self.absolute + self.relative * np.abs(_finite(expected.values))
        return dataclasses.replace(expected, tolerance=np.minimum(bound + drift, np.finfo(bound.dtype).max))

    @property
    def roundoff(self) -> float:
        """Of the coarsest arithmetic that it may be meant to admit."""
        return 1.0 if self.function else self.relative + self.absolute

    def beside(self, expected: Expected, roundoff: float, timed: np.ndarray) -> Expected:
        """For other inputs than those that it was meant for, where it only excuses. `timed` is the output on those.

        An element is judged by the size of its terms, and as if that were no larger than the largest timed value.
        """
        if number_kind(expected.values.dtype) not in "fc":
            return dataclasses.replace(expected, judge=self.function)
        size = np.abs(_finite(expected.values)).astype(np.float64)
        usual = np.zeros_like(size) if expected.tolerance is None else expected.tolerance
        with np.errstate(over="ignore"):
            size = np.maximum(
                size, np.median(size) if expected.tolerance is None and size.size else usual / (256 * roundoff)
            )
            excess = np.maximum(1, size / (float(np.abs(_finite(timed)).max(initial=0)) or 1.0))
            if self.function:
                return dataclasses.replace(expected, judge=self.function, sizes=size, excess=excess)
            bound = self.absolute * excess + self.relative * size
        return dataclasses.replace(expected, tolerance=np.clip(bound, usual, np.finfo(bound.dtype).max))


@dataclass(frozen=True)
class Tf32(OwnTolerance):
    """Products may round their float32 factors to 10 bits of fraction. `Tolerances` knows each element's terms, and
    makes room for that. What must be exact stays so."""

    relative: float = 2.0**-10
    """Of a term, since each factor errs by up to half as much."""

    def __str__(self) -> str:
        return "tf32"

    def to_dict(self) -> dict[str, Any]:
        return dict(TF32)

    def granted(self, untransformed: Schedule) -> Schedule:
        unit = untransformed.kernel
        marked = unit.with_kernel(unit.default_entrypoint.tagged(AllowsTf32()))
        return Schedule(marked, untransformed.sizes, untransformed.device)

    def in_place_of(self, expected: Expected, own: np.ndarray | None) -> Expected:
        return expected

    @property
    def roundoff(self) -> float:
        """Its range is that of float32."""
        return 0.0

    def applies_at(self, roundoff: float) -> bool:
        return roundoff == np.finfo(np.float32).eps / 2

    def beside(self, expected: Expected, roundoff: float, timed: np.ndarray) -> Expected:
        """On edge inputs the usual tolerance is about a thousand roundings of the terms, which gives their size."""
        if expected.tolerance is None or not self.applies_at(roundoff):
            return expected
        most = 4 * self.relative * float(np.abs(_finite(expected.values)).max(initial=0))
        bound = 256 * np.minimum(expected.tolerance, most / 256)
        return dataclasses.replace(expected, tolerance=np.maximum(expected.tolerance, bound))


def as_tolerance(value: Any) -> OwnTolerance | None:
    """From ``(rtol, atol)``, a dict with those keys, a relative figure, ``function(got, expected)`` or ``"tf32"``."""
    if isinstance(value, str) and value.lower() == "tf32":
        return Tf32()
    if value is None or isinstance(value, OwnTolerance):
        return value
    if callable(value):
        return _of_function(value)
    if isinstance(value, Mapping) and value:
        if strangers := [key for key in value if key not in _NAMES]:
            raise InputError(f"tolerance has {unknown('key', str(strangers[0]), ['rtol', 'atol'])}")
        figures = {_NAMES[key]: figure for key, figure in value.items()}
        if len(figures) < len(value):
            raise InputError(f"tolerance gives one figure twice: {value!r}")
    elif isinstance(value, tuple | list) and len(value) == 2:
        figures = {"relative": value[0], "absolute": value[1]}
    elif isinstance(value, numbers.Real):
        figures = {"relative": value}
    else:
        raise InputError(
            "tolerance must be a pair (rtol, atol), a dict such as {'rtol': 1e-3, 'atol': 1e-6}, "
            f"a function of (got, expected), or 'tf32', not {value!r}"
        )
    for kind, figure in figures.items():
        if isinstance(figure, bool) or not isinstance(figure, numbers.Real) or not 0 <= float(figure) < math.inf:
            raise InputError(f"the {kind} tolerance must be a finite number, zero or more, not {figure!r}")
    return OwnTolerance(float(figures.get("relative", 0)), float(figures.get("absolute", 0)))


def _of_function(function: Callable[..., Any]) -> OwnTolerance:
    name = getattr(getattr(function, "func", function), "__name__", type(function).__name__)
    try:
        return OwnTolerance(function=ship(function, [function]), name=name, digest=_digest(function))
    except InputError:
        raise InputError(
            f"the tolerance function {name} cannot be sent to a worker. "
            "It must not refer to open files, locks, OpenCL objects or the like."
        ) from None


def _digest(function: Callable[..., Any]) -> str:
    """A hash of what the function does: its code, and the values and functions that it uses. Not of where it stands."""
    installed = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages(), "<frozen")
    seen: set[FunctionType] = set()

    class Describer(cloudpickle.Pickler):
        def reducer_override(self, value: Any) -> Any:
            parts: Any
            if isinstance(value, CodeType):
                constants = [sorted(map(repr, each)) if type(each) is frozenset else each for each in value.co_consts]
                parts = value.co_code, constants, value.co_names, value.co_varnames
            elif isinstance(value, FunctionType) and not value.__code__.co_filename.startswith(installed):
                is_new = value not in seen
                seen.add(value)
                used = [value.__globals__.get(name) for name in _names(value.__code__)]
                used += [cell.cell_contents for cell in value.__closure__ or ()]
                parts = (value.__code__, value.__defaults__, value.__kwdefaults__, used) if is_new else value.__name__
            elif isinstance(value, ModuleType):
                path = Path(getattr(value, "__file__", None) or "<frozen")
                parts = value.__name__ if str(path).startswith(installed) or not path.is_file() else path.read_bytes()
            else:
                return super().reducer_override(value)
            return repr, (parts,)

    describer = Describer(written := io.BytesIO())
    describer.fast = True  # No references back, which would depend on what Python happens to share.
    try:
        describer.dump(function)
    except (TypeError, ValueError, RecursionError, pickle.PicklingError):  # Its data refers to itself, say.
        return hashlib.sha256(ship(function, [function])).hexdigest()
    return hashlib.sha256(written.getvalue()).hexdigest()


def _names(code: CodeType) -> list[str]:
    return [*code.co_names, *(name for inner in filter(inspect.iscode, code.co_consts) for name in _names(inner))]


def _finite(values: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(values), values, 0).astype(np.promote_types(values.dtype, np.float32), copy=False)
