"""The work-groups and work-items of one launch."""

from collections.abc import Sequence

import loopy as lp
import pymbolic.primitives as p

from loopwright.common.errors import BuildError
from loopwright.ir.domains import Domains, limit, sides
from loopwright.ir.linear import Arithmetic, Expr, Linear
from loopwright.ir.loops import Kind, axis_of, kind_of
from loopwright.ir.polyhedra import Condition, Region, is_quasi_affine
from loopwright.ir.statements import Instruction

Axis = tuple[Kind, int]


def id_name(axis: Axis) -> str:
    """The variable that holds a work-item's position along `axis`."""
    return f"lw_{'group' if axis[0] is Kind.GROUP else 'item'}{axis[1]}"


def base_of(knl: lp.LoopKernel, domains: Domains, iname: str) -> Arithmetic:
    """The value of a parallel loop on the first group or item of its axis."""
    if kind_of(knl, iname) is Kind.ITEM:
        return (domains.interval(iname) or (0, 0))[0]
    lower, _ = sides(_range_of(knl, domains, iname), iname)
    return limit(lower, iname) if lower else 0


def _range_of(knl: lp.LoopKernel, domains: Domains, iname: str) -> Region:
    """The values of a loop on work-groups. One of constant length gets them all, whichever the data leave idle."""
    region = domains.region([iname]) & domains.assumptions
    ends = domains.interval(iname) if region.names & knl.temporary_variables.keys() else None
    return Region.box({iname: ends}) if ends else region


class Grid:
    """Each parallel loop counts up from its base along its axis. Loops that share an axis may differ in length."""

    def __init__(self, knl: lp.LoopKernel, domains: Domains, insns: Sequence[Instruction]) -> None:
        self._knl = knl
        used = sorted(frozenset().union(*(insn.within_inames for insn in insns)))
        self.axes: dict[str, Axis] = {
            iname: (kind_of(knl, iname), axis_of(knl, iname)) for iname in used if kind_of(knl, iname).is_hardware
        }
        for insn in insns:
            taken = [self.axes.get(iname) for iname in insn.within_inames if iname in self.axes]
            if len(set(taken)) < len(taken):
                clash = sorted(iname for iname in insn.within_inames if taken.count(self.axes.get(iname)) > 1)
                raise BuildError(f"the nested loops {' and '.join(clash)} are on the same hardware axis")
        rank = max((number + 1 for _, number in self.axes.values()), default=1)
        if rank > 3:
            raise BuildError(f"a launch has axes 0, 1 and 2, and this kernel uses axis {rank - 1}")

        self.bases = {iname: base_of(knl, domains, iname) for iname in self.axes}
        known: list[Condition] = []
        items = [1] * rank
        counts: list[list[Expr]] = [[] for _ in range(rank)]
        for iname, (kind, number) in self.axes.items():
            if kind is Kind.ITEM:
                ends = domains.interval(iname)
                if ends is None:
                    raise BuildError(f"loop {iname} is on l.{number} but has no constant length. Split it first.")
                items[number] = max(items[number], ends[1] - ends[0] + 1)
                continue
            region = _range_of(knl, domains, iname)
            if computed := sorted(region.names & knl.temporary_variables.keys()):
                raise BuildError(f"loop {iname} is on g.{number}, but its bounds ({computed[0]}) are computed values")
            lower, upper = sides(region, iname)
            counts[number].append((Linear.of(limit(upper, iname) if upper else 0) - self.bases[iname]).expr)
            known += lower + (upper if all(iname in insn.within_inames for insn in insns) else [])
        for number, count in enumerate(counts):
            if any((Kind.GROUP, number) not in map(self.axes.get, insn.within_inames) for insn in insns):
                count.append(1)

        distinct = [tuple(dict.fromkeys(count)) or (1,) for count in counts]
        self.groups: tuple[Expr, ...] = tuple(c[0] if len(c) == 1 else p.Max(c) for c in distinct)
        self.items = tuple(items)
        self.uneven = {number for number, count in enumerate(distinct) if len(set(count) - {1}) > 1}
        """The axes on which groups run loops of different lengths."""
        firsts = {i: Linear.of(self.bases[i]).constant for i, (kind, _) in self.axes.items() if kind is Kind.ITEM}
        spans = {iname: (first, first + items[self.axes[iname][1]] - 1) for iname, first in firsts.items()}
        known += [Condition.at_least_zero(Linear.of(id_name(axis))) for axis in self.axes.values()]
        self.context = Region.all_of([Region.box(spans), domains.assumptions, *(c.region for c in known)])
        """What holds in every work-item that is launched."""

    def leaders(self, insn: Instruction) -> Region:
        """Where to run a statement that leaves an axis unused: on its first item, or on all if each has a copy."""
        spaces = {self._knl.get_var_descriptor(name).address_space for name in insn.assignee_var_names()}
        shared = {Kind.ITEM} if spaces - {lp.AddressSpace.PRIVATE} else set()
        shared |= {Kind.GROUP} if lp.AddressSpace.GLOBAL in spaces else set()
        unused = set(self.axes.values()) - set(map(self.axes.get, insn.within_inames))
        return Region.box(dict.fromkeys(sorted(id_name(axis) for axis in unused if axis[0] in shared), (0, 0)))

    def positions(self, insn: Instruction) -> Region:
        """Ties a statement's parallel loops to the ids of the work-item that runs it."""
        ties = []
        for iname in sorted(insn.within_inames & self.axes.keys()):
            # Of a base such as a maximum, it is enough to know that the whole launch has the same.
            base = self.bases[iname] if is_quasi_affine(self.bases[iname]) else p.Variable(f"<{self.bases[iname]}>")
            ties.append(p.Comparison(p.Variable(iname), "==", base + p.Variable(id_name(self.axes[iname]))))
        return Region.exactly(p.LogicalAnd(tuple(ties))) & self.leaders(insn)
