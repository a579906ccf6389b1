"""A pair of accesses that a step would upset, and how it is put to the user."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import pymbolic.primitives as p

from loopwright.common.errors import IllegalStep
from loopwright.ir.polyhedra import Region
from loopwright.ir.statements import Instruction
from loopwright.transforms.legality.events import Event, Stage, where

Cause = Literal["order", "groups", "items", "lanes", "copy", "reuse"]

_CONSEQUENCES: dict[Cause, str] = {
    "order": "The second would no longer wait for the first",
    "groups": "They would race in different work-groups",
    "items": "They would race in different work-items",
    "lanes": "They would run at once in the lanes of a vector",
    "copy": "They would use different copies of it, so the value would be lost",
    "reuse": "The first could then overwrite the value that the second needs",
}
_LONGEST_TEXT = 70


@dataclass(frozen=True)
class Hazard:
    cause: Cause
    first: Event
    second: Event
    points: Region
    """Where it occurs."""
    gap: tuple[Event, Event, Stage] | None = None
    """Where a barrier would cure it: between these events of the new kernel."""

    @property
    def name(self) -> str:
        return self.first.access.name

    def error(self) -> IllegalStep:
        return IllegalStep(self.text(f" {_CONSEQUENCES[self.cause]}."))

    def text(self, consequence: str = "") -> str:
        """The two accesses, at one point where they meet."""
        first, second = self.first, self.second
        is_exact = first.is_exact and second.is_exact
        axes = {f"~{at}": first.element[at,] for at in range(len(first.access.index))} if is_exact else {}
        ties = (p.Comparison(p.Variable(name), "==", index) for name, index in axes.items())
        point = (self.points & where(*ties)).sample()
        element = self.name + (f"[{', '.join(str(point.get(name, 0)) for name in axes)}]" if axes else "")

        def told(event: Event, what: str) -> str:
            values = ", ".join(f"{i}={point.get(event.name(i), 0)}" for i in sorted(event.access.inames))
            verb = "writes" if event.access.is_write else "reads"
            return f"{verb if is_exact or event is first else f'may {verb[:-1]}'} {what}{' at ' * bool(values)}{values}"

        other = "" if first.insn.id == second.insn.id else f"{_statement(second.insn)} "
        text = (
            f"{_statement(first.insn)} {told(first, element)}, and {other}"
            f"{told(second, 'it' if is_exact else 'the same element')}.{consequence}"
        )
        if not is_exact or first.line.domains.region(first.access.inames).names & first.line.written:
            text += f' If the subscripts never meet, say so first with assume_independent("{self.name}").'
        return text


def _statement(insn: Instruction) -> str:
    if not hasattr(insn, "expression"):
        return f"statement {insn.id}"
    text = f"{', '.join(map(str, insn.assignees))} = {insn.expression}"
    return f"statement {insn.id} (`{text if len(text) <= _LONGEST_TEXT else text[:_LONGEST_TEXT] + '...'}`)"
