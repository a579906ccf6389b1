"""OpenCL from loopy's own generator, for kernels that use something ours does not know, such as custom functions."""

from __future__ import annotations

import re
from collections.abc import Sequence
from importlib import resources

import loopy as lp
import numpy as np
from loopy.schedule import Barrier, CallKernel, EnterLoop, LeaveLoop, ReturnFromKernel, get_insn_ids_for_block_at
from loopy.schedule.tools import get_subkernel_arg_info

from loopwright.backends.program import Array, HostLoop, Launch, Program
from loopwright.ir import interface
from loopwright.ir.domains import Domains, limit, sides
from loopwright.ir.interface import without_offsets
from loopwright.ir.storage import describe


def stock_program(unit: lp.TranslationUnit) -> Program:
    # Only this target goes on past a global barrier, and has complex numbers.
    target = lp.PyOpenCLTarget()
    unit = unit.with_kernel(without_offsets(unit.default_entrypoint)).copy(target=target)
    unit = lp.linearize(lp.preprocess_kernel(lp.allocate_temporaries_for_base_storage(unit)))
    knl = unit.default_entrypoint
    source = lp.generate_code_v2(unit).device_code()
    arguments = tuple(interface.argument(knl, arg.name) for arg in knl.args)
    temporaries = interface.global_temporaries(knl)
    # loopy's indices do not widen by themselves, so a call that would overflow them is refused.
    shapes = [array.shape for array in (*arguments, *temporaries) if isinstance(array, Array) and array.shape]
    largest = np.iinfo(knl.index_dtype.numpy_dtype).max
    fits = (" * ".join(f"({length})" for length in shape) + f" <= {largest}" for shape in dict.fromkeys(shapes))
    return Program(
        name=knl.name,
        target="opencl",
        source=_with_headers(source),
        arguments=arguments,
        temporaries=temporaries,
        launches=_plan(unit),
        assumptions=(*interface.assumptions(knl), *fits),
    )


def _with_headers(source: str, folder: str = "") -> str:
    """Paste in the headers of pyopencl, so that the source stands alone."""

    def pasted(match: re.Match[str]) -> str:
        path = f"{folder}{match[2]}" if match[1] == '"' else match[2]
        header = resources.files("pyopencl") / "cl" / path
        parent = path.rpartition("/")[0]
        return _with_headers(header.read_text(), parent and f"{parent}/") if header.is_file() else match[0]

    return re.sub(r'^\s*#include ([<"])([\w./-]+)[>"]', pasted, source, flags=re.MULTILINE)


def _plan(unit: lp.TranslationUnit) -> tuple[Launch | HostLoop, ...]:
    knl = unit.default_entrypoint
    items = knl.linearization or ()
    levels: list[list[Launch | HostLoop]] = [[]]
    counters: list[str] = []
    on_device = False
    for at, item in enumerate(items):
        if isinstance(item, CallKernel | ReturnFromKernel):
            on_device = isinstance(item, CallKernel)
            levels[-1] += [_launch(unit, items, at, item.kernel_name)] if on_device else []
        elif isinstance(item, EnterLoop) and not on_device:
            counters.append(item.iname)
            levels.append([])
        elif isinstance(item, LeaveLoop) and not on_device:
            ends = sides(Domains(knl).region(counters), item.iname)
            start, stop = (interface.formula(limit(side, item.iname)) for side in ends)
            loop = HostLoop(counter=counters.pop(), start=start, stop=stop, body=tuple(levels.pop()))
            levels[-1].append(loop)
    return tuple(levels[0])


def _launch(unit: lp.TranslationUnit, linear: Sequence[lp.schedule.ScheduleItem], at: int, name: str) -> Launch:
    knl, ids = unit.default_entrypoint, get_insn_ids_for_block_at(linear, at)
    groups, items = knl.get_grid_sizes_for_insn_ids_as_exprs(ids, unit.callables_table)
    rank = max(len(groups), len(items), 1)
    used = frozenset().union(*(knl.id_to_insn[id_].dependency_names() for id_ in ids))
    temporaries = [describe(knl, name) for name in used & knl.temporary_variables.keys()]
    return Launch(
        name=name,
        arguments=tuple(get_subkernel_arg_info(knl, name).passed_names),
        groups=tuple(map(interface.formula, [*groups, 1, 1, 1][:rank])),
        items=tuple(int(interface.formula(length)) for length in [*items, 1, 1, 1][:rank]),
        local_bytes=sum(t.nbytes for t in temporaries if t.space == "local"),
        private_bytes=sum(t.nbytes for t in temporaries if t.space == "private"),
        has_barrier=any(isinstance(item, Barrier) for item in linear),
    )
