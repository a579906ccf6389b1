"""Reductions whose result depends on the order of their iterations.

These are `argmax` and `argmin` at ties, segmented ones, and sums of floats if the kernel asks for their very rounding.
"""

import loopy as lp
from loopy.symbolic import Reduction

from loopwright.common.errors import IllegalStep
from loopwright.ir.linear import Linear
from loopwright.ir.statements import subexpressions, value_of
from loopwright.ir.updates import keeps_its_rounding
from loopwright.transforms.legality.timeline import Timeline
from loopwright.transforms.legality.tracing import Trace


def check_ordered_reductions(trace: Trace) -> None:
    """Raise `IllegalStep` unless each runs its iterations one by one, and in the order in which it did."""
    for id_ in sorted(trace.loops):
        had, has = (ordered_reductions(line.knl, id_) for line in (trace.old, trace.new))
        if len(had) == len(has):
            for before, after in zip(had, has, strict=True):
                _check(trace, id_, before, after)
        elif had and not trace.is_foreign:
            raise IllegalStep(f"{_why(id_, had[0])}, so it cannot be moved or done in parts")


def ordered_reductions(knl: lp.LoopKernel, id_: str) -> list[Reduction]:
    insn = knl.id_to_insn[id_]
    parts = subexpressions(value_of(insn)) if insn.reduction_inames() else ()
    found = (part for part in parts if isinstance(part, Reduction))
    return [each for each in found if each.is_tuple_typed or keeps_its_rounding(knl, str(each.operation), each)]


def _why(id_: str, reduction: Reduction) -> str:
    return f"the result of {reduction.operation} in statement {id_} depends on the order of its iterations"


def _check(trace: Trace, id_: str, before: Reduction, after: Reduction) -> None:
    old, new, replaced = trace.old, trace.new, trace.loops[id_]
    had, has = _nested(old, before), _nested(new, after)
    for iname in has:
        if not new.kinds[iname].is_ordered and new.kinds[iname] is not old.kinds.get(iname):
            raise IllegalStep(f"{_why(id_, before)}, so loop {iname} must stay sequential")
    expected: list[str] = []
    for iname in had:
        whole = Linear.of(replaced.get(iname, iname))
        form = Linear(tuple((term, weight) for term, weight in whole.terms if str(term) in has))
        digits = new.digits(form) if whole.is_affine and all(weight > 0 for _, weight in form.terms) else None
        expected += digits or ()
    is_followed = not trace.is_foreign or all(iname in replaced or iname in after.inames for iname in had)
    if is_followed and expected != has:
        raise IllegalStep(f"{_why(id_, before)}, so its loops must run as {', '.join(had)} did")


def _nested(line: Timeline, reduction: Reduction) -> list[str]:
    """Its loops of more than one iteration, outermost first."""
    loops = [iname for iname in reduction.inames if line.domains.length(iname) != 1]
    return sorted(loops, key=lambda iname: line.order.index(iname) if iname in line.order else -1)
