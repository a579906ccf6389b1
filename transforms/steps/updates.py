"""Steps that go between reductions and loops that update totals, as in ``x = x + term``."""

from __future__ import annotations

from collections.abc import Sequence, Set
from typing import TYPE_CHECKING

import loopy as lp
import numpy as np
import pymbolic.primitives as p
from loopy.kernel.instruction import AtomicUpdate
from loopy.library.reduction import SumReductionOperation
from loopy.symbolic import Reduction, TypeCast

from loopwright.common.dtypes import is_half, number_kind
from loopwright.common.errors import IllegalStep, InputError, StepError
from loopwright.ir.arithmetic import starts_narrow
from loopwright.ir.linear import Expr, Linear, arithmetic, names_in, rewritten
from loopwright.ir.loops import Kind, is_fresh, kind_of, loop_order, members
from loopwright.ir.polyhedra import NEVER, Region
from loopwright.ir.prepare import quiet_loopy, typed
from loopwright.ir.statements import (
    Instruction,
    accesses,
    all_loops,
    array_name,
    index_of,
    is_negation,
    operands,
    subexpressions,
    tests_in_order,
    update_of,
)
from loopwright.ir.updates import SumOfUpdates, commutes, from_identity, identity, reduction_of
from loopwright.ir.value_types import Types, working
from loopwright.ir.variables import declared_dtype, known_shape
from loopwright.transforms.kernel import (
    Names,
    count_of,
    loop_of,
    loops_of,
    new_name,
    pinned,
    retagged,
    summed_loops,
    with_loops_over,
)
from loopwright.transforms.legality.events import Event, compared, same_element, some, where
from loopwright.transforms.legality.timeline import Timeline
from loopwright.transforms.moved_values import is_plain, sealed, settled
from loopwright.transforms.staging import constant_bounds

if TYPE_CHECKING:
    from loopwright.transforms.schedule import Schedule


def as_reduction(s: Schedule, iname: str) -> lp.LoopKernel:
    """Turn a loop of updates into reductions, which lanes, work-items and groups can then share.

        for k:
            y[i] = y[i] + f(i, k)    ->     y[i] = y[i] + sum(k, f(i, k))

    The updates are sums, products, minima or maxima. Beside them the loop may only fill temporaries for their terms.
    A term may read elements of the updated array that the loop does not write, as in a triangular solve.
    """
    s, types = settled(s)
    knl = s._flat
    iname = loop_of(knl, iname)
    if not kind_of(knl, iname).is_ordered:
        raise StepError(f"loop {iname} is not sequential")
    body = [insn for insn in knl.instructions if iname in insn.within_inames]
    masks = _untouched(s, iname, body)
    masked = (insn.with_transformed_expressions(lambda e: rewritten(e, masks.get)) if masks else insn for insn in body)
    updates = {insn.id: found for insn in masked if not _is_scratch(knl, insn, iname) and (found := update_of(insn))}
    totals = {knl.id_to_insn[id_].assignee_name: operation for id_, (operation, _) in updates.items()}
    if not totals or iname in summed_loops(knl):
        raise IllegalStep(f"loop {iname} has no update such as `x = x + term`")
    filled = {name for insn in body for name in insn.assignee_var_names()}
    for insn in body:
        if insn.id not in updates and not _is_scratch(knl, insn, iname):
            raise IllegalStep(f"statement {insn.id} is no update such as `x = x + term`")
        operation, term = updates.get(insn.id) or (None, insn.expression)
        reads = names_in((term, *insn.predicates, index_of(insn.assignee)))
        reads |= s._domains.region(all_loops(insn)).names
        if used := sorted(reads & totals.keys()):
            raise IllegalStep(f"statement {insn.id} reads {used[0]} before it is complete")
        if operation and operation != totals[insn.assignee_name]:
            raise IllegalStep(f"{insn.assignee_name} is updated with two different operations")
        picking = names_in(insn.assignee) - totals.keys() | s._domains.region(insn.within_inames - {iname}).names
        if operation and picking & {iname, *filled}:
            raise IllegalStep(f"which elements of {insn.assignee_name} are updated depends on {iname}")

    new_id = knl.get_instruction_id_generator()
    ids = {id_: new_id(f"{id_}_{operation}") for id_, (operation, _) in updates.items()}
    inside, needs = members(knl), knl.recursive_insn_dep_map()

    def changed(insn: Instruction) -> Instruction:
        if insn.id in updates:
            if any(inside[o] & {i.id for i in body} - ids.keys() and not inside[iname] <= inside[o]
                   for o in insn.within_inames):  # fmt: skip
                raise IllegalStep(f"{iname} cannot go inside the loops that fill the temporaries of {insn.id}")
            operation, term = updates[insn.id]
            term = rewritten(term, {mask: read for read, mask in masks.items()}.get) if masks else term
            insn = _reduced(types or needed_types(s), insn, iname, operation, term, filled).copy(id=ids[insn.id])
        waits = frozenset(ids.get(id_, id_) for id_ in insn.depends_on)
        exempt = frozenset((ids.get(id_, id_), scope) for id_, scope in insn.no_sync_with)
        return insn.copy(depends_on=waits, no_sync_with=exempt)

    if any(needs[insn.id] & ids.keys() for insn in body):
        knl = knl.copy(instructions=[_without_waits(knl, insn, iname, ids.keys()) for insn in knl.instructions])
    knl = knl.copy(instructions=list(map(changed, knl.instructions)), loop_priority=frozenset())
    return pinned(knl, loop_order(knl, [tuple(s._order)]))


