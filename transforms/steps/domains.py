"""Steps on a kernel's sizes and domains."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

import loopy as lp
import numpy as np
import pymbolic.primitives as p
from loopy.symbolic import Reduction, parse
from loopy.transform.parameter import _fix_parameter

from loopwright.common.errors import BuildError, IllegalStep, StepError, unknown
from loopwright.ir.domains import Domains, conditions_of, limit, sides, tied_groups
from loopwright.ir.interface import size_names
from loopwright.ir.linear import Expr, Linear, names_in, rewritten, substituted
from loopwright.ir.loops import Kind, bound_writers, kind_of
from loopwright.ir.polyhedra import Domain, Region, domain_inames, domain_parameters
from loopwright.ir.prepare import quiet_loopy
from loopwright.ir.statements import Instruction, all_loops
from loopwright.ir.tags import Independent
from loopwright.ir.value_types import INT32, Types
from loopwright.ir.variables import declared_dtype
from loopwright.transforms.kernel import Names, count_of, loop_of, loops_of, names_of, new_name
from loopwright.transforms.moved_values import counter_type, is_address, settled
from loopwright.transforms.step import moved
from loopwright.transforms.twins import in_loops

if TYPE_CHECKING:
    from loopwright.transforms.schedule import Schedule


def assume(s: Schedule, condition: str) -> lp.LoopKernel:
    """Promise something about the sizes, such as ``n % 4 == 0 and n >= 4``. Every call checks the promise.

    for i_outer:                    for i_outer:
        for i_inner in 0..3:  ->        for i_inner in 0..3:
            if i < n: f(i)                  f(i)
    """
    region, sizes = None, size_names(s._knl)
    if isinstance(condition, str):
        with contextlib.suppress(BuildError), quiet_loopy():
            region = Region.where(parse(condition.replace(" mod ", " % ").replace(" = ", " == ")))
    if region is None:
        raise StepError(f"{condition!r} is not a linear condition on the sizes, such as 'n % 4 == 0 and n > 0'")
    if strangers := sorted(region.names - sizes):
        raise StepError(unknown("size", strangers[0], sizes))
    region &= s._domains.assumptions
    if region.at(s.sizes).is_empty:
        raise IllegalStep(f"it cannot hold with the sizes {dict(s.sizes)} and what is assumed already")
    try:
        return s._knl.copy(assumptions=region.to_assumptions())
    except BuildError:
        raise StepError("an assumption cannot have alternatives: join its parts with `and` alone") from None


def assume_independent(s: Schedule, arrays: Names) -> lp.LoopKernel:
    """Promise that different iterations never depend on each other through `arrays`. Later steps take your word.

        for i:                          parallel for i:
            y[where[i]] = x[i]    ->        y[where[i]] = x[i]        allowed now, as `where` repeats no value

    Nothing can check this promise at the call. `lw.check` tests it on the inputs that you give it.
    """
    written = s._flat.get_written_variables()
    if not names_of(arrays):
        raise StepError(f"name at least one of the variables that the kernel writes: {', '.join(sorted(written))}")
    for name in names_of(arrays):
        if name not in written:
            raise StepError(unknown("written variable", name, written))
    return s._knl.copy(tags=s._knl.tags | {Independent(name) for name in names_of(arrays)})


def fix(s: Schedule, /, **sizes: int) -> lp.LoopKernel | Schedule:
    """Make sizes constants, so that loops over them can be unrolled and staged. They stop being arguments.

    for i in 0..n-1:    ->      for i in 0..34:
        f(i)                        f(i)
    """
    known = size_names(s._knl)
    for name, value in sizes.items():
        if name not in known:
            raise StepError(unknown("size", name, known))
        if count_of(name, value, 0) != s.sizes.get(name, value):
            raise IllegalStep(f"{name} is {s.sizes[name]} in this problem")
    if s._domains.assumptions.at(sizes).is_empty:
        raise IllegalStep("the kernel assumes otherwise")
    s = _with_typed_values(s, sizes)
    if not has_empty_domain(s._knl, sizes):
        return _fixed(s._knl, sizes)
    fixed = s._with(_fixed(decouple(s), sizes))
    check_still_run(s._flat.instructions, s._domains, sizes, fixed._domains, {})
    return fixed


def has_empty_domain(knl: lp.LoopKernel, sizes: Mapping[str, int]) -> bool:
    """An empty domain keeps none of its bounds, so the loops that do run have to leave it before `sizes` are put in."""
    return any(Region.of_domain(domain).at(sizes).is_empty for domain in knl.domains)


def check_still_run(
    insns: Iterable[Instruction], before: Domains, sizes: Mapping[str, int], after: Domains, names: Mapping[str, str]
) -> None:
    """The loops that run at `sizes` must do so in the domains `after`, where they may have other `names`."""
    for insn in insns:
        for loops in (insn.within_inames, *(insn.within_inames | {iname} for iname in insn.reduction_inames())):
            if not before.region(loops).at(sizes).is_empty and after.region(names.get(i, i) for i in loops).is_empty:
                raise IllegalStep(
                    f"statement {insn.id} shares its domain with a loop that would be empty. Decouple it."
                )


def _fixed(knl: lp.LoopKernel, sizes: Mapping[str, int]) -> lp.LoopKernel:
    """loopy's `fix_parameters` takes sizes as keywords, and so none that has the name of one of its own."""
    for name, value in sizes.items():
        knl = _fix_parameter(knl, name, value)
    return knl


