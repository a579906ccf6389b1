"""Steps that reshape a loop nest: tiling, unrolling, fusion and fission."""

from __future__ import annotations

from typing import TYPE_CHECKING

import loopy as lp
import pymbolic.primitives as p

from loopwright.common.errors import BuildError, IllegalStep, StepError
from loopwright.ir.domains import Domains, conditions_of
from loopwright.ir.loops import Kind, kind_of, members
from loopwright.ir.nest import nest
from loopwright.ir.polyhedra import Domain, Region, domain_inames, domain_parameters
from loopwright.ir.statements import all_loops, uses_of
from loopwright.transforms.fusion.selection import statements_named
from loopwright.transforms.fusion.stages import unstaged
from loopwright.transforms.kernel import Names, loop_of, new_name, retagged, summed_loops
from loopwright.transforms.twins import in_loops, with_twins

if TYPE_CHECKING:
    from loopwright.transforms.schedule import Schedule


def tile(s: Schedule, /, **lengths: int) -> Schedule:
    """Cut several loops into blocks, and finish one block before the next.

        for i:                  for i_outer, j_outer:
            for j:      ->          for i_inner, j_inner:
                f(i, j)                 f(i, j)

    The outer loops nest in the order given, and so do the inner ones.
    """
    names = []
    for iname, length in lengths.items():
        names.append(tuple(new_name(s._knl, None, f"{iname}_{part}") for part in ("outer", "inner")))
        s = s.split(iname, length, names=names[-1])
    return s.reorder(*zip(*names, strict=True))


def unroll(s: Schedule, iname: str, n: int | None = None) -> Schedule:
    """Write out a loop's iterations: all of them, or `n` at a time.

        for i:                  for i_outer:
            f(i)        ->          f(2*i_outer); f(2*i_outer + 1)

    With `n`, the loop is first split into `NAME_outer` and `NAME_inner`.
    """
    iname = loop_of(s._knl, iname)
    if kind_of(s._knl, iname) is not Kind.JAMMED:
        return s.tag(**{iname: "unr"}) if n is None else s.split(iname, n, inner="unr")
    # The loop has moved inside a reduction, and stays there.
    if n is None:
        return s.tag(**{iname: "ilp"})
    return s._with(retagged(s._knl, iname)).split(iname, n, outer="ilp.seq", inner="ilp")


def fuse(s: Schedule, first: str, second: str) -> lp.LoopKernel:
    """Run two loops with the same bounds as one, which has the name and the tag of `first`.

        for i: f(i)             for i:
        for j: g(j)     ->          f(i); g(i)

    The loops of two reductions fuse too, so that one pass over the data feeds both.
    """
    knl = s._flat
    first, second = loop_of(knl, first), loop_of(knl, second)
    inside, summed = members(knl), summed_loops(knl)
    if first == second or inside[first] & inside[second]:
        raise StepError(f"{first} and {second} must be two loops side by side, not one inside the other")
    if (first in summed) != (second in summed):
        raise IllegalStep(f"only one of {first} and {second} is the loop of a reduction")
    needs = knl.recursive_insn_dep_map()
    sums = [insn.id for insn in knl.instructions if insn.reduction_inames() & {first, second}]
    if waiting := [(one, other) for one in sums for other in sums if other in needs[one]]:
        raise IllegalStep("statement {} waits for the finished reduction of {}".format(*waiting[0]))
    fused = knl.copy(
        domains=_merged(s, first, second),
        instructions=[in_loops(insn, {second: first}, sharing=True) for insn in knl.instructions],
        loop_priority=frozenset(tuple(first if i == second else i for i in chain) for chain in knl.loop_priority),
        inames={name: iname for name, iname in knl.inames.items() if name != second},
    )
    domains, same = Domains(fused), _equal(first, second)
    for insn, new in zip(knl.instructions, fused.instructions, strict=True):
        for is_inside in (False, True):
            loops, new_loops = (i.within_inames.union(i.reduction_inames() if is_inside else ()) for i in (insn, new))
            before, after = s._domains.region(loops) & domains.assumptions, domains.region(new_loops)
            before = (before & same).without([second]) if second in loops else before
            if not (before <= after and after & domains.assumptions <= before):
                raise IllegalStep(f"{first} and {second} have different bounds")
    users = ((name, [access.inames for _, access in uses_of(knl, name)]) for name in knl.temporary_variables)
    joined = (
        name for name, uses in users if {(first in u, second in u) for u in uses} == {(True, False), (False, True)}
    )
    return _nestable(unstaged(fused, joined))


