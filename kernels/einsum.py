"""Problems from NumPy's einsum notation."""

from __future__ import annotations

import math
import numbers
import string
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import loopy as lp
import numpy as np
import pymbolic.primitives as p
from loopy.symbolic import Reduction, TypeCast
from numpy.typing import DTypeLike

from loopwright.common.errors import InputError
from loopwright.ir.linear import Arithmetic
from loopwright.kernels.common import normal
from loopwright.kernels.problem import Problem

MAX_OPERANDS = 16
MAX_CONSTANT = 64
"""Lengths up to this are compiled in, so that their loops can be unrolled and staged."""

_MOST_OPTIMAL = 5
"""With more operands than this, the order of contraction is chosen greedily."""

_SAVING = 1.25
"""Factoring adds launches and traffic, so it has to divide the work by more than this."""

_FEW = 4


@dataclass(frozen=True)
class _Tensor:
    name: str
    labels: str
    """One for each axis. A space marks an axis of length 1 that is broadcast."""
    dtype: np.dtype
    order: str = "C"
    factors: tuple[_Tensor, ...] = ()
    """What it is contracted from, unless it is an operand."""

    @property
    def loops(self) -> list[str]:
        return _distinct(self.labels + "".join(factor.labels for factor in self.factors))

    @property
    def summed(self) -> list[str]:
        return [label for label in self.loops if label not in self.labels]


def einsum(subscripts: str, *operands: Any, dtype: DTypeLike | None = None) -> Problem:
    """A tunable Problem that computes ``numpy.einsum(subscripts, *operands)``.

    An operand is a tuple, which gives a shape, or an array, which gives a shape, a type and C or Fortran order.
    `dtype` is the type of the result, and of operands given as shapes. The kernel takes `a`, `b` and so on, and
    gives `out`. Three or more operands are contracted in pairs where that takes less work.
    """
    if not isinstance(subscripts, str):
        raise InputError(f"einsum takes a string such as 'ij,jk->ik' first, not {type(subscripts).__name__}")
    if not 1 <= len(operands) <= MAX_OPERANDS:
        raise InputError(f"einsum takes 1 to {MAX_OPERANDS} operands, not {len(operands)}")
    names = string.ascii_lowercase[: len(operands)]
    shapes, dtypes, orders = zip(*map(_described, names, operands), strict=True)
    listed, output = _parsed(subscripts, shapes)
    lengths = _lengths(listed, shapes)
    result = _result_type([each for each in dtypes if each is not None], dtype)
    inputs = []
    for name, labels, shape, own, order in zip(names, listed, shapes, dtypes, orders, strict=True):
        moving = "".join(label if n == lengths[label] else " " for label, n in zip(labels, shape, strict=True))
        inputs.append(_Tensor(name, moving, result if own is None else own, order))
    out = _factored(_Tensor("out", output, result, factors=tuple(inputs)), lengths)
    explicit = f"{','.join(listed)}->{output}"

    def draw(rng: np.random.Generator) -> dict[str, Any]:
        return {tensor.name: _random(rng, shape, tensor) for tensor, shape in zip(inputs, shapes, strict=True)}

    def compute(**given: Any) -> dict[str, np.ndarray]:
        arrays = [np.asarray(given[name]) for name in names]
        wide = np.result_type(result, *arrays)
        return {"out": np.asarray(np.einsum(explicit, *(a.astype(wide) for a in arrays), optimize="greedy"))}

    return Problem(
        name="einsum",
        kernel=_Writer(lengths).kernel(inputs, out),
        sizes={f"n_{label}": length for label, length in lengths.items() if length > MAX_CONSTANT},
        settings={"subscripts": explicit, "dtype": result.name},
        flops=_flops(out, lengths) * (4 if result.kind == "c" else 1),
        bytes=sum(tensor.dtype.itemsize * _count(_distinct(tensor.labels), lengths) for tensor in (*inputs, out)),
        metric="GFLOP/s" if len(inputs) > 1 and set(lengths) - set(output) else "GB/s",
        make_inputs=draw,
        compute=compute,
    )


def _distinct(labels: Iterable[str]) -> list[str]:
    return [label for label in dict.fromkeys(labels) if label != " "]


def _count(labels: Iterable[str], lengths: Mapping[str, int]) -> int:
    return math.prod(lengths[label] for label in labels)


