"""A Program: generated source and how to launch it, as plain data that needs no loopy.

Whatever depends on a kernel's sizes is a `Formula`: a Python expression over the kernel's integer arguments and
the counters of enclosing host loops. It may use integers, ``+ - * // %``, comparisons, ``and``, ``or``, ``not``,
``x if c else y``, ``min`` and ``max``.
"""

from __future__ import annotations

from dataclasses import dataclass

from loopwright.backends.device import Target

Formula = str

NARROW_INDEX_MACRO = "LW_NARROW_INDEX"
"""Indices are 64 bits wide. A runtime may define this macro for 32-bit ones, where every array and size fits."""


@dataclass(frozen=True, kw_only=True)
class Scalar:
    name: str
    dtype: str
    is_size: bool = False
    """Whether loop bounds, shapes or strides depend on it."""


@dataclass(frozen=True, kw_only=True)
class Array:
    name: str
    dtype: str
    shape: tuple[Formula, ...] | None
    """None where the kernel leaves the shape open, so that the caller must supply the array."""
    strides: tuple[Formula, ...] | None
    """In elements."""
    is_input: bool = False
    """Whether the kernel reads what the caller put there. An in-place argument is both input and output."""
    is_output: bool = False
    is_constant: bool = False
    """Whether it lives in constant memory."""


@dataclass(frozen=True, kw_only=True)
class Launch:
    """One run of one device function. It is skipped if any count of groups is below 1."""

    name: str
    arguments: tuple[str, ...]
    """In the function's order: names of arguments, temporaries and host loop counters (which are int32)."""
    groups: tuple[Formula, ...]
    items: tuple[int, ...]
    """The shape of a work-group, with as many axes as `groups` (one to three)."""
    local_bytes: int = 0
    private_bytes: int = 0
    """For each work-item."""
    has_barrier: bool = False


@dataclass(frozen=True, kw_only=True)
class HostLoop:
    """A sequential loop around global barriers, which the host runs: ``for counter in range(start, stop)``."""

    counter: str
    start: Formula
    stop: Formula
    body: tuple[Launch | HostLoop, ...]


@dataclass(frozen=True, kw_only=True)
class Program:
    name: str
    target: Target
    source: str
    """Stands alone: it includes no header of ours or of pyopencl."""
    arguments: tuple[Array | Scalar, ...]
    temporaries: tuple[Array, ...] = ()
    """Global scratch arrays, which the runtime allocates and need not clear."""
    launches: tuple[Launch | HostLoop, ...]
    assumptions: tuple[Formula, ...] = ()
    """Conditions on the sizes. The code is wrong where one fails, so every call checks them."""
