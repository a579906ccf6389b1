"""The loops and tests of one launch.

Tests are hoisted as far out as they can go, but never around a barrier: every work-item reaches every barrier, which
also keeps clear of the conditional barriers that PoCL miscompiles. Where a tile may hang over the edge of its loops,
the code is emitted twice: without tests for whole tiles, and with them for the rest.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import loopy as lp
import pymbolic.primitives as p
from loopy.kernel.data import UnrollHintTag

from loopwright.codegen import tree as t
from loopwright.codegen.lower.assignments import Edge, statement
from loopwright.codegen.lower.expressions import Translator
from loopwright.codegen.lower.guards import Guard
from loopwright.codegen.lower.symbols import LaneLoop, Symbols
from loopwright.common.errors import BuildError
from loopwright.ir.domains import Domains, limit, sides
from loopwright.ir.grid import Grid
from loopwright.ir.linear import Linear, names_in
from loopwright.ir.loops import Kind, kind_of
from loopwright.ir.nest import Barrier, Loop, Node, Statement, has_barrier, instructions, walk
from loopwright.ir.polyhedra import Condition, Region
from loopwright.ir.storage import lanes_of
from loopwright.ir.tags import PerLane

_UNROLLED = (Kind.UNROLLED, Kind.TILE, Kind.LANES)

Frame = Callable[[Sequence[Node], list[t.Statement]], list[t.Statement]]
"""Takes a stretch of code between barriers and its statements, and gives those that run it for all work-items."""


@dataclass(frozen=True)
class Scope:
    """A point in the code."""

    context: Region
    """What holds here."""
    open: frozenset[str]
    """The loops whose counters have a value here."""
    tested: frozenset[Condition] = frozenset()
    slabs: frozenset[str] = frozenset()
    """Open loops whose first or last iterations have yet to be told apart."""
    copy_for: tuple[bool, ...] = (True, False)
    """Which edges are still worth a second copy: of vectors (True), and of other tiles (False)."""
    lanes: LaneLoop | None = None
    frame: Frame | None = None
    """Set outside the loops over work-items, on a target that has them."""
    _remaining: dict[int, list[Condition]] = field(default_factory=dict, init=False)

    def remaining(self, region: Region) -> list[Condition]:
        if id(region) not in self._remaining:
            self._remaining[id(region)] = [c for c in region.conditions(self.context) if c not in self.tested]
        return self._remaining[id(region)]

    def given(self, conditions: Sequence[Condition]) -> Scope:
        context = Region.all_of([self.context, *(condition.region for condition in conditions)])
        return replace(self, context=context, tested=self.tested.union(conditions))


class Control:
    def __init__(
        self, knl: lp.LoopKernel, domains: Domains, grid: Grid, symbols: Symbols, guards: Mapping[str, Guard]
    ) -> None:
        self.knl, self.domains, self.grid, self.symbols, self.guards = knl, domains, grid, symbols, guards
        self.kinds = {iname: kind_of(knl, iname) for iname in domains.inames}

    def body(self, nodes: Sequence[Node], host_loops: frozenset[str], frame: Frame | None = None) -> list[t.Statement]:
        inames = frozenset(self.grid.axes)
        scope = Scope(self.grid.context, inames | host_loops, slabs=self._with_slabs(inames), frame=frame)
        return self._block(nodes, scope)

    def _with_slabs(self, inames: frozenset[str]) -> frozenset[str]:
        return frozenset(iname for iname in inames if any(self.knl.iname_slab_increments.get(iname, ())))

    def _block(self, nodes: Sequence[Node], scope: Scope) -> list[t.Statement]:
        done: list[t.Statement] = []
        for is_synchronised, group in itertools.groupby(nodes, key=has_barrier):
            run = list(group)
            if not is_synchronised:
                if scope.frame:
                    done += scope.frame(run, self._copies(run, replace(scope, frame=None)))
                else:
                    done += self._copies(run, scope)
                continue
            for node in run:
                if isinstance(node, Barrier):
                    done.append(self.symbols.make(t.Barrier, node.fences_global))
                elif isinstance(node, Loop):
                    done += self._loop(node, scope)
        return done

    def _copies(self, run: list[Node], scope: Scope) -> list[t.Statement]:
        """Emit barrier-free code, twice over where one copy can do without some tests."""
        run = [node for node in run if not all(self._is_idle(insn, scope) for insn in instructions([node]))]
        if scope.slabs and run:
            iname = min(scope.slabs)
            rest = replace(scope, slabs=scope.slabs - {iname})
            return self._either(self._bulk(iname, run, scope), run, rest, rest)
        for of_lanes in scope.copy_for:
            whole = [self._whole_tiles(node, scope, of_lanes) for node in run]
            tests = list(dict.fromkeys(itertools.chain(*whole)))
            if tests and not scope.given(tests).context.is_empty:
                first, last = (
                    next(at for at in order if whole[at]) for order in (range(len(run)), range(len(run))[::-1])
                )
                edge = replace(scope, copy_for=() if of_lanes else scope.copy_for[:-1])
                middle = self._either(tests, run[first : last + 1], scope, edge)
                return self._copies(run[:first], scope) + middle + self._copies(run[last + 1 :], scope)
        return self._hoisted(run, scope)

    def _is_idle(self, insn: lp.InstructionBase, scope: Scope) -> bool:
        return (self.guards[insn.id].region & scope.context).is_empty

    def _either(self, tests: list[Condition], run: list[Node], inside: Scope, outside: Scope) -> list[t.Statement]:
        where = Region.all_of(test.region for test in tests)
        if (inside.context & where).is_empty or inside.context <= where:
            return self._copies(run, inside.given(tests) if inside.context <= where else outside)
        tests = where.conditions(inside.context) + [test for test in tests if test.slack is None]
        if len(tests) == 1 and tests[0].slack is not None:
            outside = outside.given([Condition.at_least_zero(tests[0].slack * -1 - 1)])
        fast, slow = self._copies(run, inside.given(tests)), self._copies(run, outside)
        return fast if fast == slow else [self._branch(tests, inside, fast, slow)]

    def _bulk(self, iname: str, run: list[Node], scope: Scope) -> list[Condition]:
        """Tests for the iterations of a loop that lie between its slabs."""
        around = frozenset.intersection(*(insn.within_inames for insn in instructions(run))) & scope.open
        outer = {other for other in around if self.kinds[other] is not Kind.ITEM}
        ends = sides(self.domains.region(outer | {iname}), iname)
        return [
            Condition.at_least_zero(side.slack - abs(side.slack.weight(iname)) * depth)
            for depth, group in zip(self.knl.iname_slab_increments[iname], ends, strict=True)
            for side in group
            if depth and side.slack
        ]

    def _whole_tiles(self, node: Node, scope: Scope, of_lanes: bool) -> list[Condition]:
        """Tests, on open loops only, under which the tiles inside `node` need none of their own."""
        found = []
        for insn in instructions([node]):
            guard = self.guards[insn.id]
            tiles = {iname for iname in insn.within_inames - scope.open if self.kinds[iname] in _UNROLLED}
            for condition in (
                c for region in (guard.region, *guard.branches) if tiles for c in scope.remaining(region)
            ):
                slack, inner = condition.slack, condition.names & tiles
                if not slack or not inner or not condition.names <= self.symbols.indices:
                    continue
                if any(names_in(term) & inner for term, _ in slack.terms if not isinstance(term, p.Variable)):
                    continue
                outer = (condition.names & self.domains.inames) - inner
                if not outer or not outer <= scope.open or any(self.kinds[i] is Kind.LANES for i in inner) != of_lanes:
                    continue
                corner = {i: ends[slack.weight(i) < 0] for i in inner if (ends := self.domains.interval(i))}
                if len(corner) == len(inner):
                    worst = Condition.at_least_zero(slack.substituted(corner))
                    if not scope.context <= worst.region and not (scope.context & worst.region).is_empty:
                        found.append(worst)
        return found

    def _shared_tests(self, node: Node, scope: Scope) -> list[Condition]:
        """The tests that can be made here, and that every statement in `node` needs."""
        each = [self._needs(insn, scope) for insn in instructions([node])]
        ready = [c for c in each[0] if self._loops_of(c) <= scope.open and not self._per_lane(c)]
        return [condition for condition in ready if all(condition in others for others in each)]

    def _hoisted(self, run: list[Node], scope: Scope) -> list[t.Statement]:
        tests = [self._shared_tests(node, scope) for node in run]
        done: list[t.Statement] = []
        start = 0
        while start < len(run):
            shared, stop, node = tests[start], start + 1, run[start]
            while stop < len(run) and (fewer := [condition for condition in shared if condition in tests[stop]]):
                shared, stop = fewer, stop + 1
            if shared:
                inner = self._hoisted(run[start:stop], scope.given(shared))
                done.append(self._branch(shared, scope, inner))
            elif isinstance(node, Loop):
                done += self._loop(node, scope)
            elif isinstance(node, Statement):
                guard = self.guards[node.insn.id]
                masks = scope.remaining(guard.region)
                own = [*(condition.expr for condition in masks), *guard.predicates]
                edge = self._edge(node.insn, scope) if masks and not guard.predicates else Edge()
                done += statement(self.symbols, node.insn, own, scope.context, scope.lanes, edge)
            start = stop
        return done

    def _loops_of(self, condition: Condition) -> frozenset[str]:
        """With those whose iterations each have a copy of a variable that it reads."""
        copies = (self.symbols.storage[name].offset.names for name in condition.names & self.symbols.storage.keys())
        return condition.names.union(*copies) & self.domains.inames

    def _edge(self, insn: lp.InstructionBase, scope: Scope) -> Edge:
        """What is known of the lanes that a statement's region leaves idle."""
        region, has_busy_lane = self.guards[insn.id].region, self._busy.get(insn.id)
        temporary = self.knl.temporary_variables.get(insn.assignee_name) if isinstance(insn, lp.Assignment) else None
        is_spare = False
        if temporary and PerLane() in temporary.tags:
            is_spare = self.domains.region(self._around[temporary.name]) & scope.context <= region
        return Edge(has_busy_lane is not None and scope.context <= has_busy_lane, is_spare)

    @cached_property
    def _around(self) -> dict[str, frozenset[str]]:
        """For each variable, the loops that hold all its uses."""
        found: dict[str, frozenset[str]] = {}
        for insn in self.knl.instructions:
            for name in insn.dependency_names():
                found[name] = found.get(name, insn.within_inames) & insn.within_inames
        return found

    @cached_property
    def _busy(self) -> dict[str, Region]:
        """For each statement in a marked vector loop, where some lane runs it."""
        found = {}
        for id_, guard in self.guards.items():
            lanes = [iname for iname in self.knl.id_to_insn[id_].within_inames if self.kinds[iname] is Kind.LANES]
            if any(PerLane() in self.knl.inames[iname].tags for iname in lanes):
                found[id_] = guard.region.without(lanes)
        return found

    def _needs(self, insn: lp.InstructionBase, scope: Scope) -> list[Condition]:
        own = scope.remaining(self.guards[insn.id].region)
        busy = scope.remaining(self._busy[insn.id]) if insn.id in self._busy else ()
        switches = (c for c in self.guards[insn.id].switches if c not in scope.tested)
        return [*switches, *own, *(c for c in busy if c not in own and c.slack and c.slack.is_affine)]

    def _per_lane(self, condition: Condition) -> bool:
        return any(self.symbols.storage[name].width > 1 for name in condition.names & self.symbols.storage.keys())

    def _branch(self, conditions: Sequence[Condition], scope: Scope, *bodies: list[t.Statement]) -> t.Statement:
        code, make = Translator(self.symbols, scope.context), self.symbols.make

        def lowered(condition: Condition) -> t.Expression:
            if condition.slack and not condition.slack.is_affine:
                # As an index, since a division of computed bounds would otherwise need statements of its own.
                return make(t.Compare, ">=", code.index(condition.slack), code.index(0))
            node = code.condition(condition.expr).node
            return make(t.Group, node) if isinstance(node, t.Compare) and not condition.slack else node

        branch = t.If(make(t.All, tuple(map(lowered, conditions))), bodies[0], bodies[1] if bodies[1:] else ())
        return t.Block([*code.reals.body, branch]) if code.reals.body else branch

    def _loop(self, loop: Loop, scope: Scope) -> list[t.Statement]:
        iname, kind, name = loop.iname, self.kinds[loop.iname], self.symbols.name(loop.iname)
        if kind is Kind.LANES:
            return self._lanes(loop, scope)
        lower, upper = self._sides(loop, scope)
        if not lower or not upper:
            return self._block([node for node in walk(loop.body) if isinstance(node, Barrier)][:1], scope)
        code = Translator(self.symbols, scope.context)
        start, stop = code.index(limit(lower, iname)), code.index(limit(upper, iname))
        inner = replace(scope, open=scope.open | {iname}, slabs=scope.slabs | self._with_slabs(frozenset([iname])))
        if has_barrier(loop) and not scope.context <= Region.all_of(c.region for c in lower + upper).without([iname]):
            # A loop that may be empty would put its barriers under a condition. This one runs at least once.
            body = self._block(loop.body, inner.given(lower))
            return [t.Block([self.symbols.let_index(name, start, is_constant=False), t.DoWhile(name, stop, body)])]
        inner = inner.given(lower + upper)
        hints = self.knl.iname_tags_of_type(iname, UnrollHintTag)
        counts = [hint.value for hint in hints] or [None] * (kind in _UNROLLED)
        length = self.domains.length(iname) if counts else None
        if whole := self._whole_vectors(loop, inner):
            starts, ends = ([c for c in whole if c.slack and c.slack.weight(iname) * sign > 0] for sign in (1, -1))
            last = edge = replace(inner, copy_for=())
            if len(whole) == 1 and ends and ends[0].slack:
                last = edge.given([Condition.at_least_zero(ends[0].slack * -1 - 1)])
            bulk, rest = self._block(loop.body, inner.given(whole)), self._block(loop.body, last)
            loops = [t.For(name, None, code.index(limit([*upper, *ends], iname)), bulk, counts, length)]
            if starts:
                head = code.index(p.Min((limit(starts, iname), limit(upper, iname))))
                loops.insert(0, t.For(name, None, head, rest))
            counter = self.symbols.let_index(name, start, is_constant=False)
            return [t.Block([counter, *loops, *[t.For(name, None, stop, rest)] * bool(ends)])]
        body = self._block(loop.body, inner)
        return [t.For(name, start, stop, body, counts, length)] if body else []

    def _whole_vectors(self, loop: Loop, scope: Scope) -> list[Condition]:
        """The bounds of an innermost loop within which its vectors need no mask, if that is all that they depend on.

        The rest then gets loops of its own. As a branch in the same loop, masked code takes registers from the bulk.
        """
        inside = [node.iname for node in walk(loop.body) if isinstance(node, Loop)]
        if self.kinds[loop.iname] is not Kind.PLAIN or any(self.kinds[iname] not in _UNROLLED for iname in inside):
            return []
        if has_barrier(loop) or scope.slabs or True not in scope.copy_for:
            return []
        tests = [test for node in loop.body for test in self._whole_tiles(node, scope, True)]
        needed = Region.all_of(test.region for test in tests).conditions(scope.context) if tests else []
        if not all(c.slack and c.slack.is_affine and c.slack.weight(loop.iname) for c in needed):
            return []
        return [] if scope.given(needed).context.is_empty else needed

    def _sides(self, loop: Loop, scope: Scope) -> tuple[list[Condition], list[Condition]]:
        """The bounds of a loop. There are none if it never runs here."""
        iname, insns = loop.iname, instructions(loop.body)
        if self.kinds[iname] in _UNROLLED and self.domains.interval(iname) and insns:
            # Constant bounds, so that the tile's variables stay in registers.
            spans = [(self.guards[insn.id].region & scope.context).interval(iname) for insn in insns]
            ends = [end for span in spans if span for end in span]
            if not ends:
                return [], []
            counter = Linear.of(iname)
            return [Condition.at_least_zero(counter - min(ends))], [Condition.at_least_zero(counter * -1 + max(ends))]
        around = frozenset.intersection(scope.open, *(insn.within_inames for insn in insns))
        if has_barrier(loop):
            around = frozenset(other for other in around if self.kinds[other] is not Kind.ITEM)
        region = self.domains.region(around | {iname})
        computed = sorted(region.names & self.knl.temporary_variables.keys())
        if computed and has_barrier(loop):
            raise BuildError(f"loop {iname} holds a barrier, so its bounds cannot depend on the data ({computed[0]})")
        if not has_barrier(loop):
            # A test that every statement makes on this counter is as good as a bound.
            inner = self._shared_tests(loop, replace(scope, open=scope.open | {iname}))
            region = Region.all_of([region, *(c.region for c in inner if c.slack and c.slack.is_affine)])
        if (region & scope.context).is_empty:
            return [], []
        needed = [c for c in region.hull().conditions(scope.context) if c.slack and c.slack.weight(iname)]
        lower, upper = ([c for c in needed if c.slack and c.slack.weight(iname) * sign > 0] for sign in (1, -1))
        if not lower or not upper:
            raise BuildError(f"loop {iname} has no {'upper' if lower else 'lower'} bound")
        return lower, upper

    def _lanes(self, loop: Loop, scope: Scope) -> list[t.Statement]:
        if inner := next((node for node in loop.body if isinstance(node, Loop)), None):
            if self.kinds[inner.iname] is Kind.LANES:
                raise BuildError(f"the nested loops {loop.iname} and {inner.iname} are both vector loops")
            raise BuildError(f"the bounds of loop {inner.iname} differ between the lanes of {loop.iname}")
        first, width = lanes_of(self.domains, loop.iname)
        context = scope.context & Region.box({loop.iname: (first, first + width - 1)})
        return self._hoisted(loop.body, replace(scope, context=context, lanes=LaneLoop(loop.iname, first, width)))