def _described(name: str, operand: Any) -> tuple[tuple[int, ...], np.dtype | None, str]:
    if isinstance(operand, tuple):
        shape, dtype, order = operand, None, "C"
    else:
        try:
            is_described = isinstance(getattr(operand, "dtype", None), np.dtype)
            array = operand if is_described else np.asarray(operand)
        except (TypeError, ValueError, RuntimeError):
            raise InputError(f"operand {name} is neither an array nor a shape") from None
        flags = getattr(array, "flags", None)
        is_fortran = getattr(flags, "f_contiguous", False) and not getattr(flags, "c_contiguous", True)
        shape, dtype, order = array.shape, array.dtype.newbyteorder("="), "F" if is_fortran else "C"
        _check_type(f"operand {name}", dtype)
    if not all(isinstance(n, numbers.Integral) and not isinstance(n, bool) and 0 < int(n) < 2**31 for n in shape):
        raise InputError(f"the shape of operand {name} must be whole numbers from 1 to below 2**31, not {shape}")
    return tuple(map(int, shape)), dtype, order


def _check_type(what: str, dtype: np.dtype) -> None:
    if dtype.kind not in "iufc" or dtype.itemsize > (16 if dtype.kind == "c" else 8):
        raise InputError(f"{what} is of type {dtype}. einsum takes integers, and real or complex numbers up to double.")


def _result_type(known: Sequence[np.dtype], asked: DTypeLike | None) -> np.dtype:
    if asked is None:
        return np.result_type(*known) if known else np.dtype(np.float32)
    try:
        result = np.dtype(asked)
    except TypeError:
        raise InputError(f"dtype must be a NumPy type such as 'float32', not {asked!r}") from None
    _check_type("the result", result)
    if lost := [dtype for dtype in known if not np.can_cast(dtype, result, "same_kind")]:
        raise InputError(f"an operand is {lost[0]}, which a result of {result} cannot hold")
    return result


def _parsed(subscripts: str, shapes: Sequence[tuple[int, ...]]) -> tuple[list[str], str]:
    """The labels of each operand and of the result, with letters of their own for the axes of `...`."""
    left, arrow, right = "".join(subscripts.split()).partition("->")
    terms = left.split(",")
    for term in (*terms, right):
        if strays := [letter for letter in term.replace("...", "", 1) if letter not in string.ascii_letters]:
            raise InputError(f"einsum's subscripts are letters, commas, '...' and one '->', not {strays[0]!r}")
    if len(terms) != len(shapes):
        raise InputError(f"the subscripts name {len(terms)} operands, and {len(shapes)} were given")
    extra = [len(shape) - len(term.replace("...", "")) for term, shape in zip(terms, shapes, strict=True)]
    for name, term, shape, count in zip(string.ascii_lowercase, terms, shapes, extra, strict=False):
        if count < 0 or (count and "..." not in term):
            raise InputError(f"operand {name} has the shape {shape}, which does not fit the subscripts {term[:60]!r}")
    dots = "".join(letter for letter in string.ascii_letters[::-1] if letter not in subscripts)[: max(extra)]
    if len(dots) < max(extra):
        raise InputError(f"einsum takes at most {len(string.ascii_letters)} different axes")
    if not arrow:
        right = "..." + "".join(sorted(letter for letter in set(left) if letter.isalpha() and left.count(letter) == 1))
    elif dots and "..." not in right:
        raise InputError("the operands have axes under '...', so the result needs '...' too")
    for letter in right.replace("...", ""):
        if right.count(letter) > 1 or letter not in left:
            raise InputError(f"the result's subscript {letter!r} must appear once there, and in some operand")
    listed = [term.replace("...", dots[len(dots) - count :]) for term, count in zip(terms, extra, strict=True)]
    return listed, right.replace("...", dots)


def _lengths(listed: Sequence[str], shapes: Sequence[tuple[int, ...]]) -> dict[str, int]:
    lengths: dict[str, int] = {}
    for name, labels, shape in zip(string.ascii_lowercase, listed, shapes, strict=False):
        for label, length in zip(labels, shape, strict=True):
            known, own = lengths.get(label, 1), shape[labels.index(label)]
            if length != own or (1 not in (known, length) and known != length):
                other = own if length != own else known
                raise InputError(f"the axis {label!r} has length {length} in operand {name}, and {other} before that")
            lengths[label] = max(known, length)
    return lengths


def _flops(tensor: _Tensor, lengths: Mapping[str, int]) -> int:
    own = _count(tensor.loops, lengths) * (len(tensor.factors) - 1 + bool(tensor.summed)) if tensor.factors else 0
    return own + sum(_flops(factor, lengths) for factor in tensor.factors)


