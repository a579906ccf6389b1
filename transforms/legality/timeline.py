"""When, and on which work-item, the generated code makes each access of a kernel."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

import loopy as lp
import pymbolic.primitives as p
from pytools import memoize_method

from loopwright.ir.domains import Domains
from loopwright.ir.grid import Axis
from loopwright.ir.interface import size_names
from loopwright.ir.linear import Expr, Linear, names_in, substituted
from loopwright.ir.loops import Kind, axis_of, is_fresh, kind_of, private_along
from loopwright.ir.nest import Barrier, Loop, Node, has_barrier, nest
from loopwright.ir.statements import (
    Access,
    Instruction,
    accesses,
    all_loops,
    is_atomic,
    subexpressions,
    update_of,
)
from loopwright.ir.updates import commutes

PRIVATE, LOCAL, GLOBAL = lp.AddressSpace.PRIVATE, lp.AddressSpace.LOCAL, lp.AddressSpace.GLOBAL

_ARITHMETIC = (int, tuple, p.Variable, p.Sum, p.Product, p.FloorDiv, p.Remainder)


@dataclass(frozen=True, eq=False)
class Touch:
    """An access to a variable that the kernel writes."""

    insn: Instruction
    access: Access
    update: str | None = None
    """The operation, if this is one half of ``x = x + term`` or its kin. Such updates commute."""

    @property
    def is_atomic(self) -> bool:
        return is_atomic(self.insn, self.access.name)

    def commutes_with(self, other: Touch) -> bool:
        return self.update is not None and self.update == other.update


@dataclass(frozen=True)
class Place:
    position: int
    path: tuple[str, ...]
    """The loops around it, outermost first, less hardware axes and the innermost tile and lane loops."""
    launch: int
    barriers: int
    """How many of the kernel's own barriers stand before it."""


