"""A schedule's loop nest, written out like Python."""

import itertools
import re
from collections.abc import Iterator, Sequence

import loopy as lp
import pymbolic.primitives as p
from loopy.kernel.data import AutoLocalInameTagBase, UnrollHintTag

from loopwright.codegen.passes.barriers import with_barriers
from loopwright.common.errors import InputError
from loopwright.ir.domains import Domains, limit, sides
from loopwright.ir.grid import Grid
from loopwright.ir.linear import Expr, Linear, signed_sum
from loopwright.ir.loops import Kind, axis_of, kind_of, loop_order, private_along
from loopwright.ir.nest import Barrier, Loop, Node, has_barrier, instructions, nest, with_tiles
from loopwright.ir.polyhedra import Region
from loopwright.ir.prepare import flattened, prepare, quiet_loopy
from loopwright.ir.statements import value_of
from loopwright.transforms.schedule import Schedule

_INDENT = "  "
_NEGATIVE = re.compile(r"\+ \(-(\d+)\)\*")
_MEANINGS = {
    Kind.UNROLLED: "unrolled",
    Kind.GROUP: "work-groups",
    Kind.ITEM: "work-items",
    Kind.JAMMED: "interleaved",
    Kind.TILE: "register tile",
    Kind.LANES: "vector lanes",
}


def loop_nest(s: Schedule) -> str:
    """The loops in the order that they run, at the sizes planned for, each with its tag in a comment."""
    with quiet_loopy():
        try:
            unit, is_typed = prepare(s._finished), True
        except InputError:  # With no dtypes, a sum cannot be written out as a loop.
            unit, is_typed = flattened(s._finished), False
        return "\n".join(_Outline(unit.default_entrypoint, s.sizes, is_typed).lines())


