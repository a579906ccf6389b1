"""What a command works on: a kernel at given sizes, with its recipes and space."""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import loopy as lp

from loopwright import kernels
from loopwright.backends.device import Device
from loopwright.cli import files, values
from loopwright.common.errors import InputError, unknown
from loopwright.ir.interface import size_names
from loopwright.ir.prepare import Kernel
from loopwright.kernels.planning.derived import derive
from loopwright.kernels.problem import Problem
from loopwright.search.checks.own_tolerance import OwnTolerance
from loopwright.search.task import make_task
from loopwright.transforms.recipe import Recipe, as_recipe
from loopwright.transforms.schedule import Schedule
from loopwright.transforms.space import Space

AUTO = "auto"
"""As `--recipe`: the plans that are derived from the kernel's structure."""


@dataclass(kw_only=True)
class Subject:
    spec: str
    """As it was typed."""
    kernel: Kernel
    problem: Problem | None = None
    sizes: dict[str, int] = field(default_factory=dict)
    scalars: dict[str, Any] = field(default_factory=dict)
    """Values given for the other arguments that are numbers, such as ``alpha=0.5``."""
    unsized: list[str] = field(default_factory=list)
    """Sizes in the kernel's loop bounds that were given no value."""
    untyped: list[str] = field(default_factory=list)
    """Inputs whose dtypes only their values can give."""
    reals: list[str] = field(default_factory=list)
    """The settings that are known to be no counts."""
    recipe: Recipe | None = None
    space: Space | None = None
    tolerance: OwnTolerance | None = None

    def schedule(self, device: Device) -> Schedule:
        plain = self._as_written(device)
        return self.tolerance.granted(plain) if self.tolerance else plain

    def _as_written(self, device: Device) -> Schedule:
        if self.problem:
            return self.problem.schedule(device)
        if self.scalars.keys() & self.untyped:
            self.check_sized()
            return make_task(self.kernel, self.sizes, self.scalars, None, device).schedule
        return Schedule(self.kernel, sizes=self.sizes, device=device)

    def choose(self, recipe: str | None, space: str | None, device: Device | None = None) -> None:
        """Take `--recipe` and `--space`. With a `device`, the recipe may be one that `tune` derives for it."""
        if recipe is not None:
            self.recipe = _recipe(recipe, self, device)
        if space is not None:
            self.space = _space(space)
            own = self.problem.recipes() if self.problem else ()
            complaint = f"--space needs a --recipe that takes {', '.join(self.space.axes)}."
            self.recipe = self.recipe or first_taking(self.space.axes, own, complaint)

    def check_sized(self) -> None:
        if self.unsized:
            example = " ".join(f"{name}=1000" for name in self.unsized)
            raise InputError(f"{self.spec} needs its sizes. Add them after it, as in {example}.")


def parameters(recipe: Recipe) -> dict[str, inspect.Parameter]:
    """What a recipe takes by name, after the kernel."""
    after_kernel = list(inspect.signature(recipe).parameters.values())[1:]
    return {p.name: p for p in after_kernel if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}


def first_taking(names: Collection[str], recipes: Sequence[Recipe], complaint: str, hint: str = "") -> Recipe:
    """The first of `recipes` that takes all of `names`. If none does, the error says what each takes."""
    for recipe in recipes:
        if parameters(recipe).keys() >= set(names):
            return recipe
    offers = "".join(f" {recipe.name} takes {', '.join(parameters(recipe))}." for recipe in recipes)
    raise InputError(complaint + offers + hint)


def as_typed(spec: str, words: Sequence[str], others: Mapping[str, Any] | None = None) -> Subject:
    """At the settings that `words` spell, such as ``n=1e5``, and at `others`."""
    subject = load(spec, {**(others or {}), **values.settings(words)})
    values.check_unambiguous(words, subject.reals)
    return subject


