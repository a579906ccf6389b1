"""Sets of integer points over named variables.

Every variable, loop or size alike, is an isl parameter, so that sets over different names combine freely.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, reduce
from typing import cast

import islpy as isl
import pymbolic.primitives as p
from loopy.symbolic import aff_to_expr

from loopwright.common.errors import BuildError
from loopwright.ir.linear import Expr, Interval, Linear, is_integer, names_in

Domain = isl.BasicSet
"""One of a kernel's domains, or its assumptions."""

ALWAYS, NEVER = p.LogicalAnd(()), p.LogicalOr(())
_PARAM, _SET, _DIV = isl.dim_type.param, isl.dim_type.set, isl.dim_type.div
_MOST_PIECES = 8
"""The least point of a union of more convex pieces takes seconds to find."""


@dataclass(frozen=True)
class Condition:
    """One conjunct of a Region. Most are ``slack >= 0``; the rest, such as unions, have no `slack`."""

    expr: Expr
    slack: Linear | None = field(compare=False)
    names: frozenset[str] = field(compare=False)
    _region: Region | None = field(default=None, compare=False, repr=False)

    @staticmethod
    @lru_cache(maxsize=4096)
    def at_least_zero(slack: Linear) -> Condition:
        return Condition(p.Comparison(slack.expr, ">=", 0), slack, slack.names)

    @cached_property
    def region(self) -> Region:
        return self._region or Region.exactly(self.expr)


