"""Where each statement of a kernel runs."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from functools import lru_cache
from typing import Any

import loopy as lp
import pymbolic.primitives as p

from loopwright.backends.linear import Expr, Interval, Linear, names_in
from loopwright.backends.memo import by_identity
from loopwright.backends.polyhedra import Condition, Region, domain_inames, domain_parameters
from loopwright.backends.statements import accesses


class Domains:
    """The domains of a `LoopKernel`, factored into groups of loops whose bounds involve each other.

    A statement answers only to the groups of its own loops. That keeps isl fast, and an empty loop elsewhere in the
    same loopy domain, such as a sum over nothing, does not stop the statement from running.
    """

    def __init__(self, knl: Any) -> None:
        self.inames = frozenset(knl.all_inames())
        self.assumptions = Region.of_domain(knl.assumptions)
        self._home = {iname: at for at, domain in enumerate(knl.domains) for iname in domain_inames(domain)}
        self._parents = [self.inames.intersection(domain_parameters(domain)) for domain in knl.domains]
        self.parameters = frozenset(name for domain in knl.domains for name in domain_parameters(domain)) - self.inames
        self._conditions = [_conditions_of(domain) for domain in knl.domains]
        self._assumed = _conditions_of(knl.assumptions)
        self._regions, self._intervals = _answers(knl.assumptions, *knl.domains)

    def _reach(self, inames: Collection[str]) -> tuple[list[Condition], frozenset[str]]:
        homes: set[int] = set()
        pending = list(inames)
        while pending:
            home = self._home[pending.pop()]
            if home not in homes:
                homes.add(home)
                pending += self._parents[home]
        conditions = [condition for home in sorted(homes) for condition in self._conditions[home]]
        reached = frozenset(inames)
        while grown := {n for c in conditions if c.names & reached for n in c.names & self.inames} - reached:
            reached |= grown
        return [c for c in conditions if c.names & reached or not c.names & self.inames], reached

    def coupled(self, inames: Collection[str]) -> frozenset[str]:
        """`inames` and every loop that their bounds involve."""
        return self._reach(inames)[1]

    def region(self, inames: Iterable[str]) -> Region:
        """The iterations of a statement that lies within exactly `inames`."""
        inames = frozenset(inames)
        if inames not in self._regions:
            conditions, reached = self._reach(inames)
            self._regions[inames] = Region.all_of(c.region for c in conditions).without(reached - inames)
        return self._regions[inames]

    def interval(self, name: str) -> Interval | None:
        """The constant bounds of a loop, if it has them whatever the sizes. An empty loop gives (0, -1)."""
        if name in self.inames and name not in self._intervals:
            self._intervals[name] = _interval(name, (*self._reach([name])[0], *self._assumed))
        return self._intervals.get(name)

    def length(self, iname: str) -> int | None:
        ends = self.interval(iname)
        return None if ends is None else ends[1] - ends[0] + 1


@by_identity
def _conditions_of(domain: Any) -> list[Condition]:
    return Region.of_domain(domain).conditions()


@lru_cache(maxsize=4096)
def _interval(iname: str, conditions: tuple[Condition, ...]) -> Interval | None:
    """A step changes the bounds of few loops, so the others are found here."""
    region = Region.all_of(condition.region for condition in conditions)
    return (0, -1) if region.is_empty else region.interval(iname)


@by_identity
def _answers(*sets: Any) -> tuple[dict[frozenset[str], Region], dict[str, Interval | None]]:
    """Kernels with the same domains and assumptions share what is known of them."""
    return {}, {}


def sides(region: Region, iname: str) -> tuple[list[Condition], list[Condition]]:
    """The lower and the upper sides of a region's hull along one loop."""
    found = [c for c in region.hull().conditions() if c.slack is not None]
    return tuple([c for c in found if c.slack and sign * c.slack.weight(iname) > 0] for sign in (1, -1))  # type: ignore[return-value]


