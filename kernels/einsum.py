"""Problems from NumPy's einsum notation."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, get_args

import loopy as lp
import numpy as np
import pymbolic.primitives as p
from loopy.symbolic import Reduction, TypeCast
from numpy.typing import DTypeLike

from loopwright.common.dtypes import is_half, make_known, number_kind
from loopwright.common.errors import InputError
from loopwright.ir.linear import Arithmetic
from loopwright.kernels.common import normal
from loopwright.kernels.einsum_notation import label_lengths, operand_names, parsed, with_subscripts
from loopwright.kernels.problem import Problem

MAX_OPERANDS = 63
MAX_CONSTANT = 64
"""Lengths up to this are compiled in, so that their loops can be unrolled and staged."""

_MOST_OPTIMAL = 5
"""With more operands than this, the order of contraction is chosen greedily."""

_SAVING = 1.25
"""Factoring adds launches and traffic, so it has to divide the work by more than this."""

_FEW = 4

Casting = Literal["no", "equiv", "safe", "same_kind", "unsafe"]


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


def einsum(
    subscripts: Any,
    *operands: Any,
    dtype: DTypeLike | None = None,
    out: Any = None,
    order: str | None = "K",
    casting: Casting = "same_kind",
    optimize: Any = None,
) -> Problem:
    """A tunable Problem that computes ``numpy.einsum(subscripts, *operands)``, which may also be given with sublists.

    An operand is a tuple, which gives a shape, or an array, which gives a shape, a type and C or Fortran order.
    The kernel takes `a`, `b` and so on, and gives `out`.

    :param dtype: the type to compute in, and that of the result and of operands given as shapes.
    :param out: an array that gives the result's type and order. Pass it to the winner too, to have it filled.
    :param order: ``"F"`` for a result in Fortran order, or ``"A"`` for one if all operands are. Else it has C order.
    :param casting: which conversions are allowed, as in NumPy.
    :param optimize: as in NumPy. By default, operands are contracted in pairs where that takes less work.
    """
    subscripts, given = with_subscripts(subscripts, operands)
    if not 1 <= len(given) <= MAX_OPERANDS:
        raise InputError(f"einsum takes 1 to {MAX_OPERANDS} operands, not {len(given)}")
    names = operand_names(len(given))
    shapes, dtypes, orders = zip(*map(_described, names, given), strict=True)
    listed, output = parsed(subscripts, shapes)
    lengths, stored, order = label_lengths(names, listed, shapes), None, _result_order(order, shapes, orders)
    if out is not None:
        shape, stored, order = _described("out", out)
        if len(shape) != len(output) or any(lengths[at] not in (1, n) for at, n in zip(output, shape, strict=True)):
            raise InputError(f"out has the shape {shape}, and the result {tuple(lengths[at] for at in output)}")
        lengths |= zip(output, shape, strict=True)
    result = _result_type([each for each in dtypes if each is not None], stored, dtype, casting)
    inputs = []
    for name, labels, shape, own, lying in zip(names, listed, shapes, dtypes, orders, strict=True):
        moving = "".join(label if n == lengths[label] else " " for label, n in zip(labels, shape, strict=True))
        inputs.append(_Tensor(name, moving, result if own is None else own, lying))
    whole = _factored(_Tensor("out", output, result, order, tuple(inputs)), lengths, optimize)
    final = replace(whole, dtype=result if stored is None else stored)
    explicit = f"{','.join(listed)}->{output}"
    spread = [1 if any(label in tensor.labels for tensor in inputs) else lengths[label] for label in output]

    def draw(rng: np.random.Generator) -> dict[str, Any]:
        return {tensor.name: _random(rng, shape, tensor) for tensor, shape in zip(inputs, shapes, strict=True)}

    def compute(**given: Any) -> dict[str, np.ndarray]:
        found = _cast(np.einsum(explicit, *(_cast(given[name], result) for name in names), optimize="greedy"), result)
        if out is not None:  # It may be longer where all the operands have a length of 1.
            found = np.broadcast_to(found, np.broadcast_shapes(found.shape, spread))
        return {"out": _cast(found, final.dtype)}

    return Problem(
        name="einsum",
        kernel=_Writer(lengths).kernel(inputs, whole, final),
        sizes={f"n_{label}": length for label, length in lengths.items() if _is_size(length)},
        settings={"subscripts": explicit, "dtype": final.dtype.name},
        flops=_flops(whole, lengths) * (4 if result.kind == "c" else 1),
        bytes=sum(tensor.dtype.itemsize * _count(_distinct(tensor.labels), lengths) for tensor in (*inputs, final)),
        metric="GFLOP/s" if len(inputs) > 1 and set(lengths) - set(output) else "GB/s",
        make_inputs=draw,
        compute=compute,
    )


def _is_size(length: int) -> bool:
    """loopy drops what lies in a loop that is known to be empty, so a length of 0 stays open too."""
    return not 0 < length <= MAX_CONSTANT


def _cast(values: Any, dtype: np.dtype) -> np.ndarray:
    """As ``astype``, but real and complex numbers are kept in double precision."""
    array = np.asarray(values)
    array = array if dtype.kind in "cb" else array.real
    return array.astype(np.result_type(dtype, np.float64) if number_kind(dtype) in "fc" else dtype)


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
    if not all(isinstance(n, numbers.Integral) and not isinstance(n, bool) and 0 <= int(n) < 2**31 for n in shape):
        raise InputError(f"the shape of operand {name} must be whole numbers from 0 to below 2**31, not {shape}")
    return tuple(map(int, shape)), dtype, order


def _check_type(what: str, dtype: np.dtype) -> None:
    if number_kind(dtype) not in "biufc" or dtype.itemsize > (16 if dtype.kind == "c" else 8):
        raise InputError(
            f"{what} is of type {dtype}. einsum takes bools, integers, and numbers of up to double precision."
        )


def _result_order(order: str | None, shapes: Sequence[tuple[int, ...]], orders: Sequence[str]) -> str:
    if (letter := "K" if order is None else str(order).upper()) not in ("C", "F", "A", "K"):
        raise InputError(f"order must be 'C', 'F', 'A' or 'K', not {order!r}")
    are_fortran = (own == "F" or sum(n != 1 for n in shape) < 2 for shape, own in zip(shapes, orders, strict=True))
    return "F" if letter == "F" or (letter == "A" and all(are_fortran)) else "C"


def _result_type(
    known: Sequence[np.dtype], stored: np.dtype | None, asked: DTypeLike | None, casting: Casting
) -> np.dtype:
    """The one to compute in. `stored` is that of `out`."""
    if casting not in get_args(Casting):
        raise InputError(f"casting must be one of {', '.join(map(repr, get_args(Casting)))}, not {casting!r}")
    every = [*known, *([] if stored is None else [stored])]
    make_known(asked)
    try:
        result = np.dtype(asked) if asked is not None else np.result_type(*every) if every else np.dtype(np.float32)
    except TypeError:
        raise InputError(f"dtype must be a NumPy type such as 'float32', not {asked!r}") from None
    _check_type("the result", result)
    if lost := [dtype for dtype in known if not np.can_cast(dtype, result, casting)]:
        raise InputError(f"an operand is {lost[0]}, which a result of {result} cannot hold with casting={casting!r}")
    if stored is not None and not np.can_cast(result, stored, casting):
        raise InputError(f"out is {stored}, which cannot hold a result of {result} with casting={casting!r}")
    return result


def _flops(tensor: _Tensor, lengths: Mapping[str, int]) -> int:
    own = _count(tensor.loops, lengths) * (len(tensor.factors) - 1 + bool(tensor.summed)) if tensor.factors else 0
    return own + sum(_flops(factor, lengths) for factor in tensor.factors)


def _factored(whole: _Tensor, lengths: Mapping[str, int], optimize: Any) -> _Tensor:
    """The same result from a tree of smaller contractions, if that saves work or `optimize` asks for it."""
    pending = list(whole.factors)
    if len(pending) < 3 or optimize is False or 0 in lengths.values():
        return whole
    labels = [tensor.labels.replace(" ", "") for tensor in pending]
    dummies = [np.broadcast_to(np.int8(0), [lengths[label] for label in each]) for each in labels]
    room = 4 * max(_count(each, lengths) for each in (*labels, whole.labels))
    how = "optimal" if len(pending) <= _MOST_OPTIMAL else "greedy"
    kept = "".join(label for label in whole.labels if label in "".join(labels))
    try:
        choice = (how, room) if optimize is None else optimize
        _, *path = np.einsum_path(f"{','.join(labels)}->{kept}", *dummies, optimize=choice)[0]
    except (TypeError, ValueError, LookupError, RuntimeError) as error:
        raise InputError(f"optimize={optimize!r} gives no order of contraction: {error}") from None
    dtype = np.dtype(np.float32) if is_half(whole.dtype) else whole.dtype
    for number, positions in enumerate(path[:-1], 1):
        taken = [pending.pop(at) for at in sorted(positions, reverse=True)]
        needed = whole.labels + "".join(tensor.labels for tensor in pending)
        # The largest factor's axes go last and keep their order, so that both are read the same way.
        taken.sort(key=lambda tensor: _count(_distinct(tensor.labels), lengths))
        axes = "".join(tensor.labels[:: -1 if tensor.order == "F" else 1] for tensor in taken)
        kept = "".join(label for label in _distinct(axes[::-1])[::-1] if label in needed)
        pending.append(_Tensor(f"part{number}", kept, dtype, factors=tuple(taken)))
    tree = replace(whole, factors=tuple(pending))
    return tree if optimize is not None or _SAVING * _flops(tree, lengths) < _flops(whole, lengths) else whole


def _random(rng: np.random.Generator, shape: tuple[int, ...], tensor: _Tensor) -> np.ndarray:
    is_whole, end = tensor.dtype.kind in "iub", 2 if tensor.dtype.kind == "b" else 4
    values = rng.integers(0, end, shape) if is_whole else normal({"values": shape}, tensor.dtype)(rng)["values"]
    return np.asarray(values).astype(tensor.dtype, order="F" if tensor.order == "F" else "C")


class _Writer:
    """One statement for each contraction. One that only a few terms use is nested in them instead, and never stored."""

    def __init__(self, lengths: Mapping[str, int]) -> None:
        self._lengths = lengths
        self._ends = {label: f"n_{label}" if _is_size(n) else str(n) for label, n in lengths.items()}
        self._domains: list[str] = []
        self._statements: list[lp.Assignment] = []
        self._temporaries: list[lp.TemporaryVariable] = []

    def kernel(self, inputs: Sequence[_Tensor], whole: _Tensor, out: _Tensor) -> lp.TranslationUnit:
        self._store(whole, out.dtype)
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

    def _store(self, tensor: _Tensor, dtype: np.dtype) -> None:
        loops = self._loops(tensor.labels, tensor)
        value = self._contraction(tensor, loops)
        if dtype != tensor.dtype:  # Narrow integers are added up in wide ones, and must wrap first.
            value = _converted(
                TypeCast(tensor.dtype, value) if tensor.dtype.kind in "iu" else value, tensor.dtype, dtype
            )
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
                self._store(factor, factor.dtype)
                space = lp.AddressSpace.GLOBAL
                self._temporaries.append(lp.TemporaryVariable(factor.name, factor.dtype, self._shape(factor), space))
            values.append(_converted(_element(factor, loops), factor.dtype, tensor.dtype))
        if tensor.dtype.kind == "b":
            return _any_of_all(tuple(own.values()), values)
        product = p.Product(tuple(values)) if len(values) > 1 else values[0]
        return Reduction("sum", tuple(own.values()), product) if own else product


def _converted(value: Arithmetic, own: np.dtype, wanted: np.dtype) -> Arithmetic:
    """A value that is only wider than `wanted` is left so."""
    if wanted.kind == "b":
        return p.Comparison(value, "!=", 0)
    if own.kind == "b":  # loopy casts no bools.
        return TypeCast(wanted, p.If(p.Comparison(value, "!=", 0), 1, 0))
    if own.kind == "c" != wanted.kind:
        return _converted(p.Variable("real")(value), np.finfo(own).dtype, wanted)
    is_wider = np.result_type(own, wanted) == own and np.can_cast(own, wanted, "same_kind")
    return value if is_wider else TypeCast(wanted, value)


def _any_of_all(loops: tuple[str, ...], tests: Sequence[Arithmetic]) -> Arithmetic:
    """A count of the true terms could wrap to 0, and their maximum cannot."""
    every = p.LogicalAnd(tuple(tests)) if len(tests) > 1 else tests[0]
    return p.Comparison(Reduction("max", loops, p.If(every, 1, 0)), ">", 0) if loops else every


def _element(tensor: _Tensor, loops: Mapping[str, str]) -> p.Subscript | p.Variable:
    index = tuple(p.Variable(loops[label]) if label != " " else 0 for label in tensor.labels)
    return p.Subscript(p.Variable(tensor.name), index) if index else p.Variable(tensor.name)
