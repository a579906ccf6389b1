"""A Problem: a kernel at given sizes, with everything needed to tune, check and rate it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import loopy as lp
import numpy as np

from loopwright.backends.device import Device
from loopwright.common.dtypes import number_kind
from loopwright.common.errors import InputError
from loopwright.ir.mma.fragments import has_instruction
from loopwright.ir.tags import allows_tf32
from loopwright.ir.variables import dtype_of
from loopwright.transforms.recipe import Recipe
from loopwright.transforms.schedule import Schedule


@dataclass(frozen=True, kw_only=True, eq=False)
class Problem:
    name: str = "problem"
    kernel: lp.TranslationUnit
    """The plain maths."""
    sizes: Mapping[str, int]
    """Values for the sizes that `kernel` leaves symbolic."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    """Every size and option as `get` takes them, defaults included."""
    flops: int
    bytes: int
    """The least traffic to and from memory."""
    metric: Literal["GFLOP/s", "GB/s"] = "GFLOP/s"
    make_inputs: Callable[[np.random.Generator], dict[str, Any]] = field(repr=False)
    compute: Callable[..., dict[str, np.ndarray]] = field(repr=False)
    """The maths in NumPy. It is handed the inputs in double precision."""
    cpu_recipes: tuple[Recipe, ...] = ()
    gpu_recipes: tuple[Recipe, ...] = ()
    tensor_recipes: tuple[Recipe, ...] = ()
    """For GPUs whose tensor cores take the narrowest of the kernel's types."""

    def inputs(self, seed: int = 0) -> dict[str, Any]:
        """Random input arguments by name."""
        return self.make_inputs(np.random.default_rng(seed))

    def reference(self, **inputs: Any) -> dict[str, np.ndarray]:
        """The outputs by name, computed by NumPy in double precision."""
        return self.compute(**{name: _widened(value) for name, value in inputs.items() if name not in self.sizes})

    def recipes(self, device: Device | None = None) -> tuple[Recipe, ...]:
        """The recipes that suit `device`, the most promising first. With no device, all of them."""
        if device is None:
            return tuple(dict.fromkeys(self.cpu_recipes + self.gpu_recipes + self.tensor_recipes))
        return self._suiting(device, tf32=False)

    def _suiting(self, device: Device, tf32: bool) -> tuple[Recipe, ...]:
        if device.kind == "cpu" or not self.tensor_recipes:
            return self.cpu_recipes if device.kind == "cpu" else self.gpu_recipes
        arrays = (arg for arg in self.kernel.default_entrypoint.args if isinstance(arg, lp.ArrayArg))
        dtype = min(map(dtype_of, arrays), key=lambda each: each.itemsize)
        is_offered = has_instruction(device, dtype) and (tf32 or dtype != np.float32)
        return self.tensor_recipes * is_offered + self.gpu_recipes

    def schedule(self, device: Device | None = None) -> Schedule:
        """The untransformed Schedule, for a recipe to start from."""
        return Schedule(self.kernel, sizes=self.sizes, device=device)


def recipes_for(problem: Problem, plain: Schedule) -> tuple[Recipe, ...]:
    """For the device of `plain`, with those that round float32 to TF32 if the user has allowed that."""
    return problem._suiting(plain.device, allows_tf32(plain._knl))


def _widened(value: Any) -> Any:
    array = np.asarray(value)
    if number_kind(array.dtype) not in "biufc":
        raise InputError(f"a reference takes NumPy arrays and numbers, not {type(value).__name__}")
    return (
        array.astype(np.result_type(array.dtype, np.float64), copy=False) if number_kind(array.dtype) in "fc" else value
    )
