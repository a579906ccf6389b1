"""From what `tune_sizes` was given to kernels and their sizes. Some settings change the kernel itself."""

import contextlib
import inspect
import itertools
import numbers
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import loopy as lp

from loopwright import kernels
from loopwright.backends.program import Program
from loopwright.common.errors import InputError
from loopwright.ir.prepare import Kernel
from loopwright.kernels.problem import Problem
from loopwright.kernels.size_sets import SIZE_SETS
from loopwright.search.dispatch.size_lists import MAX_ROWS, read_sizes
from loopwright.search.trial import plain, spelt
from loopwright.transforms.schedule import Schedule

KERNELS = (lp.TranslationUnit, lp.LoopKernel, Schedule)


@dataclass
class Family:
    """The rows of a size list that give the same kernel."""

    kernel: Kernel
    rows: list[dict[str, Any]] = field(default_factory=list)
    subjects: list[tuple[Any, dict[str, Any] | None]] = field(default_factory=list)
    """For each row, the kernel and the sizes as `tune` takes them."""

    @property
    def sizes(self) -> list[Mapping[str, Any]]:
        return [knl.sizes if sizes is None else sizes for knl, sizes in self.subjects]

    @property
    def settings(self) -> dict[str, Any]:
        """What is the same in every row, and is no size of the kernel."""
        rows = [getattr(knl, "settings", None) or row for row, (knl, _) in zip(self.rows, self.subjects, strict=True)]
        fixed = {name: value for name, value in rows[0].items() if all(row.get(name) == value for row in rows)}
        return plain({name: value for name, value in fixed.items() if name not in self.sizes[0] and value is not None})


@contextlib.contextmanager
def naming(row: Mapping[str, Any]) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"at {spelt(row)}: {error}") from None


def read_rows(knl: Any, sizes: Any, common: Mapping[str, Any] | None = None) -> list[dict[str, Any]]:
    """`common` holds settings that will be added to every row."""
    name = knl.name if isinstance(knl, Problem) else knl if isinstance(knl, str) else None
    if isinstance(knl, str):
        kernels.get(knl)
    if isinstance(sizes, str | os.PathLike):
        sets = [*SIZE_SETS[name], "all"] if name in SIZE_SETS else []
        if name and sizes in sets:
            return list(kernels.size_set(name, None if sizes == "all" else str(sizes)))
        if not os.path.exists(os.path.expanduser(sizes)):
            choices = f"The sets are {', '.join(sets)}." if sets else "This kernel has no named sets."
            raise InputError(f"{str(sizes)!r} is neither a file nor a size set. {choices}")
        check = (lambda row: _subject(knl, row)) if name else None
        return read_sizes(sizes, *_columns(knl, name, sizes, common or {}), check=check)
    is_list = isinstance(sizes, Iterable) and not isinstance(sizes, Mapping)
    rows = list(itertools.islice(sizes, MAX_ROWS + 1)) if is_list else []
    if not rows or not all(isinstance(row, Mapping) for row in rows):
        raise InputError("sizes must be a list of dicts, such as [{'n': 1000}, {'n': 50_000}], a file or a set's name")
    if len(rows) > MAX_ROWS:
        raise InputError(f"there are more sizes than the limit of {MAX_ROWS}")
    return [dict(row) for row in rows]


def _columns(knl: Any, name: str | None, path: Any, common: Mapping[str, Any]) -> tuple[list[str], list[str]]:
    """The columns that a size list may have, and those of them that hold words."""
    _subject(knl, None)
    defaults = dict(kernels.catalog()[name].defaults) if name else {}
    if not name and not isinstance(knl, KERNELS):  # Only a kernel that the function has made shows its symbolic sizes.
        named = [p for p in inspect.signature(knl).parameters.values() if p.kind is not p.VAR_KEYWORD]
        defaults = {parameter.name: parameter.default for parameter in named}
        needed = [key for key, default in defaults.items() if default is inspect.Parameter.empty and key not in common]
        knl, _ = _subject(knl, {**common, **(read_sizes(path, needed, is_partial=True)[0] if needed else {})})
    if isinstance(knl, KERNELS):
        declared = (knl if isinstance(knl, Schedule) else Schedule(knl)).kernel.default_entrypoint.args
        defaults = {argument.name: 0 for argument in declared if isinstance(argument, lp.ValueArg)} | defaults
    return list(defaults), [key for key, default in defaults.items() if isinstance(default, str)]


