"""A loopy target that infers types as pyopencl's does, for machines that have only CUDA."""

import functools

import loopy as lp
from loopy.target.opencl import OpenCLCASTBuilder
from loopy.target.pyopencl import get_pyopencl_callables


class _Builder(OpenCLCASTBuilder):
    @property
    def known_callables(self) -> dict[str, lp.ScalarCallable]:
        return {**super().known_callables, **get_pyopencl_callables()}


class ComplexTarget(lp.OpenCLTarget):
    """Without pyopencl, loopy falls back to a target that knows no functions of complex numbers."""

    def get_device_ast_builder(self) -> OpenCLCASTBuilder:
        return _Builder(self)


@functools.cache
def default_target() -> lp.OpenCLTarget:
    try:
        return lp.PyOpenCLTarget()
    except ModuleNotFoundError:
        return ComplexTarget()


def with_complex_functions(unit: lp.TranslationUnit) -> lp.TranslationUnit:
    if type(unit.target) is not lp.OpenCLTarget or not isinstance(target := default_target(), ComplexTarget):
        return unit
    table = {
        name: function.copy(subkernel=function.subkernel.copy(target=target))
        if isinstance(function, lp.CallableKernel)
        else function
        for name, function in unit.callables_table.items()
    }
    return unit.copy(target=target, callables_table=type(unit.callables_table)(table))
