"""The work-items of a group on one CPU thread, and where their variables live.

    a; barrier; b    ->    for item: a
                           for item: b

Every item reaches every barrier, and no loop that holds one has bounds that differ between items. So each stretch
between barriers becomes a loop over the items. A private variable that outlives a stretch gets a copy for each item.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from loopwright.backends.program import WIDEST_VECTOR
from loopwright.codegen.lower.expressions import indented
from loopwright.codegen.printers.base import INDEX
from loopwright.codegen.printers.c import C
from loopwright.ir.loops import Kind
from loopwright.ir.names import identifier
from loopwright.ir.nest import Loop, Node, has_barrier
from loopwright.ir.storage import Storage

_MOST_ON_STACK = 4 << 10
_STACK_BYTES = 64 << 10
"""For one array and for all. A caller's thread may have a small stack, so the rest lie in scratch memory."""


class Slot(NamedTuple):
    """An array in a thread's scratch memory."""

    name: str
    type: str
    offset: int


class Items:
    """`uses(nodes)` names the variables that some code mentions."""

    def __init__(
        self,
        dialect: C,
        shape: Sequence[int],
        variables: Mapping[str, Storage],
        nodes: Sequence[Node],
        uses: Callable[[Sequence[Node]], frozenset[str]],
    ) -> None:
        self._dialect, self._shape, self._uses = dialect, shape, uses
        self._variables = variables
        self._count = math.prod(shape)
        self._private = {name for name, v in variables.items() if v.space == "private" and self._count > 1}
        stretches = Counter(name for run in _stretches(nodes) for name in uses(run))
        self._kept = {name for name in self._private if stretches[name] > 1}

        self.slots: list[Slot] = []
        self.scratch_bytes = WIDEST_VECTOR  # The launch keeps a counter at the start.
        self._on_stack: set[str] = set()
        left = _STACK_BYTES
        for name, variable in sorted(variables.items(), key=lambda entry: entry[1].nbytes):
            if not variable.is_array or variable.nbytes <= min(left, _MOST_ON_STACK):
                left -= variable.nbytes
                self._on_stack.add(name)
            if name in self._kept:
                self._reserve(f"lw_all_{identifier(name)}_", variable, self._count)
            elif name not in self._on_stack:
                self._reserve(identifier(name), variable, 1)

    def _reserve(self, name: str, variable: Storage, copies: int) -> None:
        self.slots.append(Slot(name, self._dialect.type(variable.real, variable.width), self.scratch_bytes))
        self.scratch_bytes += -(-copies * variable.nbytes // WIDEST_VECTOR) * WIDEST_VECTOR

    def opening(self) -> list[str]:
        """The lines that start a group."""
        lines = [f"const {INDEX} {self._id(axis)} = 0;" for axis, length in enumerate(self._shape) if length == 1]
        return lines + [line for name in self._variables if name not in self._private for line in self._declared(name)]

    def each(self, run: Sequence[Node], written: frozenset[str], lines: list[str]) -> list[str]:
        """Have every item run the `lines` of one stretch."""
        if self._count == 1 or not lines:
            return lines
        before, after = [], []
        for name in sorted(self._uses(run) & self._private):
            variable, own = self._variables[name], identifier(name)
            if name not in self._kept:
                before += self._declared(name)
            elif name not in self._on_stack:
                before.append(f"{self._dialect.type(variable.real, variable.width)} *const {own} = {self._copy(name)};")
            else:  # A copy can stay in registers.
                before.append(self._dialect.declare(variable, own, None))
                before.append(f"__builtin_memcpy(&{own}, {self._copy(name)}, sizeof {own});")
                after += [f"__builtin_memcpy({self._copy(name)}, &{own}, sizeof {own});"] * (name in written)
        return self._for_each(before + lines + after)

    def _id(self, axis: int) -> str:
        return self._dialect.position(Kind.ITEM, axis)

    def _declared(self, name: str) -> list[str]:
        return [self._dialect.declare(self._variables[name], identifier(name), None)] * (name in self._on_stack)

    def _copy(self, name: str) -> str:
        """A pointer to the current item's copy."""
        variable = self._variables[name]
        length = variable.count * variable.parts
        steps = [f"{length * math.prod(self._shape[:axis])} * {self._id(axis)}" for axis in range(len(self._shape))]
        return f"lw_all_{identifier(name)}_ + {' + '.join(steps)}"

    def _for_each(self, lines: list[str]) -> list[str]:
        for axis, length in enumerate(self._shape):
            if length > 1:
                item = self._id(axis)
                lines = [f"for ({INDEX} {item} = 0; {item} < {length}; ++{item}) {{", *indented(lines), "}"]
        return lines


def _stretches(nodes: Sequence[Node]) -> Iterator[list[Node]]:
    """The code between barriers. What lies in a loop comes twice, since it meets its own next iteration."""
    for is_synchronised, group in itertools.groupby(nodes, key=has_barrier):
        if not is_synchronised:
            yield list(group)
            continue
        for node in group:
            if isinstance(node, Loop):
                yield from list(_stretches(node.body)) * 2