def _untouched(s: Schedule, iname: str, body: list[Instruction]) -> dict[Expr, Expr]:
    """The reads of a loop's one statement that never meet what the loop writes, each as a read of another array."""
    if len(body) != 1 or not isinstance(insn := body[0], lp.Assignment):
        return {}
    name = insn.assignee_name
    if all(access.index == index_of(insn.assignee) for access in accesses(insn) if access.name == name):
        return {}
    line = Timeline(s._flat, s._domains, s._order)
    outer = sorted(insn.within_inames.intersection(s._order[: s._order.index(iname)]))
    *reads, write = (touch for touch in line.touches[name] if touch.insn.id == insn.id)
    y, met = Event(line, write, "2"), set()
    for x in (Event(line, read, "1") for read in reads):
        if not (x.region & y.region & where(same_element(x, y), *compared(x, "==", y, outer))).is_empty:
            met.add(x.access.index)
    parts = (e for e in subexpressions(insn.expression) if isinstance(e, p.Subscript) and array_name(e) == name)
    return {part: p.Subscript(p.Variable(f"<{name}>"), part.index) for part in parts if part.index_tuple not in met}


def _without_waits(knl: lp.LoopKernel, insn: Instruction, iname: str, updates: Set[str]) -> Instruction:
    """What was only an order within one iteration would now be a wait for the whole loop."""
    needs = knl.recursive_insn_dep_map()[insn.id]
    if iname not in insn.within_inames:
        return insn.copy(depends_on=insn.depends_on | (needs & updates))
    if any(knl.id_to_insn[id_].assignee_name == insn.assignee_name for id_ in needs & updates):
        raise IllegalStep(f"two statements update {insn.assignee_name} in turn. Put them in loops of their own first.")
    return insn.copy(depends_on=frozenset(needs - updates), depends_on_is_final=True)


def _is_scratch(knl: lp.LoopKernel, insn: Instruction, iname: str) -> bool:
    """Whether a statement fills a temporary that lives for one iteration."""
    if not isinstance(insn, lp.Assignment) or (name := insn.assignee_name) not in knl.temporary_variables:
        return False
    users = (other for other in knl.instructions if name in other.dependency_names())
    return all(iname in other.within_inames for other in users) and is_fresh(knl, name)


def needed_types(s: Schedule) -> Types:
    """Raises `InputError`, and names the arguments that have none."""
    with quiet_loopy(InputError):
        unit = typed(s._unit.with_kernel(s._flat))
    return Types(unit.default_entrypoint, unit.callables_table)


def total_type(types: Types, insn: Instruction, update: tuple[str, Expr] | None = None) -> np.dtype:
    """The type of an update's total. Refuses an update whose order matters."""
    name, total = insn.assignee_name, types(insn.assignee)
    update = update or update_of(insn) or ("sum", 0)
    if total.kind == "b" or is_half(total) or not commutes(types.knl, insn, *update):
        raise IllegalStep(f"each update of {name} is rounded to {total}, so their order matters")
    return total


def _reduction(operation: str, inames: tuple[str, ...], term: Expr, dtype: np.dtype) -> Reduction:
    """Of a `term` of type `dtype`. loopy's executor has no starting value for the extremes of narrow integers."""
    term = TypeCast(working(dtype), term) if operation in ("min", "max") and dtype.itemsize < 4 else term
    return Reduction(reduction_of(operation, dtype), inames, term, True)


def joined(operation: str, total: Expr, part: Expr) -> Expr:
    join = {"sum": p.Sum, "product": p.Product}.get(operation)
    return join(arithmetic(total, part)) if join else p.Call(p.Variable(operation), (total, part))