def limit(conditions: Iterable[Condition], iname: str) -> Expr:
    """The first value that some lower sides allow, or one past the last that some upper sides do."""
    ends, lower = [], False
    for condition in conditions:
        assert condition.slack is not None
        weight, rest = condition.slack.weight(iname), condition.slack.without(iname)
        lower = weight > 0
        top = rest * -1 + (weight - 1) if lower else rest - weight
        step = abs(weight)
        ends.append(top.expr if step == 1 else top.constant // step if not top.terms else p.FloorDiv(top.expr, step))
    return ends[0] if len(ends) == 1 else (p.Max if lower else p.Min)(tuple(ends))


def keep_empty_sums(knl: Any) -> Any:
    """Give a sum a domain of its own where it is empty for some iterations of the loops around it.

    In ``{[i,k]: 0<=i<n and 0<=k<i}`` no point has ``i = 0``, so loopy would leave row 0 unwritten. It is to be zero.
    """
    plain = frozenset().union(*(insn.within_inames for insn in knl.instructions))
    summed = frozenset().union(*(insn.reduction_inames() for insn in knl.instructions)) - plain
    domains = []
    for domain in knl.domains:
        inner = [iname for iname in domain_inames(domain) if iname in summed]
        outer = [iname for iname in domain_inames(domain) if iname not in summed]
        rows = _rows(knl, domain, inner, outer) if inner and outer else None
        domains += [domain] if rows is None else [rows.to_domain(outer), *_sums(knl, domain, inner, rows)]
    return knl if len(domains) == len(knl.domains) else knl.copy(domains=domains)


def _sums(knl: Any, domain: Any, inner: list[str], rows: Region) -> Iterator[Any]:
    """A domain inside `rows` for each set of summed loops that share a statement or a bound."""
    conditions, groups = _conditions_of(domain), [{iname} for iname in inner]
    for names in [c.names for c in conditions] + [insn.reduction_inames() for insn in knl.instructions]:
        joined = set().union(*(group for group in groups if group & names))
        groups = [group for group in groups if not group & names] + [joined] * bool(joined)
    for group in sorted(groups, key=min):
        around = frozenset.intersection(*(i.within_inames for i in knl.instructions if i.reduction_inames() & group))
        points = Region.all_of([rows, *(c.region for c in conditions if c.names & group)])
        yield points.without(set(domain_inames(domain)) - around - group).to_domain([i for i in inner if i in group])


def _rows(knl: Any, domain: Any, inner: list[str], outer: list[str]) -> Region | None:
    """The iterations of `outer` with those added whose sums over `inner` are empty, or None if that adds none."""
    whole, conditions = Region.of_domain(domain), _conditions_of(domain)
    tied = [c for c in conditions if c.names.intersection(inner)]
    if not any(c.names.intersection(outer) for c in tied):
        return None
    rows = Region.all_of(c.region for c in conditions if c not in tied)
    if not all(all(sides(rows, iname)) for iname in outer):
        # Some bound is given only through the sum, as in 0<=k<i<n: take the rows whose sum is just empty.
        if any(len(c.names.intersection(outer)) > 1 for c in tied):
            return None
        rows &= Region.all_of(_loosened(c, inner) for c in tied).without(inner)
        rows &= Region.all_of(side for side in map(_at_least_zero, outer) if whole <= side)
    # loopy infers shapes from the rows that it would run, so the added ones have to stay inside the arrays.
    loops = knl.all_inames()
    for access in (access for other in knl.instructions for access in accesses(other)):
        shape = getattr(knl.arg_dict.get(access.name) or knl.temporary_variables.get(access.name), "shape", None)
        if access.inames & set(outer) and not access.summed and isinstance(shape, tuple):
            guards = Region.all_of(filter(None, map(Region.where, access.guards)))
            for inside in filter(None, map(_inside, access.index, shape)):
                usual = guards & Region.all_of(_at_least_zero(name) for name in sorted(inside.names - loops))
                if inside.names & loops <= set(outer) and not rows & usual <= inside and whole & usual <= inside:
                    rows &= inside
    return None if rows & whole.without(inner + outer) <= whole.without(inner) else rows


def _at_least_zero(name: str) -> Region:
    return Condition.at_least_zero(Linear.of(name)).region


def _loosened(condition: Condition, inner: list[str]) -> Region:
    slack = condition.slack
    if slack is None or all(slack.weight(iname) >= 0 for iname in inner):
        return condition.region
    return Condition.at_least_zero(slack + 1).region


def _inside(index: Expr, length: Expr) -> Region | None:
    if length is None or length is lp.auto or not Linear.of(index).is_affine or not names_in(index):
        return None
    return Region.where(p.LogicalAnd((p.Comparison(index, ">=", 0), p.Comparison(index, "<", length))))
