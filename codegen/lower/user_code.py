"""The user's own C: instructions, functions, symbols, and the preambles that define those."""

from __future__ import annotations

import dataclasses
import re
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from importlib import resources
from typing import TYPE_CHECKING, Any

import loopy as lp
import numpy as np
import pymbolic.primitives as p
from loopy.codegen import CodeGenerationState, PreambleInfo, SeenFunction
from loopy.library.random123 import Random123Callable
from loopy.symbolic import SubArrayRef
from loopy.target.c import CExpression, CFamilyTarget
from loopy.target.c.codegen.expression import CExpressionToCodeMapper
from pymbolic.mapper.stringifier import PREC_NONE

from loopwright.codegen import tree as t
from loopwright.codegen.lower import random_numbers
from loopwright.codegen.lower.complex_numbers import Complex, Number
from loopwright.codegen.lower.structs import whole_struct
from loopwright.codegen.lower.tracing import is_traced
from loopwright.codegen.lower.values import Value
from loopwright.common.errors import BuildError
from loopwright.ir.domains import Domains
from loopwright.ir.functions import library_name
from loopwright.ir.linear import Expr, rewritten, substituted
from loopwright.ir.names import C_KEYWORD
from loopwright.ir.statements import subexpressions, value_of
from loopwright.ir.storage import Storage, describe
from loopwright.ir.value_types import Types, is_vector_type
from loopwright.ir.variables import dtype_of, variables_of

if TYPE_CHECKING:
    from loopwright.codegen.lower.expressions import Translator

_WORD = re.compile(
    r"""//.*|/\*(?s:.*?)\*/|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|(?:\.|->)\s*\w+|\d[\w.]*|([A-Za-z_]\w*)"""
)
"""Its group is an identifier outside comments and strings that is no member."""
_HOLE = re.compile(r"(&\()?\0(\d+)\0(?(1)\))")
_COMPLEX = """
#define PYOPENCL_COMPLEX_ENABLE_EXTENDED_ALIGNMENT 0
#define LW_COMPLEX_NEEDS FLT_MAX DBL_MAX  // The header puts these names together from pieces.
{}#include <pyopencl-complex.h>"""


def words_in(text: str) -> set[str]:
    return {word[1] for word in _WORD.finditer(text) if word[1]}


def instruction(code: Translator, insn: lp.CInstruction) -> t.Block:
    """In scalar code. As under loopy, a counter has the kernel's index type, and a size its own."""
    symbols, make, text = code.symbols, code.make, textwrap.dedent(insn.code).strip()
    counters = dict(insn.iname_exprs)
    if all(name.startswith("lw_") for name in counters) and text.startswith("LW_"):  # A step wrote it.
        lets = [symbols.let_index(make(t.Name, name), code.index(expr)) for name, expr in counters.items()]
        return t.Block([*lets, make(t.Foreign, (text,))])
    known = (symbols.indices & symbols.storage.keys()) | insn.within_inames
    words = {word for word in words_in(text) if not C_KEYWORD.fullmatch(word)}
    counters = {name: counters.get(name, p.Variable(name)) for name in sorted(words & {*known, *counters})}
    sizes = [symbols.storage[name].dtype for name in symbols.indices & symbols.storage.keys()]
    is_wide = symbols.has_wide_loops or any(dtype.itemsize == 8 for dtype in sizes)
    counter_dtype = code.counter_dtype if is_wide else symbols.types.knl.index_dtype.numpy_dtype
    lets, names = [], {}
    for name, expr in counters.items():
        dtype = symbols.storage[name].dtype if name in symbols.storage else counter_dtype
        names[name] = make(t.Name, f"lw_own_{name}")
        lets.append(make(t.Let, make(t.Type, dtype, 1), names[name], code.index(expr)))

    def pieces() -> Iterator[str | t.Expression]:
        end = 0
        for word in _WORD.finditer(text):
            if word[1] in names or (word[1] in words and word[1] in symbols.storage):
                yield from (text[end : word.start()], names.get(word[1]) or _as_loopy_declares(code, word[1]))
                end = word.end()
        yield text[end:]

    return t.Block([*lets, make(t.Foreign, tuple(pieces()))])


