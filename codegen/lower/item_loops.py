"""The work-items of a group on one CPU thread, and where their variables live.

    a; barrier; b    ->    for item: a
                           for item: b

Every item reaches every barrier, and no loop that holds one has bounds that differ between items. So each stretch
between barriers becomes a loop over the items. A private variable that outlives a stretch gets a copy for each item.
"""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence

from loopwright.backends.program import WIDEST_VECTOR
from loopwright.codegen import tree as t
from loopwright.codegen.lower.symbols import Symbols
from loopwright.ir.loops import Kind
from loopwright.ir.names import identifier
from loopwright.ir.nest import Loop, Node, has_barrier, instructions
from loopwright.ir.storage import Storage

_MOST_ON_STACK = 4 << 10
_STACK_BYTES = 64 << 10
"""For one array and for all. A caller's thread may have a small stack, so the rest lie in scratch memory."""


class Items:
    """`uses(nodes)` names the variables that some code mentions."""

    def __init__(
        self,
        symbols: Symbols,
        shape: Sequence[int],
        variables: Mapping[str, Storage],
        nodes: Sequence[Node],
        uses: Callable[[Sequence[Node]], frozenset[str]],
    ) -> None:
        self._symbols, self._make, self._shape, self._uses = symbols, symbols.make, shape, uses
        self._variables = variables
        self._count = math.prod(shape)
        self._private = {name for name, v in variables.items() if v.space == "private" and self._count > 1}
        stretches = Counter(name for run in _stretches(nodes) for name in uses(run))
        self._kept = {name for name in self._private if stretches[name] > 1}

        self.slots: list[t.Slot] = []
        self.scratch_bytes = WIDEST_VECTOR  # The launch keeps a counter at the start.
        self._on_stack: set[str] = set()
        left = _STACK_BYTES
        for name, variable in sorted(variables.items(), key=lambda entry: entry[1].nbytes):
            if not variable.is_array or variable.nbytes <= min(left, _MOST_ON_STACK):
                left -= variable.nbytes
                self._on_stack.add(name)
            if name in self._kept:
                self._reserve(_copies(name), variable, self._count)
            elif name not in self._on_stack:
                self._reserve(identifier(name), variable, 1)

    def _reserve(self, name: str, variable: Storage, copies: int) -> None:
        self.slots.append(t.Slot(name, variable.real, variable.width, self.scratch_bytes))
        self.scratch_bytes += -(-copies * variable.nbytes // WIDEST_VECTOR) * WIDEST_VECTOR

    def opening(self) -> list[t.Statement]:
        """The statements that start a group."""
        single = [self._make(t.Position, Kind.ITEM, axis) for axis, length in enumerate(self._shape) if length == 1]
        shared = [name for name in self._variables if name in self._on_stack and name not in self._private]
        return [*(self._symbols.let_index(item, t.Integer(0)) for item in single), *map(self._declared, shared)]

    def each(self, run: Sequence[Node], body: list[t.Statement]) -> list[t.Statement]:
        """Have every item run the `body` of one stretch."""
        if self._count == 1 or not body:
            return body
        make, written = self._make, {name for insn in instructions(run) for name in insn.assignee_var_names()}
        before: list[t.Statement] = []
        after: list[t.Statement] = []
        for name in sorted(self._uses(run) & self._private):
            if name in self._on_stack:
                before.append(self._declared(name))
            if name in self._kept:  # A small one is copied, so that it can stay in registers.
                before.append(make(t.ItemCopy, name, _copies(name), "load" if name in self._on_stack else "point"))
                if name in self._on_stack and name in written:
                    after.append(make(t.ItemCopy, name, _copies(name), "save"))
        body = before + body + after
        for axis, length in enumerate(self._shape):
            if length > 1:
                body = [t.For(make(t.Position, Kind.ITEM, axis), t.Integer(0), t.Integer(length), body)]
        return body

    def _declared(self, name: str) -> t.Declare:
        return self._make(t.Declare, name, None)


def _copies(name: str) -> str:
    """The slot that holds every item's copy of a variable."""
    return f"lw_all_{identifier(name)}_"


def _stretches(nodes: Sequence[Node]) -> Iterator[list[Node]]:
    """The code between barriers. What lies in a loop comes twice, since it meets its own next iteration."""
    for is_synchronised, group in itertools.groupby(nodes, key=has_barrier):
        if not is_synchronised:
            yield list(group)
            continue
        for node in group:
            if isinstance(node, Loop):
                yield from list(_stretches(node.body)) * 2
