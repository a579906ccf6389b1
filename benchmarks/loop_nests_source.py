"""Loops written once, as a Python function, and spelt as C and as a loopy kernel.

    @plain(m=1000, n=1200)
    def blur(x: "m,n", y: "m,n", tmp: "m,n"):
        for i in range(m):
            for j in range(1, n):
                tmp[i, j] = x[i, j] + x[i, j - 1]
        ...

Each parameter is an array, and its annotation the shape. Those whose names begin with `tmp` are temporaries in global
memory. A body may hold `for` over a `range` with a step of 1 or -1, `if`, assignments to elements and to scalars,
`a if c else b`, the functions of math.h, and `sum(term for k in range(n))`. The function itself is never called.
"""

from __future__ import annotations

import ast
import inspect
import textwrap
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import loopy as lp
import numpy as np
from pymbolic import evaluate, parse
from pytools import UniqueNameGenerator

_SIGNS = {
    ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.Mod: "%", ast.USub: "-",
    ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">=", ast.Eq: "==", ast.NotEq: "!=",
}  # fmt: skip
_C_TYPES = {"float64": "double", "float32": "float", "int32": "int"}


@dataclass(frozen=True)
class Loops:
    function: Callable[..., None]
    sizes: Mapping[str, int]
    dtype: np.dtype
    prepare: Callable[..., None] | None = None
    """Is given the random arrays by name, and changes them in place."""
    as_generated: bool = False
    """Whether the kernel is as pytato would make it: with constant sizes, and only the dependencies of its data."""

    @property
    def name(self) -> str:
        return self.function.__name__

    @cached_property
    def definition(self) -> ast.FunctionDef:
        return ast.parse(textwrap.dedent(inspect.getsource(self.function))).body[0]

    @cached_property
    def shapes(self) -> dict[str, list[str]]:
        return {each.arg: each.annotation.value.split(",") for each in self.definition.args.args}

    @property
    def temporaries(self) -> list[str]:
        return [name for name in self.shapes if name.startswith("tmp")]

    @property
    def scalars(self) -> list[str]:
        assigned = (node.targets[0] for node in ast.walk(self.definition) if isinstance(node, ast.Assign))
        return sorted({target.id for target in assigned if isinstance(target, ast.Name)})

    @property
    def open_sizes(self) -> dict[str, int]:
        """The sizes that the kernel takes as arguments."""
        return {} if self.as_generated else dict(self.sizes)

    def arrays(self) -> dict[str, np.ndarray]:
        """Random values for every parameter: in [0, 1), or whole numbers below 100."""
        rng, found = np.random.default_rng(0), {}
        for name, lengths in self.shapes.items():
            values = rng.random([evaluate(parse(length), dict(self.sizes)) for length in lengths])
            found[name] = (values if self.dtype.kind == "f" else 100 * values).astype(self.dtype)
        if self.prepare:
            self.prepare(**found)
        return found

    def c_source(self) -> str:
        """The function `run`, in a C compiler's best form: with constant sizes, and arrays that cannot overlap."""
        return _C(self).source()

    def kernel(self) -> lp.TranslationUnit:
        return _Loopy(self).kernel()


def collection() -> tuple[dict[str, Loops], Callable[..., Callable[[Callable[..., None]], None]]]:
    """An empty table of loops by name, and a decorator that adds to it. Other keywords than those named are sizes."""
    table: dict[str, Loops] = {}

    def plain(dtype: Any = np.float64, prepare: Any = None, as_generated: bool = False, **sizes: int) -> Any:
        return lambda f: table.update({f.__name__: Loops(f, sizes, np.dtype(dtype), prepare, as_generated)})

    return table, plain


