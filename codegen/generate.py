"""Generate a Program from a loopy kernel.

loopy infers the types and turns reductions into statements, and isl works out the bounds. The loops, vectors, complex
numbers and barriers are lowered to one tree, which a printer spells for the target.
"""

from collections.abc import Collection
from typing import cast

import loopy as lp

from loopwright.backends.c_flags import options_for
from loopwright.backends.device import Target
from loopwright.backends.program import Program
from loopwright.codegen.lower.launches import Lowering
from loopwright.codegen.passes.async_copies import asynchronous_loops, with_ring_buffers
from loopwright.codegen.passes.pipelines import with_pipelines
from loopwright.codegen.passes.tensor_cores import with_narrow_blocks
from loopwright.codegen.printers.base import Printer
from loopwright.codegen.printers.c import C
from loopwright.codegen.printers.cuda import Cuda
from loopwright.codegen.printers.opencl import OpenCL
from loopwright.codegen.printers.opencl_gpu import OpenCLForGpu
from loopwright.common.errors import InputError, unknown
from loopwright.ir import interface
from loopwright.ir.intake.fields import check_fields
from loopwright.ir.intake.separate_axes import without_wholes
from loopwright.ir.prepare import Kernel, as_unit, prepare, quiet_loopy
from loopwright.ir.reductions import accumulators

_PRINTERS: dict[str, type[Printer]] = {"opencl": OpenCL, "cuda": Cuda, "c": C}


def generate(knl: Kernel, target: str = "opencl", is_for_gpu: bool = False) -> Program:
    """Raises `InputError` where a dtype is missing, and `BuildError` for whatever else stands in the way."""
    if target not in _PRINTERS:
        raise InputError(unknown("target", target, _PRINTERS))
    unit = as_unit(knl)
    with quiet_loopy():
        check_fields(unit, target)
        prepared = prepare(unit)
        totals = accumulators(prepared, unit)
        printer = OpenCLForGpu if is_for_gpu and target == "opencl" else _PRINTERS[target]
        knl = prepared.default_entrypoint
        if printer.features.has_warp_operations:
            knl = with_pipelines(with_ring_buffers(with_narrow_blocks(knl)), but=asynchronous_loops(knl))
        else:
            knl = with_pipelines(knl)
        return _program(prepared.with_kernel(knl), totals, cast(Target, target), printer)


def _program(
    unit: lp.TranslationUnit, accumulators: Collection[str], target: Target, printer: type[Printer]
) -> Program:
    knl = unit.default_entrypoint
    module = Lowering(unit.with_kernel(without_wholes(knl)), printer.features, accumulators).module()
    return Program(
        name=knl.name,
        target=target,
        source=printer(module).source(),
        arguments=interface.arguments(knl),
        temporaries=interface.global_temporaries(knl),
        launches=module.launches,
        assumptions=interface.assumptions(knl),
        value_assumptions=interface.value_assumptions(knl),
        build_options=options_for(target, knl.options.build_options),
    )
