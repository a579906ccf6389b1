"""What the checks need to know of a kernel: which inputs are indices, how long its sums are, how they round."""

import contextlib
import dataclasses
import functools
import math
import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TypeGuard

import loopy as lp
import numpy as np
import pymbolic.primitives as p
from loopy.library.reduction import SumReductionOperation
from loopy.symbolic import LinearSubscript, Reduction, SubArrayRef, get_dependencies
from pytools import memoize_method

from loopwright.backends.numpy_arrays import leaves
from loopwright.common.dtypes import finfo, is_half, number_kind
from loopwright.common.errors import Error
from loopwright.ir.graph import Flow
from loopwright.ir.linear import Expr, names_in
from loopwright.ir.statements import array_name, subexpressions, value_of
from loopwright.ir.variables import Variable, declared_dtype, dtype_of, variables_of
from loopwright.transforms.schedule import Schedule

_NODES_A_SECOND, _LOOPS_IN_A_SECOND = 2000, 300

_Sizes = tuple[tuple[str, int], ...]


class Analysis:
    def __init__(self, kernel: lp.TranslationUnit) -> None:
        self._unit = kernel
        knl = lp.expand_subst(kernel).default_entrypoint
        self._knl, self._variables = knl, {variable.name: variable for variable in variables_of(knl)}
        self._arguments, self.flow = frozenset(knl.arg_dict), Flow(knl)
        self._assignments = [insn for insn in knl.instructions if isinstance(insn, lp.Assignment)]
        self._opaque = [
            insn
            for insn in knl.instructions
            if not isinstance(insn, lp.Assignment | lp.BarrierInstruction | lp.NoOpInstruction)
        ]

    @property
    def is_opaque(self) -> bool:
        """Whether it holds C text or calls another kernel."""
        return bool(self._opaque)

    @functools.cached_property
    def loop_parameters(self) -> frozenset[str]:
        return self.sources(set(self._knl.all_params())) & self._arguments

    @property
    def indices(self) -> frozenset[str]:
        """The arguments whose values decide an address or a loop bound."""
        return self.addresses & self._arguments

    @functools.cached_property
    def addresses(self) -> frozenset[str]:
        """The same among all variables."""
        direct = set(self._knl.all_params())
        for insn in self._knl.instructions:
            for node in subexpressions((*insn.assignees, value_of(insn), *insn.predicates)):
                if isinstance(node, p.Subscript | LinearSubscript):
                    direct |= get_dependencies(node.index)
        for other in self._opaque:
            if isinstance(other, lp.CallInstruction) and not any(
                isinstance(node, SubArrayRef) for node in subexpressions(other.expression)
            ):
                continue  # It is given numbers, as for an argmax, and no array to index.
            direct |= {name for name in self.sources(other.read_dependency_names()) if self._kind(name) in ("i", "u")}
        return self.sources(direct)

    @functools.cached_property
    def divides_integers(self) -> bool:
        """Whether a zero among the inputs could be a divisor."""
        nodes = subexpressions(tuple(insn.expression for insn in self._assignments))
        divisors = tuple(node.denominator for node in nodes if isinstance(node, p.QuotientBase))
        return not self._arguments.isdisjoint(self.sources(get_dependencies(divisors)))

    @functools.cached_property
    def is_exact_on_integers(self) -> bool:
        """Whether small whole numbers go through it with no rounding, so that the order of its sums cannot matter."""
        return not self._opaque and all(
            self._is_arithmetic(node) and not (_is_number(node) and complex(node) * 64 != np.round(complex(node) * 64))
            for node in self._value_nodes()
        )

    @functools.cached_property
    def is_additive(self) -> bool:
        """Whether it only multiplies and adds, so that on absolute values it sums the magnitudes of its terms."""
        nodes = list(self._value_nodes())
        conditions = [node.condition for node in nodes if isinstance(node, p.If)]
        conditions += [predicate for insn in self._assignments for predicate in insn.predicates]
        return (
            not self._opaque
            and all(self._is_arithmetic(node) for node in nodes)
            and all(isinstance(node, numbers.Real) and float(node) >= 0 for node in nodes if _is_number(node))
            and self.sources(get_dependencies(tuple(conditions))) & self._arguments <= self.indices
        )

    @functools.cached_property
    def computes_with_counters(self) -> bool:
        """Whether loop counters enter its values, as in ``cos(0.1*i*j)``, whose rounding may be of any size."""
        return any(isinstance(node, p.Variable) and node.name in self._knl.all_inames() for node in self._value_nodes())

    @functools.cached_property
    def build_seconds(self) -> float:
        """About how long it takes to generate and compile as one function. Compilers slow down with its loops."""
        nodes = sum(1 for _ in self._value_nodes())
        return nodes / _NODES_A_SECOND + (len(self._knl.all_inames()) / _LOOPS_IN_A_SECOND) ** 2

    def inputs_of(self, output: str) -> frozenset[str]:
        return self._sources_of_output(output) & self._arguments

    def terms(self, output: str, sizes: Mapping[str, int], unknown: int) -> int:
        """About how many roundings lead to one element of `output`. A loop of unknown length counts as `unknown`."""
        return self._terms(output, tuple(sizes.items()), unknown)

    @memoize_method
    def _terms(self, output: str, sizes: _Sizes, unknown: int) -> int:
        def length(inames: Iterable[str]) -> int:
            return math.prod(self._extent(iname, sizes) or unknown for iname in inames)

        def roundings(expr: Expr) -> int:
            inner = [roundings(child) for child in _children(expr)]
            if isinstance(expr, p.Subscript | LinearSubscript):
                return 0
            if isinstance(expr, Reduction):
                return length(expr.inames) * max(1, _longest_sum(expr.expr, length)) + sum(inner)
            return sum(inner) + (len(expr.children) - 1 if isinstance(expr, p.Sum) else 0)

        sources = self._sources_of_output(output)
        return 1 + sum(
            roundings(value_of(insn)) + length(self._carrying_loops(insn) if isinstance(insn, lp.Assignment) else ())
            for insn in self._knl.instructions
            if not sources.isdisjoint(insn.assignee_var_names())
        )

    def work(self, sizes: Mapping[str, int], unknown: int) -> int:
        """At most about how many statements run."""
        return self._work(tuple(sizes.items()), unknown)

    @memoize_method
    def _work(self, sizes: _Sizes, unknown: int) -> int:
        return sum(
            math.prod(self._extent(iname, sizes) or unknown for iname in insn.within_inames | insn.reduction_inames())
            for insn in self._knl.instructions
        )

    @memoize_method
    def precision(self, output: str) -> np.dtype:
        """The coarsest type that arithmetic towards `output` rounds to. Half is storage, unless it holds a sum."""
        types: list[np.dtype] = [np.dtype(np.float64)]
        for name in self._sources_of_output(output):
            dtype = declared_dtype(self._variables.get(name))
            members = () if dtype is None else leaves(np.zeros(1, dtype))
            for real in (finfo(leaf.dtype).dtype for _, leaf in members if number_kind(leaf.dtype) in "fc"):
                is_storage = is_half(real) and name in self._arguments and not self._holds_sum(name)
                types.append(np.dtype(np.float32) if is_storage else real)
        return min(types, key=lambda dtype: dtype.itemsize)

    def _holds_sum(self, name: str) -> bool:
        return any(self._carrying_loops(i) for i in self.flow.writers.get(name, ()) if isinstance(i, lp.Assignment))

    def in_double(self) -> lp.TranslationUnit:
        """The same kernel with every floating-point variable in double precision."""

        def widened(variable: Variable) -> Variable:
            if self._kind(variable.name) not in ("f", "c") or getattr(variable, "initializer", None) is not None:
                return variable
            return variable.copy(dtype=lp.to_loopy_type(np.result_type(dtype_of(variable), np.float64)))

        knl = self._unit.default_entrypoint
        temporaries = {name: widened(variable) for name, variable in knl.temporary_variables.items()}
        return self._unit.with_kernel(knl.copy(args=[widened(a) for a in knl.args], temporary_variables=temporaries))

    def sources(self, names: Iterable[str]) -> frozenset[str]:
        """`names`, and every variable that flows into one of them."""
        return self.flow.sources(names)

    @memoize_method
    def _sources_of_output(self, output: str) -> frozenset[str]:
        """A member of a struct, such as ``out.x``, has those of the whole."""
        return self.sources({output.partition(".")[0]})

    def _carrying_loops(self, insn: lp.Assignment) -> frozenset[str]:
        """The loops over which `insn` builds on its own earlier results."""
        (name,) = insn.assignee_var_names()
        if not self._builds_on(insn, name):
            return frozenset()
        loops = set(insn.within_inames)
        reads = [n for n in subexpressions(insn.expression) if isinstance(n, p.Subscript) and array_name(n) == name]
        if isinstance(insn.assignee, p.Subscript) and all(read == insn.assignee for read in reads):
            index = set(get_dependencies(insn.assignee.index))
            if index <= loops | self.loop_parameters - {a.name for a in self._knl.args if hasattr(a, "shape")}:
                loops -= index
        return frozenset(loops - self._starting_loops(name))

    @memoize_method
    def _starting_loops(self, name: str) -> frozenset[str]:
        """A loop that also holds the statement which starts a sum carries nothing."""
        writers = (insn for insn in self.flow.writers[name] if isinstance(insn, lp.Assignment))
        return frozenset().union(*(insn.within_inames for insn in writers if not self._builds_on(insn, name)))

    def _builds_on(self, insn: lp.Assignment, name: str) -> bool:
        """Whether the variable that `insn` writes flows into its value."""
        return not self.flow.cycles[name].isdisjoint(names_in(insn.expression))

    @memoize_method
    def _extent(self, iname: str, sizes: _Sizes) -> int | None:
        with contextlib.suppress(Error):  # Its bounds may be read from an array.
            return max(1, self._at(sizes).extent(iname))
        return None

    @memoize_method
    def _at(self, sizes: _Sizes) -> Schedule:
        return Schedule(self._unit, sizes=dict(sizes))

    def _kind(self, name: str) -> str:
        return getattr(declared_dtype(self._variables.get(name)), "kind", "")

    def _value_nodes(self) -> Iterator[Expr]:
        """The nodes that compute values, not addresses or conditions."""
        pending = [insn.expression for insn in self._assignments]
        while pending:
            node = pending.pop()
            yield node
            if isinstance(node, p.If):
                pending += [node.then, node.else_]
            elif not isinstance(node, p.Subscript | LinearSubscript):
                pending += _children(node)

    def _is_arithmetic(self, node: Expr) -> bool:
        if isinstance(node, Reduction):
            return isinstance(node.operation, SumReductionOperation)
        if isinstance(node, p.Variable):  # A loop counter or a size is no small number.
            return node.name in self._knl.temporary_variables or self._kind(node.name) in ("f", "c")
        if isinstance(node, p.Power):
            return isinstance(node.exponent, int) and 0 <= node.exponent <= 3
        return _is_number(node) or isinstance(node, p.Sum | p.Product | p.If | p.Subscript | LinearSubscript)


def _is_number(node: Expr) -> TypeGuard[complex]:
    return isinstance(node, numbers.Number)


def _children(node: Expr) -> list[Expr]:
    if dataclasses.is_dataclass(node):
        node = tuple(getattr(node, field.name) for field in dataclasses.fields(node))
    found = []
    for item in node if isinstance(node, tuple) else ():
        if isinstance(item, tuple):
            found += _children(item)
        elif isinstance(item, p.ExpressionNode) or (_is_number(item) and not isinstance(item, bool)):
            found.append(item)
    return found


def _longest_sum(expr: Expr, length: Callable[[Iterable[str]], int]) -> int:
    """Nested sums may be merged into one, so their lengths multiply."""
    inner = max((_longest_sum(child, length) for child in _children(expr)), default=1)
    return inner * length(expr.inames) if isinstance(expr, Reduction) else inner
