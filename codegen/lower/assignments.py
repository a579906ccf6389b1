"""Lower one of the kernel's statements."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import loopy as lp
import pymbolic.primitives as p
from loopy.kernel.instruction import AtomicUpdate

from loopwright.codegen import tree as t
from loopwright.codegen.lower import structs, user_code
from loopwright.codegen.lower.complex_numbers import ONE, ZERO, Number, parts, real_only, whole
from loopwright.codegen.lower.expressions import Translator, negated
from loopwright.codegen.lower.memory import Place
from loopwright.codegen.lower.symbols import LaneLoop, Symbols
from loopwright.codegen.lower.tracing import is_traced, traced
from loopwright.codegen.lower.values import Value
from loopwright.common.errors import BuildError
from loopwright.ir.functions import library_name
from loopwright.ir.linear import Expr, names_in
from loopwright.ir.polyhedra import Region
from loopwright.ir.statements import (
    Instruction,
    accumulation,
    index_of,
    is_negation,
    operands,
    subexpressions,
    value_of,
)
from loopwright.ir.tags import Independent
from loopwright.ir.updates import from_identity
from loopwright.ir.value_types import BOOL


class Edge(NamedTuple):
    """What is known of a statement's mask."""

    is_busy: bool = False
    """Some lane is in use."""
    is_spare: bool = False
    """Nothing ever reads what the idle lanes would store."""


def statement(
    symbols: Symbols, insn: Instruction, tests: Sequence[Expr], context: Region, lanes: LaneLoop | None, edge: Edge
) -> list[t.Statement]:
    """Run `insn` where all of `tests` hold. Those that differ between lanes become a mask."""
    if lanes and isinstance(insn, lp.CInstruction) and not insn.code.strip():
        return []
    result = symbols.types(insn.assignee) if isinstance(insn, lp.Assignment) else BOOL if insn.assignees else None
    code = Translator(symbols, context, lanes, result)
    reals = code.reals

    def guarded(pending: Sequence[Expr]) -> None:
        if not pending:
            code.busy = code.mask if edge.is_busy else None
            _unguarded(code, insn, edge.is_spare)
            if isinstance(insn, lp.Assignment) and is_traced(symbols.types.knl):
                _lane_by_lane(code, lambda: reals.body.append(traced(code, insn)))
            return
        test = code.condition(pending[0])
        if test.is_vector:
            code.mask = reals.bind(reals.logical("&&", code.mask, test) if code.mask else test)
            guarded(pending[1:])
            return
        with reals.aside() as body:
            guarded(pending[1:])
        reals.body.append(t.If(test.node, body))

    guarded(tests)
    *others, last = reals.body
    needs_scope = isinstance(last, t.Block) or not all(isinstance(other, t.If) for other in others)
    return [t.Block(reals.body)] if needs_scope else reals.body


def _unguarded(code: Translator, insn: Instruction, is_spare: bool) -> None:
    if isinstance(insn, lp.CInstruction):
        if not code.lanes:
            code.reals.body.append(user_code.instruction(code, insn))
        else:
            _lane_by_lane(code, lambda: code.reals.body.extend(user_code.instruction(code, insn).body))
        return
    if isinstance(insn, lp.CallInstruction):
        _several_results(code, insn)
        return
    if not isinstance(insn, lp.Assignment):
        raise BuildError(f"statement {insn.id} is of a kind ({type(insn).__name__}) that is not supported")
    if code.symbols.types(insn.assignee).names:
        _lane_by_lane(code, lambda: _assign(code, insn.assignee, insn.expression))
        return
    code.share_repeats(insn.expression)
    if any(isinstance(kind, AtomicUpdate) for kind in insn.atomicity):
        _lane_by_lane(code, lambda: _atomic(code, insn))
        return
    place = code.place(insn.assignee)
    reads_itself = place.storage.name in names_in(insn.expression)
    is_shared = code.lanes is not None and place.stride == 0 and place.storage.width == 1
    collides = (reads_itself or code.varies(insn.expression)) if is_shared else reads_itself and place.stride is None
    if not collides:
        is_whole = is_spare and place.is_safe and place.stride == 0 and place.storage.width > 1
        code.memory.store(place, code(insn.expression), None if is_whole else code.mask)
    elif is_shared and (found := _update(code, insn)):
        code.memory.store(place, _across_lanes(code, insn, *found), code.mask)
    else:
        _scatter(code, insn)


