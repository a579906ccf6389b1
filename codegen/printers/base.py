"""What differs between the target languages. Everything else in the generator is shared."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from loopwright.backends.device import Target
from loopwright.ir.loops import Kind
from loopwright.ir.storage import Storage

INDEX = "lw_index"
"""The type of loop counters, sizes and addresses."""


class Dialect(ABC):
    """Spells one source file. A `width` of 1 means a scalar. A vector condition, or mask, has int32 lanes of -1 or 0.

    Texts handed in as operands are already parenthesised where they need to be.
    """

    target: Target
    has_shuffles = False
    has_vector_registers = True
    """Whether the order of a register tile matters, and lanes can be picked from whole vectors at little cost."""
    division_traps = False
    """Whether dividing an integer by zero ends the process."""
    size_prefix = "lw_"
    """Goes before a size's name to name its parameter."""

    def __init__(self) -> None:
        self._helpers: dict[str, str] = {}

    def helper(self, name: str, definition: str) -> str:
        """Put a definition at the top of the file, once, and return its name."""
        self._helpers.setdefault(name, definition.strip("\n"))
        return name

    def preamble(self, tag: str, text: str) -> None:
        self.helper(f"preamble {tag}", text)

    def helpers(self) -> list[str]:
        return list(self._helpers.values())

    def begin(self, variables: Mapping[str, Storage], resident_groups: int, ahead: frozenset[str]) -> None:  # noqa: B027
        """Start on a device function that has these variables. The loads of those in `ahead` must not be put off."""

    def size(self, name: str, parameter: str) -> str:
        """The value of a size, which the function is handed as `parameter`."""
        return parameter

    def assumed(self, conditions: Sequence[str]) -> list[str]:
        """Statements that tell the compiler what holds."""
        return []

    def unroll(self, count: int | None, length: int | None) -> list[str]:
        """Ask for `count` copies of a loop's body, or with None for all. It has at most `length` iterations."""
        return [f"#pragma unroll {count or ''}".strip()]

    def local_bytes(self, variables: Sequence[Storage]) -> int:
        return sum(variable.nbytes for variable in variables if variable.space == "local")

    def table(self, storage: Storage, name: str, initial: str | None) -> None:
        """Make a read-only variable with these values known to the current function."""
        self.helper(f"table {name}", self.declare(storage, name, initial))

    def source(self, functions: Sequence[str]) -> str:
        return "\n\n".join([*self.helpers(), *functions]) + "\n"

    def index_function(self, name: str) -> str:
        """``min``, ``max``, ``floor_div`` or ``floor_mod`` on two indices."""
        body = {
            "min": "a < b ? a : b",
            "max": "a > b ? a : b",
            "floor_div": "a / b - (a % b != 0 && (a < 0) != (b < 0))",
            "floor_mod": "a % b + (a % b != 0 && (a < 0) != (b < 0) ? b : 0)",
        }[name]
        return self.function(f"lw_{name}", INDEX, f"{INDEX} a, {INDEX} b", f"return {body};")

    def function(self, name: str, result: str, parameters: str, *body: str) -> str:
        lines = "".join(f"  {line}\n" for line in body)
        return self.helper(name, f"{self.inline} {result} {name}({parameters})\n{{\n{lines}}}")

    inline = "static inline"

    @abstractmethod
    def type(self, dtype: np.dtype, width: int = 1) -> str: ...

    @abstractmethod
    def convert(self, text: str, dtype: np.dtype, width: int) -> str:
        """Convert each lane of a vector."""

    @abstractmethod
    def vector(self, lanes: Sequence[str], dtype: np.dtype, width: int) -> str:
        """A vector of `width` scalars, or of one scalar repeated."""

    @abstractmethod
    def lane(self, text: str, number: int) -> str: ...

    @abstractmethod
    def mask(self, comparison: str, dtype: np.dtype, width: int) -> str:
        """The mask for a comparison between vectors of `dtype`."""

    @abstractmethod
    def any(self, mask: str, width: int) -> str: ...

    @abstractmethod
    def select(self, mask: str, then: str, otherwise: str, dtype: np.dtype, width: int) -> str: ...

    @abstractmethod
    def call(self, name: str, arguments: Sequence[str], dtype: np.dtype, width: int) -> str:
        """A function of OpenCL's maths library, on arguments that all have this type and width."""

    @abstractmethod
    def load(self, storage: Storage, at: str, width: int, mask: str | None = None, alignment: int = 1) -> str:
        """Read `width` adjacent reals, zero where masked off. Half comes back as float32.

        `at` is known to be a multiple of `alignment`.
        """

    @abstractmethod
    def store(
        self, storage: Storage, at: str, text: str, width: int, mask: str | None = None, alignment: int = 1
    ) -> str:
        """The statement that writes `width` adjacent reals."""

    @abstractmethod
    def atomic_add(self, storage: Storage, at: str, text: str) -> str | None:
        """The statement that adds to one real atomically, or None if the target has no such instruction."""

    @abstractmethod
    def atomic_update(self, storage: Storage, at: str, update: Callable[[str], tuple[list[str], str]]) -> list[str]:
        """A compare-and-swap loop. `update` maps the old value to some statements and the new value."""

    @abstractmethod
    def position(self, kind: Kind, axis: int) -> str:
        """The id of the group, or of the item in its group."""

    @abstractmethod
    def barrier(self, fences_global: bool) -> str: ...

    @abstractmethod
    def parameter(self, storage: Storage, name: str, is_written: bool) -> str:
        """With no parentheses. A complex scalar is a pair with members x and y."""

    @abstractmethod
    def declare(self, storage: Storage, name: str, initial: str | None) -> str:
        """A private or local variable, or a constant table at file scope."""

    @abstractmethod
    def kernel(self, name: str, parameters: Sequence[str], items: Sequence[int], body: Sequence[str]) -> str:
        """One device function, of the form ``... void NAME(parameters)\\n{ body }``."""
