"""Reductions whose result depends on the order of iteration: `argmax` and `argmin` at ties, and segmented ones."""

from loopy.symbolic import Reduction

from loopwright.common.errors import IllegalStep
from loopwright.ir.linear import Linear
from loopwright.ir.statements import value_of
from loopwright.transforms.legality.timeline import Timeline
from loopwright.transforms.legality.tracing import Trace


def check_ordered_reductions(trace: Trace) -> None:
    """Raise `IllegalStep` unless each runs its iterations one by one, and in the order in which it did."""
    old, new = trace.old, trace.new
    for id_, replaced in sorted(trace.loops.items()):
        before, after = (value_of(line.knl.id_to_insn[id_]) for line in (old, new))
        if not all(isinstance(each, Reduction) and each.is_tuple_typed for each in (before, after)):
            continue
        had, has = _nested(old, before), _nested(new, after)
        why = f"the result of {before.operation} in statement {id_} depends on the order of its iterations"
        for iname in has:
            if not new.kinds[iname].is_ordered and new.kinds[iname] is not old.kinds.get(iname):
                raise IllegalStep(f"{why}, so loop {iname} must stay sequential")
        expected: list[str] = []
        for iname in had:
            whole = Linear.of(replaced.get(iname, iname))
            form = Linear(tuple((term, weight) for term, weight in whole.terms if str(term) in has))
            digits = new.digits(form) if whole.is_affine and all(weight > 0 for _, weight in form.terms) else None
            expected += digits or ()
        is_followed = not trace.is_foreign or all(iname in replaced or iname in after.inames for iname in had)
        if is_followed and expected != has:
            raise IllegalStep(f"{why}, so its loops must run as {', '.join(had)} did")


def _nested(line: Timeline, reduction: Reduction) -> list[str]:
    """Its loops of more than one iteration, outermost first."""
    loops = [iname for iname in reduction.inames if line.domains.length(iname) != 1]
    return sorted(loops, key=lambda iname: line.order.index(iname) if iname in line.order else -1)
