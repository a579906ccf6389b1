"""Overlap the loading of staged blocks with the work on them.

A copy into local memory becomes a load into registers, one iteration ahead, and a store from there. Its source is
never written, so this changes no value.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import loopy as lp
import pymbolic.primitives as p
from loopy.kernel.data import UnrollTag

from loopwright.backends.program import WIDEST_ACCESS
from loopwright.ir.copies import Copy, copies_in
from loopwright.ir.domains import Domains, limit, sides
from loopwright.ir.linear import Expr, Interval, Linear, names_in, substituted
from loopwright.ir.loops import Kind, kind_of, loop_order
from loopwright.ir.nest import Barrier, Loop, Node, instructions
from loopwright.ir.polyhedra import Region
from loopwright.ir.statements import Instruction, assignment
from loopwright.ir.storage import Storage
from loopwright.ir.tags import Alternating, LoadedAhead, Pipelined


def with_pipelines(knl: lp.LoopKernel, but: Collection[str] = ()) -> lp.LoopKernel:
    """Rewrite the pipelined loops of a kernel whose reductions are statements already. Two buffers are all it needs."""
    for iname in sorted(knl.all_inames().difference(but)):
        for tag in knl.iname_tags_of_type(iname, Pipelined):
            knl = _Pipeline(knl, iname).kernel(min(tag.buffers, 2))
    return knl


def _as_written(test: Expr) -> Expr:
    """Keeps a test from isl, which would restate it as a longer one."""
    return p.CommonSubexpression(test, None, p.cse_scope.EVALUATION)


def throughout(test: Expr, own: Mapping[str, Interval]) -> Linear | None:
    """A form, free of the loops `own`, that is at least zero only if `test` holds in all their iterations."""
    if not isinstance(test, p.Comparison) or test.operator not in ("<", "<=", ">", ">="):
        return None
    slack = (Linear.of(test.left) - test.right) * (1 if ">" in test.operator else -1) - ("=" not in test.operator)
    inner = Linear(tuple(pair for pair in slack.terms if names_in(pair[0]) & own.keys()))
    ends = inner.interval(own.get)
    return None if ends is None else slack - inner + ends[0]


class _Pipeline:
    def __init__(self, knl: lp.LoopKernel, iname: str) -> None:
        self.knl, self.iname, self.domains = knl, iname, Domains(knl)
        self.new_name, self.new_id = knl.get_var_name_generator(), knl.get_instruction_id_generator()
        self.order = loop_order(knl)

    def kernel(self, buffers: int) -> lp.LoopKernel:
        copies = copies_in(self.knl, self.domains, self.iname)
        stores = frozenset(copy.insn.id for copy in copies)
        temporaries = dict(self.knl.temporary_variables)
        replaced: dict[str, list[Instruction]] = {}
        loads = set()
        for copy in copies:
            block = temporaries[copy.insn.assignee_name]
            steps = [loop for loop in self.order if loop in copy.own]
            held = lp.TemporaryVariable(
                self.new_name(f"{block.name}_next"),
                block.dtype,
                shape=tuple(copy.own[loop][1] - copy.own[loop][0] + 1 for loop in steps) or (1,),
                address_space=lp.AddressSpace.PRIVATE,
            )
            element = p.Variable(held.name)[tuple((Linear.of(loop) - copy.own[loop][0]).expr for loop in steps) or (0,)]
            temporaries[held.name] = held
            temporaries[block.name] = block.tagged(Alternating(self.iname)) if buffers == 2 else block

            lower, upper = sides(self.domains.region(copy.outer | {self.iname}), self.iname)
            exists = [side.expr for side in upper]
            clear = self._statement(copy, element, 0, (), {}, copy.outer, copy.insn.depends_on)
            start = limit(lower, self.iname) if lower else 0
            first = self._loads(copy, element, exists, start, copy.outer, {clear.id})
            inside = copy.outer | {self.iname}
            later = self._loads(copy, element, exists, p.Variable(self.iname) + 1, inside, stores)
            tests = self._tests(copy)[1]
            store = self._statement(copy, copy.insn.assignee, element, tests, {}, inside, {first[-1].id})
            replaced[copy.insn.id] = [clear, *first, store.copy(id=copy.insn.id), *later]
            loads.add(later[-1].id)

        insns = []
        for insn in self.knl.instructions:
            waits = insn.depends_on | loads if insn.depends_on & stores else insn.depends_on
            insns += replaced.get(insn.id) or [insn.copy(depends_on=waits)]
        read = frozenset().union(*(copy.insn.read_dependency_names() for copy in copies))
        args = [a.tagged(LoadedAhead()) if a.name in read and hasattr(a, "shape") else a for a in self.knl.args]
        return self.knl.copy(args=args, instructions=insns, temporary_variables=temporaries)

    def _tests(self, copy: Copy) -> tuple[list[Expr], list[Expr], list[Expr]]:
        """What holds where a block is whole, the tests that even a whole block needs, and those that it does not."""
        whole, always, at_edges = [], [], []
        known = self.domains.region(copy.insn.within_inames) & self.domains.assumptions
        for test in sorted(copy.insn.predicates, key=str):
            least = throughout(test, copy.own)
            sufficient = test if least is None else p.Comparison(least.expr, ">=", 0)
            if (region := Region.where(sufficient)) and known <= region:
                continue
            if names_in(test) <= copy.own.keys():
                always.append(_as_written(test))
            else:
                whole.append(sufficient)
                at_edges.append(test)
        return whole, always, at_edges

    def _loads(
        self, copy: Copy, element: Expr, exists: Sequence[Expr], at: Expr, loops: frozenset[str], after: Collection[str]
    ) -> list[lp.Assignment]:
        """Load the block of iteration `at`: with tests if it hangs over an edge, and else without."""
        whole, always, at_edges = self._tests(copy)
        partial = [_as_written(test) for test in (p.LogicalNot(p.LogicalAnd(tuple(whole))), *at_edges)]
        insns = []
        for tests in [partial, whole] if whole else [whole]:
            tests = [*exists, *always, *tests]
            insns.append(self._statement(copy, element, copy.insn.expression, tests, {self.iname: at}, loops, after))
            after = {insns[-1].id}
        return insns

    def _statement(
        self,
        copy: Copy,
        target: Expr,
        source: Expr,
        tests: Sequence[Expr],
        values: Mapping[str, Expr],
        loops: frozenset[str],
        after: Collection[str],
    ) -> lp.Assignment:
        """An assignment inside `loops` and twins of the copy's own, which are unrolled."""
        twins = {loop: self.new_name(loop) for loop in self.order if loop in copy.own}
        for loop, twin in twins.items():
            knl = self.knl.copy(domains=[*self.knl.domains, Region.box({twin: copy.own[loop]}).to_domain([twin])])
            tags = frozenset([UnrollTag()]) if kind_of(knl, loop) is Kind.PLAIN else knl.inames[loop].tags
            self.knl = knl.copy(inames={**knl.inames, twin: knl.inames[twin].copy(tags=tags)})
        self.knl = self.knl.copy(loop_priority=self.knl.loop_priority | {tuple(twins.values())})
        values = {**values, **{loop: p.Variable(twin) for loop, twin in twins.items()}}
        target, source, *tests = (substituted(expr, values) for expr in (target, source, *tests))
        insn = assignment(target, source, tests, self.new_id(copy.insn.id))
        inames = loops | {twins.get(loop, loop) for loop in copy.own}
        return insn.copy(within_inames=inames, depends_on=frozenset(after), depends_on_is_final=True)