def _with_typed_values(s: Schedule, sizes: Mapping[str, int]) -> Schedule:
    """Where a size serves as a value it becomes a number of the width that it had. A plain one has none."""

    declared = {name: declared_dtype(s._flat.arg_dict[name]) for name in sizes}
    numbers = {name: dtype.type(sizes[name]) for name, dtype in declared.items() if dtype and dtype != INT32}
    indices = s._flat.all_inames() | size_names(s._flat)

    def beside_data(part: Expr) -> Expr | None:
        """In a subscript only the outermost sums and products have no width."""
        is_outermost = isinstance(part, tuple | p.Subscript | p.Sum | p.Product)
        return None if is_outermost else part if names_in(part) <= indices else substituted(part, numbers)

    def fixed(knl: lp.LoopKernel, types: Types | None) -> list[Instruction]:
        def within(expr: Expr, result: Expr) -> Expr:
            def change(part: Expr) -> Expr | None:
                if isinstance(part, p.Variable) and part.name in sizes:
                    return (counter_type(types, part, types(result)).type if types else np.int32)(sizes[part.name])
                if isinstance(part, Reduction):
                    body = within(part.expr, part)
                    return Reduction(part.operation, tuple(part.inames), body, part.allow_simultaneous)
                if isinstance(part, p.Subscript) and numbers:
                    return rewritten(part, beside_data)
                return part if is_address(knl, part) else None

            return rewritten(expr, change)

        return [
            insn.with_transformed_expressions(functools.partial(within, result=insn.assignees[0]))
            if isinstance(insn, lp.MultiAssignmentBase) and insn.assignees
            else insn
            for insn in knl.instructions
        ]

    if fixed(s._flat, None) == list(s._flat.instructions):
        return s
    s, types = settled(s)
    return s._with(s._flat.copy(instructions=fixed(s._flat, types)))


def decouple(s: Schedule, inames: Names | None = None, parents: Names = ()) -> lp.LoopKernel:
    """Move loops out of their domain into one of their own, which may depend on the loops `parents` and on the sizes.

        {[i, j]: 0<=i<n and 0<=j<=i}    ->    {[i]: 0<=i<n}, [i] -> {[j]: 0<=j<=i}

    The iterations stay the same, and small domains keep loopy's own analyses fast. With no loops named, every domain
    is broken into its independent parts.
    """
    knl = s._knl
    if inames is None:
        parents_of_others = {name for domain in knl.domains for name in domain_parameters(domain)}
        return knl.copy(domains=[part for domain in knl.domains for part in _parts(knl, domain, parents_of_others)])
    loops, around = loops_of(knl, inames), loops_of(knl, parents)
    if both := sorted(set(loops) & set(around)):
        raise StepError(f"loop {both[0]} cannot be its own parent")
    for _, group in itertools.groupby(sorted(loops, key=knl.get_home_domain_index), key=knl.get_home_domain_index):
        knl = _decoupled(knl, list(group), around)
    return knl


