"""Tell from subscripts and bounds which nests another order may help. This asks isl next to nothing."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import loopy as lp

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
    """An outermost loop."""

    s: Schedule
    root: str
    statements: Sequence[Instruction]

    @cached_property
    def hot(self) -> Instruction:
        """The deepest statement, and of those the one that reads the most."""
        return max(self.statements, key=lambda insn: (len(insn.within_inames), len(accesses(insn))))

    @cached_property
    def path(self) -> list[str]:
        return path_of(self.s, self.hot.id)

    @cached_property
    def _writes(self) -> list[Access]:
        return [access for insn in self.statements for access in accesses(insn) if access.is_write and access.index]

    def feedback(self, insn: Instruction) -> list[Access]:
        """What a statement reads of the arrays that the nest writes."""
        names = {write.name for write in self._writes}
        return [access for access in accesses(insn) if access.name in names and not access.is_write]

    @cached_property
    def offsets(self) -> list[tuple[int, ...]]:
        """For a stencil, how far the deepest statements read from where they write, along their innermost loops."""
        found = []
        for insn in (insn for insn in self.statements if len(insn.within_inames) == len(self.path)):
            loops = path_of(self.s, insn.id)
            for access in self.feedback(insn):
                forms = [Linear.of(index) for index in access.index]
                homes = {tuple(Linear.of(index).terms for index in write.index): write for write in self._writes}
                home = homes.get(tuple(form.terms for form in forms))
                if home is None or not all(form.is_affine and len(form.names & set(loops)) < 2 for form in forms):
                    return []
                steps = [(form, (form - index).constant) for form, index in zip(forms, home.index, strict=True)]
                found.append(tuple(sum(step * form.weight(iname) for form, step in steps) for iname in loops))
        return found if any(map(any, found)) else []

    @property
    def is_stencil(self) -> bool:
        """Whether its outermost loop carries dependences, and all of them join near neighbours."""
        moving = frozenset().union(*(names_in(write.index) for write in self._writes))
        is_carried = self.root not in moving or any(offset[0] for offset in self.offsets)
        is_sideways = any(any(offset[1:]) for offset in self.offsets)  # Or else the inner loops are free as they are.
        return is_sideways and is_carried and moving >= set(self.path[1:])

    @cached_property
    def eliminated(self) -> str | None:
        """The loop along which the hot statement takes in results of the nest itself, as a factorisation does."""
        fed = names_in(tuple(access.index for access in self.feedback(self.hot)))
        for iname in reversed([iname for iname in self.path if iname in fed and is_total(self.hot, iname)]):
            if any(len(both := self.s._domains.coupled([other])) > 1 and iname in both for other in self.path):
                return iname
        return None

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
        names = sorted({write.name for write in self._writes if self.root not in names_in(write.index)})
        spaces = (getattr(temporaries.get(name), "address_space", None) for name in names)
        return names if all(space == lp.AddressSpace.GLOBAL for space in spaces) and self.path[1:] else []


def outlines(s: Schedule) -> Iterator[Outline]:
    knl = s._flat
    for node in nest(knl, s._order):
        if isinstance(node, Loop) and (insns := instructions([node])):
            is_plain = all(kind_of(knl, iname) is Kind.PLAIN for iname in all_loops(*insns))
            if is_plain and all(isinstance(insn, lp.Assignment) for insn in insns):
                yield Outline(s, node.iname, insns)
