"""Where each variable of a launch lives, and how its elements are addressed."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, cast

import loopy as lp
import numpy as np
import pymbolic.primitives as p
from loopy.kernel.array import ArrayBase, VectorArrayDimTag
from loopy.symbolic import parse

from loopwright.backends.device import MAX_LANES
from loopwright.common.dtypes import is_half
from loopwright.common.errors import BuildError
from loopwright.ir.domains import Domains
from loopwright.ir.linear import Expr, Linear, arithmetic, in_bounds
from loopwright.ir.loops import Kind, is_fresh, kind_of, private_along
from loopwright.ir.nest import Loop, Node, instructions, walk
from loopwright.ir.polyhedra import Region
from loopwright.ir.statements import Instruction, array_name
from loopwright.ir.tags import Narrow, Uncached
from loopwright.ir.variables import dtype_of

Space = Literal["value", "global", "constant", "local", "private"]

_SPACES: dict[lp.AddressSpace | type[lp.auto], Space] = {
    lp.auto: "private",  # loopy leaves open the place of a temporary that nothing writes.
    lp.AddressSpace.GLOBAL: "global",
    lp.AddressSpace.LOCAL: "local",
    lp.AddressSpace.PRIVATE: "private",
}


@dataclass(frozen=True, kw_only=True)
class Storage:
    """A complex element is two reals side by side. In a vector variable it is two vectors."""

    name: str
    dtype: np.dtype
    space: Space
    shape: tuple[Expr, ...] | None = ()
    strides: tuple[Expr, ...] | None = ()
    offset: Linear = Linear()  # noqa: RUF009
    """Added to every index. It picks the copy that belongs to the current iteration of each jammed loop."""
    count: int = 1
    """The elements to declare, for private and local variables."""
    width: int = 1
    """Above 1 where each element is a vector that holds one copy for each lane."""
    initial: np.ndarray | None = None
    is_contested: bool = False
    """Whether other work-items write it during this launch, so that even a read whose value is dropped is a race."""
    is_uncached: bool = False
    alignment: int = 0
    """The bytes that a temporary asks to start on."""

    @property
    def real(self) -> np.dtype:
        """The type that is stored: one part of a complex number, and a byte for a bool."""
        return np.dtype({"c": f"f{self.dtype.itemsize // 2}", "b": "i1"}.get(self.dtype.kind, self.dtype))

    @property
    def parts(self) -> int:
        return 2 if self.dtype.kind == "c" else 1

    @property
    def is_array(self) -> bool:
        return self.space not in ("value", "private") or self.count * self.parts > 1 or self.shape != ()

    @property
    def nbytes(self) -> int:
        return self.count * self.width * self.dtype.itemsize

    def address(self, index: Sequence[Expr]) -> Linear:
        strides = (1,) if self.strides is None else self.strides
        if len(index) != len(strides):
            raise BuildError(f"{self.name} has {len(strides)} axes, but is used with {len(index)} indices")
        return sum((Linear.of(p.Product(arithmetic(*pair))) for pair in zip(strides, index, strict=True)), self.offset)

    def holds(self, index: Sequence[Expr], region: Region) -> bool:
        """Whether `index` is provably harmless to read throughout `region`: inside the variable, and no race."""
        if self.is_contested or self.shape is None or len(index) != len(self.shape) or None in self.shape:
            return False
        if self.space in ("global", "constant") and self.offset != Linear():
            return False
        inside = Region.where(p.LogicalAnd(in_bounds(index, self.shape)))
        return inside is not None and region <= inside


def lanes_of(domains: Domains, iname: str) -> tuple[int, int]:
    """The first value of a lane loop, and the width of its vectors."""
    ends = domains.interval(iname)
    if ends is None or ends[1] - ends[0] >= MAX_LANES:
        raise BuildError(f"the vector loop {iname} needs a constant length of at most {MAX_LANES}. Split it first.")
    return ends[0], max(2, 1 << max(ends[1] - ends[0], 0).bit_length())


def describe(knl: lp.LoopKernel, name: str) -> Storage:
    """A variable as the kernel declares it."""
    variable = knl.get_var_descriptor(name)
    dtype = dtype_of(variable)
    if not isinstance(variable, ArrayBase):
        return Storage(name=name, dtype=dtype, space="value")
    initial = getattr(variable, "initializer", None)
    space = _SPACES[variable.address_space]
    if isinstance(variable, lp.ConstantArg) or (initial is not None and variable.read_only):
        space = "constant"
    shape, strides = cast("tuple[Expr, ...] | None", variable.shape), strides_of(variable)
    if (stored := getattr(variable, "storage_shape", None)) and strides and strides[-1] == 1:
        strides = tuple(int(np.prod(stored[at + 1 :])) for at in range(len(strides)))
    storage = Storage(name=name, dtype=dtype, space=space, shape=shape, strides=strides, offset=offset_of(variable))
    if space == "global" or name in knl.arg_dict:
        return replace(storage, is_uncached=Uncached() in variable.tags)
    lengths = [Linear.of(length) for length in shape or ()]
    if shape is None or any(length.terms for length in lengths):
        raise BuildError(
            f"the {space} temporary {name} needs a constant shape, not ({', '.join(map(str, shape or '?'))})"
        )
    last = storage.address([length.constant - 1 for length in lengths]).constant
    storage = replace(storage, count=max(last + 1, 1), initial=initial, alignment=variable.alignment or 0)
    return replace(storage, dtype=np.dtype("f4")) if is_half(dtype) and Narrow() not in variable.tags else storage


def offset_of(variable: ArrayBase) -> Linear:
    return Linear.of(parse(variable.offset) if isinstance(variable.offset, str) else variable.offset or 0)


def strides_of(variable: ArrayBase) -> tuple[Expr, ...] | None:
    if variable.dim_tags is None:
        return () if variable.shape == () else None
    # loopy counts strides in scalars even where an axis is the lanes of a vector.
    return tuple(1 if isinstance(tag, VectorArrayDimTag) else Linear.of(tag.stride).expr for tag in variable.dim_tags)


def flat_index(knl: lp.LoopKernel, parameters: Sequence[Expr], *, in_vectors: bool) -> Expr:
    """What loopy's `indexof` gives, which counts the vectors of an array with a `vec` axis, or its `indexof_vec`."""
    if len(parameters) != 1 or not isinstance(element := parameters[0], p.Subscript):
        raise BuildError("indexof takes one element of an array")
    variable, index = knl.get_var_descriptor(array_name(element)), element.index_tuple
    storage, tags = describe(knl, variable.name), variable.dim_tags or ()
    axis = next((at for at, tag in enumerate(tags) if isinstance(tag, VectorArrayDimTag)), None)
    if axis is None:
        return storage.address(index).expr
    start = storage.address([0 if at == axis else part for at, part in enumerate(index)])
    vector = p.FloorDiv(start.expr, variable.vector_size(knl.target))
    return (
        vector
        if in_vectors
        else (Linear.of(vector) * Linear.of((storage.shape or ())[axis]).constant + index[axis]).expr
    )