def _scatter(code: Translator, insn: lp.Assignment) -> None:
    """Lanes that may meet in one element take turns. What an update brings is worked out for all of them at once."""
    is_indirect = any(isinstance(part, p.Subscript) for part in subexpressions(index_of(insn.assignee)))
    is_promised = Independent(insn.assignee_name) in code.symbols.types.knl.tags  # Those keep their saved source.
    update = accumulation(insn) if is_indirect and not is_promised else None
    terms = operands(insn.expression, p.Sum) if update and update[0] == "sum" else ()
    signless = (negated(term) if is_negation(term) else term for term in terms if term != insn.assignee)
    costly = [term for term in signless if code.varies(term) and not isinstance(term, p.Variable | p.Subscript)]
    vectors = {term: code.numbers.bind(code(term)) for term in costly}

    def write() -> None:
        code.known = {
            term: whole([code.reals.lane(v, code.lane or 0) for v in parts(n)]) for term, n in vectors.items()
        }
        code.memory.store(code.place(insn.assignee), code(insn.expression), None)
        code.known = {}

    _lane_by_lane(code, write)


def _assign(code: Translator, assignee: Expr, expr: Expr) -> None:
    dtype = code.symbols.types(assignee)
    with code.computing(dtype):
        value = structs.whole_struct(code, expr, dtype) if dtype.names else code(expr)
    code.memory.store(code.place(assignee), value, code.mask)


def _several_results(code: Translator, insn: lp.CallInstruction) -> None:
    """A tuple, one step of a reduction that has two results, or a call of the user's own function."""
    types, reals = code.symbols.types, code.reals
    name, parameters = library_name(insn.expression.function, types.callables), insn.expression.parameters

    def step() -> None:
        """As in loopy, the later of two equal values wins, and a NaN never does."""
        old, old_mark, new, new_mark = map(typed, parameters, insn.assignees * 2)
        if name in ("argmax", "argmin"):
            wins = reals.bind(
                reals.compare(">=" if name == "argmax" else "<=", *(real_only(v, name) for v in (new, old)))
            )
            mark = reals.select(wins, real_only(new_mark, name), real_only(old_mark, name))
        else:
            flags = [real_only(flag, "a segment's flag") for flag in (old_mark, new_mark)]
            wins, mark = reals.bind(reals.truth(flags[1])), reals.binary("|", *flags)
            old = code.numbers.add(old, new) if name == "segmented(sum)" else code.numbers.multiply(old, new)
        value = code.numbers.each(lambda a, b: reals.select(wins, a, b), new, old)
        for assignee, result in zip(insn.assignees, [code.numbers.bind(value), reals.bind(mark)], strict=True):
            code.memory.store(code.place(assignee), result, code.mask)

    def typed(expr: Expr, assignee: Expr) -> Number:
        storage = code.place(assignee).storage
        with code.computing(storage.dtype):
            return code.numbers.bind(whole(code.memory.converted(code(expr), storage)))

    def assign_each() -> None:
        for assignee, expr in zip(
            insn.assignees, parameters if name == "make_tuple" else [insn.expression], strict=True
        ):
            with reals.aside() as body:  # The next one may read what this one writes.
                _assign(code, assignee, expr)
            reals.body += body

    is_step = name is not None and name.startswith(("argm", "segmented"))
    write = partial(user_code.call_instruction, code, insn) if name is None else step if is_step else assign_each
    places = map(code.place, insn.assignees)
    if code.lanes and not (name and all(_has_own_element(place) for place in places)):
        _lane_by_lane(code, write)
    else:
        write()


def _has_own_element(place: Place) -> bool:
    """Whether no two lanes can meet in it."""
    return not place.storage.dtype.names and (place.storage.width > 1 or bool(place.stride))


