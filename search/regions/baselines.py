"""The limit on a kernel's length, and the untransformed code of one with very many nests."""

import contextlib

import loopy as lp

from loopwright.backends.program import Program
from loopwright.common.errors import InputError, StepError
from loopwright.ir.statements import all_loops
from loopwright.transforms.schedule import Schedule
from loopwright.transforms.steps.parts import whole_of

MOST_STATEMENTS = 5000

MOST_LOOPS = 1500
"""In statements that no cut can part, as those inside one loop over time are."""

_MOST_NESTS = 128
"""In one launch. Compilers take minutes over a function with a thousand loops, and GPUs limit its arguments."""


def statement_count(knl: object) -> int:
    """With those of its callees. It is 0 for anything but a kernel or a Schedule."""
    knl = knl._unit if isinstance(knl, Schedule) else knl
    if isinstance(knl, lp.TranslationUnit):
        return sum(statement_count(getattr(function, "subkernel", None)) for function in knl.callables_table.values())
    return len(knl.instructions) if isinstance(knl, lp.LoopKernel) else 0


def check_length(knl: object) -> None:
    if (count := statement_count(knl)) > MOST_STATEMENTS:
        raise InputError(
            f"the kernel has {count} statements, and the limit for tuning is {MOST_STATEMENTS}. "
            "Split it into several kernels, and tune each."
        )


def _check_loops(s: Schedule) -> None:
    if len(s._knl.inames) <= MOST_LOOPS:
        return
    groups = [s._flat.instructions]
    with contextlib.suppress(StepError):
        whole = whole_of(s)
        groups = [[whole.knl.id_to_insn[id_] for id_ in block.statements] for block in whole.blocks]
    for insns in groups:
        if (count := len(all_loops(*insns))) > MOST_LOOPS:
            raise InputError(
                f"the nest of statement {insns[0].id} has {count} loops, and the limit for tuning is {MOST_LOOPS}. "
                "If one loop holds them all, run that one in Python, and tune its body."
            )


def nest_count(s: Schedule) -> int:
    """How many parts it could be cut into."""
    try:
        return len(whole_of(s).blocks)
    except StepError:
        return 1


def baseline_of(s: Schedule, target: str) -> Program:
    """The code of a Schedule with no steps, as a search runs it and as a store knows it."""
    _check_loops(s)
    is_cut = statement_count(s) > _MOST_NESTS and nest_count(s) > _MOST_NESTS
    return (s._noting(_device=None).in_parts() if is_cut else s).program(target)
