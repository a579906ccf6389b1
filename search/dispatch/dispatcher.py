"""A Dispatcher: called like a winner, it picks a variant for the sizes of each call."""

from __future__ import annotations

import functools
import json
import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from loopwright.backends.arguments import check_names, dense_strides, to_scalar
from loopwright.backends.call import Compiled
from loopwright.backends.device import NATIVE, Device
from loopwright.backends.devices import resolve
from loopwright.backends.numpy_arrays import in_place
from loopwright.backends.parts import taken_apart, wholes_of
from loopwright.backends.portfolio import Portfolio, Variant, is_alike, spell_device
from loopwright.backends.program import Array, Scalar
from loopwright.backends.sizes import check_assumptions, infer_sizes
from loopwright.common.conditions import Conditions
from loopwright.common.errors import InputError, Rejected, unknown
from loopwright.common.files import read_bytes, write_text
from loopwright.common.views import Displayed
from loopwright.search.dispatch.learning import geometric_mean
from loopwright.search.dispatch.rechecking import rechecked
from loopwright.search.result import home_of
from loopwright.search.trial import spelt

FORMAT, VERSION = "loopwright-dispatcher", 1
MAX_BYTES = 64 << 20
_REMEMBERED = 4096


@dataclass(frozen=True, kw_only=True)
class Timed:
    """How a dispatcher fares at one of the sizes that it was trained on."""

    sizes: Mapping[str, Any]
    variant: int
    """Which of `Dispatcher.variants` runs there."""
    seconds: float | None
    """None if time ran out before any variant that was kept had been timed there."""
    best_seconds: float
    """Of the fastest variant there, kept or not."""
    held_out: float | None
    """The fraction of that speed reached by a dispatcher trained without this size and the variants found at it."""


