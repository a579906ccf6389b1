"""One of our modules as text that stands alone, with a copy of each definition that it needs from the others.

So copied code takes our names by ``from module import name`` at the top of its file, and no two of its definitions
share a name. A statement that defines nothing goes along with any definition from its file.
"""

import ast
import functools
from collections.abc import Iterable
from importlib import resources
from typing import NamedTuple

_ERRORS, _EXPORTED_ERRORS = "loopwright.common.errors", "loopwright.backends.export.errors"


class _Statement(NamedTuple):
    text: str
    """With the comments above it, and the docstring below."""
    defines: frozenset[str]
    uses: frozenset[str]


class _File(NamedTuple):
    imports: dict[str, tuple[str, str]]
    """For each name that it imports: the module, and the name or the whole module that is taken, as it is spelled."""
    statements: list[_Statement]


def bundle(root: str) -> tuple[str, str]:
    """The imports from outside Loopwright, and the code. That of each module follows the code that it needs."""
    needed: dict[str, set[str]] = {}
    foreign = set()

    def need(module: str, names: Iterable[str]) -> None:
        file = _read(module)
        for name in set(names) - needed.setdefault(module, set()):
            needed[module].add(name)
            if name not in file.imports:
                for statement in file.statements:
                    if name in statement.defines:
                        need(module, statement.uses | {""})
            elif file.imports[name][0].startswith("loopwright"):
                need(_home(file.imports[name][0], name), [name])
            else:
                foreign.add(file.imports[name])

    need(root, [*_read(root).imports, *(name for statement in _read(root).statements for name in statement.defines)])
    kept = [
        statement
        for module in _in_order(root, needed)
        for statement in _read(module).statements
        if statement.defines & needed[module]
    ]
    defined = [name for statement in kept for name in statement.defines if name]
    assert len(defined) == len({*defined}), [name for name in defined if defined.count(name) > 1]
    lines = sorted(f"import {what}" for module, what in foreign if not module)
    for module in sorted({module for module, _ in foreign if module}):
        lines.append(f"from {module} import {', '.join(sorted(what for each, what in foreign if each == module))}")
    return "\n".join(lines), "\n\n\n".join(statement.text for statement in kept)


def _home(module: str, name: str) -> str:
    is_replaced = module == _ERRORS and any(name in each.defines for each in _read(_EXPORTED_ERRORS).statements)
    return _EXPORTED_ERRORS if is_replaced else module


def _in_order(module: str, needed: dict[str, set[str]]) -> dict[str, None]:
    order: dict[str, None] = {}
    for name, (source, _) in _read(module).imports.items():
        if name in needed[module] and source.startswith("loopwright"):
            order |= _in_order(_home(source, name), needed)
    return order | {module: None}


@functools.cache
def _read(module: str) -> _File:
    """The module is not imported, so exporting needs no device's bindings."""
    package, _, stem = module.rpartition(".")
    lines = (resources.files(package) / f"{stem}.py").read_text("utf-8").split("\n")
    file, start = _File({}, []), 0
    for node in ast.parse("\n".join(lines)).body:
        written, start = "\n".join(lines[start : node.end_lineno]).strip(), node.end_lineno or 0
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                source = node.module or "" if isinstance(node, ast.ImportFrom) else ""
                file.imports[alias.asname or alias.name.partition(".")[0]] = source, ast.unparse(alias)
        elif not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
            file.statements.append(_Statement(written, _defined_by(node), _names_in(node)))
        elif file.statements:
            file.statements[-1] = file.statements[-1]._replace(text=f"{file.statements[-1].text}\n{written}")
    return file


def _defined_by(node: ast.stmt) -> frozenset[str]:
    """The empty name stands for a statement that defines none."""
    match node:
        case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
            return frozenset([name])
        case ast.Assign(targets=[target]) | ast.AnnAssign(target=target):
            return _names_in(target)
    return frozenset([""])


def _names_in(node: ast.AST) -> frozenset[str]:
    return frozenset(each.id for each in ast.walk(node) if isinstance(each, ast.Name))
