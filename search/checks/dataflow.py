"""The values inside a kernel whose reductions are statements: their types, their growth, and whether they round."""

import functools
import math
import numbers
from collections.abc import Mapping
from typing import Any, NamedTuple

import loopy as lp
import numpy as np
import pymbolic.primitives as p
from loopy.symbolic import LinearSubscript, SubArrayRef, TypeCast

from loopwright.common.dtypes import number_kind
from loopwright.ir import value_types
from loopwright.ir.functions import library_name
from loopwright.ir.interface import size_names
from loopwright.ir.linear import Expr, is_integer, names_in
from loopwright.ir.statements import Instruction, accumulation, array_name, value_of
from loopwright.ir.value_types import INT32, Types, is_whole
from loopwright.ir.variables import declared_dtype, variables_of
from loopwright.search.checks.kernel_facts import Analysis

CHOICES = frozenset(["abs", "fabs", "min", "max", "fmin", "fmax", "clamp", "copysign", "real", "imag", "conj"])
"""Functions that give one of their arguments, or its size or a part."""
ROUNDINGS = frozenset(["floor", "ceil", "trunc", "rint", "round"])
Read = p.Variable | p.Subscript | LinearSubscript
Condition = p.Comparison | p.LogicalAnd | p.LogicalOr | p.LogicalNot
_Bits = p.BitwiseAnd | p.BitwiseOr | p.BitwiseXor | p.BitwiseNot
_MOST_DEGREE = 12


class Span(NamedTuple):
    """Values that are multiples of `grain`, and no larger than `top`."""

    top: float
    grain: float

    @staticmethod
    def of(values: np.ndarray) -> "Span":
        sizes = np.abs(np.concatenate([values.real, values.imag]) if values.dtype.kind == "c" else values, dtype=float)
        if not (sizes := sizes[np.isfinite(sizes) & (sizes > 0)]).size:
            return Span(0, math.inf)
        fractions, exponents = np.frexp(sizes)
        digits = np.ldexp(fractions, 53).astype(np.int64)
        return Span(float(sizes.max()), float(np.ldexp((digits & -digits).astype(float), exponents - 53).min()))