class Dispatcher(Displayed):
    """Made by `tune_sizes` or by `Dispatcher.load`. Call it with the kernel's arguments by name, at any size."""

    def __init__(
        self,
        portfolios: Sequence[Portfolio],
        timed: Sequence[Timed],
        device: Any = None,
        interrupted: bool = False,
        notes: Sequence[str] = (),
    ) -> None:
        self._portfolios, self._spec = tuple(portfolios), portfolios[0].device if device is None else device
        self.name = portfolios[0].name
        self.device: Device = resolve(self._spec)
        self.timed = tuple(timed)
        self.interrupted = interrupted
        """Whether Ctrl-C ended its training."""
        self.variants: tuple[Variant, ...] = tuple(each for portfolio in portfolios for each in portfolio.variants)
        self.conditions = Conditions.joined(variant.conditions for variant in self.variants)
        """Those of all its variants, since a call may get any."""
        self.notes = tuple(dict.fromkeys([*notes, *self.conditions.sentences()]))
        """What the user should know. Only its conditions outlast saving."""
        self._compiled = {
            variant: Compiled(variant.program, self._spec, portfolio.defaults)
            for portfolio in portfolios
            for variant in portfolio.variants
        }
        interfaces = [portfolio.interface for portfolio in portfolios]
        self._arrays = frozenset(array.name for program in interfaces for array in program.arrays)
        self._sizes = frozenset(name for program in interfaces for name in program.size_names)
        self._wholes = wholes_of(interfaces[0])
        self._chosen: dict[tuple[Any, ...], Compiled] = {}

    @property
    def held_out(self) -> float | None:
        """The fraction of the best known speed to expect at a new size: the geometric mean of `Timed.held_out`."""
        reached = [row.held_out for row in self.timed if row.held_out is not None]
        return geometric_mean(reached) if reached else None

    def __call__(self, /, **args: Any) -> dict[str, Any]:
        arrays, sizes = self._arrays, self._sizes
        parts = taken_apart(self._wholes, args) if self._wholes else args
        try:
            key = tuple(
                [
                    (name, value.shape, value.dtype) if name in arrays else (name, value) if name in sizes else name
                    for name, value in parts.items()
                ]
            )
            compiled = self._chosen.get(key)
        except (AttributeError, TypeError):  # A list for an array, say.
            key, compiled = (), None
        if compiled is None:
            portfolio, found = self._read(parts)
            compiled = self._compiled[portfolio.variants[portfolio.choose(found, self.device)]]
            if key:
                if len(self._chosen) >= _REMEMBERED:
                    self._chosen.clear()
                self._chosen[key] = compiled
        try:
            return compiled(**args)
        except Rejected:  # The arrays are on another device, which has lower limits. Nothing has run.
            return self._call_first_that_fits(args)

    def select(self, /, **sizes: Any) -> Variant:
        """The variant that runs at these sizes. Settings that are fixed in the kernel may be given too."""
        portfolio = with_settings(self._portfolios, sizes)
        known = [*portfolio.interface.size_names, *portfolio.settings]
        if strays := sizes.keys() - known:
            raise InputError(f"{self.name} has {unknown('size', min(strays), known)}")
        found = {**portfolio.defaults, **_stated(portfolio, sizes)}
        if missing := [name for name in portfolio.interface.size_names if name not in found]:
            raise InputError(f"{self.name} needs a value for {', '.join(missing)}")
        return portfolio.variants[portfolio.choose(found, self.device)]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one JSON file, which holds the code of every variant."""
        stored = {
            "format": FORMAT,
            "version": VERSION,
            "kernels": [portfolio.to_dict() for portfolio in self._portfolios],
            "timed": [asdict(row) for row in self.timed],
        }
        write_text(path, json.dumps(stored) + "\n")

    @classmethod
    def load(cls, path: str | os.PathLike[str], device: Any = None) -> Dispatcher:
        """Read what `save` wrote. On another device than it was tuned on, it warns, and keeps within the new limits."""
        portfolios, timed = read(path)
        trained = portfolios[0].device
        here = _default_device(trained) if device is None else resolve(device)
        if here.target != trained.target:
            raise InputError(
                f"{path} holds {trained.target} code, and {here.id} runs {here.target}. Tune again on this device."
            )
        if not is_alike(here, trained):
            warnings.warn(
                f"{portfolios[0].name} was tuned on {spell_device(trained)}, and will run on {spell_device(here)}. "
                "It may be slow, and has not been checked there. Tune again on this device.",
                stacklevel=2,
            )
        return cls(rechecked(portfolios, here), timed, home_of(device, here))

    def _read(self, args: Mapping[str, Any]) -> tuple[Portfolio, dict[str, int]]:
        """The kernel that takes these arguments, and their sizes."""
        args = {name: value for name, value in args.items() if value is not None}
        if len(self._portfolios) == 1:
            return self._portfolios[0], _sizes_of(self._portfolios[0], args)
        check_names(self._portfolios[0].interface, args)
        for portfolio in self._portfolios:
            arrays = [array for array in portfolio.interface.arrays if hasattr(args.get(array.name), "dtype")]
            if all(_has_dtype(array, args[array.name].dtype) for array in arrays):
                try:
                    return portfolio, _sizes_of(portfolio, args)
                except InputError:
                    continue
        given = ", ".join(f"{name} {_shape(name, value)}" for name, value in args.items() if name in self._arrays)
        raise InputError(
            f"the shapes or dtypes of {given} fit none of the kernels that {self.name} was tuned for: "
            f"{_differences(self._portfolios)}."
        )

    def _call_first_that_fits(self, args: dict[str, Any]) -> dict[str, Any]:
        portfolio, sizes = self._read(taken_apart(self._wholes, args))
        for number in portfolio.ranked(sizes, self.device):
            variant = portfolio.variants[number]
            try:
                check_assumptions(variant.program, sizes)
                return self._compiled[variant](**args)
            except (InputError, Rejected):
                continue
        return self._compiled[portfolio.variants[-1]](**args)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._portfolios, self.timed, self.device)

    def __repr__(self) -> str:
        facts = f"{len(self.variants)} variants, {len(self.timed)} sizes" + f", with {self.conditions}" * bool(
            self.conditions
        )
        return f"<Dispatcher {self.name} on {self.device.name}: {facts}>"


def read(path: str | os.PathLike[str]) -> tuple[list[Portfolio], list[Timed]]:
    """A saved dispatcher's contents. This needs no device."""
    data = read_bytes(path, MAX_BYTES)
    try:
        stored = json.loads(data)
    except (ValueError, RecursionError):
        raise InputError(f"{path} is not a saved dispatcher: it is cut short, or is not JSON") from None
    if not isinstance(stored, dict) or stored.get("format") != FORMAT:
        raise InputError(f'{path} is not a saved dispatcher: it lacks "format": "{FORMAT}"')
    if stored.get("version") != VERSION:
        raise InputError(
            f"{path} has format {stored.get('version')!r}, and this Loopwright reads format {VERSION}. "
            "Upgrade Loopwright, or tune again."
        )
    try:
        portfolios = [_with_promises(Portfolio.from_dict(entry)) for entry in stored["kernels"]]
        if not portfolios:
            raise InputError("it holds no kernel")
        return portfolios, [Timed(**row) for row in stored["timed"]]
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        fault = f"it lacks {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
        raise InputError(f"the dispatcher {Path(path)} is damaged: {fault}.") from error


