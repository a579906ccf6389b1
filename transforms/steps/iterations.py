"""Steps that renumber, part and exchange the iterations of loops, in nests of any shape."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import pymbolic.primitives as p
from loopy.symbolic import parse

from loopwright.common.errors import BuildError, IllegalStep, StepError, unknown
from loopwright.ir.domains import limit, sides
from loopwright.ir.linear import Linear, is_integer
from loopwright.ir.prepare import quiet_loopy
from loopwright.transforms.kernel import Names, count_of, loop_of, loops_of, names_of
from loopwright.transforms.legality.hazards import Hazard
from loopwright.transforms.reordering.assembly import assembled
from loopwright.transforms.reordering.orders import components, scratch
from loopwright.transforms.reordering.pieces import Piece, Subnest

if TYPE_CHECKING:
    from loopwright.transforms.schedule import Schedule

_FARTHEST = 2**20


def shift(s: Schedule, inames: Names, by: int | str, statements: Names = ()) -> Schedule:
    """Add `by` to the counters of some loops. It is a number, or linear in the sizes and in the loops outside them.

        for i in 0..n-1:            for i in 0..n:
            f(i)            ->          if i < n: f(i)
            g(i)                        if i > 0: g(i - 1)

    With `statements`, named by their ids or by what they write, only those move: here `g`, by 1.
    """
    loops = _some_loops(s, inames)
    nest = Subnest(s, loops)
    pieces, ids = nest.pieces, _named(nest, loops, statements)
    for iname in loops:
        value = (Linear.of(iname) - _linear(nest, iname, by, loops)).expr
        pieces = [each.moved({iname: value}) if iname in each.path and each.insn.id in ids else each for each in pieces]
    return assembled(nest, pieces)


def skew(s: Schedule, iname: str, outer: str, factor: int = 1) -> Schedule:
    """Add `factor` times the counter of the loop `outer` to that of a loop inside it.

        for t:                      for t:
            for i in 0..n-1:  ->        for i in t..t+n-1:
                f(t, i)                     f(t, i - t)

    The order stays as it is, but `interchange` then gives a wavefront, and tiles may become legal.
    """
    return s.shift(loop_of(s._knl, iname), f"{count_of('factor', factor, -_FARTHEST)}*{loop_of(s._knl, outer)}")


def reverse(s: Schedule, iname: str) -> Schedule:
    """Run a loop's iterations from the last to the first.

    for i in 0..n-1:    ->      for i in 0..n-1:
        f(i)                        f(n - 1 - i)
    """
    iname = loop_of(s._knl, iname)
    nest = Subnest(s, [iname])
    ends = [Linear.of(limit(side[:1], iname)) for side in sides(s._domains.region([iname]), iname) if side]
    total = sum(ends, Linear()) - 1
    is_plain = len(ends) == 2 and total.is_affine and total.names <= nest.sizes
    value = ((total if is_plain else Linear()) - Linear.of(iname)).expr
    return assembled(nest, [piece.moved({iname: value}) for piece in nest.pieces])


def split_at(s: Schedule, inames: Names, *bounds: int | str) -> Schedule:
    """Run the iterations below a bound in one loop, and the rest in a second. Several bounds give more parts.

        for k:                  for k:
            for i:      ->          for i < k: f(k, i)
                f(k, i)             for i_2 >= k: f(k, i_2)

    A bound is a number, or linear in the sizes and in the loops outside. The loops of part N are `NAME_N`, but the
    first part that can run keeps the names. A loop that lies on one side of the bounds stays whole.
    """
    loops = _some_loops(s, inames)
    if not bounds:
        raise StepError("give at least one bound")
    nest, copies = Subnest(s, loops), dict[str, str]()
    pieces, lifetimes = nest.pieces, scratch(nest, nest.pieces)
    for iname in sorted(loops, key=s._order.index, reverse=True):
        counter, rest = p.Variable(iname), [piece for piece in pieces if iname in piece.path]
        parts = []
        for bound in (_linear(nest, iname, bound, ()).expr for bound in bounds):
            parts.append([piece.where(p.Comparison(counter, "<", bound)) for piece in rest])
            rest = [piece.where(p.Comparison(counter, ">=", bound)) for piece in rest]
        parts = [[piece for piece in part if not nest.is_empty(piece.points)] for part in (*parts, rest)]
        own = [name for name, around in lifetimes.items() if iname in around]
        names = _apart(nest, iname, parts, own)
        for renaming, name in itertools.product(names, own):
            if name in renaming:
                copies[renaming[name]], lifetimes[renaming[name]] = copies.get(name, name), lifetimes[name]
        pieces = _in_place_of(pieces, iname, parts, names)
    done = assembled(nest, pieces)
    known = done._knl.temporary_variables
    twins = {new: known[old].copy(name=new) for new, old in copies.items()}
    return done._with(done._knl.copy(temporary_variables={**known, **twins})) if twins else done


def distribute(s: Schedule, inames: Names) -> Schedule:
    """Give the statements of a loop as many loops as their dependences allow, in an order that keeps those.

        for i:                          for i: b[i] = g(i)
            a[i] = f(b[i-1])    ->      for i_2: a[i_2] = f(b[i_2-1])
            b[i] = g(i)

    Part N has a loop `NAME_N` for each loop that an earlier part has taken.
    """
    loops = _some_loops(s, inames)
    nest, obstacles = Subnest(s, loops), list[Hazard]()
    pieces, is_cut = nest.pieces, False
    for iname in sorted(loops, key=s._order.index, reverse=True):
        groups, backward = components(nest, iname)
        parts = [[piece for piece in pieces if piece.insn.id in ids] for ids in groups]
        pieces = _in_place_of(pieces, iname, parts, _apart(nest, iname, parts))
        is_cut, obstacles = is_cut or len(parts) > 1, [*obstacles, *filter(None, [backward])]
    if not is_cut:
        why = obstacles[0].text() if obstacles else "It has one, or they pass values in scratch, which `expand` parts."
        raise IllegalStep(f"the statements of loop {loops[0]} have to stay together. {why[0].upper()}{why[1:]}")
    return assembled(nest, pieces)


def interchange(s: Schedule, outer: str, inner: str) -> Schedule:
    """Exchange two loops, whatever their bounds, and whatever else stands between them.

        for i:                          for i_1: f(i_1)
            f(i)                ->      for j:
            for j <= i: g(i, j)             for i >= j: g(i, j)

    Statements before and after `inner` move to loops of their own. `NAME_1` comes before, and `NAME_2` after.
    """
    outer, inner = loop_of(s._knl, outer), loop_of(s._knl, inner)
    nest = Subnest(s, [outer, inner])
    held = [at for at, piece in enumerate(nest.pieces) if inner in piece.path]
    if outer not in nest.around(inner):
        raise StepError(f"loop {inner} does not lie inside {outer}")
    before, middle, after = nest.pieces[: held[0]], nest.pieces[held[0] : held[-1] + 1], nest.pieces[held[-1] + 1 :]
    shared, other = nest.around(inner)[len(nest.outer) :], {outer: inner, inner: outer}
    middle = [replace(piece, path=tuple(other.get(iname, iname) for iname in piece.path)) for piece in middle]
    first, last = ({iname: nest.fresh(f"{iname}_{number}") for iname in shared} for number in (1, 2))
    return assembled(nest, [*_renamed(before, first), *middle, *_renamed(after, last)])


def _some_loops(s: Schedule, inames: Names) -> tuple[str, ...]:
    if not (loops := loops_of(s._knl, inames)):
        raise StepError("name at least one loop")
    return loops


def _linear(nest: Subnest, iname: str, text: object, changing: Collection[str]) -> Linear:
    """A user's expression in the sizes and in the loops around `iname`."""
    form = Linear.of(text) if is_integer(text) and not isinstance(text, bool) else None
    if isinstance(text, str):
        with contextlib.suppress(BuildError), quiet_loopy():
            form = Linear.of(parse(text)) + 0
    if form is None or not form.is_affine:
        raise StepError(f"{text!r} is neither an integer nor a linear expression, such as '2*t + 1'")
    known = nest.sizes.union(nest.around(iname)).difference(changing)
    if strangers := sorted(form.names - known):
        raise StepError(
            f"{strangers[0]} is no size, nor a loop outside {iname}. Those are: {', '.join(sorted(known))}."
        )
    if max(abs(number) for number in (form.constant, *dict(form.terms).values())) > _FARTHEST:
        raise IllegalStep(f"the numbers in {text!r} may be {_FARTHEST} at most")
    return form