def _subject(knl: Any, row: Mapping[str, Any] | None) -> tuple[Any, dict[str, Any] | None]:
    """The kernel and the sizes for one row, as `tune` takes them. With no row, `knl` is only checked."""
    if isinstance(knl, Problem) and knl.name not in kernels.catalog():
        raise InputError("this Problem's sizes are fixed. Pass the function that makes it instead.")
    if not (isinstance(knl, (str, Problem, *KERNELS)) or callable(knl)):
        raise InputError(f"expected a library kernel's name, a loopy kernel or a function, not {type(knl).__name__}")
    if row is None or isinstance(knl, KERNELS):
        return knl, dict(row or {})
    if not all(isinstance(name, str) for name in row):
        raise InputError("the names of sizes must be strings")
    if isinstance(knl, str | Problem):
        name, settings = (knl, {}) if isinstance(knl, str) else (knl.name, knl.settings)
        return kernels.get(name, **{**settings, **row}), None
    listed = inspect.signature(knl).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in listed.values())
    taken = {name: value for name, value in row.items() if takes_all or name in listed}
    try:
        inspect.signature(knl).bind(**taken)
    except TypeError as error:
        raise InputError(f"the function that makes the kernel is {error}") from None
    made = knl(**taken)
    if isinstance(made, Problem):
        return made, None
    symbolic = Schedule(made).kernel.default_entrypoint.arg_dict
    return made, {name: value for name, value in row.items() if name in symbolic or name not in taken}


def families_of(knl: Any, rows: Sequence[dict[str, Any]]) -> list[Family]:
    families: list[Family] = []
    for row in rows:
        with naming(row):
            subject, sizes = _subject(knl, row)
            for name, value in (sizes or {}).items():
                if isinstance(value, bool) or not isinstance(value, numbers.Real) or not float(value).is_integer():
                    raise InputError(f"size {name!r} must be a whole number")
        kernel = subject.kernel if isinstance(subject, Problem) else subject
        family = next((known for known in families if known.kernel is kernel or known.kernel == kernel), None)
        if family is None:
            families.append(family := Family(kernel))
        own = subject.sizes if sizes is None else sizes
        if family.rows and own.keys() != family.sizes[0].keys():
            raise InputError(f"{spelt(row)} names other sizes than {spelt(family.rows[0])}")
        if own not in family.sizes:
            family.rows.append(row)
            family.subjects.append((subject, sizes))
    return families


def check_apart(families: Sequence[Family], programs: Sequence[Program]) -> None:
    """Where settings change the kernel itself, a call's inputs must show which kernel it means."""

    def differ(one: Program, other: Program) -> bool:
        theirs = {array.name: array for array in other.arrays if array.is_input}
        for array in one.arrays:
            if array.is_input and (twin := theirs.get(array.name)):
                mine, its = array.shape or (), twin.shape or ()
                fixed = [a != b for a, b in zip(mine, its, strict=False) if a.isdigit() and b.isdigit()]
                if array.dtype != twin.dtype or len(mine) != len(its) or any(fixed):
                    return True
        return False

    for (first, one), (second, other) in itertools.combinations(zip(families, programs, strict=True), 2):
        if not differ(one, other):
            raise InputError(
                f"{spelt(first.rows[0])} and {spelt(second.rows[0])} give different kernels, and a call's inputs "
                "would not show which is meant. Tune a dispatcher for each."
            )