def _as_loopy_declares(code: Translator, name: str) -> t.Expression:
    """A variable, as a pointer or as a value. A temporary may have copies here, and a complex number two parts."""
    storage, knl, make = code.symbols.storage[name], code.symbols.types.knl, code.make
    is_value = storage.space in ("value", "private", "local") and storage.shape == ()
    if storage.width > 1:
        if not is_value or storage.is_array:
            raise BuildError(f"a CInstruction in a vector loop cannot use {name}, which has a copy for each lane")
        return code.real(p.Variable(name)).node
    start = (storage.offset - describe(knl, name).offset) * storage.parts
    if storage.parts == 1 and not start.terms and is_value != storage.is_array:
        return code.symbols.name(name)
    address = make(t.Address, name, code.index(start))
    return make(t.Unary, "*", address) if is_value else address


def symbol(code: Translator, name: str) -> Value | None:
    """A name that one of the kernel's `symbol_manglers`, or its target's, knows."""
    knl = code.symbols.types.knl
    found = knl.mangle_symbol(knl.target.get_device_ast_builder(), name)
    return found and Value(code.make(t.Foreign, (f"({found[1]})",)), lp.to_loopy_type(found[0]).numpy_dtype)


class _Holes:
    """Stands in for loopy's printer of expressions, so that a function can say how it is called."""

    def __init__(self, types: Types) -> None:
        self.types, self.kernel, self.codegen_state = types, types.knl, _state(types)
        self.holes: list[tuple[Expr, np.dtype]] = []

    def infer_type(self, expr: Expr) -> lp.LoopyType:
        return lp.to_loopy_type(self.types(expr))

    def rec(self, expr: Expr, type_context: object = None, needed_type: lp.LoopyType | None = None) -> p.Variable:
        self.holes.append((expr, (needed_type or self.infer_type(expr)).numpy_dtype))
        return p.Variable(f"\0{len(self.holes) - 1}\0")

    def __call__(
        self, expr: Expr, prec: object = None, type_context: object = None, needed_dtype: lp.LoopyType | None = None
    ) -> CExpression:
        return CExpression(CExpressionToCodeMapper(), self.rec(expr, type_context, needed_dtype))

    def text(self, call: Expr) -> str:
        names = self.kernel.all_variable_names()

        def hole(part: Expr) -> Expr | None:
            if isinstance(part, p.Call):
                return p.Call(part.function, tuple(rewritten(parameter, hole) for parameter in part.parameters))
            if isinstance(part, CExpression):
                return rewritten(part.expr, hole)
            return self.rec(part) if isinstance(part, p.Variable) and part.name in names else None

        return str(CExpressionToCodeMapper()(rewritten(call, hole), PREC_NONE))


def _function(types: Types, call: p.Call) -> Any:
    name = getattr(call.function, "name", "")
    function = types.callables.get(name)
    if function is None or not function.is_ready_for_codegen():
        raise BuildError(f"the types of the function {name} are not known in {call}. Assign its result to a temporary.")
    return function


def call(code: Translator, expr: p.Call) -> Number:
    """In scalar code."""
    types = code.symbols.types
    holes = _Holes(types)
    text = holes.text(_function(types, expr).emit_call(holes, expr, types.knl.target))
    return _result(code, _filled(code, text, holes, []), types(expr))


def call_instruction(code: Translator, insn: lp.CallInstruction) -> None:
    """In scalar code. The function returns the first result, or none, and is given the addresses of the others."""
    types, stores = code.symbols.types, list[tuple[Expr, Value]]()
    holes, function = _Holes(types), _function(types, insn.expression)
    spelt, is_returned = function.emit_call_insn(insn=insn, target=types.knl.target, expression_to_code_mapper=holes)
    node = _filled(code, holes.text(spelt), holes, stores)
    if is_returned:
        result = code.numbers.bind(_result(code, node, function.arg_id_to_dtype[-1].numpy_dtype))
        code.memory.store(code.place(insn.assignees[0]), result, None)
    else:
        code.reals.body.append(code.make(t.Foreign, (*node.pieces, ";")))
    for assignee, held in stores:
        code.memory.store(code.place(assignee), _result(code, held.node, held.dtype), None)


