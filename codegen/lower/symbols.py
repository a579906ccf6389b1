"""What the statements of one launch can refer to."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from pytools import memoize_method

from loopwright.codegen import tree as t
from loopwright.ir.names import identifier
from loopwright.ir.storage import Storage
from loopwright.ir.value_types import Types


@dataclass(frozen=True)
class LaneLoop:
    iname: str
    first: int
    width: int


@dataclass(frozen=True, kw_only=True)
class Symbols:
    """The names that the statements of one launch can use."""

    make: t.Nodes
    features: t.Features
    storage: Mapping[str, Storage]
    indices: frozenset[str]
    """Loop counters, sizes and work-item ids, which are all declared with the index type."""
    index_dtype: np.dtype
    """Their type where they serve as values."""
    types: Types
    has_wide_loops: bool
    """Whether the loops themselves need 64 bits, and not only a condition with a large number in it."""

    @cached_property
    def has_wide_sizes(self) -> bool:
        return any(storage.dtype.itemsize == 8 for name, storage in self.storage.items() if name in self.indices)

    @cached_property
    def vectors(self) -> frozenset[str]:
        """The variables that hold a copy for each lane."""
        return frozenset(name for name, storage in self.storage.items() if storage.width > 1)

    @memoize_method
    def varying_along(self, lane: str) -> frozenset[str]:
        """The counter of a lane loop, and the variables that have a copy for each of its iterations."""
        return self.vectors.union([lane], (name for name, each in self.storage.items() if lane in each.offset.names))

    def name(self, name: str) -> t.Name:
        return self.make(t.Name, identifier(name))

    def let_index(self, name: t.Expression, value: t.Expression, *, is_constant: bool = True) -> t.Let:
        return self.make(t.Let, self.make(t.Type, None, 1), name, value, is_constant)

    def as_index(self, value: t.Expression) -> t.Cast:
        return self.make(t.Cast, self.make(t.Type, None, 1), value)