def _with_promises(portfolio: Portfolio) -> Portfolio:
    """A file that was saved with no conditions still has its variants' steps."""
    variants = [
        replace(each, conditions=each.conditions or Conditions.from_steps(each.steps)) for each in portfolio.variants
    ]
    return replace(portfolio, variants=tuple(variants))


def with_settings(portfolios: Sequence[Portfolio], settings: Mapping[str, Any]) -> Portfolio:
    """The one kernel that agrees with `settings`."""
    found = [each for each in portfolios if all(settings.get(name, v) == v for name, v in each.settings.items())]
    if len(found) != 1:
        fault = "several kernels. Name one" if found else "no kernel with these settings. It has"
        raise InputError(f"this dispatcher for {portfolios[0].name} holds {fault}: {_differences(portfolios)}.")
    return found[0]


def _differences(portfolios: Sequence[Portfolio]) -> str:
    first = portfolios[0].settings
    differing = [name for name in first if any(each.settings.get(name) != first[name] for each in portfolios)]
    return "; ".join(spelt({name: each.settings.get(name) for name in differing or first}) for each in portfolios)


def _default_device(trained: Device) -> Device:
    if trained.target == "c":
        return resolve(NATIVE)
    best = resolve(None)
    own = best if best.target == trained.target else resolve(trained.target)
    return best if own.kind == "simulator" else own


def _has_dtype(array: Array, dtype: Any) -> bool:
    return dtype == array.numpy_dtype if array.members else _dtype_name(dtype) == array.dtype


@functools.lru_cache(maxsize=64)
def _dtype_name(dtype: Any) -> str:
    return dtype.name if isinstance(dtype, np.dtype) else str(dtype).removeprefix("torch.")


def _shape(name: str, value: Any) -> tuple[int, ...]:
    try:
        return tuple(value.shape if hasattr(value, "shape") else np.shape(in_place(name, value)))
    except ValueError as error:
        raise InputError(f"{name!r} must be an array, and this {type(value).__name__} is not: {error}") from None


def _stated(portfolio: Portfolio, args: Mapping[str, Any]) -> dict[str, int]:
    sizes = [arg for arg in portfolio.interface.arguments if isinstance(arg, Scalar) and arg.is_size]
    return {size.name: int(to_scalar(size, args[size.name])) for size in sizes if size.name in args}


def _sizes_of(portfolio: Portfolio, args: Mapping[str, Any]) -> dict[str, int]:
    program = portfolio.interface
    check_names(program, args)
    shapes = {array.name: _shape(array.name, args[array.name]) for array in program.arrays if array.name in args}
    strides = {array.name: dense_strides(array, shapes[array.name]) for array in program.arrays if array.name in shapes}
    return infer_sizes(program, shapes, strides, _stated(portfolio, args), portfolio.defaults)
