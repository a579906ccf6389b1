"""From a prepared kernel to a Program: one device function for each stretch between global barriers."""

from __future__ import annotations

import itertools
import re
import textwrap
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from loopwright.backends.program import NARROW_INDEX_MACRO, HostLoop, Launch, Program
from loopwright.codegen.lower.control import Control
from loopwright.codegen.lower.expressions import Symbols, Translator, indented
from loopwright.codegen.lower.guards import guard_of
from loopwright.codegen.lower.values import INT32, INT64, literal
from loopwright.codegen.passes.barriers import with_barriers
from loopwright.codegen.passes.index_width import reaches_far
from loopwright.codegen.passes.pipelines import with_fewer_barriers, with_second_buffers
from loopwright.codegen.passes.shuffles import with_shuffles, with_views
from loopwright.codegen.passes.tiles import with_thrifty_tiles
from loopwright.codegen.printers.base import INDEX, Dialect
from loopwright.common.errors import BuildError
from loopwright.ir import interface
from loopwright.ir.domains import Domains, limit, sides
from loopwright.ir.grid import Grid, id_name
from loopwright.ir.linear import Linear
from loopwright.ir.loops import Kind
from loopwright.ir.names import identifier
from loopwright.ir.nest import Loop, Node, has_barrier, instructions, nest, with_tiles
from loopwright.ir.storage import Storage, describe, lay_out
from loopwright.ir.tags import loaded_ahead, resident_groups


