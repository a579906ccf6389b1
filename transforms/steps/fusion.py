"""The step that runs a chain of nests tile by tile."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import loopy as lp
import numpy as np
import pymbolic.primitives as p
from constantdict import constantdict
from pytools.tag import Tag

from loopwright.common.errors import IllegalStep, StepError
from loopwright.ir.domains import conditions_of, sides, without_loops
from loopwright.ir.linear import Arithmetic, Expr, Linear, is_integer, rewritten, substituted
from loopwright.ir.loops import kind_of
from loopwright.ir.polyhedra import Region, domain_inames
from loopwright.ir.statements import Instruction, all_loops, array_name, index_of
from loopwright.ir.tags import Refilled, Skipping, Staged
from loopwright.ir.variables import declared_dtype, known_shape
from loopwright.transforms.fusion.selection import statements_named
from loopwright.transforms.fusion.stages import Level, Stage, unstaged
from loopwright.transforms.fusion.windows import Chain, Direction, Tiling, Window
from loopwright.transforms.kernel import Names, count_of, loop_of, pinned
from loopwright.transforms.legality.timeline import GLOBAL, Timeline
from loopwright.transforms.moved_values import settled
from loopwright.transforms.step import moved
from loopwright.transforms.steps.caches import LINE_BYTES

if TYPE_CHECKING:
    from loopwright.transforms.schedule import Schedule


def fuse_nests(
    s: Schedule, statements: Names, tile: Mapping[str, int], *, keep_halo: bool = False, copies: int | None = None
) -> Schedule:
    """Run the nests of some statements tile by tile, and contract the temporaries that only they use.

        for i: t[i] = f(i)                      for j_outer:
        for j: y[j] = t[j-1] + t[j+1]    ->         for i_inner in 0..9: t_tile[i_inner] = f(8*j_outer + i_inner - 1)
                                                    for j_inner in 0..7: y[8*j_outer + j_inner] = ...

    `tile` gives lengths to loops of one nest, and the other nests follow by their subscripts. Each tile computes its
    own halo, or with `keep_halo` takes it from the tile before. A temporary whose tile has no constant shape is
    contracted only with `copies`, to that many tiles in global memory, which the tiles use in turn.
    """
    if not isinstance(tile, Mapping):
        raise StepError(f"tile gives each loop a length, as in {{'i': 32}}, which {tile!r} does not")
    if keep_halo and len(tile) != 1:
        raise StepError("a halo is kept along one loop. Fuse by tiles first, and then the nests inside a tile.")
    if copies is not None and (keep_halo or not tile):
        raise StepError("copies are for tiles that compute their own halos")
    s, _ = settled(s)
    lengths = {loop_of(s._flat, iname): count_of("the length of a tile", length) for iname, length in tile.items()}
    chain = _chain(s, statements, list(lengths))
    tiling = Tiling(chain, [Direction(chain, iname) for iname in lengths], any_shape=copies is not None)
    fusion = _Fusion(tiling, lengths, keep_halo, count_of("copies", copies) if copies is not None else 1)
    return moved(s._with(fusion.kernel()), fusion.values)


def _chain(s: Schedule, statements: Names, loops: Sequence[str]) -> Chain:
    knl, line = s._flat, Timeline(s._flat, s._domains, s._order)
    placed = [knl.id_to_insn[id_] for id_ in line.places]
    named = statements_named(knl, statements, [insn for insn in placed if insn.assignees])
    if not named:
        raise StepError("name the statements whose nests are to be fused")
    common = frozenset.intersection(*(insn.within_inames for insn in named))
    first = min((s._order.index(iname) for iname in loops if iname in s._order), default=len(s._order))
    level = Level(line, [iname for iname in s._order[:first] if iname in common])
    stages = level.holding(insn.id for insn in named)
    insns = [insn for stage in stages for insn in stage.insns]
    between = [insn for side in level.around(stages) for stage in side for insn in stage.insns]
    if tagged := sorted(iname for iname in all_loops(*insns, *between) if not kind_of(knl, iname).is_ordered):
        raise IllegalStep(f"loop {tagged[0]} is tagged already. Fuse the nests first, and then tag their loops.")
    if odd := [insn.id for insn in insns if not isinstance(insn, lp.MultiAssignmentBase)]:
        raise IllegalStep(f"statement {odd[0]} is a barrier or inline C, which cannot move into a tile")
    if not any(set(loops) <= set(stage.loops) for stage in stages):
        raise StepError(f"none of these nests lies wholly inside {' and '.join(loops)}")
    if stuck := level.around(stages)[2]:
        raise IllegalStep(f"statement {stuck[0].insns[0].id} has to run between these nests. Fuse it with them.")
    return Chain(level, stages)


class _Cut:
    """One direction, with its loop over the tiles."""

    def __init__(self, tiling: Tiling, direction: Direction, length: int, keep_halo: bool, name: str) -> None:
        self.direction, self.name, self.keep_halo = direction, name, keep_halo
        self.stages, self.arrays = tiling.windows(direction, length, keep_halo=keep_halo)
        whole = [stage for stage in tiling.chain.stages if keep_halo or stage in tiling.once or not tiling.once]
        regions = [self._tiles_of(stage) for stage in whole]
        ends = [
            [side for region in regions for side in sides(region, name)[end] if all(r <= side.region for r in regions)]
            for end in (0, 1)
        ]
        if all(region.is_empty for region in regions):
            self.region = Region.box({name: (0, -1)})
        elif all(ends):
            self.region = Region.all_of(side.region for end in ends for side in end)
        else:
            raise IllegalStep(f"of the loops that line up with {direction.iname}, none is sure to be the longest")
        if any(direction.loops.get(s) == direction.iname and w == Window(1, 0, 0) for s, w in self.stages.items()):
            self.name, self.region = direction.iname, self.region.renamed({name: direction.iname})

    def _tiles_of(self, stage: Stage) -> Region:
        domains, position = self.direction.chain.level.line.domains, self.direction.positions[stage]
        window, loops = self.stages[stage], position.names & domains.inames
        inside = _between(position - window.start(self.name), 0, window.length - 1)
        return (domains.region(loops) & domains.assumptions & inside).without(loops)

    def element(self, array: str, index: Sequence[Expr]) -> Expr:
        """Where in its tile an element lies along this direction. A halo is kept in a ring."""
        (axis, steady), window = self.direction.axes[array], self.arrays[array]
        at = Linear.of(index[axis]) - steady
        if self.keep_halo and window.length > window.step:
            return p.Remainder((at - window.low).expr, window.length)
        return (at - window.start(self.name)).expr


def _between(form: Linear, low: int, high: int) -> Region:
    return Region.exactly(p.LogicalAnd((p.Comparison(form.expr, ">=", low), p.Comparison(form.expr, "<=", high))))


class _Fusion:
    def __init__(self, tiling: Tiling, lengths: Mapping[str, int], keep_halo: bool, copies: int) -> None:
        self.tiling, self.level, self.copies = tiling, tiling.chain.level, copies
        self.knl, self.domains = self.level.line.knl, self.level.line.domains
        self.new_name = self.knl.get_var_name_generator()
        self.loops = {each.loops[stage] for each in tiling.directions for stage in each.loops}
        self._check_bounds()
        self.cuts = [
            _Cut(tiling, each, lengths[each.iname], keep_halo, self.new_name(f"{each.iname}_outer"))
            for each in tiling.directions
        ]
        self.shared = [cut.name for cut in self.cuts]
        self.grid = Region.all_of(cut.region for cut in self.cuts)
        self.added = [self.grid.to_domain(self.shared)] if self.cuts else []
        """The domains of the new loops."""
        self.values: dict[str, Expr] = {}
        """The old loops in terms of the new."""
        self.edges: dict[tuple[Stage, _Cut], Linear] = {}
        """For a stage that writes one position, its new loops less that position. Where it runs, this is zero."""
        self.heirs: dict[str, str] = {}
        self.temporaries = dict(self.knl.temporary_variables)
        self.tiles = {name: self._tile_of(name) for name in sorted(tiling.contracted)}

    def _check_bounds(self) -> None:
        known = self.loops | self.level.line.sizes | set(self.level.outer)
        for domain in self.knl.domains:
            own = set(domain_inames(domain))
            for condition in conditions_of(domain):
                if (cut := sorted(condition.names & self.loops)) and (others := sorted(condition.names - known)):
                    raise IllegalStep(f"the bounds of {cut[0]} and {others[0]} involve each other, so it has no tiles")
                if cut and not own & self.loops:
                    raise IllegalStep(f"the bounds of {min(own)} and {cut[0]} involve each other, so it has no tiles")

    def kernel(self) -> lp.LoopKernel:
        knl, stages = self.knl, self.tiling.chain.stages
        fused = {insn.id: insn for stage in stages for insn in self._fused(stage)}
        insns = _in_sequence(self.level, stages, fused)
        used = frozenset().union(*(insn.dependency_names() for insn in insns))
        domains = [left for domain in knl.domains if (left := without_loops(domain, self.loops)) is not None]
        slabs = {iname: counts for iname, counts in knl.iname_slab_increments.items() if iname not in self.loops}
        knl = knl.copy(
            domains=domains + self.added,
            instructions=insns,
            temporary_variables={
                n: each for n, each in self.temporaries.items() if n in used or n not in self.tiling.gone
            },
            inames={name: iname for name, iname in knl.inames.items() if name not in self.loops},
            iname_slab_increments=constantdict(slabs),
            applied_iname_rewrites=(*knl.applied_iname_rewrites, {p.Variable(i): v for i, v in self.values.items()}),
        )
        first = [
            *self.level.outer,
            *(i for each in self.added for i in domain_inames(each) if i not in self.heirs.values()),
        ]
        rest = (self.heirs.get(iname, iname) for iname in self.level.line.order if iname not in first)
        knl = unstaged(knl, self.tiling.chain.links if self.cuts else ())
        return pinned(knl.tagged(Skipping()), [*first, *(iname for iname in rest if iname in knl.all_inames())])

    def _loops_of(self, stage: Stage, old: Sequence[str]) -> tuple[list[str], frozenset[Expr]]:
        """Its new loops, and the tests beyond their bounds that keep it to the iterations that it had."""
        outer, bounds, tests = self.domains.region(self.level.outer), {}, list[Expr]()
        for cut in self.cuts:
            window, iname = cut.stages[stage], cut.direction.loops.get(stage)
            position = window.start(cut.name)
            if window.length > 1:
                inner = self.new_name(f"{iname or cut.direction.iname + '_edge'}_inner")
                bounds[inner], position = (0, window.length - 1), position + Linear.of(inner)
                self.heirs |= {iname: inner} if iname else {}
            if iname:
                self.values[iname] = position.expr
            else:
                self.edges[stage, cut] = position - cut.direction.positions[stage]
                tests.append(p.Comparison(position.expr, "==", cut.direction.positions[stage].expr))
        had = self.domains.region([*self.level.outer, *old]).conditions() if old else []
        runs = Region.exactly(substituted(p.LogicalAnd(tuple(condition.expr for condition in had)), self.values))
        needed = runs.conditions(Region.all_of([self.domains.assumptions, outer, self.grid, Region.box(bounds)]))
        own = [c for c in needed if c.slack and c.names & bounds.keys() and c.names.isdisjoint(self.level.outer)]
        if bounds:
            self.added.append(Region.all_of([Region.box(bounds), *(c.region for c in own)]).to_domain(list(bounds)))
        return [*self.shared, *bounds], frozenset(tests + [c.expr for c in needed if c not in own])

    def _fused(self, stage: Stage) -> list[Instruction]:
        old = [cut.direction.loops[stage] for cut in self.cuts if stage in cut.direction.loops]
        loops, predicates = self._loops_of(stage, old)
        own = {name: self._own_copy(stage, name, cut) for name, cut in self.tiling.own[stage].items()}

        def change(expr: Expr) -> Expr | None:
            name = array_name(expr) if isinstance(expr, p.Subscript) else getattr(expr, "name", "")
            if not isinstance(expr, p.Subscript | p.Variable):
                return None
            if name not in own and name not in self.tiles:
                return self.values.get(name) if isinstance(expr, p.Variable) else None
            index = [rewritten(part, change) for part in index_of(expr)]
            if name in own:
                return self._element(
                    own[name], [i for at, i in enumerate(index) if at not in self.tiling.own[stage][name]]
                )
            along = {cut.direction.axes[name][0]: cut for cut in self.cuts}
            kept = (at for at in range(len(index)) if at not in along or along[at].arrays[name].length > 1)
            for at, cut in along.items():
                index[at] = (self.edges.get((stage, cut), Linear()) + index[at]).expr
            inside = [along[at].element(name, index) if at in along else index[at] for at in kept]
            return self._element(self.tiles[name], inside)

        insns = (insn.with_transformed_expressions(lambda expr: rewritten(expr, change)) for insn in stage.insns)
        return [
            insn.copy(
                within_inames=insn.within_inames.difference(old).union(loops), predicates=insn.predicates | predicates
            )
            for insn in insns
        ]

    def _element(self, name: str, index: Sequence[Expr]) -> Expr:
        temporary = self.temporaries[name]
        if temporary.address_space == GLOBAL:
            index = [p.Remainder(p.Variable(self.cuts[0].name), self.copies), *index]
        return p.Subscript(p.Variable(name), tuple(index) or (0,)) if temporary.shape else p.Variable(name)

    def _tile_of(self, name: str) -> str:
        windows: dict[int, Window] = {cut.direction.axes[name][0]: cut.arrays[name] for cut in self.cuts}
        whole = known_shape(self.temporaries[name]) or ()
        shape = [windows[at].length if at in windows else length for at, length in enumerate(whole)]
        dtype = declared_dtype(self.temporaries[name])
        line = max(LINE_BYTES // dtype.itemsize, 1) if dtype else 1
        if (last := windows.get(len(shape) - 1)) and last.length > line:
            shape[-1] = last.length + -last.length % line
        is_ring = any(cut.keep_halo and cut.arrays[name].length > cut.arrays[name].step for cut in self.cuts)
        tags = [Refilled(self.level.outer)] if is_ring else [Staged()] * (len(self.level.users(name)) > 1)
        return self._added(name, [n for at, n in enumerate(shape) if at not in windows or n != 1], tags)

    def _own_copy(self, stage: Stage, name: str, cut: set[int]) -> str:
        around = frozenset.intersection(*(access.inames for access in stage.accesses if access.name == name))
        shape = [length for at, length in enumerate(known_shape(self.temporaries[name]) or ()) if at not in cut]
        return self._added(name, shape, [Staged()] * (self.level.own(stage)[name] >= around))

    def _added(self, name: str, shape: Sequence[Arithmetic], tags: Sequence[Tag]) -> str:
        old, is_constant = self.knl.temporary_variables[name], all(map(is_integer, shape))
        if not shape and old.shape and declared_dtype(old) == np.int32:
            shape = [1]  # A scalar may be given 64 bits.
        new = self.new_name(f"{name.removesuffix('_tile')}_tile" if old.shape else name)
        self.temporaries[new] = lp.TemporaryVariable(
            new,
            old.dtype,
            shape=tuple(shape) if is_constant else (self.copies, *shape),
            address_space=lp.auto if is_constant else GLOBAL,
            tags=frozenset(tags),
        )
        return new


def _in_sequence(level: Level, chain: Sequence[Stage], changed: Mapping[str, Instruction]) -> list[Instruction]:
    """The kernel's statements, with the chain's next to each other and no barrier between them."""
    knl, placed = level.line.knl, list(level.line.places)
    before, after, _ = level.around(chain)
    span = set(placed[placed.index(chain[0].insns[0].id) : placed.index(chain[-1].insns[-1].id) + 1])
    needs = knl.recursive_insn_dep_map()
    waits = frozenset().union(*(needs[id_] for id_ in span)).intersection(placed) - span
    inside = []
    for stage in (*before, *chain, *after):
        for insn in stage.insns:
            own = waits | (stage.ids & needs[insn.id])
            inside.append(changed.get(insn.id, insn).copy(depends_on=own, depends_on_is_final=True))
        waits = stage.ids

    def outside(insn: Instruction) -> Instruction:
        return insn.copy(depends_on=insn.depends_on - span | waits) if insn.depends_on & span else insn

    insns = [*map(knl.id_to_insn.__getitem__, placed), *(i for i in knl.instructions if i.id not in level.line.places)]
    at = min(map(placed.index, span))
    return [*insns[:at], *inside, *(outside(insn) for insn in insns[at:] if insn.id not in span)]
