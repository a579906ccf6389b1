"""The rows of a kernel whose sums are empty, which loopy would leave unwritten."""

import itertools
from collections.abc import Iterator

import loopy as lp
import pymbolic.primitives as p
from loopy.symbolic import Reduction

from loopwright.common.domain_texts import text_of
from loopwright.common.memo import by_identity
from loopwright.ir.domains import conditions_of, sides, tied_groups
from loopwright.ir.linear import Expr, Linear, in_bounds, names_in
from loopwright.ir.polyhedra import Condition, Domain, Region, domain_inames
from loopwright.ir.polyhedra.as_written import reparsed, written_conditions
from loopwright.ir.statements import Instruction, accesses, accumulation, loops_by_use
from loopwright.ir.tags import Settled
from loopwright.ir.variables import shape_of


def keep_empty_sums(knl: lp.LoopKernel) -> lp.LoopKernel:
    """Give a sum a domain of its own where it is empty for some iterations of the loops around it.

    In ``{[i,k]: 0<=i<n and 0<=k<i}`` no point has ``i = 0``, so loopy would leave row 0 unwritten. It is to be zero.
    """
    domains = []
    for domain in knl.domains:
        inner, outer = _loops(knl, domain)
        rows = _more_rows(knl, domain, inner, outer)
        domains += [domain] if rows is None else _apart(knl, domain, conditions_of(domain), rows)
    return knl if len(domains) == len(knl.domains) else knl.copy(domains=domains)


def with_written_rows(knl: lp.LoopKernel) -> lp.LoopKernel:
    """Give a sum a domain of its own where its rows have a bound that only the text of the domain still shows.

    This comes before all else, since the text does not survive a pickle or a transformation.
    """
    if Settled() in knl.tags or not any(text_of(domain) and _is_coupled(domain) for domain in knl.domains):
        return knl
    flat, domains = lp.expand_subst(knl) if knl.substitutions else knl, []
    for domain in knl.domains:
        domains += _as_written(flat, domain) or [domain]
    return knl if len(domains) == len(knl.domains) else knl.copy(domains=domains)


@by_identity
def _is_coupled(domain: Domain) -> bool:
    """Whether a bound ties two of its loops. isl may have solved such a bound, and so an equation counts too."""
    inames, slacks = domain_inames(domain), [condition.slack for condition in conditions_of(domain)]
    is_solved = any(slack and slack * -1 in slacks for slack in slacks) or Region.of_domain(domain).is_empty
    return is_solved or any(len(c.names.intersection(inames)) > 1 for c in conditions_of(domain))


def _as_written(knl: lp.LoopKernel, domain: Domain) -> list[Domain] | None:
    """The domains of the rows and of their sums, unless `domain` is sure to be read in the same way."""
    inner, outer = _loops(knl, domain)
    if not (inner and outer and (written := written_conditions(domain))):
        return None
    own = Region.all_of(c.region for c in written if c.names.isdisjoint(inner))
    if not all(all(sides(own, iname)) for iname in outer) or not (rows := _rows(knl, domain, written, inner, outer)):
        return None
    for each in (domain, reparsed(domain)):
        kept = Region.all_of(c.region for c in conditions_of(each) if c.names.isdisjoint(inner))
        is_read_alike = not _more_rows(knl, each, inner, outer) and not _adds_rows(knl, domain, inner, rows)
        if not (is_read_alike or kept <= own <= kept):
            return _apart(knl, domain, written, rows)
    return None


def guessed_rows(knl: lp.LoopKernel) -> Iterator[str]:
    """A warning for each domain in which `keep_empty_sums` adds rows that the author may have ruled out.

    As it parses, isl drops a bound that later ones imply. So ``1<=i and 0<=k<i`` and ``0<=i and 0<=k<i`` can come to
    be the same set, and without its text nothing tells them apart.
    """
    coupled = [d for d in knl.domains if any(len(c.names.intersection(domain_inames(d))) > 1 for c in conditions_of(d))]
    if Settled() in knl.tags or not coupled or next(_times_seen(*coupled)):
        return
    knl = lp.expand_subst(knl) if knl.substitutions else knl
    for domain in coupled:
        inner, outer = _loops(knl, domain)
        if (rows := _more_rows(knl, domain, inner, outer)) is None:
            continue
        own = [c for c in conditions_of(domain) if c.names.isdisjoint(inner)]
        edges = [c for c in Region.of_domain(domain).without(inner).hull().conditions(rows) if c.names & set(outer)]
        lost = [edge for edge in edges if not any(_is_on_one_side(bound, edge, outer) for bound in own)]
        loops = frozenset().union(*(edge.names for edge in lost)).intersection(outer)
        users = [insn for insn in knl.instructions if insn.within_inames & loops and not _only_adds_a_sum(insn, inner)]
        if written := sorted({name for insn in users for name in insn.assignee_var_names()} & knl.arg_dict.keys()):
            yield (
                f"the domain of {knl.name} may have lost a bound on {', '.join(sorted(loops))}: isl drops those that "
                f"the bounds of {', '.join(inner)} imply. The rows are taken to be {rows.to_domain(outer)}, so "
                f"{', '.join(written)} is written even where the sum is empty, which loopy would not do. To say which "
                'rows you mean, give the sum a domain of its own, as in ["{[i]: 1<=i<n}", "{[k]: 0<=k<i}"].'
            )


