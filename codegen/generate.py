"""Generate a Program from a loopy kernel.

loopy infers the types and turns reductions into statements, and isl works out the bounds. The loops, vectors, complex
numbers and barriers are lowered to one tree, which a printer spells for the target.
"""

from collections.abc import Sequence
from functools import partial
from typing import cast

import loopy as lp

from loopwright.backends.c_flags import options_for
from loopwright.backends.device import Target
from loopwright.backends.program import Program
from loopwright.codegen.linking import linked
from loopwright.codegen.lower.launches import Lowering
from loopwright.codegen.passes.async_copies import asynchronous_loops, with_ring_buffers
from loopwright.codegen.passes.pipelines import with_pipelines
from loopwright.codegen.passes.tensor_cores import with_narrow_blocks
from loopwright.codegen.printers.base import Printer
from loopwright.codegen.printers.c import C
from loopwright.codegen.printers.cuda import Cuda
from loopwright.codegen.printers.opencl import OpenCL
from loopwright.codegen.printers.opencl_gpu import OpenCLForGpu
from loopwright.codegen.tree import Module
from loopwright.common.errors import InputError, unknown
from loopwright.ir import interface
from loopwright.ir.intake.fields import check_fields
from loopwright.ir.intake.separate_axes import without_wholes
from loopwright.ir.parts.joining import Part
from loopwright.ir.prepare import Kernel, as_unit, prepare, quiet_loopy
from loopwright.ir.reductions import accumulators

_PRINTERS: dict[str, type[Printer]] = {"opencl": OpenCL, "cuda": Cuda, "c": C}


def generate(knl: Kernel, target: str = "opencl", is_for_gpu: bool = False, parts: Sequence[Part] = ()) -> Program:
    """Raises `InputError` where a dtype is missing, and `BuildError` for whatever else stands in the way.

    If `knl` was joined from `parts`, those are lowered in its place.
    """
    if target not in _PRINTERS:
        raise InputError(unknown("target", target, _PRINTERS))
    unit = as_unit(knl)
    with quiet_loopy():
        check_fields(unit, target)
        printer = OpenCLForGpu if is_for_gpu and target == "opencl" else _PRINTERS[target]
        if parts:
            knl = interface.without_offsets(unit.default_entrypoint)
            module, temporaries = linked(knl, parts, partial(_lowered, printer=printer), by_name=printer is Cuda)
        else:
            knl, module = _lowered(unit, printer)
            temporaries = interface.global_temporaries(knl)
        return Program(
            name=knl.name,
            target=cast(Target, target),
            source=printer(module).source(),
            arguments=interface.arguments(knl),
            temporaries=temporaries,
            launches=module.launches,
            assumptions=interface.assumptions(knl),
            value_assumptions=interface.value_assumptions(knl),
            build_options=options_for(cast(Target, target), knl.options.build_options),
        )


def _lowered(unit: lp.TranslationUnit, printer: type[Printer]) -> tuple[lp.LoopKernel, Module]:
    prepared = prepare(unit)
    totals = accumulators(prepared, unit)
    knl = prepared.default_entrypoint
    if printer.features.has_warp_operations:
        knl = with_pipelines(with_ring_buffers(with_narrow_blocks(knl)), but=asynchronous_loops(knl))
    else:
        knl = with_pipelines(knl)
    return knl, Lowering(prepared.with_kernel(without_wholes(knl)), printer.features, totals).module()
