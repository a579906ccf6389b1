"""Give some statements loops of their own, with the same bounds and tags as the loops that they had."""

from __future__ import annotations

from collections.abc import Collection, Mapping

import loopy as lp
import pymbolic.primitives as p
from loopy.symbolic import Reduction

from loopwright.ir.domains import Domains, conditions_of
from loopwright.ir.linear import Expr, rewritten
from loopwright.ir.polyhedra import Region, domain_inames, domain_parameters
from loopwright.ir.statements import Instruction

_Names = Mapping[str, str]


def with_twins(
    knl: lp.LoopKernel, inames: Collection[str], suffix: str, *, kept: Collection[str], also: _Names | None = None
) -> tuple[lp.LoopKernel, dict[str, str]]:
    """Copy the domains of `inames`, and return the new name of each loop. The copies share the loops `kept`.

    `also` renames variables on which the bounds depend.
    """
    domains = Domains(knl)
    copied = (domains.coupled(set(inames) - set(kept)) | set(inames)) - set(kept)
    fresh = knl.get_var_name_generator()
    twins = {iname: fresh(f"{iname}_{suffix}") for iname in sorted(copied)}
    homes, copies = sorted(set(map(knl.get_home_domain_index, copied))), []
    for home in homes:
        conditions = conditions_of(knl.domains[home])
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


def renamed(expr: Expr, names: _Names, values: Mapping[str, Expr], *, sharing: bool = False) -> Expr:
    """With other `names` for the loops of reductions, and `values` for variables. `sharing` lets them share a loop."""

    def change(part: Expr) -> Expr | None:
        if isinstance(part, Reduction):
            inames = tuple(names.get(iname, iname) for iname in part.inames)
            return Reduction(part.operation, inames, rewritten(part.expr, change), part.allow_simultaneous or sharing)
        return values.get(part.name) if isinstance(part, p.Variable) else None

    return rewritten(expr, change)


def in_loops(
    insn: Instruction, names: _Names, values: Mapping[str, Expr] | None = None, *, sharing: bool = False
) -> Instruction:
    """The statement with other names for its loops and variables. In expressions `values` may stand for those."""
    values = values or {old: p.Variable(new) for old, new in names.items()}
    insn = insn.with_transformed_expressions(lambda expr: renamed(expr, names, values, sharing=sharing))
    return insn.copy(within_inames=frozenset(names.get(iname, iname) for iname in insn.within_inames))