def _reduced(types: Types, insn: Instruction, iname: str, operation: str, term: Expr, filled: set[str]) -> Instruction:
    total = total_type(types, insn, (operation, term))
    inames: tuple[str, ...] = (iname,)
    term = _in_type_of_total(types, insn, operation, term, total)
    tests = frozenset(test for test in insn.predicates if names_in(test) & {iname, *filled})
    if tests:
        term = p.If(p.LogicalAnd(tests_in_order(tests)), term, identity(operation, total))
    if isinstance(term, Reduction) and term.operation == reduction_of(operation, total):
        inames, term = (iname, *term.inames), term.expr
    return insn.copy(
        expression=joined(operation, insn.assignee, _reduction(operation, inames, term, total)),
        within_inames=insn.within_inames - {iname},
        predicates=insn.predicates - tests,
    )


def _in_type_of_total(types: Types, insn: Instruction, operation: str, term: Expr, total: np.dtype) -> Expr:
    """The term of an update, such that its reduction sums in the total's type and computes as the update did."""
    parts = [term] if operation in ("min", "max") else list(operands(term, p.Sum if operation == "sum" else p.Product))
    wraps = any(is_negation(part) and starts_narrow(types, part) for part in parts)
    if not wraps and {types(term), *(types(part) for part in parts if not is_plain(part))} == {total}:
        return term
    if len(parts) > 1 or is_negation(term):
        term = from_identity(insn, operation, total)
    return sealed(types, term) if types(term) == total else TypeCast(total, term)


def private_copies(s: Schedule, array: str, iname: str, *, atomic: bool = False, pad: int = 0) -> lp.LoopKernel:
    """Give each iteration of a short loop its own copy of an array that it only updates, as a histogram needs.

        for g, i:                       copies[:, :] = 0
            h[bin(g, i)] += 1    ->     for g, i: copies[g, bin(g, i)] += 1
                                        h[:] += sum(g, copies[g, :])

    The loop can then run in parallel. With `atomic` the updates of a copy are atomic, and so can the loops inside it.
    `pad` lengthens each copy's first axis, so that a CPU's cores do not fetch each other's cache lines.
    """
    s, types = settled(s)
    knl = s._flat
    iname = loop_of(knl, iname)
    users = [insn for insn in knl.instructions if array in insn.dependency_names()]
    body = [insn for insn in users if iname in all_loops(insn)]
    if not any(array in insn.assignee_var_names() for insn in body):
        raise StepError(f"loop {iname} does not write {array!r}")
    updates = [update_of(insn) if array in insn.assignee_var_names() else None for insn in body]
    if any(isinstance(target, p.Lookup) for insn in body for target in insn.assignees):
        raise IllegalStep(f"{array} is a struct, whose members have no copies of their own")
    if None in updates or len({update[0] for update in updates if update}) > 1:
        raise IllegalStep(f"loop {iname} does more with {array} than to update it with one operation")
    operation, shape = (updates[0] or ("sum",))[0], known_shape(knl.get_var_descriptor(array))
    if shape is None or not all(Linear.of(n).is_affine for n in shape):
        raise IllegalStep(f"{array} needs a known shape, linear in the sizes")
    ids, (dtype, *_) = (
        frozenset(insn.id for insn in body),
        [total_type(types or needed_types(s), insn) for insn in body],
    )

    dtype = working(dtype) if atomic else dtype  # No device has narrow atomics, and the total wraps around alike.
    around = frozenset.intersection(*(insn.within_inames for insn in body))
    others = [insn for insn in users if insn.id not in ids]
    site = around & all_loops(*others)
    needs = knl.recursive_insn_dep_map()
    between = any(ids & needs[o.id] and any(o.id in needs[id_] for id_ in ids) for o in others)
    if between or iname not in around or any(kind_of(knl, loop) is not Kind.PLAIN for loop in site):
        raise IllegalStep(f"{array} is needed while its updates would be in the copies")

    first, last = constant_bounds(s, [iname])[iname]
    name, lengths = new_name(knl, None, f"{array}_copies"), (last - first + 1, *shape)
    knl, filling = with_loops_over(knl, f"{name}_start", lengths)
    knl, (copy, *element) = with_loops_over(knl, f"{name}_total", lengths)
    new_id = knl.get_instruction_id_generator()
    start = lp.Assignment(
        _at(name, filling),
        identity(operation, dtype),
        id=new_id(f"{name}_start"),
        within_inames=site.union(filling),
        depends_on=frozenset.intersection(*(frozenset(needs[id_]) for id_ in ids)) & {o.id for o in others},
    )
    target = _at(array, element) if element else p.Variable(array)
    total = lp.Assignment(
        target,
        joined(operation, target, _reduction(operation, (copy,), _at(name, [copy, *element]), dtype)),
        id=new_id(f"{name}_total"),
        within_inames=site.union(element),
        depends_on=ids,
    )

    def in_copy(expr: Expr) -> Expr | None:
        if getattr(getattr(expr, "aggregate", expr), "name", None) != array:
            return None
        return p.Subscript(p.Variable(name), ((Linear.of(iname) - first).expr, *index_of(expr)))

    def changed(insn: Instruction) -> Instruction:
        if insn.id not in ids:
            is_later = insn in others and ids & needs[insn.id]
            return insn.copy(depends_on=insn.depends_on | {total.id}) if is_later else insn
        insn = insn.copy(atomicity=()).with_transformed_expressions(lambda expr: rewritten(expr, in_copy))
        return insn.copy(depends_on=insn.depends_on | {start.id}, atomicity=(AtomicUpdate(name),) * bool(atomic))

    at = [knl.instructions.index(insn) for insn in body]
    insns = list(map(changed, knl.instructions))
    insns.insert(max(at) + 1, total.copy(depends_on_is_final=True))
    insns.insert(min(at), start.copy(depends_on_is_final=True))
    stored = (lengths[0], (Linear.of(shape[0]) + count_of("pad", pad, 0)).expr, *shape[1:]) if shape else lengths
    copies = lp.TemporaryVariable(name, dtype, stored, address_space=lp.AddressSpace.GLOBAL, for_atomic=bool(atomic))
    return knl.copy(instructions=insns, temporary_variables={**knl.temporary_variables, name: copies})


