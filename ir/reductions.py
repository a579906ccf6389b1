"""Have loopy turn reductions into statements."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping

import loopy as lp
import numpy as np
import pymbolic.primitives as p
from loopy.symbolic import Reduction, SubstitutionMapper, TypeCast, UncachedIdentityMapper

from loopwright.common.errors import BuildError
from loopwright.ir.domains import Domains
from loopwright.ir.functions import CONSTANTS
from loopwright.ir.intake.bfloat16 import in_disguise
from loopwright.ir.linear import Expr, Interval, Linear, names_in, substituted
from loopwright.ir.loops import Kind, kind_of
from loopwright.ir.polyhedra import Domain, Region, domain_inames
from loopwright.ir.statements import all_loops, array_name, loops_by_use, value_of
from loopwright.ir.value_types import Types
from loopwright.ir.variables import dtype_of, variables_of

_BATCH = 32
_WIDER = {np.dtype(name): np.float32 if name == "f2" else np.int32 for name in ("i1", "i2", "u1", "u2", "f2")}


def accumulators(prepared: lp.TranslationUnit, unit: lp.TranslationUnit) -> set[str]:
    """The temporaries that the reductions of `unit` have been given in `prepared`."""
    added = prepared.default_entrypoint.temporary_variables.keys() - unit.default_entrypoint.temporary_variables.keys()
    return {name for name in added if name.startswith("acc_")}


def preprocessed(unit: lp.TranslationUnit) -> lp.TranslationUnit:
    """`loopy.preprocess_kernel`, with what it gets wrong for a reduction across work-items put right.

    loopy takes the items' loops to start at zero. And it works out their lengths as functions of every outer loop,
    which can take minutes once a triangle has been split a few times. So it is shown plain boxes in their place.
    """
    return in_disguise(_with_boxes_for_items, unit)


def _with_boxes_for_items(unit: lp.TranslationUnit) -> lp.TranslationUnit:
    unit = _with_wide_extremes(unit)
    knl = unit.default_entrypoint
    if not any(kind_of(knl, iname) is Kind.ITEM for insn in knl.instructions for iname in insn.reduction_inames()):
        return _preprocessed(unit)
    domains = Domains(knl)
    items = (iname for iname in sorted(domains.inames) if kind_of(knl, iname) is Kind.ITEM)
    boxes = {iname: (ends[0], max(ends)) for iname in items if (ends := domains.interval(iname))}
    for iname in sorted(frozenset().union(*(insn.reduction_inames() for insn in knl.instructions)) - boxes.keys()):
        if kind_of(knl, iname) is Kind.ITEM:
            raise BuildError(
                f"the reduction over {iname} is on work-items, so it needs a constant length. Split it first."
            )
    shown = [part for domain in knl.domains for part in _boxed(domain, boxes)]
    result = _preprocessed(unit.with_kernel(knl.copy(domains=shown)))
    done = result.default_entrypoint
    added = [domain for domain in done.domains if domains.inames.isdisjoint(domain_inames(domain))]
    done = done.copy(domains=[*knl.domains, *filter(domain_inames, added)])
    firsts = {iname: first for iname, (first, _) in boxes.items() if first}
    return result.with_kernel(_from_zero(done, accumulators(result, unit), firsts) if firsts else done)


def _preprocessed(unit: lp.TranslationUnit) -> lp.TranslationUnit:
    """loopy leaves some of the temporaries that it adds without a type."""
    unit = lp.preprocess_kernel(_in_batches(_with_starting_values(unit)))
    is_typed = all(variable.dtype for variable in variables_of(unit.default_entrypoint))
    return unit if is_typed else lp.infer_unknown_types(unit, expect_completion=True)


def _in_batches(unit: lp.TranslationUnit) -> lp.TranslationUnit:
    """loopy copies the kernel for each reduction. So where there are many, it is shown a few statements at a time.

    That gives the same unless one reduction changes other statements, or new ids might be taken.
    """
    knl, summed = unit.default_entrypoint, loops_by_use(unit.default_entrypoint)[1]
    if len(summed) <= _BATCH or any(kind_of(knl, iname).is_hardware for iname in summed):
        return unit
    for insn in knl.instructions:
        if isinstance(insn, lp.BarrierInstruction) or len(insn.assignees) > 1 or re.search("_init|_update", insn.id):
            return unit
    homes = {iname: at for at, domain in enumerate(knl.domains) for iname in domain_inames(domain)}
    done, temporaries = list[lp.InstructionBase](), knl.temporary_variables
    for start in range(0, len(knl.instructions), _BATCH):
        insns = knl.instructions[start : start + _BATCH]
        domains = [knl.domains[at] for at in sorted({homes[iname] for iname in all_loops(*insns)})] or knl.domains
        others = frozenset().union(*(insn.depends_on for insn in insns)) - {insn.id for insn in insns}
        insns = [*insns, *map(lp.NoOpInstruction, others)]
        batch = knl.copy(instructions=insns, domains=domains, temporary_variables=temporaries)
        unit = lp.realize_reduction(unit.with_kernel(batch), unknown_types_ok=False)
        done += (insn for insn in unit.default_entrypoint.instructions if insn.id not in others)
        temporaries = unit.default_entrypoint.temporary_variables
    return unit.with_kernel(knl.copy(instructions=done, temporary_variables=temporaries))


def _with_starting_values(unit: lp.TranslationUnit) -> lp.TranslationUnit:
    """loopy starts a minimum from a name such as INT_MAX. Where the user has taken that name, a number stands in."""
    knl = unit.default_entrypoint
    if not (taken := {name: value for name, value in CONSTANTS.items() if name in knl.all_variable_names()}):
        return unit
    unit = lp.realize_reduction(unit, unknown_types_ok=False)
    realised = unit.default_entrypoint

    def started(insn: lp.InstructionBase) -> lp.InstructionBase:
        is_start = insn.id not in knl.id_to_insn and "_init" in insn.id and names_in(value_of(insn)) <= taken.keys()
        return insn.with_transformed_expressions(lambda expr: substituted(expr, taken)) if is_start else insn

    return unit.with_kernel(realised.copy(instructions=list(map(started, realised.instructions))))


def _with_wide_extremes(unit: lp.TranslationUnit) -> lp.TranslationUnit:
    """loopy has no starting value for the minimum or the maximum of some narrow types, so those get 32 bits."""
    knl = unit.default_entrypoint
    if not any(dtype_of(v) in _WIDER for v in variables_of(knl)):
        return unit
    type_of = Types(knl, unit.callables_table)

    class Widener(UncachedIdentityMapper):
        def map_reduction(self, expr: Reduction) -> Expr:
            body = self.rec(expr.expr)
            first, *rest = body if isinstance(body, tuple) else [body]
            if str(expr.operation) in ("min", "max", "argmin", "argmax") and (wider := _WIDER.get(type_of(first))):
                body = (TypeCast(wider, first), *rest) if rest else TypeCast(wider, first)
            return Reduction(expr.operation, tuple(expr.inames), body, expr.allow_simultaneous)

    insns = [insn.with_transformed_expressions(Widener()) for insn in knl.instructions]
    return unit.with_kernel(knl.copy(instructions=insns))


def _boxed(domain: Domain, boxes: Mapping[str, Interval]) -> list[Domain]:
    own = [iname for iname in domain_inames(domain) if iname in boxes]
    if not own:
        return [domain]
    rest = Region.of_domain(domain).without(own).to_domain([i for i in domain_inames(domain) if i not in own])
    return [*(Region.box({iname: boxes[iname]}).to_domain([iname]) for iname in own), rest]


def _from_zero(knl: lp.LoopKernel, arrays: Collection[str], firsts: Mapping[str, int]) -> lp.LoopKernel:
    """In the subscripts of `arrays`, count each loop of `firsts` from its first value."""
    counted = {iname: (Linear.of(iname) - first).expr for iname, first in firsts.items()}

    def change(expr: Expr) -> Expr | None:
        if isinstance(expr, p.Subscript) and array_name(expr) in arrays:
            return p.Subscript(expr.aggregate, substituted(expr.index, counted))
        return None

    return knl.copy(instructions=[i.with_transformed_expressions(SubstitutionMapper(change)) for i in knl.instructions])
