"""Take some of a kernel's loops apart into statements that each have their own iterations."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING

import loopy as lp
import pymbolic.primitives as p

from loopwright.common.errors import IllegalStep, StepError
from loopwright.ir.interface import size_names
from loopwright.ir.linear import Expr, Linear, names_in, substituted
from loopwright.ir.loops import Kind, kind_of
from loopwright.ir.nest import Barrier, Loop, Node, Statement, nest, walk
from loopwright.ir.polyhedra import Region
from loopwright.ir.statements import Instruction, all_loops, operands
from loopwright.transforms.kernel import summed_loops
from loopwright.transforms.legality.timeline import Timeline

if TYPE_CHECKING:
    from loopwright.transforms.schedule import Schedule


@dataclass(frozen=True, eq=False)
class Piece:
    """A statement, or some of its iterations, on the way to new loops."""

    insn: Instruction
    """In terms of its old loops, and without the conditions that `points` has taken in."""
    path: tuple[str, ...]
    """The new loops around it, outermost first."""
    points: Region
    values: Mapping[str, Expr] = field(default_factory=dict)
    """What stands for its old loops, where that is not a loop of the same name."""

    def moved(self, values: Mapping[str, Expr], path: Sequence[str] | None = None) -> Piece:
        """With `values` in place of some of its loops."""
        earlier = {name: Linear.of(substituted(value, values)).expr for name, value in self.values.items()}
        path = self.path if path is None else tuple(path)
        return Piece(self.insn, path, self.points.substituted(values), {**values, **earlier})

    def renamed(self, names: Mapping[str, str]) -> Piece:
        """With unused `names` for some of its loops, or for variables."""
        values = {old: p.Variable(new) for old, new in names.items()}
        earlier = {name: substituted(value, values) for name, value in self.values.items()}
        path = tuple(names.get(iname, iname) for iname in self.path)
        return Piece(self.insn, path, self.points.renamed(names), {**values, **earlier})

    def where(self, *conditions: Expr) -> Piece:
        return replace(self, points=self.points & Region.exactly(p.LogicalAnd(conditions)))


class Subnest:
    """The shortest run of loops and statements that holds the loops `inames`. With none, the whole kernel."""

    def __init__(self, s: Schedule, inames: Sequence[str]) -> None:
        self.s, self.knl = s, s._flat
        self.sizes = size_names(self.knl)
        self.fresh = self.knl.get_var_name_generator()
        summed = summed_loops(self.knl)
        for iname in inames:
            if iname in summed:
                raise StepError(f"{iname} is the loop of a reduction. Make it an ordinary loop with `accumulate`.")
            self._check_plain(iname)
        around, nodes = _holding(nest(self.knl, s._order), set(inames))
        if barrier := next((node.insn for node in walk(nodes) if isinstance(node, Barrier)), None):
            raise IllegalStep(f"the loops hold a barrier ({barrier.id}). Reorder them before they run in parallel.")
        placed = list(_statements(nodes, ()))
        common = frozenset.intersection(*(insn.within_inames for insn, _ in placed))
        self.outer = (*sorted(iname for iname in common if kind_of(self.knl, iname).is_hardware), *around)
        """The loops around it, which stay as they are."""
        self.loops = all_loops(*(insn for insn, _ in placed)).difference(self.outer)
        for iname in sorted(self.loops):
            self._check_plain(iname)
        if filled := sorted(summed.intersection(iname for _, path in placed for iname in (*around, *path))):
            raise IllegalStep(f"there are statements inside the reduction over {filled[0]}")
        self.context = s._domains.region(self.outer)
        self.pieces = [self._piece(insn, path) for insn, path in placed]

    def _check_plain(self, iname: str) -> None:
        if kind_of(self.knl, iname) is not Kind.PLAIN:
            raise IllegalStep(f"loop {iname} is tagged already. Reorder the loops first, and tag them afterwards.")

    def _piece(self, insn: Instruction, path: tuple[str, ...]) -> Piece:
        if not isinstance(insn, lp.MultiAssignmentBase):
            raise IllegalStep(f"statement {insn.id} is inline C, whose loops cannot be replaced")
        domains, written = self.s._domains, self.knl.get_written_variables()
        if computed := sorted(domains.region(all_loops(insn)).names & written - self.context.names):
            raise IllegalStep(f"the loops of statement {insn.id} have a bound that is computed ({computed[0]})")
        points, kept = domains.region(insn.within_inames), set(insn.predicates)
        for predicate in insn.predicates:
            tests = list(operands(predicate, p.LogicalAnd))
            if names_in(predicate) <= insn.within_inames | self.sizes and all(map(_is_a_side, tests)):
                points &= Region.exactly(predicate)
                kept.remove(predicate)
        if self.is_empty(points):
            raise IllegalStep(f"statement {insn.id} never runs")
        return Piece(insn.copy(predicates=frozenset(kept)), path, points)

    def is_empty(self, points: Region) -> bool:
        return (points & self.s._domains.assumptions).is_empty

    @cached_property
    def line(self) -> Timeline:
        return Timeline(self.knl, self.s._domains, self.s._order)

    def around(self, iname: str) -> tuple[str, ...]:
        """All the loops outside one of its own."""
        path = next(piece.path for piece in self.pieces if iname in piece.path)
        return (*self.outer, *path[: path.index(iname)])


def _is_a_side(test: Expr) -> bool:
    if not isinstance(test, p.Comparison) or test.operator == "!=":
        return False
    return Linear.of(test.left).is_affine and Linear.of(test.right).is_affine


def _holding(nodes: Sequence[Node], inames: set[str]) -> tuple[tuple[str, ...], Sequence[Node]]:
    """The loops around the shortest run of nodes that holds `inames`, and that run."""
    inside = [{part.iname for part in walk([node]) if isinstance(part, Loop)} for node in nodes]
    if idle := sorted(inames.difference(*inside)):
        raise StepError(f"loop {idle[0]} holds no statement")
    if not nodes:
        raise StepError("the kernel has no statements")
    found = [at for at, loops in enumerate(inside) if loops & inames or not inames]
    if len(found) == 1 and inames and isinstance(node := nodes[found[0]], Loop) and node.iname not in inames:
        around, run = _holding(node.body, inames)
        return (node.iname, *around), run
    return (), nodes[found[0] : found[-1] + 1]


def _statements(nodes: Sequence[Node], path: tuple[str, ...]) -> Iterator[tuple[Instruction, tuple[str, ...]]]:
    for node in nodes:
        if isinstance(node, Loop):
            yield from _statements(node.body, (*path, node.iname))
        elif isinstance(node, Statement):
            yield node.insn, path
