"""Where loopy itself is known to be wrong, so that a disagreement proves nothing. The manual lists them too.

Some faults are corrected, by an edit after which loopy gets the kernel right. The others excuse the outputs they reach.
"""

from collections.abc import Callable, Iterable, Iterator

import loopy as lp
import numpy as np
import pymbolic.primitives as p
from loopy.symbolic import LinearSubscript, Reduction, TypeCast

from loopwright.ir.arithmetic import drops_fraction
from loopwright.ir.empty_sums import keep_empty_sums
from loopwright.ir.functions import built_in_name
from loopwright.ir.linear import Expr, arithmetic, rewritten
from loopwright.ir.prepare import flattened, quiet_loopy, typed
from loopwright.ir.statements import children, is_negation, subexpressions, value_of
from loopwright.ir.value_types import BOOL, FLOAT64, KEEP_INTEGERS, Types, is_whole, precision_of
from loopwright.ir.variables import dtype_of
from loopwright.search.checks.loopy_runs import kernels_of, with_kernels, with_vectors_unrolled

COUNTERS = "32-bit counters"
MISTYPED_CONDITION = "it gives a function in an `if` the types of another call"
_STEPS = ("ceil", "floor", "fmod", "rint", "round", "trunc")


def _with_empty_sums(unit: lp.TranslationUnit) -> lp.TranslationUnit:
    """loopy skips a row whose sum is empty."""

    def change(knl: lp.LoopKernel) -> lp.LoopKernel:
        expanded = lp.expand_subst(knl)
        return knl if (kept := keep_empty_sums(expanded)) is expanded else kept

    return with_kernels(unit, change)


def _with_wide_counters(unit: lp.TranslationUnit) -> lp.TranslationUnit:
    """loopy counts in 32 bits, so a product of counters can overflow. An address cannot, at the sizes that are run."""

    def values(expr: Expr) -> Iterator[Expr]:
        yield expr
        for child in () if isinstance(expr, p.Subscript | LinearSubscript) else children(expr):
            yield from values(child)

    def change(knl: lp.LoopKernel) -> lp.LoopKernel:
        counters = knl.all_inames() | knl.all_params()
        parts = (part for insn in lp.expand_subst(knl).instructions for part in values(value_of(insn)))
        if not any(isinstance(part, p.Variable) and part.name in counters for part in parts):
            return knl
        return knl.copy(index_dtype=lp.to_loopy_type(np.int64))

    return with_kernels(unit, change)


def _with_brackets(unit: lp.TranslationUnit) -> lp.TranslationUnit:
    """loopy prints ``(h & 4) != 0`` with no brackets, which C reads as ``h & (4 != 0)``. It keeps them in a sum."""

    def bracketed(side: Expr) -> Expr:
        is_loose = isinstance(side, p.BitwiseAnd | p.BitwiseOr | p.BitwiseXor | p.Comparison)
        return p.Sum(arithmetic(rewritten(side, mended), 0)) if is_loose else rewritten(side, mended)

    def mended(expr: Expr) -> Expr | None:
        if not isinstance(expr, p.Comparison):
            return None
        return p.Comparison(bracketed(expr.left), expr.operator, bracketed(expr.right))

    def change(knl: lp.LoopKernel) -> lp.LoopKernel:
        old = list((expanded := lp.expand_subst(knl)).instructions)
        new = [insn.with_transformed_expressions(lambda expr: rewritten(expr, mended)) for insn in old]
        return knl if new == old else expanded.copy(instructions=new)

    return with_kernels(unit, change)


def _with_wide_sums(unit: lp.TranslationUnit) -> lp.TranslationUnit:
    """loopy adds up bytes in a byte, halves in a half, and comparisons in a bool."""
    if not any(insn.reduction_inames() for knl in kernels_of(unit) for insn in lp.expand_subst(knl).instructions):
        return unit
    own = {name for knl in kernels_of(unit) for name in knl.temporary_variables}
    realised = lp.realize_reduction(lp.infer_unknown_types(lp.expand_subst(unit)), unknown_types_ok=False)
    widened: list[str] = []

    def change(knl: lp.LoopKernel) -> lp.LoopKernel:
        narrow = [t for name, t in knl.temporary_variables.items() if name not in own and dtype_of(t).itemsize < 4]
        wide = {t.name: t.copy(dtype=np.float32 if dtype_of(t).kind == "f" else np.int32) for t in narrow}
        widened.extend(wide)
        return knl.copy(temporary_variables={**knl.temporary_variables, **wide})

    realised = with_kernels(lp.infer_unknown_types(realised), change)
    return realised if widened else unit


def _without_vectors(unit: lp.TranslationUnit) -> lp.TranslationUnit:
    """Some drivers get wide vectors wrong. Our code works round them, and loopy's does not."""
    return with_kernels(unit, with_vectors_unrolled)


_CORRECTIONS: dict[str, Callable[[lp.TranslationUnit], lp.TranslationUnit]] = {
    "empty sums": _with_empty_sums,
    COUNTERS: _with_wide_counters,
    "missing brackets": _with_brackets,
    "narrow sums": _with_wide_sums,
    "vectors": _without_vectors,
}