class _Outline:
    def __init__(self, knl: lp.LoopKernel, sizes: dict[str, int], is_typed: bool) -> None:
        self._knl, self._sizes, self._is_typed, self._domains = knl, sizes, is_typed, Domains(knl)
        order = loop_order(knl)
        along = {name: sorted(private_along(knl, name), key=order.index) for name in knl.temporary_variables}
        self._copies = {name: f"[{', '.join(loops)}]" for name, loops in along.items() if loops}

    def lines(self) -> Iterator[str]:
        for name, temporary in sorted(self._knl.temporary_variables.items()):
            if isinstance(temporary.shape, tuple) and temporary.shape:
                space = getattr(temporary.address_space, "name", "temporary").lower()
                yield f"{name} = {space}[{', '.join(map(str, temporary.shape))}]"
        yield from self._launches(nest(self._knl), (), 0)

    def _launches(self, nodes: Sequence[Node], around: tuple[str, ...], depth: int) -> Iterator[str]:
        for on_host, group in itertools.groupby(nodes, key=lambda node: has_barrier(node, only_global=True)):
            run = list(group)
            for node in run if on_host else ():
                if isinstance(node, Loop):
                    yield f"{_INDENT * depth}{self._head(node.iname, around)}  # on the host"
                    yield from self._launches(node.body, (*around, node.iname), depth + 1)
                else:
                    yield f"{_INDENT * depth}# the next launch"
            if not on_host and (insns := instructions(run)):
                if self._is_typed:
                    run = with_barriers(self._knl, self._domains, Grid(self._knl, self._domains, insns), run)
                yield from self._body(with_tiles(run), around, depth)

    def _body(self, nodes: Sequence[Node], around: tuple[str, ...], depth: int) -> Iterator[str]:
        """Group and item loops have no place in the tree. Each is shown around as much as lies wholly within it."""
        for iname in self._hardware(nodes, around):
            yield _INDENT * depth + self._head(iname, around)
            around, depth = (*around, iname), depth + 1
        for loops, run in itertools.groupby(nodes, key=lambda node: self._hardware([node], around)):
            if loops:
                yield from self._body(list(run), around, depth)
                continue
            for node in run:
                if isinstance(node, Loop):
                    yield _INDENT * depth + self._head(node.iname, around)
                    yield from self._body(node.body, (*around, node.iname), depth + 1)
                else:
                    lines = ["barrier()"] if isinstance(node, Barrier) else self._statement(node.insn)
                    yield from (_INDENT * depth + line for line in lines)

    def _hardware(self, nodes: Sequence[Node], around: tuple[str, ...]) -> list[str]:
        within = [insn.within_inames for insn in instructions(nodes)]
        shared = frozenset.intersection(*within).difference(around) if within else ()
        loops = [iname for iname in shared if kind_of(self._knl, iname).is_hardware]
        return sorted(loops, key=lambda iname: (self._tag(iname), iname))

    def _tag(self, iname: str) -> str:
        kind = kind_of(self._knl, iname)
        if kind.is_hardware:
            is_automatic = self._knl.iname_tags_of_type(iname, AutoLocalInameTagBase)
            return f"{kind.value}.{'auto' if is_automatic else axis_of(self._knl, iname)}: {_MEANINGS[kind]}"
        hints = [f"{tag}: left to the compiler" for tag in self._knl.iname_tags_of_type(iname, UnrollHintTag)]
        return f"{kind.value}: {_MEANINGS[kind]}" if kind in _MEANINGS else "".join(hints)

    def _head(self, iname: str, around: tuple[str, ...]) -> str:
        region = (self._domains.region([*around, iname]) & self._domains.assumptions).at(self._sizes)
        ends = (0, -1) if region.is_empty else region.interval(iname)
        if ends and region.without([iname]) & Region.box({iname: ends}) <= region:
            start, stop = str(ends[0]), str(ends[1] + 1)
        else:
            start, stop = (_bound(limit(side, iname)) if side else "..." for side in sides(region, iname))
        tag = self._tag(iname)
        return f"for {iname} in range({'' if start == '0' else f'{start}, '}{stop}):{'  # ' * bool(tag)}{tag}"

    def _statement(self, insn: lp.InstructionBase) -> Iterator[str]:
        """Of its conditions, those that its loops do not already ensure."""
        if isinstance(insn, lp.CInstruction):
            yield f"{insn.id}()  # C code"
            return
        region = (self._domains.region(insn.within_inames) & self._domains.assumptions).at(self._sizes)
        parts = [
            part for test in insn.predicates for part in (test.children if isinstance(test, p.LogicalAnd) else [test])
        ]
        tests = [part for part in parts if not ((known := Region.where(part)) and region <= known.at(self._sizes))]
        if tests:
            yield f"if {' and '.join(sorted(map(self._spelt, tests)))}:"
        yield f"{_INDENT * bool(tests)}{', '.join(map(self._spelt, insn.assignees))} = {self._spelt(value_of(insn))}"

    def _spelt(self, expr: Expr) -> str:
        """A temporary in a tile or a vector has a copy for each iteration, which shows as a subscript."""
        return re.sub(r"\w+", lambda word: word[0] + self._copies.get(word[0], ""), _tidy(expr))


def _bound(expr: Expr) -> str:
    """As people write one: ``min(8, n - 8*i)``."""
    if isinstance(expr, p.Min | p.Max):
        return f"{type(expr).__name__.lower()}({', '.join(sorted(map(_bound, expr.children), key=len))})"
    if isinstance(expr, p.FloorDiv):
        return f"({_bound(expr.numerator)}) // {expr.denominator}"
    form = Linear.of(expr)
    if not form.is_affine:
        return _tidy(expr)
    return signed_sum([(str(term), weight) for term, weight in form.terms], form.constant, "*")


def _tidy(expr: Expr) -> str:
    """pymbolic has no subtraction, and prints ``n + (-1)*i``."""
    return _NEGATIVE.sub(lambda found: "- " if found[1] == "1" else f"- {found[1]}*", str(expr)).replace("+ -", "- ")