class Timeline:
    """The order of a kernel whose substitution rules are expanded. Its reductions stay inside their statements."""

    def __init__(self, knl: lp.LoopKernel, domains: Domains, order: Sequence[str]) -> None:
        self.knl, self.domains, self.order = knl, domains, order
        self.kinds = {iname: kind_of(knl, iname) for iname in domains.inames}
        self.written = frozenset(knl.get_written_variables())
        self.places: dict[str, Place] = {}
        self.host_loops: set[str] = set()
        """The ordered loops around a global barrier. A jammed one may be entered again inside a launch."""
        self.loops_with_barriers: set[str] = set()
        self._launch = self._barriers = 0
        self._place(nest(knl, order), ())

    def _place(self, nodes: Sequence[Node], path: tuple[str, ...]) -> None:
        for node in nodes:
            on_host = has_barrier(node, only_global=True)
            self._launch += on_host
            if isinstance(node, Loop):
                self.host_loops |= {node.iname} if on_host and self.kinds[node.iname].is_ordered else set()
                self.loops_with_barriers |= {node.iname} if has_barrier(node) else set()
                self._place(node.body, (*path, node.iname))
                self._launch += on_host
            else:
                assert node.insn is not None  # The generator's own barriers come later.
                self._barriers += isinstance(node, Barrier)
                self.places[node.insn.id] = Place(len(self.places), path, self._launch, self._barriers)

    @cached_property
    def sizes(self) -> frozenset[str]:
        return size_names(self.knl)

    @cached_property
    def touches(self) -> dict[str, list[Touch]]:
        found = defaultdict(list)
        for insn in self.knl.instructions:
            if insn.id not in self.places:
                continue
            own = [access for access in accesses(insn) if access.name in self.written]
            update = update_of(insn)
            if update and not commutes(self.knl, insn, *update):
                update = None
            for access in own:
                operation = update[0] if update and access.name == insn.assignee_name else None
                found[access.name].append(Touch(insn, access, operation))
            if self.written & self.domains.parameters:
                for name in sorted(self.domains.region(all_loops(insn)).names & self.written):
                    found[name].append(Touch(insn, Access(name, (), False, insn.within_inames)))
        return dict(found)

    def of_kind(self, inames: Collection[str], *kinds: Kind) -> list[str]:
        return sorted(iname for iname in inames if self.kinds.get(iname) in kinds)

    def axes_of(self, inames: Collection[str]) -> dict[Axis, str]:
        return {(self.kinds[i], axis_of(self.knl, i)): i for i in self.of_kind(inames, Kind.GROUP, Kind.ITEM)}

    @cached_property
    def _launch_axes(self) -> dict[int, dict[Axis, str]]:
        axes: dict[int, dict[Axis, str]] = defaultdict(dict)
        for id_, place in self.places.items():
            axes[place.launch] |= self.axes_of(all_loops(self.knl.id_to_insn[id_]))
        return axes

    def axes(self, touch: Touch) -> list[Axis]:
        """The hardware axes of its launch."""
        return list(self._launch_axes[self.places[touch.insn.id].launch])

    @memoize_method
    def space(self, name: str) -> lp.AddressSpace:
        """Where a variable lives. A temporary that leaves it open is placed as loopy will place it."""
        declared: lp.AddressSpace = getattr(self.knl.temporary_variables.get(name), "address_space", GLOBAL)
        if declared is not lp.auto:
            return declared
        spaces = [PRIVATE]
        for touch in self.touches.get(name, ()):
            for kind, space in ((Kind.ITEM, LOCAL), (Kind.GROUP, GLOBAL)):
                loops = self.of_kind(touch.insn.within_inames, kind)
                if touch.access.is_write and loops and names_in(touch.access.index).issuperset(loops):
                    spaces.append(space)
        return max(spaces)

    def owners(self, name: str) -> tuple[Kind, ...]:
        """The kinds of hardware axis along which a variable has separate copies."""
        return {PRIVATE: (Kind.GROUP, Kind.ITEM), LOCAL: (Kind.GROUP,)}.get(self.space(name), ())

    @memoize_method
    def copies(self, name: str) -> frozenset[str]:
        """The jammed loops along which a variable has separate copies."""
        return private_along(self.knl, name) if self.owners(name) else frozenset()

    def repeats(self, touch: Touch) -> frozenset[Axis]:
        """The axes that it does not use, and on which every item makes it anyway. On the others only the first does."""
        unused = set(self.axes(touch)) - set(self.axes_of(touch.access.inames))
        if not unused:
            return frozenset()
        if touch.access.summed:
            return frozenset(unused)
        unused -= set(self.axes_of(touch.insn.reduction_inames()))
        results = [self.owners(name) for name in touch.insn.assignee_var_names()]
        return frozenset(axis for axis in unused if all(axis[0] in owners for owners in results))

    @memoize_method
    def around(self, name: str) -> frozenset[str]:
        """The loops that hold every use of a variable."""
        return frozenset.intersection(*(frozenset(touch.insn.within_inames) for touch in self.touches[name]))

    def common_path(self, one: Touch, other: Touch) -> list[str]:
        return [iname for iname in self.places[one.insn.id].path if iname in other.insn.within_inames]

    def rank(self, touch: Touch) -> tuple[int, bool]:
        """Its turn within one iteration. A statement reads before it writes."""
        return self.places[touch.insn.id].position, touch.access.is_write

    @cached_property
    def _definitions(self) -> dict[str, Expr]:
        """Scalar temporaries that only name a piece of index arithmetic."""
        found: dict[str, Expr] = {}
        for id_ in self.places:
            insn = self.knl.id_to_insn[id_]
            if not isinstance(insn, lp.Assignment) or not isinstance(insn.assignee, p.Variable):
                continue
            name, parts = insn.assignee_name, list(subexpressions(insn.expression))
            if (
                all(isinstance(part, _ARITHMETIC) for part in parts)
                and not names_in(insn.expression) & self.written - found.keys()
                and len(self.knl.writer_map()[name]) == 1
                and is_fresh(self.knl, name)
            ):
                found[name] = substituted(insn.expression, found)
        return found

    def index(self, touch: Touch) -> tuple[Expr, ...]:
        """Its subscript in terms of loops and sizes, as far as that goes. Empty where it says nothing."""
        index = touch.access.index if touch.access.is_exact else ()
        return tuple(substituted(i, self._definitions) for i in index) if names_in(index) & self.written else index

    def pinned(self, one: Touch, other: Touch) -> frozenset[str]:
        """Loops that plainly have the same value wherever both touch the same element. This needs no isl."""
        common, found = one.insn.within_inames & other.insn.within_inames, set[str]()
        for index, twin in zip(self.index(one), self.index(other), strict=False):
            if index == twin and (loops := self._told_by(index)) <= common:
                found |= loops
        return frozenset(found)

    @memoize_method
    def _told_by(self, index: Expr) -> frozenset[str]:
        form = Linear.of(index)
        tells = form.is_affine and not form.names & self.written and self.digits(form) is not None
        return form.names & self.domains.inames if tells else frozenset()

    def digits(self, form: Linear) -> list[str] | None:
        """The loops of an affine form, most significant first, if it tells them as a number does its digits."""
        terms = sorted((abs(form.weight(iname)), iname) for iname in form.names & self.domains.inames)
        span = 0
        for at, (weight, iname) in enumerate(terms):
            length = 1 if at == len(terms) - 1 else self.domains.length(iname)
            if length is None or (weight <= span and self.domains.length(iname) != 1):
                return None
            span += weight * max(length - 1, 0)
        return [iname for _, iname in reversed(terms)]
