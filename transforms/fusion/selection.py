"""Find the statements that a user names."""

import loopy as lp
from loopy.match import parse_match

from loopwright.common.errors import StepError, unknown
from loopwright.ir.prepare import quiet_loopy
from loopwright.ir.statements import Instruction
from loopwright.transforms.kernel import Names, names_of


def statements_named(knl: lp.LoopKernel, names: Names, among: list[Instruction], where: str = "") -> list[Instruction]:
    """Each name is an id, a variable that is written, or one of loopy's match expressions, such as ``tag:late``."""
    found: set[str] = set()
    for name in names_of(names):
        ids = {insn.id for insn in among if name in (insn.id, *insn.assignee_var_names())}
        if not ids and ":" in name:
            with quiet_loopy(StepError):
                match = parse_match(name)
            if not (ids := {insn.id for insn in among if match(knl, insn)}):
                raise StepError(f"{where}no statement matches {name!r}")
        if not ids:
            known = {label for insn in among for label in (insn.id, *insn.assignee_var_names())}
            raise StepError(f"{where and where + 'there is '}{unknown('statement', name, known)}")
        found |= ids
    return [insn for insn in among if insn.id in found]
