"""The user's call: arguments by name in, a dict of outputs out."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from loopwright.backends.arguments import ArrayLayout, dense_strides
from loopwright.backends.caller import Caller, HostCaller, Launcher, Values
from loopwright.backends.cuda.arrays import library_of
from loopwright.backends.device import Device
from loopwright.backends.devices import open_runtime, resolve
from loopwright.backends.limits import only
from loopwright.backends.numpy_arrays import like_tensors, memory_of
from loopwright.backends.open_arrays import with_reaches
from loopwright.backends.parts import call_by_parts, wholes_of
from loopwright.backends.profiles import EMULATOR
from loopwright.backends.program import Array, Program, Reach
from loopwright.backends.runtime import Runtime
from loopwright.backends.sizes import Sizes
from loopwright.backends.source_text import alignment_of
from loopwright.common.errors import InputError

MAX_CALLERS = 8
"""There is one for each queue or GPU that arrays come from, and one for NumPy's."""


class Compiled:
    """A Program as a function. Call it with its arguments by name; it returns a dict of its outputs.

    NumPy arrays give NumPy arrays. A CPU uses them where they lie, and any other `device` gets copies. If any
    argument is a device array, the work is enqueued with no copy and no wait, on a pyopencl array's queue or on
    PyTorch's or CuPy's current stream, and the outputs are arrays of the same library. Outputs may be passed in.
    `sizes` are defaults for sizes that the arguments do not determine.
    """

    def __init__(
        self,
        program: Program,
        device: Any = None,
        sizes: Mapping[str, int] | None = None,
        *,
        _reaches: Mapping[str, Reach] | None = None,
    ) -> None:
        self.program = with_reaches(program, _reaches or {})
        self._wholes = wholes_of(program)
        self._device = device
        self._sizes = dict(sizes or {})
        self._optional = frozenset(array.name for array in program.arrays if array.is_output) | {*program.size_names}
        self._callers: dict[Any, Caller] = {}
        """By the place of their arrays, the latest first. It is replaced and never changed, since threads share it."""

    def __call__(self, /, **args: Any) -> dict[str, Any]:
        if self._wholes:
            return call_by_parts(self._wholes, self._call_anew, args)
        for caller in self._callers.values():
            if (outputs := caller.repeat(args)) is not None:
                return outputs
        return self._call_anew(args)

    def _call_anew(self, args: Values) -> Values:
        args = {name: value for name, value in args.items() if value is not None or name not in self._optional}
        if (caller := self._callers.get(place := self._place_of(args))) is None:
            caller = self._caller_at(place)
            self._callers = dict([(place, caller), *self._callers.items()][:MAX_CALLERS])
        return like_tensors(caller(args), args) if self.program.target == "c" else caller(args)

    def _place_of(self, args: Values) -> Any:
        return _place_of(args)

    def _caller_at(self, place: Any) -> Caller:
        program = self.program
        if isinstance(place, tuple):
            library, ordinal = place
            return library(program, self._sizes, ordinal)
        if place is None and program.target != "c":
            return _RuntimeCaller(program, self._sizes, open_runtime(self._device))
        if place is None:
            from loopwright.backends.native.runtime import native_caller

            return native_caller(program, self._sizes)
        if program.target == "c":
            raise InputError(
                f"{program.name} was generated for the native device, and cannot take pyopencl's arrays. "
                "Pass NumPy arrays, or compile or tune it with device=queue."
            )
        from loopwright.backends.opencl.runtime import QueueCaller, queue_at

        queue = queue_at(place, self._device)
        return QueueCaller(program, self._sizes, queue, resolve(queue))

    def __reduce__(self) -> tuple[Any, ...]:
        is_plain = self._device is None or isinstance(self._device, str | Device)
        return type(self), (self.program, self._device if is_plain else resolve(self._device), self._sizes)

    def __repr__(self) -> str:
        return f"<compiled {self.program.name}({', '.join(argument.name for argument in self.program.arguments)})>"


def _place_of(args: Values) -> Any:
    """Where the arrays are: pyopencl's first queue, or else its context; a library and its GPU; None on the host."""
    array_type = getattr(sys.modules.get("pyopencl.array"), "Array", ())  # Nobody holds one unless it is loaded.
    if arrays := [value for value in args.values() if isinstance(value, array_type)]:
        return next((array.queue for array in arrays if array.queue is not None), arrays[-1].context)
    image_type = getattr(sys.modules.get("pyopencl"), "Image", ())
    if images := [value for value in args.values() if isinstance(value, image_type)]:
        return images[0].context
    return next(filter(None, map(library_of, args.values())), None)


class _RuntimeCaller(HostCaller):
    """NumPy's arrays on any `Runtime`, which borrows their memory if it can, and else gets their bytes."""

    def __init__(self, program: Program, defaults: Sizes, runtime: Runtime) -> None:
        super().__init__(program, defaults, only(program, runtime.device))
        self._runtime = runtime
        if runtime.device.id != EMULATOR.id:
            self.driver = "CUDA" if program.target == "cuda" else "OpenCL"

    def describe(self, array: Array, value: Any) -> tuple[ArrayLayout, bool]:
        """The gaps in an array are not ours to send and bring back."""
        return super().describe(array, value)[0], value.flags.forc

    def strides(self, array: Array, layout: ArrayLayout) -> tuple[int, ...]:
        return dense_strides(array, layout.shape)

    def launcher(self, program: Program, sizes: Sizes) -> Launcher:
        runtime = self._runtime
        # At the planned sizes CUDA runs the variant that a search times, which has them compiled in.
        is_planned = program.target == "cuda" and sizes.items() <= self._defaults.items()
        binary = runtime.build(program, sizes) if is_planned else None

        def launch(values: Values, addresses: dict[str, int]) -> None:
            memories = {name: memory_of(values[name]) for name in self._arrays}
            buffers = {name: buffer_for(self._arrays[name], memory) for name, memory in memories.items()}
            runtime.bind(program, {**values, **sizes, **buffers}, binary)()
            for name in self._outputs:
                runtime.read(buffers[name], memories[name])

        def buffer_for(array: Array, memory: np.ndarray) -> Any:
            is_aligned = memory.ctypes.data % alignment_of(program, array) == 0
            buffer = runtime.borrow(memory, array.is_output) if is_aligned else None
            if buffer is None:
                runtime.write(buffer := runtime.allocate(memory.nbytes), memory)
            return buffer

        return launch