def _equal(first: str, second: str) -> Region:
    return Region.exactly(p.Comparison(p.Variable(first), "==", p.Variable(second)))


def _merged(s: Schedule, first: str, second: str) -> list[Domain]:
    """The domains with `first` in place of `second`."""
    knl, home = s._flat, s._flat.get_home_domain_index(first)
    domains: list[Domain | None] = []
    children = []
    for at, domain in enumerate(knl.domains):
        own = [iname for iname in domain_inames(domain) if iname != second]
        if second not in (*domain_inames(domain), *domain_parameters(domain)):
            domains.append(domain)
            continue
        conditions = conditions_of(domain)
        kept = Region.all_of(c.region for c in conditions if c.names.intersection(own) or second not in c.names)
        region = (kept & _equal(first, second)).without([second])
        is_child = at != home and first in region.names
        children += [region.to_domain(own)] if own and is_child else []
        domains.append(region.to_domain(own) if own and not is_child else None)
    return [domain for domain in (*domains[: home + 1], *children, *domains[home + 1 :]) if domain is not None]


def fission(s: Schedule, iname: str, statements: Names) -> lp.LoopKernel:
    """Move `statements`, and those in the loop that wait for them, to a second loop `NAME_second`.

        for i:                  for i: f(i)
            f(i); g(i)  ->      for i_second: g(i_second)

    A statement is named by its id, by the variable that it writes or by one of loopy's match expressions. Inner loops
    that both parts use are doubled too.
    """
    knl = s._flat
    iname = loop_of(knl, iname)
    if iname in summed_loops(knl):
        raise StepError(f"{iname} is the loop of a reduction. Name a loop around the statements.")
    body = [insn for insn in knl.instructions if iname in insn.within_inames]
    chosen = {insn.id for insn in statements_named(knl, statements, body, f"in loop {iname} ")}
    needs = knl.recursive_insn_dep_map()
    chosen |= {insn.id for insn in body if chosen & needs[insn.id]}
    if not chosen or len(chosen) == len(body):
        raise StepError(f"that leaves one of the two loops over {iname} empty")

    going, staying = (all_loops(*(insn for insn in body if (insn.id in chosen) is side)) for side in (True, False))
    inside, order = members(knl), s._order
    outer = {other for other in going if inside[other] > inside[iname]}
    before = order[: order.index(iname)] if iname in order else []
    outer |= {other for other in going if inside[other] == inside[iname] and (other in before or other not in order)}
    outer -= {iname}
    doubled = (going & staying) - outer
    while tied := {other for other in going - outer - doubled if s._domains.coupled([other]) & doubled}:
        doubled |= tied
    knl, twins = with_twins(knl, doubled, "second", kept=outer)
    sums = {loop for insn in body if insn.id in chosen for loop in insn.reduction_inames()} & twins.keys()
    if feeding := [insn.id for insn in knl.instructions if insn.id not in chosen and insn.within_inames & sums]:
        raise IllegalStep(f"statement {feeding[0]} is inside the loop of a reduction, and cannot be parted from it")
    insns = [in_loops(insn, twins) if insn.id in chosen else insn for insn in knl.instructions]
    domains = Domains(knl)
    for insn in (insn for insn in body if insn.id in chosen):
        had = s._domains.region(all_loops(insn)).renamed(twins) & domains.assumptions
        has = domains.region(twins.get(loop, loop) for loop in all_loops(insn)) & domains.assumptions
        if not had <= has <= had:
            raise IllegalStep(f"statement {insn.id} lies in a loop that is bounded by {iname}, and cannot move with it")
    return _nestable(knl.copy(instructions=insns))


def _nestable(knl: lp.LoopKernel) -> lp.LoopKernel:
    try:
        nest(knl)
    except BuildError as error:
        raise IllegalStep(str(error)) from None
    return knl
