"""Recipes derived from the structure of a kernel and the description of a device."""

from loopwright.kernels.planning.derived.recipes import Derived, derive

__all__ = ["Derived", "derive"]
