"""The statements and expressions that lowering builds and printers spell. They belong to no one target.

    out[i] = 2*a[i]   ->   Store("out", Index(i), Binary("*", Real(2), Load("a", Index(i))))

A `width` of 1 means a scalar. A vector condition, or mask, has int32 lanes of -1 or 0. A `variable` is a key of
`Function.variables`, and its addresses count reals, so that a complex element takes two.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, ParamSpec, TypeVar, cast, dataclass_transform

import numpy as np

from loopwright.backends.device import Target
from loopwright.backends.program import HostLoop, Launch
from loopwright.ir.loops import Kind
from loopwright.ir.names import identifier
from loopwright.ir.storage import Storage
from loopwright.ir.value_types import is_vector_type, offset_in

P = ParamSpec("P")
N = TypeVar("N", bound="Node")


@dataclass(frozen=True, kw_only=True)
class Features:
    """All that lowering may know of a target."""

    has_shuffles: bool = False
    has_vector_registers: bool = True
    """Whether the order of a register tile matters, and lanes can be picked from whole vectors at little cost."""
    has_float_atomics: bool = False
    takes_launch_bounds: bool = False
    """Whether the compiler can be told the size of the grid, and how many groups are to be resident."""
    division_traps: bool = False
    """Whether dividing an integer by zero ends the process."""
    loops_over_items: bool = False
    """Whether one thread runs all the work-items of a group."""
    has_warp_operations: bool = False
    """Whether it has tensor cores, and copies to local memory that go on in the background."""
    local_alignment: int = 1
    """Each local variable takes a multiple of this many bytes."""


@dataclass_transform(eq_default=False)
class Node:
    """An expression, a type, or a statement that holds no other. Make it with `Nodes`."""

    def __init_subclass__(cls) -> None:
        dataclass(eq=False)(cls)


class Nodes:
    """Makes the nodes of one function, each only once, so that equal nodes are the same object.

    Printers take them in the order in which they were made. That fixes the order of the helper functions in the
    source, on which its digest depends, and a sum of any length needs no deep recursion.
    """

    def __init__(self) -> None:
        self._made: dict[tuple[object, ...], Node] = {}

    def __call__(self, kind: Callable[P, N], *fields: P.args, **named: P.kwargs) -> N:
        key = kind, *fields, *named.items()
        if (node := self._made.get(key)) is None:
            node = self._made[key] = kind(*fields, **named)
        return cast(N, node)

    def __iter__(self) -> Iterator[Node]:
        return iter(self._made.values())


class Integer(NamedTuple):
    value: int
    dtype: np.dtype = np.dtype(np.int32)


class Real(NamedTuple):
    hex: str
    """As `float.hex` gives it. Unlike floats, these tell the two zeros apart, and NaN equals itself."""
    dtype: np.dtype


Expression = Node | Integer | Real


class Type(Node):
    dtype: np.dtype | None
    """None for the type of loop counters, sizes and addresses."""
    width: int


class Name(Node):
    identifier: str


class Part(Node):
    """The real (0) or imaginary (1) part of a scalar argument."""

    identifier: str
    number: int


class Given(Node):
    """A size, or the counter of a host loop, as the function is handed it."""

    name: str
    is_size: bool


class Position(Node):
    """The id of the group, or of the item in its group."""

    kind: Kind
    axis: int


class Index(Node):
    """``constant + sum(weight * term)``, in the index type."""

    terms: tuple[tuple[Expression, int], ...]
    constant: int


class Group(Node):
    """Parentheses that precedence does not ask for."""

    inner: Expression


class Unary(Node):
    symbol: str
    operand: Expression


class Binary(Node):
    symbol: str
    left: Expression
    right: Expression


class Compare(Binary):
    pass


class Logical(Binary):
    pass


class All(Node):
    tests: tuple[Expression, ...]


class Conditional(Node):
    """On a scalar test. Only one side is evaluated."""

    test: Expression
    then: Expression
    otherwise: Expression


class Cast(Node):
    type: Type
    operand: Expression


class Lane(Node):
    vector: Expression
    number: int


class Member(Node):
    struct: Expression
    name: str


class Address(Node):
    """Of an element, as a pointer to the variable's own type."""

    variable: str
    at: Index


class Foreign(Node):
    """The user's own C, an expression or statements, with ours between its pieces."""

    pieces: tuple[str | Expression, ...]


class Operation(Node):
    """One that each target spells in its own way."""

    operands: tuple[Expression, ...]
    dtype: np.dtype
    width: int


class Convert(Operation):
    """Each lane of a vector, to `dtype`."""


class Vector(Operation):
    """Of `width` scalars, or of one scalar repeated."""


class Mask(Operation):
    """Of a comparison between vectors of `dtype`."""


class AnyLane(Operation):
    """Whether a mask has a lane that is set."""


class Select(Operation):
    """By a mask, between two vectors."""


class Call(Operation):
    name: str
    """A function of OpenCL's maths library. The operands all have this type and width."""


class IntegerFunction(Node):
    """One that C lacks, on two scalars. A quotient and a remainder truncate, and never trap."""

    name: Literal["min", "max", "floor_div", "floor_mod", "pow", "quotient", "remainder"]
    dtype: np.dtype | None
    """None for the index type."""


class Apply(Node):
    function: IntegerFunction
    left: Expression
    right: Expression


class Load(Node):
    """`width` adjacent reals, zero where masked off. Half comes back as float32."""

    variable: str
    at: Index
    width: int
    mask: Expression | None


