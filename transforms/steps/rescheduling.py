"""Steps that take an order from isl's scheduler: as new loops, or as tiles around the loops that there are."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import pymbolic.primitives as p

from loopwright.common.errors import IllegalStep, StepError
from loopwright.ir.linear import Linear, substituted
from loopwright.ir.polyhedra import Region
from loopwright.ir.polyhedra.scheduler import OPERATIONS, Order, Row, Unit
from loopwright.transforms.kernel import Names, count_of, loop_of, loops_of
from loopwright.transforms.reordering.assembly import assembled
from loopwright.transforms.reordering.orders import Graph, by_loop
from loopwright.transforms.reordering.pieces import Piece, Subnest

if TYPE_CHECKING:
    from loopwright.transforms.schedule import Schedule

_SHAPES = ("box", "wavefront", "diamond")
_LONGEST = 2**20


def tile_nest(
    s: Schedule,
    inames: Names,
    lengths: int | Sequence[int],
    *,
    shape: str = "box",
    around: str | None = None,
    operations: int = OPERATIONS,
) -> Schedule:
    """Run all the statements of a nest tile by tile. isl slants the tiles as far as the dependences need.

        for t:                      for t_tile, i_tile:
            for i: f(t, i)    ->        for t in its tile:
            for j: g(t, j)                  for i with 2*t + i in its tile: f(t, i)
                                            for j with 2*t + j + 1 in its tile: g(t, j)

    `inames` are loops around one statement, and the other statements follow that one. The loops `NAME_tile` go outside
    the outermost of them, or outside `around`. With the shape `"wavefront"` the first is `NAME_wave`, and the others
    can run in parallel. With `"diamond"` the second becomes `NAME_wave` and the parallel `NAME_tile`.
    """
    loops = loops_of(s._knl, inames)
    given = lengths if isinstance(lengths, tuple) else [lengths] * len(loops)
    listed = [count_of("a tile's length", length) for length in given]
    if shape not in _SHAPES:
        raise StepError(f"no shape {shape!r}. The shapes are {', '.join(_SHAPES)}.")
    if len(loops) < 1 + (shape != "box") or len(listed) != len(loops):
        raise StepError(f"name {'a loop' if shape == 'box' else 'two loops'} or more, and give one length for each")
    if max(listed) > _LONGEST:
        raise IllegalStep(f"a tile's length may be {_LONGEST} at most")
    nest = Subnest(s, [*loops, *([] if around is None else [loop_of(s._knl, around)])])
    graph = Graph(nest, count_of("operations", operations))
    rows, unit = graph.band(loops), graph.deepest_in(loops)

    tiles = [nest.fresh(f"{iname}_tile") for iname in loops]
    numbers = list(map(Linear.of, tiles))
    cuts = [(rows[iname], n * abs(rows[iname][unit].weight(iname))) for iname, n in zip(loops, listed, strict=True)]
    if shape == "wavefront":
        tiles[0] = nest.fresh(f"{loops[0]}_wave")
        numbers[0] = Linear.of(tiles[0]) - sum(numbers[1:], Linear())
    elif shape == "diamond":
        tiles.insert(1, nest.fresh(f"{loops[1]}_wave"))
        numbers.append(Linear.of(tiles[1]) - numbers[1])
        cuts.append((graph.mirror(rows, loops[1]), cuts[1][1]))

    def tiled(piece: Piece) -> Piece:
        unit = graph.unit_of[piece.insn.id]
        offsets = [(row[unit] - number * length, length) for (row, length), number in zip(cuts, numbers, strict=True)]
        sides = (p.Comparison(at.expr, op, end) for at, length in offsets for op, end in ((">=", 0), ("<", length)))
        return replace(piece.where(*sides), path=(*tiles, *piece.path))

    return assembled(nest, list(map(tiled, nest.pieces)), apart=tiles)


def reschedule(s: Schedule, inames: Names = (), *, operations: int = OPERATIONS) -> Schedule:
    """Replace the loops by those of isl's scheduler, which fuses, shifts and skews them until they can be tiled.

        for t:                      for t:
            for i: f(t, i)    ->        for i:
            for j: g(t, j)                  f(t, i - 2*t); g(t, i - 2*t - 1)

    `inames` limits it to the nests of those loops. A new loop has the name of the old one that it follows. isl is
    stopped after `operations` of its own steps, and the step is then refused.
    """
    nest = Subnest(s, loops_of(s._knl, inames))
    graph = Graph(nest, count_of("operations", operations))
    kept = {i for unit, pieces in graph.members.items() for piece in pieces for i in piece.path[len(unit.loops) :]}
    return assembled(nest, list(_in_order(graph, graph.order(), {}, kept)))


def _in_order(graph: Graph, order: Order | Unit, outside: Mapping[str, Row], taken: set[str]) -> Iterator[Piece]:
    """`outside` has the new loops around `order`. `taken` collects the names that have been given."""
    if isinstance(order, Unit):
        yield from _pieces(graph, order, {iname: row[order] for iname, row in outside.items()})
        return
    rows = dict(outside)
    for row in order.rows:
        deepest = max(row, key=lambda unit: len(unit.loops))
        found = by_loop([*rows.values(), row], deepest)
        name = next((iname for iname, each in found.items() if each is row), None)
        name = graph.nest.fresh(name or "turn") if name is None or name in taken else name
        taken.add(name)
        rows[name] = row
    for part in order.inside:
        yield from _in_order(graph, part, rows, taken)


def _pieces(graph: Graph, unit: Unit, rows: Mapping[str, Linear]) -> Iterator[Piece]:
    old = {iname: f"{iname}#old" for iname in unit.loops}
    variables = {iname: p.Variable(name) for iname, name in old.items()}
    ties = (p.Comparison(p.Variable(iname), "==", substituted(row.expr, variables)) for iname, row in rows.items())
    tied = Region.exactly(p.LogicalAnd(tuple(ties)))
    # isl gives no row to a loop that has one iteration.
    names = list(old.values())
    solved = tied.solved(names) or (tied & unit.points.renamed(old)).solved(names) if names else {}
    if solved is None:
        raise IllegalStep(f"isl's order does not tell the iterations of {', '.join(unit.loops)} apart")
    values = {iname: solved[name] for iname, name in old.items()}
    for piece in graph.members[unit]:
        points = (piece.points.renamed(old) & tied).without(names)
        yield Piece(piece.insn, (*rows, *piece.path[len(unit.loops) :]), points, values)