def _factored(whole: _Tensor, lengths: Mapping[str, int]) -> _Tensor:
    """The same result from a tree of smaller contractions, if that saves work."""
    pending = list(whole.factors)
    if len(pending) < 3:
        return whole
    labels = [tensor.labels.replace(" ", "") for tensor in pending]
    dummies = [np.broadcast_to(np.int8(0), [lengths[label] for label in each]) for each in labels]
    room = 4 * max(_count(each, lengths) for each in (*labels, whole.labels))
    how = "optimal" if len(pending) <= _MOST_OPTIMAL else "greedy"
    _, *path = np.einsum_path(f"{','.join(labels)}->{whole.labels}", *dummies, optimize=(how, room))[0]
    dtype = np.dtype(np.float32) if whole.dtype == np.float16 else whole.dtype
    for number, positions in enumerate(path[:-1], 1):
        taken = [pending.pop(at) for at in sorted(positions, reverse=True)]
        needed = whole.labels + "".join(tensor.labels for tensor in pending)
        # The largest factor's axes go last and keep their order, so that both are read the same way.
        taken.sort(key=lambda tensor: _count(_distinct(tensor.labels), lengths))
        axes = "".join(tensor.labels[:: -1 if tensor.order == "F" else 1] for tensor in taken)
        kept = "".join(label for label in _distinct(axes[::-1])[::-1] if label in needed)
        pending.append(_Tensor(f"part{number}", kept, dtype, factors=tuple(taken)))
    tree = _Tensor(whole.name, whole.labels, whole.dtype, factors=tuple(pending))
    return tree if _SAVING * _flops(tree, lengths) < _flops(whole, lengths) else whole


def _random(rng: np.random.Generator, shape: tuple[int, ...], tensor: _Tensor) -> np.ndarray:
    is_whole = tensor.dtype.kind in "iu"
    values = rng.integers(0, 4, shape) if is_whole else normal({"values": shape}, tensor.dtype)(rng)["values"]
    return np.asarray(values).astype(tensor.dtype, order="F" if tensor.order == "F" else "C")


class _Writer:
    """One statement for each contraction. One that only a few terms use is nested in them instead, and never stored."""

    def __init__(self, lengths: Mapping[str, int]) -> None:
        self._lengths = lengths
        self._ends = {label: f"n_{label}" if n > MAX_CONSTANT else str(n) for label, n in lengths.items()}
        self._domains: list[str] = []
        self._statements: list[lp.Assignment] = []
        self._temporaries: list[lp.TemporaryVariable] = []

    def kernel(self, inputs: Sequence[_Tensor], out: _Tensor) -> lp.TranslationUnit:
        self._store(out)
        args = [lp.GlobalArg(t.name, t.dtype, shape=self._shape(t), order=t.order) for t in (*inputs, out)]
        sizes = [lp.ValueArg(end, np.int32) for end in self._ends.values() if not end.isdigit()]
        data: list[lp.ArrayArg | lp.ValueArg | lp.TemporaryVariable] = [*args, *sizes, *self._temporaries]
        return lp.make_kernel(self._domains or "{:}", self._statements, data, name="einsum", lang_version=(2018, 2))

    def _shape(self, tensor: _Tensor) -> tuple[Arithmetic, ...]:
        ends = (self._ends.get(label, "1") for label in tensor.labels)
        return tuple(int(end) if end.isdigit() else p.Variable(end) for end in ends)

    def _loops(self, labels: Iterable[str], tensor: _Tensor) -> dict[str, str]:
        loops = {label: f"{label}_{tensor.name}" for label in labels}
        self._domains += [f"{{[{loop}]: 0 <= {loop} < {self._ends[label]}}}" for label, loop in loops.items()]
        return loops

    def _store(self, tensor: _Tensor) -> None:
        loops = self._loops(tensor.labels, tensor)
        value = self._contraction(tensor, loops)
        within = frozenset(loops.values())
        self._statements.append(lp.Assignment(_element(tensor, loops), value, id=tensor.name, within_inames=within))

    def _contraction(self, tensor: _Tensor, around: Mapping[str, str]) -> Arithmetic:
        own = self._loops(tensor.summed, tensor)
        loops, values = {**around, **own}, []
        for factor in tensor.factors:
            uses = _count((label for label in tensor.loops if label not in factor.labels), self._lengths)
            if factor.factors and max(uses, _count(tensor.summed, self._lengths)) <= _FEW:
                values.append(self._contraction(factor, loops))
                continue
            if factor.factors:
                self._store(factor)
                space = lp.AddressSpace.GLOBAL
                self._temporaries.append(lp.TemporaryVariable(factor.name, factor.dtype, self._shape(factor), space))
            is_narrower = np.result_type(factor.dtype, tensor.dtype) != factor.dtype
            values.append(TypeCast(tensor.dtype, _element(factor, loops)) if is_narrower else _element(factor, loops))
        product = p.Product(tuple(values)) if len(values) > 1 else values[0]
        return Reduction("sum", tuple(own.values()), product) if own else product


def _element(tensor: _Tensor, loops: Mapping[str, str]) -> p.Subscript | p.Variable:
    index = tuple(p.Variable(loops[label]) if label != " " else 0 for label in tensor.labels)
    return p.Subscript(p.Variable(tensor.name), index) if index else p.Variable(tensor.name)