def load(spec: str, settings: dict[str, Any]) -> Subject:
    kinds = (Problem, lp.TranslationUnit, lp.LoopKernel)
    takes: list[str] = []
    reals: list[str] = []
    found: object
    if not files.is_file_spec(spec):
        if spec not in kernels.catalog():
            raise InputError(f"{unknown('kernel', spec, kernels.catalog())} Give your own as file.py:name.")
        found, settings = kernels.get(spec, **settings), {}
    else:
        found = files.load(spec, "kernel", lambda value: isinstance(value, kinds))
        if callable(found) and not isinstance(found, kinds):
            listed = inspect.signature(found).parameters.values()
            reals = [p.name for p in listed if isinstance(p.default, float) or p.annotation in (float, "float")]
            found, takes = _call(found, spec, settings)
    if isinstance(found, Schedule):
        settings, found = found.sizes | settings, found.kernel
    if not isinstance(found, kinds):
        raise InputError(f"{spec} gives a {type(found).__name__}, not a loopy kernel, a Schedule or a Problem")
    rest = {name: value for name, value in settings.items() if name not in takes}
    if isinstance(found, Problem):
        if rest and takes:
            raise InputError(unknown("size", next(iter(rest)), takes))
        if rest:
            raise InputError(f"{spec} is a Problem, whose sizes are fixed. To set them, name a function that makes it.")
        return Subject(spec=spec, kernel=found.kernel, problem=found, reals=reals)

    knl = found if isinstance(found, lp.LoopKernel) else found.default_entrypoint
    numbers = {arg.name: arg for arg in knl.args if isinstance(arg, lp.ValueArg)}
    sizes = size_names(knl)
    subject = Subject(
        spec=spec,
        kernel=found,
        reals=reals,
        unsized=sorted(knl.all_params() & numbers.keys() - settings.keys()),
        untyped=[arg.name for arg in knl.args if arg.is_input and arg.dtype is None and arg.name not in sizes],
    )
    for name, value in settings.items():
        if name in numbers:
            is_whole = name in sizes or ((dtype := numbers[name].dtype) is not None and dtype.is_integral())
            subject.reals += [name] * (not is_whole)
            if type(value) not in ((int,) if is_whole else (int, float, complex)):
                raise InputError(f"{name} must be a {'whole ' if is_whole else ''}number, not {value!r}")
            (subject.sizes if name in sizes else subject.scalars)[name] = value
        elif name in rest:
            raise InputError(unknown("size", name, {*numbers, *takes}))
    return subject


def _call(function: Callable[..., Any], spec: str, settings: dict[str, Any]) -> tuple[Any, list[str]]:
    """Call a function that makes a kernel with the settings that it takes. Also returns the names that it takes."""
    listed = inspect.signature(function).parameters.values()
    named = [p for p in listed if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    takes = list(settings) if any(p.kind is p.VAR_KEYWORD for p in listed) else [p.name for p in named]
    if missing := [p.name for p in named if p.default is p.empty and p.name not in settings]:
        raise InputError(f"{spec} needs a value for {', '.join(missing)}: add {missing[0]}=VALUE after it")
    return function(**{name: value for name, value in settings.items() if name in takes}), takes


def _recipe(spec: str, subject: Subject, device: Device | None) -> Recipe | None:
    """None leaves the choice to `tune`."""
    if files.is_file_spec(spec):
        return as_recipe(files.load(spec, "recipe", lambda value: isinstance(value, Recipe)))
    own = {recipe.name: recipe for recipe in subject.problem.recipes()} if subject.problem else {}
    if device and (not own or spec == AUTO):
        subject.check_sized()
        schedule = subject.schedule(device)
        schedule.program()  # Says so if a dtype is missing.
        derived = derive(schedule)
        own = {recipe.name: recipe for recipe in derived} | ({AUTO: derived[0]} if derived else {}) | own
    if spec == AUTO and not own:
        return None
    if not (own or device):
        raise InputError(f"{subject.spec} has no recipe of its own. Give one as file.py:name, or leave out --recipe.")
    if spec not in own:
        raise InputError(f"{unknown('recipe', spec, own)} Give your own as file.py:name.")
    return own[spec]


def _space(spec: str) -> Space:
    if not files.is_file_spec(spec):
        raise InputError(f"--space takes file.py:name, not {spec!r}")
    found = files.load(spec, "space", lambda value: isinstance(value, Space))
    if not isinstance(found, Space):
        raise InputError(f"{spec} is a {type(found).__name__}, not a Space such as lw.Space(wg=[32, 64])")
    return found
