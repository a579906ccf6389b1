"""Loopwright: an autotuning compiler for loopy kernels.

The public names load on first use, so that a device worker need not import loopy, nor a CUDA user pyopencl.
"""

import importlib
from typing import TYPE_CHECKING, Any

from loopwright import moved as _moved
from loopwright.common import caches as _caches
from loopwright.common import domain_texts as _domain_texts
from loopwright.common import views as _views

if TYPE_CHECKING:
    from loopwright import kernels as kernels
    from loopwright.common.errors import Error as Error
    from loopwright.common.errors import IllegalStep as IllegalStep
    from loopwright.display import plot as plot
    from loopwright.display.explorer import explore as explore
    from loopwright.display.page import report as report
    from loopwright.display.schedules import compare as compare
    from loopwright.display.schedules import show as show
    from loopwright.kernels.einsum import einsum as einsum
    from loopwright.search.checks.races import check as check
    from loopwright.search.dispatch.dispatcher import Dispatcher as Dispatcher
    from loopwright.search.dispatch.tuning import tune_sizes as tune_sizes
    from loopwright.search.driver import tune as tune
    from loopwright.search.executor.target import autotuned as autotuned
    from loopwright.search.exporting import export as export
    from loopwright.search.lookup import NotTuned as NotTuned
    from loopwright.search.lookup import lookup as lookup
    from loopwright.search.minimize import minimize as minimize
    from loopwright.transforms.idle import IdleStepWarning as IdleStepWarning
    from loopwright.transforms.plain import decouple_domain as decouple_domain
    from loopwright.transforms.recipe import recipe as recipe
    from loopwright.transforms.recipe import require as require
    from loopwright.transforms.schedule import Schedule as Schedule
    from loopwright.transforms.space import Space as Space
    from loopwright.transforms.user_steps import step as step

__version__ = "0.1.0"

_HOMES = {
    "Dispatcher": "search.dispatch.dispatcher",
    "Error": "common.errors",
    "IdleStepWarning": "transforms.idle",
    "IllegalStep": "common.errors",
    "NotTuned": "search.lookup",
    "Schedule": "transforms.schedule",
    "Space": "transforms.space",
    "autotuned": "search.executor.target",
    "check": "search.checks.races",
    "compare": "display.schedules",
    "decouple_domain": "transforms.plain",
    "explore": "display.explorer",
    "export": "search.exporting",
    "lookup": "search.lookup",
    "einsum": "kernels.einsum",
    "minimize": "search.minimize",
    "recipe": "transforms.recipe",
    "report": "display.page",
    "require": "transforms.recipe",
    "show": "display.schedules",
    "step": "transforms.user_steps",
    "tune": "search.driver",
    "tune_sizes": "search.dispatch.tuning",
}

_MODULES = {"kernels": "kernels", "plot": "display.plot"}

__all__ = ["kernels", "plot"]
__all__ += list(_HOMES)

_caches.protect_pytools()
_domain_texts.keep_domain_texts()
_moved.install()
_views.provide(lambda: importlib.import_module("loopwright.display.hooks"))


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return importlib.import_module(f"loopwright.{_MODULES[name]}")
    if name not in _HOMES:
        raise AttributeError(f"module 'loopwright' has no attribute {name!r}")
    return getattr(importlib.import_module(f"loopwright.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted(__all__)