class Old(Node):
    """Within an `AtomicUpdate`, the value that it replaces."""

    variable: str


class Store(Node):
    variable: str
    at: Index
    value: Expression
    width: int
    mask: Expression | None


class AtomicAdd(Node):
    variable: str
    at: Index
    value: Expression


class Assign(Node):
    target: Expression
    value: Expression


class Let(Node):
    type: Type
    name: Expression
    value: Expression | None
    is_constant: bool = True


class Declare(Node):
    """A private or local variable, or a constant table."""

    variable: str
    initial: tuple[Integer | Real, ...] | None


class ItemCopy(Node):
    """Where one thread runs a group: a private variable, and the current item's copy of it in scratch memory."""

    variable: str
    slot: str
    use: Literal["point", "load", "save"]


class Assume(Node):
    test: Expression


class Barrier(Node):
    fences_global: bool


class Registers(Node):
    """Declares a short array of zeros, to be indexed only by what is constant once loops are unrolled."""

    type: Type
    name: str
    count: int


class Register(Node):
    array: str
    at: Index


class WarpOperation(Node):
    """One that only a target with `has_warp_operations` spells."""


class Packed(WarpOperation):
    """A register of an operand: two float32 values rounded to the halves `dtype`, or one rounded to TF32."""

    dtype: np.dtype
    values: tuple[Expression, ...]


class Mma(WarpOperation):
    """The warp adds a product of 16 rows by 8 columns to `totals`. `ir.mma.fragments` says who holds what."""

    dtype: np.dtype
    depth: int
    totals: tuple[Expression, ...]
    left: tuple[Expression, ...]
    right: tuple[Expression, ...]


class LoadMatrices(WarpOperation):
    """The warp fills each register with a matrix of 8 by 8 halves. Lane 8m + r points at row r of matrix m."""

    variable: str
    at: Index
    registers: tuple[Register, ...]
    is_transposed: bool


class CopyAsync(WarpOperation):
    """Starts to copy `width` adjacent reals from a global array to a local one."""

    variable: str
    at: Index
    source: str
    source_at: Index
    width: int
    mask: Expression | None


class CommitCopies(WarpOperation):
    """Makes a group of the copies that this item has started since the last."""


class AwaitCopies(WarpOperation):
    """Waits until only the latest `pending` of this item's groups are under way."""

    pending: int


@dataclass(frozen=True)
class Block:
    body: Sequence[Statement]


@dataclass(frozen=True)
class If:
    test: Expression
    then: Sequence[Statement]
    otherwise: Sequence[Statement] = ()
    layout: Literal["lines", "one line", "no braces"] = "lines"


@dataclass(frozen=True)
class For:
    counter: Expression
    start: Expression | None
    """None to go on from the counter's present value."""
    stop: Expression
    body: Sequence[Statement]
    unroll: Sequence[int | None] = ()
    """Requests for so many copies of the body, or with None for all."""
    length: int | None = None
    """The most iterations that it can have."""


@dataclass(frozen=True)
class DoWhile:
    """Runs at least once, from the counter's present value."""

    counter: Expression
    stop: Expression
    body: Sequence[Statement]


@dataclass(frozen=True)
class AtomicUpdate:
    """A compare-and-swap loop, which works out `new` from `Old` after the statements `body`."""

    variable: str
    at: Index
    body: Sequence[Statement]
    new: Expression


Statement = Node | Block | If | For | DoWhile | AtomicUpdate


class Parameter(NamedTuple):
    storage: Storage
    is_written: bool
    is_index: bool = False
    """Whether the function reads it as a `Given`."""


class Slot(NamedTuple):
    """An array in a thread's scratch memory."""

    name: str
    dtype: np.dtype
    width: int
    offset: int


@dataclass(frozen=True, kw_only=True)
class Function:
    launch: Launch
    parameters: Sequence[Parameter]
    variables: Mapping[str, Storage]
    loaded_ahead: frozenset[str]
    """The arrays whose loads must not be put off."""
    tables: Sequence[Declare]
    slots: Sequence[Slot]
    scratch_bytes: int
    body: Sequence[Statement]
    nodes: Nodes


@dataclass(frozen=True, kw_only=True)
class UserCode:
    language: Target
    preambles: Sequence[tuple[str, str]]
    """Definitions, each with its tag."""
    has_statements: bool
    """Whether the kernel has instructions in C, or calls functions of its own."""
    words: frozenset[str]
    """The identifiers in all of it, less the kernel's variables."""
    type_names: Mapping[np.dtype, str]
    """The structs that it both declares and takes."""


@dataclass(frozen=True, kw_only=True)
class Module:
    user_code: UserCode
    arguments: Sequence[Parameter]
    """The kernel's, and then its global temporaries."""
    functions: Sequence[Function]
    launches: tuple[Launch | HostLoop, ...]
    needs_wide_indices: bool


def member_name(struct: np.dtype, name: str) -> str:
    """As the source spells it. The members of a vector type are counted in hexadecimal."""
    return f"s{offset_in(struct, name) // struct[name].itemsize:x}" if is_vector_type(struct) else identifier(name)


def identifiers_in(statements: Iterable[Statement]) -> set[str]:
    found, seen, pending = set(), set(), list[object](statements)
    while pending:
        part = pending.pop()
        if isinstance(part, Name):
            found.add(part.identifier)
        elif isinstance(part, tuple | list):
            pending += part
        elif isinstance(part, Statement) and id(part) not in seen:
            seen.add(id(part))
            pending += vars(part).values()
    return found