@by_identity
def _times_seen(*domains: Domain) -> Iterator[int]:
    """A search makes many Schedules of one kernel, and one warning is enough."""
    return itertools.count()


def _is_on_one_side(bound: Condition, edge: Condition, outer: list[str]) -> bool:
    """Whether `bound` limits only loops that `edge` limits, and from the same side."""
    loops, ours, theirs = bound.names.intersection(outer), bound.slack, edge.slack
    return bool(loops and ours and theirs and all(ours.weight(i) * theirs.weight(i) > 0 for i in loops))


def _only_adds_a_sum(insn: Instruction, inner: list[str]) -> bool:
    operation, term = accumulation(insn) or (None, None)
    factors = term.children if isinstance(term, p.Product) else [term]
    sums = (factor for factor in factors if isinstance(factor, Reduction) and str(factor.operation) == "sum")
    return operation == "sum" and any(set(inner) <= set(total.inames) for total in sums)


def _loops(knl: lp.LoopKernel, domain: Domain) -> tuple[list[str], list[str]]:
    """The loops of a domain that only sums use, and the others."""
    (plain, summed), inames = loops_by_use(knl), domain_inames(domain)
    inner = [iname for iname in inames if iname in summed and iname not in plain]
    return inner, [iname for iname in inames if iname not in inner]


def _apart(knl: lp.LoopKernel, domain: Domain, conditions: list[Condition], rows: Region) -> list[Domain]:
    """A domain for `rows`, and inside it one for each set of summed loops that share a statement or a bound."""
    inner, outer = _loops(knl, domain)
    domains = [rows.to_domain(outer)]
    ties = [c.names for c in conditions] + [insn.reduction_inames() for insn in knl.instructions]
    for group in sorted(tied_groups(inner, ties), key=min):
        around = frozenset.intersection(*(i.within_inames for i in knl.instructions if i.reduction_inames() & group))
        points = Region.all_of([rows, *(c.region for c in conditions if c.names & group)])
        points = points.without(set(domain_inames(domain)) - around - group)
        domains.append(points.to_domain([iname for iname in inner if iname in group]))
    return domains


def _more_rows(knl: lp.LoopKernel, domain: Domain, inner: list[str], outer: list[str]) -> Region | None:
    """The `_rows` of a domain, or None if they are those that loopy would run."""
    rows = _rows(knl, domain, conditions_of(domain), inner, outer) if inner and outer else None
    return rows if rows and _adds_rows(knl, domain, inner, rows) else None


def _adds_rows(knl: lp.LoopKernel, domain: Domain, inner: list[str], rows: Region) -> bool:
    return not rows & Region.of_domain(knl.assumptions) <= Region.of_domain(domain).without(inner)


def _rows(
    knl: lp.LoopKernel, domain: Domain, conditions: list[Condition], inner: list[str], outer: list[str]
) -> Region | None:
    """The iterations of `outer` with those added whose sums over `inner` are empty. None if no sum depends on them."""
    tied = [c for c in conditions if c.names.intersection(inner)]
    if not any(c.names.intersection(outer) for c in tied):
        return None
    whole, rows = Region.of_domain(domain), Region.all_of(c.region for c in conditions if c not in tied)
    if not all(all(sides(rows, iname)) for iname in outer):
        # Some bound is given only through the sum, as in 0<=k<i<n: take the rows whose sum is just empty.
        if any(len(c.names.intersection(outer)) > 1 for c in tied):
            return None
        rows &= Region.all_of(_loosened(c, inner) for c in tied).without(inner)
        rows &= Region.all_of(side for side in map(_at_least_zero, outer) if whole <= side)
    # loopy infers shapes from the rows that it would run, so the added ones have to stay inside the arrays.
    loops = knl.all_inames()
    for access in (access for other in knl.instructions for access in accesses(other)):
        if access.inames & set(outer) and not access.summed and (shape := shape_of(knl, access.name)):
            whole_numbers = (guard for guard in access.guards if names_in(guard) <= loops | knl.all_params())
            guards = Region.all_of(filter(None, map(Region.where, whole_numbers)))
            for inside in filter(None, map(_inside, access.index, shape)):
                usual = guards & Region.all_of(_at_least_zero(name) for name in sorted(inside.names - loops))
                if inside.names & loops <= set(outer) and not rows & usual <= inside and whole & usual <= inside:
                    rows &= inside
    return rows


def _at_least_zero(name: str) -> Region:
    return Condition.at_least_zero(Linear.of(name)).region


def _loosened(condition: Condition, inner: list[str]) -> Region:
    slack = condition.slack
    if slack is None or all(slack.weight(iname) >= 0 for iname in inner):
        return condition.region
    return Condition.at_least_zero(slack + 1).region


def _inside(index: Expr, length: Expr | None) -> Region | None:
    if length is None or length is lp.auto or not Linear.of(index).is_affine or not names_in(index):
        return None
    return Region.where(p.LogicalAnd(in_bounds([index], [length])))