def _update(code: Translator, insn: lp.Assignment) -> tuple[str, Expr] | None:
    """`accumulation`, unless the total is an integer that cuts off each term's fraction as it takes it in."""
    if (found := accumulation(insn)) is None:
        return None
    (operation, term), types = found, code.symbols.types
    total = types(insn.assignee)
    if total.kind in "biu":
        with code.reals.aside():
            if parts(code(term))[0].dtype.kind == "f":
                return None
    # Apart from the total, narrower terms would be joined, or negated, in their own type.
    terms = [*operands(term, p.Sum if operation == "sum" else p.Product)]
    is_wider = any(types(each).itemsize < total.itemsize or types(each).kind != total.kind for each in terms)
    if is_wider and total.kind in "iuf" and total.itemsize >= 4 and (len(terms) > 1 or is_negation(term)):
        return operation, from_identity(insn, operation, total)
    return found


def _lane_by_lane(code: Translator, write: Callable[[], None]) -> None:
    """Scalar code for each lane in turn, for a statement whose lanes may touch the same element."""
    reals, mask = code.reals, code.mask
    for lane in range(reals.width):
        with reals.aside() as body, code.in_lane(lane if code.lanes else None):
            write()
        reals.body.append(t.If(reals.lane(mask, lane).node, body) if mask else t.Block(body))


def _across_lanes(code: Translator, insn: lp.Assignment, operation: str, term: Expr) -> Number:
    """``total = total + term`` in a vector loop: fold the lanes of the term first."""
    reals, numbers, total = code.reals, code.numbers, code(insn.assignee)

    def combine(one: Number, other: Number) -> Number:
        if operation in ("min", "max"):
            return reals.call(operation, [real_only(one, operation), real_only(other, operation)])
        return numbers.add(one, other) if operation == "sum" else numbers.multiply(one, other)

    lanes = numbers.each(lambda part: reals.spread(reals.cast(part, reals.common([part, parts(total)[0]]))), code(term))
    if mask := code.mask:
        keeps_sign = parts(lanes)[0].dtype.kind == "f" and not _starts_from_zero(code.symbols.types.knl, insn)
        zero = whole([Value.plain(-0.0)] * len(parts(lanes))) if keeps_sign else ZERO
        idle = {"sum": zero, "product": ONE}.get(operation, total)
        lanes = numbers.each(lambda a, b: reals.select(mask, a, b), lanes, idle)
    lanes = numbers.bind(lanes)
    singles = [whole([reals.lane(part, n) for part in parts(lanes)]) for n in range(reals.width)]
    while (half := len(singles) // 2) > 0:
        singles = [combine(a, b) for a, b in zip(singles[:half], singles[half:], strict=True)]
    return combine(total, singles[0])


def _starts_from_zero(knl: lp.LoopKernel, update: lp.Assignment) -> bool:
    """Whether a total is only ever set to +0 and added to, so that it is never -0."""
    others = [knl.id_to_insn[id_] for id_ in knl.writer_map()[update.assignee_name] if id_ != update.id]
    starts = [repr(value_of(insn)) for insn in others]
    return update.assignee_name in knl.temporary_variables and set(starts) <= {"0", "0.0"}


def _atomic(code: Translator, insn: lp.Assignment) -> None:
    """One lane's update: the target's own addition where it has one, and else a compare-and-swap loop."""
    reals, make, place = code.reals, code.make, code.place(insn.assignee)
    if place.storage.real.itemsize not in (4, 8) or place.storage.space not in ("global", "local"):
        raise BuildError(f"atomics need 32 or 64 bits of global or local memory, which {place.storage.name} is not")

    def swap(at: t.Index, new_value: Callable[[Value], Value]) -> t.Statement:
        with reals.aside() as body:
            new = new_value(Value(make(t.Old, place.variable), place.dtype))
        return t.Block([t.AtomicUpdate(place.variable, at, body, new.node)])

    def recomputed(old: Value) -> Value:
        code.known[insn.assignee] = old
        (new,) = code.memory.converted(code(insn.expression), place.storage)
        del code.known[insn.assignee]
        return new

    if (update := _update(code, insn)) and update[0] == "sum":
        for part, value in enumerate(map(reals.bind, code.memory.converted(code(update[1]), place.storage))):
            at = place.at(0, part)
            is_native = place.dtype.kind != "f" or code.symbols.features.has_float_atomics
            reals.body.append(
                make(t.AtomicAdd, place.variable, at, value.node)
                if is_native
                else swap(at, partial(reals.binary, "+", value))
            )
    elif place.storage.parts > 1:
        raise BuildError(f"only sums can be atomic on the complex array {place.storage.name}")
    else:
        reals.body.append(swap(place.at(0, 0), recomputed))