@dataclass
class _Speller:
    loops: Loops
    names: dict[str, str] = field(default_factory=dict)
    """What stands for a counter or a size."""

    def text(self, node: ast.expr) -> str:
        match node:
            case ast.Name(name):
                return self.names.get(name, name)
            case ast.Constant(value):
                return self.number(value)
            case ast.UnaryOp(sign, operand):
                return f"({_SIGNS[type(sign)]}{self.text(operand)})"
            case ast.BinOp(left, sign, right) | ast.Compare(left, [sign], [right]):
                return f"({self.text(left)} {_SIGNS[type(sign)]} {self.text(right)})"
            case ast.BoolOp(joint, values):
                return f"({self.joints[type(joint)].join(map(self.text, values))})"
            case ast.IfExp(test, then, otherwise):
                return self.choice.format(*map(self.text, (test, then, otherwise)))
            case ast.Subscript(ast.Name(name), index):
                return f"{name}[{self.comma.join(map(self.text, getattr(index, 'elts', [index])))}]"
            case ast.Call(ast.Name("sum"), [ast.GeneratorExp(term, generators)]):
                return self.total(term, generators)
            case ast.Call(ast.Name(name), arguments):
                return f"{self.function(name)}({', '.join(map(self.text, arguments))})"
        raise ValueError(f"{self.loops.name}: cannot translate `{ast.unparse(node)}`")

    def ends(self, call: ast.Call) -> tuple[str, str, bool]:
        """The start and the stop of a `range`, and whether it counts down."""
        ends = [self.text(each) for each in call.args]
        if ends[2:] not in ([], ["(-1)"]):
            raise ValueError(f"{self.loops.name}: the step of `{ast.unparse(call)}` must be 1 or -1")
        return ("0", ends[0], False) if len(ends) == 1 else (ends[0], ends[1], len(ends) == 3)

    def lines(self, body: Sequence[ast.stmt]) -> Iterator[str]:
        for node in body:
            match node:
                case ast.For(ast.Name(counter), values, inner):
                    yield self.opening(counter, values)
                    yield from self.lines(inner)
                    yield self.closing()
                case ast.If(test, inner, otherwise):
                    yield self.branch.format(self.text(test))
                    yield from self.lines(inner)
                    yield from [self.other_branch, *self.lines(otherwise)] if otherwise else []
                    yield self.end
                case ast.Assign([target], value):
                    yield f"{self.text(target)} = {self.text(value)}{self.stop}"
                case ast.AugAssign(target, sign, value):
                    yield f"{self.text(target)} = {self.text(ast.BinOp(target, sign, value))}{self.stop}"
                case ast.Expr(ast.Constant(str())):
                    pass
                case _:
                    raise ValueError(f"{self.loops.name}: cannot translate `{ast.unparse(node)}`")


class _C(_Speller):
    joints = {ast.And: " && ", ast.Or: " || "}  # noqa: RUF012
    choice, comma, stop = "({} ? {} : {})", "][", ";"
    branch, other_branch, end = "if ({}) {{", "} else {", "}"

    def number(self, value: float) -> str:
        return repr(value) + "f" * (isinstance(value, float) and self.loops.dtype == np.float32)

    def function(self, name: str) -> str:
        extremes = {"min": "LESSER", "fmin": "LESSER", "max": "GREATER", "fmax": "GREATER"}
        return extremes.get(name) or {"abs": "fabs"}.get(name, name) + "f" * (self.loops.dtype == np.float32)

    def opening(self, counter: str, values: ast.Call) -> str:
        start, stop, is_down = self.ends(values)
        test, step = (">", "--") if is_down else ("<", "++")
        return f"for (long {counter} = {start}; {counter} {test} {stop}; {step}{counter}) {{"

    def closing(self) -> str:
        return "}"

    def total(self, term: ast.expr, generators: Sequence[ast.comprehension]) -> str:
        name = f"total_{generators[0].target.id}"
        heads = " ".join(self.opening(each.target.id, each.iter) for each in generators)
        return f"({{ real {name} = 0; {heads} {name} += {self.text(term)}; {'}' * len(generators)} {name}; }})"

    def source(self) -> str:
        loops = self.loops
        self.names = {name: f"{value}L" for name, value in loops.sizes.items()}
        lengths = {
            name: [self.text(ast.parse(n.strip()).body[0].value) for n in ns] for name, ns in loops.shapes.items()
        }
        parameters = ", ".join(f"real {name}[restrict {']['.join(shape)}]" for name, shape in lengths.items())
        head = [
            "#include <math.h>",
            "#define LESSER(x, y) ((x) < (y) ? (x) : (y))",
            "#define GREATER(x, y) ((x) > (y) ? (x) : (y))",
            f"typedef {_C_TYPES[loops.dtype.name]} real;",
            f"void run({parameters}) {{",
        ]
        return "\n".join([*head, *(f"real {name};" for name in loops.scalars), *self.lines(loops.definition.body), "}"])


