"""The forms of export."""

import dataclasses
import json
import os
import pprint
from collections.abc import Callable
from typing import Any

from loopwright.backends.export.bundle import bundle
from loopwright.backends.export.c_header import comment, header
from loopwright.backends.export.c_pair import pair
from loopwright.backends.export.outline import check_shapes, preface
from loopwright.backends.export.pair_files import paths_of, write_pair
from loopwright.backends.open_arrays import sizes_bearing_on
from loopwright.backends.portfolio import Portfolio
from loopwright.backends.program import STATIC_SHARED_BYTES
from loopwright.common.errors import InputError
from loopwright.common.files import as_path, write_text

SOURCE_SUFFIXES = {"opencl": ".cl", "cuda": ".cu", "c": ".c"}

_PYTHON_USAGE = """\
Call `run` with the arguments by name. It returns a dict of the outputs, and infers sizes from the arrays' shapes.
`Kernel({})` is the same function {}."""
_KERNEL_CLASS = {
    "opencl": ("queue", "on a device of your choice"),
    "cuda": ("ordinal, stream", "on a device of your choice"),
    "c": ("threads", "on that many threads. A C compiler builds each variant at its first call"),
}


def source(portfolio: Portfolio) -> str:
    """Device source. The macro LW_VARIANT chooses among several variants, whose functions share their names."""
    lines, texts = preface(portfolio), [variant.program.source.rstrip("\n") + "\n" for variant in portfolio.variants]
    if any(variant.program.build_options for variant in portfolio.variants):
        lines += ["", "Give the compiler the build options. The code may compute something else without them."]
    lines += ["", "Run the launches in order, and skip one with no work-groups. // rounds down."]
    if portfolio.device.target == "cuda":
        lines.append(
            f"A launch with over {STATIC_SHARED_BYTES} bytes of local memory takes it as dynamic shared memory."
        )
    if len(texts) == 1:
        return f"{comment(lines)}\n{texts[0]}"
    lines.append("Define LW_VARIANT as the number of the variant to compile. The default is 0.")
    branches = "".join(f"\n#{'el' * bool(n)}if LW_VARIANT == {n}\n\n{text}" for n, text in enumerate(texts))
    default = "#ifndef LW_VARIANT\n#define LW_VARIANT 0\n#endif\n"
    return f'{comment(lines)}\n{default}{branches}\n#else\n#error "LW_VARIANT names no variant"\n#endif\n'


def module(portfolio: Portfolio) -> str:
    """One Python file: the target's `standalone` with all that it needs, and the portfolio as data."""
    target, programs = portfolio.device.target, [variant.program for variant in portfolio.variants]
    check_shapes(interface := portfolio.interface, sees_lengths=True)
    untuned = (array for array in interface.arrays if array.reach and array.reach.tuned_count is None)
    doubted = {name for array in untuned for name in sizes_bearing_on(interface, array)}
    imports, code = bundle(f"loopwright.backends.{'native' if target == 'c' else target}.standalone")
    if any(each.dtype == "bfloat16" for program in programs for each in (*program.arguments, *program.temporaries)):
        imports += "\nimport ml_dtypes  # It makes bfloat16 known to NumPy."
    data = {
        "name": portfolio.name,
        "device": portfolio.device.name,
        "defaults": {name: value for name, value in sorted(portfolio.defaults.items()) if name not in doubted},
        "variants": [json.loads(dataclasses.replace(program, source="").to_json()) for program in programs],
    }
    sources = "".join(f'    """\\\n{_escaped(program.source)}""",\n' for program in programs)
    usage = _PYTHON_USAGE.format(*_KERNEL_CLASS[target])
    sections = [
        '"""' + _escaped("\n".join([*preface(portfolio), "", usage])) + '\n"""\n\n' + imports,
        code,
        f"PORTFOLIO = {pprint.pformat(data, width=120, compact=True, sort_dicts=False)}",
        f"SELECTOR = {_selector_literal(portfolio.selector)}",
        f"SOURCES = [\n{sources}]",
    ]
    return "\n\n\n".join(sections) + "\n"


def _selector_literal(stored: Any) -> str:
    """A tree a line."""
    trees = "".join(f"        {json.dumps(tree, sort_keys=True)},\n" for tree in stored["trees"])
    rest = "".join(f'    "{key}": {json.dumps(stored[key], sort_keys=True)},\n' for key in ("grids", "known", "units"))
    return f'{{\n{rest}    "trees": [\n{trees}    ],\n}}'


def _escaped(text: str) -> str:
    return "\n".join(line.encode("unicode_escape").decode().replace('"', '\\"') for line in text.split("\n"))


def render(portfolio: Portfolio, suffix: str, name: str | None = None) -> str:
    """The text of the form that has this suffix."""
    target = portfolio.device.target
    forms: dict[str, Callable[[Portfolio], str]] = {SOURCE_SUFFIXES[target]: source, ".py": module}
    forms[".h"] = lambda portfolio: header(portfolio, name)
    known = f"{SOURCE_SUFFIXES[target]} (source), .py (a Python module) or .h (a C header)"
    if target == "c":
        forms[".c"] = forms[".h"] = lambda portfolio: pair(portfolio, name)[suffix.lower()]
        known = ".c or .h (a C file and its header) or .py (a Python module)"
    if suffix.lower() not in forms:
        raise InputError(f"{portfolio.name} was tuned for {target}, so the file must end in {known}, not {suffix!r}")
    portfolio.validate()
    return forms[suffix.lower()](portfolio.with_prelude())


def is_pair(portfolio: Portfolio, suffix: str) -> bool:
    return portfolio.device.target == "c" and suffix.lower() in (".c", ".h")


def destinations(portfolio: Portfolio, path: Any) -> list[str]:
    """The files that `write` writes."""
    return list(paths_of(path).values()) if is_pair(portfolio, as_path(path).suffix) else [os.fspath(path)]


def write(portfolio: Portfolio, path: Any, name: str | None = None) -> None:
    if is_pair(portfolio, as_path(path).suffix):
        write_pair(path, {suffix: render(portfolio, suffix, name) for suffix in (".c", ".h")})
    else:
        write_text(path, render(portfolio, as_path(path).suffix, name))
