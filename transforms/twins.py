"""Give some statements loops of their own, with the same bounds and tags as the loops that they had."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import pymbolic.primitives as p
from loopy.symbolic import Reduction

from loopwright.backends.linear import Expr
from loopwright.backends.polyhedra import Region, domain_inames, domain_parameters
from loopwright.transforms.kernel import rewritten


def with_twins(
    knl: Any, inames: Collection[str], suffix: str, *, kept: Collection[str] = (), also: Mapping[str, str] | None = None
) -> tuple[Any, dict[str, str]]:
    """Copy the domains of `inames`, and return the new name of each loop. The copies share the loops `kept`.

    `also` renames variables on which the bounds depend.
    """
    homes: set[int] = set()
    pending = [iname for iname in inames if iname not in kept]
    while pending:
        if (home := knl.get_home_domain_index(pending.pop())) not in homes:
            homes.add(home)
            pending += [n for n in domain_parameters(knl.domains[home]) if n in knl.inames and n not in kept]
    fresh = knl.get_var_name_generator()
    own = {home: [n for n in domain_inames(knl.domains[home]) if n not in kept] for home in sorted(homes)}
    twins = {iname: fresh(f"{iname}_{suffix}") for loops in own.values() for iname in loops}
    copies = [
        Region.of_domain(knl.domains[home]).renamed({**twins, **(also or {})}).to_domain([twins[n] for n in loops])
        for home, loops in own.items()
    ]
    knl = knl.copy(domains=[*knl.domains, *copies])
    tagged = {twins[n]: knl.inames[twins[n]].copy(tags=knl.inames[n].tags) for n in twins if n in inames}
    chains = {tuple(twins.get(iname, iname) for iname in chain) for chain in knl.loop_priority}
    return knl.copy(inames={**knl.inames, **tagged}, loop_priority=knl.loop_priority | chains), twins


def renamed(expr: Expr, names: Mapping[str, str]) -> Expr:
    """With other names for variables and loops, those of reductions included."""

    def change(part: Expr) -> Expr | None:
        if isinstance(part, Reduction):
            inames = tuple(names.get(iname, iname) for iname in part.inames)
            return Reduction(part.operation, inames, rewritten(part.expr, change), part.allow_simultaneous)
        return p.Variable(names[part.name]) if isinstance(part, p.Variable) and part.name in names else None

    return rewritten(expr, change)


def moved(insn: Any, names: Mapping[str, str]) -> Any:
    """The statement with other names for its loops and variables."""
    insn = insn.with_transformed_expressions(lambda expr: renamed(expr, names))
    return insn.copy(within_inames=frozenset(names.get(iname, iname) for iname in insn.within_inames))
