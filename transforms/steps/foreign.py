"""The step that runs any loopy transformation."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import loopy as lp
from pytools.graph import contains_cycle

from loopwright.common.errors import BuildError, Error, IllegalStep, StepError
from loopwright.ir.interface import size_names
from loopwright.ir.loops import loop_order
from loopwright.ir.prepare import Kernel, as_unit, without_cache
from loopwright.ir.refusals import raised_by_loopy, reason_of
from loopwright.ir.statements import Instruction, all_loops
from loopwright.transforms.kernel import pinned
from loopwright.transforms.legality.review import foreign
from loopwright.transforms.step import copied

if TYPE_CHECKING:
    from loopwright.transforms.schedule import Schedule


def apply(s: Schedule, function: Callable[..., object], /, *args: Any, **kwargs: Any) -> Schedule:
    """Run `function(kernel, *args, **kwargs)`, which is one of loopy's transformations or any function like them."""
    if not callable(function):
        raise StepError(f"expected a function of a kernel, not {type(function).__name__}")
    unit = _run(function, s._finished if s.steps else s._with_callees or s._finished, args, kwargs)
    if _contradict(unit.default_entrypoint.loop_priority):
        # The function sets a loop order of its own, so ours gives way and only fills the gaps.
        unordered = s._finished.default_entrypoint.copy(loop_priority=frozenset())
        unit = _run(function, s._finished.with_kernel(unordered), args, kwargs)
        knl = unit.default_entrypoint
        unit = unit.with_kernel(pinned(knl, loop_order(lp.expand_subst(knl), sorted(s._knl.loop_priority))))
    result = s._with(unit)
    has_fixed_sizes = not size_names(s._knl) <= result._knl.arg_dict.keys()
    for insn in result._flat.instructions:
        before = s._flat.id_to_insn.get(insn.id)
        if before and _never_runs(result, insn) and not _never_runs(s, before) and not has_fixed_sizes:
            raise IllegalStep(f"statement {insn.id} would never run, as after a split by 0")
    return foreign(result)


def _never_runs(s: Schedule, insn: Instruction) -> bool:
    return s._domains.region(all_loops(insn)).is_empty


def _run(
    function: Callable[..., object], unit: lp.TranslationUnit, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> lp.TranslationUnit:
    try:
        with without_cache():
            result = function(unit, *copied(args), **copied(kwargs))
    except Exception as error:
        if isinstance(error, Error | TypeError) or not raised_by_loopy(error):
            raise
        raise BuildError(
            f"loopy refused {getattr(function, '__name__', 'the function')}: {reason_of(error)}"
        ) from error
    if not isinstance(result, Kernel):
        raise StepError(f"the function returned {type(result).__name__}, not a kernel")
    return as_unit(result)


def _contradict(priorities: frozenset[tuple[str, ...]]) -> bool:
    pairs = {pair for chain in priorities for pair in itertools.pairwise(chain)}
    inner = {iname: {b for a, b in pairs if a == iname} for chain in priorities for iname in chain}
    return bool(contains_cycle(inner))
