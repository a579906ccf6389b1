"""How far a kernel's subscripts go in an array that no shape bounds: one whose shape is open, or that has an offset."""

import itertools
from collections.abc import Iterator, Mapping, Sequence

import loopy as lp
import pymbolic.primitives as p

from loopwright.backends.program import REACH_START, REACH_STOP
from loopwright.ir.domains import Domains, limit, sides
from loopwright.ir.linear import Expr, Linear, arithmetic, is_integer, names_in, substituted
from loopwright.ir.polyhedra import Region, is_quasi_affine
from loopwright.ir.statements import Access, accesses, children, operands, subexpressions
from loopwright.ir.storage import Storage
from loopwright.ir.variables import declared_dtype

_MOST_COORDINATES = 5


def reach_of(knl: lp.LoopKernel, storage: Storage) -> tuple[list[Expr], set[str]]:
    """The `conditions` and the `untold` of a `Reach`, for a flat kernel.

    An address that is affine gets an exact condition. One such as ``i*m + j`` is tested at the corners of its loops,
    which is exact for a box. A test on data, as in ``x[i] if keep[i] else 0``, may hold anywhere.
    """
    domains, named = Domains(knl), _named_values(knl)
    integers = {arg.name for arg in knl.args if not hasattr(arg, "shape") and _is_integer(arg)}
    known = domains.inames | integers
    conditions: list[Expr] = []
    untold: set[str] = set()
    for insn in knl.instructions:
        for access in (each for each in accesses(insn) if each.name == storage.name):
            runs, is_whole = _iterations(access, domains, named, known)
            address = _address(access, storage, named)
            is_exact = False
            if address is not None and is_whole and _is_arithmetic(address) and names_in(address) <= known:
                found, is_exact = _inside(address, runs, domains.inames)
                conditions += found
            if isinstance(insn, lp.CInstruction) or address is None:
                untold |= runs.names | insn.dependency_names()
            elif not is_exact:
                direct = _direct_names(address)
                untold |= direct | (runs.names if direct & domains.inames else set())
    return list(dict.fromkeys(conditions)), untold & integers


def _is_integer(variable: lp.KernelArgument | lp.TemporaryVariable) -> bool:
    return getattr(declared_dtype(variable), "kind", "") in ("i", "u")


def _named_values(knl: lp.LoopKernel) -> dict[str, Expr]:
    """The integer temporaries that only give a name to arithmetic on the loops around their readers."""
    named: dict[str, Expr] = {}
    for name, ids in knl.writer_map().items():
        variable, (insn, *others) = knl.temporary_variables.get(name), [knl.id_to_insn[id_] for id_ in ids]
        is_plain = variable and variable.shape == () and _is_integer(variable) and isinstance(insn, lp.Assignment)
        if is_plain and not (others or insn.predicates) and _is_arithmetic(insn.expression):
            readers = (knl.id_to_insn[id_] for id_ in knl.reader_map().get(name, ()))
            if all(insn.within_inames <= each.within_inames for each in readers):
                named[name] = insn.expression
    for _ in range(len(named).bit_length()):
        named = {name: substituted(value, named) for name, value in named.items()}
    return named


def _iterations(
    access: Access, domains: Domains, named: Mapping[str, Expr], known: frozenset[str]
) -> tuple[Region, bool]:
    """Those in which it may happen, and whether that is all that bounds its loops."""
    runs = domains.region(access.inames)
    is_whole = runs.names <= known
    for test in operands(substituted(p.LogicalAnd(access.guards), named), p.LogicalAnd):
        if names_in(test) <= known and (region := Region.where(test)) is not None:
            runs &= region
        elif _direct_names(test) & known:
            is_whole = False
    return runs, is_whole


def _address(access: Access, storage: Storage, named: Mapping[str, Expr]) -> Expr | None:
    """None where there is no subscript."""
    if len(access.index) == len((1,) if storage.strides is None else storage.strides) and access.is_exact:
        return substituted(storage.address(access.index).expr, named)
    return substituted((storage.offset + access.index[0]).expr, named) if len(access.index) == 1 else None


def _is_arithmetic(expr: Expr) -> bool:
    if isinstance(expr, p.Sum | p.Product | p.Min | p.Max):
        return all(map(_is_arithmetic, expr.children))
    if isinstance(expr, p.FloorDiv | p.Remainder):
        return _is_arithmetic(expr.numerator) and _is_arithmetic(expr.denominator)
    return isinstance(expr, p.Variable) or is_integer(expr)