def _named(nest: Subnest, loops: Collection[str], statements: Names) -> set[str]:
    body = [piece.insn for piece in nest.pieces if not set(loops).isdisjoint(piece.path)]
    labels = {insn.id: {insn.id, *insn.assignee_var_names()} for insn in body}
    known, named = set().union(*labels.values()), set(names_of(statements))
    if strangers := sorted(named - known):
        raise StepError(f"in those loops there is {unknown('statement', strangers[0], known)}")
    return {id_ for id_ in labels if labels[id_] & named or not named}


def _apart(
    nest: Subnest, iname: str, parts: Sequence[Sequence[Piece]], variables: Sequence[str] = ()
) -> list[dict[str, str]]:
    """For each part, new names for `variables` and for the loops from `iname` inwards that an earlier part has."""
    taken, found = set[str](), []
    for number, part in enumerate(parts, 1):
        used = {loop for piece in part for loop in piece.path[piece.path.index(iname) :]}
        used |= set(variables) if part else set()
        found.append({name: nest.fresh(f"{name}_{number}") for name in sorted(used & taken)})
        taken |= used
    return found


def _renamed(pieces: Sequence[Piece], names: dict[str, str]) -> list[Piece]:
    return [piece.renamed(names) for piece in pieces]


def _in_place_of(
    pieces: Sequence[Piece], iname: str, parts: Sequence[Sequence[Piece]], names: Sequence[dict[str, str]]
) -> list[Piece]:
    held = [at for at, piece in enumerate(pieces) if iname in piece.path]
    new = itertools.chain.from_iterable(map(_renamed, parts, names))
    return [*pieces[: held[0]], *new, *pieces[held[-1] + 1 :]]