def _result(code: Translator, node: t.Expression, dtype: np.dtype) -> Number:
    if dtype.kind != "c":
        return code.reals.truth(Value(node, np.dtype("i4"))) if dtype.kind == "b" else Value(node, dtype)
    pair = code.reals.bind(Value(node, dtype))
    return Complex(*(Value(code.make(t.Member, pair.node, part), np.finfo(dtype).dtype) for part in ("real", "imag")))


def _filled(code: Translator, text: str, holes: _Holes, stores: list[tuple[Expr, Value]]) -> t.Foreign:
    """`stores` gains the results that the function leaves in variables of their own."""
    pieces, end = list[str | t.Expression](), 0
    for hole in _HOLE.finditer(text):
        expr, dtype = holes.holes[int(hole[2])]
        is_address = hole[1] or isinstance(expr, SubArrayRef)
        pieces += [text[end : hole.start()], _address(code, expr, stores) if is_address else _passed(code, expr, dtype)]
        end = hole.end()
    return code.make(t.Foreign, (*pieces, text[end:]))


def _passed(code: Translator, expr: Expr, dtype: np.dtype) -> t.Expression:
    if dtype.names:
        return whole_struct(code, expr, dtype).node
    with code.computing(dtype):
        first, *second = code.memory.converted(code(expr), Storage(name=str(expr), dtype=dtype, space="value"))
    if not second:
        return first.node
    pair = "cfloat_new(" if dtype == np.complex64 else "cdouble_new("
    return code.make(t.Foreign, (pair, first.node, ", ", second[0].node, ")"))


def _address(code: Translator, expr: Expr, stores: list[tuple[Expr, Value]]) -> t.Expression:
    is_slice, make = isinstance(expr, SubArrayRef), code.make
    if isinstance(expr, SubArrayRef):
        domains = Domains(code.symbols.types.knl)
        firsts = {loop.name: domains.region([loop.name]).bounds(loop.name)[0] or 0 for loop in expr.swept_inames}
        expr = substituted(expr.subscript, firsts)
    place = code.place(expr)
    if place.storage.width == 1:
        return make(t.Address, place.variable, place.at(0, 0))
    if is_slice:
        raise BuildError(
            f"a function in a vector loop cannot be passed {place.variable}, which has a copy for each lane"
        )
    held = Value(code.reals.fresh(), place.storage.dtype)
    code.reals.body.append(make(t.Let, code.reals.type_of(held), held.node, None, is_constant=False))
    stores.append((expr, held))
    return make(t.Unary, "&", held.node)


def _state(types: Types) -> CodeGenerationState:
    """As much of the state of loopy's generator as means something outside it."""
    knl = types.knl
    state: dict[str, Any] = dict.fromkeys(field.name for field in dataclasses.fields(CodeGenerationState))
    state |= {"kernel": knl, "target": knl.target, "callables_table": types.callables, "var_subst_map": {}}
    state |= {"seen_dtypes": set(), "seen_functions": set(), "seen_atomic_dtypes": set(), "is_entrypoint": True}
    state |= {"is_generating_device_code": True, "var_name_generator": knl.get_var_name_generator()}
    return CodeGenerationState(**state)


