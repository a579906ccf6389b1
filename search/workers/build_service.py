"""A build worker's service: run a recipe, generate its code and compile that. Each stage is asked for apart, so
that the search can stop at the first whose outcome it already knows."""

import functools
import hashlib
import importlib.metadata
import pickle
import traceback
from pathlib import Path
from typing import NamedTuple

import loopy as lp
from loopy.tools import LoopyKeyBuilder

from loopwright import backends, codegen, common, ir, transforms
from loopwright.backends.devices import open_builder
from loopwright.backends.program import Program
from loopwright.backends.resources import check_spills, resources_of
from loopwright.common.errors import BuildError, Error, IllegalStep, InputError, Rejected, as_shortage
from loopwright.ir.refusals import STACK, raised_by_loopy
from loopwright.ir.tags import Independent
from loopwright.search.workers.apart import run_apart
from loopwright.transforms.kernel import names_of
from loopwright.transforms.schedule import Schedule


class RecipeBug(Error):
    """A fault in the recipe itself, which no other parameters would cure. The message is its traceback."""


class Transformed(NamedTuple):
    key: str | None
    """Equal for schedules that must give the same code. None where that cannot be told."""
    steps: str | None
    """As JSON, where they have that form."""
    promised: tuple[str, ...]


class BuildService:
    def __init__(self, shipped: bytes) -> None:
        self.load(shipped)
        self._build = open_builder(self._base.device)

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
            if shortage := as_shortage(error):
                raise shortage from None
            if _is_build_failure(origin := _origin(error)):
                raise BuildError(_brief(error)) from None
            if isinstance(error, BuildError) or _is_from_generator(origin):  # A recipe may ask for its own code.
                raise origin from None
            raise RecipeBug(traceback.format_exc()) from None
        try:
            steps = self._schedule.to_json()
        except Error:
            steps = None
        return Transformed(schedule_key(self._schedule), steps, promised_by(self._schedule))

    def generate(self) -> Program:
        """The code of the schedule last made."""
        try:
            return self._schedule.program(self._base.device.target)
        except (Rejected, IllegalStep) as error:
            raise Rejected(str(error)) from None
        except Exception as error:
            if shortage := as_shortage(error):
                raise shortage from None
            if isinstance(origin := _origin(error), Error) or _is_build_failure(origin):
                raise BuildError(_brief(error)) from None
            raise origin from None  # The worker reports it as an `InternalError`.

    def compile(self, program: Program) -> bytes:
        binary = self._build(program, self._base.sizes)
        check_spills(resources_of(binary))
        return binary

    run_apart = staticmethod(run_apart)


def promised_by(schedule: Schedule) -> tuple[str, ...]:
    """The arrays given to `assume_independent`. A user's step leaves only the mark, and `apply` may drop the mark."""
    marked = {tag.name for tag in schedule._knl.tags if isinstance(tag, Independent)}
    steps = [step for step in schedule.steps if step.name == "assume_independent"]
    given = [arrays for step in steps for arrays in (*step.args, *dict(step.kwargs).values())]
    return tuple(sorted(marked.union(*map(names_of, given))))


def kernel_key(kernel: lp.TranslationUnit) -> str | None:
    """loopy's hash of a kernel. None if it holds what loopy cannot hash, or functions, whose code the hash misses.

    Equal keys mean equal kernels. But one kernel may get another key in another process, since the key can depend on
    Python's hash seed. So a key that differs proves nothing.
    """
    for callable_ in kernel.callables_table.values():
        knl = getattr(callable_, "subkernel", None)
        if knl is not None and (knl.preamble_generators or knl.symbol_manglers):
            return None
    try:
        return LoopyKeyBuilder()(kernel)
    except Exception as error:
        if not raised_by_loopy(error):
            raise
        return None


def schedule_key(schedule: Schedule) -> str | None:
    if (kernel := kernel_key(schedule._finished)) is None:
        return None
    parts = (kernel, sorted(schedule.sizes.items()), schedule.device, generator_version())
    return hashlib.sha256(repr(parts).encode()).hexdigest()


@functools.cache
def generator_version() -> str:
    """Follows the source files, so that stored code is never taken for what an edited generator would give."""
    digest = hashlib.sha256(" ".join(map(importlib.metadata.version, STACK)).encode())
    for package in (common, backends, ir, codegen, transforms):
        for path in sorted(Path(package.__path__[0]).rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()


def _origin(error: BaseException) -> BaseException:
    """What was first raised, where our own errors have wrapped it."""
    return _origin(error.__cause__) if isinstance(error, Error) and error.__cause__ else error


def _is_build_failure(error: BaseException) -> bool:
    """Whether loopy or the generator could not do what was asked, as opposed to a bug in a recipe or in Loopwright."""
    return isinstance(error, BuildError) if isinstance(error, Error) else raised_by_loopy(error)


def _is_from_generator(error: BaseException) -> bool:
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__))
    return not isinstance(error, Error) and any(name.startswith(f"{codegen.__name__}.") for name in modules)


def _brief(error: BaseException) -> str:
    text = str(error).strip() if isinstance(error, Error) else f"{type(error).__name__}: {error}".strip()
    return text if len(text) <= 600 else f"{text[:600]}..."
