"""Give some statements loops of their own, with the same bounds and tags as the loops that they had."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import pymbolic.primitives as p
from loopy.symbolic import Reduction

from loopwright.ir.domains import Domains
from loopwright.ir.linear import Expr
from loopwright.ir.polyhedra import Region, domain_inames, domain_parameters
from loopwright.transforms.kernel import rewritten


def with_twins(
    knl: Any, inames: Collection[str], suffix: str, *, kept: Collection[str] = (), also: Mapping[str, str] | None = None
) -> tuple[Any, dict[str, str]]:
    """Copy the domains of `inames`, and return the new name of each loop. The copies share the loops `kept`.

    `also` renames variables on which the bounds depend.
    """
    domains = Domains(knl)
    copied = (domains.coupled(set(inames) - set(kept)) | set(inames)) - set(kept)
    fresh = knl.get_var_name_generator()
    twins = {iname: fresh(f"{iname}_{suffix}") for iname in sorted(copied)}
    homes, copies = sorted(set(map(knl.get_home_domain_index, copied))), []
    for home in homes:
        conditions = Region.of_domain(knl.domains[home]).conditions()
        region = Region.all_of(c.region for c in conditions if c.names & copied or not c.names & domains.inames)
        loops = [twins[iname] for iname in domain_inames(knl.domains[home]) if iname in copied]
        copies.append(region.renamed({**twins, **(also or {})}).to_domain(loops))
    # loopy looks for a domain's parents among those just before it.
    is_nested = any(set(kept).intersection(domain_parameters(copy)) for copy in copies)
    at = homes[-1] + 1 if is_nested else len(knl.domains)
    knl = knl.copy(domains=[*knl.domains[:at], *copies, *knl.domains[at:]])
    tagged = {twins[n]: knl.inames[twins[n]].copy(tags=knl.inames[n].tags) for n in twins if n in inames}
    chains = {tuple(twins.get(iname, iname) for iname in chain) for chain in knl.loop_priority}
    return knl.copy(inames={**knl.inames, **tagged}, loop_priority=knl.loop_priority | chains), twins


def renamed(expr: Expr, names: Mapping[str, str], *, sharing: bool = False) -> Expr:
    """With other names for variables and loops. `sharing` lets several reductions use one loop."""

    def change(part: Expr) -> Expr | None:
        if isinstance(part, Reduction):
            inames = tuple(names.get(iname, iname) for iname in part.inames)
            return Reduction(part.operation, inames, rewritten(part.expr, change), part.allow_simultaneous or sharing)
        return p.Variable(names[part.name]) if isinstance(part, p.Variable) and part.name in names else None

    return rewritten(expr, change)


def in_loops(insn: Any, names: Mapping[str, str], *, sharing: bool = False) -> Any:
    """The statement with other names for its loops and variables."""
    insn = insn.with_transformed_expressions(lambda expr: renamed(expr, names, sharing=sharing))
    return insn.copy(within_inames=frozenset(names.get(iname, iname) for iname in insn.within_inames))