def gathered(types: Types) -> t.UserCode:
    """All the definitions that the kernel brings, and what they and its instructions take for granted."""
    knl, table = types.knl, types.callables
    parts = subexpressions(tuple((value_of(insn), *insn.assignees, *insn.predicates) for insn in knl.instructions))
    calls = [part for part in parts if isinstance(part, p.Call) and library_name(part.function, table) is None]
    functions = list({id(function): function for function in (_function(types, call) for call in calls)}.values())
    signatures = [dtype.numpy_dtype for function in functions for dtype in function.arg_id_to_dtype.values()]
    preambles = [*knl.preambles, *(pair for function in functions for pair in _definitions(knl, function))]
    if knl.preamble_generators:
        dtypes = {variable.dtype for variable in variables_of(knl) if variable.dtype} | {knl.index_dtype}
        info = PreambleInfo(knl, dtypes, set(map(_seen, functions)), set(), _state(types))
        preambles += [pair for generator in knl.preamble_generators for pair in generator(info)]
    lines = [insn.code for insn in knl.instructions if isinstance(insn, lp.CInstruction)]
    used = words_in("\n".join(lines))
    signatures += [dtype_of(variable) for variable in variables_of(knl) if variable.name in used]
    if needed := _complex_header(signatures, [*lines, *(text for _, text in preambles)]):
        preambles.append(("10_include_complex_header", needed))
    pasted = [(tag, _with_headers(textwrap.dedent(text))) for tag, text in sorted(preambles, key=lambda pair: pair[0])]
    defined = words_in("\n".join(text for tag, text in pasted if not tag.startswith("lw_")))  # Those serve all targets.
    structs = (dtype for dtype in signatures if dtype.names and not is_vector_type(dtype))
    names = {dtype: name for dtype in structs if (name := _registered_name(knl, dtype)) in defined}
    words = (
        defined | used | ({"printf"} if is_traced(knl) else set()) | {function.name_in_target for function in functions}
    ) - knl.all_variable_names()
    is_cuda = isinstance(knl.target, lp.CudaTarget) or "__device__" in words
    return t.UserCode(
        language="cuda" if is_cuda else "c" if isinstance(knl.target, lp.CTarget) else "opencl",
        preambles=pasted,
        has_statements=bool(lines or functions),
        words=frozenset(words),
        type_names=names,
    )


def _definitions(knl: lp.LoopKernel, function: Any) -> Iterable[tuple[str, str]]:
    is_random = isinstance(function, Random123Callable)
    return random_numbers.preambles(function.name) if is_random else function.generate_preambles(knl.target)


def _seen(function: Any) -> SeenFunction:
    dtypes = {at: dtype for at, dtype in sorted(function.arg_id_to_dtype.items()) if isinstance(at, int)}
    passed, results = ([dtype for at, dtype in dtypes.items() if (at >= 0) == side] for side in (True, False))
    return SeenFunction(function.name, function.name_in_target, tuple(passed), tuple(reversed(results)))


def _complex_header(dtypes: Sequence[np.dtype], texts: Sequence[str]) -> str:
    """Under loopy, the user's code knows complex numbers by pyopencl's types."""
    kinds = set(re.findall(r"\bc(float|double)_\w+", "\n".join(texts)))
    kinds |= {"float" if dtype == np.complex64 else "double" for dtype in dtypes if dtype.kind == "c"}
    return _COMPLEX.format("#define PYOPENCL_DEFINE_CDOUBLE\n" * ("double" in kinds)) if kinds else ""


def _registered_name(knl: lp.LoopKernel, dtype: np.dtype) -> str:
    try:
        return (
            str(knl.target.dtype_to_typename(lp.to_loopy_type(dtype))) if isinstance(knl.target, CFamilyTarget) else ""
        )
    except ValueError:  # Nobody has named it.
        return ""


def _with_headers(source: str, folder: str = "") -> str:
    """Paste in the headers that come with pyopencl, so that the source stands alone."""

    def pasted(match: re.Match[str]) -> str:
        path = f"{folder}{match[2]}" if match[1] == '"' else match[2]
        if not path.startswith("pyopencl-"):
            return match[0]
        try:
            header = (resources.files("pyopencl") / "cl" / path).read_text(encoding="utf-8")
        except (ModuleNotFoundError, FileNotFoundError):
            raise BuildError(f"the kernel's own code needs {path}, which comes with pyopencl") from None
        parent = path.rpartition("/")[0]
        return _with_headers(header, parent and f"{parent}/")

    return re.sub(r'^\s*#include ([<"])([\w./-]+)[>"]', pasted, source, flags=re.MULTILINE)
