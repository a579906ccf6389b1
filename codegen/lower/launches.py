"""From a prepared kernel to a tree: one device function for each stretch between global barriers."""

import itertools
from collections.abc import Collection, Sequence
from functools import partial

import loopy as lp
import numpy as np

from loopwright.backends.program import HostLoop, Launch
from loopwright.codegen import tree as t
from loopwright.codegen.lower import user_code
from loopwright.codegen.lower.control import Control
from loopwright.codegen.lower.expressions import Translator
from loopwright.codegen.lower.guards import guard_of
from loopwright.codegen.lower.item_loops import Items
from loopwright.codegen.lower.structs import with_member_views
from loopwright.codegen.lower.symbols import Symbols
from loopwright.codegen.lower.values import literal
from loopwright.codegen.lower.warps import WarpControl
from loopwright.codegen.passes.async_copies import Refill, with_refills
from loopwright.codegen.passes.barriers import with_barriers
from loopwright.codegen.passes.index_width import reaches_far
from loopwright.codegen.passes.pipelines import with_fewer_barriers, with_further_buffers
from loopwright.codegen.passes.shuffles import with_shuffles, with_views
from loopwright.codegen.passes.tensor_cores import grid_of_warps, matrix_sums, with_meetings
from loopwright.codegen.passes.tiles import with_thrifty_tiles
from loopwright.common.errors import BuildError
from loopwright.ir import interface
from loopwright.ir.domains import Domains, limit, sides
from loopwright.ir.grid import Axis, Grid, id_name
from loopwright.ir.linear import Expr, Linear
from loopwright.ir.loops import Kind
from loopwright.ir.names import identifier
from loopwright.ir.nest import Loop, Node, has_barrier, instructions, nest, walk, with_tiles
from loopwright.ir.storage import Storage, describe, lay_out, mentioned_in
from loopwright.ir.tags import loaded_ahead, resident_groups
from loopwright.ir.value_types import INT32, INT64, Types