class Region:
    """An immutable set of points."""

    def __init__(self, points: isl.Set) -> None:
        self._set = points

    @staticmethod
    def of_domain(domain: Domain) -> Region:
        points = domain.to_set() if isinstance(domain, isl.BasicSet) else domain
        if not points.is_params():
            points = points.move_dims(_PARAM, points.dim(_PARAM), _SET, 0, points.dim(_SET)).params()
        return Region(points)

    @staticmethod
    def where(condition: Expr) -> Region | None:
        """The points where a pymbolic condition holds, or None if it is not quasi-affine."""
        try:
            return Region.exactly(condition)
        except _NotAffine:
            return None

    @staticmethod
    @lru_cache(maxsize=4096)
    def exactly(condition: Expr) -> Region:
        """The same, for a condition that is sure to be quasi-affine."""
        names: dict[str, str] = {}  # isl reads stand-ins, since a kernel's own names may be keywords to it.
        text = _condition_text(condition, names)
        points = isl.Set(f"[{', '.join(names.values())}] -> {{ : {text} }}")
        for at, name in enumerate(names):
            points = points.set_dim_name(_PARAM, at, name)
        return Region(points)

    @staticmethod
    def box(bounds: Mapping[str, Interval]) -> Region:
        sides = [(name, *side) for name, ends in bounds.items() for side in zip((">=", "<="), ends, strict=True)]
        return Region.exactly(p.LogicalAnd(tuple(p.Comparison(p.Variable(name), op, end) for name, op, end in sides)))

    @staticmethod
    def all_of(regions: Iterable[Region]) -> Region:
        parts = list(regions)
        return reduce(Region.__and__, parts) if parts else Region.exactly(ALWAYS)

    def to_domain(self, inames: Sequence[str], parent: str | None = None) -> Domain:
        """As a loopy domain of `inames`, with `parent` and the names it depends on as parameters. It must be convex."""
        points = Region(self.without(self.all_names - self.names - set(inames))._set.coalesce()).over(inames)
        if parent and points.find_dim_by_name(_PARAM, parent) < 0:
            points = points.insert_dims(_PARAM, 0, 1).set_dim_name(_PARAM, 0, parent)
        pieces = points.get_basic_sets()
        if len(pieces) > 1:
            raise BuildError(f"the domain of {', '.join(inames)} would not be convex")
        return pieces[0] if pieces else isl.BasicSet.empty(points.get_space())

    def over(self, names: Sequence[str]) -> isl.Set:
        """As isl's set of tuples of `names`, for this package's own use."""
        points = self._set
        for name in names:
            if points.find_dim_by_name(_PARAM, name) < 0:
                points = points.add_dims(_PARAM, 1).set_dim_name(_PARAM, points.dim(_PARAM), name)
        points = points.from_params()
        for name in names:
            points = points.move_dims(_SET, points.dim(_SET), _PARAM, points.find_dim_by_name(_PARAM, name), 1)
        return points

    def to_assumptions(self) -> Domain:
        """As a kernel's assumptions."""
        return self.to_domain(()).params()

    def __and__(self, other: Region) -> Region:
        return Region(self._set.intersect(other._set))

    def __or__(self, other: Region) -> Region:
        return Region(self._set.union(other._set))

    def __sub__(self, other: Region) -> Region:
        return Region(self._set.subtract(other._set))

    def __le__(self, other: Region) -> bool:
        return self._set.is_subset(other._set)

    def __repr__(self) -> str:
        return str(self._set)

    @property
    def is_empty(self) -> bool:
        return self._set.is_empty()

    @cached_property
    def names(self) -> frozenset[str]:
        """The variables that it constrains."""
        names = domain_parameters(self._set)
        return frozenset(name for at, name in enumerate(names) if self._set.involves_dims(_PARAM, at, 1))

    @property
    def all_names(self) -> frozenset[str]:
        """Those that it leaves free as well."""
        return frozenset(domain_parameters(self._set))

    def without(self, names: Collection[str]) -> Region:
        """The exact projection: the points at which some values of `names` exist."""
        points = self._set
        for at, name in reversed(list(enumerate(domain_parameters(points)))):
            if name in names:
                points = points.project_out(_PARAM, at, 1)
        return Region(points)

    def hull(self) -> Region:
        """A convex superset with plain affine sides."""
        return Region(self._set.remove_divs().polyhedral_hull().remove_redundancies().to_set())

    def shadow(self, kept: Collection[str]) -> Region:
        """A superset of its projection on the variables `kept`, with plain affine sides. It is quicker to find."""
        points = self._set.remove_divs()
        for at, name in reversed(list(enumerate(domain_parameters(points)))):
            if name not in kept:
                points = points.remove_dims(_PARAM, at, 1)
        return Region(points.remove_redundancies())

    def loose_hull(self) -> Region:
        """A convex superset whose sides are its own, moved outwards. It may be unbounded where `hull` is not."""
        return Region(self._set.coalesce().simple_hull().remove_redundancies().to_set())

    def substituted(self, values: Mapping[str, Expr]) -> Region:
        """The points at which it holds with quasi-affine `values` in place of some variables."""
        primed = {name: f"{name}'" for name in values if name in self.all_names}
        ties = (p.Comparison(p.Variable(old), "==", values[name]) for name, old in primed.items())
        return (self.renamed(primed) & Region.exactly(p.LogicalAnd(tuple(ties)))).without(primed.values())

    def solved(self, names: Sequence[str]) -> dict[str, Expr] | None:
        """Each of `names` in terms of the other variables, if its equations decide them."""
        points = Region(self._set.affine_hull().to_set()).over(names)
        pieces: list[isl.MultiAff] = []
        if points.is_singleton():
            points.lexmin_pw_multi_aff().foreach_piece(lambda _, values: pieces.append(values))
        if len(pieces) != 1:
            return None
        return {name: Linear.of(aff_to_expr(pieces[0].get_aff(at))).expr for at, name in enumerate(names)}

    def renamed(self, names: Mapping[str, str]) -> Region:
        """The new names must be unused."""
        points = self._set
        for at, name in enumerate(domain_parameters(points)):
            if name in names:
                points = points.set_dim_name(_PARAM, at, names[name])
        return Region(points)

    def at(self, values: Mapping[str, int]) -> Region:
        """The slice where variables take `values`."""
        fixed = {name: (int(values[name]),) * 2 for name in sorted(self.all_names) if name in values}
        return (self & Region.box(fixed)).without(fixed)

    def bounds(self, of: Linear | str) -> tuple[int | None, int | None]:
        """The least and greatest value of a variable or affine form. None where unbounded, or if it is empty."""
        form = Linear.of(of)
        if not form.terms:
            return form.constant, form.constant
        points = self._set
        if not isinstance(of, str):
            points = (self & Region.exactly(p.Comparison(p.Variable("<value>"), "==", form.expr)))._set
        at = points.find_dim_by_name(_PARAM, of if isinstance(of, str) else "<value>")
        if at < 0:
            return None, None
        points = points.from_params().move_dims(_SET, 0, _PARAM, at, 1)
        low, high = (
            end.to_python() if end.is_int() else None for end in (points.dim_min_val(0), points.dim_max_val(0))
        )
        return low, high

    def interval(self, of: Linear | str) -> Interval | None:
        low, high = self.bounds(of)
        return None if low is None or high is None else (low, high)

    def points(self, names: Sequence[str]) -> Iterator[dict[str, int]]:
        """All its points, as the values of `names`, along which it must be bounded."""
        if self.is_empty:
            return
        if not names:
            yield {}
            return
        low, high = self.interval(names[0]) or (0, -1)
        for value in range(low, high + 1):
            yield from ({names[0]: value, **rest} for rest in self.at({names[0]: value}).points(names[1:]))

    def sample(self) -> dict[str, int]:
        """One point of a region that is not empty, as near to zero as is easily found."""
        if len(pieces := self._set.get_basic_sets()) > _MOST_PIECES:
            return Region(next(piece for piece in pieces if not piece.is_empty()).to_set()).sample()
        names = sorted(self.names)
        near = (self & Region.box(dict.fromkeys(names, (low, high))) for low, high in [(0, 64), (0, 1 << 20)])
        region = next((part for part in near if not part.is_empty), None)
        if region is None:
            point = self._set.sample_point()
            order = self._set.get_var_names(_PARAM)
            return {name: point.get_coordinate_val(_PARAM, order.index(name)).to_python() for name in names}
        values = {}
        for name in names:
            values[name] = region.bounds(name)[0] or 0
            region = region.at({name: values[name]})
        return values

    def conditions(self, given: Region | None = None) -> list[Condition]:
        """Conjuncts that describe it, less those that hold wherever `given` does."""
        points = self._set.compute_divs()
        if given is not None:
            points = points.gist(given._set).compute_divs()
        pieces = [list(_read_out(_Piece(str(piece), piece))) for piece in points.get_basic_sets()]
        if len(pieces) == 1:
            return pieces[0]
        expr = p.LogicalOr(tuple(p.LogicalAnd(tuple(c.expr for c in piece)) for piece in pieces))
        return [Condition(expr, None, names_in(expr) if pieces else frozenset(), Region(points))]


