"""The source of one statement."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import loopy as lp
import numpy as np
import pymbolic.primitives as p
from loopy.kernel.instruction import AtomicUpdate

from loopwright.backends.codegen.dialect import INDEX
from loopwright.backends.codegen.expressions import LaneLoop, Symbols, Translator, Unsupported, indented
from loopwright.backends.codegen.numbers import ONE, ZERO, Number, parts, real_only, whole
from loopwright.backends.codegen.values import Value
from loopwright.backends.errors import BuildError
from loopwright.backends.linear import Expr, names_in
from loopwright.backends.polyhedra import Region
from loopwright.backends.statements import accumulation


def statement(symbols: Symbols, insn: Any, tests: Sequence[Expr], context: Region, lanes: LaneLoop | None) -> list[str]:
    """Run `insn` where all of `tests` hold. Those that differ between lanes become a mask."""
    if isinstance(insn, lp.Assignment) and isinstance(insn.assignee, p.Lookup):
        raise Unsupported("structured types are not supported")
    result = symbols.storage[insn.assignee_var_names()[0]].real if isinstance(insn, lp.Assignment) else None
    code = Translator(symbols, context, lanes, result)
    reals = code.reals

    def guarded(pending: Sequence[Expr]) -> None:
        if not pending:
            _unguarded(code, insn)
            return
        test = code.condition(pending[0])
        if test.is_vector:
            code.mask = reals.bind(reals.logical("&&", code.mask, test) if code.mask else test)
            guarded(pending[1:])
            return
        with reals.aside() as lines:
            guarded(pending[1:])
        reals.lines += [f"if ({test.text}) {{", *indented(lines), "}"]

    guarded(tests)
    declares = any(not line.startswith((" ", "if", "}")) for line in reals.lines[:-1])
    return ["{", *indented(reals.lines), "}"] if declares else reals.lines


def _unguarded(code: Translator, insn: Any) -> None:
    if isinstance(insn, lp.CInstruction) and not code.lanes:
        names = [f"const {INDEX} {name} = {code.index(expr)};" for name, expr in insn.iname_exprs if str(expr) != name]
        code.reals.lines += ["{", *indented(names + textwrap.dedent(insn.code).strip().splitlines()), "}"]
        return
    if not isinstance(insn, lp.Assignment):
        raise Unsupported(f"statement {insn.id} is of a kind ({type(insn).__name__}) that is not supported here")
    if any(isinstance(kind, AtomicUpdate) for kind in insn.atomicity):
        _atomic(code, insn)
        return
    place = code.place(insn.assignee)
    is_shared = code.lanes is not None and place.stride == 0 and place.storage.width == 1
    if is_shared and (code.varies(insn.expression) or place.storage.name in names_in(insn.expression)):
        code.memory.store(place, _across_lanes(code, insn), code.mask)
    else:
        code.memory.store(place, code(insn.expression), code.mask)


def _across_lanes(code: Translator, insn: Any) -> Number:
    """``total = total + term`` in a vector loop: fold the lanes of the term first."""
    found = accumulation(insn)
    if found is None:
        assert code.lanes is not None
        raise BuildError(f"every lane of the vector loop {code.lanes.iname} would write {insn.assignee}")
    operation, term = found
    reals, numbers = code.reals, code.numbers
    combine: Callable[[Any, Any], Any] = {"sum": numbers.add, "product": numbers.multiply}.get(  # type: ignore[assignment]
        operation, lambda a, b: reals.call(operation, [real_only(a, operation), real_only(b, operation)])
    )
    total = code(insn.assignee)
    lanes = numbers.each(lambda part: reals.spread(reals.cast(part, reals.common([part, parts(total)[0]]))), code(term))
    if code.mask:
        mask = code.mask
        idle = {"sum": ZERO, "product": ONE}.get(operation) or _extreme(parts(lanes)[0].dtype, operation)
        lanes = numbers.each(lambda a, b: reals.select(mask, a, b), lanes, idle)
    lanes = numbers.bind(lanes)
    singles = [whole([reals.lane(part, n) for part in parts(lanes)]) for n in range(reals.width)]
    while (half := len(singles) // 2) > 0:
        singles = [combine(a, b) for a, b in zip(singles[:half], singles[half:], strict=True)]
    return reduce(combine, singles, total)  # type: ignore[no-any-return]


def _extreme(dtype: np.dtype, operation: str) -> Value:
    if dtype.kind == "f":
        return Value.plain(math.inf if operation == "min" else -math.inf)
    return Value.plain(int(np.iinfo(dtype).max if operation == "min" else np.iinfo(dtype).min))


def _atomic(code: Translator, insn: Any) -> None:
    reals, dialect, mask = code.reals, code.symbols.dialect, code.mask
    found = accumulation(insn)
    term = found[1] if found and found[0] == "sum" else None
    for lane in range(reals.width):
        with reals.aside() as lines, code.in_lane(lane if code.lanes else None):
            place = code.place(insn.assignee)
            if place.storage.parts > 1 and term is None:
                raise BuildError(f"only sums can be atomic on the complex array {place.storage.name}")

            def added(old: str, value: Value | None) -> tuple[list[str], str]:
                before = Value(old, place.dtype)  # noqa: B023
                if value is not None:
                    return [], reals.binary("+", before, value).text
                code.known[insn.assignee] = before
                with reals.aside() as inner:
                    (new,) = code.memory.converted(code(insn.expression), place.storage)  # noqa: B023
                del code.known[insn.assignee]
                return inner, new.text

            values = [None] if term is None else map(reals.bind, code.memory.converted(code(term), place.storage))
            for part, value in enumerate(list(values)):
                at = place.at(lane, part)
                if value is not None and (single := dialect.atomic_add(place.named, at, value.text)):
                    lines.append(single)
                else:
                    lines += [
                        "{",
                        *indented(dialect.atomic_update(place.named, at, lambda old: added(old, value))),
                        "}",
                    ]  # noqa: B023
        reals.lines += [f"if ({reals.lane(mask, lane).text}) {{" if mask else "{", *indented(lines), "}"]