def corrected(unit: lp.TranslationUnit) -> tuple[lp.TranslationUnit, list[str]]:
    """The kernel, whose inputs have their types, with every correction. Also the names of those that changed it."""
    made = []
    for name, correction in _CORRECTIONS.items():
        before, unit = unit, correction(unit)
        made += [name] * (kernels_of(unit) != kernels_of(before))
    return unit, made


class KnownFaults:
    """What loopy's arithmetic does to the outputs of one kernel."""

    def __init__(self, unit: lp.TranslationUnit) -> None:
        with quiet_loopy():
            flat = typed(flattened(unit))
        self._knl = flat.default_entrypoint
        self._types = Types(self._knl, flat.callables_table)

    def excuse(self, output: str) -> str:
        """What loopy gets wrong on the way to `output`. Empty if nothing."""
        return next((fault for insn in self._writers(output) for fault in self._faults(insn)), "")

    def is_single(self, output: str) -> bool:
        """Whether loopy takes some function on the way in single precision, as it does ``sqrt(2)``."""
        return any(
            isinstance(part, p.Call | p.Power)
            and not is_whole(dtype := self._types(part))
            and precision_of(dtype) != FLOAT64
            for part in self._parts(output)
        )

    def has_steps(self, output: str) -> bool:
        """Whether a last bit can change `output` greatly, by way of a comparison or a conversion to an integer."""
        parts = self._parts(output)
        stores = [(target, value_of(insn)) for insn in self._writers(output) for target in insn.assignees]
        steps = [
            (part, child) for part in parts if isinstance(part, p.Comparison | TypeCast) for child in children(part)
        ]
        return any(
            is_whole(self._types(result)) and not is_whole(self._types(source))
            for result, source in (*stores, *steps)
            if isinstance(source, p.ExpressionNode)
        ) or any(isinstance(part, p.Call) and self._name(part) in _STEPS for part in parts)

    def _writers(self, output: str) -> list[lp.InstructionBase]:
        names = {output}
        while True:
            writers = [insn for insn in self._knl.instructions if names & set(insn.assignee_var_names())]
            if names == (names := names.union(*(insn.read_dependency_names() for insn in writers))):
                return writers

    def _parts(self, output: str) -> list[Expr]:
        return list(subexpressions(tuple((value_of(insn), *insn.predicates) for insn in self._writers(output))))

    def _name(self, call: p.Call) -> str | None:
        return built_in_name(call.function, self._types.callables)

    def _mistypes_a_condition(self, insn: lp.InstructionBase) -> bool:
        """Whether a function in the statement's ``if`` is called with other types too, which loopy may take for it."""

        def calls(exprs: Iterable[Expr]) -> set[tuple[str | None, np.dtype]]:
            parts = subexpressions(tuple(exprs))
            return {(self._name(part), self._types(part)) for part in parts if isinstance(part, p.Call)}

        if not (tested := calls(insn.predicates)):
            return False
        others = calls(expr for other in self._knl.instructions for expr in (value_of(other), *other.predicates))
        return any(name == same and dtype != another for name, dtype in tested for same, another in others)

    def _pair_types(self, insn: lp.InstructionBase) -> dict[object, tuple[np.dtype, ...]]:
        """The types that an argmax, an argmin or a segmented reduction takes in, by its operation."""
        value = value_of(insn)
        if not isinstance(value, Reduction) or not isinstance(value.expr, tuple):
            return {}
        return {value.operation: tuple(map(self._types, value.expr))}

    def _faults(self, insn: lp.InstructionBase) -> Iterator[str]:
        if self._mistypes_a_condition(insn):
            yield MISTYPED_CONDITION
        for operation, dtypes in self._pair_types(insn).items():
            if any(self._pair_types(other).get(operation, dtypes) != dtypes for other in self._knl.instructions):
                yield f"it gives every {operation} in a kernel the types of the last one"
        if not isinstance(insn, lp.Assignment):
            return
        types, result = self._types, self._types(insn.assignee)
        if is_whole(result) and drops_fraction(insn.expression):
            yield "it drops the fraction of a number in an integer's statement"
        if result == BOOL and types(insn.expression) != BOOL:
            yield "it stores more than 0 and 1 in a bool"
        for part in subexpressions((insn.expression, *insn.predicates)):
            match part:
                case p.Call(parameters=parameters) if all(is_whole(types(given)) for given in parameters):
                    if (name := self._name(part)) == "abs":
                        yield "it makes the abs of an integer unsigned"
                    elif name and len(parameters) > 1 and name not in KEEP_INTEGERS:
                        yield f"it takes the {name} of integers for an integer"
                case p.Power(base=base, exponent=int(power)) if power < 0 and is_whole(types(base)):
                    yield "it takes a negative power of an integer for an integer"
                case p.Comparison(left=left, right=right) if {types(left).kind, types(right).kind} == {"i", "u"}:
                    if not isinstance(left, int) and not isinstance(right, int):
                        yield "it makes a negative integer unsigned, to compare it with one that is"
                case p.Sum(children=terms) if types(part) == np.int64:
                    if any(is_negation(term) and types(term.children[1]) == np.uint32 for term in terms):
                        yield "it negates a uint32 in 32 bits, to subtract it from an int64"