def _direct_names(expr: Expr) -> frozenset[str]:
    """Those outside any subscript."""
    if isinstance(expr, p.Subscript):
        return frozenset()
    return names_in(expr) if isinstance(expr, p.Variable) else frozenset().union(*map(_direct_names, children(expr)))


def _is_within(address: Expr) -> p.LogicalAnd:
    start, stop = p.Variable(REACH_START), p.Variable(REACH_STOP)
    return p.LogicalAnd((p.Comparison(address, ">=", start), p.Comparison(address, "<", stop)))


def _inside(address: Expr, runs: Region, inames: frozenset[str]) -> tuple[list[Expr], bool]:
    """Conditions for `address` to stay inside throughout `runs`, and whether they are enough."""
    if is_quasi_affine(address):
        outside = (runs - Region.exactly(_is_within(address))).without(inames)
        return [p.LogicalNot(p.LogicalAnd(tuple(each.expr for each in outside.conditions())))], True
    coordinates: dict[Expr, p.Variable] = {}
    address = _in_coordinates(address, inames, coordinates)
    if len(coordinates) > _MOST_COORDINATES:
        return [], False
    ties = p.LogicalAnd(tuple(p.Comparison(variable, "==", value) for value, variable in coordinates.items()))
    points, axes = (runs & Region.exactly(ties)).without(inames), [each.name for each in coordinates.values()]
    faces = points.conditions()
    is_there = p.LogicalAnd(tuple(face.expr for face in faces))
    test = p.LogicalOr((p.LogicalNot(is_there), _is_within(address)))
    is_box = all(face.slack and face.slack.is_affine and len(face.names.intersection(axes)) < 2 for face in faces)
    orders = [axes] if is_box else itertools.permutations(axes) if len(axes) < 4 else [axes, axes[::-1]]
    corners = [corner for order in orders for corner in _corners(points, order)]
    return [substituted(test, corner) for corner in corners], is_box and _is_multilinear(address, axes)


def _in_coordinates(expr: Expr, inames: frozenset[str], coordinates: dict[Expr, p.Variable]) -> Expr:
    """With a variable for each affine part that has loops, so that a loop which was split counts as one again."""
    if not names_in(expr) & inames:
        return expr
    if is_quasi_affine(expr):
        return coordinates.setdefault(Linear.of(expr).expr, p.Variable(f"lw_coordinate{len(coordinates)}"))
    if isinstance(expr, p.FloorDiv | p.Remainder):
        parts = (_in_coordinates(part, inames, coordinates) for part in (expr.numerator, expr.denominator))
        return type(expr)(*arithmetic(*parts))
    assert isinstance(expr, p.Sum | p.Product | p.Min | p.Max)
    listed: Sequence[Expr] = expr.children
    if isinstance(expr, p.Sum):
        terms = list(operands(expr, p.Sum))
        affine = Linear.of(p.Sum(arithmetic(*filter(is_quasi_affine, terms)))).expr
        listed = [*itertools.filterfalse(is_quasi_affine, terms), affine]
    return type(expr)(arithmetic(*(_in_coordinates(part, inames, coordinates) for part in listed)))


def _corners(points: Region, axes: Sequence[str]) -> Iterator[dict[str, Expr]]:
    """Each way to take one end of every axis, where an axis's ends may follow those before it."""
    if not axes:
        yield {}
        return
    *outer, last = axes
    lower, upper = sides(points, last)
    ends = [limit(lower, last), (Linear.of(limit(upper, last)) - 1).expr] if lower and upper else []
    for corner in _corners(points.without([last]), outer):
        yield from (corner | {last: substituted(end, corner)} for end in ends)


def _is_multilinear(address: Expr, axes: Sequence[str]) -> bool:
    """Whether it is linear along each axis, and so has its extremes at the corners of a box."""
    for part in subexpressions(address):
        if isinstance(part, p.Product):
            if any(sum(axis in names_in(factor) for factor in part.children) > 1 for axis in axes):
                return False
        elif isinstance(part, p.FloorDiv | p.Remainder | p.Min | p.Max) and names_in(part).intersection(axes):
            return False
    return True