class Dataflow:
    def __init__(self, prepared: lp.TranslationUnit) -> None:
        self.unit, self.knl, self.analysis = prepared, prepared.default_entrypoint, Analysis(prepared)
        self.dtypes = {variable.name: declared_dtype(variable) for variable in variables_of(self.knl)}
        self.counters = self.knl.all_inames() | size_names(self.knl)
        """Loops and sizes."""
        written = self.knl.get_written_variables()
        self.inputs = frozenset(arg.name for arg in self.knl.args if arg.is_input or arg.name not in written)
        self.free = self.inputs - self.counters - self.analysis.addresses
        """The inputs that may take any value."""
        self.writers = {name: self.analysis.flow.writers[name] for name in self.analysis.flow.cycles}
        """With each variable after those that flow into it."""
        self._types = Types(self.knl, prepared.callables_table)
        self.sources = functools.cache(self.analysis.sources)

    def sources_of(self, expr: Expr) -> frozenset[str]:
        return self.sources(names_in(expr))

    def inputs_of(self, expr: Expr) -> frozenset[str]:
        """The free inputs that flow into `expr`."""
        return self.sources_of(expr) & self.free

    def function(self, expr: Expr) -> str | None:
        """The function of loopy's that `expr` calls, if it does."""
        if isinstance(expr, p.Min | p.Max):
            return "min" if isinstance(expr, p.Min) else "max"
        return library_name(expr.function, self.unit.callables_table) if isinstance(expr, p.Call) else None

    @functools.cached_property
    def is_opaque(self) -> bool:
        """Whether it holds C text or the user's own functions, which may do anything with an unusual value."""
        return any(isinstance(insn, lp.CInstruction) and insn.code.strip() for insn in self.knl.instructions) or any(
            isinstance(node, p.Call) and not self.function(node) for node in self.nodes
        )

    @functools.cached_property
    def hides_rounding(self) -> bool:
        """Whether some arithmetic is not an operation on single numbers, as that on vector types."""
        return self.is_opaque or any(
            (self.function(node) or "").startswith(("segmented", "dot"))
            or (isinstance(node, p.Sum | p.Product | p.Quotient | p.Call) and self.kind(node) == "V")
            for node in self.nodes
        )

    @functools.cached_property
    def nodes(self) -> list[Expr]:
        return computed(*(part for insn in self.knl.instructions for part in (value_of(insn), *insn.predicates)))

    def dtype(self, expr: Expr) -> np.dtype:
        """The type that it is computed in, which for integers has 32 bits at least."""
        dtype = self._types(expr)
        is_narrow = is_whole(dtype) and dtype.itemsize < 4
        return INT32 if is_narrow and not isinstance(expr, Read | p.Lookup | TypeCast | Condition) else dtype

    def kind(self, expr: Expr) -> str:
        return number_kind(self.dtype(expr))

    def is_exact_operation(self, expr: Expr) -> bool:
        """Whether it adds no rounding to that of its operands."""
        if isinstance(expr, p.Product):
            return sum(not _is_power_of_two(factor) for factor in expr.children) <= 1
        if isinstance(expr, p.Quotient):
            return _is_power_of_two(expr.denominator)
        if isinstance(expr, p.Call):
            return self.function(expr) in CHOICES | ROUNDINGS | {"fmod", "isnan", "argmin", "argmax", "make_tuple"}
        return not isinstance(expr, p.Sum | p.Power)

    def upstream(self, *exprs: Expr) -> list[Expr]:
        """What is `computed` in the expressions, and in the statements that flow into them."""
        return computed(*exprs, *map(value_of, self._feeders(exprs)))

    def _feeders(self, expr: Expr) -> list[Instruction]:
        return [insn for name in sorted(self.sources_of(expr)) for insn in self.writers.get(name, ())]

    def may_round(self, expr: Expr) -> bool:
        """Whether it is a real number that comes of arithmetic."""
        return self.kind(expr) == "f" and (self._rounds(expr) or not self._rounded.isdisjoint(names_in(expr)))

    def _rounds(self, *exprs: Expr) -> bool:
        return not all(map(self.is_exact_operation, computed(*exprs)))

    @functools.cached_property
    def _rounded(self) -> frozenset[str]:
        """The variables into which some rounding flows."""
        own = (name for name, insns in self.writers.items() if self._rounds(*map(value_of, insns)))
        return self.analysis.flow.users(own)

    def depends_on_sizes(self, *exprs: Expr) -> bool:
        """Whether loop counters, sizes or the lengths of sums enter these values."""
        has_counters = any(
            isinstance(node, p.Variable) and node.name in self.counters for node in self.upstream(*exprs)
        )
        return has_counters or any(map(accumulation, self._feeders(exprs)))

    @functools.cached_property
    def degree(self) -> int:
        """The most inputs that are multiplied together, or divided, anywhere."""
        known = dict.fromkeys(self.free, 1)

        def of(expr: Expr) -> int:
            if isinstance(expr, Read):
                return known.get(name_of(expr), 0)
            parts = [of(part) for part in operands_of(expr)]
            if isinstance(expr, p.Power):
                power = abs(expr.exponent) if isinstance(expr.exponent, numbers.Real) else _MOST_DEGREE
                return math.ceil(max(parts) * max(float(power), 1))
            is_product = isinstance(expr, p.Product | p.Quotient) or self.function(expr) in ("fma", "pow")
            return sum(parts) if is_product else max(parts, default=0)

        for _ in range(_MOST_DEGREE + len(self.writers)):
            before = dict(known)
            for name, writers in self.writers.items():
                known[name] = min(max(known.get(name, 0), *(of(value_of(insn)) for insn in writers)), _MOST_DEGREE)
            if known == before:
                break
        return min(max(1, *known.values(), *map(of, self.nodes)), _MOST_DEGREE)


