"""Loopwright: an autotuning compiler for loopy kernels.

The public names load on first use, so that a device worker need not import loopy, nor a CUDA user pyopencl.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from loopwright import kernels as kernels
    from loopwright.backends.errors import Error as Error
    from loopwright.backends.errors import IllegalStep as IllegalStep
    from loopwright.search.driver import tune as tune
    from loopwright.search.minimize import minimize as minimize
    from loopwright.search.safety import check as check
    from loopwright.transforms.idle import IdleStepWarning as IdleStepWarning
    from loopwright.transforms.plain import decouple_domain as decouple_domain
    from loopwright.transforms.recipe import recipe as recipe
    from loopwright.transforms.recipe import require as require
    from loopwright.transforms.schedule import Schedule as Schedule
    from loopwright.transforms.space import Space as Space
    from loopwright.transforms.user_steps import step as step

__version__ = "0.1.0"

_HOMES = {
    "Error": "backends.errors",
    "IdleStepWarning": "transforms.idle",
    "IllegalStep": "backends.errors",
    "Schedule": "transforms.schedule",
    "Space": "transforms.space",
    "check": "search.safety",
    "decouple_domain": "transforms.plain",
    "minimize": "search.minimize",
    "recipe": "transforms.recipe",
    "require": "transforms.recipe",
    "step": "transforms.user_steps",
    "tune": "search.driver",
}

__all__ = ["kernels"]
__all__ += list(_HOMES)


def __getattr__(name: str) -> Any:
    if name == "kernels":
        return importlib.import_module("loopwright.kernels")
    if name not in _HOMES:
        raise AttributeError(f"module 'loopwright' has no attribute {name!r}")
    return getattr(importlib.import_module(f"loopwright.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted(__all__)