class Writer:
    """Writes the source of one Program. `accumulators` are the temporaries that its reductions were given."""

    def __init__(self, unit: Any, dialect: Dialect, accumulators: Collection[str]) -> None:
        self.knl, self.callables = unit.default_entrypoint, unit.callables_table
        self.dialect, self.accumulators = dialect, accumulators
        self.knl, self.views = with_shuffles(self.knl, accumulators) if dialect.has_shuffles else (self.knl, {})
        self.domains = Domains(self.knl)
        self.sizes = interface.size_names(self.knl)
        self.functions: list[str] = []
        self.reaches_far = False

    def program(self) -> Program:
        knl, dialect = self.knl, self.dialect
        for tag, text in sorted(knl.preambles):
            dialect.preamble(tag, textwrap.dedent(text))
        launches = self._plan(nest(knl), ())
        return Program(
            name=knl.name,
            target=dialect.target,
            source=self._source(launches),
            arguments=tuple(interface.argument(knl, arg.name) for arg in knl.args),
            temporaries=interface.global_temporaries(knl),
            launches=launches,
            assumptions=interface.assumptions(knl),
        )

    def _source(self, launches: Sequence[Launch | HostLoop]) -> str:
        return f"{self._index_type()}\n\n{self.dialect.source(self.functions)}"

    def _index_type(self) -> str:
        narrow, wide = (f"typedef {self.dialect.type(dtype)} {INDEX};" for dtype in (INT32, INT64))
        if self.reaches_far:
            return f"{wide}  // The tiles reach too far for {NARROW_INDEX_MACRO}."
        return f"#ifdef {NARROW_INDEX_MACRO}\n{narrow}\n#else\n{wide}\n#endif"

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
        start, stop = (interface.formula(limit(side, loop.iname) if side else 0) for side in sides(region, loop.iname))
        return HostLoop(counter=loop.iname, start=start, stop=stop, body=self._plan(loop.body, (*counters, loop.iname)))

    def _launch(self, nodes: Sequence[Node], counters: tuple[str, ...]) -> Launch:
        knl, domains, dialect = self.knl, self.domains, self.dialect
        insns = instructions(nodes)
        grid = Grid(knl, domains, insns)
        nodes = with_tiles(with_fewer_barriers(knl, with_barriers(knl, domains, grid, nodes)))
        if dialect.has_vector_registers:  # NVIDIA's compiler schedules a tile by itself.
            nodes = with_thrifty_tiles(knl, domains, nodes)
        storage = with_second_buffers(knl, lay_out(knl, domains, nodes))
        resident = resident_groups(knl) if dialect.target == "cuda" else 0
        dialect.begin(storage, resident, loaded_ahead(knl))
        is_far = reaches_far(domains, grid, insns)
        self.reaches_far |= is_far
        symbols = Symbols(
            dialect=dialect,
            storage=with_views(storage, self.views),
            indices=domains.inames | self.sizes | set(map(id_name, grid.axes.values())),
            index_dtype=INT64 if is_far else knl.index_dtype.numpy_dtype,
            callables=self.callables,
        )
        guards = {insn.id: guard_of(knl, insn, domains, grid, symbols, self.accumulators) for insn in insns}
        body, further = self._body(Control(knl, domains, grid, symbols, guards), nodes, counters, storage)

        passed = [s for s in storage.values() if s.name in knl.arg_dict or s.space == "global"]
        passed += [Storage(name=counter, dtype=INT32, space="value") for counter in counters]
        written, mentioned = knl.get_written_variables(), _words(body)
        parameters, widened = [], []
        for variable in passed:
            name = identifier(variable.name)
            if variable.name in symbols.indices:
                given = dialect.size_prefix + name
                if name in mentioned:
                    value = dialect.size(variable.name, given) if variable.name in self.sizes else given
                    widened.append(f"const {INDEX} {name} = {value};")
                name = given
            parameters.append(dialect.parameter(variable, name, variable.name in written))

        # The suffix keeps a kernel called `dot` or `step` apart from the built-in function of that name.
        name = knl.name if knl.name.endswith("_kernel") else f"{knl.name}_kernel"
        name += f"_{len(self.functions)}" if self.functions else ""
        self.functions.append(dialect.kernel(name, parameters + further, grid.items, indented(widened + body)))
        return Launch(
            name=name,
            arguments=tuple(variable.name for variable in passed),
            groups=tuple(map(interface.formula, grid.groups)),
            items=grid.items,
            local_bytes=dialect.local_bytes(list(storage.values())),
            private_bytes=sum(s.nbytes for s in storage.values() if s.space == "private"),
            has_barrier=any(map(has_barrier, nodes)),
            resident_groups=resident,
        )

    def _body(
        self, control: Control, nodes: Sequence[Node], counters: tuple[str, ...], storage: dict[str, Storage]
    ) -> tuple[list[str], list[str]]:
        """The lines of a device function, and the parameters that it needs besides the launch's arguments."""
        grid, symbols = control.grid, control.symbols
        body = control.body(nodes, frozenset(counters))
        opening = self._limits(grid, symbols) + self._positions(grid, symbols, body, Kind.GROUP, Kind.ITEM)
        for name, initial in self._own_variables(storage).items():
            opening.append(self.dialect.declare(storage[name], identifier(name), initial))
        return opening + body, []

    def _limits(self, grid: Grid, symbols: Symbols) -> list[str]:
        code, used = Translator(symbols, self.domains.assumptions), set(grid.axes.values())
        if loaded_ahead(self.knl):  # Told the items' ranges, ptxas schedules pipelined loops worse.
            used = {axis for axis in used if axis[0] is Kind.GROUP}
        return self.dialect.assumed(
            [
                f"{self.dialect.position(kind, axis)} < {code.index(count)}"
                for kind, counts in ((Kind.GROUP, grid.groups), (Kind.ITEM, grid.items))
                for axis, count in enumerate(counts)
                if (kind, axis) in used and self.dialect.target == "cuda"
            ]
        )

    def _positions(self, grid: Grid, symbols: Symbols, body: list[str], *kinds: Kind) -> list[str]:
        code, mentioned = Translator(symbols, self.domains.assumptions), _words(body)
        values = {id_name(axis): (axis, 0) for axis in grid.axes.values()}
        values |= {identifier(iname): (axis, grid.bases[iname]) for iname, axis in grid.axes.items()}
        return [
            f"const {INDEX} {name} = ({INDEX}) {self.dialect.position(*axis)}"
            + (f" + ({code.index(base)});" if Linear.of(base) != Linear() else ";")
            for name, (axis, base) in values.items()
            if name in mentioned and axis[0] in kinds
        ]

    def _own_variables(self, storage: dict[str, Storage]) -> dict[str, str | None]:
        """The private and local variables, with their initial values. Constant tables go to the dialect."""
        own = {}
        for variable in storage.values():
            if variable.name in self.knl.arg_dict or variable.space == "global":
                continue
            initial = None if variable.initial is None else _table(variable, describe(self.knl, variable.name))
            if variable.space == "constant":
                self.dialect.table(variable, identifier(variable.name), initial)
            else:
                own[variable.name] = initial
        return own


def _table(variable: Storage, declared: Storage) -> str:
    assert variable.initial is not None
    if variable.space == "local" or variable.count != declared.count or variable.width > 1:
        raise BuildError(f"{variable.name} has initial values, so it must be read-only or one private copy")
    flat = np.zeros(variable.count, variable.dtype)
    for index, value in np.ndenumerate(variable.initial):
        flat[variable.address(index).constant] = value
    values = ", ".join(literal(value.item(), variable.real) for value in flat.view(variable.real))
    return f"{{{values}}}" if variable.is_array else values


def _words(lines: list[str]) -> set[str]:
    return set(re.findall(r"\w+", "\n".join(lines)))