class _Loopy(_Speller):
    joints = {ast.And: " and ", ast.Or: " or "}  # noqa: RUF012
    choice, comma, stop = "({1} if {0} else {2})", ", ", ""
    branch, other_branch, end = "if {}", "else", "end"
    number = repr

    def __init__(self, loops: Loops) -> None:
        super().__init__(loops, {name: str(value) for name, value in loops.sizes.items() if loops.as_generated})
        self.fresh = UniqueNameGenerator({*loops.shapes, *loops.sizes, *loops.scalars})
        self.domains: list[str] = []
        self.around: list[str] = []
        self.orders: list[tuple[str, ...]] = []

    def function(self, name: str) -> str:
        return {"min": "minimum", "max": "maximum"}.get(name, name)

    def opening(self, counter: str, values: ast.Call) -> str:
        """Every loop gets a name of its own. One that counts down becomes the distance from its start."""
        (start, stop, is_down), iname = self.ends(values), self.fresh(f"{counter}_0")
        bounds = f"0 <= {iname} < {start} - {stop}" if is_down else f"{start} <= {iname} < {stop}"
        if any(outer in bounds for outer in self.around):  # loopy finds the parents of a domain only through the last.
            bounds += f" and {self.around[-1]} > -{1 << 30}"
        self.domains.append(f"{{[{iname}]: {bounds}}}")
        self.names[counter] = f"({start} - {iname})" if is_down else iname
        self.around.append(iname)
        self.orders.append(tuple(self.around))
        return f"for {iname}"

    def closing(self) -> str:
        self.around.pop()
        return "end"

    def total(self, term: ast.expr, generators: Sequence[ast.comprehension]) -> str:
        depth = len(self.around)
        for each in generators:
            self.opening(each.target.id, each.iter)
        text = f"sum(({', '.join(self.around[depth:])},), {self.text(term)})"
        del self.around[depth:]
        return text

    def kernel(self) -> lp.TranslationUnit:
        loops, statements = self.loops, "\n".join(self.lines(self.loops.definition.body))
        constants = {name: value for name, value in loops.sizes.items() if loops.as_generated}
        data: list[Any] = [lp.ValueArg(name, np.int32) for name in loops.open_sizes]
        data += [lp.TemporaryVariable(name, loops.dtype, shape=()) for name in loops.scalars]
        for name, lengths in loops.shapes.items():
            shape = tuple(evaluate(parse(n), constants) if constants else parse(n) for n in lengths)
            kind = lp.TemporaryVariable if name in loops.temporaries else lp.ArrayArg
            data.append(kind(name, loops.dtype, shape=shape, address_space=lp.AddressSpace.GLOBAL))
        unit = lp.make_kernel(
            self.domains,
            statements,
            data,
            name=loops.name,
            assumptions=" and ".join(f"{name} > 0" for name in loops.open_sizes),
            seq_dependencies=not loops.as_generated,
            lang_version=(2018, 2),
        )
        orders = frozenset(order for order in self.orders if len(order) > 1 and not loops.as_generated)
        return unit.with_kernel(unit.default_entrypoint.copy(loop_priority=orders))