def mentioned_in(knl: lp.LoopKernel, domains: Domains, insn: Instruction) -> frozenset[str]:
    """The names that a statement uses, with the temporaries that bound its loops."""
    has_bounds = any(name in knl.temporary_variables for name in domains.parameters)
    return frozenset(insn.dependency_names() | (domains.region(insn.within_inames).names if has_bounds else set()))


def lay_out(knl: lp.LoopKernel, domains: Domains, nodes: Sequence[Node]) -> dict[str, Storage]:
    """The arguments, and the temporaries that one launch uses, with a copy for each jammed iteration that needs one."""
    insns = instructions(nodes)
    entries: dict[tuple[str, str], int] = defaultdict(int)
    for loop in walk(nodes):
        if isinstance(loop, Loop):
            for name in frozenset().union(*(mentioned_in(knl, domains, insn) for insn in instructions(loop.body))):
                entries[name, loop.iname] += 1
    written = {name for insn in insns for name in insn.assignee_var_names()}
    inames = frozenset().union(*(insn.within_inames for insn in insns))
    used = frozenset().union(*(insn.dependency_names() for insn in insns))
    used |= domains.region(domains.bounded_by(knl.temporary_variables.keys(), inames)).names

    table = {name: describe(knl, name) for name in knl.arg_dict}
    for name in sorted(used & knl.temporary_variables.keys()):
        storage = describe(knl, name)
        if storage.space in ("private", "local"):
            if name not in written and storage.initial is None:
                why = "is written in another launch, and does not outlive it" if knl.writer_map().get(name) else ""
                raise BuildError(f"the {storage.space} temporary {name} {why or 'is never written'}")
            for iname in sorted(private_along(knl, name), reverse=True):
                if kind_of(knl, iname) is Kind.LANES or entries[name, iname] > 1 or not is_fresh(knl, name):
                    storage = _copied(storage, iname, kind_of(knl, iname), domains)
        table[name] = storage
    if any(kind_of(knl, iname).is_hardware for iname in inames):
        table |= {name: replace(table[name], is_contested=True) for name in written if table[name].space == "global"}
    return table


def _copied(storage: Storage, iname: str, kind: Kind, domains: Domains) -> Storage:
    if kind is Kind.LANES:
        first, length = lanes_of(domains, iname)
        if storage.space == "private" and not storage.dtype.names:
            return replace(storage, width=length)
    elif ends := domains.interval(iname):
        first, length = ends[0], max(ends[1] - ends[0] + 1, 1)
    else:
        raise BuildError(f"{storage.name} needs a copy for each {iname}, a loop of no constant length. Split it first.")
    offset = storage.offset + (Linear.of(iname) - first) * storage.count
    return replace(storage, offset=offset, count=storage.count * length)


WARP = 32


class Fold(NamedTuple):
    array: str
    operation: str
    items: int


@dataclass(frozen=True, kw_only=True)
class Folded(Storage):
    """A view of an array of partial results. Adjacent items must read it together."""

    fold: Fold


@dataclass(frozen=True, kw_only=True)
class View(Storage):
    """A variable of structs, seen as an array of the type of some of their members."""

    whole: Storage
