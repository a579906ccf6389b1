"""Put pieces together as ordinary loops, in place of the subnest that they came from.

Each loop gets bounds that hold all its statements, and a statement gets conditions for what those leave open.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING

import pymbolic.primitives as p
from constantdict import constantdict
from loopy.symbolic import Reduction, TypeCast

from loopwright.common.errors import IllegalStep
from loopwright.ir.domains import sides, without_loops
from loopwright.ir.linear import Expr, Linear, names_in, rewritten
from loopwright.ir.polyhedra import Condition, Domain, Region, domain_inames
from loopwright.ir.prepare import with_wide_indices
from loopwright.ir.statements import Instruction, all_loops
from loopwright.ir.value_types import Types
from loopwright.ir.variables import shape_of, variables_of
from loopwright.transforms.fusion.stages import unstaged
from loopwright.transforms.legality.review import moved_in_statements
from loopwright.transforms.moved_values import counter_type, is_address, settled
from loopwright.transforms.reordering.pieces import Piece, Subnest
from loopwright.transforms.twins import renamed

if TYPE_CHECKING:
    from loopwright.transforms.schedule import Schedule


def assembled(nest: Subnest, pieces: Sequence[Piece], *, apart: Collection[str] = ()) -> Schedule:
    """The kernel with `pieces`, in this order. Perfectly nested loops share a domain, but for those in `apart`."""
    return _Assembly(nest, pieces, apart).schedule()


class _Assembly:
    def __init__(self, nest: Subnest, pieces: Sequence[Piece], apart: Collection[str]) -> None:
        self.nest, self.pieces, self.apart, self.s = nest, pieces, apart, nest.s
        self.types: Types | None = None
        if any(self._typed(piece) != piece.insn for piece in pieces):
            self.s, types = settled(nest.s)
            self.types = types and Types(with_wide_indices(types.knl), types.callables)
        self.knl = knl = self.s._flat
        ids, plain = {piece.insn.id for piece in nest.pieces}, {i for piece in nest.pieces for i in piece.path}
        self.old = [insn for insn in knl.instructions if insn.id in ids or insn.within_inames & plain]
        self.old_ids = {insn.id for insn in self.old}
        self.taken = set(all_loops(*(insn for insn in knl.instructions if insn.id not in self.old_ids)))
        self.gone = all_loops(*self.old) - self.taken - set(nest.outer)
        self.new_id = knl.get_instruction_id_generator()
        self.roots: list[Domain] = []
        """The domains that depend on no loop, each followed by those inside it."""
        self.insns: list[Instruction] = []
        self.chains: set[tuple[str, ...]] = set()
        self.moves: dict[str, Mapping[str, Expr]] = {}

    def schedule(self) -> Schedule:
        knl, outer = self.knl, self.nest.outer
        kept = [rest for domain in knl.domains if (rest := without_loops(domain, self.gone)) is not None]
        homes = [(n + 1, iname) for n, domain in enumerate(kept) for iname in domain_inames(domain) if iname in outer]
        at, parent = max(homes, default=(len(kept), None))
        nested = self._place(self.pieces, (), self.nest.context, parent)
        lost = self.old_ids - {insn.id for insn in self.insns}

        def waiting(insn: Instruction) -> Instruction:
            if insn.id not in self.moves and insn.depends_on & self.old_ids:
                insn = insn.copy(depends_on=insn.depends_on - self.old_ids | {self.insns[-1].id})
            return insn.copy(no_sync_with=frozenset(pair for pair in insn.no_sync_with if pair[0] not in lost))

        first = next(n for n, insn in enumerate(knl.instructions) if insn.id in self.old_ids)
        others = [insn for insn in knl.instructions if insn.id not in self.old_ids]
        chains = {tuple(iname for iname in chain if iname not in self.gone) for chain in knl.loop_priority}
        slabs = {iname: counts for iname, counts in knl.iname_slab_increments.items() if iname not in self.gone}
        knl = knl.copy(
            domains=[*kept[:at], *nested, *kept[at:], *self.roots],
            instructions=list(map(waiting, [*others[:first], *self.insns, *others[first:]])),
            inames={name: iname for name, iname in knl.inames.items() if name not in self.gone},
            iname_slab_increments=constantdict(slabs),
            loop_priority=frozenset(chain for chain in chains | self.chains if len(chain) > 1),
        )
        written = {name for insn in self.insns for name in insn.assignee_var_names()}
        return moved_in_statements(self.s._with(unstaged(knl, written)), self.moves)

    def _place(
        self, pieces: Sequence[Piece], around: tuple[str, ...], context: Region, parent: str | None
    ) -> list[Domain]:
        """Adds the statements, and returns the domains that belong just after that of the loop `parent`."""
        depth, domains = len(around), []
        for head, group in itertools.groupby(pieces, key=lambda piece: piece.path[depth : depth + 1]):
            run = list(group)
            if not head:
                for piece in run:
                    domains += self._statement(piece, context, parent)
                continue
            end, path = depth + 1, run[0].path
            while len(path) > end and all(piece.path[: end + 1] == path[: end + 1] for piece in run):
                if not set(path[end - 1 : end + 1]).isdisjoint(self.apart):
                    break
                end += 1
            bounds = self._bounds(run, path[:end], path[depth:end], context)
            inside = self._place(run, path[:end], context & bounds, path[end - 1])
            domains += self._nested(bounds, path[depth:end], parent, inside)
        return domains

    def _nested(self, bounds: Region, own: Sequence[str], parent: str | None, inside: list[Domain]) -> list[Domain]:
        """loopy looks for a domain's parent just before it, and no statement may lie in two children of one parent."""
        if bounds.names.difference(own) <= self.nest.sizes:
            self.roots += [bounds.to_domain(own), *inside]
            return []
        return [bounds.to_domain(own, parent), *inside]

    def _bounds(self, pieces: Sequence[Piece], path: Sequence[str], own: Sequence[str], context: Region) -> Region:
        known = {*self.nest.outer, *path, *self.nest.sizes, *context.names}
        union = functools.reduce(operator.or_, (piece.points.shadow(known) for piece in pieces))
        for hull in (union.loose_hull, lambda: (union & self._natural).hull()):
            bounds = Region.all_of(c.region for c in hull().conditions(context) if c.names.intersection(own))
            inside = bounds & context
            if all(all(sides(inside.shadow(known - set(own[at + 1 :])), iname)) for at, iname in enumerate(own)):
                return bounds
        raise IllegalStep(f"no linear bounds of loop {own[0]} hold all its statements at every size")

    @functools.cached_property
    def _natural(self) -> Region:
        """What is assumed of the sizes, and that no array has a negative length."""
        lengths = {n for v in variables_of(self.knl) for n in shape_of(self.knl, v.name) or () if n is not None}
        names = sorted(self.nest.sizes.intersection(n.name for n in lengths if isinstance(n, p.Variable)))
        return self.s._domains.assumptions & Region.all_of(Condition.at_least_zero(Linear.of(n)).region for n in names)

    def _statement(self, piece: Piece, context: Region, parent: str | None) -> list[Domain]:
        """Adds it, and returns the domains of its reductions as `_place` does."""
        insn, outer, domains = self._typed(piece), self.nest.outer, []
        summed = [iname for iname in self.s._order if iname in insn.reduction_inames()]
        names = {iname: self.nest.fresh(iname) for iname in summed if iname in self.taken}
        self.taken.update(summed)
        values = {**piece.values, **{old: p.Variable(new) for old, new in names.items()}}
        for _, group in itertools.groupby(sorted(summed, key=self._home), key=self._home):
            own = list(group)
            loops = insn.within_inames | self.s._domains.coupled(own).intersection(summed)
            body = self.s._domains.region(loops).substituted(values)
            bounds = Region.all_of(condition.region for condition in body.conditions(piece.points))
            domains += self._nested(bounds, [names.get(iname, iname) for iname in own], parent, [])

        tests = {condition.expr for condition in piece.points.conditions(context & self.s._domains.assumptions)}
        if values:
            insn = insn.with_transformed_expressions(lambda expr: self._tidied(renamed(expr, names, values)))
        waits = frozenset().union(*(each.depends_on for each in self.old)) - self.old_ids
        insn = insn.copy(
            id=self.new_id(insn.id) if insn.id in self.moves else insn.id,
            within_inames=frozenset((*outer, *piece.path)),
            predicates=insn.predicates | tests,
            depends_on=frozenset([self.insns[-1].id]) if self.insns else waits,
            depends_on_is_final=True,
            within_inames_is_final=True,
        )
        self.insns.append(insn)
        self.moves[insn.id] = {name: value for name, value in values.items() if value != p.Variable(name)}
        self.chains.add((*(i for i in outer if i in self.s._order), *piece.path, *(names.get(i, i) for i in summed)))
        return domains

    def _home(self, iname: str) -> int:
        return self.knl.get_home_domain_index(iname)

    def _typed(self, piece: Piece) -> Instruction:
        """A counter that serves as a value stays an integer of its width, whatever sum comes to stand for it."""
        types, knl = self.types, self.nest.knl
        sums = {name for name, value in piece.values.items() if not isinstance(value, p.Variable)}

        def within(expr: Expr, result: Expr) -> Expr:
            def change(part: Expr) -> Expr | None:
                if isinstance(part, p.Variable) and part.name in sums:
                    return TypeCast(counter_type(types, part, types(result)) if types else knl.index_dtype, part)
                if isinstance(part, Reduction):
                    body = within(part.expr, part)
                    return Reduction(part.operation, tuple(part.inames), body, part.allow_simultaneous)
                return part if is_address(knl, part) else None

            return rewritten(expr, change)

        if not sums or not piece.insn.assignees:
            return piece.insn
        return piece.insn.with_transformed_expressions(lambda expr: within(expr, piece.insn.assignees[0]))

    @functools.cached_property
    def _data(self) -> frozenset[str]:
        return frozenset(variable.name for variable in variables_of(self.knl)) - self.nest.sizes

    def _tidied(self, expr: Expr) -> Expr:
        """With each affine subscript multiplied out."""

        def tidy(index: Expr) -> Expr:
            form = Linear.of(index) + 0
            return form.expr if form.is_affine and not names_in(index) & self._data else rewritten(index, change)

        def change(part: Expr) -> Expr | None:
            if not isinstance(part, p.Subscript):
                return None
            index = tuple(map(tidy, part.index)) if isinstance(part.index, tuple) else tidy(part.index)
            return p.Subscript(part.aggregate, index)

        return rewritten(expr, change)
