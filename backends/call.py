"""The user's call: arguments by name in, a dict of outputs out."""

import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from loopwright.backends import numpy_arrays
from loopwright.backends.arguments import check_names, shape_call, to_scalar
from loopwright.backends.cuda import call as cuda_call
from loopwright.backends.cuda.arrays import Library, library_of
from loopwright.backends.device import Device
from loopwright.backends.devices import open_runtime, resolve
from loopwright.backends.program import Program, Scalar
from loopwright.backends.runtime import Runtime
from loopwright.common.errors import InputError

if TYPE_CHECKING:
    from loopwright.backends.native.call import HostCall
    from loopwright.backends.opencl.call import DeviceCall


class Compiled:
    """A Program as a function. Call it with its arguments by name; it returns a dict of its outputs.

    NumPy arrays give NumPy arrays. A CPU uses them where they lie, and any other `device` gets copies. If any
    argument is a device array, the work is enqueued with no copy and no wait, on a pyopencl array's queue or on
    PyTorch's or CuPy's current stream, and the outputs are arrays of the same library. Outputs may be passed in.
    `sizes` are defaults for sizes that the arguments do not determine.
    """

    def __init__(self, program: Program, device: Any = None, sizes: Mapping[str, int] | None = None) -> None:
        self.program = program
        self._device = device
        self._sizes = dict(sizes or {})
        self._optional = frozenset(array.name for array in program.arrays if array.is_output) | {*program.size_names}
        self._runtime: Runtime | None = None
        self._on_cpu: HostCall | None = None
        self._on_opencl_arrays: DeviceCall | None = None
        self._on_cuda_arrays: dict[Library, cuda_call.DeviceCall] = {}

    def __call__(self, /, **args: Any) -> dict[str, Any]:
        if self._on_cpu is not None and (outputs := self._on_cpu.repeat(args)) is not None:
            return outputs
        if self._on_opencl_arrays is not None:
            for repeat in self._on_opencl_arrays.repeats:
                if (outputs := repeat(args)) is not None:
                    return outputs
        for known in tuple(self._on_cuda_arrays.values()):
            if (outputs := known.repeat(args)) is not None:
                return outputs
        # Nobody holds one of its arrays unless the module is loaded.
        array_type = getattr(sys.modules.get("pyopencl.array"), "Array", ())
        first = None
        for name, value in tuple(args.items()):
            if isinstance(value, array_type):
                if first is None or first.queue is None:
                    first = value
            elif value is None and name in self._optional:
                del args[name]
        if first is None:
            if (library := next(filter(None, map(library_of, args.values())), None)) is not None:
                return self._on_cuda(library)(args)
            return self._natively()(args) if self.program.target == "c" else self._on_host_arrays(args)
        if self.program.target == "c":
            raise InputError(
                f"{self.program.name} was generated for the native device, and cannot take pyopencl's arrays. "
                "Pass NumPy arrays, or compile or tune it with device=queue."
            )
        if self._on_opencl_arrays is None:
            from loopwright.backends.opencl import call

            self._on_opencl_arrays = call.DeviceCall(self.program, self._device, self._sizes)
        return self._on_opencl_arrays(args, first)

    def _natively(self) -> "HostCall":
        if self._on_cpu is None:
            from loopwright.backends.native.call import HostCall

            self._on_cpu = HostCall(self.program, self._sizes)
        return self._on_cpu

    def _on_cuda(self, library: Library) -> cuda_call.DeviceCall:
        if library not in self._on_cuda_arrays:
            self._on_cuda_arrays[library] = cuda_call.DeviceCall(self.program, library, self._sizes)
        return self._on_cuda_arrays[library]

    def _on_host_arrays(self, args: dict[str, Any]) -> dict[str, Any]:
        program = self.program
        check_names(program, args)
        given = {
            array.name: numpy_arrays.as_host_array(array, args[array.name])
            for array in program.arrays
            if array.name in args
        }
        numpy_arrays.check_outputs_apart(program, given)
        runtime = self._runtime = self._runtime or open_runtime(self._device)
        sizes, layouts = shape_call(program, runtime.device, args | given, self._sizes)

        values: dict[str, Any] = {}
        memories = {}
        written = [given[array.name] for array in program.arrays if array.is_output and array.name in given]
        for argument in program.arguments:
            name = argument.name
            if isinstance(argument, Scalar):
                values[name] = to_scalar(argument, sizes[name] if argument.is_size else args[name])
                continue
            # Outputs go to the device too, so that elements which the kernel skips keep their values.
            layout = layouts[name]
            memory = numpy_arrays.pack(given[name], layout) if name in given else numpy_arrays.zeros(layout.nbytes)
            is_overwritten = not argument.is_output and any(np.may_share_memory(memory, each) for each in written)
            can_borrow = not is_overwritten and memory.ctypes.data % program.alignment(argument) == 0
            values[name] = runtime.borrow(memory, argument.is_output) if can_borrow else None
            if values[name] is None:
                values[name] = runtime.allocate(memory.nbytes)
                runtime.write(values[name], memory)
            if argument.is_output:
                memories[name] = memory
        # At the planned sizes CUDA runs the variant that a search times, which has them compiled in.
        is_planned = program.target == "cuda" and sizes.items() <= self._sizes.items()
        runtime.bind(program, values, runtime.build(program, sizes) if is_planned else None)()

        outputs = {}
        for name, memory in memories.items():
            runtime.read(values[name], memory)
            if name in given:
                numpy_arrays.unpack(memory, layouts[name], given[name])
            outputs[name] = numpy_arrays.view_as(memory, layouts[name])
        return numpy_arrays.as_given(outputs, args, is_alike=False)

    def __reduce__(self) -> tuple[Any, ...]:
        is_plain = self._device is None or isinstance(self._device, str | Device)
        return type(self), (self.program, self._device if is_plain else resolve(self._device), self._sizes)

    def __repr__(self) -> str:
        return f"<compiled {self.program.name}({', '.join(argument.name for argument in self.program.arguments)})>"
