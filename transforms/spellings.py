"""loopy's ways to write the arguments of a step, turned into the one form that is recorded and saved."""

from __future__ import annotations

import fnmatch
import inspect
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from loopy.kernel import data

from loopwright.common.errors import StepError, unknown

Arguments = tuple[tuple[Any, ...], dict[str, Any]]

_STAGING = {"sweep_inames": "sweep", "temporary_name": "name"}
_KEYWORDS = {
    "split": {"split_iname": "iname", "inner_length": "n", "outer_tag": "outer", "inner_tag": "inner"},
    "prefetch": {"var_name": "array", **_STAGING},
    "precompute": {"subst_use": "what", **_STAGING},
    "buffer": {"var_name": "array", "buffer_inames": "inames"},
    "assume": {"assumptions": "condition"},
    "decouple": {"parent_inames": "parents"},
}
"""For each step, our names for the parameters of its twin in loopy."""

_TAG_NAMES: Mapping[type, str] = {
    data.UnrollTag: "unr",
    data.UnrolledIlpTag: "ilp",
    data.LoopedIlpTag: "ilp.seq",
    data.VectorizeTag: "vec",
    data.ForceSequentialTag: "for",
}


def canonical(step: str, signature: inspect.Signature, loops: Collection[str], given: Arguments) -> Arguments:
    """Arguments that are in our own form already come back as they are."""
    args, kwargs = given[0], dict(given[1])
    if step == "tag":
        return (), _tags(loops, args, kwargs)
    if step == "reorder" and "loop_priority" in kwargs:
        return (*args, kwargs.pop("loop_priority")), kwargs
    if step in ("prefetch", "precompute") and kwargs.pop("default_tag", None) not in (None, "l.auto"):
        raise StepError('default_tag can only be "l.auto" or None: the step places its own loops. Tag them afterwards.')
    if step not in _KEYWORDS:
        return given

    ours = _KEYWORDS[step]
    is_foreign = not ours.keys().isdisjoint(kwargs)
    kwargs = _once((ours.get(key, key), value) for key, value in kwargs.items())
    for parameter in list(signature.parameters.values())[1 + len(args) :] if is_foreign else ():
        if parameter.kind is parameter.KEYWORD_ONLY or parameter.name not in kwargs:
            break
        args += (kwargs.pop(parameter.name),)
    if step == "split":
        kwargs |= {part: _tag_name(kwargs[part]) for part in ("outer", "inner") if part in kwargs}
        names = {part: kwargs.pop(f"{part}_iname", None) for part in ("outer", "inner")}
        if any(names.values()):
            iname = args[0] if args else kwargs.get("iname")
            both = tuple(name or f"{iname}_{part}" for part, name in names.items())
            kwargs = _once([*kwargs.items(), ("names", both)])
    return args, kwargs


def _once(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    found = {}
    for key, value in pairs:
        if key in found:
            raise StepError(f"{key} is given twice")
        found[key] = value
    return found


def _tags(loops: Collection[str], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """A loop that has the name of one of loopy's parameters comes first."""
    options = {key: kwargs.pop(key) for key in ("iname_to_tag", "ignore_nonexistent") if key in kwargs.keys() - loops}
    listed = [*args, options["iname_to_tag"]] if "iname_to_tag" in options else args
    is_lenient, pairs = options.get("ignore_nonexistent"), []
    for pattern, how in (pair for each in listed for pair in _pairs(each)):
        matches = sorted(loop for loop in loops if fnmatch.fnmatchcase(loop, pattern))
        if not matches and not is_lenient:
            raise StepError(unknown("loop", pattern, loops))
        pairs += [(loop, how) for loop in matches]
    return _once((loop, _tag_name(how)) for loop, how in [*pairs, *kwargs.items()])


def _pairs(tags: object) -> list[tuple[str, Any]]:
    """From ``"i:g.0, j:l.0"``, a mapping or a sequence of pairs."""
    pairs = tags.items() if isinstance(tags, Mapping) else tags
    if isinstance(tags, str):
        pairs = [tuple(word.strip() for word in part.split(":", 1)) for part in tags.split(",") if part.strip()]
    found: list[Any] = list(pairs) if isinstance(pairs, Iterable) else [None]
    if not all(isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str) for pair in found):
        raise StepError(f'expected tags such as i="g.0", {{"i": "g.0"}} or "i:g.0, j:l.0", not {tags!r}')
    return [(name.strip(), how) for names, how in found for name in names.split(",")]


def _tag_name(tag: object) -> object:
    """The text for one of loopy's tag objects. loopy also takes a collection of tags for a loop."""
    if isinstance(tag, tuple | list | set | frozenset) and len(tag) == 1:
        (tag,) = tag
    if isinstance(tag, data.UnrollHintTag):
        return f"unr_hint.{tag.value}" if tag.value else "unr_hint"
    return str(tag) if isinstance(tag, data.GroupInameTag | data.LocalInameTag) else _TAG_NAMES.get(type(tag), tag)
