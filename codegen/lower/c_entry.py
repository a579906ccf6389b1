"""A Program in C: its device functions, and one function for the host that runs all the launches."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import loopy as lp

from loopwright.backends.c_formulas import in_c
from loopwright.backends.program import C_ARGUMENTS, C_ENTRY, C_SCRATCH_BYTES, HostLoop, Launch
from loopwright.codegen.lower.c_items import Items
from loopwright.codegen.lower.control import Control
from loopwright.codegen.lower.expressions import indented
from loopwright.codegen.lower.launches import Writer
from loopwright.codegen.printers import c_prelude
from loopwright.codegen.printers.c import C
from loopwright.ir import interface
from loopwright.ir.loops import Kind
from loopwright.ir.names import identifier
from loopwright.ir.nest import Node, instructions
from loopwright.ir.storage import Storage, describe, mentioned_in

_PAGE = 4096


class CWriter(Writer):
    dialect: C

    def __init__(self, unit: Any, accumulators: Collection[str]) -> None:
        super().__init__(unit, C(), accumulators)
        self._items: list[Items] = []
        """Of each launch, in the order of `functions`."""
        if any(isinstance(insn, lp.CInstruction) for insn in self.knl.instructions):
            self.dialect.helper("math", "#include <math.h>")
        self.dialect.helper("lw_launch", c_prelude.LAUNCH)

    def _body(
        self, control: Control, nodes: Sequence[Node], counters: tuple[str, ...], storage: dict[str, Storage]
    ) -> tuple[list[str], list[str]]:
        grid, symbols = control.grid, control.symbols

        def uses(run: Sequence[Node]) -> frozenset[str]:
            return frozenset().union(*(mentioned_in(self.knl, self.domains, insn) for insn in instructions(run)))

        def for_each_item(run: Sequence[Node], lines: list[str]) -> list[str]:
            written = frozenset(name for insn in instructions(run) for name in insn.assignee_var_names())
            positions = self._positions(grid, symbols, lines, Kind.ITEM)
            lines = items.each(run, written, positions + lines)
            return ["{", *indented(lines), "}"] if positions and max(grid.items) == 1 else lines

        # loopy gives initial values only to read-only temporaries, and those are tables.
        items = Items(self.dialect, grid.items, {n: storage[n] for n in self._own_variables(storage)}, nodes, uses)
        self._items.append(items)
        body = control.body(nodes, frozenset(counters), for_each_item)
        parameters = [f"{slot.type} *restrict {slot.name}" for slot in items.slots]
        return self._positions(grid, symbols, body, Kind.GROUP) + items.opening() + body, parameters

    def _source(self, launches: Sequence[Launch | HostLoop]) -> str:
        most = max((items.scratch_bytes for items in self._items), default=1)
        tasks: list[str] = []
        calls = list(self._calls(launches, (), tasks))
        entry = [
            f"LW_ENTRY const long LW_NAME({C_SCRATCH_BYTES}) = {-(-most // _PAGE) * _PAGE};",
            "",
            f"LW_ENTRY void LW_NAME({C_ENTRY})(const LW_NAME({C_ARGUMENTS}) *lw)",
            "{",
            *indented(calls),
            "}",
        ]
        functions = [*self.functions, self._arguments(), *tasks, "\n".join(entry)]
        return f"{self._index_type()}\n\n{self.dialect.source(functions)}"

    def _arguments(self) -> str:
        knl, written, fields = self.knl, self.knl.get_written_variables(), []
        for name in [*knl.arg_dict, *(array.name for array in interface.global_temporaries(knl))]:
            variable = describe(knl, name)
            if variable.space == "value":
                fields.append(f"{self.dialect.value_type(variable)} {identifier(name)};")
            else:
                fields.append(
                    f"{'const ' * (name not in written)}{self.dialect.type(variable.real)} *{identifier(name)};"
                )
        fields += [f"char *lw_scratch;  // On 128 bytes, with {C_SCRATCH_BYTES} for each thread.", "long lw_threads;"]
        return "\n".join(["typedef struct {", *indented(fields), f"}} LW_NAME({C_ARGUMENTS});"])

    def _calls(self, body: Sequence[Launch | HostLoop], counters: tuple[str, ...], tasks: list[str]) -> Iterator[str]:
        """The lines of the entry. It adds to `tasks` the function through which each launch is called."""

        def value(name: str) -> str:
            return f"lw_counter{counters.index(name)}" if name in counters else f"lw->{identifier(name)}"

        def number(formula: str) -> str:
            return in_c(formula, "lw_size", lambda name: f"(long) {value(name)}")

        for node in body:
            if isinstance(node, HostLoop):
                counter = f"lw_counter{len(counters)}"
                yield f"for (int {counter} = {number(node.start)}; {counter} < {number(node.stop)}; ++{counter}) {{"
                yield from indented(list(self._calls(node.body, (*counters, node.counter), tasks)))
                yield "}"
                continue
            tasks.append(self._task(node, counters, self._items[len(tasks)]))
            values = f"(const int[]){{{', '.join(map(value, counters))}}}" if counters else "0"
            yield f"lw_launch(LW_NAME({node.name}_task), lw, {values},"
            yield f"          {', '.join(map(number, [*node.groups, '1', '1'][:3]))},"
            yield f"          lw->lw_scratch, LW_NAME({C_SCRATCH_BYTES}), lw->lw_threads);"

    def _task(self, launch: Launch, counters: tuple[str, ...], items: Items) -> str:
        values = [
            f"counters[{counters.index(name)}]" if name in counters else f"lw->{identifier(name)}"
            for name in launch.arguments
        ]
        values += [f"({slot.type} *) (scratch + {slot.offset})" for slot in items.slots]
        parameters = "const void *arguments, const int *counters, lw_groups groups, char *scratch"
        return "\n".join(
            [
                f"static void LW_NAME({launch.name}_task)({parameters})",
                "{",
                f"  const LW_NAME({C_ARGUMENTS}) *lw = arguments;",
                f"  LW_NAME({launch.name})({', '.join([*values, 'groups'])});",
                "}",
            ]
        )
