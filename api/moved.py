"""Old module paths that users' pickles name. Each is a stand-in that finds its names in their present modules."""

import importlib
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_BUILTIN = """blas blas_recipes cauchy cauchy_recipes depthwise depthwise_recipes dg dg_cpu dg_factors dg_gpu
gemm gemm_cpu gemm_gpu"""
_DERIVED = """attempt choices cpu cpu_product dependence estimate forms gpu operands recipes structure work"""
_PLANNING = ["blocks", "products", "tiles", "derived", *(f"derived.{name}" for name in _DERIVED.split())]

# A pickled Result holds its recipes, and with them the functions that they call.
_MOVED: dict[str, tuple[str, ...]] = {
    "backends.codegen": ("codegen.generate",),
    "backends.codegen.pipelines": ("ir.tags",),
    "backends.codegen.residency": ("ir.tags",),
    "backends.codegen.storage": ("ir.tags",),
    "backends.errors": ("common.errors",),
    "backends.loops": ("ir.tags", "ir.loops"),
    "search.ledger": ("search.trial_log",),
    **{f"backends.{name}": (f"ir.{name}",) for name in ("domains", "linear", "polyhedra", "statements")},
    **{f"kernels.{name}": (f"kernels.builtin.{name}",) for name in _BUILTIN.split()},
    **{f"kernels.{name}": (f"kernels.planning.{name}",) for name in _PLANNING},
}


class _Finder(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        top, _, rest = name.partition(".")
        return ModuleSpec(name, self, is_package=True) if top == "loopwright" and rest in _MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        def find(name: str) -> Any:
            for home in () if name.startswith("__") else _MOVED[module.__name__.partition(".")[2]]:
                if name in (names := vars(importlib.import_module(f"loopwright.{home}"))):
                    return names[name]
            raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")

        vars(module)["__getattr__"] = find


def install() -> None:
    sys.meta_path.append(_Finder())
