"""Generate a Program from a loopy kernel.

loopy infers the types and turns reductions into statements, and isl works out the bounds. The loops, vectors, complex
numbers and barriers are lowered to one tree, which a printer spells for the target.
"""

from collections.abc import Collection
from typing import cast

import loopy as lp
from loopy.kernel.array import SeparateArrayArrayDimTag

from loopwright.backends.c_flags import options_for
from loopwright.backends.device import Target
from loopwright.backends.program import Program
from loopwright.codegen.fallback import stock_program
from loopwright.codegen.lower.expressions import Unsupported
from loopwright.codegen.lower.launches import Lowering
from loopwright.codegen.passes.pipelines import with_pipelines
from loopwright.codegen.printers.base import Printer
from loopwright.codegen.printers.c import C
from loopwright.codegen.printers.cuda import Cuda
from loopwright.codegen.printers.opencl import OpenCL
from loopwright.common.errors import BuildError, InputError, unknown
from loopwright.ir import interface
from loopwright.ir.prepare import Kernel, as_unit, flattened, prepare, quiet_loopy, typed
from loopwright.ir.reductions import accumulators
from loopwright.ir.tags import Lanes
from loopwright.ir.variables import dtype_of

_PRINTERS: dict[str, type[Printer]] = {"opencl": OpenCL, "cuda": Cuda, "c": C}


def generate(knl: Kernel, target: str = "opencl") -> Program:
    """Raises `InputError` where a dtype is missing, and `BuildError` for whatever else stands in the way."""
    if target not in _PRINTERS:
        raise InputError(unknown("target", target, _PRINTERS))
    unit = as_unit(knl)
    with quiet_loopy():
        _check_arguments(unit.default_entrypoint)
        prepared = prepare(unit)
        try:
            _check_features(prepared.default_entrypoint)
            totals = accumulators(prepared, unit)
            prepared = prepared.with_kernel(with_pipelines(prepared.default_entrypoint))
            return _program(prepared, totals, cast(Target, target))
        except Unsupported as error:
            if target != "opencl":
                raise BuildError(f"{error} in {target} code") from None
            if any(iname.tags_of_type(Lanes) for iname in prepared.default_entrypoint.inames.values()):
                raise BuildError(f"{error} in a kernel with vector loops") from None
        return stock_program(typed(flattened(unit)))


def _program(unit: lp.TranslationUnit, accumulators: Collection[str], target: Target) -> Program:
    knl, printer = unit.default_entrypoint, _PRINTERS[target]
    module = Lowering(unit, printer.features, accumulators).module()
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


def _check_arguments(knl: lp.LoopKernel) -> None:
    for arg in knl.args:
        is_separate = any(isinstance(tag, SeparateArrayArrayDimTag) for tag in getattr(arg, "dim_tags", None) or ())
        if is_separate or isinstance(arg, lp.ImageArg) or (arg.dtype and arg.dtype.numpy_dtype.kind not in "biufc"):
            raise BuildError(f"argument {arg.name} is not a number or a plain array of numbers")


def _check_features(knl: lp.LoopKernel) -> None:
    for name, temporary in knl.temporary_variables.items():
        if temporary.base_storage or dtype_of(temporary).kind not in "biufc":
            raise Unsupported(f"the temporary {name}, with shared storage or a structured type, is not supported")
    if knl.options.insert_gbarriers:
        raise Unsupported("the option insert_gbarriers is not supported")
