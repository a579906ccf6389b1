"""Tell from subscripts and bounds which nests another order may help. This asks isl next to nothing."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import loopy as lp
import pymbolic.primitives as p

from loopwright.ir.linear import Linear, names_in
from loopwright.ir.loops import Kind, kind_of
from loopwright.ir.nest import Loop, instructions, nest
from loopwright.ir.statements import Access, Instruction, accesses, all_loops, index_of, subexpressions
from loopwright.transforms.schedule import Schedule


def path_of(s: Schedule, id_: str) -> list[str]:
    """The loops around a statement, outermost first."""
    return [iname for iname in s._order if iname in s._flat.id_to_insn[id_].within_inames]


def is_total(insn: Instruction, iname: str) -> bool:
    """Whether a statement updates the same element in every iteration of a loop."""
    return iname not in names_in(insn.assignee) and insn.assignee in subexpressions(insn.expression)


@dataclass(frozen=True)
class Outline:
    """An outermost loop, or the one loop inside loops over a `batch` of separate problems."""

    s: Schedule
    root: str
    statements: Sequence[Instruction]
    batch: tuple[str, ...] = ()

    @cached_property
    def deepest(self) -> list[Instruction]:
        depth = max(len(insn.within_inames) for insn in self.statements)
        return [insn for insn in self.statements if len(insn.within_inames) == depth]

    @cached_property
    def hot(self) -> Instruction:
        """Of the deepest statements, one that eliminates, and then the one that reads the most."""
        return max(self.deepest, key=lambda insn: (self._eliminated_by(insn) is not None, len(accesses(insn))))

    @cached_property
    def path(self) -> list[str]:
        return path_of(self.s, self.hot.id)[len(self.batch) :]

    @cached_property
    def writes(self) -> list[Access]:
        return [access for insn in self.statements for access in accesses(insn) if access.is_write and access.index]

    def feedback(self, insn: Instruction) -> list[Access]:
        """What a statement reads of the arrays that the nest writes."""
        names = {write.name for write in self.writes}
        return [access for access in accesses(insn) if access.name in names and not access.is_write]

    def is_apart_along(self, iname: str) -> bool:
        """Whether each iteration of a loop plainly has its own part of every array that the nest writes."""
        for name in {write.name for write in self.writes}:
            indices = (a.index for insn in self.statements for a in accesses(insn) if a.name == name)
            if not any(set(column) == {p.Variable(iname)} for column in zip(*indices, strict=False)):
                return False
        return True

    @cached_property
    def offsets(self) -> list[tuple[int, ...]]:
        """For a stencil, how far the deepest statements read from where they write, along their innermost loops."""
        found = []
        for insn in self.deepest:
            loops = path_of(self.s, insn.id)[len(self.batch) :]
            for access in self.feedback(insn):
                forms = [Linear.of(index) for index in access.index]
                homes = {tuple(Linear.of(index).terms for index in write.index): write for write in self.writes}
                home = homes.get(tuple(form.terms for form in forms))
                if home is None or not all(form.is_affine and len(form.names & set(loops)) < 2 for form in forms):
                    return []
                steps = [(form, (form - index).constant) for form, index in zip(forms, home.index, strict=True)]
                found.append(tuple(sum(step * form.weight(iname) for form, step in steps) for iname in loops))
        return found if any(map(any, found)) else []

    @property
    def is_stencil(self) -> bool:
        """Whether its outermost loop carries dependences, and all of them join near neighbours."""
        moving = frozenset().union(*(names_in(write.index) for write in self.writes))
        is_carried = self.root not in moving or any(offset[0] for offset in self.offsets)
        is_sideways = any(any(offset[1:]) for offset in self.offsets)  # Or else the inner loops are free as they are.
        return is_sideways and is_carried and moving >= set(self.path[1:])

    @cached_property
    def eliminated(self) -> str | None:
        """The loop along which the hot statement takes in results of the nest itself, as a factorisation does."""
        return self._eliminated_by(self.hot)

    def _eliminated_by(self, insn: Instruction) -> str | None:
        fed, path = names_in(tuple(access.index for access in self.feedback(insn))), path_of(self.s, insn.id)
        for iname in reversed([iname for iname in path if iname in fed and is_total(insn, iname)]):
            if any(len(both := self.s._domains.coupled([other])) > 1 and iname in both for other in path):
                return iname
        return None

    @cached_property
    def columns(self) -> list[str]:
        """The matrices that it goes down again and again, for ever fewer columns, as an orthogonalisation does."""
        is_shrinking = len(self.path) == 3 and self.root in self.s._domains.coupled(self.path[1:2])
        is_product = all(map(self._eliminated_by, self.deepest))  # Blocks serve that, whatever the layout.
        if not is_shrinking or is_product or not any(is_total(insn, self.root) for insn in self.deepest):
            return []
        axes = defaultdict[str, set[int]](set)
        for insn in self.deepest:
            for access in (access for access in accesses(insn) if len(access.index) == 2):
                inner = path_of(self.s, insn.id)[-1]
                axes[access.name] |= {at for at, index in enumerate(access.index) if inner in names_in(index)}
        return sorted(name for name, moved in axes.items() if moved == {0} and _is_by_rows(self.s, name))

    @cached_property
    def pivots(self) -> dict[str, Linear]:
        """Loops of which one iteration writes what all the others read, each with the outer loop that says which."""
        found, target = dict[str, Linear](), index_of(self.hot.assignee)
        for access in self.feedback(self.hot):
            for ours, theirs in (
                zip(target, access.index, strict=False) if access.name == self.hot.assignee_name else ()
            ):
                inner, outer = (names_in(index).intersection(self.path) for index in (ours, theirs))
                if len(inner) == len(outer) == 1 and self.path.index(min(outer)) < self.path.index(min(inner)):
                    bound = Linear.of(theirs) - ours + Linear.of(min(inner))
                    is_apart = min(outer) in self.s._domains.coupled(inner)
                    found |= {min(inner): bound} if bound.names == outer and not is_apart else {}
        return found

    @property
    def scratch(self) -> list[str]:
        """The temporaries in global memory that seem to be all that ties the iterations of the outermost loop."""
        temporaries = self.s._flat.temporary_variables
        names = sorted({write.name for write in self.writes if self.root not in names_in(write.index)})
        spaces = (getattr(temporaries.get(name), "address_space", None) for name in names)
        return names if all(space == lp.AddressSpace.GLOBAL for space in spaces) and self.path[1:] else []


def _is_by_rows(s: Schedule, array: str) -> bool:
    *_, last = s._flat.get_var_descriptor(array).dim_tags or [None]
    return getattr(last, "stride", None) == 1


def outlines(s: Schedule) -> Iterator[Outline]:
    knl = s._flat
    for node in nest(knl, s._order):
        if isinstance(node, Loop) and (insns := instructions([node])):
            is_plain = all(kind_of(knl, iname) is Kind.PLAIN for iname in all_loops(*insns))
            if is_plain and all(isinstance(insn, lp.Assignment) for insn in insns):
                outline = Outline(s, node.iname, insns)
                yield _stencil_in_batch(outline) or outline


def _stencil_in_batch(outline: Outline) -> Outline | None:
    path = outline.path
    if len(path) < 3 or not outline.is_apart_along(outline.root):
        return None
    inner = Outline(outline.s, path[1], outline.statements, (*outline.batch, outline.root))
    is_whole = all(inner.root in insn.within_inames for insn in outline.statements)
    return None if not is_whole else inner if inner.is_stencil else _stencil_in_batch(inner)
