"""A kernel with all that our generator decides written out in plain loopy, for those that loopy would refuse.

    for i (ilp):                        for i: acc[i] = 0
        acc = 0                 ->      for k:
        for k: acc += f(i, k)               for i_0: acc[i_0] += f(i_0, k)

Reductions are statements, and each statement waits for the one before. A loop is entered once and has bounds of its
own, every statement lies on every axis of its launch, and conditions keep it to its iterations.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence

import loopy as lp
import numpy as np
import pymbolic.primitives as p
from loopy.kernel import KernelState
from loopy.kernel.instruction import AtomicInit, AtomicLoad
from loopy.symbolic import TypeCast
from loopy.types import AtomicNumpyType, AtomicType

from loopwright.common.errors import BuildError, InputError
from loopwright.ir.domains import Domains, limit, sides
from loopwright.ir.grid import Axis, Grid, id_name
from loopwright.ir.linear import Expr, Linear, arithmetic, in_bounds, rewritten
from loopwright.ir.loops import Kind, is_fresh, kind_of, loop_order, private_along
from loopwright.ir.nest import Barrier, Loop, Node, instructions, nest, walk, with_tiles
from loopwright.ir.polyhedra import Domain, Region
from loopwright.ir.prepare import typed, with_working_types
from loopwright.ir.reductions import accumulators, preprocessed
from loopwright.ir.statements import Instruction, array_name, index_of, is_atomic
from loopwright.ir.storage import mentioned_in
from loopwright.ir.variables import dtype_of, known_shape
from loopwright.transforms.kernel import barrier_after, retagged
from loopwright.transforms.legality.races import stay_together
from loopwright.transforms.legality.timeline import GLOBAL, LOCAL, Timeline
from loopwright.transforms.steps.caches import HINT_ADDRESS
from loopwright.transforms.twins import in_loops


def written_out(flat: lp.TranslationUnit) -> lp.TranslationUnit:
    unit = _without_reductions(flat)
    return unit.with_kernel(_Writer(unit.default_entrypoint).kernel())


def _without_reductions(flat: lp.TranslationUnit) -> lp.TranslationUnit:
    knl = flat.default_entrypoint
    # As in `ir.prepare`, loopy is kept from making the copies for jammed loops.
    jammed = {name: loop for name, loop in knl.inames.items() if kind_of(knl, name).is_jammed}
    bare = flat.with_kernel(knl.copy(inames={**knl.inames, **{n: i.copy(tags=frozenset()) for n, i in jammed.items()}}))
    try:
        unit = preprocessed(typed(bare))
        unit = with_working_types(unit, accumulators(unit, flat))
    except InputError:  # The executor will take the types from its arguments.
        unit = lp.realize_reduction(bare, unknown_types_ok=True)
    knl = _with_signed_atomics(_with_plain_copies(unit.default_entrypoint))
    return unit.with_kernel(knl.copy(inames={**knl.inames, **jammed}, state=KernelState.INITIAL))


def _with_plain_copies(knl: lp.LoopKernel) -> lp.LoopKernel:
    """A temporary that has its type from an atomic array is not atomic for that. loopy marks atomic loads anew."""
    insns = [
        insn.copy(atomicity=tuple(kind for kind in insn.atomicity if not isinstance(kind, AtomicLoad)))
        if isinstance(insn, lp.Assignment)
        else insn
        for insn in knl.instructions
    ]
    plain = {
        name: each.copy(dtype=each.dtype.numpy_dtype)
        for name, each in knl.temporary_variables.items()
        if isinstance(each.dtype, AtomicType) and not any(is_atomic(insn, name) for insn in insns)
    }
    return knl.copy(instructions=insns, temporary_variables={**knl.temporary_variables, **plain})


def _with_signed_atomics(knl: lp.LoopKernel) -> lp.LoopKernel:
    """loopy has no unsigned atomics. A temporary holds the same bits as a signed number, and each read casts it."""
    atomic = (each for each in knl.temporary_variables.values() if isinstance(each.dtype, AtomicType))
    unsigned = {each.name: dtype_of(each) for each in atomic if dtype_of(each).kind == "u"}

    def cast(expr: Expr) -> Expr | None:
        dtype = unsigned.get(array_name(expr)) if isinstance(expr, p.Subscript) else None
        return None if dtype is None else TypeCast(dtype, expr)

    signed = {
        name: knl.temporary_variables[name].copy(dtype=AtomicNumpyType(np.dtype(f"i{dtype.itemsize}")))
        for name, dtype in unsigned.items()
    }
    insns = [
        insn.copy(expression=rewritten(insn.expression, cast)) if isinstance(insn, lp.Assignment) else insn
        for insn in knl.instructions
    ]
    return knl.copy(instructions=insns, temporary_variables={**knl.temporary_variables, **signed})


class _Writer:
    def __init__(self, knl: lp.LoopKernel) -> None:
        self.domains, order = Domains(knl), loop_order(knl)
        self.line = Timeline(knl, self.domains, order)
        placed = {
            name: each.copy(address_space=self.line.space(name)) for name, each in knl.temporary_variables.items()
        }
        self.knl = knl = knl.copy(temporary_variables=placed)
        self.nodes = with_tiles(nest(knl, order))
        self.copies = {name: loops for name in placed if (loops := self._copied_along(name))}
        self.shared = {name for name in self.line.touches if self._is_shared(name)}
        self.new_name, self.new_id = knl.get_var_name_generator(), knl.get_instruction_id_generator()
        self.insns: list[Instruction] = []
        self.loops: dict[str, Domain] = {}
        self.tags: dict[str, str] = {}
        self.paths: set[tuple[str, ...]] = set()
        self.launches: dict[int, tuple[Grid, dict[Axis, str]]] = {}

    def _copied_along(self, name: str) -> dict[str, tuple[int, int]]:
        """The jammed loops for whose iterations a temporary needs copies, with their bounds."""
        if self.line.space(name) == GLOBAL or not (jammed := private_along(self.knl, name)):
            return {}
        loops = (node for node in walk(self.nodes) if isinstance(node, Loop))
        users = {insn.id for insn in self.knl.instructions if name in mentioned_in(self.knl, self.domains, insn)}
        entries = Counter(n.iname for n in loops if any(insn.id in users for insn in instructions(n.body)))
        needed = [iname for iname in sorted(jammed) if entries[iname] > 1 or not is_fresh(self.knl, name)]
        bounds = {iname: ends for iname in needed if (ends := self.domains.interval(iname))}
        if len(bounds) < len(needed):
            raise BuildError(f"{name} needs a copy for each iteration of a loop of no constant length")
        return bounds

    def _is_shared(self, name: str) -> bool:
        """Whether the items of a group may hand it to each other in global memory. loopy sees to local memory."""
        line, touches = self.line, self.line.touches[name]
        pairs = ((a, b) for a in touches for b in touches if a.access.is_write and line.axes(a) == line.axes(b))
        return line.space(name) == GLOBAL and not all(stay_together(line, a, b, line.pinned(a, b)) for a, b in pairs)

    def kernel(self) -> lp.LoopKernel:
        self._write(self.nodes, {})
        temporaries = dict(self.knl.temporary_variables)
        for name, loops in self.copies.items():
            lengths = tuple(max(last - first + 1, 1) for first, last in loops.values())
            shape = (*lengths, *(known_shape(old := temporaries[name]) or ()))
            temporaries[name] = lp.TemporaryVariable(name, old.dtype, shape, old.address_space)
        options = self.knl.options.copy(disable_global_barriers=True, enforce_array_accesses_within_bounds="no_check")
        knl = self.knl.copy(
            domains=list(self.loops.values()),
            instructions=self.insns,
            temporary_variables=temporaries,
            inames={},
            iname_slab_increments={},
            loop_priority=frozenset(path for path in self.paths if len(path) > 1),
            options=options,
        )
        for iname, tag in self.tags.items():
            knl = retagged(knl, iname, tag)
        return knl

    def _write(self, nodes: Sequence[Node], names: Mapping[str, str]) -> None:
        """`names` has the new name of each loop around `nodes`, outermost first."""
        for node in nodes:
            if isinstance(node, Loop):
                name = self.new_name(node.iname) if node.iname in self.loops else node.iname
                bounds = self._own_bounds(node.iname)
                scalars = {each: self._as_scalar(each, names) for each in sorted(bounds.names & self.copies.keys())}
                self.loops[name] = bounds.renamed({node.iname: name, **scalars}).to_domain([name])
                self._write(node.body, {**names, node.iname: name})
            elif isinstance(node, Barrier):
                assert node.insn is not None
                self._add(node.insn.copy(predicates=frozenset()), names, ())
            else:
                self._statement(node.insn, names)

    def _as_scalar(self, bound: str, names: Mapping[str, str]) -> str:
        """A domain cannot read an element, so this iteration's copy of a bound goes to a scalar of its own."""
        name, (writer, *_) = self.new_name(bound), self.knl.writer_map()[bound]
        known = self.knl.temporary_variables
        self.knl = self.knl.copy(temporary_variables={**known, name: known[bound].copy(name=name)})
        around = self.knl.id_to_insn[writer].within_inames
        copying = lp.Assignment(p.Variable(name), p.Variable(bound), self.new_id(name), within_inames=around)
        self._statement(copying, names, writer)
        return name

    def _own_bounds(self, iname: str) -> Region:
        if iname in self.line.host_loops and (ends := self.domains.interval(iname)) and ends[1] <= ends[0]:
            return Region.box({iname: (ends[0], ends[0] + 1)})  # loopy cannot write a host loop of one iteration.
        lower, upper = sides(self.domains.region([iname]) & self.domains.assumptions, iname)
        return Region.all_of(side.region for side in lower + upper) if upper else Region.box({iname: (0, -1)})

    def _statement(self, insn: Instruction, names: Mapping[str, str], like: str | None = None) -> None:
        """A new statement runs where the statement `like` does."""
        model = self.knl.id_to_insn[like or insn.id]
        grid, axes = self._launch(self.line.places[model.id].launch)
        is_uniform = not self.domains.region(names).names & self.line.written
        if is_uniform and max(grid.items) > 1 and self.shared & insn.dependency_names():
            for memory in ("global", "local") if LOCAL in map(self.line.space, self.line.touches) else ("global",):
                barrier = barrier_after(self.new_id("barrier"), (), kind="local")
                self._add(barrier.copy(mem_kind=memory), names, ())

        values: dict[str, Expr] = {old: p.Variable(new) for old, new in names.items()}
        values |= {id_name(axis): p.Variable(name) for axis, name in axes.items()}
        values |= {i: (Linear.of(grid.bases[i]) + Linear.of(axes[axis])).expr for i, axis in grid.axes.items()}
        known = Region.all_of([self.domains.assumptions, *map(self._own_bounds, names)])
        runs = self.domains.region(insn.within_inames) & grid.leaders(model)
        insn = insn.copy(predicates=insn.predicates.union(test.expr for test in runs.conditions(known)))
        insn = insn.with_transformed_expressions(lambda expr: rewritten(expr, self._in_its_copy))
        self._add(self._as_loopy_wants(in_loops(insn, names, values)), names, tuple(axes.values()))

    def _as_loopy_wants(self, insn: Instruction) -> Instruction:
        if isinstance(insn, lp.CInstruction) and HINT_ADDRESS in dict(insn.iname_exprs):
            name, ((_, address),) = self.new_name(HINT_ADDRESS), insn.iname_exprs
            address = p.Sum(arithmetic(address, 0))
            return insn.copy(iname_exprs=[(name, address)], code=insn.code.replace(HINT_ADDRESS, name))
        if isinstance(insn, lp.Assignment) and not is_atomic(insn, name := insn.assignee_name):
            is_marked = isinstance(self.knl.get_var_descriptor(name).dtype, AtomicType)
            return insn.copy(atomicity=(*insn.atomicity, AtomicInit(name))) if is_marked else insn
        return insn

    def _in_its_copy(self, expr: Expr) -> Expr | None:
        name = array_name(expr) if isinstance(expr, p.Subscript) else getattr(expr, "name", None)
        if not isinstance(expr, p.Subscript | p.Variable) or name not in self.copies:
            return None
        copy = ((Linear.of(iname) - first).expr for iname, (first, _) in self.copies[name].items())
        return p.Subscript(p.Variable(name), (*copy, *(rewritten(i, self._in_its_copy) for i in index_of(expr))))

    def _add(self, insn: Instruction, names: Mapping[str, str], axes: tuple[str, ...]) -> None:
        self.paths.add(tuple(names.values()))
        waits, loops = frozenset(last.id for last in self.insns[-1:]), frozenset((*names.values(), *axes))
        finals = {"depends_on_is_final": True, "within_inames_is_final": True}
        self.insns.append(insn.copy(depends_on=waits, within_inames=loops, no_sync_with=frozenset(), **finals))

    def _launch(self, number: int) -> tuple[Grid, dict[Axis, str]]:
        """Its grid, and a new loop over each axis."""
        if number not in self.launches:
            insns = [insn for insn in instructions(self.nodes) if self.line.places[insn.id].launch == number]
            grid, axes = Grid(self.knl, self.domains, insns), {}
            for kind, last in sorted(set(grid.axes.values()), key=str):
                for axis in ((kind, at) for at in range(last + 1) if (kind, at) not in axes):
                    axes[axis] = name = self.new_name(id_name(axis).removeprefix("lw_"))
                    count = grid.items[axis[1]] if kind is Kind.ITEM else self._groups(grid, axis)
                    self.loops[name] = Region.exactly(p.LogicalAnd(in_bounds([p.Variable(name)], [count]))).to_domain(
                        [name]
                    )
                    self.tags[name] = f"{kind.value}.{axis[1]}"
            self.launches[number] = grid, axes
        return self.launches[number]

    def _groups(self, grid: Grid, axis: Axis) -> Expr:
        """Enough for every loop on the axis, and one at least. loopy takes no maximum here, so this is a sum."""
        total = Linear.of(1)
        for iname in sorted(iname for iname, own in grid.axes.items() if own == axis):
            lower, upper = sides(self.domains.region([iname]) & self.domains.assumptions, iname)
            count = Linear.of(limit(upper[-1:], iname)) - limit(lower[:1], iname) if upper else Linear()
            facts = [p.Comparison(p.Variable(size), ">=", 0) for size in sorted(count.names)]
            counts = Region.exactly(p.LogicalAnd((*facts, p.Comparison(p.Variable(iname), "==", count.expr))))
            total += count - min(counts.bounds(iname)[0] or 0, 0)
        return total.expr
