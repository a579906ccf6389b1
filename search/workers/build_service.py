"""A build worker's service: run a recipe, generate its code and compile that. Each stage is asked for apart, so
that the search can stop at the first whose outcome it already knows."""

import functools
import hashlib
import importlib.metadata
import pickle
import traceback
from pathlib import Path
from typing import Any, NamedTuple

from loopy.diagnostic import LoopyError
from loopy.tools import LoopyKeyBuilder

from loopwright import backends, codegen, common, ir, transforms
from loopwright.backends.devices import open_runtime
from loopwright.backends.program import Program
from loopwright.backends.resources import check_spills, resources_of
from loopwright.common.errors import BuildError, Error, IllegalStep, InputError, Rejected
from loopwright.transforms.schedule import Schedule

_STACK = ("loopy", "islpy", "pymbolic", "pytools")


class RecipeBug(Error):
    """A fault in the recipe itself, which no other parameters would cure. The message is its traceback."""


class Transformed(NamedTuple):
    key: str | None
    """Equal for schedules that must give the same code. None where that cannot be told."""
    steps: str | None
    """As JSON, where they have that form."""


class BuildService:
    def __init__(self, shipped: bytes) -> None:
        self.load(shipped)
        self._runtime = open_runtime(self._base.device)

    def load(self, shipped: bytes) -> None:
        """Take another untransformed Schedule and its recipes, for the same device."""
        try:
            self._base, self._recipes = pickle.loads(shipped)
        except Exception as error:
            raise InputError(f"a worker cannot load the recipe or the kernel ({_brief(error)})") from None
        self._schedule: Schedule = self._base

    def transform(self, recipe: int, shipped_params: bytes) -> Transformed:
        try:
            self._schedule = self._recipes[recipe].schedule(self._base, **pickle.loads(shipped_params))
        except (Rejected, IllegalStep) as error:
            raise Rejected(str(error)) from None
        except Exception as error:
            if _is_build_failure(error):
                raise BuildError(_brief(error)) from None
            raise RecipeBug(traceback.format_exc()) from None
        try:
            steps = self._schedule.to_json()
        except Error:
            steps = None
        return Transformed(schedule_key(self._schedule), steps)

    def generate(self) -> Program:
        """The code of the schedule last made."""
        try:
            return self._schedule.program(self._base.device.target)
        except (Rejected, IllegalStep) as error:
            raise Rejected(str(error)) from None
        except Exception as error:
            raise BuildError(_brief(error)) from None

    def compile(self, program: Program) -> bytes:
        binary = self._runtime.build(program, self._base.sizes)
        check_spills(resources_of(binary))
        return binary


def kernel_key(kernel: Any) -> str | None:
    """A hash of a loopy kernel, the same in every process. None if it holds functions, whose code the hash misses."""
    for callable_ in kernel.callables_table.values():
        knl = getattr(callable_, "subkernel", None)
        if knl is not None and (knl.preamble_generators or knl.symbol_manglers):
            return None
    try:
        return LoopyKeyBuilder()(kernel)
    except Exception:
        return None


def schedule_key(schedule: Schedule) -> str | None:
    if (kernel := kernel_key(schedule._finished)) is None:
        return None
    parts = (kernel, sorted(schedule.sizes.items()), schedule.device, generator_version())
    return hashlib.sha256(repr(parts).encode()).hexdigest()


@functools.cache
def generator_version() -> str:
    """Follows the source files, so that stored code is never taken for what an edited generator would give."""
    digest = hashlib.sha256(" ".join(map(importlib.metadata.version, _STACK)).encode())
    for package in (common, backends, ir, codegen, transforms):
        for path in sorted(Path(package.__path__[0]).rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()


def _is_build_failure(error: BaseException) -> bool:
    """Whether loopy could not do what was asked, as opposed to the recipe being miswritten."""
    if isinstance(error, BuildError | LoopyError | MemoryError):
        return True
    if isinstance(error, Error):
        return error.__cause__ is not None and _is_build_failure(error.__cause__)
    if isinstance(error, TypeError) and "argument" in str(error):  # loopy's decorators raise these for the caller.
        return False
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    modules = (frame.f_globals.get("__name__", ""), type(error).__module__)
    return any(module.partition(".")[0] in _STACK for module in modules)


def _brief(error: BaseException) -> str:
    text = str(error).strip() if isinstance(error, Error) else f"{type(error).__name__}: {error}".strip()
    return text if len(text) <= 600 else f"{text[:600]}..."
