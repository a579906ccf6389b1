"""What loopy's options `trace_assignments` and `trace_assignment_values` print."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING

import loopy as lp

from loopwright.codegen import tree as t
from loopwright.codegen.lower.complex_numbers import parts
from loopwright.ir.statements import index_of
from loopwright.ir.value_types import INT64

if TYPE_CHECKING:
    from loopwright.codegen.lower.expressions import Translator


def is_traced(knl: lp.LoopKernel) -> bool:
    return bool(knl.options.trace_assignments or knl.options.trace_assignment_values)


def traced(code: Translator, insn: lp.Assignment) -> t.Foreign:
    """In scalar code, after the statement: a line such as ``axpy.update: y[3] = 1.5``."""
    types, reals = code.symbols.types, code.reals
    values = [reals.cast(code.real(part), INT64) for part in index_of(insn.assignee)]
    line = f"{types.knl.name}.{insn.id}: {insn.assignee_name}".replace("%", "%%")
    line += f"[{', '.join(['%ld'] * len(values))}]" * bool(values)
    if types.knl.options.trace_assignment_values and not types(insn.assignee).names:
        stored = [part if part.dtype.kind == "f" else reals.cast(part, INT64) for part in parts(code(insn.assignee))]
        line += (
            " = " + " + ".join("%g" if part.dtype.kind == "f" else "%ld" for part in stored) + "j" * (len(stored) - 1)
        )
        values += stored
    listed = (piece for value in values for piece in (", ", value.node))
    return code.make(t.Foreign, ("printf(" + json.dumps(f"{line}\n"), *listed, ");"))