def is_quasi_affine(expr: Expr) -> bool:
    """Whether it is made of sums, multiples, and quotients and remainders by constants."""
    try:
        _affine_text(expr, {})
    except _NotAffine:
        return False
    return True


def domain_inames(domain: Domain) -> list[str]:
    return cast("list[str]", domain.get_var_names(_SET))  # isl allows nameless ones, and loopy does not.


def domain_parameters(domain: Domain | isl.Set) -> list[str]:
    return cast("list[str]", domain.get_var_names(_PARAM))


@dataclass(frozen=True)
class _Piece:
    """A convex set, known by its text: the same few come up again and again, and reading them out is slow."""

    text: str
    points: isl.BasicSet = field(compare=False)


@lru_cache(maxsize=4096)
def _read_out(known: _Piece) -> list[Condition]:
    piece, found = known.points, []
    for constraint in piece.get_constraints():
        if constraint.is_div_constraint():  # It only defines a quotient, and always holds.
            continue
        if constraint.involves_dims(_DIV, 0, piece.dim(_DIV)):
            slack = Linear.of(aff_to_expr(constraint.get_aff()))
        else:
            weights = {name: value.to_python() for name, value in constraint.get_coefficients_by_name().items()}
            constant = weights.pop(1, 0)
            slack = Linear(tuple((p.Variable(str(name)), weight) for name, weight in weights.items())) + constant
        if not constraint.is_equality():
            found.append(Condition.at_least_zero(slack))
        elif slack.is_affine:
            found += [Condition.at_least_zero(slack), Condition.at_least_zero(slack * -1)]
        else:
            found.append(Condition(p.Comparison(slack.expr, "==", 0), None, slack.names))
    return sorted(found, key=lambda c: c.slack.text(str) if c.slack else f"~{c.expr}")


class _NotAffine(Exception):
    pass


def _condition_text(expr: Expr, names: dict[str, str]) -> str:
    if isinstance(expr, p.Comparison):
        operator = "=" if expr.operator == "==" else expr.operator
        return f"{_affine_text(expr.left, names)} {operator} {_affine_text(expr.right, names)}"
    if isinstance(expr, p.LogicalAnd | p.LogicalOr):
        joint, empty = (" and ", "true") if isinstance(expr, p.LogicalAnd) else (" or ", "false")
        return joint.join(f"({_condition_text(child, names)})" for child in expr.children) or empty
    if isinstance(expr, p.LogicalNot):
        return f"not ({_condition_text(expr.child, names)})"
    raise _NotAffine


def _affine_text(expr: Expr, names: dict[str, str]) -> str:
    def term_text(term: Expr) -> str:
        if isinstance(term, p.Variable):
            return names.setdefault(term.name, f"v{len(names)}")
        if isinstance(term, p.FloorDiv | p.Remainder) and is_integer(term.denominator) and term.denominator > 0:
            inner = _affine_text(term.numerator, names)
            whole = f"floor(({inner})/{term.denominator})"
            return whole if isinstance(term, p.FloorDiv) else f"({inner} - {term.denominator} * {whole})"
        raise _NotAffine

    return Linear.of(expr).text(term_text)
