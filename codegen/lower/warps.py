"""The loops of a launch that has tensor cores or asynchronous copies."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from loopwright.codegen import tree as t
from loopwright.codegen.lower.control import Control, Scope
from loopwright.codegen.lower.expressions import Translator
from loopwright.codegen.lower.fragments import Fragments
from loopwright.codegen.passes.async_copies import Refill
from loopwright.codegen.passes.tensor_cores import Checked, Meeting
from loopwright.ir.domains import limit
from loopwright.ir.linear import Linear
from loopwright.ir.loops import Kind
from loopwright.ir.mma.products import MatrixSum
from loopwright.ir.nest import Loop, Node, instructions


class WarpControl(Control):
    def __init__(self, plain: Control, sums: Mapping[str, MatrixSum]) -> None:
        super().__init__(plain.knl, plain.domains, plain.grid, plain.symbols, plain.guards)
        self._sums = sums
        self.kinds |= dict.fromkeys(sums, Kind.PLAIN)  # Their plain form seldom runs, and is not worth unrolling.
        self._refills: dict[str, list[t.Statement]] = {}

    def _loop(self, loop: Loop, scope: Scope) -> list[t.Statement]:
        first = loop.body[0]
        if isinstance(loop, Checked):
            plain = self._block([loop.plain], replace(scope, copy_for=()))
            fragments = Fragments(self.symbols, self.domains, loop.sum, instructions(loop.body)[0], scope.context)
            return [fragments.checked(self._loop(Loop(loop.iname, loop.body), scope), plain)]
        if isinstance(first, Meeting):
            (insn,) = instructions(loop.body)
            return [Fragments(self.symbols, self.domains, self._sums[loop.iname], insn, scope.context).products()]
        if not isinstance(first, Refill):
            return super()._loop(loop, scope)
        lower, upper = self._sides(loop, scope)
        ahead = replace(scope, open=scope.open | {loop.iname}, copy_for=()).given(lower)
        copies = self._either(first.whole, first.copies, exists := ahead.given(upper), exists)
        started = [self._asynchronous(self._branch(upper, ahead, copies))] if upper else []
        self._refills[loop.iname] = fill = [*started, self.symbols.make(t.CommitCopies)]
        code, start = Translator(self.symbols, scope.context), Linear.of(limit(lower, loop.iname) if lower else 0)
        ends = code.index(start), code.index(start + (first.buffers - 1))
        return [t.For(self.symbols.name(loop.iname), *ends, fill, [1]), *super()._loop(loop, scope)]

    def _block(self, nodes: Sequence[Node], scope: Scope) -> list[t.Statement]:
        first, symbols, make = next(iter(nodes), None), self.symbols, self.symbols.make
        if not isinstance(first, Refill) or first.iname not in scope.open:
            return super()._block(nodes, scope)
        ahead, later = make(t.Name, "lw_ahead"), Linear.of(first.iname) + (first.buffers - 1)
        counters = [
            symbols.let_index(ahead, Translator(symbols, scope.context).index(later)),
            symbols.let_index(symbols.name(first.iname), ahead),
        ]
        return [
            make(t.AwaitCopies, first.buffers - 2),
            make(t.Barrier, first.fences_global),
            t.Block([*counters, *self._refills[first.iname]]),
            *super()._block(nodes[1:], scope),
        ]

    def _asynchronous(self, statement: t.Statement) -> t.Statement:
        """Stores of anything but a plain load stay as they are. They are merely made early."""
        each, storage = self._asynchronous, self.symbols.storage
        match statement:
            case t.Block(body) | t.For(body=body):
                return replace(statement, body=[*map(each, body)])
            case t.If(_, then, otherwise):
                return replace(statement, then=[*map(each, then)], otherwise=[*map(each, otherwise)])
            case t.Store(block, at, t.Load(array, source, width, _), lanes, mask) if lanes == width:
                if storage[array].space == "global" and storage[array].real == storage[block].real:
                    return self.symbols.make(t.CopyAsync, block, at, array, source, width, mask)
        return statement
