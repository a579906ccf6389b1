"""Where each statement of a kernel runs."""

from collections.abc import Collection, Iterable, Set
from functools import lru_cache

import loopy as lp
import pymbolic.primitives as p

from loopwright.common.memo import by_identity
from loopwright.ir.linear import Arithmetic, Interval
from loopwright.ir.polyhedra import Condition, Domain, Region, domain_inames, domain_parameters


class Domains:
    """The domains of a `LoopKernel`, factored into groups of loops whose bounds involve each other.

    A statement answers only to the groups of its own loops. That keeps isl fast, and an empty loop elsewhere in the
    same loopy domain, such as a sum over nothing, does not stop the statement from running.
    """

    def __init__(self, knl: lp.LoopKernel) -> None:
        self.inames = frozenset(knl.all_inames())
        self.assumptions = Region.of_domain(knl.assumptions)
        self._home = {iname: at for at, domain in enumerate(knl.domains) for iname in domain_inames(domain)}
        self._parents = [self.inames.intersection(domain_parameters(domain)) for domain in knl.domains]
        self.parameters = frozenset(name for domain in knl.domains for name in domain_parameters(domain)) - self.inames
        self._conditions = [conditions_of(domain) for domain in knl.domains]
        self._assumed = conditions_of(knl.assumptions)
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

    def bounded_by(self, names: Set[str], inames: Iterable[str]) -> list[str]:
        """Those of `inames` whose bounds involve one of the parameters `names`."""
        if not (wanted := frozenset(name for name in self.parameters if name in names)):
            return []
        return [iname for iname in inames if any(c.names & wanted for c in self._reach([iname])[0])]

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
def conditions_of(domain: Domain) -> list[Condition]:
    return Region.of_domain(domain).conditions()


@lru_cache(maxsize=4096)
def _interval(iname: str, conditions: tuple[Condition, ...]) -> Interval | None:
    """A step changes the bounds of few loops, so the others are found here."""
    region = Region.all_of(condition.region for condition in conditions)
    return (0, -1) if region.is_empty else region.interval(iname)


@by_identity
def _answers(*sets: Domain) -> tuple[dict[frozenset[str], Region], dict[str, Interval | None]]:
    """Kernels with the same domains and assumptions share what is known of them."""
    return {}, {}


def tied_groups(inames: Iterable[str], ties: Iterable[Set[str]]) -> list[set[str]]:
    """Loops in the smallest groups that keep together the loops of each tie."""
    groups = [{iname} for iname in inames]
    for names in ties:
        joined = set().union(*(group for group in groups if group & names))
        groups = [group for group in groups if not group & names] + [joined] * bool(joined)
    return groups


def without_loops(domain: Domain, gone: Collection[str]) -> Domain | None:
    """What a domain says of its other loops, as `Domains` reads it."""
    inames, names = domain_inames(domain), [*domain_inames(domain), *domain_parameters(domain)]
    if set(names).isdisjoint(gone):
        return domain
    if not (rest := [iname for iname in inames if iname not in gone]):
        return None
    conditions, loops = conditions_of(domain), {*inames, *(name for name in names if name in gone)}
    idle = set().union(*(g for g in tied_groups(loops, (c.names for c in conditions)) if g.isdisjoint(rest)))
    return Region.all_of(c.region for c in conditions if c.names.isdisjoint(idle)).without(gone).to_domain(rest)


def sides(region: Region, iname: str) -> tuple[list[Condition], list[Condition]]:
    """The lower and the upper sides of a region's hull along one loop."""
    found = region.hull().conditions()
    lower, upper = ([c for c in found if c.slack and sign * c.slack.weight(iname) > 0] for sign in (1, -1))
    return lower, upper


def limit(conditions: Iterable[Condition], iname: str) -> Arithmetic:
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
