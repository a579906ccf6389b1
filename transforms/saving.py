"""Steps as JSON and as Python."""

from __future__ import annotations

import contextlib
import inspect
import json
import keyword
import re
import sys
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import loopy as lp

from loopwright.common.errors import Error, InputError, unknown
from loopwright.transforms import allowed
from loopwright.transforms.idle import silently
from loopwright.transforms.plain_values import decoded, encoded, source
from loopwright.transforms.step import STEPS, USER_STEPS, Step, Steps

if TYPE_CHECKING:
    from loopwright.transforms.schedule import Schedule

FORMAT, VERSION = "loopwright-recipe", 1
MAX_LENGTH = 1 << 20
MAX_STEPS = 1000
_MORE_FIELDS = {"apply": {"function"}, "in_parts": {"recipes"}}


@contextlib.contextmanager
def _prefixed(words: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{words}: {error}") from None


def to_json(steps: Sequence[Step]) -> str:
    """One step a line. Whatever this writes, `replay` reads."""
    lines = [f"\n  {json.dumps(entry)}" for entry in _as_entries(steps)]
    text = f'{{"format": "{FORMAT}", "version": {VERSION}, "steps": [{",".join(lines)}\n]}}\n'
    _entries(text)
    return text


def _as_entries(steps: Sequence[Step]) -> Iterator[dict[str, Any]]:
    for number, step in enumerate(steps, 1):
        with _prefixed(f"step {number}, {step}, cannot be saved as JSON"):
            entry: dict[str, Any] = {"step": step.name}
            args = step.args
            if step.name == "apply":
                entry["function"], args = allowed.name_of(args[0]), args[1:]
                if entry["function"] is None:
                    raise InputError(
                        "a saved recipe calls only loopy's own transformations. Use `@lw.step` or to_python."
                    )
            elif step.name == "in_parts":
                entry["recipes"], args = [list(_as_entries(part[0].steps)) for part in args], tuple(p[1:] for p in args)
            entry |= {"args": list(map(encoded, args)), "kwargs": {key: encoded(value) for key, value in step.kwargs}}
            _step_of(entry)
        yield entry


def steps_in(text: str | bytes) -> tuple[Step, ...]:
    steps = []
    for number, entry in enumerate(_entries(text), 1):
        with _prefixed(f"step {number} of the recipe"):
            steps.append(_step_of(entry))
    return tuple(steps)


def replay(s: Schedule, text: str | bytes) -> Schedule:
    """The whole recipe is checked before its first step runs."""
    for number, step in enumerate(steps_in(text), 1):
        try:
            with silently():
                s = step.on(s)
        except (TypeError, ValueError, AttributeError, LookupError) as error:
            if isinstance(error, Error) or step.name in USER_STEPS:
                raise
            raise InputError(f"step {number} of the recipe, {step}: an argument does not fit ({error})") from error
    return s


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError("an object has the same key twice")
    return found


def _entries(text: str | bytes) -> list[Any]:
    if not isinstance(text, str | bytes | bytearray):
        raise InputError(f"expected a recipe as JSON text or bytes, not {type(text).__name__}")
    if len(text) > MAX_LENGTH:
        raise InputError(f"the recipe is {len(text)} characters long, and the limit is {MAX_LENGTH}")
    try:
        data = json.loads(text.removeprefix("\ufeff") if isinstance(text, str) else text, object_pairs_hook=_unique)
    except RecursionError:
        raise InputError("the recipe is nested too deeply") from None
    except ValueError as error:
        raise InputError(f"the recipe is cut short, or is not valid JSON: {error}") from None
    if not isinstance(data, dict) or data.get("format") != FORMAT:
        raise InputError(f'this JSON is no recipe: it lacks "format": "{FORMAT}"')
    version = data.get("version")
    if type(version) is not int or version < 1:
        raise InputError('the recipe has no valid "version"')
    if version > VERSION:
        raise InputError(f"the recipe has version {version}, and this Loopwright reads {VERSION}. Upgrade Loopwright.")
    if not isinstance(steps := data.get("steps"), list):
        raise InputError('the recipe has no list of "steps"')
    if len(steps) > MAX_STEPS:
        raise InputError(f"the recipe has {len(steps)} steps, and the limit is {MAX_STEPS}")
    return steps


def _step_of(entry: Any) -> Step:
    if not isinstance(entry, dict) or not isinstance(name := entry.get("step"), str):
        raise InputError('expected an object with a "step", which is a name')
    if name not in STEPS:
        raise InputError(f"{unknown('step', name[:80], STEPS)} Import your own steps before loading.")
    fields = {"step", "args", "kwargs"} | _MORE_FIELDS.get(name, set())
    if strays := sorted(entry.keys() - fields):
        raise InputError(unknown("field", strays[0][:80], fields))
    if not isinstance(entry.get("args", []), list) or not isinstance(entry.get("kwargs", {}), dict):
        raise InputError('"args" is a list and "kwargs" is an object')
    args = tuple(map(decoded, entry.get("args", [])))
    kwargs = {decoded(key): decoded(value) for key, value in entry.get("kwargs", {}).items()}
    if name == "apply":
        function = entry.get("function")
        if not isinstance(function, str) or function not in allowed.TRANSFORMATIONS:
            raise InputError(unknown("loopy transformation", str(function)[:80], allowed.TRANSFORMATIONS))
        allowed.check_call(function, args, kwargs)
        args = (allowed.TRANSFORMATIONS[function], *args)
    elif name == "in_parts":
        args = _parts(entry.get("recipes", []), args)
    try:
        inspect.signature(STEPS[name]).bind(None, *args, **kwargs)
    except TypeError as error:
        raise InputError(f"{name}: {error}") from None
    return Step(name, args, tuple(kwargs.items()))


def _parts(recipes: Any, regions: tuple[Any, ...]) -> tuple[tuple[Any, ...], ...]:
    """The arguments of `in_parts`."""
    if not isinstance(recipes, list) or len(recipes) != len(regions):
        raise InputError('"recipes" is a list with an entry for each of "args"')
    for steps, names in zip(recipes, regions, strict=True):
        if not isinstance(steps, list) or len(steps) > MAX_STEPS or not isinstance(names, tuple):
            raise InputError(f"a part has a list of at most {MAX_STEPS} steps, and a list of regions")
        if any(isinstance(entry, dict) and entry.get("step") == "in_parts" for entry in steps):
            raise InputError("a part cannot be cut into parts again")
    return tuple((Steps(tuple(map(_step_of, steps))), *names) for steps, names in zip(recipes, regions, strict=True))


def to_python(steps: Sequence[Step]) -> str:
    modules: set[str] = set()
    body: list[str] = []
    body += _function(["@lw.recipe", "def tuned(s):"], steps, modules, body)
    used = set(re.findall(r"\b(lp|np)\.", "\n".join(body)))
    imports = [f"import {module} as {short}" for module, short in (("loopy", "lp"), ("numpy", "np")) if short in used]
    imports += ["import loopwright as lw", *(f"import {module}" for module in sorted(modules))]
    return "\n".join([*imports, *body, ""])


def _function(head: list[str], steps: Sequence[Step], modules: set[str], helpers: list[str]) -> list[str]:
    """The lines of a recipe. Those of its parts' recipes are added to `helpers`."""
    lines = ["", "", *head]
    for number, step in enumerate(steps, 1):
        with _prefixed(f"step {number}, {step}, cannot be written as Python"):
            if step.name == "in_parts":
                lines.append("    s = s.in_parts(")
                for recipe, *regions in step.args:
                    name = f"part_{1 + sum(line.startswith('def ') for line in helpers)}"
                    helpers += _function([f"def {name}(s):"], recipe.steps, modules, [])
                    lines.append(f"        ({', '.join([name, *(source(','.join(ids)) for ids in regions)])}),")
                lines.append("    )")
                continue
            listed = [_argument(value, modules) for value in step.args]
            for key, value in step.kwargs:
                text = _argument(value, modules)
                is_word = key.isidentifier() and not keyword.iskeyword(key)
                listed.append(f"{key}={text}" if is_word else f"**{{{source(key)}: {text}}}")
            if step.name in USER_STEPS:
                lines.append(f"    s = {_imported(USER_STEPS[step.name], modules)}({', '.join(['s', *listed])})")
            else:
                lines.append(f"    s = s.{step.name}({', '.join(listed)})")
    return [*lines, "    return s"]


def _argument(value: object, modules: set[str]) -> str:
    return _imported(value, modules) if callable(value) and not isinstance(value, type) else source(encoded(value))


def _imported(function: object, modules: set[str]) -> str:
    """How another process names a function. Its module is added to `modules`."""
    name, home = getattr(function, "__name__", ""), getattr(function, "__module__", None) or ""
    if name.isidentifier() and getattr(lp, name, None) is function:
        return f"lp.{name}"
    module = sys.modules.get(home)
    is_importable = home != "__main__" and getattr(module, "__spec__", None) is not None
    is_importable &= all(map(str.isidentifier, home.split("."))) and home.split(".")[0] not in ("s", "tuned")
    if not is_importable or getattr(module, name, None) is not function:
        raise InputError(f"another process cannot import {name or function!r}. Define it at the top level of a module.")
    modules.add(home)
    return f"{home}.{name}"