class Lowering:
    """Builds the tree of one kernel. `accumulators` are the temporaries that its reductions were given."""

    def __init__(self, unit: lp.TranslationUnit, features: t.Features, accumulators: Collection[str]) -> None:
        self.knl, self.callables = unit.default_entrypoint, unit.callables_table
        self.features, self.accumulators = features, accumulators
        self.knl, self.views = with_shuffles(self.knl, accumulators) if features.has_shuffles else (self.knl, {})
        self.domains = Domains(self.knl)
        self.sizes = interface.size_names(self.knl)
        self.functions: list[t.Function] = []
        self.reaches_far = False

    def module(self) -> t.Module:
        knl, launches = self.knl, self._plan(nest(self.knl), ())
        passed = [*knl.arg_dict, *(array.name for array in interface.global_temporaries(knl))]
        return t.Module(
            user_code=user_code.gathered(Types(knl, self.callables)),
            arguments=[t.Parameter(describe(knl, name), name in knl.get_written_variables()) for name in passed],
            functions=self.functions,
            launches=launches,
            needs_wide_indices=self.reaches_far,
        )

    def _plan(self, nodes: Sequence[Node], counters: tuple[str, ...]) -> tuple[Launch | HostLoop, ...]:
        plan: list[Launch | HostLoop] = []
        for on_host, group in itertools.groupby(nodes, key=lambda node: has_barrier(node, only_global=True)):
            run = list(group)
            if on_host:
                plan += [self._host_loop(node, counters) for node in run if isinstance(node, Loop)]
            elif instructions(run):
                plan.append(self._launch(run, counters))
        return tuple(plan)

    def _host_loop(self, loop: Loop, counters: tuple[str, ...]) -> HostLoop:
        region = self.domains.region([*counters, loop.iname])
        if computed := sorted(region.names & self.knl.temporary_variables.keys()):
            raise BuildError(f"loop {loop.iname} holds a global barrier, so it cannot depend on data ({computed[0]})")
        if not all(ends := sides(region, loop.iname)) and not region.is_empty:
            raise BuildError(f"loop {loop.iname} has no {'upper' if ends[0] else 'lower'} bound")
        start, stop = (interface.formula(limit(side, loop.iname) if side else 0) for side in ends)
        return HostLoop(counter=loop.iname, start=start, stop=stop, body=self._plan(loop.body, (*counters, loop.iname)))

    def _launch(self, nodes: Sequence[Node], counters: tuple[str, ...]) -> Launch:
        knl, domains, features, make = self.knl, self.domains, self.features, t.Nodes()
        insns, types = instructions(nodes), Types(knl, self.callables)
        sums = matrix_sums(types, domains, nodes) if features.has_warp_operations else {}
        grid = grid_of_warps(knl, insns, sums) if sums else Grid(knl, domains, insns)
        nodes = with_refills(knl, domains, nodes) if features.has_warp_operations else nodes
        nodes = with_tiles(with_fewer_barriers(knl, with_barriers(knl, domains, grid, nodes)))
        if features.has_vector_registers:  # NVIDIA's compiler schedules a tile by itself.
            nodes = with_thrifty_tiles(knl, domains, nodes)
        copies = [copy for node in walk(nodes) if isinstance(node, Refill) for copy in node.copies]
        storage = with_further_buffers(knl, lay_out(knl, domains, [*nodes, *copies]))
        is_far = reaches_far(domains, grid, insns)
        self.reaches_far |= is_far
        symbols = Symbols(
            make=make,
            features=features,
            storage=with_member_views(with_views(storage, self.views)),
            indices=domains.inames | self.sizes | set(map(id_name, grid.axes.values())),
            index_dtype=INT64 if is_far else knl.index_dtype.numpy_dtype,
            types=types,
            has_wide_loops=is_far and reaches_far(domains, grid, [insn.copy(predicates=frozenset()) for insn in insns]),
        )
        guards = {insn.id: guard_of(knl, insn, domains, grid, symbols, self.accumulators) for insn in insns}
        control = Control(knl, domains, grid, symbols, guards)
        control = WarpControl(control, sums) if sums or copies else control
        inner = [v for name, v in storage.items() if name not in knl.arg_dict and v.space != "global"]
        own = {variable.name: variable for variable in inner if variable.space != "constant"}
        # loopy gives initial values only to read-only temporaries, and those are tables.
        items = Items(symbols, grid.items, own, nodes, self._uses) if features.loops_over_items else None
        frame = partial(self._for_each_item, control, items) if items else None
        body = control.body(with_meetings(knl, nodes, sums) if sums else nodes, frozenset(counters), frame)
        kinds = [Kind.GROUP] if items else [Kind.GROUP, Kind.ITEM]
        opening = self._limits(control) + self._positions(control, body, kinds)
        tables = [self._declared(make, variable) for variable in inner if variable.space == "constant"]
        body = [*opening, *(items.opening() if items else (self._declared(make, v) for v in own.values())), *body]

        passed = [s for s in storage.values() if s.name in knl.arg_dict or s.space == "global"]
        passed += [Storage(name=counter, dtype=INT32, space="value") for counter in counters]
        written, mentioned = knl.get_written_variables(), t.identifiers_in(body)
        given = [v.name for v in passed if v.name in symbols.indices and identifier(v.name) in mentioned]
        body[:0] = [symbols.let_index(symbols.name(name), make(t.Given, name, name in self.sizes)) for name in given]

        # The suffix keeps a kernel called `dot` or `step` apart from the built-in function of that name.
        name = knl.name if knl.name.endswith("_kernel") else f"{knl.name}_kernel"
        unit = features.local_alignment
        launch = Launch(
            name=f"{name}_{len(self.functions)}" if self.functions else name,
            arguments=tuple(variable.name for variable in passed),
            groups=tuple(map(interface.formula, grid.groups)),
            items=grid.items,
            local_bytes=sum(-(-s.nbytes // unit) * unit for s in storage.values() if s.space == "local"),
            private_bytes=sum(s.nbytes for s in storage.values() if s.space == "private"),
            has_barrier=any(map(has_barrier, nodes)),
            resident_groups=resident_groups(knl) if features.takes_launch_bounds else 0,
        )
        function = t.Function(
            launch=launch,
            parameters=[t.Parameter(v, v.name in written, v.name in symbols.indices) for v in passed],
            variables=symbols.storage,
            loaded_ahead=loaded_ahead(knl),
            tables=tables,
            slots=items.slots if items else (),
            scratch_bytes=items.scratch_bytes if items else 0,
            body=body,
            nodes=make,
        )
        self.functions.append(function)
        return launch

    def _uses(self, run: Sequence[Node]) -> frozenset[str]:
        return frozenset().union(*(mentioned_in(self.knl, self.domains, insn) for insn in instructions(run)))

    def _for_each_item(
        self, control: Control, items: Items, run: Sequence[Node], body: list[t.Statement]
    ) -> list[t.Statement]:
        positions = self._positions(control, body, [Kind.ITEM])
        body = items.each(run, positions + body)
        return [t.Block(body)] if positions and max(control.grid.items) == 1 else body

    def _limits(self, control: Control) -> list[t.Statement]:
        grid, make = control.grid, control.symbols.make
        code, used = Translator(control.symbols, self.domains.assumptions), set(grid.axes.values())
        if loaded_ahead(self.knl):  # Told the items' ranges, ptxas schedules pipelined loops worse.
            used = {axis for axis in used if axis[0] is Kind.GROUP}
        return [
            make(t.Assume, make(t.Compare, "<", make(t.Position, kind, axis), code.index(count)))
            for kind, counts in ((Kind.GROUP, grid.groups), (Kind.ITEM, grid.items))
            for axis, count in enumerate(counts)
            if (kind, axis) in used and self.features.takes_launch_bounds
        ]

    def _positions(self, control: Control, body: list[t.Statement], kinds: Sequence[Kind]) -> list[t.Statement]:
        """Give values to the ids and the parallel loops that `body` uses."""
        grid, symbols, make = control.grid, control.symbols, control.symbols.make
        values: dict[str, tuple[Axis, Expr]] = {
            id_name(axis): (axis, 0) for axis in grid.axes.values() if axis[0] in kinds
        }
        values |= {iname: (axis, grid.bases[iname]) for iname, axis in grid.axes.items() if axis[0] in kinds}
        if not values:
            return []
        code, mentioned = Translator(symbols, self.domains.assumptions), t.identifiers_in(body)
        found: list[t.Statement] = []
        for name, (axis, base) in values.items():
            if identifier(name) in mentioned:
                value: t.Expression = symbols.as_index(make(t.Position, *axis))
                if Linear.of(base) != Linear():
                    value = make(t.Binary, "+", value, make(t.Group, code.index(base)))
                found.append(symbols.let_index(symbols.name(name), value))
        return found

    def _declared(self, make: t.Nodes, variable: Storage) -> t.Declare:
        if variable.initial is None:
            return make(t.Declare, variable.name, None)
        if variable.space == "local" or variable.count != describe(self.knl, variable.name).count or variable.width > 1:
            raise BuildError(f"{variable.name} has initial values, so it must be read-only or one private copy")
        if variable.dtype.names:
            raise BuildError(f"{variable.name} holds structs, and cannot have an initializer. Pass it as an argument.")
        flat = np.zeros(variable.count, variable.dtype)
        for index, value in np.ndenumerate(variable.initial):
            flat[variable.address(index).constant] = value
        return make(t.Declare, variable.name, tuple(literal(v.item(), variable.real) for v in flat.view(variable.real)))