def _parts(knl: lp.LoopKernel, domain: Domain, held: Collection[str]) -> list[Domain]:
    """A domain as independent ones. The loops `held` are parents of other domains, and stay together at the end."""
    inames, conditions = domain_inames(domain), conditions_of(domain)
    kept = frozenset(held).intersection(inames)
    groups = tied_groups(inames, [*(condition.names for condition in conditions), kept])
    if len(groups) < 2 or Region.of_domain(domain).is_empty or knl.all_inames().intersection(domain_parameters(domain)):
        return [domain]
    groups.sort(key=lambda group: (bool(group & kept), min(map(inames.index, group))))
    return [
        Region.all_of(c.region for c in conditions if c.names & group or c.names.isdisjoint(inames)).to_domain(
            [iname for iname in inames if iname in group]
        )
        for group in groups
    ]


def _decoupled(knl: lp.LoopKernel, inames: Sequence[str], parents: Collection[str]) -> lp.LoopKernel:
    at = knl.get_home_domain_index(inames[0])
    whole = Region.of_domain(knl.domains[at])
    rest = [iname for iname in domain_inames(knl.domains[at]) if iname not in inames]
    if not rest:
        return knl
    conditions = whole.conditions()
    # The rest run even where a loop that is not tied to them is empty. One that is may imply a bound of theirs.
    groups = tied_groups([*rest, *inames], [condition.names for condition in conditions])
    apart = {iname for group in groups if group.isdisjoint(rest) for iname in group}
    outer = Region.all_of(c.region for c in conditions if c.names.isdisjoint(apart)).without(inames)

    def inner(kept: Collection[str]) -> Region:
        tied = Region.all_of(c.region for c in conditions if not c.names.isdisjoint(inames))
        dropped = [iname for iname in rest if iname not in kept]
        return whole.without(dropped) if tied.names.intersection(dropped) else tied

    if not outer & inner(parents) <= whole:
        needed = list(rest)
        for iname in rest:
            if iname not in parents and outer & inner([n for n in needed if n != iname]) <= whole:
                needed.remove(iname)
        stray = ((outer & inner(parents)) - whole).sample()
        raise IllegalStep(
            f"the bounds of {', '.join(inames)} involve other loops, and apart they would also run "
            f'{", ".join(f"{name}={value}" for name, value in stray.items())}. Use parents="{",".join(needed)}".'
        )
    try:
        parts = [outer.to_domain(rest), inner(parents).to_domain(inames)]
    except BuildError as error:
        raise IllegalStep(str(error)) from None
    return knl.copy(domains=[*knl.domains[:at], *parts, *knl.domains[at + 1 :]])


def from_zero(s: Schedule, iname: str) -> Schedule:
    """Replace a loop by `NAME_offset`, which counts from zero, so that a split starts with a whole block.

        for j in first..stop-1:         for j_offset in 0..stop-first-1:
            f(j)                ->          f(first + j_offset)

    The loop needs one lower bound, and a domain of its own on which no other depends.
    """
    knl = s._flat
    iname = loop_of(knl, iname)
    if kind_of(knl, iname) is not Kind.PLAIN:
        raise StepError(f"loop {iname} is tagged already")
    home = knl.get_home_domain_index(iname)
    if domain_inames(knl.domains[home]) != [iname] or any(iname in domain_parameters(d) for d in knl.domains):
        raise IllegalStep(f"loop {iname} shares its domain, or bounds another loop. Decouple it first.")
    region, name = Region.of_domain(knl.domains[home]), new_name(knl, None, f"{iname}_offset")
    lower, _ = sides(region, iname)
    if len(lower) != 1 or not (value := Linear.of(limit(lower, iname)) + Linear.of(name)).is_affine:
        raise IllegalStep(f"loop {iname} has no single, linear lower bound")
    tie = Region.exactly(p.Comparison(p.Variable(iname), "==", value.expr))
    writers = bound_writers(knl)[iname]

    def shifted(insn: Instruction) -> Instruction:
        if iname not in all_loops(insn):
            return insn
        return in_loops(insn, {iname: name}, {iname: value.expr}).copy(depends_on=insn.depends_on | writers)

    knl = knl.copy(
        domains=[*knl.domains[:home], (region & tie).without([iname]).to_domain([name]), *knl.domains[home + 1 :]],
        instructions=list(map(shifted, knl.instructions)),
        loop_priority=frozenset(tuple(name if i == iname else i for i in chain) for chain in knl.loop_priority),
        inames={key: loop for key, loop in knl.inames.items() if key != iname},
    )
    return moved(s._with(knl), {iname: value.expr})