def _at(array: str, inames: list[str]) -> p.Subscript:
    return p.Subscript(p.Variable(array), tuple(map(p.Variable, inames)))


def accumulate(s: Schedule, inames: Names, *, start: bool = False) -> lp.LoopKernel:
    """Make `inames`, which are loops of one sum, ordinary loops that add to the result in place.

        for i:                              for i, k_outer:
            y[i] = sum(k, f(i, k))    ->        y[i] = (y[i] if k_outer > 0 else 0) + sum(k_inner, f(i, k))

    `reorder` can then move them outwards, as cache blocking needs, with no temporary. An empty sum still gives zero.
    With `start` a statement of its own sets the result first, and the loops hold plain updates.
    """
    s, types = settled(s)
    knl, loops = s._flat, loops_of(s._knl, inames)
    users = [insn for insn in knl.instructions if insn.reduction_inames() & set(loops)]
    if len(users) != 1 or not all(kind_of(knl, iname).is_ordered for iname in loops):
        raise StepError(f"{', '.join(loops) or 'it'} must be sequential loops of the sum in one statement")
    (insn,) = users
    total, others = _terms(insn, loops)
    narrower = _narrower_sum(types, insn, total, others) if types else None
    rest = _starting_value(s, insn, total, others)
    inner = tuple(iname for iname in total.inames if iname not in loops)
    part = Reduction(total.operation, inner, total.expr, total.allow_simultaneous) if inner else total.expr
    if s._domains.coupled(inner).intersection(loops):
        # The loops that leave the sum need bounds of their own.
        s = s.decouple(inner, parents=sorted(s._domains.coupled(inner) - set(inner)))
        knl, insn = s._flat, s._flat.id_to_insn[insn.id]

    points = s._domains.region(insn.within_inames.union(loops))
    firsts = {iname: (points & s._domains.assumptions).bounds(iname)[0] for iname in loops}
    known = {iname: first for iname, first in firsts.items() if first is not None and not start}
    started = points.at(known) if known == firsts else Region.exactly(NEVER)
    is_first = p.LogicalAnd(tuple(p.Comparison(p.Variable(iname), "<=", first) for iname, first in known.items()))
    before = p.If(is_first, rest, insn.assignee) if known == firsts else insn.assignee
    value = p.Sum(arithmetic(TypeCast(narrower, before) if narrower else before, part))
    update = insn.copy(
        expression=TypeCast(narrower, value) if narrower else value, within_inames=insn.within_inames.union(loops)
    )

    # Where the first iteration does not exist, a statement of its own gives the result its starting value.
    rows = s._domains.region(insn.within_inames) & s._domains.assumptions
    at = knl.instructions.index(insn)
    if rows <= started:
        return knl.copy(instructions=[*knl.instructions[:at], update, *knl.instructions[at + 1 :]])
    tests = {condition.expr for condition in (rows - started).conditions(rows)}
    setter = insn.copy(
        id=knl.get_instruction_id_generator()(f"{insn.id}_start"), expression=rest, predicates=insn.predicates | tests
    )
    inside = members(knl)
    own = [
        iname
        for iname in sorted(insn.within_inames)
        if kind_of(knl, iname).is_jammed
        or (kind_of(knl, iname).is_ordered and {m for m in inside[iname] if isinstance(m, str)} == {insn.id})
    ]
    update = update.copy(depends_on=update.depends_on | {setter.id})
    knl = knl.copy(instructions=[*knl.instructions[:at], setter, update, *knl.instructions[at + 1 :]])
    writers = (knl.id_to_insn[id_] for name in setter.read_dependency_names() for id_ in knl.writer_map().get(name, ()))
    if not own or any(w.id not in (setter.id, insn.id) and w.within_inames.intersection(own) for w in writers):
        return knl
    if _meets_itself(s, insn, own):
        return knl
    fresh = knl.get_var_name_generator()
    twins = [fresh(f"{iname}_start") for iname in own]
    knl = lp.duplicate_inames(knl, own, within=f"id:{setter.id}", new_inames=twins)
    for twin in twins:
        knl = retagged(knl, twin)
    return knl


