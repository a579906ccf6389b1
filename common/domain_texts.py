"""Keep the text of each domain that `loopy.make_kernel` parses.

isl drops the bounds that others imply, so ``0<=i and 0<=k<i`` and ``1<=i and 0<=k<i`` can give one and the same set.
They differ for a sum over k: only the first has a row 0. Nothing but the text tells, and loopy does not keep it.
"""

import functools
import importlib.util
import sys
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_PARSER = "loopy.kernel.creation"
_ATTRIBUTE = "_loopwright_text"


def text_of(domain: object) -> str | None:
    return getattr(domain, _ATTRIBUTE, None)


def keep_domain_texts() -> None:
    """From now on, or from when loopy is imported. What loopy computes stays the same."""
    if _PARSER in sys.modules:
        _note_texts(sys.modules[_PARSER])
    else:
        sys.meta_path.insert(0, _Watcher())


def _note_texts(module: Any) -> None:
    if (parse := getattr(module, "parse_domains", None)) is None:
        return

    @functools.wraps(parse)
    def parse_domains(domains: Any, *args: Any, **kwargs: Any) -> Any:
        parsed = parse(domains, *args, **kwargs)
        for text, domain in zip(domains if isinstance(domains, list | tuple) else [domains], parsed, strict=False):
            if isinstance(text, str) and hasattr(domain, "__dict__"):
                setattr(domain, _ATTRIBUTE, text)
        return parsed

    module.parse_domains = parse_domains


class _Watcher(MetaPathFinder):
    is_done = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != _PARSER or self.is_done:
            return None
        self.is_done = True
        spec = importlib.util.find_spec(name)
        if spec and spec.loader:
            load = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                load(module)
                if module.__name__ == _PARSER:
                    _note_texts(module)

            spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec
