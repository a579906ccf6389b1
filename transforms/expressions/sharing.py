"""The step that computes once what statements or loops compute again and again."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast

import loopy as lp
import pymbolic.primitives as p

from loopwright.common.errors import StepError, unknown
from loopwright.ir.interface import size_names
from loopwright.ir.linear import Linear, is_integer
from loopwright.ir.loops import loop_order
from loopwright.ir.polyhedra import domain_inames, domain_parameters
from loopwright.ir.statements import all_loops
from loopwright.ir.tags import Staged
from loopwright.ir.value_types import Types
from loopwright.transforms.expressions.choosing import Scales, Use, most_saving
from loopwright.transforms.expressions.repeats import with_part
from loopwright.transforms.fusion.selection import statements_named
from loopwright.transforms.kernel import Names, loops_of, pinned
from loopwright.transforms.moved_values import settled
from loopwright.transforms.step import Chosen
from loopwright.transforms.twins import renamed

if TYPE_CHECKING:
    from loopwright.transforms.schedule import Schedule


def share(
    s: Schedule, statements: Names | None = None, *, tiled: Names = (), sizes: Mapping[str, int] | None = None
) -> Chosen:
    """Compute once, into a temporary, each value that several statements hold or that a loop repeats, if that pays.

        for e, i:                                           for e, k: y_part[e,k] = sum(j, b[k,j] * x[e,j])
            y[e,i] = sum(k, a[i,k] *                 ->     for e, i: y[e,i] = sum(k, a[i,k] * y_part[e,k])
                            sum(j, b[k,j] * x[e,j]))

    The costs of storing and of recomputing are weighed at `sizes`, by default the planned ones. Repeats by the loops
    `tiled` do not count, since a tile of registers will share those.
    """
    if sizes is None:
        sizes = {name: value for name, value in s.sizes.items() if name in size_names(s._flat)}
    if not isinstance(sizes, Mapping) or not all(map(is_integer, sizes.values())):
        raise StepError(f"sizes gives each size an integer, as in {{'n': 1000}}, which {sizes!r} does not")
    if strays := sorted(sizes.keys() - size_names(s._flat), key=str):
        raise StepError(unknown("size", strays[0], size_names(s._flat)))
    s, types = settled(s)
    knl = s._flat
    insns = [insn for insn in knl.instructions if isinstance(insn, lp.Assignment)]
    named = insns if statements is None else statements_named(knl, statements, [*insns])
    loops, pending, uses = loops_of(knl, tiled), [insn.id for insn in named], dict[str, list[Use]]()
    while types and pending:
        scales = Scales(s, Types(knl, types.callables), sizes, loops)
        uses |= {id_: list(scales.uses(cast("lp.Assignment", knl.id_to_insn[id_]))) for id_ in pending}
        pending = []
        if chosen := most_saving(use for each in uses.values() for use in each):
            knl, id_ = _stored(knl, chosen)
            s, pending = s._with(knl)._noting(_flat=knl), [id_, *dict.fromkeys(use.at.insn.id for use in chosen)]
    recorded: dict[str, Any] = {"sizes": dict(sizes)} if sizes else {}
    return Chosen(s._with(knl), recorded)


def _stored(knl: lp.LoopKernel, uses: Sequence[Use]) -> tuple[lp.LoopKernel, str]:
    """With a statement that fills a temporary for `uses`, and that statement's id."""
    first, fresh = uses[0], knl.get_var_name_generator()
    assert first.table
    _, dtype, earlier, axes, region = first.table
    name = fresh(f"{first.at.insn.assignee_name.partition('_part')[0]}_part")
    twins = {iname: fresh(f"{name}_dim_{axis}") for axis, iname in enumerate(axes)}

    def element(use: Use, names: Mapping[str, str]) -> p.Subscript | p.Variable:
        places = zip(use.moving, axes.values(), strict=True)
        index = tuple((Linear.of(names.get(iname, iname)) - start).expr for iname, (start, _) in places)
        return p.Subscript(p.Variable(name), index) if index else p.Variable(name)

    value = renamed(first.at.guarded, {}, {iname: p.Variable(twin) for iname, twin in twins.items()})
    if not twins and (needed := tuple(condition.expr for condition in region.conditions())):
        value = p.If(p.LogicalAnd(needed), value, 0)  # Where the loops around its uses are empty, it reads nothing.
    fill = lp.Assignment(
        element(first, twins),
        value,
        id=knl.get_instruction_id_generator()(name),
        within_inames=frozenset([*first.outer, *twins.values()]),
        depends_on=earlier,
        depends_on_is_final=True,
    )
    edited: dict[str, lp.Assignment] = {}
    for use in sorted(uses, key=lambda use: -len(use.at.path)):
        insn = edited.get(use.at.insn.id, use.at.insn)
        expression = with_part(insn.expression, use.at.path, use.at.node_with(element(use, {})))
        edited[insn.id] = insn.copy(expression=expression, depends_on=insn.depends_on | {fill.id})
    insns = [edited.get(insn.id, insn) for insn in knl.instructions]
    insns.insert(next(at for at, insn in enumerate(insns) if insn.id in edited), fill)
    temporary = lp.TemporaryVariable(
        name,
        dtype,
        shape=tuple(length for _, length in axes.values()),
        address_space=lp.AddressSpace.GLOBAL if twins and not first.outer else lp.auto,
        tags=frozenset({Staged()} if first.outer and twins else ()),
    )
    gone = {iname for use in uses for iname in use.at.inner} - all_loops(*insns)
    gone -= {iname for domain in knl.domains for iname in domain_parameters(domain)}
    domains = [domain for domain in knl.domains if not set() < set(domain_inames(domain)) <= gone]
    domains += [region.renamed(twins).to_domain([*twins.values()])] if twins else []
    left = {iname for domain in domains for iname in domain_inames(domain)}
    knl = knl.copy(
        domains=domains,
        inames={iname: each for iname, each in knl.inames.items() if iname in left},
        instructions=insns,
        temporary_variables={**knl.temporary_variables, name: temporary},
    )
    return pinned(knl, loop_order(knl, [(*first.outer, *twins.values())])), fill.id
