"""The walk over the tree, with the syntax that all the targets share. A subclass spells the rest."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from loopwright.backends.program import NARROW_INDEX_MACRO
from loopwright.codegen import tree as t
from loopwright.codegen.printers import dialects, structs
from loopwright.common.dtypes import is_bfloat16, number_kind
from loopwright.ir.linear import signed_sum
from loopwright.ir.loops import Kind
from loopwright.ir.names import file_scope_identifier, identifier
from loopwright.ir.storage import Storage, View
from loopwright.ir.value_types import VECTOR_TYPES

INDEX = "lw_index"
"""The type of loop counters, sizes and addresses."""

_ATOM, _UNARY, _PRODUCT, _SUM, _OTHER = range(5)
_BINDS = {"*": _PRODUCT, "/": _PRODUCT, "%": _PRODUCT, "+": _SUM, "-": _SUM}
_ON_INDICES = {
    "min": "a < b ? a : b",
    "max": "a > b ? a : b",
    "floor_div": "a / b - (a % b != 0 && (a < 0) != (b < 0))",
    "floor_mod": "a % b + (a % b != 0 && (a < 0) != (b < 0) ? b : 0)",
}
_OURS = re.compile(
    r"""index|floor_(div|mod)|half|bfloat16|shared|old|seen|load|store|convert|select|any|(item|group)\d|position|barrier|assume
    |aligned|bits|lane|shuffle_xor|(given|own|offset|unaligned|struct|load|store)_.*|\w+_(u?(int|long)|float|double)\d*""",
    re.VERBOSE,
)
"""What follows ``lw_`` in the names that a function of OpenCL or CUDA may use."""
_INTEGERS = {1: "char", 2: "short", 4: "int", 8: "long"}
_FLOATS = {2: "half", 4: "float", 8: "double"}


def short_name(dtype: np.dtype, width: int = 1) -> str:
    """OpenCL's name for a type, such as ``uint4``."""
    if is_bfloat16(dtype):
        return "bfloat" if width == 1 else f"bfloat{width}"
    name = _FLOATS[dtype.itemsize] if dtype.kind == "f" else "u" * (dtype.kind == "u") + _INTEGERS[dtype.itemsize]
    return name if width == 1 else f"{name}{width}"


def indented(lines: Sequence[str]) -> list[str]:
    return [f"  {line}" for line in lines]