def _alternation(knl: lp.LoopKernel, name: str) -> Alternating | None:
    variable = knl.temporary_variables.get(name)
    return next(iter(variable.tags_of_type(Alternating)), None) if variable else None


def with_further_buffers(knl: lp.LoopKernel, variables: Mapping[str, Storage]) -> dict[str, Storage]:
    widened = dict(variables)
    for name, variable in variables.items():
        if turns := _alternation(knl, name):
            unit = max(1, WIDEST_ACCESS // variable.dtype.itemsize)
            count = -(-variable.count // unit) * unit
            offset = variable.offset + Linear.of(p.Remainder(p.Variable(turns.iname), turns.buffers)) * count
            widened[name] = replace(variable, offset=offset, count=turns.buffers * count)
    return widened


def with_fewer_barriers(knl: lp.LoopKernel, nodes: Sequence[Node]) -> list[Node]:
    """Take the barrier between iterations out of each loop whose items share nothing but alternating blocks.

    An item may then store the next block while others still read this one. It cannot come to the block after that
    until all have passed the barrier that follows the stores.
    """
    done: list[Node] = []
    for node in nodes:
        if isinstance(node, Loop):
            node = Loop(node.iname, with_fewer_barriers(knl, node.body))
            written = {name for insn in instructions(node.body) for name in insn.assignee_var_names()}
            shared = {name for name in written if knl.get_var_descriptor(name).address_space != lp.AddressSpace.PRIVATE}
            first, *rest = node.body
            is_implied = isinstance(first, Barrier) and first.insn is None and any(isinstance(n, Barrier) for n in rest)
            if is_implied and {_alternation(knl, name) for name in shared} == {Alternating(node.iname)}:
                done.append(first)
                node = Loop(node.iname, rest)
        done.append(node)
    return done
