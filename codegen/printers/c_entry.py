"""The host's side of C source: one function that runs all the launches."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from loopwright.backends.c_formulas import in_c
from loopwright.backends.program import C_ARGUMENTS, C_ENTRY, C_SCRATCH_BYTES, HostLoop, Launch
from loopwright.codegen.printers.base import indented
from loopwright.ir.names import identifier

if TYPE_CHECKING:
    from loopwright.codegen.printers.c import C

_PAGE = 4096


def sections(c: C) -> list[str]:
    most = max((function.scratch_bytes for function in c.module.functions), default=1)
    tasks: dict[str, str] = {}
    entry = [
        f"LW_ENTRY const long LW_NAME({C_SCRATCH_BYTES}) = {-(-most // _PAGE) * _PAGE};",
        "",
        f"LW_ENTRY void LW_NAME({C_ENTRY})(const LW_NAME({C_ARGUMENTS}) *lw)",
        "{",
        *indented(list(_calls(c, c.module.launches, (), tasks))),
        "}",
    ]
    return [_arguments(c), *tasks.values(), "\n".join(entry)]


def _arguments(c: C) -> str:
    fields = [
        f"{c.value_type(storage)} {identifier(storage.name)};"
        if storage.space == "value"
        else f"{'const ' * (not is_written)}{c.type(storage.real)} *{identifier(storage.name)};"
        for storage, is_written, _ in c.module.arguments
    ]
    fields += [f"char *lw_scratch;  // On 128 bytes, with {C_SCRATCH_BYTES} for each thread.", "long lw_threads;"]
    return "\n".join(["typedef struct {", *indented(fields), f"}} LW_NAME({C_ARGUMENTS});"])


def _calls(c: C, body: Sequence[Launch | HostLoop], counters: tuple[str, ...], tasks: dict[str, str]) -> Iterator[str]:
    """The lines of the entry. It adds to `tasks` the function through which each launch is called."""

    def value(name: str) -> str:
        return f"lw_counter{counters.index(name)}" if name in counters else f"lw->{identifier(name)}"

    def number(formula: str) -> str:
        return in_c(formula, "lw_size", lambda name: f"(long) {value(name)}")

    for node in body:
        if isinstance(node, HostLoop):
            counter = f"lw_counter{len(counters)}"
            yield f"for (int {counter} = {number(node.start)}; {counter} < {number(node.stop)}; ++{counter}) {{"
            yield from indented(list(_calls(c, node.body, (*counters, node.counter), tasks)))
            yield "}"
            continue
        # A function may be launched again, on other arrays.
        task = f"{node.name}_task{len(tasks)}" if f"{node.name}_task" in tasks else f"{node.name}_task"
        tasks[task] = _task(c, task, node, counters)
        values = f"(const int[]){{{', '.join(map(value, counters))}}}" if counters else "0"
        yield f"lw_launch(LW_NAME({task}), lw, {values},"
        yield f"          {', '.join(map(number, [*node.groups, '1', '1'][:3]))},"
        yield f"          lw->lw_scratch, LW_NAME({C_SCRATCH_BYTES}), lw->lw_threads);"


def _task(c: C, task: str, launch: Launch, counters: tuple[str, ...]) -> str:
    values = [
        f"counters[{counters.index(name)}]" if name in counters else f"lw->{identifier(name)}"
        for name in launch.arguments
    ]
    (slots,) = (function.slots for function in c.module.functions if function.launch.name == launch.name)
    values += [f"({c.type(dtype, width)} *) (scratch + {offset})" for _, dtype, width, offset in slots]
    parameters = "const void *arguments, const int *counters, lw_groups groups, char *scratch"
    return "\n".join(
        [
            f"static void LW_NAME({task})({parameters})",
            "{",
            f"  const LW_NAME({C_ARGUMENTS}) *lw = arguments;",
            f"  LW_NAME({launch.name})({', '.join([*values, 'groups'])});",
            "}",
        ]
    )