class Exactness:
    """Which values cannot round, in whatever order they are added up, when the inputs have few digits."""

    def __init__(self, flow: Dataflow, inputs: Mapping[str, Span], terms: int, roundoff: float) -> None:
        self._flow, self._inputs, self._terms, self._roundoff = flow, inputs, terms, roundoff
        self._spans: dict[Expr, Span | None] = {}
        self._known: dict[str, Span | None] = {}
        for name in flow.writers:  # In this order, a long chain of statements needs no deep recursion.
            self._variable(name)

    def span(self, expr: Expr) -> Span | None:
        """None if it may round."""
        if expr not in self._spans:
            found = self._unlimited(expr)
            self._spans[expr] = found if found and found.top * self._roundoff < found.grain / 2 else None
        return self._spans[expr]

    def _unlimited(self, expr: Expr) -> Span | None:
        if isinstance(expr, numbers.Number):
            return Span.of(np.array([complex(expr)]))
        if isinstance(expr, Read):
            return self._variable(name_of(expr))
        if isinstance(expr, Condition):
            return Span(1, 1)
        parts = [expr.then, expr.else_] if isinstance(expr, p.If) else operands_of(expr)
        spans = [span for part in parts if (span := self.span(part))]
        if len(spans) < len(parts) or not spans:
            return None
        tops, grains = zip(*spans, strict=True)
        if isinstance(expr, p.Sum | _Bits):
            return Span(sum(tops), min(grains))
        if isinstance(expr, p.Product):
            return Span(math.prod(tops) * (2 if self._flow.kind(expr) == "c" else 1), math.prod(grains))
        if isinstance(expr, p.Power) and is_integer(expr.exponent) and 0 < expr.exponent <= 4:
            return Span(tops[0] ** int(expr.exponent), grains[0] ** int(expr.exponent))
        if isinstance(expr, p.Quotient) and self._flow.is_exact_operation(expr):
            return Span(tops[0] / tops[1], grains[0] / tops[1])
        if isinstance(expr, p.FloorDiv) or self._flow.function(expr) in ROUNDINGS:
            return Span(tops[0] / min(1, *grains[1:], 1) + 1, 1)
        is_size_of_complex = self._flow.function(expr) == "abs" and self._flow.kind(parts[0]) == "c"
        if self._flow.is_exact_operation(expr) and not (is_size_of_complex or isinstance(expr, p.LeftShift)):
            return Span(max(tops), min(grains))
        return None

    def _variable(self, name: str) -> Span | None:
        if name not in self._flow.writers:
            is_constant = name not in self._flow.dtypes and name not in self._flow.counters
            return Span(0, math.inf) if is_constant and name in ("INFINITY", "HUGE_VAL") else self._inputs.get(name)
        if name not in self._known:
            self._known[name] = None  # For a recurrence, which comes back here.
            spans = [self._written(insn) for insn in self._flow.writers[name]]
            spans += [self._inputs.get(name)] * (name in self._flow.inputs)
            if len(exact := [span for span in spans if span]) == len(spans):
                self._known[name] = Span(sum(span.top for span in exact), min(span.grain for span in exact))
        return self._known[name]

    def _written(self, insn: Instruction) -> Span | None:
        operation, term = accumulation(insn) or (None, value_of(insn))
        span = self.span(term) if isinstance(insn, lp.Assignment) and operation != "product" else None
        return span and Span(span.top * (self._terms if operation == "sum" else 1), span.grain)


def name_of(read: Read) -> str:
    return read.name if isinstance(read, p.Variable) else array_name(read)


def operands_of(expr: Expr) -> list[Expr]:
    """The values that an expression is computed from, numbers included. An array's element has none."""
    is_leaf = isinstance(expr, Read | SubArrayRef) or not isinstance(expr, p.ExpressionNode | tuple)
    return [] if is_leaf else list(value_types.operands_of(expr))


def computed(*exprs: Expr) -> list[Expr]:
    """The expressions and all their operands, but nothing within a subscript."""
    found = list(exprs)
    for node in found:
        found += operands_of(node)
    return found


def with_operands(expr: Any, new: list[Any]) -> Expr:
    """The same operation on others in place of its `operands_of`."""
    if isinstance(expr, p.Call):
        return p.Call(expr.function, tuple(new))
    if isinstance(expr, p.Comparison):
        return p.Comparison(new[0], expr.operator, new[1])
    if isinstance(expr, p.CommonSubexpression):
        return new[0]
    if isinstance(expr, TypeCast):
        return TypeCast(expr.type, new[0])
    if isinstance(expr, p.If | p.QuotientBase | p.Power | p.LeftShift | p.RightShift | p.LogicalNot | p.BitwiseNot):
        return type(expr)(*new)
    return type(expr)(tuple(new)) if hasattr(expr, "children") else expr


def _is_power_of_two(expr: Expr) -> bool:
    return isinstance(expr, numbers.Real) and abs(math.frexp(float(expr))[0]) == 0.5