def _meets_itself(s: Schedule, insn: Instruction, loops: Sequence[str]) -> bool:
    """Whether a statement uses an element in one iteration of `loops` that it writes in another."""
    line = Timeline(s._flat, s._domains, s._order)
    *reads, write = (touch for touch in line.touches[insn.assignee_name] if touch.insn.id == insn.id)
    y, others = Event(line, write, "2"), sorted(insn.within_inames.difference(loops))
    for x in (Event(line, touch, "1") for touch in (*reads, write) if not line.pinned(touch, write) >= set(loops)):
        apart = some(compared(x, "!=", y, loops)), *compared(x, "==", y, others)
        if not (x.region & y.region & where(same_element(x, y), *apart)).is_empty:
            return True
    return False


def _terms(insn: Instruction, loops: tuple[str, ...]) -> tuple[Reduction, list[Expr]]:
    """The sum over `loops` in a statement, and what is added to it."""
    terms = list(insn.expression.children) if isinstance(insn.expression, p.Sum) else [insn.expression]
    total = next((t for t in terms if isinstance(t, Reduction) and set(loops) <= set(t.inames)), None)
    if total is None or not isinstance(total.operation, SumReductionOperation) or not isinstance(insn, lp.Assignment):
        raise IllegalStep(f"statement {insn.id} is not of the form `x = sum(...)` or `x = y + sum(...)`")
    name = insn.assignee_name
    if insn.atomicity or any(
        a.name == name and (a.summed or name in names_in(tuple(insn.predicates))) for a in accesses(insn)
    ):
        raise IllegalStep(f"statement {insn.id} reads {name} while it sums, so {name} cannot hold a partial result")
    terms.remove(total)
    return total, terms


def _starting_value(s: Schedule, insn: Instruction, total: Reduction, others: list[Expr]) -> Expr:
    """What the statement gives for an empty sum. loopy's sums start from +0, which turns a -0 beside them into +0."""
    result = declared_dtype(s._flat.get_var_descriptor(insn.assignee_name))
    if isinstance(total.operation, SumOfUpdates):
        terms = others or [identity("sum", result or np.dtype(np.float32))]
    else:
        terms = others if others and result is not None and result.kind in "iu" else [*others, 0]
    return p.Sum(arithmetic(*terms)) if len(terms) > 1 else terms[0]


def _narrower_sum(types: Types, insn: Instruction, total: Reduction, others: list[Expr]) -> np.dtype | None:
    """The type of the sum, if the result is wider and has to be held to that. Refuses a result that cannot hold it."""
    name, result = insn.assignee_name, types(insn.assignee)
    # A plain constant makes loopy sum in double precision. That is no more than rounding.
    data = rewritten(insn.expression, lambda part: 1 if type(part) is float and number_kind(result) in "fc" else None)
    whole, summed = working(types(data)), working(types(total))
    if result.kind in "iu":
        fits = whole.kind in "iu" and summed.kind in "iub"
    else:
        fits = result.itemsize > 2 and number_kind(summed) in "fc" and np.can_cast(whole, result)
    if not fits or result.kind == "b":
        raise IllegalStep(f"partial results would be rounded to {result}, the type of {name}")
    if summed.itemsize >= result.itemsize or result.kind == "c" or (others and number_kind(result) == "f"):
        return None
    if others and (whole != summed or name in names_in(tuple(others))):
        raise IllegalStep(f"the sum wraps around as {summed}, which it would no longer do inside {name}, a {result}")
    return summed
