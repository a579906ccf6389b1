"""The types and shapes of a kernel's variables. loopy leaves each None or `auto` until it is given or inferred."""

import loopy as lp
import numpy as np

from loopwright.ir.linear import Arithmetic

Variable = lp.KernelArgument | lp.TemporaryVariable


def variables_of(knl: lp.LoopKernel) -> list[Variable]:
    return [*knl.args, *knl.temporary_variables.values()]


def declared_dtype(variable: Variable | None) -> np.dtype | None:
    return getattr(variable and variable.dtype, "numpy_dtype", None)


def dtype_of(variable: Variable) -> np.dtype:
    """For a kernel whose types have been inferred."""
    assert variable.dtype is not None
    return variable.dtype.numpy_dtype


def shape_of(knl: lp.LoopKernel, name: str) -> tuple[Arithmetic | None, ...] | None:
    """None for a loop, a value argument or an array of unknown rank. An axis of unknown length is None too."""
    shape = getattr(knl.arg_dict.get(name) or knl.temporary_variables.get(name), "shape", None)
    return shape if isinstance(shape, tuple) else None


def known_shape(variable: Variable) -> tuple[Arithmetic, ...] | None:
    """None unless the length of every axis is known."""
    shape = getattr(variable, "shape", None)
    return shape if isinstance(shape, tuple) and None not in shape else None