class Printer(ABC):
    """Writes one source file. The methods named after nodes get operands as text, in parentheses where need be."""

    features = t.Features()
    inline = "static inline"
    has_tables_at_file_scope = False
    borrowed: dialects.Borrowed
    """Definitions for the names of other languages that the user's code may have."""

    def __init__(self, module: t.Module) -> None:
        self.module = module
        self.helpers: dict[str, str] = {}
        self.has_non_finite = False

    def source(self) -> str:
        for name, text in dialects.definitions(self.module.user_code, self.borrowed).items():
            self.helper(f"borrowed {name}", text)
        for dtype, members in VECTOR_TYPES.items():
            if (name := short_name(*members)) in self.module.user_code.words and not self.knows_vector(name):
                self.helper(f"borrowed {name}", f"#define {name} {self.struct(dtype)}")
        for tag, text in self.module.user_code.preambles:
            self.preamble(tag, text)
        functions = [self._function(function) for function in self.module.functions]
        narrow, wide = (f"typedef {self.type(np.dtype(name))} {INDEX};" for name in ("i4", "i8"))
        index = f"#ifdef {NARROW_INDEX_MACRO}\n{narrow}\n#else\n{wide}\n#endif"
        if self.module.needs_wide_indices:
            index = f"{wide}  // The tiles reach too far for {NARROW_INDEX_MACRO}."
        return "\n\n".join([index, *self.sections(functions)]) + "\n"

    def _function(self, function: t.Function) -> str:
        self.current, self.writes_uncached = function, False
        self._texts: dict[t.Expression, str] = {}
        self._variables = {key: replace(v, name=self._reference(v)) for key, v in function.variables.items()}
        for node in function.nodes:
            self._texts[node] = self._spelled(node)
        parameters = [
            self.parameter(
                storage, self.size_parameter(storage.name) if is_index else identifier(storage.name), is_written
            )
            for storage, is_written, is_index in function.parameters
        ]
        return self.kernel(function, parameters, self._inside(function.body))

    def _reference(self, storage: Storage) -> str:
        """What stands for a variable in the source. For a view, that is a pointer."""
        is_at_top = self.has_tables_at_file_scope and storage.initial is not None
        name = file_scope_identifier(storage.name) if is_at_top else identifier(storage.name)
        if not isinstance(storage, View):
            return name
        return f"(({self.pointer(storage, storage.real)}) {'' if storage.whole.is_array else '&'}{name})"

    def _inside(self, body: Sequence[t.Statement]) -> list[str]:
        return indented([line for statement in body for line in self._lines(statement)])

    def _lines(self, statement: t.Statement) -> Sequence[str]:
        text, inside = self.text, self._inside
        match statement:
            case t.Foreign():
                return text(statement).splitlines()
            case t.Node():
                return [text(statement)]
            case t.Block(body):
                return ["{", *inside(body), "}"]
            case t.If(test, then, otherwise, "lines"):
                rest = ["} else {", *inside(otherwise)] if otherwise else []
                return [f"if ({text(test)}) {{", *inside(then), *rest, "}"]
            case t.If(test, then, _, layout):
                joined = " ".join(line for inner in then for line in self._lines(inner))
                return [f"if ({text(test)}) " + (joined if layout == "no braces" else f"{{ {joined} }}")]
            case t.For(counter, start, stop, body, unroll, length):
                name, first = text(counter), "" if start is None else f"{INDEX} {text(counter)} = {text(start)}"
                pragmas = [line for count in unroll for line in self.unroll(count, length)]
                return [*pragmas, f"for ({first}; {name} < {text(stop)}; ++{name}) {{", *inside(body), "}"]
            case t.DoWhile(counter, stop, body):
                return ["do {", *inside(body), f"}} while (++{text(counter)} < {text(stop)});"]
            case t.AtomicUpdate(variable, at, body, new):
                return self.atomic_update(self._variables[variable], text(at), inside(body), text(new))

    def text(self, node: t.Expression) -> str:
        return self._texts[node] if isinstance(node, t.Node) else self._literal(node)

    def _operand(self, node: t.Expression, loosest: int = _ATOM) -> str:
        return self.text(node) if _binds(node) <= loosest else f"({self.text(node)})"

    def _spelled(self, node: t.Node) -> str:
        text, operand, variables = self.text, self._operand, self._variables
        match node:
            case t.Index(terms, constant):
                return signed_sum([(text(term), weight) for term, weight in terms], constant)
            case t.Compare(symbol, left, right):
                return f"{operand(left, _SUM)} {symbol} {operand(right, _SUM)}"
            case t.Logical(symbol, left, right):
                return f"{operand(left)} {symbol} {operand(right)}"
            case t.Binary(symbol, left, right):
                first, second = (_BINDS[symbol], _BINDS[symbol] - 1) if symbol in _BINDS else (_UNARY, _UNARY)
                return f"{operand(left, first)} {symbol} {operand(right, second)}"
            case t.Load(variable, at, width, mask):
                return self.load(variables[variable], at, width, text(mask) if mask else None)
            case t.Store(variable, at, value, width, mask):
                return self.store(variables[variable], at, text(value), width, text(mask) if mask else None)
            case t.Name(name):
                return name
            case t.Part(name, number):
                return f"{name}.{'xy'[number]}"
            case t.Member(struct, name):
                return f"{operand(struct)}.{name}"
            case t.Address(variable, at):
                storage = variables[variable]
                is_pointer = storage.is_array and storage.space != "value"
                address = f"&{storage.name}[{text(at)}]" if is_pointer else f"&{storage.name}"
                return f"(({self.pointer(storage, storage.dtype)}) {address})" if storage.parts > 1 else f"({address})"
            case t.Foreign(pieces):
                own = "".join(piece for piece in pieces if isinstance(piece, str))
                self.has_non_finite |= bool(re.search(r"\b(INFINITY|NAN)\b", own))
                return "".join(piece if isinstance(piece, str) else operand(piece) for piece in pieces)
            case t.Given(name, is_size):
                parameter = self.size_parameter(name)
                return self.size(name, parameter) if is_size else parameter
            case t.Position(kind, axis):
                return self.position(kind, axis)
            case t.Type(dtype, width):
                return INDEX if dtype is None else self.type(dtype, width)
            case t.Group(inner):
                return f"({text(inner)})"
            case t.Unary(symbol, inner):
                return f"{symbol}{operand(inner)}"
            case t.All(tests):
                return " && ".join(text(test) if isinstance(test, t.Compare) else operand(test) for test in tests)
            case t.Conditional(test, then, otherwise):
                return f"{operand(test)} ? {operand(then, _SUM)} : {operand(otherwise, _SUM)}"
            case t.Cast(kind, inner):
                return f"({text(kind)}) {operand(inner)}"
            case t.Convert((inner,), dtype, width):
                return self.convert(text(inner), dtype, width)
            case t.Vector(lanes, dtype, width):
                return self.vector([*map(text, lanes)], dtype, width)
            case t.Lane(vector, number):
                return self.lane(operand(vector), number)
            case t.Mask((comparison,), dtype, width):
                return self.mask(text(comparison), dtype, width)
            case t.AnyLane((mask,), _, width):
                return self.any_lane(text(mask), width)
            case t.Select((mask, then, otherwise), dtype, width):
                return self.select(operand(mask), operand(then), operand(otherwise), dtype, width)
            case t.Call(arguments, dtype, width, name):
                return self.call(name, [*map(text, arguments)], dtype, width)
            case t.IntegerFunction(name, dtype):
                return self.index_function(name) if dtype is None else self._integer_function(name, dtype)
            case t.Apply(function, left, right):
                return f"{text(function)}({text(left)}, {text(right)})"
            case t.Old(variable):
                return self.old(variables[variable])
            case t.AtomicAdd(variable, at, value):
                return self.atomic_add(variables[variable], text(at), text(value))
            case t.Assign(target, value):
                return f"{text(target)} = {text(value)};"
            case t.Let(kind, name, value, is_constant):
                return f"{'const ' * is_constant}{text(kind)} {text(name)}{f' = {text(value)}' if value else ''};"
            case t.Declare(variable, values):
                storage, listed = variables[variable], values and ", ".join(map(text, values))
                return self.declare(storage, f"{{{listed}}}" if listed and storage.is_array else listed or None)
            case t.ItemCopy(variable, slot, use):
                return self.item_copy(variables[variable], slot, use)
            case t.Assume(test):
                return f"__builtin_assume({text(test)});"
            case t.Barrier(fences_global):
                return self.barrier(fences_global)
            case t.Registers(kind, name, count):
                return f"{text(kind)} {name}[{count}] = {{0}};"
            case t.Register(array, at):
                return f"{array}[{text(at)}]"
            case t.WarpOperation():
                return self.warp_operation(node, variables)
        raise TypeError(f"{type(node).__name__} is no node of the tree")

    def _literal(self, node: t.Integer | t.Real) -> str:
        dtype = node.dtype
        if isinstance(node, t.Integer):
            number, suffix = node.value, "u" * (dtype.kind == "u") + "l" * (dtype.itemsize == 8)
            if number == -(2 ** (8 * dtype.itemsize - 1)):
                return f"({number + 1}{suffix} - 1)"
            return f"({number}{suffix})" if number < 0 else f"{number}{suffix}"
        real = float.fromhex(node.hex)
        if not math.isfinite(real):
            self.has_non_finite = True
            text = "NAN" if math.isnan(real) else "-INFINITY" if real < 0 else "INFINITY"
            return f"({text})" if dtype == np.float32 else f"((double) {text})"
        text = f"{np.float32(real)!s}f" if dtype == np.float32 else repr(real)
        return f"({text})" if math.copysign(1, real) < 0 else text

    def helper(self, name: str, definition: str) -> str:
        """Put a definition at the top of the file, once, and return its name."""
        self.helpers.setdefault(name, definition.strip("\n"))
        return name

    def function(self, name: str, result: str, parameters: str, *body: str) -> str:
        lines = "".join(f"  {line}\n" for line in body)
        return self.helper(name, f"{self.inline} {result} {name}({parameters})\n{{\n{lines}}}")

    def preamble(self, tag: str, text: str) -> None:
        self.helper(f"preamble {tag}", text)

    def knows_vector(self, name: str) -> bool:
        """Whether the user's code can keep this name of one of OpenCL's vector types."""
        return False

    def pointer(self, storage: Storage, dtype: np.dtype) -> str:
        """The type of a pointer to `dtype` within a variable."""
        return f"{self.type(dtype)} *"

    def struct(self, dtype: np.dtype) -> str:
        """The name of a struct that has NumPy's layout. Complex numbers are structs only to the user's code."""
        if dtype.kind == "c":
            return "cfloat_t" if dtype == np.complex64 else "cdouble_t"
        return self.module.user_code.type_names.get(dtype) or self.helper(*structs.typedef(dtype, self.type))

    def sections(self, functions: Sequence[str]) -> list[str]:
        """The file, below the definition of the index type."""
        return [*self.helpers.values(), *functions]

    def index_function(self, name: str) -> str:
        return self.function(f"lw_{name}", INDEX, f"{INDEX} a, {INDEX} b", f"return {_ON_INDICES[name]};")

    def _integer_function(self, name: str, dtype: np.dtype) -> str:
        kind = self.type(dtype)
        own = f"lw_{name}_{kind.replace(' ', '_')}"
        if name == "pow":
            start = f"{kind} result = n < 0 && base != 1 && base != -1 ? 0 : 1;"
            loop = "for (; n != 0; n /= 2, base *= base)", "  if (n % 2 != 0) result *= base;"
            return self.function(own, kind, f"{kind} base, {kind} n", start, *loop, "return result;")
        result, by_minus_one = ("a / b", f"({kind}) -(unsigned {kind}) a") if name == "quotient" else ("a % b", "0")
        result = f"b == -1 ? {by_minus_one} : {result}" if dtype.kind == "i" else result
        return self.function(own, kind, f"{kind} a, {kind} b", f"return b == 0 ? 0 : {result};")

    def size_parameter(self, name: str) -> str:
        return ("lw_given_" if _OURS.fullmatch(name) else "lw_") + identifier(name)

    def size(self, name: str, parameter: str) -> str:
        return parameter

    def unroll(self, count: int | None, length: int | None) -> list[str]:
        return [f"#pragma unroll {count or ''}".strip()]

    def mask(self, comparison: str, dtype: np.dtype, width: int) -> str:
        return f"({comparison})" if dtype.itemsize == 4 else self.convert(comparison, np.dtype(np.int32), width)

    def item_copy(self, storage: Storage, slot: str, use: str) -> str:
        raise NotImplementedError("only a target that loops over work-items has these")

    def warp_operation(self, node: t.WarpOperation, variables: Mapping[str, Storage]) -> str:
        raise NotImplementedError("only a target with warps has these")

    def swap_loop(self, bits: str, swap: Callable[[str, str], str], body: Sequence[str], new: str) -> list[str]:
        """An `AtomicUpdate`, from a call `swap(expected, new)` that gives the bits it found."""
        start, again = f"{bits} lw_old, lw_seen = {swap('0', '0')};", f"  lw_seen = {swap('lw_old', new)};"
        return [start, "do {", "  lw_old = lw_seen;", *body, again, "} while (lw_seen != lw_old);"]

    def type(self, dtype: np.dtype, width: int = 1) -> str:
        return self.struct(dtype) if number_kind(dtype) in "cV" else self.number_type(dtype, width)

    @abstractmethod
    def number_type(self, dtype: np.dtype, width: int) -> str: ...

    @abstractmethod
    def convert(self, text: str, dtype: np.dtype, width: int) -> str: ...

    @abstractmethod
    def vector(self, lanes: Sequence[str], dtype: np.dtype, width: int) -> str: ...

    @abstractmethod
    def lane(self, text: str, number: int) -> str: ...

    @abstractmethod
    def any_lane(self, mask: str, width: int) -> str: ...

    @abstractmethod
    def select(self, mask: str, then: str, otherwise: str, dtype: np.dtype, width: int) -> str: ...

    @abstractmethod
    def call(self, name: str, arguments: Sequence[str], dtype: np.dtype, width: int) -> str: ...

    @abstractmethod
    def load(self, storage: Storage, at: t.Index, width: int, mask: str | None) -> str: ...

    @abstractmethod
    def store(self, storage: Storage, at: t.Index, text: str, width: int, mask: str | None) -> str: ...

    @abstractmethod
    def old(self, storage: Storage) -> str: ...

    @abstractmethod
    def atomic_add(self, storage: Storage, at: str, text: str) -> str: ...

    @abstractmethod
    def atomic_update(self, storage: Storage, at: str, body: Sequence[str], new: str) -> list[str]: ...

    @abstractmethod
    def position(self, kind: Kind, axis: int) -> str: ...

    @abstractmethod
    def barrier(self, fences_global: bool) -> str: ...

    @abstractmethod
    def declare(self, storage: Storage, initial: str | None) -> str: ...

    @abstractmethod
    def parameter(self, storage: Storage, name: str, is_written: bool) -> str:
        """With no parentheses. A complex scalar is a pair with members x and y."""

    @abstractmethod
    def kernel(self, function: t.Function, parameters: Sequence[str], body: Sequence[str]) -> str:
        """One device function, of the form ``... void NAME(parameters)\\n{ body }``."""


def _binds(node: t.Expression) -> int:
    match node:
        case t.Binary():
            return _BINDS.get(node.symbol, _OTHER)
        case t.Index(((t.Name(), 1),), 0):
            return _ATOM
        case t.Index():
            return _SUM if node.terms or node.constant < 0 else _ATOM
        case t.Unary() | t.Cast():
            return _UNARY
        case t.Foreign(pieces):  # A function may spell its call as any expression.
            return _ATOM if re.fullmatch(r"\w*\([^()]*\)", "".join(p for p in pieces if isinstance(p, str))) else _OTHER
    return _OTHER if isinstance(node, t.Conditional | t.All) else _ATOM


def declarator(storage: Storage, initial: str | None, *, aligns: bool = True) -> str:
    """All of a variable's declaration that follows its type."""
    length = f"[{storage.count * storage.parts}]" if storage.is_array else ""
    boundary = max(storage.alignment, 64 * (aligns and storage.nbytes >= 256 and storage.width == 1))
    aligned = f" __attribute__((aligned({boundary})))" * bool(boundary)
    return f"{storage.name}{length}{aligned}{f' = {initial}' if initial else ''};"
